"""Turning the caller's memory into tensors, without a copy."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray
from pyopencl.array import Array

from clbridge.errors import integer
from clbridge.opencl import dlpack, queues
from clbridge.opencl.storage import Memory, describe
from clbridge.opencl.tensor import Tensor, assemble, view_of
from clbridge.plans.layout import (
    IMMUTABLE,
    DType,
    Shape,
    address_of,
    bytes_at,
    check_fits,
    dense_strides,
    extent,
)

Source: TypeAlias = Array | cl.MemoryObjectHolder | cl.SVMPointer

_BYTE = np.dtype(np.uint8)
#: A kept queue keeps its context alive, so only this many are.
_KEPT_QUEUES = 16


def wrap(
    queue: cl.CommandQueue,
    source: Source | NDArray[Any],
    shape: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
    fine_grained: bool | None = None,
) -> Tensor:
    """View existing OpenCL memory as a ``Tensor``. Nothing is copied, and the call does not block.

    Args:
        queue: The queue that the tensor uses. It must be in the same context as the memory.
        source: A buffer, a sub-buffer, a pooled buffer, a pyopencl array or shared virtual memory
            (SVM). For a raw ``cl_mem`` handle, pass ``cl.Buffer.from_int_ptr(handle)``.
        shape: The tensor's shape. By default, an array keeps its shape, and other memory becomes
            one axis that covers all of it.
        dtype: The element type. By default, an array keeps its dtype, and other memory is uint8.
        offset: The position of the first element, in bytes. For an array, it is counted from the
            array's first element.
        strides: The step along each axis in bytes, which may be negative. By default, the tensor is
            contiguous in C order, or keeps the strides of an array that it views unchanged.
        fine_grained: Whether SVM is fine-grained, which OpenCL cannot report. With ``True``,
            clbridge uses the memory without mapping it.

    Returns:
        A tensor that shares the memory of ``source`` and keeps it alive. If ``source`` is an array,
        the tensor shares its events too.

    Raises:
        ValueError: The view extends outside ``source``, or the memory is in another context.

    Example:
        >>> tensor = cb.wrap(queue, buffer, (1, 3, 224, 224), "float32")
    """
    base = as_tensor(queue, source, "source")
    offset = integer("offset", offset, 0)
    dtype = base.dtype if dtype is None else _numeric(dtype)
    shape = None if shape is None else _lengths(shape)
    if strides is not None:
        given = strides if isinstance(strides, Iterable) else [strides]
        strides = tuple(integer("a stride", stride) for stride in given)
        if shape is None or len(strides) != len(shape):
            raise ValueError(f"strides {strides} need a shape with as many axes, got {shape}")
    elif not offset and dtype == base.dtype and shape in (None, base.shape):
        shape, strides = base.shape, base.strides
    elif not base.flags.c_contiguous:
        raise ValueError(
            f"source is not contiguous (its strides are {base.strides}), so another shape, dtype "
            "or offset would be ambiguous. Pass strides too, or wrap source.copy()."
        )
    if shape is None:
        length, spare = divmod(base.nbytes - offset, dtype.itemsize)
        if spare or length < 0:
            raise ValueError(
                f"source has {base.nbytes} bytes, and the part from offset {offset} on is not a "
                f"whole number of {dtype} elements. Pass a shape."
            )
        shape = (length,)

    if base.base_data is None and 0 not in shape:
        raise ValueError(f"source is empty, so it cannot hold {dtype}{list(shape)}")
    storage = base._storage
    if fine_grained is not None:
        if not storage.svm:
            raise ValueError("fine_grained is only for SVM, but source is a buffer. Leave it out.")
        storage = describe(base.base_data, fine_grained=fine_grained)
    tensor = assemble(
        queue, base.base_data, shape, dtype, base.offset + offset, strides, base.events, storage
    )
    tensor._lease = base._lease
    check_fits("source", tensor._layout, queues.info_of(queue).context_handle)
    if tensor.nbytes and (
        tensor._layout.start < base._layout.start or tensor._layout.stop > base._layout.stop
    ):
        raise ValueError(
            f"{dtype}{list(shape)} at offset {offset} reaches outside source, an array of "
            f"{base.nbytes} bytes. To reach its whole buffer, wrap source.base_data."
        )
    if base.queue is not queue:
        queues.foreign_events(queue, base.events)
    return tensor


def _lengths(shape: Any) -> Shape:
    if isinstance(shape, str | type | np.dtype):
        raise TypeError(
            f"shape is {shape!r}, which looks like a dtype. The shape comes before the dtype, so "
            "swap them, or pass dtype= by name."
        )
    lengths = shape if isinstance(shape, Iterable) else [shape]
    return tuple(integer("a length in shape", length, 0) for length in lengths)


def _numeric(dtype: DTypeLike) -> DType:
    resolved = np.dtype(dtype)
    if (
        resolved.kind in "OSUTMm"
        or resolved.subdtype
        or not resolved.isnative
        or not resolved.itemsize
    ):
        raise TypeError(f"dtype must be numeric and in native byte order, got {resolved}")
    return resolved


def is_memory(source: object) -> bool:
    """Whether ``source`` is a plain buffer or SVM, with no shape or dtype of its own."""
    return isinstance(source, Memory) and not (
        isinstance(source, cl.SVM) and isinstance(source.mem, np.ndarray)
    )


def exports_opencl(source: Any) -> bool:
    """Whether ``source`` gives OpenCL memory by DLPack."""
    return hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == dlpack.OPENCL


def as_tensor(
    queue: cl.CommandQueue,
    source: Any,
    label: str,
    shape: Shape | None = None,
    dtype: DType = _BYTE,
) -> Tensor:
    """View an operand as a tensor. ``shape`` and ``dtype`` apply only to plain memory.

    The result's bounds are not checked yet.
    """
    if isinstance(source, Tensor):
        return source
    if type(source) is cl.Buffer:
        return assemble(queue, source, (describe(source).size,) if shape is None else shape, dtype)
    if isinstance(source, Array):
        return view_of(queue, source, label)
    if is_memory(source):
        if isinstance(source, cl.Image | cl.Pipe):
            raise TypeError(
                f"{label} is a {type(source).__name__}, whose bytes cannot be addressed. "
                "Copy it to a buffer with cl.enqueue_copy."
            )
        return assemble(queue, source, (source.size,) if shape is None else shape, dtype)
    array = source.mem if isinstance(source, cl.SVM) else source
    if isinstance(array, np.ndarray):
        allocation = svm_behind(array) or (source if array is not source else None)
        if allocation is not None:
            offset = address_of(array) - allocation.svm_ptr
            return assemble(queue, allocation, array.shape, array.dtype, offset, array.strides)
    if exports_opencl(source):
        return from_dlpack(queue, source)
    cure = ""
    if isinstance(source, int):
        cure = " For a cl_mem handle, pass cl.Buffer.from_int_ptr(handle)."
    elif isinstance(source, float | list):
        cure = " Convert plain numbers to a NumPy array of the right dtype first."
    elif hasattr(source, "__dlpack__"):
        cure = " For host memory, use clbridge.from_dlpack(queue, array)."
    raise TypeError(
        f"{label} must be a Tensor, a pyopencl Array, a cl.Buffer or SVM, "
        f"got {type(source).__name__}.{cure}"
    )


def svm_behind(array: object) -> cl.SVMPointer | None:
    """The SVM allocation behind an array from ``cl.svm_empty`` or a similar function."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, cl.SVMPointer) else None


