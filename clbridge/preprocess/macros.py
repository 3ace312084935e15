"""Describing a pixel format and a spec to the kernels.

Sizes are never among the macros, so frames of any size share a few programs.
"""

from __future__ import annotations

from typing import TypeAlias

from clbridge.frames.pixel_formats import Component, PixelFormat
from clbridge.preprocess.spec import PreprocessSpec, channel_count

Macros: TypeAlias = tuple[tuple[str, int], ...]

FILES = ("lanes.cl", "gather.cl", "frame_read.cl", "tensor_write.cl", "plan.cl")


def sources_of(pixels: PixelFormat) -> list[Component]:
    """The sources of frame_read.cl. Components that lie in one word share one."""
    sources: list[Component] = []
    for c in pixels.components:
        source = Component(c.plane, c.step, c.at & ~3, c.sub_x, c.sub_y)
        if source not in sources:
            sources.append(source)
    return sources


def kernel_sources(pixels: PixelFormat) -> list[Component]:
    """The kernels always take three sources. The last is repeated to make them up."""
    sources = sources_of(pixels)
    return sources + sources[-1:] * (3 - len(sources))


def macros_for(pixels: PixelFormat, spec: PreprocessSpec, source: Macros) -> dict[str, int]:
    first, last = pixels.components[0], pixels.components[-1]
    bits = 8 * min(pixels.sample_bytes, 2)
    return {
        "COMPONENTS": len(pixels.components),
        "YUV": pixels.model == "yuv",
        "SOURCES": len(sources_of(pixels)),
        "STEP0": first.step,
        "STEP1": last.step,
        **{f"AT{i}": c.at & 3 for i, c in enumerate((pixels.components * 3)[:3])},
        "SUB_X": last.sub_x,
        "SUB_Y": last.sub_y,
        "SAMPLE_BYTES": pixels.sample_bytes,
        "SAMPLE_MASK": 2**bits - 2**pixels.unused_bits,
        "CHANNELS": channel_count(spec),
        "BGR": spec.channels == "bgr",
        "INTERLEAVED": spec.layout == "nhwc" and channel_count(spec) > 1,
        "ELEMENT": ("float32", "float16", "uint8", "int8").index(spec.dtype),
        "IMAGE": 0,
        **dict(source),
    }
