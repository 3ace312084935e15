"""What a plan costs: its launches, their length, and its memory."""

import functools
import math
import tracemalloc

import numpy as np
import onnx
import pyopencl as cl
import pytest

import clbridge as cb
from clbridge.compiler.specialise import NEWEST_OPSET
from clbridge.plans import recorder
from clbridge.plans.cache import MAX_BYTES
from tests.compiler.test_models import device_bytes
from tests.compiler.test_operators import OPERATORS, Case
from tests.support import machine, operator_table
from tests.support.graphs import Graph, assert_agree, chain
from tests.support.memory import tensor_of
from tests.support.models import model
from tests.support.planning import compiled

pytestmark = pytest.mark.sweep(sample=1)


@pytest.fixture
def grids(monkeypatch):
    """The work groups of each launch, apart from those that pack the weights."""
    real, found = cl.enqueue_nd_range_kernel, []

    def launch(queue, kernel, grid, group, *arguments):
        if kernel.function_name not in ("pack", "transform"):
            found.append(math.prod(grid) // math.prod(group))
        return real(queue, kernel, grid, group, *arguments)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    return found


def test_normalisation_activation_and_residual_are_part_of_the_convolution(queue, kernels, grids):
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(noise.random((1, 20, 9, 9), "f"))
    y = g.node("Conv", x, g.weight(noise.random((20, 20, 3, 3), "f")), pads=[1] * 4)
    y = g.node("BatchNormalization", y, *(g.weight(noise.random(20, "f")) for _ in range(4)))
    y = g.node("Add", g.node("Mul", y, g.node("Sigmoid", y)), x)
    y = g.node("Transpose", g.node("Reshape", y, g.weight([1, 20, 81])), perm=[0, 2, 1])
    g.check(queue, kernels, [y])
    assert len(grids) == 1


@pytest.mark.parametrize("operator", OPERATORS[: 3 if machine.BRIEF else None])
@pytest.mark.costly
def test_long_launches_are_split(queue, monkeypatch, grids, poisoned_arena, operator):
    case = Case(0)
    outputs = getattr(case, operator)()
    case.check(queue, "gpu", outputs)
    whole = grids.copy()
    grids.clear()
    monkeypatch.setattr(recorder, "MAX_WORK", 1)
    case.check(queue, "gpu", outputs)
    assert grids == [1] * sum(whole)


def test_a_product_of_137_gflop_takes_several_launches_and_submissions():
    g, a, b = Graph(), np.zeros((2**15, 1024), "f"), np.zeros((1024, 2048), "f")
    y = g.node("MatMul", g.input(a), g.weight(b))
    kinds = [type(c).__name__ for c in compiled(g.model({y: a.dtype}), [a]).plan.commands]
    assert 14 <= kinds.count("Launch") <= 18
    assert 2 <= kinds.count("Flush") <= 3


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="it shows nothing about the driver")
def test_memory_grows_linearly_with_the_nodes(queue):
    def peak(nodes):
        g, y = chain(nodes)
        model = g.model({y: np.dtype("f")})
        tracemalloc.start()
        session = cb.Session(queue, model, provider="opencl", cpu_fallback=False)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_agree(session.run(tensor_of(queue, g.feeds["x0"])), g.expected([y]), 1e-4)
        return found

    peak(10)
    assert peak(5000) < 12 * peak(500)


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() != NEWEST_OPSET, reason="this onnx has other operators"
)
def test_the_table_of_operators_is_current():
    assert operator_table.PATH.read_text("utf-8") == operator_table.page()


def test_an_error_inside_a_branch_names_the_inner_node(queue):
    source = model("""(float[N] x, bool c) => (float[2, 2] y) <int64[2] to = {2, 2}> {
        y = If(c) <then_branch = a () => (float[2, 2] p) { [inner] p = Reshape(x, to) },
                   else_branch = b () => (float[2, 2] q) { q = Reshape(x, to) }> }""")
    with pytest.raises(cb.BridgeError, match=r"Reshape node 'inner' cannot take .*\[5\]"):
        cb.Session(queue, source, provider="opencl").run({"x": np.zeros(5, "f"), "c": True})


def test_a_recurrent_state_of_another_batch_is_refused(queue):
    g, zeros = Graph(), functools.partial(np.zeros, dtype="f")
    weights = g.weight(zeros((1, 3, 5))), g.weight(zeros((1, 3, 3)))
    x, state = g.input(zeros((4, 2, 5))), g.input(zeros((1, 1, 3)))
    y = g.node("RNN", x, *weights, "", "", state, hidden_size=3)
    with pytest.raises(cb.BridgeError, match="initial state must be for a batch of 2"):
        cb.Session(queue, g.model({y: np.dtype("f")}), provider="opencl")


def test_a_mask_beyond_the_range_of_half(queue):
    g, noise = Graph(), np.random.default_rng(0)
    scores, hidden = g.input(noise.random((2, 3, 4), "f")), np.float32([[[0, 0, 1, 1]], [[1] * 4]])
    mask = g.node("Mul", g.input(hidden), g.weight(-1e9, "f"))
    y = g.node("Softmax", g.node("Add", scores, mask))
    provider = "opencl", {"precision": "float16"}
    session = cb.Session(queue, g.model({y: np.dtype("f")}), provider=provider)
    assert_agree(session.run(g.feeds), g.expected([y]), 1e-2)


@pytest.mark.sweep
def test_transforms_of_ever_new_lengths_do_not_pile_up(queue):
    source = model("(float[1, N, 1] x) => (float[1, N, 2] y) { y = DFT(x) }")
    session, before = cb.Session(queue, source, provider="opencl"), device_bytes(queue.context)
    lengths = range(500, 460, -1)
    for length in lengths:
        session.run(np.ones((1, length, 1), "f"))
    tables = sum(8 * length**2 for length in lengths)
    assert device_bytes(queue.context) - before < MAX_BYTES < tables / 2


def test_the_steps_of_a_folded_weight_are_not_kept(queue):
    g, levels = Graph(), np.ones((1000, 1000), "i1")
    w = g.node("DequantizeLinear", g.weight(levels), g.weight(0.5, "f"), g.weight(3, "i1"))
    y = g.node("MatMul", g.input(np.ones((1, 1000), "f")), w)
    source = g.model({y: np.dtype("f")})
    cb.Session(queue, source, provider="opencl")
    tracemalloc.start()
    session = cb.Session(queue, source, provider="opencl")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert_agree(session.run(g.feeds), g.expected([y]), 1e-4)
    assert held < 7 * levels.size  # The levels and their floats.
