"""Finding the values that half precision would spoil, whatever the model's inputs are.

- A value is *wide* by its origin if it is a square, a sum, a power or an index. It stays wide until
  it is combined with ordinary data, or its root is taken. What is computed from a constant beyond
  half's range is wide too.
- A value is a *statistic* by its use if it lies between a multiplication of data and a root, a
  logarithm or a division, however it is weighted, blurred or summed on the way.
- A value is a *coordinate* by its use if it flows into a grid, an index or an angle.
"""

from __future__ import annotations

import enum

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import (
    CASTS,
    Expression,
    Instruction,
)
from clbridge.compiler.halves import BOUNDED, CLIPS, is_huge, range_of
from clbridge.compiler.layers import (
    Attention,
    Elementwise,
    Fold,
    GridSample,
    Layer,
    Normalisation,
    Product,
    Reduction,
    RoiAlign,
    Scan,
    Suppression,
    Window,
)
from clbridge.compiler.views import Buffer, View

#: A point has at most this many coordinates.
COORDINATES = 4

_GROWING = {"pow", "exp", "expm1", "sinh", "cosh"}
#: These lose all their precision where their argument is large.
_PERIODIC = {"sin", "cos", "tan", "floor", "ceil", "rint", "fmod"}
#: These magnify what is small in their last argument.
_NORMALISING = {"sqrt", "log", "div"}
_SCALE_KEEPING = {*CASTS, *CLIPS, "add", "sub", "neg", "abs", "relu", "max", "min", "where"}


class _Kind(enum.IntEnum):
    """Where values of different kinds meet, the result has the highest kind."""

    CONSTANT = 0
    WIDE = 1
    DATA = 2
    #: Computed from a constant beyond half's range, such as a mask's -1e9.
    HUGE = 3


def channels_of(layer: Product | Window) -> int:
    grouped = isinstance(layer, Product) and layer.stencil
    return layer.x.shape[0] * (layer.out.shape[5] if grouped else 1)


class Origins:
    """Follows the layers forwards, to tell what kind of value each buffer holds."""

    def __init__(self, g: Builder, layers: list[Layer]) -> None:
        self._g = g
        #: The activations of which some part is not ordinary data.
        self.wide: dict[Buffer, _Kind] = {}
        for layer in layers:
            buffer, kind = layer.out.buffer, self._result(layer.expression, self._value(layer))
            if kind in (_Kind.WIDE, _Kind.HUGE):
                self.wide[buffer] = max(kind, self.wide.get(buffer, kind))

    def _of(self, x: View) -> _Kind:
        if x.dtype.kind != "f":
            return _Kind.WIDE if x.dtype.itemsize > 1 else _Kind.DATA
        if x.known:
            return _Kind.HUGE if range_of(self._g, x) > 0 else _Kind.CONSTANT
        return self.wide.get(x.buffer, _Kind.DATA)

    def _value(self, layer: Layer) -> _Kind:
        """The kind of what a layer computes before its expression."""
        if isinstance(layer, Elementwise | Product | Attention | Normalisation):
            return _Kind.DATA
        if isinstance(layer, Window) and layer.mode in ("weighted", "sum", "index"):
            return _Kind.DATA if layer.matrix else _Kind.WIDE
        if isinstance(layer, Fold) or (
            isinstance(layer, Reduction | Scan) and layer.op in ("sum", "prod")
        ):
            return _Kind.WIDE
        kind = self._of(layer.operands()[0])
        return _Kind.DATA if kind == _Kind.CONSTANT else kind

    def _result(self, expression: Expression, value: _Kind) -> _Kind:
        kinds: list[_Kind] = []
        for op, dtype, arguments, leaf in expression:
            given = [kinds[place] for place in arguments]
            if op == "load":
                kind = self._of(leaf)
            elif op == "number":
                kind = _Kind.HUGE if is_huge(leaf) else _Kind.CONSTANT
            elif op == "value":
                kind = value
            elif dtype.kind != "f":
                kind = _Kind.WIDE if dtype.itemsize > 1 else _Kind.DATA
            elif op in BOUNDED or (op == "sqrt" and given == [_Kind.WIDE]):
                kind = _Kind.DATA
            elif op in _GROWING or _is_square(expression, op, arguments):
                kind = _Kind.WIDE
            elif op == "div":
                kind = _quotient(*given)
            else:
                kind = max(given[:1] if op in CLIPS else given[1:] if op == "where" else given)
            kinds.append(kind)
        return kinds[-1]


