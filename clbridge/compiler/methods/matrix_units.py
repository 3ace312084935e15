"""The method for a GPU's matrix unit, which multiplies halves and adds in float32."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.layers import Product
from clbridge.compiler.methods import gpu_products
from clbridge.compiler.methods.access import lanes_in, loads_whole
from clbridge.compiler.methods.calls import Call, ProductTrial, Trial
from clbridge.compiler.target import Target
from clbridge.integers import round_up

#: The halves of a chunk, and the rows of a step, as in unit.cl.
_CHUNK, _STEP = 8, 32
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
    return target.matrix_unit == "nvidia" and _capability(target) >= 80


def use_unit(call: Call, target: Target, trial: Trial) -> None:
    """Complete the call of a kernel that includes unit.cl."""
    unit = str(target.matrix_unit)
    call.macros |= {unit.upper(): True, "EMULATED": target.emulated}
    if unit == "nvidia":
        call.macros["CAPABILITY"] = _capability(target)
    if unit in ("arc", "xe2") and not target.emulated:
        call.flags = ("-cl-intel-256-GRF-per-thread",)  # With the usual 128, the sums would spill.
    call.arguments["bare_sums"], call.trial = None, trial


@dataclass(frozen=True)
class UnitTile:
    """Runs matrix_gpu.cl. Each work group computes a tile of ``pixels`` by ``columns``."""

    pixels: int
    columns: int
    #: The part of the tile that one wave keeps in registers.
    wave_pixels: int
    wave_columns: int
    #: The steps that asynchronous copies are under way for. With 0, loads go through registers.
    ahead: int = 0
    #: The lanes of the unit's wave.
    wave: int = 32

    @property
    def group(self) -> int:
        return self.pixels // self.wave_pixels * (self.columns // self.wave_columns) * self.wave

    @property
    def _stages(self) -> int:
        return max(self.ahead, 1) + 1

    def valid_on(self, target: Target) -> bool:
        operands = self._stages * (self.pixels + self.columns) * _STEP * FLOAT16.itemsize
        strips = self.group // self.wave * min(self.wave, 16) * (self.wave_columns + 8) * 4
        places, exchange = 32 * self.pixels, 32 * self.group if target.emulated else 16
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
        }
        tile, lanes = (self.pixels, self.columns), lanes_in(layer.out)
        run = _CHUNK if loads_whole(layer.x, _CHUNK) else 1
        call = gpu_products.call(g, layer, "matrix", macros, tile, self.group, run, lanes, _CHUNK)
        ragged = bool(call.macros["RAGGED"])
        use_unit(call, g.target, ProductTrial(self, tile, call.macros["AXES"], run > 1, ragged))
        return call


def _ladders(
    large: UnitTile, middle: UnitTile, small: UnitTile, narrow: UnitTile
) -> dict[int, tuple[UnitTile, ...]]:
    """Narrower layers get the large tile's pixels, with fewer waves across."""
    return {
        128: (large, middle, small),
        64: (dataclasses.replace(large, columns=64, ahead=middle.ahead), middle, small),
        32: (dataclasses.replace(narrow, columns=32, wave_columns=32), small),
        16: (narrow, small),
    }


_NVIDIA = _ladders(
    UnitTile(128, 128, 64, 32, ahead=1),
    UnitTile(64, 64, 32, 32, ahead=2),
    UnitTile(32, 32, 16, 16, ahead=3),
    UnitTile(128, 16, 32, 16, ahead=2),
)
_AMD = _ladders(
    UnitTile(128, 128, 64, 32),
    UnitTile(64, 64, 32, 32),
    UnitTile(32, 32, 16, 16),
    UnitTile(128, 16, 32, 16),
)
_XE2 = _ladders(
    UnitTile(128, 128, 32, 32, wave=16),
    UnitTile(64, 64, 32, 16, wave=16),
    UnitTile(32, 32, 16, 8, wave=16),
    UnitTile(128, 16, 16, 16, wave=16),
)
_ARC = _ladders(
    UnitTile(128, 128, 32, 16, wave=8),
    UnitTile(64, 64, 16, 16, wave=8),
    UnitTile(32, 32, 8, 8, wave=8),
    UnitTile(128, 16, 8, 16, wave=8),
)
#: Each unit's tiles. A device takes those that fit its local memory.
LADDERS = {"nvidia": _NVIDIA, "rdna3": _AMD, "rdna4": _AMD, "arc": _ARC, "xe2": _XE2}
