"""Resampling filters for one axis, as tables of taps, in double precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.integers import ceil_div

Floats: TypeAlias = NDArray[np.float64]
Interpolation: TypeAlias = Literal["nearest", "linear", "cubic", "area"]


@dataclass(frozen=True)
class Taps:
    """Result i is the sum over k of ``weights[i, k] * source[start[i] + k]``.

    Every tap is inside the source, each row of weights sums to one, and ``start`` is monotonic.
    """

    start: NDArray[np.int64]
    weights: Floats

    @property
    def count(self) -> int:
        return int(self.weights.shape[1])

    def moved(self, offset: int) -> Taps:
        return Taps(self.start + offset, self.weights)

    def mirrored(self, length: int) -> Taps:
        """The same filter on a source of ``length`` that is stored backwards."""
        return Taps(length - self.count - self.start, self.weights[:, ::-1])


def taps(
    source: int,
    target: int,
    window: range,
    interpolation: Interpolation,
    *,
    antialias: bool,
    enlarging: bool,
) -> Taps:
    """The taps for the positions in ``window``, of a resize from ``source`` to ``target``.

    ``enlarging`` says that either axis of the picture grows: OpenCV's area filter then changes
    on both.
    """
    at = np.arange(window.start, window.stop, dtype=np.float64)
    scale = source / target
    if interpolation == "nearest":
        # Rounding decides which pixel a position on an edge takes. So this repeats each library's
        # own arithmetic: Pillow accumulates the step, and OpenCV inverts the ratio twice.
        if antialias:
            start = np.cumsum(np.r_[scale / 2, np.full(window.stop - 1, scale)])[window.start :]
        else:
            start = at * (1 / (target / source))
        weights = np.ones((len(at), 1))
    elif antialias:
        start, weights = _pillow(at, scale, source, interpolation)
    elif interpolation == "area":
        start, weights = (_area_enlarging if enlarging else _area)(at, source, target)
    else:
        radius = 1 if interpolation == "linear" else 2
        centre = (at + 0.5) * scale - 0.5
        start = np.floor(centre) - radius + 1
        distance = np.abs(start[:, None] + np.arange(2 * radius) - centre[:, None])
        weights = 1 - distance if interpolation == "linear" else cubic(distance, -0.75)
    return _inside(np.floor(start).astype(np.int64), weights, source)


def cubic(distance: Floats, a: float) -> Floats:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0.0))


def _area(at: Floats, source: int, target: int) -> tuple[Floats, Floats]:
    """Weight each source pixel by how much of it the output pixel covers."""
    left, right = at[:, None] * source / target, (at[:, None] + 1) * source / target
    edges = np.floor(left) + np.arange(ceil_div(source, target) + 1, dtype=np.float64)
    return edges[:, 0], np.maximum(np.minimum(edges + 1, right) - np.maximum(edges, left), 0)


def _area_enlarging(at: Floats, source: int, target: int) -> tuple[Floats, Floats]:
    """The two-tap filter that OpenCV uses in place of the area filter when it enlarges."""
    growth = target / source
    start = np.floor(at * (1 / growth))
    over = (at + 1 - (start + 1) * growth).astype(np.float32).astype(np.float64)
    share = np.where(over <= 0, 0, over - np.floor(over))
    return start, np.column_stack([1 - share, share])


def _pillow(at: Floats, scale: float, source: int, interpolation: str) -> tuple[Floats, Floats]:
    """A filter that widens as the picture shrinks, and is cut off at the picture's edges."""
    width = max(scale, 1.0)
    support = width * {"area": 0.5, "linear": 1.0, "cubic": 2.0}[interpolation]
    centre = (at[:, None] + 0.5) * scale
    position = np.floor(centre - support + 0.5) + np.arange(int(2 * support) + 2, dtype=np.float64)
    offset = (position - centre + 0.5) * (1 / width)
    if interpolation == "area":
        weights = ((offset > -0.5) & (offset <= 0.5)).astype(np.float64)
    elif interpolation == "linear":
        weights = np.maximum(1 - np.abs(offset), 0)
    else:
        weights = cubic(np.abs(offset), -0.5)
    stop = np.minimum(np.floor(centre + support + 0.5), source)
    return position[:, 0], weights * ((position >= 0) & (position < stop))


def _inside(start: NDArray[np.int64], weights: Floats, source: int) -> Taps:
    """Drop taps whose weights are all zero, and move the weight beyond an edge to its pixel."""
    used = np.flatnonzero((np.abs(weights) > 1e-9).any(axis=0))
    start, weights = start + used[0], weights[:, used[0] : used[-1] + 1]
    weights = weights / weights.sum(axis=1, keepdims=True)
    rows, wide = weights.shape
    count = min(wide, source)
    first = np.clip(start, 0, source - count)
    column = np.clip(start[:, None] + np.arange(wide), 0, source - 1) - first[:, None]
    cells = (np.arange(rows)[:, None] * count + column).ravel()
    folded = np.bincount(cells, weights.ravel(), rows * count).astype(np.float64)
    return Taps(first, folded.reshape(rows, count))


def as_words(values: Floats) -> NDArray[np.int32]:
    """Reinterpret values as the bits of float32, for a table that also holds integers."""
    return values.astype(np.float32).view(np.int32)


def pack_taps(filters: list[Taps], position: int) -> tuple[list[int], list[NDArray[np.int32]]]:
    """Pack each filter as the kernels' ``axis`` struct, with tables from word ``position`` on."""
    axes, tables = [], []
    for found in filters:
        length = len(found.start)
        axes += [found.count, length, position, position + length]
        tables += [found.start.astype(np.int32), as_words(found.weights.T.ravel())]
        position += length * (1 + found.count)
    return axes, tables
