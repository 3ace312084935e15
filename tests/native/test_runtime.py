"""The C runtime: its errors, its order of runs, its state, its cache and its choice of a plan."""

import numpy as np
import onnx
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.native.cards import CARDS, Card
from clbridge.pipeline import compiling
from tests.support import c_host, frames, machine, small_models
from tests.support.c_host import Host, Refused, frame_of
from tests.support.memory import buffer_of, contents, noise
from tests.support.models import model, plain_run
from tests.support.native import TOTAL, VALUES

pytestmark = pytest.mark.native
EACH, F = np.int64([0, 1, 2, 3]), cl.mem_flags
GOOD, BAD = {"x": VALUES, "at": EACH}, {"x": VALUES, "at": EACH + 1}
SUM = "(float[4] a, float[4] b) => (float[4] y) { y = Add(a, b) }"


def refuses(match, code=c_host.ARGUMENT):
    return pytest.raises(Refused, match=match, check=lambda error: error.code == code)


def test_wrong_tensors(queue, compiled):
    host, context = Host(queue, compiled(SUM)), queue.context
    other = cl.Context([queue.device])
    memory = np.zeros(64, np.uint8)
    unaligned = memory[-memory.ctypes.data % 16 + 4 :]
    for name, buffer, offset, cause in [
        ("c", None, 0, "no slot 'c'. Its slots are: 'a' 'b' 'y'"),
        ("a", None, 0, "'a' is NULL"),
        ("a", cl.Buffer(context, 0, 15), 0, "too small: it has 15 bytes, but 16"),
        ("a", cl.Buffer(context, 0, 31), 16, "too small: it has 31 bytes, but 32"),
        ("a", cl.Buffer(context, 0, 64), 2**64 - 16, "too small"),
        ("a", cl.Buffer(context, 0, 64), 4, "multiple of 16"),
        ("a", cl.Buffer(context, F.USE_HOST_PTR, hostbuf=unaligned), 0, "multiple of 16"),
        ("a", cl.Buffer(other, 0, 16), 0, "another context"),
        ("a", cl.Buffer(context, F.WRITE_ONLY, 16), 0, "kernels read 'a'"),
        ("y", cl.Buffer(context, F.READ_ONLY, 16), 0, "kernels write 'y'"),
    ]:
        with refuses(cause):
            host.bind(name, buffer, offset)
    with refuses("'a' is not bound"):
        host.enqueue()
    shared = buffer_of(queue, np.arange(12, dtype="f"))
    for name, offset in zip("aby", (0, 16, 16), strict=True):
        host.bind(name, shared, offset)
    with refuses("'y' overlaps 'b'"):
        host.enqueue()
    host.bind("y", shared, 32)
    with refuses("context and the device"):
        host.enqueue(cl.CommandQueue(other))
    with refuses("no setting 'score'"):
        host.set("score", 0.5)
    with refuses("makes no image"):
        host.result_size(cb.FrameFormat("rgb", 2, 2))
    host.enqueue().wait()
    assert contents(queue, shared, "f")[8:].tolist() == [4, 6, 8, 10]


def test_wrong_frames(queue, compiled):
    flags = "--task image --tile --size 16 --border 1 --format nv12"
    host = Host(queue, compiled(small_models.enlarger(), flags))
    fmt = frames.format_of("nv12", 10, 6)
    buffer = buffer_of(queue, noise(0, fmt.nbytes))
    with refuses("Bind 'frame' first"):
        host.bind_frame("image", c_host.Frame())
    for change, cause in [
        ({"width": 0, "height": 0}, "is 0x0. Give it a width"),
        ({"width": 20000}, "over 32,768 pixels a side"),
        ({"height": 8}, "plane 1 of 'frame' is too small"),
        ({"matrix": 0}, "needs a matrix"),
        ({"range": 3}, "needs a matrix"),
        ({"orientation": 9}, "from 1 to 8"),
        ({"roi": (2**31 - 1, 0, 4, 4)}, "not inside the 10x6 frame"),
        ({"pitch": 8}, "pitch of plane 1 of 'frame' is 8, but a row has 10"),
        ({"pitch": 2**64 - 10}, "set bottom_up"),
        ({"offset": 0}, "plane 1 of 'frame' overlaps that of plane 0"),
        ({"memory": None}, "plane 1 of 'frame' is NULL"),
    ]:
        frame = frame_of(fmt, buffer)
        for name, value in change.items():
            setattr(frame if hasattr(frame, name) else frame.planes[1], name, value)
        with refuses(cause):
            host.bind_frame("frame", frame)
    with refuses("is a frame. Bind it with clb_bind_frame"):
        host.bind("frame", buffer)
    out = cl.Buffer(queue.context, 0, fmt.nbytes)
    host.bind_frame("image", frame_of(fmt, out))
    with refuses("'image' is 10x6, but this frame gives 20x12"):
        host(buffer, fmt)


def test_wrong_weights(queue, compiled):
    text = "(float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, %d}> { y = Mul(x, w) }"
    target, other = compiled(text % 4), compiled(text % 5)
    lib, own = c_host.library(target), target.with_suffix(".weights").read_bytes()
    for weights, cause in [
        (own[:-1], f"needs {len(own)} bytes of weights, but got {len(own) - 1}"),
        (own[:-1] + b"\1", "damaged, or do not belong to net"),
        (other.with_suffix(".weights").read_bytes(), "do not belong to net"),
    ]:
        with refuses(cause, c_host.WEIGHTS):
            Host(queue, target, weights=weights, lib=lib)


