"""What convolutions and pools share: a window that slides along one to three axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.expressions import INT64
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import (
    Stencil,
    Window,
)
from clbridge.compiler.ops.reductions import FEW_OUTPUTS, reduce
from clbridge.compiler.views import NOWHERE, View, by_geometry
from clbridge.integers import ceil_div
from clbridge.plans.layout import DType, Shape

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
        size, window, stride, dilation = (xyz(values, 1) for values in lengths)
        return Stencil(size, window, stride, dilation, xyz(self.before, 0))


def xyz(values: Sequence[int], absent: int) -> Shape:
    return (*values[::-1], absent, absent)[:3]


def spacing(node: OnnxNode, taps: Shape) -> tuple[Shape, Shape, list[int], list[int]]:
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
    strides, dilations, before, after = spacing(node, taps)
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


def channels_last(g: Builder, x: View, channels: int, window: Sliding, dtype: DType) -> View:
    return g.new((x.shape[0], channels, *window.outputs), dtype, (0, *range(2, x.rank), 1))


def in_kernel_order(x: View, groups: int, *, by_group: bool = False) -> View:
    """Reorder the axes as channels, x, y, z, batch, groups. ``by_group`` swaps the two ends."""
    return x.strided(*_kernel_axes(x.shape, x.strides, groups, by_group))


@by_geometry
def _kernel_axes(shape: Shape, strides: Shape, groups: int, by_group: bool) -> tuple[Shape, Shape]:
    rank, x = len(shape), View(NOWHERE, shape, strides).split(1, groups, shape[1] // groups)
    first, last = (1, 2) if by_group else (2, 1)
    x = x.transpose(first, *range(rank, 2, -1), 0, last).repeat(rank - 1, *[1] * (5 - rank))
    return x.shape, x.strides


def unpadded(g: Builder, x: View, window: Sliding) -> tuple[View, Sliding]:
    """Let the window take the place of a Pad, which then need not run."""
    source, widths = g.unpadded(x)
    if widths[:2] != ((0, 0), (0, 0)):
        return x, window
    before, after = zip(*widths[2:], strict=True)
    return source, window._replace(
        before=tuple(map(operator.add, window.before, before)),
        after=tuple(map(operator.add, window.after, after)),
    )


def slide(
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
        out = channels_last(g, x, channels * each, window, dtype)
    if channels:
        source = in_kernel_order(x, channels, by_group=True).splice(5, 1, (each,), (0,))
        matrix = w and w.transpose(1, *range(3, w.rank), 2, 0)
        target = in_kernel_order(out, channels, by_group=True)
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
