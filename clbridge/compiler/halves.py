"""What fits in half precision: which constants do, and which layers cannot overflow it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import (
    CASTS,
    FLOAT16,
    HALF_MAX,
    HALF_TINY,
)
from clbridge.compiler.layers import (
    Gather,
    Layer,
    Scatter,
    Window,
)
from clbridge.compiler.views import View
from clbridge.symbolic import opaque

#: The result of these is at most 1.
BOUNDED = {"sigmoid", "tanh", "erf", "sin", "cos", "sign"}
CLIPS = {"floor_at", "cap_at"}
#: Their result is no larger than the largest of their arguments.
_SELECTING = {*CASTS, *CLIPS, "max", "min", "neg", "abs", "relu", "where"}


@opaque
def is_huge(number: Any) -> bool:
    """Whether a number is finite, but beyond half's range."""
    return bool(HALF_MAX < abs(float(number)) < np.inf)


def fits_in_half(array: NDArray[Any]) -> bool:
    """Whether the largest finite value neither overflows nor vanishes in half."""
    return not _range(array)


def _range(array: NDArray[Any]) -> int:
    peak = _largest(array)
    return 1 if peak > HALF_MAX else -1 if 0 < peak < HALF_TINY else 0


def _largest(array: NDArray[Any]) -> float:
    peak = max(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))


def _whole(x: View) -> View:
    return View(x.buffer, (x.buffer.size,), (1,), 0, x.steady)


def range_of(g: Builder, x: View) -> int:
    """Return 1 if a constant is too large for half, -1 if it is too small, and otherwise 0."""
    return int(g.derive(_range, _whole(x)).numpy())


def constant_fits(g: Builder, x: View) -> bool:
    return x.buffer.stored == FLOAT16 or not range_of(g, x)


def in_half(g: Builder, x: View) -> View:
    if x.buffer.stored == FLOAT16:
        return x
    return x.of(g.derive(np.ndarray.astype, _whole(x), FLOAT16, dtype=x.dtype).buffer)


def may_overflow(layer: Layer) -> bool:
    """Whether the layer stores in half a finite value that may be too large for it."""
    if layer.out.buffer.stored != FLOAT16:
        return False
    selects = isinstance(layer, Gather | Scatter) or (
        isinstance(layer, Window) and layer.mode in ("maximum", "mean")
    )
    fits: list[bool] = []
    for op, dtype, arguments, leaf in layer.expression:
        if op == "number":
            fits.append(not is_huge(leaf))
        elif not arguments:
            source = leaf or (layer.operands()[0] if selects else None)
            fits.append(source is not None and _is_small(source.buffer.stored))
        elif op in BOUNDED or (op in ("exact_cast", "bitcast") and dtype == FLOAT16):
            fits.append(True)
        else:
            fits.append(
                dtype.itemsize == 1 or (op in _SELECTING and all(fits[a] for a in arguments))
            )
    return not fits[-1]


def _is_small(dtype: np.dtype[Any]) -> bool:
    return dtype == FLOAT16 or dtype.itemsize == 1
