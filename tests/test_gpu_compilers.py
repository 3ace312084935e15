"""What the GPUs' compilers and Oclgrind say about the GPU's kernels. None of it is a speed."""

import pytest

from tests.support import gpu_compilers, gpu_traffic
from tests.support.gpu_compilers import NVIDIA, OTHERS, TARGETS, compile_for, must_spill
from tests.support.gpu_programs import (
    MODEL_USES,
    TILED,
    USES,
    Source,
    sources_of,
    tile_kind,
    unit_sources,
)
from tests.support.planning import UNIT_CARDS

pytestmark = [pytest.mark.compilers, pytest.mark.unguarded]


@pytest.fixture(scope="module", autouse=True)
def compilers():
    gpu_compilers.folder()


def label(source):
    return " ".join([source.file, *source.options])


def probe(body, target):
    text = f"kernel void probe(global float *p, int n) {{ p += get_global_id(0); {body} }}"
    (report,) = compile_for(target, Source("probe.cl", (), text))
    return report


def many_sums(count):
    """A loop that keeps ``count`` values alive, with one multiply-add for each."""
    start = "".join(f"float s{i} = p[{i} * n];" for i in range(count))
    step = "".join(f"s{i} = fma(s{i}, s{(i + 1) % count}, x);" for i in range(count))
    end = "".join(f"p[{i} * n] = s{i};" for i in range(count))
    loop = '_Pragma("unroll 1") for (int k = 0; k < n; k++)'
    return f"{start} {loop} {{ const float x = p[k]; {step} }} {end}"


@pytest.mark.parametrize("target", TARGETS)
def test_a_spill_is_noticed(target):
    array = "float a[300]; for (int i = 0; i < n; i++) a[i] = p[i * n]; *p = a[(int)*p];"
    assert probe(many_sums(8), target).spilled == 0
    assert probe(many_sums(300), target).spilled > 0
    assert probe(array, target).spilled > 0


def assert_nothing_spills(sources, target):
    spills = [
        f"{report.kernel} spills {report.spilled} bytes in {label(source)}"
        for source in sources
        for report in compile_for(target, source)
        if must_spill(report, target)
    ]
    assert sources
    assert not spills, "\n".join(spills)


@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("use", USES)
def test_nothing_spills_on_nvidia(use, target):
    assert_nothing_spills(sources_of(target, uses=[use]), target)


def parts(count):
    """These compilers are slow, so a test takes some of the programs. Long tests have the rest."""
    rest = (pytest.param(n, marks=pytest.mark.long) for n in range(1, count))
    return pytest.mark.parametrize("part", [0, *rest])


@parts(len(OTHERS))
@pytest.mark.parametrize("target", OTHERS)
@pytest.mark.parametrize("use", USES)
def test_nothing_spills_on_amd_and_intel(use, target, part):
    first = (OTHERS.index(target) + part) % len(OTHERS)
    assert_nothing_spills(sources_of(target, uses=[use])[first :: len(OTHERS)], target)


def matrix_reports(target):
    sources = unit_sources(target, "ops/matrix_gpu.cl")
    return [(source, report) for source in sources for report in compile_for(target, source)]


def count(instructions, name):
    return sum(n for full, n in instructions.items() if full.startswith(name))


@parts(2)
@pytest.mark.parametrize("target", UNIT_CARDS)
def test_the_units_programs_use_it_and_do_not_spill(target, part):
    sources = unit_sources(target)[part::2] + unit_sources(target, "ops/attention_gpu.cl")
    assert {source.macros["EMULATED"] for source in sources} == {0}
    assert_nothing_spills(sources, target)
    for source in sources:
        (report,) = compile_for(target, source)
        assert report.uses_unit, label(source)
        assert report.local_bytes <= UNIT_CARDS[target].local_memory, label(source)


@pytest.mark.parametrize(("target", "shape"), [("sm_75", "m16n8k8"), ("sm_86", "m16n8k16")])
def test_each_of_nvidias_forms_has_its_own_instruction(target, shape):
    for source, report in matrix_reports(target):
        assert any(count(loop, f"mma.sync.aligned.{shape}.") for loop in report.loops), label(
            source
        )
        assert not report.spilled, label(source)


