"""Recurrent layers.

Each time step is a matrix product followed by a few element-wise layers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clbridge.compiler.builder import Builder
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.loops import Keep, recur
from clbridge.compiler.ops.elementwise import ACTIVATIONS, clip
from clbridge.compiler.ops.products import matmul
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, counter, full

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_WITH_ALPHA = {"Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"}
_WITH_BETA = {"Affine", "ScaledTanh", "HardSigmoid"}


_Activation = Callable[[Builder, View], View]


def _activations(node: OnnxNode, directions: int) -> list[_Activation]:
    """Each activation that has an alpha or a beta takes the next from the node's lists."""
    alphas, betas = (iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta"))
    known = {name.lower(): name for name in (*ACTIVATIONS, "Relu", "Sigmoid", "Tanh")}

    def activation(name: str) -> _Activation:
        if name not in ACTIVATIONS:
            return lambda g, x: g.map(name.lower(), x)
        function, alpha, beta = ACTIVATIONS[name]
        alpha = next(alphas, alpha) if name in _WITH_ALPHA else alpha
        beta = next(betas, beta) if name in _WITH_BETA else beta
        return lambda g, x: function(g, x, alpha, beta)

    names = node.get("activations") or _DEFAULTS[node.op_type] * directions
    return [activation(known[name.lower()]) for name in names]


@dataclass
class _Cell:
    """One direction of a layer. Its state is the hidden state, plus an LSTM's cell state."""

    node: OnnxNode
    activations: Sequence[_Activation]
    #: The recurrent weights, with the gates side by side.
    r: View
    peepholes: View | None
    hidden_bias: View | None

    def step(self, g: Builder, keep: Keep, inputs: Sequence[View], states: Sequence[View]) -> None:
        """``inputs`` has the projected input, and perhaps which sequences are still running."""
        x, *running = inputs

        def update(number: int, value: View) -> View:
            held = g.map("where", running[0], value, states[number]) if running else value
            return keep(number, held)

        getattr(self, self.node.op_type.lower())(g, update, x, *states)

    def _gate(self, x: View, number: int, count: int = 1) -> View:
        size = self.r.shape[0]
        return x.slice(-1, number * size, (number + count) * size)

    def _activate(self, g: Builder, number: int, x: View) -> View:
        limit = self.node.get("clip")
        return self.activations[number](g, clip(g, x, -limit, limit) if limit else x)

    def rnn(self, g: Builder, keep: Keep, x: View, h: View) -> None:
        keep(0, self._activate(g, 0, g.plus(matmul(g, h, self.r), x)))

    def gru(self, g: Builder, keep: Keep, x: View, h: View) -> None:
        gate = self._gate
        gates = self._activate(g, 0, g.plus(matmul(g, h, gate(self.r, 0, 2)), gate(x, 0, 2)))
        update, reset = gate(gates, 0), gate(gates, 1)
        after = self.node.get("linear_before_reset")
        carried = matmul(g, h if after else g.map("mul", reset, h), gate(self.r, 2))
        carried = g.plus(carried, self.hidden_bias)
        carried = g.map("mul", carried, reset) if after else carried
        new = self._activate(g, 1, g.plus(carried, gate(x, 2)))
        keep(0, g.plus(g.map("mul", g.map("sub", 1, update), new), g.map("mul", update, h)))

    def lstm(self, g: Builder, keep: Keep, x: View, h: View, c: View) -> None:
        gates = g.plus(matmul(g, h, self.r), x)

        def opened(number: int, cell: View) -> View:
            peeped = self.peepholes and g.map("mul", self._gate(self.peepholes, number), cell)
            return self._activate(g, 0, g.plus(self._gate(gates, number), peeped))

        taken = opened(0, c)
        kept = g.map("sub", 1, taken) if self.node.get("input_forget") else opened(2, c)
        old = g.map("mul", kept, c)
        c = keep(1, g.plus(old, g.map("mul", taken, self._activate(g, 1, self._gate(gates, 3)))))
        keep(0, g.map("mul", opened(1, c), self.activations[2](g, c)))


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
    running = None
    if lengths:  # Beyond its end, a sequence keeps its state and gives zeros.
        lengths = g.within(lengths, 0, steps, f"has sequence_lens outside 0 to {steps}")
        times = g.cast(counter((steps, 1, 1), 0), lengths.dtype)
        running = g.map("less", times, lengths.repeat(1, 1))
    activations, each = _activations(node, directions), len(_DEFAULTS[kind])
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
        peeping = peepholes and peepholes.pick(0, d)
        weights = r.pick(0, d).transpose(1, 0)
        cell = _Cell(node, activations[d * each :], weights, peeping, hidden_bias)
        order = -1 if backward else 1
        sequences = [t.slice(0, None, None, order) for t in (projected, running) if t]
        hidden, state = recur(g, cell.step, sequences, [t.pick(0, d) for t in initial])
        hidden = hidden.slice(0, None, None, order)
        g.assign(y.pick(1, d), g.map("where", running, hidden, 0) if running else hidden)
        for final, value in zip(finals, state, strict=True):
            empty = lengths and g.map("equal", lengths.repeat(1, 1), 0)
            g.assign(final.pick(0, d), g.map("where", empty, 0, value) if empty else value)
    return [y.move(2, 0), *(t.move(0, 1) for t in finals)] if batch_first else [y, *finals]
