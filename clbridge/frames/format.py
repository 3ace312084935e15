"""``FrameFormat``: how a frame lies in memory, and what its numbers mean."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from clbridge.errors import choice, integer
from clbridge.frames.pixel_formats import ALIASES, PIXEL_FORMATS, PixelFormat
from clbridge.frames.records import describe, finite, flag, settle
from clbridge.integers import ceil_div

MAX_SIDE = 32768
_MAX_BYTES = 1 << 46  # Keeps every address that a kernel forms within 64 bits.
#: How far a chroma sample lies from the first of its pixels, across and down, in halves of a pixel.
CHROMA_LOCATIONS = {
    "left": (0, 1),
    "center": (1, 1),
    "topleft": (0, 0),
    "top": (1, 0),
    "bottomleft": (0, 2),
    "bottom": (1, 2),
}


@dataclass(frozen=True, repr=False)
class FrameFormat:
    """Describes how a frame is laid out in memory, and what its samples mean.

    It is a frozen dataclass that owns no memory, and it can be hashed and pickled.

    Attributes:
        name: The pixel format, such as ``"rgb"``, ``"bgra"``, ``"gray"``, ``"nv12"`` or
            ``"yuv420p"``. FFmpeg's names for the supported formats are accepted.
        width: The frame's width in pixels, from 1 to 32,768.
        height: The frame's height in pixels, from 1 to 32,768.
        pitch: The number of bytes from the start of one row to the start of the next. Pass one
            value per plane, or only the first plane's, from which the others are derived. By
            default, rows have no padding.
        offsets: The byte at which each plane starts. By default, each plane directly follows the
            previous one.
        matrix: The colour matrix of a YUV format. YUV requires it, because it is never guessed.
        range: Whether YUV samples use the ``"limited"`` range of video or the ``"full"`` range. YUV
            requires this too.
        white: The sample value that means white, for 16-bit and float RGB or grey. The default is
            65535 for 16 bits and 1.0 for floats. For a 12-bit camera, pass 4095.
        bottom_up: Whether each plane starts with its bottom row, as in Windows bitmaps and OpenGL.
        roi: The part of the frame to use, as ``(x, y, width, height)``. It is measured from the top
            left of the stored frame, before ``orientation`` is applied.
        orientation: The EXIF orientation, from 1 to 8, which says how to turn the frame upright.
        chroma_location: Where a subsampled chroma sample lies among its pixels, by FFmpeg's name.
            Chroma is then interpolated linearly. H.264 and HEVC usually have ``"left"``, and JPEG
            has ``"center"``. With None, each sample is repeated, as in OpenCV.

    Raises:
        ValueError: A YUV format lacks ``matrix`` or ``range``, or the fields contradict one
            another.

    Example:
        >>> fmt = cb.FrameFormat("nv12", 1920, 1080, pitch=2048, matrix="bt709", range="limited")
    """

    name: str
    width: int
    height: int
    _: KW_ONLY
    pitch: int | Sequence[int] | None = None
    offsets: Sequence[int] | None = None
    matrix: Literal["bt601", "bt709", "bt2020"] | None = None
    range: Literal["limited", "full"] | None = None
    white: float | None = None
    bottom_up: bool = False
    roi: Sequence[int] | None = None
    orientation: int = 1
    chroma_location: Literal["left", "center", "topleft", "top", "bottomleft", "bottom"] | None = (
        None
    )

    __repr__ = describe

    def __post_init__(self) -> None:
        known = isinstance(self.name, str) and self.name.lower() in ALIASES
        name = choice("The pixel format", self.name, ALIASES if known else PIXEL_FORMATS)
        if name.startswith("yuvj") and self.range != "full":
            raise ValueError(
                f"{name} is always full range. Pass range='full', together with the frame's matrix."
            )
        settle(
            self,
            name=ALIASES[name],
            width=integer("width", self.width, 1, MAX_SIDE),
            height=integer("height", self.height, 1, MAX_SIDE),
        )
        settle(
            self,
            bottom_up=flag("bottom_up", self.bottom_up),
            orientation=integer("orientation, an EXIF value,", self.orientation, 1, 8),
        )
        self._check_colour()
        self._check_roi()
        if np.iterable(self.pitch):
            settle(self, pitch=self._for_each_plane("pitch", self.pitch))
        elif self.pitch is not None:
            if integer("pitch", self.pitch) < 0:
                raise ValueError(
                    f"pitch is {self.pitch}, but it cannot be negative. For rows that are stored "
                    "from the bottom, pass a positive pitch and bottom_up=True."
                )
            settle(self, pitch=integer("pitch", self.pitch, 1, _MAX_BYTES))
        if self.offsets is not None:
            settle(self, offsets=self._for_each_plane("offsets", self.offsets))
        self._check_planes()

    def _check_colour(self) -> None:
        pixels = pixels_of(self)
        if self.white is not None:
            settle(self, white=finite("white", self.white))
            if pixels.model == "yuv" or pixels.sample_bytes == 1:
                raise ValueError(
                    f"white is only for 16-bit and float RGB or grey. Leave it out for {self.name}."
                )
            if not 1e-30 < self.white < 1e30:
                raise ValueError(f"white must be positive, such as 4095 or 255; got {self.white}")
        if self.chroma_location is not None:
            location = choice("chroma_location", self.chroma_location, CHROMA_LOCATIONS)
            settle(self, chroma_location=location)
            if pixels.model != "yuv":
                raise ValueError(f"chroma_location is only for YUV. Leave it out for {self.name}.")
        if pixels.model != "yuv":
            if self.matrix is not None or self.range is not None:
                raise ValueError(
                    f"matrix and range are only for YUV formats. Leave them out for {self.name}."
                )
        elif self.matrix is None or self.range is None:
            raise ValueError(
                f"{self.name} is YUV, so it needs matrix ('bt601', 'bt709' or 'bt2020') and range "
                "('limited' or 'full'). Take them from the decoder or camera: HD video is usually "
                "matrix='bt709', range='limited', and JPEG is matrix='bt601', range='full'."
            )
        else:
            settle(
                self,
                matrix=choice("matrix", self.matrix, ("bt601", "bt709", "bt2020")),
                range=choice("range", self.range, ("limited", "full")),
            )

    def _check_roi(self) -> None:
        if self.roi is None:
            return
        roi = tuple(integer("roi", n) for n in self.roi) if isinstance(self.roi, Iterable) else ()
        if len(roi) != 4 or min(roi[2:]) < 1:
            raise ValueError(
                f"roi must be (x, y, width, height) with a positive size, got {self.roi}"
            )
        if min(roi) < 0 or roi[0] + roi[2] > self.width or roi[1] + roi[3] > self.height:
            raise ValueError(
                f"roi {roi}, as (x, y, width, height), reaches outside the {self.width}x"
                f"{self.height} frame. Clip it to the frame."
            )
        settle(self, roi=roi)

    def _for_each_plane(self, what: str, given: Any) -> tuple[int, ...]:
        values = tuple(given) if isinstance(given, Iterable) else (given,)
        if len(values) != (count := pixels_of(self).planes):
            raise ValueError(
                f"{what} needs one value for each of {self.name}'s {count} planes, got {given}"
            )
        return tuple(integer(what, value, 0, _MAX_BYTES) for value in values)

    def _check_planes(self) -> None:
        size = pixels_of(self).sample_bytes
        for index, plane in enumerate(planes_of(self)):
            if plane.pitch < plane.row_bytes:
                raise ValueError(
                    f"The pitch of plane {index} is {plane.pitch}, but a row of {self.width} "
                    f"{self.name} pixels takes {plane.row_bytes} bytes in that plane. Give the "
                    "pitch in bytes, not in pixels."
                )
            if plane.pitch % size or plane.offset % size:
                raise ValueError(
                    f"{self.name} has {size}-byte samples, so pitch and offsets must be multiples "
                    f"of {size}. Plane {index} has pitch {plane.pitch} and offset {plane.offset}."
                )

    @property
    def nbytes(self) -> int:
        """The size of the smallest buffer that holds the frame. The last row needs no padding."""
        return max(plane.stop for plane in planes_of(self))


@dataclass(frozen=True)
class Plane:
    offset: int
    pitch: int
    row_bytes: int
    rows: int

    @property
    def stop(self) -> int:
        return self.offset + (self.rows - 1) * self.pitch + self.row_bytes


def pixels_of(fmt: FrameFormat) -> PixelFormat:
    return PIXEL_FORMATS[fmt.name]


def chroma_site(fmt: FrameFormat) -> tuple[int, int] | None:
    """The frame's entry in ``CHROMA_LOCATIONS``, or None if its chroma is not interpolated."""
    last = pixels_of(fmt).components[-1]
    if fmt.chroma_location is None or not last.sub_x:
        return None
    across, down = CHROMA_LOCATIONS[fmt.chroma_location]
    return across, down * last.sub_y


