"""The CPU's methods, at both widths of vector, against ONNX Runtime or float64 NumPy."""

import math
from unittest import mock

import numpy as np
import pytest

import clbridge as cb
from clbridge.compiler.methods import cpu, cpu_methods
from clbridge.compiler.methods.cpu_methods import Direct, Rows
from clbridge.compiler.methods.winograd import Winograd
from clbridge.opencl import tracing
from tests.compiler.test_gpu_methods import channels_last, convolution, normal
from tests.support import machine
from tests.support.graphs import Graph, assert_agree
from tests.support.planning import profile_with

pytestmark = [pytest.mark.cpu_shape, pytest.mark.sweep(sample=1)]


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"])
def width(request, queue):
    """Either shape of vector runs on any CPU. With many cores, a layer has many work items."""
    with profile_with(queue, vector_width=request.param, compute_units=3):
        yield request.param


def using(method):
    rule = "window_methods" if isinstance(method, Rows) else "product_methods"
    return mock.patch.object(cpu, rule, lambda target, layer: [method])


def each(*methods):
    """Where a build is slow, the first stands for the rest."""
    cases = methods[:1] if machine.BRIEF or machine.SIMULATED else methods
    return pytest.mark.parametrize("method", cases, ids=repr)


def run(queue, g, y, dtype="f"):
    provider = "opencl", {"kernels": "cpu"}
    return cb.Session(queue, g.model({y: np.dtype(dtype)}), provider=provider).run(g.feeds)[y]


def launched(queue, g, outputs, tolerance=1e-4):
    with tracing.recording() as trace:
        g.check(queue, "cpu", outputs, tolerance)
    return [command.name for command in trace.commands if command.layer]


@pytest.mark.sweep(sample=3)
@pytest.mark.kernels
@each(Direct(6, 2), Direct(8, 1), Direct(4, 3), Direct(5, 2), Direct(6, 4), Direct(1, 8))
def test_a_tile(queue, poisoned_arena, width, method):
    """The pixels and the columns end in a part of a tile, and a sum has several parts."""
    g = Graph()
    y = convolution(g, 29, method.vectors * width + 5, (4, 3), pads=[1, 0, 1, 1])
    with using(method):
        g.check(queue, "cpu", [y])


@pytest.mark.kernels
def test_each_way_to_gather(queue, poisoned_arena):
    g, planar = Graph(), normal(1, 70, 3, 4)
    outputs = [
        convolution(g, 150, 19, (5, 1), (1, 1)),
        convolution(g, 3, 19, (5, 23), groups=2, dilations=[2, 3], pads=[2, 1, 0, 3]),
        convolution(g, 1, 19, (530,), (515,), strides=[7], pads=[4, 9]),
        convolution(g, 4, 19, (3, 2, 3), (2, 2, 2), pads=[1, 0, 1, 0, 1, 1]),
        convolution(g, 140, 19, (2, 2, 1), (1, 2, 1), pads=[0, 1, 1, 1, 0, 0]),
        *(
            g.node("Conv", g.input(planar), g.weight(w), g.weight(normal(19)))
            for w in (normal(19, 70, 1, 1), normal(19, 70, 2, 4))
        ),
    ]
    g.check(queue, "cpu", outputs)


def test_large_layers_are_shared_among_work_items(queue, poisoned_arena, width):
    g = Graph()
    outputs = [
        convolution(g, 300, 229, (9, 8), pads=[1, 0, 1, 1]),
        convolution(g, 24, 37, (45, 31), (3, 3), pads=[1] * 4),
        convolution(g, 24, 421, (7, 11), (3, 3), pads=[1] * 4),
        convolution(g, 1, 1, (9000,), (3,), groups=21, pads=[1, 1]),
    ]
    assert launched(queue, g, outputs).count("winograd") == 2


@pytest.mark.kernels
def test_channels_that_fill_no_whole_vector(queue, poisoned_arena):
    """Few take narrow vectors, the last of which overlaps. Fewer than four leave lanes unused."""
    g = Graph()
    outputs = [convolution(g, 9, n, (2, 5), (1, 1)) for n in (3, 5, 13)]
    outputs += [convolution(g, 1, 1, (2, 11), (3, 3), groups=n, pads=[1] * 4) for n in (5, 13)]
    assert launched(queue, g, outputs).count("slide_rows") == 2


@pytest.mark.kernels
def test_a_last_vector_that_starts_a_panel(queue, poisoned_arena, width, monkeypatch):
    """It overlaps the panel before, so Oclgrind would see a race if another work item had it."""
    monkeypatch.setattr(cpu_methods, "_ITEM_WORK", 1)
    g = Graph()
    with using(Direct(6, 2)):
        g.check(queue, "cpu", [convolution(g, 9, 4 * width + 1, (1, 3), (1, 1))])


def test_a_long_sum_rounds_little(queue):
    g, a, b = Graph(), abs(normal(7, 20_000)), abs(normal(20_000, 19))
    found = run(queue, g, g.node("MatMul", g.input(a), g.input(b))).get()
    np.testing.assert_allclose(found, a.astype("d") @ b.astype("d"), rtol=1e-6)


