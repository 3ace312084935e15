import math

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.plans import recorder
from clbridge.postprocess import sorting
from tests.support.memory import buffer_of, late_fill, nothing_is_made, placements, tensor_of
from tests.support.models import model, plain_run

pytestmark = pytest.mark.sweep(sample=1)

TOPK = model("(float[R, N] x, int64[1] k) => (float[R, K] v, int64[R, K] i) { v, i = TopK(x, k) }")


def softmax(x):
    shares = np.exp(x.astype(np.float64) - x.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


@pytest.mark.kernels
@given(
    st.data(), st.lists(st.integers(1, 3), max_size=3), st.integers(1, 300), st.sampled_from("ef")
)
def test_against_onnx_runtime(queue, kernels, data, batch, n, code):
    shape, k, dtype = (*batch, n), data.draw(st.integers(1, n)), np.dtype(code)
    offset, strides, size = data.draw(
        placements(shape, dtype.itemsize).filter(
            lambda p: np.gcd.reduce([p[0], *p[1], 4]) >= dtype.itemsize
        )
    )
    raw = np.full(size, 255, np.uint8)
    scores = np.ndarray(shape, dtype, raw, offset, strides)
    scores[...] = np.random.default_rng(n).integers(-40, 40, shape) / 4  # Many ties.
    x = cb.wrap(queue, buffer_of(queue, raw), shape, dtype, offset=offset, strides=strides)
    expected = plain_run(TOPK, {"x": scores.astype("f").reshape(-1, n), "k": np.int64([k])})

    values, indices = cb.topk(x, k, kernels=kernels)
    assert_array_equal(indices.get(), expected["i"].astype("i4").reshape(*batch, k), strict=True)
    assert_array_equal(values.get(), expected["v"].reshape(*batch, k), strict=True)
    shares, _ = cb.topk(x, k, softmax=True, kernels=kernels)
    assert_allclose(shares.get(), np.take_along_axis(softmax(scores), indices.get(), -1), rtol=1e-5)


@pytest.mark.parametrize("k", [1, 5, 250_000])
def test_a_large_vocabulary(queue, kernels, k):
    scores = np.random.default_rng(0).standard_normal((2, 250_000), np.float32) * 3 + 1000
    values, indices = cb.topk(tensor_of(queue, scores), k, softmax=True, kernels=kernels)
    order = np.argsort(-scores, kind="stable")[:, :k]
    assert_array_equal(indices.get(), order)
    assert_allclose(values.get(), np.take_along_axis(softmax(scores), order, -1), rtol=2e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("k", [1, 31, 33, 100, 331])
@pytest.mark.costly
def test_the_gpu_shape_in_many_short_launches(queue, monkeypatch, k):
    """With tiny limits, a short row needs three merges, and every launch is split."""
    monkeypatch.setattr(sorting, "RUN_KEYS", 32)
    monkeypatch.setattr(sorting, "FAN_IN", 3)
    monkeypatch.setattr(recorder, "MAX_WORK", 10**4)
    scores = np.random.default_rng(k).integers(-40, 40, (2, 331)).astype("f") / 4
    values, indices = cb.topk(tensor_of(queue, scores), k, softmax=True, kernels="gpu")
    order = np.argsort(-scores, kind="stable")[:, :k]
    assert_array_equal(indices.get(), order)
    assert_allclose(values.get(), np.take_along_axis(softmax(scores), order, -1), rtol=1e-5)


@pytest.mark.sweep
@pytest.mark.costly
def test_millions_in_order_take_no_long_launch_in_the_gpu_shape(queue, monkeypatch):
    scores, sizes = np.random.default_rng(0).permutation(2_000_000).astype("f"), {}

    def launch(queue, kernel, grid, *others, real=cl.enqueue_nd_range_kernel):
        sizes.setdefault(kernel.function_name, []).append(math.prod(grid))
        return real(queue, kernel, grid, *others)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    _, indices = cb.topk(tensor_of(queue, scores), len(scores), kernels="gpu")
    assert_array_equal(indices.get(), np.argsort(-scores))
    assert all(sum(items) >= len(scores) / 8 for items in sizes.values()), "all of it is parallel"
    assert max(sizes["merge_runs"]) < len(scores)


def test_millions_of_tiny_shares_still_count(queue, kernels):
    scores = np.r_[0, np.full(4_000_000, -17)].astype("f")
    values, _ = cb.topk(tensor_of(queue, scores), 1, softmax=True, kernels=kernels)
    assert_allclose(values.get(), 1 / (1 + 4e6 * np.exp(-17)), rtol=2e-5)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("scores", "order", "shares"),
    [
        ([np.nan, 0, -np.inf, 0], [1, 3, 2, 0], [0.5, 0.5, 0, np.nan]),
        ([np.nan, np.nan, np.nan, -np.inf], [3, 0], [1, np.nan]),
        ([1, np.inf, np.inf], [1, 2, 0], [0.5, 0.5, 0]),
        ([-np.inf, -np.inf], [0, 1], [0.5, 0.5]),
        ([-0.0, 0.0], [0], [0.5]),
        ([np.nan, np.nan], [0], [np.nan]),
    ],
)
def test_scores_that_are_not_finite(queue, kernels, scores, order, shares):
    x = tensor_of(queue, np.float32(scores))
    values, indices = cb.topk(x, len(order), softmax=True, kernels=kernels)
    assert indices.get().tolist() == order
    assert_array_equal(values.get(), shares)


def test_empty_results(queue):
    assert cb.topk(tensor_of(queue, np.zeros((0, 5), "f")), 2)[0].get().shape == (0, 2)
    assert cb.topk(tensor_of(queue, np.zeros((3, 5), "f")), 0)[1].get().shape == (3, 0)


def test_it_waits_on_the_device_and_reuses_out(either_queue, kernels, monkeypatch):
    x = tensor_of(either_queue, np.zeros(8, "f"))
    out, other = cb.topk(x, 2, kernels=kernels), cl.CommandQueue(either_queue.context)
    with (
        late_fill(other, x.base_data, np.float32(3), opens_itself=False) as event,
        nothing_is_made(monkeypatch),
    ):
        for _ in range(20):
            assert cb.topk(x, 2, out=out, wait_for=[event], kernels=kernels)[0] is out[0]
    assert out[0].get().tolist() == [3, 3]


def test_wrong_arguments(queue):
    x = tensor_of(queue, np.zeros((1, 10, 1, 1), "f"))
    with pytest.raises(ValueError, match=r"only 1 values.*Reshape"):
        cb.topk(x, 5)
    with pytest.raises(ValueError, match="k must be at least 0"):
        cb.topk(x, -1)
    with pytest.raises(TypeError, match="float32 or float16"):
        cb.topk(x.view("i4"), 1)
    with pytest.raises(TypeError, match="wrap"):
        cb.topk(x.base_data, 1)
    with pytest.raises(ValueError, match="overlaps"):
        cb.topk(x, 1, out=(x, tensor_of(queue, np.zeros(x.shape, "i4"))))
