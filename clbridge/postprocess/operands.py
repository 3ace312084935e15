"""Checking the tensors that post-processing reads, and handing them to kernels as views."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.frames.geometry import Geometry
from clbridge.opencl.layout import (
    DType,
    Layout,
    Shape,
    check_disjoint,
    check_readable,
)
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor, assemble
from clbridge.opencl.wrapping import as_tensor

FLOAT32, FLOAT16, INT32 = map(np.dtype, ("float32", "float16", "int32"))
FLOATS = FLOAT32, FLOAT16
KINDS = (*FLOATS, INT32)  # As in lanes.cl.

#: One geometry for all images, or one for each.
Geometries: TypeAlias = Geometry | Sequence[Geometry] | None
#: A length that an axis must have, or a letter if any will do.
Pattern: TypeAlias = tuple[int | str, ...]

_ABSENT = np.array([0] * 7 + [-1], np.int64)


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


def readable(
    queue: cl.CommandQueue,
    x: Any,
    label: str,
    pattern: Pattern | None = None,
    dtypes: tuple[DType, ...] = FLOATS,
) -> Tensor:
    """``x`` as a tensor that a kernel may read, whose shape fits ``pattern``."""
    tensor = as_tensor(queue, x, label)
    check_input(label, tensor._layout, pattern, dtypes, info_of(queue).context_handle)
    return tensor


@functools.lru_cache(maxsize=256)
def check_input(
    label: str, layout: Layout, pattern: Pattern | None, dtypes: tuple[DType, ...], context: int
) -> None:
    if layout.dtype not in dtypes:
        raise TypeError(
            f"{label} must be {' or '.join(map(str, dtypes))}, got {layout.dtype}. "
            "Convert it with astype(), or give a bare buffer its dtype with clbridge.wrap."
        )
    if pattern is not None and (
        len(pattern) != len(layout.shape)
        or any(isinstance(p, int) and p != n for p, n in zip(pattern, layout.shape, strict=True))
    ):
        raise ValueError(
            f"{label} must have shape [{', '.join(map(str, pattern))}], got {list(layout.shape)}. "
            "Slice or transpose it, or add an axis with None: none of those copies."
        )
    if max(layout.shape, default=0) >= 2**31 - 1024:
        raise ValueError(f"{label} has shape {list(layout.shape)}, but an axis must be below 2**31")
    check_readable(label, layout, context)


def restrided(x: Tensor, shape: Shape, offset: int, strides: Shape) -> Tensor:
    """What slicing gives, in a tenth of the time."""
    assert x.queue is not None
    return assemble(
        x.queue, x.base_data, shape, x.dtype, x.offset + offset, strides, x.events, x._storage
    )


def permuted(x: Tensor, *axes: int) -> Tensor:
    return restrided(x, tuple(x.shape[a] for a in axes), 0, tuple(x.strides[a] for a in axes))


def view(tensor: Tensor | None) -> tuple[Any, NDArray[np.int64]]:
    """The arguments for a VIEW in views.cl."""
    return (None, _ABSENT) if tensor is None else (tensor.base_data, _vector(tensor._layout))


@functools.lru_cache(maxsize=256)
def _vector(layout: Layout) -> NDArray[np.int64]:
    unused = [0] * (6 - len(layout.strides))
    return np.array([layout.offset, *layout.strides, *unused, KINDS.index(layout.dtype)], np.int64)


def check_apart(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    check_layouts_apart(tuple([t._layout for t in outputs]), tuple([t._layout for t in inputs]))


@functools.lru_cache(maxsize=256)
def check_layouts_apart(outputs: tuple[Layout, ...], inputs: tuple[Layout, ...]) -> None:
    check_disjoint(
        {f"part {i} of out" if outputs[1:] else "out": layout for i, layout in enumerate(outputs)},
        {f"the input of shape {layout.shape}" + " " * i: layout for i, layout in enumerate(inputs)},
    )


def geometries(geometry: Any, batch: int) -> tuple[Geometry, ...]:
    """None, one for all images, or one for each."""
    found = (
        tuple(geometry)
        if isinstance(geometry, list | tuple)
        else ()
        if geometry is None
        else (geometry,)
    )
    if not all(isinstance(item, Geometry) for item in found):
        raise TypeError("geometry must come from spec.geometry(fmt), or be a list of such")
    if isinstance(geometry, list | tuple) and len(found) != batch:
        raise ValueError(f"geometry has {len(found)} items, but the batch has {batch} images")
    return found
