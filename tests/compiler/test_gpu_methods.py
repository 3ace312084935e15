"""Every method that the rules offer a GPU, against NumPy or ONNX Runtime."""

import contextlib
import itertools

import numpy as np
import pytest

import clbridge as cb
from clbridge.compiler.layers import Stencil
from clbridge.compiler.methods import methods_for
from clbridge.compiler.methods.gpu_methods import MatrixVector, SmallWindow, Tiled
from clbridge.compiler.target import Target
from clbridge.opencl import programs
from tests.support import gpu_programs, machine
from tests.support.gpu_programs import offered, using
from tests.support.graphs import Graph, assert_agree
from tests.support.planning import AMPERE, CARD, CARDS

pytestmark = [pytest.mark.kernels, pytest.mark.sweep(sample=1), pytest.mark.costly]

PRODUCTS, SLIDES = offered()
#: Where a build is slow, a few stand for the rest.
SOME_PRODUCTS = (
    Tiled(64, 64, 8, 8, split=2),
    Tiled(128, 16, 8),
    Tiled(32, 32, split=4),
    MatrixVector(4, 128),
)
SOME = (*SOME_PRODUCTS, SmallWindow(4, 128))


def each(methods):
    marks = [[pytest.mark.long] * (method not in SOME) for method in methods]
    cases = [pytest.param(m, marks=k * machine.BRIEF) for m, k in zip(methods, marks, strict=True)]
    return pytest.mark.parametrize("method", cases, ids=repr)


