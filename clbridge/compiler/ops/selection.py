"""The operators that select some of their input, so that the data decide the size of the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from clbridge.compiler.builder import Builder, NeedsCount
from clbridge.compiler.expressions import BOOL, FLOAT32, INT32, INT64
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Compaction, Suppression
from clbridge.compiler.ops.indexing import take, take_along
from clbridge.compiler.ops.reductions import reduce, scan
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, constant, full, table
from clbridge.integers import ceil_div
from clbridge.plans.layout import Shape, dense_strides


def _select(g: Builder, flags: View, finish: Callable[..., View], *carried: View) -> View:
    """Give ``finish(g, places, *carried)``, where ``places`` numbers the flags that are set."""
    if flags.known or not flags.size:
        return finish(g, constant(np.flatnonzero(g.value(flags)), INT32), *carried)
    blocks = ceil_div(flags.size, Compaction.BLOCK)
    flags = g.copy(flags)  # It makes each true a 1, whatever byte the caller's memory has for it.
    flags = g.pad(g.reshape(flags, (flags.size,)), [0], [-flags.size % Compaction.BLOCK])
    flags = flags.split(0, blocks, Compaction.BLOCK)
    ends = scan(g, "sum", reduce(g, "sum", flags, [1], dtype=INT32).pick(1, 0))
    rest = functools.partial(_selected, finish)
    raise NeedsCount(rest, (ends.pick(0, blocks - 1), flags, ends, *carried))


def _selected(
    finish: Callable[..., View],
    g: Builder,
    node: OnnxNode,
    count: View,
    flags: View,
    ends: View,
    *carried: View,
) -> View:
    places = g.new(tuple(g.lengths(count)), INT32)
    if places.size:
        g.add(Compaction(places.strided(ends.shape, (0,)), flags, ends))
    return finish(g, places, *carried)


def _coordinates(g: Builder, places: View, *, shape: Shape) -> View:
    """As ``numpy.unravel_index``, with a row for each axis."""
    steps, lengths = (
        table(np.array, n, INT32).repeat(1, 1) for n in (dense_strides(shape, 1), shape)
    )
    return g.cast(g.map("fmod", g.map("div", places, steps), lengths), INT64)


@rule("NonZero")
def nonzero(g: Builder, node: OnnxNode, x: View) -> View:
    """The run waits to read the size of the result."""
    # As in ONNX Runtime, a scalar counts as a vector.
    return _select(g, g.cast(x, BOOL), functools.partial(_coordinates, shape=x.shape or (1,)))


@rule("Compress")
def compress(g: Builder, node: OnnxNode, x: View, condition: View) -> View:
    """The run waits to read the size of the result."""
    x, axis = g.reshape(x, (x.size,)) if node.get("axis") is None else x, node.get("axis", 0)
    flags = condition.slice(0, 0, x.shape[x.axis(axis)])
    return _select(g, flags, lambda g, places, x: take(g, x, places, axis, trusted=True), x)


@rule("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    node: OnnxNode,
    boxes: View,
    scores: View,
    most: View | None = None,
    iou: View | None = None,
    least: View | None = None,
) -> View:
    """The run waits to read the size of the result."""
    batch, classes, n = scores.shape
    if boxes.shape != (batch, n, 4):
        raise ValueError(f"its scores need boxes of the shape {[batch, n, 4]}")
    limit = min(g.integers(most)[0], n) if most else 0
    if limit <= 0 or not scores.size:
        return g.new((0, 3), INT64)
    iou = g.reshape(iou, ()) if iou else full((), 0, FLOAT32)
    iou = g.within(iou, 0, 1, "has an iou_threshold outside 0 to 1")
    if least:  # The kernel leaves out a score of minus infinity.
        scores = g.map("where", g.map("less", g.reshape(least, ()), scores), scores, -math.inf)
    else:
        scores = g.map("max", scores, float(np.finfo(FLOAT32).min))
    if centred := bool(node.get("center_point_box")):  # A box of negative size overlaps nothing.
        boxes = g.map("max", boxes, constant([-math.inf, -math.inf, 0, 0], boxes.dtype))

    rows = batch * classes
    kept = g.new((rows, limit), INT32)
    boxes = g.reshape(boxes.repeat(1, classes), (rows, n, 4))
    g.add(Suppression(kept, boxes, g.reshape(scores, (rows, n)), iou, centred))

    def finish(g: Builder, places: View, kept: View) -> View:
        owners = _coordinates(g, g.map("div", places, limit), shape=(batch, classes))
        chosen = take_along(g, g.reshape(kept, (kept.size,)), places, 0, trusted=True)
        return g.concat([owners, g.cast(chosen, INT64).repeat(0, 1)], 0).transpose(1, 0)

    return _select(g, g.map("at_most", 0, kept), finish, kept)
