"""One run of a model on the opencl provider."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.compiler.builder import MAX_ELEMENTS
from clbridge.compiler.passes.launches import STATUS
from clbridge.compiler.planner import Planner, StagePlan
from clbridge.compiler.specialise import Stage
from clbridge.compiler.stages import Result
from clbridge.compiler.state import DeviceState, bytes_of
from clbridge.compiler.verdicts import Verdict
from clbridge.errors import BridgeError
from clbridge.model.engine import Call, Direction, Transfer
from clbridge.opencl import executor, memory, queues, tracing
from clbridge.opencl.tensor import Tensor, assemble, copy_into, empty, tensor_layout
from clbridge.opencl.tracing import INWARD, MODEL, OUTWARD
from clbridge.plans.layout import (
    IMMUTABLE,
    KERNEL_UNREADABLE,
    KERNEL_UNWRITABLE,
    Layout,
    new_layout,
)

#: A ``Transfer``'s name, route, size, copied bytes and direction, as a tuple for speed.
Record: TypeAlias = tuple[str, Any, int, int, Direction]


class Owner(Protocol):
    """What a run needs of its engine."""

    queue: cl.CommandQueue
    queue_info: queues.QueueInfo
    planner: Planner
    #: Whether new tensors must be allocated in shared virtual memory.
    svm: bool
    #: What the last finished run copied.
    records: list[Record | Transfer]


class DeviceRun:
    """One run, which goes stage by stage. As a ``PendingRun``, it needs no worker thread."""

    def __init__(
        self,
        engine: Owner,
        call: Call,
        operands: list[Any],
        wait: list[cl.Event],
        state: DeviceState | None,
    ) -> None:
        self._engine, self._call, self._wait, self._state = engine, call, wait, state
        self._queue, self._info = engine.queue, engine.queue_info
        #: The model's inputs, and what one stage leaves for the next.
        self._values: dict[str, Any] = dict(zip(call.inputs, operands, strict=False))
        self._out: dict[str, Tensor] = dict(
            zip(call.out, operands[len(call.inputs) :], strict=True)
        )
        self.outputs: dict[str, Tensor] = {}
        self._read: dict[str, NDArray[Any]] = {}
        self._records: dict[tuple[str, Direction], Record] = {}
        self._crossings: list[Record | Transfer] = []
        self.verdict = Verdict()
        for name, layout in call.out.items():
            if layout.storage.flags & IMMUTABLE == IMMUTABLE:
                raise ValueError(
                    f"The output {name!r} is in read-only memory. Pass a writable buffer as out."
                )

    def enqueue(self, *, awaited: bool) -> None:
        """Enqueue every stage. If ``awaited``, ``receive`` will wait for them."""
        values, state = self._values, self._state
        if self._wait:  # Later commands wait for this marker, even on an out-of-order queue.
            queues.enqueue_marker(self._queue, self._wait)
        copies = []
        for name, layout in self._call.inputs.items():
            on_host = name in self._call.numpy_inputs
            self._note(name, "input", "host" if on_host else "device", layout.nbytes)
            if math.prod(layout.shape) > MAX_ELEMENTS:
                raise BridgeError(
                    f"The input {name!r} is {layout.dtype}{list(layout.shape)}, but a kernel can "
                    f"address only {MAX_ELEMENTS:,} elements. Use a smaller input or batch."
                )
            if not on_host and (
                name in self._call.transient or not _usable(layout, KERNEL_UNREADABLE)
            ):
                values[name] = values[name].copy(self._queue)
                self._note(name, "input", "device", layout.nbytes, layout.nbytes)
                if name in self._call.transient:
                    copies += values[name].events
        for name, tensor in state.inputs.items() if state else ():
            values[name] = tensor
            self._note(name, "input", "state", tensor.nbytes)

        planner = self._engine.planner
        stage: Stage | None = planner.compiler.first
        depth = 0
        while stage:
            layouts = {name: _layout_of(values[name]) for name in stage.inputs if name in values}
            out = {
                name: layout
                for name, layout in self._call.out.items()
                if name in stage.outputs and _usable(layout, KERNEL_UNWRITABLE)
            }
            plan = planner.plan(stage, layouts, out, self._contents, depth)
            self._run_plan(plan)
            if plan.piece:
                produced, transfers = plan.piece.run(values | plan.arrays)
                values |= produced
                self._crossings += [t for t in transfers if t.route != "host"]
            stage, depth = plan.next, depth + 1
        if awaited or self.verdict.statuses:
            self.verdict.done = queues.enqueue_marker(self._queue, None)
        self._queue.flush()
        if copies:
            cl.wait_for_events(copies)

    def _note(
        self, name: str, direction: Direction, route: str, nbytes: int, copied: int = 0
    ) -> None:
        self._records[name, direction] = name, route, nbytes, copied, direction

    def _contents(self, name: str) -> NDArray[Any]:
        """Read a value that decides a shape or a branch. This waits if it is on the device."""
        value = self._values[name]
        if isinstance(value, Tensor) and name not in self._read:
            self._read[name] = value.get(self._queue)
            self._crossings.append((name, "staged", value.nbytes, value.nbytes, "input"))
        return self._read.get(name, value)

    def _run_plan(self, plan: StagePlan) -> None:
        queue, info = self._queue, self._info
        results = [self._result(result) for result in plan.results]
        # All runs share the session's scratch memory, so only one run may enqueue at a time.
        with info.lock:
            tensors = {ref.slot: self._on_device(name) for name, ref in plan.inputs.items()}
            tensors |= {r.ref.slot: x for r, x in zip(plan.results, results, strict=True)}
            slots: dict[str, Any] = {slot: x.base_data for slot, x in tensors.items()}
            starts = {slot: x.offset for slot, x in tensors.items() if x.offset}
            executor.submit(MODEL, queue, info, plan.bound, slots, tensors.values(), numbers=starts)
            if plan.faults:
                word, wait = np.zeros(1, np.int32), executor.dependencies(queue, [])
                read = tracing.timed(OUTWARD, memory.read)
                event = read(queue, word.view(np.uint8), slots[STATUS], 0, wait)
                queues.hold(event, word)
                self.verdict.statuses.append((word, plan.faults))
                self._crossings.append(("status word", "staged", 4, 4, "output"))

        for (name, _, final), tensor in zip(plan.results, results, strict=True):
            if not final:
                self._values[name] = tensor
                continue
            target = self.outputs[name] = self._out.get(name, tensor)
            if target is not tensor:
                copy_into(queue, f"The output {name!r}", target, tensor)
            route = "state" if name in self._call.carried else "device"
            copied = 0 if target is tensor else tensor.nbytes
            self._note(name, "output", route, tensor.nbytes, copied)

    def _result(self, result: Result) -> Tensor:
        name, ref, final = result
        shape, dtype = ref.shape, ref.dtype
        if final and name in self._out:
            out = self._out[name]
            if out.shape != shape:
                raise ValueError(
                    f"The output {name!r} has shape {shape} for these inputs, but out has "
                    f"{out.shape}. Pass memory of the right shape. If the shape depends on the "
                    "data, let the run allocate this output."
                )
            if _usable(tensor_layout(out), KERNEL_UNWRITABLE):
                return out
        spare = self._state.spare.get(name) if self._state and final else None
        if spare is not None and spare.shape == shape:
            return spare
        return empty(self._queue, shape, dtype, svm=self._engine.svm)

    def _on_device(self, name: str) -> Tensor:
        """Return an input as a tensor, after uploading it if it is a NumPy array."""
        value = self._values[name]
        if isinstance(value, Tensor):
            return value
        buffer = self._engine.planner.scratch.reserve(self._info, f"upload {name}", value.nbytes)
        if value.size:
            # Upload a copy, since the caller may change the array before the transfer starts.
            host, wait = bytes_of(value.copy()), executor.dependencies(self._queue, [])
            queues.hold(
                tracing.timed(INWARD, memory.write)(self._queue, buffer, 0, host, wait), host
            )
        copied = self._records[name, "input"][3] + value.nbytes  # Each stage uploads its own.
        self._note(name, "input", "host", value.nbytes, copied)
        return assemble(self._queue, buffer, value.shape, value.dtype)

    def send(self) -> None:
        state = self._state
        with state.lock if state else contextlib.nullcontext():
            self.enqueue(awaited=True)
            if state:
                state.advance(self.outputs, self.verdict)

    def infer(self) -> None:
        """Do nothing, because ``send`` has already enqueued the kernels."""

    def receive(self) -> dict[str, Tensor]:
        if fault := self._state.settle(self.verdict) if self._state else self.verdict.fault():
            raise BridgeError(str(fault))
        return self.results()

    def results(self) -> dict[str, Tensor]:
        """The outputs, without waiting for them."""
        names, records = self._engine.planner.signature.outputs, self._records
        self._engine.records = listed = [
            *(record for (_, direction), record in records.items() if direction == "input"),
            *self._crossings,
            *(records[name, "output"] for name in names),
        ]
        if tracing.listeners:
            tracing.run(transfers_of(listed))
        return {name: self.outputs[name] for name in names if name not in self._call.carried}

    def interrupt(self) -> None:
        """Do nothing, because commands that are enqueued cannot be cancelled."""

    def abandon(self) -> None:
        """Nothing is mapped, and pending commands keep their memory alive. But it may yet fail."""
        if self._state and self.verdict.statuses:
            with contextlib.suppress(cl.Error):
                self._state.settle(self.verdict)
        elif self._state:
            self._state.unconfirmed.pop(self.verdict, None)


def transfers_of(records: Iterable[Record | Transfer]) -> tuple[Transfer, ...]:
    return tuple(
        r if isinstance(r, Transfer) else Transfer(r[0], r[1], r[2], r[3], 0, 0, r[4])
        for r in records
    )


def _usable(layout: Layout, forbidding_flag: int) -> bool:
    """Whether the kernels can use a tensor in place, without a copy."""
    reach = (layout.stop - layout.start) // layout.dtype.itemsize
    return layout.aligned and not layout.storage.flags & forbidding_flag and reach <= MAX_ELEMENTS


def _layout_of(value: Tensor | NDArray[Any]) -> Layout:
    if isinstance(value, Tensor):
        return tensor_layout(value)
    return _uploaded(value.shape, value.dtype)


_uploaded = functools.lru_cache(maxsize=256)(new_layout)
