"""The steps that put one tensor where ONNX Runtime can read or write it, and bring it back.

They are planned from a layout alone, and serve every run with that layout. They hold the caller's
memory only while a run is pending.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import pyopencl as cl

from clbridge.bridge import accounting, routes
from clbridge.bridge.binding import DeviceMemory, value_at
from clbridge.bridge.shared.pool import Pool, block_of
from clbridge.bridge.staging import Staging
from clbridge.model.engine import Direction
from clbridge.model.signature import ONNX_TYPES
from clbridge.opencl import executor, memory, tracing
from clbridge.opencl.binding import bound_copy
from clbridge.opencl.queues import info_of
from clbridge.opencl.replay import replay
from clbridge.opencl.tensor import Tensor, copy_into, data_of, tensor_layout
from clbridge.plans import strided
from clbridge.plans.layout import Layout, address_of
from clbridge.plans.references import TensorRef

#: Enqueues one command, given the run's operands and a wait list.
Step: TypeAlias = Callable[[list[Any], memory.Wait], cl.Event]

# Together, these two find an address in half the time that `ndarray.ctypes` takes.
_addressof = ctypes.addressof
_first_byte: Any = ctypes.c_char.from_buffer


class Operand:
    """An input or output, as ONNX Runtime sees it."""

    route: Any = "host"
    copied_bytes = driver_copied_bytes = 0

    def __init__(self, name: str, index: int, layout: Layout) -> None:
        self.name, self.index, self.layout = name, index, layout
        #: The OrtValue to bind. It points at the host memory, but does not own it.
        self.value: Any = None
        self._address = -1

    def point_at(self, address: int) -> None:
        if address != self._address:
            self._address = -1  # An interrupt must not leave the old address beside the new value.
            self.value = value_at(address, self.layout.shape, self.layout.dtype)
            self._address = address


class NumpyInput(Operand):
    def __init__(self, staging: Staging, name: str, index: int, layout: Layout, copy: bool) -> None:
        super().__init__(name, index, layout)
        self.packed = None
        if layout.nbytes and (copy or not layout.dense):
            self.packed, self.copied_bytes = staging.host(name, layout), layout.nbytes
        origin = layout.storage.origin + layout.offset
        self.point_at(origin if self.packed is None else address_of(self.packed))

    def pack(self, operands: list[Any]) -> None:
        assert self.packed is not None
        self.packed[...] = operands[self.index]


class DeviceOperand(Operand):
    """An operand in OpenCL memory. Each step is None where its route has no need of it."""

    def __init__(
        self, queue: cl.CommandQueue, name: str, direction: Direction, index: int, layout: Layout
    ) -> None:
        super().__init__(name, index, layout)
        self._queue, self._use, self._inward = queue, (direction, name), direction == "input"
        self._flags = memory.READ if self._inward else memory.OVERWRITE
        self._maps = False
        #: The open mapping, while there is one.
        self.mapping: Any = None
        self._scratch: Tensor | None = None
        if not layout.nbytes:
            self.point_at(0)

    def _pack_into(self, scratch: Tensor) -> None:
        """Have the model use ``scratch``, which a copy on the device fills or empties."""
        self._scratch, self._slot = scratch, "The {} {!r}".format(*self._use)
        ends = TensorRef("packed", tensor_layout(scratch)), TensorRef(self._slot, self.layout)
        self._packing = bound_copy(info_of(self._queue), *ends[:: 1 if self._inward else -1])
        self.copied_bytes += strided.copied_bytes(self._packing.plan, self.layout.nbytes)

    # The steps are properties because stored bound methods would form reference cycles. A dropped
    # session's memory would then wait for the garbage collector.

    @property
    def copy(self) -> Step | None:
        """A device copy between the operand and a dense scratch tensor."""
        return None if self._scratch is None else self._copy

    @property
    def transfer(self) -> Step | None:
        """A transfer between the device and pinned memory."""
        return None

    @property
    def map(self) -> Step | None:
        return self._map if self._maps else None

    def _dense_memory(self, operands: list[Any]) -> Any:
        return (operands[self.index] if self._scratch is None else self._scratch).base_data

    def _copy(self, operands: list[Any], wait: memory.Wait) -> cl.Event:
        slots = {self._slot: operands[self.index].base_data, "packed": self._dense_memory(operands)}
        return replay(self._queue, info_of(self._queue), self._packing, slots, wait)

    def _map(self, operands: list[Any], wait: memory.Wait) -> cl.Event:
        event = self._open(self._dense_memory(operands), wait)
        if tracing.listeners:
            tracing.command("map", self.layout.nbytes, event)
        return event

    def _open(self, data: Any, wait: memory.Wait) -> cl.Event:
        """Set ``mapping`` and ``value``."""
        raise NotImplementedError

    def unmap(self, wait: memory.Wait) -> cl.Event:
        mapping, self.mapping = self.mapping, None  # First: to release it twice would abort.
        event: cl.Event = mapping.release(self._queue, wait)
        if tracing.listeners:
            tracing.command("unmap", self.layout.nbytes, event)
        return event


class HostOperand(DeviceOperand):
    """The routes that pass through host memory."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        staging: Staging,
        forced: routes.RouteChoice,
        name: str,
        direction: Direction,
        index: int,
        layout: Layout,
    ) -> None:
        super().__init__(queue, name, direction, index, layout)
        info, nbytes = info_of(queue), layout.nbytes
        self.route, self._transfers = routes.choose(info, forced, name, direction, layout), False
        self._pending: cl.Event | None = None
        if not nbytes:
            return

        # The host cannot read a HOST_NO_ACCESS buffer at all. So the device copies it into pinned
        # memory, which is then mapped.
        hidden = not routes.host_may_touch(layout.storage, direction)
        if hidden or not layout.dense:
            scratch = staging.scratch(self._use, layout, host=hidden, svm=self.route == "svm")
            self._pack_into(scratch)
            layout = tensor_layout(scratch)
        self._offset = layout.offset

        if self.route == "staged" and not hidden:
            self._pinned = staging.pinned(self._use, nbytes)
            self.point_at(address_of(self._pinned))
            self._transfers = True
            self.copied_bytes += nbytes
            return
        self.driver_copied_bytes = nbytes * accounting.map_copies(info, layout.storage)
        if layout.storage.fine_grained:
            self.point_at(layout.storage.origin + layout.offset)
        else:
            self._maps = True

    @property
    def transfer(self) -> Step | None:
        return None if not self._transfers else self._download if self._inward else self._upload

    # A transfer's event is kept because dropping it would wait for the transfer.

    def _download(self, operands: list[Any], wait: memory.Wait) -> cl.Event:
        source = self._dense_memory(operands)
        self._pending = memory.read(self._queue, self._pinned, source, self._offset, wait)
        return self._pending

    def _upload(self, operands: list[Any], wait: memory.Wait) -> cl.Event:
        target = self._dense_memory(operands)
        self._pending = memory.write(self._queue, target, self._offset, self._pinned, wait)
        return self._pending

    def _open(self, data: Any, wait: memory.Wait) -> cl.Event:
        view, event, self.mapping = memory.map_range(
            self._queue, data, self._flags, self._offset, self.layout.nbytes, wait
        )
        self.point_at(_addressof(_first_byte(view)))
        return event


