"""``Plan``: an operation as plain data, which a queue can bind and then replay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from clbridge.plans.commands import Address, Command, Constant, Launch, Packed, Repeat
from clbridge.plans.programs import Program
from clbridge.plans.references import TensorRef


class Check(NamedTuple):
    """A test that ``program`` must pass before its first use.

    ``plan`` has no inputs, and the test is passed if its two results have the same bytes.
    """

    program: Program
    plan: Plan


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan holds no driver object, and keeps no state between runs."""

    commands: tuple[Command, ...]
    #: The caller's tensors that the commands read, and those that they write.
    inputs: tuple[TensorRef, ...] = ()
    outputs: tuple[TensorRef, ...] = ()
    #: The outputs whose layout the plan has chosen. Each needs new memory or a plain buffer.
    results: tuple[TensorRef, ...] = ()
    #: Memory that is needed only during a run.
    scratch: tuple[TensorRef, ...] = ()
    checks: tuple[Check, ...] = ()

    def launches(self) -> Iterator[Launch]:
        """The launches of a run. One that is repeated comes once."""
        return _launches(self.commands)

    def constants(self) -> list[Constant | Packed]:
        """The constants that a run reads."""
        arguments = (argument for launch in self.launches() for argument in launch.arguments)
        slots = dict.fromkeys(x.slot for x in arguments if isinstance(x, Address))
        return [slot for slot in slots if not isinstance(slot, str)]

    def programs(self) -> list[Program]:
        """Every program that binding the plan builds."""
        packing = [c for x in self.constants() if isinstance(x, Packed) for c in x.commands]
        own = [launch.kernel.program for launch in _launches([*self.commands, *packing])]
        checking = [program for check in self.checks for program in check.plan.programs()]
        return list(dict.fromkeys(own + checking))

    def __add__(self, other: Plan) -> Plan:
        """Run ``other`` after this plan. A slot's name means the same memory in both."""
        written = {ref.slot for ref in self.outputs}
        inputs = self.inputs + tuple(ref for ref in other.inputs if ref.slot not in written)
        by_size = sorted(self.scratch + other.scratch, key=lambda ref: ref.layout.nbytes)
        return Plan(
            self.commands + other.commands,
            tuple(dict.fromkeys(inputs)),
            tuple(dict.fromkeys(self.outputs + other.outputs)),
            self.results + tuple(ref for ref in other.results if ref.slot not in written),
            tuple({ref.slot: ref for ref in by_size}.values()),
            self.checks + other.checks,
        )


def _launches(commands: Iterable[Command]) -> Iterator[Launch]:
    for command in commands:
        if isinstance(command, Launch):
            yield command
        elif isinstance(command, Repeat):
            yield from _launches(command.commands)
