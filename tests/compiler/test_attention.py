"""Attention as one kernel, from the operator and from the ways in which exporters spell it out."""

import math

import numpy as np
import pytest

import clbridge as cb
from clbridge.compiler import units
from clbridge.opencl import tracing
from tests.compiler.test_gpu_methods import normal
from tests.compiler.test_launches import launched
from tests.support import machine, planning
from tests.support.graphs import Graph, assert_agree

pytestmark = pytest.mark.sweep(sample=1)


class Attention(Graph):
    """Spelt out, with the heads split off by views."""

    def __init__(self, queries=19, keys=13, depth=12, width=21, dtype="f"):
        super().__init__(23)
        self.q, self.k, self.v = (
            self.node("Transpose", self.input(normal(2, n, 3, d, dtype=dtype) / 4), perm=perm)
            for n, d, perm in [
                (queries, depth, [0, 2, 1, 3]),
                (keys, depth, [0, 2, 3, 1]),
                (keys, width, [0, 2, 1, 3]),
            ]
        )
        self.scores = self.node("MatMul", self.q, self.k)

    def weigh(self, scores, guard=lambda shares: shares, axis=-1):
        return self.node("MatMul", guard(self.node("Softmax", scores, axis=axis)), self.v)


@pytest.mark.kernels
def test_attention_with_a_scale_and_a_mask(queue, kernels, poisoned_arena):
    g = Attention(*((5, 7, 3, 9) if machine.SIMULATED else (150, 201)))
    mask = normal(2, 1, 1, 7 if machine.SIMULATED else 201)
    mask[0, ..., : mask.shape[-1] // 2] = -np.inf  # More than one chunk of keys.
    scores = g.node("Add", g.node("Div", g.scores, g.weight(0.3, "f")), g.input(mask))
    y = g.node("Transpose", g.weigh(scores), perm=[0, 2, 1, 3])
    assert launched(queue, kernels, g, [y], 1e-5) == ["attend"]


def test_attention_with_a_causal_mask_and_a_cap(queue, kernels, poisoned_arena):
    g = Attention()
    capped = g.node("Mul", g.node("Tanh", g.scores), g.weight(5, "f"))
    scores = g.node("Where", g.input(np.tri(19, 13, dtype=bool)), capped, g.weight(-np.inf, "f"))
    assert launched(queue, kernels, g, [g.weigh(scores)], 1e-5) == ["attend"]


def test_attention_in_half(queue, kernels, poisoned_arena):
    g = Attention(dtype="f2")
    shares = g.node("Softmax", g.node("Cast", g.scores, to=1))
    y = g.node("MatMul", g.node("Cast", shares, to=10), g.v)
    assert launched(queue, kernels, g, [y], 3e-3) == ["attend"]


@pytest.mark.parametrize("guarded", [False, True])
def test_a_query_whose_keys_are_all_masked(queue, kernels, poisoned_arena, guarded):
    g, mask = Attention(), np.zeros((19, 13), "f")
    mask[4] = -np.inf

    def guard(shares):
        return g.node("Where", g.node("IsNaN", shares), g.weight(0, "f"), shares)

    y = g.weigh(g.node("Add", g.scores, g.input(mask)), *[guard] * guarded)
    assert launched(queue, kernels, g, [y], 1e-5) == ["attend"]
    assert np.isnan(g.expected([y])[y]).any() != guarded


def softmax_product(q, k, v, bias):
    """In float64. A query whose keys are all masked gives zeros."""
    k, v = (x.astype("d").repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3]) + bias)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def operator_case(queries, keys, depth, width, dtype="f", past=0):
    """The Attention operator, causal and with a mask that hides all keys from one query."""
    g, shapes = Graph(23), [(4, queries, depth), (2, keys, depth), (2, keys, width)]
    q, k, v = (normal(2, *shape, dtype=dtype) / 4 for shape in shapes)
    mask = normal(2, 1, queries, keys) > -4
    mask[1, 0, 2] = False
    given = [q, k[:, :, past:], v[:, :, past:], mask] + [x[:, :, :past] for x in (k, v) if past]
    y, *_ = g.node("Attention", *map(g.input, given), is_causal=1, outputs=3)
    bias = np.where(mask & np.tri(queries, keys, past, bool), 0, -np.inf)
    return g, y, softmax_product(q, k, v, bias).astype(dtype)


