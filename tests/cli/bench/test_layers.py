import json
import types

import numpy as np
import pyopencl as cl
import pytest
from onnx.numpy_helper import from_array

import clbridge as cb
from clbridge.cli.bench import layers
from clbridge.cli.compare.inputs import on_device
from clbridge.opencl import tracing
from clbridge.plans.commands import LayerInfo
from tests.support.models import model

HOSTILE = "a\x1b[2J\n$\\frac$卷"


def network(name="conv"):
    graph = model("""(float[1, 4, 6, 5] x) => (float[1, 8] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  m = MatMul(r, v)
        y = ReduceMax<keepdims = 0, axes = [2, 3]>(m) }""", opset=17)  # fmt: skip
    random = np.random.default_rng(0)
    for key, shape in (("w", (8, 4, 3, 3)), ("v", (5, 6))):
        graph.graph.initializer.append(from_array(random.random(shape, "f") - 0.5, key))
    graph.graph.node[0].name = name
    return graph


def profile(context, graph, x):
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    session = cb.Session(queue, graph, provider="opencl")
    return {x.name: x for x in layers.profile(session, on_device(queue, {"x": x}), 0)}


def test_only_convolutions_and_products_have_gflops(context):
    found = profile(context, network(), np.ones((1, 4, 6, 5), "f"))
    assert [(x.name, x.op_type, x.operations) for x in found.values()] == [
        ("conv", "Conv", 2 * (4 * 3 * 3) * (8 * 6 * 5)),
        ("m", "MatMul", 2 * 5 * (8 * 6 * 6)),
        ("y", "ReduceMax", None),
    ]
    assert found["m"].gflops == pytest.approx(found["m"].operations / found["m"].seconds / 1e9)
    assert found["y"].gflops is None and found["y"].seconds > 0 and found["y"].kernels


@pytest.mark.filterwarnings("ignore:.*Det")
def test_nodes_on_the_cpu_have_a_row(context):
    graph = model("(float[5, 3, 3] x) => (float[5] y) { r = Relu(x)  y = Det(r) }")
    found = profile(context, graph, np.ones((5, 3, 3), "f"))
    assert {"r", layers.ON_CPU, layers.TRANSFERS} <= found.keys()
    assert found[layers.ON_CPU].seconds > 0


def test_a_layer_counts_once_and_a_node_has_the_sum_of_its_layers():
    event = types.SimpleNamespace(wait=lambda: None, profile=types.SimpleNamespace(start=5, end=15))
    copy, split, equal = (
        LayerInfo(place, "up", "ConvTranspose", n) for place, n in enumerate((7, 100, 100))
    )

    def enqueue():
        for kernel, layer in (("elementwise", copy), ("k", split), ("k", split), ("k", equal)):
            tracing.command(kernel, None, event, layer)

    def run(inputs, out=None):
        tracing.timed(tracing.MODEL, enqueue)()

    (found,) = layers.profile(types.SimpleNamespace(run=run), {}, 0)
    assert (found.operations, found.kernels) == (200, {"elementwise": 1, "k": 3})
    assert (found.seconds, found.gflops) == pytest.approx((40e-9, 5))


@pytest.mark.filterwarnings("error:Glyph")
def test_names_reach_the_table_the_plot_and_the_trace_safely(bench, saved, tmp_path):
    plot, trace = tmp_path / "plot.svg", tmp_path / "trace.json"
    flags = "--provider=cpu", "--layers", "--plot", plot, "--trace", trace
    out = bench(saved(network(HOSTILE)), *flags)
    assert "\x1b" not in out and "\na\\x1b[2J\\n$\\frac$卷  " in out
    assert "a\\x1b[2J\\n$\\frac$\\u5377" in plot.read_text("utf-8")
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    named = [e for e in events if e["name"] == HOSTILE]
    assert len(named) >= 20 and named[0]["args"]["op_type"] == "Conv"
    # The chosen provider's timeline is the first, and the layers are beside it.
    assert {e["pid"] for e in named} == {2}
    assert {e["pid"] for e in events if e["cat"] == "inference"} == {1}


def test_the_opencl_providers_trace_and_its_nodes_on_the_cpu(bench, saved, tmp_path):
    graph = "(float[5, 3, 3] x) => (float[5] y) { r = Relu(x)  y = Det(r) }"
    out = bench(saved(graph), "--provider=opencl", "--trace", tmp_path / "trace.json")
    assert "opencl left nodes to the CPU: 1 Det." in out
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(e["cat"], e["name"]) for e in events if e["ph"] == "X"]
    assert spans.count(("kernels", "r")) == spans.count(("inference", "cpu")) == 20
