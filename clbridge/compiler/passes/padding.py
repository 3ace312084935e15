"""Padding each pixel's channels to a multiple of 16 bytes, so that a GPU can load them wide.

The padding is never written. A kernel that loads it either ignores those lanes or zeroes them.
"""

from __future__ import annotations

import dataclasses

from clbridge.compiler.layers import Elementwise, Layer, Normalisation, Product, Reduction, Window
from clbridge.compiler.methods.access import MAX_GROWTH, lanes_in
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View
from clbridge.integers import round_up

# These layers reach their tensors only through the views' own strides.
_TRANSPARENT = Elementwise, Product, Window, Reduction, Normalisation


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
    for layer in layers if rows else ():
        for x in (layer.out, *layer.reads()):
            if x.buffer in rows and not (
                isinstance(layer, _TRANSPARENT) and _keeps_to_rows(x, rows[x.buffer][0])
            ):
                del rows[x.buffer]
    if not rows:
        return layers
    padded = {
        buffer: dataclasses.replace(buffer, size=buffer.size // row * pitch)
        for buffer, (row, pitch) in rows.items()
    }

    def moved(x: View) -> View:
        if x.buffer not in rows:
            return x
        row, pitch = rows[x.buffer]
        strides = tuple(s if s % row else s // row * pitch for s in x.strides)
        return View(padded[x.buffer], x.shape, strides, x.offset // row * pitch + x.offset % row)

    return [
        layer.with_views(moved)
        if any(x.buffer in rows for x in (layer.out, *layer.reads()))
        else layer
        for layer in layers
    ]


def _row_length(x: View) -> int:
    """The distance between neighbouring pixels, or 0 if the channels are not side by side."""
    steps = [abs(s) for n, s in zip(x.shape[1:5], x.strides[1:5], strict=True) if n > 1 and s]
    row = min(steps, default=0)
    return row if row and x.strides[0] == 1 and x.buffer.size % row == 0 else 0


def _keeps_to_rows(x: View, row: int) -> bool:
    """Whether each axis either steps by whole rows, or stays inside one."""
    reaches = [(n - 1) * s for n, s in zip(x.shape, x.strides, strict=True) if s % row]
    first = x.offset % row + sum(reach for reach in reaches if reach < 0)
    return first >= 0 and first + sum(map(abs, reaches)) < row
