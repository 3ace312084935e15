"""Removing the copies that fusion leaves, by keeping an activation where its copy would be.

Fusion needs a value to have one writer and one reader. A skip connection that also goes into a
concatenation has two readers, and a concatenation that is an output has several writers.
"""

from __future__ import annotations

from clbridge.compiler.layers import Elementwise, Layer
from clbridge.compiler.methods.access import is_aligned, lanes_in
from clbridge.compiler.passes.relocation import LayerGraph
from clbridge.compiler.target import Target
from clbridge.compiler.views import View


def remove_copies(target: Target, layers: list[Layer]) -> list[Layer]:
    places = [place for place, layer in enumerate(layers) if _source_of(layer)]
    if not places:
        return layers
    graph = LayerGraph(layers)
    for place in reversed(places):
        copy = graph.layers.pop(place)
        source = _source_of(copy)
        changed = (
            source and _can_move(graph, place, source, copy.out) and graph.moved(source, copy.out)
        )
        if changed and all(_as_fast(target, graph.layers[n], new) for n, new in changed.items()):
            graph.update(changed)
        else:
            graph.layers[place] = copy
    return [graph.layers[place] for place in sorted(graph.layers)]


def _source_of(layer: Layer) -> View | None:
    """The activation of which the layer copies all."""
    if type(layer) is Elementwise and [step.op for step in layer.expression] == ["load"]:
        source: View = layer.expression[0].leaf
        if source.buffer.in_arena and source.is_whole() and source.dtype == layer.out.dtype:
            return source
    return None


def _can_move(graph: LayerGraph, place: int, source: View, out: View) -> bool:
    users, old, new = graph.users(source.buffer), source.buffer, out.buffer
    if old is new or any(n > place and layer.out.buffer is old for n, layer in users.items()):
        return False
    others = [layer for layer in graph.users(new).values() if layer.out.buffer is new]
    if not all(x.FUSABLE for x in others) or sum(x.out.size for x in others) + out.size > new.size:
        return False  # Something changes the copy later.
    # A kernel may not be allowed to read the caller's output.
    is_read = any(x.buffer is old for layer in users.values() for x in layer.reads())
    return not is_read or (new.in_arena and new.stored == old.stored)


def _as_fast(target: Target, before: Layer, after: Layer) -> bool:
    """Whether the layer can still load in vectors. A CPU also has to store in them."""
    pairs = list(zip(before.reads(), after.reads(), strict=True))
    for old, new in [*pairs, (before.out, after.out)] if target.cpu else pairs:
        if old.buffer is new.buffer or 1 not in old.strides:
            continue
        old, new = (x.move(old.strides.index(1), 0) for x in (old, new))
        lanes = 1 if target.cpu else lanes_in(old)
        if is_aligned(old, lanes) and not is_aligned(new, lanes):
            return False
    return True
