"""``Pipeline``: from a frame to its result in one call."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from pyopencl.array import Array

from clbridge.errors import integer
from clbridge.frames.format import FrameFormat
from clbridge.frames.tensor_format import free_size, tensor_shape
from clbridge.model.signature import admits
from clbridge.opencl import queues
from clbridge.pipeline import tasks
from clbridge.pipeline.frame import Frame
from clbridge.pipeline.runner import Runner
from clbridge.pipeline.tasks.base import Observer
from clbridge.preprocess.preprocessor import FrameSource
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.session import Session, origin_of


class Pipeline:
    """Takes a frame through pre-processing, a model and post-processing, on any provider.

    It keeps the tensors between those steps in the memory that costs least. What you leave open,
    such as a detector's head, is guessed from the model and its first results. Several threads may
    share one pipeline.

    Args:
        session: A model with one input, which takes one picture.
        spec: How a frame becomes that input.
        task: What to make of the outputs. ``"classify"`` gives the scores and indices of ``topk``,
            ``"detect"`` gives ``Detections``, ``"segment"`` gives each pixel's class at the frame's
            size, ``"image"`` gives a frame, and ``"raw"`` gives the model's outputs by name.
        **options: The options of the function behind the task, which is ``topk``, ``detect``,
            ``binary_mask`` or ``Tiler``. The image task also has ``tile``, ``output_format`` and
            ``output_range``. For any task, ``tensor`` names the only output to use.

    Raises:
        TypeError: The task has no such option.
        ValueError: The spec does not fit the model.

    Example:
        >>> pipeline = cb.Pipeline(session, spec, task="detect", head="yolov8", score=0.3)
    """

    def __init__(
        self,
        session: Session,
        spec: PreprocessSpec,
        task: Literal["classify", "detect", "segment", "image", "raw"] = "raw",
        **options: Any,
    ) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"session must be a Session, got {type(session).__name__}")
        if not isinstance(spec, PreprocessSpec):
            raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
        reading = tasks.create(tasks.Model.of(session), task, options, Observer())
        tiler = reading.tiler(spec)
        if tiler is None:
            _check_input(session, spec)
        self._session, self._task = session, reading
        self._spec, self._runner = spec, Runner(session, reading, tiler)

    @property
    def result_format(self) -> FrameFormat | None:
        """The format and size of the image task's latest result, or None if there is none."""
        return self._runner.result_format

    def __call__(
        self,
        source: FrameSource,
        fmt: FrameFormat,
        *,
        out: Any = None,
        wait_for: queues.WaitFor = None,
    ) -> Any:
        """Take one frame to its result.

        On ONNX Runtime's providers, the call blocks until the model has run. On ``"opencl"``, it
        blocks only in the first calls, or if the model needs the host. Do not modify the source
        until the result's events are complete.

        Args:
            source: The frame: a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
            fmt: The frame's format.
            out: The result of an earlier call, or other memory of that form, to be overwritten.
            wait_for: Events to wait for first.

        Returns:
            The task's result, on the device. Without ``out``, it is in new memory, which the caller
            owns.

        Example:
            >>> boxes = pipeline(buffer, fmt).get()[0]["xyxy"]
        """
        return self._runner.run(self._frame(source, fmt), out, wait_for)

    def stream(
        self, sources: Iterable[FrameSource], fmt: FrameFormat, *, depth: int = 2
    ) -> Generator[Any, None, None]:
        """Take a sequence of frames to their results, and overlap the model with the other steps.

        You may reuse a source's memory as soon as the next source is asked for. If a frame causes
        an error, the results of the earlier frames are yielded before it is raised.

        Args:
            sources: An iterable of frames, in any form that a call accepts.
            fmt: The format of all the frames.
            depth: The largest number of frames that have been taken but whose results have not
                been yielded. With 1, nothing overlaps.

        Returns:
            A generator that yields each frame's result, in order. Each step may block until that
            frame's model has run. The results are in new memory, which the caller owns.

        Example:
            >>> counts = [found.count.get()[0] for found in pipeline.stream(camera, fmt)]
        """
        if isinstance(sources, Array) or not isinstance(sources, Iterable):
            raise TypeError(
                f"sources must be an iterable of frames, got {type(sources).__name__}. For one "
                "frame, call the pipeline itself."
            )
        self._frame(sources, fmt)
        frames = (self._frame(source, fmt) for source in sources)
        return self._runner.stream(frames, integer("depth", depth, 1))

    def compile(
        self,
        path: str | os.PathLike[str],
        fmt: FrameFormat,
        *,
        stages: bool = False,
        labels: Sequence[str] = (),
    ) -> list[Path]:
        """Write C that does what this pipeline does, on any GPU and with no Python.

        The model is read again from its source, and keeps the session's ``dims`` and precision.
        The call blocks. It replaces the files of an earlier call, but no others.

        Args:
            path: A folder, followed by the name that the model is to have in C.
            fmt: Its pixel format is fixed. Its size, matrix, range and orientation are defaults,
                which each frame may override.
            stages: Whether to leave the model out, and write the kernels on either side of it.
            labels: The names of the classes, for ``clb_label``.

        Returns:
            The paths of the header, the source, the weights, and the runtime's two files.

        Raises:
            BridgeError: The model needs the host, and ``stages`` is False.
            ValueError: A guess is still open. Run a typical frame first, or state the option.

        Example:
            >>> files = pipeline.compile("out/detector", fmt)
        """
        # These import onnx, which is slow.
        from clbridge.native.network import Network
        from clbridge.native.steps import FramePort
        from clbridge.pipeline import compiling

        self._frame(self, fmt)
        if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
            raise TypeError("labels must be a list with a string for each class")
        session = self._session
        half = (
            session.provider == "opencl" and session.provider_options.get("precision") == "float16"
        )
        network = Network(*origin_of(session), half=half)
        source = FramePort("frame", "input", fmt, frozenset({"size", "matrix", "range"}))
        pictures = compiling.Pictures(session.inputs[0].name, self._spec, source, self._task)
        return compiling.compile_to_c(
            path, network, pictures, lambda: labels, stages=bool(stages), force=False
        )[0]

    def _frame(self, source: Any, fmt: FrameFormat) -> Frame:
        if not isinstance(fmt, FrameFormat):
            raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
        if source is None:
            raise TypeError("source must be a Tensor, a pyopencl Array or a cl.Buffer, got None")
        return Frame(source, fmt, self._spec, self._spec.geometry(fmt))


def _check_input(session: Session, spec: PreprocessSpec) -> None:
    if len(session.inputs) != 1:
        raise ValueError(
            f"A pipeline feeds one input, but this is {session!r}. Use a Preprocessor, and pass "
            "all the inputs to session.run."
        )
    (info,), shape = session.inputs, tensor_shape(spec, 1, (spec.width, spec.height))
    if info.dtype != spec.dtype or not (free_size(spec) or admits(info.shape, shape)):
        raise ValueError(
            f"The spec makes {spec.dtype}{list(shape)}, but the model takes {info}. Use "
            "PreprocessSpec.from_model(session) to get the model's size, layout and dtype. A "
            "pipeline needs a model that takes a batch of 1."
        )