class SharedOperand(DeviceOperand):
    """The shared route. ``device`` is DirectML's, as ONNX Runtime knows it."""

    route = "shared"

    def __init__(
        self,
        queue: cl.CommandQueue,
        staging: Staging,
        pool: Pool,
        device: Any,
        name: str,
        direction: Direction,
        index: int,
        layout: Layout,
        copy: bool = False,
    ) -> None:
        super().__init__(queue, name, direction, index, layout)
        self._form = device, ONNX_TYPES[layout.dtype.name], layout.shape
        if layout.nbytes:
            # DirectML binds a buffer only from its first byte, and may clear all of an output's.
            copy |= direction == "output" and routes.is_part(layout)
            if copy or layout.storage.shared != pool.identity or layout.offset or not layout.dense:
                self._pack_into(staging.shared(self._use, layout, pool))
            self._maps, self.driver_copied_bytes = True, layout.nbytes * pool.driver_copies

    def _open(self, data: Any, wait: memory.Wait) -> cl.Event:
        block = block_of(data)
        event, self.mapping = block.hand_over(self._queue, self._flags, self.layout.nbytes, wait)
        self.value = DeviceMemory(*self._form, block.allocation)
        return event


def store(
    queue: cl.CommandQueue, staging: Staging, name: str, target: Tensor, host: memory.Bytes
) -> int:
    """Enqueue a write of dense bytes to an output that was not bound. Returns the bytes copied."""
    if not host.size:
        return 0
    layout, dense = tensor_layout(target), target
    if not (layout.dense and routes.host_may_touch(layout.storage, "output")):
        dense = staging.scratch(("unbound", name), layout, host=False, svm=False)
    wait = executor.dependencies(queue, [dense])
    executor.record(memory.write(queue, data_of(dense), dense.offset, host, wait), wait, [dense])
    queue.flush()
    if dense is target:
        return host.size
    copy_into(queue, f"The output {name!r}", target, dense)
    return 2 * host.size
