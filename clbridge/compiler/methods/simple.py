"""The kernels of the layers that have only one method."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from clbridge.compiler.layers import (
    Compaction,
    Elementwise,
    Fold,
    Gather,
    GridSample,
    Indexing,
    Layer,
    Merge,
    Normalisation,
    Reduction,
    Resample,
    RoiAlign,
    Scan,
    Scatter,
)
from clbridge.compiler.methods.calls import ACCESS_WORK, CPU_LANES, ITEM_WORK, Call, Partition
from clbridge.compiler.target import Target
from clbridge.integers import ceil_div, power_of_two, round_up
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

# As in combine.cl and indexing.cl.
_MODES = ("sum", "prod", "max", "min", "softmax", "log_softmax", "standardise", "root_mean_square")
_REDUCTIONS = ("none", "add", "mul", "max", "min")

# With fewer values, a work item's part in a reduction costs more than it saves.
_VALUES_PER_ITEM = 8
_MOST_VALUES_PER_ITEM = 512  # More would round too much.
_SECTOR = 8  # The floats that a GPU fetches from memory together.
_BUSY_ITEMS = 2**14  # Enough work items to fill a GPU.


def _elementwise(target: Target, layer: Elementwise) -> Call:
    return Call("elementwise", "elementwise")


def _reduction(target: Target, layer: Reduction) -> Call:
    x, factor = layer.x, layer.factor or layer.x
    n, terms = x.shape[-1], 0 if layer.factor is None else 1 if factor == x else 2
    file, macros = "reduce" if target.cpu else "reduce_gpu", {"MODE": _MODES.index(layer.op)}
    macros["TERMS"] = terms
    if n >= 16 and (abs(x.strides[-1]) == 1 or (target.cpu and layer.out.size < CPU_LANES)):
        return Call(
            file,
            "reduce_rows",
            {"x": x.move(-1, 0), "factor": factor.move(-1, 0)},
            macros,
            {"n": n},
            partition=functools.partial(_by_rows, target, n, 1),
            pinned=1,
            axes=lambda view: view.repeat(0, 1),
            vectors={"x": (), "factor": ()},
        )
    return Call(
        file,
        "reduce_columns",
        {"x": x.pick(-1, 0), "factor": factor.pick(-1, 0)},
        macros,
        {"n": n, "step": x.strides[-1], "factor_step": factor.strides[-1]},
        work=n,
        partition=None if target.cpu else functools.partial(_by_columns, target, n),
        vectors={"x": x.strides[-1:], "factor": factor.strides[-1:]},
    )


def _normalisation(target: Target, layer: Normalisation) -> Call:
    n, work = layer.x.shape[0], 8
    return Call(
        "reduce" if target.cpu else "reduce_gpu",
        "normalise",
        {"x": layer.x},
        {"MODE": _MODES.index(layer.op)},
        {"n": n, "epsilon": layer.epsilon},
        work=work,
        partition=functools.partial(_by_rows, target, n, work),
        pinned=1,
        vectors={"x": ()},
    )


@opaque
def _by_rows(target: Target, n: int, work: int, shape: Shape, lanes: int) -> Partition:
    """A CPU's work item has a band of rows. On a GPU, several work items have one row."""
    rows = math.prod(shape[1:])
    if target.cpu:
        band = max(ITEM_WORK // (work * round_up(max(n, 1), CPU_LANES)), 1)
        return Partition((1, ceil_div(rows, band)), {"rows": rows, "band": band, "piece": 1})
    least = min(ceil_div(n, lanes), ceil_div(_SECTOR, lanes))
    team = min(power_of_two(max(n // max(_VALUES_PER_ITEM, lanes), least)), target.profile.group)
    return Partition(
        (rows * team,), {"rows": rows, "team": team}, work * ACCESS_WORK * ceil_div(n, team)
    )


@opaque
def _by_columns(target: Target, n: int, shape: Shape, lanes: int) -> Partition:
    """On a GPU, a team has a vector of outputs. It is as large as filling the GPU needs."""
    vectors, group = ceil_div(shape[0], lanes) * math.prod(shape[1:]), target.profile.group
    neighbours = power_of_two(min(vectors, _SECTOR))
    helpful = min(n // _VALUES_PER_ITEM, _BUSY_ITEMS // vectors, group // neighbours)
    team = min(power_of_two(max(helpful, 2 * n // _MOST_VALUES_PER_ITEM, 1)), group)
    items = round_up(vectors, group // team) * team
    work = lanes * ACCESS_WORK * ceil_div(n + 1, team)
    return Partition((items,), {"vectors": vectors, "team": team}, work)


def _scan(target: Target, layer: Scan) -> Call:
    x, n = layer.x, layer.x.shape[-1]
    return Call(
        "reduce",
        "scan",
        {"x": x.pick(-1, 0)},
        {"MODE": _MODES.index(layer.op)},
        {"n": n, "step": x.strides[-1], "out_step": layer.out.strides[-1]},
        work=2 * n,
        axes=lambda view: view.pick(-1, 0),
        lanes=None if target.cpu else 1,
    )


def _indices(indexing: Indexing) -> dict[str, Any]:
    """The arguments for the INDICES macro, except the one that reports a bad index."""
    return {name: value for name, value in indexing._asdict().items() if name != "complaint"}


def _gather(target: Target, layer: Gather) -> Call:
    tensors, indexing = {"x": layer.x, "index": layer.index}, layer.indexing
    return Call(
        "indexing", "gather", tensors, {}, _indices(indexing), 4, vectors={"x": indexing.steps}
    )


def _scatter(target: Target, layer: Scatter) -> Call:
    x, index, n = layer.x, layer.index, layer.x.shape[0]
    return Call(
        "indexing",
        "scatter",
        {"x": x.pick(0, 0), "index": index.pick(0, 0)},
        {
            "REDUCTION": _REDUCTIONS.index(layer.reduction),
            "ATOMIC_BYTES": layer.out.buffer.stored.itemsize if layer.atomic else 0,
        },
        _indices(layer.indexing) | {"n": n, "x_step": x.strides[0], "next_index": index.strides[0]},
        work=4 * n,
    )


def _merge(target: Target, layer: Merge) -> Call:
    return Call(
        "rank",
        "merge",
        {"x": layer.x, "order": layer.order or layer.out},  # The first round reads no order.
        {"FAN_IN": Merge.FAN_IN},
        {"n": layer.x.shape[0], "span": layer.span, "keep": layer.keep, "largest": layer.largest},
        work=2 * Merge.FAN_IN * min(layer.span, layer.keep).bit_length(),
        pinned=1,
    )


def _resample(target: Target, layer: Resample) -> Call:
    return Call(
        "resample",
        "resample",
        {"x": layer.x, "places": layer.places, "weights": layer.weights},
        arguments={"taps": layer.taps, "step": layer.step},
        work=3 * layer.taps,
        vectors={"x": (layer.step,)},
    )


def _grid_sample(target: Target, layer: GridSample) -> Call:
    arguments = {
        "size": layer.size,
        "steps": layer.steps,
        "grid_step": layer.grid_step,
        "padding": layer.PADDINGS.index(layer.padding),
        "units": layer.UNITS.index(layer.units),
    }
    return Call(
        "grid_sample",
        "grid_sample",
        {"x": layer.x, "grid": layer.grid},
        {"TAPS": layer.taps, "DIMENSIONS": len(layer.size)},
        arguments,
        work=20 + 4 * layer.taps ** len(layer.size),
        pinned=int(layer.vectorised),
        vectors={"x": layer.steps},
    )


def _roi_align(target: Target, layer: RoiAlign) -> Call:
    x, rois, (_, columns, rows, _) = layer.x, layer.rois, layer.out.shape
    # At the worst, a region covers the whole picture.
    samples = layer.samples**2 or ceil_div(x.shape[1], columns) * ceil_div(x.shape[2], rows)
    arguments = {
        "size": x.shape[1:3],
        "corner_step": rois.strides[1],
        "scale": layer.scale,
        "wanted": layer.samples,
        "centred": layer.centred,
    }
    regions = {"rois": rois.pick(1, 0), "images": layer.images}
    return Call(
        "roi_align",
        "roi_align",
        {"x": x} | {name: t.repeat(0, 1, 1, 1) for name, t in regions.items()},
        {"LARGEST": layer.largest},
        arguments,
        work=8 * samples,
        pinned=4,
        vectors={"x": ()},
    )


def _fold(target: Target, layer: Fold) -> Call:
    stencil = layer.stencil
    period = [s // math.gcd(s, d) for s, d in zip(stencil.stride, stencil.dilation, strict=True)]
    terms = math.prod(map(min, map(ceil_div, stencil.window, period), stencil.size))
    arguments = {"period": period, "tap_steps": layer.tap_steps, "block_steps": layer.block_steps}
    return Call(
        "fold", "fold", {"x": layer.x}, {}, stencil._asdict() | arguments, 10 + terms, pinned=3
    )


def _compaction(target: Target, layer: Compaction) -> Call:
    tensors, step = {"x": layer.x.pick(1, 0), "ends": layer.ends}, layer.x.strides[1]
    block = layer.BLOCK
    return Call("compact", "compact", tensors, {"BLOCK": block}, {"step": step}, block, pinned=1)


CALLS: dict[type[Layer], Callable[[Target, Any], Call]] = {
    Elementwise: _elementwise,
    Reduction: _reduction,
    Normalisation: _normalisation,
    Scan: _scan,
    Gather: _gather,
    Scatter: _scatter,
    Merge: _merge,
    Resample: _resample,
    GridSample: _grid_sample,
    RoiAlign: _roi_align,
    Fold: _fold,
    Compaction: _compaction,
}
