"""A stand-in for a card whose OpenCL driver imports Direct3D 12 buffers.

DirectML and the OpenCL driver are real. Only the shared handle and the extension's three functions
are faked, at the level of their C interfaces. OpenCL gets separate memory: releasing copies it to
DirectML's and poisons it, and acquiring copies it back. So a missing or early turn gives wrong
values, and anything that cl_khr_external_memory forbids is one of the guard's faults.
"""

import ctypes
import types
from ctypes import CFUNCTYPE, POINTER, byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

from clbridge.hardware import com
from clbridge.opencl import drivers, external

# These are from cl_icd.h and cl_ext.h.
RELEASE_EVENT, READ, WRITE, FILL, FIND, CREATE = 44, 48, 49, 102, 107, 146
OPAQUE_WIN32, INVALID_PROPERTY, INVALID_OPERATION = 0x2061, -64, -59
# These are from d3d12.h.
COMMIT, SHARE, MAP, DEFAULT_HEAP, SHARED_FLAG = 27, 31, 8, 1, 1

_Handles = POINTER(c_void_p)
_Find = CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)
_Create = CFUNCTYPE(
    c_void_p, c_void_p, POINTER(c_uint64), c_uint64, c_size_t, c_void_p, POINTER(c_int32)
)
_Turn = CFUNCTYPE(c_int32, c_void_p, c_uint32, _Handles, c_uint32, _Handles, _Handles)
_EVENTS = c_uint32, _Handles, _Handles
_Move = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_uint32, c_size_t, c_size_t, c_void_p, *_EVENTS)
_Fill = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t, c_size_t, *_EVENTS)


class _Import:
    """While DirectML has it, the guard takes it for a buffer that is mapped for writing."""

    writes = pinned = True
    start = stop = 0

    def __init__(self, buffer, address, size):
        self.root = self.handle = buffer
        self.address, self.size = address, size


class Card:
    def __init__(self, monkeypatch, guard, device):
        self._guard, self._real, self._call = guard, drivers.dispatch_table(device), com.call
        self._exported, self._imports = {}, {}
        #: What a broken driver does: "refuse" to import, or "lose" what DirectML wrote.
        self.defect = None
        self._functions = {
            b"clEnqueueAcquireExternalMemObjectsKHR": _Turn(self._acquire),
            b"clEnqueueReleaseExternalMemObjectsKHR": _Turn(self._release),
        }
        self._entries = {FIND: _Find(self._find), CREATE: _Create(self._import)}
        table = {n: ctypes.cast(f, c_void_p).value for n, f in self._entries.items()}
        driver = types.SimpleNamespace(dispatch_table=lambda device: table)
        monkeypatch.setattr(external, "drivers", driver)
        monkeypatch.setattr(external, "is_offered", lambda device: True)
        monkeypatch.setattr(drivers, "shares_host_memory", lambda device: False)
        monkeypatch.setattr(com, "call", self._direct3d)

    def _check(self, holds, fault):
        if not holds:
            self._guard.faults.append(fault)
        return holds

    def _direct3d(self, interface, method, *arguments):
        if method == COMMIT:
            heap, flags, *rest = arguments
            self._check((heap[0], flags) == (DEFAULT_HEAP, SHARED_FLAG), "the heap is not shared")
            return self._call(interface, method, (c_uint32 * 5)(4, 3, 1, 1, 1), 0, *rest)
        if method != SHARE:
            return self._call(interface, method, *arguments)
        resource, *_, handle = arguments
        address, create = c_void_p(), ctypes.CDLL("kernel32").CreateEventW
        self._call(resource, MAP, 0, None, byref(address))
        handle._obj.value = create(None, 0, 0, None)  # A real handle, so that a leak shows.
        self._exported[handle._obj.value] = address.value
        return 0

    def open_handles(self):
        ask = ctypes.CDLL("kernel32").GetHandleInformation
        return [h for h in list(self._exported) if ask(c_void_p(h), byref(c_uint32()))]

    def _find(self, platform, name):
        return ctypes.cast(self._functions.get(name), c_void_p).value

    def _import(self, context, properties, flags, size, host, status):
        kind, handle, end = properties[:3]
        valid = (kind, end, host) == (OPAQUE_WIN32, 0, None) and handle in self.open_handles()
        if self.defect == "refuse" or not self._check(valid, "the properties are not valid"):
            status[0] = INVALID_PROPERTY
            return None
        buffer = _Create(self._real[CREATE])(context, None, flags, size, None, status)
        self._imports[buffer] = _Import(buffer, self._exported[handle], size)
        self._guard.open.add(self._imports[buffer])
        return buffer

    def _acquire(self, queue, count, buffers, *events):
        found = self._imports[buffers[0]]
        if not self._check(count == 1 and found in self._guard.open, "it was acquired twice"):
            return INVALID_OPERATION
        self._guard.open.discard(found)
        size = 4 if self.defect == "lose" else found.size
        return _Move(self._real[WRITE])(queue, found.root, 0, 0, size, found.address, *events)

    def _release(self, queue, count, buffers, waits, wait_list, done):
        found, read = self._imports[buffers[0]], c_void_p()
        if not self._check(count == 1 and found not in self._guard.open, "it was not acquired"):
            return INVALID_OPERATION
        self._guard.open.add(found)
        whole = 0, found.size
        status = _Move(self._real[READ])(
            queue, found.root, 0, *whole, found.address, waits, wait_list, byref(read)
        )
        status |= _Fill(self._real[FILL])(queue, found.root, b"\xa5", 1, *whole, 1, read, done)
        return status | CFUNCTYPE(c_int32, c_void_p)(self._real[RELEASE_EVENT])(read)
