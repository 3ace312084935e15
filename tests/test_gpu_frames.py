"""How widely the GPU variant of pre-processing and ``to_frame`` loads and stores."""

import collections
import re

import numpy as np
import pyopencl as cl
import pytest

import clbridge as cb
from tests.support import frames, gpu_compilers, gpu_programs, gpu_traffic, machine, ptx
from tests.support.gpu_compilers import TARGETS, compile_for, must_spill
from tests.support.memory import buffer_of, tensor_of
from tests.support.models import unary

pytestmark = [pytest.mark.compilers, pytest.mark.unguarded]

FRAME, SMALLER = (64, 8), (48, 6)
EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
#: The format, and the tensor's size, type and layout.
CASES = [
    ("nv12", FRAME, "float16", "nchw"),
    ("rgb", FRAME, "float32", "nhwc"),
    ("rgbaf32", FRAME, "float32", "nchw"),
    ("bgra", SMALLER, "float16", "nhwc"),
    ("rgbf32", SMALLER, "float32", "nchw"),
]


@pytest.fixture(scope="module", autouse=True)
def compilers():
    gpu_compilers.folder()


def round_trip(queue, name, size, dtype, layout, offset=0):
    """A frame that starts at ``offset`` becomes a tensor, and that becomes the frame again."""
    fmt = frames.format_of(name, *FRAME, offsets=[offset] if offset else None)
    frame = buffer_of(queue, np.zeros(fmt.nbytes, "u1"))
    spec = cb.PreprocessSpec(*size, dtype=dtype, layout=layout)
    cb.to_frame(cb.Preprocessor(queue, spec)(frame, fmt), fmt, spec, out=frame)


def launch_all():
    """What Oclgrind runs."""
    queue = gpu_programs.card_queue(cl.Context(machine.DEVICES[:1]))
    for case in CASES:
        round_trip(queue, *case)
    round_trip(queue, *CASES[1], offset=1)
    session = cb.Session(queue, unary("Identity", "float16[N, 3, 8, 32]"), provider="opencl")
    tiler = cb.Tiler(session, cb.PreprocessSpec.from_model(session), overlap=0)
    fmt = frames.format_of("nv12", *FRAME)
    tiler(buffer_of(queue, np.zeros(fmt.nbytes, "u1")), fmt).get()


@pytest.fixture(scope="module")
def launches():
    """Each kernel's counts of instructions, in the order of its launches."""
    found = collections.defaultdict(list)
    for kernel, counts in gpu_traffic.counts_of("-m", "tests.test_gpu_frames"):
        found[kernel].append(counts)
    return found


def accesses(counts, kind):
    """How many global loads or stores ran, and their bytes."""
    times, size = re.search(rf"(\d+) - {kind} global \((\d+) bytes\)", counts).groups()
    return int(times), int(size)


def wide_stores(counts):
    """Oclgrind stores a vector whole, and then each of its words again."""
    times, size = accesses(counts, "store")
    return (size - 4 * times) / (16 - 4)


@pytest.mark.parametrize("kernel", ["preprocess", "to_frame"])
@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_aligned_memory_is_stored_16_bytes_at_a_time(launches, kernel, index):
    name, size, dtype, _ = CASES[index]
    tensor = 3 * np.prod(size) * np.dtype(dtype).itemsize
    total = tensor if kernel == "preprocess" else frames.format_of(name, *FRAME).nbytes
    assert 16 * wide_stores(launches[kernel][index]) == total


def test_so_are_tiles(launches):
    assert 16 * wide_stores(launches["cut_tiles"][0]) == 3 * np.prod(FRAME) * 2


def test_an_odd_address_takes_the_narrow_form(launches):
    """Four RGB pixels are three loads where they are aligned, and otherwise twelve."""
    aligned, odd = (accesses(launches["preprocess"][index], "load")[0] for index in (1, -1))
    assert odd - aligned >= np.prod(FRAME) // 4 * (12 - 3)
    assert accesses(launches["to_frame"][-1], "store") == (3 * np.prod(FRAME),) * 2


def with_exact_division(source):
    return source._replace(options=tuple(dict.fromkeys((*source.options, EXACT_DIVISION))))


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_nvidias_compiler_keeps_them_wide_and_nothing_spills(case):
    with gpu_programs.card(cl.Context(machine.DEVICES[:1])) as (queue, sources):
        round_trip(queue, *case)
    assert len(sources) == 2
    for source in map(with_exact_division, sources):
        (report,) = compile_for("sm_86", source)
        names = [name for name in report.instructions if ptx.global_bytes(name) == 16]
        assert {name[:2] for name in names} == {"ld", "st"}, source.file
        for target in TARGETS:
            report = compile_for(target, source)[0]
            assert not must_spill(report, target), f"{source.file} on {target}"


@pytest.mark.parametrize(("kernel", "simd"), [("crops", 16), ("warps", 32)])
def test_exact_division_costs_no_simd_width_on_arc(kernel, simd):
    with gpu_programs.card(cl.Context(machine.DEVICES[:1])) as (queue, sources):
        fmt = frames.format_of("nv12", *FRAME)
        spec = cb.PreprocessSpec(8, 8, antialias=kernel == "crops")
        regions = tensor_of(queue, np.zeros((1, 4) if kernel == "crops" else (1, 3, 3), "f"))
        cut = getattr(cb.Preprocessor(queue, spec), kernel)
        cut(buffer_of(queue, np.zeros(fmt.nbytes, "u1")), fmt, regions)
    (source,) = map(with_exact_division, sources)
    assert {report.kernel: report.simd for report in compile_for("dg2", source)}[kernel] >= simd


if __name__ == "__main__":
    launch_all()
