import threading
import tracemalloc

import numpy as np
import pyopencl as cl
import pytest

import clbridge as cb
from clbridge.opencl import tracing
from tests.support.memory import late_fill, tensor_of
from tests.support.models import model, unary

PICTURES = "float[N, 3, 8, 8]"
FORMAT, SPEC = cb.FrameFormat("rgb", 16, 16), cb.PreprocessSpec(8, 8)


@pytest.fixture
def profiled(context):
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def copied(transfers):
    return sum(t.copied_bytes + t.driver_copied_bytes + t.provider_copied_bytes for t in transfers)


def test_every_stage_and_copy_has_a_row(queue):
    session = cb.Session(queue, unary("Neg", PICTURES), provider="cpu", route="staged")
    preprocess = cb.Preprocessor(queue, SPEC)
    frame = tensor_of(queue, np.zeros((16, 16, 3), "u1"))
    session.run(preprocess(frame, FORMAT))
    with cb.measure() as cost:
        for _ in range(3):
            cb.class_map(session.run(preprocess(frame, FORMAT))["y"]).get()
    session.run(preprocess(frame, FORMAT))

    assert (cost.runs, cost.copied_bytes) == (3, 3 * 2 * 768)
    assert [(name, row.calls, row.nbytes) for name, row in cost.stages.items()] == [
        ("preprocess", 3, 0),
        ("to the model", 3, 3 * 768),
        ("model", 3, 0),
        ("from the model", 3, 3 * 768),
        ("class_map", 3, 0),
        ("get", 3, 3 * 64),
    ]
    assert all(row.clock == "host" and row.seconds > 0 for row in cost.stages.values())
    assert list(cost.copies) == ["to the model, by clbridge", "from the model, by clbridge"]
    text = str(cost)
    assert text.startswith("4,608 bytes copied") and "PROFILING_ENABLE" in text
    assert all(f"\n{name} " in text for name in (*cost.stages, *cost.copies))


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
def test_streams_tiles_and_threads_are_counted(queue, provider):
    session = cb.Session(queue, unary("Neg", "float[1, 3, 8, 8]"), provider=provider)
    tiler, x = cb.Tiler(session, SPEC, overlap=0), np.zeros((1, 3, 8, 8), "f")
    frame = tensor_of(queue, np.zeros((16, 16, 3), "u1"))
    with cb.measure() as whole:
        with cb.measure() as streamed:
            expected = sum(copied(session.transfers) for _ in session.stream([x] * 5))
        with cb.measure() as tiled:
            tiler(frame, FORMAT)
        other = threading.Thread(target=session.run, args=[x])
        other.start()
        other.join()
    assert (streamed.runs, tiled.runs, whole.runs) == (5, 4, 10)
    assert streamed.copied_bytes == expected >= 5 * x.nbytes
    assert tiled.stages["cut tiles"].calls == tiled.stages["stitch tiles"].calls == 4
    assert whole.stages["model"].calls == 10


@pytest.mark.filterwarnings("ignore:The opencl provider leaves")
def test_nodes_on_the_cpu_are_a_part_of_one_run(queue):
    graph = model("(float[2, 2] x) => (float y) { n = Neg(x)  d = Det(n)  y = Neg(d) }")
    session = cb.Session(queue, graph, provider="opencl", route="staged")
    with cb.measure() as cost:
        session.run(tensor_of(queue, np.eye(2, dtype="f")))
    assert (cost.runs, cost.stages["nodes on the CPU"].calls) == (1, 1)
    assert cost.copied_bytes == copied(session.transfers) > 0


def test_the_devices_clock_is_used_with_profiling(profiled):
    session = cb.Session(profiled, unary("Neg"), provider="cpu", route="staged")
    x = tensor_of(profiled, np.zeros(4096, "f"))
    with cb.measure() as cost:
        events = [cb.topk(session.run(x)["y"], 2, kernels="cpu")[0].events[0] for _ in range(40)]
    row = cost.stages["topk"]
    assert row.seconds == pytest.approx(sum(e.profile.end - e.profile.start for e in events) / 1e9)
    assert (row.clock, cost.stages["model"].clock) == ("device", "host")
    assert [row.clock for row in cost.copies.values()] == ["device"] * 2
    assert "PROFILING_ENABLE" not in str(cost)


def test_it_does_not_wait_for_the_device(profiled):
    x = tensor_of(profiled, np.zeros(8, "f"))
    cb.topk(x, 1)
    with late_fill(profiled, x.data, np.float32(1), opens_itself=False) as fill:
        with cb.measure() as cost:
            for _ in range(40):
                cb.topk(x, 1)
        assert fill.command_execution_status != cl.command_execution_status.COMPLETE
    assert cost.stages["topk"].calls == 40


@pytest.mark.unguarded
def test_its_memory_does_not_grow(profiled):
    session = cb.Session(profiled, unary("Neg"), provider="cpu", route="staged")
    x, y = (tensor_of(profiled, np.zeros(4, "f")) for _ in range(2))
    sizes = []
    tracemalloc.start()
    try:
        with cb.measure() as cost:
            for _ in range(2):
                for _ in range(500):
                    session.run(x, out=y)
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert cost.runs == 1000 and sizes[1] - sizes[0] < 10_000


def test_an_error_ends_it(queue):
    session = cb.Session(queue, unary("Neg"), provider="cpu")
    with pytest.raises(TypeError), cb.measure() as cost:
        session.run(np.zeros(1, "i4"))
    assert (cost.runs, tracing.listeners) == (0, ())
    assert str(cost) == "0 bytes copied to and from the model, in 0 runs"
