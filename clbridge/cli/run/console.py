"""Printing results to standard output, and notes, errors and progress to standard error."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from typing import Any, TextIO

from clbridge.cli import report
from clbridge.cli.streams import private_stdout


class Console:
    def __init__(self, as_json: bool) -> None:
        self.failed = False
        self._json, self._noted = as_json, set[str]()
        self._bar: Any = None
        self._stack = contextlib.ExitStack()
        self._out = self._stack.enter_context(private_stdout()) if as_json else sys.stdout

    def close(self) -> None:
        self._stack.close()

    def expect(self, count: int) -> None:
        """Add ``count`` pictures to what the progress bar waits for."""
        if self._bar is not None:
            self._bar.total += count
        elif sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = self._stack.enter_context(tqdm(total=count, unit="frame", leave=False))

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def result(self, record: dict[str, Any], summary: str) -> None:
        where = record["source"] + (f" frame {record['frame']}" if "frame" in record else "")
        where += "".join(f" {axis}={index}" for axis, index in record.get("position", {}).items())
        self._print(json.dumps(_finite(record)) if self._json else f"{where}: {summary}", self._out)

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._print(f"clbridge run: {text}", sys.stderr)

    def failure(self, text: str) -> None:
        self.failed = True
        self._print(f"clbridge run: {text}", sys.stderr)

    def _print(self, text: str, file: TextIO) -> None:
        hidden = self._bar is not None and file.isatty()
        with self._bar.external_write_mode(sys.stderr) if hidden else contextlib.nullcontext():
            print(report.plain(text), file=file, flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
