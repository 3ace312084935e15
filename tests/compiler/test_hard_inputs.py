"""Inputs and models that are rare, and that a plausible shortcut gets wrong."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import clbridge as cb
from clbridge.plans import programs
from tests.support import machine
from tests.support.graphs import Graph
from tests.support.memory import buffer_of, contents
from tests.support.models import model, plain_run

FLOAT = np.dtype("f")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


def ours(queue, proto, feeds, **options):
    session = cb.Session(queue, proto, provider=("opencl", options), cpu_fallback=False)
    (y,) = session.run(feeds).values()
    return y.get()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6, 3e38])
@pytest.mark.parametrize(("channels", "pad"), [(32, 1), (21, 0)])
def test_one_bad_pixel_changes_only_its_neighbours(queue, kernels, value, channels, pad):
    x, w = normal(1, channels, 38, 29), normal(40, channels, 3, 3) / 17
    # These take every place in a block of 4x4, and the corners.
    for y, z in [*((2 + 9 * m, 1 + 7 * n) for m in range(4) for n in range(4)), (0, 28), (37, 0)]:
        x[0, y % channels, y, z] = value
    g = Graph()
    proto = g.model({g.node("Conv", g.input(x), g.weight(w), pads=[pad] * 4): FLOAT})
    padded = np.pad(x[0].astype(float), [(0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    with np.errstate(invalid="ignore"):
        expected = np.einsum("cyxij,kcij->kyx", windows, w)[None]
    assert_allclose(
        ours(queue, proto, g.feeds, kernels=kernels), expected, rtol=1e-3, atol=2e-4 * 9
    )


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(
    ("taps", "strides", "dilations"),
    [((1, 3), (1, 2), (1, 1)), ((3, 3), (2, 2), (1, 1)), ((2, 3), (3, 2), (1, 3)),
     ((3, 3), (1, 4), (64, 2)), ((4, 1), (2, 2), (1, 1))],
)  # fmt: skip
def test_a_nan_in_a_transposed_convolution(queue, kernels, taps, strides, dilations):
    x, g = normal(1, 2, 4, 5), Graph()
    x[0, 1, 2, 2] = np.nan
    w = g.weight(normal(2, 3, *taps))
    proto = g.model(
        {g.node("ConvTranspose", g.input(x), w, strides=strides, dilations=dilations): FLOAT}
    )
    (expected,) = plain_run(proto, g.feeds).values()
    assert np.isnan(expected).sum() == 3 * np.prod(taps)
    assert_allclose(ours(queue, proto, g.feeds, kernels=kernels), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 4, 4), (2, 4, 3), (4,)])
def test_gemm_with_any_rank(queue, shape):
    graph = f"(float{list(shape)} a, float[4, 5] b, float[5] c) => (float[] y)"
    proto = model(graph + "{ y = Gemm<transA = 1, beta = 2.0>(a, b, c) }", 29)
    a, b, c = normal(*shape), normal(4, 5), normal(5)
    expected = (a.swapaxes(-1, -2) if a.ndim > 1 else a) @ b + 2 * c
    assert_allclose(ours(queue, proto, {"a": a, "b": b, "c": c}), expected, atol=1e-5, strict=True)


def test_a_quotient_by_a_reciprocal_is_refined_until_it_is_exact(queue):
    source = (
        programs.source_of("ops/functions.cl")
        + """
        kernel void divide(global const float *a, global const float *b, global float *q) {
            const int i = get_global_id(0);
            q[i] = refined_quotient(a[i], b[i], q[i]);
        }"""
    )
    b, whole = (x.ravel().astype("f") for x in np.mgrid[1:200, -99:99])
    a, b = np.append(whole * b, np.float32([1, 0, np.inf])), np.append(b, np.float32([0, 0, 2]))
    with np.errstate(all="ignore"):
        rough, exact = a * (1 / b), a / b
    assert (np.floor(rough) < exact).any()
    buffers = [buffer_of(queue, x) for x in (a, b, rough)]
    cl.Program(queue.context, source).build("-w -DLANES=1").divide(queue, a.shape, None, *buffers)
    assert_array_equal(contents(queue, buffers[2], "f"), exact)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
def test_erf_of_integers(queue, dtype):
    proto = model(f"({dtype}[13] x) => ({dtype}[13] y) {{ y = Erf(x) }}", 9)
    feeds = {"x": np.arange(-6, 7).astype(dtype)}
    assert_array_equal(ours(queue, proto, feeds), ReferenceEvaluator(proto).run(None, feeds)[0])


def test_a_misspelt_attribute(queue):
    graph = "(float[1, 1, 4] x) => (float[] y) { y = MaxPool<kernel_shape = [2], stride = [2]>(x) }"
    with pytest.raises(cb.BridgeError, match=r"MaxPool node.*has the attribute 'stride'"):
        cb.Session(queue, model(graph), provider="opencl")


@pytest.mark.parametrize(("operator", "dtype"), [("Max", "f"), ("Min", "f"), ("Max", "i4")])
def test_a_long_chain_of_maxima_builds(queue, kernels, operator, dtype):
    g, values = Graph(), (9 * normal(2, 33)).astype(dtype)
    if dtype == "f":
        values[0, 3] = values[1, 5] = np.nan
    names = [g.input(x) for x in values]
    for _ in range(40):
        names.append(g.node(operator, *names[-2:]))
    found = ours(queue, g.model({names[-1]: values.dtype}), g.feeds, kernels=kernels)
    assert_array_equal(found, getattr(np, operator.lower())(values, 0))


@pytest.mark.skipif(machine.SIMULATED, reason="the simulator would allocate it")
def test_an_input_beyond_the_kernels_reach(queue):
    graph = "(uint8[N, 1080, 1920, 3] x) => (uint8 y) { y = ReduceMax<keepdims = 0>(x) }"
    x = np.broadcast_to(np.uint8(1), (350, 1080, 1920, 3))
    with pytest.raises(cb.BridgeError, match=r"input 'x'.*can address only 2,1.*smaller input"):
        ours(queue, model(graph), x)
