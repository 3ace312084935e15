"""The bytes that a layer loads from global memory, as Oclgrind counts them."""

import functools
import re
import shutil
import sys

import pyopencl as cl

import clbridge as cb
from clbridge.compiler.methods.gpu_methods import Tiled
from tests.support import gpu_programs, machine

#: The side of the picture, and the channels that go in and come out.
SIDE, CHANNELS = 8, 128
TILES = {
    "64x64": Tiled(64, 64, 8),
    "32x64": Tiled(32, 64, split=2),
    "32x32": Tiled(32, 32, split=4),
}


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
def flop_per_byte(tile, window):
    """Work on padding does not count as FLOP."""
    launches = counts_of("-m", __name__, tile, window)
    loaded = sum(bytes_loaded(counts) for kernel, counts in launches if kernel == "convolve")
    assert loaded >= 4 * CHANNELS * (SIDE**2 + CHANNELS * window**2), "some loads were missed"
    taps = sum(0 <= x + k - window // 2 < SIDE for x in range(SIDE) for k in range(window)) ** 2
    return 2 * taps * CHANNELS**2 / loaded


if __name__ == "__main__":
    tile, window = TILES[sys.argv[1]], int(sys.argv[2])
    queue = gpu_programs.card_queue(cl.Context(machine.DEVICES[:1]))
    source, feed = gpu_programs.layer_model(SIDE, CHANNELS, window)
    with gpu_programs.using(tile):
        cb.Session(queue, source, provider="opencl").run(feed)
