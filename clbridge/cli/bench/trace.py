"""A timeline of a stream, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import pyopencl as cl

import clbridge as cb
from clbridge.opencl import tracing

_FRAMES = 20
_TRACKS = ("kernels", "transfers", "inference")


class _Recorder:
    def __init__(self) -> None:
        self.commands: list[tuple[str, int | None, cl.Event, float]] = []
        self.runs: list[tuple[float, float]] = []

    def command(self, name: str, nbytes: int | None, event: cl.Event) -> None:
        self.commands.append((name, nbytes, event, time.perf_counter()))

    def inference(self, start: float, end: float) -> None:
        self.runs.append((start, end))


def record(queue: cl.CommandQueue, session: cb.Session, frame: Callable[[], Any]) -> dict[str, Any]:
    """Stream some frames on ``queue``, which must have profiling on."""
    recorder = _Recorder()
    try:
        for tracing.tracer in (None, recorder):  # The first pass compiles and allocates.
            for _ in session.stream((frame() for _ in range(_FRAMES)), copy=False):
                pass
            queue.finish()
    finally:
        tracing.tracer = None

    spans: list[tuple[str, str, float, float, dict[str, int]]] = [
        ("inference", session.provider, start, end, {"frame": number})
        for number, (start, end) in enumerate(recorder.runs)
    ]
    # The device has a clock of its own. The command that was seen soonest after it was queued
    # shows best how far that is from ours.
    shift = min((seen - e.profile.queued / 1e9 for _, _, e, seen in recorder.commands), default=0)
    for name, nbytes, event, _ in recorder.commands:
        start, end = (t / 1e9 + shift for t in (event.profile.start, event.profile.end))
        track, facts = ("kernels", {}) if nbytes is None else ("transfers", {"bytes": nbytes})
        spans.append((track, name, start, end, facts))

    zero = min(start for _, _, start, _, _ in spans)
    names = [("process_name", 0, f"clbridge on {queue.device.name.strip()}")]
    names += [("thread_name", row, track) for row, track in enumerate(_TRACKS, 1)]
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": what, "pid": 1, "tid": row, "args": {"name": name}}
        for what, row, name in names
    ]
    events += [
        {
            "ph": "X", "name": name, "cat": track, "pid": 1, "tid": 1 + _TRACKS.index(track),
            "ts": round((start - zero) * 1e6, 3), "dur": round((end - start) * 1e6, 3),
            "args": facts,
        }
        for track, name, start, end, facts in sorted(spans, key=lambda span: span[2])
    ]  # fmt: skip
    return {"traceEvents": events, "displayTimeUnit": "ms"}
