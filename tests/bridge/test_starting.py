"""Why a provider did not start is read from ONNX Runtime's log."""

import os

import onnxruntime as ort
import pytest

from clbridge.bridge import starting
from clbridge.hardware.placement import Placement
from clbridge.hardware.providers import CPU
from tests.support.models import UNUSED_WEIGHT, model


def test_the_real_log_is_read(capfd):
    ort.set_default_logger_severity(2)  # The command line's tests leave the warnings off.
    with starting._captured_log() as log:
        os.write(2, b"an odd length\r\n")
        ort.InferenceSession(model(UNUSED_WEIGHT).SerializeToString(), None, [CPU.runtime_name])
    (entry,) = log
    assert "Removing initializer 'spare'" in entry
    assert capfd.readouterr().err == "an odd length\r\n"


@pytest.mark.parametrize(("windows", "encoding"), [(False, "utf-8"), (True, "utf-16-le")])
def test_the_logged_reason_is_given_and_other_lines_go_through(
    monkeypatch, capfd, windows, encoding
):
    def session(*_, **__):
        for level, text in (("E", "C:\\Zoë 上\\a.dll is missing"), ("W", "Install [cuda]")):
            os.write(2, b"a driver's line\r\n")
            line = f"\x1b[1;31m12:00:00 [{level}:onnxruntime:Default, a.cc:1 Load] {text}\x1b[m\n"
            os.write(2, line.encode(encoding))
        raise RuntimeError("No provider")

    monkeypatch.setattr(starting, "_WINDOWS", windows)
    monkeypatch.setattr(ort, "InferenceSession", session)
    why = starting.failure_to_start(Placement(CPU, {}, ""), {})
    assert "start: C:\\Zoë 上\\a.dll is missing. Install [cuda]. No provider." in why
    assert capfd.readouterr().err == "a driver's line\r\n" * 2