@pytest.mark.kernels
@each(Winograd(12), Winograd(6), Winograd(24))
def test_winograd(queue, poisoned_arena, width, method):
    g = Graph()
    size = (5, 6) if machine.SIMULATED else (11, 18)
    outputs = [
        convolution(g, 19, 2 * width + 3, size, (3, 3), pads=[1, 0, 2, 5]),
        convolution(g, 16, 9, (3, 3), (3, 3), groups=2),
    ]
    with using(method):
        g.check(queue, "cpu", outputs, 1e-5)


@pytest.mark.parametrize(("dtype", "channels", "tolerance"), [("f", 512, 1e-5), ("f2", 20, 2e-3)])
def test_winograd_on_planar_inputs(queue, poisoned_arena, dtype, channels, tolerance):
    g = Graph()
    x, w = normal(1, channels, 13, 14, dtype=dtype), normal(11, channels, 3, 3, dtype=dtype) / 16
    y = g.node("Conv", g.input(x), g.weight(w), pads=[1] * 4)
    assert "winograd" in launched(queue, g, [y], tolerance)


@pytest.mark.parametrize("weight", [1, 1 / 144])
def test_a_filter_made_by_hand_keeps_its_zeros_exact(queue, weight):
    """As the mask of a partial convolution needs."""
    g, mask = Graph(), np.ones((1, 16, 16, 16), "f")
    mask[..., 3:10, 5:12] = 0
    y = g.node("Conv", g.input(mask), g.weight(np.full((16, 16, 3, 3), weight, "f")), pads=[1] * 4)
    assert (run(queue, g, y).get() == 0).sum() == 16 * 5 * 5


SMALL_STACK = """
import threading, clbridge as cb
from tests.compiler.test_cpu_methods import Graph, convolution, launched, normal
g, queue = Graph(), cb.default_queue()
q, k, v = (g.input(normal(*shape) / 4) for shape in ((40, 256), (256, 9), (9, 256)))
outputs = [convolution(g, 32, 32, (12, 12), (3, 3), pads=[1] * 4)]
outputs += [g.node("MatMul", g.node("Softmax", g.node("MatMul", q, k)), v)]
launched(queue, g, outputs)
threading.stack_size(3 * 2**18)
threading.Thread(target=lambda: print(*launched(queue, g, outputs))).start()
"""


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="one driver shows the size of the kernels' arrays")
def test_the_kernels_leave_room_in_a_stack_of_one_megabyte(choice_of_device):
    done = machine.python("-c", SMALL_STACK, cwd=machine.ROOT, PYOPENCL_CTX=choice_of_device)
    assert done.returncode == 0, done.stderr
    assert {"winograd", "attend"} <= set(done.stdout.split())


@pytest.mark.kernels
@each(Rows(8), Rows(11), Rows(6), Rows(4))
def test_rows(queue, poisoned_arena, width, method):
    g = Graph()
    y = convolution(g, 1, 1, (3, 29), (3, 3), groups=19, pads=[2, 3, 1, 1], dilations=[2, 1])
    with using(method):
        g.check(queue, "cpu", [y])


@pytest.mark.kernels
def test_rows_of_every_kind(queue, poisoned_arena):
    g = Graph()
    window = {"kernel_shape": [2, 3], "strides": [1, 2], "pads": [1, 1, 0, 2], "ceil_mode": 1}
    outputs = [
        convolution(g, 1, 2, (3, 41), (2, 5), groups=16, strides=[2, 3], dilations=[1, 2]),
        convolution(g, 1, 1, (3, 2, 3), (2, 2, 9), groups=16, pads=[1, 0, 7, 0, 1, 4]),
        g.node("MaxPool", channels_last(g, 1, 17, 3, 21), **window),
    ]
    assert launched(queue, g, outputs).count("slide_rows") == 3


def test_a_pool_keeps_nan_and_infinity(queue):
    g, x = Graph(), normal(1, 12, 16)
    x[0, 0, 1], x[0, 4, 2], x[0, 8, 3], x[0, :3, 4] = np.nan, np.nan, np.inf, -np.inf
    y = g.node("Transpose", g.input(x), perm=[0, 2, 1])
    found = run(queue, g, g.node("MaxPool", y, kernel_shape=[3], strides=[3])).get()
    np.testing.assert_array_equal(found[0].T, x.reshape(4, 3, 16).max(1))


@pytest.mark.parametrize(
    ("op_type", "exact", "error"),
    [
        ("Exp", np.exp, 2e-7),
        ("Erf", np.vectorize(math.erf), 5e-7),
        ("Tanh", np.tanh, 5e-7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3e-7),
    ],
)
def test_the_fast_functions(queue, op_type, exact, error):
    sizes = np.r_[np.geomspace(1e-30, 3e38, 20_001), np.linspace(0, 110, 100_001), np.inf, np.nan]
    g, x = Graph(), np.r_[sizes, -sizes].astype("f")
    found = run(queue, g, g.node(op_type, g.input(x))).get()
    with np.errstate(all="ignore"):
        expected = exact(x.astype("d"))
        expected = np.where(expected > np.finfo("f").max, np.inf, expected)
    np.testing.assert_allclose(found, expected, error, np.finfo("f").tiny)
    if op_type != "Exp":
        far = abs(x) > 100
        np.testing.assert_array_equal(found[far], expected[far].round())


