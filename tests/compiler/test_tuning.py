"""The option "tune". No test here depends on how long anything really takes."""

import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest

import clbridge as cb
from clbridge.compiler import methods as all_methods
from clbridge.compiler.tuning import store, timing
from clbridge.opencl import programs
from tests.compiler.test_models import device_bytes
from tests.support import machine
from tests.support.graphs import Graph, assert_agree
from tests.support.memory import tensor_of
from tests.support.models import plain_run
from tests.support.tuning import Staged, Stopwatch

pytestmark = [
    pytest.mark.filterwarnings("error:Tuning"),
    pytest.mark.skipif(machine.SIMULATED, reason="it repeats kernels that other tests check"),
]

DEFAULT, FAST, SLOW = Staged(100), Staged(50), Staged(200)
#: The output channels of the model's layers. The two with 32 in and out are alike.
CHANNELS = 32, 32, 32, 48
#: The distinct ones, from the most work to the least.
BY_WORK = 32, 48, 32


def sample(rows=8):
    return np.random.default_rng(rows).standard_normal((rows, 16), "f")


def network(rows=8, channels=CHANNELS, seed=0):
    g, noise = Graph(), np.random.default_rng(seed)
    x = g.input(sample())
    for shape in zip((16, *channels), channels, strict=False):
        x = g.node("MatMul", x, g.weight(noise.standard_normal(shape, "f") / 4))
    model = g.model({x: np.dtype("f")})
    dimension = model.graph.input[0].type.tensor_type.shape.dim[0]
    setattr(dimension, "dim_param" if isinstance(rows, str) else "dim_value", rows)
    return model


def session_for(queue, model=None, **options):
    return cb.Session(queue, model or network(), provider=("opencl", options))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLBRIDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning"


@pytest.fixture
def watch(monkeypatch):
    return Stopwatch(monkeypatch, [DEFAULT, SLOW, FAST])


@pytest.fixture
def methods(queue, watch):
    """Gives the methods that a session runs, and checks its result."""

    def methods(session, rows=8):
        feed, found = {"x0": sample(rows)}, {}
        used = watch.used(lambda: found.update(session.run(feed)))
        assert_agree(found, plain_run(network("rows"), feed), 1e-4)
        return used

    return methods


@pytest.fixture
def file(queue, watch, folder):
    """What tuning has stored."""
    session_for(queue, tune=True)
    watch.timed()
    (path,) = folder.iterdir()
    return path


def test_winners_serve_this_session_and_later_ones(queue, watch, methods):
    assert methods(session_for(queue)) == [DEFAULT] * 4
    assert not watch.timed()
    session = session_for(queue, tune=True)
    assert watch.timed()
    assert methods(session) == [FAST] * 4
    assert session.provider_reason.endswith("Tuning changed the method of 4 layer(s).")
    assert methods(session_for(queue)) == methods(session_for(queue, tune=True)) == [FAST] * 4
    assert methods(session_for(queue, tune=False)) == [DEFAULT] * 4
    assert not watch.timed()


def test_the_heaviest_layer_is_first_and_like_ones_are_timed_once(queue, watch):
    session_for(queue, tune=True)
    alone = [run for run in watch.runs if not run.in_model]
    turns = [run.channels for run in alone if run.method == FAST]
    each = len(turns) // 3
    assert turns == [channels for channels in BY_WORK for _ in range(each)]


@pytest.mark.parametrize(
    ("rivals", "winner"),
    [
        ([Staged(97)], DEFAULT),
        ([Staged(90), Staged(60), Staged(80)], Staged(60)),
        ([Staged(50, inside=101)], DEFAULT),
        ([Staged(50, fault="rounding")], Staged(50, fault="rounding")),
    ],
    ids=["no clear margin", "the best", "slower in the model", "other rounding"],
)
def test_who_wins(queue, watch, methods, rivals, winner):
    watch.methods = [DEFAULT, *rivals]
    assert methods(session_for(queue, tune=True)) == [winner] * 4
    watch.timed()
    assert methods(session_for(queue, tune=True)) == [winner] * 4
    assert not watch.timed()


def test_a_burst_of_load_decides_nothing(monkeypatch):
    now = [0.0]

    def rival(*times):
        turns = iter(times * 20)
        return lambda repeats: now.append(now[-1] + next(turns))

    monkeypatch.setattr(timing, "clock", lambda: now[-1])
    assert not timing.within(0.95, rival(1.0), rival(1.0, 9.0, 1.0, 1.0), np.inf)
    assert timing.within(0.95, rival(9.0, 0.8, 0.8), rival(1.0), np.inf)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "differs"), ("idle", "differs"), ("build", "did not build"), ("launch", "INVALID")],
)
def test_a_method_that_fails_is_passed_over_and_named(queue, watch, methods, fault, reason):
    watch.methods = [DEFAULT, Staged(10, fault=fault), FAST]
    with pytest.warns(RuntimeWarning, match=f"'{fault}'.* was skipped .*{reason}") as caught:
        session = session_for(queue, tune=True)
    assert [w.filename for w in caught if "Tuning" in str(w.message)] == [__file__]
    assert methods(session) == [FAST] * 4


