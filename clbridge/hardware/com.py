"""Calling the methods of Windows' COM objects with ctypes."""

from __future__ import annotations

import ctypes
import uuid
from ctypes import c_int32, c_uint32, c_void_p
from typing import Any

QUERY_INTERFACE, RELEASE = 0, 2


def interface_id(text: str) -> bytes:
    return uuid.UUID(text).bytes_le


def call(interface: c_void_p, method: int, *arguments: Any) -> int:
    """Call the method with this index in the object's table. An ``int`` is passed as 32 bits."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    types = (c_uint32 if isinstance(argument, int) else c_void_p for argument in arguments)
    status: int = ctypes.CFUNCTYPE(c_int32, c_void_p, *types)(table[method])(interface, *arguments)
    return status
