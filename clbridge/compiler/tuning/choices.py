"""Giving each product and window of a plan the method that tuning found for it."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from clbridge.compiler import methods
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Layer, Product, Stencil, Window
from clbridge.compiler.methods.calls import ACCESS_WORK, Method
from clbridge.compiler.target import Target
from clbridge.compiler.tuning.store import LayerKey, Outcomes
from clbridge.plans.layout import Shape

#: Identifies a layer at any input size: its node, its kind, and its index among that node's layers
#: of that kind.
Site: TypeAlias = tuple[OnnxNode | None, str, int]


class Tunable(NamedTuple):
    """A layer, its methods with the default first, and its number of copies in the plan."""

    layer: Product | Window
    methods: Sequence[Method]
    copies: int = 1

    @property
    def work(self) -> int:
        return self.copies * (2 * self.layer.multiply_adds + ACCESS_WORK * self.layer.out.size)

    def method(self, name: str | None) -> Method:
        """Return the method with this name, or the default if there is no such method."""
        return next((m for m in self.methods if name and name_of(m) == name), self.methods[0])


class Choices:
    """The layers of one graph that have a choice of methods.

    A site that is in ``kept`` gets the method named there, so that a new input size reuses the
    built programs and the packed weights. Any other site gets the winning method of the most
    similar layer in some outcomes.
    """

    def __init__(
        self, target: Target, layers: Sequence[Layer], kept: Mapping[Site, str | None]
    ) -> None:
        self._settled: dict[Layer, Method] = {}
        self._open: list[tuple[Site, LayerKey, Tunable]] = []
        at_node: dict[object, list[object]] = collections.defaultdict(list)
        for layer in layers:
            if not isinstance(layer, Product | Window):
                continue
            kind, tunable = _kind(layer), Tunable(layer, methods.methods_for(target, layer))
            if (geometry := _geometry(layer)) not in (siblings := at_node[layer.node, kind]):
                siblings.append(geometry)
            site = layer.node, kind, siblings.index(geometry)
            if site in kept or len(tunable.methods) == 1:
                self._settled[layer] = tunable.method(kept.get(site))
            else:
                self._open.append((site, describe(layer), tunable))

    def new_layers(self) -> dict[LayerKey, Tunable]:
        """The distinct layers at the sites that are not kept."""
        found: dict[LayerKey, Tunable] = {}
        for _, key, tunable in self._open:
            found[key] = tunable._replace(copies=found[key].copies + 1 if key in found else 1)
        return found

    def methods(self, outcomes: Outcomes) -> dict[Layer, Method]:
        return self._settled | {
            t.layer: t.method(_winner(key, outcomes)) for _, key, t in self._open
        }

    def sites(self, outcomes: Outcomes) -> dict[Site, str | None]:
        """The winner at each site that is not kept, or None where it has the default."""
        found: dict[Site, str | None] = {}
        for site, key, tunable in self._open:
            winner = _winner(key, outcomes)
            found[site] = winner if name_of(tunable.method(winner)) == winner else None
        return found


def _winner(key: LayerKey, outcomes: Outcomes) -> str | None:
    def distance(other: LayerKey) -> float:
        return abs(math.log(other.size + 1) - math.log(key.size + 1))

    if key not in outcomes:
        key = min(
            (other for other in outcomes if other.kind == key.kind), key=distance, default=key
        )
    return outcomes[key].method if key in outcomes else None


def name_of(method: Method) -> str:
    """Name a method by its class and its fields, as in ``Direct(pixels=4)``."""
    return repr(method)


def describe(layer: Product | Window) -> LayerKey:
    layout = "{} to {}, padding {}, strides {} and {}".format(*map(_text, _geometry(layer)))
    return LayerKey(_kind(layer), layout, layer.out.size)


def _geometry(layer: Product | Window) -> tuple[Shape, ...]:
    x, padding = layer.x, (layer.stencil or Stencil(())).padding
    return x.shape, layer.out.shape, padding, x.strides, (layer.matrix or x).strides


def _kind(layer: Product | Window) -> str:
    out, x, stencil = layer.out, layer.x, layer.stencil or Stencil(())
    if not isinstance(layer, Product):
        what = f"{layer.mode} window on {x.shape[0]} channels"
    elif layer.matrix.steady:
        what = f"product of {x.shape[0]} channels to {out.shape[0]}"
    else:
        what = "product of two activations"
    if isinstance(layer, Product) and layer.before:
        what += f" after a {_kind(layer.before)}"
    return (
        f"{x.dtype} {what}, window {_text(stencil.window)}, stride {_text(stencil.stride)}, "
        f"dilation {_text(stencil.dilation)}"
    )


def _text(numbers: Sequence[int]) -> str:
    return "x".join(map(str, numbers))
