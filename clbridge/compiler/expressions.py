"""Element-wise expressions, and their operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clbridge.compiler.views import View
from clbridge.plans.layout import DType
from clbridge.symbolic import opaque

BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("?", "f2", "f4", "f8", "i4", "i8"))

#: The most operators, extra tensors and scalar constants that one kernel can take.
MAX_INSTRUCTIONS, MAX_OPERANDS, MAX_NUMBERS = 64, 8, 16

_SIGNED = {"i1": "char", "i2": "short", "i4": "int", "i8": "long"}
#: The types that kernels support, with their names in OpenCL C.
STORED: dict[DType, str] = {
    **{np.dtype(code): name for code, name in _SIGNED.items()},
    **{np.dtype(code.replace("i", "u")): f"u{name}" for code, name in _SIGNED.items()},
    BOOL: "uchar",
    FLOAT16: "half",
    FLOAT32: "float",
    FLOAT64: "double",
}
#: The largest value in half, and the smallest that has its full precision.
HALF_MAX, HALF_TINY = 65504.0, 2.0**-14
# On PoCL, one huge lane of a vector makes sin, cos and tan wrong in its other lanes.
_SCALAR = ("bitcast", "sin", "cos", "tan")
_VECTORS = {FLOAT32, FLOAT16, BOOL}
_CAST_AS_VECTORS = {dtype for dtype in STORED if dtype.itemsize <= 4}
CASTS = ("cast", "exact_cast")


class Operator(NamedTuple):
    #: OpenCL C, for scalars and vectors alike. ``T`` is the type of the last argument.
    code: str
    #: The same in NumPy, for constants. Without it they are folded by ONNX Runtime.
    fold: Callable[..., Any] | None
    #: The code for integers, where it differs. ``BITS`` is their width.
    integer: str | None = None
    boolean: bool = False
    #: The code for float32, where it differs. See functions.cl.
    single: str | None = None


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# A CPU traps on an integer division by zero, and on the lowest integer divided by -1.
_REMAINDER = "({1} == 0 || (SIGNED && {1} == (T)-1) ? 0 : {0} % {1})"
_FUNCTIONS = {
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
OPERATORS = {
    **{name: Operator(name + "({0})", fold, "{0}") for name, fold in _FUNCTIONS.items()},
    **{
        name: Operator(name + "({0})", fold, "{0}", single=name + "_float({0})")
        for name, fold in {"exp": np.exp, "erf": None, "tanh": np.tanh}.items()
    },
    "add": Operator("{0} + {1}", np.add),
    "sub": Operator("{0} - {1}", np.subtract),
    "mul": Operator("{0} * {1}", np.multiply),
    "div": Operator(
        "{0} / {1}",
        _divide,
        "{1} == 0 ? 0 : SIGNED && {1} == (T)-1 ? -{0} : {0} / {1}",
        single="divide_float({0}, {1})",
    ),
    "fmod": Operator("fmod({0}, {1})", np.fmod, _REMAINDER),
    "pow": Operator("pow({0}, {1})", lambda a, b: a ** b.astype("d"), "integer_power({0}, {1})"),
    "copysign": Operator("copysign({0}, {1})", np.copysign),
    # With plain comparisons, a compiler takes minutes over a long chain of these.
    "max": Operator(
        "isunordered({0}, {1}) ? {0} + {1} : fmax({0}, {1})", np.maximum, "max({0}, {1})"
    ),
    "min": Operator(
        "isunordered({0}, {1}) ? {0} + {1} : fmin({0}, {1})", np.minimum, "min({0}, {1})"
    ),
    # The same in one instruction, where the second argument is known not to be NaN.
    "floor_at": Operator("{1} > {0} ? {1} : {0}", np.maximum),
    "cap_at": Operator("{1} < {0} ? {1} : {0}", np.minimum),
    "neg": Operator("-{0}", np.negative),
    "abs": Operator("fabs({0})", np.abs, "abs({0})"),
    "sign": Operator("{0} > (T)0 ? (T)1 : {0} < (T)0 ? (T)-1 : {0}", np.sign),
    "relu": Operator("{0} < (T)0 ? (T)0 : {0}", lambda x: np.maximum(x, 0)),
    "leaky": Operator("{0} < (T)0 ? {0} * {1} : {0}", lambda x, a: np.where(x < 0, x * a, x)),
    "sigmoid": Operator(
        "(T)1 / ((T)1 + exp(-{0}))",
        lambda x: 1 / (1 + np.exp(-x)),
        single="(T)1 / ((T)1 + exp_term_float(-{0}))",
    ),
    "where": Operator("{0} ? {1} : {2}", np.where),
    "equal": Operator("{0} == {1}", np.equal, boolean=True),
    "unequal": Operator("{0} != {1}", np.not_equal, boolean=True),
    "less": Operator("{0} < {1}", np.less, boolean=True),
    "at_most": Operator("{0} <= {1}", np.less_equal, boolean=True),
    "not": Operator("{0} == 0", np.logical_not),
    "and": Operator("{0} & {1}", np.bitwise_and),
    "or": Operator("{0} | {1}", np.bitwise_or),
    "xor": Operator("{0} ^ {1}", np.bitwise_xor),
    "invert": Operator("~{0}", np.invert),
    "shift_left": Operator("(ulong){1} < BITS ? (ulong){0} << {1} : 0", None),
    "shift_right": Operator("(ulong){1} < BITS ? {0} >> {1} : {0} < 0 ? -1 : 0", None),
}


class Instruction(NamedTuple):
    """``op`` is an operator, a cast or "bitcast"; or it is a leaf, which has no arguments.

    The leaves are "value" for what the kernel computes, "number", and "load" for a tensor.
    """

    op: str
    dtype: DType
    #: The indices of the earlier instructions whose results it takes.
    arguments: tuple[int, ...] = ()
    leaf: Any = None


#: An expression's result is that of its last instruction.
Expression: TypeAlias = tuple[Instruction, ...]


@opaque
def _first(array: Any) -> Any:
    return array[0]


def leaf_for(x: View) -> Instruction:
    if x.buffer.size == 1 and x.known:
        return Instruction("number", x.dtype, (), _first(x.buffer.array))
    return Instruction("load", x.dtype, (), x)


def loads(expression: Expression) -> list[View]:
    return [instruction.leaf for instruction in expression if instruction.op == "load"]


def with_views(expression: Expression, change: Callable[[View], View]) -> Expression:
    return tuple([Instruction(*i[:3], change(i.leaf)) if i.op == "load" else i for i in expression])


def is_vectorisable(expression: Expression) -> bool:
    """Whether the expression can use vectors, whose comparison masks depend on the lane width."""
    for op, dtype, arguments, leaf in expression:
        if not arguments:
            if op == "load" and leaf.buffer.counting:
                return False
            continue
        types = {dtype, *[expression[place].dtype for place in arguments]}
        if op in _SCALAR or not types <= (_CAST_AS_VECTORS if op in CASTS else _VECTORS):
            return False
    return True
