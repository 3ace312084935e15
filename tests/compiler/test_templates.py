"""Plans for new sizes that come from templates, against those that the planner makes itself."""

import contextlib
import functools
import itertools
import operator
import random

import numpy as np
import pytest

from clbridge import symbolic
from clbridge.compiler import graph, planner
from clbridge.compiler.specialise import NeedsInputs
from clbridge.compiler.stages import Compiler
from clbridge.compiler.target import Target
from clbridge.compiler.templates import Templates
from clbridge.compiler.views import constant
from clbridge.model.source import path_or_bytes
from clbridge.plans.layout import new_layout
from tests.compiler.test_models import free_sizes
from tests.compiler.test_onnx_cases import all_cases, feeds
from tests.support.graphs import RandomGraph
from tests.support.models import model
from tests.support.native import assert_as_onnx_runtime, native
from tests.support.planning import AMPERE, CARD

pytestmark = pytest.mark.any_system

TARGETS = {
    "cpu": Target(CARD._replace(cpu=True, compute_units=8, vector_width=8), cpu=True, fixed=False),
    "gpu": Target(CARD, fixed=False),
    "matrix unit": Target(AMPERE, half=True, fixed=False, matrix_unit="nvidia"),
}


def test_a_trace_holds_only_where_its_guards_do():
    def function(n, m):
        table = symbolic.opaque(np.arange)(n)
        return {"sum": n * m + 1, "rows": [table] * m, "least": min(n, 10), "odd": bool(n % 2)}

    replay = symbolic.traced(function, 5, 2)
    for n, m in itertools.product(range(14), range(4)):
        same_path = m == 2 and n % 2 and n <= 10
        assert symbolic.alike(replay(n, m), function(n, m) if same_path else None)


@pytest.mark.parametrize("read", [int, float, str, np.int64, np.atleast_1d, range, lambda n: n / 2])
def test_no_way_of_reading_a_size_goes_unnoticed(read):
    replay = symbolic.traced(lambda n: [read(n + 1)], 5)
    assert symbolic.alike(replay(5), [read(6)])
    assert replay(7) is None


def test_a_cache_may_keep_the_sizes_of_a_finished_trace():
    """-1 and -2 have one hash, so the cache compares the two keys when it drops the first."""
    scaled = functools.lru_cache(2)(operator.mul)
    symbolic.traced(lambda n, m: [scaled(n, -1), scaled(m, -2), scaled(n, -1)], 5, 5)
    assert [scaled(n, 2) for n in range(3)] == [0, 2, 4]


def replayed(source, target, runs):
    """The share of the inputs that templates serve, each with the planner's own plan."""
    compiler, templates = Compiler(graph.load(path_or_bytes(source), None), target), Templates()

    def plan(inputs):
        stage = compiler.graph(compiler.first, inputs, {})
        assert not stage.left
        return compiler.plan(stage, {})

    hits = 0
    for feed in runs:
        given = ({name: new_layout(x.shape, x.dtype) for name, x in feed.items()},)
        elements, expected = sum(x.size for x in feed.values()), plan(*given)
        if found := templates.replay(given, elements):
            assert symbolic.alike(found, expected)
            lasting = ({c for c in x.constants() if c.lasting} for x, _ in (found, expected))
            assert next(lasting) == next(lasting)
            hits += 1
        else:
            kernels = tuple(launch.kernel for launch in expected[0].launches())
            templates.missed(plan, given, elements, expected, kernels)
    return hits / len(runs)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name",
    ["waifu2x_upconv7", "yunet_n_dynamic", pytest.param("minilm", marks=pytest.mark.network)],
)
def test_real_models(name, target):
    path, runs = free_sizes(name)
    assert replayed(path, TARGETS[target], runs[:100]) > 0.4


def check_other_sizes(source, feed, target):
    """Where a trace passes its guards, it must agree with the planner. Gives how often it did."""
    compiler = Compiler(graph.load(path_or_bytes(source), None), target)

    def plan(inputs):
        stage = compiler.graph(compiler.first, inputs, {})
        return None if stage.left else (compiler.plan(stage, {}), stage.results)

    def given(old=None, new=None, step=0):
        """Small integers are known, as if they decided a shape."""
        return {
            name: constant(x + step * (x == old).astype(x.dtype))
            if x.dtype == "i8" and x.size <= 8
            else new_layout(tuple(new if n == old else n for n in x.shape), x.dtype)
            for name, x in feed.items()
        }

    templates, hits = Templates(), 0
    with contextlib.suppress(NeedsInputs):
        for _ in range(2):
            if result := plan(given()):
                templates.missed(plan, (given(),), 1, result, None)
    for old, step in itertools.product({n for x in feed.values() for n in x.shape}, (-1, 1, 14)):
        if old + step >= 0 and (found := templates.replay((given(old, old + step, step),), 1)):
            assert symbolic.alike(found, plan(given(old, old + step, step)))
            hits += 1
    return hits


