"""ONNX Runtime's own operators for quantised models."""

from __future__ import annotations

import dataclasses

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT32
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops.quantisation import dequantize, matmul_integer, quantize
from clbridge.compiler.ops.recurrent import recurrent
from clbridge.compiler.rules import RULES, rule
from clbridge.compiler.views import View, full

_QLINEAR = "com.microsoft.QLinear"
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")

rule("com.microsoft.QuantizeLinear")(quantize)
rule("com.microsoft.DequantizeLinear")(dequantize)


def _in_floats(g: Builder, node: OnnxNode, *inputs: View) -> View:
    """Apply the standard ONNX operator that corresponds to a QLinear node."""
    # A softmax names the opset that it follows, but its default axis is the last in all of them.
    op_type = node.op_type.removeprefix(_QLINEAR)
    plain = dataclasses.replace(
        node,
        op_type=op_type,
        opset=node.get("opset", 13),
        attributes={"axis": -1} | node.attributes,
    )
    y = RULES[op_type](g, plain, *inputs)
    assert isinstance(y, View)
    return y


def _like(g: Builder, node: OnnxNode, y: View, like: View, scale: View, zero: View | None) -> View:
    return quantize(g, node, y, scale, zero or full((), 0, like.dtype))


@rule(*(_QLINEAR + name for name in _UNARY))
def unary(
    g: Builder,
    node: OnnxNode,
    x: View,
    x_scale: View,
    x_zero: View | None,
    scale: View,
    zero: View | None = None,
) -> View:
    real, last = dequantize(g, node, x, x_scale, x_zero), node.get("channels_last")
    y = _in_floats(g, node, real.move(-1, 1) if last else real)
    return _like(g, node, y.move(1, -1) if last else y, x, scale, zero)


@rule(_QLINEAR + "Add", _QLINEAR + "Mul")
def binary(
    g: Builder,
    node: OnnxNode,
    a: View,
    a_scale: View,
    a_zero: View | None,
    b: View,
    b_scale: View,
    b_zero: View | None,
    scale: View,
    zero: View | None = None,
) -> View:
    pair = dequantize(g, node, a, a_scale, a_zero), dequantize(g, node, b, b_scale, b_zero)
    return _like(g, node, _in_floats(g, node, *pair), a, scale, zero)


def _dequantised(g: Builder, node: OnnxNode, triples: tuple[View, ...]) -> list[View]:
    return [dequantize(g, node, *triples[n : n + 3]) for n in range(0, len(triples), 3)]


@rule(_QLINEAR + "Concat")
def concat(g: Builder, node: OnnxNode, scale: View, zero: View, *triples: View) -> View:
    parts = [quantize(g, node, x, scale, zero) for x in _dequantised(g, node, triples)]
    return g.concat(parts, node.get("axis"))


@rule(_QLINEAR + "Where")
def where(g: Builder, node: OnnxNode, condition: View, *inputs: View) -> View:
    y = g.map("where", condition, *_dequantised(g, node, inputs[:6]))
    return quantize(g, node, y, *inputs[6:])


@rule("com.microsoft.QGemm")
def gemm(
    g: Builder,
    node: OnnxNode,
    a: View,
    a_scale: View,
    a_zero: View,
    b: View,
    b_scale: View,
    b_zero: View,
    bias: View | None = None,
    scale: View | None = None,
    zero: View | None = None,
) -> View:
    a, b = (x.transpose(1, 0) if node.get(f"trans{n}") else x for n, x in (("A", a), ("B", b)))
    total = matmul_integer(g, node, a, b, a_zero, b_zero)
    total = g.map("add", total, bias) if bias else total
    factor = g.map("mul", g.map("mul", a_scale, b_scale), node.get("alpha", 1.0))
    y = g.map("mul", g.cast(total, FLOAT32), factor)
    return _like(g, node, y, a, scale, zero) if scale else y


@rule("com.microsoft.DynamicQuantizeLSTM")
def lstm(g: Builder, node: OnnxNode, x: View, *inputs: View) -> list[View]:
    # ONNX Runtime also quantises the activations to 8 bits. This rule keeps them in float.
    def weights(levels: View, scale: View, zero: View) -> View:
        scale, zero = (t.repeat(1, *[1] * (3 - t.rank)) for t in (scale, g.cast(zero, FLOAT32)))
        return g.map("mul", g.map("sub", g.cast(levels, FLOAT32), zero), scale).transpose(0, 2, 1)

    w, r = weights(inputs[0], *inputs[7:9]), weights(inputs[1], *inputs[9:11])
    return recurrent(g, dataclasses.replace(node, op_type="LSTM"), x, w, r, *inputs[2:7])
