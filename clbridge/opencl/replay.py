"""A plan that is bound to a queue, and the loop that replays it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from clbridge.opencl import queues, tracing
from clbridge.opencl.memory import Wait
from clbridge.opencl.programs import BuiltProgram
from clbridge.opencl.queues import QueueInfo, Scratch
from clbridge.plans.commands import Copy, Fill, Flush, ImageCopy, Launch
from clbridge.plans.plan import Plan
from clbridge.plans.programs import packer

#: The buffer, SVM or image in each slot.
Slots: TypeAlias = dict[Any, Any]
#: The run-time numbers. Under a slot's name is the byte at which it starts, unless that is 0.
Numbers: TypeAlias = Mapping[Any, int]


class KernelInstance:
    """A ``cl.Kernel``. Creating one is slow, so similar launches in different plans share it."""

    def __init__(self, program: BuiltProgram, name: str) -> None:
        self.kernel: Any = program.kernel(name)
        self.group_limit = program.group_limit(self.kernel)
        #: The ``token`` of the launch whose lasting arguments are set.
        self.holder: object = None


class Variable(NamedTuple):
    """A kernel's argument that is a run-time number times ``scale``, plus ``added``."""

    parameter: int
    type: str
    name: str
    scale: int
    added: int
    #: Whether a run may leave the number out, which then counts as 0.
    optional: bool


@dataclass(eq=False, slots=True)
class BoundLaunch:
    """Only the caller's memory is set in each run, unless another launch has used the kernel."""

    launch: Launch
    instance: KernelInstance
    #: As pyopencl's setters take them: each parameter's index, followed by its bytes or its buffer.
    numbers: tuple[int | bytes, ...]
    constants: tuple[Any, ...]
    #: The parameters that take scratch memory or the caller's, each with its slot.
    scratch: list[tuple[int, str]]
    operands: list[tuple[int, str]]
    variables: list[Variable]
    #: Unlike the launch itself, this keeps no constant alive.
    token: object


class BoundRepeat(NamedTuple):
    counter: str
    values: range
    commands: Sequence[BoundCommand]


BoundCommand: TypeAlias = BoundLaunch | BoundRepeat | Fill | Copy | ImageCopy | Flush


@dataclass(frozen=True, eq=False)
class BoundPlan:
    plan: Plan
    commands: Sequence[BoundCommand]
    scratch: Scratch
    #: What keeps the plan's constants on the device.
    uploads: Sequence[object]
    #: About the memory that only this plan keeps, on the host and the device together.
    nbytes: int = 0

    @functools.cached_property
    def scratch_sizes(self) -> list[tuple[str, int]]:
        return [(ref.slot, ref.layout.nbytes) for ref in self.plan.scratch]


def replay(
    queue: cl.CommandQueue,
    info: QueueInfo,
    plan: BoundPlan,
    slots: Slots,
    wait: Wait,
    numbers: Numbers | None = None,
) -> cl.Event:
    """Enqueue one or more commands, each after the one before. Returns the last one's event."""
    # Scratch memory and kernel arguments are shared by all users of the queue. The lock keeps the
    # commands of two calls from interleaving, so each call can safely reuse both.
    with info.lock:
        for slot, nbytes in plan.scratch_sizes:
            slots[slot] = plan.scratch.reserve(info, slot, nbytes)
        if not info.in_order:
            wait = [*(wait or ()), queues.enqueue_marker(queue, None)]
        return _enqueue(queue, info.in_order, plan.commands, slots, wait, numbers)


def _enqueue(
    queue: cl.CommandQueue,
    in_order: bool,
    commands: Sequence[BoundCommand],
    slots: Slots,
    wait: Wait,
    numbers: Numbers | None,
) -> cl.Event:
    for command in commands:
        if type(command) is BoundLaunch:
            event = launch(queue, command, slots, wait, numbers)
        elif isinstance(command, BoundRepeat):
            for value in command.values:
                inner = {**(numbers or {}), command.counter: value}
                event = _enqueue(queue, in_order, command.commands, slots, wait, inner)
                wait = None if in_order else [event]
        elif isinstance(command, Fill | Copy | ImageCopy):
            event = _transfer(queue, command, slots, wait, numbers or {})
        else:
            queue.flush()
            continue
        wait = None if in_order else [event]
    return event


def launch(
    queue: cl.CommandQueue, bound: BoundLaunch, slots: Slots, wait: Wait, numbers: Numbers | None
) -> cl.Event:
    instance = bound.instance
    kernel = instance.kernel
    if instance.holder is not bound.token:
        instance.holder = None
        # set_arg first tries to treat a number as each kind of memory, and is 60 times slower.
        kernel._set_arg_buf_multi(bound.numbers)
        kernel._set_arg_multi(bound.constants)
        for index, slot in bound.scratch:
            kernel._set_arg_multi((index, slots[slot]))
        instance.holder = bound.token
    for index, slot in bound.operands:
        # An empty tensor has None for its memory, which the oldest set_arg refuses.
        kernel._set_arg_multi((index, slots[slot]))
    if numbers:
        for index, kind, name, scale, added, optional in bound.variables:
            if name in numbers:
                if optional:  # The next run may need the lasting argument again.
                    instance.holder = None
                kernel._set_arg_buf_multi((index, packer(kind)(numbers[name] * scale + added)))
    named, grid, group, origin, _, layer = bound.launch
    event = cl.enqueue_nd_range_kernel(queue, kernel, grid, group, origin, wait)
    if tracing.listeners:
        tracing.command(named.name, None, event, layer)
    return event


def _transfer(
    queue: cl.CommandQueue,
    command: Fill | Copy | ImageCopy,
    slots: Slots,
    wait: Wait,
    numbers: Numbers,
) -> cl.Event:
    slot, offset = command.rows if isinstance(command, ImageCopy) else command.target
    buffer, offset, size = slots[slot], offset + numbers.get(slot, 0), command.nbytes
    where: dict[str, Any]
    if isinstance(command, Fill):
        pattern = np.array([command.byte], np.uint8)
        event = cl.enqueue_fill_buffer(queue, buffer, pattern, offset, size, wait)
    elif isinstance(command, Copy):
        source, start = command.source
        where = {"dst_offset": offset, "src_offset": start + numbers.get(source, 0)}
        event = cl.enqueue_copy(
            queue, buffer, slots[source], wait_for=wait, byte_count=size, **where
        )
    else:
        image = slots[command.image]
        ends = (image, buffer) if command.to_image else (buffer, image)
        where = {"offset": offset, "origin": command.origin, "region": command.region}
        event = cl.enqueue_copy(queue, *ends, wait_for=wait, **where)
    if tracing.listeners:
        tracing.command("fill" if isinstance(command, Fill) else "copy", size, event)
    return event
