"""Makes Wine's D3D12CreateDevice return one device per process, as Windows does per adapter.

The shared route relies on that. `.ci/windows` installs this file as `sitecustomize`, so that it
also covers child processes. CLBRIDGE_TEST_MANY_DEVICES=1 leaves Wine as it is.
"""

import ctypes
import os
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_int32, c_size_t, c_uint32, c_void_p

_Create = CFUNCTYPE(c_int32, c_void_p, c_int32, c_void_p, POINTER(c_void_p))
_WRITABLE_CODE = 0x40
_lock, _device = threading.Lock(), c_void_p()


def _ask_device_for(interface, result):
    table = ctypes.cast(_device, POINTER(POINTER(c_void_p)))[0]
    query = CFUNCTYPE(c_int32, c_void_p, c_void_p, POINTER(c_void_p))(table[0])
    return query(_device, interface, result)


@_Create
def _create(adapter, level, interface, result):
    with _lock:
        if _device and result:
            return _ask_device_for(interface, result)
        ctypes.memmove(_entry, _original, len(_original))
        status = _Create(_entry)(adapter, level, interface, result)
        ctypes.memmove(_entry, _jump, len(_jump))
        if result and status >= 0:
            _device.value = result[0]
            _ask_device_for(interface, ctypes.pointer(c_void_p()))  # This reference is kept.
        return status


if not os.environ.get("CLBRIDGE_TEST_MANY_DEVICES"):
    _entry = ctypes.cast(ctypes.CDLL("d3d12").D3D12CreateDevice, c_void_p).value
    # An indirect jump to the address that follows it.
    _jump = struct.pack("<HIQ", 0x25FF, 0, ctypes.cast(_create, c_void_p).value)
    _original = ctypes.string_at(_entry, len(_jump))
    ctypes.CDLL("kernel32").VirtualProtect(
        c_void_p(_entry), c_size_t(len(_jump)), _WRITABLE_CODE, ctypes.byref(c_uint32())
    )
    ctypes.memmove(_entry, _jump, len(_jump))
