"""Where a tensor's bytes lie: allocations, strides, bounds and overlap.

These records hold no reference to the memory that they describe, so caching them keeps nothing
alive. They are interned, which lets a hot path compare and hash them by identity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import require
from clbridge.symbolic import opaque

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

# OpenCL's cl_mem_flags.
KERNEL_UNREADABLE = 1 << 1  # WRITE_ONLY
KERNEL_UNWRITABLE = 1 << 2  # READ_ONLY
HOST_POINTER = 1 << 3  # USE_HOST_PTR
HOST_ALLOCATED = 1 << 4  # ALLOC_HOST_PTR
_HOST_WRITE_ONLY, _HOST_READ_ONLY, _HOST_NO_ACCESS = 1 << 7, 1 << 8, 1 << 9
HOST_UNREADABLE = _HOST_NO_ACCESS | _HOST_WRITE_ONLY
HOST_UNWRITABLE = _HOST_NO_ACCESS | _HOST_READ_ONLY
HOST_FORCED = 1 << 20  # FORCE_HOST_MEMORY_INTEL
IMMUTABLE = KERNEL_UNWRITABLE | _HOST_READ_ONLY

#: The bytes of the widest access that a GPU's work item can make.
WIDEST_ACCESS = 16

#: The address space of everything that has a host address: SVM, host pointers and NumPy arrays.
HOST_SPACE = 0
_NEW_SPACE = 1  # No buffer has this handle.


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """One allocation."""

    context: int  # The cl_context handle, or 0 where it cannot be queried.
    size: int
    flags: int
    space: int  # HOST_SPACE, or the number of the root buffer: see opencl/spaces.py.
    origin: int  # The position of the first byte in that space.
    svm: bool
    fine_grained: bool
    #: Whether the memory is freed or reissued as soon as Python drops it. OpenCL defers the
    #: release of an ordinary buffer until its commands are done.
    borrowed: bool
    sub_buffer: bool = False
    #: The Direct3D 12 device that can use this memory too, or 0.
    shared: int = 0


storage_of = functools.lru_cache(maxsize=1024)(Storage)
NO_STORAGE = Storage(0, 0, 0, HOST_SPACE, 0, False, False, False)


def extended_type(name: str, purpose: str) -> DType:
    """A type that NumPy lacks, such as bfloat16."""
    dtype: DType = np.dtype(getattr(require("ml_dtypes", purpose, "ml-dtypes"), name))
    return dtype


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


def bytes_at(address: int, size: int, owner: object = None) -> NDArray[np.uint8]:
    """A view of raw host memory, which keeps nothing but ``owner`` alive."""
    return array_at(address, (size,), None, "|u1", owner)


def array_at(
    address: int, shape: Shape, strides: Shape | None, typestr: str, owner: object = None
) -> NDArray[Any]:
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": typestr}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **interface}, owner=owner))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length or 1
    return tuple(reversed(strides))


def extent(offset: int, shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The first byte that a tensor touches, and the one after its last."""
    if 0 in shape:
        return 0, 0
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return offset + sum(r for r in reach if r < 0), offset + sum(
        r for r in reach if r > 0
    ) + itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """A tensor's place in its allocation. Offsets and strides are in bytes."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType
    nbytes: int
    start: int
    stop: int
    #: The largest power of two, up to ``WIDEST_ACCESS``, that divides the first element's address,
    #: both on the host and in a copy of the buffer that a GPU may keep.
    alignment: int
    #: Whether every element lies at a multiple of its size.
    aligned: bool
    #: Whether it is aligned and in C order with no gaps, as ONNX Runtime needs it.
    dense: bool


@functools.lru_cache(maxsize=1024)
def layout_of(storage: Storage, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Layout:
    offset, shape, strides = int(offset), tuple(map(int, shape)), tuple(map(int, strides))
    size = dtype.itemsize
    nbytes = math.prod(shape) * size
    steps = [
        (stride, packed)
        for length, stride, packed in zip(shape, strides, dense_strides(shape, size), strict=True)
        if length > 1
    ]
    aligned = math.gcd(storage.origin, offset, *(stride for stride, _ in steps)) % size == 0
    dense = nbytes == 0 or (aligned and all(stride == packed for stride, packed in steps))
    start, stop = extent(offset, shape, strides, size)
    alignment = math.gcd(storage.origin, offset, WIDEST_ACCESS)
    return Layout(
        storage, offset, shape, strides, dtype, nbytes, start, stop, alignment, aligned, dense
    )


@functools.lru_cache(maxsize=1024)
def sliced(layout: Layout, index: tuple[Any, ...]) -> Layout:
    """The layout of a view. In ``index`` a slice is (start, stop, step), which can be hashed."""
    # NumPy does the arithmetic, on an array that is never read.
    whole = array_at(4096, layout.shape, layout.strides, f"|V{layout.dtype.itemsize}")
    parts = tuple(slice(*part) if type(part) is tuple else part for part in index)
    view = whole[parts if Ellipsis in parts else (*parts, Ellipsis)]
    offset = layout.offset + (address_of(view) - 4096 if view.size else 0)
    return layout_of(layout.storage, offset, view.shape, view.strides, layout.dtype)


def dense_layout(storage: Storage, shape: Shape, dtype: DType) -> Layout:
    return layout_of(storage, 0, shape, dense_strides(shape, dtype.itemsize), dtype)


@opaque
def new_layout(
    shape: Shape,
    dtype: DType,
    flags: int = 0,
    *,
    svm: bool = False,
    fine_grained: bool = False,
    shared: int = 0,
) -> Layout:
    """The layout of a dense tensor whose memory is allocated later."""
    nbytes = math.prod(shape) * dtype.itemsize
    storage = storage_of(0, nbytes, flags, _NEW_SPACE, 0, svm, fine_grained, svm, False, shared)
    return dense_layout(storage, shape, dtype)


def host_layout(array: NDArray[Any]) -> Layout:
    start, stop = extent(0, array.shape, array.strides, array.itemsize)
    origin = address_of(array) + start
    storage = storage_of(0, stop - start, 0, HOST_SPACE, origin, False, False, True)
    return layout_of(storage, -start, array.shape, array.strides, array.dtype)


def foreign_context(label: str) -> ValueError:
    return ValueError(
        f"{label} belongs to another OpenCL context than the queue. Create it in queue.context, or "
        "use the queue that clbridge.queue_for gives for it."
    )


def check_fits(label: str, layout: Layout, context: int) -> None:
    """Raise unless the tensor belongs to ``context`` and lies inside its allocation."""
    storage = layout.storage
    if storage.context and storage.context != context:
        raise foreign_context(label)
    if layout.start < 0 or layout.stop > storage.size:
        problem = "starts before its buffer" if layout.start < 0 else "is too big for its buffer"
        raise ValueError(
            f"{label} {problem}: {layout.dtype}{list(layout.shape)} at offset {layout.offset} with "
            f"strides {layout.strides} needs bytes {layout.start} to {layout.stop}, but the buffer "
            f"has only {storage.size} bytes. Correct the shape, dtype, offset or strides (in "
            "bytes), or pass a larger buffer."
        )


def check_kernel_access(label: str, layout: Layout, *, write: bool) -> None:
    if layout.storage.flags & (KERNEL_UNWRITABLE if write else KERNEL_UNREADABLE):
        flag, verb = ("READ_ONLY", "write") if write else ("WRITE_ONLY", "read")
        raise ValueError(
            f"{label} is in a {flag} buffer, which a kernel may not {verb}. "
            "Create the buffer with mem_flags.READ_WRITE."
        )


def overlaps(a: Layout, b: Layout) -> bool:
    """Whether two tensors share a byte. Interleaved views of one buffer do not."""
    if a.storage.space != b.storage.space or not (a.nbytes and b.nbytes):
        return False
    shift = b.storage.origin - a.storage.origin
    if a.stop <= b.start + shift or b.stop + shift <= a.start:
        return False
    # NumPy solves this exactly from the addresses alone, so the arrays need no real memory.
    first, second = (
        array_at(4096 + t.storage.origin + t.offset, t.shape, t.strides, f"|V{t.dtype.itemsize}")
        for t in (a, b)
    )
    return bool(np.may_share_memory(first, second, max_work=100_000))  # type: ignore[arg-type]


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements may share a byte. They cannot if each stride spans all smaller axes."""
    reach = layout.dtype.itemsize
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and stride < reach:
            return layout.nbytes > 0
        reach += stride * (length - 1)
    return False


