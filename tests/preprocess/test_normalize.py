"""``normalize``, against NumPy in double precision."""

import warnings

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.opencl import queues
from clbridge.plans import recorder
from tests.support import machine
from tests.support.memory import Foreign, late_fill, tensor_of

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"]
BOTH = pytest.mark.parametrize("percentiles", [(1, 99.8), None], ids=["percentiles", "mean"])


def expected(x, percentiles=(1, 99.8), axes=None):
    x, over = x.astype("d"), {"axis": axes, "keepdims": True}
    with warnings.catch_warnings(action="ignore"):
        least, most = np.nanmin(x, **over), np.nanmax(x, **over)
        if percentiles is None:
            low, span = np.nanmean(x, **over), np.nanstd(x, **over)
        else:
            low, high = np.nanpercentile(x, percentiles, **over)
            low, span = np.where(low < high, [low, high - low], [least, most - least])
        return (x - low) / np.where(least < most, span, 1)


def check(queue, x, percentiles=(1, 99.8), axes=None, view=lambda x: x, **keywords):
    found = cb.normalize(view(tensor_of(queue, x)), percentiles, axes=axes, **keywords).get()
    assert (found.dtype, found.shape) == ("f", view(x).shape)
    assert_allclose(found, expected(view(x), percentiles, axes), 2e-6, 2e-6)


def noise(queue, shape, dtype):
    """Values over the type's whole range. Floats have some NaN."""
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    if dtype == "d" and not queues.info_of(queue).profile.doubles:
        pytest.skip("the device has no doubles")
    if dtype.kind != "f":
        x = random.integers(0, 256, (*shape, dtype.itemsize), "u1").view(dtype)[..., 0]
        return x.view("u1") > 200 if dtype.kind == "b" else x
    x = np.where(random.random(shape) < 0.1, np.nan, random.normal(0, 100, shape)).astype(dtype)
    return np.where(random.random(shape) < 0.5, x, -x)


@pytest.mark.sweep(sample=4)
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["u2", "i1", "f2", "i8"] if machine.BRIEF else DTYPES)
def test_every_type(queue, kernels, dtype):
    for percentiles in (1, 99.8), (0, 100), None:
        check(queue, noise(queue, (2, 1501), dtype), percentiles, 1, kernels=kernels)
        check(queue, noise(queue, (3, 37), dtype), percentiles, -1, kernels=kernels)


@pytest.mark.kernels
@BOTH
def test_a_group_of_several_parts(queue, percentiles):
    check(queue, noise(queue, (17_001,), "u2"), percentiles, kernels="gpu")


@pytest.mark.sweep(sample=2)
@pytest.mark.large
@BOTH
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4", "f8"])
def test_volumes(queue, kernels, dtype, percentiles):
    check(queue, noise(queue, (140, 181, 190), dtype), percentiles, kernels=kernels)


