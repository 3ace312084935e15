"""DLPack's structures and capsules.

pydlpack cannot be used here. Its capsules hold only host buffers. Its deleters are ctypes
callbacks, which lose the consumer's exception when a rejected capsule is dropped, and cannot run
while Python shuts down. It would contribute only three small structures, which are not worth a
dependency. The deleter comes from NumPy instead: see ``export``.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.plans.layout import (
    IMMUTABLE,
    DType,
    Layout,
    Shape,
    array_at,
    extended_type,
    host_layout,
)

CPU, OPENCL = 1, 4
_HOST_DEVICES = (CPU, 3, 11)  # The last two are CUDA's and ROCm's pinned memory.
_READ_ONLY, _IS_COPIED = 1, 2

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
# The types that NumPy gets from ml_dtypes, as (code, bits).
_EXTENDED = {
    "bfloat16": (4, 16),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_NATIVE: dict[tuple[int, int], DType] = {
    (_KINDS[t.kind], t.itemsize * 8): t
    for t in map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", *"efdFD"])
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    # Setting argtypes on ctypes.pythonapi would affect other libraries, so this makes a prototype.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_valid = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_get_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_set_name = _capsule_function("PyCapsule_SetName", ctypes.c_int)
# A capsule borrows its name, so these must live as long as the module.
_FORMS: tuple[tuple[bytes, bytes, type[_Legacy | _Versioned]], ...] = (
    (b"dltensor_versioned", b"used_dltensor_versioned", _Versioned),
    (b"dltensor", b"used_dltensor", _Legacy),
)


def _open(capsule: object) -> tuple[_Legacy | _Versioned, bytes]:
    for name, used, structure in _FORMS:
        if _is_valid(capsule, name):
            return structure.from_address(_get_pointer(capsule, name)), used
    if type(capsule).__name__ == "PyCapsule":
        raise ValueError(
            "This capsule holds no DLPack tensor, or has already been consumed. Export the tensor "
            "again."
        )
    raise TypeError(
        f"obj must have __dlpack__ or be a DLPack capsule, got {type(capsule).__name__}. "
        "For OpenCL memory, use clbridge.wrap."
    )


def data_type(dtype: DType) -> tuple[int, int]:
    """DLPack's (code, bits)."""
    if dtype.name in _EXTENDED:
        return _EXTENDED[dtype.name]
    pair = _KINDS.get(dtype.kind, -1), dtype.itemsize * 8
    if pair not in _NATIVE or _NATIVE[pair] != dtype:
        raise BufferError(f"DLPack has no type for {dtype}. Export a view as another dtype.")
    return pair


def export(
    owner: object,
    data: int,
    device: tuple[int, int],
    layout: Layout,
    max_version: tuple[int, int] | None,
    *,
    copied: bool,
) -> Any:
    """A capsule for ``layout`` at ``data``, which holds ``owner`` until its deleter runs.

    NumPy makes the capsule for a stand-in array whose base is the owner, and the description is
    then corrected in place. So the deleter is C, and safe on any thread and at any time.
    """
    versioned = max_version is not None and max_version[0] >= 1
    read_only = layout.storage.flags & IMMUTABLE == IMMUTABLE
    if read_only and not versioned:
        raise BufferError(
            "The tensor is read-only, and the consumer asked for a DLPack version before 1.0, "
            "which cannot mark that. Export tensor.copy() instead."
        )
    size = layout.dtype.itemsize
    # An older NumPy leaves out contiguous strides, and pyclesperanto crashes without them.
    steps = (ctypes.c_int64 * len(layout.shape))(*(stride // size for stride in layout.strides))
    stand_in = array_at(
        4096, layout.shape, layout.strides, f"u{size}" if size < 16 else "c16", (owner, steps)
    )
    capsule = stand_in.__dlpack__(max_version=(1, 0) if versioned else None)
    managed, _ = _open(capsule)
    tensor = managed.tensor
    tensor.data, tensor.byte_offset = data, layout.offset if layout.nbytes else 0
    tensor.strides = steps
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = data_type(layout.dtype)
    if versioned:
        managed.flags = _READ_ONLY * read_only | _IS_COPIED * copied
    return capsule


def export_host(array: NDArray[Any], max_version: tuple[int, int] | None) -> Any:
    """Make a capsule that owns ``array``, which is a private copy on the host."""
    layout = host_layout(array)
    return export(array, layout.storage.origin, (CPU, 0), layout, max_version, copied=True)


class Imported:
    """A consumed capsule. Dropping it calls the producer's deleter."""

    def __init__(self, managed: _Legacy | _Versioned, dtype: DType) -> None:
        self._deleter, self._address = managed.deleter, ctypes.addressof(managed)
        tensor = managed.tensor
        self.dtype = dtype
        self.on_host = tensor.device_type != OPENCL
        self.read_only = isinstance(managed, _Versioned) and bool(managed.flags & _READ_ONLY)
        #: An address on the host, or else a cl_mem handle. It does not include the offset.
        self.data: int = tensor.data or 0
        self.offset: int = tensor.byte_offset
        self.shape: Shape = tuple(tensor.shape[: tensor.ndim])
        self.strides: Shape | None = None
        if tensor.strides:
            self.strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


def consume(source: Any) -> Imported:
    """Take over a capsule, or one from an object that has ``__dlpack__``."""
    capsule = source
    if hasattr(source, "__dlpack__"):
        try:
            try:
                capsule = source.__dlpack__(max_version=(1, 1))
            except TypeError:  # A producer from before DLPack 1.0.
                capsule = source.__dlpack__()
        except BufferError as error:
            raise ValueError(
                f"{type(source).__name__} refused to export itself: {error}"
            ) from error
    managed, used = _open(capsule)
    if isinstance(managed, _Versioned) and managed.major != 1:
        raise ValueError(
            f"The capsule is DLPack {managed.major}.x, but clbridge reads only 1.x. Pass the "
            "object itself, so that clbridge can ask it for version 1."
        )
    tensor = managed.tensor
    if tensor.device_type not in (*_HOST_DEVICES, OPENCL):
        raise ValueError(
            f"The tensor is on DLPack device type {tensor.device_type}, which OpenCL cannot "
            "share. Move it to the CPU first."
        )
    dtype = _numpy_type(tensor)
    _set_name(capsule, used)
    return Imported(managed, dtype)


def _numpy_type(tensor: _Tensor) -> DType:
    pair = tensor.code, tensor.bits
    if tensor.lanes == 1:
        if pair in _NATIVE:
            return _NATIVE[pair]
        for name, extended in _EXTENDED.items():
            if extended == pair:
                return extended_type(name, f"A {name} tensor")
    raise TypeError(
        f"DLPack type code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes has no "
        "NumPy dtype. Convert the tensor first."
    )
