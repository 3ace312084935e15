"""Windows' graphics adapters, in the order that DirectML numbers them."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

from clbridge.errors import BridgeError
from clbridge.hardware.com import QUERY_INTERFACE, RELEASE, call, interface_id
from clbridge.hardware.reports import DeviceReport, PciAddress, is_software, vendor_of

_FACTORY1 = interface_id("770aae78-f26f-4dba-a829-253c83d1b387")
_FACTORY6 = interface_id("c1b6694f-ff09-44a9-b03c-77900a0a1d17")
_ADAPTER1 = interface_id("29038f61-3839-4626-91fd-086879011a05")
# These are indices in the COM interfaces' method tables.
_GET_DESC1, _ENUM_ADAPTERS1, _ENUM_BY_PREFERENCE = 10, 12, 29
_SOFTWARE_FLAG, _HIGH_PERFORMANCE, _ADAPTER_ADDRESS, _ADAPTER_TYPE = 2, 2, 6, 15
_HYBRID_DISCRETE, _HYBRID_INTEGRATED, _INDIRECT_DISPLAY = 1 << 4, 1 << 5, 1 << 6


class _Description(ctypes.Structure):
    """DXGI_ADAPTER_DESC1."""

    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("vendor", c_uint32),
        ("device", c_uint32),
        ("subsystem", c_uint32),
        ("revision", c_uint32),
        ("video_memory", c_size_t),
        ("system_memory", c_size_t),
        ("shared_memory", c_size_t),
        ("luid", c_uint32 * 2),
        ("flags", c_uint32),
    )


class _Question(ctypes.Structure):
    """D3DKMT_QUERYADAPTERINFO."""

    _fields_ = (("adapter", c_uint32), ("type", c_int32), ("reply", c_void_p), ("size", c_uint32))


def reports() -> list[DeviceReport]:
    if sys.platform == "win32":
        try:
            return adapters(ctypes.WinDLL("dxgi"), ctypes.WinDLL("gdi32"))
        except OSError:  # Windows without its graphics stack.
            pass
    return []


def adapters(dxgi: Any, gdi: Any) -> list[DeviceReport]:
    factory, newer, ranks = c_void_p(), c_void_p(), []
    if dxgi.CreateDXGIFactory1(_FACTORY1, byref(factory)) < 0:
        return []
    try:
        found = list(_described(factory, _ENUM_ADAPTERS1))
        if call(factory, QUERY_INTERFACE, _FACTORY6, byref(newer)) >= 0:
            by_speed = _described(newer, _ENUM_BY_PREFERENCE, _HIGH_PERFORMANCE, _ADAPTER1)
            ranks = [_luid(description) for _, description in by_speed]
            call(newer, RELEASE)
    finally:
        call(factory, RELEASE)
    return [_report(gdi, number, description, ranks) for number, description in found]


def _report(gdi: Any, number: int, facts: _Description, ranks: list[int]) -> DeviceReport:
    luid, software = _luid(facts), facts.flags & _SOFTWARE_FLAG
    # The address distinguishes identical GPUs whose OpenCL driver reports no LUID. For an adapter
    # that is not on the PCI bus, it is all ones or all zeros.
    address = _ask_kernel(gdi, facts, _ADAPTER_ADDRESS, 3)
    (kind,) = _ask_kernel(gdi, facts, _ADAPTER_TYPE, 1) or (0,)
    return DeviceReport(
        "directml",
        facts.name.strip(),
        vendor_of(facts.vendor),
        "software" if software or is_software(facts.vendor, facts.device) else "gpu",
        number,
        luid=luid,
        pci=PciAddress(None, *address) if any(address) and address[0] < 256 else None,
        memory=facts.video_memory or None,
        integrated=True
        if kind & _HYBRID_INTEGRATED
        else False
        if kind & _HYBRID_DISCRETE
        else None,
        rank=ranks.index(luid) if luid in ranks else None,
        display_only=bool(kind & _INDIRECT_DISPLAY),
    )


@contextlib.contextmanager
def opened(dxgi: Any, number: int) -> Iterator[tuple[c_void_p, int]]:
    """Yield the adapter that is DirectML's ``device_id``, and its LUID."""
    factory, adapter, description = c_void_p(), c_void_p(), _Description()
    if dxgi.CreateDXGIFactory1(_FACTORY1, byref(factory)) >= 0:
        call(factory, _ENUM_ADAPTERS1, number, byref(adapter))
        call(factory, RELEASE)
    if not adapter:
        raise BridgeError(f"Windows has no adapter {number}.")
    try:
        call(adapter, _GET_DESC1, byref(description))
        yield adapter, _luid(description)
    finally:
        call(adapter, RELEASE)


def _described(
    factory: c_void_p, method: int, *arguments: Any
) -> Iterator[tuple[int, _Description]]:
    for number in itertools.count():
        adapter, description = c_void_p(), _Description()
        if call(factory, method, number, *arguments, byref(adapter)) < 0:
            return
        status = call(adapter, _GET_DESC1, byref(description))
        call(adapter, RELEASE)
        if status >= 0:
            yield number, description


def _luid(description: _Description) -> int:
    return int.from_bytes(description.luid, "little")


def _ask_kernel(gdi: Any, description: _Description, subject: int, words: int) -> list[int]:
    """Query Windows' graphics kernel about an adapter. The list is empty if that fails."""
    if not hasattr(gdi, "D3DKMTQueryAdapterInfo"):
        return []
    opened = (c_uint32 * 3)(*description.luid)  # The LUID, then a handle.
    if gdi.D3DKMTOpenAdapterFromLuid(opened) < 0:
        return []
    reply = (c_uint32 * words)()
    question = _Question(opened[2], subject, ctypes.addressof(reply), ctypes.sizeof(reply))
    status = gdi.D3DKMTQueryAdapterInfo(byref(question))
    gdi.D3DKMTCloseAdapter(byref(c_uint32(opened[2])))
    return list(reply) if status >= 0 else []
