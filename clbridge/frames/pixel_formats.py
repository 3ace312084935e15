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


_TABLE = (
    PixelFormat("rgb", "rgb", _packed(3, 0, 1, 2), aliases=("rgb24",)),
    PixelFormat("bgr", "rgb", _packed(3, 2, 1, 0), aliases=("bgr24",)),
    PixelFormat("nv12", "yuv", _semi_planar(1, 0, 1)),
)

PIXEL_FORMATS = {entry.name: entry for entry in _TABLE}
ALIASES = {name: entry.name for entry in _TABLE for name in (entry.name, *entry.aliases)}