def test_winners_that_fail_in_the_model_are_dropped(queue, watch, methods):
    watch.methods = [DEFAULT, Staged(10, fault="build inside")]
    with pytest.warns(RuntimeWarning, match="the model failed with them"):
        session = session_for(queue, tune=True)
    assert methods(session) == methods(session_for(queue)) == [DEFAULT] * 4


def test_later_sessions_finish_what_the_limit_cut_off(queue, watch, methods):
    watch.build_seconds, sessions = 10, []
    for _ in range(6):  # There is time for a default and one rival.
        start = watch.now
        sessions.append(session_for(queue, tune=25))
        assert 20 < watch.now - start < 30
    assert "5 method(s) are left" in sessions[0].provider_reason
    assert "left" not in sessions[-1].provider_reason
    assert [methods(session).count(FAST) for session in sessions] == [0, 2, 2, 3, 3, 4]


def test_true_means_a_minute(queue, watch):
    watch.build_seconds = 10
    assert "are left" in session_for(queue, tune=True).provider_reason
    assert 45 <= watch.now <= 65


def test_a_new_method_meets_the_stored_winner(queue, watch, methods, file):
    watch.methods = [DEFAULT, SLOW, FAST, Staged(70)]
    assert methods(session_for(queue, tune=True)) == [FAST] * 4
    assert {method for _, method in watch.timed()} == {DEFAULT, FAST, Staged(70)}


@pytest.mark.sweep
def test_losers_are_freed(queue, watch, methods):
    def footprint(**options):
        before, session = device_bytes(queue.context), session_for(queue, **options)
        assert methods(session) == [FAST] * 4
        memo = session._engine.planner.compiler.memo
        return device_bytes(queue.context) - before, len(memo)

    tuned = footprint(tune=True)
    watch.methods = [FAST]
    assert tuned == footprint(tune=False)


def test_other_sizes_reuse_the_winners_of_the_first_run(queue, watch, methods):
    session = session_for(queue, network("rows"), tune=True)
    assert not watch.runs
    assert methods(session, 64)[-4:] == [FAST] * 4
    assert watch.timed()
    memo = session._engine.planner.compiler.memo
    packed, built = dict(memo), programs.build.cache_info().misses
    assert methods(session, 60) == methods(session, 70) == [FAST] * 4
    assert (memo, programs.build.cache_info().misses) == (packed, built)
    assert methods(session_for(queue, network("rows")), 50) == [FAST] * 4
    assert not watch.timed()


def test_a_session_keeps_to_the_size_that_is_nearest_its_first(queue, watch, methods):
    methods(session_for(queue, network("rows"), tune=True), 64)
    watch.methods = [Staged(10), SLOW, FAST]
    methods(session_for(queue, network("rows"), tune=True), 8)
    small, large = (session_for(queue, network("rows")) for _ in range(2))
    assert methods(small, 9) == methods(small, 64) == [Staged(10)] * 4
    assert methods(large, 60) == methods(large, 8) == [FAST] * 4


def test_an_empty_first_run_does_not_settle_anything(queue, watch, methods):
    session = session_for(queue, network("rows"), tune=True)
    session.run(sample(0))
    assert not watch.timed()
    assert methods(session)[-4:] == [FAST] * 4


def test_a_layer_that_the_plan_drops_is_not_timed(queue, watch):
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(sample())
    y, unused = (g.node("MatMul", x, g.weight(noise.random((16, n), "f"))) for n in (32, 48))
    model = g.model({y: np.dtype("f"), g.node("Shape", unused): np.dtype("i8")})
    assert "of 1 layer(s)" in session_for(queue, model, tune=True).provider_reason
    assert {channels for channels, _ in watch.timed()} == {32}


def test_a_first_input_that_runs_backwards(queue, watch):
    session, x = session_for(queue, network("rows"), tune=True), sample(16)
    found = session.run(tensor_of(queue, x)[::-2])
    assert_agree(found, plain_run(network("rows"), {"x0": x[::-2].copy()}), 1e-4)
    assert "of 4 layer(s)" in session.provider_reason


