"""Gathering, with constant or computed indices."""

from __future__ import annotations

import numpy as np

from clbridge.compiler.builder import MAX_AXES, Builder, Declined
from clbridge.compiler.expressions import INT64
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import (
    Gather,
    Indexing,
)
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, counter
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque


def _indexing(index: View, lengths: Shape, steps: Shape, trusted: bool) -> Indexing:
    """``index`` has coordinates on its last axis."""
    if index.dtype.kind != "i" or len(lengths) > MAX_AXES:
        raise Declined(f"its indices are not signed integers, or address over {MAX_AXES} axes")
    if index.known and not trusted and _out_of_range(index, lengths):
        raise ValueError("an index is out of range")
    complaint = None if index.known or trusted else "was given an index that is out of range"
    return Indexing(len(lengths), index.strides[-1], lengths, steps, complaint)


@opaque
def _out_of_range(index: View, lengths: Shape) -> bool:
    given = index.numpy()
    return bool(((given >= lengths) | (given < np.negative(lengths))).any())


def _gather(g: Builder, out: View, x: View, index: View, indexing: Indexing) -> View:
    g.add(Gather(out, x, index, indexing))
    return out


def take(g: Builder, x: View, index: View, axis: int, *, trusted: bool = False) -> View:
    """As ``numpy.take``. ``trusted`` indices are known to be in range."""
    axis, x, index = x.axis(axis), g.stored(x), g.stored(index)
    n, shape = x.shape[axis], x.splice(axis, 1, index.shape, ()).shape
    if index.known and index.size == 1 and index.dtype.kind == "i":
        if not -n <= (place := g.integers(index)[0]) < n:
            raise ValueError("an index is out of range")
        return x.pick(axis, place + n if place < 0 else place).repeat(axis, *index.shape)
    indexing = _indexing(index.repeat(index.rank, 1), (n,), (x.strides[axis],), trusted)
    if g.folds(shape, [x, index]):
        return g.derive(np.take, x, index, axis, dtype=x.dtype)
    out = g.like(shape, x.dtype, x) if index.rank == 1 else g.new(shape, x.dtype)
    spread = index.repeat(index.rank, *shape[axis + index.rank :]).repeat(0, *shape[:axis])
    return _gather(g, out, x.pick(axis, 0).repeat(axis, *index.shape), spread, indexing)


@rule("Gather")
def gather(g: Builder, node: OnnxNode, x: View, index: View) -> View:
    return take(g, x, index, node.get("axis", 0))


def along(x: View, index: View, axis: int, trusted: bool) -> tuple[View, Indexing]:
    """View ``x`` in the shape of ``index``, with stride 0 along ``axis``.

    The second result says how the indices apply to that axis.
    """
    others = zip(x.pick(axis, 0).shape, index.pick(axis, 0).shape, strict=True)
    if any(wanted > own for own, wanted in others):
        raise ValueError("the indices are longer than the data on an axis that is not indexed")
    parts = index.repeat(index.rank, 1), (x.shape[axis],), (x.strides[axis],)
    still = x.strided(index.shape, x.splice(axis, 1, (1,), (0,)).strides)
    return still, _indexing(*parts, trusted)


def take_along(g: Builder, x: View, index: View, axis: int, *, trusted: bool = False) -> View:
    """As ``numpy.take_along_axis``."""
    index = g.stored(index)
    source, indexing = along(g.stored(x), index, x.axis(axis), trusted)
    return _gather(g, g.like(index.shape, x.dtype, index), source, index, indexing)


@rule("GatherElements")
def gather_elements(g: Builder, node: OnnxNode, x: View, index: View) -> View:
    return take_along(g, x, index, node.get("axis", 0))


def slices_of(x: View, index: View, batch: int) -> tuple[View, View, Indexing]:
    """For the ND operators: ``x`` and ``index`` in the shape of the slices that are picked."""
    *outer, depth = index.shape
    if batch + depth > x.rank or x.shape[:batch] != index.shape[:batch]:
        raise ValueError("the shape of the indices does not match that of the data")
    picked = np.s_[batch : batch + depth]
    indexing = _indexing(index, x.shape[picked], x.strides[picked], False)
    slices = x.splice(batch, depth, (), ()).repeat(batch, *outer[batch:])
    return slices, index.pick(-1, 0).repeat(len(outer), *x.shape[batch + depth :]), indexing


@rule("GatherND")
def gather_nd(g: Builder, node: OnnxNode, x: View, index: View) -> View:
    slices, spread, indexing = slices_of(g.stored(x), g.stored(index), node.get("batch_dims", 0))
    return _gather(g, g.new(slices.shape, x.dtype), slices, spread, indexing)


@rule("OneHot")
def one_hot(g: Builder, node: OnnxNode, index: View, depth: View, values: View) -> View:
    (n,), axis = g.integers(depth), range(index.rank + 1)[node.get("axis", -1)]
    index = g.cast(index, INT64).repeat(axis, 1)
    # ONNX Runtime counts from the end even before opset 11.
    index = g.map("where", g.map("less", index, 0), g.map("add", index, n), index)
    hot = g.map("equal", index, counter(index.splice(axis, 1, (n,), (0,)).shape, axis))
    return g.map("where", hot, values.slice(0, 1, 2).pick(0, 0), values.pick(0, 0))


@rule("ReverseSequence")
def reverse_sequence(g: Builder, node: OnnxNode, x: View, lengths: View) -> View:
    time, batch = node.get("time_axis", 0), node.get("batch_axis", 1)
    lengths = g.within(lengths, 0, x.shape[time], f"has sequence_lens outside 0 to {x.shape[time]}")
    steps, ends = counter(x.shape[:2], time), lengths.repeat(1 - batch, 1)
    mirrored = g.map("sub", g.map("sub", ends, 1), steps)
    index = g.map("where", g.map("less", steps, ends), mirrored, steps)
    return take_along(g, x, index.repeat(2, *x.shape[2:]), time)
