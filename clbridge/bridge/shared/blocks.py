"""One Direct3D 12 buffer as OpenCL knows it, and how the two APIs take turns with it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from clbridge.bridge.shared.direct3d import Device, Resource
from clbridge.opencl import memory, queues
from clbridge.opencl.external import Importer
from clbridge.opencl.storage import describe
from clbridge.plans.layout import bytes_at

_COMPLETE = cl.command_execution_status.COMPLETE


class _Memory:
    """A resource, which must outlive the OpenCL buffer that lies in it."""

    def __init__(self, resource: Resource, buffer: cl.Buffer, references: int) -> None:
        self.resource, self.buffer, self._references = resource, buffer, references

    @property
    def retained(self) -> bool:
        """Whether anyone else holds the ``cl_mem``, as a C library or a DLPack consumer may."""
        return bool(self.buffer.reference_count > self._references)

    @property
    def command_execution_status(self) -> int:
        """With this, ``queues.held`` can wait for the other holders as it waits for an event."""
        return _COMPLETE + self.retained

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self.retained:
            queues.held.append((_Memory(self.resource, self.buffer, self._references), None))
        del self.buffer


class Block:
    """Between ``hand_over`` and the ``release`` of what that returns, only DirectML may use it."""

    #: The events of its last tensor.
    events: Sequence[cl.Event] = ()

    def __init__(self, queue: cl.CommandQueue, resource: Resource, buffer: cl.Buffer) -> None:
        self.allocation, self.storage = resource.allocation, describe(buffer)
        self._memory = _Memory(resource, buffer, buffer.reference_count)
        self._lease = queues.Lease(queue, self._memory)

    @property
    def buffer(self) -> cl.Buffer:
        return self._memory.buffer

    @property
    def is_free(self) -> bool:
        pending = any(event.command_execution_status > _COMPLETE for event in self.events)
        return not (pending or self._memory.retained)

    def hand_over(
        self, queue: cl.CommandQueue, flags: int, nbytes: int, wait: memory.Wait
    ) -> tuple[cl.Event, Any]:
        """DirectML may start once the event is complete. ``flags`` are those of a map."""
        raise NotImplementedError

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        for event in () if finalizing() else self.events:
            queues.hold(event, self._memory)


class HostBlock(Block):
    """For an integrated GPU or a CPU. While it is mapped, the host's memory is up to date."""

    def __init__(self, queue: cl.CommandQueue, device: Device, nbytes: int) -> None:
        resource = Resource(device, nbytes, on_host=True)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        host = bytes_at(resource.address.value or 0, nbytes)
        super().__init__(queue, resource, cl.Buffer(queue.context, flags, hostbuf=host))

    def hand_over(
        self, queue: cl.CommandQueue, flags: int, nbytes: int, wait: memory.Wait
    ) -> tuple[cl.Event, Any]:
        return memory.map_range(queue, self.buffer, flags, 0, nbytes, wait)[1:]


class ImportedBlock(Block):
    """For a card. OpenCL holds it whenever no run does, and several runs may read it at once."""

    def __init__(
        self, importer: Importer, queue: cl.CommandQueue, device: Device, nbytes: int
    ) -> None:
        resource = Resource(device, nbytes, on_host=False)
        buffer = importer.buffer(queue.context, resource.handle.value or 0, nbytes)
        super().__init__(queue, resource, buffer)
        self._importer, self._lock, self._runs = importer, threading.RLock(), 0
        # The side queue waits for nobody's work, so the buffer is ready for any queue at once.
        self._last_turn = importer.acquire(queues.info_of(queue).side_queue, buffer, None)
        self._last_turn.wait()

    def hand_over(
        self, queue: cl.CommandQueue, flags: int, nbytes: int, wait: memory.Wait
    ) -> tuple[cl.Event, Any]:
        with self._lock:
            event = self._turn(queue, wait, None if self._runs else self._importer.release)
            self._runs += 1
        return event, self

    def release(self, queue: cl.CommandQueue, wait: memory.Wait) -> cl.Event:
        """End one run's turn."""
        with self._lock:
            self._runs -= 1
            return self._turn(queue, wait, None if self._runs else self._importer.acquire)

    def _turn(
        self, queue: cl.CommandQueue, wait: memory.Wait, change: Callable[..., cl.Event] | None
    ) -> cl.Event:
        after = [*(wait or ()), *queues.foreign_events(queue, self._last_turn)]
        if change is None:
            return queues.enqueue_marker(queue, after)
        self._last_turn = change(queue, self.buffer, after)
        return self._last_turn
