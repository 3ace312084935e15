"""Frames that are OpenCL images: checking them, and saying how a kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of, planes_of
from clbridge.preprocess.macros import sources_of

_ORDER, _TYPE = cl.channel_order, cl.channel_type
_CHANNELS: dict[Any, int] = {
    **dict.fromkeys((_ORDER.R, _ORDER.LUMINANCE, _ORDER.INTENSITY), 1),
    _ORDER.RG: 2,
    **dict.fromkeys((_ORDER.RGBA, _ORDER.BGRA), 4),
}
# The samples that each type holds, and frame_read.cl's IMAGE for it.
_SAMPLES: dict[Any, tuple[str, int]] = {
    _TYPE.UNORM_INT8: ("uint8", 1),
    _TYPE.UNSIGNED_INT8: ("uint8", 2),
    _TYPE.UNORM_INT16: ("uint16", 1),
    _TYPE.UNSIGNED_INT16: ("uint16", 2),
    _TYPE.FLOAT: ("float32", 1),
    _TYPE.HALF_FLOAT: ("float32", 1),
}


@dataclass(frozen=True)
class ImageFrame:
    #: For each plane: its image, and the row of that at which it starts.
    planes: tuple[tuple[cl.Image, int], ...]
    #: What the kernel needs to know in order to read them.
    macros: tuple[tuple[str, int], ...]
    #: Whether the images' bytes are the frame's own, so that a copy to a buffer would do too.
    plain: bool


def image_frame(
    fmt: FrameFormat, images: Sequence[Any], context: cl.Context, label: str
) -> ImageFrame:
    pixels, planes = pixels_of(fmt), planes_of(fmt)
    if not all(isinstance(image, cl.Image) for image in images):
        raise TypeError(f"{label} mixes images and buffers. Pass every plane in the same way.")
    if fmt.pitch is not None or fmt.offsets is not None:
        raise ValueError(f"{label} is an image, which has no pitch or offsets. Leave them out.")
    stacked = len(images) == 1 and len(planes) > 1
    if len(images) != len(planes) and not (stacked and len({p.row_bytes for p in planes}) == 1):
        raise ValueError(
            f"{label} has {len(images)} images, but {fmt.name} has {len(planes)} planes. Only "
            "planes with rows of one length can share an image."
        )
    if images[1:] and {image.height for image in images} == {sum(p.rows for p in planes)}:
        raise ValueError(
            f"Each image of {label} is a whole frame. For a batch, pass a list of formats too."
        )
    found, texels, top = [], [], 0
    for index, plane in enumerate(planes):
        image = images[0 if stacked else index]
        texels.append(_check_image(fmt, index, image, context, label))
        columns = plane.row_bytes // (texels[-1] * pixels.sample_bytes)
        rows = sum(p.rows for p in planes) if stacked else plane.rows
        if image.width < columns or image.height < rows or (stacked and image.height != rows):
            raise ValueError(
                f"{label} is a {image.width}x{image.height} image, but plane {index} of {fmt!r} "
                f"needs one of {columns}x{rows}."
            )
        found.append((image, top))
        top += plane.rows * stacked
    kinds = {image.format.channel_data_type for image in images}
    if len(kinds) > 1:
        raise ValueError(f"The images of {label} must all have the same channel type")
    sources = sources_of(pixels)
    macros = {
        "IMAGE": _SAMPLES[min(kinds)][1],
        "TEXEL0": texels[sources[0].plane],
        "TEXEL1": texels[sources[-1].plane],
        "SWAPPED": images[0].format.channel_order == _ORDER.BGRA,
        **{f"AT{i}": component.at for i, component in enumerate(pixels.components)},
    }
    return ImageFrame(tuple(found), tuple(macros.items()), _TYPE.HALF_FLOAT not in kinds)


def _check_image(fmt: FrameFormat, plane: int, image: Any, context: cl.Context, label: str) -> int:
    """Return the channels of a texel."""
    if image.context != context:
        raise ValueError(f"{label} belongs to another OpenCL context than the queue")
    if image.type != cl.mem_object_type.IMAGE2D or image.flags & cl.mem_flags.WRITE_ONLY:
        raise ValueError(f"{label} must be a 2D image that kernels may read")
    pixels, layout = pixels_of(fmt), image.format
    channels = _CHANNELS.get(layout.channel_order, 0)
    # A texel is one unit of the plane. Interleaved chroma may also be seen as plain samples.
    steps = {c.step // pixels.sample_bytes for c in pixels.components if c.plane == plane}
    steps |= {1} if plane else set()
    if (
        channels not in steps
        or _SAMPLES.get(layout.channel_data_type, ("",))[0] != pixels.sample
        or (layout.channel_order == _ORDER.BGRA and fmt.name != "bgra")
    ):
        raise ValueError(
            f"{label} is {layout}, which cannot hold plane {plane} of {fmt.name}: that has texels "
            f"of {max(steps)} {pixels.sample}. Name the format as it lies in memory, such as "
            "'rgba', 'bgra' or 'gray'."
        )
    return channels
