"""``Session``: an ONNX model whose inputs and outputs are in OpenCL memory."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from clbridge.bridge.engine import BridgeEngine
from clbridge.bridge.routes import RouteChoice
from clbridge.errors import integer
from clbridge.hardware import providers
from clbridge.hardware.providers import ProviderChoice
from clbridge.model import streaming
from clbridge.model.calls import PLAIN, Calls
from clbridge.model.engine import Engine, Node, PendingRun, Transfer
from clbridge.model.signature import TensorInfo, admits, fixed
from clbridge.model.source import ModelSource
from clbridge.model.state import State, unpack
from clbridge.opencl import queues, tracing
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source

Input: TypeAlias = Source | NDArray[Any] | float
Inputs: TypeAlias = Input | Mapping[str, Input]
Outputs: TypeAlias = Source | Mapping[str, Source]


class Session:
    """An ONNX model whose inputs and outputs are in OpenCL memory.

    The constructor blocks while it loads the model. Several threads may run one session at once.

    Args:
        queue: The queue that the session works on. Inputs and outputs must be in its context.
        model: The path of an ONNX file, the file's bytes, or an ``onnx.ModelProto``. A model with
            external weights must be given as a path.
        provider: What runs the model. ``"auto"`` chooses the best installed provider of ONNX
            Runtime for the queue's device, or else the CPU. ``"opencl"`` runs the model as kernels
            on ``queue``, so that tensors stay on the device. Any other name, such as
            ``"directml"``, either starts or raises an error: the CPU never silently replaces it. To
            give a provider options, pass ``(name, options)``. The options of ``"opencl"`` are
            ``kernels``, ``precision``, ``matrix_unit`` and ``tune``.
        route: How tensors reach ONNX Runtime. ``"auto"`` chooses a route per tensor. ``"mapped"``
            maps each buffer, ``"staged"`` copies it through pinned memory, and ``"svm"`` requires
            shared virtual memory. ``"shared"`` has DirectML work in buffers that OpenCL uses too.
            It checks itself when the session starts.
        options: An ``onnxruntime.SessionOptions``. The session adds its own settings to this
            object.
        dims: Lengths for the model's free dimensions, by name, such as ``{"batch": 1}``.
        cpu_fallback: Whether nodes that the provider cannot run may run on the CPU. With ``False``,
            a model that has such nodes is an error.

    Raises:
        BridgeError: The provider is not installed or did not start, or the model did not load.

    Example:
        >>> session = cb.Session(queue, "model.onnx", dims={"batch": 1})
        >>> scores = session.run(buffer)["scores"]
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        model: ModelSource,
        *,
        provider: ProviderChoice = "auto",
        route: RouteChoice = "auto",
        options: Any = None,
        dims: Mapping[str, int] | None = None,
        cpu_fallback: bool = True,
    ) -> None:
        named, settings = providers.resolve(provider)
        self._engine: Engine
        if named is providers.OPENCL:
            from clbridge.compiler.engine import OpenCLEngine  # It imports onnx, which is slow.

            self._engine = OpenCLEngine(queue, model, settings, route, options, dims, cpu_fallback)
        else:
            self._engine = BridgeEngine(queue, model, provider, route, options, dims, cpu_fallback)
        self._queue, self._calls = queue, Calls(queue, self._engine)
        is_path = isinstance(model, str | os.PathLike)
        self._origin = Path(model).absolute() if is_path else model, dict(dims or {})  # type: ignore[arg-type]

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The model's inputs. Weights that the model also lists as inputs are left out."""
        return tuple(self._engine.info.signature.inputs.values())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The model's outputs."""
        return tuple(self._engine.info.signature.outputs.values())

    @property
    def provider(self) -> str:
        """The name of the provider that runs the model, such as ``"cpu"`` or ``"directml"``."""
        return self._engine.info.provider

    @property
    def provider_options(self) -> dict[str, str]:
        """The provider's options, including any ``device_id`` that clbridge chose."""
        return dict(self._engine.info.options)

    @property
    def provider_reason(self) -> str:
        """A message that says why this provider was chosen, and which device it uses."""
        return self._engine.info.reason

    @property
    def cpu_nodes(self) -> tuple[Node, ...] | None:
        """The nodes that run on the CPU because the provider cannot run them.

        It is None if ``options`` turned off ONNX Runtime's record of where nodes run.
        """
        return self._engine.info.cpu_nodes

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """What the last finished run copied: one record per input, then one per output.

        On the ``"opencl"`` provider, any other value that moved between the host and the device has
        a record too, after the inputs.
        """
        return self._engine.transfers

    def empty(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """Allocate an input or an output in the kind of memory that costs a run least.

        With ``route="shared"``, that is a buffer that DirectML uses in place. The call does not
        block.

        Args:
            name: The name of one of the model's inputs or outputs.
            shape: The tensor's shape. It may be left out if the model's is fixed.

        Returns:
            A contiguous tensor with undefined contents. The caller owns it, and it stays valid
            after the session is gone.

        Example:
            >>> x = session.empty("image")
            >>> outputs = session.run(preprocess(buffer, fmt, out=x))
        """
        signature = self._engine.info.signature
        info = signature.accepted.get(name) or signature.outputs.get(name)
        if info is None:
            raise ValueError(
                f"The model has no input or output {name!r}. Its inputs are "
                f"{signature.listing('input')}, and its outputs are {signature.listing('output')}."
            )
        if not isinstance(shape, Sequence | None):
            raise TypeError(f"shape must be a tuple of lengths, got {shape!r}")
        lengths = (
            fixed(info.shape) if shape is None else tuple(integer("A length", n, 0) for n in shape)
        )
        if lengths is None:
            raise ValueError(f"{name!r} is {info}, which is not a fixed shape. Pass its shape.")
        # An output's real shape may differ from the one that the model declares.
        if name in signature.accepted and not admits(info.shape, lengths):
            raise ValueError(f"The input {name!r} is {info}, so its shape cannot be {lengths}.")
        try:
            return self._engine.empty(lengths, info.dtype)
        except cl.Error as error:
            raise queues.driver_error("allocating a tensor", error) from error

    def state(
        self, links: Mapping[str, str], initial: Mapping[str, NDArray[Any] | Tensor] | None = None
    ) -> State:
        """Create the state of a recurrent model, for one sequence of runs.

        Pass the state to ``run`` or ``stream``. Each run then feeds the linked outputs to the next
        run's inputs, so you neither pass those inputs nor receive those outputs. The values stay in
        the provider's memory. If the model fails in a run, they are left unchanged.

        Args:
            links: Maps each state input to the output that feeds it in the next run.
            initial: The starting values, by input name, which are copied. An input that is left out
                starts as zeros, and must have a fixed shape.

        Returns:
            A ``State``, which works only with this session.

        Example:
            >>> state = session.state({"h0": "hn"})
            >>> y = session.run(x, state=state)["y"]
        """
        return State(self._engine, links, initial)

    def run(
        self,
        inputs: Inputs,
        *,
        out: Outputs | None = None,
        wait_for: queues.WaitFor = None,
        state: State | None = None,
        is_blocking: bool = True,
    ) -> dict[str, Tensor]:
        """Run the model once.

        The run starts after ``wait_for``, the events of its tensors and the queue's earlier work.
        By default, the call blocks until the model is done. Uploads of the outputs may still be
        running when it returns, but each output carries its event, so later calls wait for it.

        Args:
            inputs: A dict of the inputs by name, or just the value if the model has one input. A
                value is a tensor, a pyopencl array, a NumPy array, or a Python number for an input
                with one element. It may be a plain buffer if the input's shape is fixed. Nothing is
                cast or reshaped. A NumPy array may be reused as soon as the call returns.
            out: A dict of tensors or buffers to write outputs to, by name, or just one if the model
                has one output. If the run fails, their contents are undefined.
            wait_for: Events to wait for first.
            state: A recurrent state from ``Session.state``.
            is_blocking: With ``False``, the ``"opencl"`` provider returns as soon as its kernels
                are enqueued, unless a part of the model needs the host. If such a run fails, the
                error is raised by the session's next call that finds it finished, or by ``check``.
                Other providers always block.

        Returns:
            All the outputs, by name. Those that are not in ``out`` are in new memory, which the
            caller owns.

        Raises:
            ValueError: A name or a shape does not fit the model, or an output overlaps another
                tensor.
            TypeError: A dtype is not the one that the model declares.
            BridgeError: The model or the driver failed.

        Example:
            >>> session.run({"image": x}, out={"scores": buffer})
        """
        try:
            if queues.held:
                queues.release_finished()
            mode, values = PLAIN, None
            if state is not None:
                links, values = unpack(state, self._engine)
                mode = links, False, False
            call, operands, wait = self._calls.gather(inputs, out, wait_for, mode)
            return self._engine.run(call, operands, wait, values, is_blocking)
        except cl.Error as error:
            raise queues.driver_error("running the model", error) from error

    def check(self) -> None:
        """Wait for the queue, and raise the error of any run that did not block.

        Each error is raised once, and the session remains usable.

        Raises:
            BridgeError: Such a run had an index out of range, an integer division by zero, an
                impossible sequence length or an overflow in half precision.

        Example:
            >>> outputs = session.run(x, is_blocking=False)
            >>> session.check()
        """
        try:
            queues.enqueue_marker(self._queue).wait()
            self._engine.check()
        except cl.Error as error:
            raise queues.driver_error("waiting for the model", error) from error

    def stream(
        self,
        frames: Iterable[Inputs],
        *,
        depth: int = 2,
        copy: bool = True,
        state: State | None = None,
    ) -> Generator[dict[str, Tensor], None, None]:
        """Run the model on a sequence of inputs, and overlap it with the work around it.

        The model runs on its own thread while your thread prepares the next input and handles the
        previous result. If a frame causes an error, the results of the earlier frames are yielded
        before it is raised. Closing or dropping the generator stops the thread and unmaps all
        memory.

        Args:
            frames: An iterable with the inputs of each run, in any form that ``run`` accepts.
            depth: The largest number of frames that have been taken from ``frames`` but whose
                results have not been yielded. With 1, nothing overlaps.
            copy: Whether to copy each frame before asking for the next one, so that the source may
                reuse its memory. On the ``"opencl"`` provider, the copy stays on the device.
                ``False`` can avoid the copy, but you must then not modify a frame until its result
                is yielded.
            state: A recurrent state from ``Session.state``.

        Returns:
            A generator that yields a dict of outputs per frame, in order. Each step blocks until
            its frame's run is done. The outputs are in new memory, which the caller owns.

        Example:
            >>> for outputs in session.stream(preprocess(buffer, fmt) for buffer in camera):
            ...     found = cb.detect(outputs, "yolov8")
        """
        depth = integer("depth", depth, 1)
        if isinstance(frames, Mapping | Array) or not isinstance(frames, Iterable):
            raise TypeError(
                "frames must be an iterable that yields the inputs of each run, got "
                f"{type(frames).__name__}. For one frame, use run()."
            )
        unpack(state, self._engine)

        def start(inputs: Inputs) -> PendingRun:
            queues.release_finished()
            links, values = unpack(state, self._engine)
            mode = links, bool(copy), depth > 1
            return self._engine.start(*self._calls.gather(inputs, None, None, mode), values)

        return streaming.stream(start, iter(frames), depth, state)

    def __repr__(self) -> str:
        signature = self._engine.info.signature
        return (
            f"<clbridge.Session on {self.provider}: "
            f"{signature.listing('input')} -> {signature.listing('output')}>"
        )


def queue_of(session: Session) -> cl.CommandQueue:
    return session._queue


def raise_faults(session: Session) -> None:
    """As ``Session.check``, but it waits only for runs that can fail."""
    session._engine.check()


def note_replay(session: Session, transfers: tuple[Transfer, ...]) -> None:
    """Count a run that a pipeline has replayed without the session."""
    session._engine.transfers = transfers
    tracing.run(transfers)


def origin_of(session: Session) -> tuple[ModelSource, dict[str, int]]:
    """The model and the ``dims`` that the session was made from."""
    return session._origin


def metadata_of(session: Session) -> Mapping[str, str]:
    """The model's ``metadata_props``."""
    return session._engine.metadata()
