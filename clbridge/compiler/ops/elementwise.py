"""Element-wise arithmetic, comparison, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.expressions import BOOL, FLOAT32, FLOAT64, INT64, STORED
from clbridge.compiler.graph import OnnxNode, dtype_of
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, broadcast_shape, constant, full

_SAME_NAME = """Add Sub Mul Neg Abs Sign Exp Expm1 Log Log1p Sqrt Floor Ceil Sin Cos Tan
    Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu Sigmoid Equal Less Not And Or Xor Where"""
_DIRECT = {name: name.lower() for name in _SAME_NAME.split()} | {
    "Round": "rint",
    "LessOrEqual": "at_most",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "BitwiseNot": "invert",
}


@rule(*_DIRECT)
def direct(g: Builder, node: OnnxNode, *inputs: View) -> View:
    return g.map(_DIRECT[node.op_type], *inputs)


def _divisor(g: Builder, a: View, b: View) -> View:
    if b.dtype.kind not in "iu" or not a.size:
        return b
    return g.within(b, 0, 0, "divides an integer by zero", outside=True)


@rule("Div")
def divide(g: Builder, node: OnnxNode, a: View, b: View) -> View:
    return g.map("div", a, _divisor(g, a, b))


@rule("Erf")
def erf(g: Builder, node: OnnxNode, x: View) -> View:
    if x.dtype.kind == "f":
        return g.map("erf", x)
    # The result is truncated. In float32, it is 1 from 4 on.
    small = g.map("less", g.map("abs", g.cast(x, FLOAT32)), 4)
    return g.map("where", small, 0, g.map("sign", x))


@rule("Greater", "GreaterOrEqual")
def greater(g: Builder, node: OnnxNode, a: View, b: View) -> View:
    return g.map("less" if node.op_type == "Greater" else "at_most", b, a)


@rule("Max", "Min", "Sum", "Mean")
def variadic(g: Builder, node: OnnxNode, *inputs: View) -> View:
    op = {"Max": "max", "Min": "min"}.get(node.op_type, "add")
    result = functools.reduce(functools.partial(g.map, op), inputs)
    return g.map("div", result, len(inputs)) if node.op_type == "Mean" else result


@rule("Reciprocal")
def reciprocal(g: Builder, node: OnnxNode, x: View) -> View:
    return g.map("div", 1, x)


@rule("Pow")
def power(g: Builder, node: OnnxNode, x: View, exponent: View) -> View:
    if exponent.steady and exponent.size == 1 and (n := g.value(exponent).item()) in (2, 3):
        x = x.broadcast(broadcast_shape(x.shape, exponent.shape))
        square = g.map("mul", x, x)
        return square if n == 2 else g.map("mul", square, x)
    # An integer raised to a fractional power is truncated. Use float64, so that an exact result
    # does not come out slightly low.
    common = x.dtype if x.dtype.kind == "f" else FLOAT64 if exponent.dtype.kind == "f" else INT64
    return g.cast(g.map("pow", g.cast(x, common), g.cast(exponent, common)), x.dtype)


def modulo(g: Builder, a: View, b: View | int) -> View:
    """The remainder that has the sign of the divisor."""
    rest = g.map("fmod", a, b)
    if a.dtype.kind == "u":
        return rest
    b = b if isinstance(b, View) else full((), b, a.dtype)
    opposed = g.map("xor", g.map("less", rest, 0), g.map("less", b, 0))
    moved = g.map("and", opposed, g.map("unequal", rest, 0))
    rest = g.map("where", moved, g.map("add", rest, b), rest)
    return g.map("copysign", rest, b) if a.dtype.kind == "f" else rest


@rule("Mod")
def mod(g: Builder, node: OnnxNode, a: View, b: View) -> View:
    b = _divisor(g, a, b)
    return g.map("fmod", a, b) if node.get("fmod") else modulo(g, a, b)


@rule("BitShift")
def bit_shift(g: Builder, node: OnnxNode, x: View, count: View) -> View:
    return g.map({"LEFT": "shift_left", "RIGHT": "shift_right"}[node.get("direction")], x, count)


@rule("IsNaN")
def is_nan(g: Builder, node: OnnxNode, x: View) -> View:
    return g.map("unequal", x, x)


@rule("IsInf")
def is_inf(g: Builder, node: OnnxNode, x: View) -> View:
    # Nothing equals NaN, so comparing with it switches that side of the test off.
    high = math.inf if node.get("detect_positive", 1) else math.nan
    low = -math.inf if node.get("detect_negative", 1) else math.nan
    return g.map("or", g.map("equal", x, high), g.map("equal", x, low))


@rule("Cast", "CastLike", "BitCast")
def cast(g: Builder, node: OnnxNode, x: View, like: View | None = None) -> View:
    dtype = like.dtype if like else dtype_of(node.get("to"))
    if dtype not in STORED:
        raise Declined(f"no kernel casts to {dtype}")
    if node.op_type == "BitCast" and dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in size")
    if node.op_type == "BitCast":
        return g.cast(x, dtype, "bitcast")
    # A cast inside ONNX's definition of another operator is not the model's own. It need not round.
    return g.cast(x, dtype, "exact_cast" if node.originals else "cast")


def clip(g: Builder, x: View, low: View | float | None, high: View | float | None) -> View:
    x = x if low is None else g.map("max", x, low)
    return x if high is None else g.map("min", x, high)


@rule("Clip")
def clip_node(g: Builder, node: OnnxNode, x: View, *bounds: View | None) -> View:
    low, high = (b and g.reshape(b, ()) for b in (*bounds, None, None)[:2])
    # A missing bound defaults to the type's largest finite value, so infinities are clipped too.
    limit = float(np.finfo(x.dtype).max) if x.dtype in (FLOAT32, FLOAT64) else None
    return clip(g, x, low or node.get("min", limit and -limit), high or node.get("max", limit))


def _elu(g: Builder, x: View, alpha: float, _: float = 0) -> View:
    curve = g.map("mul", g.map("expm1", x), alpha)
    return g.map("where", g.map("less", x, 0), curve, x)


def _softplus(g: Builder, x: View) -> View:
    small = g.map("log1p", g.map("exp", g.map("neg", g.map("abs", x))))
    return g.map("add", g.map("relu", x), small)


def swish(g: Builder, x: View, alpha: float = 1) -> View:
    return g.map("mul", x, g.map("sigmoid", x if alpha == 1 else g.map("mul", x, alpha)))


def _line(g: Builder, x: View, slope: float, intercept: float) -> View:
    return g.map("add", g.map("mul", x, slope), intercept)


#: Each activation with its default ``alpha`` and ``beta``. Recurrent layers use them too.
ACTIVATIONS: dict[str, tuple[Callable[[Builder, View, float, float], View], float, float]] = {
    "Affine": (_line, 1, 0),
    "HardSigmoid": (lambda g, x, a, b: clip(g, _line(g, x, a, b), 0, 1), 0.2, 0.5),
    "LeakyRelu": (lambda g, x, a, _: g.map("leaky", x, a), 0.01, 0),
    "ThresholdedRelu": (lambda g, x, a, _: g.map("where", g.map("less", a, x), x, 0), 1, 0),
    "ScaledTanh": (lambda g, x, a, b: g.map("mul", g.map("tanh", g.map("mul", x, b)), a), 1, 1),
    "Elu": (_elu, 1, 0),
    "Softsign": (lambda g, x, *_: g.map("div", x, g.map("add", g.map("abs", x), 1)), 0, 0),
    "Softplus": (lambda g, x, *_: _softplus(g, x), 0, 0),
    "Swish": (lambda g, x, a, _: swish(g, x, a), 1, 0),
}


@rule(*ACTIVATIONS)
def activation(g: Builder, node: OnnxNode, x: View) -> View:
    function, alpha, beta = ACTIVATIONS[node.op_type]
    return function(g, x, node.get("alpha", alpha), node.get("beta", beta))


@rule("PRelu")
def prelu(g: Builder, node: OnnxNode, x: View, slope: View) -> View:
    return g.map("leaky", x, slope)


@rule("Selu")
def selu(g: Builder, node: OnnxNode, x: View) -> View:
    elu = _elu(g, x, node.get("alpha", 1.6732632))
    return g.map("mul", elu, node.get("gamma", 1.050701))


@rule("Celu")
def celu(g: Builder, node: OnnxNode, x: View) -> View:
    alpha = node.get("alpha", 1.0)
    curve = g.map("mul", g.map("expm1", g.map("div", x, alpha)), alpha)
    return g.map("add", g.map("relu", x), g.map("min", curve, 0))


@rule("HardSwish")
def hard_swish(g: Builder, node: OnnxNode, x: View) -> View:
    return g.map("mul", x, clip(g, _line(g, x, 1 / 6, 0.5), 0, 1))


@rule("Mish")
def mish(g: Builder, node: OnnxNode, x: View) -> View:
    return g.map("mul", x, g.map("tanh", _softplus(g, x)))


@rule("Gelu")
def gelu_node(g: Builder, node: OnnxNode, x: View) -> View:
    return gelu(g, x, tanh=node.get("approximate") == "tanh")


def gelu(g: Builder, x: View, *, tanh: bool) -> View:
    if tanh:
        root = math.sqrt(2 / math.pi)
        step = g.map("tanh", g.map("mul", x, _line(g, g.map("mul", x, x), 0.044715 * root, root)))
    else:
        step = g.map("erf", g.map("mul", x, math.sqrt(0.5)))
    return g.map("mul", x, _line(g, step, 0.5, 0.5))


@rule("Shrink")
def shrink(g: Builder, node: OnnxNode, x: View) -> View:
    limit, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    real = x if x.dtype.kind == "f" else g.cast(x, FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
    high = g.map("where", g.map("less", limit, real), g.map("sub", real, bias), 0)
    return g.cast(
        g.map("where", g.map("less", real, -limit), g.map("add", real, bias), high), x.dtype
    )


@rule("ImageScaler")
def image_scaler(g: Builder, node: OnnxNode, x: View) -> View:
    bias = constant(node.get("bias", [0]), x.dtype).repeat(1, 1, 1)
    return g.map("add", g.map("mul", x, node.get("scale", 1.0)), bias)


@rule("Dropout")
def dropout(
    g: Builder, node: OnnxNode, x: View, ratio: View | None = None, training: View | None = None
) -> list[View]:
    """The node must drop nothing, which is the case outside training."""
    if training and g.value(training).item() and (ratio is None or g.value(ratio).item()):
        raise Declined("it draws random numbers")
    return [x, full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
