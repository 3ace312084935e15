"""``Session``: an ONNX model that takes and gives OpenCL memory."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from typing import Any, TypeAlias

import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from clbridge.bridge import loading, streaming
from clbridge.bridge.engine import Flight, HostEngine
from clbridge.bridge.operands import Operands
from clbridge.bridge.plan import Setting
from clbridge.bridge.routes import RouteChoice, Transfer
from clbridge.bridge.shapes import OutputShapes
from clbridge.bridge.signature import TensorInfo
from clbridge.bridge.state import State
from clbridge.errors import BridgeError, choice, integer
from clbridge.hardware.providers import ProviderChoice
from clbridge.opencl import queues
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source

Inputs: TypeAlias = Source | NDArray[Any] | Mapping[str, Source | NDArray[Any]]
Outputs: TypeAlias = Source | Mapping[str, Source]


class Session:
    """An ONNX model that runs on the memory of ``queue``'s context.

    ``model`` is a path, bytes or a ``ModelProto``. ``provider="auto"`` is the best one on the
    queue's own device. A named one goes there too, and runs or raises; it never becomes the CPU.
    ``cpu_fallback=False`` refuses a model that a GPU's provider cannot run whole. ``route`` forces
    one way for memory to reach the host. ``dims`` fixes free dimensions by name. ``options`` is an
    ``onnxruntime.SessionOptions``, to which the session adds its own settings. Several threads may
    run one session at once.

    >>> session = cb.Session(queue, "model.onnx", dims={"batch": 1})
    >>> scores = session.run(buffer)["scores"]
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        model: loading.ModelSource,
        *,
        provider: ProviderChoice = "auto",
        route: RouteChoice = "auto",
        options: Any = None,
        dims: Mapping[str, int] | None = None,
        cpu_fallback: bool = True,
    ) -> None:
        info = queues.info_of(queue)
        route = choice("route", route, ("auto", "mapped", "staged", "svm"))
        if route == "svm" and not info.svm:
            raise BridgeError(
                f"{info.device.name.strip()} has no shared virtual memory. Use route='auto'."
            )
        self._model = loading.load(model, provider, options, dims, info.device, cpu_fallback)
        setting = Setting(queue, self._model, OutputShapes(self._model), route)
        self._operands = Operands(setting)
        self._engine = HostEngine(setting, self._operands.check)

    def __del__(self) -> None:
        if "_model" in vars(self):
            with self._model.lock:  # Closing a session is a call into its provider too.
                vars(self).clear()

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, shape and dtype of each input. Weights that are listed as inputs are not."""
        return tuple(self._model.signature.inputs.values())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The name, shape and dtype of each output."""
        return tuple(self._model.signature.outputs.values())

    @property
    def provider(self) -> str:
        """The provider that really runs, such as ``"cpu"`` or ``"directml"``."""
        return self._model.provider.name

    @property
    def provider_options(self) -> dict[str, str]:
        """The options that the provider was given, with any ``device_id`` that was matched."""
        return dict(self._model.settings)

    @property
    def provider_reason(self) -> str:
        """Why this provider runs, and on which device, in words."""
        return self._model.reason

    @property
    def cpu_nodes(self) -> tuple[loading.Node, ...] | None:
        """The ``name`` and ``op_type`` of each node that the provider left to the CPU provider.

        None if ``options`` turned ONNX Runtime's record of that off.
        """
        return self._model.cpu_nodes

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """How each input, then each output, travelled in the last run to finish."""
        return self._engine.transfers

    def state(
        self, links: Mapping[str, str], initial: Mapping[str, NDArray[Any] | Tensor] | None = None
    ) -> State:
        """Make the state of one sequence, for ``run`` and ``stream`` to carry forward.

        ``links`` maps each state input to the output that feeds it in the next run. Those stay in
        the provider's memory, and are neither passed nor returned. They start from a copy of
        ``initial``, or from zeros. A run in which the model fails leaves them as they were.

        >>> state = session.state({"h0": "hn"})
        >>> y = session.run(x, state=state)["y"]
        """
        return State(self._model, links, initial)

    def run(
        self,
        inputs: Inputs,
        *,
        out: Outputs | None = None,
        wait_for: queues.WaitFor = None,
        state: State | None = None,
    ) -> dict[str, Tensor]:
        """Run the model, and return all its outputs by name.

        The call waits for ``wait_for``, its operands' events and the queue's earlier work, and
        blocks until the model is done. Uploads may still be in flight: the results carry their
        events. An output that is named in ``out`` is written there; any other gets new memory,
        which the caller owns. If the run fails, the contents of ``out`` are undefined.

        >>> session.run({"image": x}, out={"scores": buffer})
        """
        try:
            if queues.held:
                queues.release_finished()
            if state is None:
                key, operands, wait = self._operands.gather(inputs, out, wait_for)
            else:
                key, operands, wait = self._operands.gather_with(
                    inputs, out, wait_for, state, False
                )
            return self._engine.run(key, operands, wait, state._carry if state else None)
        except cl.Error as error:
            raise queues.driver_error("running the model", error) from error

    def stream(
        self,
        frames: Iterable[Inputs],
        *,
        depth: int = 2,
        copy: bool = True,
        state: State | None = None,
    ) -> Generator[dict[str, Tensor], None, None]:
        """Run the model on each item of ``frames``, and yield the outputs in order.

        The model has a thread of its own, so the source's kernels, the transfers and the loop's
        body overlap it. At most ``depth`` frames are taken and not yet yielded. Each is copied to
        the host before the next is asked for, so the source may reuse its memory; ``copy=False``
        promises that it leaves a frame alone until its result, and lets it be mapped in place.

        An error is raised at its own frame, after the earlier results. Closing or dropping the
        stream stops the thread and unmaps everything. The caller owns the results.

        >>> for outputs in session.stream(preprocess(buffer, fmt) for buffer in camera): ...
        """
        depth = integer("depth", depth, 1)
        if isinstance(frames, Mapping | Array) or not isinstance(frames, Iterable):
            raise TypeError(
                f"frames must be an iterable with the inputs of each run, got "
                f"{type(frames).__name__}. For one frame, use run()."
            )
        if state is not None:
            self._operands.links_of(state)

        def plan(inputs: Inputs) -> Flight:
            queues.release_finished()
            call = self._operands.gather_with(inputs, None, None, state, bool(copy))
            return self._engine.flight(*call, state._carry if state else None)

        return streaming.stream(plan, iter(frames), depth)

    def __repr__(self) -> str:
        signature = self._model.signature
        return (
            f"<clbridge.Session on {self.provider}: "
            f"{signature.listing('input')} -> {signature.listing('output')}>"
        )
