"""Recording each command and each run of a model, for ``clbridge bench`` and the tests."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import pyopencl as cl

from clbridge.plans.commands import LayerInfo


class TracedCommand(NamedTuple):
    name: str
    #: The bytes that it moves, or None for a kernel.
    nbytes: int | None
    event: cl.Event
    enqueued: float
    layer: LayerInfo | None


class Trace:
    """The recorded commands and runs. Times are readings of ``time.perf_counter``."""

    def __init__(self) -> None:
        self.commands: list[TracedCommand] = []
        #: When each run of a model started and ended.
        self.runs: list[tuple[float, float]] = []

    def command(
        self, name: str, nbytes: int | None, event: cl.Event, layer: LayerInfo | None = None
    ) -> None:
        self.commands.append(TracedCommand(name, nbytes, event, time.perf_counter(), layer))

    def inference(self, start: float, end: float) -> None:
        self.runs.append((start, end))


tracer: Trace | None = None


@contextlib.contextmanager
def recording() -> Iterator[Trace]:
    """Trace what all threads do inside the block."""
    global tracer
    tracer = trace = Trace()
    try:
        yield trace
    finally:
        tracer = None
