"""What compiled code costs: its size, a call of clb_enqueue, and the time to its first result."""

import ctypes
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

from clbridge.cli import main
from clbridge.opencl import drivers
from tests.support import c_host, frames, machine
from tests.support.memory import buffer_of

MODELS = {"yolox_nano": "yolox", "ultraface_rfb_320": "ssd"}
FLAGS = {
    "yolox": "--channels bgr --scale 1 --fit letterbox --align top-left",
    "ssd": "--scale 1 --mean 127 --std 128",
}
#: It launches the kernels that the pipeline has bound, and does nothing else.
BARE = """#include "clbridge.c"
void bare(clb_pipeline *p, cl_command_queue queue, cl_event gate) {
    for (int i = p->plan->loading_count, waits = 1; i < p->plan->command_count; i++) {
        const clb_command *c = p->plan->commands + i;
        const size_t size[] = {c->size[0], c->size[1], c->size[2]};
        const size_t group[] = {c->group[0], c->group[1], c->group[2]};
        if (c->kind == CLB_LAUNCH)
            clEnqueueNDRangeKernel(queue, p->kernels[i], c->rank, 0, size, group,
                                   waits, waits ? &gate : 0, 0);
        else if (c->kind == CLB_FILL)
            clEnqueueFillBuffer(queue, p->buffers[c->target].memory, "", 1, 0, size[0], 0, 0, 0);
        waits = 0;
    }
    clFlush(queue);
}"""
IN_PYTHON = """import sys, numpy as np, clbridge as cb
queue = cb.default_queue()
session = cb.Session(queue, sys.argv[1], provider="opencl")
fields = {"channels": "bgr", "scale": 1, "fit": "letterbox", "align": "top-left"}
spec = cb.PreprocessSpec.from_model(session, **fields)
fmt = cb.FrameFormat("nv12", 512, 512, matrix="bt601", range="limited")
pipeline = cb.Pipeline(session, spec, task="detect", head="yolox", score=0.4)
(found,) = pipeline(cb.from_dlpack(queue, np.fromfile(sys.argv[2], "u1")), fmt).get()
print(*found["xyxy"][0])"""


def compiled(data, name, target):
    words = f"--task detect --head {MODELS[name]} --format nv12 {FLAGS[MODELS[name]]}".split()
    labels = ["--labels", str(data / "models" / "coco_labels.txt")] if "yolox" in name else []
    assert not main(
        ["compile", str(data / "models" / f"{name}.onnx"), "-o", str(target), *words, *labels]
    )
    return target


def astronaut(data):
    return frames.tight("nv12", frames.encoded(frames.photo(data, "astronaut"), name="nv12"))


@pytest.mark.parametrize("name", MODELS)
def test_enqueue(queue, data, tmp_path, row, name):
    """The kernels wait for a gate, so that they take no core from the call."""
    target = compiled(data, name, tmp_path / "net")
    (tmp_path / "bare.c").write_text(BARE)
    sources = tmp_path / "net.c", tmp_path / "bare.c", "-lOpenCL"
    c_host.run("cc", "-O2", "-DCLB_API=", "-shared", "-fPIC", *sources, "-o", tmp_path / "net.so")
    host = c_host.Host(queue, target, lib=ctypes.CDLL(str(tmp_path / "net.so")))
    expected = host(buffer_of(queue, astronaut(data)), frames.format_of("nv12", 512, 512))
    assert expected["count"]
    handle, times = ctypes.c_void_p(queue.int_ptr), {"ours": [], "bare": []}
    for turn in range(100):
        host.put({"boxes": np.zeros_like(expected["boxes"])})
        gate = cl.UserEvent(queue.context)
        event, rival = ctypes.c_void_p(gate.int_ptr), list(times)[turn % 2]
        call, *words = (
            (host.lib.bare, event)
            if rival == "bare"
            else (host.lib.clb_enqueue, 1, ctypes.byref(event), None)
        )
        start = time.perf_counter()
        call(host.pipeline, handle, *words)
        times[rival].append(time.perf_counter() - start)
        gate.set_status(cl.command_execution_status.COMPLETE)
        np.testing.assert_array_equal(host.get("boxes"), expected["boxes"])
    ours, bare = (statistics.median(samples) for samples in times.values())
    size = target.with_suffix(".weights").stat().st_size
    share = size / (data / "models" / f"{name}.onnx").stat().st_size
    cells = {"clb_enqueue": f"{ours * 1e6:.0f} us", "over bare": f"{ours / bare:.2f}"}
    row("Compiled code", {"model": name, **cells, "weights over the ONNX file": f"{share:.2f}"})


def test_first_result(queue, data, tmp_path, row, monkeypatch):
    """The manual's program, against the same in Python, with both caches warm."""
    monkeypatch.chdir(tmp_path)
    compiled(data, "yolox_nano", Path("out/detector"))
    manual = (machine.ROOT / "docs" / "c.md").read_text("utf-8")
    Path("detect.c").write_text(manual.split("```c\n")[1].split("```")[0])
    c_host.run(
        "cc", "-O2", "-Iout", "detect.c", "out/detector.c", "out/clbridge.c", "-lOpenCL", "-odetect"
    )
    c_host.run("cc", "-O2", "-c", "out/clbridge.c")
    astronaut(data).tofile("a.nv12")
    Path("cache").symlink_to(c_host.cache_folder())
    platform = queue.device.platform
    variables = os.environ | {"PYOPENCL_CTX": f"{drivers.platforms().index(platform)}:0"}
    in_c = dict(variables)
    if platform not in drivers.system_platforms():
        Path("intel.icd").write_text(str(drivers.embedded_library()))
        in_c["OCL_ICD_VENDORS"] = str(tmp_path)
    model = data / "models" / "yolox_nano.onnx"
    rivals = {
        "C": lambda: c_host.run("./detect", "a.nv12", 512, 512, env=in_c).split()[4:8],
        "Python": lambda: c_host.run(
            sys.executable, "-c", IN_PYTHON, model, "a.nv12", env=variables
        ).split(),
    }
    np.testing.assert_allclose(*(np.float32(rival()) for rival in rivals.values()), atol=1)
    times = {name: [] for name in rivals}
    for name in list(rivals) * 5:
        start = time.perf_counter()
        rivals[name]()
        times[name].append(time.perf_counter() - start)
    ours, python = map(statistics.median, times.values())
    sizes = {
        n: f"{Path(f).stat().st_size // 1000} KB"
        for n, f in (("runtime", "clbridge.o"), ("program", "detect"))
    }
    cells = {
        "C": f"{ours:.2f} s",
        "Python": f"{python:.2f} s",
        "C over Python": f"{ours / python:.2f}",
    }
    row("From the start of a process to YOLOX-nano's first result", cells | sizes)
