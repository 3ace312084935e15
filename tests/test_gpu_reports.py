"""What the tests read from NVIDIA's PTX, on kernels that are small enough to know the answer."""

import pytest

from tests.support import gpu_compilers, ptx
from tests.support.gpu_programs import Source

pytestmark = [pytest.mark.compilers, pytest.mark.unguarded]


@pytest.fixture(scope="module", autouse=True)
def compilers():
    gpu_compilers.folder()


def probe(parameters, body, target="sm_86"):
    text = f"kernel void probe({parameters}, int n) {{ const int i = get_global_id(0); {body} }}"
    (report,) = gpu_compilers.compile_for(target, Source("probe.cl", ("-w",), text))
    return report


def widths(instructions):
    return sorted(filter(None, map(ptx.global_bytes, instructions.elements())))


@pytest.mark.parametrize(
    ("parameters", "body", "expected"),
    [
        ("global float *p", "vstore4(vload4(i + n, p), i, p);", [4] * 8),
        ("global float4 *p", "p[i] = p[i + n];", [16] * 2),
        ("global uint4 *restrict p, global const uint4 *restrict q", "p[i] = q[i];", [16] * 2),
        ("global half *p", "vstore_half(vload_half(i + n, p) + 1, i, p);", [2] * 2),
        ("global uchar4 *p, global long *q", "q[i] = as_int(p[i] + (uchar)n);", [4, 8]),
    ],
)
def test_only_a_vector_pointer_gives_a_wide_access(parameters, body, expected):
    assert widths(probe(parameters, body).instructions) == expected


def test_local_memory_and_images_are_not_global_memory():
    body = """
    local float4 shared[64];
    shared[i] = read_imagef(image, (int2)(i, n));
    barrier(CLK_LOCAL_MEM_FENCE);
    p[i] = shared[n].x;"""
    report = probe("global float *p, read_only image2d_t image", body)
    assert report.instructions["st.shared.v4.f32"] == 1
    assert report.local_bytes == 64 * 16
    assert widths(report.instructions) == [4]


def test_each_outermost_loop_is_counted_with_its_branches_and_inner_loops():
    body = """
    float4 sum = wide[i];
    _Pragma("unroll 1") for (int j = 0; j < n; j++) {
        if (__builtin_expect(sum.x > 9, 0)) {
            bytes[j] = 1;
            continue;
        }
        _Pragma("unroll 1") for (int k = 0; k < n; k++)
            sum += wide[j * k];
    }
    shorts[i] = 2;
    _Pragma("unroll 1") for (int j = 0; j < n; j++)
        sum *= shorts[j];
    wide[i] = sum;"""
    report = probe("global float4 *wide, global short *shorts, global char *bytes", body)
    assert [widths(loop) for loop in report.loops] == [[1, 16], [2]]
    assert probe("global float *p", "if (i < n) p[i] = 1;").loops == []


COPY = r"""
    local uint4 shared[64];
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"
                 "@p cp.async.cg.shared.global [%0], [%1], 16;\n}\n"
                 "cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2; cp.async.wait_all;"
                 :: "r"((uint)(size_t)(shared + i)), "l"(p + i), "r"(n) : "memory");"""


def test_inline_ptx_is_counted_and_a_copy_has_its_size():
    instructions = probe("global uint4 *p", COPY).instructions
    assert instructions["cp.async.wait_all"] == instructions["setp.ne.b32"] == 1
    assert widths(instructions) == [8, 16]


def test_an_instruction_that_the_target_lacks_fails_the_build():
    with pytest.raises(AssertionError, match=r"cp\.async.* requires \.target sm_80"):
        probe("global uint4 *p", COPY, "sm_75")


def test_a_failed_build_gives_its_log():
    with pytest.raises(AssertionError, match="undeclared identifier 'missing'"):
        probe("global float *p", "p[i] = missing;")
