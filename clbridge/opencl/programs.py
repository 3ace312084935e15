"""Building programs, once for each device."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import sqlite3
import threading
import warnings
from typing import Any

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from clbridge.errors import BridgeError
from clbridge.integers import power_of_two
from clbridge.opencl import binaries
from clbridge.plans.programs import MAX_PROGRAMS, Program

_lock = threading.RLock()
#: How many programs were found in the cache on disk (True), and how many were not (False).
lookups: collections.Counter[bool] = collections.Counter()
_CACHING = not cl._PYOPENCL_NO_CACHE


class BuiltProgram:
    def __init__(self, device: cl.Device, built: cl.Program) -> None:
        self._device, self._built = device, built
        #: Whether the program has passed its ``Check``.
        self.checked = False

    def kernel(self, name: str) -> cl.Kernel:
        """Create a ``cl.Kernel``, which holds one set of arguments."""
        with _lock:
            _prepare_invokers()
            # pyopencl would look up a Python wrapper, which we never call, in pytools's database.
            before, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
            try:
                return cl.Kernel(self._built, name)
            finally:
                cl._PYOPENCL_NO_CACHE = before

    def group_limit(self, kernel: cl.Kernel) -> int:
        """The most work items that a kernel takes in a group, as a power of two."""
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        limit: Any = kernel.get_work_group_info(query, self._device)
        return power_of_two(limit)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def build(context: cl.Context, device: cl.Device, program: Program) -> BuiltProgram:
    with _lock, warnings.catch_warnings():
        # Intel's compiler logs its progress, which pyopencl reports as a warning.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            built = _build(context, device, program)
        except cl.Error as error:
            raise BridgeError(
                f"{program.file} did not build on {device.name.strip()} (driver "
                f"{device.driver_version}). Update the driver, or report this log:\n{error}"
            ) from error
    return BuiltProgram(device, built)


def _build(context: cl.Context, device: cl.Device, program: Program) -> cl.Program:
    options, path = list(program.options), None
    if _CACHING and not has_src_build_cache(device):
        binary = binaries.read(path := binaries.path_of(device, program))
        lookups[bool(binary)] += 1
        if binary:
            with contextlib.suppress(cl.Error):  # The driver may no longer take it.
                (built := cl.Program(context, [device], [binary])).build(options, [device])
                return built
    # A program that is made in this way bypasses pyopencl's cache.
    built = cl.Program(cl._cl._Program(context, program.source))
    built.build(options, [device])
    if path:
        with contextlib.suppress(cl.Error):
            binaries.write(path, built.binaries[list(built.devices).index(device)])
    return built


@functools.cache
def _prepare_invokers() -> None:
    """Importing this module opens pytools's database. If that fails, pyopencl does without it."""
    try:
        importlib.import_module("pyopencl.invoker")
    except (sqlite3.Error, OSError):
        cl._PYOPENCL_NO_CACHE = True
