"""Which path to take: every provider is tried, and only a sound one is recommended."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pyopencl as cl
import pytest
from pyopencl.characterize import has_src_build_cache

import clbridge as cb
from clbridge.cli.bench import advice, baseline, pipeline, providers, startup, survey
from clbridge.cli.bench.providers import ProviderReport
from clbridge.cli.bench.results import PLAIN, Case, Way
from clbridge.compiler.ops import RULES
from clbridge.hardware import runtime
from clbridge.hardware.placement import Placement
from clbridge.hardware.providers import CPU, CUDA
from clbridge.opencl import programs
from tests.support.models import unary

SQRT = unary("Sqrt", "float[9]")


def by_name(records):
    return {record["name"]: record for record in records}


def test_weights_that_hold_onnx_runtime_back_are_mentioned(command, no_children, saved):
    listed = "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"
    for network, expected in ((listed, True), (SQRT, False)):
        status, _, err = command("bench", saved(network), "--seconds=0")
        assert (status, "lists 1 of its weights as inputs" in err) == (0, expected)


@pytest.mark.sweep
def test_each_provider_starts_in_a_process_of_its_own(command, saved):
    status, out, err = command("bench", saved(SQRT), "--seconds=0")
    assert status == 0, err
    assert re.search(r"^cpu .* s +none .* agrees$", out, re.M)
    assert re.search(r"^opencl .* 0 B .* s +(cold|warm|unknown) .* agrees", out, re.M)


def test_the_recommended_line_runs(bench, saved):
    out, world = bench(saved(SQRT)), {"cb": cb, "queue": cb.default_queue()}
    exec(out.splitlines()[-1].strip(), world)
    assert f"Use the {world['session'].provider} provider." in out


def test_options_reach_every_session_of_the_named_provider(bench, saved, monkeypatch, tmp_path):
    class Spy(cb.Session):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            seen.setdefault(self.provider, []).append(self.provider_options)

    seen, given = {}, {"precision": "float16", "kernels": "gpu"}
    monkeypatch.setattr(cb, "Session", Spy)
    flags = [f"--provider-option={key}={value}" for key, value in given.items()]
    found = bench(
        saved(SQRT), "--provider=opencl", *flags, "--json", "--trace", tmp_path / "t.json"
    )
    # The first result, the timing, the layers and the trace.
    assert len(seen["opencl"]) >= 4 and all(options == given for options in seen["opencl"])
    assert not any(seen["cpu"])
    assert found["provider"] == "opencl" != found["runtime_provider"]
    opencl, (case,) = by_name(found["providers"])["opencl"], found["cases"]
    assert (opencl["options"], opencl["agreement"]["tolerance"]) == (given, 0.01)
    assert case["default"] == opencl["way"] == "clbridge opencl"
    assert by_name(case["ways"])["clbridge opencl"]["copied_bytes"] == 0


def test_only_the_first_session_tunes(bench, saved, monkeypatch):
    class Spy(cb.Session):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            seen.extend([self.provider_options] * (self.provider == "opencl"))

    seen = []
    monkeypatch.setattr(cb, "Session", Spy)
    found = bench(saved(SQRT), "--provider=opencl", "--provider-option=tune=0.5", "--json")
    assert seen == [{"tune": "0.5"}, {}, {}, {}]  # Then a warm start, the timing and the layers.
    assert by_name(found["providers"])["opencl"]["options"] == {"tune": "0.5"}
    assert "tune" not in found["recommendation"]["python"].rpartition(".onnx")[2]


def test_a_provider_that_disagrees_is_never_recommended(bench, saved, monkeypatch):
    monkeypatch.setitem(RULES, "Sqrt", lambda g, node, x: g.map("neg", x))
    out = bench(saved(SQRT), "--provider=opencl")
    assert "There is no verdict" in out and "\nclbridge opencl (disagrees) " in out
    assert "opencl DISAGREES: 'y' differs in 9 of 9 values" in out
    assert "cb.Session(" in out and 'provider="opencl"' not in out


def test_a_nan_is_a_disagreement_that_json_can_hold():
    got, expected = {"a": np.ones(2), "b": np.array([np.nan])}, {"a": np.ones(2), "b": np.ones(1)}
    found = providers.Agreement.of(got, expected, providers.agreement.Tolerance("float32"))
    assert (found.agrees, found.error, found.text[:11]) == (False, None, "'b' differs")


def test_a_provider_that_fails_is_reported(bench, command, saved, tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "model.ort"  # The opencl provider refuses it.
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(saved(SQRT), options, ["CPUExecutionProvider"])
    out = bench(path, "--layers")
    assert re.search(r"^opencl FAILED\. .*\.ort format", out, re.M)
    assert "no times by layer" in out and "\nclbridge opencl" not in out
    assert "cb.Session(" in out and 'provider="opencl"' not in out
    status, out, err = command("bench", path, "--provider=opencl")
    assert (status, out) == (1, "") and ".ort format" in err


def test_another_of_onnx_runtimes_providers_gets_a_way(bench, saved, monkeypatch):
    """The CPU provider under another name stands in for it. CUDA is offered and does not start."""
    twin = dataclasses.replace(CPU, name="twin", auto=(), on_host=False)
    listed = dataclasses.replace(
        cb.devices()[0], providers={"twin": {}, "cuda": {"device_id": "0"}}
    )
    monkeypatch.setattr(cb, "devices", lambda: [listed])
    monkeypatch.setattr("clbridge.hardware.providers.PROVIDERS", (CUDA, CPU, twin))
    monkeypatch.setattr(runtime, "installed", lambda: [CUDA, CPU, twin])
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU.runtime_name])
    found = bench(saved(SQRT), "--provider=cpu", "--json")
    statuses = {name: report["status"] for name, report in by_name(found["providers"]).items()}
    assert statuses == {"cuda": "failed", "cpu": "ok", "twin": "ok", "opencl": "ok"}
    assert by_name(found["providers"])["twin"]["first_result"]["caches"] == "unknown"
    stages = by_name(by_name(found["cases"][0]["ways"])["clbridge twin"]["stages"])
    assert stages["model"]["copied_bytes"] == 2 * 9 * 4


def test_if_the_automatic_provider_goes_wrong_the_next_takes_its_place(bench, saved, monkeypatch):
    twin = dataclasses.replace(CPU, name="twin")
    listed = dataclasses.replace(cb.devices()[0], providers={"twin": {}})
    monkeypatch.setattr(cb, "devices", lambda: [listed])
    monkeypatch.setattr("clbridge.hardware.providers.PROVIDERS", (CPU, twin))
    monkeypatch.setattr(runtime, "installed", lambda: [twin, CPU])
    monkeypatch.setattr(
        survey, "placements", lambda *_: [Placement(p, {}, "") for p in (twin, CPU)]
    )

    def idle_on_twin(*arguments, real=pipeline.session_way, **keywords):
        rival = real(*arguments, **keywords)
        return dataclasses.replace(rival, call=list) if rival.provider == "twin" else rival

    monkeypatch.setattr(pipeline, "session_way", idle_on_twin)
    out = bench(saved(SQRT))
    assert "twin FAILED. 'clbridge mapped' gave a different result" in out
    assert "cpu provider unless" in out and 'provider="twin"' not in out


def test_a_provider_without_hardware_is_skipped_unless_it_is_named(monkeypatch):
    monkeypatch.setattr(cb, "devices", list)
    monkeypatch.setattr(runtime, "installed", lambda: [CUDA, CPU])
    assert [(r.name, r.status) for r in providers.candidates(None, {})] == [
        ("cuda", "skipped"), ("cpu", "ok"), ("opencl", "ok"),
    ]  # fmt: skip
    assert providers.candidates("cuda", {"a": "b"})[0] == ProviderReport("cuda", {"a": "b"}, "ok")


def test_a_model_that_the_cpu_provider_lacks_is_compared_with_the_named_one(
    command, no_children, saved, monkeypatch
):
    def load(queue, model, provider, real=baseline.load, **keywords):
        if provider == "cpu":
            raise cb.BridgeError("It lacks an operator.")
        return real(queue, model, provider, **keywords)

    monkeypatch.setattr(baseline, "load", load)
    status, _, err = command("bench", saved(SQRT), "--seconds=0")
    assert status == 0 and re.search("compared with the .* It lacks an operator", err)


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("import os; os.write(2, b'last words'); os._exit(9)", 60, "status 9.\nlast words"),
        (
            "import time; time.sleep(60)",
            0.05,
            "no result in 0.05 s. To wait longer, raise --timeout",
        ),
    ],
)
def test_a_crash_and_a_hang_are_findings(tmp_path, monkeypatch, code, timeout, message):
    (tmp_path / "clbridge.py").write_text(code)  # The child imports this in place of the package.
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(cb.BridgeError, match=message):
        startup.measure(startup.Request(None, Path(), ("cpu", {}), {}, {}), timeout)


@pytest.mark.sweep
def test_a_childs_error_is_passed_on(command, saved):
    status, _, err = command("bench", saved(SQRT), "--provider=opencl", "--provider-option=a=b")
    assert status == 1 and "The opencl provider has no option 'a'" in err


def test_it_tells_cold_caches_from_warm_ones(no_children, saved, monkeypatch, tmp_path):
    queue = cb.default_queue()
    if has_src_build_cache(queue.device) or cl._PYOPENCL_NO_CACHE:
        pytest.skip("clbridge does not cache this driver's programs")
    monkeypatch.setenv("CLBRIDGE_CACHE", str(tmp_path))
    # As in a new process, where no program is in memory.
    monkeypatch.setattr(programs, "build", programs.build.__wrapped__)
    request = startup.Request(None, saved(SQRT), ("opencl", {}), {}, {"x": np.ones(9, "f")})
    cold, warm = (startup.measure(request, 60) for _ in range(2))
    assert cold.caches == "cold" and cold.warm_seconds != cold.seconds
    assert warm.caches == "warm" and warm.warm_seconds == warm.seconds


def recommend(times, unsound=(), default="mapped", path="m.onnx", options=None, dims=None):
    """``times`` are those of cpu's two routes, of opencl and of cuda. The plain way takes 10."""
    owners = {"mapped": "cpu", "staged": "cpu", "opencl": "opencl", "cuda": "cuda"}
    ways = [Way.of(PLAIN, [[10]] * 6, 9)] + [
        dataclasses.replace(Way.of(f"clbridge {n}", [[t]] * 6, n == "cuda"), provider=owners[n])
        for n, t in zip(owners, times, strict=True)
    ]
    reports = [
        ProviderReport(p, options or {}, "disagrees" if p in unsound else "ok", way=f"clbridge {n}")
        for n, p in owners.items()
        if n != "staged"
    ]
    return advice.recommend(Case("", f"clbridge {default}", ways), reports, Path(path), dims or {})


