"""The CPU's methods, at both widths of vector, against ONNX Runtime or float64 NumPy."""

import math
from unittest import mock

import numpy as np
import pytest

import clbridge as cb
from clbridge.compiler.methods import cpu, cpu_methods
from clbridge.compiler.methods.cpu_methods import Direct, Rows
from clbridge.compiler.methods.winograd import Winograd
from clbridge.opencl import tracing
from tests.compiler.test_gpu_methods import channels_last, convolution, normal
from tests.support import machine
from tests.support.graphs import Graph
from tests.support.planning import profile_with

pytestmark = [pytest.mark.cpu_shape, pytest.mark.sweep(sample=1)]


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"])
def width(request, queue):
    """Either shape of vector runs on any CPU. With many cores, a layer has many work items."""
    with profile_with(queue, vector_width=request.param, compute_units=3):
        yield request.param


def using(method):
    rule = "window_methods" if isinstance(method, Rows) else "product_methods"
    return mock.patch.object(cpu, rule, lambda target, layer: [method])


def each(*methods):
    """Where a build is slow, the first stands for the rest."""
    cases = methods[:1] if machine.BRIEF or machine.SIMULATED else methods
    return pytest.mark.parametrize("method", cases, ids=repr)


def run(queue, g, y, dtype="f"):
    provider = "opencl", {"kernels": "cpu"}
    return cb.Session(queue, g.model({y: np.dtype(dtype)}), provider=provider).run(g.feeds)[y]


def launched(queue, g, outputs, tolerance=1e-4):
    with tracing.recording() as trace:
        g.check(queue, "cpu", outputs, tolerance)
    return [command.name for command in trace.commands if command.layer]


@pytest.mark.sweep(sample=3)
@pytest.mark.kernels
@each(Direct(6, 2), Direct(8, 1), Direct(4, 3), Direct(5, 2), Direct(6, 4), Direct(1, 8))
def test_a_tile(queue, poisoned_arena, width, method):
    """The pixels and the columns end in a part of a tile, and a sum has several parts."""
    g = Graph()
    y = convolution(g, 29, method.vectors * width + 5, (4, 3), pads=[1, 0, 1, 1])
    with using(method):
        g.check(queue, "cpu", [y])


@pytest.mark.kernels
def test_each_way_to_gather(queue, poisoned_arena):
    g, planar = Graph(), normal(1, 70, 3, 4)
    outputs = [
        convolution(g, 150, 19, (5, 1), (1, 1)),
        convolution(g, 3, 19, (5, 23), groups=2, dilations=[2, 3], pads=[2, 1, 0, 3]),
        convolution(g, 1, 19, (530,), (515,), strides=[7], pads=[4, 9]),
        convolution(g, 4, 19, (3, 2, 3), (2, 2, 2), pads=[1, 0, 1, 0, 1, 1]),
        convolution(g, 140, 19, (2, 2, 1), (1, 2, 1), pads=[0, 1, 1, 1, 0, 0]),
        *(
            g.node("Conv", g.input(planar), g.weight(w), g.weight(normal(19)))
            for w in (normal(19, 70, 1, 1), normal(19, 70, 2, 4))
        ),
    ]
    g.check(queue, "cpu", outputs)


def test_large_layers_are_shared_among_work_items(queue, poisoned_arena, width):
    g = Graph()
    outputs = [
        convolution(g, 300, 229, (9, 8), pads=[1, 0, 1, 1]),
        convolution(g, 24, 37, (45, 31), (3, 3), pads=[1] * 4),
        convolution(g, 24, 421, (7, 11), (3, 3), pads=[1] * 4),
        convolution(g, 1, 1, (9000,), (3,), groups=21, pads=[1, 1]),
    ]
    assert launched(queue, g, outputs).count("winograd") == 2


@pytest.mark.kernels
def test_channels_that_fill_no_whole_vector(queue, poisoned_arena):
    """Few take narrow vectors, the last of which overlaps. Fewer than four leave lanes unused."""
    g = Graph()
    outputs = [convolution(g, 9, n, (2, 5), (1, 1)) for n in (3, 5, 13)]
    outputs += [convolution(g, 1, 1, (2, 11), (3, 3), groups=n, pads=[1] * 4) for n in (5, 13)]
    assert launched(queue, g, outputs).count("slide_rows") == 2


@pytest.mark.kernels
def test_a_last_vector_that_starts_a_panel(queue, poisoned_arena, width, monkeypatch):
    """It overlaps the panel before, so Oclgrind would see a race if another work item had it."""
    monkeypatch.setattr(cpu_methods, "_ITEM_WORK", 1)
    g = Graph()
    with using(Direct(6, 2)):
        g.check(queue, "cpu", [convolution(g, 9, 4 * width + 1, (1, 3), (1, 1))])


def test_a_long_sum_rounds_little(queue):
    g, a, b = Graph(), abs(normal(7, 20_000)), abs(normal(20_000, 19))
    found = run(queue, g, g.node("MatMul", g.input(a), g.input(b))).get()
    np.testing.assert_allclose(found, a.astype("d") @ b.astype("d"), rtol=1e-6)


