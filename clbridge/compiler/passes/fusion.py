"""Dropping unused layers, and fusing element-wise layers with the layers that feed them.

A copy counts as an element-wise layer. After fusion, a kernel can therefore write directly into a
concatenation or into the caller's tensor.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from clbridge.compiler.expressions import (
    MAX_INSTRUCTIONS,
    MAX_NUMBERS,
    MAX_OPERANDS,
    Expression,
    Instruction,
    is_vectorisable,
    loads,
)
from clbridge.compiler.layers import Elementwise, Layer
from clbridge.compiler.views import NOWHERE, Buffer, View, by_geometry
from clbridge.plans.layout import Shape


class Unrelated(Exception):
    """A tensor cannot be given the axes of another view by changing its strides."""


def fuse(layers: list[Layer]) -> list[Layer]:
    """Return the layers that remain after fusion.

    The layers are visited last to first. A value's several readers may then have been fused into
    one already, which allows its producer to be fused too.
    """
    writers = collections.Counter([layer.out.buffer for layer in layers])
    kept: list[Layer] = []
    readers: dict[Buffer, set[int]] = collections.defaultdict(set)  # By their places in ``kept``.
    for layer in reversed(layers):
        buffer, joined = layer.out.buffer, None
        if buffer.slot is None and not readers[buffer]:
            continue
        if buffer.slot is None and writers[buffer] == 1 and len(readers[buffer]) == 1:
            (place,) = readers[buffer]
            joined = _joined(layer, kept[place])
        if joined:
            kept[place] = joined
        else:
            place = len(kept)
            kept.append(layer)
        for x in layer.reads():
            readers[x.buffer].add(place)
    return kept[::-1]


def _joined(producer: Layer, reader: Layer) -> Layer | None:
    """Make one layer that does the work of both, if that is possible."""
    written, buffer = producer.out, producer.out.buffer
    seen = {x for x in loads(reader.expression) if x.buffer is buffer}
    if len(seen) != 1 or any(x.buffer is buffer for x in reader.operands()):
        return None
    (read,) = seen
    if not (producer.FUSABLE and written.is_whole() and read.is_whole()):
        return None
    # The joined layer has the axes of one of the two. Only an element-wise one can change its own.
    for host, guest in ((reader, producer), (producer, reader)):
        if type(guest) is not Elementwise:
            continue
        try:
            if host is reader:
                out, parts = reader.out, [relation(written, read), _same]
            else:
                to_producer = relation(read, written)
                out, parts = to_producer(reader.out), [_same, to_producer]
            expression = substitute(producer.expression, reader.expression, buffer, *parts)
        except Unrelated:
            continue
        if fits(expression, host):
            node = producer.node if type(host) is Elementwise else host.node
            last = reader.last_node or reader.node or producer.last_node
            return host.replace(out=out, expression=expression, node=node, last_node=last)
    return None


def _same(x: View) -> View:
    return x


def relation(old: View, new: View) -> Callable[[View], View]:
    """Given two views of one buffer, return a function that converts from the axes of ``old``.

    The function takes any tensor with the axes of ``old``, and gives it the axes of ``new``.
    """
    if old.rank == new.rank and old.shape == new.shape and old.strides == new.strides:
        return _same

    def related(x: View) -> View:
        strides = _related_strides(x.strides, old.shape, old.order(), new.shape, new.order())
        if strides is None:
            raise Unrelated
        return x.strided(new.shape, strides)

    return related


@by_geometry
def _related_strides(
    strides: Shape, old: Shape, old_order: Shape, new: Shape, new_order: Shape
) -> Shape | None:
    x = View(NOWHERE, old, strides).transpose(*old_order)
    found = x.reshaped(tuple(new[axis] for axis in new_order))
    return found and found.transpose(*sorted(range(len(new)), key=new_order.__getitem__)).strides


def substitute(
    first: Expression,
    second: Expression,
    buffer: Buffer,
    relate_first: Callable[[View], View] = _same,
    relate_second: Callable[[View], View] = _same,
) -> Expression:
    """Return ``second``, with its loads from ``buffer`` replaced by the result of ``first``."""
    joined: list[Instruction] = []
    loaded: dict[View, int] = {}
    result = 0
    for expression, relate in ((first, relate_first), (second, relate_second)):
        places: list[int] = []
        for op, dtype, arguments, leaf in expression:
            if op == "load" and leaf.buffer is buffer:
                places.append(result)
                continue
            leaf = relate(leaf) if op == "load" else leaf
            places.append(loaded.setdefault(leaf, len(joined)) if op == "load" else len(joined))
            if places[-1] == len(joined):
                joined.append(Instruction(op, dtype, tuple([places[a] for a in arguments]), leaf))
        result = places[-1]
    return tuple(joined)


def fits(expression: Expression, host: Layer) -> bool:
    """Whether the kernel of ``host`` can take this expression."""
    kinds = [instruction.op for instruction in expression + host.inner]
    return (
        len(kinds) <= MAX_INSTRUCTIONS
        and kinds.count("load") <= MAX_OPERANDS
        and kinds.count("number") <= MAX_NUMBERS
        and (type(host) is Elementwise or not host.vectorised or is_vectorisable(expression))
    )
