"""Keeping the output of other libraries apart from a command's own."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from clbridge.cli import report
from clbridge.hardware.runtime import onnxruntime

_ERRORS_ONLY, _FATAL_ONLY = 3, 4


@contextlib.contextmanager
def private_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send all that Python or a driver prints to standard error."""
    out: TextIO = sys.stdout
    out.flush()
    with contextlib.ExitStack() as stack:
        if out is sys.__stdout__:
            out = stack.enter_context(open(os.dup(1), "w", encoding="ascii"))
            stack.callback(os.dup2, out.fileno(), 1)
            os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield out


def quiet_runtime() -> None:
    """Some models draw hundreds of warnings from ONNX Runtime, which would bury our own."""
    # Errors stay on, because only the log says why a provider's library did not load.
    onnxruntime().set_default_logger_severity(_ERRORS_ONLY)


def quiet_options() -> Any:
    """Return new ``SessionOptions`` for a user's model.

    ONNX Runtime logs an error before it raises it, with the model's names unescaped. These
    options leave only the exception.
    """
    options = onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def exact_options() -> Any:
    """The same for a reference. On a CPU without VNNI, products of 8 bits saturate by default."""
    options = quiet_options()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


@contextlib.contextmanager
def plain_warnings(command: str) -> Iterator[None]:
    """Print Python's warnings escaped, and without their place in the source."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(*report.lines(f"clbridge {command}: warning: {message}"), sep="\n", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
