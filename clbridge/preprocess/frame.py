"""One frame of a call, checked, and ready to be a kernel's arguments."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pyopencl as cl

from clbridge.frames.format import FrameFormat, pixels_of, planes_of
from clbridge.opencl import memory
from clbridge.opencl.layout import Layout, check_disjoint, check_kernel_access
from clbridge.opencl.planes import locate
from clbridge.opencl.queues import after_queue, info_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source, as_tensor
from clbridge.preprocess.images import ImageFrame, image_frame
from clbridge.preprocess.macros import Macros, kernel_sources

FrameSource: TypeAlias = Source | Sequence[Source]
#: Enqueues a kernel, given the arguments for FRAME_PARAMETERS in frame_read.cl and a wait list.
Enqueue: TypeAlias = Callable[[list[Any], memory.Wait], cl.Event]


class Frame:
    def __init__(
        self, queue: cl.CommandQueue, source: Any, fmt: Any, label: str, cpu: bool
    ) -> None:
        if not isinstance(fmt, FrameFormat):
            raise TypeError(
                f"The format of {label} must be a FrameFormat, got {type(fmt).__name__}"
            )
        parts = source if type(source) in (tuple, list) else (source,)
        self._queue, self.fmt, self._label = queue, fmt, label
        self._image: ImageFrame | None = None
        self.tensors: list[Tensor] = []
        #: What the kernel must be told about the source, beyond its format.
        self.macros: Macros = ()
        for part in parts:
            if isinstance(part, cl.Image):
                self._image = image_frame(fmt, parts, info_of(queue).context, label)
                # A CPU emulates images so slowly that a copy to a buffer is well worth it.
                self.macros = () if cpu and self._image.plain else self._image.macros
                return
        self.tensors = [as_tensor(queue, part, label) for part in parts]
        self._layouts = tuple([tensor._layout for tensor in self.tensors])
        self.places = _places(fmt, self._layouts, info_of(queue).context_handle, label)

    def check_apart(self, out: Tensor) -> None:
        if self.tensors:
            context = info_of(self._queue).context_handle
            _check_apart(self.fmt, self._layouts, context, self._label, out._layout)

    def feed(self, enqueue: Enqueue, wait: memory.Wait) -> cl.Event:
        arguments: list[Any] = []
        if self._image is None:
            for part, offset, pitch in self.places:
                arguments += self.tensors[part].base_data, offset, pitch
        elif not self.macros:
            return self._feed_copy(self._image, enqueue, wait)
        else:
            planes, flipped = planes_of(self.fmt), self.fmt.bottom_up
            for source in kernel_sources(pixels_of(self.fmt)):
                image, top = self._image.planes[source.plane]
                arguments += image, top + flipped * (planes[source.plane].rows - 1), 1 - 2 * flipped
        return enqueue(arguments, wait)

    def _feed_copy(self, frame: ImageFrame, enqueue: Enqueue, wait: memory.Wait) -> cl.Event:
        queue, planes, arguments = self._queue, planes_of(self.fmt), []
        with contextlib.ExitStack() as stack:
            buffers = [
                stack.enter_context(
                    memory.scratch(queue, f"image plane {i}", plane.stop - plane.offset)
                )
                for i, plane in enumerate(planes)
            ]
            wait = after_queue(queue, wait or [])
            for buffer, plane, (image, top) in zip(buffers, planes, frame.planes, strict=True):
                region = plane.row_bytes // image.element_size, plane.rows
                where: Any = {"offset": 0, "origin": (0, top), "region": region}
                wait = [cl.enqueue_copy(queue, buffer, image, **where, wait_for=wait)]
            for source in kernel_sources(pixels_of(self.fmt)):
                plane, flipped = planes[source.plane], self.fmt.bottom_up
                start = source.at + flipped * (plane.rows - 1) * plane.pitch
                arguments += [
                    buffers[source.plane],
                    start,
                    -plane.pitch if flipped else plane.pitch,
                ]
            return enqueue(arguments, wait)


@functools.lru_cache(maxsize=256)
def _places(
    fmt: FrameFormat, layouts: tuple[Layout, ...], context: int, label: str
) -> list[tuple[int, int, int]]:
    """(part, offset, pitch) for each of the kernel's sources."""
    planes = locate(fmt, layouts, context, label)
    for plane in planes:
        check_kernel_access(label, plane, write=False)
    return [
        (s.plane * (len(layouts) > 1), planes[s.plane].offset + s.at, planes[s.plane].strides[0])
        for s in kernel_sources(pixels_of(fmt))
    ]


@functools.lru_cache(maxsize=256)
def _check_apart(
    fmt: FrameFormat, layouts: tuple[Layout, ...], context: int, label: str, out: Layout
) -> None:
    for plane in locate(fmt, layouts, context, label):
        check_disjoint({"out": out}, {label: plane})