@pytest.mark.kernels
@each(Winograd(12), Winograd(6), Winograd(24))
def test_winograd(queue, poisoned_arena, width, method):
    g = Graph()
    size = (5, 6) if machine.SIMULATED else (11, 18)
    outputs = [
        convolution(g, 19, 2 * width + 3, size, (3, 3), pads=[1, 0, 2, 5]),
        convolution(g, 16, 9, (3, 3), (3, 3), groups=2),
    ]
    with using(method):
        g.check(queue, "cpu", outputs, 1e-5)


@pytest.mark.parametrize(("dtype", "channels", "tolerance"), [("f", 512, 1e-5), ("f2", 20, 2e-3)])
def test_winograd_on_planar_inputs(queue, poisoned_arena, dtype, channels, tolerance):
    g = Graph()
    x, w = normal(1, channels, 13, 14, dtype=dtype), normal(11, channels, 3, 3, dtype=dtype) / 16
    y = g.node("Conv", g.input(x), g.weight(w), pads=[1] * 4)
    assert "winograd" in launched(queue, g, [y], tolerance)


@pytest.mark.parametrize("weight", [1, 1 / 144])
def test_a_filter_made_by_hand_keeps_its_zeros_exact(queue, weight):
    """As the mask of a partial convolution needs."""
    g, mask = Graph(), np.ones((1, 16, 16, 16), "f")
    mask[..., 3:10, 5:12] = 0
    y = g.node("Conv", g.input(mask), g.weight(np.full((16, 16, 3, 3), weight, "f")), pads=[1] * 4)
    assert (run(queue, g, y).get() == 0).sum() == 16 * 5 * 5


SMALL_STACK = """
import threading, clbridge as cb
from tests.compiler.test_cpu_methods import Graph, convolution, launched, normal
g, queue = Graph(), cb.default_queue()
q, k, v = (g.input(normal(*shape) / 4) for shape in ((40, 256), (256, 9), (9, 256)))
outputs = [convolution(g, 32, 32, (12, 12), (3, 3), pads=[1] * 4)]
outputs += [g.node("MatMul", g.node("Softmax", g.node("MatMul", q, k)), v)]
launched(queue, g, outputs)
threading.stack_size(3 * 2**18)
threading.Thread(target=lambda: print(*launched(queue, g, outputs))).start()
"""


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="one driver shows the size of the kernels' arrays")
def test_the_kernels_leave_room_in_a_stack_of_one_megabyte(choice_of_device):
    done = machine.python("-c", SMALL_STACK, cwd=machine.ROOT, PYOPENCL_CTX=choice_of_device)
    assert done.returncode == 0, done.stderr
    assert {"winograd", "attend"} <= set(done.stdout.split())


@pytest.mark.kernels
@each(Rows(8), Rows(11), Rows(6), Rows(4))
def test_rows(queue, poisoned_arena, width, method):
    g = Graph()
    y = convolution(g, 1, 1, (3, 29), (3, 3), groups=19, pads=[2, 3, 1, 1], dilations=[2, 1])
    with using(method):
        g.check(queue, "cpu", [y])


@pytest.mark.kernels
def test_rows_of_every_kind(queue, poisoned_arena):
    g = Graph()
    window = {"kernel_shape": [2, 3], "strides": [1, 2], "pads": [1, 1, 0, 2], "ceil_mode": 1}
    outputs = [
        convolution(g, 1, 2, (3, 41), (2, 5), groups=16, strides=[2, 3], dilations=[1, 2]),
        convolution(g, 1, 1, (3, 2, 3), (2, 2, 9), groups=16, pads=[1, 0, 7, 0, 1, 4]),
        g.node("MaxPool", channels_last(g, 1, 17, 3, 21), **window),
    ]
    assert launched(queue, g, outputs).count("slide_rows") == 3


def test_a_pool_keeps_nan_and_infinity(queue):
    g, x = Graph(), normal(1, 12, 16)
    x[0, 0, 1], x[0, 4, 2], x[0, 8, 3], x[0, :3, 4] = np.nan, np.nan, np.inf, -np.inf
    y = g.node("Transpose", g.input(x), perm=[0, 2, 1])
    found = run(queue, g, g.node("MaxPool", y, kernel_shape=[3], strides=[3])).get()
    np.testing.assert_array_equal(found[0].T, x.reshape(4, 3, 16).max(1))


@pytest.mark.parametrize(
    ("op_type", "exact", "error"),
    [
        ("Exp", np.exp, 2e-7),
        ("Erf", np.vectorize(math.erf), 5e-7),
        ("Tanh", np.tanh, 5e-7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3e-7),
    ],
)
def test_the_fast_functions(queue, op_type, exact, error):
    sizes = np.r_[np.geomspace(1e-30, 3e38, 20_001), np.linspace(0, 110, 100_001), np.inf, np.nan]
    g, x = Graph(), np.r_[sizes, -sizes].astype("f")
    found = run(queue, g, g.node(op_type, g.input(x))).get()
    with np.errstate(all="ignore"):
        expected = exact(x.astype("d"))
        expected = np.where(expected > np.finfo("f").max, np.inf, expected)
    np.testing.assert_allclose(found, expected, error, np.finfo("f").tiny)
    if op_type != "Exp":
        far = abs(x) > 100
        np.testing.assert_array_equal(found[far], expected[far].round())


def test_many_short_softmaxes(queue):
    g = Graph()
    x = g.input(normal(1, 700, 2))
    g.check(queue, "cpu", [g.node("Softmax", x), g.node("LogSoftmax", x)], 1e-6)
