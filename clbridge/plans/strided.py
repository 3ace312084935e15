"""Copying between two tensors of one shape on the device, whatever their strides and types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from clbridge.plans.layout import KERNEL_UNREADABLE, DType, Layout, layout_of
from clbridge.plans.plan import Plan
from clbridge.plans.profile import Profile
from clbridge.plans.programs import Grid
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef

_AXES = 8  # As in copy.cl.

#: The types that kernels can cast, in the order of types.cl.
NUMBERS = tuple(map(np.dtype, ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", *"efd")))

#: An axis of two tensors: its length, the target's stride and the source's.
Axis = tuple[int, int, int]


class _Start(NamedTuple):
    """One side of a launch of copy.cl."""

    data: TensorRef
    offset: int
    strides: tuple[int, ...]


def copied_bytes(plan: Plan, nbytes: int) -> int:
    """The bytes that a plan moves which only copies a tensor of ``nbytes``."""
    return nbytes + sum(relay.layout.nbytes for relay in plan.scratch)


def plan_copy(recorder: Recorder, target: TensorRef, source: TensorRef) -> None:
    if not source.layout.nbytes:
        return
    (run, _, _), *axes = _merged_axes(target.layout, source.layout)
    to, of = target.layout.storage, source.layout.storage
    # Oclgrind and some drivers treat any copy within one buffer as overlapping.
    if not (axes or to.svm or of.svm or (to is of and to.context)):
        recorder.copy(target, source, source.offset)
        return
    if of.flags & KERNEL_UNREADABLE:
        # A kernel may not read a WRITE_ONLY buffer, but it may read a copy of its bytes.
        start = source.layout.start // 16 * 16
        relay = recorder.scratch((source.layout.stop - start,), np.uint8)
        recorder.copy(relay, source, start)
        place = source.offset - start, source.shape, source.strides, source.dtype
        source = TensorRef(relay.slot, layout_of(relay.layout.storage, *place))

    # Each work item moves the widest word that every address is a multiple of.
    starts = (start for t in (target, source) for start in (t.layout.storage.origin, t.offset))
    word = math.gcd(16, run, *starts, *(stride for axis in axes for stride in axis[1:]))
    if run > word or not axes:
        axes.insert(0, (run // word, word, word))
    _launch(recorder, {"WORD_BYTES": word}, target, source, axes)


def plan_cast(recorder: Recorder, target: TensorRef, source: TensorRef) -> None:
    """As ``plan_copy``, but the types may differ."""
    if target.dtype == source.dtype:
        plan_copy(recorder, target, source)
    elif not source.layout.aligned or source.layout.storage.flags & KERNEL_UNREADABLE:
        plan_copy(recorder, relay := recorder.scratch(source.shape, source.dtype), source)
        plan_cast(recorder, target, relay)
    elif not target.layout.aligned:
        plan_cast(recorder, relay := recorder.scratch(target.shape, target.dtype), source)
        plan_copy(recorder, target, relay)
    else:
        macros = cast_macros(recorder.profile, source.dtype, target.dtype)
        axes = zip(source.shape, target.strides, source.strides, strict=True)
        _launch(recorder, macros, target, source, merged(sorted(axes, key=_target_step)))


def cast_macros(profile: Profile, source: DType, target: DType | None = None) -> dict[str, int]:
    """The macros of types.cl."""
    if target is not None and source == target and source.itemsize <= 8:  # Only bits are moved.
        source = target = np.dtype(f"u{source.itemsize}")
    types = {"SOURCE": source} | ({} if target is None else {"TARGET": target})
    for dtype in types.values():
        if dtype not in NUMBERS:
            raise TypeError(
                f"Kernels compute only with bool, integers, float16, float32 and float64, and not "
                f"with {dtype}. Convert the data first."
            )
        if dtype == np.float64 and not profile.doubles:
            raise TypeError(
                f"{profile.name} cannot compute with float64. Convert the data to float32 on the "
                "host."
            )
    return {"LANES": 1} | {name: NUMBERS.index(dtype) for name, dtype in types.items()}


def row_grid(profile: Profile, cpu: bool, width: int, height: int, depth: int) -> tuple[Grid, Grid]:
    """The grid and work group that give each work item a row on a CPU, and a value on a GPU."""
    if cpu:
        return (min(width, 1), height, depth), (1, 1, 1)
    group = profile.pixel_group if height > 1 else (profile.group_limit, 1)
    return (width, height, depth), (*group, 1)


def _launch(
    recorder: Recorder,
    macros: dict[str, int],
    target: TensorRef,
    source: TensorRef,
    axes: list[Axis],
) -> None:
    axes, outer = axes[:_AXES], axes[_AXES:]
    shape, target_strides, source_strides = zip(*axes, strict=True)
    width, height, *rest = *shape, 1
    kernel = recorder.program("common/copy.cl", macros)["copy_strided"]
    group = recorder.profile.group_limit
    across = min(group, 1 << (width - 1).bit_length())
    down = min(group // across, 1 << (height - 1).bit_length())
    for index in itertools.product(*(range(length) for length, _, _ in outer)):
        skips = [sum(i * axis[n] for i, axis in zip(index, outer, strict=True)) for n in (1, 2)]
        recorder.launch(
            kernel,
            (width, height, math.prod(rest)),
            (across, down, 1),
            target=_Start(target, target.offset + skips[0], target_strides),
            source=_Start(source, source.offset + skips[1], source_strides),
            shape=(*shape, *[1] * (_AXES - len(shape))),
        )


def _merged_axes(target: Layout, source: Layout) -> list[Axis]:
    """The axes of a copy, finest first. The bytes of an element count as the first."""
    axes = zip(source.shape, target.strides, source.strides, strict=True)
    return merged(sorted(axes, key=_target_step), (source.dtype.itemsize, 1, 1))


def _target_step(axis: Axis) -> int:
    return abs(axis[1])


def merged(axes: Iterable[Axis], *first: Axis) -> list[Axis]:
    """Join each axis to the finer one before it where possible. The result is never empty."""
    found = list(first)
    for length, to, of in axes:
        if length == 1:
            continue
        if found and (to, of) == (found[-1][0] * found[-1][1], found[-1][0] * found[-1][2]):
            found[-1] = found[-1][0] * length, *found[-1][1:]
        else:
            found.append((length, to, of))
    return found or [(1, 0, 0)]
