"""Shapes, constants, branches and data movement."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder, computed
from clbridge.compiler.expressions import BOOL, FLOAT32, INT32, INT64
from clbridge.compiler.graph import Graph, OnnxNode, dtype_of
from clbridge.compiler.ops.indexing import take
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, broadcast_shape, constant, counter, full, table
from clbridge.integers import ceil_div
from clbridge.plans.layout import Shape

_NO_END = (2**31 - 1, 2**63 - 1)  # For ONNX Runtime, these also end a slice that runs backwards.


def axes_of(g: Builder, node: OnnxNode, axes: View | None, name: str = "axes") -> list[int] | None:
    """Read a list that is an attribute in older opsets, and an input in newer ones."""
    given = g.integers(axes) if axes else node.get(name)
    return None if given is None else list(given)


@rule("Identity", "OptionalGetElement")
def identity(g: Builder, node: OnnxNode, x: View | None) -> View:
    if x is None:
        raise ValueError("its optional input was left out")
    return x


@rule("OptionalHasElement")
def has_element(g: Builder, node: OnnxNode, x: View | None = None) -> View:
    return constant(x is not None)


@rule("If")
def branch(g: Builder, node: OnnxNode, condition: View) -> list[View]:
    """If the condition is a value on the device, the run waits to read it."""
    return g.call(chosen_branch(g, node, condition), {})


def chosen_branch(g: Builder, node: OnnxNode, condition: View) -> Graph:
    found: Graph = node.get("then_branch" if g.value(condition).item() else "else_branch")
    return found


@rule("Shape")
def shape_of(g: Builder, node: OnnxNode, x: View) -> View:
    return table(np.array, x.shape[node.get("start", 0) : node.get("end")], INT64)


@rule("Size")
def size_of(g: Builder, node: OnnxNode, x: View) -> View:
    return table(np.array, x.size, INT64)


@rule("ConstantOfShape")
def constant_of_shape(g: Builder, node: OnnxNode, shape: View) -> View:
    value, lengths = node.get("value", np.zeros(1, FLOAT32)), tuple(g.lengths(shape))
    g.check_size(lengths, value.dtype)
    return full(lengths, value.reshape(()), value.dtype)


@rule("Range")
def arange(g: Builder, node: OnnxNode, *inputs: View) -> View:
    dtype = inputs[0].dtype
    start, limit, delta = (
        g.value(x).item() if dtype.kind == "f" else g.lengths(x)[0] for x in inputs
    )
    n = max(
        math.ceil((limit - start) / delta) if dtype.kind == "f" else -((start - limit) // delta), 0
    )
    g.check_size((n,), INT64)
    steps = table(np.arange, n) if g.folds((n,), inputs) else counter((n,), 0)
    steps = g.cast(steps, computed(dtype))
    return g.cast(g.map("add", g.map("mul", steps, delta), start), dtype)


@rule("EyeLike")
def eye_like(g: Builder, node: OnnxNode, x: View) -> View:
    ones = g.map("equal", _diagonals(g, x.shape), node.get("k", 0))
    return g.cast(ones, dtype_of(node.get("dtype")) if node.get("dtype") else x.dtype)


def _diagonals(g: Builder, shape: Shape) -> View:
    """For each element of a matrix, its column less its row."""
    return g.map("sub", counter(shape[-2:], 1), counter(shape[-2:], 0))


@rule("Trilu")
def trilu(g: Builder, node: OnnxNode, x: View, k: View | None = None) -> View:
    pair = [g.reshape(k, ()) if k else 0, _diagonals(g, x.shape)]
    return g.map("where", g.map("at_most", *pair[:: 1 if node.get("upper", 1) else -1]), x, 0)


@rule("Reshape")
def reshape(g: Builder, node: OnnxNode, x: View, shape: View | None = None) -> View:
    lengths = g.lengths(shape) if shape else list(node.get("shape", ()))
    if not node.get("allowzero"):
        lengths = [length or x.shape[axis] for axis, length in enumerate(lengths)]
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size // (-math.prod(lengths) or 1)
    return g.reshape(x, lengths)


@rule("Flatten")
def flatten(g: Builder, node: OnnxNode, x: View) -> View:
    axis = node.get("axis", 1)
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(g: Builder, node: OnnxNode, x: View, axes: View | None = None) -> View:
    given = axes_of(g, node, axes) or [axis for axis, length in enumerate(x.shape) if length == 1]
    dropped = {x.axis(axis) for axis in given}
    return g.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in dropped])


@rule("Unsqueeze")
def unsqueeze(g: Builder, node: OnnxNode, x: View, axes: View | None = None) -> View:
    given = axes_of(g, node, axes) or []
    for axis in sorted(range(x.rank + len(given))[axis] for axis in given):
        x = x.repeat(axis, 1)
    return x


@rule("Transpose")
def transpose(g: Builder, node: OnnxNode, x: View) -> View:
    axes = node.get("perm", range(x.rank)[::-1])
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"{list(axes)} is not a permutation of its axes")
    return x.transpose(*axes)


@rule("Expand")
def expand(g: Builder, node: OnnxNode, x: View, shape: View) -> View:
    lengths = tuple(g.lengths(shape))
    result = broadcast_shape(x.shape, lengths)
    full(lengths, 0, BOOL).broadcast(result)  # It must broadcast too.
    g.check_size(result, x.dtype)
    return x.broadcast(result)


@rule("Tile")
def tile(g: Builder, node: OnnxNode, x: View, repeats: View) -> View:
    counts = g.integers(repeats)
    shape = [length * count for length, count in zip(x.shape, counts, strict=True)]
    for axis in reversed(range(x.rank)):
        x = x.repeat(axis, counts[axis])
    return g.reshape(x, shape)


@rule("Slice")
def slice_node(g: Builder, node: OnnxNode, x: View, *inputs: View | None) -> View:
    given = list(zip((*inputs, *[None] * 4), ("starts", "ends", "axes", "steps"), strict=False))
    starts, ends = (g.lengths(view) if view else node.get(name, ()) for view, name in given[:2])
    axes, steps = (axes_of(g, node, view, name) or [] for view, name in given[2:])
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[place] if axes else place, steps[place] if steps else 1
        if step < 0 and end in _NO_END:
            end = -x.shape[axis] - 1
        # ONNX clamps a start before the first element, where Python would give an empty slice.
        x = x.slice(axis, max(start, -x.shape[axis]), end, step)
    return x


@rule("Crop")
def crop(g: Builder, node: OnnxNode, x: View) -> View:
    left, top, right, bottom = node.get("border")
    height, width = node.get("scale", (x.shape[2] - top - bottom, x.shape[3] - left - right))
    return x.slice(2, top, top + height).slice(3, left, left + width)


@rule("Split")
def split(g: Builder, node: OnnxNode, x: View, lengths: View | None = None) -> list[View]:
    axis, count = x.axis(node.get("axis", 0)), len(node.outputs)
    n, each = x.shape[axis], ceil_div(x.shape[axis], count)
    parts = axes_of(g, node, lengths, "split") or [min(each, n - i * each) for i in range(count)]
    return _pieces(x, axis, parts)


def _pieces(x: View, axis: int, parts: list[int]) -> list[View]:
    if sum(parts) != x.shape[axis] or min(parts, default=0) < 0:
        raise ValueError(f"axis {axis} does not split into {parts}")
    return [x.slice(axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(parts)])]


@rule("SplitToSequence+SequenceAt")
def picked_split(g: Builder, node: OnnxNode, x: View, lengths: View | None = None) -> list[View]:
    axis = x.axis(node.get("axis", 0))
    n, parts = x.shape[axis], g.integers(lengths) if lengths else [1]
    if lengths is None or not lengths.rank:  # One length serves for all the parts.
        parts = [min(parts[0], n - start) for start in range(0, n, parts[0])]
    pieces = _pieces(x, axis, parts)
    picked = [pieces[place] for place in node.get("places")]
    return picked if lengths or node.get("keepdims", 1) else [y.pick(axis, 0) for y in picked]


@rule("Concat")
def concat(g: Builder, node: OnnxNode, *parts: View) -> View:
    return g.concat(parts, node.get("axis", 1))


@rule("Pad")
def pad(
    g: Builder,
    node: OnnxNode,
    x: View,
    pads: View | None = None,
    fill: View | None = None,
    axes: View | None = None,
) -> View:
    widths, mode = axes_of(g, node, pads, "pads") or [], node.get("mode", "constant")
    padded = g.integers(axes) if axes else range(x.rank)
    before, after = [0] * x.rank, [0] * x.rank
    for axis, low, high in zip(padded, widths[: len(padded)], widths[len(padded) :], strict=True):
        before[axis], after[axis] = low, high
    if mode == "constant":
        value = g.reshape(fill, ()) if fill and fill.size else None
        return g.pad(
            x, before, after, value or (node.get("value") and full((), node.get("value"), x.dtype))
        )
    x = g.pad(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    for axis, pair in enumerate(zip(before, after, strict=True)):
        if max(pair) > 0:
            g.check_size((x.shape[axis] + max(pair),), INT32)
            x = take(g, x, table(_padded_places, x.shape[axis], pair, mode), axis)
    return x


def _padded_places(length: int, widths: tuple[int, int], mode: Any) -> NDArray[Any]:
    return np.pad(np.arange(length, dtype=INT32), np.maximum(widths, 0), mode)


def interleave(g: Builder, x: View, shape: Sequence[int]) -> View:
    """[N, C, a, i, b, j, ...] as [N, C, a * i, b * j, ...], with the channels last in memory."""
    return g.reshape(x.move(1, -1), (shape[0], *shape[2:], shape[1])).move(-1, 1)


@rule("DepthToSpace")
def depth_to_space(g: Builder, node: OnnxNode, x: View) -> View:
    (batch, depth, height, width), side = x.shape, node.get("blocksize")
    channels = depth // side**2
    if node.get("mode", "DCR") == "DCR":
        blocks = x.split(1, side, side, channels).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.split(1, channels, side, side).transpose(0, 1, 4, 2, 5, 3)
    return interleave(g, blocks, (batch, channels, height * side, width * side))


@rule("SpaceToDepth")
def space_to_depth(g: Builder, node: OnnxNode, x: View) -> View:
    (batch, channels, height, width), side = x.shape, node.get("blocksize")
    blocks = x.split(3, width // side, side).split(2, height // side, side)
    depth = (3, 5, 1) if node.get("mode", "DCR") == "DCR" else (1, 3, 5)
    shape = batch, height // side, width // side, channels * side**2
    return g.reshape(blocks.transpose(0, 2, 4, *depth), shape).move(-1, 1)
