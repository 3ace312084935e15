"""The operands, options and properties of a session on the opencl provider."""

import numpy as np
import onnx
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.compiler import planner
from clbridge.opencl import drivers
from clbridge.plans import cache
from tests.support.graphs import Graph
from tests.support.memory import F, buffer_of, contents, nothing_is_made, tensor_of
from tests.support.models import model
from tests.support.native import (
    ADD,
    ADD4,
    CHAIN,
    GATHER,
    TOTAL,
    VALUES,
    assert_as_onnx_runtime,
    copies,
    lists,
    native,
    no_onnx_runtime,
)

A, B = np.random.default_rng(0).normal(size=(2, 3, 20)).astype("f")
EACH = np.arange(4)
RESHAPE = "(float[4] x, int64[2] to) => (float[P, Q] y) { y = Reshape(x, to) }"
BRANCH = """(float[4] x, bool twice) => (float[4] y) { y = If(twice) <
    then_branch = t () => (float[4] a) { a = Add(x, x) },
    else_branch = e () => (float[4] b) { b = Identity(x) }> }"""


def test_the_properties(queue):
    session = native(queue, ADD, provider=("opencl", {"kernels": "GPU"}), dims={"N": 3})
    assert (session.provider, session.provider_options) == ("opencl", {"kernels": "gpu"})
    assert queue.device.name.strip() in session.provider_reason
    assert session.cpu_nodes == session.transfers == ()
    assert [(i.name, i.shape, i.dtype) for i in session.inputs + session.outputs] == [
        (name, (3, "M"), np.float32) for name in "aby"
    ]
    assert repr(session).startswith("<clbridge.Session on opencl: 'a' (float32[3, M])")
    with pytest.raises(ValueError, match=r"'a' must be float32\[3, M\]"):
        session.run({"a": A[:2], "b": B[:2]})


def test_bare_buffers(queue, kernels):
    session = native(queue, ADD, provider=("opencl", {"kernels": kernels}), dims={"N": 3, "M": 20})
    out = buffer_of(queue, A * 0)
    y = session.run({"a": buffer_of(queue, A), "b": buffer_of(queue, B)}, out=out)["y"]
    assert y.base_data is out
    assert_array_equal(contents(queue, out, "f").reshape(3, 20), A + B)
    assert [(t.name, t.direction, t.route, t.nbytes, t.zero_copy) for t in session.transfers] == [
        ("a", "input", "device", 240, True),
        ("b", "input", "device", 240, True),
        ("y", "output", "device", 240, True),
    ]


def test_a_bare_out_takes_its_shape_from_the_inputs(queue):
    session = native(queue, "(float[N] x) => (float[K] y) { y = Concat<axis = 0>(x, x) }")
    out = buffer_of(queue, np.full(9, 7, "f"))
    assert session.run(VALUES, out=out)["y"].shape == (8,)
    assert contents(queue, out, "f").tolist() == [*VALUES, *VALUES, 7]
    with pytest.raises(ValueError, match="bytes"):
        session.run(np.zeros(5, "f"), out=out)
    with pytest.raises(ValueError, match=r"'x' must be float32\[N\]"):
        session.run(A, out=out)
    with pytest.raises(ValueError, match="has no input 'w'"):
        session.run({"w": VALUES}, out=out)


def test_a_bare_out_beside_a_state_of_free_shape(queue):
    graph = """(float[N] x, float[N] h0) => (float[N] y, float[N] hn) {
        hn = Add(x, h0)  y = Identity(hn) }"""
    session, out = native(queue, graph), buffer_of(queue, VALUES)
    session.run(VALUES, out=out, state=session.state({"h0": "hn"}, {"h0": VALUES}))
    assert_array_equal(contents(queue, out, "f"), 2 * VALUES)


@pytest.mark.parametrize(
    ("offset", "strides", "copied"),
    [
        (12, (80, 4), 0),
        (8, (200, 8), 0),
        (0, (4, 12), 0),
        (400, (-100, -4), 0),
        (3, (80, 4), 240),
        (0, (83, 4), 240),
    ],
    ids=["offset", "padded", "transposed", "flipped", "unaligned", "uneven"],
)
def test_views(queue, kernels, offset, strides, copied):
    def place(array):
        raw = np.full(700, 0x5A, np.uint8)
        np.ndarray(array.shape, "f", raw, offset, strides)[...] = array
        return raw

    def view(array):
        buffer = buffer_of(queue, place(array))
        return cb.wrap(queue, buffer, array.shape, "f", offset=offset, strides=strides)

    session, out = native(queue, ADD, provider=("opencl", {"kernels": kernels})), view(A * 0)
    assert session.run({"a": view(A), "b": tensor_of(queue, B)}, out=out)["y"] is out
    assert_array_equal(contents(queue, out.base_data), place(A + B))
    assert [t.copied_bytes for t in session.transfers] == [copied, 0, copied]


