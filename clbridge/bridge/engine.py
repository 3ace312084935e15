"""Running a model through host memory: the one seam below ``Session``.

Above it a call is a list of operands and their layouts. All mapping and binding lie below, so
that an engine which stays on the OpenCL device can take its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import pyopencl as cl

from clbridge.bridge.binding import Binding
from clbridge.bridge.plan import Call, Plan, Setting, WrongShape
from clbridge.bridge.routes import Transfer, repeated
from clbridge.bridge.staging import Staging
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


class HostEngine:
    def __init__(self, setting: Setting, check: Callable[[CallKey], Call]) -> None:
        self._setting, self._shapes, self._check = setting, setting.shapes, check
        self._idle: list[_Lane] = []
        self.transfers: tuple[Transfer, ...] = ()

    def run(self, key: CallKey, operands: list[Any], wait: list[cl.Event]) -> dict[str, Tensor]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = _Lane(self._setting)
        try:
            plan = lane.plans.get(key)
            if plan is None or plan.epoch != self._shapes.epoch:
                plan = Plan(self._setting, lane.binding, lane.staging, self._check(key))
                if len(lane.plans) >= _MAX_PLANS:
                    del lane.plans[next(iter(lane.plans))]
                lane.plans[key] = plan
            try:
                results = plan.run(operands, wait)
            except WrongShape:
                results = None
            transfers = plan.transfers
            if results is None:
                # Letting ONNX Runtime allocate shows the true shapes, or the true error.
                call = self._check(key)
                plan = Plan(self._setting, lane.binding, lane.staging, call, probing=True)
                results = plan.run(operands[: len(call.inputs) + len(call.out)], [])
                transfers = tuple(map(repeated, transfers, plan.transfers))
            self.transfers = transfers
            return results
        finally:
            self._idle.append(lane)