def test_many_short_softmaxes(queue):
    g = Graph()
    x = g.input(normal(1, 700, 2))
    g.check(queue, "cpu", [g.node("Softmax", x), g.node("LogSoftmax", x)], 1e-6)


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
def test_attention_with_a_scale_and_a_mask(queue, poisoned_arena, width):
    g = Attention(*((5, 7, 3, 9) if machine.SIMULATED else (150, 201)))
    mask = normal(2, 1, 1, 7 if machine.SIMULATED else 201)
    mask[0, ..., : mask.shape[-1] // 2] = -np.inf  # More than one chunk of keys.
    scores = g.node("Add", g.node("Div", g.scores, g.weight(0.3, "f")), g.input(mask))
    y = g.node("Transpose", g.weigh(scores), perm=[0, 2, 1, 3])
    assert launched(queue, g, [y], 1e-5) == ["attend"]


def test_attention_with_a_causal_mask_and_a_cap(queue, poisoned_arena):
    g = Attention()
    capped = g.node("Mul", g.node("Tanh", g.scores), g.weight(5, "f"))
    scores = g.node("Where", g.input(np.tri(19, 13, dtype=bool)), capped, g.weight(-np.inf, "f"))
    assert launched(queue, g, [g.weigh(scores)], 1e-5) == ["attend"]


def test_attention_in_half(queue, poisoned_arena):
    g = Attention(dtype="f2")
    shares = g.node("Softmax", g.node("Cast", g.scores, to=1))
    y = g.node("MatMul", g.node("Cast", shares, to=10), g.v)
    assert launched(queue, g, [y], 3e-3) == ["attend"]


@pytest.mark.parametrize("guarded", [False, True])
def test_a_query_whose_keys_are_all_masked(queue, poisoned_arena, guarded):
    g, mask = Attention(), np.zeros((19, 13), "f")
    mask[4] = -np.inf

    def guard(shares):
        return g.node("Where", g.node("IsNaN", shares), g.weight(0, "f"), shares)

    y = g.weigh(g.node("Add", g.scores, g.input(mask)), *[guard] * guarded)
    assert launched(queue, g, [y], 1e-5) == ["attend"]
    assert np.isnan(g.expected([y])[y]).any() != guarded


def test_the_attention_operator(queue, poisoned_arena):
    """It is expanded by onnx's definition, so this depends on the release of that."""
    g, (q, k, v) = Graph(23), (normal(2, h, n, 8) / 4 for h, n in [(4, 9), (2, 11), (2, 11)])
    y = g.node("Attention", g.input(q), g.input(k), g.input(v), is_causal=1)
    with tracing.recording() as trace:
        found = run(queue, g, y).get()
    assert "attend" in [command.name for command in trace.commands]
    k, v = (x.astype("d").repeat(2, axis=1) for x in (k, v))
    shares = np.tril(np.exp(q @ k.swapaxes(2, 3) / math.sqrt(8)))
    np.testing.assert_allclose(found, shares @ v / shares.sum(-1, keepdims=True), atol=1e-5)


def test_what_only_looks_like_attention(queue, poisoned_arena):
    g = Attention(13, 13)
    outputs = [
        g.weigh(g.scores, axis=-2),
        g.weigh(g.node("Transpose", g.scores, perm=[0, 1, 3, 2])),
        g.weigh(g.node("Transpose", g.node("Neg", g.scores), perm=[0, 1, 3, 2])),
        g.weigh(g.scores, lambda shares: g.node("Transpose", shares, perm=[0, 1, 3, 2])),
        g.weigh(g.scores, lambda shares: g.node("Sqrt", shares)),
        g.node("MatMul", g.node("LogSoftmax", g.scores), g.v),
    ]
    assert "attend" not in launched(queue, g, outputs, 1e-5)


def test_attention_whose_shares_are_an_output_too(queue, poisoned_arena):
    g = Attention()
    shares = g.node("Softmax", g.scores)
    g.check(queue, "cpu", [g.node("MatMul", shares, g.v), shares], 1e-5)


def test_attention_between_reshapes(queue, poisoned_arena):
    g = Graph()
    q, k, v = (g.input(normal(*shape) / 4) for shape in [(6, 9, 8), (6, 8, 11), (6, 11, 5)])
    scores = g.node("Reshape", g.node("MatMul", q, k), g.weight([2, 3, 9, 11]))
    outputs = []
    for mask in (normal(9, 11), normal(2, 1, 1, 11)):
        masked = g.node("Reshape", g.node("Add", scores, g.input(mask)), g.weight([6, 9, 11]))
        outputs.append(g.node("MatMul", g.node("Softmax", masked), v))
    session = cb.Session(queue, g.model(dict.fromkeys(outputs, np.dtype("f"))), provider="opencl")
    assert_agree(session.run(g.feeds), g.expected(outputs), 1e-5)
