"""The tensors that kernels write: new memory, or the caller's ``out`` once it is checked."""

from __future__ import annotations

import functools
from typing import Any

import pyopencl as cl

from clbridge.opencl.layout import DType, Layout, Shape, check_fits, check_kernel_access
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor, empty
from clbridge.opencl.wrapping import as_tensor


def result(queue: cl.CommandQueue, out: Any, label: str, shape: Shape, dtype: DType) -> Tensor:
    if out is None:
        return empty(queue, shape, dtype)
    tensor = as_tensor(queue, out, label, shape, dtype)
    check_result(label, tensor._layout, shape, dtype, info_of(queue).context_handle)
    return tensor


@functools.lru_cache(maxsize=256)
def check_result(label: str, layout: Layout, shape: Shape, dtype: DType, context: int) -> None:
    check_fits(label, layout, context)
    if (layout.dtype, layout.shape) != (dtype, shape):
        kind = TypeError if layout.dtype != dtype else ValueError
        raise kind(
            f"{label} must be {dtype}{list(shape)}, got {layout.dtype}{list(layout.shape)}. "
            "Pass that, or let the call allocate its result."
        )
    if not layout.dense:
        raise ValueError(
            f"{label} must be contiguous and aligned to its elements, but has strides "
            f"{layout.strides} at offset {layout.offset}. Pass whole items of a batch."
        )
    check_kernel_access(label, layout, write=True)
