"""Recognising attention.

Exporters spell attention out in many ways, and so does ONNX for its own operator's rarer forms. All
come down to a product, element-wise layers, a softmax and a second product. Nothing reads the first
three once an ``Attention`` has replaced the last, so fusion drops them.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import (
    FLOAT16,
    FLOAT32,
    Expression,
    Instruction,
    is_vectorisable,
    loads,
    with_views,
)
from clbridge.compiler.layers import Attention, Elementwise, Layer, Normalisation, Product
from clbridge.compiler.passes.fusion import Unrelated, relation, substitute
from clbridge.compiler.views import Buffer, View, counter, dense

_FLOATS = FLOAT16, FLOAT32
_MAX_LAYERS = 6  # The most element-wise layers between the first product and the softmax.


class _Scores(NamedTuple):
    queries: View
    #: Transposed, as the first product takes them.
    keys: View
    expression: Expression


def recognise_attention(g: Builder, layers: list[Layer]) -> list[Layer]:
    """Attention stays spelt out where the target has no kernel for it. ``g`` must be empty."""
    finder = _Finder(g)
    for layer in layers:
        g.node = layer.node
        if not (isinstance(layer, Product) and finder.replace(layer)):
            g.layers.append(layer)
        finder.writers[layer.out.buffer] = g.layers[-1]
    return g.layers


def _as_matrices(layer: Product) -> tuple[View, View, View] | None:
    """A matrix product's two operands and its result, with the same batch axes in front."""
    if layer.stencil or layer.dtype not in _FLOATS or layer.matrix.rank != layer.group_rank + 2:
        return None
    out, groups = layer.out, layer.out.shape[5:]
    order = (*range(5, out.rank), 4, 3, 2, 1, 0)
    a, out = layer.x.transpose(*order), out.transpose(*order)
    b = layer.matrix.broadcast(groups + layer.matrix.shape[-2:])
    b = b.repeat(len(groups), *out.shape[-5:-2])
    for axis in reversed(range(out.rank - 2)):
        if out.shape[axis] == 1:
            a, b, out = (x.pick(axis, 0) for x in (a, b, out))
    return a, b, out


def _without_division(expression: Expression) -> Expression:
    """Multiply by a number's reciprocal, since an exact division takes a GPU ten instructions."""
    steps = list(expression)
    uses = collections.Counter(place for step in steps for place in step.arguments)
    for place, step in enumerate(expression):
        if step.op == "div" and step.dtype in _FLOATS and uses[by := step.arguments[1]] == 1:
            divisor = steps[by]
            if divisor.op == "number" and 1e-4 < abs(float(divisor.leaf)) < 1e4:
                steps[by] = divisor._replace(leaf=1 / float(divisor.leaf))
                steps[place] = step._replace(op="mul")
    return tuple(steps)


class _Finder:
    def __init__(self, g: Builder) -> None:
        self._g = g
        #: The last layer so far that wrote to each buffer.
        self.writers: dict[Buffer, Layer] = {}

    def replace(self, product: Product) -> bool:
        """Add an ``Attention`` in the place of ``product``, if that is the end of one."""
        g = self._g
        try:
            if not (self._may_be_softmax(product.x) and (matrices := _as_matrices(product))):
                return False
            weights, values, out = matrices
            weights, hidden, hide_nan = self._without_guard(weights)
            source = self._softmax_input(weights)
            scores = source and self._scores(source, _MAX_LAYERS)
        except Unrelated:
            return False
        if not (scores and values.size and is_vectorisable(scores.expression)):
            return False
        result = g.new(out.shape, out.dtype) if hidden else out
        zeros = "nan" if hide_nan else "never"
        scale_and_mask = _without_division(scores.expression)
        layer = Attention(result, scores.queries, scores.keys, values, scale_and_mask, zeros)
        if not layer.has_kernel(g.target):
            return False
        g.add(layer)
        if hidden:
            g.assign(out, g.map("where", hidden, 0, result))
        return True

    def _may_be_softmax(self, x: View) -> bool:
        """A quick test, which most products fail."""
        layer = self.writers.get(x.buffer)
        if isinstance(layer, Elementwise):
            return layer.expression[-1].op in ("cast", "exact_cast", "where")
        return isinstance(layer, Normalisation)

    def _elementwise(self, x: View) -> Expression:
        """Return the expression that computed ``x``, in its axes. It is empty for other layers."""
        layer = self.writers.get(x.buffer)
        if not (isinstance(layer, Elementwise) and layer.out.is_whole() and x.is_whole()):
            return ()
        return with_views(layer.expression, relation(layer.out, x))

    def _without_guard(self, weights: View) -> tuple[View, View | None, bool]:
        """Look through the guard with which exporters zero a query whose keys are all masked.

        The result has the softmax's output from before the guard. It also says how the guard finds
        such queries: by a mask tensor, or by testing for NaN.
        """
        match self._elementwise(weights):
            case [Instruction("load", leaf=x), Instruction("cast" | "exact_cast")]:
                if x.dtype in _FLOATS:
                    return self._without_guard(x)
            case [
                Instruction("load", leaf=hidden),
                Instruction("number", leaf=0),
                Instruction("load", leaf=x),
                Instruction("where"),
            ]:
                test = self._elementwise(hidden)
                by_nan = loads(test) == [x, x] and test[-1].op == "unequal"
                source, *guards = self._without_guard(x)
                if not any(guards) and (by_nan or hidden.strides[-1] == 0):
                    return source, None if by_nan else hidden.slice(-1, 0, 1), by_nan
        return weights, None, False

    def _softmax_input(self, weights: View) -> View | None:
        layer = self.writers.get(weights.buffer)
        if not (isinstance(layer, Normalisation) and layer.op == "softmax"):
            return None
        if not (weights.is_whole() and layer.out.shape[0] == weights.shape[-1]):
            return None
        related = relation(layer.out, weights)
        along_rows = weights.shape[-1] == 1 or related(counter(layer.out.shape, 0)).strides[-1] == 1
        return related(layer.x) if along_rows else None

    def _scores(self, x: View, depth: int) -> _Scores | None:
        """Express ``x`` as a matrix product followed by at most ``depth`` element-wise layers."""
        layer = self.writers.get(x.buffer)
        if isinstance(layer, Product):
            if not (matrices := _as_matrices(layer)):
                return None
            a, b, out = matrices
            flat = dense(x.buffer, (x.buffer.size,))
            in_order = x.reshaped((x.size,)) == out.reshaped((out.size,)) == flat
            if not (in_order and x.shape[-2:] == out.shape[-2:]):
                return None
            a, b = (self._g.reshape(t, (*x.shape[:-2], *t.shape[-2:])) for t in (a, b))
            return _Scores(a, b, (Instruction("value", x.dtype),))
        expression = self._elementwise(x) if depth else ()
        for source in loads(expression):
            others = [other for other in loads(expression) if other.buffer is source.buffer]
            if set(others) == {source} and (found := self._scores(source, depth - 1)):
                joined = substitute(found.expression, expression, source.buffer)
                return found._replace(expression=joined)
        return None
