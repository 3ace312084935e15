"""Planning the launch that cuts a batch of tiles out of a frame or a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from clbridge.frames.format import FrameFormat, roi_of
from clbridge.frames.geometry import ORIENTATIONS
from clbridge.frames.tensor_format import TensorFormat, tensor_shape
from clbridge.integers import ceil_div
from clbridge.plans import cache
from clbridge.plans.commands import Constant
from clbridge.plans.layout import DType, Shape, check_disjoint
from clbridge.plans.recorder import Recorder
from clbridge.plans.strided import cast_macros, row_grid
from clbridge.preprocess.plan import colour_transform
from clbridge.preprocess.resize import LANES, header, macros_for, run_length, shortest_row
from clbridge.preprocess.sources import frame_arguments

_BAND = 16


def plan_tiles(recorder: Recorder, spec: TensorFormat, cpu: bool, fmt: FrameFormat) -> None:
    """Fills "tiles" from "source", at "corners". The frame must not overlap "out"."""
    frame, source = frame_arguments(recorder, fmt, "source", cpu)
    cpu_shape = cpu and not source and shortest_row(fmt) >= 4
    run = 1 if cpu else run_length(spec, spec.width)
    macros = macros_for(fmt, spec, source) | {"LANES": LANES if cpu_shape else 1}
    if run > 1:
        macros |= {"RUN": run, "TRANSPOSED": ORIENTATIONS[fmt.orientation][0]}
    launch_tiles(recorder, spec, macros, tile_table(spec, fmt), frame)
    _check_out(recorder)


def plan_tensor_tiles(recorder: Recorder, tile: Shape, dtype: DType, cpu: bool) -> None:
    """As ``plan_tiles``, for a "source" that is [N, C, *axes]. The tiles have ``dtype``."""
    source, corners = recorder.input("source"), recorder.input("corners")
    n, channels, missing = corners.shape[0], source.shape[1], 3 - len(tile)
    width, height, depth = *tile[::-1], *[1] * missing
    macros = cast_macros(recorder.profile, source.dtype, dtype) | {"CPU": cpu}
    recorder.launch(
        recorder.program("preprocess/tensor_tiles.cl", macros)["cut_tiles"],
        *row_grid(recorder.profile, cpu, width, height, n * channels * depth),
        out=recorder.result("tiles", (n, channels, *tile), dtype),
        tile=(width, height, depth, channels),
        source=source,
        size=(*source.shape[:1:-1], *[1] * missing),
        strides=(*source.strides[:1:-1], *[0] * missing, source.strides[1]),
        item_stride=source.strides[0],
        corners=corners,
    )
    _check_out(recorder)


def _check_out(recorder: Recorder) -> None:
    if "out" in recorder.operands:  # Later tiles would read the results of earlier ones.
        reads = [(ref.slot, ref.layout) for ref in recorder.reads]
        check_disjoint([("out", recorder.tensor("out").layout)], reads)


def launch_tiles(
    recorder: Recorder,
    spec: TensorFormat,
    macros: dict[str, int],
    table: Any,
    frame: dict[str, Any],
) -> None:
    corners, size = recorder.input("corners"), (spec.width, spec.height)
    n, cpu, run = corners.shape[0], macros["LANES"] > 1, macros.get("RUN", 1)
    tiles = recorder.result("tiles", tensor_shape(spec, n, size), np.dtype(spec.dtype))
    kernel = recorder.program("preprocess/tiles.cl", macros)["cut_tiles"]
    grid, group = (
        ((ceil_div(max(size), _BAND), 1, n), (1, 1, 1))
        if cpu
        else ((spec.width // run, spec.height, n), (*recorder.profile.pixel_group, 1))
    )
    recorder.launch(kernel, grid, group, table=table, out=tiles, corners=corners, **frame)


@cache.shared
def tile_table(spec: TensorFormat, fmt: FrameFormat) -> Constant:
    """The tile_plan of tiles.cl."""
    transposed, *backwards = ORIENTATIONS[fmt.orientation]
    sizes = [fmt.width, spec.width, spec.height, transposed, *roi_of(fmt)]
    return Constant(header(sizes, colour_transform(spec, fmt), [*backwards]))