def test_a_failed_build_gives_its_log(queue, compiled):
    source = (target := compiled(SUM)).with_suffix(".c")
    source.write_text(source.read_text().replace('"#line 1 ', '"#error broken\\n#line 1 '))
    with refuses(r"\.cl did not build on (?s:.*)broken", c_host.DEVICE):
        Host(queue, target, cache=target.parent)


def test_a_cache_never_stops_a_load(queue, compiled, tmp_path):
    lib = c_host.library(target := compiled(SUM))
    (folder := tmp_path / "Zoë 环境").mkdir()

    def message_of_a_load(cache):
        host = Host(queue, target, cache=cache, lib=lib)
        assert host(inputs={"a": VALUES, "b": VALUES})["y"].tolist() == list(2 * VALUES)
        return host.message

    assert message_of_a_load(folder) == ""
    (path,) = folder.iterdir()
    whole, written = path.read_bytes(), path.stat().st_mtime_ns
    assert (message_of_a_load(folder), path.stat().st_mtime_ns) == ("", written)
    for damaged in (b"", whole[:100], whole[:-9] + b"different", b"\xff" * 20):
        path.write_bytes(damaged)
        assert message_of_a_load(folder) == ""
        assert path.read_bytes() != damaged
    assert "could not be saved in the cache folder" in message_of_a_load(folder / "missing")


@pytest.mark.skipif(
    machine.SIMULATED, reason="Oclgrind runs commands only when they are waited for"
)
def test_runs_never_wait_and_keep_their_order(either_queue, queue, compiled):
    host = Host(queue, compiled(TOTAL, "--state h0=hn"))
    host.put(GOOD)
    gate, outs = cl.UserEvent(queue.context), [cl.Buffer(queue.context, 0, 16) for _ in range(4)]
    try:
        for number, out in enumerate(outs):
            host.bind("y", out)
            done = host.enqueue([either_queue, queue][number % 2], [] if number else [gate])
        assert done.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    done.wait()
    assert_array_equal([contents(queue, out, "f") for out in outs], np.outer(range(1, 5), VALUES))


@pytest.mark.kernels
def test_a_state_never_keeps_a_failed_run(queue, compiled):
    host = Host(queue, compiled(TOTAL, "--state h0=hn"))
    assert list(host.slots) == ["h0", "x", "at", "y"]
    for runs, report in enumerate([lambda: host.call("check"), host.enqueue], 1):
        assert_array_equal(host(inputs=GOOD)["y"], runs * VALUES)
        host(inputs=BAD)
        with refuses("Gather node 'lookup' .* out of range", c_host.FAULT):
            report()
        host.call("check")
    host.call("reset")
    assert_array_equal(host(inputs=GOOD)["y"], VALUES)
    host.bind("h0", own := buffer_of(queue, 10 * VALUES))
    assert_array_equal(host(inputs=GOOD)["y"], 11 * VALUES)
    assert_array_equal(contents(queue, own, "f"), 11 * VALUES)
    host.call("reset")
    host.bind("h0", own)
    assert_array_equal(host(inputs=GOOD)["y"], VALUES)


def product():
    network = model("(float[256, 64] x) => (float[256, 128] y) { m = MatMul(x, w)  y = Relu(m) }")
    weights = noise(0, (64, 128)).astype("f") / 256 - 0.5
    network.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return network, {"x": noise(1, (256, 64)).astype("f") / 256}


@pytest.mark.costly
@pytest.mark.large
@pytest.mark.parametrize(
    "case", ["emulated", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("wrong", "absent"))]
)
def test_a_matrix_unit_is_checked(queue, compiled, monkeypatch, case):
    """No device here has a unit, so the plan for one is offered to any."""
    monkeypatch.setattr(compiling, "CARDS", [Card(CARDS[0].profile), *CARDS[-2:]])
    network, inputs = product()
    source = (target := compiled(network, "--provider-option precision=float16")).with_suffix(".c")
    options = {"emulated": "=1", "wrong": "=1 -Dvload_half8=2*vload_half8", "absent": "=0 -Dasm=@"}
    source.write_text(source.read_text().replace("-DEMULATED=0", f"-DEMULATED{options[case]}"))
    lib, expected = c_host.library(target), plain_run(network, inputs)["y"]
    for unit in (1, 0):
        host = Host(queue, target, unit=unit, lib=lib, cache=target.parent)
        used = lib.clb_matrix_unit(host.pipeline)
        assert used == (b"nvidia" if unit and case == "emulated" else None)
        cause = {"emulated": "", "wrong": "sums of a check are wrong", "absent": "did not build"}
        assert cause[case] in host.message if unit else not host.message
        assert_allclose(host(inputs=inputs)["y"], expected, atol=0.01 * expected.max())


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("card", [-4, -1], ids=["large tiles", "cautious"])
def test_the_other_portable_plans(queue, compiled, monkeypatch, card):
    too_large = CARDS[-1].profile._replace(local_memory=2**40)
    monkeypatch.setattr(compiling, "CARDS", [Card(too_large), Card(CARDS[card].profile)])
    network, inputs = product()
    got = Host(queue, compiled(network))(inputs=inputs)
    assert_allclose(got["y"], plain_run(network, inputs)["y"], atol=1e-5)
