"""One run, worked out for one set of operand layouts: enqueue, wait once, infer, hand back."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.bridge import routes
from clbridge.bridge.binding import Binding
from clbridge.bridge.legs import DeviceLeg, HostLeg, Leg
from clbridge.bridge.loading import Model
from clbridge.bridge.shapes import OutputShapes
from clbridge.bridge.staging import Staging
from clbridge.bridge.unbound import Forwarded, store
from clbridge.errors import BridgeError
from clbridge.opencl import memory
from clbridge.opencl.layout import (
    HOST_SPACE,
    DType,
    Layout,
    Shape,
    Storage,
    bytes_at,
    dense_strides,
    layout_of,
)
from clbridge.opencl.queues import QueueInfo, enqueue_marker, info_of, supersede
from clbridge.opencl.tensor import Tensor, empty, record

_ABOUT_SHAPE = re.compile("shape|size|dimension|rank", re.IGNORECASE)


class WrongShape(Exception):
    """A run failed, perhaps because an output was bound with a shape that it does not have."""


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


class Plan:
    """The legs of a call. With ``probing``, ONNX Runtime allocates every output itself."""

    def __init__(
        self,
        setting: Setting,
        binding: Binding,
        staging: Staging,
        call: Call,
        *,
        probing: bool = False,
    ) -> None:
        self._setting, self._binding = setting, binding
        self._queue, self._in_order = setting.queue, info_of(setting.queue).in_order
        self._on_host = setting.model.provider.on_host
        self.epoch = setting.shapes.epoch
        self._input_shapes = {name: layout.shape for name, layout in call.inputs.items()}

        self._inputs: list[Leg] = [
            HostLeg(staging, name, index, layout)
            if name in call.numpy_inputs
            else DeviceLeg(self._queue, staging, setting.route, name, "input", index, layout)
            for index, (name, layout) in enumerate(call.inputs.items())
        ]
        self._plan_outputs(staging, call, probing)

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
        self._moves = bool(self._mapped or self._after or self._forwarded)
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
        self.transfers = tuple(self._records.values())

    def _plan_outputs(self, staging: Staging, call: Call, probing: bool) -> None:
        setting, info = self._setting, info_of(self._queue)
        positions = {name: i for i, name in enumerate(call.out, len(call.inputs))}
        self._outputs: list[DeviceLeg] = []  # Bound to memory before the run.
        self._unbound: list[tuple[str, int]] = []  # Allocated by ONNX Runtime.
        self._forwarded: list[Forwarded] = []  # Inputs that are outputs too.
        self._new: list[tuple[Layout | None, DeviceLeg | None]] = []  # Appended to the operands.
        self._results: list[tuple[str, int]] = []
        for name, declared in setting.model.signature.outputs.items():
            index = positions.get(name, len(call.inputs) + len(call.out) + len(self._new))
            layout, leg = call.out.get(name), None
            if layout is None:
                shape = self._input_shapes.get(name)
                if shape is None and not probing:
                    shape = setting.shapes.guess(name, self._input_shapes)
                if shape is not None:
                    layout = _new_layout(info, shape, declared.dtype, setting.route == "svm")
            else:
                routes.choose(info, setting.route, name, "output", layout)

            if layout is not None and name in call.inputs:
                source = next(leg for leg in self._inputs if leg.name == name)
                self._forwarded.append(Forwarded(self._queue, source, index, layout))
            elif layout is None or probing or not setting.shapes.bindable(name, layout.shape):
                self._unbound.append((name, index))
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
            return self._record(
                leg.name, direction, "host", nbytes, nbytes * (not leg.layout.dense)
            )
        found = self._record(leg.name, direction, leg.route, nbytes, leg.copied_bytes)
        return dataclasses.replace(found, driver_copied_bytes=leg.driver_copied_bytes)

    def _record(
        self, name: str, direction: routes.Direction, route: Any, nbytes: int, copied: int
    ) -> routes.Transfer:
        by_provider = 0 if self._on_host else nbytes
        return routes.Transfer(name, route, nbytes, copied, 0, by_provider, direction)

    def run(self, operands: list[Any], wait: list[cl.Event]) -> dict[str, Tensor]:
        """Run on ``operands``, to which the new outputs are appended, after the ``wait`` events."""
        queue, in_order = self._queue, self._in_order
        if self._new:
            self._allocate(operands)
        try:
            # Each command waits for the one before, so one wait covers them all on any queue.
            after = (wait or None) if in_order else [*wait, enqueue_marker(queue, None)]
            event = None
            for step in self._before:
                event = step(operands, after)
                after = None if in_order else [event]
            (event or enqueue_marker(queue, after)).wait()

            for repacked in self._repacked:
                repacked.pack(operands)
            if self._unbound:
                self._infer_and_store(operands, wait)
            else:
                try:
                    if self._outputs:
                        self._binding.run(self._inputs, self._outputs)
                except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
                    raise self._failure(error) from error
                if self._moves:
                    self._hand_back(operands, wait)
        except BaseException:
            self._unmap_all()
            raise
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

    def _failure(self, error: Exception) -> Exception:
        if self._outputs and _ABOUT_SHAPE.search(str(error)):
            return WrongShape()
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in self._input_shapes.items())
        return BridgeError(
            f"The model failed on the {self._setting.model.provider.name} provider, with "
            f"inputs {shapes or 'none'}: {str(error).strip()}"
        )

    def _hand_back(self, operands: list[Any], done: list[cl.Event]) -> None:
        """Unmap, and enqueue what is left to do. ``done`` are the events known to be over."""
        event, after = None, None
        for leg in self._mapped:
            event = leg.unmap(after)
            after = None if self._in_order else [event]
        if event is not None:
            event.wait()
        for step in self._after:
            event = step(operands, after)
            after = None if self._in_order else [event]
        if event is not None and self._after:
            record(self._queue, event, done, [operands[leg.index] for leg in self._outputs])
        elif event is not None:
            for leg in self._outputs:
                supersede(operands[leg.index].events, event, done)
        for forwarded in self._forwarded:
            forwarded.deliver(operands)

    def _infer_and_store(self, operands: list[Any], done: list[cl.Event]) -> None:
        names = [name for name, _ in self._unbound]
        with contextlib.ExitStack() as stack:
            try:
                values = stack.enter_context(
                    self._binding.results(self._inputs, self._outputs, names)
                )
            except Exception as error:
                raise self._failure(error) from error
            self._hand_back(operands, done)
            self._store(operands, zip(self._unbound, values, strict=True))

    def _store(self, operands: list[Any], produced: Iterable[tuple[tuple[str, int], Any]]) -> None:
        setting = self._setting
        values = [(name, index, tuple(value.shape()), value) for (name, index), value in produced]
        for name, _, shape, _ in values:
            setting.shapes.learn(name, self._input_shapes, shape)
        for name, index, shape, _ in values:
            if operands[index] is not None and operands[index].shape != shape:
                raise ValueError(
                    f"The output {name!r} came out with shape {shape}, but out has "
                    f"{operands[index].shape}. Leave it out if its shape depends on the data."
                )
        try:
            for name, index, shape, value in values:
                dtype = setting.model.signature.outputs[name].dtype
                if operands[index] is None:
                    operands[index] = empty(self._queue, shape, dtype, svm=setting.route == "svm")
                nbytes = operands[index].nbytes
                host = bytes_at(value.data_ptr(), nbytes) if nbytes else np.empty(0, np.uint8)
                copied = store(self._queue, f"The output {name!r}", operands[index], host)
                self._records["output", name] = self._record(
                    name, "output", "staged", nbytes, copied
                )
        finally:
            # The transfers read ONNX Runtime's own memory, which goes with the binding.
            enqueue_marker(self._queue, None).wait()
        self.transfers = tuple(self._records.values())

    def _unmap_all(self) -> None:
        """After a failure: leave nothing mapped and nothing in flight."""
        with contextlib.suppress(cl.Error):
            cl.enqueue_marker(self._queue).wait()
        for leg in self._mapped:
            if leg.mapping is not None:
                with contextlib.suppress(cl.Error):
                    leg.unmap(None).wait()
                leg.mapping = None


def _new_layout(info: QueueInfo, shape: Shape, dtype: DType, svm: bool) -> Layout:
    """The layout of an output that each run allocates."""
    nbytes = math.prod(shape) * dtype.itemsize
    flags = 0 if svm else memory.buffer_flags(info)
    fine = svm and memory.offers_fine_grained_svm(info)
    storage = Storage(0, nbytes, flags, HOST_SPACE, 0, svm, fine, svm)
    return layout_of(storage, 0, shape, dense_strides(shape, dtype.itemsize), dtype)
