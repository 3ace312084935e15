"""From a model's picture to a frame, in the caller's own buffer or image."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from clbridge.formulas import greater, lesser, where
from clbridge.frames.format import FrameFormat, chroma_site, natural_shape, pixels_of, planes_of
from clbridge.frames.tensor_format import TensorFormat
from clbridge.opencl import queues
from clbridge.opencl.images import ImagePlane, locate_in_images
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source
from clbridge.plans.planes import by_part, locate, slots_of
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.postprocess import pictures
from clbridge.postprocess.checks import readable
from clbridge.postprocess.frame_plan import FramePlan, frame_plan


@overload
def to_frame(  # type: ignore[overload-overlap]
    x: Array,
    fmt: FrameFormat,
    spec: TensorFormat | None = None,
    *,
    out: cl.Image | Sequence[cl.Image],
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> cl.Event: ...


@overload
def to_frame(
    x: Array,
    fmt: FrameFormat,
    spec: TensorFormat | None = None,
    *,
    out: Source | Sequence[Source] | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor: ...


def to_frame(
    x: Array,
    fmt: FrameFormat,
    spec: TensorFormat | None = None,
    *,
    out: Source | Sequence[Source] | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor | cl.Event:
    """Convert a model's image output to a frame, which is the reverse of pre-processing.

    Only the pixels that ``x`` covers are written, and row padding is never touched. The call does
    not block.

    Args:
        x: A float32 or float16 batch of images. Its resolution may differ from the spec's.
        fmt: The format of the frame to write.
        spec: The ``PreprocessSpec`` whose normalisation, channel order, layout and fit are undone.
            Without it, ``x`` must be NCHW grey or RGB on 0..1, and is stretched linearly.
        out: The frame's memory: a buffer, a tensor or a ``cl.Image``, or a tuple with one per
            plane. For a batch, pass a tensor with one frame per item of its first axis.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        ``out`` as a tensor, or its first plane if it is a tuple. If ``out`` is an image, the result
        is instead the event that completes once the image is written. Without ``out``, the result
        is in new memory, which the caller owns. Its shape is then ``[B, height, width, channels]``
        for packed grey or RGB without row padding, and ``[B, samples]`` otherwise.

    Example:
        >>> cb.to_frame(x, cb.FrameFormat("bgra", 1920, 1080, pitch=8192), spec, out=buffer)
    """
    queue = queue_of(x, "x")
    cpu = queues.info_of(queue).cpu_shaped(kernels)
    if not isinstance(fmt, FrameFormat):
        raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
    if not isinstance(spec, TensorFormat | None):
        raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
    parts = by_part("out", out)
    tensors = execute("to_frame", queue, {"x": x, **parts}, wait_for, _plan, fmt, spec, cpu)
    slot, first = next(iter(parts.items()))
    return _done(queue) if isinstance(first, cl.Image) else tensors[slot]


def _done(queue: cl.CommandQueue) -> cl.Event:
    """An event that follows all that is on the queue."""
    try:
        event = queues.enqueue_marker(queue, None)
        queue.flush()
    except cl.Error as error:
        raise queues.driver_error("enqueueing a marker", error) from error
    return event


class _Component(NamedTuple):
    """A COMPONENT of frame_write.cl."""

    data: TensorRef
    offset: int
    pitch: int


def _plan(recorder: Recorder, fmt: FrameFormat, spec: TensorFormat | None, cpu: bool) -> None:
    x = _picture(recorder, spec)
    plan = frame_plan(spec, fmt, cpu, x.shape[1:], x.strides[1:], x.dtype)
    if images := locate_in_images(recorder, fmt, slots_of(recorder, "out"), "out"):
        _write_images(recorder, plan, x, fmt, spec, images)
        return
    for index, parts in enumerate(_frames(recorder, fmt, x.shape[0])):
        planes = locate(fmt, parts, "out")
        if parts[0].slot not in recorder.operands:
            _blacken(recorder, plan, fmt, parts[0], planes)
        launch_frame(recorder, plan, x, index, planes)
        _site_chroma(
            recorder,
            plan,
            x.view((1, *x.shape[1:]), x.strides, index * x.strides[0]),
            fmt,
            spec,
            planes,
        )


def launch_frame(
    recorder: Recorder, plan: FramePlan, x: TensorRef, index: int, planes: list[TensorRef]
) -> None:
    """One launch, for picture ``index`` of ``x``."""
    kernel = recorder.program("postprocess/to_frame.cl", plan.macros)["to_frame"]
    if plan.reverses_channels:
        batch, channel, *others = x.strides
        x = x.view(x.shape, (batch, -channel, *others), (x.shape[1] - 1) * channel)
    components: dict[str, Any] = {}
    for number, component in enumerate((plan.components * 3)[:3]):
        plane = planes[component.plane]
        components[f"c{number}"] = _Component(plane, plane.offset + component.at, plane.strides[0])
    # Use enough bands to balance a CPU's cores, but no more: each band filters its first rows
    # again.
    bands = greater(1, lesser(plan.runs[1] // 8, 8 * recorder.profile.compute_units))
    launch = (
        ((bands,), (1,)) if plan.macros["LANES"] > 1 else (plan.runs, recorder.profile.pixel_group)
    )
    recorder.launch(
        kernel,
        *launch,
        table=plan.table,
        tensor=pictures.as_stored(x, plan.geometry),
        image=index,
        **components,
    )


def _site_chroma(
    recorder: Recorder,
    plan: FramePlan,
    x: TensorRef,
    fmt: FrameFormat,
    spec: TensorFormat | None,
    planes: list[TensorRef],
) -> None:
    """For a ``chroma_location``, write the chroma again, from a copy that is not subsampled."""
    if chroma_site(fmt) is None:
        return
    whole = unsampled_format(fmt)
    full = recorder.scratch((3, fmt.height, fmt.width), np.uint16, "full chroma")
    cpu = plan.macros["LANES"] > 1
    unsampled = frame_plan(spec, whole, cpu, x.shape[1:], x.strides[1:], x.dtype)
    launch_frame(recorder, unsampled, x, 0, locate(whole, [full], "out"))
    subsample(recorder, fmt, full, planes, plan.covered, fmt.range == "full")


def unsampled_format(fmt: FrameFormat) -> FrameFormat:
    return dataclasses.replace(fmt, name="yuv444p16le", pitch=None, offsets=None, bottom_up=False)


def subsample(
    recorder: Recorder,
    fmt: FrameFormat,
    full: TensorRef,
    planes: list[TensorRef],
    covered: tuple[int, int, int, int],
    full_range: bool,
) -> None:
    """Write the chroma from ``full``, which has the planes of the ``unsampled_format``."""
    pixels, site = pixels_of(fmt), chroma_site(fmt) or (0, 0)
    highest, zero = 2**pixels.bits - 1, 2 ** (pixels.bits - 1)
    gain = where(full_range, highest / 65535, zero / 32768)
    macros = {"LANES": 1, "SAMPLE_BYTES": pixels.sample_bytes}
    left, top, right, bottom = covered
    for index, part in enumerate(pixels.components[1:], 1):
        plane = planes[part.plane]
        recorder.launch(
            recorder.program("postprocess/chroma.cl", macros)["subsample"],
            (((right - left) >> part.sub_x) + 1, ((bottom - top) >> part.sub_y) + 1),
            recorder.profile.pixel_group,
            out=_Component(plane, plane.offset + part.at, 0),
            pitch=plane.strides[0],
            stride=part.step,
            full=full.item(index),
            width=full.shape[2],
            covered=covered,
            sub=(part.sub_x, part.sub_y),
            site=(site[0] / 2, site[1] / 2),
            levels=(gain, zero - gain * 32768, highest),
            unused_bits=pixels.unused_bits,
        )


def _blacken(
    recorder: Recorder, plan: FramePlan, fmt: FrameFormat, frame: TensorRef, planes: list[TensorRef]
) -> None:
    """Initialise new memory, so that uncovered pixels are black and row padding is zero."""
    yuv = pixels_of(fmt).model == "yuv"
    if fmt.nbytes > sum(plane.layout.nbytes for plane in planes) or not (plan.covers_all or yuv):
        recorder.fill(frame, 0)
    # Black in YUV is not one repeated byte, so a black pixel is stretched over the frame.
    if yuv and not plan.covers_all:
        black, whole = recorder.scratch((1, 1, 1, 1), "f"), dataclasses.replace(fmt, roi=None)
        recorder.fill(black, 0)
        layout, cpu = (black.shape[1:], black.strides[1:], black.dtype), plan.macros["LANES"] > 1
        launch_frame(recorder, frame_plan(None, whole, cpu, *layout), black, 0, planes)


def _write_images(
    recorder: Recorder,
    plan: FramePlan,
    x: TensorRef,
    fmt: FrameFormat,
    spec: TensorFormat | None,
    images: list[ImagePlane],
) -> None:
    """Write through scratch buffers, because only some of a texel's pixels may be covered."""
    if x.shape[0] != 1:
        raise ValueError(
            f"x has {x.shape[0]} pictures, but a cl.Image holds only one. Make a call for each x[i "
            ": i + 1]."
        )
    if images[0].sample != pixels_of(fmt).sample:
        raise ValueError(
            f"out holds {images[0].sample}, but {fmt.name} has {pixels_of(fmt).sample} samples. "
            "For an RGBA image of half floats, use the format 'rgbaf16'. Otherwise, pass an image "
            "of CL_FLOAT."
        )
    copies = [recorder.scratch((p.rows * p.row_bytes,), np.uint8) for p in planes_of(fmt)]
    for copy, found in zip(copies, images, strict=True):
        if not plan.covers_all:
            recorder.copy_image(copy, found.image, found.origin, found.region)
    launch_frame(recorder, plan, x, 0, planes := locate(fmt, copies, "out"))
    _site_chroma(recorder, plan, x, fmt, spec, planes)
    for copy, found in zip(copies, images, strict=True):
        recorder.copy_image(copy, found.image, found.origin, found.region, to_image=True)


