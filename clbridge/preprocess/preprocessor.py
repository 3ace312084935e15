"""``Preprocessor``: frames to a model's input, in one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.frames.format import FrameFormat
from clbridge.opencl import queues
from clbridge.opencl.layout import check_disjoint, describe
from clbridge.opencl.results import result
from clbridge.opencl.tensor import Tensor, dependencies, record
from clbridge.opencl.wrapping import Source
from clbridge.preprocess.crops import CropLaunch, read_boxes
from clbridge.preprocess.frame import Frame, FrameSource
from clbridge.preprocess.launch import Launch
from clbridge.preprocess.spec import PreprocessSpec, tensor_shape

MAX_PLANS = 256


class Preprocessor:
    """Converts, resizes and normalises frames on ``queue``, as ``spec`` says.

    ``kernels`` forces the shape of kernel that is meant for a ``"cpu"`` or a ``"gpu"``. The first
    call with a new pixel format compiles a program. Several threads may share one instance.

    >>> preprocess = cb.Preprocessor(queue, cb.PreprocessSpec(640, 640, fit="letterbox"))
    >>> x = preprocess(buffer, cb.FrameFormat("bgr", 1920, 1080))
    """

    def __init__(
        self, queue: cl.CommandQueue, spec: PreprocessSpec, *, kernels: queues.Kernels = "auto"
    ) -> None:
        info = queues.info_of(queue)
        if not isinstance(spec, PreprocessSpec):
            raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
        self._queue, self._spec, self._dtype = queue, spec, np.dtype(spec.dtype)
        self._cpu = cpu = info.cpu_shaped(kernels)
        cached = functools.lru_cache(MAX_PLANS)
        self._launch = cached(functools.partial(Launch, info, spec, cpu))
        self._crop_launch = cached(functools.partial(CropLaunch, info, spec, cpu))
        #: Calls that have passed the checks. Each holds its format, so that the id stays its own.
        self._checked: dict[object, tuple[Launch, list[tuple[int, int, int]], object]] = {}

    def __call__(
        self,
        source: FrameSource | Sequence[FrameSource],
        fmt: FrameFormat | Sequence[FrameFormat],
        *,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Enqueue the kernel, and return the model's input, batch first. It does not block.

        ``source`` is a buffer, a tensor or a ``cl.Image``; or a tuple of them, one for each plane.
        With a list of formats, it is a list of frames, which become one batch. The result is
        ``out`` if that is given, and otherwise new memory that the caller owns. The source must
        stay unchanged until the result's events are done.
        """
        queue, key = self._queue, None
        try:
            if type(source) is cl.Buffer and type(out) is Tensor:
                # A steady loop. A model leaves the caches cold, and then every line here shows.
                key = describe(source), id(fmt), out._layout
                if known := self._checked.get(key):
                    wait = dependencies(queue, [out], wait_for)
                    planes = [item for _, *place in known[1] for item in (source, *place)]
                    event = known[0](queue, out.base_data, out.offset, planes, wait)
                    record(queue, event, wait, [out])
                    return out
            frames = self._frames(source, fmt)
            launches = [self._launch(frame.fmt, frame.macros) for frame in frames]
            sizes = {launch.tensor_size for launch in launches} or {
                (self._spec.width, self._spec.height)
            }
            if len(sizes) > 1:
                raise ValueError(
                    f"With pad_multiple these frames give different sizes, {sorted(sizes)}. "
                    "Leave pad_multiple out for a mixed batch."
                )
            shape = tensor_shape(self._spec, len(frames), sizes.pop())
            tensor = result(queue, out, "out", shape, self._dtype)
            operands = [tensor]
            for frame in frames:
                operands += frame.tensors
                if out is not None:
                    frame.check_apart(tensor)

            wait = after = dependencies(queue, operands, wait_for)
            offset = tensor.offset
            for frame, launch in zip(frames, launches, strict=True):
                after = [
                    frame.feed(functools.partial(launch, queue, tensor.base_data, offset), after)
                ]
                offset += tensor.nbytes // len(frames)
            if frames:
                record(queue, after[0], wait, operands)
            if key and not key[0].borrowed:
                if len(self._checked) >= MAX_PLANS:
                    self._checked.clear()
                self._checked[key] = launches[0], frames[0].places, fmt
        except cl.Error as error:
            raise queues.driver_error("pre-processing", error) from error
        return tensor

    def _frames(self, source: Any, fmt: Any) -> list[Frame]:
        if type(fmt) not in (list, tuple):
            return [Frame(self._queue, source, fmt, "source", self._cpu)]
        if type(source) not in (list, tuple) or len(source) != len(fmt):
            raise ValueError(
                f"There are {len(fmt)} formats, so source must be a list of as many frames"
            )
        return [
            Frame(self._queue, item, item_format, f"source[{index}]", self._cpu)
            for index, (item, item_format) in enumerate(zip(source, fmt, strict=True))
        ]

    def crops(
        self,
        source: FrameSource,
        fmt: FrameFormat,
        boxes: Source,
        *,
        count: Source | None = None,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Cut ``boxes`` out of one frame into a batch, in one launch. It does not block.

        ``boxes`` is ``[N, 4]`` on the device: corners in the frame's pixels. Each is widened to
        whole pixels, clipped to the frame, and treated as its ``roi`` would be. An empty box gives
        only padding, as do those from number ``count`` on, which is one int32 on the device.
        Ownership is as for a plain call.

        >>> faces = preprocess.crops(buffer, fmt, found.boxes, count=found.count)
        """
        queue, spec = self._queue, self._spec
        if spec.pad_multiple:
            raise ValueError("Crops all have the spec's size, so leave pad_multiple out")
        try:
            frame = Frame(queue, source, fmt, "source", self._cpu)
            read = read_boxes(queue, boxes, count)
            shape = tensor_shape(spec, read[0].shape[-2], (spec.width, spec.height))
            tensor = result(queue, out, "out", shape, self._dtype)
            if out is not None:
                frame.check_apart(tensor)
                check_disjoint(
                    {"out": tensor._layout}, {"boxes": read[0]._layout, "count": read[-1]._layout}
                )
            if tensor.size:
                launch = functools.partial(
                    self._crop_launch(fmt, frame.macros), queue, tensor, read
                )
                operands = [tensor, *frame.tensors, *read]
                wait = dependencies(queue, operands, wait_for)
                record(queue, frame.feed(launch, wait), wait, operands)
        except cl.Error as error:
            raise queues.driver_error("cropping", error) from error
        return tensor
