"""Finding a frame's planes in the caller's images, and checking that they fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of, planes_of
from clbridge.plans.layout import foreign_context
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ImageInfo, ImageRef

_ORDER, _TYPE = cl.channel_order, cl.channel_type
_CHANNELS: dict[Any, int] = {
    **dict.fromkeys((_ORDER.R, _ORDER.LUMINANCE, _ORDER.INTENSITY), 1),
    _ORDER.RG: 2,
    **dict.fromkeys((_ORDER.RGBA, _ORDER.BGRA), 4),
}
_SAMPLES: dict[Any, str] = {
    **dict.fromkeys((_TYPE.UNORM_INT8, _TYPE.UNSIGNED_INT8), "uint8"),
    **dict.fromkeys((_TYPE.UNORM_INT16, _TYPE.UNSIGNED_INT16), "uint16"),
    _TYPE.HALF_FLOAT: "float16",
    _TYPE.FLOAT: "float32",
}


class ImagePlane(NamedTuple):
    """A plane of a frame, as a rectangle of an image's texels."""

    image: ImageRef
    info: ImageInfo
    origin: tuple[int, int]
    region: tuple[int, int]
    #: The number of channels in a texel.
    channels: int

    @property
    def sample(self) -> str:
        """The type in the image's memory, which may be float16 where the format says float32."""
        return _SAMPLES[self.info.channel_type]


def locate_in_images(
    recorder: Recorder, fmt: FrameFormat, slots: Sequence[str], label: str
) -> list[ImagePlane]:
    """Locate each plane of the frame in ``slots``. The result is empty if they hold no image."""
    images: list[Any] = [recorder.operands.get(slot) for slot in slots]
    if not any(isinstance(image, ImageInfo) for image in images):
        return []
    if not all(isinstance(image, ImageInfo) for image in images):
        raise TypeError(f"{label} mixes images and buffers. Pass every plane in the same way.")
    if fmt.pitch is not None or fmt.offsets is not None:
        raise ValueError(
            f"{label} is an image, which has no pitch or offsets. Leave them out of the "
            "FrameFormat."
        )
    planes = planes_of(fmt)
    stacked = len(images) == 1 and len(planes) > 1
    if len(images) != len(planes) and not (stacked and len({p.row_bytes for p in planes}) == 1):
        raise ValueError(
            f"{label} has {len(images)} images, but {fmt.name} has {len(planes)} planes. Pass one "
            "image per plane. Planes can share an image only if their rows have the same length."
        )
    if images[1:] and {image.height for image in images} == {sum(p.rows for p in planes)}:
        raise ValueError(
            f"Each image of {label} has the size of a whole frame, not of a plane. For a batch, "
            "pass a list of formats too."
        )
    found, top = [], 0
    for index, plane in enumerate(planes):
        part = 0 if stacked else index
        image, slot = images[part], slots[part]
        channels = _check_image(fmt, index, image, recorder.context, label)
        columns = plane.row_bytes // (channels * pixels_of(fmt).sample_bytes)
        rows = sum(p.rows for p in planes) if stacked else plane.rows
        if image.width < columns or image.height < rows or (stacked and image.height != rows):
            raise ValueError(
                f"{label} is a {image.width}x{image.height} image, but plane {index} of {fmt!r} "
                f"needs one of {columns}x{rows}. Check the format's width and height."
            )
        found.append(ImagePlane(ImageRef(slot), image, (0, top), (columns, plane.rows), channels))
        top += plane.rows if stacked else 0
    if len({image.channel_type for image in images}) > 1:
        raise ValueError(f"The images of {label} must all have the same channel type")
    return found


def _check_image(fmt: FrameFormat, plane: int, image: ImageInfo, context: int, label: str) -> int:
    """Check that an image can hold a plane, and return its number of channels."""
    if image.context != context:
        raise foreign_context(label)
    if image.type != cl.mem_object_type.IMAGE2D:
        raise ValueError(f"{label} must be a 2D image")
    pixels = pixels_of(fmt)
    channels = _CHANNELS.get(image.channel_order, 0)
    sample = _SAMPLES.get(image.channel_type)
    # A texel must hold one step of the plane. Interleaved chroma may also have one sample per
    # texel.
    steps = {c.step // pixels.sample_bytes for c in pixels.components if c.plane == plane}
    steps |= {1} if plane else set()
    if (
        channels not in steps
        or (sample != pixels.sample and (sample, pixels.sample) != ("float16", "float32"))
        or (image.channel_order == _ORDER.BGRA and fmt.name != "bgra")
    ):
        layout = cl.ImageFormat(image.channel_order, image.channel_type)
        raise ValueError(
            f"{label} is {layout}, which cannot hold plane {plane} of {fmt.name}. That plane needs "
            f"texels with {max(steps)} {pixels.sample} channel(s). Give the FrameFormat the name "
            "of the image's layout in memory, such as 'rgba', 'bgra' or 'gray'."
        )
    return channels