def roi_of(fmt: FrameFormat) -> tuple[int, int, int, int]:
    x, y, width, height = fmt.roi or (0, 0, fmt.width, fmt.height)
    return x, y, width, height


def upright_size(fmt: FrameFormat) -> tuple[int, int]:
    """The width and height of the ``roi``, once its orientation has turned it."""
    width, height = roi_of(fmt)[2:]
    return (height, width) if fmt.orientation > 4 else (width, height)


def planes_of(fmt: FrameFormat, *, separate: bool = False) -> tuple[Plane, ...]:
    """The planes, with all defaults filled in. With ``separate``, each has its own buffer."""
    pixels = pixels_of(fmt)
    sizes = [pixels.plane_size(p, fmt.width, fmt.height) for p in range(pixels.planes)]
    if isinstance(fmt.pitch, Sequence):
        pitches = list(fmt.pitch)
    elif fmt.pitch is None or fmt.pitch == sizes[0][0]:
        pitches = [row_bytes for row_bytes, _ in sizes]
    else:
        # As decoders lay them out: a plane's pitch is in proportion to its rows' length.
        units = [pixels.plane_size(p, 2, 2)[0] for p in range(pixels.planes)]
        size = pixels.sample_bytes
        pitches = [fmt.pitch, *(ceil_div(fmt.pitch * n, units[0] * size) * size for n in units[1:])]
    offsets = fmt.offsets
    if offsets is None:
        lengths = (0 if separate else p * rows for p, (_, rows) in zip(pitches, sizes, strict=True))
        offsets = [0, *itertools.accumulate(lengths)]
    return tuple(Plane(offsets[p], pitches[p], *sizes[p]) for p in range(pixels.planes))


def natural_shape(fmt: FrameFormat) -> tuple[int, ...]:
    """[height, width, channels] for a packed frame with no padding, or else a flat shape."""
    pixels, planes = pixels_of(fmt), planes_of(fmt)
    if (
        pixels.model != "yuv"
        and len(planes) == 1
        and fmt.nbytes == planes[0].rows * planes[0].row_bytes
    ):
        return fmt.height, fmt.width, pixels.components[0].step // pixels.sample_bytes
    return (fmt.nbytes // pixels.sample_bytes,)