def test_each_stage_is_tuned_when_it_is_reached(queue, watch):
    g, noise = Graph(), np.random.default_rng(0)
    y = g.node("MatMul", g.input(sample()), g.weight(noise.random((16, 32), "f")))
    y = g.node("Det", g.node("Reshape", y, g.weight([4, 16, 2, 2])))
    y = g.node("MatMul", y, g.weight(noise.random((16, 48), "f")))
    with pytest.warns(RuntimeWarning, match="Det"):
        session = session_for(queue, g.model({y: np.dtype("f")}), tune=True)
    assert {channels for channels, _ in watch.timed()} == {32}
    assert_agree(session.run(g.feeds), g.expected([y]), 1e-4)
    assert {channels for channels, _ in watch.timed()} == {48}
    assert watch.used(lambda: session.run(g.feeds)) == [FAST] * 2
    with pytest.raises(cb.BridgeError, match="cpu_fallback=False"):
        provider = "opencl", {"tune": True, "precision": "float16"}
        cb.Session(queue, g.model({y: np.dtype("f")}), provider=provider, cpu_fallback=False)
    assert not watch.timed()


def test_tuning_does_not_wait_behind_the_callers_commands(queue, watch):
    gate = cl.UserEvent(queue.context)
    cl.enqueue_marker(queue, wait_for=[gate])
    thread = threading.Thread(target=session_for, args=[queue], kwargs={"tune": True})
    thread.start()
    thread.join(120)
    stuck = thread.is_alive()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert not stuck
    assert watch.queues and queue.int_ptr not in watch.queues


