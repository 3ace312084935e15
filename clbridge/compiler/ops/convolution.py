"""Convolution, in one to three dimensions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT16, HALF_MAX, HALF_TINY
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Product
from clbridge.compiler.ops.products import multiply
from clbridge.compiler.ops.reductions import normalisation_factors, per_channel
from clbridge.compiler.ops.sliding import (
    Sliding,
    channels_last,
    in_kernel_order,
    slide,
    spacing,
    unpadded,
    window_of,
)
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, full
from clbridge.integers import ceil_div


def convolve(g: Builder, x: View, w: View, window: Sliding, groups: int) -> View:
    (x, window), (filters, depth) = unpadded(g, x, window), w.shape[:2]
    if x.shape[1] != depth * groups or x.dtype != w.dtype:
        raise ValueError(f"its weights need an input with {depth * groups} channels of {w.dtype}")
    by_group, taps = w.split(0, groups, filters // groups), range(3, w.rank + 1)
    if depth == 1 and groups > 1:
        return slide(g, "weighted", x, window, by_group)
    out = channels_last(g, x, filters, window, x.dtype)
    pointwise = max(*window.taps, *window.strides) == 1 and not any(window.before + window.after)
    matrix, stencil = by_group.transpose(0, *taps, 2, 1), None if pointwise else window.stencil(x)
    target, source = in_kernel_order(out, groups), in_kernel_order(x, groups)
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
    strides, dilations, before, after = spacing(node, taps)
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
        gaps, ones = tuple(p.dilation for p in own), (1,) * n
        padding = tuple(p.reach - first for p, first in zip(own, firsts, strict=True))
        y = convolve(g, x, chosen, Sliding(counts, ones, gaps, padding, ones, lengths), groups)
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
