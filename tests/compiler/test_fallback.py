"""Nodes that the opencl provider leaves to ONNX Runtime."""

import concurrent.futures
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from clbridge.bridge.plan import TransferPlan
from clbridge.compiler import planner
from clbridge.opencl import drivers
from clbridge.opencl.queues import info_of
from clbridge.plans import cache
from tests.support.memory import F, buffer_of, contents, late_fill, tensor_of
from tests.support.models import model
from tests.support.native import (
    VALUES,
    assert_as_onnx_runtime,
    copies,
    lists,
    native,
    no_onnx_runtime,
)

pytestmark = pytest.mark.filterwarnings("ignore:The opencl provider leaves")

FIND = """(float[N] x) => (float[K] y) {
    s = Add(x, x)  [find] at = Unique(s)  y = Add(at, at) }"""

#: A graph, its inputs, the operators that are left to the CPU, and the pieces that they make.
CASES = {
    "Unique": (FIND, {"x": VALUES}, ["Unique"], 1),
    "Loop": (
        """(float[4] x, int64 n) => (float[4] y, float[T, 4] steps) <float[4] w = {1, 2, 3, 4}> {
        s = Add(x, x)
        last, steps = Loop(n, "", x) <body = b (int64 i, bool c, float[4] v)
            => (bool d, float[4] u, float[4] t) { d = Identity(c)  t = Mul(v, w)  u = Add(t, s) }>
        y = Add(last, s) }""",
        {"x": VALUES, "n": np.array(3)},
        ["Loop"],
        1,
    ),
    "sequence": (
        """(float[4] x, int64 at) => (float[4] y) { s = Add(x, x)
        both = SequenceConstruct(x, s)  one = SequenceAt(both, at)  y = Add(one, x) }""",
        {"x": VALUES, "at": np.array(1)},
        ["SequenceConstruct", "SequenceAt"],
        1,
    ),
    "a node between two uses of a sequence": (
        """(float[4] x) => (float[8] y) <int64 zero = {0}> {
        first = SequenceConstruct(x)  one = SequenceAt(first, zero)  s = Add(one, one)
        second = SequenceInsert(first, s)  y = ConcatFromSequence<axis = 0>(second) }""",
        {"x": VALUES},
        ["SequenceConstruct", "SequenceAt", "Add", "SequenceInsert", "ConcatFromSequence"],
        1,
    ),
    "strings": (
        """(int64[2] at) => (float[2] y) <string[3] words = {"1.5", "2", "-3"}> {
        picked = Gather(words, at)  x = Cast<to = 1>(picked)  y = Add(x, x) }""",
        {"at": np.int64([2, 0])},
        ["Gather", "Cast"],
        1,
    ),
    "com.microsoft": (
        """(float[2, 2] x) => (float[2, 2] y) { i = com.microsoft.Inverse(x)  y = Add(i, x) }""",
        {"x": VALUES.reshape(2, 2)},
        ["Inverse"],
        1,
    ),
    "side by side": (
        """(float[4] x) => (float[K] y) {
        a = Unique(x)  s = Add(x, x)  b = Unique(s)  y = Add(a, b) }""",
        {"x": VALUES},
        ["Unique", "Unique"],
        1,
    ),
    "one after another": (
        """(float[4] x) => (float[4] s, float[K] y) {
        s = Add(x, x)  a = Unique(s)  b = Add(a, a)  y = Unique(b) }""",
        {"x": VALUES},
        ["Unique", "Unique"],
        2,
    ),
    "a shape as an input": (
        """(float[N] x) => (float[N] y) { n = Size(x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] v)
            => (bool d, float[N] u) { d = Identity(c)  u = Add(v, v) }> }""",
        {"x": VALUES},
        ["Loop"],
        1,
    ),
}


def mixed(queue, graph, **keywords):
    return native(queue, graph, cpu_fallback=True, **keywords)


def with_contrib(graph):
    source = model(graph)
    source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return source