def test_the_slots_of_a_ring_buffer_and_a_broadcast_input(queue):
    session, ring = native(queue, ADD), tensor_of(queue, np.stack([A, B, A * 0]))
    row = cb.wrap(queue, buffer_of(queue, B[0]), (3, 20), "f", strides=(0, 4))
    for slot, array in [(0, A), (1, B), (0, A)]:
        session.run({"a": ring[slot], "b": row}, out=ring[2])
        assert_array_equal(ring.get(), [A, B, array + B[0]])


@pytest.mark.parametrize(
    ("flags", "copied"),
    [(F.READ_ONLY, [0, 0, 240]), (F.WRITE_ONLY, [240, 240, 0]), (F.HOST_NO_ACCESS, [0, 0, 0])],
    ids=["read-only", "write-only", "no-host-access"],
)
def test_buffer_flags(queue, flags, copied):
    session, (a, b, out) = native(queue, ADD), (tensor_of(queue, x, flags) for x in (A, B, A))
    session.run({"a": a, "b": b}, out=out)
    assert_array_equal(out.get(), A + B)
    assert [t.copied_bytes for t in session.transfers] == copied


def test_shared_virtual_memory(queue):
    if not drivers.svm_capabilities(queue.device):
        pytest.skip("the device has no shared virtual memory")
    a, out = (
        cb.wrap(queue, cl.SVMAllocation(queue.context, 480, 0, cl.svm_mem_flags.READ_WRITE),
                A.shape, "f", offset=16)
        for _ in range(2)
    )  # fmt: skip
    a.set(A)
    session = native(queue, ADD)
    session.run({"a": a, "b": tensor_of(queue, B)}, out=out)
    assert_array_equal(out.get(), A + B)
    assert copies(session) == []


def test_numpy_inputs_arrays_and_numbers(queue):
    session = native(queue, ADD)
    y = session.run({"a": np.asfortranarray(A)[::-1], "b": cl.array.to_device(queue, B)})["y"]
    assert_array_equal(y.get(), A[::-1] + B)
    assert copies(session) == [("a", "input", "host", 240)]
    session = native(queue, "(float[4] x, float k) => (float[4] y) { y = Add(x, k) }")
    for k in (2, 0.5):
        assert_array_equal(session.run({"x": VALUES, "k": k})["y"].get(), VALUES + k)


def test_empty_tensors_and_scalars(queue):
    nothing = np.zeros((0, 5), "f")
    y = native(queue, ADD).run({"a": nothing, "b": tensor_of(queue, nothing)})["y"]
    assert y.get().shape == (0, 5)
    session = native(queue, "(float x) => (float y) { y = Add(x, x) }")
    assert lists(session.run(1.5)) == {"y": 3}


def test_wrong_operands_are_refused_before_anything_is_enqueued(queue, guard):
    session, x = native(queue, ADD), tensor_of(queue, A)
    guard.calls.clear()
    with pytest.raises(ValueError, match=r"has shape \(3, 20\) for these inputs"):
        session.run({"a": A, "b": x}, out=tensor_of(queue, A[:2]))
    with pytest.raises(ValueError, match=r"overlap|share"):
        session.run({"a": x, "b": x}, out=x)
    with pytest.raises(TypeError, match="Nothing is cast"):
        session.run({"a": A.astype("d"), "b": x})
    with pytest.raises(cb.BridgeError, match=r"Add node .* \[\[3, 20\], \[2, 20\]\]"):
        session.run({"a": A, "b": B[:2]})
    assert not guard.calls


def test_outputs_that_are_inputs_or_constants(queue):
    source = model("""(float[4] x) => (float[4] x, float[2] w, int64[1] n, float[4] y)
        <float[2] w = {5, 6}> { n = Shape(x)  y = Identity(x) }""")
    session, x = native(queue, source), tensor_of(queue, VALUES)
    for _ in range(2):
        outputs = session.run(x)
        assert_as_onnx_runtime(outputs, source, {"x": VALUES})
        for tensor in outputs.values():  # The caller owns them, so this changes no later run.
            tensor.set(np.zeros(tensor.shape, tensor.dtype))
    assert_array_equal(x.get(), VALUES)


