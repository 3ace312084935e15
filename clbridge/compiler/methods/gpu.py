"""The rules that pick a method for a GPU."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from clbridge.compiler.layers import Product, Window
from clbridge.compiler.methods import matrix_units
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.methods.gpu_methods import (
    MOST_TERMS,
    MatrixVector,
    Paired,
    Patches,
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
#: For a GPU that has the registers for 8x8 sums in each work item.
_LARGE_LADDERS = _LADDERS | {
    128: (Tiled(128, 128, 8, 8), Tiled(64, 64, 8, 8, split=2), _SMALLEST),
    64: (Tiled(128, 64, 8, 8), Tiled(64, 64, 8, 8, split=2), _SMALLEST),
}
#: Further tiles, which only tuning can choose.
_RIVALS = {
    128: (Tiled(128, 64, 8, 8), Tiled(64, 64, 8), Tiled(32, 64, split=2)),
    64: (Tiled(128, 64, 8), Tiled(64, 64, 8, split=2), Tiled(64, 64)),
    32: (Tiled(64, 32), Tiled(64, 32, split=2)),
    16: (Tiled(64, 16, step=8), Tiled(32, 16, split=4, step=8)),
}
#: Values of 8 bytes take twice the registers and the local memory.
_FOR_WIDE_VALUES = (Tiled(32, 32, step=8), Tiled(64, 16, step=8), Tiled(32, 32, split=2, step=8))
_PAIRS = {64: Paired(32, 64, split=2), 32: Paired(64, 32), 16: Paired(64, 16)}

_FEW_PIXELS = 8  # With this few pixels, reading the weights costs more than the arithmetic.
_SOME_PIXELS = 64
_SHORT = 128  # A sum over fewer rows than this is not worth splitting.
_LINE = 60  # The values of one line that a work item of SmallWindow has in registers.
_ITEMS_PER_UNIT = 256  # One wave for each of the four SIMD units of AMD's GCN.
_RESIDENT_ITEMS = 2048  # The work items that a compute unit holds at a time.

_Tile = TypeVar("_Tile", Tiled, UnitTile)


def product_methods(target: Target, layer: Product) -> Iterator[Method]:
    """Over all sizes of its input, a layer has at most three defaults, and so few programs."""
    pair = layer.before and _PAIRS[_width(layer, _PAIRS, 64)]
    # Then the launch costs more than computing the depthwise layer again for each tile across.
    if pair and layer.x.size < QUAD * target.profile.compute_units * _RESIDENT_ITEMS:
        yield pair
    if matrix_units.serves(target, layer) and not _has_few_pixels(layer):
        yield from _unit_methods(target, layer)
        yield next(_portable_methods(target, layer))
    else:
        if Patches.serves(target, layer):
            yield Patches(_width(layer, (16, 32), 8))
        yield from _portable_methods(target, layer)
    if pair:
        yield pair


def _has_few_pixels(layer: Product) -> bool:
    return layer.pixels <= _FEW_PIXELS and not layer.before and _may_have_few_pixels(layer)


def _may_have_few_pixels(layer: Product) -> bool:
    """A stream of sound does, and so does a large window that takes in all of its picture.

    Other convolutions get more from a third tile than from a method for few pixels.
    """
    if not (stencil := layer.stencil):
        return True
    return stencil.window[1] == 1 or (min(stencil.window[:2]) > 3 and not any(stencil.padding))


def _unit_methods(target: Target, layer: Product) -> list[Method]:
    ladders = _unit_ladders(target, matrix_units.copies_by_itself(target))
    if not ladders:
        return []
    tiles = ladders[_width(layer, ladders, 32)]
    default = _filling(target, layer, tiles, many_columns=256)
    return [default, *tiles, dataclasses.replace(default, ahead=0)]


@functools.lru_cache(maxsize=16)
def _unit_ladders(target: Target, asynchronous: bool) -> dict[int, list[UnitTile]]:
    """Those whose largest tile fits the device. If none does, the smaller tiles have to serve."""
    whole: dict[int, list[UnitTile]] = {}
    partial: dict[int, list[UnitTile]] = {}
    for width, ladder in matrix_units.LADDERS[str(target.matrix_unit)].items():
        offered = ladder if asynchronous else [dataclasses.replace(x, ahead=0) for x in ladder]
        if fitting := [tile for tile in offered if tile.valid_on(target)]:
            (whole if offered[0] in fitting else partial)[width] = fitting
    return whole or partial


def _portable_methods(target: Target, layer: Product) -> Iterator[Method]:
    ladders = _LARGE_LADDERS if target.profile.many_registers else _LADDERS
    width, wide = _width(layer, ladders, 16), layer.dtype.itemsize == 8
    ladder, rivals = (_FOR_WIDE_VALUES, ()) if wide else (ladders[width], _RIVALS[width])
    if layer.rows > MOST_TERMS and ladder == _LADDERS[64]:
        # Two teams halve each work item's sum, which saves storing and adding wide partial sums.
        ladder = (dataclasses.replace(ladder[0], split=2), *ladder[1:])
    together = 1 if wide else 2 if layer.half else 4
    if _has_few_pixels(layer):
        yield MatrixVector(together, 128)
    else:
        long = layer.rows >= _SHORT
        yield _filling(target, layer, [tile for tile in ladder if long or tile.split == 1], 1024)
    yield from ladder
    streams = [MatrixVector(together, 128), MatrixVector(1, 64), MatrixVector(together, 256)]
    yield from (streams[:2] if wide else streams) if layer.pixels <= _SOME_PIXELS else rivals


def _filling(target: Target, layer: Product, ladder: list[_Tile], many_columns: int) -> _Tile:
    """The first tile that keeps the card busy."""
    if len(ladder) == 3 and _may_have_few_pixels(layer):
        # Another method serves the smallest inputs, which leaves room for two tiles.
        large, middle, small = ladder
        if layer.matrix.steady and layer.columns >= many_columns:
            ladder = [large, middle]
        else:
            ladder = [middle if middle.pixels * middle.columns >= 64 * 64 else large, small]
    return next((tile for tile in ladder if _fills(target, layer, tile)), ladder[-1])


def _width(layer: Product, widths: Iterable[int], loading: int) -> int:
    """Choose the cheapest tile width. Loading a pixel's inputs costs ``loading`` columns' work."""
    # Unless the matrix is a weight, its columns may vary with the input size.
    return _cheapest(layer.columns if layer.matrix.steady else 64, tuple(widths), loading)


@functools.lru_cache(maxsize=256)
def _cheapest(columns: int, widths: tuple[int, ...], loading: int) -> int:
    return min(widths, key=lambda width: round_up(columns, width) * (1 + loading / width))


def _fills(target: Target, layer: Product, tile: Tiled | UnitTile) -> bool:
    """Whether the tile gives each compute unit enough work items."""
    tiles = ceil_div(layer.pixels, tile.pixels) * ceil_div(layer.columns, tile.columns)
    tiles, units = tiles * layer.groups, target.profile.compute_units
    if tile.pixels * tile.columns > 64 * 64:  # A last round of such tiles leaves too much idle.
        return tiles >= 2 * units
    if tile.group >= _ITEMS_PER_UNIT or (isinstance(tile, Tiled) and tile.item_columns > QUAD):
        # This tile already fills a compute unit. Halving it helps only if there are enough units
        # for all the halves.
        return 2 * tiles > units
    return tiles * tile.group >= units * _ITEMS_PER_UNIT


def window_methods(target: Target, layer: Window) -> Iterable[Method]:
    window, stride, lanes = layer.stencil.window[0], layer.stencil.stride[0], window_lanes(layer)
    if is_long(layer):
        return [AnyWindow(1)]
    counts = (2, 1) if lanes > QUAD else (4, 2, 1)  # Longer vectors take more registers.
    fitting = [n for n in counts if ((n - 1) * stride + window) * max(lanes, QUAD) <= _LINE]
    if not fitting or layer.mode == "index" or not is_flat(layer.stencil, layer.out):
        return [AnyWindow(pixels) for pixels in counts]
    small = layer.out.size < QUAD * target.profile.compute_units * _ITEMS_PER_UNIT
    # Windows that do not overlap have no inputs in common.
    pixels = 1 if small or stride >= window else fitting[0]
    sizes = [(pixels, 128), *((n, 128) for n in fitting), (pixels, 64), (pixels, 256)]
    return itertools.starmap(SmallWindow, sizes)
