"""Keeping other libraries from printing over what a command has to say."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from clbridge.hardware.runtime import onnxruntime

_ERRORS_ONLY = 3


@contextlib.contextmanager
def private_stdout() -> Iterator[TextIO]:
    """Yield standard output. What else Python or a driver prints goes to standard error."""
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
    onnxruntime().set_default_logger_severity(_ERRORS_ONLY)
