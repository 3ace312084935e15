"""How wide a GPU's kernel may load and store a tensor. access.cl describes the modes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.views import View, by_geometry
from clbridge.plans.layout import WIDEST_ACCESS, Shape
from clbridge.symbolic import opaque

NARROW, ALIGNED, WHOLE, REPEATED = range(4)

#: The most that padding may multiply a pixel's channels by. A product multiplies the padding too.
MAX_GROWTH = 1.5


def lanes_in(x: View) -> int:
    """The lanes of a vector that moves 16 bytes of floats or of halves."""
    return 8 if x.buffer.stored == FLOAT16 else 4


def is_aligned(x: View, lanes: int, steps: Iterable[int] = ()) -> bool:
    """Whether vectors along the first axis are aligned, also after any number of ``steps``."""
    buffer = x.buffer
    if x.strides[0] != 1 or buffer.counting:
        return False
    size = buffer.stored.itemsize
    unit = min(lanes, WIDEST_ACCESS // size)
    return buffer.alignment >= unit * size and _in_units(unit, x.shape, x.strides, x.offset, *steps)


@opaque
def _in_units(unit: int, shape: Shape, strides: Shape, *others: int) -> bool:
    return math.gcd(_row_step(shape, strides), *others) % unit == 0


@by_geometry
def _row_step(shape: Shape, strides: Shape) -> int:
    return math.gcd(*(stride for n, stride in zip(shape[1:], strides[1:], strict=True) if n != 1))


def loads_whole(x: View, lanes: int, steps: Iterable[int] = ()) -> bool:
    """Whether every vector, even the last, can be loaded wide."""
    return is_aligned(x, lanes, steps) and (x.buffer.slack or x.shape[0] % lanes == 0)


def mode_of(x: View, lanes: int, steps: Iterable[int], *, write: bool) -> int:
    if x.strides[0] == 0 and not write:
        return REPEATED
    if not is_aligned(x, lanes, steps):
        return NARROW
    return WHOLE if x.shape[0] % lanes == 0 or (x.buffer.slack and not write) else ALIGNED
