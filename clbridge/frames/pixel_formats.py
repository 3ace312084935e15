"""The pixel formats, as a table that says where each component of a pixel lies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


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
    sample: Literal["uint8", "uint16", "float32"] = "uint8"
    #: Low bits of a sample that carry nothing.
    unused_bits: int = 0
    aliases: tuple[str, ...] = ()

    @property
    def planes(self) -> int:
        return 1 + max(c.plane for c in self.components)

    @property
    def sample_bytes(self) -> int:
        return {"uint8": 1, "uint16": 2, "float32": 4}[self.sample]

    def plane_size(self, plane: int, width: int, height: int) -> tuple[int, int]:
        """A plane's bytes in a row, and its rows. Subsampled sizes round up."""
        return max(
            (-(-width >> c.sub_x) * c.step, -(-height >> c.sub_y))
            for c in self.components
            if c.plane == plane
        )


def _packed(step: int, *at: int) -> tuple[Component, ...]:
    return tuple(Component(0, step, position) for position in at)


def _semi_planar(size: int, u: int, v: int) -> tuple[Component, ...]:
    return Component(0, size), *(Component(1, 2 * size, at * size, 1, 1) for at in (u, v))


def _planar(*planes: int, sub: int = 0) -> tuple[Component, ...]:
    return Component(planes[0], 1), *(Component(plane, 1, 0, sub, sub) for plane in planes[1:])


def _pairs(y: int, u: int, v: int) -> tuple[Component, ...]:
    return Component(0, 2, y), Component(0, 4, u, 1), Component(0, 4, v, 1)


# The aliases are FFmpeg's names.
_TABLE = (
    PixelFormat("gray", "gray", _packed(1, 0), aliases=("grey", "gray8", "grey8")),
    PixelFormat("gray16", "gray", _packed(2, 0), "uint16", aliases=("grey16", "gray16le")),
    PixelFormat("rgb", "rgb", _packed(3, 0, 1, 2), aliases=("rgb24",)),
    PixelFormat("bgr", "rgb", _packed(3, 2, 1, 0), aliases=("bgr24",)),
    PixelFormat("rgba", "rgb", _packed(4, 0, 1, 2), aliases=("rgb0",)),
    PixelFormat("bgra", "rgb", _packed(4, 2, 1, 0), aliases=("bgr0",)),
    PixelFormat("rgbp", "rgb", _planar(0, 1, 2)),
    PixelFormat("gbrp", "rgb", _planar(2, 0, 1)),
    PixelFormat("rgbf32", "rgb", _packed(12, 0, 4, 8), "float32", aliases=("rgbf32le",)),
    PixelFormat("rgbaf32", "rgb", _packed(16, 0, 4, 8), "float32", aliases=("rgbaf32le",)),
    PixelFormat("nv12", "yuv", _semi_planar(1, 0, 1)),
    PixelFormat("nv21", "yuv", _semi_planar(1, 1, 0)),
    PixelFormat("i420", "yuv", _planar(0, 1, 2, sub=1), aliases=("yuv420p", "yuvj420p", "iyuv")),
    PixelFormat("yv12", "yuv", _planar(0, 2, 1, sub=1)),
    PixelFormat("yuy2", "yuv", _pairs(0, 1, 3), aliases=("yuyv422", "yuyv")),
    PixelFormat("uyvy", "yuv", _pairs(1, 0, 2), aliases=("uyvy422",)),
    PixelFormat("p010", "yuv", _semi_planar(2, 0, 1), "uint16", 6, aliases=("p010le",)),
)

PIXEL_FORMATS = {entry.name: entry for entry in _TABLE}
ALIASES = {name: entry.name for entry in _TABLE for name in (entry.name, *entry.aliases)}
