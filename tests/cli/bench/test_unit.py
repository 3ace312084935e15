"""bench tries the card's matrix unit. Here the device is said to have one, which it emulates."""

import copy
import types

import onnx
import pytest

from clbridge.cli.bench import survey, unit
from tests.support import gpu_programs

pytestmark = pytest.mark.sweep(sample=1)


@pytest.fixture
def model(tmp_path, monkeypatch):
    def info_of(queue, real=survey.info_of):
        info = copy.copy(real(queue))
        info.profile = info.profile._replace(matrix_unit="rdna3")
        return info

    monkeypatch.setattr(survey, "info_of", info_of)
    onnx.save(gpu_programs.layer_model(6, 16, 3)[0], path := tmp_path / "model.onnx")
    return path


def timed_as(monkeypatch, plain, on_unit):
    times = {"plain": [plain], "unit": [on_unit]}
    monkeypatch.setattr(unit, "timing", types.SimpleNamespace(in_turns=lambda *_: times))


def test_the_option_is_printed_if_the_unit_is_right_and_faster(bench, model, monkeypatch):
    timed_as(monkeypatch, 3, 1)
    printed = bench(model)
    assert "The card's rdna3 matrix unit: It is 3.00x faster" in printed
    assert 'provider=("opencl", {"precision": "float16", "matrix_unit": True}))' in printed


def test_a_unit_that_is_no_faster(bench, model, monkeypatch):
    timed_as(monkeypatch, 1, 1)
    found = bench(model, "--json")["matrix_unit"]
    assert (found["unit"], found["options"]) == ("rdna3", None) and "no faster" in found["detail"]


def test_a_unit_that_is_wrong(bench, model, monkeypatch):
    def trial(name, request, expected, *others, real=unit.trial):
        return real(name, request, {key: 2 * x for key, x in expected.items()}, *others)

    timed_as(monkeypatch, 3, 1)
    monkeypatch.setattr(unit, "trial", trial)
    printed = bench(model)
    assert "matrix unit: In half precision, the output" in printed and "matrix_unit" not in printed


def test_the_users_own_choice_stands(bench, model):
    flags = "--provider=opencl", "--provider-option=matrix_unit=false"
    assert bench(model, "--json", *flags)["matrix_unit"] is None


@pytest.mark.sweep
def test_a_crash_in_the_unit_spares_the_report(command, model, tmp_path, monkeypatch):
    crash = "from clbridge.cli.bench import unit; import os; unit._race = lambda *_: os._exit(70)"
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.syspath_prepend(tmp_path)
    status, printed, _ = command("bench", model, "--seconds=0")
    assert status == 0 and "It did not run. Its process died, with status 70" in printed
