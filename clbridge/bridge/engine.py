"""The engine that runs a model with ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from clbridge.bridge import loading
from clbridge.bridge.binding import Binding
from clbridge.bridge.plan import Produced, TransferPlan
from clbridge.bridge.routes import RouteChoice, checked_route
from clbridge.bridge.shapes import OutputShapes
from clbridge.bridge.shared import starting as sharing
from clbridge.bridge.shared.pool import Pool
from clbridge.bridge.staging import Staging
from clbridge.bridge.state import StateValues
from clbridge.hardware.providers import ProviderChoice
from clbridge.model.engine import Call, Links, Transfer
from clbridge.model.source import ModelSource
from clbridge.opencl import tracing
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor, empty
from clbridge.opencl.tracing import INWARD, MODEL, OUTWARD
from clbridge.plans.layout import DType, Shape

_MAX_PLANS = 64


class _RunContext:
    """The resources of one run. Concurrent runs take one context each, and share nothing."""

    def __init__(self, queue: cl.CommandQueue, model: loading.RuntimeModel) -> None:
        self.binding = Binding(model)
        self.plans: dict[Call, TransferPlan] = {}
        self.staging = Staging(queue)


class BridgeEngine:
    """The ``Engine`` for ONNX Runtime's providers. It takes the arguments of ``Session``.

    The shared route's own check runs a model with the ``pool`` that it is checking.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        model: ModelSource,
        provider: ProviderChoice,
        route: RouteChoice,
        options: Any,
        dims: Mapping[str, int] | None,
        cpu_fallback: bool,
        pool: Pool | None = None,
    ) -> None:
        info = info_of(queue)
        self._route, self._pool = checked_route(info, route), pool
        if self._route == "shared":
            provider = sharing.checked_provider(info, provider)
        self._model = loading.load(
            model, provider, options, dims, info.device, cpu_fallback, share_cores=info.cpu
        )
        self._queue, self._shapes, self.info = queue, OutputShapes(self._model), self._model.info
        self.idle: list[_RunContext] = []
        self.transfers: tuple[Transfer, ...] = ()
        #: What a measurement calls the three steps of a run.
        self.stages = tracing.RUN_STAGES
        if self._route == "shared" and pool is None:
            own = self.info.provider, self.info.options

            def start(probe: bytes, pool: Pool) -> BridgeEngine:
                return BridgeEngine(queue, probe, own, route, None, None, False, pool)

            self._pool = sharing.open_pool(queue, info, self.info, start)

    def __del__(self) -> None:
        if "_model" in vars(self):
            with self._model.lock:  # Closing a session is a call into its provider too.
                vars(self).clear()

    def metadata(self) -> Mapping[str, str]:
        return dict(self._model.session.get_modelmeta().custom_metadata_map)

    def output_shapes(self, inputs: Mapping[str, Shape]) -> Mapping[str, Shape | None]:
        given = self._shapes.given(inputs)
        return {name: self._shapes.expected(name, given) for name in self.info.signature.outputs}

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        if self._pool:
            return self._pool.empty(shape, dtype)
        return empty(self._queue, shape, dtype, svm=self._route == "svm")

    def new_state(self, links: Links, initial: Mapping[str, NDArray[Any]]) -> StateValues:
        return StateValues(self._model, links, initial)

    def take(self, call: Call) -> tuple[_RunContext, TransferPlan]:
        """Return a free context and its plan for ``call``. The caller puts it back in ``idle``."""
        try:
            context = self.idle.pop()
        except IndexError:
            context = None
        context = context or _RunContext(self._queue, self._model)
        plan = context.plans.get(call)
        if plan is None or plan.epoch != self._shapes.epoch:
            try:
                plan = TransferPlan(
                    self._queue,
                    self._model,
                    self._shapes,
                    self._route,
                    self._pool,
                    context.binding,
                    context.staging,
                    call,
                )
            except BaseException:
                self.idle.append(context)
                raise
            if context.staging.outgrown:
                context.plans.clear()
                context.staging.outgrown = False
            elif len(context.plans) >= _MAX_PLANS:
                del context.plans[next(iter(context.plans))]
            context.plans[call] = plan
        return context, plan

    def run(
        self,
        call: Call,
        operands: list[Any],
        wait: list[cl.Event],
        state: StateValues | None,
        is_blocking: bool = True,
    ) -> dict[str, Tensor]:
        """ONNX Runtime needs the host, so this blocks whatever ``is_blocking`` says."""
        context, plan = self.take(call)
        try:
            if tracing.listeners:
                inward, model, outward = self.stages
                tracing.timed(inward, plan.send)(operands, wait)
                produced = tracing.timed(model, plan.infer)(state)
                results = tracing.timed(outward, plan.receive)(operands, wait, produced)
                if model is MODEL:
                    tracing.run(plan.transfers)
            else:
                plan.send(operands, wait)
                results = plan.receive(operands, wait, plan.infer(state))
            self.transfers = plan.transfers
            return results
        except BaseException:
            plan.abandon()
            raise
        finally:
            self.idle.append(context)

    def check(self) -> None:
        """Every run blocks, so each has raised its own error."""

    def start(
        self, call: Call, operands: list[Any], wait: list[cl.Event], state: StateValues | None
    ) -> BridgeRun:
        return BridgeRun(self, call, operands, wait, state)


class BridgeRun:
    """The ``PendingRun`` of a ``BridgeEngine``."""

    def __init__(
        self,
        engine: BridgeEngine,
        call: Call,
        operands: list[Any],
        wait: list[cl.Event],
        state: StateValues | None,
    ) -> None:
        self._engine, self._operands, self._wait, self._state = engine, operands, wait, state
        self._produced: Produced | None = None
        self._open = self._wanted = True
        self._context, self._plan = engine.take(call)

    def send(self) -> None:
        tracing.timed(INWARD, self._plan.send)(self._operands, self._wait)

    def infer(self) -> None:
        if self._wanted:
            self._produced = tracing.timed(MODEL, self._plan.infer)(self._state)

    def interrupt(self) -> None:
        self._wanted = False
        if self._open:
            self._context.binding.options.terminate = True

    def receive(self) -> dict[str, Tensor]:
        receive = tracing.timed(OUTWARD, self._plan.receive)
        results = receive(self._operands, self._wait, self._produced)
        self._engine.transfers = self._plan.transfers
        tracing.run(self._plan.transfers)
        self._close()
        return results

    def abandon(self) -> None:
        if self._open:
            self._plan.abandon()
            self._context.binding.options.terminate = False
            self._close()

    def _close(self) -> None:
        self._open, self._operands, self._produced, self._state = False, [], None, None
        self._engine.idle.append(self._context)
