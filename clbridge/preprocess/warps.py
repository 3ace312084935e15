"""Planning the launches that cut many warps out of one frame."""

from __future__ import annotations

from typing import Any

import numpy as np

from clbridge.frames.colour import to_rgb
from clbridge.frames.format import FrameFormat, chroma_site, pixels_of, roi_of
from clbridge.frames.taps import as_words
from clbridge.frames.tensor_format import TensorFormat, tensor_shape
from clbridge.integers import ceil_div
from clbridge.plans import cache
from clbridge.plans.commands import Constant
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import KINDS, TensorRef
from clbridge.preprocess.crops import count_of
from clbridge.preprocess.plan import colour_transform
from clbridge.preprocess.resize import LANES, header, macros_for, shortest_row
from clbridge.preprocess.sources import frame_arguments

_BAND = 32
_INVERSE_WORDS = 11  # As in warp_inverse.cl.
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_WORK_PER_TAP = 40  # Operations.


def plan_warps(recorder: Recorder, spec: TensorFormat, cpu: bool, fmt: FrameFormat) -> None:
    _check_spec(spec)
    frame, source = frame_arguments(recorder, fmt, "source", cpu)
    matrices = _matrices(recorder)
    given: dict[str, Any] = {"matrices": matrices, "count": count_of(recorder)}
    (n, rows, _), size = matrices.shape, (spec.width, spec.height)
    out = recorder.result("out", tensor_shape(spec, n, size), np.dtype(spec.dtype))

    # The CPU's kernel loads whole words, and finds them with 32-bit offsets. It repeats chroma.
    span = max(abs(frame[f"source{n}"].pitch) for n in range(3)) * fmt.height
    cpu = cpu and not chroma_site(fmt)
    cpu = cpu and not source and shortest_row(fmt) >= 4 and span < 2**31
    taps = _TAPS[spec.interpolation]
    macros = macros_for(fmt, spec, source) | {"LANES": LANES if cpu else 1, "TAPS": taps}
    table = _table(spec, fmt, rows)
    if cpu:
        kernel = recorder.program("preprocess/warps_cpu.cl", macros)["warps"]
        grid = ceil_div(spec.height, _BAND), 1, n
        recorder.launch(kernel, grid, (1, 1, 1), table=table, out=out, **given, **frame)
        return
    program = recorder.program("preprocess/warps_gpu.cl", macros)
    invert, warp = program["invert_warps"], program["warps"]
    found: dict[str, Any] = {
        "table": table,
        "inverses": recorder.scratch((n, _INVERSE_WORDS), np.int32),
    }
    recorder.launch(invert, (n,), (recorder.profile.group_limit,), total=n, **given, **found)
    recorder.launch(
        warp,
        (*size, n),
        (*recorder.profile.pixel_group, 1),
        work=_WORK_PER_TAP * taps**2,
        out=out,
        **found,
        **frame,
    )


def _check_spec(spec: TensorFormat) -> None:
    if spec.fit != "stretch" or spec.crop_fraction != 1:
        field = f"fit={spec.fit!r}" if spec.fit != "stretch" else "crop_fraction"
        raise ValueError(
            f"A warp's matrix says where the picture goes, so leave {field} out of its spec. "
            "Scale and shift the matrices or the template instead."
        )
    if spec.antialias or spec.interpolation not in _TAPS:
        field = "antialias=True" if spec.antialias else f"interpolation={spec.interpolation!r}"
        raise ValueError(
            f"Warps do not support {field}, because their filter does not widen when the picture "
            "shrinks. Use 'nearest', 'linear' or 'cubic' without antialias. For upright boxes, use "
            "crops instead."
        )


def _matrices(recorder: Recorder) -> TensorRef:
    """Check the matrices, and return them as ``[N, 2 or 3, 3]`` without any batch axis."""
    matrices = recorder.input("matrices")
    shape = matrices.shape
    if matrices.dtype not in KINDS:
        raise TypeError(
            f"matrices must be float32, float16 or int32, got {matrices.dtype}. Convert them with "
            "astype('float32'). For a plain buffer, use clbridge.wrap(queue, buffer, (n, 3, 3), "
            "'float32')."
        )
    if len(shape) not in (3, 4) or shape[-2:] not in ((2, 3), (3, 3)):
        raise ValueError(
            f"matrices must have shape [N, 2, 3] or [N, 3, 3], got {list(shape)}. "
            "For a single matrix, pass matrix[None]."
        )
    if shape[:-3] not in ((), (1,)):
        raise ValueError(
            f"matrices has shape {list(shape)}, which is for {shape[0]} frames, but a call warps "
            "only one frame. For frame i, pass matrices[i] and count[i : i + 1]."
        )
    return matrices.view(shape[-3:], matrices.strides[-3:])


@cache.shared
def _table(spec: TensorFormat, fmt: FrameFormat, rows: int) -> Constant:
    """The warp_plan of warps.cl."""
    colours, (left, top, width, height) = colour_transform(spec, fmt), roi_of(fmt)
    bounds = left, top, left + width - 1, top + height - 1
    sizes = [fmt.width, spec.width, spec.height, rows, *bounds]
    outside = np.broadcast_to(spec.pad, 3)[:: -1 if spec.channels == "bgr" else 1]
    # Only YUV is on 0..255 while it is filtered. The rest stays in the frame's own samples.
    level = 1.0 if pixels_of(fmt).model == "yuv" else to_rgb(fmt)[0, 0]
    return Constant(header(sizes, colours, as_words(outside / level).tolist()))
