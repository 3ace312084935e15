"""Copying between two tensors of one shape on the device, whatever their strides."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.opencl import programs
from clbridge.opencl.layout import KERNEL_UNREADABLE, Layout, Memory, check_kernel_access
from clbridge.opencl.memory import Wait, scratch
from clbridge.opencl.queues import QueueInfo, after_queue

_AXES = 8  # As in copy.cl.


def _merged_axes(target: Layout, source: Layout) -> list[tuple[int, int, int]]:
    """(length, target stride, source stride), finest first; an element's bytes are one axis."""
    axes = zip(source.shape, target.strides, source.strides, strict=True)
    merged = [(source.dtype.itemsize, 1, 1)]
    for length, to, of in sorted((a for a in axes if a[0] > 1), key=lambda a: abs(a[1])):
        inner, inner_to, inner_of = merged[-1]
        if (to, of) == (inner * inner_to, inner * inner_of):
            merged[-1] = (inner * length, inner_to, inner_of)
        else:
            merged.append((length, to, of))
    return merged


class StridedCopy:
    """A copy between two layouts, planned once and launched on any memory that has them."""

    def __init__(self, info: QueueInfo, label: str, target: Layout, source: Layout) -> None:
        self._offsets = target.offset, source.offset
        (run, _, _), *axes = _merged_axes(target, source)
        self._nbytes = run
        self._kernel: programs.Kernel | None = None
        self._relayed: tuple[int, int] | None = None
        self.copied_bytes = source.nbytes
        # Oclgrind and some drivers take a copy within one buffer for an overlap.
        if not (
            axes or target.storage.svm or source.storage.svm or target.storage is source.storage
        ):
            return
        check_kernel_access(label, target, write=True)
        if source.storage.flags & KERNEL_UNREADABLE:
            # A kernel may not read a WRITE_ONLY buffer, but it may read a copy of its bytes.
            start = source.start // 16 * 16
            self._relayed = start, source.stop - start
            self.copied_bytes += source.stop - start

        # Each work item moves the widest word that every address is a multiple of.
        starts = (start for t in (target, source) for start in (t.storage.origin, t.offset))
        word = math.gcd(16, run, *starts, *(stride for axis in axes for stride in axis[1:]))
        if run > word or not axes:
            axes.insert(0, (run // word, word, word))
        axes, self._outer = axes[:_AXES], axes[_AXES:]
        axes += [(1, 0, 0)] * (_AXES - len(axes))
        self._vectors = [np.array(column, np.int64) for column in zip(*axes, strict=True)]
        self._kernel = programs.program(info, ("copy.cl",), {"WORD_BYTES": word}).kernel(
            "copy_strided", "plplvvv"
        )
        width, height, *rest = (length for length, _, _ in axes)
        across = min(self._kernel.group, 1 << (width - 1).bit_length())
        down = min(self._kernel.group // across, 1 << (height - 1).bit_length())
        self._group = across, down, 1
        self._grid = (
            programs.round_up(width, across),
            programs.round_up(height, down),
            math.prod(rest),
        )

    def __call__(
        self, queue: cl.CommandQueue, target: Memory, source: Memory, wait: Wait
    ) -> cl.Event:
        to, of = self._offsets
        if self._kernel is None:
            return _copy_bytes(queue, target, to, source, of, self._nbytes, wait)
        if self._relayed is None:
            return self._launch(queue, target, to, source, of, wait)
        start, size = self._relayed
        with scratch(queue, "relay", size) as relay:
            copied = _copy_bytes(
                queue, relay, 0, source, start, size, after_queue(queue, wait or [])
            )
            return self._launch(queue, target, to, relay, of - start, [copied])

    def _launch(
        self, queue: cl.CommandQueue, target: Memory, to: int, source: Memory, of: int, wait: Wait
    ) -> cl.Event:
        assert self._kernel is not None
        for index in itertools.product(*(range(length) for length, _, _ in self._outer)):
            event = self._kernel(
                queue, self._grid, self._group,
                target, to + sum(i * axis[1] for i, axis in zip(index, self._outer, strict=True)),
                source, of + sum(i * axis[2] for i, axis in zip(index, self._outer, strict=True)),
                *self._vectors, wait_for=wait,
            )  # fmt: skip
            wait = [event]
        return event


def _copy_bytes(
    queue: cl.CommandQueue, target: Any, to: int, source: Any, of: int, size: int, wait: Wait
) -> cl.Event:
    event: cl.Event = cl.enqueue_copy(
        queue, target, source, dst_offset=to, src_offset=of, byte_count=size, wait_for=wait
    )
    return event
