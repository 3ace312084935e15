"""The only OpenCL C that is generated: fused expressions, and the types of a kernel's tensors.

The source is put together from the tables in expressions.py. Numbers are arguments of the kernel,
so nothing of a model's own gets into it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from clbridge.compiler.expressions import (
    BOOL,
    CASTS,
    FLOAT16,
    FLOAT64,
    INT64,
    OPERATORS,
    STORED,
    Instruction,
)
from clbridge.plans.layout import DType
from clbridge.symbolic import opaque

# A bool is a byte in a handwritten kernel, but an int in an expression, like a comparison.
_COMPUTED = STORED | {FLOAT16: "float"}
_IN_EXPRESSION = _COMPUTED | {BOOL: "int"}
_ONE_IF = "select((integer)0, (integer)1, {})"
_FIELDS = ("data", "offset", "strides")


@opaque
def number_bits(instruction: Instruction) -> int:
    """Encode a number as the 64-bit integer in which the kernel receives it."""
    dtype, value = instruction.dtype, instruction.leaf
    if dtype == FLOAT64 or dtype == np.uint64:
        return int(dtype.type(value).view(np.int64))
    return int(np.float32(value).view(np.int32)) if dtype.kind == "f" else int(value)


def _operation(op: str, dtype: DType, types: list[DType], names: list[str]) -> str:
    result, last = _IN_EXPRESSION[dtype], types[-1]
    if op == "bitcast":
        bits = f"to_half({names[0]})" if last == FLOAT16 else f"({STORED[last]}){names[0]}"
        if dtype == FLOAT16:
            return f"from_half(as_ushort({bits}))"
        value = f"as_{STORED[dtype]}({bits})"
        return f"{value} != 0" if dtype == BOOL else value
    if op in CASTS:
        value = _ONE_IF.format(names[0]) if last == BOOL else names[0]
        if dtype == BOOL:
            return f"{value} != 0" if last.kind == "f" else f"{_widened(value, last)} != 0"
        if last.kind == "f" and dtype.kind != "f" and dtype.itemsize < 4:
            value = f"to_integer({value})"
        value = f"WIDE(convert_{result})({value})"
        return f"from_half(to_half({value}))" if (op, dtype) == ("exact_cast", FLOAT16) else value
    operator = OPERATORS[op]
    code = operator.integer if operator.integer and last.kind in "iu" else operator.code
    code = operator.single if operator.single and _COMPUTED[last] == "float" else code
    code = code.replace("SIGNED", str(int(last.kind == "i"))).replace(
        "BITS", str(8 * last.itemsize)
    )
    return code.replace("(T)", f"(WIDE({_IN_EXPRESSION[last]}))").format(*names)


def _widened(value: str, dtype: DType) -> str:
    return f"to_integer({value})" if dtype.itemsize < 4 else value


#: The parts of an expression that affect its source code. The last field is a load's stored type,
#: or None for a counting buffer.
Code: TypeAlias = tuple[tuple[str, DType, tuple[int, ...], DType | None], ...]


def _function(name: str, code: Code, operands: dict[str, DType], numbers: Iterator[int]) -> str:
    """Generate one function. Add its loads to ``operands``, and index numbers by ``numbers``."""
    body = []
    for place, (op, dtype, arguments, stored) in enumerate(code):
        if op == "load":
            tensor = f"in{len(operands)}"
            operands[tensor] = stored or INT64
            counted = f"{tensor}_offset + place.{tensor} + i * {tensor}_strides.s0"
            text = f"FUSED_LOAD({tensor})" if stored else counted
        elif op == "number":
            text = f"numbers.s{next(numbers):x}"
            if dtype.kind == "f":
                text = f"as_double({text})" if dtype == FLOAT64 else f"as_float((int){text})"
            else:
                text = f"(WIDE({_COMPUTED[dtype]}))(({_COMPUTED[dtype]}){text})"
        elif op == "value":
            text = "value"
        else:
            given = [code[a][1] for a in arguments]
            text = _operation(op, dtype, given, [f"v{a}" for a in arguments])
        if dtype == BOOL and not arguments:
            text = f"to_integer({text}) != 0"
        body.append(f"    const WIDE({_IN_EXPRESSION[dtype]}) v{place} = {text};")
    result = f"v{len(code) - 1}"
    if code[-1][1] == BOOL:
        result = f"WIDE(convert_uchar)({_ONE_IF.format(result)})"
    parameters = "VECTOR(VALUE) value, int i, Place place, int count, FUSED_PARAMETERS"
    head = f"INLINE WIDE({_COMPUTED[code[-1][1]]}) {name}({parameters})"
    return "\n".join([head, "{", *body, f"    return {result};", "}"])


def source_for(
    code: Code,
    inner: Code,
    tensors: tuple[tuple[str, DType], ...],
    value: DType,
    access: tuple[int, ...],
    checked: bool,
) -> str:
    """Generate the source that outputs.cl expects before a kernel.

    ``tensors`` gives the name and the stored type of "out" and of the kernel's own tensors.
    ``access`` has a mode from access.cl for each of those, and then for each load.
    """
    operands: dict[str, DType] = {}
    numbers, parts = itertools.count(), {"fused": code, "inner": inner}
    functions = [_function(name, part, operands, numbers) for name, part in parts.items() if part]
    types = dict(tensors) | operands
    parameters = ["OUTPUT(out), int8 out_strides", *(f"TENSOR({name})" for name in operands)]
    fields = [f"{name}_{field}" for name in ("out", *operands) for field in _FIELDS]
    if checked:
        parameters.append("FAULT(overflow)")
        fields += "overflow_status", "overflow_code"
    limit = _COMPUTED[value].upper()
    lowest, highest = {"f": ("-INFINITY", "INFINITY"), "i": (f"{limit}_MIN", f"{limit}_MAX")}.get(
        value.kind, ("0", f"{limit}_MAX")
    )
    accessed = sorted({STORED[dtype] for dtype in types.values()} - {"half", "ushort"})
    lines = [
        *(f"DEFINE_ACCESS({name})" for name in accessed),
        *(f"#define {name}_type {STORED[dtype]}" for name, dtype in types.items()),
        *(f"#define {name}_access {mode}" for name, mode in zip(types, access, strict=True)),
        *(f"#define {name}_value {_COMPUTED[dtype]}" for name, dtype in tensors),
        f"#define VALUE {_COMPUTED[value]}",
        f"#define LOWEST ((VALUE){lowest})",
        f"#define HIGHEST ((VALUE){highest})",
        f"#define CHECKED {int(checked)}",
        f"#define FUSED_PARAMETERS {', '.join(parameters)}, long16 numbers",
        f"#define FUSED_ARGUMENTS {', '.join(fields)}, numbers",
        "#define EACH_FUSED(DO) " + " ".join(f"DO({name})" for name in ("out", *operands)),
        "typedef struct { EACH_FUSED(PLACE_FIELD) } Place;",
        *functions,
    ]
    return "\n".join(lines)