def test_a_weight_that_is_listed_as_an_input(queue):
    source = model("""(float[4] x, float[4] w, int64[2] to) => (float[P, Q] y)
        <float[4] w = {1, 2, 3, 4}, int64[2] to = {2, 2}> { s = Add(x, w)  y = Reshape(s, to) }""")
    session = native(queue, source)
    assert [i.name for i in session.inputs] == ["x"]
    for more in ({}, {"w": VALUES}, {"to": np.int64([1, 4])}, {}):
        inputs = {"x": VALUES, **more}
        on_device = {name: tensor_of(queue, array) for name, array in inputs.items()}
        assert_as_onnx_runtime(session.run(on_device), source, inputs)
    assert session.outputs[0].shape == ("P", "Q")


def test_local_functions(queue):
    source = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[4] x) => (float[4] y) { s = local.Shift<by = 2.0>(x)  y = local.Twice(s) }
        <domain: "local", opset_import: ["": 21]>
        Shift <by> (x) => (y) { s = Constant<value_float: float = @by>()  y = Add(x, s) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice (x) => (y) { s = local.Shift<by = 1.0>(x)  y = Add(s, s) }""")
    assert_as_onnx_runtime(native(queue, source).run(VALUES), source, {"x": VALUES})


def test_an_output_of_no_declared_type_and_a_sparse_weight(queue):
    source = model("(float[4] a) => (float[4] y) { y = Add(a, b) }")
    source.graph.output[0].ClearField("type")
    parts = [onnx.numpy_helper.from_array(x, "b") for x in (VALUES[2:], np.int64([0, 3]))]
    source.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    assert lists(native(queue, source).run(VALUES)) == {"y": [4, 0, 3, 8]}


def test_half_precision_is_used_only_on_request_and_keeps_the_types(queue, kernels):
    g, noise = Graph(), np.random.default_rng(0)
    x, w = noise.random((3, 20), "f"), noise.random((20, 20), "f")
    source = g.model({g.node("MatMul", g.input(x), g.weight(w)): x.dtype})
    exact, half = (
        native(queue, source, provider=("opencl", {"kernels": kernels, **more}))
        .run(x)["v0_0"]
        .get()
        for more in ({}, {"precision": "float16"})
    )
    assert_allclose(exact, x @ w, rtol=1e-6)
    assert half.dtype == np.float32
    assert_allclose(half, x @ w.astype("f2").astype("f"), rtol=1e-6)
    assert not np.allclose(half, exact, rtol=1e-5)


def test_a_steady_run_makes_nothing_and_moves_nothing(either_queue, monkeypatch, guard):
    queue = either_queue
    session, x = native(queue, CHAIN), tensor_of(queue, VALUES, F.HOST_NO_ACCESS)
    out = {name: tensor_of(queue, VALUES, F.HOST_NO_ACCESS) for name in "yz"}
    session.run(x, out=out)
    guard.calls.clear()
    with no_onnx_runtime(monkeypatch), nothing_is_made(monkeypatch):
        session.run(x, out=out)
    assert set(guard.calls) == {"kernel"}
    assert copies(session) == []
    assert_array_equal(out["z"].get(), 5 * VALUES)


def test_a_run_reads_only_the_status_word(queue, guard):
    session = native(queue, GATHER)
    inputs = {"x": tensor_of(queue, VALUES), "at": tensor_of(queue, [3, -2])}
    for is_blocking in (True, False):
        guard.calls.clear()
        y = session.run(inputs, is_blocking=is_blocking)["y"]
        assert copies(session) == [("status word", "output", "staged", 4)]
        assert (guard.calls["copy"], guard.calls["map"]) == (1, 0)
        assert y.get().tolist() == [4, 3]


@pytest.mark.parametrize(
    ("graph", "name", "choices"),
    [(RESHAPE, "to", np.int64([[2, 2], [4, 1]])), (BRANCH, "twice", np.bool_([True, False]))],
    ids=["shape", "branch"],
)
def test_a_value_that_decides_is_read_back(queue, monkeypatch, graph, name, choices):
    session, x = native(queue, graph), tensor_of(queue, VALUES)
    for value in map(np.asarray, [*choices, *choices]):
        with no_onnx_runtime(monkeypatch):
            outputs = session.run({"x": x, name: tensor_of(queue, value, F.HOST_NO_ACCESS)})
        assert copies(session) == [(name, "input", "staged", value.nbytes)]
        assert_as_onnx_runtime(outputs, model(graph), {"x": VALUES, name: value})
        session.run({"x": x, name: value})
        assert copies(session) == [(name, "input", "host", 0)]


def test_a_computed_value_that_decides_is_read_back_alone(queue):
    graph = BRANCH.replace("bool twice", "float level").replace(
        "{ y = If", "{ twice = Cast<to = 9>(level)  y = If"
    )
    session, x = native(queue, graph), tensor_of(queue, VALUES)
    for level in (0, 2, 0):
        y = session.run({"x": x, "level": tensor_of(queue, np.float32(level))})["y"]
        assert_array_equal(y.get(), VALUES * max(level, 1))
        assert copies(session) == [("twice", "input", "staged", 1)]


def test_a_size_in_steady_use_keeps_its_plan(queue, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    session, sizes, real = native(queue, CHAIN), [], planner.Planner._make

    def counting(self, stage, inputs, *others):
        sizes.append(inputs["x"].shape[0])
        return real(self, stage, inputs, *others)

    monkeypatch.setattr(planner.Planner, "_make", counting)
    for size in (4, 5, 4, 6, 4, 7, 4, 8, 4, 5):
        assert lists(session.run(np.ones(size, "f")))["z"] == [5] * size
    assert sizes == [4, 5, 6, 7, 8, 5]


@pytest.mark.kernels
def test_a_sliding_window_is_planned_once_for_each_alignment(queue, kernels, monkeypatch):
    session = native(queue, CHAIN, provider=("opencl", {"kernels": kernels}), dims={"N": 4})
    values = np.arange(80, dtype="f")
    x, y, z = (tensor_of(queue, array) for array in (values, *np.zeros((2, 77, 4), "f")))
    for k in (*range(77), 3, 0):
        if k == (3 if kernels == "gpu" else 0):
            monkeypatch.setattr(planner.Planner, "_make", None)
        session.run(x[k : k + 4], out={"y": y[k], "z": z[76 - k]}, is_blocking=False)
    windows = np.lib.stride_tricks.sliding_window_view(values, 4)
    assert_array_equal(y.get(), 3 * windows)
    assert_array_equal(z.get(), 5 * windows[::-1])


def test_a_state_stays_on_the_device(either_queue, monkeypatch):
    queue = either_queue
    session, out = native(queue, TOTAL), tensor_of(queue, VALUES)
    inputs = {"x": tensor_of(queue, VALUES), "at": tensor_of(queue, EACH)}
    first, second = session.state({"h0": "hn"}), session.state({"h0": "hn"}, {"h0": VALUES * 10})
    results = [session.run(inputs, state=state) for state in (first, second, first, second)]
    assert [lists(r) for r in results] == [{"y": list(VALUES * k)} for k in (1, 11, 2, 12)]
    with nothing_is_made(monkeypatch):
        for _ in range(3):
            session.run(inputs, out=out, state=first, is_blocking=False)
            session.check()  # Until then, the values before this run are needed to undo it.
    assert_array_equal(out.get(), 5 * VALUES)
    assert copies(session) == [("status word", "output", "staged", 4)]
    assert [t.name for t in session.transfers if t.route == "state"] == ["h0", "hn"]
    second.reset()
    assert_array_equal(session.run(inputs, state=second)["y"].get(), 11 * VALUES)


def test_a_state_that_grows(queue):
    graph = """(float[1] x, float[N] past) => (float[K] y, float[K] all) {
        all = Concat<axis = 0>(past, x)  y = Identity(all) }"""
    session = native(queue, graph)
    state = session.state({"past": "all"}, {"past": np.zeros(0, "f")})
    assert [lists(session.run(k, state=state))["y"] for k in (1, 2, 3)] == [[1], [1, 2], [1, 2, 3]]


@pytest.mark.parametrize("depth", [None, 1, 3], ids=["run", "stream", "deep stream"])
def test_a_failed_run_leaves_the_state_as_it_was(queue, depth):
    session = native(queue, TOTAL)
    state, good = session.state({"h0": "hn"}), {"x": VALUES, "at": EACH}
    frames = [good, good, {"x": VALUES, "at": EACH + 1}, good, good]
    if depth:
        results = session.stream(frames, state=state, depth=depth)
    else:
        results = (session.run(frame, state=state) for frame in frames)
    assert [lists(next(results))["y"][0] for _ in range(2)] == [1, 2]
    with pytest.raises(cb.BridgeError, match="'lookup'"):
        next(results)
    assert_array_equal(session.run(good, state=state)["y"].get(), 3 * VALUES)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_stream(either_queue, depth, copy):
    queue, session = either_queue, native(either_queue, ADD4)
    reused, array = tensor_of(queue, VALUES), VALUES.copy()

    def frames():
        for k in range(5):
            array[:] = k
            reused.set(VALUES * k)
            yield {"a": reused if copy else reused.copy(), "b": array}

    results = list(session.stream(frames(), depth=depth, copy=copy))
    assert [lists(r)["y"] for r in results] == [list(VALUES * k + k) for k in range(5)]
    assert copies(session) == [("a", "input", "device", 16)] * copy + [("b", "input", "host", 16)]
