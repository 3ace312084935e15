"""A model's inputs and outputs, and checking a call against them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from clbridge.errors import BridgeError
from clbridge.plans.layout import DType, Layout, Shape, extended_type

Dims: TypeAlias = tuple[int | str | None, ...]

# Maps ONNX Runtime's name for an element type to ONNX's number and NumPy's name for it.
_TYPES = {
    "float": (1, "float32"),
    "uint8": (2, "uint8"),
    "int8": (3, "int8"),
    "uint16": (4, "uint16"),
    "int16": (5, "int16"),
    "int32": (6, "int32"),
    "int64": (7, "int64"),
    "bool": (9, "bool"),
    "float16": (10, "float16"),
    "double": (11, "float64"),
    "uint32": (12, "uint32"),
    "uint64": (13, "uint64"),
    "bfloat16": (16, "bfloat16"),
    "float8e4m3fn": (17, "float8_e4m3fn"),
    "float8e4m3fnuz": (18, "float8_e4m3fnuz"),
    "float8e5m2": (19, "float8_e5m2"),
    "float8e5m2fnuz": (20, "float8_e5m2fnuz"),
    "float8e8m0": (24, "float8_e8m0fnu"),
}
ONNX_TYPES = {name: number for number, name in _TYPES.values()}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it, from ``Session.inputs`` or ``outputs``.

    Attributes:
        name: The tensor's name in the model.
        shape: The length of each axis. A free dimension is given as its name, or as None if it has
            no name. The whole shape is None if the number of axes is free too.
        dtype: The NumPy dtype of the elements.

    Example:
        >>> shapes = {info.name: info.shape for info in session.inputs}
    """

    name: str
    shape: Dims | None
    dtype: DType

    def __str__(self) -> str:
        dims = ("...",) if self.shape is None else self.shape
        texts = ("?" if d is None else str(d) for d in dims)
        return f"{self.dtype}[{', '.join(t if t.isprintable() else repr(t) for t in texts)}]"


def admits(dims: Dims | None, shape: Shape) -> bool:
    """Whether ``shape`` has the rank and the fixed lengths of ``dims``."""
    return dims is None or (
        len(dims) == len(shape)
        and all(d == n for d, n in zip(dims, shape, strict=True) if isinstance(d, int))
    )


def fixed(dims: Dims | None) -> Shape | None:
    """``dims`` as a shape, if nothing in it is free."""
    lengths = tuple(d for d in dims or () if isinstance(d, int))
    return lengths if lengths == dims else None


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    #: The inputs that are not optional.
    required: tuple[str, ...]
    #: The inputs, plus the weights that the model lists as inputs, which a caller may override.
    accepted: dict[str, TensorInfo]

    def lookup(self, kind: str, name: str) -> TensorInfo:
        known = self.accepted if kind == "input" else self.outputs
        if name not in known:
            raise ValueError(
                f"The model has no {kind} {name!r}. Its {kind}s are {self.listing(kind)}."
            )
        return known[name]

    def listing(self, kind: str) -> str:
        infos = self.inputs if kind == "input" else self.outputs
        return ", ".join(f"{name!r} ({info})" for name, info in infos.items()) or "none"

    def sole(self, kind: str) -> str | None:
        """The name of the only input or output, which may be passed unnamed. Otherwise None."""
        names: Collection[str] = (self.required or self.inputs) if kind == "input" else self.outputs
        return next(iter(names)) if len(names) == 1 else None

    def check(
        self, inputs: Mapping[str, Layout], outputs: Mapping[str, Layout], fed: Collection[str]
    ) -> None:
        """Check names, dtypes and input shapes. Output shapes depend on those of the inputs."""
        for kind, layouts in (("input", inputs), ("output", outputs)):
            for name, layout in layouts.items():
                info = self.lookup(kind, name)
                fits = kind == "output" or admits(info.shape, layout.shape)
                if fits and layout.dtype == info.dtype:
                    continue
                got = f"{kind} {name!r} must be {info}, got {layout.dtype}{list(layout.shape)}"
                if layout.dtype != info.dtype:
                    raise TypeError(
                        f"The {got}. Nothing is cast, so convert it to {info.dtype} first."
                    )
                raise ValueError(f"The {got}. Reshape or resize it.")
        if missing := [name for name in self.required if name not in inputs and name not in fed]:
            raise ValueError(
                f"No value was given for the input {', '.join(map(repr, missing))}. "
                f"The model's inputs are {self.listing('input')}."
            )


def signature_of(session: Any, has_rank: Callable[[str], bool]) -> Signature:
    """The signature of an ONNX Runtime session, which reports an unknown rank as a scalar."""

    def read(kind: str, arguments: Iterable[Any]) -> dict[str, TensorInfo]:
        return {
            a.name: TensorInfo(
                a.name,
                tuple(a.shape) if a.shape or has_rank(a.name) else None,
                element_dtype(kind, a.name, a.type),
            )
            for a in arguments
        }

    inputs = read("input", session.get_inputs())
    required = tuple(a.name for a in session.get_inputs() if not a.type.startswith("optional"))
    weights = (a for a in session.get_overridable_initializers() if _element(a.type) in _TYPES)
    outputs = read("output", session.get_outputs())
    return Signature(inputs, outputs, required, inputs | read("input", weights))


def _element(onnx_type: str) -> str | None:
    match = re.fullmatch(r"tensor\((\w+)\)", onnx_type)
    return match[1] if match else None


def element_dtype(kind: str, name: str, declared: str) -> DType:
    """The dtype of an input or output, from a type as ONNX Runtime spells it."""
    onnx_type = declared
    if kind == "input" and onnx_type.startswith("optional("):
        onnx_type = onnx_type.removeprefix("optional(")[:-1]
    element = _element(onnx_type)
    if element not in _TYPES:
        raise BridgeError(
            f"The model's {kind} {name!r} is {declared}, but an OpenCL buffer can hold only dense "
            f"tensors of numbers that fill whole bytes. Export the model without this {kind} (for "
            "scikit-learn, pass zipmap=False), or add a Cast to a supported type."
        )
    dtype = _TYPES[element][1]
    if dtype.startswith(("bfloat", "float8")):
        return extended_type(dtype, f"The {dtype} {kind} {name!r}")
    return np.dtype(dtype)
