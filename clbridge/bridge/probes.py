"""Tiny models, written out directly so that probing and measuring need no onnx package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_FLOAT, _IR_VERSION, _OPSET = 1, 8, 17
_Shapes = Mapping[str, Sequence[int | str]]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, *parts: int | str | bytes) -> bytes:
    """A protobuf field: one integer, or text, or a message made of ``parts``."""
    if isinstance(parts[0], int):
        return _varint(number << 3) + _varint(parts[0])
    body = b"".join(part.encode() if isinstance(part, str) else bytes(part) for part in parts)
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def operator_model(operator: str, *shapes: Sequence[int]) -> bytes:
    """``y = operator(x)``, or ``operator(x, w)``, on float32. The last shape is the output's."""
    inputs = dict(zip("xw", shapes[:-1], strict=False))
    return _model([(operator, list(inputs), "y")], inputs, {"y": shapes[-1]})


def accumulator_model() -> bytes:
    """``total = x + w`` and ``y = -total``, on vectors of a free length."""
    nodes = [("Add", ["x", "w"], "total"), ("Neg", ["total"], "y")]
    return _model(nodes, dict.fromkeys("xw", ("N",)), dict.fromkeys(["total", "y"], ("N",)))


def _model(nodes: list[tuple[str, list[str], str]], inputs: _Shapes, outputs: _Shapes) -> bytes:
    """The field numbers are those of onnx.proto."""

    def typed(name: str, shape: Sequence[int | str]) -> tuple[bytes, bytes]:
        dims = (_field(1, _field(1 if isinstance(d, int) else 2, d)) for d in shape)
        return _field(1, name), _field(2, _field(1, _field(1, _FLOAT), _field(2, b"", *dims)))

    graph = _field(
        7,
        *(
            _field(1, *(_field(1, name) for name in names), _field(2, result), _field(4, operator))
            for operator, names, result in nodes
        ),
        _field(2, "probe"),
        *(_field(11, *typed(name, shape)) for name, shape in inputs.items()),
        *(_field(12, *typed(name, shape)) for name, shape in outputs.items()),
    )
    return _field(1, _IR_VERSION) + graph + _field(8, _field(2, _OPSET))
