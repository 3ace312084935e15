"""``Tiler`` against the model alone on the same batches, and its working memory."""

import sys

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.cli.report import duration, size
from tests.support import frames, machine
from tests.support.memory import buffer_of
from tests.support.models import plain_run

SETTINGS = {
    "super_resolution": ({}, {"overlap": 5}),
    "waifu2x_upconv7": ({"width": 128, "height": 128}, {"overlap": 7, "border": 7}),
}
# In a process of its own, so that its peak is the tiler's.
MEMORY = """
import sys, numpy as np, psutil, pyopencl as cl, clbridge as cb
from tests.support.models import model
queue, (width, height) = cb.default_queue(), map(int, sys.argv[1:3])
network = model('''(float[N, 3, H, W] x) => (float[N, 3, H, W] y) {
    blurred = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)  y = Relu(blurred) }''')
tiler = cb.Tiler(cb.Session(queue, network, provider=sys.argv[3]), cb.PreprocessSpec(256, 256))
fmt = cb.FrameFormat("nv12", width, height, matrix="bt709", range="limited")
source, out = (cl.Buffer(queue.context, 0, n) for n in (fmt.nbytes, 12 * width * height))
for buffer in source, out:
    cl.enqueue_fill_buffer(queue, buffer, np.uint8(128), 0, buffer.size)
tiler(source, cb.FrameFormat("nv12", 64, 64, matrix="bt709", range="limited")).finish()
tiler._batch.idle.clear()  # So that the call's working memory counts.
before = psutil.Process().memory_info().rss
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")  # This resets the peak.
tiler(source, fmt, out=out).finish()
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before)
"""


@pytest.mark.parametrize("blend", ["crop", "feather"])
@pytest.mark.parametrize("provider", ["opencl", "cpu"])
@pytest.mark.parametrize("name", SETTINGS)
def test_time(queue, data, compare, row, monkeypatch, name, provider, blend):
    path, (fields, options) = data / "models" / f"{name}.onnx", SETTINGS[name]
    options = options | {"blend": blend, "overlap": options["overlap"] + 8 * (blend == "feather")}
    session = cb.Session(queue, path, provider=provider)
    spec = cb.PreprocessSpec.from_model(session, **fields)
    tiler = cb.Tiler(session, spec, **options)
    rgb = cv2.resize(frames.photo(data, "coffee"), (640, 360))
    fmt = frames.format_of("nv12", 640, 360)
    source = buffer_of(queue, frames.tight("nv12", frames.encoded(rgb)))

    batches, run = [], session.run
    with monkeypatch.context() as patch:
        patch.setattr(session, "run", lambda x, **k: batches.append((x, k["out"])) or run(x, **k))
        out = tiler(source, fmt)
    first = cb.PreprocessSpec(640, 360, channels=spec.channels)
    x = cb.Preprocessor(queue, first)(source, fmt).get()
    x = np.pad(x, [(0, 0)] * 2 + [(options.get("border", 0),) * 2] * 2, "reflect")
    (expected,) = plain_run(path, {"input": x[..., : spec.height, : spec.width]}).values()
    assert_allclose(out.get()[..., :150, :150], expected[..., :150, :150], atol=1e-4)

    def alone():
        for x, y in batches:
            run(x, out=y, is_blocking=False)
        queue.finish()

    rivals = {"tiler": lambda: tiler(source, fmt, out=out).finish(), "model alone": alone}
    times = compare(rivals, "tiler", longer=2)
    cells = {"model": name, "provider": provider, "blend": blend}
    cells |= {"tiles": str(sum(len(x) for x, _ in batches))}
    cells |= {who: duration(seconds) for who, seconds in times.items()}
    row(
        "Tiles of a 640x360 frame",
        cells | {"ratio": f"{times['tiler'] / times['model alone']:.2f}"},
    )


@pytest.mark.parametrize("provider", ["opencl", "cpu"])
def test_memory(queue, row, provider):
    machine.need("Linux", sys.platform == "linux", "it reads the peak from /proc")
    cells = {"provider": provider}
    for label, (width, height) in {"1080p": (1920, 1080), "8K": (7680, 4320)}.items():
        done = machine.python(
            "-c", MEMORY, width, height, provider, cwd=machine.ROOT,
            PYOPENCL_CTX=queue.device.platform.name,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr
        cells[label] = size(int(done.stdout))
    row("What a call of a tiler adds to the peak of resident memory", cells)
