"""The engine behind ``provider="opencl"``, which runs a model's plans on the caller's queue."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from clbridge.bridge import loading
from clbridge.bridge.routes import RouteChoice, checked_route
from clbridge.compiler import graph, units
from clbridge.compiler.planner import Planner
from clbridge.compiler.runs import DeviceRun, Record, transfers_of
from clbridge.compiler.state import DeviceState
from clbridge.compiler.target import Target
from clbridge.compiler.tuning.tuner import time_limit
from clbridge.compiler.verdicts import Unreported
from clbridge.errors import MatrixUnitWarning, caller_level, choice
from clbridge.hardware import runtime
from clbridge.hardware.providers import OPENCL, Settings
from clbridge.model.engine import Call, EngineInfo, Links, Transfer
from clbridge.model.signature import fixed
from clbridge.model.source import ModelSource, path_or_bytes
from clbridge.opencl import queues
from clbridge.opencl.tensor import Tensor, empty
from clbridge.plans.layout import DType, Shape

_CHOICES = {
    "kernels": ("auto", "cpu", "gpu"),
    "precision": ("float32", "float16"),
    "matrix_unit": ("auto", "true", "false", *units.UNITS),
}


class OpenCLEngine:
    """The opencl provider's ``Engine``.

    ``settings`` are the provider's options. The other arguments are those of ``Session``.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        source: ModelSource,
        settings: Settings,
        route: RouteChoice,
        options: Any,
        dims: Mapping[str, int] | None,
        cpu_fallback: bool,
    ) -> None:
        self.queue, self.queue_info = queue, queues.info_of(queue)
        self._settings = _checked(settings)
        seconds = time_limit(settings.get("tune"))
        route, content = checked_route(self.queue_info, route), path_or_bytes(source)
        if route == "shared":
            raise ValueError(
                "route='shared' is for provider='directml'. The opencl provider works in your "
                "buffers as they are, so leave route out."
            )
        runtime.onnxruntime()
        loading.check_options(options)
        model = graph.load(content, dims)
        target = self._target(model)
        try:
            self.planner = Planner(queue, model, target, route, options, cpu_fallback, seconds)
        except cl.Error as error:
            raise queues.driver_error("loading the model", error) from error
        self._unreported = Unreported()
        self.svm = route == "svm"
        self._metadata = model.metadata
        self.records: list[Record | Transfer] = []

    def _target(self, model: graph.Model) -> Target:
        profile, kernels = self.queue_info.profile, self._settings.get("kernels", "auto")
        option = self._settings.get("matrix_unit", "auto")
        if option in units.UNITS and kernels == "cpu":
            raise ValueError(
                f"matrix_unit={option!r} needs the GPU variant of the kernels. Leave out "
                "kernels='cpu', or the matrix unit."
            )
        cpu = option not in units.UNITS and self.queue_info.cpu_shaped(kernels)
        unit = None if cpu else units.unit_for(profile, option)
        self._absence = units.absence(profile, cpu) if option == "true" and not unit else ""
        if self._absence:
            warnings.warn(self._absence, MatrixUnitWarning, stacklevel=caller_level())
        return Target(
            profile,
            cpu,
            half=self._settings.get("precision") == "float16",
            fixed=all(fixed(x.shape) is not None for x in model.signature.inputs.values()),
            matrix_unit=unit,
        )

    @property
    def info(self) -> EngineInfo:
        planner, target = self.planner, self.planner.compiler.target
        sentences = [
            f"{OPENCL.name} was asked for, on {target.profile.name}, the queue's own device.",
            units.summary(target, planner.unit_layers) if target.matrix_unit else "",
            planner.unit_failure or self._absence,
            planner.tuner.summary,
        ]
        reason = " ".join(filter(None, sentences))
        return EngineInfo(planner.signature, OPENCL.name, self._settings, reason, planner.cpu_nodes)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return transfers_of(self.records)

    @transfers.setter
    def transfers(self, transfers: tuple[Transfer, ...]) -> None:
        self.records = list(transfers)

    def metadata(self) -> Mapping[str, str]:
        return self._metadata

    def output_shapes(self, inputs: Mapping[str, Shape]) -> Mapping[str, Shape | None]:
        return self.planner.output_shapes(inputs)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return empty(self.queue, shape, dtype, svm=self.svm)

    def new_state(self, links: Links, initial: Mapping[str, NDArray[Any]]) -> DeviceState:
        try:
            return DeviceState(self.queue, links, initial)
        except cl.Error as error:
            raise queues.driver_error("making the state", error) from error

    def run(
        self,
        call: Call,
        operands: list[Any],
        wait: list[cl.Event],
        state: DeviceState | None,
        is_blocking: bool = True,
    ) -> dict[str, Tensor]:
        if self._unreported.runs:
            self._unreported.check(wait=is_blocking)
        run = DeviceRun(self, call, operands, wait, state)
        with state.lock if state else contextlib.nullcontext():
            run.enqueue(awaited=is_blocking)
            outputs = run.receive() if is_blocking else run.results()
            pending = run.verdict if run.verdict.statuses and not is_blocking else None
            if state:
                state.advance(run.outputs, pending)
            if pending:
                self._unreported.runs.append((pending, state))
        return outputs

    def check(self) -> None:
        self._unreported.check(wait=True)

    def start(
        self, call: Call, operands: list[Any], wait: list[cl.Event], state: DeviceState | None
    ) -> DeviceRun:
        self.check()
        return DeviceRun(self, call, operands, wait, state)


def _checked(settings: Settings) -> dict[str, Any]:
    for name in settings.keys() - {*_CHOICES, "tune"}:
        raise ValueError(
            f"The opencl provider has no option {name!r}. It runs on the queue's own device, "
            f"and its options are {', '.join(map(repr, _CHOICES))} and 'tune'."
        )
    return {
        name: choice(name, value, _CHOICES[name]) if name in _CHOICES else value
        for name, value in settings.items()
    }
