"""``measure``: what a block of code cost, in runs, copies and time."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyopencl as cl

from clbridge.model.engine import Transfer
from clbridge.opencl import tracing
from clbridge.opencl.tracing import INWARD, MODEL, OUTWARD, TracedCommand

_PROFILING = cl.command_queue_properties.PROFILING_ENABLE
_HAND_OFFS = {"input": INWARD, "output": OUTWARD}
#: Who copies, in the order of a ``Transfer``'s three counts.
_CLBRIDGE, _DRIVER, _PROVIDER = "clbridge", "the driver", "the provider"
_NO_PROFILING = (
    "The queue has profiling off, so all times are the host's. A call that only enqueues its\n"
    "work then looks quick, and the next one that waits looks slow. For the device's clock,\n"
    "make the queue with properties=cl.command_queue_properties.PROFILING_ENABLE."
)


@dataclass(frozen=True)
class Cost:
    """One row of a ``Measurement``. Its figures are totals over all the calls.

    Attributes:
        calls: How often the stage was called, or how many tensors were copied in this way.
        nbytes: The bytes that were copied.
        seconds: The time that it took. It is None for a copy that has no time of its own, and that
            is a part of its stage's time.
        clock: ``"device"`` if the time runs from the start of each call's first command to the end
            of its last. ``"host"`` if it is the time that the calls took to return.

    Example:
        >>> seconds_per_run = cost.stages["model"].seconds / cost.runs
    """

    calls: int
    nbytes: int
    seconds: float | None
    clock: Literal["device", "host"]


@dataclass
class _Totals:
    calls: int = 0
    nbytes: int = 0
    on_host: float = 0
    #: None until a command has been timed on the device.
    on_device: float | None = None
    #: Whether any command could not be.
    unprofiled: bool = False

    def cost(self, otherwise: float | None) -> Cost:
        if self.on_device is None or self.unprofiled:
            return Cost(self.calls, self.nbytes, otherwise, "host")
        return Cost(self.calls, self.nbytes, self.on_device, "device")


class _Counter(tracing.Listener):
    def __init__(self) -> None:
        self.lock, self.runs = threading.RLock(), 0
        self.stages: dict[str, _Totals] = collections.defaultdict(_Totals)
        self.copies: dict[str, _Totals] = collections.defaultdict(_Totals)
        #: The first and last command of each call whose time is not known yet.
        self.pending: list[tuple[_Totals, cl.Event, cl.Event]] = []
        self._next_sweep = 0

    def span(self, span: tracing.Span) -> None:
        stage, commands = span.stage, span.commands
        with self.lock:
            totals = self.stages[stage]
            totals.calls += not span.waiting
            totals.on_host += span.end - span.start
            self._time(totals, commands)
            if stage in (INWARD, OUTWARD):
                for who, maps in ((_CLBRIDGE, False), (_DRIVER, True)):
                    own = [c for c in commands if (c.name in ("map", "unmap")) is maps]
                    self._time(self.copies[f"{stage}, by {who}"], own)
            elif stage in ("get", "set"):
                totals.nbytes += sum(command.nbytes or 0 for command in commands)

    def run(self, transfers: Sequence[Transfer]) -> None:
        with self.lock:
            self.runs += 1
            for t in transfers:
                stage = _HAND_OFFS[t.direction]
                counts = t.copied_bytes, t.driver_copied_bytes, t.provider_copied_bytes
                for who, nbytes in zip((_CLBRIDGE, _DRIVER, _PROVIDER), counts, strict=True):
                    if nbytes:
                        totals = self.copies[f"{stage}, by {who}"]
                        totals.calls += 1
                        totals.nbytes += nbytes
                        in_the_model = who is _PROVIDER or stage not in self.stages
                        self.stages[MODEL if in_the_model else stage].nbytes += nbytes

    def _time(self, totals: _Totals, commands: Sequence[TracedCommand]) -> None:
        if not commands:
            return
        first, last = commands[0].event, commands[-1].event
        if not last.command_queue.properties & _PROFILING:
            totals.unprofiled = True
            return
        self.pending.append((totals, first, last))
        if len(self.pending) > self._next_sweep:
            self.sweep()

    def sweep(self) -> None:
        """Add up the times of the calls that have finished, and forget their events."""
        calls, self.pending = self.pending, []
        for totals, first, last in calls:
            if (status := last.command_execution_status) > cl.command_execution_status.COMPLETE:
                self.pending.append((totals, first, last))
            elif status == cl.command_execution_status.COMPLETE:
                seconds = (last.profile.end - first.profile.start) / 1e9
                totals.on_device = (totals.on_device or 0) + seconds
        self._next_sweep = 2 * len(self.pending) + 16


class Measurement:
    """What the block of a ``measure`` cost. Print it for a table.

    You can read it during the block, and after it. Reading a time from the device's clock blocks
    until the measured commands have finished.

    Example:
        >>> print(f"{cost.copied_bytes:,} bytes were copied in {cost.runs} runs")
    """

    def __init__(self, counter: _Counter) -> None:
        self._counter = counter

    @property
    def runs(self) -> int:
        """How often a model ran. Each batch of tiles is one run."""
        return self._counter.runs

    @property
    def copied_bytes(self) -> int:
        """The sum of all three counts of each ``Transfer`` of those runs."""
        with self._counter.lock:
            return sum(totals.nbytes for totals in self._counter.copies.values())

    @property
    def stages(self) -> dict[str, Cost]:
        """The cost of each stage, such as ``"preprocess"``, in the order of their first calls."""
        with self._finished() as counter:
            return {name: totals.cost(totals.on_host) for name, totals in counter.stages.items()}

    @property
    def copies(self) -> dict[str, Cost]:
        """The cost of each kind of copy in the runs, such as ``"to the model, by the driver"``."""
        with self._finished() as counter:
            return {
                name: totals.cost(None) for name, totals in counter.copies.items() if totals.calls
            }

    @contextlib.contextmanager
    def _finished(self) -> Iterator[_Counter]:
        for _, _, last in self._counter.pending.copy():
            with contextlib.suppress(cl.Error):  # A command that failed has no time.
                last.wait()
        with self._counter.lock:
            self._counter.sweep()
            yield self._counter

    def __repr__(self) -> str:
        runs = f"{self.runs:,} run{'' if self.runs == 1 else 's'}"
        lines = [f"{self.copied_bytes:,} bytes copied to and from the model, in {runs}"]
        lines += _table("Stage", self.stages) + _table("Copy", self.copies)
        if any(totals.unprofiled for totals in list(self._counter.stages.values())):
            lines += "", _NO_PROFILING
        return "\n".join(lines)


def _table(title: str, rows: dict[str, Cost]) -> list[str]:
    def line(*cells: str) -> str:
        return "{:<31}{:>8}{:>15}{:>12}{:>11}  {}".format(*cells)

    def times(cost: Cost) -> tuple[str, str, str]:
        if cost.seconds is None:
            return "", "", "in its stage"
        total = 1e3 * cost.seconds
        return f"{total:.3f}", f"{total / max(cost.calls, 1):.3f}", cost.clock

    body = [line(name, f"{c.calls:,}", f"{c.nbytes:,}", *times(c)) for name, c in rows.items()]
    head = line(title, "Calls", "Bytes copied", "Total, ms", "Each, ms", "Clock")
    return ["", head, *body] if rows else []


@contextlib.contextmanager
def measure() -> Iterator[Measurement]:
    """Count the runs and copies inside a ``with`` block, and time each stage.

    It covers every session, tiler and pipeline, on all threads. It adds no waiting, and its memory
    does not grow with the number of frames. Kernels and transfers are timed by the device's clock
    if their queue has profiling on.

    Yields:
        A ``Measurement``, which fills up as the block runs.

    Example:
        >>> with cb.measure() as cost:
        ...     session.run(x)
        >>> print(cost)
    """
    with tracing.listening(counter := _Counter()):
        yield Measurement(counter)
