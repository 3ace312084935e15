"""Reductions, cumulative sums, ranking, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder, Declined, computed
from clbridge.compiler.expressions import FLOAT32, FLOAT64, INT32, INT64
from clbridge.compiler.graph import OnnxNode, dtype_of
from clbridge.compiler.layers import (
    Merge,
    Normalisation,
    Reduction,
    Scan,
)
from clbridge.compiler.ops.indexing import take_along
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, broadcast_shape, counter, full
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import DType, Shape

#: The most values that one layer combines into one. A longer row is shared out in parts.
_LONGEST = 2**13
#: On a GPU, a few long columns are first reduced in parts of this size, to use more cores.
_COLUMN_PART = 2**8
_LONGEST_NORMALISED = 2**18
#: The most terms that a GPU's work item adds in turn. Each can lose 6e-8 of the sum.
_TERMS_PER_ITEM = 2**9
_LONGEST_SCAN = 2**10
#: Too few to fill a GPU with one work item each.
FEW_OUTPUTS = 4096


def reduce(
    g: Builder,
    op: Any,
    x: View,
    axes: Sequence[int],
    factor: View | None = None,
    dtype: DType | None = None,
) -> View:
    """The sum, mean, prod, max or min along ``axes``, which are kept. float16 gives float32.

    A sum may have a ``factor`` of the same shape for its terms, and a wider ``dtype``.
    """
    reduced, dtype = {x.axis(axis) for axis in axes}, dtype or computed(x.dtype)
    if op == "mean":
        count = math.prod(x.shape[axis] for axis in reduced) or 1  # As ONNX Runtime does.
        if x.dtype.kind != "f":
            return _integer_mean(g, x, axes, count)
        return g.map("div", reduce(g, "sum", x, axes), count)
    shape = tuple(1 if axis in reduced else length for axis, length in enumerate(x.shape))
    given = [x, factor] if factor else [x]
    if not reduced or (x.size and g.folds(shape, given)):
        x = g.cast(x, dtype)
        x = g.map("mul", x, g.cast(factor, dtype)) if factor else x
        if x.known or not reduced:
            return g.derive(_fold, op, x, tuple(reduced)) if reduced else x
        factor, given = None, [x]
    inner = [axis for axis in x.order() if axis in reduced]
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    merged = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in inner))
    rows = [t.transpose(*kept, *inner).reshaped(merged) for t in given]
    if not all(rows):  # The reduced axes cannot be merged into one stride.
        return reduce(g, op, reduce(g, op, x, inner[-1:], factor, dtype), inner[:-1])
    return g.reshape(_reduce_rows(g, op, [t for t in rows if t], dtype), shape)


def _fold(op: str, x: NDArray[Any], axes: Shape) -> NDArray[Any]:
    wide = x.astype(FLOAT64) if x.dtype.kind == "f" else x
    return np.asarray(getattr(np, op)(wide, axes, keepdims=True)).astype(x.dtype)


def _integer_mean(g: Builder, x: View, axes: Sequence[int], count: int) -> View:
    """The mean, truncated towards zero. No sum on the way to it wraps."""
    if x.dtype.itemsize < 8:
        return g.map("div", reduce(g, "sum", x, axes, dtype=INT64), count)
    whole, rest = (reduce(g, "sum", g.map(op, x, count), axes) for op in ("div", "fmod"))
    whole, rest = g.map("add", whole, g.map("div", rest, count)), g.map("fmod", rest, count)
    if x.dtype.kind == "u":
        return whole
    signs = g.map("sign", whole), g.map("sign", rest)
    opposed = g.map("less", g.map("mul", *signs), 0)
    return g.map("where", opposed, g.map("add", whole, signs[1]), whole)


def _reduce_rows(
    g: Builder, op: Any, terms: list[View], dtype: DType, out: View | None = None
) -> View:
    """Reduce along the last axis, and remove that axis. A second of ``terms`` is a factor."""
    terms, target = [g.stored(t) for t in terms], g.target
    x = terms[0]
    n, part = x.shape[-1], _longest(g, _LONGEST)
    apart = not target.cpu and abs(x.strides[-1]) != 1
    if apart and 4 * _COLUMN_PART < n > x.size // FEW_OUTPUTS:
        part = _COLUMN_PART
    if n > part:
        count, rest = divmod(n, part)
        whole = [t.slice(-1, 0, n - rest).split(x.rank - 1, count, part) for t in terms]
        parts = g.new((*x.shape[:-1], ceil_div(n, part)), dtype, whole[0].pick(-1, 0).order())
        _reduce_rows(g, op, whole, dtype, parts.slice(-1, 0, count))
        if rest:
            ends = [t.slice(-1, n - rest, n) for t in terms]
            _reduce_rows(g, op, ends, dtype, parts.pick(-1, count))
        return _reduce_rows(g, op, [parts], dtype, out)
    first = x.pick(-1, 0)
    out = out or g.new(first.shape, dtype, first.order())
    g.add(Reduction(out, x, op, *terms[1:]))
    return out


def _longest(g: Builder, limit: int) -> int:
    """Shorten a row on a GPU, until a work group can sum it precisely."""
    return limit if g.target.cpu else min(limit, _TERMS_PER_ITEM * g.target.profile.group)


def _axes(g: Builder, node: OnnxNode, x: View, axes: View | None) -> Sequence[int]:
    given = g.integers(axes) if axes else node.get("axes")
    return given or (() if node.get("noop_with_empty_axes") else range(x.rank))


def _kept(g: Builder, node: OnnxNode, y: View, axes: Sequence[int]) -> View:
    dropped = () if node.get("keepdims", 1) else {y.axis(axis) for axis in axes}
    return g.reshape(y, [length for axis, length in enumerate(y.shape) if axis not in dropped])


def _log_sum_exp(g: Builder, x: View, axes: Sequence[int]) -> View:
    top = reduce(g, "max", x, axes)
    top = g.map("where", g.map("less", g.map("abs", top), math.inf), top, 0)
    powers = g.map("exp", g.map("sub", g.widen(x), top))
    return g.map("add", g.map("log", reduce(g, "sum", powers, axes)), top)


def _sum_of_squares(g: Builder, x: View, axes: Sequence[int]) -> View:
    return reduce(g, "sum", x, axes, x)


_REDUCTIONS: dict[str, Callable[[Builder, View, Sequence[int]], View]] = {
    "ReduceSum": lambda g, x, axes: reduce(g, "sum", x, axes),
    "ReduceMean": lambda g, x, axes: reduce(g, "mean", x, axes),
    "ReduceProd": lambda g, x, axes: reduce(g, "prod", x, axes),
    "ReduceMax": lambda g, x, axes: reduce(g, "max", x, axes),
    "ReduceMin": lambda g, x, axes: reduce(g, "min", x, axes),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda g, x, axes: reduce(g, "sum", g.map("abs", x), axes),
    "ReduceL2": lambda g, x, axes: g.map("sqrt", _sum_of_squares(g, x, axes)),
    "ReduceLogSum": lambda g, x, axes: g.map("log", reduce(g, "sum", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_REDUCTIONS)
def reduction(g: Builder, node: OnnxNode, x: View, given: View | None = None) -> View:
    axes, source = _axes(g, node, x, given), x
    if x.dtype.kind != "f" and node.op_type.startswith(("ReduceL2", "ReduceLog")):
        source = g.cast(x, FLOAT64)
    return _kept(g, node, g.cast(_REDUCTIONS[node.op_type](g, source, axes), x.dtype), axes)


def _arg_best(g: Builder, op: str, x: View, axis: int, *, last: bool = False) -> View:
    """The index of the max or the min, as int32. NaN wins, as it does in NumPy."""
    n, wide = x.shape[axis], g.widen(x)
    if not n:
        raise ValueError(f"axis {axis} is empty")
    best = g.map("or", g.map("equal", wide, reduce(g, op, x, [axis])), g.map("unequal", x, x))
    places = g.map("where", best, g.cast(counter(x.shape, axis), INT32), -1 if last else n)
    return reduce(g, "max" if last else "min", places, [axis])


@rule("ArgMax", "ArgMin")
def arg_best(g: Builder, node: OnnxNode, x: View) -> View:
    axis, last = x.axis(node.get("axis", 0)), bool(node.get("select_last_index"))
    index = _arg_best(g, node.op_type[3:].lower(), x, axis, last=last)
    return _kept(g, node, g.cast(index, INT64), [axis])


def scan(g: Builder, op: Any, x: View) -> View:
    """Running totals along the last axis."""
    n, combine = x.shape[-1], "add" if op == "sum" else "mul"
    if n > _LONGEST_SCAN:  # Scan in blocks, then add the earlier blocks' total to each.
        blocks = _padded(g, op, x, 0, -n % _LONGEST_SCAN)
        blocks = scan(g, op, blocks.split(x.rank - 1, ceil_div(n, _LONGEST_SCAN), _LONGEST_SCAN))
        earlier = _padded(g, op, scan(g, op, blocks.pick(-1, _LONGEST_SCAN - 1)), 1, -1)
        totals = g.map(combine, blocks, earlier.repeat(x.rank, 1))
        return g.reshape(totals, (*x.shape[:-1], round_up(n, _LONGEST_SCAN))).slice(-1, 0, n)
    out = g.new(x.shape, x.dtype, x.order())
    g.add(Scan(out, x, op))
    return out


def _padded(g: Builder, op: str, x: View, before: int, after: int) -> View:
    zeros = [0] * (x.rank - 1)
    return g.pad(x, [*zeros, before], [*zeros, after], full((), op == "prod", x.dtype))


@rule("CumSum", "CumProd")
def cumulative(g: Builder, node: OnnxNode, x: View, axis: View) -> View:
    """If the axis is a value on the device, the run waits to read it."""
    (along,), op = g.integers(axis), node.op_type[3:].lower()
    step = -1 if node.get("reverse") else 1
    rows = g.widen(x).move(along, -1).slice(-1, None, None, step)
    if not x.size:
        return x
    if node.get("exclusive"):
        rows = _padded(g, op, rows, 1, -1)
    return g.cast(scan(g, op, rows).slice(-1, None, None, step).move(-1, along), x.dtype)


@rule("TopK")
def top_k(g: Builder, node: OnnxNode, x: View, count: View | None = None) -> list[View]:
    axis, k = x.axis(node.get("axis", -1)), g.integers(count)[0] if count else node.get("k")
    rows, span = g.stored(x).move(axis, 0), 1
    n, order = rows.shape[0], None
    if not 0 <= k <= n:
        raise ValueError(f"k is {k}, but the axis has {n} values")
    while span < n or order is None:
        merged = g.new((*rows.shape[1:], ceil_div(n, span) * min(span, k)), INT32).move(-1, 0)
        g.add(Merge(merged, rows, order, span, k, bool(node.get("largest", 1))))
        order, span = merged, span * Merge.FAN_IN
    index = order.slice(0, 0, k).move(0, axis)
    return [take_along(g, x, index, axis, trusted=True), g.cast(index, INT64)]


def normalise(g: Builder, mode: Any, x: View, axes: Sequence[int], epsilon: float = 0.0) -> View:
    """Apply one of ``Normalisation``'s modes over all of ``axes``. float16 gives float32."""
    inner = [axis for axis in x.order() if axis in axes]
    outer = [axis for axis in range(x.rank) if axis not in axes]
    n = math.prod(x.shape[axis] for axis in axes)
    out = g.like(x.shape, computed(x.dtype), x)
    source, target = (
        t.transpose(*inner, *outer).reshaped((n, *(x.shape[axis] for axis in outer)))
        for t in (x, out)
    )
    # Where a row is not contiguous, separate reductions read memory in a better order.
    # They also fill a CPU's vectors where the rows are many and very short.
    short = g.target.cpu and 1 < n <= 4 and x.size >= 1024
    suitable = n <= _longest(g, _LONGEST_NORMALISED) and not short
    if source and target and suitable and (n == 1 or abs(source.strides[0]) == 1):
        g.add(Normalisation(target, source, mode, epsilon))
        return out
    if mode != "root_mean_square":
        x = g.map("sub", g.widen(x), reduce(g, "mean" if mode == "standardise" else "max", x, axes))
    if not mode.endswith("softmax"):
        return g.map("mul", g.widen(x), _inverse_deviation(g, x, axes, epsilon))
    powers = g.map("exp", x)
    total = reduce(g, "sum", powers, axes)
    return (
        g.map("div", powers, total) if mode == "softmax" else g.map("sub", x, g.map("log", total))
    )


