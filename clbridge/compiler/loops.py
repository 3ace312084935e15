"""Building a recurrence: the same layers for each step of a sequence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from clbridge.compiler.builder import Builder
from clbridge.compiler.layers import Loop
from clbridge.compiler.views import Buffer, View
from clbridge.integers import round_up
from clbridge.plans.layout import WIDEST_ACCESS, dense_strides
from clbridge.symbolic import opaque

#: Given a state's number and its new value, it stores that value and returns it.
Keep: TypeAlias = Callable[[int, View], View]
#: Takes a builder, a ``Keep``, this step of each sequence, and the states. It keeps each state.
Step: TypeAlias = Callable[[Builder, Keep, Sequence[View], Sequence[View]], None]

#: Up to this many steps are written out, which saves the copies of the first states.
_UNROLLED = 4


def recur(
    g: Builder, step: Step, sequences: Sequence[View], first: Sequence[View]
) -> tuple[View, list[View]]:
    """Return the first state after each step, and all the states after the last.

    The sequences have the steps on their first axis. The states have one shape and type.
    """
    steps, shape, dtype = sequences[0].shape[0], first[0].shape, first[0].dtype
    if steps <= _UNROLLED or not first[0].size:
        history, states = g.new((steps, *shape), dtype), list(first)

        def replace(number: int, value: View) -> View:
            states[number] = value
            return value

        for t in range(steps if first[0].size else 0):
            step(g, replace, [x.pick(0, t) for x in sequences], states.copy())
            g.assign(history.pick(0, t), states[0])
        return history, states

    # Every step has its own place for each state, so no layer overwrites what another reads.
    pitch = round_up(math.prod(shape), WIDEST_ACCESS)
    memory = g.new((len(first), steps + 1, pitch), dtype)
    histories = memory.splice(2, 1, shape, dense_strides(shape, 1))
    for number, value in enumerate(first):
        g.assign(histories.pick(0, number).pick(0, 0), value)
    moving: dict[Buffer, View] = {}

    def current(x: View) -> View:
        """The step that the counter has reached, as a buffer of its own."""
        own, size = x.buffer, x.buffer.stored.itemsize
        alignment = opaque(math.gcd)(WIDEST_ACCESS, x.offset * size, x.strides[0] * size)
        buffer = Buffer(own.size, own.dtype, own.stored, slot="step", alignment=alignment)
        moving[buffer] = x
        return View(buffer, x.shape[1:], x.strides[1:])

    inner = Builder(g.target, g.memo)
    inner.node = g.node
    before, after = (
        [current(histories.pick(0, n).slice(0, t, t + steps)) for n in range(len(first))]
        for t in (0, 1)
    )
    inputs = [current(g.copy(x)) for x in sequences]
    step(inner, lambda number, value: inner.assign(after[number], value), inputs, before)
    g.add(Loop(memory, inner.layers, moving, steps))
    finals = [histories.pick(0, n).pick(0, steps) for n in range(len(first))]
    return histories.pick(0, 0).slice(0, 1, None), finals
