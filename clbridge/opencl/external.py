"""Importing another API's memory by its Windows handle, with ``cl_khr_external_memory_win32``.

pyopencl has none of these calls, so they go to the driver through ctypes.
"""

from __future__ import annotations

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    byref,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, cast

import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.opencl import drivers
from clbridge.opencl.memory import Wait

EXTENSION = "cl_khr_external_memory_win32"
_OPAQUE_WIN32 = 0x2061
# The places of two functions in an ICD's dispatch table.
_FIND_FUNCTION, _CREATE_WITH_PROPERTIES = 107, 146

_Find = CFUNCTYPE(c_void_p, c_void_p, c_char_p)
_Create = CFUNCTYPE(
    c_void_p, c_void_p, POINTER(c_uint64), c_uint64, c_size_t, c_void_p, POINTER(c_int32)
)
_Handles = POINTER(c_void_p)
_Enqueue = CFUNCTYPE(c_int32, c_void_p, c_uint32, _Handles, c_uint32, _Handles, _Handles)


def is_offered(device: cl.Device) -> bool:
    return EXTENSION in device.extensions.split()


class Importer:
    """The extension's functions, for one device."""

    def __init__(self, device: cl.Device) -> None:
        table = drivers.dispatch_table(device)
        self._create = _Create(table[_CREATE_WITH_PROPERTIES])
        self._functions = {}
        for verb in ("Acquire", "Release"):
            name = f"clEnqueue{verb}ExternalMemObjectsKHR"
            address = _Find(table[_FIND_FUNCTION])(device.platform.int_ptr, name.encode())
            if not address:
                raise BridgeError(f"The driver lists {EXTENSION}, but has no {name}.")
            self._functions[verb] = _Enqueue(address)

    def buffer(self, context: cl.Context, handle: int, nbytes: int) -> cl.Buffer:
        """Import memory, which must be acquired before use. The handle stays the caller's."""
        properties, status = (c_uint64 * 3)(_OPAQUE_WIN32, handle, 0), c_int32()
        flags = int(cl.mem_flags.READ_WRITE)
        found = self._create(context.int_ptr, properties, flags, nbytes, None, byref(status))
        _check("import a Direct3D 12 buffer", status.value)
        return cast(cl.Buffer, cl.Buffer.from_int_ptr(found, retain=False))

    def acquire(self, queue: cl.CommandQueue, buffer: cl.Buffer, wait: Wait) -> cl.Event:
        """Take the memory for OpenCL. The other API must have finished with it."""
        return self._enqueue("Acquire", queue, buffer, wait or [])

    def release(self, queue: cl.CommandQueue, buffer: cl.Buffer, wait: Wait) -> cl.Event:
        """Leave the memory to the other API, which may use it once the event is complete."""
        return self._enqueue("Release", queue, buffer, wait or [])

    def _enqueue(
        self, verb: str, queue: cl.CommandQueue, buffer: cl.Buffer, wait: list[cl.Event]
    ) -> cl.Event:
        events = (c_void_p * len(wait))(*(event.int_ptr for event in wait)) if wait else None
        memory, done = ctypes.pointer(c_void_p(buffer.int_ptr)), c_void_p()
        status = self._functions[verb](queue.int_ptr, 1, memory, len(wait), events, byref(done))
        _check(f"{verb.lower()} a Direct3D 12 buffer", status)
        return cl.Event.from_int_ptr(done.value or 0, retain=False)


def _check(action: str, status: int) -> None:
    if status:
        codes: Any = cl.status_code  # Its stub leaves out to_string.
        name = codes.to_string(status, "status %d")
        raise BridgeError(f"The OpenCL driver could not {action} ({name}).")
