"""Small steps between a model's output and a picture: its type, its range, its luma and alpha.

The tensors are ``[1, C, H, W]``, and no call blocks.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.frames.colour import GRAY
from clbridge.frames.format import FrameFormat, pixels_of, roi_of
from clbridge.frames.geometry import ORIENTATIONS
from clbridge.opencl import queues
from clbridge.opencl.images import locate_in_images
from clbridge.opencl.operations import execute
from clbridge.opencl.tensor import Tensor
from clbridge.plans.layout import DType, layout_of
from clbridge.plans.planes import by_part, locate, slots_of
from clbridge.plans.programs import Kernel
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.postprocess.checks import FLOAT32, FLOATS, queue_of, readable

#: Left, top, right and bottom.
Edges = tuple[float, float, float, float]


def _kernel(recorder: Recorder, name: str, dtype: DType = FLOAT32) -> Kernel:
    kind = {"BYTES": dtype.itemsize, "FLOATING": dtype.kind == "f", "SIGNED": dtype.kind == "i"}
    return recorder.program("postprocess/levels.cl", {"LANES": 1, **kind})[name]


def _each_pixel(recorder: Recorder, kernel: Kernel, like: TensorRef, **arguments: Any) -> None:
    _, channels, height, width = like.shape
    grid, group = (width, height, channels), (*recorder.profile.pixel_group, 1)
    recorder.launch(kernel, grid, group, width=width, height=height, **arguments)


def floats(x: Tensor) -> Tensor:
    """Return ``x`` as it is if the kernels read its type, and otherwise as float32."""
    if x.dtype in FLOATS:
        return x
    if x.dtype.kind not in "biuf":
        raise TypeError(f"The output is {x.dtype}. Export the model with float32 outputs.")
    return execute("convert", queue_of(x, "x"), {"x": x}, None, _plan_floats)["out"]


def _plan_floats(recorder: Recorder, x: TensorRef | None = None) -> None:
    x = x or recorder.input("x")
    out = recorder.result("out", x.shape, FLOAT32)
    _each_pixel(recorder, _kernel(recorder, "to_floats", x.dtype), x, out=out, samples=x)


def stretched(x: Tensor) -> Tensor:
    """Map the lowest finite value of ``x`` to 0, and the highest to 1."""
    return execute("auto range", queue_of(x, "x"), {"x": x}, None, _plan_stretch)["out"]


def _plan_stretch(recorder: Recorder) -> None:
    x = readable(recorder, "x", (1, "C", "H", "W"))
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


def replace_luma(rgb: Tensor, luma: Tensor, black: float, white: float) -> None:
    """Give ``rgb``, which is dense float32 on 0..1, another luma."""
    execute("luma", queue_of(rgb, "rgb"), {"rgb": rgb, "x": luma}, None, _plan_luma, black, white)


def _plan_luma(recorder: Recorder, black: float, white: float) -> None:
    luma = readable(recorder, "x", (1, 1, "H", "W"))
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
            rows = _mirrored(rows, 0)
    else:
        (rows,) = locate(fmt, [recorder.tensor(slot) for slot in slots], "source")
    left, top, width, height = roi_of(fmt)
    pitch, step = rows.strides[0], 4 * dtype.itemsize
    start = rows.offset + top * pitch + left * step + 3 * dtype.itemsize
    shape, strides = (1, 1, height, width), (0, 0, pitch, step)
    alpha = TensorRef(rows.slot, layout_of(rows.layout.storage, start, shape, strides, dtype))
    swapped, *backwards = ORIENTATIONS[fmt.orientation]
    for axis, mirrored in zip((3, 2), backwards, strict=True):
        alpha = _mirrored(alpha, axis) if mirrored else alpha
    _plan_floats(recorder, alpha.transpose(0, 1, 3, 2) if swapped else alpha)


def _mirrored(x: TensorRef, axis: int) -> TensorRef:
    strides = tuple(-stride if n == axis else stride for n, stride in enumerate(x.strides))
    return x.view(x.shape, strides, (x.shape[axis] - 1) * x.strides[axis])


def write_alpha(frame: Tensor, fmt: FrameFormat, alpha: Tensor, shown: Edges) -> None:
    """Resize the ``shown`` part of ``alpha`` into the frame's fourth channel."""
    operands = {"out": frame, "alpha": alpha}
    execute("alpha", queue_of(alpha, "alpha"), operands, None, _plan_write, fmt, shown)


def _plan_write(recorder: Recorder, fmt: FrameFormat, shown: Edges) -> None:
    (rows,), alpha = locate(fmt, [recorder.tensor("out")], "out"), recorder.input("alpha")
    scale = np.subtract(shown[2:], shown[:2]) / (fmt.width, fmt.height)
    _each_pixel(
        recorder,
        _kernel(recorder, "write_alpha", np.dtype(pixels_of(fmt).sample)),
        alpha.view((1, 1, fmt.height, fmt.width), (0, 0, 0, 0)),
        frame=rows,
        pitch=rows.strides[0],
        alpha=alpha,
        affine=(*scale, *(shown[:2] + scale / 2 - 0.5)),
        last=(alpha.shape[3] - 1, alpha.shape[2] - 1),
    )
