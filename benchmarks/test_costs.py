"""Single operators at awkward sizes, on provider="opencl" against ONNX Runtime's CPU provider."""

import functools

import numpy as np
import onnx
import pyopencl as cl
import pytest

from benchmarks.networks import Network
from benchmarks.test_opencl_provider import against_runtime
from clbridge.cli.report import duration
from tests.support import boxes, costs
from tests.support.graphs import RandomGraph
from tests.support.models import plain_run
from tests.support.native import ADD4, VALUES, native


def suppression():
    g, (corners, _) = RandomGraph(0), boxes.scene(0, 1, 8400, 80)
    given = g.input(corners), g.input(g.noise.random((1, 80, 8400), "f") ** 200)
    rules = g.weight([100]), g.weight([0.5], "f"), g.weight([0.25], "f")
    return g.model({g.node("NonMaxSuppression", *given, *rules): np.dtype("i8")}), g.feeds


def nonzero():
    g = RandomGraph(0)
    y = g.node("NonZero", g.input(g.normal(1080, 1920) > 2))
    return g.model({y: np.dtype("i8")}), g.feeds


def roi_align():
    g = RandomGraph(0)
    corners = np.sort(g.noise.uniform(0, 100, (300, 2, 2)), 1).reshape(-1, 4).astype("f")
    given = map(g.input, (g.normal(1, 256, 100, 100), corners, np.zeros(300, "i8")))
    y = g.node("RoiAlign", *given, output_height=7, output_width=7, sampling_ratio=2)
    return g.model({y: np.dtype("f")}), g.feeds


def deform_conv():
    g = RandomGraph(0)
    x, offsets = g.input(g.normal(1, 64, 80, 80)), g.input(g.normal(1, 18, 80, 80))
    y = g.node("DeformConv", x, g.weight(g.normal(64, 64, 3, 3)), offsets, pads=[1] * 4)
    return g.model({y: np.dtype("f")}), g.feeds


CASES = {
    "NonMaxSuppression, 8,400 boxes of 80 classes": suppression,
    "NonZero, 1080p": nonzero,
    "RoiAlign, 300 regions": roi_align,
    "DeformConv, 64 channels of 80x80": deform_conv,
    "LSTM, 5,000 steps": lambda: costs.lstm(5000),
    "ConvTranspose, dilation 64": lambda: costs.dilated_transpose(64),
    "Col2Im, blocks of 16": lambda: costs.col2im(16, 16),
    "Col2Im, blocks of 64, 8 apart": lambda: costs.col2im(64, 8),
    "ScatterElements, 4 million into 1,000": lambda: costs.scatter(4 * 10**6, 1000),
    "ScatterElements, 4 million into a million": lambda: costs.scatter(4 * 10**6, 10**6),
    **{
        f"{op_type}, {channels} channels, stride {stride}": functools.partial(
            costs.window, op_type, channels, stride=stride
        )
        for op_type in ("MaxPool", "AveragePool", "Conv")
        for channels, stride in ((3, 1), (8, 2))
    },
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator(queue, compare, row, tmp_path, name):
    source, feed = CASES[name]()
    onnx.save(source, path := tmp_path / "model.onnx")
    network = Network(name, path, feed, plain_run(path, feed), None)
    call = network.checked_call(queue, network.session(queue))
    cells, ratio = against_runtime(compare, call, network)
    row("Single operators", {"case": name, **cells, "ratio": f"{ratio:.2f}"})


@pytest.mark.parametrize("name", ["runs behind one event", "calls of a function"])
def test_what_must_take_linear_time(queue, compare, row, name):
    session, sources = native(queue, ADD4), {n: costs.calls(n)[0] for n in (1000, 4000)}

    def waiting_runs(count):
        gate = cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, wait_for=[gate])
        for _ in range(count):
            session.run({"a": VALUES, "b": VALUES}, is_blocking=False)
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()

    def loading(count):
        native(queue, sources[count], dims={"N": 3})

    function = waiting_runs if name.startswith("runs") else loading
    times = compare({f"{n:,}": functools.partial(function, n) for n in sources}, "1,000")
    cells = {count: duration(seconds) for count, seconds in times.items()}
    row("Growth", {"case": name, **cells, "ratio": f"{times['4,000'] / times['1,000']:.2f}"})
