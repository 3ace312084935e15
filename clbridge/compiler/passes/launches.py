"""The last pass, which places the activations and turns each layer into launches."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from clbridge.compiler import methods
from clbridge.compiler.builder import MAX_AXES, Builder
from clbridge.compiler.expressions import is_vectorisable, loads, with_views
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.halves import may_overflow
from clbridge.compiler.layers import Gather, Layer, Loop, Scatter, Suppression
from clbridge.compiler.methods import access
from clbridge.compiler.methods.calls import CPU_LANES, Call, Trial, by_outputs
from clbridge.compiler.methods.packing import constant_of
from clbridge.compiler.passes.arena import place_activations
from clbridge.compiler.source import Code, number_bits, source_for
from clbridge.compiler.views import Buffer, View, by_geometry
from clbridge.errors import BridgeError
from clbridge.plans import programs
from clbridge.plans.commands import Address, Fill, LayerInfo, Number
from clbridge.plans.layout import NO_STORAGE, DType, Shape, layout_of
from clbridge.plans.plan import Plan
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.postprocess.suppression import Candidates, Rules, plan_suppression

#: The scratch slot in which a kernel reports a fault, by its place in ``faults`` plus one.
STATUS = "status"

_STEP = "step"


class Fault(NamedTuple):
    """An error that only the device can find."""

    node: OnnxNode | None
    #: A clause about the node. For an overflow, it is instead the last node that is fused with
    #: ``node``, and whether the value is an output of type float16.
    cause: str | tuple[OnnxNode | None, bool]

    def __str__(self) -> str:
        if isinstance(self.cause, str):
            return f"{self.node} {self.cause}. Check the model's inputs."
        last, is_output = self.cause
        who = str(self.node or last or "A constant or an input")
        if self.node and last and last is not self.node:
            who += f", followed by t{str(last)[1:]},"
        cure = (
            "Export the model with that output in float32"
            if is_output
            else "Run the model in float32, with a float32 file and no 'precision' option"
        )
        return (
            f"{who} gave a value beyond 65,504, which overflows in half precision (float16). "
            f"{cure}, or check the range of its inputs."
        )


class Lowered(NamedTuple):
    plan: Plan
    faults: list[Fault]
    #: The kernels that need a check.
    trials: dict[programs.Kernel, Trial]


class _Tensor(NamedTuple):
    """The arguments for one TENSOR macro in access.cl."""

    data: Address | None
    offset: int | Number
    strides: Shape


class _Report(NamedTuple):
    """The arguments for one FAULT macro in access.cl."""

    status: Address | None
    code: int


def make_launches(g: Builder, layers: list[Layer]) -> Lowered:
    return _Launcher(g, layers).lower()


class _Launcher:
    def __init__(self, g: Builder, layers: list[Layer]) -> None:
        self._g, self._layers, profile = g, layers, g.target.profile
        self._recorder = recorder = Recorder(profile, {})
        places, self._arena = place_activations(layers, profile.max_allocation)
        blocks = [recorder.scratch((nbytes,), np.uint8).slot for nbytes in self._arena]
        self._addresses = {b: Address(blocks[at.block], at.offset) for b, at in places.items()}
        self._weights = 0
        self._moving: dict[Buffer, View] = {}
        self._codes: dict[Fault, int] = {}
        self._trials: dict[programs.Kernel, Trial] = {}

    def lower(self) -> Lowered:
        for number, layer in enumerate(self._layers):
            if isinstance(layer, Loop):
                self._moving |= layer.moving
                with self._recorder.repeat(_STEP, range(layer.steps)):
                    for inner in layer.body:
                        self._record(number, inner)
            elif isinstance(layer, Suppression):
                self._suppress(number, layer)
            else:
                self._record(number, layer)
        self._check_memory()
        if not self._codes:
            return Lowered(self._recorder.finish(), [], self._trials)
        status = self._recorder.scratch((1,), np.int32, STATUS)
        plan = Plan((Fill(status.address, 4, 0),)) + self._recorder.finish()
        return Lowered(plan, list(self._codes), self._trials)

    def _reports(self, layer: Layer) -> dict[str, _Report]:
        """The arguments with which the layer's kernel reports its faults."""

        def report(fault: Fault) -> _Report:
            return _Report(Address(STATUS), self._codes.setdefault(fault, len(self._codes) + 1))

        found = {}
        if isinstance(layer, Gather | Scatter):
            cause = layer.indexing.complaint
            found["bad_index"] = report(Fault(layer.node, cause)) if cause else _Report(None, 0)
        if may_overflow(layer):
            is_output = layer.out.buffer.slot is not None
            found["overflow"] = report(Fault(layer.node, (layer.last_node, is_output)))
        return found

    def _check_memory(self) -> None:
        profile, activations = self._g.target.profile, sum(self._arena)
        if self._weights + activations > profile.global_memory:
            raise BridgeError(
                f"The model needs {self._weights:,} bytes for its weights and {activations:,} for "
                f"its activations, but {profile.name} has only {profile.global_memory:,} "
                "bytes. Use a smaller input or batch, or the provider option "
                "{'precision': 'float16'}."
            )

    def _tensor(self, x: View) -> _Tensor:
        buffer, _, strides, offset, _ = x
        if buffer.counting:
            return _Tensor(None, offset, strides)
        size = buffer.stored.itemsize
        if steps := self._moving.get(buffer):
            address = self._addresses[steps.buffer]
            start = address.offset + (steps.offset + offset) * size
            return _Tensor(address, Number(_STEP, steps.strides[0] * size, start), strides)
        address = self._addresses.get(buffer) or self._locate(buffer)
        return _Tensor(address, address.offset + offset * size, strides)

    def _locate(self, buffer: Buffer) -> Address:
        slot = buffer.slot or constant_of(buffer)
        if not isinstance(slot, str):
            self._weights += buffer.nbytes
        return self._addresses.setdefault(buffer, Address(slot))

    def _suppress(self, number: int, layer: Suppression) -> None:
        """It has the launches of ``clbridge.nms``, which take their strides in bytes."""

        def ref(x: View) -> TensorRef:
            address, offset, _ = self._tensor(x)
            assert address and isinstance(offset, int)
            dtype = x.buffer.stored
            strides = tuple(stride * dtype.itemsize for stride in x.strides)
            slot = cast(str, address.slot)  # A kernel's argument may also name a constant.
            return TensorRef(slot, layout_of(NO_STORAGE, offset, x.shape, strides, dtype))

        self._recorder.layer = _info(number, layer, layer.scores.size)
        box_format = "cxcywh" if layer.centred else "xyxy"
        given = Candidates(ref(layer.boxes), ref(layer.scores.repeat(2, 1)), box_format=box_format)
        limit, cpu = layer.out.shape[1], self._g.target.cpu
        rules = Rules(0, -math.inf, limit, False, False, None, cpu, given_iou=ref(layer.iou))
        plan_suppression(self._recorder, given, rules, ref(layer.out))

    def _record(self, number: int, layer: Layer) -> None:
        self._g.node = layer.node
        call, reports = methods.call_for(self._g, layer), self._reports(layer)
        target, out, expression = self._g.target, layer.out, layer.expression
        if call.axes:
            out, expression = call.axes(out), with_views(expression, call.axes)
        fused = expression + call.inner
        tensors = [out, *call.tensors.values(), *loads(fused)]
        form = _form_of(
            tuple([step[:3] for step in fused]),
            len(expression),
            ("out", *call.tensors),
            tuple([None if x.buffer.counting else x.buffer.stored for x in tensors]),
        )
        numbers = [number_bits(step) for step in fused if step.op == "number"]
        lanes = call.lanes or (CPU_LANES if layer.vectorised and is_vectorisable(expression) else 1)
        group = 1 if target.cpu else call.group or target.profile.group
        self._recorder.layer = _info(number, layer, call.work * out.size)

        for shape, placed in _arranged(tensors, call.pinned, lanes if target.cpu else 1):
            views = dict(zip(form.names, placed, strict=True))
            if target.cpu:
                width, modes = lanes, (access.NARROW,) * len(views)
                outer = placed[0], *placed[1 + len(call.tensors) :]
                contiguous = call.whole and all(x.strides[0] == 1 for x in outer)
            else:
                (width, modes), contiguous = _gpu_access(call, views, lanes), False
            macros = {"CPU": target.cpu, "LANES": width, "CONTIGUOUS": contiguous, "GROUP": group}
            macros |= {call.kernel.upper(): 1, **call.macros}
            generated = _source_of(form, layer.dtype, modes, "overflow" in reports)
            file = f"ops/{call.file}.cl"
            kernel = programs.program(target.profile, file, macros, generated, call.flags)[
                call.kernel
            ]
            if call.trial is not None:
                self._trials[kernel] = call.trial

            if call.partition:
                grid, division, work = call.partition(shape, width)
            else:
                work = call.work + len(expression)
                grid, division, work = by_outputs(target.cpu, work, shape, width)
            arguments: dict[str, Any] = {name: self._tensor(x) for name, x in views.items()}
            arguments |= {"shape": shape + (1,) * (MAX_AXES - len(shape)), "numbers": numbers}
            arguments |= call.arguments | division | reports
            self._recorder.launch(kernel, grid, (group, 1, 1)[: len(grid)], work=work, **arguments)


