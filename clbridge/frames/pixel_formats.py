"""The pixel formats, as a table that says where each component of a pixel lies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from clbridge.integers import ceil_div


@dataclass(frozen=True)
class Component:
    """Sample x of a row is at byte ``at + (x >> sub_x) * step`` of row ``y >> sub_y``."""

    plane: int
    step: int
    at: int = 0
    sub_x: int = 0
    sub_y: int = 0


@dataclass(frozen=True)
class PixelFormat:
    name: str
    model: Literal["gray", "rgb", "yuv"]
    #: Grey; or red, green and blue; or Y, U and V.
    components: tuple[Component, ...]
    sample: Literal["uint8", "uint16", "float16", "float32"] = "uint8"
    #: How many low bits of a sample are ignored.
    unused_bits: int = 0
    aliases: tuple[str, ...] = ()
    #: How many high bits of a sample are always zero.
    spare_bits: int = 0

    @property
    def planes(self) -> int:
        return 1 + max(c.plane for c in self.components)

    @property
    def sample_bytes(self) -> int:
        return {"uint8": 1, "uint16": 2, "float16": 2, "float32": 4}[self.sample]

    @property
    def floating(self) -> bool:
        return self.sample.startswith("float")

    @property
    def bits(self) -> int:
        """The number of significant bits in a sample."""
        return 8 * self.sample_bytes - self.unused_bits - self.spare_bits

    def plane_size(self, plane: int, width: int, height: int) -> tuple[int, int]:
        """Return a plane's bytes per row and its number of rows. Subsampled sizes round up."""
        return max(
            (ceil_div(width, 2**c.sub_x) * c.step, ceil_div(height, 2**c.sub_y))
            for c in self.components
            if c.plane == plane
        )


def _packed(step: int, *at: int) -> tuple[Component, ...]:
    return tuple(Component(0, step, position) for position in at)


def _semi_planar(size: int, u: int, v: int) -> tuple[Component, ...]:
    return Component(0, size), *(Component(1, 2 * size, at * size, 1, 1) for at in (u, v))


def _planar(*planes: int, size: int = 1, sampling: int = 444) -> tuple[Component, ...]:
    sub = {420: (1, 1), 422: (1, 0), 444: (0, 0)}[sampling]
    return Component(planes[0], size), *(Component(plane, size, 0, *sub) for plane in planes[1:])


def _pairs(y: int, u: int, v: int) -> tuple[Component, ...]:
    return Component(0, 2, y), Component(0, 4, u, 1), Component(0, 4, v, 1)


def _deep_yuv(sampling: int, bits: int) -> PixelFormat:
    name, components = f"yuv{sampling}p{bits}", _planar(0, 1, 2, size=2, sampling=sampling)
    return PixelFormat(
        f"{name}le", "yuv", components, "uint16", aliases=(name,), spare_bits=16 - bits
    )


# FFmpeg's name for a format is its name here, or one of its aliases.
_TABLE = (
    PixelFormat("gray", "gray", _packed(1, 0), aliases=("grey", "gray8", "grey8")),
    PixelFormat("gray16", "gray", _packed(2, 0), "uint16", aliases=("grey16", "gray16le")),
    PixelFormat("grayf32", "gray", _packed(4, 0), "float32", aliases=("grayf32le",)),
    PixelFormat("rgb", "rgb", _packed(3, 0, 1, 2), aliases=("rgb24",)),
    PixelFormat("bgr", "rgb", _packed(3, 2, 1, 0), aliases=("bgr24",)),
    PixelFormat("rgba", "rgb", _packed(4, 0, 1, 2), aliases=("rgb0",)),
    PixelFormat("bgra", "rgb", _packed(4, 2, 1, 0), aliases=("bgr0",)),
    PixelFormat("rgbp", "rgb", _planar(0, 1, 2)),
    PixelFormat("gbrp", "rgb", _planar(2, 0, 1)),
    PixelFormat("rgb48le", "rgb", _packed(6, 0, 2, 4), "uint16", aliases=("rgb48",)),
    PixelFormat("rgba64le", "rgb", _packed(8, 0, 2, 4), "uint16", aliases=("rgba64",)),
    PixelFormat("rgbaf16", "rgb", _packed(8, 0, 2, 4), "float16", aliases=("rgbaf16le",)),
    PixelFormat("rgbf32", "rgb", _packed(12, 0, 4, 8), "float32", aliases=("rgbf32le",)),
    PixelFormat("rgbaf32", "rgb", _packed(16, 0, 4, 8), "float32", aliases=("rgbaf32le",)),
    PixelFormat("nv12", "yuv", _semi_planar(1, 0, 1)),
    PixelFormat("nv21", "yuv", _semi_planar(1, 1, 0)),
    PixelFormat(
        "i420", "yuv", _planar(0, 1, 2, sampling=420), aliases=("yuv420p", "yuvj420p", "iyuv")
    ),
    PixelFormat("yv12", "yuv", _planar(0, 2, 1, sampling=420)),
    PixelFormat("yuv422p", "yuv", _planar(0, 1, 2, sampling=422), aliases=("yuvj422p",)),
    PixelFormat("yuv444p", "yuv", _planar(0, 1, 2), aliases=("yuvj444p",)),
    PixelFormat("yuy2", "yuv", _pairs(0, 1, 3), aliases=("yuyv422", "yuyv")),
    PixelFormat("uyvy", "yuv", _pairs(1, 0, 2), aliases=("uyvy422",)),
    PixelFormat("p010", "yuv", _semi_planar(2, 0, 1), "uint16", 6, aliases=("p010le",)),
    PixelFormat("p016", "yuv", _semi_planar(2, 0, 1), "uint16", aliases=("p016le",)),
    *(_deep_yuv(sampling, bits) for sampling in (420, 422, 444) for bits in (10, 12, 16)),
)

PIXEL_FORMATS = {entry.name: entry for entry in _TABLE}
ALIASES = {name: entry.name for entry in _TABLE for name in (entry.name, *entry.aliases)}
