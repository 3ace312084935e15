"""The layers that need no launch of their own, and the methods that join two layers."""

import numpy as np
import pytest

import clbridge as cb
from clbridge.compiler.methods.gpu_methods import Paired, Patches
from clbridge.opencl import tracing
from tests.compiler.test_gpu_methods import channels_last, normal
from tests.compiler.test_models import MODELS
from tests.support import planning
from tests.support.graphs import Graph, assert_agree

pytestmark = pytest.mark.sweep(sample=1)


def launched(queue, kernels, g, outputs, tolerance=1e-4):
    """The kernels of a run, whose results must be ONNX Runtime's."""
    expected = g.expected(outputs)
    model = g.model({name: y.dtype for name, y in expected.items()})
    session = cb.Session(
        queue, model, provider=("opencl", {"kernels": kernels}), cpu_fallback=False
    )
    with tracing.recording() as trace:
        found = session.run(g.feeds)
    assert_agree(found, expected, tolerance)
    return [command.name for command in trace.commands if command.layer]


def conv(g, x, channels, filters, window=(1, 1), dtype="f", **attributes):
    depth = channels // attributes.get("group", 1)
    w, bias = (normal(*shape, dtype=dtype) / 8 for shape in ((filters, depth, *window), (filters,)))
    return g.node("Conv", x, g.weight(w), g.weight(bias), **attributes)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("channels", "filters", "window", "dtype", "attributes"),
    [
        (40, 70, (3, 3), "f", {"pads": [1] * 4}),
        (20, 27, (5, 2), "f", {"strides": [2, 1], "dilations": [1, 3], "pads": [2, 0, 1, 4]}),
        (8, 5, (3, 3), "f", {"strides": [2, 2]}),
        (22, 64, (3, 3), "f", {"pads": [1] * 4}),
        (40, 32, (3, 3), "f2", {"pads": [1] * 4}),
        (19, 16, (3, 3), "f2", {"pads": [1] * 4}),
    ],
)
def test_a_depthwise_and_a_pointwise_layer(
    queue, poisoned_arena, channels, filters, window, dtype, attributes
):
    g = Graph()
    x = g.node("Neg", channels_last(g, 2, channels, 7, 6, dtype=dtype))
    y = conv(g, x, channels, channels, window, dtype, group=channels, **attributes)
    y = conv(g, g.node("Mul", y, g.node("Sigmoid", y)), channels, filters, dtype=dtype)
    kernels = launched(queue, "gpu", g, [g.node("Relu", y)], 1e-4 if dtype == "f" else 3e-3)
    assert kernels == ["elementwise", "convolve_pair"]


def methods_of(g, y, **facts):
    layers = planning.compiled(
        g.model({y: np.dtype("f")}), g.feeds, planning.CARD._replace(**facts)
    ).layers
    return [type(getattr(layer, "method", None)) for layer in layers]


def test_a_pair_that_fills_the_card_stays_two_launches():
    g = Graph()
    y = conv(g, conv(g, channels_last(g, 1, 64, 60, 60), 64, 64, (3, 3), group=64), 64, 64)
    assert methods_of(g, y) == [Paired]
    assert len(methods_of(g, y, compute_units=8)) == 2


def test_tuning_compares_a_pair_with_its_two_launches(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("CLBRIDGE_CACHE", str(tmp_path))
    g = Graph()
    y = conv(g, conv(g, channels_last(g, 1, 16, 12, 12), 16, 16, (3, 3), group=16), 16, 16)
    options = {"kernels": "gpu", "tune": "inf"}
    session = cb.Session(queue, g.model({y: np.dtype("f")}), provider=("opencl", options))
    assert_agree(session.run(g.feeds), g.expected([y]), 1e-4)
    (stored,) = (tmp_path / "tuning").iterdir()
    assert all(text in stored.read_text() for text in ("after a", "Tiled("))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("channels", "filters", "window", "attributes"),
    [
        (3, 16, (3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        (1, 35, (7, 5), {"strides": [1, 2], "pads": [3, 0, 4, 2]}),
        (6, 10, (2, 3), {"group": 2}),
    ],
)
def test_a_first_layer(queue, poisoned_arena, channels, filters, window, attributes):
    g, x = Graph(), normal(2, channels, 19, 37)
    x[1, 0, 0, 0] = np.inf  # The padding must not take its place from there.
    y = conv(g, g.input(x), channels, filters, window, **attributes)
    assert methods_of(g, y, vendor="amd") == [Patches]
    with planning.profile_with(queue, vendor="amd"):
        assert launched(queue, "gpu", g, [y]) == ["convolve_patches"]


@pytest.mark.kernels
def test_a_value_that_others_read_too_is_made_in_its_concatenation(queue, kernels, poisoned_arena):
    g = Graph()
    first = conv(g, channels_last(g, 1, 16, 5, 6), 16, 16)
    pooled = g.node("MaxPool", first, kernel_shape=[3, 3], pads=[1] * 4)
    y = conv(g, g.node("Concat", first, pooled, conv(g, pooled, 16, 16), axis=1), 48, 16)
    assert len(launched(queue, kernels, g, [y])) == 4


def test_a_concatenation_is_made_in_the_output(queue, kernels, poisoned_arena):
    g = Graph()
    x = g.input(normal(5, 16))
    parts = [g.node("Softmax", x), g.node("MatMul", x, g.weight(normal(16, 21)))]
    assert len(launched(queue, kernels, g, [g.node("Concat", *parts, axis=1)])) == 2


def test_a_copy_that_is_changed_later_stays(queue, kernels, poisoned_arena):
    g = Graph()
    x = g.node("Softmax", g.input(normal(5, 16)))
    changed = g.node("ScatterND", x, g.weight([[2]]), g.input(normal(1, 16)))
    launched(queue, kernels, g, [g.node("Sub", g.node("Softmax", changed), x)])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0), (0, 3, 1, 2)])