@dataclass(frozen=True, eq=False)
class _Form:
    """What a launch's source takes from its expression and its tensors, whatever their sizes."""

    #: Those of "out", of the kernel's own tensors and of the loads.
    names: tuple[str, ...]
    code: Code
    inner: Code
    types: tuple[tuple[str, DType], ...]


@functools.lru_cache(maxsize=1024)
def _form_of(
    steps: tuple[Any, ...], length: int, own: tuple[str, ...], stored: tuple[Any, ...]
) -> _Form:
    """The first ``length`` of the ``steps`` are the layer's expression. A counter has no type."""
    loaded = iter(stored[len(own) :])
    code: Any = tuple((*step, next(loaded) if step[0] == "load" else None) for step in steps)
    names = *own, *(f"in{number}" for number in range(len(stored) - len(own)))
    return _Form(names, code[:length], code[length:], tuple(zip(own, stored, strict=False)))


@functools.lru_cache(maxsize=1024)
def _source_of(form: _Form, value: DType, modes: tuple[int, ...], checked: bool) -> str:
    return source_for(form.code, form.inner, form.types, value, modes, checked)


def _info(number: int, layer: Layer, operations: int) -> LayerInfo:
    name, op_type = (layer.node.label, layer.node.op_type) if layer.node else ("output", "Copy")
    return LayerInfo(number, name, op_type, operations)


