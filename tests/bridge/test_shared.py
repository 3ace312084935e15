"""route="shared" on the real DirectML provider, in host memory and on a stand-in for a card."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.bridge.shared import direct3d
from clbridge.opencl import drivers, external, queues
from tests.support import machine
from tests.support.external_memory import Card
from tests.support.leaks import check_flat
from tests.support.memory import late_fill, tensor_of
from tests.support.models import NONZERO, model, plain_run, unary

pytestmark = [pytest.mark.providers, pytest.mark.filterwarnings("ignore:.*all run on the CPU")]


@pytest.fixture
def card(directml, context, guard, monkeypatch):
    return Card(monkeypatch, guard, context.devices[0])


@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.unguarded), "imported"])
def shared(request, directml):
    """Opens a session in each form of the route."""
    if request.param == "imported":
        request.getfixturevalue("card")
    return lambda queue, graph, **keywords: cb.Session(
        queue, graph, provider=directml, route="shared", **keywords
    )


@pytest.fixture
def resources(monkeypatch):
    """The Direct3D 12 buffers that exist."""
    alive, create = weakref.WeakSet(), direct3d.Resource.__init__

    def noted(self, *arguments, **keywords):
        alive.add(self)
        create(self, *arguments, **keywords)

    monkeypatch.setattr(direct3d.Resource, "__init__", noted)
    return alive


def copies(session):
    return [
        t.copied_bytes + t.driver_copied_bytes + t.provider_copied_bytes for t in session.transfers
    ]


def filled(session, values, name="x"):
    values = np.asarray(values)
    x = session.empty(name, values.shape)
    x.set(values)
    return x


def test_the_sessions_own_memory_is_not_copied(either_queue, shared):
    session = shared(either_queue, unary("Neg", "float[5]"))
    x, y = session.empty("x"), session.empty("y")
    for value in range(1, 5):
        result = session.run(x.fill(value), out=y if value % 2 else None)["y"]
        assert (result + 1).get().tolist() == [1 - value] * 5
        assert [(t.route, t.zero_copy) for t in session.transfers] == [("shared", True)] * 2
    assert x.get().tolist() == [4] * 5


def test_any_other_memory_costs_one_copy_and_its_neighbours_are_kept(queue, shared):
    session, values = shared(queue, unary("Neg")), np.arange(12, dtype="f")
    views = [np.s_[:6], np.s_[6:], np.s_[::2]]
    for make in (lambda a: tensor_of(queue, a), lambda a: filled(session, a)):
        for view in views:
            x, y, expected = make(values), make(values), values.copy()
            session.run(x[view], out=y[view])
            expected[view] *= -1
            assert_array_equal(y.get(), expected)
            in_place = view == np.s_[:6] and x._storage.shared
            assert copies(session) == [0 if in_place else 24, 24]
    assert session.run(values)["y"].get().tolist() == (-values).tolist()
    assert [t.provider_copied_bytes for t in session.transfers] == [48, 0]


@pytest.mark.parametrize("tensor", ["float16[7]", "uint8[5]", "int32[2, 3]", "float[0]", "float"])
def test_types_and_odd_sizes(queue, shared, tensor):
    session = shared(queue, unary("Identity", tensor))
    x = session.empty("x")
    x.set(values := np.arange(x.size).astype(x.dtype).reshape(x.shape))
    assert_array_equal(session.run(x)["y"].get(), values, strict=True)


def test_free_dimensions(queue, shared):
    session = shared(queue, unary("Neg"))
    for length in (3, 50_000, 3, 0, 17_000):
        values = np.arange(length, dtype="f")
        assert_array_equal(session.run(filled(session, values))["y"].get(), -values)
        assert copies(session) == [0, 0]


def test_a_shape_that_is_learned_is_shared_from_then_on(queue, shared):
    session = shared(queue, model("(float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }"))
    for value, copied in ((1, True), (2, False)):
        y = session.run(filled(session, np.float32([value, 5])))["y"]
        assert (y.get().tolist(), copies(session)[1] > 0) == ([value, 5] * 2, copied)


def test_shapes_that_depend_on_the_data(queue, shared):
    session = shared(queue, model(NONZERO))
    for values in ([1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 0]):
        found = session.run(filled(session, np.float32(values)))["y"].get()
        assert found.tolist() == [np.flatnonzero(values).tolist()]
    graph = "(float[6] x, int64[1] n) => (float[K] y) <int64[1] o = {0}> {"
    session = shared(queue, model(graph + "s = Slice(x, o, n)  y = Neg(s) }"))
    x = filled(session, np.ones(6, "f"))
    for length in (2, 2, 2, 5, 1):
        n = filled(session, np.int64([length]), "n")
        assert session.run({"x": x, "n": n})["y"].get().tolist() == [-1] * length


def test_nodes_on_the_cpu_and_inputs_that_are_unused_or_forwarded(queue, shared):
    graph = model("""(float[2, 2] x, float[2, 2] z, float[1] idle)
        => (float a, float b, float[2, 2] n, float[2, 2] x, float[2, 2] twice) {
        n = Neg(x)  a = Det(n)  b = Det(z)  twice = Identity(n) }""")
    session = shared(queue, graph)
    square = np.float32([[1, 2], [3, 4]])
    values = {"x": square, "z": 2 * square, "idle": np.float32([0])}
    results = session.run({name: filled(session, x, name) for name, x in values.items()})
    for name, expected in plain_run(graph, values).items():
        assert_allclose(results[name].get(), expected, rtol=1e-6)


def test_one_tensor_feeds_two_inputs_and_another_session(queue, shared):
    first = shared(queue, model("(float[3] x, float[3] z) => (float[3] y) { y = Mul(x, z) }"))
    second, x = shared(queue, unary("Neg")), filled(first, np.float32([1, 2, 3]))
    assert second.run(first.run({"x": x, "z": x})["y"])["y"].get().tolist() == [-1, -4, -9]
    assert copies(first) + copies(second) == [0] * 5


def test_a_run_waits_for_the_kernels_before_it(either_queue, shared):
    session = shared(either_queue, unary("Neg", "float[4]"))
    x = session.empty("x").fill(0)
    either_queue.finish()
    with late_fill(either_queue, x.base_data, np.float32(7)):
        assert session.run(x)["y"].get().tolist() == [-7] * 4


def test_a_buffer_is_not_reused_while_a_command_needs_it(queue, shared):
    session = shared(queue, unary("Neg", "float[4]"))
    y, kept = session.run(filled(session, np.ones(4, "f")))["y"], np.zeros(4, "f")
    other, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    reading = cl.enqueue_copy(other, kept, y.base_data, wait_for=[gate], is_blocking=False)
    y.add_event(cl.enqueue_marker(other))
    del y
    try:
        for _ in range(6):
            session.run(filled(session, np.full(4, 9, "f")))
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    reading.wait()
    assert kept.tolist() == [-1] * 4


def test_results_outlive_later_runs_and_the_session(queue, shared, resources):
    session = shared(queue, unary("Neg", "float[4]"))
    x = session.empty("x")
    view, buffer, foreign, part = (session.run(x.fill(n))["y"] for n in (1, 2, 3, 4))
    view, buffer, part = view[1:], buffer.base_data, part.base_data.get_sub_region(0, 16)
    foreign = cl.Buffer.from_int_ptr(foreign.base_data.int_ptr)  # As a C library would hold it.
    for _ in range(30):
        session.run(x.fill(9))
    del session, x
    gc.collect()
    later = shared(queue, unary("Neg", "float[4]"))
    assert view.get().tolist() == [-1] * 3
    assert cb.wrap(queue, buffer, 4, "f").get().tolist() == [-2] * 4
    assert cb.wrap(queue, foreign, 4, "f").get().tolist() == [-3] * 4
    assert later.run(part)["y"].get().tolist() == [4] * 4

    del view, buffer, foreign, part, later
    queue.finish()
    shared(queue, unary("Neg", "float[4]"))
    queue.finish()
    queues.release_finished()
    assert len(resources) == 0


@pytest.mark.parametrize("copy", [False, True])
def test_a_stream_with_a_state(queue, shared, copy):
    graph = "(float[N] x, float[N] h) => (float[N] y, float[N] n) { n = Add(x, h)  y = Neg(n) }"
    session = shared(queue, model(graph))
    state, one = session.state({"h": "n"}, {"h": np.zeros(7, "f")}), session.empty("x", [7])
    frames = ((one if copy else session.empty("x", [7])).fill(n) for n in range(1, 21))
    results = list(session.stream(frames, state=state, copy=copy, depth=3))
    assert [r["y"].get()[0] for r in results] == (-np.cumsum(range(1, 21))).tolist()
    assert sum(copies(session)) == 28 * copy


def test_a_failed_run_and_a_closed_stream_leave_the_buffers_usable(queue, shared):
    graph = model("(float[6] x, int64[2] s) => (float[A, B] y) { n = Neg(x) y = Reshape(n, s) }")
    session = shared(queue, graph)
    x = filled(session, np.ones(6, "f"))
    good, bad = ({"x": x, "s": np.int64(shape)} for shape in ([2, 3], [4, 4]))
    session.run(good)
    with pytest.raises(cb.BridgeError, match="The model failed"):
        session.run(bad)
    next(session.stream([good] * 5, copy=False))
    x.fill(2)
    assert session.run(good)["y"].get().tolist() == [[-2] * 3] * 2


def test_threads_share_a_session_and_an_input(queue, shared):
    session = shared(queue, model("(float[N] x, float[N] z) => (float[N] y) { y = Add(x, z) }"))
    common = filled(session, np.full(7, 1000, "f"), "z")

    def work(start):
        for n in range(start, start + 20):
            y = session.run({"x": filled(session, np.full(7, n, "f")), "z": common})["y"]
            assert y.get().tolist() == [1000 + n] * 7

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 400, 100)))


def test_tiles_are_not_copied(queue, shared):
    session = shared(queue, unary("Neg", "float[N, 3, 16, 16]"))
    tiler = cb.Tiler(session, cb.PreprocessSpec(16, 16, scale=1), overlap=2)
    rgb = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    with cb.measure() as cost:
        y = tiler(tensor_of(queue, rgb), cb.FrameFormat("rgb", 70, 50))
    assert_array_equal(y.get()[0], -rgb.transpose(2, 0, 1).astype("f"))
    assert (cost.runs, cost.copied_bytes) == (2, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.long)])
def test_many_frames_leak_nothing(queue, shared, resources, count):
    session = shared(queue, unary("Neg"))

    def work(frames):
        for n in range(frames):
            x = filled(session, np.full((100, 20_000, 50_000)[n // 20 % 3], n, "f"))
            assert session.run(x)["y"][-1].get() == -n
        assert len(resources) < 12

    check_flat(queue, work, count)


def test_a_cards_handles_are_closed(queue, directml, card, resources):
    session = cb.Session(queue, unary("Neg"), provider=directml, route="shared")
    y = session.run(np.ones(4, "f"))["y"]
    del session
    queue.finish()
    queues.release_finished()
    assert len(card.open_handles()) == 1
    del y
    queue.finish()
    queues.release_finished()
    assert (len(resources), card.open_handles()) == (0, [])


@pytest.mark.parametrize(
    ("defect", "cause"), [("refuse", "could not import.*(-64|PROPERTY)"), ("lose", "not arrive")]
)
def test_a_broken_driver_fails_the_start(queue, directml, card, defect, cause):
    card.defect = defect
    with pytest.raises(cb.BridgeError, match=f'{cause}.*provider="opencl".*route="staged"'):
        cb.Session(queue, unary("Neg"), provider=directml, route="shared")


def test_a_system_with_a_device_for_each_caller(directml, choice_of_device):
    if "sitecustomize" not in sys.modules:
        pytest.skip("only Wine is such a system")
    code = f"""import clbridge as cb; from clbridge.model.probes import operator_model as m
cb.Session(cb.default_queue(), m("Neg", [1], [1]), provider={directml!r}, route="shared")"""
    done = machine.python("-c", code, PYOPENCL_CTX=choice_of_device, CLBRIDGE_TEST_MANY_DEVICES=1)
    assert "device of its own. Pass provider=" in done.stderr


def test_a_card_without_the_extension(context, monkeypatch):
    monkeypatch.setattr(drivers, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(external, "is_offered", lambda device: False)
    with pytest.raises(cb.BridgeError, match=r'win32.*provider="opencl".*route="staged"'):
        cb.Session(cl.CommandQueue(context), unary("Neg"), provider="directml", route="shared")


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
def test_only_directml_shares(queue, provider):
    with pytest.raises(ValueError, match="route"):
        cb.Session(queue, unary("Neg"), provider=provider, route="shared")
