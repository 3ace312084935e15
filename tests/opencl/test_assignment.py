"""Assigning to a view of a tensor, against NumPy."""

import itertools

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import clbridge as cb
from clbridge.opencl import queues
from clbridge.plans.strided import NUMBERS
from tests.support import machine
from tests.support.memory import F, Foreign, buffer_of, contents, late_fill, placements, tensor_of

PAIRS = list(itertools.product(NUMBERS, repeat=2))


def values_for(source, target):
    """NumPy leaves it open what a float becomes that is outside an integer's range."""
    random = np.random.default_rng(0)
    if source.kind != "f":
        values = random.integers(-(2**63), 2**63, 60) >> random.integers(0, 64, 60)
        return values.astype(source)
    if target.kind in "iu":
        most = 0.99 * min(np.iinfo(target).max, float(np.finfo(source).max))
        return (random.uniform(-(target.kind == "i"), 1, 60) ** 5 * most).astype(source)
    # Rounding these to float32 first would give another float16.
    ties = [1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40]
    special = [0, -0.0, np.nan, np.inf, -np.inf, 1e300, 65519, 1e-6, *ties]
    return np.r_[special, random.normal(0, 1000, 50)].astype(source)


@pytest.mark.sweep(sample=12)
@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(("source", "target"), PAIRS[:: 5 if machine.BRIEF else 1], ids=str)
def test_it_casts_as_numpy_does(queue, source, target):
    value, expected = values_for(source, target).reshape(6, 10), np.ones((7, 20), target)
    x = tensor_of(queue, expected)
    if source != target and "d" in (source, target) and not queues.info_of(queue).profile.doubles:
        with pytest.raises(TypeError, match="cannot compute with float64"):
            x[1:, ::2] = tensor_of(queue, value)
        return
    x[1:, ::2], expected[1:, ::2] = tensor_of(queue, value), value
    assert_array_equal(x.get(), expected)


@given(st.data())
def test_any_strides_and_offsets(queue, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), max_size=4)))
    tensors, arrays = [], []
    for dtype in data.draw(st.sampled_from([("f4", "u2"), ("u1", "i4"), ("u2", "u2")])):
        offset, strides, size = data.draw(placements(shape, np.dtype(dtype).itemsize))
        raw = np.random.default_rng(size).integers(0, 256, size, "u1")
        place = {"offset": offset, "strides": strides}
        tensors.append(cb.wrap(queue, buffer_of(queue, raw), shape, dtype, **place))
        arrays.append(np.ndarray(shape, dtype, raw, **place))
    tensors[0][...], arrays[0][...] = tensors[1], arrays[1]
    assert_array_equal(contents(queue, tensors[0].base_data), arrays[0].base)


@pytest.mark.kernels
def test_broadcasting_overlap_and_other_values(queue):
    row = np.arange(5, dtype="i2")

    def change(x, upload):
        x[1:] = x[:-1]
        x[:, ::-1] = x
        x[::2] = upload(row)
        x[1, :, None] = upload(row[None, :, None] * 3)
        x[2:, 1] = 7.5
        x[3, ::2] = [1, 2, 3]
        x[:, 4:] = np.arange(8.0)[::2, None]
        x[1:] += 1
        x[:0] = upload(row)
        return x

    start = np.arange(20, dtype="f").reshape(4, 5)
    found = change(tensor_of(queue, start), lambda a: cla.to_device(queue, a.copy()))
    assert_array_equal(found.get(), change(start, np.array))


def test_a_value_in_a_write_only_buffer(queue):
    x = tensor_of(queue, np.zeros(6, "f"))
    x[::2] = tensor_of(queue, np.arange(3, dtype="u1"), F.WRITE_ONLY)
    assert_array_equal(x.get(), [0, 0, 1, 0, 2, 0])


def test_it_waits_for_the_value_and_not_for_the_device(either_queue):
    queue, other = either_queue, cl.CommandQueue(either_queue.context)
    x, value = tensor_of(queue, np.zeros(8, "f")), tensor_of(other, np.zeros(4, "u1"))
    with late_fill(other, value.base_data, np.uint8(7), opens_itself=False) as event:
        value.add_event(event)
        x[::2] = value
        x[1::2] = 1
    assert_array_equal(x.get(), [7, 1] * 4)


def test_bad_values_change_nothing(queue):
    x, elsewhere = tensor_of(queue, np.ones((2, 4), "f")), cl.Context([queue.device])
    for value, message in [
        (tensor_of(queue, np.zeros(3, "f")), r"\[3\] cannot be broadcast to \[2, 2\]"),
        (tensor_of(queue, np.zeros((3, 2, 2), "f")), "cannot be broadcast"),
        (tensor_of(queue, np.zeros(2, "c8")), "not with complex64"),
        (Foreign(x), "from_dlpack"),
        (tensor_of(cl.CommandQueue(elsewhere), np.zeros(2, "f")), "queue_for"),
        (cla.zeros(cl.CommandQueue(elsewhere), 2, "f"), "queue_for"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            x[:, ::2] = value
    assert_array_equal(x.get(), 1)
