"""Making Direct3D 12 buffers that ONNX Runtime's DirectML provider takes for its own memory."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from clbridge.errors import BridgeError
from clbridge.hardware import com, from_dxgi
from clbridge.hardware.runtime import onnxruntime

_DEVICE = com.interface_id("189819f1-1db6-4b57-be54-1821339b85f7")
_RESOURCE = com.interface_id("696442be-a72e-4059-bc79-5b5c98040fad")
# These are indices in the method tables of ID3D12Device and ID3D12Resource.
_CREATE_COMMITTED_RESOURCE, _CREATE_SHARED_HANDLE, _MAP = 27, 31, 8
_FEATURE_LEVEL_11, _GENERIC_ALL, _OUT_OF_MEMORY = 0xB000, 0x10000000, 0x8007000E
_BUFFER, _ROW_MAJOR, _ALLOW_UNORDERED_ACCESS, _SHARED_HEAP, _COMMON_STATE = 1, 1, 4, 1, 0
# D3D12_HEAP_PROPERTIES: a custom heap of write-back pages in system memory, and a default heap.
_HOST_HEAP, _CARD_HEAP = (c_uint32 * 5)(4, 3, 1, 1, 1), (c_uint32 * 5)(1, 0, 0, 1, 1)

# A version of ONNX Runtime's C API, and indices in its OrtApi and OrtDmlApi.
_API_VERSION, _GET_PROVIDER_API, _RELEASE_STATUS = 24, 195, 93
_CREATE_ALLOCATION, _FREE_ALLOCATION = 2, 3


class _Description(ctypes.Structure):
    """D3D12_RESOURCE_DESC."""

    _fields_ = (
        ("dimension", c_uint32),
        ("alignment", c_uint64),
        ("width", c_uint64),
        ("height", c_uint32),
        ("depth", c_uint16),
        ("mip_levels", c_uint16),
        ("format", c_uint32),
        ("samples", c_uint32),
        ("quality", c_uint32),
        ("layout", c_uint32),
        ("flags", c_uint32),
    )


@functools.cache
def _library(name: str) -> Any:
    return ctypes.CDLL(name)


def _entry(table: Any, index: int, *parameters: Any) -> Any:
    """A function from a table of them. It returns a pointer."""
    return CFUNCTYPE(c_void_p, *parameters)(ctypes.cast(table, POINTER(c_void_p))[index])


class _RuntimeApi:
    """Python's module exports no C API, but the wheel has the same runtime as a DLL beside it."""

    def __init__(self) -> None:
        path = Path(onnxruntime().__file__).parent / "capi" / "onnxruntime.dll"
        try:
            get_base = _library(str(path)).OrtGetApiBase
        except OSError as error:
            raise BridgeError(f"ONNX Runtime's DLL did not load: {error}.") from error
        get_base.restype = c_void_p
        api, directml = _entry(get_base(), 0, c_uint32)(_API_VERSION), c_void_p()
        if not api:
            raise BridgeError(f"ONNX Runtime {onnxruntime().__version__} is older than 1.24.")
        self._release_status = _entry(api, _RELEASE_STATUS, c_void_p)
        get = _entry(api, _GET_PROVIDER_API, c_char_p, c_uint32, c_void_p)
        self._check(get(b"DML", _API_VERSION, byref(directml)))
        self._create = _entry(directml, _CREATE_ALLOCATION, c_void_p, c_void_p)
        self.free = _entry(directml, _FREE_ALLOCATION, c_void_p)

    def wrap(self, resource: c_void_p) -> int:
        allocation = c_void_p()
        self._check(self._create(resource, byref(allocation)))
        return allocation.value or 0

    def _check(self, status: int | None) -> None:
        if status:
            self._release_status(status)
            raise BridgeError("This build of ONNX Runtime takes no Direct3D 12 buffers.")


_runtime_api = functools.cache(_RuntimeApi)


def _check(action: str, status: int) -> None:
    if status < 0:
        code = status % 2**32
        cause = "it is out of memory" if code == _OUT_OF_MEMORY else f"error {code:08X}"
        raise BridgeError(f"Direct3D 12 could not {action}: {cause}.")


class _Reference:
    """One reference to a COM object, which is released with this."""

    def __init__(self) -> None:
        self.pointer = c_void_p()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.pointer and not finalizing():
            com.call(self.pointer, com.RELEASE)


class Device(_Reference):
    """The device of a DXGI adapter. Windows has one per process, so it is DirectML's too."""

    def __init__(self, number: int) -> None:
        super().__init__()
        create, again = _library("d3d12").D3D12CreateDevice, _Reference()
        with from_dxgi.opened(_library("dxgi"), number) as (adapter, self.luid):
            for device in (self, again):
                status = create(adapter, _FEATURE_LEVEL_11, _DEVICE, byref(device.pointer))
                _check(f"open adapter {number}", status)
        if self.pointer.value != again.pointer.value:  # As under Wine.
            raise BridgeError("This system gives DirectML a Direct3D 12 device of its own.")


class Resource(_Reference):
    """A buffer in host memory, which has an ``address``, or on the card, which has a ``handle``."""

    def __init__(self, device: Device, nbytes: int, *, on_host: bool) -> None:
        super().__init__()
        #: What ONNX Runtime binds as a pointer to DirectML's memory.
        self.allocation = 0
        self.address, self.handle, self._device = c_void_p(), c_void_p(), device
        heap, flags = (_HOST_HEAP, 0) if on_host else (_CARD_HEAP, _SHARED_HEAP)
        form = _Description(
            _BUFFER, 0, nbytes, 1, 1, 1, 0, 1, 0, _ROW_MAJOR, _ALLOW_UNORDERED_ACCESS
        )
        wanted = heap, flags, byref(form), _COMMON_STATE, None, _RESOURCE, byref(self.pointer)
        status = com.call(device.pointer, _CREATE_COMMITTED_RESOURCE, *wanted)
        _check(f"allocate {nbytes:,} bytes", status)
        self.allocation = _runtime_api().wrap(self.pointer)
        if on_host:
            _check("map a buffer", com.call(self.pointer, _MAP, 0, None, byref(self.address)))
        else:
            wanted_handle = self.pointer, None, _GENERIC_ALL, None, byref(self.handle)
            _check(
                "share a buffer", com.call(device.pointer, _CREATE_SHARED_HANDLE, *wanted_handle)
            )

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            if self.handle:
                _library("kernel32").CloseHandle(self.handle)
            if self.allocation:
                _runtime_api().free(self.allocation)
        super().__del__()
