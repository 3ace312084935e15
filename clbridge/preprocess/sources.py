"""Checking a frame's buffers or images, and passing them as the sources of frame_read.cl."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of, planes_of
from clbridge.frames.pixel_formats import Component, PixelFormat
from clbridge.opencl.images import ImagePlane, locate_in_images
from clbridge.plans.planes import locate, slots_of
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ImageRef, TensorRef

Macros: TypeAlias = tuple[tuple[str, int], ...]

_READ_AS_INTEGERS = cl.channel_type.UNSIGNED_INT8, cl.channel_type.UNSIGNED_INT16


class _Source(NamedTuple):
    """A SOURCE of frame_read.cl. In an image, the offset and the pitch count rows."""

    data: TensorRef | ImageRef
    offset: int
    pitch: int


def _source_of(pixels: PixelFormat, component: Component) -> Component:
    """The word that a component is read from."""
    if pixels.model == "rgb" and pixels.sample_bytes == 2:
        # Green and blue share the word from byte 2, so that no word reaches beyond the pixel.
        return dataclasses.replace(component, at=min(component.at, 2))
    return dataclasses.replace(component, at=component.at & ~3)


def sources_of(pixels: PixelFormat) -> list[Component]:
    """The sources of frame_read.cl. Components that lie in one word share one."""
    return list(dict.fromkeys(_source_of(pixels, c) for c in pixels.components))


def places_in_units(pixels: PixelFormat) -> list[int]:
    """The byte offset of each component within the word that it is read from."""
    return [c.at - _source_of(pixels, c).at for c in pixels.components]


def frame_arguments(
    recorder: Recorder, fmt: FrameFormat, label: str, cpu: bool
) -> tuple[dict[str, Any], Macros]:
    """The arguments for FRAME_PARAMETERS, and the macros that reading an image needs."""
    slots = slots_of(recorder, label)
    macros: Macros = ()
    if images := locate_in_images(recorder, fmt, slots, label):
        planes, macros = _image_sources(recorder, fmt, images, label, cpu)
    else:
        located = locate(fmt, [recorder.tensor(slot) for slot in slots], label)
        return buffer_arguments(fmt, located, fmt.height), macros
    return _arguments(fmt, planes, fmt.height, images=bool(macros)), macros


def buffer_arguments(fmt: FrameFormat, planes: list[TensorRef], height: int) -> dict[str, Any]:
    """The arguments for FRAME_PARAMETERS, from each plane's rows."""
    sources = [_Source(plane, plane.offset, plane.strides[0]) for plane in planes]
    return _arguments(fmt, sources, height, images=False)


def _arguments(
    fmt: FrameFormat, planes: list[_Source], height: int, *, images: bool
) -> dict[str, Any]:
    sources = [
        planes[s.plane]._replace(offset=planes[s.plane].offset + (0 if images else s.at))
        for s in sources_of(pixels_of(fmt))
    ]
    # The kernels always take three sources. If there are fewer, the last is repeated.
    arguments = {f"source{i}": sources[min(i, len(sources) - 1)] for i in range(3)}
    return {**arguments, "frame_height": height}


def _image_sources(
    recorder: Recorder, fmt: FrameFormat, images: list[ImagePlane], label: str, cpu: bool
) -> tuple[list[_Source], Macros]:
    """A source for each plane, and the macros to read them if they are still images."""
    if any(found.info.flags & cl.mem_flags.WRITE_ONLY for found in images):
        raise ValueError(
            f"{label} is a WRITE_ONLY image, which kernels may not read. Create it with "
            "mem_flags.READ_ONLY or READ_WRITE."
        )
    pixels = pixels_of(fmt)
    # A CPU emulates images so slowly that a copy to a buffer is well worth it.
    copied = cpu and images[0].sample == pixels.sample
    sources = []
    for plane, found in zip(planes_of(fmt), images, strict=True):
        source = _Source(found.image, found.origin[1], 1)
        if copied:
            copy = recorder.scratch((plane.rows, plane.row_bytes), np.uint8)
            recorder.copy_image(copy, found.image, found.origin, found.region)
            source = _Source(copy, 0, plane.row_bytes)
        if fmt.bottom_up:
            last_row = source.offset + (plane.rows - 1) * source.pitch
            source = _Source(source.data, last_row, -source.pitch)
        sources.append(source)
    image = images[0].info
    macros = {
        "IMAGE": 2 if image.channel_type in _READ_AS_INTEGERS else 1,
        "TEXEL0": images[pixels.components[0].plane].channels,
        "TEXEL1": images[pixels.components[-1].plane].channels,
        "SWAPPED": image.channel_order == cl.channel_order.BGRA,
        **{f"AT{i}": component.at for i, component in enumerate(pixels.components)},
    }
    return sources, () if copied else tuple(macros.items())
