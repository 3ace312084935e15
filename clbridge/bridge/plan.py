"""The plan of a run for one set of layouts: send the inputs, infer, and return the outputs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clbridge.bridge import accounting, routes
from clbridge.bridge.binding import Binding, Named, devices_of
from clbridge.bridge.loading import RuntimeModel
from clbridge.bridge.operands import (
    DeviceOperand,
    HostOperand,
    NumpyInput,
    Operand,
    SharedOperand,
    Step,
    store,
)
from clbridge.bridge.shapes import OutputShapes
from clbridge.bridge.shared.pool import Pool
from clbridge.bridge.staging import Staging
from clbridge.bridge.state import StateValues
from clbridge.errors import BridgeError
from clbridge.hardware.runtime import message
from clbridge.model.engine import Call, Direction, Transfer
from clbridge.opencl import memory
from clbridge.opencl.executor import record
from clbridge.opencl.queues import enqueue_marker, info_of
from clbridge.opencl.tensor import Tensor, copy_into, empty, tensor_layout
from clbridge.plans.layout import Layout, bytes_at, new_layout

_ABOUT_SHAPE = re.compile("shape|size|dimension|rank", re.IGNORECASE)
_NO_BYTES = np.empty(0, np.uint8)


class Produced(NamedTuple):
    #: The OrtValues that ONNX Runtime allocated, by name.
    values: dict[str, Any]
    #: Whether the model ran a second time, because a bound output had the wrong shape.
    repeated: bool
    state: list[Transfer]


class TransferPlan:
    """The transfers of a call, for one run at a time: ``send``, ``infer``, then ``receive``.

    Only ``infer`` calls ONNX Runtime, and it makes no OpenCL call, so it can run on another thread.
    If a step fails or the run is cancelled, the caller must call ``abandon``.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        model: RuntimeModel,
        shapes: OutputShapes,
        route: routes.RouteChoice,
        pool: Pool | None,
        binding: Binding,
        staging: Staging,
        call: Call,
    ) -> None:
        self._queue, self._in_order, self._route = queue, info_of(queue).in_order, route
        self._pool, self._devices = pool, {}
        if pool:  # A tensor that a node on the CPU reads or makes is better off on the host.
            self._route = "auto"
            self._devices = {d: devices_of(model, d) for d in ("input", "output")}
        self._model, self._shapes, self._binding, self._staging = model, shapes, binding, staging
        self.epoch, self._given = shapes.epoch, len(call.inputs) + len(call.out)
        self._input_shapes = shapes.given({name: t.shape for name, t in call.inputs.items()})
        for name, layout in call.out.items():
            shapes.check(name, self._input_shapes, layout.shape)
        self._inputs = [
            self._plan_input(call, index, name) for index, name in enumerate(call.inputs)
        ]
        self._plan_outputs(call)

        inward = [x for x in self._inputs if isinstance(x, DeviceOperand)]
        # Intel's GPU driver refuses a write map that ends exactly where an open map begins. That
        # cannot happen if the write maps come first, in the order of their addresses.
        outward = sorted(self._outputs, key=lambda y: y.layout.storage.origin + y.layout.start)
        self._mapped = [operand for operand in outward + inward if operand.map]
        # No command may write to a buffer while any part of it is mapped. So the maps come last
        # on the way in, and the unmaps first on the way out.
        self._before = [
            *(x.copy for x in inward if x.copy),
            *(x.transfer for x in inward if x.transfer),
            *(operand.map for operand in self._mapped if operand.map),
        ]
        self._after = [
            *(y.transfer for y in self._outputs if y.transfer),
            *(y.copy for y in self._outputs if y.copy),
        ]
        self._moves = bool(self._mapped or self._after)
        self._repacked = [
            x for x in self._inputs if isinstance(x, NumpyInput) and x.packed is not None
        ]

        outputs = model.info.signature.outputs
        #: The records of the latest run.
        self.transfers = self._planned = accounting.amended(
            [accounting.transfer(model, name, "output", "staged", 0, 0) for name in outputs],
            [*self._records(self._inputs, "input"), *self._records(self._outputs, "output")],
        )

    def _records(self, operands: Sequence[Operand], direction: Direction) -> list[Transfer]:
        return [
            accounting.transfer(
                self._model, t.name, direction, t.route, t.layout.nbytes, t.copied_bytes,
                t.driver_copied_bytes,
            )
            for t in operands
        ]  # fmt: skip

    def _plan_input(self, call: Call, index: int, name: str) -> Operand:
        layout, copied = call.inputs[name], name in call.transient
        if name in call.numpy_inputs:
            return NumpyInput(self._staging, name, index, layout, copied)
        # The source of a stream may go on to write the next slot of a ring buffer.
        copied |= call.overlapped and layout.dense and routes.is_part(layout)
        return self._operand(name, "input", index, layout, copied)

    def _operand(
        self, name: str, direction: Direction, index: int, layout: Layout, copy: bool = False
    ) -> DeviceOperand:
        place = name, direction, index, layout
        if self._pool and (device := self._devices[direction].get(name)):
            return SharedOperand(self._queue, self._staging, self._pool, device, *place, copy)
        return HostOperand(self._queue, self._staging, "staged" if copy else self._route, *place)

    def _plan_outputs(self, call: Call) -> None:
        info, shapes, svm = info_of(self._queue), self._shapes, self._route == "svm"
        flags = 0 if svm else memory.buffer_flags(info)
        fine = svm and memory.offers_fine_grained_svm(info)
        inputs = {x.name: x.index for x in self._inputs}
        positions = {name: i for i, name in enumerate(call.out, len(call.inputs))}
        self._outputs: list[DeviceOperand] = []  # Bound to memory before the run.
        self._loose: dict[str, None] = {}  # Allocated by ONNX Runtime.
        # These outputs are also inputs. ONNX Runtime would not write to their bound memory.
        self._forwarded: list[tuple[str, int, int]] = []
        self._new: list[tuple[Layout | None, DeviceOperand | None]] = []  # Added to the operands.
        self._results: dict[str, int] = {}
        for name, declared in self._model.info.signature.outputs.items():
            if name in call.carried:
                continue
            index = self._results[name] = positions.get(name, self._given + len(self._new))
            layout, bound = call.out.get(name), None
            shared = self._pool.identity if self._pool and name in self._devices["output"] else 0
            if layout is not None:
                routes.choose(info, self._route, name, "output", layout)
            elif (shape := shapes.expected(name, self._input_shapes)) is not None:
                layout = new_layout(
                    shape, declared.dtype, flags, svm=svm, fine_grained=fine, shared=shared
                )

            if layout is not None and name in inputs:
                self._forwarded.append((name, inputs[name], index))
            elif layout is None or not shapes.bindable(name, layout.shape, bool(shared)):
                self._loose[name] = layout = None
            else:
                bound = self._operand(name, "output", index, layout)
                self._outputs.append(bound)
            if name not in positions:
                self._new.append((layout, bound))

    def send(self, operands: list[Any], wait: list[cl.Event]) -> None:
        """Bring ``operands`` to the host after the ``wait`` events. New outputs are appended."""
        queue, in_order = self._queue, self._in_order
        if self._new:
            self._allocate(operands)
        if self._forwarded:
            enqueue_marker(queue, wait or None)
            forwarded = [
                self._forward(name, operands[x], operands[y]) for name, x, y in self._forwarded
            ]
            self._planned = accounting.amended(self._planned, forwarded)
        # Each command waits for the one before, so one wait covers them all on any queue.
        after = (wait or None) if in_order else [*wait, enqueue_marker(queue, None)]
        event = None
        for step in self._before:
            event = step(operands, after)
            after = None if in_order else [event]
        (event or enqueue_marker(queue, after)).wait()
        for repacked in self._repacked:
            repacked.pack(operands)

    def _forward(self, name: str, source: Any, target: Tensor) -> Transfer:
        if isinstance(source, Tensor):
            copy_into(self._queue, f"The output {name!r}", target, source)
            copied = target.nbytes
        else:
            host = np.ascontiguousarray(source).reshape(-1).view(np.uint8)
            copied = store(self._queue, self._staging, name, target, host)
            copied += host.size * (not source.flags.c_contiguous)
            target.finish()  # The caller is free to change its array after the run.
        return Transfer(name, "staged", target.nbytes, copied, 0, 0, "output")

    def infer(self, state: StateValues | None) -> Produced | None:
        """Run the model. Return any outputs that ONNX Runtime allocated and any state records."""
        try:
            if state is not None:
                with state.lock:
                    loose = self._loose | state.outputs
                    values, repeated = self._attempt([*self._inputs, *state.inputs], loose)
                    return Produced(values, repeated, state.advance(values))
            if not (self._outputs or self._loose):
                return None
            values, repeated = self._attempt(self._inputs, self._loose)
            return Produced(values, repeated, []) if values else None
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            shapes = ", ".join(
                f"{name!r} {shape}" for name, shape in self._input_shapes.shapes.items()
            )
            raise BridgeError(
                f"The model failed on the {self._model.provider.name} provider, with "
                f"inputs {shapes or 'none'}: {message(error)}"
            ) from error

    def _attempt(
        self, inputs: Sequence[Named], loose: dict[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        try:
            return self._binding.run(inputs, self._outputs, loose), False
        except Exception as error:
            # A wrong output shape is worth a retry. On a device, any error may mean that: DirectML
            # only says "invalid parameter", in the system's language.
            if not self._outputs or (
                self._model.provider.on_host and not _ABOUT_SHAPE.search(message(error))
            ):
                raise
        # A second run with unbound outputs gives their real shapes, or the real error.
        unbound = dict.fromkeys(y.name for y in self._outputs)
        return self._binding.run(inputs, (), loose | unbound), True

    def receive(
        self, operands: list[Any], done: list[cl.Event], produced: Produced | None
    ) -> dict[str, Tensor]:
        """Hand the outputs back to OpenCL. ``done`` are the events that ``send`` waited for."""
        if produced is None:
            self.transfers = self._planned
            if self._moves:
                self._hand_back(operands, done, self._after)
        else:
            self._hand_back(operands, done, [] if produced.repeated else self._after)
            self._store(operands, produced)
        results = {}
        for name, index in self._results.items():
            results[name] = operands[index]
        return results

    def _allocate(self, operands: list[Any]) -> None:
        for layout, bound in self._new:
            tensor = None
            if layout is not None and self._pool and layout.storage.shared:
                tensor = self._pool.empty(layout.shape, layout.dtype)
            elif layout is not None:
                tensor = empty(self._queue, layout.shape, layout.dtype, svm=layout.storage.svm)
                if bound is not None and layout.storage.fine_grained and layout.nbytes:
                    bound.point_at(tensor_layout(tensor).storage.origin)
            operands.append(tensor)

    def _hand_back(self, operands: list[Any], done: list[cl.Event], steps: list[Step]) -> None:
        """Unmap all operands, then enqueue ``steps``."""
        event, after = None, None
        for operand in self._mapped:
            event = operand.unmap(after)
            after = None if self._in_order else [event]
        if event is not None:
            event.wait()
        for step in steps:
            event = step(operands, after)
            after = None if self._in_order else [event]
        if event is not None:
            record(event, done, [operands[y.index] for y in self._outputs])
        if steps:
            self._queue.flush()

    def _store(self, operands: list[Any], produced: Produced) -> None:
        positions, records = self._results, list(produced.state)
        shapes = {name: tuple(value.shape()) for name, value in produced.values.items()}
        for name, shape in shapes.items():
            self._shapes.learn(name, self._input_shapes, shape)
        for name, shape in shapes.items():
            if positions[name] < self._given and operands[positions[name]].shape != shape:
                raise ValueError(
                    f"The output {name!r} came out with shape {shape}, but out has "
                    f"{operands[positions[name]].shape}. If its shape depends on the data, do not "
                    "pass it in out."
                )
        try:
            for name, value in produced.values.items():
                index, dtype = positions[name], self._model.info.signature.outputs[name].dtype
                if index >= self._given:
                    svm = self._route == "svm"
                    operands[index] = empty(self._queue, shapes[name], dtype, svm=svm)
                nbytes = operands[index].nbytes
                host = bytes_at(value.data_ptr(), nbytes) if nbytes else _NO_BYTES
                copied = store(self._queue, self._staging, name, operands[index], host)
                records.append(
                    accounting.transfer(self._model, name, "output", "staged", nbytes, copied)
                )
        finally:
            if produced.values:  # The transfers read the session's own memory.
                enqueue_marker(self._queue, None).wait()
        self.transfers = accounting.amended(self._planned, records, repeated=produced.repeated)

    def abandon(self) -> None:
        """Leave nothing mapped and nothing in flight."""
        with contextlib.suppress(cl.Error):
            enqueue_marker(self._queue).wait()
        for operand in self._mapped:
            if operand.mapping is not None:
                with contextlib.suppress(cl.Error):
                    operand.unmap(None).wait()
