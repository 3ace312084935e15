"""Running a model through host memory: the one seam below ``Session``.

Above it a call is a list of operands and their layouts. All mapping and binding lie below, so
that an engine which stays on the OpenCL device can take its place.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeAlias

import pyopencl as cl

from clbridge.bridge.binding import Binding
from clbridge.bridge.plan import Call, Plan, Produced, Setting
from clbridge.bridge.routes import Transfer
from clbridge.bridge.staging import Staging
from clbridge.bridge.state import Carry
from clbridge.opencl import tracing
from clbridge.opencl.tensor import Tensor

#: Stands for everything about a call but the contents of its memory.
CallKey: TypeAlias = tuple[Any, ...]

_MAX_PLANS = 64


class _Lane:
    """What one run at a time needs. Concurrent runs take a lane each, and share nothing."""

    def __init__(self, setting: Setting) -> None:
        self.binding = Binding(setting.model)
        self.plans: dict[CallKey, Plan] = {}
        # Plans hold the staging memory that they use, so they go when it is replaced.
        self.staging = Staging(setting.queue, on_replace=self.plans.clear)


class Flight:
    """A run in three steps. It must end in ``receive`` or ``abandon``."""

    def __init__(
        self,
        engine: HostEngine,
        key: CallKey,
        operands: list[Any],
        wait: list[cl.Event],
        state: Carry | None,
    ) -> None:
        self._engine, self._operands, self._wait, self._state = engine, operands, wait, state
        self._produced: Produced | None = None
        self._open = self._wanted = True
        self._lane, self._plan = engine.take(key)

    def send(self) -> None:
        self._plan.send(self._operands, self._wait)

    def infer(self) -> None:
        """Run the model, on any thread."""
        if self._wanted:
            start = time.perf_counter()
            self._produced = self._plan.infer(self._state)
            if tracing.tracer:
                tracing.tracer.inference(start, time.perf_counter())

    def interrupt(self) -> None:
        """Keep the model from starting, or make it fail at its next node."""
        self._wanted = False
        if self._open:
            self._lane.binding.options.terminate = True

    def receive(self) -> dict[str, Tensor]:
        results = self._plan.receive(self._operands, self._wait, self._produced)
        self._engine.transfers = self._plan.transfers
        self._close()
        return results

    def abandon(self) -> None:
        """Give the run up. The model must not be running."""
        if self._open:
            self._plan.abandon()
            self._lane.binding.options.terminate = False
            self._close()

    def _close(self) -> None:
        self._open, self._operands, self._produced, self._state = False, [], None, None
        self._engine.idle.append(self._lane)


class HostEngine:
    def __init__(self, setting: Setting, check: Callable[[CallKey], Call]) -> None:
        self._setting, self._shapes, self._check = setting, setting.shapes, check
        self.idle: list[_Lane] = []
        self.transfers: tuple[Transfer, ...] = ()

    def take(self, key: CallKey) -> tuple[_Lane, Plan]:
        """A lane, which the caller puts back into ``idle``, and its plan for a call."""
        try:
            lane = self.idle.pop()
        except IndexError:
            lane = None
        lane = lane or _Lane(self._setting)
        plan = lane.plans.get(key)
        if plan is None or plan.epoch != self._shapes.epoch:
            try:
                plan = Plan(self._setting, lane.binding, lane.staging, self._check(key))
            except BaseException:
                self.idle.append(lane)
                raise
            if len(lane.plans) >= _MAX_PLANS:
                del lane.plans[next(iter(lane.plans))]
            lane.plans[key] = plan
        return lane, plan

    def run(
        self, key: CallKey, operands: list[Any], wait: list[cl.Event], state: Carry | None
    ) -> dict[str, Tensor]:
        """A whole flight at once, without the microsecond that its object costs."""
        lane, plan = self.take(key)
        try:
            plan.send(operands, wait)
            results = plan.receive(operands, wait, plan.infer(state))
            self.transfers = plan.transfers
            return results
        except BaseException:
            plan.abandon()
            raise
        finally:
            self.idle.append(lane)

    def flight(
        self, key: CallKey, operands: list[Any], wait: list[cl.Event], state: Carry | None
    ) -> Flight:
        return Flight(self, key, operands, wait, state)
