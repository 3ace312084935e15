"""provider="opencl" against ONNX Runtime's CPU provider: running, memory, tuning and planning."""

import itertools
import re
import statistics
import time
import tracemalloc

import cv2
import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from benchmarks import networks, runtime
from benchmarks.test_end_to_end import FORMAT, UltraFace
from clbridge.cli.report import duration, size
from tests.compiler.test_models import free_sizes, native
from tests.support import frames
from tests.support.graphs import chain
from tests.support.memory import buffer_of
from tests.support.models import plain_run
from tests.support.planning import arena_and_live_bytes


def runtime_session(path):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def against_runtime(compare, call, network, **options):
    """Times ``call`` in turns with ONNX Runtime's best settings. Gives the cells and the ratio."""
    times = compare(
        {"opencl": call, **runtime.contenders(network)}, "opencl", spinning=True, **options
    )
    ours, best = times.pop("opencl"), min(times, key=times.get)
    cells = {"opencl": duration(ours), "ONNX Runtime": duration(times[best]), "its settings": best}
    return cells, ours / times[best]


def test_running(queue, compare, table, network):
    call = network.checked_call(queue, network.session(queue))
    cells, ratio = against_runtime(compare, call, network)
    table("Running", network, cells, {"ratio": ratio})


def test_frame_to_faces(queue, data, compare, row, tmp_path):
    """From a 1080p NV12 buffer to the count of faces on the host, beside the model alone."""
    network, task = networks.load("ultraface_rfb_320", tmp_path), UltraFace()
    rgb = cv2.resize(frames.photo(data, task.photo), (1920, 1080))
    buffer = buffer_of(queue, frames.tight("nv12", frames.encoded(rgb, "bt601")))
    session = network.session(queue)
    spec = cb.PreprocessSpec.from_model(session, **task.fields)
    preprocess, geometry = cb.Preprocessor(queue, spec), spec.geometry(FORMAT)
    x = preprocess(buffer, FORMAT)
    out = session.run(x)

    def call():
        outputs = session.run(preprocess(buffer, FORMAT, out=x), out=out, is_blocking=False)
        task.ours(outputs, geometry, True)

    call()
    assert task.result().size
    assert_allclose(
        task.result(), task.theirs(plain_run(network.path, {"input": x.get()})), atol=0.1
    )
    cells, ratio = against_runtime(compare, call, network, longer=5)
    row(
        "1080p NV12 to faces, over the model alone",
        {"model": network.name, **cells, "ratio": f"{ratio:.2f}"},
    )


def test_activation_memory(queue, table, network):
    cells, ratios = {}, {}
    for kernels in ("cpu", "gpu"):
        used, live = arena_and_live_bytes(
            queue, network.path, network.feed.values(), kernels, network.dims
        )
        cells |= {f"{kernels}: arena": size(used), f"{kernels}: live": size(live)}
        ratios[f"{kernels}: ratio"] = used / live
    table("Memory for activations, by the shape of kernel", network, cells, ratios)


def test_tuning(request, queue, compare, table, network, tmp_path, monkeypatch):
    monkeypatch.setenv("CLBRIDGE_CACHE", str(tmp_path))
    rivals = {"default": network.checked_call(queue, network.session(queue))}
    start = time.perf_counter()
    session = network.session(queue, request.config.getoption("--tune"))
    rivals["tuned"] = network.checked_call(queue, session)
    spent = time.perf_counter() - start
    times = compare(rivals, "tuned")
    changed, left = re.search(r"of (\d+) layer\D*(\d*)", session.provider_reason).groups()
    cells = {"tuning": duration(spent), "layers changed": changed, "methods left": left or "0"}
    cells |= {name: duration(seconds) for name, seconds in times.items()}
    table("What tuning gains", network, cells, {"ratio": times["tuned"] / times["default"]})


@pytest.mark.parametrize("name", ["yunet_n_dynamic", "waifu2x_upconv7", "minilm"])
@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_planning_a_new_size(queue, row, name, kernels):
    """The time until a first run has been enqueued, less that of a second one at the same size."""
    path, feeds = free_sizes(name)
    session, planning, loading = native(queue, path, kernels=kernels), [], []

    def enqueue(feed):
        start = time.thread_time()
        session.run(feed, is_blocking=False)
        spent = time.thread_time() - start
        queue.finish()
        return spent

    for feed in itertools.islice(feeds, 100):
        planning.append(enqueue(feed) - enqueue(feed))
        start = time.perf_counter()
        peer = runtime_session(path)
        loading.append(time.perf_counter() - start)
        del peer
    ours, theirs = statistics.median(planning[20:]), statistics.median(loading[20:])
    cells = {"variant": kernels, "median": duration(ours)}
    cells |= {"mean": duration(statistics.mean(planning[20:]))}
    cells |= {"ONNX Runtime's loading": duration(theirs)}
    row("A new size", {"model": name, **cells, "ratio": f"{ours / theirs:.2f}"})


def test_loading(queue, compare, row):
    def loader(nodes):
        g, y = chain(nodes)
        content = g.model({y: np.dtype("f")}).SerializeToString()
        return lambda: cb.Session(queue, content, provider="opencl")

    rivals = {nodes: loader(nodes) for nodes in (500, 5000)}
    for nodes, seconds in compare(rivals, 500).items():
        tracemalloc.start()
        rivals[nodes]()
        peak = f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        tracemalloc.stop()
        row("Loading", {"nodes": str(nodes), "time": duration(seconds), "peak memory": peak})