@pytest.mark.parametrize("case", CASES)
def test_as_few_pieces_as_the_graph_allows(queue, monkeypatch, case):
    graph, inputs, operators, pieces = CASES[case]
    source = with_contrib(graph)
    with pytest.warns(RuntimeWarning, match=operators[0]) as caught:
        session = cb.Session(queue, source, provider="opencl")
        assert_as_onnx_runtime(session.run(inputs), source, inputs)
    assert [w.filename for w in caught] == [__file__]
    assert [node.op_type for node in session.cpu_nodes] == operators

    runs, real = [], TransferPlan.infer
    monkeypatch.setattr(TransferPlan, "infer", lambda *given: runs.append(1) or real(*given))
    outputs = session.run({n: tensor_of(queue, x, F.HOST_NO_ACCESS) for n, x in inputs.items()})
    assert len(runs) == pieces
    assert_as_onnx_runtime(outputs, source, inputs)


@pytest.mark.parametrize("case", CASES)
def test_it_can_be_refused(queue, case):
    graph, inputs, operators, _ = CASES[case]
    with pytest.raises(cb.BridgeError, match=f"cpu_fallback=False.*{operators[0]}'? node"):
        native(queue, with_contrib(graph)).run(inputs)


def test_the_warning_and_the_refusal_come_at_load(queue):
    reason = "The Unique node 'find' needs the CPU because there is no kernel for its operator"
    with pytest.warns(RuntimeWarning, match=reason):
        session = mixed(queue, FIND)
    assert session.cpu_nodes == (("find", "Unique"),)
    with warnings.catch_warnings(action="error"):
        assert lists(session.run(VALUES)) == {"y": [0, 4, 12, 16]}
    with pytest.raises(cb.BridgeError, match=reason):
        native(queue, FIND)


@pytest.mark.parametrize("way", ["run", "bare out", "stream"])
def test_a_warning_that_needs_the_inputs_points_at_the_call(queue, way):
    session = mixed(queue, CASES["strings"][0].replace("[2]", "[N]"))
    at, out = np.int64([1]), buffer_of(queue, VALUES) if way == "bare out" else None
    with pytest.warns(RuntimeWarning, match="no kernel takes") as caught:
        outputs = next(session.stream([at])) if way == "stream" else session.run(at, out=out)
    assert [w.filename for w in caught] == [__file__]
    assert lists(outputs) == {"y": [4]}


def test_what_follows_a_shape_that_depends_on_the_data_is_native(either_queue):
    session = mixed(either_queue, FIND, route="staged")
    for x in ([1, 0, 3, 4], [0, 0, 0, 0], [0, 5], [1] * 40, [1, 0, 3, 4]):
        y = session.run(tensor_of(either_queue, np.float32(x)))["y"]
        assert_array_equal(y.get(), 4 * np.unique(np.float32(x)), strict=True)
    assert copies(session) == [("s", "input", "staged", 16), ("at", "output", "staged", 16)]
    assert [t.name for t in session.transfers] == ["x", "s", "at", "y"]
    assert session.cpu_nodes == (("find", "Unique"),)


def test_a_node_of_constants_is_folded_and_not_left(queue, monkeypatch):
    session = native(
        queue,
        """(int64[1, N] x) => (int64[1, N] y) <int64[3] w = {2, 2, 2}> {
        at = Unique(w)  y = Add(x, at) }""",
    )
    session.run(np.int64([[1]]))
    with no_onnx_runtime(monkeypatch):
        assert lists(session.run(np.int64([[1, 5]]))) == {"y": [[3, 7]]}
    assert session.cpu_nodes == ()


def test_random_numbers_are_drawn_in_every_run(queue):
    graph = "(float[4] x) => (float[4] y) { r = RandomUniform<shape = [4]>()  y = Add(x, r) }"
    session = mixed(queue, graph)
    assert lists(session.run(VALUES)) != lists(session.run(VALUES))


