"""Attention as one kernel, which never stores its scores."""

from __future__ import annotations

import functools
import math

from clbridge.compiler.builder import MAX_AXES
from clbridge.compiler.expressions import FLOAT16, with_views
from clbridge.compiler.layers import ZEROS, Attention
from clbridge.compiler.methods.calls import ACCESS_WORK, AttentionTrial, Call, Partition
from clbridge.compiler.methods.cpu_methods import lanes_of
from clbridge.compiler.methods.matrix_units import use_unit
from clbridge.compiler.target import Target
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

_PANELS_BY_DEPTH = 512  # The limit on panels times depth. More would take too much of the stack.
#: As in attention_gpu.cl.
SIDE = 64


def call(target: Target, layer: Attention) -> Call:
    depth, (keys, width) = layer.queries.shape[-1], layer.values.shape[-2:]
    found = Call(
        "attention_cpu" if target.cpu else "attention_gpu",
        "attend",
        {"q": _by_row(layer.queries), "k": _by_column(layer.keys), "x": _by_row(layer.values)},
        arguments={
            "depth": depth,
            "keys": keys,
            "diagonal": keys if layer.diagonal is None else layer.diagonal,
            "zeros": ZEROS.index(layer.zeros),
        },
        work=2 * keys * (depth + width) // width,
        pinned=MAX_AXES,
        axes=_by_row,
        inner=with_views(layer.scores, _by_column if target.cpu else _by_row),
    )
    if target.cpu:
        _for_cpu(found, target, max(depth, width))
    else:
        _for_gpu(found, target, 2 * SIDE * keys * (depth + SIDE + ACCESS_WORK))
    return found


def _for_cpu(call: Call, target: Target, longest: int) -> None:
    room = round_up(longest, 64)
    most_panels, cores = _PANELS_BY_DEPTH // room, target.profile.compute_units

    call.macros = {"PIXELS": 6, "VECTORS": 2, "DEPTH": room, "MAX_PANELS": most_panels}
    call.partition, call.lanes = functools.partial(_bands, most_panels, cores), lanes_of(target)


@opaque
def _bands(most_panels: int, cores: int, shape: Shape, lanes: int) -> Partition:
    panel, items = 2 * lanes, math.prod(shape[2:])
    panels = ceil_div(shape[1], panel)
    bands = max(ceil_div(panels, most_panels), min(ceil_div(4 * cores, items), panels))
    band = ceil_div(panels, bands) * panel
    return Partition((ceil_div(shape[1], band), items), {"band": band})


def _for_gpu(call: Call, target: Target, work: int) -> None:
    """``work`` is that of a work group."""
    on_unit = target.matrix_unit and all(x.buffer.stored == FLOAT16 for x in call.tensors.values())
    group = 128 if on_unit or target.profile.many_registers else target.profile.group_limit

    def partition(shape: Shape, lanes: int) -> Partition:
        tiles = ceil_div(shape[0], SIDE) * ceil_div(shape[1], SIDE)
        return Partition((tiles * group, math.prod(shape[2:])), {}, work // group)

    call.partition, call.lanes, call.group = partition, 8, group
    call.vectors = dict.fromkeys(call.tensors, ())
    call.macros, call.arguments["bare_sums"] = {"UNIT": False}, None
    if on_unit:
        call.macros = {"UNIT": True, "ASYNC": False}
        use_unit(call, target, AttentionTrial())


def _by_row(x: View) -> View:
    return x.transpose(-1, -2, *range(x.rank - 2))


def _by_column(x: View) -> View:
    return x.transpose(-2, -1, *range(x.rank - 2))
