"""Errors that only the device can find reach the caller, however the model is run."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import clbridge as cb
from tests.support.memory import late_fill, tensor_of
from tests.support.models import model, plain_run

LOOKUP = """(int32[1] i, float[1] total) => (float[1] y, float[1] next) <float[2] table = {1, 10}> {
    y = Gather(table, i)  next = Add(total, y) }"""
CURVE = f"""(uint8[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y)
    <float[128] table = {{{"0, " * 127}0}}> {{ i = Cast<to = 6>(x)  y = Gather(table, i) }}"""
BAD_INDEX = "Gather node that makes 'y' was given an index that is out of range"


def opened(queue, graph, **options):
    return cb.Session(queue, model(graph), provider=("opencl", options), cpu_fallback=False)


@pytest.fixture
def lookup(either_queue):
    session = opened(either_queue, LOOKUP)
    return session, session.state({"total": "next"})


@pytest.mark.parametrize("call", ["check", "run", "run without blocking", "stream"])
def test_a_later_call_raises_it_once_and_the_state_forgets_the_frame(lookup, either_queue, call):
    session, state = lookup
    for index in (1, 2):
        session.run({"i": index}, state=state, is_blocking=False)
    assert state.get()["total"] == 10
    either_queue.finish()
    later = {
        "check": session.check,
        "run": lambda: session.run({"i": 0}, state=state),
        "run without blocking": lambda: session.run({"i": 0}, state=state, is_blocking=False),
        "stream": lambda: list(session.stream([{"i": 0}], state=state)),
    }[call]
    with pytest.raises(cb.BridgeError, match=f"did not block.*{BAD_INDEX}"):
        later()
    later()
    session.check()
    assert state.get()["total"] == 10 + (call != "check")


def test_a_run_that_is_not_finished_holds_up_no_other(lookup, either_queue):
    session, state = lookup
    index = tensor_of(either_queue, np.int32([0]))
    session.run({"i": index}, state=state)
    with late_fill(either_queue, index.data, np.int32(5), opens_itself=False):
        for i in (index, 1, 1):
            session.run({"i": i}, state=state, is_blocking=False)
    with pytest.raises(cb.BridgeError, match=BAD_INDEX):
        session.check()
    assert state.get()["total"] == 1


def test_a_stream_that_is_left_before_its_bad_frame(lookup):
    session, state = lookup
    for _ in session.stream(({"i": i} for i in (1, 7, 1, 1)), state=state, depth=4):
        break
    session.run({"i": 0}, state=state)
    assert state.get()["total"] == 11


def test_check_on_onnx_runtime(queue):
    session = cb.Session(queue, model(LOOKUP), provider="cpu")
    y = session.run({"i": 1, "total": 0.0}, is_blocking=False)["y"]
    assert session.check() is None and y.get() == 10


def test_a_tiler(queue):
    session, fmt = opened(queue, CURVE), cb.FrameFormat("gray", 99, 99)
    tiler = cb.Tiler(session, cb.PreprocessSpec(8, 8, dtype="uint8", scale=1), overlap=1)
    with pytest.raises(cb.BridgeError, match=BAD_INDEX):
        tiler(tensor_of(queue, np.full((99, 99), 200, "u1")), fmt)
    assert not tiler(tensor_of(queue, np.full((99, 99), 100, "u1")), fmt).get().any()


@pytest.mark.parametrize("flags", [[], ["--tile", "--overlap=1", "--border=0"]])
def test_the_command_leaves_no_result(command, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(CURVE), "m.onnx")
    Image.new("L", (20, 20), 200).save("a.png")
    words = ["run", "m.onnx", "a.png", "--task=image", "--provider=opencl", "-o", "out"]
    status, _, err = command(*words, *flags)
    assert (status, BAD_INDEX in err, list(Path().glob("out/*"))) == (1, True, [])


def test_an_overflow_in_a_run_that_does_not_block(queue):
    session = opened(queue, "(float16[1] x) => (float16[1] y) { y = Mul(x, x) }")
    session.run(300.0, is_blocking=False)
    with pytest.raises(cb.BridgeError, match=r"Mul node.*65,504"):
        session.check()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod = 1>"])
def test_an_integer_division_by_zero(queue, kernels, operator, dtype):
    body = f"=> ({dtype}[2, 3] y) %s {{ y = {operator}(a, b) }}"
    graph = f"({dtype}[2, 3] a, {dtype}[3] b) " + body % ""
    session, a = opened(queue, graph, kernels=kernels), np.arange(6, dtype=dtype).reshape(2, 3) * 7
    with pytest.raises(cb.BridgeError, match="makes 'y' divides an integer by zero"):
        session.run({"a": a, "b": np.array([1, 0, 2], dtype)})
    good = {"a": a, "b": np.array([1, 4, 3], dtype)}
    assert np.array_equal(session.run(good)["y"].get(), plain_run(model(graph), good)["y"])
    with pytest.raises(cb.BridgeError, match="divides an integer by zero"):
        opened(queue, f"({dtype}[2, 3] a) " + body % f"<{dtype}[3] b = {{1, 0, 2}}>")


@pytest.mark.parametrize("length", [9, -1])
def test_an_impossible_sequence_length(queue, length):
    graph = """(float[3, 1, 1] x, int32[1] n) => (float[3, 1, 1, 1] y)
        <float[1, 4, 1] w = {1, 2, 3, 4}> { y = LSTM<hidden_size = 1>(x, w, w, , n) }"""
    with pytest.raises(cb.BridgeError, match=r"LSTM node.*sequence_lens outside 0 to 3"):
        opened(queue, graph).run({"x": np.ones((3, 1, 1), "f"), "n": length})


@pytest.mark.parametrize("length", [9, -1])
def test_an_impossible_length_to_reverse(queue, length):
    graph = "(float[3, 1] x, int64[1] n) => (float[3, 1] y) { y = ReverseSequence(x, n) }"
    with pytest.raises(cb.BridgeError, match=r"ReverseSequence node.*outside 0 to 3"):
        opened(queue, graph).run({"x": np.ones((3, 1), "f"), "n": length})
