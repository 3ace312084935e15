"""From a model's picture to a frame, in the caller's own buffer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from clbridge.frames.format import FrameFormat, natural_shape, pixels_of, planes_of
from clbridge.frames.pixel_formats import PIXEL_FORMATS, PixelFormat
from clbridge.opencl import programs, queues
from clbridge.opencl.layout import Layout, check_disjoint, check_kernel_access
from clbridge.opencl.planes import locate
from clbridge.opencl.tensor import Tensor, dependencies, empty, record
from clbridge.opencl.wrapping import Source, as_tensor
from clbridge.postprocess import pictures
from clbridge.postprocess.frame_plan import frame_plan
from clbridge.postprocess.operands import permuted, queue_of, readable, view

if TYPE_CHECKING:
    from clbridge.preprocess.spec import PreprocessSpec

_SIGNATURE = "ppvi" + 3 * "plli"


def to_frame(
    x: Array,
    fmt: FrameFormat,
    spec: PreprocessSpec | None = None,
    *,
    out: Source | Sequence[Source] | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Write the picture ``x`` as frames of format ``fmt``, undoing what ``spec`` does.

    That is its normalisation, channel order, layout and fit; ``x`` may be at another resolution
    than the spec. With no spec, ``x`` is NCHW grey or RGB on 0..1, and is stretched linearly. Only
    the pixels that ``x`` covers are written, and never the padding of a row.

    ``out`` is the frame's memory, or a tuple of its planes; for a batch, a tensor with a frame for
    each item of its first axis. It is returned as a tensor, or its first plane is. Without it the
    result is new memory, batch first. The call does not block.

    >>> cb.to_frame(output, cb.FrameFormat("bgra", 1920, 1080, pitch=8192), spec, out=buffer)
    """
    queue = queue_of(x, "x")
    info = queues.info_of(queue)
    cpu = info.cpu_shaped(kernels)
    _check_format(fmt)
    if spec is not None and not hasattr(spec, "geometry"):
        raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
    try:
        picture = _picture(queue, x, spec)
        plan = frame_plan(info.context, spec, fmt, picture._layout)
        whole, frames = _targets(queue, out, fmt, len(picture))
        places = [
            _places(fmt, tuple(p._layout for p in parts), picture._layout, info.context_handle)
            for parts in frames
        ]
        macros = {"LANES": 16 if cpu else 1, **plan.macros}
        macros["WINDOWS"] *= cpu
        kernel = programs.program(info, (*pictures.FILES, "to_frame.cl"), macros).kernel(
            "to_frame", _SIGNATURE
        )

        operands = [picture, *whole]
        wait = after = dependencies(queue, operands, wait_for)
        if out is None and frames and not plan.covers_all:
            after = _blacken(queue, whole[0], fmt, after)
        source = view(pictures.as_stored(picture, plan.geometry))
        for image, (parts, components) in enumerate(zip(frames, places, strict=True)):
            targets = [
                item for part, *place in components for item in (parts[part].base_data, *place)
            ]
            grid = pictures.grid(kernel, cpu, *plan.blocks)
            after = [kernel(queue, *grid, plan.table, *source, image, *targets, wait_for=after)]
        if frames:
            record(queue, after[0], wait, operands)
    except cl.Error as error:
        raise queues.driver_error("writing a frame", error) from error
    return whole[0]


def _blacken(
    queue: cl.CommandQueue, frames: Tensor, fmt: FrameFormat, wait: list[cl.Event]
) -> list[cl.Event]:
    fills = [(16 * (fmt.range == "limited"), 0, frames.nbytes)]
    if pixels_of(fmt).model == "yuv":
        starts, chroma = range(0, frames.nbytes, fmt.nbytes), planes_of(fmt)[1:]
        fills += [(128, s + p.offset, p.stop - p.offset) for s in starts for p in chroma]
    memory: Any = frames.base_data
    for level, offset, size in fills:
        wait = [
            cl.enqueue_fill_buffer(queue, memory, np.array([level], np.uint8), offset, size, wait)
        ]
    return wait


def _writable(pixels: PixelFormat) -> bool:
    return pixels.sample == "uint8" and all(c.sub_x == c.sub_y for c in pixels.components)


def _check_format(fmt: Any) -> None:
    if not isinstance(fmt, FrameFormat):
        raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
    if not _writable(pixels_of(fmt)):
        names = ", ".join(name for name, pixels in PIXEL_FORMATS.items() if _writable(pixels))
        raise ValueError(f"to_frame cannot write {fmt.name}. It writes {names}.")


def _picture(queue: cl.CommandQueue, x: Any, spec: PreprocessSpec | None) -> Tensor:
    """``x`` as ``[B, C, H, W]``."""
    channels: int | str = "C" if spec is None else 1 if spec.channels == "gray" else 3
    if spec is not None and spec.layout == "nhwc":
        picture = permuted(readable(queue, x, "x", ("B", "H", "W", channels)), 0, 3, 1, 2)
    else:
        picture = readable(queue, x, "x", ("B", channels, "H", "W"))
    if picture.shape[1] not in (1, 3) or 0 in picture.shape[2:]:
        raise ValueError(
            f"x must be [B, 1 or 3, H, W] with some pixels, got {list(x.shape)}. "
            "For NHWC, pass a spec."
        )
    return picture


def _targets(
    queue: cl.CommandQueue, out: Any, fmt: FrameFormat, batch: int
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The caller's tensors, and for each image the part of each that is its frame."""
    if out is None:
        whole = [empty(queue, (batch, *natural_shape(fmt)), np.dtype(np.uint8))]
    else:
        whole = [
            as_tensor(queue, part, "out") for part in (out if type(out) in (tuple, list) else [out])
        ]
        if batch == 1:
            return whole, [whole]
    if not whole or any(part.ndim < 2 or len(part) != batch for part in whole):
        raise ValueError(
            f"x has {batch} pictures, so out must be a tensor whose first axis is as long. "
            "Or make a call for each x[i : i + 1]."
        )
    check_disjoint({f"out[{i}]": part._layout for i, part in enumerate(whole)}, {})
    return whole, [[part[image] for part in whole] for image in range(batch)]


@functools.lru_cache(maxsize=256)
def _places(
    fmt: FrameFormat, parts: tuple[Layout, ...], picture: Layout, context: int
) -> list[tuple[int, int, int, int]]:
    """(part, offset, pitch, step) for each COMPONENT of to_frame.cl."""
    planes = locate(fmt, parts, context, "out")
    for plane in planes:
        check_kernel_access("out", plane, write=True)
    check_disjoint({f"plane {i} of out": plane for i, plane in enumerate(planes)}, {"x": picture})
    return [
        (
            c.plane * (len(parts) > 1),
            planes[c.plane].offset + c.at,
            planes[c.plane].strides[0],
            c.step,
        )
        for c in (pixels_of(fmt).components * 3)[:3]
    ]
