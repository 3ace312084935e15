"""Sums of any length agree with float64, to 1e-4 of the sum of their terms' magnitudes."""

import math

import numpy as np
import pytest

import clbridge as cb
from tests.support import machine, planning
from tests.support.graphs import Graph

pytestmark = [
    pytest.mark.sweep(sample=1),
    pytest.mark.skipif(machine.SIMULATED, reason="such sums take hours in a simulator"),
]


def equal(*shape):
    """Equal terms all round the same way."""
    return np.full(shape, 0.7, "f")


def one_large(*shape):
    """After the first term, each is just too small to change a float32 sum."""
    values = np.full(shape, 5.9e-8, "f")
    values[..., 0] = 1
    return values


terms = pytest.mark.parametrize("terms", [equal, one_large])


def check(queue, kernels, g, y, expected):
    session = cb.Session(
        queue, g.model({y: np.dtype("f")}), provider=("opencl", {"kernels": kernels})
    )
    np.testing.assert_allclose(session.run(g.feeds)[y].get(), expected, 1e-4)


@terms
@pytest.mark.parametrize(
    ("rows", "length", "columns"),
    [(3, 1920 * 1080, 3), (1, 300_001, 40), (20, 300_001, 19), (70, 3000, 70), (70, 4609, 70)],
)
def test_a_product(queue, kernels, poisoned_arena, terms, rows, length, columns):
    g, a, b = Graph(), terms(rows, length), equal(length, columns)
    y = g.node("Relu", g.node("MatMul", g.input(a), g.input(b)))
    check(queue, kernels, g, y, a[:, :1].astype("d") * 0 + a[0].sum(dtype="d") * b[:1].astype("d"))


@pytest.mark.sweep
def test_a_long_product_needs_little_memory_and_fills_the_card(queue, kernels):
    g, x = Graph(), np.ones((1, 7680 * 4320), "f")
    y = g.node("MatMul", name := g.input(x), g.node("Transpose", name))
    plan, _ = planning.compiled(g.model({y: x.dtype}), [x], cpu=kernels == "cpu")
    first = next(plan.launches())
    assert sum(ref.layout.nbytes for ref in plan.scratch) < x.nbytes / 1000
    assert math.prod(first.grid) // math.prod(first.group) > 100
    check(queue, kernels, g, y, [[33_177_600]])


@pytest.mark.parametrize(("rows", "columns"), [(1, 40), (20, 19), (64, 64)])
def test_few_outputs_are_split_over_work_groups(rows, columns):
    g, a, b = Graph(), equal(rows, 200_000), equal(200_000, columns)
    y = g.node("MatMul", g.input(a), g.weight(b))
    first = next(planning.compiled(g.model({y: a.dtype}), [a]).plan.launches())
    assert math.prod(first.grid) // math.prod(first.group) >= planning.CARD.compute_units


@terms
def test_einsum(queue, kernels, terms):
    g, x = Graph(), terms(2, 3, 700_000).reshape(2, 3, 700, 1000)
    y = g.node("Einsum", name := g.input(x), g.node("Sqrt", name), equation="bchw,bdhw->bcd")
    check(queue, kernels, g, y, np.full((2, 3, 3), (x[0, 0].astype("d") ** 1.5).sum()))


@terms
@pytest.mark.parametrize("length", [8000, 3_000_001])
@pytest.mark.parametrize("along", ["rows", "columns"])
def test_a_reduction(queue, kernels, poisoned_arena, terms, length, along):
    g, x = Graph(), terms(20 if length < 10_000 else 2, length)
    given, axis = (x, 1) if along == "rows" else (x.T.copy(), 0)
    y = g.node("ReduceSum", g.input(given), g.weight([axis]), keepdims=0)
    check(queue, kernels, g, y, x.sum(1, dtype="d"))


@pytest.mark.parametrize("length", [60_001, 250_000, 1_000_000])
def test_norms(queue, kernels, length):
    g, x = Graph(23), equal(2, length)
    x[1] = np.log(one_large(length))
    name, wide = g.input(x), x.astype("d")
    y = g.node(
        "Concat",
        g.node("Softmax", name),
        g.node("RMSNormalization", name, g.weight([1], "f")),
        axis=0,
    )
    softmax = np.exp(wide) / np.exp(wide).sum(1, keepdims=True)
    check(queue, kernels, g, y, np.r_[softmax, wide / np.sqrt((wide**2).mean(1)[:, None] + 1e-5)])


@terms
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("op_type", ["AveragePool", "depthwise", "dense"])
def test_a_large_window(queue, kernels, poisoned_arena, terms, padding, op_type):
    g, size = Graph(), (300, 1000)
    x, pads = terms(1, 2, math.prod(size)).reshape(1, 2, *size), [0, padding] * 2
    wide = np.pad(x[0, 0].astype("d"), [(0, 0), (padding, padding)])
    sums = np.array([wide[:, n : n + size[1]].sum() for n in range(1 + 2 * padding)])
    if op_type == "AveragePool":
        y = g.node(op_type, g.input(x), kernel_shape=size, pads=pads, count_include_pad=1)
        sums /= math.prod(size)
    else:
        groups = 2 if op_type == "depthwise" else 1
        w = g.weight(np.ones((2, 2 // groups, *size), "f"))
        y, sums = g.node("Conv", g.input(x), w, pads=pads, group=groups), sums * 2 / groups
    check(queue, kernels, g, y, np.broadcast_to(sums, (1, 2, 1, len(sums))))


def test_attention_over_many_keys(queue, kernels):
    g, keys = Graph(), 100_000
    scores = g.node("MatMul", g.input(equal(20, 4)), g.input(equal(4, keys)))
    y = g.node("MatMul", g.node("Softmax", scores), g.input(equal(keys, 20)))
    check(queue, kernels, g, y, equal(20, 20))


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_an_integer_mean_does_not_wrap(queue, kernels, dtype):
    limits, g = np.iinfo(dtype), Graph()
    x = np.random.default_rng(0).integers(limits.min, limits.max, (5, 9001), dtype, endpoint=True)
    x[0], x[1], x[2, 1:] = limits.max, limits.min, 0
    totals = [sum(row) for row in x.tolist()]
    expected = [abs(total) // 9001 * (-1 if total < 0 else 1) for total in totals]
    for given in (g.input(x), g.weight(x)):
        y = g.node("ReduceMean", given, g.weight([1]), keepdims=0)
        session = cb.Session(
            queue, g.model({y: x.dtype}), provider=("opencl", {"kernels": kernels})
        )
        assert session.run(g.feeds)[y].get().tolist() == expected


def test_the_mean_of_a_large_integer_picture(queue, kernels):
    g = Graph()
    y = g.node("ReduceMean", g.input(np.full((3000, 4000), 200, "i4")), keepdims=0)
    session = cb.Session(
        queue, g.model({y: np.dtype("i4")}), provider=("opencl", {"kernels": kernels})
    )
    assert session.run(g.feeds)[y].get() == 200
