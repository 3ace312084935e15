"""Writing the plan for one card as rows of clbridge.h's tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clbridge.compiler.passes.launches import STATUS
from clbridge.compiler.units import PROVEN
from clbridge.formulas import Formula, variable
from clbridge.native import frames
from clbridge.native.pools import Pools
from clbridge.native.steps import FramePort, Loop, Steps, TensorPort
from clbridge.native.text import braces, comment, string, wrapped
from clbridge.plans.commands import (
    PACKED,
    Address,
    Computed,
    Constant,
    Copy,
    Fill,
    Launch,
    Number,
    Packed,
    Repeat,
)
from clbridge.plans.programs import Parameter, packer

_READ, _WRITTEN = "CLB_READ", "CLB_WRITTEN"


class PlanWriter:
    """The buffers and the commands for one card."""

    def __init__(self, pools: Pools, steps: Steps) -> None:
        self._pools, self._steps, self._numbers = pools, steps, pools.numbers
        #: Each buffer's index by its slot, and its kind, size and place.
        self._indices: dict[Any, int] = {}
        self._buffers: list[tuple[str, Any, int]] = []
        self._in_runs: set[int] = set()
        #: Where each of the host's tensors starts.
        self._offsets: dict[Any, Any] = {}
        self._loading: list[str] = []
        for number, port in enumerate(steps.ports):
            for slot in slots_of(port):
                self._add(
                    slot,
                    *(("SCRATCH", steps.sizes[slot]) if port.role == "state" else ("BOUND", 0)),
                )
            if isinstance(port, TensorPort):
                self._offsets[port.ref.slot] = variable(numbers_of(number, port)[0])
        self._bound = len(self._buffers)

    def entry(self) -> str:
        steps, pools = self._steps, self._pools
        for check in steps.checks:
            found, expected = check.plan.results
            # All the checks use the same buffers, so each is as large as any needs.
            own = {ref.slot: ("check", ref.slot) for ref in (found, expected, *check.plan.scratch)}
            for ref in (found, expected, *check.plan.scratch):
                index = self._indices.get(own[ref.slot]) or self._add(own[ref.slot], "SCRATCH", 0)
                self._buffers[index] = "SCRATCH", max(self._buffers[index][1], ref.layout.nbytes), 0
            lines = list(self._commands(check.plan.commands, own))
            ends = [self._indices[own[ref.slot]] for ref in (found, expected)]
            self._loading += *lines, self._command("COMPARE", *ends, size=[found.layout.nbytes])
        running = list(self._commands(steps.commands, None))
        buffers = [
            braces(
                f"CLB_{kind}",
                int(i >= self._bound and i not in self._in_runs),
                self._numbers.size(size),
                place,
            )
            for i, (kind, size, place) in enumerate(self._buffers)
        ]
        commands = [
            comment("Once, when it is loaded."),
            *self._loading,
            comment("In each run."),
            *running,
        ]
        card, unit = steps.card, steps.profile.matrix_unit
        entry = braces(
            string(unit),
            int(unit in PROVEN),
            f"{card.vendor_id:#x}",
            string(card.name_start),
            string(card.extension),
            steps.profile.local_memory,
            pools.array("clb_buffer", "buffers", wrapped(buffers)),
            len(buffers),
            pools.array("clb_command", "commands", commands if running else ()),
            len(self._loading),
            len(self._loading) + len(running),
            self._indices.get(STATUS, -1),
            pools.array(
                "char *const", "faults", (f"{string(text[:1000])}," for text in steps.faults)
            ),
        )
        return f"{comment(f'For {steps.profile.name}.')}\n    {entry},"

    def _add(self, slot: Any, kind: str, size: Any, place: int = 0) -> int:
        self._indices[slot] = len(self._buffers)
        self._buffers.append((kind, size, place))
        return self._indices[slot]

    def _buffer(self, slot: Any, own: dict[str, Any] | None, use: str) -> int:
        """``own`` renames the slots of commands that run when the model is loaded."""
        slot = (own or {}).get(slot, slot)
        if isinstance(slot, Constant):
            size, place = slot.array.nbytes, self._pools.weights.place(slot)
            if (slot := ("constant", place, size)) not in self._indices:
                self._add(slot, "CONSTANT", size, place)
        elif isinstance(slot, Packed) and slot not in self._indices:
            self._add(slot, "SCRATCH", slot.nbytes)
            self._loading += list(self._commands(slot.commands, {PACKED: slot}))
        elif slot not in self._indices:
            self._add(slot, "SCRATCH", self._steps.sizes[slot])
        if own is None:
            self._in_runs.add(self._indices[slot])
            self._pools.uses.setdefault(self._indices[slot], set()).add(use)
        return self._indices[slot]

    def _offset(self, address: Address) -> Any:
        return self._offsets.get(address.slot, 0) + address.offset

    def _command(
        self,
        kind: str,
        target: int = 0,
        source: int = 0,
        count: int = 0,
        *,
        kernel: str | None = None,
        start: Sequence[Any] = (0,),
        size: Sequence[Any] = (0,),
        group: Sequence[int] = (0,),
    ) -> str:
        sizes = (braces(*map(self._numbers.size, values)) for values in (start, size, group))
        rank = len(size) if kernel else 0
        return f"{braces(f'CLB_{kind}', string(kernel), target, source, count, rank, *sizes)},"

    def _commands(self, commands: Iterable[Any], own: dict[str, Any] | None) -> Iterator[str]:
        for c in commands:
            if isinstance(c, Launch):
                yield self._launch(c, own)
            elif isinstance(c, Fill):
                target = self._buffer(c.target.slot, own, _WRITTEN)
                yield self._command(
                    "FILL", target, c.byte, start=[self._offset(c.target)], size=[c.nbytes]
                )
            elif isinstance(c, Copy):
                ends = (
                    self._buffer(c.target.slot, own, _WRITTEN),
                    self._buffer(c.source.slot, own, _READ),
                )
                starts = [self._offset(c.target), self._offset(c.source)]
                yield self._command("COPY", *ends, start=starts, size=[c.nbytes])
            elif isinstance(c, Repeat | Loop):
                inner = list(self._commands(c.commands, own))
                name, first, step, rounds = (
                    (c.counter, 0, 1, c.rounds)
                    if isinstance(c, Loop)
                    else (c.counter.name, c.values.start, c.values.step, len(c.values))
                )
                counter = self._numbers.given(name)
                yield self._command(
                    "REPEAT", counter, 0, len(inner), start=[first, step], size=[rounds]
                )
                yield from inner
            else:
                yield self._command("FLUSH")

    def _launch(self, launch: Launch, own: dict[str, Any] | None) -> str:
        kernel, pools, layer = launch.kernel, self._pools, launch.layer
        pairs = zip(kernel.parameters, launch.arguments, strict=True)
        arguments = tuple(self._argument(*pair, own) for pair in pairs)
        title = f"{kernel.name}, for {layer.op_type} {layer.name}" if layer else kernel.name
        line = self._command(
            "LAUNCH",
            pools.program(kernel.program),
            pools.arguments(title, arguments),
            len(arguments),
            kernel=kernel.name,
            start=launch.origin or (0,),
            size=launch.grid,
            group=launch.group,
        )
        return f"{line} {comment(layer.name)}" if layer and layer.name else line

    def _argument(self, parameter: Parameter, given: Any, own: dict[str, Any] | None) -> str:
        if given is None:
            return braces("CLB_NULL", 0, 0)
        if (kind := parameter.type) is None:
            index = self._buffer(given.slot, own, _WRITTEN if parameter.writable else _READ)
            changes = index < self._bound or isinstance(self._buffers[index][1], Formula)
            return braces("CLB_SLOT" if changes else "CLB_BUFFER", 0, index)
        if isinstance(given, Address):
            offset = self._offset(given)
            given = Computed((offset,)) if isinstance(offset, Formula) else packer(kind)(offset)
        elif isinstance(given, Number):
            given = Computed((variable(given.name) * given.scale + given.added,))
        if isinstance(given, bytes):
            return self._pools.constant(kind, given)
        scalar = kind.rstrip("0123456789")
        count = int(kind.removeprefix(scalar) or 1)
        first = self._numbers.index(*(*given.lanes, *[0] * count)[:count])
        return braces(f"CLB_{scalar.upper()}S", count * (8 if scalar == "long" else 4), first)


def numbers_of(number: int, port: TensorPort | FramePort) -> list[str]:
    return frames.numbers_of(port) if isinstance(port, FramePort) else [f"offset_of_slot{number}"]


def slots_of(port: TensorPort | FramePort) -> list[str]:
    return frames.slots_of(port) if isinstance(port, FramePort) else [port.ref.slot]
