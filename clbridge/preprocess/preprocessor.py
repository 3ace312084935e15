"""``Preprocessor``: frames to a model's input, in one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of
from clbridge.opencl import queues
from clbridge.opencl.layout import Layout, check_disjoint, check_kernel_access
from clbridge.opencl.results import result
from clbridge.opencl.tensor import Tensor, dependencies, record
from clbridge.opencl.wrapping import Source, as_tensor
from clbridge.preprocess.launch import Launch
from clbridge.preprocess.macros import sources_of
from clbridge.preprocess.sources import locate
from clbridge.preprocess.spec import PreprocessSpec, tensor_shape

Frame: TypeAlias = Source | Sequence[Source]

MAX_PLANS = 64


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
        cpu = info.cpu_shaped(kernels)
        self._launch = functools.lru_cache(MAX_PLANS)(lambda fmt: Launch(info, spec, fmt, cpu))
        self._context = info.context_handle

    def __call__(
        self,
        source: Frame,
        fmt: FrameFormat,
        *,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Enqueue the kernel, and return the model's input, a batch of one. It does not block.

        The result is ``out`` if that is given, and otherwise new memory that the caller owns.
        The source must stay unchanged until the result's events are done.
        """
        if not isinstance(fmt, FrameFormat):
            raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
        queue = self._queue
        try:
            parts = [as_tensor(queue, source, "source")]
            layouts = tuple(part._layout for part in parts)
            places = _places(fmt, layouts, self._context)
            launch = self._launch(fmt)
            shape = tensor_shape(self._spec, 1, launch.tensor_size)
            tensor = result(queue, out, "out", shape, self._dtype)
            if out is not None:
                _check_apart(fmt, layouts, tensor._layout, self._context)
            operands = [*parts, tensor]
            wait = dependencies(queue, operands, wait_for)
            frame: list[Any] = []
            for part, offset, pitch in places:
                frame += parts[part].base_data, offset, pitch
            event = launch(queue, tensor.base_data, tensor.offset, frame, wait)
            record(queue, event, wait, operands)
        except cl.Error as error:
            raise queues.driver_error("pre-processing", error) from error
        return tensor


@functools.lru_cache(maxsize=256)
def _places(
    fmt: FrameFormat, layouts: tuple[Layout, ...], context: int
) -> list[tuple[int, int, int]]:
    """(part, offset, pitch) for each of the kernel's three sources."""
    planes = locate(fmt, layouts, context, "source")
    for plane in planes:
        check_kernel_access("source", plane, write=False)
    sources = sources_of(pixels_of(fmt))
    return [
        (s.plane * (len(layouts) > 1), planes[s.plane].offset + s.at, planes[s.plane].strides[0])
        for s in (sources + sources[-1:] * 2)[:3]
    ]


@functools.lru_cache(maxsize=256)
def _check_apart(fmt: FrameFormat, layouts: tuple[Layout, ...], out: Layout, context: int) -> None:
    for plane in locate(fmt, layouts, context, "source"):
        check_disjoint({"out": out}, {"source": plane})
