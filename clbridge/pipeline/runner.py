"""Taking frames through pre-processing, the model and a task, in the memory that costs least."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import pyopencl as cl

from clbridge.frames.format import MAX_SIDE, FrameFormat
from clbridge.frames.tensor_format import tensor_shape
from clbridge.opencl import queues
from clbridge.opencl.recording import Recordings
from clbridge.opencl.tensor import Tensor
from clbridge.pipeline.frame import Frame, Outputs
from clbridge.pipeline.tasks.base import Raw, Task
from clbridge.pipeline.tiling import Tiler, result_size
from clbridge.plans.planes import by_part
from clbridge.postprocess.detections import Detections
from clbridge.preprocess.preprocessor import Preprocessor
from clbridge.session import Session, note_replay, queue_of


@dataclasses.dataclass
class _Memory:
    """The tensors of one run. They are kept because new memory costs page faults on a CPU."""

    x: Tensor
    outputs: Outputs | None = None


class Runner:
    """The work of a ``Pipeline``, for frames that each bring their own spec."""

    def __init__(self, session: Session, task: Task, tiler: Tiler | None = None) -> None:
        self._session, self._task, self._tiler = session, task, tiler
        self._queue, (self._input,) = queue_of(session), session.inputs
        self._preprocessor = functools.lru_cache(16)(
            functools.partial(Preprocessor, self._queue, kernels=task.kernels)
        )
        self._recordings = Recordings(self._queue)
        #: Whether the model is only kernels, so that a whole frame can be replayed.
        self._on_device = session.provider == "opencl"
        #: That of the latest picture.
        self.result_format: FrameFormat | None = None
        self._idle: list[_Memory] = []
        # The shape of any other output may depend on the data.
        known = set(self._input.shape or ()) - {None}
        self._steady = [
            y.name
            for y in session.outputs
            if y.shape is not None and all(isinstance(n, int) or n in known for n in y.shape)
        ]

    def run(self, frame: Frame, out: Any = None, wait_for: queues.WaitFor = None) -> Any:
        def work() -> tuple[Outputs, Any]:
            parts = _parts(self._step_by_step(frame, out, wait_for))
            return parts, (frame.result_format, self._session.transfers)

        try:
            wait_for = queues.foreign_events(self._queue, wait_for)
            if self._tiler:
                return self._in_tiles(self._tiler, frame, out, wait_for)
            if not self._on_device or self._task.reads_values:
                return self._step_by_step(frame, out, wait_for)
            parts, (frame.result_format, transfers), replayed = self._recordings.run(
                work,
                ("frame", frame.fmt, frame.spec),
                by_part("source", frame.source) | _slots(out),
                wait_for,
            )
        except cl.Error as error:
            raise queues.driver_error("running the pipeline", error) from error
        if replayed:
            note_replay(self._session, transfers)
            self.result_format = frame.result_format
        return self._task.assemble(parts, out)

    def _step_by_step(self, frame: Frame, out: Any, wait_for: queues.WaitFor) -> Any:
        memory = self._prepare(frame, wait_for)
        raw = isinstance(self._task, Raw)
        if raw and self._task.tensor and not isinstance(out, Mapping | None):
            out = {self._task.tensor: out}
        outputs = self._session.run(frame.x, out=out if raw else memory.outputs)
        if self._on_device:
            self._on_device = all(t.route == "device" for t in self._session.transfers)
        result = self._finish(outputs, frame, out)
        # A recording has scratch memory instead.
        if not self._on_device or self._task.reads_values:
            memory.outputs = None if raw else {name: outputs[name] for name in self._steady}
            self._idle.append(memory)
        return result

    def _prepare(self, frame: Frame, wait_for: queues.WaitFor) -> _Memory:
        shape = tensor_shape(frame.spec, 1, frame.geometry.tensor_size)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = None
        if memory is None or memory.x.shape != shape:
            memory = _Memory(self._session.empty(self._input.name, shape))
        preprocess = self._preprocessor(frame.spec)
        frame.x = preprocess(frame.source, frame.fmt, out=memory.x, wait_for=wait_for)
        self._task.begin(frame, wait_for)
        return memory

    def _finish(self, outputs: Outputs, frame: Frame, out: Any) -> Any:
        task, outputs = self._task, self._task.chosen(outputs)
        if task.reads_values or self._tiler or isinstance(task, Raw):
            result = task.finish(outputs, frame, out)
            self.result_format = frame.result_format
            return result
        operands = {f"output {name}": y for name, y in outputs.items()} | {"alpha": frame.alpha}
        parts, frame.result_format, _ = self._recordings.run(
            lambda: (_parts(task.finish(outputs, frame, out)), frame.result_format),
            ("result", frame.fmt, frame.spec),
            operands | _slots(out),
            None,
        )
        self.result_format = frame.result_format
        return task.assemble(parts, out)

    def _in_tiles(self, tiler: Tiler, frame: Frame, out: Any, wait_for: queues.WaitFor) -> Any:
        if max(size := result_size(tiler, frame.fmt)) > MAX_SIDE:
            side = "wide" if size[0] > MAX_SIDE else "tall"
            raise ValueError(
                f"The result would be {size[0]:,}x{size[1]:,} pixels, which is too {side}: a frame "
                f"has at most {MAX_SIDE:,} a side. Cut the picture into parts."
            )
        self._task.begin(frame, wait_for)
        y = tiler(frame.source, frame.fmt, wait_for=wait_for)
        if self._task.reads_values:  # A small copy of the frame does for the checks.
            frame.x = self._preprocessor(frame.spec)(frame.source, frame.fmt)
        return self._finish({self._session.outputs[0].name: y}, frame, out)

    def stream(self, frames: Iterable[Frame], depth: int = 2) -> Generator[Any, None, None]:
        """Each frame's source has been read before the next frame is asked for."""
        # On a CPU, a model that is only kernels has no transfers to hide, and no cores to spare.
        replays = self._on_device and not self._task.observer.checks
        if self._tiler or (replays and queues.info_of(self._queue).cpu):
            return self._one_by_one(frames, depth)
        return self._overlapped(frames, depth)

    def _one_by_one(self, frames: Iterable[Frame], depth: int) -> Generator[Any, None, None]:
        pending: collections.deque[Any] = collections.deque()
        try:
            for frame in frames:
                pending.append(self.run(frame))
                events = [event for x in _parts(pending[-1]).values() for event in x.events]
                if len(pending) == depth:
                    yield pending.popleft()
                for event in events:
                    event.wait()
        except Exception:
            yield from pending
            raise
        yield from pending

    def _overlapped(self, frames: Iterable[Frame], depth: int) -> Generator[Any, None, None]:
        pending: collections.deque[tuple[Frame, _Memory | None]] = collections.deque()

        def inputs() -> Iterator[Tensor]:
            for frame in frames:
                pending.append(
                    (frame, None if frame.source is None else self._prepare(frame, None))
                )
                reading = [*frame.x.events, *(() if frame.alpha is None else frame.alpha.events)]
                yield frame.x
                for event in reading:
                    event.wait()

        with contextlib.closing(self._session.stream(inputs(), depth=depth, copy=False)) as results:
            for outputs in results:
                frame, memory = pending.popleft()
                result = self._finish(outputs, frame, None)
                if memory:
                    self._idle.append(memory)
                yield result


def _parts(result: Any) -> dict[str, Any]:
    """The tensors of a result, or the memory that the caller has given for one."""
    if isinstance(result, Detections):
        return {name: x for name, x in vars(result).items() if x is not None}
    if isinstance(result, tuple | list):
        return {str(index): x for index, x in enumerate(result)}
    return dict(result) if isinstance(result, Mapping) else {"": result}


def _slots(out: Any) -> dict[str, Any]:
    return {} if out is None else {f"out {name}".strip(): x for name, x in _parts(out).items()}