def from_dlpack(queue: cl.CommandQueue, obj: Any) -> Tensor:
    """View another library's tensor as a ``Tensor``, through DLPack.

    The call blocks only if the other library's export does. Host memory becomes a ``USE_HOST_PTR``
    buffer. A CPU driver uses that memory directly, but a GPU driver may cache it, so make any later
    changes through ``Tensor.map``.

    Args:
        queue: The queue that the tensor uses.
        obj: An object with a ``__dlpack__`` method, such as a NumPy array or a PyTorch tensor, or a
            DLPack capsule. Its memory must be on the host or in the queue's context.

    Returns:
        A tensor that shares the memory of ``obj`` and keeps it alive.

    Raises:
        ValueError: The memory is on a device that OpenCL cannot share, such as a CUDA device.

    Example:
        >>> tensor = cb.from_dlpack(queue, numpy.zeros((480, 640, 3), "uint8"))
    """
    info = queues.info_of(queue)
    if isinstance(obj, Array):  # Without DLPack, its events are kept and nothing blocks.
        return wrap(queue, obj)
    imported = dlpack.consume(obj)
    shape, dtype = imported.shape, imported.dtype
    if 0 in shape:
        return assemble(queue, None, shape, dtype)
    strides = imported.strides or dense_strides(shape, dtype.itemsize)
    buffer: Any
    try:
        if imported.on_host:
            start, stop = extent(0, shape, strides, dtype.itemsize)
            host = bytes_at(imported.data + imported.offset + start, stop - start, imported)
            access = IMMUTABLE if imported.read_only else cl.mem_flags.READ_WRITE
            buffer = cl.Buffer(info.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
            offset = -start
        else:
            buffer, offset = cl.Buffer.from_int_ptr(imported.data), imported.offset
        tensor = assemble(queue, buffer, shape, dtype, offset, strides)
        check_fits("The DLPack tensor", tensor._layout, info.context_handle)
    except cl.Error as error:
        raise queues.driver_error("importing a DLPack tensor", error) from error
    tensor._lease = queues.Lease(queue, imported)
    return tensor


def queue_for(array: Any) -> cl.CommandQueue:
    """Get a queue in the OpenCL context of another library's array.

    A session on that queue can use the array without a copy. Unless it is the array's own queue,
    it is not ordered with the other library's work. So let that library finish before clbridge
    reads its array, and let clbridge finish before that library reads a result. An exchange by
    DLPack normally does both. The call blocks only if the other library's export does.

    Args:
        array: A pyopencl array, a buffer, an image, or any array that exports OpenCL memory through
            DLPack, such as one of pyclesperanto's.

    Returns:
        A pyopencl array's own queue. For anything else, it is an in-order queue that clbridge
        keeps, so all the arrays of a context get the same one.

    Raises:
        TypeError: ``array`` is not in OpenCL memory, or is SVM, which does not tell its context.

    Example:
        >>> session = cb.Session(cb.queue_for(buffer), "model.onnx")
    """
    if isinstance(array, Array) and array.queue is not None:
        return array.queue
    try:
        if isinstance(array, Array):
            return _kept_queue(array.context, 0)
        if isinstance(array, cl.MemoryObjectHolder):
            return _kept_queue(array.get_info(cl.mem_info.CONTEXT), 0)
        if exports_opencl(array) and (imported := dlpack.consume(array)).data:
            buffer: Any = cl.Buffer.from_int_ptr(imported.data)
            context = buffer.context
            # Some libraries number all the machine's devices, and not those of the context.
            index = array.__dlpack_device__()[1]
            return _kept_queue(context, index if 0 <= index < context.num_devices else 0)
    except cl.Error as error:
        raise queues.driver_error("making a queue for an array", error) from error
    raise TypeError(
        "queue_for needs a pyopencl Array, a cl.Buffer, or an array that exports OpenCL memory by "
        f"DLPack, but this {type(array).__name__} has no OpenCL buffer. For host memory, use "
        "clbridge.default_queue()."
    )


@functools.lru_cache(_KEPT_QUEUES)
def _kept_queue(context: cl.Context, index: int) -> cl.CommandQueue:
    queue = cl.CommandQueue(context, context.devices[index])
    queues.info_of(queue)  # This holds the context.
    return queue
