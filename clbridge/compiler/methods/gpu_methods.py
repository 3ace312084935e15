"""The portable methods for a GPU. Their fields are the sizes of tiles and work groups.

They read their operands in the stored type, and multiply and add in float32 or wider.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from clbridge.compiler.builder import MAX_AXES, Builder
from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.layers import WINDOW_MODES, Product, Window
from clbridge.compiler.methods import gpu_products, window
from clbridge.compiler.methods.access import lanes_in, loads_whole
from clbridge.compiler.methods.calls import ACCESS_WORK, Call, Partition
from clbridge.compiler.methods.gpu_products import PANEL, QUAD
from clbridge.compiler.methods.packing import matrix_type
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape

#: The most terms that a work item adds in turn. Each can lose 6e-8 of the sum.
MOST_TERMS = 1536


@dataclass(frozen=True)
class Tiled:
    """Runs convolve_gpu.cl. Each work group computes a tile of ``pixels`` by ``columns``."""

    pixels: int
    columns: int
    #: The pixels that a work item keeps in registers, 4 or 8, each with a quad of columns.
    #: Two quads for 8 pixels would spill on Intel's GPUs.
    item: int = 4
    #: The teams of work items that have the tile, each with a part of the matrix's rows.
    split: int = 1
    #: The most rows that a team has in local memory at a time.
    step: int = 16

    @property
    def group(self) -> int:
        return self.pixels * self.columns // (self.item * QUAD) * self.split

    def valid_on(self, target: Target) -> bool:
        """The tile shrinks to fit any work group, and needs no more than OpenCL's 32 KB."""
        return not target.cpu

    def _fitted(self, target: Target) -> tuple[int, int, tuple[int, int]]:
        """The work group, its teams and its tile, as convolve_gpu.cl works them out."""
        group = min(self.group, target.profile.group_limit)
        across = min(self.columns // QUAD, group)
        teams = min(self.split, group // across)
        return group, teams, (group // teams // across * self.item, across * QUAD)

    def expand(self, g: Builder, layer: Product) -> None:
        _, teams, tile = self._fitted(g.target)
        gpu_products.expand(g, layer.replace(method=self), tile, MOST_TERMS * teams)

    def call(self, g: Builder, layer: Product) -> Call:
        group, _, tile = self._fitted(g.target)
        run = gpu_products.input_run(layer)
        # A narrow tile has few work items to make its loads, and single values need most loads.
        step = self.step if run > 1 or self.columns > PANEL else min(self.step, 8)
        macros = {
            "TILE_COLUMNS": self.columns,
            "ITEM_PIXELS": self.item,
            "SPLIT": self.split,
            "STEP": step,
        }
        # Two quads of columns make one vector of halves, if the tile has that many.
        lanes = min(lanes_in(layer.out), tile[1])
        return gpu_products.call(g, layer, "convolve", macros, tile, group, run, lanes)


@dataclass(frozen=True)
class MatrixVector:
    """Runs matvec_gpu.cl. Each work group applies one panel of weights to a few ``pixels``."""

    pixels: int = 1
    group: int = 256

    def valid_on(self, target: Target) -> bool:
        return not target.cpu

    def _fitted(self, target: Target, layer: Product) -> tuple[int, int, tuple[int, int]]:
        """The work group, the columns of a work item, and the tile."""
        group = min(self.group, target.profile.group_limit)
        lanes = 8 if matrix_type(layer) == FLOAT16 else QUAD
        return group, lanes, (self.pixels, min(PANEL, lanes * group))

    def expand(self, g: Builder, layer: Product) -> None:
        group, lanes, tile = self._fitted(g.target, layer)
        teams = group // (tile[1] // lanes)
        gpu_products.expand(g, layer.replace(method=self), tile, MOST_TERMS * teams)

    def call(self, g: Builder, layer: Product) -> Call:
        group, lanes, tile = self._fitted(g.target, layer)
        run, macros = gpu_products.input_run(layer), {"PIXELS": self.pixels}
        return gpu_products.call(g, layer, "matvec", macros, tile, group, run, lanes)


def window_lanes(layer: Window) -> int:
    lanes = lanes_in(layer.x)
    if layer.x.shape[0] % lanes_in(layer.out) == 0:  # Two loads of floats fill a store of halves.
        lanes = max(lanes, lanes_in(layer.out))
    return lanes if loads_whole(layer.x, lanes) else 1


@dataclass(frozen=True)
class SmallWindow(window.WindowMethod):
    """Runs window_gpu.cl. Each work item computes ``pixels`` outputs along x."""

    pixels: int = 4
    group: int = 128

    def call(self, g: Builder, layer: Window) -> Call:
        stencil, work = layer.stencil, 2 * layer.stencil.taps
        tensors, arguments = window.operands(g, layer)
        del arguments["window"]
        macros = {
            "MODE": WINDOW_MODES.index(layer.mode),
            "PIXELS": self.pixels,
            "WINDOW_X": stencil.window[0],
            "WINDOW_Y": stencil.window[1],
            "STRIDE_X": stencil.stride[0],
        }

        def partition(shape: Shape, lanes: int) -> Partition:
            along = round_up(shape[1], self.pixels * stencil.dilation[0]) // self.pixels
            tiles = (ceil_div(shape[0], lanes), min(along, shape[1]), *shape[2:])
            items = math.prod(tiles)
            found = {"tiles": tiles + (1,) * (MAX_AXES - len(tiles)), "items": items}
            return Partition((items,), found, self.pixels * lanes * work * ACCESS_WORK)

        return Call(
            "window_gpu",
            "slide_tiles",
            tensors,
            macros,
            arguments | {"low": layer.low, "high": layer.high},
            work,
            partition,
            pinned=MAX_AXES,
            lanes=window_lanes(layer),
            vectors={"x": (), "w": (arguments["tap_stride"],)},
            group=min(self.group, g.target.profile.group_limit),
        )