@pytest.mark.sweep
def test_ctrl_c_leaves_no_trace_and_a_usable_session(queue, watch, methods, folder):
    watch.methods = [DEFAULT, FAST, Staged(10, fault="interrupt")]
    before, session = device_bytes(queue.context), session_for(queue, network("rows"), tune=True)
    with pytest.raises(KeyboardInterrupt):
        session.run(sample())
    assert not folder.exists()
    assert device_bytes(queue.context) == before
    watch.methods = [DEFAULT, FAST]
    assert methods(session)[-4:] == [FAST] * 4


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(queue, watch, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    session_for(queue, tune=True)
    out, err = capsys.readouterr()
    assert (out, bool(err), "Tuning" in err and "0/6" in err) == ("", terminal, terminal)


@pytest.mark.parametrize("value", ["yes", 0, -1, float("nan"), None, ""])
def test_a_bad_value_is_refused(queue, value):
    with pytest.raises(ValueError, match="tune must be True, False or a time limit in seconds"):
        session_for(queue, tune=value)


@pytest.mark.parametrize(("text", "files"), [("true", 1), ("30.5", 1), ("False", 0)])
def test_from_the_command_line(command, watch, folder, tmp_path, text, files):
    onnx.save(network(), path := tmp_path / "model.onnx")
    status, *_ = command("doctor", path, "--provider=opencl", f"--provider-option=tune={text}")
    assert (status, len(list(folder.glob("*")))) == (0, files)


@pytest.mark.sweep
def test_real_methods(queue, kernels, monkeypatch):
    """Each layer's last method is its only rival, and is declared the faster."""
    monkeypatch.setattr(timing, "within", lambda *_: True)
    real = all_methods.methods_for
    monkeypatch.setattr(all_methods, "methods_for", lambda *a: [real(*a)[0], *real(*a)[1:][-1:]])
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(noise.standard_normal((1, 16, 9, 10), "f"))
    y = g.node("Conv", x, g.weight(noise.standard_normal((32, 16, 3, 3), "f")), pads=[1] * 4)
    y = g.node("MaxPool", y, kernel_shape=[2, 2])
    model = g.model({y: np.dtype("f")})
    session = session_for(queue, model, tune="inf", kernels=kernels, precision="float16")
    assert "of 0 layer" not in session.provider_reason
    assert_agree(session.run(g.feeds), g.expected([y]), 1e-2)


def test_a_session_without_a_file_reads_and_writes_nothing(queue, monkeypatch, folder):
    monkeypatch.setattr(store, "_digest", pytest.fail)
    assert "Tuning" not in session_for(queue).provider_reason
    assert not folder.parent.exists()


def test_winners_are_only_for_what_was_timed(queue, watch, file, monkeypatch):
    def tuned(model=None, **options):
        return "Tuning" in session_for(queue, model, **options).provider_reason

    assert tuned() and tuned(network(seed=1))
    assert not tuned(network(rows=9))
    assert not tuned(network(channels=CHANNELS[:3]))
    assert not tuned(precision="float16")
    if len(machine.KERNEL_SHAPES) == 2:
        assert tuned(kernels="cpu") != tuned(kernels="gpu")
    key = json.loads(file.read_bytes())["key"]
    assert queue.device.name.strip() in key["device"]
    assert queue.device.driver_version.strip() in key["driver"]
    monkeypatch.setattr(store, "_source_digest", lambda: "edited")
    assert not tuned()


def test_the_key_covers_included_kernel_files(monkeypatch):
    real, before = store.programs.source_of, store._source_digest()
    monkeypatch.setattr(store.programs, "source_of", lambda f: real(f).replace("matrix/", "edited"))
    assert store._source_digest.__wrapped__() != before


def with_layers(**fields):
    return lambda content: content | {"layers": [entry | fields for entry in content["layers"]]}


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: json.dumps(content).encode()[:-40],
    "noise": lambda content: np.random.default_rng(0).bytes(999),
    "deep": lambda content: b"[" * 200_000,
    "a list": lambda content: [content],
    "null": lambda content: None,
    "a later version": lambda content: content | {"version": store.VERSION + 1},
    "another driver": lambda content: content | {"key": content["key"] | {"driver": "other"}},
    "no layers": lambda content: content | {"layers": 7},
    "odd layers": lambda content: content | {"layers": ["text", None]},
    "a list as the method": with_layers(method=["Staged"]),
    "a list as the kind": with_layers(kind=[]),
    "a negative size": with_layers(size=-1),
    "a size that is no number": with_layers(size=float("nan")),
    "a number as the tried": with_layers(tried=3),
    "another field": with_layers(colour="red"),
    "a method that is not on offer": with_layers(method=repr(Staged(1)), tried=[]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_only_time(queue, methods, file, damage):
    whole = file.read_bytes()
    content = DAMAGE[damage](json.loads(whole))
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert methods(session_for(queue)) == [DEFAULT] * 4
    assert methods(session_for(queue, tune=True)) == [FAST] * 4
    assert file.read_bytes() == whole


def test_a_file_of_version_1_is_read(queue, watch, methods, file):
    """Never write the example again with newer code: users' files do not change either."""
    example = json.loads(Path(__file__).with_name("tuning_v1.json").read_bytes())
    here = json.loads(file.read_bytes())["key"]
    example["key"] |= {name: here[name] for name in ("device", "driver", "kernels", "source")}
    file.write_text(json.dumps(example))
    assert methods(session_for(queue, tune=True)) == [DEFAULT, FAST, FAST, SLOW]
    assert not watch.timed()


def refuse(monkeypatch, times):
    """As a read-only folder does, and as Windows does while another process reads the file."""
    real, refusals = os.replace, iter(range(times))

    def replace(*paths):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("obstacle", ["no permission", "a file in the folder's place"])
def test_a_folder_that_cannot_be_written_costs_only_time(
    queue, methods, folder, monkeypatch, obstacle
):
    if obstacle == "no permission":  # Modes would stop neither root nor Windows.
        refuse(monkeypatch, 99)
    else:
        folder.parent.touch()
    with pytest.warns(RuntimeWarning, match="not saved .* Set CLBRIDGE_CACHE"):
        session = session_for(queue, tune=True)
    assert methods(session) == [FAST] * 4
    assert methods(session_for(queue)) == [DEFAULT] * 4
    assert not list(folder.glob("*"))


def test_saving_outlasts_a_reader_on_windows(queue, methods, monkeypatch):
    refuse(monkeypatch, 2)
    session_for(queue, tune=True)
    assert methods(session_for(queue)) == [FAST] * 4


def test_two_sessions_add_to_one_file(queue, watch, methods):
    sessions = {rows: session_for(queue, network("rows"), tune=True) for rows in (8, 64)}
    for rows, session in sessions.items():
        methods(session, rows)
    watch.timed()
    for rows in sessions:
        assert methods(session_for(queue, network("rows"), tune=True), rows) == [FAST] * 4
    assert not watch.timed()


WRITER = """
import contextlib, json, sys
from clbridge.compiler.tuning.store import LayerKey, Outcome, Store
store = Store(None, None)
store.key = {"device": "shared"}
print(flush=True), input()
for size in range(60):
    with contextlib.suppress(PermissionError):  # On Windows the other one may be reading.
        store.update({LayerKey(sys.argv[1], "", size): Outcome("fast", ("fast",))})
        assert json.loads(store.path.read_bytes())["layers"]
"""


@pytest.mark.sweep
def test_two_processes_never_see_half_a_file(folder):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, n], **pipes) for n in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=120)
    assert [writer.returncode for writer in writers] == [0, 0]
    (path,) = folder.iterdir()
    assert 59 in [entry["size"] for entry in json.loads(path.read_bytes())["layers"]]
