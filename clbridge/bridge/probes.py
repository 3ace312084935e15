"""One-operator models, written out directly so that probing and measuring need no onnx package."""

from __future__ import annotations

from collections.abc import Sequence

_FLOAT, _IR_VERSION, _OPSET = 1, 8, 17


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, *parts: int | str | bytes) -> bytes:
    """A protobuf field: one integer, or text, or a message made of ``parts``."""
    if isinstance(parts[0], int):
        return _varint(number << 3) + _varint(parts[0])
    body = b"".join(part.encode() if isinstance(part, str) else bytes(part) for part in parts)
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def operator_model(operator: str, *shapes: Sequence[int]) -> bytes:
    """``y = operator(x)``, or ``operator(x, w)``, on float32. The last shape is the output's.

    The field numbers are those of onnx.proto.
    """

    def typed(name: str, shape: Sequence[int]) -> tuple[bytes, bytes]:
        dims = _field(2, b"", *(_field(1, _field(1, length)) for length in shape))
        return _field(1, name), _field(2, _field(1, _field(1, _FLOAT), dims))

    inputs = dict(zip("xw", shapes[:-1], strict=False))
    graph = _field(
        7,
        _field(1, *(_field(1, name) for name in inputs), _field(2, "y"), _field(4, operator)),
        _field(2, operator),
        *(_field(11, *typed(name, shape)) for name, shape in inputs.items()),
        _field(12, *typed("y", shapes[-1])),
    )
    return _field(1, _IR_VERSION) + graph + _field(8, _field(2, _OPSET))
