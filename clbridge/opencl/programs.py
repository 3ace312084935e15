"""Building the kernels in ``clbridge._kernels``, once for each device and set of macros."""

from __future__ import annotations

import functools
import importlib.resources
import threading
import warnings
from collections.abc import Mapping, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.opencl import tracing
from clbridge.opencl.queues import QueueInfo

MAX_PROGRAMS = 128

_build_lock = threading.RLock()
# Left untyped, a vector costs pyopencl a C++ exception, and a launch several times as long.
_ARGUMENT_TYPES = {"p": None, "v": "V1", "i": "int32", "l": "int64", "f": "float32"}


class Kernel:
    """A kernel that several threads may launch."""

    def __init__(self, program: cl.Program, device: cl.Device, name: str, signature: str) -> None:
        self._kernel = cl.Kernel(program, name)
        self._kernel.set_scalar_arg_dtypes([_ARGUMENT_TYPES[code] for code in signature])
        # Reentrant, because on Python 3.14 Ctrl-C can leave the main thread holding it.
        self._lock = threading.RLock()
        limit = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        #: A power of two that suits a GPU as the size of a work group.
        self.group: int = 1 << min(256, limit, device.max_work_item_sizes[0]).bit_length() - 1

    def tiles(self, width: int, height: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The grid and the work group for a work item a pixel."""
        across = min(self.group, 32)
        down = self.group // across
        return (round_up(width, across), round_up(height, down)), (across, down)

    def __call__(
        self,
        queue: cl.CommandQueue,
        grid: tuple[int, ...],
        group: tuple[int, ...] | None,
        *arguments: Any,
        wait_for: Sequence[cl.Event] | None,
    ) -> cl.Event:
        # Arguments are state of the kernel object, from being set until the launch.
        with self._lock:
            event = self._kernel(queue, grid, group, *arguments, wait_for=wait_for)
        if tracing.tracer:
            tracing.tracer.command(self._kernel.function_name, None, event)
        return event


class Program:
    def __init__(self, context: cl.Context, device: cl.Device, program: cl.Program) -> None:
        self._context, self._device, self._program = context, device, program
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, name: str, signature: str) -> Kernel:
        """``signature`` has a letter an argument: p(ointer), v(ector), i(nt), l(ong) or f(loat)."""
        if name not in self._kernels:
            with _build_lock:
                if name not in self._kernels:
                    self._kernels[name] = Kernel(self._program, self._device, name, signature)
        return self._kernels[name]


def program(info: QueueInfo, files: tuple[str, ...], macros: Mapping[str, int]) -> Program:
    """Compile ``files`` as one unit. Macros are integers, so no text can reach the compiler."""
    # PoCL counts its warnings aloud, on standard error: dozens, on a CPU without AVX-512.
    options = ("-w", *(f"-D{name}={int(value)}" for name, value in macros.items()))
    if info.exact_division:
        options += ("-cl-fp32-correctly-rounded-divide-sqrt",)
    return _cached(info.context, info.device, files, options)


def grouped(
    info: QueueInfo,
    files: tuple[str, ...],
    macros: Mapping[str, int],
    signatures: Mapping[str, str],
) -> tuple[int, list[Kernel]]:
    """Kernels that are compiled for one size of work group, GROUP, which they can all run with."""
    group = info.group
    while True:
        built = program(info, files, {**macros, "GROUP": group})
        kernels = [built.kernel(name, signature) for name, signature in signatures.items()]
        if (most := min(kernel.group for kernel in kernels)) >= group:
            return group, kernels
        group = most


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _cached(
    context: cl.Context, device: cl.Device, files: tuple[str, ...], options: tuple[str, ...]
) -> Program:
    # The files are joined here because an include path breaks on spaces and non-ASCII folders.
    folder = _kernel_folder()
    source = "".join(f'#line 1 "{f}"\n{folder.joinpath(f).read_text("utf-8")}' for f in files)
    with _build_lock, warnings.catch_warnings():
        # Intel's compiler logs its progress, which pyopencl reports as a warning.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            built = cl.Program(context, source).build(list(options), devices=[device])
        except cl.Error as error:
            raise BridgeError(
                f"{files[-1]} did not build on {device.name.strip()} (driver "
                f"{device.driver_version}). Update the driver, or report this log:\n{error}"
            ) from error
    return Program(context, device, built)


def _kernel_folder() -> Traversable:
    try:
        return importlib.resources.files("clbridge._kernels")
    except ModuleNotFoundError:  # In a clone, Python imports the source and not what is installed.
        return Path(__file__).parents[2] / "kernels"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
