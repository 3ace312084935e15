"""One run, worked out for one set of operand layouts: enqueue, wait once, infer, hand back."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clbridge.bridge import routes
from clbridge.bridge.binding import Binding, Named
from clbridge.bridge.legs import DeviceLeg, HostLeg, Leg, Step
from clbridge.bridge.loading import Model
from clbridge.bridge.shapes import OutputShapes
from clbridge.bridge.staging import Staging
from clbridge.bridge.state import Carry
from clbridge.bridge.unbound import Forwarded, store
from clbridge.errors import BridgeError
from clbridge.hardware.runtime import message
from clbridge.opencl import memory
from clbridge.opencl.layout import (
    HOST_SPACE,
    DType,
    Layout,
    Shape,
    bytes_at,
    dense_strides,
    layout_of,
    storage_of,
)
from clbridge.opencl.queues import QueueInfo, enqueue_marker, info_of, supersede
from clbridge.opencl.tensor import Tensor, empty, record

_ABOUT_SHAPE = re.compile("shape|size|dimension|rank", re.IGNORECASE)
_NO_BYTES = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Setting:
    """What all the runs of a session share."""

    queue: cl.CommandQueue
    model: Model
    shapes: OutputShapes
    route: routes.RouteChoice


@dataclass(frozen=True)
class Call:
    """A call's checked layouts. Its operands are a list: the inputs, then the ``out`` tensors."""

    inputs: dict[str, Layout]
    out: dict[str, Layout]
    numpy_inputs: frozenset[str]
    #: The outputs that a state takes.
    carried: frozenset[str]
    #: Whether the inputs are copied, so that the caller may reuse them before the model has run.
    snapshot: bool


class Produced(NamedTuple):
    #: The OrtValues that ONNX Runtime allocated, by name.
    values: dict[str, Any]
    #: Whether the model ran a second time, because a bound output had the wrong shape.
    repeated: bool
    state: list[routes.Transfer]


