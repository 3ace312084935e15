"""Binding a plan to a queue: building and checking its programs, and uploading its constants.

Packing and checking run on a queue of their own, so they never wait for the caller's commands.
"""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.opencl import memory, programs, queues
from clbridge.opencl.queues import QueueInfo, Scratch
from clbridge.opencl.replay import (
    BoundCommand,
    BoundLaunch,
    BoundPlan,
    BoundRepeat,
    KernelInstance,
    Variable,
    replay,
)
from clbridge.plans.commands import (
    PACKED,
    Address,
    Command,
    Computed,
    Constant,
    Launch,
    Packed,
    Repeat,
)
from clbridge.plans.plan import Check, Plan
from clbridge.plans.programs import Kernel, packer
from clbridge.plans.recorder import Description, Recorder
from clbridge.plans.references import TensorRef
from clbridge.plans.strided import plan_copy

_MAX_INSTANCES = 128
#: About what a bound launch of a model takes on the host.
_LAUNCH_BYTES = 4096
#: The most bytes that may wait to be packed. Until then, the device holds them twice.
_MAX_UNPACKED = 2**26


class GroupTooLarge(BridgeError):
    """A kernel takes smaller work groups than its device does."""

    def __init__(self, kernel: str, limit: int) -> None:
        super().__init__(f"the kernel {kernel} takes only {limit} work items in a group")
        self.limit = limit


class CheckFailed(BridgeError):
    """A program did not pass its check. The message is a clause that says why."""


@dataclass(eq=False)
class _Upload:
    buffer: cl.Buffer


#: By constant and context. Each stays on the device for as long as a bound plan uses it.
_uploads: weakref.WeakValueDictionary[object, _Upload] = weakref.WeakValueDictionary()


def bind(info: QueueInfo, plan: Plan, scratch: Scratch) -> BoundPlan:
    """Raises ``GroupTooLarge`` or ``CheckFailed`` if the plan needs a more cautious profile."""
    for check in plan.checks:
        _run_check(info, check)
    return _Binder(info, plan).bind(scratch)


def bind_recorded(
    info: QueueInfo, operands: Mapping[str, Description], record: Callable[..., None], *options: Any
) -> BoundPlan:
    """Bind the plan that ``record(recorder, *options)`` makes, with work groups that fit."""
    profile = info.profile
    while True:
        recorder = Recorder(profile, operands, info.context_handle)
        record(recorder, *options)
        try:
            return bind(info, recorder.finish(), info.scratch)
        except GroupTooLarge as error:
            profile = profile._replace(group_limit=error.limit)


def bound_copy(info: QueueInfo, target: TensorRef, source: TensorRef) -> BoundPlan:
    """Return the queue's plan that makes only this copy."""
    found: BoundPlan | None = info.plans.get((target, source))
    if found is None:
        operands = {target.slot: target.layout, source.slot: source.layout}
        found = bind_recorded(info, operands, plan_copy, target, source)
        info.plans.put((target, source), found, found.nbytes)
    return found