def test_out_wait_for_and_state_with_a_piece(either_queue):
    graph = """(float[2, 2] x, float[2, 2] h0) => (float[2, 2] y, float[2, 2] hn) {
        y = com.microsoft.Inverse(h0)  hn = Add(h0, x) }"""
    queue, session = either_queue, mixed(either_queue, with_contrib(graph))
    state = session.state({"h0": "hn"}, {"h0": np.eye(2, dtype="f")})
    x, out = buffer_of(queue, VALUES), buffer_of(queue, VALUES, F.HOST_NO_ACCESS)
    with late_fill(queue, x, np.float32(0.5)) as event:
        for _ in range(2):
            session.run(x, out=out, state=state, wait_for=event, is_blocking=False)
    assert contents(queue, out, "f").tolist() == [0.75, -0.25, -0.25, 0.75]


def test_a_failure_in_a_piece_leaves_the_state_and_the_session(queue):
    graph = """(float[4] x, int64 at, float[4] h0) => (float[4] y, float[4] hn) { hn = Add(x, h0)
        both = SequenceConstruct(x, hn)  [pick] y = SequenceAt(both, at) }"""
    session = mixed(queue, graph)
    state = session.state({"h0": "hn"})
    session.run({"x": VALUES, "at": 1}, state=state)
    with pytest.raises(cb.BridgeError, match="pick"):
        session.run({"x": VALUES, "at": 2}, state=state)
    assert_array_equal(session.run({"x": VALUES, "at": 1}, state=state)["y"].get(), 2 * VALUES)


def test_threads_and_streams(either_queue):
    session, frames = mixed(either_queue, FIND), [np.float32(range(1 + k % 7)) for k in range(40)]
    expected = [{"y": list(range(0, 4 * len(x), 4))} for x in frames]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [lists(outputs) for outputs in pool.map(session.run, frames)] == expected
    assert [lists(outputs) for outputs in session.stream(frames)] == expected


def test_a_model_with_more_stages_than_plans_settles(queue, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    session = mixed(queue, CASES["one after another"][0])
    expected = lists(session.run(VALUES))
    monkeypatch.setattr(planner.Planner, "_make", None)
    assert lists(session.run(VALUES)) == expected


def test_the_route_and_the_options_apply_to_the_pieces(queue, tmp_path):
    if not drivers.svm_capabilities(queue.device):
        pytest.skip("the device has no shared virtual memory")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "piece.onnx")
    session = mixed(queue, FIND, route="svm", options=options)
    assert lists(session.run(VALUES)) == {"y": [0, 4, 12, 16]}
    assert [t.route for t in session.transfers if t.name == "s"] == ["svm"]
    assert [n.op_type for n in onnx.load(tmp_path / "piece.onnx").graph.node] == ["Unique"]


@pytest.mark.parametrize(
    ("graph", "operators"),
    [
        ("(double[2] x) => (double[2] y) { y = Add(x, x) }", ["Add"]),
        ("(double[2] x) => (double[2] y) { y = Identity(x) }", []),
        ("(double[2] x) => (double[4] y) { y = Concat<axis = 0>(x, x) }", ["Concat"]),
        (
            """(double[2] x) => (float[2] y) <double[2] w = {1, 1}> {
            d = Sub(x, w)  f = Cast<to = 1>(d)  y = Add(f, f) }""",
            ["Sub", "Cast"],
        ),
    ],
    ids=["arithmetic", "copy", "concatenation", "cast"],
)
def test_float64_on_a_device_without_it_is_not_narrowed(queue, monkeypatch, graph, operators):
    info, x = info_of(queue), np.array([1 + 2**-40, 1 - 2**-45])
    monkeypatch.setattr(info, "profile", info.profile._replace(doubles=False))
    session = mixed(queue, graph)
    expected = ort.InferenceSession(model(graph).SerializeToString()).run(None, {"x": x})[0]
    assert_array_equal(session.run(tensor_of(queue, x))["y"].get(), expected, strict=True)
    assert [node.op_type for node in session.cpu_nodes] == operators
    if operators:
        with pytest.raises(cb.BridgeError, match="the device does not support float64"):
            native(queue, graph)
