"""Copying between two tensors of one shape on the device, whatever their strides."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from clbridge.plans.layout import KERNEL_UNREADABLE, Layout, layout_of
from clbridge.plans.plan import Plan
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef

_AXES = 8  # As in copy.cl.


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
    axes, outer = axes[:_AXES], axes[_AXES:]
    shape, target_strides, source_strides = zip(*axes, strict=True)
    width, height, *rest = *shape, 1
    kernel = recorder.program("common/copy.cl", {"WORD_BYTES": word})["copy_strided"]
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


def _merged_axes(target: Layout, source: Layout) -> list[tuple[int, int, int]]:
    """Return (length, target stride, source stride) per axis, smallest stride first.

    The bytes of an element count as an axis, and neighbouring axes are merged where possible.
    """
    axes = zip(source.shape, target.strides, source.strides, strict=True)
    merged = [(source.dtype.itemsize, 1, 1)]
    for length, to, of in sorted((a for a in axes if a[0] > 1), key=lambda a: abs(a[1])):
        inner, inner_to, inner_of = merged[-1]
        if (to, of) == (inner * inner_to, inner * inner_of):
            merged[-1] = (inner * length, inner_to, inner_of)
        else:
            merged.append((length, to, of))
    return merged