def _gpu_access(call: Call, views: dict[str, View], lanes: int) -> tuple[int, tuple[int, ...]]:
    """Choose the lanes of a GPU's kernel, and how it reaches each tensor."""
    # The kernel takes its other tensors one value at a time.
    vectors = {n: x for n, x in views.items() if n not in call.tensors or n in call.vectors}
    if lanes > 1 and not call.lanes:
        first = next(iter(call.vectors), "out")
        leading, steps = vectors[first], call.vectors.get(first, ())
        widest = max((access.lanes_in(x) for x in vectors.values() if x.strides[0] == 1), default=1)
        # A vector that is longer than its row would only be loaded a value at a time.
        fills = leading.shape[0] >= widest or leading.buffer.slack
        lanes = widest if fills and access.is_aligned(leading, widest, steps) else 1
    modes = [
        access.mode_of(x, lanes, call.vectors.get(name, ()), write=name == "out")
        if lanes > 1 and name in vectors
        else access.NARROW
        for name, x in views.items()
    ]
    return lanes, tuple(modes)


def _arranged(tensors: list[View], pinned: int, lanes: int) -> list[tuple[Shape, list[View]]]:
    """Return each launch's output shape and tensors. The first of those is the output."""
    lengths = tensors[0].shape
    if 0 < len(lengths) <= pinned:
        return [(lengths, tensors)]
    return [
        (
            shape,
            [
                x.strided(x.shape[:pinned] + shape[pinned:], own, skip)
                for x, own, skip in zip(tensors, strides, skips, strict=True)
            ],
        )
        for shape, strides, skips in _arrange(
            lengths, tuple([x.strides for x in tensors]), pinned, lanes
        )
    ]


@by_geometry
def _arrange(
    lengths: Shape, views: tuple[Shape, ...], pinned: int, lanes: int
) -> list[tuple[Shape, list[Shape], list[int]]]:
    """Return each launch's output shape, with each view's strides and extra offset.

    ``views`` holds the strides of each view, starting with the output's. Axes that are not pinned
    are sorted by the output's strides, and merged where possible.
    """
    axes = list(zip(lengths, *views, strict=True))
    free: list[tuple[int, ...]] = []
    for axis in sorted((a for a in axes[pinned:] if a[0] > 1), key=lambda a: abs(a[1] or 2**62)):
        if free and all(s == free[-1][0] * t for s, t in zip(axis[1:], free[-1][1:], strict=True)):
            free[-1] = (free[-1][0] * axis[0], *free[-1][1:])
        else:
            free.append(axis)
    # If the first axis cannot fill a vector, use the second. A mostly empty vector costs as much as
    # a full one that is gathered from scattered addresses.
    if lanes > 1 and not pinned and len(free) > 1 and free[0][0] < lanes <= free[1][0]:
        free[:2] = free[1], free[0]
    axes = axes[:pinned] + free or [(1, *[0] * len(views))]
    shape, *strides = zip(*axes[:MAX_AXES], strict=True)
    outer, parts = axes[MAX_AXES:], []
    for index in itertools.product(*(range(axis[0]) for axis in outer)):
        pairs = list(zip(index, outer, strict=True))
        skips = [sum(i * a[n] for i, a in pairs) for n in range(1, len(views) + 1)]
        parts.append((shape, strides, skips))
    return parts
