"""The fusions of products and activations that ONNX Runtime's optimisers write.

Each is lowered to the layers of its parts, which the passes then fuse in their own way.
"""

from __future__ import annotations

import dataclasses

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops.convolution import conv
from clbridge.compiler.ops.elementwise import gelu, swish
from clbridge.compiler.ops.products import gemm, matmul
from clbridge.compiler.rules import RULES, rule
from clbridge.compiler.views import View

_PARAMETERS = ("alpha", "beta", "gamma")


def _activated(g: Builder, node: OnnxNode, y: View) -> View:
    """A convolution lists its activation's parameters, and a matrix product names them."""
    if not (name := node.get("activation")):
        return y
    if name not in RULES:
        raise Declined(f"there is no kernel for its activation {name!r}")
    names = ("min", "max") if name == "Clip" else _PARAMETERS
    given = dict(zip(names, node.get("activation_params", ()), strict=False))
    given |= {n: value for n in names if (value := node.get(f"activation_{n}")) is not None}
    result = RULES[name](g, dataclasses.replace(node, op_type=name, attributes=given), y)
    assert isinstance(result, View)
    return result


@rule("com.microsoft.FusedConv")
def fused_conv(
    g: Builder,
    node: OnnxNode,
    x: View,
    w: View,
    bias: View | None = None,
    residual: View | None = None,
) -> View:
    return _activated(g, node, g.plus(conv(g, node, x, w, bias), residual))


@rule("com.microsoft.NhwcConv")
def channels_last_conv(
    g: Builder, node: OnnxNode, x: View, w: View, bias: View | None = None
) -> View:
    return conv(g, node, x.move(-1, 1), w.move(-1, 1), bias).move(1, -1)


@rule("com.microsoft.FusedGemm")
def fused_gemm(g: Builder, node: OnnxNode, a: View, b: View, c: View | None = None) -> View:
    return _activated(g, node, gemm(g, node, a, b, c))


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(g: Builder, node: OnnxNode, a: View, b: View) -> View:
    def arranged(x: View, name: str) -> View:
        x = x.move(0, -2) if node.get(f"transBatch{name}") else x
        return x.move(-1, -2) if node.get(f"trans{name}") and x.rank > 1 else x

    y, alpha = matmul(g, arranged(a, "A"), arranged(b, "B")), node.get("alpha", 1)
    return y if alpha == 1 else g.map("mul", y, alpha)


@rule("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(g: Builder, node: OnnxNode, x: View, bias: View | None = None) -> View:
    return gelu(g, g.plus(x, bias), tanh=node.op_type.endswith("FastGelu"))


@rule("com.microsoft.GemmFastGelu")
def gemm_gelu(g: Builder, node: OnnxNode, x: View, w: View, bias: View | None = None) -> View:
    return gelu(g, g.plus(matmul(g, x, w), bias), tanh=True)


@rule("com.microsoft.BiasSplitGelu")
def split_gelu(g: Builder, node: OnnxNode, x: View, bias: View) -> View:
    halves = g.plus(x, bias).split(x.rank - 1, 2, x.shape[-1] // 2)
    return g.map("mul", halves.pick(-2, 0), gelu(g, halves.pick(-2, 1), tanh=False))


@rule("com.microsoft.QuickGelu")
def quick_gelu(g: Builder, node: OnnxNode, x: View) -> View:
    return swish(g, x, node.get("alpha", 1.702))


@rule("com.microsoft.BiasAdd")
def bias_add(g: Builder, node: OnnxNode, x: View, bias: View, residual: View) -> View:
    return g.plus(x, bias, residual)
