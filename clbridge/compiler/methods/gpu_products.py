"""What a GPU's methods for products share. product_gpu.cl is their common part of the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import MAX_AXES, Builder, computed
from clbridge.compiler.expressions import Instruction
from clbridge.compiler.layers import Elementwise, Product, Stencil
from clbridge.compiler.methods import packing
from clbridge.compiler.methods.access import MAX_GROWTH, lanes_in, loads_whole
from clbridge.compiler.methods.calls import ACCESS_WORK, Call, Partition
from clbridge.compiler.ops.reductions import reduce
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, round_up
from clbridge.plans.cache import shared
from clbridge.plans.commands import Constant
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

#: The values that a work item of a portable kernel multiplies at once.
QUAD = 4
#: All methods use this panel width, so that they can use one packed copy of the weights.
PANEL = 16

_SHORTEST_PART = 4096  # The rows that repay a second launch, if they only keep more units busy.
_PART_STEP = 64  # Each part but the last then ends with a whole step.


def is_flat(stencil: Stencil, out: View) -> bool:
    """Whether the layer is two-dimensional, with no extent or padding along z."""
    return stencil.size[2] == stencil.window[2] == out.shape[3] == 1 and not stencil.padding[2]


def can_pad_channels(layer: Product, run: int) -> bool:
    """Whether each tap's channels can be taken in whole runs, with zeros after the last."""
    return layer.x.shape[0] % run == 0 or layer.stencil is None or layer.matrix.known


def input_run(layer: Product) -> int:
    """The channels that a portable kernel loads at once: 16 bytes of them, or else one."""
    run, channels = lanes_in(layer.x), layer.x.shape[0]
    wasteful = round_up(channels, run) > MAX_GROWTH * channels
    return run if loads_whole(layer.x, run) and can_pad_channels(layer, run) and not wasteful else 1


def _tiles(layer: Product, tile: tuple[int, int]) -> int:
    return ceil_div(layer.pixels, tile[0]) * ceil_div(layer.columns, tile[1])


def expand(g: Builder, layer: Product, tile: tuple[int, int], most_rows: int) -> None:
    """Append the layer. If its sum is long, work groups make parts, and a reduction adds them."""
    layer = packing.with_whole_panels(g, layer, PANEL)
    idle = ceil_div(g.target.profile.compute_units, _tiles(layer, tile) * layer.groups)
    parts = min(idle, layer.rows // _SHORTEST_PART)
    if layer.dtype.kind == "f" and layer.dtype.itemsize < 8:
        parts = max(parts, ceil_div(layer.rows, most_rows))
    if parts <= 1:
        g.layers.append(layer)
        return
    shape, rank = layer.out.shape, layer.out.rank
    sums = g.new((*shape, parts), computed(layer.dtype), (rank, *range(rank)[::-1]))
    g.layers.append(layer.bare(sums.pick(-1, 0)).replace(parts=parts))
    total = reduce(g, "sum", sums, [-1]).pick(-1, 0)
    expression = tuple(
        Instruction("load", step.dtype, (), total) if step.op == "value" else step
        for step in layer.expression
    )
    g.layers.append(
        Elementwise(layer.out, expression=expression, node=layer.node, last_node=layer.last_node)
    )


@shared
def _steps(channels: int, grain: int, window: Shape, dilation: Shape) -> NDArray[Any]:
    """The channel, x, y and z of each grain of rows. The channel runs fastest, and then x."""
    digits = np.indices((*window[::-1], ceil_div(channels, grain))).reshape(4, -1)[::-1].T
    steps: NDArray[Any] = digits * (grain, *dilation)
    return steps


@opaque
@shared
def _reaches(channels: int, grain: int, window: Shape, dilation: Shape, strides: Shape) -> Constant:
    """The table of the structure ``reach``."""
    steps = _steps(channels, grain, window, dilation)
    table = np.zeros((len(steps), 8), np.int32)
    table[:, 0], table[:, 1:4], table[:, 4] = steps @ strides, steps[:, 1:], channels - steps[:, 0]
    return Constant(table)


def call(
    g: Builder,
    layer: Product,
    kernel: str,
    macros: dict[str, int],
    tile: tuple[int, int],
    group: int,
    run: int,
    lanes: int,
    chunk: int = 1,
) -> Call:
    """The kernel loads ``run`` channels at once, and takes at least ``chunk`` together."""
    stencil, channels = layer.stencil, layer.x.shape[0]
    grain = max(run, chunk)
    depth = round_up(channels, grain) if stencil else channels
    w = packing.panels(g, layer, PANEL, depth=depth)
    rows = depth * stencil.taps if stencil else channels
    macros = macros | {
        "PANEL": PANEL,
        "AXES": 0 if stencil is None else 2 if is_flat(stencil, layer.out) else 3,
        "RUN": run,
        "GRAIN": grain,
        "RAGGED": channels % run != 0,
        "WEIGHT_RUN": lanes_in(w),
    }
    span = round_up(ceil_div(rows, layer.parts), _PART_STEP)
    size, window, stride, dilation, padding = stencil or Stencil(())
    strides = layer.x.strides[:4]
    arguments = {
        "reaches": _reaches(channels, grain, window, dilation, strides) if stencil else None,
        "rows": rows,
        "span": span,
        "part_step": layer.out.size,
        "size": size,
        "stride": stride,
        "padding": padding,
    }
    work = tile[0] * tile[1] * (2 * span + ACCESS_WORK)
    work = max(work, (tile[0] + tile[1]) * span * ACCESS_WORK // QUAD)
    grid = _tiles(layer, tile) * group, layer.groups, layer.parts
    partition = Partition(grid, {"pixels": layer.pixels}, ceil_div(work, group))
    return Call(
        f"{kernel}_gpu",
        kernel,
        {"x": layer.x, "w": w},
        macros,
        arguments,
        2 * layer.rows,
        lambda shape, lanes: partition,
        pinned=MAX_AXES,
        lanes=lanes,
        vectors={"out": (layer.out.size,) if layer.parts > 1 else ()},
        group=group,
    )