class Plan:
    """The legs of a call, for one run at a time: ``send``, ``infer``, then ``receive``.

    Only ``infer`` calls ONNX Runtime, and it makes no OpenCL call, so it can have its own thread.
    If any step fails, or the run is given up, ``abandon`` must follow.
    """

    def __init__(self, setting: Setting, binding: Binding, staging: Staging, call: Call) -> None:
        self._setting, self._binding = setting, binding
        self._queue, self._in_order = setting.queue, info_of(setting.queue).in_order
        self._on_host = setting.model.provider.on_host
        self.epoch = setting.shapes.epoch
        self._input_shapes = {name: layout.shape for name, layout in call.inputs.items()}
        self._given = len(call.inputs) + len(call.out)

        route: routes.RouteChoice = "staged" if call.snapshot else setting.route
        self._inputs: list[Leg] = [
            HostLeg(staging, name, index, layout, call.snapshot)
            if name in call.numpy_inputs
            else DeviceLeg(self._queue, staging, route, name, "input", index, layout)
            for index, (name, layout) in enumerate(call.inputs.items())
        ]
        self._plan_outputs(staging, call)

        inward = [leg for leg in self._inputs if isinstance(leg, DeviceLeg)]
        self._mapped = [leg for leg in inward + self._outputs if leg.map]
        # No command may touch a buffer while any part of it is mapped for writing. So the maps
        # come last on the way in, and the unmaps first on the way out.
        self._before = [
            *(leg.copy for leg in inward if leg.copy),
            *(leg.transfer for leg in inward if leg.transfer),
            *(leg.map for leg in self._mapped if leg.map),
        ]
        self._after = [
            *(leg.transfer for leg in self._outputs if leg.transfer),
            *(leg.copy for leg in self._outputs if leg.copy),
        ]
        self._moves = bool(self._mapped or self._after)
        self._loose = dict.fromkeys(self._unbound)
        self._repacked = [
            leg for leg in self._inputs if isinstance(leg, HostLeg) and leg.packed is not None
        ]

        self._records = {("input", leg.name): self._account(leg, "input") for leg in self._inputs}
        for name in setting.model.signature.outputs:
            self._records["output", name] = self._record(name, "output", "staged", 0, 0)
        for leg in self._outputs:
            self._records["output", leg.name] = self._account(leg, "output")
        for forwarded in self._forwarded:
            self._records["output", forwarded.name] = forwarded.transfer
        #: The records of the latest run.
        self.transfers = self._planned = tuple(self._records.values())

    def _plan_outputs(self, staging: Staging, call: Call) -> None:
        setting, info = self._setting, info_of(self._queue)
        positions = {name: i for i, name in enumerate(call.out, len(call.inputs))}
        self._outputs: list[DeviceLeg] = []  # Bound to memory before the run.
        self._unbound: dict[str, int] = {}  # Allocated by ONNX Runtime.
        self._forwarded: list[Forwarded] = []  # Inputs that are outputs too.
        self._new: list[tuple[Layout | None, DeviceLeg | None]] = []  # Appended to the operands.
        self._results: list[tuple[str, int]] = []
        for name, declared in setting.model.signature.outputs.items():
            if name in call.carried:
                continue
            index = positions.get(name, self._given + len(self._new))
            layout, leg = call.out.get(name), None
            if layout is None:
                shape = self._input_shapes.get(name)
                if shape is None:
                    shape = setting.shapes.expected(name, self._input_shapes)
                if shape is not None:
                    layout = _new_layout(info, shape, declared.dtype, setting.route == "svm")
            else:
                routes.choose(info, setting.route, name, "output", layout)

            if layout is not None and name in call.inputs:
                source = next(leg for leg in self._inputs if leg.name == name)
                self._forwarded.append(Forwarded(self._queue, source, index, layout))
            elif layout is None or not setting.shapes.bindable(name, layout.shape):
                self._unbound[name] = index
                layout = None
            else:
                leg = DeviceLeg(self._queue, staging, setting.route, name, "output", index, layout)
                self._outputs.append(leg)
            if name not in positions:
                self._new.append((layout, leg))
            self._results.append((name, index))

    def _account(self, leg: Leg, direction: routes.Direction) -> routes.Transfer:
        nbytes = leg.layout.nbytes
        if not isinstance(leg, DeviceLeg):
            return self._record(leg.name, direction, "host", nbytes, leg.copied_bytes)
        found = self._record(leg.name, direction, leg.route, nbytes, leg.copied_bytes)
        return dataclasses.replace(found, driver_copied_bytes=leg.driver_copied_bytes)

    def _record(
        self, name: str, direction: routes.Direction, route: Any, nbytes: int, copied: int
    ) -> routes.Transfer:
        by_provider = 0 if self._on_host else nbytes
        return routes.Transfer(name, route, nbytes, copied, 0, by_provider, direction)

    def send(self, operands: list[Any], wait: list[cl.Event]) -> None:
        """Bring ``operands`` to the host after the ``wait`` events. New outputs are appended."""
        queue, in_order = self._queue, self._in_order
        if self._new:
            self._allocate(operands)
        if self._forwarded:
            enqueue_marker(queue, wait or None)
            for forwarded in self._forwarded:
                forwarded.deliver(operands)
        # Each command waits for the one before, so one wait covers them all on any queue.
        after = (wait or None) if in_order else [*wait, enqueue_marker(queue, None)]
        event = None
        for step in self._before:
            event = step(operands, after)
            after = None if in_order else [event]
        (event or enqueue_marker(queue, after)).wait()
        for repacked in self._repacked:
            repacked.pack(operands)

    def infer(self, state: Carry | None) -> Produced | None:
        """Run the model. Returns what there is besides the bound outputs, if anything."""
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
            shapes = ", ".join(f"{name!r} {shape}" for name, shape in self._input_shapes.items())
            raise BridgeError(
                f"The model failed on the {self._setting.model.provider.name} provider, with "
                f"inputs {shapes or 'none'}: {message(error)}"
            ) from error

    def _attempt(
        self, inputs: Sequence[Named], loose: dict[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        try:
            return self._binding.run(inputs, self._outputs, loose), False
        except Exception as error:
            # DirectML says no more than "invalid parameter", in the language of Windows.
            if not self._outputs or (self._on_host and not _ABOUT_SHAPE.search(message(error))):
                raise
        # Letting ONNX Runtime allocate shows the true shapes, or the true error.
        unbound = dict.fromkeys(leg.name for leg in self._outputs)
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
        for name, index in self._results:
            results[name] = operands[index]
        return results

    def _allocate(self, operands: list[Any]) -> None:
        for layout, leg in self._new:
            tensor = None
            if layout is not None:
                tensor = empty(self._queue, layout.shape, layout.dtype, svm=layout.storage.svm)
                if leg is not None and layout.storage.fine_grained and layout.nbytes:
                    leg.point_at(tensor._storage.origin)
            operands.append(tensor)

    def _hand_back(self, operands: list[Any], done: list[cl.Event], steps: list[Step]) -> None:
        """Unmap, and enqueue the ``steps`` that are left."""
        event, after = None, None
        for leg in self._mapped:
            event = leg.unmap(after)
            after = None if self._in_order else [event]
        if event is not None:
            event.wait()
        for step in steps:
            event = step(operands, after)
            after = None if self._in_order else [event]
        if event is not None and steps:
            record(self._queue, event, done, [operands[leg.index] for leg in self._outputs])
        elif event is not None:
            for leg in self._outputs:
                supersede(operands[leg.index].events, event, done)

    def _store(self, operands: list[Any], produced: Produced) -> None:
        setting, positions = self._setting, dict(self._results)
        shapes = {name: tuple(value.shape()) for name, value in produced.values.items()}
        for name, shape in shapes.items():
            setting.shapes.learn(name, self._input_shapes, shape)
        for name, shape in shapes.items():
            if positions[name] < self._given and operands[positions[name]].shape != shape:
                raise ValueError(
                    f"The output {name!r} came out with shape {shape}, but out has "
                    f"{operands[positions[name]].shape}. Leave it out if its shape depends on the "
                    "data."
                )
        records = self._records | {(t.direction, t.name): t for t in produced.state}
        try:
            for name, value in produced.values.items():
                index, dtype = positions[name], setting.model.signature.outputs[name].dtype
                if index >= self._given:
                    svm = setting.route == "svm"
                    operands[index] = empty(self._queue, shapes[name], dtype, svm=svm)
                nbytes = operands[index].nbytes
                host = bytes_at(value.data_ptr(), nbytes) if nbytes else _NO_BYTES
                copied = store(self._queue, f"The output {name!r}", operands[index], host)
                records["output", name] = self._record(name, "output", "staged", nbytes, copied)
        finally:
            if produced.values:  # The transfers read the session's own memory.
                enqueue_marker(self._queue, None).wait()
        ordered = sorted(records.values(), key=lambda t: t.direction)
        self.transfers = tuple(
            dataclasses.replace(t, provider_copied_bytes=2 * t.provider_copied_bytes)
            if produced.repeated and t.direction == "input"
            else t
            for t in ordered
        )

    def abandon(self) -> None:
        """Leave nothing mapped and nothing in flight."""
        with contextlib.suppress(cl.Error):
            cl.enqueue_marker(self._queue).wait()
        for leg in self._mapped:
            if leg.mapping is not None:
                with contextlib.suppress(cl.Error):
                    leg.unmap(None).wait()


def _new_layout(info: QueueInfo, shape: Shape, dtype: DType, svm: bool) -> Layout:
    """The layout of an output that each run allocates."""
    nbytes = math.prod(shape) * dtype.itemsize
    flags = 0 if svm else memory.buffer_flags(info)
    fine = svm and memory.offers_fine_grained_svm(info)
    storage = storage_of(0, nbytes, flags, HOST_SPACE, 0, svm, fine, svm)
    return layout_of(storage, 0, shape, dense_strides(shape, dtype.itemsize), dtype)
