"""The methods for a CPU, where a work item is a loop over vectors."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clbridge.compiler.builder import MAX_AXES, Builder, computed
from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.layers import WINDOW_MODES, Product, Stencil, Window
from clbridge.compiler.methods import packing, window
from clbridge.compiler.methods.calls import CPU_LANES, Call, Partition
from clbridge.compiler.target import Target
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, power_of_two, round_up
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

#: The operations that make a work item worth starting.
_ITEM_WORK = 2**19
#: More work items than this for each core would not even out the cores' loads any further.
ITEMS_PER_CORE = 8
#: The bytes of weights that stay in a core's second-level cache, beside the inputs and outputs.
_CACHED_WEIGHTS = 2**17
_GATHERS = ("pointwise", "strided", "pointers", "offsets")  # As in convolve_cpu.cl.
_MAX_OFFSETS = 512
_MAX_POINTERS = 4096  # For each pixel, on the stack.
_LONG_SUM = 2**16  # As in convolve_cpu.cl.
_WIDE_PANEL = 24
#: The fewest lanes of a vector.
NARROWEST = 4


def lanes_of(target: Target, channels: int = 16) -> int:
    """Choose a vector length: one AVX-512 or AVX2 register, or fewer lanes for few channels."""
    widest = 16 if target.profile.vector_width >= 16 else 8
    return min(widest, power_of_two(max(channels, NARROWEST)))


def lanes_for(target: Target, layer: Product) -> int:
    # Unless the matrix is a weight, its columns may vary with the input size. The program must not
    # depend on that size.
    return lanes_of(target, layer.columns) if layer.matrix.steady else lanes_of(target)


class Columns(NamedTuple):
    """How a product's columns divide into vectors. A partial vector is slow to load or store."""

    #: The ``overlap`` argument of ``packing.panels``.
    overlap: int
    #: The column at which the last vector starts.
    last: int
    #: Whether every vector is whole, for inputs of any size.
    whole: bool


def columns_of(target: Target, layer: Product, lanes: int) -> Columns:
    count = layer.columns
    if count >= lanes and layer.matrix.steady:
        return Columns(lanes, count - lanes, True)
    return Columns(0, round_up(count, lanes) - lanes, target.fixed and count % lanes == 0)


