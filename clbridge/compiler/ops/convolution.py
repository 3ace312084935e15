"""Convolution and pooling, in one to three dimensions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.expressions import FLOAT16, HALF_MAX, HALF_TINY, INT64
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import (
    Fold,
    Product,
    Stencil,
    Window,
)
from clbridge.compiler.ops.products import multiply
from clbridge.compiler.ops.reductions import FEW_OUTPUTS, normalisation_factors, per_channel, reduce
from clbridge.compiler.ops.scattering import put_along
from clbridge.compiler.rules import rule
from clbridge.compiler.views import NOWHERE, View, by_geometry, counter, full
from clbridge.integers import ceil_div
from clbridge.plans.layout import DType, Shape, dense_strides

_MANY_TAPS = 1024
#: On a CPU, a window over fewer channels than this keeps them in planes, if it finds them so.
_FEW_CHANNELS = 16


class Sliding(NamedTuple):
    """Each field has one number for each spatial axis."""

    taps: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    outputs: Shape

    def stencil(self, x: View) -> Stencil:
        lengths = x.shape[2:], self.taps, self.strides, self.dilations
        size, window, stride, dilation = (_xyz(values, 1) for values in lengths)
        return Stencil(size, window, stride, dilation, _xyz(self.before, 0))


def _xyz(values: Sequence[int], absent: int) -> Shape:
    return (*values[::-1], absent, absent)[:3]


def _spacing(node: OnnxNode, taps: Shape) -> tuple[Shape, Shape, list[int], list[int]]:
    """A node's strides, dilations and explicit padding, checked."""
    n = len(taps)
    if not 1 <= n <= 3:
        raise Declined(f"it has {n} spatial axes, and the kernels support 1 to 3")
    strides, dilations = (node.get(name) or (1,) * n for name in ("strides", "dilations"))
    explicit = node.get("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and node.get("pads")) or (0,) * 2 * n
    lengths = len(strides), len(dilations), len(pads)
    if lengths != (n, n, 2 * n) or min(*taps, *strides, *dilations) < 1:
        raise ValueError(
            f"its kernel shape, strides, dilations or pads are not valid for {n} spatial axes"
        )
    return strides, dilations, list(pads[:n]), list(pads[n:])


def window_of(node: OnnxNode, size: Shape, taps: Shape, *, pool: bool = False) -> Sliding:
    strides, dilations, before, after = _spacing(node, taps)
    same, outputs = node.get("auto_pad", "").startswith("SAME"), []
    for axis, (length, stride) in enumerate(zip(size, strides, strict=True)):
        reach = (taps[axis] - 1) * dilations[axis] + 1
        if same:
            total = max((ceil_div(length, stride) - 1) * stride + reach - length, 0)
            before[axis] = (total + (node.get("auto_pad") == "SAME_LOWER")) // 2
            after[axis] = total - before[axis]
        spare = length + before[axis] + after[axis] - reach
        steps, rest = divmod(spare, stride)
        if rest and node.get("ceil_mode"):  # This adds a window, unless it starts in the padding.
            steps += (steps + 1) * stride < length + before[axis]
        elif rest and pool and spare < 0:
            steps += 1  # ONNX Runtime and Paddle round towards zero, and models rely on it.
        if steps < (-1 if pool else 0):
            raise ValueError(f"its kernel of {list(taps)} is larger than the padded input")
        outputs.append(steps + 1)
    return Sliding(taps, strides, dilations, tuple(before), tuple(after), tuple(outputs))


def _channels_last(g: Builder, x: View, channels: int, window: Sliding, dtype: DType) -> View:
    return g.new((x.shape[0], channels, *window.outputs), dtype, (0, *range(2, x.rank), 1))


def _in_kernel_order(x: View, groups: int, *, by_group: bool = False) -> View:
    """Reorder the axes as channels, x, y, z, batch, groups. ``by_group`` swaps the two ends."""
    return x.strided(*_kernel_axes(x.shape, x.strides, groups, by_group))


@by_geometry
def _kernel_axes(shape: Shape, strides: Shape, groups: int, by_group: bool) -> tuple[Shape, Shape]:
    rank, x = len(shape), View(NOWHERE, shape, strides).split(1, groups, shape[1] // groups)
    first, last = (1, 2) if by_group else (2, 1)
    x = x.transpose(first, *range(rank, 2, -1), 0, last).repeat(rank - 1, *[1] * (5 - rank))
    return x.shape, x.strides


def _unpadded(g: Builder, x: View, window: Sliding) -> tuple[View, Sliding]:
    """Let the window take the place of a Pad, which then need not run."""
    source, widths = g.unpadded(x)
    if widths[:2] != ((0, 0), (0, 0)):
        return x, window
    before, after = zip(*widths[2:], strict=True)
    return source, window._replace(
        before=tuple(map(operator.add, window.before, before)),
        after=tuple(map(operator.add, window.after, after)),
    )


def _slide(
    g: Builder, mode: str, x: View, window: Sliding, w: View | None = None, **bounds: Any
) -> View:
    """Add a depthwise convolution or a pool. ``w`` is [channels, outputs per channel, 1, *taps]."""
    channels, each = x.shape[1], w.shape[1] if w else 1
    if mode != "index" and each == 1 and (windows := _few_large_windows(x, window)):
        taps = range(x.rank, windows.rank)
        factor = w and w.pick(1, 0).pick(1, 0).repeat(1, *window.outputs).broadcast(windows.shape)
        op = {"weighted": "sum", "maximum": "max"}.get(mode, mode)
        total = g.cast(reduce(g, op, windows, taps, factor), x.dtype)
        return g.reshape(total, windows.shape[: x.rank])
    dtype = INT64 if mode == "index" else x.dtype
    if g.target.cpu and channels < _FEW_CHANNELS and x.strides[1] != 1:
        out = g.new((x.shape[0], channels * each, *window.outputs), dtype)
    else:
        out = _channels_last(g, x, channels * each, window, dtype)
    if channels:
        source = _in_kernel_order(x, channels, by_group=True).splice(5, 1, (each,), (0,))
        matrix = w and w.transpose(1, *range(3, w.rank), 2, 0)
        target = _in_kernel_order(out, channels, by_group=True)
        g.add(Window(target, source, mode, window.stencil(x), matrix, **bounds))
    return out


def _few_large_windows(x: View, window: Sliding) -> View | None:
    """View ``x`` with more axes for the taps, if a reduction would share the work out better."""
    if math.prod(window.taps) <= _MANY_TAPS or any(window.before):
        return None
    axes = list(zip(x.shape[2:], x.strides[2:], *window[:3], window.outputs, strict=True))
    inside = all((n - 1) * step + (k - 1) * gap < length for length, _, k, step, gap, n in axes)
    if not inside or not 0 < math.prod((*x.shape[:2], *window.outputs)) <= FEW_OUTPUTS:
        return None
    between = tuple(stride * step for _, stride, _, step, _, _ in axes)
    within = tuple(stride * gap for _, stride, _, _, gap, _ in axes)
    return x.splice(2, len(axes), window.outputs + window.taps, between + within)


def convolve(g: Builder, x: View, w: View, window: Sliding, groups: int) -> View:
    (x, window), (filters, depth) = _unpadded(g, x, window), w.shape[:2]
    if x.shape[1] != depth * groups or x.dtype != w.dtype:
        raise ValueError(f"its weights need an input with {depth * groups} channels of {w.dtype}")
    by_group, taps = w.split(0, groups, filters // groups), range(3, w.rank + 1)
    if depth == 1 and groups > 1:
        return _slide(g, "weighted", x, window, by_group)
    out = _channels_last(g, x, filters, window, x.dtype)
    pointwise = max(*window.taps, *window.strides) == 1 and not any(window.before + window.after)
    matrix, stencil = by_group.transpose(0, *taps, 2, 1), None if pointwise else window.stencil(x)
    target, source = _in_kernel_order(out, groups), _in_kernel_order(x, groups)
    multiply(g, Product(target, source, matrix, 1, stencil))
    return out


class _Affine(NamedTuple):
    """What is applied to each channel after a convolution."""

    scale: View | None
    shift: View | None

    def apply(self, g: Builder, y: View) -> View:
        result = y
        for op, values in (("mul", self.scale), ("add", self.shift)):
            if values:
                result = g.map(op, result, per_channel(values, y))
        return result


def _with_normalisation(
    g: Builder, node: OnnxNode, w: View, axis: int, bias: View | None, statistics: Sequence[View]
) -> tuple[View, _Affine]:
    """Fold a following batch normalisation into the weights, unless half would spoil them.

    The filters are along the first axis of ``w``, and along ``axis``.
    """
    if not statistics:
        return w, _Affine(None, bias)
    scale, shift = normalisation_factors(g, node, *statistics)
    if bias:
        shift = g.map("add", g.map("mul", g.cast(bias, scale.dtype), scale), shift)
    unfolded = _Affine(g.cast(scale, w.dtype), g.cast(shift, w.dtype))
    if w.dtype == FLOAT16:  # Its weights would be rounded a second time.
        return w, unfolded
    factors = g.reshape(scale, [n if a in (0, axis) else 1 for a, n in enumerate(w.shape)])
    folded = g.cast(g.map("mul", g.cast(w, scale.dtype), factors), w.dtype)
    if g.target.half and folded.known and not g.value(g.derive(_filters_fit, folded, axis)):
        return w, unfolded
    return folded, unfolded._replace(scale=None)


def _filters_fit(w: NDArray[Any], axis: int) -> bool:
    within = tuple(a for a in range(w.ndim) if a not in (0, axis))
    peaks = np.abs(w).max(within, initial=0)
    return bool(((peaks == 0) | ((peaks >= HALF_TINY) & (peaks <= HALF_MAX))).all())


@rule("Conv", "Conv+BatchNormalization")
def conv(
    g: Builder, node: OnnxNode, x: View, w: View, bias: View | None = None, *statistics: View
) -> View:
    w, affine = _with_normalisation(g, node, w, 0, bias, statistics)
    window = window_of(node, x.shape[2:], w.shape[2:])
    return affine.apply(g, convolve(g, x, w, window, node.get("group", 1)))


@rule("ConvTranspose", "ConvTranspose+BatchNormalization")
def conv_transpose(
    g: Builder, node: OnnxNode, x: View, w: View, bias: View | None = None, *statistics: View
) -> View:
    # Outputs that are a stride apart use the same taps. So this is an ordinary convolution with a
    # set of filters for each such phase, whose results are then interleaved.
    groups, size, taps, n = node.get("group", 1), x.shape[2:], w.shape[2:], x.rank - 2
    strides, dilations, before, after = _spacing(node, taps)
    w, affine = _with_normalisation(
        g, node, w.split(0, groups, w.shape[0] // groups), 2, bias, statistics
    )
    _, depth, filters = w.shape[:3]
    extra, wanted = node.get("output_padding", (0,) * n), node.get("output_shape")
    auto_pad = node.get("auto_pad", "NOTSET")
    axes = []
    for axis in reversed(range(n)):
        stride, dilation = strides[axis], dilations[axis]
        reach = (taps[axis] - 1) * dilation + 1
        whole = (size[axis] - 1) * stride + reach + extra[axis]
        length = whole - before[axis] - after[axis]
        if wanted or auto_pad.startswith("SAME"):
            length = wanted[axis - n] if wanted else min(size[axis] * stride, whole)
            before[axis] = (max(whole - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        if length < 1:
            raise ValueError("its padding leaves no output")
        axes.append((length, stride, _phases(taps[axis], stride, dilation), before[axis]))

    outputs, _, phases, _ = zip(*(axes := axes[::-1]), strict=True)
    firsts, starts = zip(*(divmod(skip, stride) for _, stride, _, skip in axes), strict=True)
    lengths = tuple(map(ceil_div, map(operator.add, starts, outputs), strides))

    def part(own: tuple[_Phases, ...]) -> View:
        """Its axes are the batch, a length and its phases for each axis, the groups and filters."""
        widths, counts = tuple(p.width for p in own), tuple(p.taps for p in own)
        if 0 in counts:
            return full((), 0, x.dtype)
        chosen = w
        for place, p in reversed(list(enumerate(own, 3))):
            step, last = chosen.strides[place], p.tap + (p.taps - 1) * p.tap_step
            chosen = chosen.slice(place, last, None)
            chosen = chosen.splice(place, 1, (p.taps, p.width), (-p.tap_step * step, step))
        chosen = chosen.transpose(0, *range(4, chosen.rank, 2), 2, 1, *range(3, chosen.rank, 2))
        chosen = g.reshape(chosen, (groups * math.prod(widths) * filters, depth, *counts))
        spacing, ones = tuple(p.dilation for p in own), (1,) * n
        padding = tuple(p.reach - first for p, first in zip(own, firsts, strict=True))
        y = convolve(g, x, chosen, Sliding(counts, ones, spacing, padding, ones, lengths), groups)
        y = y.split(1, groups, *widths, filters).move(2 + n, 2)
        return y.transpose(0, *(axis for a in range(n) for axis in (3 + n + a, 3 + a)), 1, 2)

    parts = list(itertools.product(*phases))
    if len(parts) == 1:
        y = part(parts[0])
    else:
        paired = itertools.chain(*zip(lengths, strides, strict=True))
        y = g.new((x.shape[0], *paired, groups, filters), x.dtype)
        for own in parts:
            target = y
            for axis, p in enumerate(own, 1):
                target = target.slice(2 * axis, p.first, p.first + p.width)
            g.assign(target, part(own))
    spatial = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    y = g.reshape(y, (x.shape[0], *spatial, groups * filters)).move(-1, 1)
    for axis, (start, length) in enumerate(zip(starts, outputs, strict=True), 2):
        y = y.slice(axis, start, start + length)
    return affine.apply(g, y)


class _Phases(NamedTuple):
    """Neighbouring phases of a transposed convolution, which one convolution computes."""

    first: int
    width: int
    #: The number of taps of each phase, the first phase's first tap, and the step to its next.
    taps: int = 0
    tap: int = 0
    tap_step: int = 1
    #: The step between the inputs that those taps read, and how far back the last one reads.
    dilation: int = 1
    reach: int = 0


def _phases(taps: int, stride: int, dilation: int) -> list[_Phases]:
    """No phase is filled up with taps of zero, because those would spread a NaN."""
    common, found = math.gcd(stride, dilation), list[_Phases]()
    period = stride // common
    tap_of = {tap * dilation % stride: tap for tap in range(min(taps, period))}
    for phase in range(stride):
        own = _Phases(phase, 1)
        if (tap := tap_of.get(phase)) is not None:
            count = ceil_div(taps - tap, period)
            reach = (tap + (count - 1) * period) * dilation // stride
            own = _Phases(phase, 1, count, tap, period, dilation // common, reach)
        if found and own.taps == found[-1].taps and (dilation == 1 or not own.taps):
            own = (last := found.pop())._replace(width=last.width + 1)
        found.append(own)
    return found


def _pool_window(node: OnnxNode, x: View) -> Sliding:
    return window_of(node, x.shape[2:], node.get("kernel_shape"), pool=True)


@rule("MaxPool")
def max_pool(g: Builder, node: OnnxNode, x: View) -> list[View]:
    window, size = _pool_window(node, x), x.shape[2:]
    outputs = [_slide(g, "maximum", x, window)]
    if len(node.outputs) > 1:
        steps = (
            dense_strides(size[::-1], 1)[::-1]
            if node.get("storage_order")
            else dense_strides(size, 1)
        )
        places = _slide(g, "index", x, window, index_strides=_xyz(steps, 0))
        planes = counter((math.prod(x.shape[:2]),), 0).split(0, *x.shape[:2], *[1] * len(size))
        outputs.append(g.map("add", places, g.map("mul", planes, math.prod(size))))
    return outputs


@rule("AveragePool")
def average_pool(g: Builder, node: OnnxNode, x: View) -> View:
    window, padded = _pool_window(node, x), node.get("count_include_pad", 0)
    low = [-n * padded for n in window.before]
    high = [length + n * padded for length, n in zip(x.shape[2:], window.after, strict=True)]
    if padded and node.opset < 19 and not node.get("ceil_mode"):
        # ONNX Runtime then counts all of a window that is longer than the padded input.
        high = [max(n, start + k) for n, start, k in zip(high, low, window.taps, strict=True)]
    x, inner = _unpadded(g, x, window)
    shift = list(map(operator.sub, window.before, inner.before))
    low, high = (list(map(operator.add, bounds, shift)) for bounds in (low, high))
    return _slide(g, "mean", x, inner, low=_xyz(low, 0), high=_xyz(high, 1))


@rule("LpPool", "GlobalLpPool")
def lp_pool(g: Builder, node: OnnxNode, x: View) -> View:
    p = node.get("p", 2)
    powers = g.map("pow", g.map("abs", g.widen(x)), p)
    if node.op_type == "LpPool":
        total = _slide(g, "sum", powers, _pool_window(node, x))
    else:
        total = reduce(g, "sum", powers, range(2, x.rank))
    return g.cast(g.map("pow", total, 1 / p), x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: Builder, node: OnnxNode, x: View) -> View:
    op = "mean" if node.op_type == "GlobalAveragePool" else "max"
    return g.cast(reduce(g, op, x, range(2, x.rank)), x.dtype)


@rule("MaxUnpool")
def max_unpool(g: Builder, node: OnnxNode, x: View, index: View, shape: View | None = None) -> View:
    taps = node.get("kernel_shape")
    strides, _, before, after = _spacing(node, taps)
    axes = zip(x.shape[2:], strides, taps, before, after, strict=True)
    size = [(length - 1) * stride + k - low - high for length, stride, k, low, high in axes]
    whole = g.integers(shape) if shape else [*x.shape[:2], *size]
    places, values = (g.reshape(t, (t.size,)) for t in (index, x))
    return g.reshape(
        put_along(g, full((math.prod(whole),), 0, x.dtype), places, values, 0, "none"), whole
    )


@rule("Col2Im")
def col2im(g: Builder, node: OnnxNode, x: View, image: View, block: View) -> View:
    size, taps = tuple(g.integers(image)), tuple(g.integers(block))
    window, channels = window_of(node, size, taps), x.shape[1] // math.prod(taps)
    columns = g.stored(x).split(2, *window.outputs).split(1, channels, *taps)
    n, out = len(size), g.new((x.shape[0], channels, *size), x.dtype)
    if not x.size:
        return g.assign(out, full((), 0, x.dtype))
    stencil = window.stencil(columns.splice(2, n, (), ()))
    steps = _xyz(columns.strides[2 : 2 + n], 0), _xyz(columns.strides[2 + n :], 0)
    source = columns.splice(2, 2 * n, size, (0,) * n)
    target, source = (
        t.transpose(*range(t.rank)[::-1]).repeat(n, *[1] * (3 - n)) for t in (out, source)
    )
    g.add(Fold(target, source, stencil, *steps))
    return out


@rule("LRN")
def local_response_normalisation(g: Builder, node: OnnxNode, x: View) -> View:
    size, wide = node.get("size"), g.widen(x)
    squares = g.reshape(g.map("mul", wide, wide), (*x.shape[:2], math.prod(x.shape[2:])))
    window = Sliding((size,), (1,), (1,), ((size - 1) // 2,), (size // 2,), x.shape[1:2])
    total = g.reshape(
        _slide(g, "sum", squares.transpose(0, 2, 1), window).transpose(0, 2, 1), x.shape
    )
    level = g.map("add", g.map("mul", total, node.get("alpha", 1e-4) / size), node.get("bias", 1.0))
    return g.cast(g.map("div", wide, g.map("pow", level, node.get("beta", 0.75))), x.dtype)
