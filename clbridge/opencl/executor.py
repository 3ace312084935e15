"""Running a plan on the caller's queue: waiting, events, flushing and errors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import pyopencl as cl

from clbridge.opencl import queues, tracing
from clbridge.opencl.queues import QueueInfo
from clbridge.opencl.replay import BoundPlan, Numbers, Slots, replay

_events_lock = threading.RLock()


class Tracked(Protocol):
    """The parts of a tensor that are needed to order commands."""

    @property
    def queue(self) -> cl.CommandQueue | None: ...

    @property
    def events(self) -> list[cl.Event]: ...

    @property
    def _borrowed(self) -> object:
        """What a pending command must keep alive, or None if OpenCL keeps the memory alive."""


class Submission(NamedTuple):
    #: What a measurement calls it.
    stage: str
    plan: BoundPlan
    slots: Slots
    numbers: Numbers | None = None


class _Thread(threading.local):
    recorded: list[Submission] | None = None


_thread = _Thread()


def is_recording() -> bool:
    return _thread.recorded is not None


@contextlib.contextmanager
def recording() -> Iterator[list[Submission]]:
    """Collect what this thread submits."""
    try:
        _thread.recorded = []
        yield _thread.recorded
    finally:
        _thread.recorded = None


def submit(
    stage: str,
    queue: cl.CommandQueue,
    info: QueueInfo,
    plan: BoundPlan,
    slots: Slots,
    tensors: Iterable[Tracked],
    wait_for: queues.WaitFor = None,
    numbers: Numbers | None = None,
) -> None:
    """Submit one plan."""
    if _thread.recorded is not None:
        _thread.recorded.append(Submission(stage, plan, slots.copy(), numbers))
    submit_all(queue, info, [(stage, plan, slots, numbers)], tensors, wait_for)


def submit_all(
    queue: cl.CommandQueue,
    info: QueueInfo,
    submissions: Iterable[tuple[str, BoundPlan, Slots, Numbers | None]],
    tensors: Iterable[Tracked],
    wait_for: queues.WaitFor,
) -> None:
    """Start the plans in order, after ``wait_for``, the events of ``tensors`` and the queue's work.

    The last event is noted on the tensors, even if a later command could not be enqueued.
    """
    wait, event = events_of(queue, tensors, wait_for), None
    try:
        for stage, plan, slots, numbers in submissions:
            if plan.commands:
                after = wait if event is None else None
                event = tracing.timed(stage, replay)(queue, info, plan, slots, after, numbers)
    except BaseException:
        with contextlib.suppress(cl.Error):
            record(queues.enqueue_marker(queue, None), [], tensors)
            queue.flush()
        raise
    if event is not None:
        record(event, wait, tensors)
        queue.flush()


def events_of(
    queue: cl.CommandQueue, tensors: Iterable[Tracked], wait_for: queues.WaitFor = None
) -> list[cl.Event]:
    """Collect and check ``wait_for`` and the tensors' events."""
    wait = [] if wait_for is None else queues.foreign_events(queue, wait_for)
    for tensor in tensors:
        events = tensor.events
        if events and events != wait:  # Often they all have the same one.
            wait += events if tensor.queue is queue else queues.foreign_events(queue, events)
    return wait


def dependencies(queue: cl.CommandQueue, tensors: Iterable[Tracked]) -> list[cl.Event]:
    """The wait list of a map or a transfer: the tensors' events, and all that is on the queue."""
    wait = events_of(queue, tensors)
    return wait if queues.info_of(queue).in_order else [*wait, queues.enqueue_marker(queue, None)]


def record(event: cl.Event, waited: list[cl.Event], tensors: Iterable[Tracked]) -> None:
    """Note a call's last command on every tensor that the call reads or writes.

    Reads are noted too, so that a later call does not overwrite a tensor that is in use. The
    events that were ``waited`` for are dropped. ``Array.add_event`` would block on a long list.
    """
    for old in waited:
        if type(old) is cl.NannyEvent:  # A transfer's event would block in its destructor.
            queues.hold(old, None)
    done = None
    with _events_lock:
        for tensor in tensors:
            events = tensor.events
            if not events or events == waited:
                events[:] = (event,)
            elif events[-1] is not event:  # Views share one list.
                done = done or set(map(id, waited))
                events.append(event)  # First, so that another thread never finds the list empty.
                for old in events[:-1]:
                    if id(old) in done:
                        events.remove(old)
            if tensor._borrowed is not None:
                queues.hold(event, tensor._borrowed)