class _Binder:
    def __init__(self, info: QueueInfo, plan: Plan) -> None:
        self._info, self._plan = info, plan
        self._scratch = {ref.slot for ref in plan.scratch}
        self._uses: dict[Kernel, int] = collections.defaultdict(int)
        self._uploads: dict[Constant | Packed, _Upload] = {}
        #: The packing that has been enqueued but not waited for, and the bytes that it writes.
        self._packing: list[BoundPlan] = []
        self._unpacked = 0

    def bind(self, scratch: Scratch) -> BoundPlan:
        commands = self._commands(self._plan.commands)
        if self._packing:
            self._info.side_queue.finish()
        for constant, upload in self._uploads.items():
            _uploads.setdefault((constant, self._info.context_handle), upload)
        own = sum(constant.nbytes for constant in self._uploads if not constant.lasting)
        nbytes = 2 * own + _LAUNCH_BYTES * sum(self._uses.values())
        return BoundPlan(self._plan, commands, scratch, list(self._uploads.values()), nbytes)

    def _commands(self, commands: Iterable[Command]) -> list[BoundCommand]:
        bound: list[BoundCommand] = []
        for command in commands:
            if isinstance(command, Launch):
                bound.append(self._launch(command))
            elif isinstance(command, Repeat):
                inner = self._commands(command.commands)
                bound.append(BoundRepeat(command.counter.name, command.values, inner))
            else:
                bound.append(command)
        return bound

    def _launch(self, launch: Launch) -> BoundLaunch:
        kernel = launch.kernel
        instance = self._instance(kernel)
        if math.prod(launch.group) > instance.group_limit:
            raise GroupTooLarge(kernel.name, instance.group_limit)
        numbers: list[int | bytes] = []
        constants: list[Any] = []
        scratch, operands, variables = [], [], []
        for index, argument in enumerate(launch.arguments):
            if isinstance(argument, bytes):
                numbers += index, argument
            elif argument is None:
                constants += index, None
            elif isinstance(argument, Computed):
                raise TypeError("Only a C host can replay a plan that has formulas")
            elif kind := kernel.parameters[index].type:
                is_offset = isinstance(argument, Address)
                name, scale, added = argument[0], 1 if is_offset else argument[1], argument[-1]
                numbers += index, packer(kind)(added)
                if isinstance(name, str) and name not in self._scratch:
                    variables.append(Variable(index, kind, name, scale, added, is_offset))
            elif not isinstance(slot := argument[0], str):
                constants += index, self._upload(slot)
            elif slot in self._scratch:
                scratch.append((index, slot))
            else:
                operands.append((index, slot))
        lasting = tuple(numbers), tuple(constants), scratch
        return BoundLaunch(launch, instance, *lasting, operands, variables, token=object())

    def _instance(self, kernel: Kernel) -> KernelInstance:
        """The n-th use of a kernel shares one instance across all the plans of the queue."""
        info, uses = self._info, self._uses[kernel]
        self._uses[kernel] = uses + 1
        instance: KernelInstance | None = info.kernels.get(key := (kernel, uses % _MAX_INSTANCES))
        if instance is None:
            built = programs.build(info.context, info.device, kernel.program)
            instance = info.kernels[key] = KernelInstance(built, kernel.name)
        return instance

    def _upload(self, constant: Constant | Packed) -> cl.Buffer:
        info = self._info
        upload = self._uploads.get(constant) or _uploads.get((constant, info.context_handle))
        if upload is None and isinstance(constant, Packed):
            upload = _Upload(self._pack(constant))
        elif upload is None:
            assert isinstance(constant, Constant)
            info.profile.check_allocation(constant.nbytes)
            upload = _Upload(memory.constant(info.context, constant.array))
        self._uploads[constant] = upload
        return upload.buffer

    def _pack(self, packed: Packed) -> cl.Buffer:
        queue = self._info.side_queue
        side = queues.info_of(queue)
        packing = bind(side, Plan(tuple(packed.commands)), side.scratch)
        if self._unpacked > _MAX_UNPACKED:
            queue.finish()
            self._packing, self._unpacked = [], 0
        side.profile.check_allocation(packed.nbytes)
        buffer = cl.Buffer(side.context, cl.mem_flags.READ_WRITE, max(packed.nbytes, 1))
        if packing.commands:
            replay(queue, side, packing, {PACKED: buffer}, None)
        self._packing.append(packing)
        self._unpacked += packed.nbytes
        return buffer


def _run_check(info: QueueInfo, check: Check) -> None:
    try:
        built = programs.build(info.context, info.device, check.program)
    except BridgeError as error:
        log = [line for line in str(error.__cause__).splitlines() if "error" in line.lower()]
        first = f" ({log[0].strip()})" if log else ""
        raise CheckFailed(f"its program did not build{first}") from error
    if built.checked:
        return
    try:
        found, expected = _results_of(info.side_queue, check.plan)
    except (cl.Error, GroupTooLarge) as error:
        raise CheckFailed(f"its program did not run ({error})") from error
    if wrong := np.count_nonzero(found != expected):
        raise CheckFailed(f"{wrong:,} of the {found.size:,} sums of its check are wrong")
    built.checked = True


def _results_of(queue: cl.CommandQueue, plan: Plan) -> list[Any]:
    info = queues.info_of(queue)
    slots = {ref.slot: memory.allocate(info, ref.layout.nbytes) for ref in plan.results}
    replay(queue, info, bind(info, plan, Scratch()), slots, None)
    arrays = [np.empty(ref.shape, ref.dtype) for ref in plan.results]
    for ref, array in zip(plan.results, arrays, strict=True):
        memory.read(queue, array.reshape(-1).view(np.uint8), slots[ref.slot], 0, None).wait()
    return arrays
