"""Planning the launches that cut many boxes out of one frame."""

from __future__ import annotations

from typing import Any

import numpy as np

from clbridge.frames.format import FrameFormat, roi_of
from clbridge.frames.geometry import ORIENTATIONS
from clbridge.frames.tensor_format import TensorFormat, tensor_shape, uncropped_size
from clbridge.integers import ceil_div
from clbridge.plans import cache
from clbridge.plans.commands import Constant
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ABSENT, KINDS
from clbridge.preprocess.plan import colour_transform
from clbridge.preprocess.resize import LANES, header, macros_for, shortest_row
from clbridge.preprocess.sources import Macros, frame_arguments

_BAND = 32
PLACEMENT_WORDS = 22  # As in crops_gpu.cl.


def plan_crops(recorder: Recorder, spec: TensorFormat, cpu: bool, fmt: FrameFormat) -> None:
    frame, source = frame_arguments(recorder, fmt, "source", cpu)
    boxes = recorder.input("boxes")
    if boxes.dtype not in KINDS:
        raise TypeError(
            f"boxes must be float32, float16 or int32, got {boxes.dtype}. For a plain buffer, use "
            "clbridge.wrap(queue, buffer, (n, 4), 'float32')."
        )
    if len(boxes.shape) < 2 or boxes.shape[-1] != 4 or boxes.shape[:-2] not in ((), (1,)):
        raise ValueError(f"boxes must be corners of shape [N, 4] or [1, N, 4], got {boxes.shape}")
    count = count_of(recorder)
    n, size = boxes.shape[-2], (spec.width, spec.height)
    out = recorder.result("out", tensor_shape(spec, n, size), np.dtype(spec.dtype))

    cpu = cpu and not source and shortest_row(fmt) >= 4
    macros = crop_macros(fmt, spec, source, cpu) | {"ON_CPU": recorder.profile.cpu}
    table = crop_table(spec, fmt)
    given: dict[str, Any] = {
        "boxes": boxes.view(boxes.shape[-2:], boxes.strides[-2:]),
        "count": count,
    }
    if cpu:
        macros["BAND"] = _BAND
        kernel = recorder.program("preprocess/crops_cpu.cl", macros)["crops"]
        grid = ceil_div(max(size), _BAND), 1, n
        recorder.launch(kernel, grid, (1, 1, 1), table=table, out=out, **given, **frame)
        return
    program = recorder.program("preprocess/crops_gpu.cl", macros)
    place, crop = program["place_crops"], program["crops"]
    found: dict[str, Any] = {
        "table": table,
        "placements": recorder.scratch((n, PLACEMENT_WORDS), np.int32),
        "lines": recorder.scratch((n, sum(size), 2), np.int32),
    }
    group = recorder.profile.group_limit
    recorder.launch(place, (group, n), (group, 1), **given, **found)
    recorder.launch(crop, (*size, n), (*recorder.profile.pixel_group, 1), out=out, **found, **frame)


def crop_macros(fmt: FrameFormat, spec: TensorFormat, source: Macros, cpu: bool) -> dict[str, int]:
    return macros_for(fmt, spec, source) | {
        "LANES": LANES if cpu else 1,
        "FILTER": ("nearest", "linear", "cubic", "area").index(spec.interpolation),
        "ANTIALIAS": spec.antialias,
    }


def count_of(recorder: Recorder) -> Any:
    """Return the operand "count" in the form that a kernel's VIEW parameter takes."""
    if "count" not in recorder.operands:
        return ABSENT
    count = recorder.input("count", (1,), np.dtype(np.int32))
    if count.layout.nbytes != 4 or count.dtype != np.int32:
        raise ValueError(
            f"count must be one int32, got {count.dtype}{list(count.shape)}. "
            "For frame i of a batch, pass count[i : i + 1]."
        )
    return count.view((), ())


@cache.shared
def crop_table(spec: TensorFormat, fmt: FrameFormat) -> Constant:
    """The crop_plan of crops.cl."""
    transposed, *backwards = ORIENTATIONS[fmt.orientation]
    fit = ("stretch", "letterbox", "crop").index(spec.fit)
    align = ("center", "center-floor", "top-left").index(spec.align)
    sizes = [fmt.width, spec.width, spec.height, transposed, *roi_of(fmt)]
    rest = [*backwards, fit, align, *uncropped_size(spec)]
    return Constant(header(sizes, colour_transform(spec, fmt), rest))
