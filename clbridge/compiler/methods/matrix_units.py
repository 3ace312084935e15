"""The method for a GPU's matrix unit, which multiplies halves and adds in float32."""

from __future__ import annotations

from dataclasses import dataclass

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.layers import Product
from clbridge.compiler.methods import gpu_products
from clbridge.compiler.methods.access import lanes_in, loads_whole
from clbridge.compiler.methods.calls import Call, Trial
from clbridge.compiler.target import Target
from clbridge.integers import round_up

#: The halves of a chunk, and the rows of a step, as in matrix_gpu.cl.
_CHUNK, _STEP = 8, 32
_WAVE = 32
#: The unit adds 16 terms at a time, but truncates. Each addition can lose 2e-7 of the sum.
_MOST_ROWS = 4096
#: The capability that an emulated unit has.
_NEWEST = 80


def serves(target: Target, layer: Product) -> bool:
    """Whether the target's unit can run the layer, and the layer fills enough of a fragment."""
    channels = layer.x.shape[0]
    large = min(channels, layer.columns) >= _CHUNK and layer.rows >= 2 * _CHUNK
    padded = gpu_products.can_pad_channels(layer, _CHUNK)
    return bool(target.matrix_unit) and layer.half and large and padded


def _capability(target: Target) -> int:
    return _NEWEST if target.emulated else min(target.profile.capability, _NEWEST)


def copies_by_itself(target: Target) -> bool:
    return _capability(target) >= 80


@dataclass(frozen=True)
class UnitTile:
    """Runs matrix_gpu.cl. Each work group computes a tile of ``pixels`` by ``columns``."""

    pixels: int
    columns: int
    #: The part of the tile that one wave keeps in registers.
    wave_pixels: int
    wave_columns: int
    #: The steps that asynchronous copies are under way for. With 0, loads go through registers.
    ahead: int

    @property
    def group(self) -> int:
        return self.pixels // self.wave_pixels * (self.columns // self.wave_columns) * _WAVE

    @property
    def _stages(self) -> int:
        return max(self.ahead, 1) + 1

    def valid_on(self, target: Target) -> bool:
        operands = self._stages * (self.pixels + self.columns) * _STEP * FLOAT16.itemsize
        strips = self.group // _WAVE * 16 * (self.wave_columns + 8) * 4
        places, exchange = 32 * self.pixels, 24 * self.group if target.emulated else 16
        profile = target.profile
        return (
            self.group <= profile.group_limit
            and max(operands, strips) + places + exchange <= profile.local_memory
            and (not self.ahead or copies_by_itself(target))
        )

    def expand(self, g: Builder, layer: Product) -> None:
        x = layer.x
        if x.buffer.stored != FLOAT16:  # It is the caller's, in float32.
            shape = (round_up(x.shape[0], _CHUNK), *x.shape[1:])
            copy = g.new(shape, x.dtype, range(x.rank)[::-1], stored=FLOAT16)
            x = g.assign(copy.slice(0, 0, x.shape[0]), x)
        layer = layer.replace(x=x, method=self)
        gpu_products.expand(g, layer, (self.pixels, self.columns), _MOST_ROWS)

    def call(self, g: Builder, layer: Product) -> Call:
        macros = {
            "TILE_PIXELS": self.pixels,
            "TILE_COLUMNS": self.columns,
            "WAVE_PIXELS": self.wave_pixels,
            "WAVE_COLUMNS": self.wave_columns,
            "STAGES": self._stages,
            "ASYNC": self.ahead > 0,
            "EMULATED": g.target.emulated,
            "CAPABILITY": _capability(g.target),
            str(g.target.matrix_unit).upper(): 1,
        }
        tile, lanes = (self.pixels, self.columns), lanes_in(layer.out)
        run = _CHUNK if loads_whole(layer.x, _CHUNK) else 1
        call = gpu_products.call(g, layer, "matrix", macros, tile, self.group, run, lanes, _CHUNK)
        call.arguments["bare_sums"] = None
        call.trial = Trial(self, tile, call.macros["AXES"], run > 1, bool(call.macros["RAGGED"]))
        return call