def _inverse_deviation(g: Builder, centred: View, axes: Sequence[int], epsilon: float) -> View:
    n = math.prod(centred.shape[axis] for axis in axes)
    variance = g.map("div", _sum_of_squares(g, centred, axes), n)
    return g.map("div", 1, g.map("sqrt", g.map("add", variance, epsilon)))


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(g: Builder, node: OnnxNode, x: View) -> View:
    axis = x.axis(node.get("axis", -1 if node.opset >= 13 else 1))
    axes = [axis] if node.opset >= 13 else range(axis, x.rank)
    if not x.size:
        return x
    if node.op_type != "Hardmax":
        return g.cast(
            normalise(g, "softmax" if node.op_type == "Softmax" else "log_softmax", x, axes),
            x.dtype,
        )
    rows = x if node.opset >= 13 else g.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    first = g.cast(_arg_best(g, "max", rows, axis), INT64)
    return g.reshape(g.cast(g.map("equal", first, counter(rows.shape, axis)), x.dtype), x.shape)


def scaled(g: Builder, y: View, scale: View, bias: View | None, dtype: DType) -> View:
    y = g.map("mul", y, g.cast(scale, y.dtype).broadcast(y.shape))
    return g.cast(g.map("add", y, g.cast(bias, y.dtype).broadcast(y.shape)) if bias else y, dtype)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalisation(
    g: Builder, node: OnnxNode, x: View, scale: View, bias: View | None = None
) -> list[View]:
    axes, epsilon = range(x.axis(node.get("axis", -1)), x.rank), node.get("epsilon", 1e-5)
    mode = "standardise" if node.op_type == "LayerNormalization" else "root_mean_square"
    outputs = [scaled(g, normalise(g, mode, x, axes, epsilon), scale, bias, scale.dtype)]
    if len(node.outputs) > 1:
        stash = dtype_of(node.get("stash_type", 1))
        if mode == "root_mean_square":
            return [*outputs, g.cast(_inverse_deviation(g, x, axes, epsilon), stash)]
        mean = reduce(g, "mean", x, axes)
        inverse = _inverse_deviation(g, g.map("sub", g.widen(x), mean), axes, epsilon)
        outputs += [g.cast(mean, stash), g.cast(inverse, stash)]
    return outputs


