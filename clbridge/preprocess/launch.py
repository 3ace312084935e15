"""Choosing the kernel for a plan, and launching it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of
from clbridge.frames.taps import Taps
from clbridge.opencl import programs
from clbridge.opencl.memory import Wait, check_size, constant
from clbridge.opencl.queues import QueueInfo
from clbridge.preprocess import tables
from clbridge.preprocess.macros import FILES, Macros, macros_for, sources_of
from clbridge.preprocess.plan import Plan, plan
from clbridge.preprocess.spec import PreprocessSpec, tensor_shape
from clbridge.preprocess.tables import LANES

SIGNATURE = "ppl" + 3 * "pll"  # PLAN_PARAMETERS in plan.cl.

_WINDOW = 32  # Bytes, as in gather.cl.
_LINE = 1024  # Pixels; as floats they stay in a CPU's first-level cache.
_MAX_UNROLLED = 4


class Launch:
    """A plan, on the device, with the kernel that suits it."""

    def __init__(
        self, info: QueueInfo, spec: PreprocessSpec, cpu: bool, fmt: FrameFormat, source: Macros
    ) -> None:
        self.tensor_size = spec.geometry(fmt).tensor_size
        check_size(
            info, math.prod(tensor_shape(spec, 1, self.tensor_size)) * np.dtype(spec.dtype).itemsize
        )
        resolved = plan(spec, fmt)
        self._table = constant(info.context, tables.pack(resolved, fmt))
        self._extra: tuple[int, ...] = ()
        self._grid: tuple[int, ...]
        self._group: tuple[int, ...]

        x = tables.padded(resolved.x)
        cpu = cpu and not source and shortest_row(fmt) >= 4
        macros = macros_for(pixels_of(fmt), spec, source) | {"LANES": LANES if cpu else 1}
        if cpu and (run := _separable_run(resolved, x, fmt)):
            file, self._extra = "separable.cl", (run,)
            macros |= {"LINE": _LINE, "WINDOWS": _windows(fmt, np.arange(2), LANES // 2)}
        else:
            file = "resample.cl"
            macros["TAPS_X"] = x.count if x.count <= _MAX_UNROLLED else 0
            macros["TAPS_Y"] = x.count if resolved.y.count == x.count <= 2 else 0
            macros["TILED"] = cpu and resolved.transposed
            macros["WINDOWS"] = _windows(fmt, *_spans(x, LANES // 2)) if cpu else 0
        program = programs.program(info, (*FILES, file), macros)
        self._kernel = program.kernel("preprocess", SIGNATURE + "i" * len(self._extra))
        if cpu:
            self._grid, self._group = (
                (band_count(info, len(resolved.y.start), resolved.transposed),),
                (1,),
            )
        else:
            self._grid, self._group = self._kernel.tiles(*self.tensor_size)

    def __call__(
        self, queue: cl.CommandQueue, out: Any, offset: int, frame: list[Any], wait: Wait
    ) -> cl.Event:
        return self._kernel(
            queue, self._grid, self._group, self._table, out, offset, *frame, *self._extra,
            wait_for=wait,
        )  # fmt: skip


def band_count(info: QueueInfo, rows: int, transposed: bool) -> int:
    """Enough bands to balance the cores. A transposed band must fill whole cache lines."""
    return max(1, min(rows // (32 if transposed else 4), 16 * info.compute_units))


def shortest_row(fmt: FrameFormat) -> int:
    """The bytes in a row of the narrowest source, as read_unit in frame_read.cl counts them."""
    return min(
        ((fmt.width - 1) >> s.sub_x) * s.step + min(s.step, 4) for s in sources_of(pixels_of(fmt))
    )


def _spans(x: Taps, run: int) -> tuple[np.ndarray, np.ndarray]:
    """The first source column of each ``run`` results, and how many they reach."""
    begin = np.arange(0, len(x.start), run)
    a, b = x.start[begin], x.start[np.minimum(begin + run, len(x.start)) - 1]
    return np.minimum(a, b), np.abs(a - b) + x.count


def _windows(fmt: FrameFormat, first: np.ndarray, span: np.ndarray | int) -> int:
    """How many windows gather() needs for these runs of columns, or 0 if two will not do."""
    reach = max(
        int((((first + span - 1) >> s.sub_x) - (first >> s.sub_x)).max()) * s.step + min(s.step, 4)
        for s in sources_of(pixels_of(fmt))
    )
    windows = -(-reach // _WINDOW)
    return windows if windows <= 2 and windows * _WINDOW <= shortest_row(fmt) else 0


def _separable_run(resolved: Plan, x: Taps, fmt: FrameFormat) -> int:
    """How many results share a line in separable.cl, or 0 if the direct kernel is the better."""
    _, span = _spans(x, LANES)
    # Packed RGB is blended with no decoding, which pays sooner unless most pixels are skipped.
    packed = pixels_of(fmt).model == "rgb" and pixels_of(fmt).planes == 1
    dense = x.count * resolved.y.count >= 9 and span.max() <= 2 * LANES * x.count
    if x.count <= _MAX_UNROLLED and not (packed and dense):
        return 0
    run = max((_LINE - x.count) // max(int(span.max()) - x.count + 1, 1), 1) * LANES
    while run and _spans(x, run)[1].max() > _LINE:
        run -= LANES
    return run
