"""Finding an OpenCL driver, including Intel's CPU runtime from PyPI."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import platform
import sys
import threading
from pathlib import Path
from typing import Any

import pyopencl as cl

from clbridge.errors import BridgeError

_EMBEDDED_LIBRARY = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
_REINSTALL = "Reinstall it: pip install --force-reinstall intel-opencl-rt" + (
    " intel-cmplr-lib-rt" if sys.platform == "linux" else ""
)
_GetPlatforms = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)
_GET_DEVICE_INFO = 3  # Its place in an ICD's dispatch table.
_GetInfo = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.c_uint32,
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_size_t),
)
_IP_VERSION_INTEL, _METEOR_LAKE = 0x4250, 12 << 22 | 70 << 14  # Version 12.70.

_lock = threading.RLock()


def is_cpu(device: cl.Device) -> bool:
    """Whether the device is a CPU and nothing else. Oclgrind claims every type at once."""
    return bool(device.type & cl.device_type.CPU) and not is_gpu(device)


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def shares_host_memory(device: cl.Device) -> bool:
    """Whether the device works in the host's own memory."""
    try:
        # A CPU may be at the far end of a network, as with PoCL's remote driver.
        return bool(device.host_unified_memory)
    except cl.Error:  # The query is deprecated since OpenCL 2.0.
        return is_cpu(device)


def hides_buffers_from_host(device: cl.Device) -> bool:
    """Whether this is an integrated GPU whose driver copies an ordinary buffer to map it.

    Intel's does under Windows, from Meteor Lake (Core Ultra) on.
    """
    if sys.platform != "win32" or not (is_gpu(device) and shares_host_memory(device)):
        return False
    if "cl_intel_device_attribute_query" not in device.extensions:
        return False
    return int.from_bytes(query(device, _IP_VERSION_INTEL, 4) or b"", "little") >= _METEOR_LAKE


def dispatch_table(device: cl.Device) -> Any:
    """The driver's own functions, whose addresses are in a table at the start of each object.

    Calling them avoids the loader, of which pyopencl's wheels hold a private copy.
    """
    return ctypes.POINTER(ctypes.c_void_p).from_address(device.int_ptr)


def query(device: cl.Device, name: int, size: int) -> bytes | None:
    """The result of ``clGetDeviceInfo``, or None if the driver does not support the query."""
    if "cl_khr_icd" not in device.platform.extensions:
        return None
    table = dispatch_table(device)
    reply, length = ctypes.create_string_buffer(size), ctypes.c_size_t()
    status = _GetInfo(table[_GET_DEVICE_INFO])(device.int_ptr, name, size, reply, length)
    return reply.raw[: length.value] if status == 0 else None


def svm_capabilities(device: cl.Device) -> int:
    try:
        return int(device.svm_capabilities)
    except (cl.Error, AttributeError):  # An OpenCL 1.2 driver or pyopencl build.
        return 0


def system_platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error:  # The loader reports "no platforms" as an error.
        return []


def embedded_library() -> Path | None:
    """Find Intel's CPU runtime where pip put it. The path in its own .icd file is wrong."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((Path(f.locate()).resolve() for f in files if f.name == _EMBEDDED_LIBRARY), None)


if sys.platform == "win32":

    def _short_path(path: Path) -> Path:
        """The 8.3 form of a path, on a volume that keeps one."""
        short = ctypes.create_unicode_buffer(32768)
        found = ctypes.WinDLL("kernel32").GetShortPathNameW(str(path), short, len(short))
        return Path(short.value) if found else path


@functools.cache
def _load_embedded() -> cl.Platform | str | None:
    """The embedded platform, or why it did not load, or None if it is not installed."""
    path = embedded_library()
    if path is None:
        return None
    if sys.platform == "win32" and not str(path).isascii():
        # The runtime opens its own files through the ANSI code page.
        path = _short_path(path.parent) / path.name
        if str(path).encode("mbcs", "replace").decode("mbcs") != str(path):
            return (
                f"Intel's CPU runtime cannot work in {path.parent}, because that path has letters "
                "outside the system's code page and has no short (8.3) name. Move the environment "
                "to a path with only ASCII letters."
            )
    # Asking the driver directly works after the loader has made its list, and needs neither an
    # environment variable nor the Windows registry.
    handle = ctypes.c_void_p()
    try:
        find = ctypes.CDLL(str(path)).clGetExtensionFunctionAddress
    except (OSError, AttributeError) as error:
        return f"{path} did not load: {error}. {_REINSTALL}"
    find.restype = ctypes.c_void_p
    address = find(b"clIcdGetPlatformIDsKHR")
    status = _GetPlatforms(address)(1, ctypes.byref(handle), None) if address else None
    if status != 0 or not handle.value:
        return f"{path} offers no platform (status {status}). {_REINSTALL}"
    return cl.Platform.from_int_ptr(handle.value)


def platforms() -> list[cl.Platform]:
    """The system's platforms in the loader's order, then the embedded one."""
    with _lock:
        found = system_platforms()
        # Two copies of Intel's runtime in a process would share libraries of different versions.
        # And Oclgrind takes the loader's place, so it would mistake the handle for one of its own.
        if not any(_is_intel_cpu_runtime(p) or p.name == "Oclgrind" for p in found):
            embedded = _load_embedded()
            if isinstance(embedded, cl.Platform):
                found.append(embedded)
        return found


def devices_of(source: cl.Platform) -> list[cl.Device]:
    try:
        return [device for device in source.get_devices() if device.available]
    except cl.Error:  # A driver whose hardware is absent.
        return []


def all_devices() -> list[cl.Device]:
    return [device for source in platforms() for device in devices_of(source)]


def _is_intel_cpu_runtime(source: cl.Platform) -> bool:
    return source.name == "Intel(R) OpenCL" and any(map(is_cpu, devices_of(source)))


def no_driver_message() -> str:
    return f"No OpenCL device was found. {no_driver_cure()}"


def no_driver_cure() -> str:
    failure = _load_embedded()
    if isinstance(failure, str):
        return failure
    if platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin":
        cure = "Install your GPU's driver, or one for the CPU with clbridge's 'driver' extra: "
        cure += 'pip install ".[driver]"'
    elif sys.platform == "linux":
        cure = "Install your GPU's driver, or PoCL for the CPU: sudo apt install pocl-opencl-icd"
        cure += " (Fedora: sudo dnf install pocl)"
    else:
        cure = "Install your GPU's driver, or PoCL for the CPU: conda install -c conda-forge pocl"
    return cure


def requested_device(request: str) -> cl.Device:
    """Resolve pyopencl's ``platform:device`` syntax, each an index or a part of a name."""

    def matches(wanted: str, index: int, name: str) -> bool:
        return int(wanted) == index if wanted.isdecimal() else wanted.lower() in name.lower()

    wanted_platform, _, wanted_device = request.partition(":")
    wanted_device = wanted_device.split(",")[0]
    listing = []
    for p, source in enumerate(platforms()):
        for d, device in enumerate(devices_of(source)):
            if matches(wanted_platform, p, source.name) and matches(wanted_device, d, device.name):
                return device
            listing.append(f"{p}:{d} ({source.name}, {device.name.strip()})")
    if not listing:
        raise BridgeError(no_driver_message())
    raise BridgeError(
        f"PYOPENCL_CTX={request!r} matches no OpenCL device. Unset it, or choose from: "
        + "; ".join(listing)
    )