@pytest.mark.parametrize(
    ("times", "unsound", "keywords", "reason"),
    [
        ((8, 9, 4, 2), (), '"cuda"', "2.00x faster than opencl"),
        ((8, 9, 4, 2), ("cuda",), '"opencl"', "2.00x faster than cpu"),
        ((8, 9, 7.9, 9), (), '"cpu"', "as opencl, within the noise, and it is your choice"),
        ((8, 9, 4, 3.95), (), '"opencl"', "as cuda, within the noise, and it copies no more"),
        ((8, 6, 7, 9), (), '"cpu", route="staged"', "staged route is faster"),
        ((20, 19.9, 1, 1), ("cuda", "opencl"), '"cpu"', "read-run-write is 2.00x faster"),
    ],
)
def test_the_recommendation(times, unsound, keywords, reason):
    found = recommend(times, unsound)
    assert found.python == f'session = cb.Session(queue, "m.onnx", provider={keywords})'
    assert reason in found.reason


def test_one_bad_round_does_not_make_a_slow_provider_the_advice():
    ways = [Way.of(name, [[9]] * 6, 0) for name in (PLAIN, "clbridge mapped")]
    ways += [dataclasses.replace(Way.of("quick", [[4]] * 5 + [[10]], 0), provider="opencl")]
    reports = [ProviderReport(way.provider, {}, "ok", way=way.name) for way in ways[1:]]
    found = advice.recommend(Case("", "clbridge mapped", ways), reports, Path("m.onnx"), {})
    assert (found.provider, "too noisy" in found.reason) == ("opencl", True)


def test_nothing_is_recommended_if_nothing_agrees():
    assert recommend((1, 1, 1, 1), ("cpu", "opencl", "cuda")) is None


@pytest.mark.parametrize("path", ['it\'s "😀".onnx', "\x9b31m\x1b\u202e.onnx"])
def test_the_line_is_python_whatever_the_names(path):
    line = recommend((8, 9, 1, 9), path=path, options={"tune": "False"}, dims={"N": 2}).python
    world = {"queue": None, "cb": type("cb", (), {"Session": lambda *a, **k: (a[1], k)})}
    exec(line, world)
    assert line.isprintable()
    assert world["session"] == (path, {"provider": ("opencl", {"tune": "False"}), "dims": {"N": 2}})