@pytest.mark.parametrize("target", NVIDIA)
def test_the_largest_tile_multiplies_twice_for_each_fragment_load(target):
    def area(source):
        return source.macros["TILE_PIXELS"] * source.macros["TILE_COLUMNS"]

    reports = matrix_reports(target)
    largest = max(area(source) for source, _ in reports)
    for source, report in reports:
        if area(source) == largest:
            loop = max(report.loops, key=lambda loop: count(loop, "mma.sync"))
            assert count(loop, "mma.sync") >= 2 * count(loop, "ldmatrix") > 0, label(source)


def test_only_ampere_copies_asynchronously():
    def copies(target):
        return sum(count(report.instructions, "cp.async") for _, report in matrix_reports(target))

    assert copies("sm_75") == 0 < copies("sm_86")


def test_the_main_loop_is_counted():
    few, many = (probe(many_sums(count), "gfx1030") for count in (2, 40))
    assert gpu_compilers.multiply_adds_in(many.main_loop) == 40
    assert few.multiply_adds < 0.7 < many.multiply_adds < 1


def missed(*case, reason):
    """A case that is known to fall short, as docs/architecture.md says."""
    mark = pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)
    return pytest.param(*case, marks=mark)


@pytest.mark.parametrize(
    ("kind", "least"),
    [
        ("8x8 tile", 0.85),
        ("First layer", 0.7),
        ("Smaller tile", 0.7),
        missed("Tile with narrow or masked loads", 0.7, reason="each load takes more instructions"),
    ],
)
def test_the_models_main_loops_are_mostly_multiply_adds(kind, least):
    shares = [
        (report.multiply_adds, label(source))
        for source in sources_of("gfx1030", TILED, MODEL_USES)
        if tile_kind(source) == kind
        for report in compile_for("gfx1030", source)
    ]
    assert min(shares)[0] >= least, min(shares)


def test_oclgrinds_loads_are_counted():
    code = """
import pyopencl as cl
from tests.support import machine
queue = cl.CommandQueue(context := cl.Context(machine.DEVICES[:1]))
text = "kernel void k(global float *p, global float4 *q) { *q = *p + vload4(1, p); }"
buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, 32) for _ in "pq"]
cl.Program(context, text).build().k(queue, (10,), None, *buffers).wait()
"""
    ((_, counts),) = gpu_traffic.counts_of("-c", code)
    assert gpu_traffic.bytes_loaded(counts) == 10 * (4 + 16)


@pytest.mark.parametrize(
    ("tile", "window"),
    [
        ("64x64", 1),
        ("64x64", 3),
        ("32x64", 1),
        missed("32x64", 3, reason="each work item's look at the table of offsets counts too"),
        missed("32x32", 1, reason="it gives a small layer more work groups instead"),
        missed("32x32", 3, reason="it gives a small layer more work groups instead"),
    ],
)
def test_each_byte_that_is_loaded_serves_8_flop(tile, window):
    assert gpu_traffic.flop_per_byte(tile, window) >= 8


def test_crops_works_each_box_out_once():
    """Only the code that rounds a box outwards calls ceil, and only that for taps divides."""
    code = """
import numpy as np, pyopencl as cl, clbridge as cb
from tests.support import gpu_programs, machine, memory
queue = gpu_programs.card_queue(cl.Context(machine.DEVICES[:1]))
fmt, boxes = cb.FrameFormat("rgb", 64, 48), np.array([[1, 2, 30, 40]] * 3, "f")
frame = memory.buffer_of(queue, np.zeros(fmt.nbytes, "u1"))
preprocess = cb.Preprocessor(queue, cb.PreprocessSpec(16, 16, fit="letterbox"))
preprocess.crops(frame, fmt, memory.tensor_of(queue, boxes)).get()
"""
    counts = dict(gpu_traffic.counts_of("-c", code))
    assert gpu_traffic.times(counts["place_crops"], r"call _Z4ceil") == 3
    assert gpu_traffic.times(counts["crops"], r"call _Z4ceil|[su]div|[su]rem") == 0
    assert gpu_traffic.times(counts["crops"], "store global") >= 3 * 16 * 16


def test_crops_has_no_doubles_and_reaches_simd_16_on_arc():
    sources = sources_of("dg2", "preprocess/crops_gpu.cl")
    assert sources
    for source in sources:
        amd, arc = ({r.kernel: r for r in compile_for(t, source)} for t in ("gfx1030", "dg2"))
        assert amd["crops"].doubles == 0 < amd["place_crops"].doubles, label(source)
        assert arc["crops"].simd >= 16, label(source)
