"""The bytes that a layer loads from global memory, as Oclgrind counts them."""

import functools
import re
import shutil
import sys

import pyopencl as cl

import clbridge as cb
from tests.support import gpu_programs, machine

#: The side of the picture, and that of the window. Each layer has 128 channels in and out.
LAYERS = [(8, 1), (8, 3)]
CHANNELS = 128
#: For each tile that the rules have for them, the compute units of a card that gets it.
UNITS = {"64x64": 1, "32x64": 4, "32x32": 40}


def counts_of(*arguments):
    """Oclgrind's count of each kernel's instructions, for a child Python."""
    oclgrind = shutil.which("oclgrind")
    machine.need("compilers", oclgrind, "oclgrind is not installed")
    done = machine.python(
        "--inst-counts", sys.executable, *arguments, executable=oclgrind, cwd=machine.ROOT,
        CLBRIDGE_TEST_PLATFORM="oclgrind", PYOPENCL_NO_CACHE=1, LC_ALL="C",
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return re.findall(r"Instructions executed for kernel '(\w+)':\n((?:.+\n)+)", done.stdout)


def times(counts, instruction):
    """How often the instructions ran that start with this pattern."""
    return sum(map(int, re.findall(rf"(\d+) - (?:{instruction})", counts)))


def bytes_loaded(counts):
    """Oclgrind gives the bytes of plain loads, but it lists a vload only as a call."""
    total = sum(map(int, re.findall(r"load (?:global|constant) \((\d+) bytes\)", counts)))
    for calls, name in re.findall(r"(\d+) - call (\w+PU3AS[12]K\w+)", counts):
        floats = re.fullmatch(r"_Z\d+vload(\d+)\wPU3AS[12]Kf", name)
        assert floats, f"the bytes that {name} loads are not known"
        total += int(calls) * 4 * int(floats[1])
    return total


@functools.cache
def flop_per_byte(side, window, units):
    """For the default method on a card with ``units``. Work on padding does not count as FLOP."""
    launches = counts_of("-m", __name__, side, window, units)
    loaded = sum(bytes_loaded(counts) for kernel, counts in launches if kernel == "convolve")
    assert loaded >= 4 * CHANNELS * (side**2 + CHANNELS * window**2), "some loads were missed"
    taps = sum(0 <= x + k - window // 2 < side for x in range(side) for k in range(window)) ** 2
    return 2 * taps * CHANNELS**2 / loaded


if __name__ == "__main__":
    side, window, units = map(int, sys.argv[1:])
    queue = gpu_programs.card_queue(cl.Context(machine.DEVICES[:1]), units)
    source, feed = gpu_programs.layer_model(side, CHANNELS, window)
    cb.Session(queue, source, provider="opencl").run(feed)
