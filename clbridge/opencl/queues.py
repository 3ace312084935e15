"""Being a guest on the caller's queue: what to wait for, and what to keep alive meanwhile."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias

import pyopencl as cl

from clbridge.errors import BridgeError, choice
from clbridge.opencl import drivers, profiles
from clbridge.plans.cache import PlanCache

WaitFor: TypeAlias = cl.Event | Iterable[cl.Event] | None
Kernels: TypeAlias = Literal["auto", "cpu", "gpu"]

_COMPLETE = int(cl.command_execution_status.COMPLETE)
_OUT_OF_ORDER = int(cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
_ATTRIBUTE = "_clbridge"

_MOST_POLLED = 8

# ``cl.enqueue_marker`` without its check for OpenCL 1.1, which is a quarter of the call.
_enqueue_marker = getattr(cl._cl, "_enqueue_marker_with_wait_list", cl.enqueue_marker)


class Pending(Protocol):
    """An event, or anything else that ends as one does."""

    @property
    def command_execution_status(self) -> int: ...


#: What commands that may still be running need. Later calls let go of it.
held: collections.deque[tuple[Pending, object]] = collections.deque()
#: How many calls have failed in a driver.
_failures = 0


class Scratch:
    """Buffers that plans share, and that only grow. Hold the queue's lock while you use them."""

    def __init__(self) -> None:
        self._buffers: dict[str, cl.Buffer] = {}
        self._sizes: dict[str, int] = {}
        self._failures = _failures

    def reserve(self, info: QueueInfo, slot: str, nbytes: int) -> cl.Buffer:
        # A driver that allocates at first use may never manage a buffer from before a failure.
        if self._failures != _failures:
            self._sizes, self._buffers, self._failures = {}, {}, _failures
        if self._sizes.get(slot, -1) < nbytes:
            info.profile.check_allocation(nbytes)
            for reference in info.kernels.valuerefs():  # They may point at the old buffer.
                if instance := reference():
                    instance.holder = None
            # The old buffer is freed first, so that the device never holds both.
            self._sizes.pop(slot, None)
            self._buffers.pop(slot, None)
            self._buffers[slot] = cl.Buffer(info.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
            self._sizes[slot] = nbytes
        return self._buffers[slot]


class QueueInfo:
    """A queue's facts and caches. It holds the context, which Intel's queues do not."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        try:
            self.context = queue.context
        except cl.Error as error:
            raise BridgeError(
                f"The queue's context is gone ({error}). Some drivers free a context that only a "
                "queue refers to: keep the cl.Context in a variable for as long as the queue."
            ) from error
        self.context_handle = self.context.int_ptr
        self.device = device = queue.device
        self.in_order = not int(queue.properties) & _OUT_OF_ORDER
        self.profile = profiles.profile_of(device)
        self.cpu = self.profile.cpu
        self.unified = drivers.shares_host_memory(device)
        self.hides_buffers = drivers.hides_buffers_from_host(device)
        self.svm = drivers.svm_capabilities(device)
        #: Whether even a coarse-grained allocation is coherent without a map.
        self.all_svm_is_fine = self.cpu and bool(
            self.svm and self.svm & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM
        )
        #: The bound plans of pre-processing, post-processing and copies.
        self.plans: PlanCache[Any] = PlanCache()
        #: The scratch memory of those plans. A session has its own, which is freed with it.
        self.scratch = Scratch()
        #: The kernels of all the plans that are bound to the queue.
        self.kernels: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        # Reentrant, because on Python 3.14 Ctrl-C can leave the main thread holding it.
        self.lock = threading.RLock()
        #: Held while enqueueing a marker, a transfer or a map. pyopencl releases the GIL for the
        #: last two, and Intel's CPU runtime crashes if an out-of-order queue gets a marker then.
        self.enqueueing: contextlib.AbstractContextManager[object] = (
            threading.RLock() if self.cpu and not self.in_order else contextlib.nullcontext()
        )

    @functools.cached_property
    def side_queue(self) -> cl.CommandQueue:
        """An in-order queue on the same device, for work that must not wait for the caller's."""
        return cl.CommandQueue(self.context, self.device)

    def cpu_shaped(self, kernels: Kernels) -> bool:
        """Whether to use the kernels that are shaped for a CPU."""
        if kernels != "auto":
            kernels = choice("kernels", kernels, ("auto", "cpu", "gpu"))
        return self.cpu if kernels == "auto" else kernels == "cpu"


def info_of(queue: cl.CommandQueue) -> QueueInfo:
    # Queues cannot be weakly referenced, so the record rides on the queue object itself.
    info: QueueInfo | None = getattr(queue, _ATTRIBUTE, None)
    if info is None:
        if not isinstance(queue, cl.CommandQueue):
            raise TypeError(
                f"queue must be a pyopencl.CommandQueue, got {type(queue).__name__}. "
                "If you have none, use clbridge.default_queue()."
            )
        info = vars(queue).setdefault(_ATTRIBUTE, QueueInfo(queue))
    return info


def enqueue_marker(queue: cl.CommandQueue, wait: list[cl.Event] | None = None) -> cl.Event:
    """An event that follows ``wait``, or without that, all that is on the queue."""
    with info_of(queue).enqueueing:
        return _enqueue_marker(queue, wait)


def foreign_events(queue: cl.CommandQueue, wait_for: WaitFor) -> list[cl.Event]:
    """Check events that may come from another queue, and make sure that they will start."""
    if wait_for is None:
        return []
    events = list(wait_for) if isinstance(wait_for, Iterable) else [wait_for]
    for event in events:
        if not isinstance(event, cl.Event):
            raise TypeError(
                f"wait_for must hold pyopencl.Event objects, got {type(event).__name__}"
            )
        if event.get_info(cl.event_info.CONTEXT) != info_of(queue).context:
            raise ValueError(
                "An event to wait for belongs to another OpenCL context than the queue. "
                "Call its wait() yourself first, and leave it out."
            )
        status = event.command_execution_status
        if status < 0:
            # Drivers disagree on what waiting for it would do: one hangs, one carries on.
            raise BridgeError(
                f"An event to wait for has failed with status {status}, so the data that it "
                "guards is not valid. Run that work again."
            )
        # Without a flush a driver may hold the other queue's commands back for ever.
        if status == cl.command_execution_status.QUEUED and event.command_queue is not None:
            event.command_queue.flush()
    return events


def hold(event: cl.Event, memory: object) -> None:
    """Keep borrowed memory, and the event itself, alive until ``event`` is over."""
    release_finished()
    if event.command_execution_status > _COMPLETE:
        held.append((event, memory))


def release_finished() -> None:
    """Let go of the borrowed memory whose commands are over.

    It gives up after a few that are not, and the next call goes on from there. So a call stays
    quick however many commands are waiting.
    """
    unfinished = 0
    for _ in range(len(held)) if held else ():
        try:
            entry = held.popleft()
        except IndexError:  # Another thread got there first.
            return
        if entry[0].command_execution_status > _COMPLETE:
            held.append(entry)
            if (unfinished := unfinished + 1) == _MOST_POLLED:
                return


class Lease:
    """Keeps someone else's memory alive for a tensor, and then for what is left on its queue."""

    def __init__(self, queue: cl.CommandQueue, owner: object) -> None:
        self._queue, self.owner = queue, owner

    def __del__(self) -> None:
        if sys.is_finalizing():  # pyopencl imports as it goes, which is no longer possible.
            return
        try:
            marker = enqueue_marker(self._queue)
            self._queue.flush()
            # An idle queue answers at once. A busy one is not waited for: it could be waiting
            # for this very thread.
            release_finished()
            deadline = time.perf_counter() + (0 if held else 0.002)
            while marker.command_execution_status > _COMPLETE:
                if time.perf_counter() > deadline:
                    held.append((marker, self.owner))
                    return
                time.sleep(0)
        except cl.Error:  # The device is lost.
            pass


def driver_error(doing: str, error: cl.Error) -> BridgeError:
    """Describe a driver's error. No scratch memory that may have caused it is used again."""
    global _failures
    _failures += 1
    cure = ""
    if isinstance(error, cl.MemoryError):
        cure = " The device is out of memory: free some buffers, or use a smaller batch."
    return BridgeError(f"OpenCL failed while {doing}: {error}.{cure}")
