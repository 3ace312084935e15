"""Lending a tensor's memory to the host by a map, or to another library by DLPack."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.errors import choice
from clbridge.opencl import dlpack, memory, queues
from clbridge.opencl.executor import dependencies
from clbridge.opencl.placed import PlacedArray, data_of
from clbridge.plans.layout import HOST_UNREADABLE, HOST_UNWRITABLE

_MAP_FLAGS = {"r": memory.READ, "w": memory.WRITE, "rw": memory.READ | memory.WRITE}


def mapped_view(tensor: PlacedArray, mode: str | None) -> Iterator[NDArray[Any]]:
    """Yield one view, and then unmap it."""
    queue, layout = tensor._checked(None)
    flags = layout.storage.flags
    allowed = "r" * (not flags & HOST_UNREADABLE) + "w" * (not flags & HOST_UNWRITABLE)
    access = allowed if mode is None else choice("mode", mode, _MAP_FLAGS)
    if not allowed or access not in allowed:
        raise ValueError(
            f"The buffer's HOST_* flags forbid mapping it with mode {access or 'rw'!r}. Use "
            "get() or copy(), or create the buffer without those flags."
        )
    if not layout.nbytes:
        yield np.empty(tensor.shape, tensor.dtype)
        return
    try:
        wait = dependencies(queue, [tensor])
        data, mapped, mapping = memory.map_range(
            queue,
            data_of(tensor),
            _MAP_FLAGS[access],
            layout.start,
            layout.stop - layout.start,
            wait,
        )
        mapped.wait()
    except cl.Error as error:
        raise queues.driver_error("mapping a tensor", error) from error
    try:
        view = np.ndarray(
            tensor.shape, tensor.dtype, data, tensor.offset - layout.start, tensor.strides
        )
        view.flags.writeable = "w" in access
        yield view
    finally:
        try:
            mapping.release(queue, None).wait()
        except cl.Error as error:
            raise queues.driver_error("unmapping a tensor", error) from error


def dlpack_device(tensor: PlacedArray) -> tuple[int, int]:
    info = queues.info_of(tensor._checked(None)[0])
    return dlpack.OPENCL, list(info.context.devices).index(info.device)


def capsule_of(
    given: PlacedArray,
    consumer: str,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """As ``Tensor.__dlpack__``. ``consumer`` is the name of the module that asks."""
    if stream not in (None, -1):
        raise ValueError(f"stream must be None, or -1 to skip the wait; got {stream!r}")
    dlpack.data_type(given.dtype)
    device = dlpack_device(given)
    if dl_device is not None and tuple(dl_device) != device:
        if dl_device[0] != dlpack.CPU or copy is False:
            raise BufferError(
                f"A tensor on DLPack device {device} cannot be shared with {tuple(dl_device)}. "
                "Ask for a copy on the CPU, or share the view that tensor.map() gives."
            )
        return dlpack.export_host(given.get(), max_version)

    # PyTorch crashes when it is given OpenCL memory, because it frees the capsule twice.
    if consumer.startswith("torch."):
        raise BufferError(
            "PyTorch cannot use OpenCL memory. Pass it tensor.get(), or the view that "
            "tensor.map() gives."
        )
    # pyclesperanto accepts four axes, and crashes when it frees the array.
    if consumer.startswith("pyclesperanto.") and given.ndim > 3:
        raise BufferError(
            f"pyclesperanto takes at most three axes, but the tensor is {list(given.shape)}. Pick "
            "one item and one channel, as in tensor[0, 0]."
        )
    uneven = any(stride % given.dtype.itemsize for stride in given.strides)
    if uneven and copy is False:
        raise BufferError(
            f"DLPack counts strides in elements, but the strides {given.strides} are not "
            "multiples of the element size. Export tensor.copy() instead."
        )
    tensor = given.copy() if copy or uneven else given
    queue, layout = tensor._checked(None)
    try:
        buffer = tensor.base_data
        if isinstance(buffer, cl.SVMPointer):
            buffer = buffer.as_buffer(queues.info_of(queue).context)
        if stream is None:
            queues.enqueue_marker(queue, dependencies(queue, [tensor])).wait()
    except cl.Error as error:
        raise queues.driver_error("exporting a tensor", error) from error
    handle = 0 if buffer is None else buffer.int_ptr
    return dlpack.export(
        (buffer, tensor), handle, device, layout, max_version, copied=tensor is not given
    )
