"""What the GPU variant plans for a card with 40 compute units, and what free sizes cost it."""

import io

import numpy as np
import onnx
import pytest

import clbridge as cb
from benchmarks import networks
from clbridge.cli.report import duration
from tests.support import machine, planning
from tests.support.graphs import Graph, assert_agree
from tests.support.memory import tensor_of
from tests.support.planning import CARD, profile_with


def vit_b():
    torch, transformers = machine.module("torch"), machine.module("transformers")
    model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False).eval()
    x, file = torch.zeros(1, 3, 224, 224), io.BytesIO()
    torch.onnx.export(model, (x,), file, opset_version=17, dynamo=False)
    return file.getvalue(), [x.numpy()]


@pytest.mark.parametrize("name", [*networks.NAMES, "vit_b"])
def test_launches(row, tmp_path, name):
    network = name != "vit_b" and networks.load(name, tmp_path)
    source, feed = (network.path, network.feed) if network else vit_b()
    cells = {}
    for label, half in ("float32", False), ("float16", True):
        cells[label] = str(len(list(planning.compiled(source, feed, half=half).plan.launches())))
    row("Launches", {"model": name, **cells})


def one_row(folder):
    g, noise = Graph(), np.random.default_rng(0)
    x, w = noise.random((1, 768), "f"), noise.random((768, 50_257), "f")
    y = g.node("MatMul", g.input(x), g.weight(w))
    model = g.model({y: x.dtype})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    onnx.save(model, path := folder / "row.onnx")
    return networks.Network("one row times 768x50257", path, g.feeds, {y: x @ w}, None)


@pytest.mark.parametrize("name", ["one row", "yunet_n_dynamic", "resnet18", "minilm"])
def test_free_sizes(queue, compare, row, tmp_path, name):
    network = one_row(tmp_path) if name == "one row" else networks.load(name, tmp_path)
    fixed = onnx.load(network.path)
    for x in (x for x in fixed.graph.input if x.name in network.feed):
        for axis, n in zip(x.type.tensor_type.shape.dim, network.feed[x.name].shape, strict=True):
            axis.dim_value = n
    feed = {key: tensor_of(queue, x) for key, x in network.feed.items()}

    def call(source):
        with profile_with(queue, compute_units=CARD.compute_units):
            session = cb.Session(queue, source, provider=("opencl", {"kernels": "gpu"}))
        assert_agree(out := session.run(feed), network.expected, 1e-4)
        return lambda: session.run(feed, out=out)

    times = compare({"free": call(network.path), "fixed": call(fixed)}, "free")
    cells = {key: duration(seconds) for key, seconds in times.items()}
    ratio = f"{times['free'] / times['fixed']:.2f}"
    row("Free sizes in the GPU variant", {"model": network.name, **cells, "ratio": ratio})
