import re

import pytest

from clbridge.cli import checks, doctor, families
from clbridge.compiler.ops import RULES
from clbridge.opencl import tracing
from tests.support import machine

pytestmark = pytest.mark.any_system


def request(where, *names):
    return {
        "check": "families", "provider": "opencl", "options": {}, "families": names, "opencl": where
    }  # fmt: skip


@pytest.mark.sweep
def test_the_families_launch_every_kernel_and_agree(queue, kernels):
    other = "_gpu" if kernels == "cpu" else "_cpu"
    written = {
        name
        for path in (machine.ROOT / "kernels" / "ops").glob("*.cl")
        if not path.stem.endswith(other)
        for name in re.findall(r"^(?:KERNEL|kernel) void (\w+)", path.read_text("utf-8"), re.M)
    }
    with tracing.recording() as trace:
        for family in families.FAMILIES:
            assert "with the CPU provider" in families.check(queue, family, {"kernels": kernels})
        if kernels == "gpu":
            assert "3 layer(s) run on" in families.check(queue, "half", {"matrix_unit": "nvidia"})
    if kernels == "gpu":
        written.remove("slide_planes")  # It is for a CPU, but shares its file with a GPU's kernel.
    written -= {"pack", "transform"}  # They prepare weights on another queue, which is not traced.
    assert written <= {command.name for command in trace.commands}


def test_a_wrong_family_fails_alone(choice_of_device, monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    monkeypatch.setitem(RULES, "Sigmoid", lambda g, node, x: g.map("tanh", x))
    parts = checks.verdict(request(choice_of_device, "elementwise", "resample"))["parts"]
    assert [part["status"] for part in parts.values()] == ["FAILED", "ok"]
    assert parts["elementwise"]["detail"].startswith("Sigmoid differs in")


def test_a_crash_is_traced_to_its_family(choice_of_device, monkeypatch):
    def crashes_on_rank(request, timeout):
        died = {"status": "FAILED", "detail": "The process died, with status 70."}
        return died if "rank" in request["families"] else checks.verdict(request)

    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    monkeypatch.setattr(doctor, "_in_a_child", crashes_on_rank)
    lines = doctor._verdicts(request(choice_of_device, "rank", "elementwise"), 120)
    assert [(label, verdict["status"]) for label, verdict in lines] == [
        ("opencl, rank", "FAILED"),
        ("opencl, elementwise", "ok"),
    ]


@pytest.mark.sweep
def test_without_onnx_runtime(command, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['onnxruntime'] = None")
    monkeypatch.syspath_prepend(tmp_path)
    status, printed, _ = command("doctor", "--provider", "opencl")
    assert status == 1
    assert "FAILED  ONNX Runtime is not installed" in printed
    assert "skipped opencl, every family: It needs ONNX Runtime" in printed


def test_options_reach_the_provider(queue):
    with pytest.raises(ValueError, match="kernels must be one of"):
        families.check(queue, "elementwise", {"kernels": "tpu"})
