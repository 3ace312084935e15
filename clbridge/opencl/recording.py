"""Recording the plans that a piece of Python submits, in order to replay them without it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeVar

import pyopencl as cl

from clbridge.opencl import executor, queues
from clbridge.opencl.executor import Submission
from clbridge.opencl.operations import gather
from clbridge.opencl.queues import Scratch
from clbridge.opencl.replay import Slots
from clbridge.opencl.tensor import Tensor, empty, tensor_layout, with_layout
from clbridge.plans.cache import PlanCache
from clbridge.plans.layout import Layout

_T = TypeVar("_T")


class _Recording(NamedTuple):
    """Memory has the name of an operand's slot, or else a number."""

    #: In their slots is the name of each piece of memory.
    submissions: list[Submission]
    #: The size of the memory that only passes values from one plan to the next.
    scratch: dict[int, int]
    #: The memory and the layout of each result.
    results: dict[str, tuple[str | int, Layout]]
    facts: Any


class Recordings:
    """The recordings of one piece of Python, which share their scratch memory."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._info, self._scratch = queue, queues.info_of(queue), Scratch()
        self._known: PlanCache[_Recording | Literal["seen", "unfit"]] = PlanCache()

    def run(
        self,
        work: Callable[[], tuple[dict[str, Tensor], _T]],
        options: Hashable,
        operands: dict[str, Any],
        wait_for: queues.WaitFor,
    ) -> tuple[dict[str, Tensor], _T, bool]:
        """Return the tensors and any facts that ``work`` gives, and whether it was replayed.

        ``work`` may do nothing but submit plans, which may depend only on ``options`` and the
        layouts of ``operands``. It is recorded in its second call, as the first may prepare things.
        """
        if executor.is_recording():
            return *work(), False
        described, slots, tensors = gather(self._queue, operands)
        known = self._known.get(key := (options, *described))
        if isinstance(known, _Recording):
            return self._replay(known, slots, tensors, wait_for), known.facts, True
        if known != "seen":
            results, facts = work()
            self._known.put(key, known or "seen")
            return results, facts, False
        with executor.recording() as submissions:
            results, facts = work()
        self._known.put(key, _recording_of(submissions, slots, results, facts) or "unfit")
        return results, facts, False

    def _replay(
        self,
        recording: _Recording,
        memory: Slots,
        tensors: dict[Any, Tensor],
        wait_for: queues.WaitFor,
    ) -> dict[str, Tensor]:
        queue, info, results = self._queue, self._info, {}
        for result, (name, layout) in recording.results.items():
            if name not in memory:
                tensors[name] = empty(queue, layout.shape, layout.dtype)
                memory[name] = tensors[name].base_data
            elif name not in tensors:
                tensors[name] = with_layout(queue, memory[name], layout)
            results[result] = tensors[name]
        memory[None] = None
        with info.lock:
            for number, nbytes in recording.scratch.items():
                memory[number] = self._scratch.reserve(info, str(number), nbytes)
            submissions = [
                Submission(stage, plan, {slot: memory[n] for slot, n in names.items()}, numbers)
                for stage, plan, names, numbers in recording.submissions
            ]
            executor.submit_all(queue, info, submissions, tensors.values(), wait_for)
        return results


def _recording_of(
    submissions: list[Submission], operands: Slots, results: dict[str, Tensor], facts: Any
) -> _Recording | None:
    """Return None if any memory cannot be accounted for."""
    names: dict[Any, Any] = {memory: slot for slot, memory in operands.items()} | {None: None}
    scratch: dict[Any, int] = {}
    unused, named = set(names) - {None}, []
    for submission in submissions:
        written = {ref.slot for ref in submission.plan.plan.outputs}
        for slot, memory in submission.slots.items():
            if memory not in names:
                if slot not in written or type(memory) is not cl.Buffer:
                    return None
                names[memory] = number = len(names)
                scratch[number] = memory.size
        unused -= set(submission.slots.values())
        slots = {slot: names[memory] for slot, memory in submission.slots.items()}
        named.append(submission._replace(slots=slots))
    places = {key: (names.get(x.base_data, -1), tensor_layout(x)) for key, x in results.items()}
    for name, layout in places.values():
        whole = scratch.pop(name, None) == layout.nbytes and layout.dense
        if not (whole or name in operands):
            return None
    distinct = len({name for name, _ in places.values()}) == len(places)
    return _Recording(named, scratch, places, facts) if distinct and not unused else None
