"""The widths of the loads and stores that NVIDIA's compiler makes of the models' kernels."""

import collections

import numpy as np
import pytest

from clbridge.compiler.layers import Product
from clbridge.plans.commands import Launch
from tests.support import gpu_compilers, ptx
from tests.support.gpu_compilers import NVIDIA, compile_for
from tests.support.gpu_programs import models, source_of
from tests.support.graphs import Graph
from tests.support.planning import CARDS, compiled

pytestmark = [pytest.mark.compilers, pytest.mark.unguarded]

C = 96
PADS = {"pads": [1] * 4}


@pytest.fixture(scope="module", autouse=True)
def compilers():
    gpu_compilers.folder()


def on_picture(op_type, *weights, **attributes):
    """An operator between two tensors that have their channels last, as a model's own do."""

    def build(g, ones):
        x = g.node("Transpose", g.input(ones(2, 40, 40, C)), perm=[0, 3, 1, 2])
        y = g.node(op_type, x, *(g.weight(ones(*shape)) for shape in weights), **attributes)
        return g.node("Transpose", g.node("Relu", y), perm=[0, 2, 3, 1])

    return build


def on_rows(op_type, *weights, rows=200, **attributes):
    def build(g, ones):
        x = g.input(ones(rows, 4 * C))
        return g.node(op_type, x, *(g.weight(ones(*shape)) for shape in weights), **attributes)

    return build


def two_inputs(op_type):
    return lambda g, ones: g.node(op_type, g.input(ones(C, C)), g.input(ones(C, C)))


LAYERS = {
    "convolution": on_picture("Conv", (C, C, 3, 3), (C,), **PADS),
    "strided convolution": on_picture("Conv", (32, C, 3, 3), strides=[2, 2], **PADS),
    "1x1 convolution": on_picture("Conv", (C, C, 1, 1), (C,)),
    "transposed convolution": on_picture("ConvTranspose", (C, 32, 4, 4), strides=[2, 2], **PADS),
    "depthwise": on_picture("Conv", (C, 1, 3, 3), (C,), group=C, **PADS),
    "max pool": on_picture("MaxPool", kernel_shape=[3, 3], strides=[2, 2]),
    "average pool": on_picture("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "global pool": on_picture("GlobalAveragePool"),
    "instance norm": on_picture("InstanceNormalization", (C,), (C,)),
    "product": on_rows("Gemm", (4 * C, C), (C,)),
    "product of one row": on_rows("Gemm", (4 * C, C), (C,), rows=1),
    "product of two inputs": two_inputs("MatMul"),
    "layer norm": on_rows("LayerNormalization", (4 * C,), (4 * C,)),
    "softmax": on_rows("Softmax"),
    "sum of two": two_inputs("Add"),
    "bias": on_rows("Add", (4 * C,)),
    "activation": on_rows("Sigmoid"),
}


def widths(launch, target):
    """The widths of the launch's loads and of its stores, each with its count."""
    reports = compile_for(target, source_of(launch.kernel.program))
    (report,) = (report for report in reports if report.kernel == launch.kernel.name)
    found = {"load": collections.Counter(), "store": collections.Counter()}
    for name, count in report.instructions.items():
        if width := ptx.global_bytes(name):
            found["store" if name.startswith("st.") else "load"][width] += count
    return found["load"], found["store"]


def launches_of(plan):
    return [command for command in plan.commands if isinstance(command, Launch)]


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("sizes", ["fixed", "free"])
@pytest.mark.parametrize(("dtype", "unit"), [("f4", None), ("f2", None), ("f2", "nvidia")])
@pytest.mark.parametrize("name", LAYERS)
def test_every_load_and_store_moves_16_bytes(name, dtype, unit, sizes, target):
    g = Graph()
    y = LAYERS[name](g, lambda *shape: np.ones(shape, dtype))
    source, fixed = g.model({y: np.dtype(dtype)}), sizes == "fixed"
    plan, _ = compiled(source, g.feeds, CARDS[target], fixed=fixed, matrix_unit=unit)
    assert launches_of(plan)
    for launch in launches_of(plan):
        loads, stores = widths(launch, target)
        if launch.kernel.name == "matrix":  # Only the unit's check has it store its bare sums.
            stores -= collections.Counter({4: 1})
        assert set(loads) == set(stores) == {16}, (launch.kernel.name, loads, stores)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", ["yolox_nano", "waifu2x_upconv7", "resnet50", "minilm"])
def test_a_models_products_load_16_bytes_after_the_first_layer(name, half):
    plan, layers = compiled(*models()[name], CARDS["sm_86"], half=half)
    _, *products = (n for n, layer in enumerate(layers) if isinstance(layer, Product))
    launches = [launch for launch in launches_of(plan) if launch.layer.number in products]
    assert len(launches) >= len(products) > 0
    for launch in launches:
        (report,) = compile_for("sm_86", source_of(launch.kernel.program))
        loop = max(report.loops, key=lambda loop: loop["fma.rn.f32"])
        assert set(map(ptx.global_bytes, loop)) == {None, 16}, launch.layer
