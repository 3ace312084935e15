"""Joining the products that have one input, such as those for an attention's Q, K and V.

Their weights are put side by side, and so are their results. Their fused operators must be the
same, except that one may lack another's bias or scale.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder, computed
from clbridge.compiler.expressions import Expression, Instruction, loads
from clbridge.compiler.layers import Layer, Product
from clbridge.compiler.methods.access import lanes_in
from clbridge.compiler.passes.relocation import LayerGraph
from clbridge.compiler.views import View
from clbridge.plans.layout import DType, Shape

#: For each operator, the second argument that changes nothing.
_NEUTRAL = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}

_Chain = list[tuple[str, Instruction]]


def join_siblings(g: Builder, layers: list[Layer]) -> list[Layer]:
    readers: dict[View, list[int]] = collections.defaultdict(list)
    for place, layer in enumerate(layers):
        if isinstance(layer, Product):
            readers[layer.x].append(place)
    families: dict[object, list[int]] = collections.defaultdict(list)
    for place in itertools.chain(*(places for places in readers.values() if len(places) > 1)):
        layer = layers[place]
        if isinstance(layer, Product) and (kind := _kind_of(layer)):
            families[kind].append(place)
    if all(len(places) < 2 for places in families.values()):
        return layers
    graph = LayerGraph(layers)
    for places in families.values():
        _join(g, graph, places)
    return list(graph.layers.values())


def _kind_of(layer: Product) -> object:
    """What the layer must have in common with a sibling, or None if it can have none."""
    out, matrix, steps = layer.out, layer.matrix, layer.expression
    by_column = all(
        x.steady and x.strides[1:] == (0,) * (x.rank - 1) for x in map(_tidy, loads(steps))
    )
    alone = out.buffer.in_arena and out.is_whole() and layer.columns % lanes_in(out) == 0
    if not (by_column and alone and matrix.steady and layer.groups == 1 and out.dtype.kind == "f"):
        return None
    form = None if _chain_of(steps) is not None else tuple(_form_of(step) for step in steps)
    types = out.dtype, out.buffer.stored, matrix.buffer.stored, layer.half
    return layer.x, layer.stencil, out.shape[1:], matrix.shape[:-1], types, form


def _tidy(x: View) -> View:
    return x.strided(x.shape, [s if n > 1 else 0 for n, s in zip(x.shape, x.strides, strict=True)])


def _form_of(step: Instruction) -> object:
    return step if step.op == "number" else step[:3]


def _chain_of(expression: Expression) -> _Chain | None:
    """The expression as arithmetic with one constant after another, if that is all it does."""
    chain: _Chain = []
    step = expression[-1]
    while step.op in _NEUTRAL:
        first, second = (expression[place] for place in step.arguments)
        if first.leaf is not None and step.op in ("add", "mul"):
            first, second = second, first
        if second.leaf is None:
            return None
        chain, step = [(step.op, second), *chain], first
    return chain if step.op == "value" else None


def _aligned(expressions: list[Expression]) -> list[Expression] | None:
    """Give the expressions the same instructions, apart from their constants."""
    chains = [chain for x in expressions if (chain := _chain_of(x)) is not None]
    if not chains:
        return expressions
    longest, dtype, found = max(chains, key=len), expressions[0][-1].dtype, []
    for chain in chains:
        steps, left = [Instruction("value", dtype)], chain.copy()
        for op, _ in longest:
            neutral = Instruction("number", dtype, (), _NEUTRAL[op])
            operand = left.pop(0)[1] if left and left[0][0] == op else neutral
            steps += operand, Instruction(op, dtype, (len(steps) - 1, len(steps)))
        if left:
            return None
        found.append(tuple(steps))
    return found


def _join(g: Builder, graph: LayerGraph, places: list[int]) -> None:
    siblings = [layer for n in places if isinstance(layer := graph.layers[n], Product)]
    expressions = _aligned([layer.expression for layer in siblings])
    first, widths = siblings[0], tuple(layer.columns for layer in siblings)
    shape, stored = (sum(widths), *first.out.shape[1:]), first.out.buffer.stored
    largest = max(layer.out.buffer.nbytes + layer.matrix.buffer.nbytes for layer in siblings)
    if (
        len(siblings) < 2
        or not expressions
        or 4 * len(widths) * largest > g.target.profile.max_allocation
    ):
        return
    out = g.new(shape, first.out.dtype, range(len(shape))[::-1], stored)
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    moves = [(layer.out, out.slice(0, *end)) for layer, end in zip(siblings, ends, strict=True)]
    if not all(graph.moved(*move) for move in moves):
        return
    for move in moves:
        graph.update(graph.moved(*move) or {})
    matrices = (layer.matrix for layer in siblings)
    matrix = g.derive(_concatenated, *matrices, dtype=first.matrix.dtype)
    expression = tuple(_joined(g, steps, widths, shape) for steps in zip(*expressions, strict=True))
    for place in places[1:]:
        del graph.layers[place]
    others = {layer.node: None for layer in siblings if layer.node and layer.node is not first.node}
    node = first.node and dataclasses.replace(first.node, siblings=tuple(others))
    joined = first.replace(out=out, matrix=matrix, expression=expression, node=node, last_node=None)
    graph.update({places[0]: joined})


def _joined(g: Builder, steps: Sequence[Instruction], widths: Shape, shape: Shape) -> Instruction:
    """One instruction for that of each sibling. Constants that differ become a table."""
    first = steps[0]
    if first.leaf is None or all(step == first and step.op == "number" for step in steps):
        return first
    parts = [
        step.leaf.splice(1, len(shape), (), ()) if step.op == "load" else float(step.leaf)
        for step in steps
    ]
    table = g.derive(_table, computed(first.dtype), widths, *parts, dtype=first.dtype)
    return Instruction("load", first.dtype, (), table.repeat(1, *shape[1:]))


def _concatenated(*matrices: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(matrices, -1)


def _table(dtype: DType, widths: Shape, *parts: Any) -> NDArray[Any]:
    return np.concatenate(list(map(np.broadcast_to, parts, widths))).astype(dtype)
