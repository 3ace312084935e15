import collections
import re

import numpy as np
import pytest

import clbridge as cb
from clbridge.cli import checks, doctor, families
from clbridge.hardware import discovery, providers
from clbridge.hardware.listing import described
from clbridge.hardware.matching import match
from tests.support import hardware
from tests.support.models import UNUSED_WEIGHT, model

HALF = families.FAMILIES["half"]
# Stands in for a driver that crashes on one route, and hangs on another.
SABOTAGE = """
import os, sys, time
if any('"mapped"' in argument for argument in sys.orig_argv):
    print("the driver's last words", file=sys.stderr, flush=True)
    os._exit(70)
if any('"svm"' in argument for argument in sys.orig_argv):
    time.sleep(600)
"""
LOG_AND_CRASH = """
import atexit, os, onnxruntime
@atexit.register
def crash():
    path = os.path.join(os.path.dirname(__file__), "model.onnx")
    onnxruntime.InferenceSession(path, None, ["CPUExecutionProvider"])
    os.write(2, b"\\x81 the end")
    os._exit(70)
"""


@pytest.fixture(params=["in this process", pytest.param("in children", marks=pytest.mark.sweep)])
def first_driver_only(request, monkeypatch):
    monkeypatch.setattr(doctor, "_plan", lambda found, real=doctor._plan: [next(real(found))])
    if request.param == "in this process":
        monkeypatch.setenv("PYOPENCL_CTX", "0")  # A check sets it, and this puts it back.
        monkeypatch.setattr(doctor, "_in_a_child", lambda request, _: checks.verdict(request))
        monkeypatch.setattr(families, "FAMILIES", dict(list(families.FAMILIES.items())[-2:]))


def test_a_healthy_provider(command, first_driver_only):
    status, printed, _ = command("doctor", "--provider", "cpu")
    assert status == 0, printed
    assert re.findall(r"(?:ok|skipped) +cpu, (\w+)", printed) == ["mapped", "staged", "svm"]
    assert f"clbridge {cb.__version__}" in printed


def test_the_report_has_a_line_for_each_family(command, first_driver_only):
    status, printed, _ = command("doctor", "--provider", "opencl")
    assert status == 0, printed
    assert re.findall(r"ok +opencl, (\w+)", printed) == list(families.FAMILIES)


def test_a_crash_and_a_hang_are_findings(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor._in_a_child({"route": "mapped"}, 60) == {
        "status": "FAILED",
        "detail": "The process died, with status 70.\nthe driver's last words",
    }
    assert "no answer in 0.1 s" in doctor._in_a_child({"route": "svm"}, 0.1)["detail"]


@pytest.mark.sweep
def test_onnx_runtimes_log_is_readable_in_a_crash_report(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(model(UNUSED_WEIGHT).SerializeToString())
    (tmp_path / "sitecustomize.py").write_text(LOG_AND_CRASH)
    monkeypatch.syspath_prepend(tmp_path)
    detail = doctor._in_a_child({"check": "inventory"}, 60)["detail"]
    assert all(part in detail for part in ("status 70", "Removing initializer 'spare'", "the end"))


def test_a_provider_that_is_not_installed(command):
    status, printed, _ = command("doctor", "--provider", "acl")
    assert (status, "FAILED  The acl provider is not installed" in printed) == (1, True)


def test_every_device_provider_and_route_is_planned():
    reports = [r for r in hardware.LAPTOP if (r.source, r.name) != ("opencl", hardware.IRIS)]
    installed = hardware.table("cuda", "directml", "acl", "qnn")
    installed.append(providers.OPENCL)
    devices = [
        vars(d) | {"opencl": [vars(driver) for driver in d.opencl]}
        for d in described(match(reports), installed)
    ]
    found = {"devices": devices, "providers": [p.name for p in installed]}
    units = collections.defaultdict(lambda: "nvidia")
    ((_, requests),) = doctor._plan(found | {"matrix_units": units})
    runs = ["cpu", "cuda", "directml", "directml on device 1", "acl on device 2", "qnn"]
    assert [doctor._label(request) for request in requests] == [
        "kernels",
        "auto",
        *(
            f"{run}, {route}"
            for run in runs
            for route in ["mapped", "staged", "svm"] + ["shared"] * ("directml" in run)
        ),
        "opencl, every family",
        "opencl, nvidia matrix unit",
    ]


def test_the_cards_matrix_unit_is_tried(command, first_driver_only, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", {"half": HALF})

    def plan(found, real=doctor._plan):
        return real(found | {"matrix_units": dict.fromkeys(found["matrix_units"], "rdna3")})

    monkeypatch.setattr(doctor, "_plan", plan)
    status, printed, _ = command("doctor", "--provider", "opencl")
    assert status == 0 and "ok      opencl, rdna3 matrix unit: Conv, MatMul, Attention" in printed


@pytest.mark.filterwarnings("ignore:The queue is on")
def test_a_gpu_whose_model_runs_on_the_cpu_is_pointed_out(context, monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", "0:0")
    monkeypatch.setattr(discovery, "installed", hardware.table)
    monkeypatch.setattr(checks.from_opencl, "kind_of", lambda _: "gpu")
    found = checks.verdict({"check": "model", "provider": "auto", "route": "auto", "opencl": "0:0"})
    assert (found["status"], "runs on the CPU" in found["detail"]) == ("WARNING", True)
    assert 'provider="opencl"' in found["detail"]


def test_the_kernels_check(queue, monkeypatch):
    assert "agree with NumPy" in checks._kernels(queue)
    monkeypatch.setattr(cb, "class_map", lambda x, real=cb.class_map: real(x[:, ::-1]))
    with pytest.raises(cb.BridgeError, match=r"^class_map gave \d+ wrong values of 768"):
        checks._kernels(queue)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("zeros", "Relu gave only zeros"), ("stale", r"(?s)Relu gave \d+ wrong.*A state gave")],
)
def test_a_provider_that_is_silently_wrong(queue, monkeypatch, fault, finding):
    def run(self, inputs, real=cb.Session.run, **keywords):
        results = vars(self).setdefault("first", real(self, inputs, **keywords))
        if fault == "zeros":
            results["y"].set(np.zeros(results["y"].shape, "f"))
        return results

    monkeypatch.setattr(cb.Session, "run", run)
    with pytest.raises(cb.BridgeError, match=finding):
        checks._model(queue, {"provider": "cpu", "route": "staged"})
