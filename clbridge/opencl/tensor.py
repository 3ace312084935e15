"""``Tensor``: a pyopencl array that can be mapped, and exchanged through DLPack."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from clbridge.opencl import memory, queues, sharing, tracing
from clbridge.opencl.assigning import assign
from clbridge.opencl.binding import bound_copy
from clbridge.opencl.executor import dependencies, record, submit
from clbridge.opencl.placed import PlacedArray
from clbridge.opencl.placed import data_of as data_of
from clbridge.opencl.storage import Memory, describe
from clbridge.plans.layout import (
    HOST_UNREADABLE,
    IMMUTABLE,
    DType,
    Layout,
    Shape,
    Storage,
    dense_strides,
    foreign_context,
    layout_of,
    sliced,
)
from clbridge.plans.references import TensorRef


class Tensor(PlacedArray):
    """A ``pyopencl.array.Array`` that can also be mapped, and exchanged through DLPack.

    Create one with ``wrap`` or ``from_dlpack``. A tensor shares its memory with its source and its
    views, and keeps that memory alive. Unlike those of an ``Array``, its ``get()`` and ``copy()``
    work with any strides. ``get()`` blocks, and returns a NumPy copy.

    You can assign a tensor, a pyopencl array, a NumPy array or a number to any slice of a tensor.
    The value is broadcast and cast as in NumPy, and the copy is made on the device.

    Example:
        >>> tensor = cb.wrap(queue, buffer, (480, 640, 3), "uint8")
        >>> top_left = tensor[:240, :320].get()
        >>> tensor[::2, :, 0] = cb.normalize(tensor[1::2, :, 1]) * 100
    """

    def __getitem__(self, index: Any) -> Self:
        # Array.__getitem__ is slower than a kernel launch, and gives [4:2] two elements.
        parts = index if type(index) is tuple else (index,)
        try:
            key = tuple([_hashable(part) for part in parts])
        except TypeError:  # An array of indices, or a mistake.
            key = None
        if key is None or self.queue is None or self.allocator is not None:
            return super().__getitem__(index)  # type: ignore[no-any-return, no-untyped-call]
        view = with_layout(self.queue, self.base_data, sliced(self._layout, key), self.events)
        view._lease = self._lease
        return view  # type: ignore[return-value]

    def setitem(
        self,
        subscript: Any,
        value: Any,
        queue: cl.CommandQueue | None = None,
        wait_for: queues.WaitFor = None,
    ) -> None:
        # Array.__setitem__ ends up here. Array's own version needs equal, contiguous strides.
        if isinstance(subscript, Array):
            super().setitem(
                subscript, value, queue, queues.foreign_events(self._checked(queue)[0], wait_for)
            )
            return
        target = self[subscript]
        queue, _ = target._checked(queue)
        try:
            assign(queue, target, _assigned(queue, value, self.dtype), wait_for)
        except cl.Error as error:
            raise queues.driver_error("assigning to a tensor", error) from error

    @contextlib.contextmanager
    def map(self, mode: Literal["r", "w", "rw"] | None = None) -> Iterator[NDArray[Any]]:
        """Map the tensor's memory to the host for the length of a ``with`` block.

        Entering the block waits for the tensor's events and its queue's earlier work. Leaving it
        waits until the memory is unmapped. No kernel may use the buffer in between.

        Args:
            mode: Whether you will read (``"r"``), write (``"w"``) or do both (``"rw"``). The
                default is all that the buffer's flags allow. ``"r"`` gives a read-only view, and
                saves a discrete GPU from copying the data back.

        Yields:
            A NumPy view of the tensor's memory, which is valid only inside the block.

        Raises:
            ValueError: The buffer's ``HOST_*`` flags forbid this mode.

        Example:
            >>> with tensor.map() as view:
            ...     view[0] = 255
        """
        yield from sharing.mapped_view(self, mode)

    def copy(self, queue: Any = ...) -> Self:
        """Copy the tensor on the device. The call does not block.

        Args:
            queue: The queue that makes the copy, and that the copy then uses. The default is the
                tensor's own. With None, the tensor's queue makes the copy, and the copy has no
                queue.

        Returns:
            A contiguous tensor in C order, in new memory that the caller owns.

        Example:
            >>> packed = tensor[:, ::2].copy()
        """
        on, _ = self._checked(None if queue is ... else queue)
        try:
            result = empty(on, self.shape, self.dtype)
            copy_into(on, "The copy", result, self)
        except cl.Error as error:
            raise queues.driver_error("copying a tensor", error) from error
        return result.with_queue(None) if queue is None else result  # type: ignore[return-value]

    def _get(
        self, queue: cl.CommandQueue | None = None, ary: Any = None, async_: bool = False
    ) -> tuple[NDArray[Any], cl.Event]:
        # Array.get and get_async end up here. Array's own version refuses strides, offsets into
        # SVM and buffers that the host may not read, and ignores an out-of-order queue's work.
        queue, layout = self._checked(queue)
        if ary is None:
            ary = np.empty(self.shape, self.dtype)
        else:
            self._check_like(ary)
            if not ary.flags.c_contiguous:
                _, event = super()._get(queue, ary, async_)
                queues.hold(event, ary)
                return ary, event
        readable = layout.dense and not layout.storage.flags & HOST_UNREADABLE
        source = self if readable else self.copy(queue)
        try:
            wait = dependencies(queue, [source])
            if layout.nbytes:
                host = ary.reshape(-1).view(np.uint8)
                read = tracing.timed("get", memory.read)
                event = read(queue, host, data_of(source), source.offset, wait)
            else:
                event = queues.enqueue_marker(queue, wait)
            if async_:
                record(event, wait, [source])
                queue.flush()
            else:
                tracing.timed("get", event.wait, waiting=True)()
                queues.release_finished()
        except cl.Error as error:
            raise queues.driver_error("reading a tensor", error) from error
        return ary, event

    def set(
        self, ary: NDArray[Any], queue: cl.CommandQueue | None = None, async_: bool = False
    ) -> None:
        """Write ``ary`` to a contiguous tensor, after its events and its queue's earlier work."""
        queue, layout = self._checked(queue)
        if not layout.nbytes:
            self._check_like(ary)
            return
        if not (layout.dense and ary.flags.c_contiguous):
            super().set(ary, queue, async_)
            if self.events:
                queues.hold(self.events[-1], ary)
            return
        self._check_like(ary)
        try:
            wait = dependencies(queue, [self])
            event = tracing.timed("set", memory.write)(
                queue, data_of(self), self.offset, ary.reshape(-1).view(np.uint8), wait
            )
            if not async_:
                tracing.timed("set", event.wait, waiting=True)()
            record(event, wait, [self])
            queue.flush()
        except cl.Error as error:
            raise queues.driver_error("writing a tensor", error) from error

    def _check_like(self, ary: NDArray[Any]) -> None:
        if (ary.size, ary.dtype) != (self.size, self.dtype):
            raise TypeError(
                f"ary must be {self.dtype}{list(self.shape)}, got {ary.dtype}{list(ary.shape)}"
            )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        # NumPy would otherwise build an array of objects, one tensor for each element.
        raise TypeError(
            "A Tensor is in OpenCL memory, which NumPy cannot read directly. Use get() for a copy, "
            "or map() for a view."
        )

    def finish(self) -> None:
        """Block until the tensor's events are done."""
        super().finish()
        queues.release_finished()

    def __dlpack_device__(self) -> tuple[int, int]:
        """Tell a DLPack consumer which device holds the tensor.

        Returns:
            ``kDLOpenCL``, which is 4, and the index of the queue's device in its context.

        Example:
            >>> device_type, index = tensor.__dlpack_device__()
        """
        return sharing.dlpack_device(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the tensor through DLPack. Another library's ``from_dlpack`` calls this.

        Args:
            stream: With None, the call blocks until the tensor's contents are ready. With -1, it
                does not wait.
            max_version: The newest DLPack version that the consumer reads. From ``(1, 0)`` on, the
                capsule is versioned.
            dl_device: The device on which the consumer wants the data. Asking for the CPU,
                ``(1, 0)``, blocks and gives a copy on the host. Use ``map`` to avoid that copy.
            copy: ``True`` always copies, ``False`` never copies, and None copies only if it must.

        Returns:
            A capsule that holds the ``cl_mem`` handle and a byte offset. Unless it is a copy, it
            shares the tensor's memory. It keeps its memory alive until the consumer releases it.

        Raises:
            BufferError: The tensor cannot be exported in the way that was asked for.

        Example:
            >>> host = numpy.from_dlpack(tensor, device="cpu")
        """
        consumer = sys._getframe(1).f_globals.get("__name__", "")
        return sharing.capsule_of(self, consumer, stream, max_version, dl_device, copy)


def _hashable(part: Any) -> Any:
    if type(part) is slice:
        return tuple(
            [n if n is None else operator.index(n) for n in (part.start, part.stop, part.step)]
        )
    return part if part is None or part is Ellipsis else operator.index(part)


def _assigned(queue: cl.CommandQueue, value: Any, dtype: DType) -> Tensor:
    """View a value as a tensor. One that is on the host is cast to ``dtype`` and uploaded."""
    if isinstance(value, Array):
        return value if isinstance(value, Tensor) else view_of(queue, value, "The value")
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        raise TypeError(
            f"The value is another library's {type(value).__name__}. View it as a tensor first, "
            "with clbridge.from_dlpack(queue, value)."
        )
    host, info = np.asarray(value, dtype, "C"), queues.info_of(queue)
    info.profile.check_allocation(host.nbytes)
    data = memory.constant(info.context, host.reshape(-1).view(np.uint8)) if host.size else None
    return assemble(queue, data, host.shape, dtype)


def _refusing_read_only(method: Any) -> Any:
    @functools.wraps(method)
    def checked(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if self._storage.flags & IMMUTABLE == IMMUTABLE:
            raise ValueError(
                "The tensor is in read-only memory. Make a copy() of it, and change that."
            )
        return method(self, *arguments, **keywords)

    return checked


# A CPU driver would write to read-only host memory all the same, or crash trying.
for _name in (
    "fill",
    "set",
    "setitem",
    *(f"__i{op}__" for op in ["add", "sub", "mul", "truediv", "and", "or", "xor"]),
):
    if hasattr(Tensor, _name):
        setattr(Tensor, _name, _refusing_read_only(getattr(Tensor, _name)))


def assemble(
    queue: cl.CommandQueue,
    data: Memory | None,
    shape: Shape,
    dtype: DType,
    offset: int = 0,
    strides: Shape | None = None,
    events: list[cl.Event] | None = None,
    storage: Storage | None = None,
) -> Tensor:
    """Make a tensor from its parts, whose bounds are not checked."""
    storage = storage or describe(data, fine_grained=queues.info_of(queue).all_svm_is_fine)
    strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
    return with_layout(queue, data, layout_of(storage, offset, shape, strides, dtype), events)


def view_of(queue: cl.CommandQueue, array: Array, label: str) -> Tensor:
    """A tensor that shares a pyopencl array's memory and events."""
    if array.context != queues.info_of(queue).context:
        raise foreign_context(label)
    if array.queue is not queue:
        queues.foreign_events(queue, array.events)
    place = array.shape, array.dtype, array.offset, array.strides
    return assemble(queue, array.base_data, *place, array.events)


def with_layout(
    queue: cl.CommandQueue,
    data: Memory | None,
    layout: Layout,
    events: list[cl.Event] | None = None,
) -> Tensor:
    # The private fast path of Array's constructor takes a tenth of the time of its checks.
    tensor = Tensor.__new__(Tensor)
    Array.__init__(
        tensor,
        None,
        layout.shape,
        layout.dtype,
        "C",
        None,
        data,
        layout.offset,
        layout.strides,
        events,
        _fast=True,
        _size=layout.nbytes // layout.dtype.itemsize,
        _context=queues.info_of(queue).context,
    )
    tensor.queue, tensor._layout, tensor._storage = queue, layout, layout.storage
    return tensor


def empty(queue: cl.CommandQueue, shape: Shape, dtype: DType, *, svm: bool = False) -> Tensor:
    """A dense tensor in new memory."""
    info = queues.info_of(queue)
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return assemble(queue, None, shape, dtype)
    if not svm:
        return assemble(queue, memory.allocate(info, nbytes), shape, dtype)
    data = memory.allocate_svm(info, nbytes)
    storage = describe(data, fine_grained=memory.offers_fine_grained_svm(info))
    tensor = assemble(queue, data, shape, dtype, storage=storage)
    tensor._lease = queues.Lease(queue, data)  # clSVMFree does not wait for kernels.
    return tensor


def copy_into(queue: cl.CommandQueue, label: str, target: Tensor, source: Tensor) -> None:
    """Enqueue a copy between tensors of one shape. ``label`` names the target in errors."""
    refs = TensorRef(label, target._layout), TensorRef("The tensor", source._layout)
    slots = {label: target.base_data, "The tensor": source.base_data}
    info = queues.info_of(queue)
    submit("copy", queue, info, bound_copy(info, *refs), slots, [source, target])


#: Returns a tensor's layout. It is not a property, because that would add a public name to Tensor.
tensor_layout: Callable[[Tensor], Layout] = operator.attrgetter("_layout")
