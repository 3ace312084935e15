"""Sharing volumes with pyclesperanto. It chooses its own driver, so it runs in a child process."""

import importlib.util

import numpy as np
import onnx
import pytest
import tifffile
from numpy.testing import assert_array_equal

from clbridge.opencl import drivers
from tests.support import machine
from tests.support.graphs import Graph

pytestmark = [pytest.mark.any_system, pytest.mark.local_driver]


@pytest.fixture(autouse=True)
def pyclesperanto():
    machine.need("pyclesperanto", importlib.util.find_spec("pyclesperanto"), "it is not installed")
    machine.need("pyclesperanto", drivers.system_platforms(), "it needs a system driver")


def run(*arguments):
    done = machine.python(*arguments, cwd=machine.ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def segmenter():
    """The foreground is where the mean of 3x3x3 values is over a half."""
    g = Graph()
    weights = np.stack([np.zeros((1, 3, 3, 3), "f"), np.full((1, 3, 3, 3), 1 / 27, "f")])
    x, bias = g.input(np.zeros((1, 1, 32, 64, 64), "f")), g.weight(np.float32([0.5, 0]))
    return g.model({g.node("Conv", x, g.weight(weights), bias, pads=[1] * 6): np.dtype("f")})


#: It runs the example, and then says what clbridge has copied, and whether it has read a tensor.
MEASURED = """
import sys, clbridge as cb
from examples import microscopy
with cb.measure() as cost:
    microscopy.main(*sys.argv[1:])
print(cost.runs > 8, cost.copied_bytes, "get" in cost.stages)
"""


@pytest.mark.sweep
def test_the_example_against_scipy(tmp_path):
    from scipy import ndimage  # Wine has neither it nor pyclesperanto.

    random, shape = np.random.default_rng(0), (40, 100, 130)
    # Some of these balls lie across the tiles' seams.
    centres = [(z, y, x) for z in (8, 20, 32) for y in (20, 50, 80) for x in (15, 56, 90, 115)][::2]
    grid = np.moveaxis(np.indices(shape), 0, -1)
    balls = np.any([((grid - centre) ** 2).sum(-1) < 17 for centre in centres], 0)
    stack = random.poisson(200 + 30_000 * balls).astype("u2")
    paths = [tmp_path / name for name in ("unet.onnx", "stack.tif", "labels.tif")]
    onnx.save(segmenter(), paths[0])
    tifffile.imwrite(paths[1], stack)

    smooth = ndimage.gaussian_filter(stack.astype("d"), 1, mode="nearest")
    low, high = np.percentile(smooth, (1, 99.8))
    means = ndimage.uniform_filter((smooth - low) / (high - low), 3, mode="constant")
    expected, count = ndimage.label(means > 0.5, np.ones((3, 3, 3)))
    assert run("-c", MEASURED, *paths).splitlines() == [f"{count} objects", "True 0 False"]

    labels, clear = tifffile.imread(paths[2]), np.abs(means - 0.5) > 1e-3
    assert_array_equal(labels[clear] > 0, expected[clear] > 0)
    assert len(set(zip(labels[clear], expected[clear], strict=True))) == count + 1
    assert count > 1


WAITING = """
import threading, numpy as np, pyopencl as cl, pyclesperanto as cle, clbridge as cb

# A long chain of kernels is still running when clbridge is given its result.
theirs = cle.push(np.zeros((64, 256, 256), "f"))
queue = cb.queue_for(theirs)
cle.add_image_and_scalar(theirs, scalar=1).get()
cb.from_dlpack(queue, theirs).get()
for _ in range(30):
    theirs = cle.add_image_and_scalar(theirs, scalar=1)
shared = cb.from_dlpack(queue, theirs)
print(np.unique(shared.get()))

def write_late(value):
    gate = cl.UserEvent(queue.context)
    shared.setitem(..., value, wait_for=[gate])
    threading.Timer(0.5, gate.set_status, [cl.command_execution_status.COMPLETE]).start()

# An export waits for clbridge's work.
write_late(5)
print(np.unique(cle.from_dlpack(shared).get()))

# Memory that both already have needs finish() in one direction, and a new export in the other.
write_late(7)
shared.finish()
print(np.unique(theirs.get()))
for value in range(30):
    cle.set(theirs, value)
print(np.unique(cb.from_dlpack(queue, theirs).get()))
"""


@pytest.mark.sweep
def test_waiting_in_each_direction():
    assert run("-c", WAITING).split() == ["[30.]", "[5.]", "[7.]", "[29.]"]


MASKS = """
import numpy as np, pytest, pyclesperanto as cle, clbridge as cb

theirs = cle.push(np.arange(192, dtype="f").reshape(4, 6, 8))
x = cb.from_dlpack(cb.queue_for(theirs), theirs)
mask = cb.binary_mask(x[None, None], 100).view("uint8")
with pytest.raises(BufferError, match="at most three axes"):
    cle.from_dlpack(mask[0])
print(cle.from_dlpack(mask[0, 0]).get().sum(), cle.from_dlpack(x[1].copy()).get().min())
"""


@pytest.mark.sweep
def test_a_mask_and_a_part_of_a_tensor():
    assert run("-c", MASKS).split() == ["91", "48.0"]
