"""Quantisation, and integer products."""

from __future__ import annotations

import numpy as np

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.expressions import FLOAT32, FLOAT64, INT32, STORED
from clbridge.compiler.graph import OnnxNode, dtype_of
from clbridge.compiler.ops.convolution import convolve
from clbridge.compiler.ops.elementwise import clip
from clbridge.compiler.ops.products import matmul
from clbridge.compiler.ops.reductions import per_channel, reduce
from clbridge.compiler.ops.sliding import window_of
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View
from clbridge.plans.layout import DType

_BYTE = np.dtype(np.uint8)


def _spread(g: Builder, node: OnnxNode, values: View, x: View) -> View:
    """Make a per-tensor, per-axis or per-block scale or zero point broadcast against ``x``."""
    if values.size == 1:
        return g.reshape(values, ())
    axis = x.axis(node.get("axis", 1))
    if not (block := node.get("block_size")):
        return values.repeat(1, *[1] * (x.rank - 1 - axis))
    shape = values.splice(axis, 1, (values.shape[axis] * block,), (0,)).shape
    return g.reshape(values.repeat(axis + 1, block), shape).slice(axis, 0, x.shape[axis])


def _rounded(g: Builder, levels: View, zero: View | None, dtype: DType) -> View:
    if dtype.kind not in "iu" or dtype not in STORED:
        raise Declined(f"no kernel quantises to {dtype}")
    levels, limits = g.map("rint", g.widen(levels)), np.iinfo(dtype)
    levels = g.map("add", levels, g.cast(zero, levels.dtype)) if zero else levels
    return g.cast(clip(g, levels, limits.min, limits.max), dtype)


@rule("QuantizeLinear")
def quantize(g: Builder, node: OnnxNode, x: View, scale: View, zero: View | None = None) -> View:
    """The output must be an 8-bit or 16-bit integer."""
    dtype = zero.dtype if zero else dtype_of(node.get("output_dtype") or 2)
    precision = dtype_of(node.get("precision")) if node.get("precision") else scale.dtype
    precision = FLOAT64 if precision.kind == "i" else precision
    levels = g.map("div", g.cast(x, precision), g.cast(_spread(g, node, scale, x), precision))
    return _rounded(g, levels, zero and _spread(g, node, zero, x), dtype)


@rule("DequantizeLinear")
def dequantize(g: Builder, node: OnnxNode, x: View, scale: View, zero: View | None = None) -> View:
    """The input must be an 8-bit, 16-bit or 32-bit integer, unless it is a constant."""
    levels = g.cast(x, FLOAT32)
    levels = g.map("sub", levels, _spread(g, node, g.cast(zero, FLOAT32), x)) if zero else levels
    y = g.map("mul", levels, _spread(g, node, g.cast(scale, FLOAT32), x))
    return g.cast(
        y, dtype_of(node.get("output_dtype")) if node.get("output_dtype") else scale.dtype
    )


@rule("DynamicQuantizeLinear")
def dynamic_quantize(g: Builder, node: OnnxNode, x: View) -> list[View]:
    low, high = (
        g.map(op, g.reshape(reduce(g, op, x, range(x.rank)), ()), 0) for op in ("min", "max")
    )
    scale = g.map("div", g.map("sub", high, low), 255)
    scale = g.map("where", g.map("equal", scale, 0), 1, scale)
    zero = _rounded(g, g.map("neg", g.map("div", low, scale)), None, _BYTE)
    return [_rounded(g, g.map("div", x, scale), zero, _BYTE), scale, zero]


def _centred(g: Builder, x: View, zero: View | None, trailing: int = 0) -> View:
    """Subtract the zero point, in int32. ``trailing`` counts the axes after a vector's axis."""
    x = g.cast(x, INT32)
    return g.map("sub", x, _aligned(g, g.cast(zero, INT32), trailing)) if zero else x


def _aligned(g: Builder, values: View, trailing: int) -> View:
    if values.size == 1:
        return g.reshape(values, ())
    return values.repeat(1, *[1] * trailing) if values.rank == 1 else values


@rule("MatMulInteger")
def matmul_integer(
    g: Builder,
    node: OnnxNode,
    a: View,
    b: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
) -> View:
    return matmul(g, _centred(g, a, a_zero, 1), _centred(g, b, b_zero))


@rule("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    g: Builder,
    node: OnnxNode,
    a: View,
    b: View,
    a_scale: View,
    b_scale: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    bias: View | None = None,
) -> View:
    factor = g.map("mul", *(_aligned(g, g.widen(x), 0) for x in (a_scale, b_scale)))
    total = g.cast(matmul_integer(g, node, a, b, a_zero, b_zero), FLOAT32)
    return g.plus(g.cast(g.map("mul", total, factor), b_scale.dtype), bias)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(g: Builder, node: OnnxNode, a: View, b: View, *inputs: View) -> View:
    levels, scale, zero = dynamic_quantize(g, node, g.widen(a))
    return scaled_product(g, node, levels, b, scale, inputs[0], zero, *inputs[1:])


@rule("ConvInteger")
def conv_integer(
    g: Builder,
    node: OnnxNode,
    x: View,
    w: View,
    x_zero: View | None = None,
    w_zero: View | None = None,
) -> View:
    window = window_of(node, x.shape[2:], w.shape[2:])
    w = _centred(g, w, w_zero, w.rank - 1)
    return convolve(g, _centred(g, x, x_zero), w, window, node.get("group", 1))


def _requantised(
    g: Builder, total: View, first: View, second: View, scale: View, zero: View
) -> View:
    first, second, scale = (g.cast(x, FLOAT32) for x in (first, second, _aligned(g, scale, 1)))
    levels = g.map("mul", g.cast(total, FLOAT32), g.map("div", g.map("mul", first, second), scale))
    return _rounded(g, levels, _aligned(g, zero, 1), zero.dtype)


@rule("QLinearMatMul")
def qlinear_matmul(g: Builder, node: OnnxNode, *inputs: View) -> View:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = matmul_integer(g, node, a, b, a_zero, b_zero)
    return _requantised(g, total, _aligned(g, a_scale, 1), _aligned(g, b_scale, 0), scale, zero)


@rule("QLinearConv")
def qlinear_conv(g: Builder, node: OnnxNode, *inputs: View) -> View:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = inputs[:8]
    bias = inputs[8] if len(inputs) > 8 else None
    total = conv_integer(g, node, x, w, x_zero, w_zero)
    total = g.map("add", total, per_channel(bias, total)) if bias else total
    return _requantised(
        g, total, _aligned(g, x_scale, 0), _aligned(g, w_scale, x.rank - 2), scale, zero
    )