def normal(*shape, dtype="f"):
    return (4 * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def channels_last(g, batch, channels, *size, dtype="f"):
    x = g.input(normal(batch, *size, channels, dtype=dtype))
    return g.node("Transpose", x, perm=[0, len(size) + 1, *range(1, len(size) + 1)])


def convolution(g, channels, filters, size=(9, 8), window=(3, 2), groups=1, **attributes):
    """With a bias, so that the fused operators load something too."""
    x = channels_last(g, 2, groups * channels, *size)
    w, bias = normal(groups * filters, channels, *window), normal(groups * filters)
    return g.node("Conv", x, g.weight(w), g.weight(bias), group=groups, **attributes)


@contextlib.contextmanager
def work_groups_of(most):
    """As on a device whose kernels take no larger work group."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs.BuiltProgram, "group_limit", lambda *_: most)
        yield


@pytest.mark.sweep(sample=2)
@each(PRODUCTS)
def test_convolution(queue, poisoned_arena, method):
    """The pixels, the columns and the rows each end in a part of a tile, and take more than one."""
    g = Graph()
    columns = method.columns + 7 if isinstance(method, Tiled) else 23
    size = (9, 8) if isinstance(method, Tiled) else (3, 2)
    y = convolution(g, 12, columns, size, pads=[1, 0, 1, 1])
    with using(method):
        g.check(queue, "gpu", [y])


@pytest.mark.sweep
@pytest.mark.parametrize("method", SOME_PRODUCTS, ids=repr)
def test_windows_of_every_kind(queue, poisoned_arena, method):
    g, size = Graph(), (5, 4)
    outputs = [
        convolution(g, 1, 5, (40,), (19,), strides=[3], pads=[4, 9]),
        convolution(g, 3, 6, size, groups=2, dilations=[2, 3], strides=[2, 1], pads=[2, 1, 0, 3]),
        convolution(g, 4, 5, (3, 2, 3), (2, 2, 2), pads=[1, 0, 1, 0, 1, 1]),
        convolution(g, 150, 5, size, (1, 1)),
    ]
    with using(method):
        g.check(queue, "gpu", outputs)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i4", "u8"])
@pytest.mark.parametrize("rows", [2, 37])
def test_products_of_other_types(queue, poisoned_arena, dtype, rows):
    if dtype == "f8" and "cl_khr_fp64" not in queue.device.extensions:
        pytest.skip("the device has no float64")
    g, a, b = (
        Graph(),
        abs(normal(2, rows, 132)).astype(dtype),
        abs(normal(2, 132, 19)).astype(dtype),
    )
    y = g.node("MatMul", g.input(a), g.input(b))
    session = cb.Session(queue, g.model({y: a.dtype}), provider=("opencl", {"kernels": "gpu"}))
    expected = (a.astype("d") @ b.astype("d")).astype(dtype)
    assert_agree(session.run(g.feeds), {y: expected}, {"f2": 1e-3}.get(dtype, 1e-12))


@pytest.mark.parametrize("method", SOME_PRODUCTS, ids=repr)
def test_an_infinite_value_stays_in_its_row_and_column(queue, poisoned_arena, method):
    g, a, b = Graph(), abs(normal(5, 20)), abs(normal(20, 6))
    a[-1, -1] = b[-1, -1] = np.inf
    with using(method):
        g.check(queue, "gpu", [g.node("MatMul", g.input(a), g.input(b))])


@pytest.mark.sweep(sample=2)
@each(SLIDES)
def test_depthwise_convolution(queue, poisoned_arena, method):
    g = Graph()
    outputs = [
        convolution(g, 1, 1, (5, 11), (3, 3), groups=8, pads=[1] * 4),
        convolution(g, 1, 1, (6, 19), (3, 3), groups=8, pads=[2, 3, 1, 0], dilations=[2, 3]),
    ]
    with using(method):
        g.check(queue, "gpu", outputs)


def test_small_windows_of_every_kind(queue, poisoned_arena):
    g = Graph()
    window = {"kernel_shape": [2, 3], "strides": [1, 2], "pads": [1, 1, 0, 2], "ceil_mode": 1}
    outputs = [
        convolution(g, 1, 2, (4, 23), (2, 5), groups=3, strides=[2, 2], dilations=[1, 2]),
        g.node("MaxPool", channels_last(g, 1, 8, 4, 13, dtype="i1"), **window),
        *(
            g.node("AveragePool", channels_last(g, 1, 4, 4, 12), count_include_pad=n, **window)
            for n in (0, 1)
        ),
    ]
    with using(SmallWindow(4)):
        g.check(queue, "gpu", outputs)


@pytest.mark.sweep
@pytest.mark.parametrize("most", [1, 8] if machine.BRIEF else [1, 2, 8, 32])
def test_a_device_with_small_work_groups(queue, poisoned_arena, most):
    for method in SOME_PRODUCTS:
        g = Graph()
        with using(method), work_groups_of(most):
            g.check(queue, "gpu", [convolution(g, 12, 21, (4, 3), pads=[1, 0, 1, 1])])
    g = Graph()
    x = g.input(normal(70, 19))
    outputs = [g.node("Softmax", x), g.node("ReduceSum", x, g.weight([0]))]
    with work_groups_of(most):
        g.check(queue, "gpu", outputs)


def test_long_columns_are_summed_in_parts(queue, poisoned_arena):
    g = Graph()
    g.check(queue, "gpu", [g.node("GlobalAveragePool", channels_last(g, 2, 11, 37, 31))])


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_softmax_of_which_most_is_masked(queue, op_type):
    g, x = Graph(), np.full((3, 300), -np.inf, "f")
    x[:, [5, 299]] = normal(3, 2) - 200
    y = g.node(op_type, g.input(x))
    shifted = x.astype("d") - x.max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    session = cb.Session(queue, g.model({y: x.dtype}), provider=("opencl", {"kernels": "gpu"}))
    expected = np.exp(logs) if op_type == "Softmax" else logs
    assert_agree(session.run(g.feeds), {y: expected.astype("f")}, 1e-5)


def test_normalisation_far_from_zero(queue):
    g, x = Graph(), normal(3, 389) + 1000
    y = g.node("LayerNormalization", g.input(x), g.weight(np.ones(389, "f")), epsilon=0.0)
    wide = x.astype("d")
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    session = cb.Session(queue, g.model({y: x.dtype}), provider=("opencl", {"kernels": "gpu"}))
    assert_agree(session.run(g.feeds), {y: expected.astype("f")}, 1e-4)


def test_the_rules_give_small_layers_enough_work_items():
    def default(pixels, columns, units=40, fixed=True):
        target = Target(CARD._replace(compute_units=units), fixed=fixed)
        return methods_for(target, gpu_programs.product(pixels, 1024, columns))[0]

    assert default(10_000, 512).split == default(49, 512, units=2).split == 1
    assert default(49, 512, units=32).split == 4
    assert default(49, 1024, units=32).split == 2
    assert isinstance(default(1, 1000), MatrixVector)
    assert all(default(n, 512, fixed=False) == default(n, 512) for n in (1, 49, 10_000))


@pytest.mark.parametrize("window", [(3, 1, 1), (7, 7, 1)])
def test_a_convolution_with_one_pixel_streams_its_weights(window):
    layer = gpu_programs.product(1, 512, 512).replace(stencil=Stencil(window, window))
    assert type(methods_for(Target(CARD), layer)[0]).__name__ == "MatrixVector"


@pytest.mark.sweep(sample=9)
@pytest.mark.parametrize("card", CARDS)
def test_a_layer_has_at_most_three_defaults_over_all_sizes(card):
    target = Target(CARDS[card], matrix_unit=CARDS[card].matrix_unit)
    shapes = itertools.product((32, 768, 4096), (10, 32, 64, 384, 3072), ("f", "f2"))
    stencils = None, Stencil((9, 9, 1), (3, 3, 1)), Stencil((9, 9, 1), (7, 7, 1))
    for (rows, columns, dtype), stencil in itertools.product(shapes, stencils):
        layers = (gpu_programs.product(3**n, rows, columns, dtype) for n in range(12))
        defaults = {methods_for(target, x.replace(stencil=stencil))[0] for x in layers}
        assert 1 <= len(defaults) <= 3


def test_only_amd_and_nvidia_get_the_largest_register_tile():
    layer = gpu_programs.product(50_000, 1024, 512)
    cards = AMPERE, CARDS["gfx1030"], CARDS["dg2"], CARD
    assert [methods_for(Target(c), layer)[0].item_columns for c in cards] == [8, 8, 4, 4]
