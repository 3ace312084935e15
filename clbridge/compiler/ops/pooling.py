"""Pooling, and the operators that undo a window."""

from __future__ import annotations

import math
import operator

from clbridge.compiler.builder import Builder
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Fold
from clbridge.compiler.ops.reductions import reduce
from clbridge.compiler.ops.scattering import put_along
from clbridge.compiler.ops.sliding import (
    Sliding,
    slide,
    spacing,
    unpadded,
    window_of,
    xyz,
)
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, counter, full
from clbridge.plans.layout import dense_strides


def _pool_window(node: OnnxNode, x: View) -> Sliding:
    return window_of(node, x.shape[2:], node.get("kernel_shape"), pool=True)


@rule("MaxPool")
def max_pool(g: Builder, node: OnnxNode, x: View) -> list[View]:
    window, size = _pool_window(node, x), x.shape[2:]
    outputs = [slide(g, "maximum", x, window)]
    if len(node.outputs) > 1:
        steps = (
            dense_strides(size[::-1], 1)[::-1]
            if node.get("storage_order")
            else dense_strides(size, 1)
        )
        places = slide(g, "index", x, window, index_strides=xyz(steps, 0))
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
    x, inner = unpadded(g, x, window)
    shift = list(map(operator.sub, window.before, inner.before))
    low, high = (list(map(operator.add, bounds, shift)) for bounds in (low, high))
    return slide(g, "mean", x, inner, low=xyz(low, 0), high=xyz(high, 1))


@rule("LpPool", "GlobalLpPool")
def lp_pool(g: Builder, node: OnnxNode, x: View) -> View:
    p = node.get("p", 2)
    powers = g.map("pow", g.map("abs", g.widen(x)), p)
    if node.op_type == "LpPool":
        total = slide(g, "sum", powers, _pool_window(node, x))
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
    strides, _, before, after = spacing(node, taps)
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
    steps = xyz(columns.strides[2 : 2 + n], 0), xyz(columns.strides[2 + n :], 0)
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
        slide(g, "sum", squares.transpose(0, 2, 1), window).transpose(0, 2, 1), x.shape
    )
    level = g.map("add", g.map("mul", total, node.get("alpha", 1e-4) / size), node.get("bias", 1.0))
    return g.cast(g.map("div", wide, g.map("pow", level, node.get("beta", 0.75))), x.dtype)
