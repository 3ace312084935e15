"""The portable methods for a GPU. Their fields are the sizes of tiles and work groups.

They read their operands in the stored type, and multiply and add in float32 or wider.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from clbridge.compiler.builder import MAX_AXES, Builder
from clbridge.compiler.expressions import FLOAT16, FLOAT32
from clbridge.compiler.layers import WINDOW_MODES, Pair, Product, Window
from clbridge.compiler.methods import gpu_products, packing, window
from clbridge.compiler.methods.access import lanes_in, loads_whole
from clbridge.compiler.methods.calls import ACCESS_WORK, Call, Partition
from clbridge.compiler.methods.gpu_products import PANEL, QUAD, is_flat
from clbridge.compiler.methods.packing import matrix_type
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape

#: The most terms that a work item adds in turn. Each can lose 6e-8 of the sum.
MOST_TERMS = 1536
#: With more channels than this, a convolution has enough rows to fill the steps of a tile.
_MOST_PLANES = 16


@dataclass(frozen=True)
class Tiled:
    """Runs convolve_gpu.cl. Each work group computes a tile of ``pixels`` by ``columns``."""

    pixels: int
    columns: int
    #: The pixels and the columns that a work item keeps in registers, each 4 or 8.
    item_pixels: int = 4
    item_columns: int = 4
    #: The teams of work items that have the tile, each with a part of the matrix's rows.
    split: int = 1
    #: The most rows that a team has in local memory at a time.
    step: int = 16

    @property
    def group(self) -> int:
        return self.pixels * self.columns // (self.item_pixels * self.item_columns) * self.split

    def valid_on(self, target: Target) -> bool:
        """The tile shrinks to fit any work group, and needs no more than OpenCL's 32 KB."""
        return not target.cpu

    def _fitted(self, target: Target) -> tuple[int, int, tuple[int, int]]:
        """The work group, its teams and its tile, as convolve_gpu.cl works them out."""
        group = min(self.group, target.profile.group_limit)
        across = min(self.columns // self.item_columns, group)
        teams = min(self.split, group // across)
        return (
            group,
            teams,
            (group // teams // across * self.item_pixels, across * self.item_columns),
        )

    def expand(self, g: Builder, layer: Product) -> None:
        _, teams, tile = self._fitted(g.target)
        gpu_products.expand(g, layer.replace(method=self), tile, MOST_TERMS * teams)

    def _macros(self, run: int) -> dict[str, int]:
        return {
            "TILE_COLUMNS": self.columns,
            "ITEM_PIXELS": self.item_pixels,
            "ITEM_COLUMNS": self.item_columns,
            "SPLIT": self.split,
            # A narrow tile has few work items to make its loads, and single values need most loads.
            "STEP": self.step if run > 1 or self.columns > PANEL else min(self.step, 8),
            "DEPTHWISE": False,
        }

    def call(self, g: Builder, layer: Product) -> Call:
        (group, _, tile), run = self._fitted(g.target), gpu_products.input_run(layer)
        # The quads of two work items make one vector of halves, if the tile has that many across.
        lanes = min(lanes_in(layer.out), tile[1] // self.item_columns * QUAD)
        return gpu_products.call(g, layer, "convolve", self._macros(run), tile, group, run, lanes)


@dataclass(frozen=True)
class Paired(Tiled):
    """A tile that computes its inputs from the depthwise convolution before it."""

    def valid_on(self, target: Target) -> bool:
        return not target.cpu and self.group <= target.profile.group_limit

    def expand(self, g: Builder, layer: Product) -> None:
        assert layer.before
        writers = (n for n in reversed(range(len(g.layers))) if g.layers[n].out == layer.before.out)
        del g.layers[next(writers)]
        fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
        g.layers.append(Pair(**fields).replace(x=layer.before.x, method=self))

    def call(self, g: Builder, layer: Product) -> Call:
        assert layer.before
        stencil, lanes = layer.before.stencil, window_lanes(layer.before)
        macros = self._macros(lanes) | {
            "DEPTHWISE": True,
            "WINDOW_X": stencil.window[0],
            "WINDOW_Y": stencil.window[1],
        }
        tile = self.pixels, self.columns
        call = gpu_products.call(g, layer, "convolve", macros, tile, self.group, lanes, lanes)
        tensors, arguments = window.operands(g, layer.before)
        call.kernel, call.inner, call.tensors["taps"] = "convolve_pair", layer.inner, tensors["w"]
        call.vectors |= {"x": (), "taps": (arguments["tap_stride"],)}
        call.arguments |= {name: x for name, x in arguments.items() if name != "window"}
        call.work += 2 * layer.before.multiply_adds // layer.out.size
        return call


@dataclass(frozen=True)
class Patches:
    """Runs patch_gpu.cl. Each work group computes 32 by 8 pixels of ``columns``."""

    columns: int

    @staticmethod
    def serves(target: Target, layer: Product) -> bool:
        stencil = layer.stencil
        if not stencil or layer.dtype not in (FLOAT16, FLOAT32) or not layer.matrix.known:
            return False
        few = layer.x.shape[0] <= _MOST_PLANES and gpu_products.input_run(layer) == 1
        most = 7 if target.profile.many_registers else 5
        small = stencil.window[1] > 1 and max(stencil.window) <= most and max(stencil.stride) <= 2
        return few and small and max(stencil.dilation) == 1 and is_flat(stencil, layer.out)

    @property
    def group(self) -> int:
        return 8 * self.columns

    def valid_on(self, target: Target) -> bool:
        return not target.cpu and self.group <= target.profile.group_limit

    def expand(self, g: Builder, layer: Product) -> None:
        g.layers.append(layer.replace(method=self))

    def call(self, g: Builder, layer: Product) -> Call:
        assert layer.stencil
        size, taps, stride, _, padding = layer.stencil
        names = "WINDOW_X", "WINDOW_Y", "STRIDE_X", "STRIDE_Y"
        macros = dict(zip(names, (*taps[:2], *stride[:2]), strict=True))
        shape = layer.out.shape + (1,) * (MAX_AXES - layer.out.rank)
        tiles = (*map(ceil_div, shape, (self.columns, 32, 8)), *shape[3:])
        work = 32 * (2 * layer.rows + ACCESS_WORK)
        partition = Partition((math.prod(tiles) * self.group,), {"tiles": tiles}, work)
        return Call(
            "patch_gpu",
            "convolve_patches",
            {"x": layer.x, "w": packing.panels(g, layer, PANEL)},
            macros | {"PANEL": PANEL, "AXES": 2, "RUN": 1, "RAGGED": False},
            {"channels": layer.x.shape[0], "size": size, "padding": padding},
            2 * layer.rows,
            lambda shape, lanes: partition,
            pinned=MAX_AXES,
            lanes=8,
            group=self.group,
        )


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
