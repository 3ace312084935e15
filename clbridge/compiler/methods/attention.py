"""Attention as one kernel, which never stores its scores. Only the CPU variant has one."""

from __future__ import annotations

import math

from clbridge.compiler.builder import MAX_AXES
from clbridge.compiler.expressions import with_views
from clbridge.compiler.layers import Attention
from clbridge.compiler.methods.calls import Call, Partition
from clbridge.compiler.methods.cpu_methods import lanes_of
from clbridge.compiler.target import Target
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape

_MAX_DEPTH = 256  # The kernel keeps its queries and their sums on the stack.
_MAX_KEYS = 2**17  # It adds up its chunks of keys in turn, so more would round too much.
_PANELS_BY_DEPTH = 512  # The limit on panels times depth. More would take too much of the stack.


def applies(target: Target, layer: Attention) -> bool:
    (queries, depth), (keys, width) = layer.queries.shape[-2:], layer.values.shape[-2:]
    return target.cpu and queries > 1 and keys <= _MAX_KEYS and max(depth, width) <= _MAX_DEPTH


def call(target: Target, layer: Attention) -> Call:
    depth, (keys, width) = layer.queries.shape[-1], layer.values.shape[-2:]
    room = round_up(max(depth, width), 64)
    most_panels, cores = _PANELS_BY_DEPTH // room, target.profile.compute_units

    def partition(shape: Shape, lanes: int) -> Partition:
        panel, items = 2 * lanes, math.prod(shape[2:])
        panels = ceil_div(shape[1], panel)
        bands = max(ceil_div(panels, most_panels), min(ceil_div(4 * cores, items), panels))
        band = ceil_div(panels, bands) * panel
        return Partition((ceil_div(shape[1], band), items), {"band": band})

    return Call(
        "attention_cpu",
        "attend",
        {"q": _by_row(layer.queries), "k": _by_column(layer.keys), "x": _by_row(layer.values)},
        {"PIXELS": 6, "VECTORS": 2, "DEPTH": room, "MAX_PANELS": most_panels},
        {"depth": depth, "keys": keys, "hide_nan": layer.hide_nan},
        work=2 * keys * (depth + width) // width,
        partition=partition,
        pinned=MAX_AXES,
        axes=_by_row,
        inner=with_views(layer.scores, _by_column),
        lanes=lanes_of(target),
    )


def _by_row(x: View) -> View:
    return x.transpose(-1, -2, *range(x.rank - 2))


def _by_column(x: View) -> View:
    return x.transpose(-2, -1, *range(x.rank - 2))
