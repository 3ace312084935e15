"""Deciding what is stored in half.

Kernels compute in float32, and an activation is stored in float32 unless half gains something. That
is so for the operands of products and depthwise convolutions, and for what is only moved or pooled
on its way to them. Even of those, wide values, statistics and coordinates stay in float32, and so
do the layers whose rounding costs the most for the time that it saves.

What still overflows is reported by the kernel that stores it.
"""

from __future__ import annotations

import collections

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import (
    CASTS,
    FLOAT16,
    FLOAT32,
    loads,
)
from clbridge.compiler.halves import constant_fits, in_half
from clbridge.compiler.layers import (
    Attention,
    Elementwise,
    Gather,
    Layer,
    Product,
    Resample,
    Window,
)
from clbridge.compiler.passes.wide_values import (
    COORDINATES,
    Origins,
    channels_of,
    coordinates_in,
    statistics_in,
)
from clbridge.compiler.views import Buffer, View

#: A first layer with fewer channels reads a picture. Edge filters on its large, similar values
#: would magnify their rounding.
_PICTURE_CHANNELS = 16
#: A table of this many values is an embedding, whose memory matters.
_LARGE_TABLE = 2**16
#: The thousandths of the multiply-adds, after the first layer's, that may be spent on accuracy.
_BUDGET = 98
#: A layer's errors grow if at least this many products follow it.
_DEEP = 8


def choose_precision(g: Builder, layers: list[Layer]) -> None:
    """Set the stored type of each activation, and each product's ``half``."""
    narrowable = (FLOAT16, FLOAT32) if g.target.half else (FLOAT16,)
    if not any(
        isinstance(x, Product | Window | Gather | Attention) and x.dtype in narrowable
        for x in layers
    ):
        return
    # Some kernels store their outputs directly, and not through the check for overflow.
    unchecked = {layer.out.buffer for layer in layers if not layer.FUSABLE}
    exact = {*Origins(g, layers).wide, *statistics_in(layers), *coordinates_in(layers), *unchecked}

    def allowed(x: View) -> bool:
        if x.dtype not in (FLOAT16, FLOAT32) or x.buffer in exact:
            return False
        return not x.known or constant_fits(g, x)

    def narrow(x: View) -> View:
        if x.buffer.in_arena:
            x.buffer.stored = FLOAT16
        return in_half(g, x) if x.known else x

    before, after = _depths(layers)
    chosen = {
        layer
        for layer in before
        if layer.dtype in narrowable
        and channels_of(layer) >= (COORDINATES + 1 if before[layer] else _PICTURE_CHANNELS)
        and not _weighs_points(layer)
        and all(map(allowed, layer.operands()))
    }
    attentions = [layer for layer in layers if isinstance(layer, Attention)]
    spared = _spared(chosen, attentions, before, after) if chosen else []
    exact.update(x.buffer for x in spared if not x.known)
    for layer in reversed(layers):
        if isinstance(layer, Product | Window) and layer.matrix:
            if layer in chosen and all(x.buffer not in exact for x in layer.operands()):
                # A CPU's products take their activations one at a time, and convert them slowly.
                activations = not g.target.cpu or isinstance(layer, Window)
                layer.half = activations or layer.matrix.known
                if activations:
                    layer.x = narrow(layer.x)
                    if not layer.matrix.known:
                        narrow(layer.matrix)
        elif isinstance(layer, Attention):
            scoring = layer.queries, layer.keys
            if not g.target.cpu and layer.dtype in narrowable and all(map(allowed, scoring)):
                layer.queries, layer.keys = map(narrow, scoring)
                layer.values = narrow(layer.values) if allowed(layer.values) else layer.values
        elif isinstance(layer, Gather) and layer.x.known:
            large = layer.x.buffer.size >= _LARGE_TABLE
            if g.target.half and large and allowed(layer.x):
                layer.x = narrow(layer.x)
        elif layer.out.buffer.stored == FLOAT16 and layer.out.buffer.in_arena:
            for x in _moved(layer):
                if x.buffer.in_arena and allowed(x):
                    narrow(x)


def _weighs_points(layer: Product | Window) -> bool:
    """Whether its matrix may be a table of positions, as in a soft argmax."""
    return isinstance(layer, Product) and not layer.stencil and layer.columns <= COORDINATES


_Depths = dict[Product | Window, int]


def _depths(layers: list[Layer]) -> tuple[_Depths, _Depths]:
    """For each layer with a matrix: the longest chains of such layers before it and after it."""
    before: _Depths = {}
    after: _Depths = {}
    depth: dict[Buffer, int] = collections.defaultdict(int)
    for layer in layers:
        own = max([depth[x.buffer] for x in layer.reads()], default=0)
        if isinstance(layer, Product | Window) and layer.matrix:
            before[layer], own = own, own + 1
        depth[layer.out.buffer] = max(depth[layer.out.buffer], own)
    depth.clear()
    for layer in reversed(layers):
        own = depth[layer.out.buffer]
        if isinstance(layer, Product | Window) and layer.matrix:
            after[layer], own = own, own + 1
        for x in layer.reads():
            depth[x.buffer] = max(depth[x.buffer], own)
    return before, after


def _spared(
    chosen: set[Product | Window], attentions: list[Attention], before: _Depths, after: _Depths
) -> list[View]:
    """Pick the operands of a deep model that stay in float32 for accuracy, within the budget.

    A layer's rounding errors have nothing to do with its size, and the layers after it magnify
    them. So the best layers to spare are small and early. Those that read the same activation are
    spared together. An attention's result is an average of its values, and is no more exact than
    they are. So the first attention's values are spared with its result.
    """
    first, *later = before
    left = _BUDGET * sum(layer.multiply_adds for layer in (*later, *attentions)) // 1000
    left -= sum(layer.multiply_adds for layer in later if layer not in chosen)
    readers: dict[Buffer, list[Product | Window]] = collections.defaultdict(list)
    for layer in before:
        if layer in chosen:
            readers[layer.x.buffer].append(layer)

    def cost(group: list[Product | Window]) -> int:
        return sum(layer.multiply_adds for layer in group if layer is not first)

    spared = []
    for group in sorted(readers.values(), key=lambda g: cost(g) * (before[g[0]] + 1) // len(g)):
        if after[group[0]] >= _DEEP and cost(group) <= left:
            left -= cost(group)
            spared += [x for layer in group for x in layer.operands()]
            for attention in attentions[:1]:
                averaging = attention.out.size * attention.keys.shape[-1]
                if attention.out.buffer is group[0].x.buffer and averaging <= left:
                    left -= averaging
                    spared.append(attention.values)
    return spared


def _moved(layer: Layer) -> list[View]:
    """The tensors whose values the layer only copies, selects or averages."""
    if any(step.arguments and step.op not in CASTS for step in layer.expression):
        return []
    if isinstance(layer, Elementwise):
        return loads(layer.expression)
    pooled = isinstance(layer, Window) and layer.mode in ("maximum", "mean")
    return layer.operands()[:1] if pooled or isinstance(layer, Gather | Resample) else []
