"""Telling listeners about each command, each stage and each run. ``measure`` is one of them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import pyopencl as cl

from clbridge.plans.commands import LayerInfo

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: The stages of a run.
INWARD, MODEL, OUTWARD = RUN_STAGES = "to the model", "model", "from the model"
#: The same, for the nodes that the opencl provider leaves to ONNX Runtime.
FALLBACK_STAGES = "to the nodes on the CPU", "nodes on the CPU", "from the nodes on the CPU"


class TracedCommand(NamedTuple):
    name: str
    #: The bytes that it moves, or None for a kernel.
    nbytes: int | None
    event: cl.Event
    enqueued: float
    layer: LayerInfo | None


class Span(NamedTuple):
    """One call of a stage. Times are readings of ``time.perf_counter``."""

    stage: str
    start: float
    end: float
    #: What it enqueued, apart from the commands of any stage inside it.
    commands: list[TracedCommand]
    #: Whether this only waited for an earlier call of the stage.
    waiting: bool


class Listener:
    """Any thread may call these methods."""

    def span(self, span: Span) -> None:
        """A stage has returned."""

    def run(self, transfers: Sequence[Any]) -> None:
        """A model has run, and these are its ``Transfer`` records."""


class Trace(Listener):
    """Keeps every command, for a timeline."""

    def __init__(self) -> None:
        self.commands: list[TracedCommand] = []
        #: When each run on ONNX Runtime started and ended.
        self.runs: list[tuple[float, float]] = []

    def span(self, span: Span) -> None:
        self.commands += span.commands
        if span.stage in (MODEL, FALLBACK_STAGES[1]) and not (span.commands or span.waiting):
            self.runs.append((span.start, span.end))


#: Those who listen just now. A hot path tests this before it calls the functions below.
listeners: tuple[Listener, ...] = ()
_lock = threading.RLock()
_thread = threading.local()


def command(name: str, nbytes: int | None, event: cl.Event, layer: LayerInfo | None = None) -> None:
    """Add a command to the stage that this thread is in, if any."""
    if (commands := getattr(_thread, "commands", None)) is not None:
        commands.append(TracedCommand(name, nbytes, event, time.perf_counter(), layer))


def run(transfers: Sequence[Any]) -> None:
    for listener in listeners:
        listener.run(transfers)


def timed(stage: str, function: Callable[_P, _T], waiting: bool = False) -> Callable[_P, _T]:
    """Return ``function``, which counts as a call of ``stage`` if anybody listens."""
    return _timed(stage, function, waiting) if listeners else function


def _timed(stage: str, function: Callable[_P, _T], waiting: bool) -> Callable[_P, _T]:
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        commands: list[TracedCommand] = []
        outer, _thread.commands = getattr(_thread, "commands", None), commands
        start = time.perf_counter()
        try:
            result = function(*arguments, **keywords)
        finally:
            _thread.commands = outer
        span = Span(stage, start, time.perf_counter(), commands, waiting)
        for listener in listeners:
            listener.span(span)
        return result

    return call


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell ``listener`` what all threads do inside the block."""
    global listeners
    try:
        with _lock:
            listeners = (*listeners, listener)
        yield
    finally:
        with _lock:
            listeners = tuple(other for other in listeners if other is not listener)


@contextlib.contextmanager
def recording() -> Iterator[Trace]:
    with listening(trace := Trace()):
        yield trace
