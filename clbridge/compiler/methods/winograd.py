"""Winograd's method for dense 3x3 convolutions, on a CPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import MAX_AXES, Builder
from clbridge.compiler.expressions import FLOAT16, FLOAT32
from clbridge.compiler.layers import Product
from clbridge.compiler.methods import packing
from clbridge.compiler.methods.calls import Call, Partition
from clbridge.compiler.methods.cpu_methods import (
    ITEMS_PER_CORE,
    channels_last,
    columns_of,
    convolution_arguments,
    count_panels,
    lanes_of,
)
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

#: The most blocks times channels that a work item transforms at once, in 432 KB of stack.
_CAPACITY = 3072
_SAMPLE, _FEW_VALUES = 128, 8


def applies(layer: Product) -> bool:
    stencil, channels = layer.stencil, layer.x.shape[0]
    return bool(
        stencil
        and stencil[1:4] == ((3, 3, 1), (1, 1, 1), (1, 1, 1))
        and layer.x.shape[3] == layer.out.shape[3]
        and layer.x.dtype in (FLOAT16, FLOAT32)
        and layer.matrix.steady
        and 16 <= channels <= _CAPACITY // 6
        and (weights := layer.matrix.buffer.array) is not None
        and _looks_learned(weights)
    )


def _looks_learned(weights: NDArray[Any]) -> bool:
    """Whether the weights look trained, and can therefore tolerate Winograd's rounding.

    Hand-made filters count, dilate or compare pixels, and rely on exact sums.
    """
    sample = weights.reshape(-1)[:: weights.size // _SAMPLE | 1]
    return len(np.unique(sample)) > _FEW_VALUES and bool(np.any(sample != np.rint(sample)))


@dataclass(frozen=True)
class Winograd:
    """Runs winograd_cpu.cl, which computes up to ``batch`` blocks per pass over the weights."""

    batch: int

    def valid_on(self, target: Target) -> bool:
        return target.cpu

    def expand(self, g: Builder, layer: Product) -> None:
        x = layer.x if layer.x.strides[0] == 1 else channels_last(g, layer.x)
        g.layers.append(layer.replace(x=x, method=self))

    def call(self, g: Builder, layer: Product) -> Call:
        lanes, batch = lanes_of(g.target), min(self.batch, _CAPACITY // layer.x.shape[0] // 6 * 6)
        overlap, last, whole = columns_of(g.target, layer, lanes)
        w = packing.panels(g, layer, 2 * lanes, overlap=overlap, winograd=True)
        return Call(
            "winograd_cpu",
            "winograd",
            {"x": layer.x, "w": w},
            {"PIXELS": 6, "VECTORS": 2, "CAPACITY": _CAPACITY},
            convolution_arguments(layer) | {"batch": batch, "last": last},
            2 * layer.rows,
            functools.partial(_partition, g.target.profile.compute_units, batch),
            pinned=MAX_AXES,
            lanes=lanes,
            whole=whole,
        )


@opaque
def _partition(cores: int, batch: int, shape: Shape, lanes: int) -> Partition:
    """Divide the work. Panels are split only to fill the cores, as that repeats a transform."""
    blocks = ceil_div(shape[1], 4) * ceil_div(shape[2], 4) * shape[3] * shape[4]
    panels, groups = count_panels(shape[0], lanes, 2), shape[5]
    batches = ceil_div(blocks, batch)
    band = batch * ceil_div(batches, ITEMS_PER_CORE * cores)
    if batches * groups < 2 * cores and panels >= 4 * cores:
        band = round_up(blocks, batch)
    bands = ceil_div(blocks, band)
    block = ceil_div(panels, min(ceil_div(cores, bands * groups), panels))
    arguments = {"pixels": blocks, "band": band, "block": block}
    return Partition((bands, ceil_div(panels, block), groups), arguments)
