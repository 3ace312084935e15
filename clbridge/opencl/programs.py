"""Building programs, once for each device."""

from __future__ import annotations

import functools
import threading
import warnings
from typing import Any

import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.integers import power_of_two
from clbridge.plans.programs import MAX_PROGRAMS, Program

_lock = threading.RLock()


class BuiltProgram:
    def __init__(self, device: cl.Device, built: cl.Program) -> None:
        self._device, self._built = device, built
        #: Whether the program has passed its ``Check``.
        self.checked = False

    def kernel(self, name: str) -> cl.Kernel:
        """Create a ``cl.Kernel``, which holds one set of arguments."""
        with _lock:
            return cl.Kernel(self._built, name)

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
            built = cl.Program(context, program.source).build(list(program.options), [device])
        except cl.Error as error:
            raise BridgeError(
                f"{program.file} did not build on {device.name.strip()} (driver "
                f"{device.driver_version}). Update the driver, or report this log:\n{error}"
            ) from error
    return BuiltProgram(device, built)
