"""Padding each pixel's channels to a multiple of 16 bytes, so that a GPU can load them wide.

The padding is never written. A kernel that loads it either ignores those lanes or zeroes them.
"""

from __future__ import annotations

import dataclasses

from clbridge.compiler.layers import Layer, Product, Window
from clbridge.compiler.methods.access import MAX_GROWTH, lanes_in
from clbridge.compiler.passes.relocation import LayerGraph
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View, dense
from clbridge.integers import round_up


def pad_channels(target: Target, layers: list[Layer]) -> list[Layer]:
    """Pad the activations that products and windows read, where every view of them allows it."""
    rows: dict[Buffer, tuple[int, int]] = {}
    for layer in layers:
        if isinstance(layer, Product | Window) and layer.x.buffer.in_arena:
            row = _row_length(layer.x)
            pitch = round_up(row, lanes_in(layer.x))
            nbytes = layer.x.buffer.nbytes // max(row, 1) * pitch
            if row < pitch <= MAX_GROWTH * row and nbytes < target.profile.max_allocation // 2:
                rows[layer.x.buffer] = row, pitch
    if not rows:
        return layers
    graph = LayerGraph(layers)
    for buffer, (row, pitch) in rows.items():
        count = buffer.size // row
        padded = dense(dataclasses.replace(buffer, size=count * pitch), (count, pitch))
        graph.update(graph.moved(dense(buffer, (count, row)), padded.slice(1, 0, row)) or {})
    return list(graph.layers.values())


def _row_length(x: View) -> int:
    """The distance between neighbouring pixels, or 0 if the channels are not side by side."""
    steps = [abs(s) for n, s in zip(x.shape[1:5], x.strides[1:5], strict=True) if n > 1 and s]
    row = min(steps, default=0)
    return row if row and x.strides[0] == 1 and x.buffer.size % row == 0 else 0