@given(st.data())
def test_any_axes_and_strides(queue, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 40]), max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    steps = [slice(None, None, data.draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape]
    axes = tuple(axis for axis in order if data.draw(st.booleans()))
    percentiles = data.draw(st.sampled_from([None, (1, 99.8), (0, 50), (25, 75)]))
    x = noise(queue, shape, data.draw(st.sampled_from(["u2", "f4"])))
    x = x % 5 if data.draw(st.booleans()) else x
    kernels = data.draw(st.sampled_from(machine.KERNEL_SHAPES))
    view = lambda x: x.transpose(tuple(order))[(*steps, ...)]  # noqa: E731
    check(queue, np.asarray(x), percentiles, axes, view, kernels=kernels)


@pytest.mark.sweep(sample=1)
@BOTH
@pytest.mark.parametrize("count", [301, 5001])
class TestHardValues:
    def test_sparse_constant_and_missing(self, queue, kernels, count, percentiles):
        x = np.zeros((4, count), "f")
        x[0, 7], x[1], x[2], x[3, 1:] = 5, 0.1, np.nan, np.nan
        check(queue, x, percentiles and (1, 99), 1, kernels=kernels)
        found = cb.normalize(tensor_of(queue, x), percentiles, axes=1, nan=-3, kernels=kernels)
        assert_array_equal(found.get()[1:3, 0], [0, -3])

    def test_infinities(self, queue, kernels, count, percentiles):
        x = np.random.default_rng(0).random((2, count), "f")
        x[0, : count // 10], x[0, -1], x[1] = np.inf, -np.inf, np.inf
        finite = x[0, count // 10 : -1]
        stand_in = np.clip(x[0], finite.min(), finite.max())
        wanted = expected(stand_in)[count // 10 : -1] if percentiles else expected(finite, None)
        found = cb.normalize(tensor_of(queue, x), percentiles, axes=1, kernels=kernels).get()
        assert_allclose(found[0, count // 10 : -1], wanted, atol=2e-6)
        assert_array_equal(found[np.isinf(x)], x[np.isinf(x)])

    def test_huge_and_tiny_floats(self, queue, kernels, count, percentiles):
        x = np.random.default_rng(0).uniform(-1, 1, (3, count)) * [[3.4e38], [1e-28], [1]]
        x[2] += 1e6
        check(queue, x.astype("f"), percentiles, 1, kernels=kernels)

    def test_large_integers_keep_their_detail(self, queue, kernels, count, percentiles):
        detail = np.random.default_rng(0).integers(0, 1000, count)
        found = cb.normalize(tensor_of(queue, detail - 2**62), percentiles, kernels=kernels)
        assert_allclose(found.get(), expected(detail, percentiles), atol=2e-6)


@pytest.mark.parametrize("count", [501, 5001])
def test_a_percentile_that_falls_on_an_element_is_not_moved_by_rounding(queue, kernels, count):
    x = np.zeros(count, "f")
    x[: count // 500] = 1e30
    check(queue, x, (1, 99.8), kernels=kernels)


@pytest.mark.large
def test_the_deviation_of_many_values_with_an_outlier(queue, kernels):
    x = np.random.default_rng(0).normal(1e4, 1, 2**23).astype("f")
    x[5] = -1e5
    check(queue, x, None, kernels=kernels)


@BOTH
def test_long_launches_are_split(queue, kernels, monkeypatch, percentiles):
    monkeypatch.setattr(recorder, "MAX_WORK", 10**5)
    for shape in (5, 70_000), (700, 9):
        check(queue, noise(queue, shape, "u2"), percentiles, 1, kernels=kernels)


def test_it_waits_for_its_input_and_not_for_the_device(either_queue):
    queue, other = either_queue, cl.CommandQueue(either_queue.context)
    x, out = (tensor_of(queue, np.arange(5000, dtype=dtype)) for dtype in ("u2", "f"))
    with late_fill(other, x.base_data, np.uint8(7), opens_itself=False) as event:
        assert cb.normalize(x, out=out, wait_for=[event]) is out
    assert_array_equal(out.get(), 0)


def test_other_libraries_arrays_and_empty_ones(queue):
    x = noise(queue, (9, 11), "u2")
    for source in cla.to_device(queue, x), Foreign(tensor_of(queue, x)):
        assert_allclose(cb.normalize(source).get(), expected(x), atol=2e-6)
    assert cb.normalize(tensor_of(queue, x)[:0]).shape == (0, 11)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"percentiles": (99, 1)}, "a lower and a higher number"),
        ({"percentiles": 99}, "a lower and a higher number"),
        ({"percentiles": (0, 101)}, "from 0 to 100"),
        ({"axes": 2}, "axis 2 is out of bounds"),
        ({"axes": (1, -1)}, "repeated axis"),
        ({"axes": 0.5}, "axes must be an integer"),
        ({"nan": "zero"}, "nan must be a number"),
        ({"x": np.zeros(3)}, "from_dlpack"),
    ],
)
def test_bad_arguments(queue, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.normalize(**{"x": tensor_of(queue, np.zeros((2, 3), "f"))} | keywords)


def test_bad_tensors(queue):
    x = tensor_of(queue, np.zeros((2, 4), "f"))
    with pytest.raises(TypeError, match="not with complex64"):
        cb.normalize(x.view("c8"))
    with pytest.raises(ValueError, match="out overlaps x"):
        cb.normalize(x, out=x)