def count_panels(columns: int, lanes: int, vectors: int) -> int:
    """An overlapping last vector counts with the vector before it."""
    return ceil_div(max(columns // lanes, 1), vectors)


def channels_last(g: Builder, x: View) -> View:
    """Copy a product's input so that its channels are contiguous and not stored in half."""
    return g.assign(g.new(x.shape, x.dtype, (4, 3, 2, 1, *range(5, x.rank), 0)), x)


def convolution_arguments(layer: Product) -> dict[str, Any]:
    """Return the arguments for the CONVOLUTION macro in convolve.cl."""
    return {"channels": layer.x.shape[0], **(layer.stencil or Stencil(()))._asdict()}


def _side_by_side(x: View) -> bool:
    return x.strides[0] == 1 or x.shape[0] == 1


@dataclass(frozen=True)
class Direct:
    """Runs convolve_cpu.cl, which keeps ``pixels`` by ``vectors`` sums in registers."""

    pixels: int
    vectors: int

    def valid_on(self, target: Target) -> bool:
        return target.cpu

    def expand(self, g: Builder, layer: Product) -> None:
        x = layer.x
        # The kernel takes its inputs one at a time, and would convert each half many times.
        if x.buffer.stored == FLOAT16 or (_gather(layer) == "pointers" and not _side_by_side(x)):
            x = channels_last(g, x)
        layer = packing.with_whole_panels(g, layer, self.vectors * lanes_for(g.target, layer))
        g.layers.append(layer.replace(x=x, method=self))

    def call(self, g: Builder, layer: Product) -> Call:
        lanes, x, gather = lanes_for(g.target, layer), layer.x, _gather(layer)
        zeros, capacity = x, _MAX_OFFSETS if gather == "offsets" else 0
        if gather == "pointers":
            assert layer.stencil
            capacity = (
                round_up(layer.stencil.taps, 32) if layer.stencil.taps <= _MAX_POINTERS else 0
            )
            zeros = g.derive(np.zeros, x.shape[0], computed(x.dtype))
            zeros = zeros.strided(x.shape, (0,) * x.rank)
        overlap, last, whole = columns_of(g.target, layer, lanes)
        macros = {
            "PIXELS": self.pixels,
            "VECTORS": self.vectors,
            "GATHER": _GATHERS.index(gather),
            "CAPACITY": capacity,
            "LONG": layer.rows > _LONG_SUM,
        }
        w = packing.panels(g, layer, self.vectors * lanes, overlap=overlap)
        return Call(
            "convolve_cpu",
            "convolve",
            {"x": x, "w": w, "zeros": zeros},
            macros,
            convolution_arguments(layer) | {"last": last},
            2 * layer.rows,
            functools.partial(self._partition, g.target.profile.compute_units, layer.rows),
            pinned=MAX_AXES,
            lanes=lanes,
            whole=whole,
        )

    @opaque
    def _partition(self, cores: int, rows: int, shape: Shape, lanes: int) -> Partition:
        """Group the panels into blocks that fit the cache, and split the pixels among cores."""
        panel, rows = self.vectors * lanes, max(rows, 1)
        panels = count_panels(shape[0], lanes, self.vectors)
        pixels, groups = math.prod(shape[1:5]), math.prod(shape[5:])
        tiles, panel_bytes = ceil_div(pixels, self.pixels), rows * panel * 4
        blocks = ceil_div(panels, max(_CACHED_WEIGHTS // panel_bytes, 1))
        # A narrow panel takes as long as a wide one, because broadcasting the inputs dominates.
        total = tiles * self.pixels * panels * max(panel, _WIDE_PANEL) * groups * 2 * rows
        wanted = min(total // _ITEM_WORK, ITEMS_PER_CORE * cores)
        # Each band reads its weights again, so it has several tiles.
        bands = min(max(wanted // (blocks * groups), 1), ceil_div(tiles, 4))
        blocks = min(max(blocks, wanted // (bands * groups)), panels)
        block, band = ceil_div(panels, blocks), ceil_div(tiles, bands)
        arguments = {"pixels": pixels, "band": band * self.pixels, "block": block}
        return Partition((ceil_div(tiles, band), ceil_div(panels, block), groups), arguments)


def _gather(layer: Product) -> str:
    if not layer.stencil:
        return "pointwise" if _side_by_side(layer.x) else "strided"
    scattered = layer.x.shape[0] < 8 or not _side_by_side(layer.x)
    return "offsets" if scattered and layer.rows <= _MAX_OFFSETS else "pointers"


@dataclass(frozen=True)
class Rows(window.WindowMethod):
    """Runs window_cpu.cl, which keeps ``pixels`` neighbouring outputs along x in registers."""

    pixels: int

    def call(self, g: Builder, layer: Window) -> Call:
        stencil, work = layer.stencil, 2 * layer.stencil.taps
        tensors, arguments = window.operands(g, layer)
        macros = {
            "PIXELS": self.pixels,
            "WEIGHTED": layer.mode == "weighted",
            "TAPS": stencil.window[0],
            "STRIDE": stencil.stride[0],
            "DILATION": stencil.dilation[0],
        }
        return Call(
            "window_cpu",
            "slide_rows",
            tensors,
            macros,
            arguments | {"width": layer.out.shape[1]},
            work,
            functools.partial(self._partition, g.target.profile.compute_units, work),
            pinned=MAX_AXES,
            lanes=lanes_of(g.target, layer.x.shape[0]),
            whole=True,
        )

    @opaque
    def _partition(self, cores: int, work: int, shape: Shape, lanes: int) -> Partition:
        """Give each work item a band of rows, or a part of one row if there are too few rows."""
        width, rows = shape[1], math.prod(shape[2:])
        total = math.prod(shape) * (work + 32)  # Moving a value counts too.
        wanted = min(max(total // _ITEM_WORK, 1), ITEMS_PER_CORE * cores)
        band, pieces = ceil_div(rows, wanted), max(wanted // rows, 1)
        piece = round_up(ceil_div(width, pieces), self.pixels)
        arguments = {"rows": rows, "band": band, "piece": piece}
        return Partition((ceil_div(width, piece), ceil_div(rows, band)), arguments)


@dataclass(frozen=True)
class Planes(window.WindowMethod):
    """Runs slide_planes in window.cl, whose vectors hold neighbouring pixels of one channel."""

    def call(self, g: Builder, layer: Window) -> Call:
        def swapped(x: View) -> View:
            return x.move(1, 0)

        tensors, arguments = window.operands(g, layer)
        step, width = layer.stencil.stride[0] * layer.x.strides[1], layer.stencil.window[0]
        return Call(
            "window",
            "slide_planes",
            {name: swapped(x) for name, x in tensors.items()},
            {
                "MODE": WINDOW_MODES.index(layer.mode),
                "STEP": step if step in (1, 2) else 0,
                "WIDTH": width if width <= 7 else 0,
            },
            arguments | {"low": layer.low, "high": layer.high},
            layer.stencil.taps // 4 + 1,
            pinned=MAX_AXES,
            axes=swapped,
            lanes=CPU_LANES,
        )