def test_slices_on_a_grid_are_one_copy(queue, kernels, poisoned_arena, order):
    g = Graph()
    x, rest = g.input(normal(1, 3, 6, 8)), [g.weight(n) for n in ([9, 9], [2, 3], [2, 2])]
    parts = [g.node("Slice", x, g.weight(divmod(n, 2)), *rest) for n in order]
    count = len(launched(queue, kernels, g, [g.node("Concat", *parts, axis=1)]))
    assert count == (4 if order == (0, 3, 1, 2) else 1)


WINDOWS = {
    "dense": lambda g, x: conv(g, x, 16, 16, (3, 3), pads=[0, 1, 0, 0]),
    "pointwise": lambda g, x: conv(g, x, 16, 16),
    "depthwise": lambda g, x: conv(g, x, 16, 16, (3, 3), group=16, strides=[2, 2]),
    "mean": lambda g, x: g.node("AveragePool", x, kernel_shape=[3, 2], pads=[1, 1, 0, 0]),
    "mean of all": lambda g, x: g.node(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2], count_include_pad=1
    ),
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_a_window_takes_the_place_of_a_pad(queue, kernels, poisoned_arena, kind):
    g = Graph()
    x = g.node("Pad", channels_last(g, 1, 16, 5, 7), g.weight([0, 0, 4, -1, 0, 0, 1, 2]))
    assert len(launched(queue, kernels, g, [WINDOWS[kind](g, x)])) == 1


def test_a_pad_is_found_behind_a_transpose(queue, kernels, poisoned_arena):
    g = Graph()
    x = g.node("Pad", g.input(normal(1, 6, 6, 16)), g.weight([0, 2, 0, 0, 0, 0, 2, 0]))
    for perm in [0, 3, 1, 2], [0, 3, 2, 1]:
        y = WINDOWS["depthwise"](g, g.node("Transpose", x, perm=perm))
        assert len(launched(queue, kernels, g, [y])) == 1


def test_any_other_pad_stays(queue, kernels, poisoned_arena):
    g = Graph()
    x, widths = channels_last(g, 1, 16, 5, 7), g.weight([0, 0, 1, 1, 0, 0, 1, 1])
    outputs = [
        WINDOWS["depthwise"](g, g.node("Pad", x, widths, g.weight(3, "f"))),
        g.node("MaxPool", g.node("Pad", x, widths), kernel_shape=[2, 2]),
    ]
    launched(queue, kernels, g, outputs)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["f", "f2"])
def test_the_products_for_q_k_and_v_are_one(queue, kernels, poisoned_arena, dtype):
    """Only Q has both a bias and a scale."""
    g = Graph()
    x, scale = g.input(normal(1, 11, 24, dtype=dtype) / 4), g.weight(0.25, dtype)
    noise = np.random.default_rng(0)

    def projection(perm, bias=True):
        y = g.node("MatMul", x, g.weight(noise.normal(0, 0.3, (24, 32)), dtype))
        y = g.node("Add", g.weight(noise.normal(size=32), dtype), y) if bias else y
        return g.node("Transpose", g.node("Reshape", y, g.weight([1, 11, 2, 16])), perm=perm)

    q = g.node("Mul", projection([0, 2, 1, 3]), scale)
    k = g.node("Mul", projection([0, 2, 3, 1], bias=False), scale)
    y = g.node("MatMul", g.node("Softmax", g.node("MatMul", q, k)), projection([0, 2, 1, 3]))
    names = launched(queue, kernels, g, [y], 1e-4 if dtype == "f" else 3e-3)
    assert names.count("convolve") == names.count("attend") == 1 and len(names) <= 3


def test_an_overflow_in_joined_products_names_them_all(queue):
    g = Graph()
    x = g.input(np.full((16, 64), 100, "f2"))
    q, v = (g.node("MatMul", x, g.weight(np.full((64, 64), n, "f2"))) for n in (0.01, 2000))
    model = g.model({g.node("MatMul", q, g.node("Transpose", v)): np.dtype("f2")})
    session = cb.Session(queue, model, provider=("opencl", {"kernels": "gpu"}))
    with pytest.raises(cb.BridgeError, match=f"makes '{q}' or that makes '{v}' gave a value"):
        session.run(g.feeds)


def test_products_with_other_operators_stay_apart(queue, kernels, poisoned_arena):
    g = Graph()
    x = g.input(normal(9, 16))
    a, b, c = (g.node("MatMul", x, g.weight(normal(16, 16) + n)) for n in range(3))
    parts = g.node("Relu", a), g.node("Sub", g.weight(1, "f"), b), g.node("Neg", c)
    launched(queue, kernels, g, [g.node("Softmax", part) for part in parts])


def test_the_detectors_launches(data):
    names = "ultraface_rfb_320", "yunet_n_320_320", "fastestdet", "yolox_nano"
    plans = (planning.compiled(data / "models" / f"{n}.onnx", MODELS[n](data)).plan for n in names)
    assert sum(len(list(plan.launches())) for plan in plans) <= 260


@pytest.mark.parametrize("rows", [1, 40, 5000])
def test_free_sizes_get_the_launches_of_fixed_ones(rows):
    g = Graph()
    y = g.node("MatMul", g.input(np.ones((rows, 768), "f")), g.weight(np.ones((768, 1001), "f")))
    model = g.model({y: np.dtype("f")})
    plans = (planning.compiled(model, g.feeds, fixed=fixed).plan for fixed in (True, False))
    fixed, free = ([(x.kernel.program, x.grid) for x in plan.launches()] for plan in plans)
    assert fixed and fixed == free
