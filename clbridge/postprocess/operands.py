"""Checking the tensors that post-processing reads."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.opencl.layout import Layout, check_fits, check_kernel_access
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import as_tensor

FLOAT32, FLOAT16, INT32 = map(np.dtype, ("float32", "float16", "int32"))


def queue_of(x: Any, label: str) -> cl.CommandQueue:
    queue = getattr(x, "queue", None)
    if isinstance(x, dict):
        raise TypeError(f"{label} is a dict. Pick one output by name: {', '.join(map(repr, x))}.")
    if not isinstance(queue, cl.CommandQueue):
        raise TypeError(
            f"{label} must be a Tensor or a pyopencl Array with a queue, got {type(x).__name__}. "
            "Use clbridge.wrap for a buffer, or clbridge.from_dlpack for host memory."
        )
    return queue


def floats(queue: cl.CommandQueue, x: Any, label: str) -> Tensor:
    """``x`` as a float32 or float16 tensor that a kernel may read."""
    tensor = as_tensor(queue, x, label)
    _check_floats(label, tensor._layout, info_of(queue).context_handle)
    return tensor


@functools.lru_cache(maxsize=256)
def _check_floats(label: str, layout: Layout, context: int) -> None:
    if layout.dtype not in (FLOAT32, FLOAT16):
        raise TypeError(
            f"{label} must be float32 or float16, got {layout.dtype}. Convert it with astype()."
        )
    check_fits(label, layout, context)
    check_kernel_access(label, layout, write=False)
    if not layout.aligned:
        raise ValueError(
            f"{label} has an offset or strides that are not multiples of its "
            f"{layout.dtype.itemsize}-byte elements. Pass a packed copy()."
        )
