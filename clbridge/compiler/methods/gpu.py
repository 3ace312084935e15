"""The rules that pick a method for a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from clbridge.compiler.layers import Product, Window
from clbridge.compiler.methods import matrix_units
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.methods.gpu_methods import (
    MOST_TERMS,
    MatrixVector,
    SmallWindow,
    Tiled,
    window_lanes,
)
from clbridge.compiler.methods.gpu_products import QUAD, is_flat
from clbridge.compiler.methods.matrix_units import UnitTile
from clbridge.compiler.methods.window import AnyWindow, is_long
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div, round_up

_SMALLEST = Tiled(32, 32, split=4)
#: The default tiles for each tile width, from the one that loads least to the one with the most
#: work items. The lists are short, because each tile can need one more program for each activation
#: function in a model.
_LADDERS = {
    64: (Tiled(64, 64, 8), Tiled(32, 64, split=2), _SMALLEST),
    32: (Tiled(128, 32, 8), _SMALLEST),
    16: (Tiled(128, 16, 8), _SMALLEST),
}
#: Further tiles, which only tuning can choose.
_RIVALS = {
    64: (Tiled(128, 64, 8), Tiled(64, 128, 8), Tiled(64, 64)),
    32: (Tiled(64, 32), Tiled(64, 32, split=2)),
    16: (Tiled(64, 16, step=8), Tiled(32, 16, split=4, step=8)),
}
#: Values of 8 bytes take twice the registers and the local memory.
_FOR_WIDE_VALUES = (Tiled(32, 32, step=8), Tiled(64, 16, step=8), Tiled(32, 32, split=2, step=8))

#: The same for a matrix unit, by the tile's width. A device takes those that fit its local memory.
_UNIT_LADDERS = {
    128: (UnitTile(128, 128, 64, 32, 1), UnitTile(64, 64, 32, 32, 2), UnitTile(32, 32, 16, 16, 3)),
    64: (UnitTile(128, 64, 64, 32, 2), UnitTile(64, 64, 32, 32, 2), UnitTile(32, 32, 16, 16, 3)),
    32: (UnitTile(128, 32, 32, 32, 2), UnitTile(32, 32, 16, 16, 3)),
    16: (UnitTile(128, 16, 32, 16, 2), UnitTile(32, 32, 16, 16, 3)),
}

_FEW_PIXELS = 8  # With this few pixels, reading the weights costs more than the arithmetic.
_SOME_PIXELS = 64
_SHORT = 128  # A sum over fewer rows than this is not worth splitting.
_LINE = 60  # The values of one line that a work item of SmallWindow has in registers.
_ITEMS_PER_UNIT = 256  # One wave for each of the four SIMD units of AMD's GCN.


def product_methods(target: Target, layer: Product) -> list[Method]:
    portable = _portable_methods(target, layer)
    few = target.fixed and layer.pixels <= _FEW_PIXELS
    if few or not matrix_units.serves(target, layer):
        return portable
    return [*_unit_methods(target, layer), portable[0]]


def _unit_methods(target: Target, layer: Product) -> list[Method]:
    known = layer.matrix.steady or target.fixed
    ladder = _UNIT_LADDERS[_width(layer.columns, _UNIT_LADDERS, 32) if known else 64]
    through_registers = [dataclasses.replace(tile, ahead=0) for tile in ladder]
    offered = ladder if matrix_units.copies_by_itself(target) else through_registers
    tiles = [tile for tile in offered if tile.valid_on(target)]
    if not tiles:
        return []
    filling = (tile for tile in tiles if not target.fixed or _fills(target, layer, tile))
    default = next(filling, tiles[-1])
    return list(dict.fromkeys([default, *tiles, dataclasses.replace(default, ahead=0)]))


def _portable_methods(target: Target, layer: Product) -> list[Method]:
    # Unless the matrix is a weight, its columns may vary with the input size. The program must not
    # depend on that size.
    width = _width(layer.columns, _LADDERS, 16) if layer.matrix.steady or target.fixed else 64
    wide = layer.dtype.itemsize == 8
    ladder, rivals = (_FOR_WIDE_VALUES, ()) if wide else (_LADDERS[width], _RIVALS[width])
    if layer.rows > MOST_TERMS and width == 64 and not wide:
        # Two teams halve each work item's sum, which saves storing and adding wide partial sums.
        ladder = (dataclasses.replace(ladder[0], split=2), *ladder[1:])
    together = 1 if wide or layer.pixels == 1 else 2 if layer.half else 4
    streams = [MatrixVector(together, group) for group in (128, 64, 256)]
    default: Method = ladder[0]
    if target.fixed and layer.pixels <= _FEW_PIXELS:
        default = streams[0]
    elif target.fixed and layer.rows >= _SHORT:
        default = next((tile for tile in ladder if _fills(target, layer, tile)), ladder[-1])
    others = (streams[:2] if wide else streams) if layer.pixels <= _SOME_PIXELS else rivals
    return list(dict.fromkeys([default, *ladder, *others]))


def _width(columns: int, widths: Iterable[int], loading: int) -> int:
    """Choose the cheapest tile width. Loading a pixel's inputs costs ``loading`` columns' work."""
    return min(widths, key=lambda width: round_up(columns, width) * (1 + loading / width))


def _fills(target: Target, layer: Product, tile: Tiled | UnitTile) -> bool:
    """Whether the tile gives each compute unit enough work items."""
    tiles = ceil_div(layer.pixels, tile.pixels) * ceil_div(layer.columns, tile.columns)
    tiles, units = tiles * layer.groups, target.profile.compute_units
    if tile.group >= _ITEMS_PER_UNIT:
        # This tile already fills a compute unit. Halving it helps only if there are enough units
        # for all the halves.
        return 2 * tiles > units
    return tiles * tile.group >= units * _ITEMS_PER_UNIT


def window_methods(target: Target, layer: Window) -> list[Method]:
    window, stride, lanes = layer.stencil.window[0], layer.stencil.stride[0], window_lanes(layer)
    if is_long(layer):
        return [AnyWindow(1)]
    counts = (2, 1) if lanes > QUAD else (4, 2, 1)  # Longer vectors take more registers.
    fitting = [n for n in counts if ((n - 1) * stride + window) * max(lanes, QUAD) <= _LINE]
    if not fitting or layer.mode == "index" or not is_flat(layer.stencil, layer.out):
        return [AnyWindow(pixels) for pixels in counts]
    small = target.fixed and layer.out.size < QUAD * target.profile.compute_units * _ITEMS_PER_UNIT
    # Windows that do not overlap have no inputs in common.
    pixels = 1 if small or stride >= window else fitting[0]
    sizes = [(pixels, 128), *((n, 128) for n in fitting), (pixels, 64), (pixels, 256)]
    return [SmallWindow(*size) for size in dict.fromkeys(sizes)]
