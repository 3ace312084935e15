"""Editing a model for the tiler, which needs one output, and for tensors the channels first."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from clbridge.model.source import read_proto


def with_output(path: Path, name: str | None) -> Any:
    """The model with only the output of this name, or with all."""
    model = read_proto(path)
    for output in list(model.graph.output):
        if name not in (None, output.name):
            model.graph.output.remove(output)
    return model


def with_channels_first(model: Any, name: str) -> Any:
    """Put a transposition before the input of this name, which has its channels last."""
    from onnx.helper import make_node

    graph = model.graph
    (given,), result = (value for value in graph.input if value.name == name), graph.output[0]
    rank = len(given.type.tensor_type.shape.dim)
    renamed = _move_channels(given)
    graph.node.insert(0, make_node("Transpose", [renamed], [name], perm=[0, *range(2, rank), 1]))
    # With more axes, the tiler itself sees where the output has its channels.
    if rank == len(result.type.tensor_type.shape.dim) == 3:
        graph.node.append(
            make_node("Transpose", [result.name], [_move_channels(result)], perm=[0, 2, 1])
        )
    return model


def _move_channels(value: Any) -> str:
    """Declare a tensor's last axis as its second, under a new name."""
    dims = value.type.tensor_type.shape.dim
    dims.insert(1, dims.pop())
    value.name += " with its channels first"
    return str(value.name)
