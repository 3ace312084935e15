"""bench tries the shared route, and the card's matrix unit, which the device here emulates."""

import copy
import types

import onnx
import pytest

from clbridge.cli.bench import survey, trials
from tests.bridge.conftest import provider_named
from tests.support import gpu_programs
from tests.support.models import unary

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


def timed_as(monkeypatch, usual, changed):
    times = {"usual": [usual], "changed": [changed]}
    monkeypatch.setattr(trials, "timing", types.SimpleNamespace(in_turns=lambda *_: times))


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
    def trial(name, request, expected, *others, real=trials.of_unit):
        return real(name, request, {key: 2 * x for key, x in expected.items()}, *others)

    timed_as(monkeypatch, 3, 1)
    monkeypatch.setattr(trials, "of_unit", trial)
    printed = bench(model)
    assert "matrix unit: In half precision, the output" in printed and "matrix_unit" not in printed


def test_the_users_own_choice_stands(bench, model):
    flags = "--provider=opencl", "--provider-option=matrix_unit=false"
    assert bench(model, "--json", *flags)["matrix_unit"] is None


@pytest.mark.sweep
def test_a_crash_in_the_unit_spares_the_report(command, model, tmp_path, monkeypatch):
    crash = (
        "from clbridge.cli.bench import trials as t; import os; t._race = lambda *_: os._exit(70)"
    )
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.syspath_prepend(tmp_path)
    status, printed, _ = command("bench", model, "--seconds=0")
    assert status == 0 and "It did not run. Its process died, with status 70" in printed


@pytest.mark.providers
@pytest.mark.unguarded
def test_the_shared_route_is_printed_if_it_is_right_and_faster(bench, saved, context, monkeypatch):
    _, options = provider_named("directml")
    timed_as(monkeypatch, 2, 1)
    flags = "--provider=directml", f"--provider-option=device_id={options['device_id']}"
    printed = bench(saved(unary("Relu", "float[1, 7]")), *flags)
    assert "shared route: It is right, and 2.00x faster" in printed
    assert 'route="shared")' in printed
