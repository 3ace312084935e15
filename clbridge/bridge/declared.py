"""Reading the shapes that a model file declares, without the onnx package or its weights.

ONNX Runtime reports a scalar and a tensor of unknown rank alike, and forgets the name of a
dimension once it is fixed. Only the file knows.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

_Data: TypeAlias = bytes | mmap.mmap
_Span: TypeAlias = tuple[int, int]

# Field numbers from onnx.proto.
_GRAPH, _INPUT, _OUTPUT, _NAME, _TYPE, _TENSOR, _SHAPE, _DIM, _SYMBOL = 7, 11, 12, 1, 2, 1, 2, 1, 2


def declared_symbols(model: Path | bytes) -> dict[str, list[str]] | None:
    """The named dimensions of each input and output whose rank is declared.

    Returns None for a file that is not ONNX's protobuf, such as ONNX Runtime's own format.
    """
    with contextlib.ExitStack() as stack:
        try:
            data: _Data
            if isinstance(model, Path):
                file = stack.enter_context(model.open("rb"))
                data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            else:
                data = model
            return None if data[4:8] == b"ORTM" else _symbols(data)
        except (OSError, ValueError, IndexError):
            return None


def _symbols(data: _Data) -> dict[str, list[str]]:
    def texts(span: _Span, *path: int) -> list[str]:
        return [data[start:stop].decode() for start, stop in _find(data, span, *path)]

    return {
        texts(value, _NAME)[0]: texts(shape, _DIM, _SYMBOL)
        for kind in (_INPUT, _OUTPUT)
        for value in _find(data, (0, len(data)), _GRAPH, kind)
        for shape in _find(data, value, _TYPE, _TENSOR, _SHAPE)
    }


def _find(data: _Data, span: _Span, field: int, *deeper: int) -> Iterator[_Span]:
    """The nested messages or strings at a path of field numbers."""
    position, end = span
    while position < end:
        tag, position = _varint(data, position)
        wire_type = tag & 7
        if wire_type == 0:
            _, position = _varint(data, position)
        elif wire_type == 2:
            length, start = _varint(data, position)
            position = start + length
            if tag >> 3 == field:
                found = start, position
                yield from _find(data, found, *deeper) if deeper else [found]
        elif wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
        else:
            raise ValueError("not a protobuf")


def _varint(data: _Data, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise ValueError("not a protobuf")