def _is_square(expression: Expression, op: str, arguments: tuple[int, ...]) -> bool:
    return op == "mul" and expression[arguments[0]] == expression[arguments[1]]


def _quotient(above: _Kind, below: _Kind) -> _Kind:
    if above == below == _Kind.WIDE:  # Such as a softmax that is spelt out.
        return _Kind.DATA
    return _Kind.WIDE if (above, below) == (_Kind.CONSTANT, _Kind.DATA) else max(above, below)


def statistics_in(layers: list[Layer]) -> set[Buffer]:
    """Find the buffers that come from a multiplication of data, and go on to normalise."""
    multiplied: set[Buffer] = set()
    for layer in layers:
        steps = layer.expression
        if any(x.buffer in multiplied for x in layer.reads()) or any(
            step.op == "pow" or len(_factors(steps, step)) == 2 for step in steps
        ):
            multiplied.add(layer.out.buffer)
    found: set[Buffer] = set()
    for layer in reversed(layers) if multiplied else ():
        steps = layer.expression
        needed = {len(steps) - 1} if layer.out.buffer in found else set()
        for place, step in reversed(list(enumerate(steps))):
            if step.op in _NORMALISING:
                needed.add(step.arguments[-1])
            elif step.op == "pow" and _is_root(steps[step.arguments[1]]):
                needed.add(step.arguments[0])
            if place not in needed:
                continue
            if step.op == "load":
                found.update({step.leaf.buffer} & multiplied)
            elif step.op == "value" and not isinstance(layer, Attention | Normalisation):
                found.update({x.buffer for x in layer.operands()} & multiplied)
            elif step.op in (*_SCALE_KEEPING, "div") or len(_factors(steps, step)) == 1:
                needed.update(step.arguments)
    return found


def _factors(expression: Expression, step: Instruction) -> list[Instruction]:
    """If the step is a multiplication, its arguments that are not constants."""
    given = (expression[place] for place in step.arguments if step.op == "mul")
    return [x for x in given if not (x.op == "number" or (x.op == "load" and x.leaf.known))]


def _is_root(exponent: Instruction) -> bool:
    return exponent.op == "number" and float(exponent.leaf) < 1


def coordinates_in(layers: list[Layer]) -> set[Buffer]:
    """Follow the layers backwards, to find the buffers that are used as coordinates."""
    found: set[Buffer] = set()
    for layer in reversed(layers):
        expression = layer.expression
        needed = {len(expression) - 1} if layer.out.buffer in found else set()
        for place in reversed(range(len(expression))):
            step = expression[place]
            if place in needed or step.op in _PERIODIC or _is_truncation(step):
                needed.update(step.arguments)
                if step.op == "load":
                    found.add(step.leaf.buffer)
                elif step.op == "value":
                    found.update(x.buffer for x in _coordinates_among_operands(layer))
        if isinstance(layer, GridSample):
            found.add(layer.grid.buffer)
        elif isinstance(layer, RoiAlign):
            found.add(layer.rois.buffer)
        elif isinstance(layer, Suppression):
            found.add(layer.boxes.buffer)
    return found


def _is_truncation(step: Instruction) -> bool:
    return step.op in CASTS and step.dtype.kind in "iu" and step.dtype.itemsize > 1


def _coordinates_among_operands(layer: Layer) -> list[View]:
    """Of a layer whose result is coordinates. A network that predicts them reads none.

    One operand is enough to keep a product in float32. A constant leads no further back.
    """
    if isinstance(layer, Product | Window) and layer.matrix and channels_of(layer) > COORDINATES:
        return [min(layer.operands(), key=lambda x: (not x.known, x.size))]
    return [] if isinstance(layer, Attention | Normalisation) else layer.operands()