def operator_launches(queue, options, g, y, expected, tolerance):
    model = g.model({y: expected.dtype})
    session = cb.Session(queue, model, provider=("opencl", options), cpu_fallback=False)
    with tracing.recording() as trace:
        found = session.run(g.feeds)
    assert_agree(found, {y: expected}, tolerance)
    return [command.name for command in trace.commands if command.layer], session


@pytest.mark.parametrize("sizes", [(9, 11, 8, 8), (150, 133, 37, 70), (70, 200, 64, 24)])
def test_the_operator_is_one_launch(queue, kernels, poisoned_arena, sizes):
    case = operator_case(*sizes)
    assert operator_launches(queue, {"kernels": kernels}, *case, 1e-5)[0] == ["attend"]


def test_the_causal_form_after_past_keys(queue, kernels, poisoned_arena):
    case = operator_case(70, 170, 16, 16, past=100)
    assert "attend" in operator_launches(queue, {"kernels": kernels}, *case, 1e-5)[0]


@pytest.mark.kernels
@pytest.mark.sweep(sample=2)
@pytest.mark.filterwarnings("error::clbridge.errors.MatrixUnitWarning")
@pytest.mark.parametrize("unit", units.UNITS)
def test_on_a_matrix_unit(queue, poisoned_arena, unit):
    case = operator_case(*((9, 11, 8, 8) if machine.SIMULATED else (70, 133, 40, 67)), "f2")
    names, session = operator_launches(queue, {"matrix_unit": unit}, *case, 2e-3)
    assert names == ["attend"] and "1 layer(s) run on" in session.provider_reason


def test_a_long_causal_sequence_needs_no_memory_for_its_scores_or_its_mask():
    g = Graph(23)
    y = g.node(
        "Attention", *(g.input(np.ones((1, 2, 20_000, 64), "f")) for _ in "qkv"), is_causal=1
    )
    assert not planning.compiled(g.model({y: np.dtype("f")}), g.feeds).plan.scratch


def test_what_only_looks_like_attention(queue, kernels, poisoned_arena):
    g = Attention(13, 13)
    outputs = [
        g.weigh(g.scores, axis=-2),
        g.weigh(g.node("Transpose", g.scores, perm=[0, 1, 3, 2])),
        g.weigh(g.node("Transpose", g.node("Neg", g.scores), perm=[0, 1, 3, 2])),
        g.weigh(g.scores, lambda shares: g.node("Transpose", shares, perm=[0, 1, 3, 2])),
        g.weigh(g.scores, lambda shares: g.node("Sqrt", shares)),
        g.node("MatMul", g.node("LogSoftmax", g.scores), g.v),
    ]
    assert "attend" not in launched(queue, kernels, g, outputs, 1e-5)


def test_attention_whose_shares_are_an_output_too(queue, kernels, poisoned_arena):
    g = Attention()
    shares = g.node("Softmax", g.scores)
    g.check(queue, kernels, [g.node("MatMul", shares, g.v), shares], 1e-5)


def test_attention_between_reshapes(queue, kernels, poisoned_arena):
    g = Graph()
    q, k, v = (g.input(normal(*shape) / 4) for shape in [(6, 9, 8), (6, 8, 11), (6, 11, 5)])
    scores = g.node("Reshape", g.node("MatMul", q, k), g.weight([2, 3, 9, 11]))
    outputs = []
    for mask in (normal(9, 11), normal(2, 1, 1, 11)):
        masked = g.node("Reshape", g.node("Add", scores, g.input(mask)), g.weight([6, 9, 11]))
        outputs.append(g.node("MatMul", g.node("Softmax", masked), v))
    session = cb.Session(
        queue,
        g.model(dict.fromkeys(outputs, np.dtype("f"))),
        provider=("opencl", {"kernels": kernels}),
    )
    assert_agree(session.run(g.feeds), g.expected(outputs), 1e-5)
