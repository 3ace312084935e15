"""Kernel files: their includes, and their parameters as Python reads them."""

import re

import pyopencl as cl
import pytest

from clbridge.plans import programs
from clbridge.plans.profile import Profile
from clbridge.plans.recorder import Recorder
from tests.support import machine

FRAME = {
    "COMPONENTS": 3, "YUV": 0, "SOURCES": 1, "STEP0": 4, "STEP1": 4, "AT0": 0, "AT1": 1, "AT2": 2,
    "SUB_X": 0, "SUB_Y": 0, "SAMPLE_BYTES": 1, "SAMPLE_MASK": 255, "CHANNELS": 3, "BGR": 0,
    "INTERLEAVED": 0, "ELEMENT": 0, "IMAGE": 0, "WINDOWS": 0, "TAPS_X": 2, "TAPS_Y": 2, "TILED": 0,
    "FLOATING": 0,
}  # fmt: skip
SORT = {"GROUP": 16, "RUN_KEYS": 32, "FAN_IN": 4, "RUN": 16, "HALF": 0}
NORMALIZE = {"SOURCE": 4, "BYTES": 2, "CPU": 0, "DENSE": 0, "WORKERS": 16, "DIGIT": 8}
PROGRAMS = [
    ("common/copy.cl", {"WORD_BYTES": 4}),
    ("preprocess/resample.cl", {**FRAME, "LANES": 1}),
    ("preprocess/separable.cl", {**FRAME, "LANES": 16, "LINE": 64}),
    ("preprocess/crops_cpu.cl", {**FRAME, "LANES": 16, "FILTER": 1, "ANTIALIAS": 0, "BAND": 8}),
    ("preprocess/crops_gpu.cl", {**FRAME, "LANES": 1, "FILTER": 1, "ANTIALIAS": 0}),
    ("native/frame.cl", {**FRAME, "LANES": 1, "FILTER": 1, "ANTIALIAS": 0}),
    ("native/tables.cl", {"BYTES": 4}),
    ("preprocess/warps_cpu.cl", {**FRAME, "LANES": 16, "TAPS": 2}),
    ("preprocess/warps_gpu.cl", {**FRAME, "LANES": 1, "TAPS": 2}),
    ("postprocess/levels.cl", {"LANES": 1, "SOURCE": 9}),
    ("postprocess/chroma.cl", {"LANES": 1, "SAMPLE_BYTES": 2}),
    ("postprocess/alignment.cl", {"LANES": 1}),
    ("preprocess/tiles.cl", {**FRAME, "LANES": 16}),
    ("postprocess/stitch.cl", {"LANES": 1, "CPU": 0, "AXES": 3, "BYTES": 4, "BLEND": 1}),
    ("preprocess/tensor_tiles.cl", {"LANES": 1, "CPU": 0, "SOURCE": 4, "TARGET": 10}),
    ("preprocess/normalize.cl", {**NORMALIZE, "LANES": 1}),
    ("postprocess/heads.cl", {"LANES": 1}),
    ("postprocess/masks.cl", {"LANES": 1, "RESIZE": 0}),
    ("postprocess/to_frame.cl", {**FRAME, "LANES": 1, "TAPS": 2, "KIND": 0}),
    *((f"postprocess/{f}.cl", {**SORT, "LANES": n}) for f in ("nms", "topk") for n in (1, 16)),
]


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(("file", "macros"), PROGRAMS, ids=[file for file, _ in PROGRAMS])
@pytest.mark.local_driver
def test_the_driver_sees_the_same_parameters(context, file, macros):
    source, info = programs.source_of(file), cl.kernel_arg_info
    options = ["-w", "-cl-kernel-arg-info", *(f"-D{name}={n}" for name, n in macros.items())]
    # Not through pyopencl's cache, whose binaries have lost the names.
    built = cl._cl._Program(context, source)
    built._build(" ".join(options).encode())
    for kernel in built.all_kernels():
        theirs = []
        for index in range(kernel.num_args):
            kind = kernel.get_arg_info(index, info.TYPE_NAME)
            const = (
                kernel.get_arg_info(index, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
            )
            pointer = kind.endswith("*")
            name = kernel.get_arg_info(index, info.NAME)
            theirs.append((name, None if pointer else kind, pointer and not const))
        assert list(programs.parameters_of(source, kernel.function_name)) == theirs


def test_those_are_all_the_files_with_kernels():
    folder, covered = machine.ROOT / "kernels", "".join(programs.source_of(f) for f, _ in PROGRAMS)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.cl")}
    # The operators' kernels need generated code, so tests/compiler builds them.
    assert set(re.findall(r'#line 1 "(.*)"', covered)) == {
        f for f in files if not f.startswith(("ops/", "matrix/"))
    }


def test_an_error_in_an_included_file_has_its_own_name_and_line():
    name = number = None
    for line in programs.source_of("postprocess/nms.cl").splitlines():
        if place := re.fullmatch(r'#line (\d+) "(.*)"', line):
            number, name = int(place[1]), place[2]
            lines = (machine.ROOT / "kernels" / name).read_text("utf-8").splitlines()
        else:
            assert line == lines[number - 1], (name, number)
            number += 1


def test_a_launch_takes_every_parameter_and_no_other():
    recorder = Recorder(Profile("a card"), {})
    kernel = recorder.program("postprocess/heads.cl", {"LANES": 1})["activate"]
    x = recorder.scratch((1, 1, 1), "f")
    given = {"logits": x, "n": 1, "classes": 1, "out": x}
    with pytest.raises(TypeError, match="activate has no argument for softmax"):
        recorder.launch(kernel, (1, 1), (1, 1), **given)
    with pytest.raises(TypeError, match="activate has no parameter sigmoid"):
        recorder.launch(kernel, (1, 1), (1, 1), softmax=0, sigmoid=1, **given)