@pytest.mark.sweep
@pytest.mark.costly
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 8))]
)
def test_onnx_cases_at_other_sizes(part):
    cases, hits = [case for case, _ in all_cases()[part::8]], 0
    for case, target in zip(cases, itertools.cycle(TARGETS.values())):
        try:
            hits += check_other_sizes(case.model, feeds(case), target)
        except Exception as error:
            error.add_note(case.name)
            raise
    assert hits > len(cases)


def u_net(g, x):
    """With the shape arithmetic, the tables and the means that exporters write."""

    def conv(x, channels, filters, taps=3, op_type="Conv", **attributes):
        w = g.weight(g.normal(filters, channels, taps, taps) / 8)
        return g.node("Relu", g.node(op_type, x, w, **attributes))

    top = conv(g.node("Pad", x, g.weight([0, 0, 1, 1] * 2), mode="reflect"), 3, 16)
    low = conv(g.node("MaxPool", top, kernel_shape=[2, 2], strides=[2, 2]), 16, 16, pads=[1] * 4)
    low = g.node("Mul", low, g.node("Sigmoid", g.node("GlobalAveragePool", low)))
    low = g.node("InstanceNormalization", low, *(g.weight(g.normal(16)) for _ in "sb"))
    wide = g.node("Resize", low, "", "", g.node("Shape", top), mode="linear")
    other = conv(low, 16, 16, 2, "ConvTranspose", strides=[2, 2])
    y = conv(g.node("Concat", top, wide, other, axis=1), 48, 5, 1)
    return g.node("Softmax", g.node("Slice", y, *map(g.weight, ([1], [-1], [3]))), axis=1)


def pictures(count):
    sizes = random.Random(0).sample(list(itertools.product(range(20, 80, 2), repeat=2)), count)
    return [{"x0": np.random.default_rng(0).standard_normal((1, 3, *size), "f")} for size in sizes]


@pytest.fixture
def u_net_model():
    g = RandomGraph(0)
    source = g.model({u_net(g, g.input(g.normal(1, 3, 8, 8))): np.dtype("f")})
    for axis in (2, 3):
        source.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    return source


@pytest.mark.parametrize("target", TARGETS)
def test_a_u_net(u_net_model, target):
    assert replayed(u_net_model, TARGETS[target], pictures(60)) > 0.4


def counting_plans(monkeypatch):
    made, real = [], planner.Compiler.graph
    monkeypatch.setattr(planner.Compiler, "graph", lambda *given: made.append(1) or real(*given))
    return made


@pytest.mark.costly
def test_a_session_uses_them(queue, kernels, u_net_model, monkeypatch):
    session = native(queue, u_net_model, provider=("opencl", {"kernels": kernels}))
    made = counting_plans(monkeypatch)
    for feed in pictures(40):
        assert_as_onnx_runtime(session.run(feed), u_net_model, feed)
    assert len(made) < 36


def test_what_follows_a_count_has_a_template_too(queue, monkeypatch):
    source = model("""(float[300] x) => (float[1, K] y) {
        at = NonZero(x)  picked = Gather(x, at)  y = Add(picked, picked) }""")
    session, made = native(queue, source), counting_plans(monkeypatch)
    for count in (*range(20, 60), 0, 1):
        feed = {"x": np.float32(np.arange(300) % 5 == 0) * (np.arange(300) < 5 * count)}
        assert_as_onnx_runtime(session.run(feed), source, feed)
    assert len(made) < 12


def test_an_error_at_a_new_size_still_names_the_node(queue):
    source = model("""(float[N] x) => (float[K, 2] y) <int64[2] pairs = {-1, 2}> {
        [fold] both = Reshape(x, pairs)  y = Neg(both) }""")
    session = native(queue, source)
    for n in range(40, 60, 2):
        assert session.run(np.ones(n, "f"))["y"].shape == (n // 2, 2)
    with pytest.raises(Exception, match="'fold' cannot take inputs of the shapes"):
        session.run(np.ones(41, "f"))