def check_disjoint(
    outputs: Iterable[tuple[str, Layout]], inputs: Iterable[tuple[str, Layout]]
) -> None:
    """Raise if an output shares memory with itself, an input or another output."""
    tensors = [(*output, True) for output in outputs] + [(*given, False) for given in inputs]
    tensors.sort(key=lambda t: (t[1].storage.space, t[1].storage.origin + t[1].start))
    # In the order of their addresses, a tensor can overlap only those that have not ended yet.
    unended: dict[bool, list[tuple[str, Layout]]] = {True: [], False: []}
    for label, layout, written in tensors:
        if written and overlaps_itself(layout):
            raise ValueError(
                f"{label} overlaps itself (shape {layout.shape}, strides {layout.strides}). Use "
                "strides that give every element its own bytes."
            )
        start = layout.storage.space, layout.storage.origin + layout.start
        for kind in (True, False) if written else (True,):
            unended[kind] = [
                (name, other)
                for name, other in unended[kind]
                if (other.storage.space, other.storage.origin + other.stop) > start
            ]
            for name, other in unended[kind]:
                if overlaps(layout, other):
                    culprit, victim = (label, name) if written else (name, label)
                    raise ValueError(
                        f"{culprit} overlaps {victim}. An output needs memory of its own, so pass "
                        "a separate buffer."
                    )
        unended[written].append((label, layout))
