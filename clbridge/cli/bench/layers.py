"""Timing each layer on the opencl provider, with the device's own clock."""

from __future__ import annotations

import collections
import re
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import clbridge as cb
from clbridge.opencl import tracing

#: The rows for work that belongs to no single node. They have no operator.
ON_CPU, TRANSFERS = "(nodes on the CPU provider)", "(fills and transfers)"

_MIN_RUNS, _MAX_RUNS = 5, 200
# These operators mostly multiply and add. The others are bound by memory, so they get no GFLOP/s.
_ARITHMETIC = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
# Within those operators, this kernel only rearranges an operand or applies a gate.
_REARRANGING = "elementwise"


@dataclass(frozen=True)
class LayerTime:
    """A node, with whatever was fused into it."""

    name: str
    op_type: str
    #: The median, over several runs, of the time of all its launches.
    seconds: float
    #: These count the direct formula's operations. Only convolutions and products have them.
    operations: int | None
    gflops: float | None
    #: How often each kernel is launched in a run.
    kernels: dict[str, int]


def profile(
    session: cb.Session, inputs: Mapping[str, cb.Tensor], seconds: float
) -> list[LayerTime]:
    """Return the layers in the order in which they start. The queue must have profiling on."""
    out = session.run(inputs)
    runs: list[dict[tuple[str, str], float]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and time.perf_counter() < deadline):
        with tracing.recording() as trace:
            session.run(inputs, out=out)
        runs.append(_times(trace))

    commands = collections.defaultdict(list)
    for command in trace.commands:
        commands[_row(command)].append(command)
    layers = []
    for name, op_type in runs[-1]:
        own = commands[name, op_type]
        median = statistics.median(run.get((name, op_type), 0) for run in runs)
        operations = _operations(own) if _ARITHMETIC.search(op_type) else None
        gflops = operations / median / 1e9 if operations and median else None
        kernels = dict(collections.Counter(command.name for command in own))
        layers.append(LayerTime(name, op_type, median, operations, gflops, kernels))
    return layers


def _row(command: tracing.TracedCommand) -> tuple[str, str]:
    return (command.layer.name, command.layer.op_type) if command.layer else (TRANSFERS, "")


def _times(trace: tracing.Trace) -> dict[tuple[str, str], float]:
    times: dict[tuple[str, str], float] = collections.defaultdict(float)
    for command in trace.commands:
        command.event.wait()
        times[_row(command)] += (command.event.profile.end - command.event.profile.start) / 1e9
    for start, end in trace.runs:
        times[ON_CPU, ""] += end - start
    return times


def _operations(commands: Sequence[tracing.TracedCommand]) -> int | None:
    """Count each layer once, however many launches it has."""
    layers = {c.layer for c in commands if c.layer and c.name != _REARRANGING}
    return sum(layer.operations for layer in layers) or None
