"""Finding each pointwise convolution that is the only reader of a depthwise one.

Both layers stay in the graph. Whether one launch computes them is a choice of method.
"""

from __future__ import annotations

import collections

from clbridge.compiler.expressions import FLOAT16, FLOAT32
from clbridge.compiler.layers import Layer, Product, Window
from clbridge.compiler.methods.gpu_methods import MOST_TERMS, window_lanes
from clbridge.compiler.methods.gpu_products import is_flat
from clbridge.compiler.passes.fusion import fits
from clbridge.compiler.views import Buffer, View

_MOST_TAPS = 7  # Along each axis.


def find_pairs(layers: list[Layer]) -> list[Layer]:
    """Set each product's ``before``."""
    windows = {x.out.buffer: x for x in layers if isinstance(x, Window) and x.matrix}
    if not windows:
        return layers
    uses: collections.Counter[Buffer] = collections.Counter(
        [x.buffer for layer in layers for x in (layer.out, *layer.reads())]
    )
    for layer in layers:
        if isinstance(layer, Product) and uses[layer.x.buffer] == 2:
            window = windows.get(layer.x.buffer)
            if window and _can_pair(window, layer):
                layer.before = window
    return layers


def _can_pair(window: Window, product: Product) -> bool:
    assert window.matrix
    pointwise = not product.stencil and product.groups == 1 and product.rows <= MOST_TERMS
    stencil, floats = window.stencil, (FLOAT16, FLOAT32)
    return (
        pointwise
        and window.out.buffer.in_arena
        and window.matrix.known
        and product.matrix.known
        and window.dtype in floats
        and product.dtype in floats
        and window.out.shape[5] == 1
        and _places(window.out) == _places(product.x)
        and is_flat(stencil, window.out)
        and max(stencil.window) <= _MOST_TAPS
        and window_lanes(window) > 1
        and fits(window.expression + product.expression, product)
    )


def _places(x: View) -> object:
    axes = zip(x.shape[:5], x.strides[:5], strict=True)
    return x.offset, [(length, stride if length > 1 else 0) for length, stride in axes]
