"""Small steps between a model's output and a picture: its type, its range, its luma and alpha.

The tensors are ``[1, C, H, W]``, and no call blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.formulas import where
from clbridge.frames.colour import GRAY
from clbridge.frames.format import FrameFormat, pixels_of, roi_of
from clbridge.frames.geometry import ORIENTATIONS, Rectangle
from clbridge.opencl import queues
from clbridge.opencl.images import locate_in_images
from clbridge.opencl.operations import Operations, execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.plans.layout import DType
from clbridge.plans.planes import by_part, locate, slots_of
from clbridge.plans.programs import Kernel
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.plans.strided import NUMBERS, cast_macros
from clbridge.postprocess.checks import FLOAT32, FLOATS

#: Left, top, right and bottom.
Edges = tuple[float, float, float, float]


def _kernel(recorder: Recorder, name: str, dtype: DType = FLOAT32) -> Kernel:
    return recorder.program("postprocess/levels.cl", cast_macros(recorder.profile, dtype))[name]


def _each_pixel(recorder: Recorder, kernel: Kernel, like: TensorRef, **arguments: Any) -> None:
    _, channels, height, width = like.shape
    grid, group = (width, height, channels), (*recorder.profile.pixel_group, 1)
    recorder.launch(kernel, grid, group, width=width, height=height, **arguments)


def floats(on: Operations, x: Any) -> Any:
    """Return ``x`` as it is if the kernels read its type, and otherwise as float32."""
    return x if x.dtype in FLOATS else on.call(plan_floats, {"x": x}, stage="convert")["out"]


def plan_floats(recorder: Recorder, x: TensorRef | None = None) -> None:
    x = x or recorder.input("x")
    if x.dtype not in NUMBERS:
        raise TypeError(f"The output is {x.dtype}. Export the model with float32 outputs.")
    out = recorder.result("out", x.shape, FLOAT32)
    _each_pixel(recorder, _kernel(recorder, "to_floats", x.dtype), x, out=out, samples=x)


def stretched(on: Operations, x: Any) -> Any:
    """Map the lowest finite value of ``x`` to 0, and the highest to 1."""
    return on.call(plan_stretch, {"x": x}, stage="auto range")["out"]


def plan_stretch(recorder: Recorder) -> None:
    x = recorder.input("x")
    _, channels, height, width = x.shape
    columns: dict[str, Any] = {"ranges": recorder.scratch((width, 2), FLOAT32), "width": width}
    recorder.launch(
        _kernel(recorder, "column_ranges"),
        (width,),
        (recorder.profile.pixel_group[0],),
        height=height,
        channels=channels,
        picture=x,
        **columns,
    )
    recorder.launch(_kernel(recorder, "merge_ranges"), (1,), (1,), **columns)
    out = recorder.result("out", x.shape, FLOAT32)
    stretch = _kernel(recorder, "stretch")
    _each_pixel(recorder, stretch, x, out=out, picture=x, ranges=columns["ranges"])


def replace_luma(on: Operations, rgb: Any, luma: Any, black: float, white: float) -> None:
    """Give ``rgb``, which is dense float32 on 0..1, another luma."""
    on.call(plan_luma, {"rgb": rgb, "x": luma}, black, white, stage="luma")


def plan_luma(recorder: Recorder, black: float, white: float) -> None:
    luma = recorder.input("x")
    rgb = recorder.result("rgb", (1, 3, *luma.shape[2:]), FLOAT32)
    arguments = {"rgb": rgb, "luma": luma, "black": black, "white": white, "weights": GRAY}
    _each_pixel(recorder, _kernel(recorder, "replace_luma"), luma, **arguments)


def has_alpha(fmt: FrameFormat) -> bool:
    pixels = pixels_of(fmt)
    return pixels.model == "rgb" and pixels.components[0].step == 4 * pixels.sample_bytes


def read_alpha(
    queue: cl.CommandQueue, source: Any, fmt: FrameFormat, wait_for: queues.WaitFor
) -> Tensor:
    """The fourth channel of the frame's upright ``roi``, as float32."""
    return execute("alpha", queue, by_part("source", source), wait_for, _plan_read, fmt)["out"]


def _plan_read(recorder: Recorder, fmt: FrameFormat) -> None:
    slots, dtype = slots_of(recorder, "source"), np.dtype(pixels_of(fmt).sample)
    if images := locate_in_images(recorder, fmt, slots, "source"):
        dtype = np.dtype(images[0].sample)
        rows = recorder.scratch((fmt.height, 4 * fmt.width), dtype)
        recorder.copy_image(rows, images[0].image, images[0].origin, images[0].region)
        if fmt.bottom_up:
            pitch = rows.strides[0]
            rows = rows.view(rows.shape, (-pitch, dtype.itemsize), (fmt.height - 1) * pitch)
    else:
        (rows,) = locate(fmt, [recorder.tensor(slot) for slot in slots], "source")
    plan_alpha(recorder, rows, dtype, roi_of(fmt), ORIENTATIONS[fmt.orientation])


def plan_alpha(
    recorder: Recorder, rows: TensorRef, dtype: DType, roi: Rectangle, turn: Sequence[int]
) -> None:
    """``turn`` is the frame's entry in ``ORIENTATIONS``."""
    (left, top, width, height), (swapped, mirrored, flipped) = roi, turn
    pitch, step = rows.strides[0], 4 * dtype.itemsize
    start = (top + flipped * (height - 1)) * pitch + (left + mirrored * (width - 1)) * step
    down, across = (1 - 2 * flipped) * pitch, (1 - 2 * mirrored) * step
    shape = 1, 1, where(swapped, width, height), where(swapped, height, width)
    strides = 0, 0, where(swapped, across, down), where(swapped, down, across)
    plan_floats(recorder, rows.view(shape, strides, start + 3 * dtype.itemsize, dtype))


def write_alpha(frame: Tensor, fmt: FrameFormat, alpha: Tensor, shown: Edges) -> None:
    """Resize the ``shown`` part of ``alpha`` into the frame's fourth channel."""
    operands = {"out": frame, "alpha": alpha}
    execute("alpha", queue_of(alpha, "alpha"), operands, None, _plan_write, fmt, shown)


def _plan_write(recorder: Recorder, fmt: FrameFormat, shown: Edges) -> None:
    (rows,) = locate(fmt, [recorder.tensor("out")], "out")
    plan_write_alpha(recorder, rows, fmt, (fmt.width, fmt.height), shown)


def plan_write_alpha(
    recorder: Recorder, rows: TensorRef, fmt: FrameFormat, size: Sequence[int], shown: Edges
) -> None:
    alpha, scale = recorder.input("alpha"), np.subtract(shown[2:], shown[:2]) / size
    _each_pixel(
        recorder,
        _kernel(recorder, "write_alpha", np.dtype(pixels_of(fmt).sample)),
        alpha.view((1, 1, *size[::-1]), (0, 0, 0, 0)),
        frame=rows,
        pitch=rows.strides[0],
        alpha=alpha,
        affine=(*scale, *(shown[:2] + scale / 2 - 0.5)),
        last=(alpha.shape[3] - 1, alpha.shape[2] - 1),
    )
