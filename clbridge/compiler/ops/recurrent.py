"""Recurrent layers.

Each time step is a matrix product followed by a few element-wise layers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from clbridge.compiler.builder import Builder
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops.elementwise import ACTIVATIONS, clip
from clbridge.compiler.ops.products import matmul
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, full

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_WITH_ALPHA = {"Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"}
_WITH_BETA = {"Affine", "ScaledTanh", "HardSigmoid"}


def _activations(g: Builder, node: OnnxNode, directions: int) -> list[Callable[[View], View]]:
    """Each activation that has an alpha or a beta takes the next from the node's lists."""
    alphas, betas = (iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta"))
    known = {name.lower(): name for name in (*ACTIVATIONS, "Relu", "Sigmoid", "Tanh")}
    found: list[Callable[[View], View]] = []
    for given in node.get("activations") or _DEFAULTS[node.op_type] * directions:
        if (name := known[given.lower()]) not in ACTIVATIONS:
            found.append(functools.partial(g.map, name.lower()))
            continue
        function, alpha, beta = ACTIVATIONS[name]
        alpha = next(alphas, alpha) if name in _WITH_ALPHA else alpha
        beta = next(betas, beta) if name in _WITH_BETA else beta
        found.append(lambda x, f=function, a=alpha, b=beta: f(g, x, a, b))  # type: ignore[misc]
    return found


class _Cell:
    """One direction of a layer. Its state is the hidden state, plus an LSTM's cell state."""

    def __init__(
        self,
        g: Builder,
        node: OnnxNode,
        activations: Sequence[Callable[[View], View]],
        r: View,
        peepholes: View | None,
        hidden_bias: View | None,
    ) -> None:
        self._g, self._node, self._activations = g, node, activations
        self._size, self._r = r.shape[1], r.transpose(1, 0)
        self._peepholes, self._hidden_bias = peepholes, hidden_bias

    def _gate(self, x: View, number: int, count: int = 1) -> View:
        return x.slice(-1, number * self._size, (number + count) * self._size)

    def _activate(self, number: int, x: View) -> View:
        limit = self._node.get("clip")
        return self._activations[number](clip(self._g, x, -limit, limit) if limit else x)

    def rnn(self, x: View, h: View) -> list[View]:
        return [self._activate(0, self._g.map("add", matmul(self._g, h, self._r), x))]

    def gru(self, x: View, h: View) -> list[View]:
        g, gate = self._g, self._gate
        gates = self._activate(0, g.map("add", matmul(g, h, gate(self._r, 0, 2)), gate(x, 0, 2)))
        update, reset = gate(gates, 0), gate(gates, 1)
        after = self._node.get("linear_before_reset")
        carried = matmul(g, h if after else g.map("mul", reset, h), gate(self._r, 2))
        carried = g.map("add", carried, self._hidden_bias) if self._hidden_bias else carried
        new = self._activate(
            1, g.map("add", g.map("mul", carried, reset) if after else carried, gate(x, 2))
        )
        return [g.map("add", g.map("mul", g.map("sub", 1, update), new), g.map("mul", update, h))]

    def lstm(self, x: View, h: View, c: View) -> list[View]:
        g = self._g
        gates = g.map("add", matmul(g, h, self._r), x)

        def opened(number: int, cell: View) -> View:
            level = self._gate(gates, number)
            if self._peepholes:
                level = g.map("add", level, g.map("mul", self._gate(self._peepholes, number), cell))
            return self._activate(0, level)

        taken = opened(0, c)
        kept = g.map("sub", 1, taken) if self._node.get("input_forget") else opened(2, c)
        c = g.map(
            "add",
            g.map("mul", kept, c),
            g.map("mul", taken, self._activate(1, self._gate(gates, 3))),
        )
        return [g.map("mul", opened(1, c), self._activations[2](c)), c]


@rule(*_GATES)
def recurrent(
    g: Builder, node: OnnxNode, x: View, w: View, r: View, *inputs: View | None
) -> list[View]:
    bias, lengths, h, c, peepholes = (*inputs, *[None] * 5)[:5]
    batch_first, kind = node.get("layout", 0), node.op_type
    x = x.move(0, 1) if batch_first else x
    (steps, batch, _), (directions, rows, size) = x.shape, r.shape
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        node.get("direction", "forward")
    ]
    if rows != size * _GATES[kind] or directions != len(backwards) or w.shape[:2] != r.shape[:2]:
        raise ValueError("its weights have the wrong shapes for its gates and directions")
    initial = [
        (t.move(0, 1) if batch_first else t) if t else full((directions, batch, size), 0, x.dtype)
        for t in (h, c)[: 1 + (kind == "LSTM")]
    ]
    if any(t.shape != (directions, batch, size) for t in initial):
        raise ValueError(
            f"its initial state must be for a batch of {batch}, with {size} values each"
        )
    if lengths:
        lengths = g.within(lengths, 0, steps, f"has sequence_lens outside 0 to {steps}")
    activations, each = _activations(g, node, directions), len(_DEFAULTS[kind])
    y = g.new((steps, directions, batch, size), x.dtype)
    finals = [g.new((directions, batch, size), x.dtype) for _ in initial]
    for d, backward in enumerate(backwards):
        projected, hidden_bias = matmul(g, x, w.pick(0, d).transpose(1, 0)), None
        if bias:
            own, carried = (bias.pick(0, d).slice(0, n * rows, (n + 1) * rows) for n in (0, 1))
            if kind == "GRU":  # The reset gate may scale this part of the bias.
                hidden_bias = carried.slice(0, 2 * size, None)
                carried = g.pad(carried.slice(0, 0, 2 * size), [0], [size])
            projected = g.map("add", projected, g.map("add", own, carried))
        cell = _Cell(
            g,
            node,
            activations[d * each :],
            r.pick(0, d),
            peepholes and peepholes.pick(0, d),
            hidden_bias,
        )
        state = [t.pick(0, d) for t in initial]
        for t in range(steps)[:: -1 if backward else 1]:
            new = getattr(cell, kind.lower())(projected.pick(0, t), *state)
            output = new[0]
            if lengths:  # Beyond its end, a sequence keeps its state and gives zeros.
                running = g.map("less", t, lengths.repeat(1, 1))
                new = [g.map("where", running, a, b) for a, b in zip(new, state, strict=True)]
                output = g.map("where", running, output, 0)
            g.assign(y.pick(0, t).pick(0, d), output)
            state = new
        for final, value in zip(finals, state, strict=True):
            empty = lengths and g.map("equal", lengths.repeat(1, 1), 0)
            g.assign(final.pick(0, d), g.map("where", empty, 0, value) if empty else value)
    return [y.move(2, 0), *(t.move(0, 1) for t in finals)] if batch_first else [y, *finals]
