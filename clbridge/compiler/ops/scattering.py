"""Writing updates into a copy of a tensor, at constant or computed indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import BOOL, INT32
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Indexing, Scatter
from clbridge.compiler.ops.elementwise import modulo
from clbridge.compiler.ops.indexing import along, slices_of
from clbridge.compiler.ops.reductions import reduce
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, counter, full
from clbridge.integers import ceil_div
from clbridge.plans.layout import DType

#: The most updates that a GPU's work item applies in one launch, and the fewest that are worth one.
_SERIAL_UPDATES, _LEAST_UPDATES = 2**14, 16
_BUSY_ITEMS = 2**14  # Enough to fill a GPU.
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _scatter(
    g: Builder,
    x: View,
    aim: Callable[[View], tuple[View, View, Indexing]],
    updates: View,
    axis: int,
    reduction: Any,
) -> View:
    """Return a copy of ``x`` with the ``updates`` in it.

    ``aim`` takes that copy. It gives a view of it and the indices, both in the shape of the
    updates, and how the indices apply. Two updates can hit the same element only if their
    positions differ along ``axis``.
    """
    out = g.copy(x)
    target, index, indexing = aim(out)
    if updates.shape != target.shape or updates.dtype != target.dtype:
        raise ValueError("the shape or type of the updates does not match the indices and the data")
    if reduction not in ("none", *_REDUCTIONS):
        raise ValueError(f"it has no reduction called {reduction!r}")
    if x.dtype == BOOL and reduction == "add":
        reduction = "max"
    if reduction == "none":  # ONNX then forbids duplicate indices, so no update has to wait.
        g.add(Scatter(target, updates.repeat(0, 1), index.repeat(0, 1), indexing, reduction))
        return out

    def apply(into: View, arrange: Callable[[View], View], atomic: bool = False) -> None:
        """A work item takes the updates along the first axis that ``arrange`` gives in turn."""
        pair = [arrange(t.move(axis, 0)) for t in (updates, index)]
        most = updates.size + 1 if g.target.cpu else _SERIAL_UPDATES
        for start in range(0, pair[0].shape[0], most):
            values, places = (t.slice(0, start, start + most) for t in pair)
            g.add(Scatter(into, values, places, indexing, reduction, atomic))

    target, n, profile = target.pick(axis, 0), updates.shape[axis], g.target.profile
    busy = profile.compute_units if g.target.cpu else _BUSY_ITEMS
    if n <= _SERIAL_UPDATES or target.size >= busy or not (out.size and target.size):
        apply(target, lambda t: t)
        return out
    if x.dtype.itemsize < 4 and x.dtype.kind != "f":  # Atomics need whole words.
        wide = _scatter(g, g.cast(x, INT32), aim, g.cast(updates, INT32), axis, reduction)
        return g.cast(wide, x.dtype)

    # The updates are shared out among copies of the result, which are combined afterwards. If
    # enough copies would take much more memory than the updates do, a GPU's items share them.
    most = min(n // _LEAST_UPDATES, 2 * updates.size // out.size, ceil_div(busy, target.size))
    has_atomics = not g.target.cpu and (x.dtype.itemsize < 8 or profile.long_atomics)
    atomic = has_atomics and 4 * most * target.size < busy
    copies = g.new((count := max(most, 1), *out.shape), x.dtype)
    g.assign(copies.slice(0, 0, 1), x)
    g.assign(copies.slice(0, 1, None), full((), _neutral(reduction, x.dtype), x.dtype))
    first, each = target.of(copies.buffer), _LEAST_UPDATES if atomic else n // count
    rounds, rest = divmod(n, count * each)
    apply(
        first.splice(0, 0, (rounds, count), (0, out.size)),
        lambda t: t.slice(0, rest, None).split(0, rounds, count, each).move(2, 0),
        atomic,
    )
    apart = first.splice(0, 0, (rest,), (0 if atomic else out.size,))
    apply(apart, lambda t: t.slice(0, 0, rest).repeat(0, 1), atomic)
    return g.cast(reduce(g, _REDUCTIONS[reduction], copies, [0]), x.dtype).pick(0, 0)


def _neutral(reduction: str, dtype: DType) -> float:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max


def put_along(g: Builder, x: View, index: View, updates: View, axis: int, reduction: str) -> View:
    """A copy of ``x`` with the ``updates`` in it."""
    axis, index = x.axis(axis), g.stored(index)

    def aim(out: View) -> tuple[View, View, Indexing]:
        target, indexing = along(out, index, axis, False)
        return target, index, indexing

    return _scatter(g, x, aim, g.stored(updates), axis, reduction)


@rule("Scatter", "ScatterElements")
def scatter_elements(g: Builder, node: OnnxNode, x: View, index: View, updates: View) -> View:
    return put_along(g, x, index, updates, node.get("axis", 0), node.get("reduction", "none"))


@rule("ScatterND")
def scatter_nd(g: Builder, node: OnnxNode, x: View, index: View, updates: View) -> View:
    count, depth = math.prod(index.shape[:-1]), index.shape[-1]
    listed = g.stored(g.reshape(index, (count, depth)))
    updates = g.stored(g.reshape(updates, (count, *x.shape[depth:])))
    reduction = node.get("reduction", "none")
    return _scatter(g, x, lambda out: slices_of(out, listed, 0), updates, 0, reduction)


@rule("TensorScatter")
def tensor_scatter(
    g: Builder, node: OnnxNode, x: View, update: View, starts: View | None = None
) -> View:
    axis = x.axis(node.get("axis", -2))
    index = counter((update.shape[axis],), 0).repeat(1, *[1] * (x.rank - axis - 1))
    if starts:
        index = g.map("add", starts.repeat(1, *[1] * (x.rank - 1)), index)
    if node.get("mode") == "circular":
        index = modulo(g, index, x.shape[axis])
    return put_along(g, x, g.stored(index).broadcast(update.shape), update, axis, "none")
