"""The rules that list a CPU's methods for a layer: the default, then the candidates for tuning."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from clbridge.compiler.expressions import FLOAT16, FLOAT32
from clbridge.compiler.layers import Product, Window
from clbridge.compiler.methods import winograd
from clbridge.compiler.methods.calls import CPU_LANES, Method
from clbridge.compiler.methods.cpu_methods import NARROWEST, Direct, Planes, Rows, lanes_for
from clbridge.compiler.methods.window import AnyWindow, is_long
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div

_WINOGRAD = tuple(winograd.Winograd(batch) for batch in (12, 24, 6))


@functools.lru_cache(maxsize=256)
def _direct_methods(vectors: int, lanes: int, few_pixels: bool) -> tuple[Method, ...]:
    # Twelve sums, with the weights and one input, fill AVX2's 16 registers. AVX-512 has 32.
    first = Direct(8, 1) if vectors == 1 else Direct(4, 3) if vectors in (3, 9) else Direct(6, 2)
    others = Direct(6, 2), Direct(4, 3), Direct(6, 4) if lanes == 16 else Direct(5, 2)
    return (first, *others, Direct(1, 8)) if few_pixels else (first, *others)


def product_methods(target: Target, layer: Product) -> Iterable[Method]:
    columns, lanes = layer.out.shape[0], lanes_for(target, layer)
    vectors = ceil_div(columns, lanes) if layer.matrix.steady else 2
    direct = _direct_methods(vectors, lanes, layer.pixels < 4)
    if not winograd.applies(layer):
        return direct
    # On few pixels, reading four times the weights costs more than the multiplications save. Where
    # the sizes are free, the layers with the most weights are taken to have the fewest pixels.
    if target.fixed:
        few = layer.pixels < 144 or min(layer.out.shape[1:3]) < 3
    else:
        few = layer.x.shape[0] * columns >= 512 * 512
    return (*direct, _WINOGRAD[0]) if few or columns < 8 else (*_WINOGRAD, direct[0])


def window_methods(target: Target, layer: Window) -> Iterable[Method]:
    if is_long(layer):
        return [AnyWindow()]
    x, stencil = layer.x, layer.stencil
    taps, stride, dilation = stencil.window[0], stencil.stride[0], stencil.dilation[0]
    side_by_side = x.shape[0] >= NARROWEST and x.strides[0] == 1
    floats = x.dtype in (FLOAT16, FLOAT32)
    if floats and layer.vectorised and x.shape[0] < CPU_LANES and not side_by_side:
        return [Planes()]
    usual = floats and layer.mode in ("weighted", "maximum")
    # The weights of a row share the registers with the sums, and a mask has a bit for each input.
    widths = (8, 11, 4) if taps <= 7 else (6, 4) if taps <= 13 else ()
    rows = [n for n in widths if (n - 1) * stride + (taps - 1) * dilation < 64]
    return map(Rows, rows) if rows and side_by_side and usual else [AnyWindow()]
