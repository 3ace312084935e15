"""The order of the passes. None of them needs a driver."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from clbridge.compiler import methods
from clbridge.compiler.builder import Builder
from clbridge.compiler.layers import Layer, Loop, Product, Window
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.passes.attention import recognise_attention
from clbridge.compiler.passes.copies import remove_copies
from clbridge.compiler.passes.fusion import fuse
from clbridge.compiler.passes.launches import Fault, make_launches
from clbridge.compiler.passes.padding import pad_channels
from clbridge.compiler.passes.pairs import find_pairs
from clbridge.compiler.passes.precision import choose_precision
from clbridge.compiler.passes.siblings import join_siblings
from clbridge.compiler.target import Target
from clbridge.compiler.unit_check import check_for
from clbridge.plans.plan import Plan


def optimise(target: Target, memo: dict[Any, Any], layers: list[Layer]) -> list[Layer]:
    """Run the passes that come before the choice of methods."""
    layers = [x.replace(body=fuse(x.body)) if isinstance(x, Loop) else x for x in layers]
    layers = fuse(recognise_attention(Builder(target, memo), layers))
    choose_precision(Builder(target, memo), layers)
    layers = remove_copies(target, join_siblings(Builder(target, memo), layers))
    return layers if target.cpu else find_pairs(pad_channels(target, layers))


def with_methods(
    target: Target, memo: dict[Any, Any], layers: list[Layer], chosen: Mapping[Layer, Method]
) -> list[Layer]:
    """Give each product and window its method, which is the default unless it is in ``chosen``."""
    g = Builder(target, memo)
    for layer in layers:
        if isinstance(layer, Product | Window):
            g.node = layer.node
            (chosen.get(layer) or methods.default_method(target, layer)).expand(g, layer)
        elif isinstance(layer, Loop):
            g.layers.append(layer.replace(body=with_methods(target, memo, layer.body, {})))
        else:
            g.layers.append(layer)
    # A method may have added copies, which their neighbours can often make.
    return fuse(g.layers) if len(g.layers) > len(layers) else g.layers


def lower(
    target: Target, memo: dict[Any, Any], layers: list[Layer], chosen: Mapping[Layer, Method]
) -> tuple[Plan, list[Fault]]:
    """Make the plan for layers that ``optimise`` has returned. They stay as they are."""
    layers = with_methods(target, memo, layers, chosen)
    plan, faults, trials = make_launches(Builder(target, memo), layers)
    checks = tuple(check_for(target, kernel, trial) for kernel, trial in trials.items())
    return dataclasses.replace(plan, checks=checks), faults
