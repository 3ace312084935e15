"""What the methods for windows share, and the general one, for both CPUs and GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from clbridge.compiler.builder import MAX_AXES, Builder
from clbridge.compiler.layers import WINDOW_MODES, Window
from clbridge.compiler.methods import packing
from clbridge.compiler.methods.calls import CPU_LANES, Call, Partition, by_outputs
from clbridge.compiler.target import Target
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, power_of_two, round_up
from clbridge.plans.layout import Shape

_MOST_TERMS = 1024  # A longer sum rounds too much, unless it is made in parts.
_PANEL_STEP = 8  # The lanes of a GPU's longest vector.


def is_long(layer: Window) -> bool:
    return layer.mode in ("weighted", "sum", "mean") and layer.stencil.taps > _MOST_TERMS


class WindowMethod:
    def valid_on(self, target: Target) -> bool:
        return True

    def expand(self, g: Builder, layer: Window) -> None:
        g.layers.append(packing.with_whole_panels(g, layer, _panel(layer)).replace(method=self))


def _panel(layer: Window) -> int:
    return round_up(layer.x.shape[0], _PANEL_STEP)


def operands(g: Builder, layer: Window) -> tuple[dict[str, View], dict[str, Any]]:
    """The tensors and the arguments that the kernels for windows have in common."""
    w, tap_stride = layer.x, 0  # A pool has no weights, and passes its input in their place.
    if layer.matrix:
        w = packing.panels(g, layer, _panel(layer))
        w, tap_stride = w.splice(0, 2, (layer.x.shape[0], 1), (1, 0)), w.strides[0]
    return {"x": layer.x, "w": w}, {"tap_stride": tap_stride, **layer.stencil._asdict()}


@dataclass(frozen=True)
class AnyWindow(WindowMethod):
    """Runs window.cl, which keeps ``pixels`` neighbouring outputs along x in registers."""

    pixels: int = 4

    def call(self, g: Builder, layer: Window) -> Call:
        cpu, channels, work = g.target.cpu, layer.x.shape[0], 2 * layer.stencil.taps
        tensors, arguments = operands(g, layer)
        arguments |= {"low": layer.low, "high": layer.high, "index_strides": layer.index_strides}
        lanes = min(power_of_two(channels), CPU_LANES) if cpu and layer.vectorised else 1
        dense = lanes >= 4 and layer.x.strides[0] == 1
        macros = {
            "MODE": WINDOW_MODES.index(layer.mode),
            "TILE": self.pixels,
            "DENSE": dense,
            "LONG": is_long(layer),
        }

        def partition(shape: Shape, lanes: int) -> Partition:
            tiles = (shape[0], ceil_div(shape[1], self.pixels), *shape[2:])
            found = by_outputs(cpu, work * self.pixels + len(layer.expression), tiles, lanes)
            found.arguments.update(shape=tiles + (1,) * (MAX_AXES - len(tiles)), width=shape[1])
            return found

        return Call(
            "window",
            "slide",
            tensors,
            macros,
            arguments,
            work,
            partition,
            pinned=MAX_AXES,
            lanes=(lanes if lanes >= 4 else 1) if cpu else None,
            vectors={"x": (), "w": (arguments["tap_stride"],)},
        )
