"""Allocating, mapping and transferring ranges of bytes, for buffers and SVM alike."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.opencl import tracing
from clbridge.opencl.queues import QueueInfo, hold, info_of
from clbridge.opencl.storage import Memory, describe_new
from clbridge.plans.layout import HOST_ALLOCATED, HOST_FORCED, bytes_at

Bytes: TypeAlias = NDArray[np.uint8]
Wait: TypeAlias = list[cl.Event] | None

READ = int(cl.map_flags.READ)
WRITE = int(cl.map_flags.WRITE)
OVERWRITE = int(cl.map_flags.WRITE_INVALIDATE_REGION)

_READ_WRITE = int(cl.mem_flags.READ_WRITE)
_BYTE = np.dtype(np.uint8)


def buffer_flags(info: QueueInfo, *, host: bool = False) -> int:
    if info.hides_buffers:
        return _READ_WRITE | HOST_FORCED
    # AMD's and Arm's integrated GPUs map without a copy only what was allocated for the host.
    return _READ_WRITE | (HOST_ALLOCATED if host or (info.unified and not info.cpu) else 0)


def allocate(info: QueueInfo, nbytes: int, *, host: bool = False) -> cl.Buffer:
    info.profile.check_allocation(nbytes)
    flags = buffer_flags(info, host=host)
    buffer = cl.Buffer(info.context, flags, nbytes)
    describe_new(buffer, info.context_handle, nbytes, flags)
    return buffer


def constant(context: cl.Context, table: NDArray[Any]) -> cl.Buffer:
    """A copy of ``table`` for kernels to read."""
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=table)


def offers_fine_grained_svm(info: QueueInfo) -> bool:
    return bool(info.svm and info.svm & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)


def allocate_svm(info: QueueInfo, nbytes: int) -> cl.SVMAllocation:
    """Shared virtual memory, fine-grained where the device has that."""
    info.profile.check_allocation(nbytes)
    flags = int(cl.svm_mem_flags.READ_WRITE)
    if offers_fine_grained_svm(info):
        flags |= cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
    return cl.SVMAllocation(info.context, nbytes, 0, flags)


def _svm_range(memory: cl.SVMPointer, offset: int, size: int) -> cl.SVM[Any]:
    return cl.SVM(bytes_at(memory.svm_ptr + offset, size))


def map_range(
    queue: cl.CommandQueue, memory: Memory, flags: int, offset: int, size: int, wait: Wait
) -> tuple[Bytes, cl.Event, Any]:
    """Enqueue a map. Returns the view, its event, and a handle with ``release(queue, wait)``."""
    with info_of(queue).enqueueing:
        if isinstance(memory, cl.SVMPointer):
            mapping = _svm_range(memory, offset, size).map(queue, flags, False, wait)
            return mapping.array, mapping.event, mapping
        enqueue: Any = cl.enqueue_map_buffer  # Its stub leaves out the event.
        view, event = enqueue(queue, memory, flags, offset, size, _BYTE, "C", None, wait, False)
    return view, event, view.base


def read(queue: cl.CommandQueue, host: Bytes, memory: Any, at: int, wait: Wait) -> cl.Event:
    """Enqueue a transfer to a contiguous array. Dropping its event may wait for it."""
    if isinstance(memory, cl.SVMPointer):
        return _copy(
            queue, "read", host.size, cl.SVM(host), _svm_range(memory, at, host.size), wait
        )
    return _copy(queue, "read", host.size, host, memory, wait, src_offset=at)


def write(queue: cl.CommandQueue, memory: Any, at: int, host: Bytes, wait: Wait) -> cl.Event:
    """Enqueue a transfer from a contiguous array. Dropping its event may wait for it."""
    if isinstance(memory, cl.SVMPointer):
        return _copy(
            queue, "write", host.size, _svm_range(memory, at, host.size), cl.SVM(host), wait
        )
    return _copy(queue, "write", host.size, memory, host, wait, dst_offset=at)


def _copy(
    queue: cl.CommandQueue, name: str, size: int, target: Any, source: Any, wait: Wait, **where: Any
) -> cl.Event:
    with info_of(queue).enqueueing:
        event: cl.Event = cl.enqueue_copy(
            queue, target, source, wait_for=wait, is_blocking=False, **where
        )
    if isinstance(target, cl.SVM):
        hold(event, (target, source))  # pyopencl keeps the host array alive only for a buffer.
    if tracing.listeners:
        tracing.command(name, size, event)
    return event


def pinned(info: QueueInfo, nbytes: int) -> Bytes:
    """Page-locked host memory, which a GPU reaches by DMA with no copy inside the driver.

    OpenCL offers it only as a host-allocated buffer that stays mapped, which it does until the
    array is dropped. The map has a queue of its own so that it waits for nobody's work.
    """
    queue = cl.CommandQueue(info.context, info.device)
    buffer = allocate(info, nbytes, host=True)
    view, event, _ = map_range(queue, buffer, READ | WRITE, 0, nbytes, None)
    event.wait()
    return view