def _picture(recorder: Recorder, spec: TensorFormat | None) -> TensorRef:
    """``x`` as ``[B, C, H, W]``."""
    channels: int | str = "C" if spec is None else 1 if spec.channels == "gray" else 3
    if spec is not None and spec.layout == "nhwc":
        picture = readable(recorder, "x", ("B", "H", "W", channels)).transpose(0, 3, 1, 2)
    else:
        picture = readable(recorder, "x", ("B", channels, "H", "W"))
    if picture.shape[1] not in (1, 3) or 0 in picture.shape[2:]:
        raise ValueError(
            "x must have shape [B, 1 or 3, H, W] with at least one pixel, got "
            f"{list(picture.shape)}. For NHWC, pass a spec with layout='nhwc'."
        )
    return picture


def _frames(recorder: Recorder, fmt: FrameFormat, batch: int) -> list[list[TensorRef]]:
    """Return the memory of each image in the batch: one frame, or one tensor per plane."""
    slots = slots_of(recorder, "out")
    if slots[0] not in recorder.operands:
        dtype = np.dtype(pixels_of(fmt).sample)
        whole = [recorder.result("out", (batch, *natural_shape(fmt)), dtype)]
    else:
        whole = [recorder.output(slot) for slot in slots]
        if batch == 1:
            return [whole]
    if any(len(part.shape) < 2 or part.shape[0] != batch for part in whole):
        raise ValueError(
            f"x has {batch} pictures, so out must be a tensor whose first axis has length {batch}. "
            "Alternatively, make a call for each x[i : i + 1]."
        )
    return [[part.item(image) for part in whole] for image in range(batch)]
