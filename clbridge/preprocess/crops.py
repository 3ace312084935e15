"""Launching the kernel that cuts many boxes out of one frame."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of, roi_of
from clbridge.frames.geometry import ORIENTATIONS
from clbridge.opencl import programs
from clbridge.opencl.layout import check_readable
from clbridge.opencl.memory import Wait, constant
from clbridge.opencl.queues import QueueInfo, info_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import as_tensor
from clbridge.preprocess import tables
from clbridge.preprocess.fitting import uncropped_size
from clbridge.preprocess.launch import SIGNATURE, shortest_row
from clbridge.preprocess.macros import FILES, Macros, macros_for
from clbridge.preprocess.plan import tone_of
from clbridge.preprocess.spec import PreprocessSpec

_BOX_KINDS = tuple(map(np.dtype, ("float32", "float16", "int32")))  # As in lanes.cl.
_BAND = 32


def read_boxes(queue: cl.CommandQueue, boxes: Any, count: Any) -> list[Tensor]:
    """The boxes, and the count if there is one, as checked tensors."""
    found = {"boxes": as_tensor(queue, boxes, "boxes")}
    shape, dtype = found["boxes"].shape, found["boxes"].dtype
    if dtype not in _BOX_KINDS:
        raise TypeError(
            f"boxes must be float32, float16 or int32, got {dtype}. "
            "For a bare buffer, use clbridge.wrap(queue, buffer, (n, 4), 'float32')."
        )
    if len(shape) < 2 or shape[-1] != 4 or shape[:-2] not in ((), (1,)):
        raise ValueError(f"boxes must be corners of shape [N, 4] or [1, N, 4], got {shape}")
    if count is not None:
        found["count"] = number = as_tensor(queue, count, "count", (1,), np.dtype(np.int32))
        if number.size != 1 or number.dtype != np.int32:
            raise ValueError(f"count must be one int32, got {number.dtype}{list(number.shape)}")
    for label, tensor in found.items():
        check_readable(label, tensor._layout, info_of(queue).context_handle)
    return list(found.values())


class CropLaunch:
    def __init__(
        self, info: QueueInfo, spec: PreprocessSpec, cpu: bool, fmt: FrameFormat, source: Macros
    ) -> None:
        transposed, *backwards = ORIENTATIONS[fmt.orientation]
        fit = ("stretch", "letterbox", "crop").index(spec.fit)
        align = ("center", "center-floor", "top-left").index(spec.align)
        self._table = constant(
            info.context,
            tables.header(
                [fmt.width, spec.width, spec.height, transposed, *roi_of(fmt)],
                tone_of(spec, fmt),
                [*backwards, fit, align, *uncropped_size(spec)],
            ),
        )
        cpu = cpu and not source and shortest_row(fmt) >= 4
        macros = macros_for(pixels_of(fmt), spec, source) | {
            "LANES": tables.LANES if cpu else 1,
            "FILTER": ("nearest", "linear", "cubic", "area").index(spec.interpolation),
            "ANTIALIAS": spec.antialias,
            "BAND": _BAND,
        }
        program = programs.program(info, (*FILES, "crops.cl"), macros)
        self._kernel = program.kernel("crops", SIGNATURE + "plllipl")
        self._grid, self._group = self._kernel.tiles(spec.width, spec.height)
        if cpu:
            self._grid, self._group = (-(-max(spec.width, spec.height) // _BAND), 1), (1, 1)

    def __call__(
        self,
        queue: cl.CommandQueue,
        out: Tensor,
        operands: list[Tensor],
        frame: list[Any],
        wait: Wait,
    ) -> cl.Event:
        boxes, count = operands[0], operands[-1]
        return self._kernel(
            queue, (*self._grid, len(out)), (*self._group, 1),
            self._table, out.base_data, out.offset, *frame,
            boxes.base_data, boxes.offset, *boxes.strides[-2:], _BOX_KINDS.index(boxes.dtype),
            count.base_data, count.offset if len(operands) > 1 else -1, wait_for=wait,
        )  # fmt: skip
