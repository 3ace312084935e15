"""Where the tiles of a frame or a tensor lie, and where their results meet."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from clbridge.formulas import greater, lesser, where
from clbridge.integers import ceil_div, round_up

_MAX_SCALE = 16


class TileAxis(NamedTuple):
    """The tiles along one axis of a frame, or of a tensor. Lengths are in the frame's pixels.

    The frame is extended on both sides by ``border`` mirrored pixels, and the tiles stay inside
    that. Its end is extended further only if the frame is shorter than a tile, or does not scale to
    a whole number of pixels. For a C host, ``length`` and a tile's index are formulas.
    """

    length: int
    tile: int
    overlap: int
    border: int
    scale: Fraction

    @property
    def step(self) -> int:
        return self.tile - 2 * self.overlap

    @property
    def last(self) -> int:
        """Where the last tile's result starts."""
        whole = round_up(self.length, self.scale.denominator)
        return greater(whole + 2 * self.border - self.tile, 0)

    @property
    def tiles(self) -> int:
        return ceil_div(self.last, self.step) + 1

    @property
    def result_length(self) -> int:
        return ceil_div(self.length * self.scale.numerator, self.scale.denominator)

    @property
    def reach(self) -> int:
        """How far neighbouring results extend past their seam, in the result's pixels."""
        return math.floor((self.overlap - self.border) * self.scale)

    def start(self, index: int) -> int:
        """Where a tile's result starts. The tile itself starts ``border`` earlier."""
        return lesser(index * self.step, self.last)

    def place(self, index: int) -> tuple[int, int, int]:
        """Where a tile's result starts, and its seams on both sides, in the result's pixels."""
        return self._scaled(self.start(index)), self._seam(index), self._seam(index + 1)

    def _seam(self, index: int) -> int:
        """A seam is in the middle of two results' overlap. The outer two lie outside the frame."""
        ends = self.start(index) + self.start(index - 1) + self.tile - 2 * self.border
        inner = where(index < self.tiles, self._scaled(ends) // 2, self.result_length + self.reach)
        return where(index > 0, inner, -self.reach)

    def _scaled(self, length: int) -> int:
        return length * self.scale.numerator // self.scale.denominator


def trimmings(tile: tuple[int, ...], result: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Yield each pair of a whole scale and a border that explains the size of a tile's result."""
    for scale in range(ceil_div(result[0], tile[0]), _MAX_SCALE + 1):
        border = (tile[0] - result[0] // scale) // 2
        if tuple((side - 2 * border) * scale for side in tile) == result:
            yield scale, border