@rule("Sub+Div")
def spelt_out_layer_normalisation(g: Builder, node: OnnxNode, x: View, epsilon: View) -> View:
    y = normalise(g, "standardise", x, [x.rank - 1], g.value(epsilon).item())
    return g.cast(y, x.dtype).broadcast(broadcast_shape(x.shape, epsilon.shape))


def per_channel(values: View, x: View) -> View:
    """Add axes to a vector, so that it broadcasts along axis 1 of ``x``."""
    return values.repeat(values.rank, *[1] * (x.rank - 1 - values.rank))


@rule("InstanceNormalization", "GroupNormalization")
def group_normalisation(g: Builder, node: OnnxNode, x: View, scale: View, bias: View) -> View:
    groups = node.get("num_groups", x.shape[1])
    return standardised(g, x, groups, scale, bias, node.get("epsilon", 1e-5))


def standardised(g: Builder, x: View, groups: int, scale: View, bias: View, epsilon: float) -> View:
    """Normalise each group of channels of each image."""
    grouped = x.split(1, groups, x.shape[1] // groups)
    y = normalise(g, "standardise", grouped, range(2, x.rank + 1), epsilon)
    # Before opset 21, GroupNormalization had a scale for each group and not for each channel.
    scale, bias = (per_channel(t.split(0, groups, t.shape[0] // groups), y) for t in (scale, bias))
    return g.reshape(scaled(g, y, scale, bias, x.dtype), x.shape)


def normalisation_factors(g: Builder, node: OnnxNode, *statistics: View) -> tuple[View, View]:
    """A batch normalisation's scale, bias, mean and variance, as one scale and one shift."""
    dtype = np.result_type(FLOAT32, *(x.dtype for x in statistics))
    scale, bias, mean, variance = (g.cast(x, dtype) for x in statistics)
    scale = g.map("div", scale, g.map("sqrt", g.map("add", variance, node.get("epsilon", 1e-5))))
    return scale, g.map("sub", bias, g.map("mul", mean, scale))


@rule("BatchNormalization")
def batch_normalisation(
    g: Builder, node: OnnxNode, x: View, scale: View, bias: View, *running: View
) -> list[View]:
    statistics, outputs = list(running), []
    if node.get("training_mode"):
        axes, momentum = [0, *range(2, x.rank)], node.get("momentum", 0.9)
        mean = reduce(g, "mean", x, axes)
        variance = g.map(
            "div", _sum_of_squares(g, g.map("sub", g.widen(x), mean), axes), x.size // mean.size
        )
        statistics = [g.reshape(t, (t.size,)) for t in (mean, variance)]
        for old, new in zip(running, statistics, strict=True):
            update = g.map("mul", g.cast(new, old.dtype), 1 - momentum)
            outputs.append(g.map("add", g.map("mul", old, momentum), update))
    elif any(node.outputs[1:]):
        raise Declined("it uses the training mode from before opset 14")
    scale, shift = normalisation_factors(g, node, scale, bias, *statistics)
    return [scaled(g, g.widen(x), per_channel(scale, x), per_channel(shift, x), x.dtype), *outputs]


@rule("LpNormalization")
def lp_normalisation(g: Builder, node: OnnxNode, x: View) -> View:
    norm = _REDUCTIONS[f"ReduceL{node.get('p', 2)}"](g, x, [node.get("axis", -1)])
    return g.cast(
        g.map("where", g.map("equal", norm, 0), 0, g.map("div", g.widen(x), norm)), x.dtype
    )


@rule("MeanVarianceNormalization")
def mean_variance_normalisation(g: Builder, node: OnnxNode, x: View) -> View:
    default = (0, 1, 2, 3) if node.get("across_channels") else (0, 2, 3)
    axes = [x.axis(axis) for axis in node.get("axes", default) or range(x.rank)]
    y = g.map("sub", g.widen(x), reduce(g, "mean", x, axes))
    if node.get("normalize_variance", 1):
        variance = g.map("div", _sum_of_squares(g, y, axes), math.prod(x.shape[a] for a in axes))
        y = g.map("div", y, g.map("add", g.map("sqrt", variance), node.get("epsilon", 1e-9)))
    return g.cast(y, x.dtype)
