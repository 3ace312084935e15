import cv2
import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import clbridge as cb
from tests.support import machine, reference
from tests.support.memory import late_fill, nothing_is_made, tensor_of

pytestmark = [pytest.mark.sweep(sample=1), pytest.mark.any_system]

LONGEST = 50 if machine.SIMULATED else 200


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def in_frame(logits, geometry):
    """[C, H, W] by OpenCV: cut the content out, resize it, turn it back. NaN outside the roi."""
    left, top, width, height = geometry.content
    x, y, *size = geometry.roi
    back = reference.UPRIGHT[{6: 8, 8: 6}.get(geometry.orientation, geometry.orientation)]
    frame = np.full((len(logits), *geometry.frame_size[::-1]), np.nan)
    for plane, target in zip(logits.astype("f8"), frame, strict=True):
        content = plane[top : top + height, left : left + width]
        target[y : y + size[1], x : x + size[0]] = back(
            cv2.resize(content, size[::-1] if geometry.orientation > 4 else size)
        )
    return frame


@pytest.mark.kernels
@given(
    st.integers(1, 21), st.integers(1, 4), st.integers(1, 40), st.sampled_from("ef"), st.booleans()
)
def test_against_numpy(queue, kernels, classes, height, width, dtype, channels_last):
    logits = np.rint(noise(2, classes, height, width)).astype(dtype)  # Many ties.
    x = (
        tensor_of(queue, np.moveaxis(logits, 1, 3)).transpose((0, 3, 1, 2))
        if channels_last
        else tensor_of(queue, logits)
    )
    assert_array_equal(
        cb.class_map(x, kernels=kernels).get(), logits.argmax(1).astype("u1"), strict=True
    )
    assert_array_equal(cb.binary_mask(x, kernels=kernels).get(), logits > 0, strict=True)
    assert_array_equal(
        cb.binary_mask(x[:, 0], -1, kernels=kernels).get().view("u1"), logits[:, 0] > -1
    )


@pytest.mark.kernels
@given(
    st.integers(4, LONGEST),
    st.integers(4, 20),
    st.integers(1, 8),
    st.sampled_from("ef"),
    st.booleans(),
)
def test_the_letterbox_is_undone(queue, kernels, width, height, orientation, dtype, whole):
    fmt = cb.FrameFormat(
        "rgb",
        width,
        height,
        orientation=orientation,
        roi=None if whole else (1, 2, width - 3, height - 2),
    )
    geometry, logits = (
        cb.PreprocessSpec(40, 24, fit="letterbox").geometry(fmt),
        noise(1, 3, 24, 40).astype(dtype),
    )
    expected, x = in_frame(logits[0], geometry), tensor_of(queue, logits)
    ranked = np.sort(expected, axis=0)
    clear = ~(ranked[-1] - ranked[-2] < 1e-3)
    labels = cb.class_map(x, geometry=geometry, kernels=kernels).get()[0]
    assert_array_equal(labels[clear], expected.argmax(0)[clear])
    clear = ~(np.abs(expected - 0.3) < 1e-3)
    mask = cb.binary_mask(x, 0.3, geometry=geometry, kernels=kernels).get()[0]
    assert_array_equal(mask[clear], (expected > 0.3)[clear])


def test_coarse_logits_a_crop_and_a_geometry_for_each_image(queue, kernels):
    logits, fmt = noise(2, 4, 8, 8), cb.FrameFormat("rgb", 96, 64)
    geometry = [cb.PreprocessSpec(32, 32, fit=fit).geometry(fmt) for fit in ("stretch", "crop")]
    labels = cb.class_map(tensor_of(queue, logits), geometry=geometry, kernels=kernels).get()
    stretched, cropped = (
        cv2.resize(np.moveaxis(image, 0, 2), (width, 64)).argmax(2)
        for image, width in zip(logits, (96, 64), strict=True)
    )
    assert_array_equal(labels, [stretched, np.pad(cropped, ((0, 0), (16, 16)))])


@pytest.mark.kernels
def test_many_classes_and_values_that_are_not_finite(queue, kernels):
    logits = np.zeros((1, 300, 1, 4), "f")
    logits[0, 299, 0, 0], logits[0, 0, 0, 1], logits[0, :, 0, 2], logits[0, 7, 0, 3] = (
        1,
        np.nan,
        np.nan,
        np.inf,
    )
    x, same = (
        tensor_of(queue, logits),
        cb.PreprocessSpec(4, 1).geometry(cb.FrameFormat("rgb", 4, 1)),
    )
    for geometry in (None, same):
        assert_array_equal(
            cb.class_map(x, geometry=geometry, kernels=kernels).get(),
            np.int32([[[299, 1, 0, 7]]]),
            strict=True,
        )


@pytest.mark.kernels
def test_instance_masks(either_queue, kernels):
    geometry = cb.PreprocessSpec(40, 40, fit="letterbox").geometry(cb.FrameFormat("rgb", 60, 30))
    prototypes, weights = noise(2, 5, 20, 20), noise(2, 3, 5)
    boxes = np.float32([[[0, 0, 60, 30], [41.2, 4, 10.5, 20], [np.nan, 0, 60, 30]]] * 2)
    operands = (tensor_of(either_queue, a) for a in (prototypes, weights, boxes))
    count = tensor_of(either_queue, np.int32([3, 1]))
    masks = cb.instance_masks(*operands, geometry, count=count, kernels=kernels).get()
    logits = np.einsum("bnm,bmyx->bnyx", weights, prototypes)[:, :, 5:15]
    expected = np.array([[cv2.resize(plane, (60, 30)) > 0 for plane in image] for image in logits])
    rows, columns = np.ogrid[:30, :60]
    expected[0, 1] &= (columns >= 10.5) & (columns < 41.2) & (rows >= 4) & (rows < 20)
    expected[0, 2] = expected[1, 1:] = False
    assert_array_equal(masks, expected)


def test_it_waits_on_the_device_and_reuses_out(either_queue, monkeypatch):
    x, other = (
        tensor_of(either_queue, np.zeros((1, 4, 4), "f")),
        cl.CommandQueue(either_queue.context),
    )
    out = cb.binary_mask(x)
    assert not out.get().any()
    with (
        late_fill(other, x.base_data, np.float32(3), opens_itself=False) as event,
        nothing_is_made(monkeypatch),
    ):
        assert cb.binary_mask(x, out=out, wait_for=event) is out
    assert out.get().all()


@pytest.mark.parametrize("level", [0.3, 0.7, 0.9])
def test_resizing_lifts_no_flat_area_over_the_threshold(queue, kernels, level):
    spec, fmt = cb.PreprocessSpec(640, 640, fit="letterbox"), cb.FrameFormat("rgb", 1920, 1080)
    flat = tensor_of(queue, np.full((1, 160, 160), level, "f"))
    assert not cb.binary_mask(flat, level, geometry=spec.geometry(fmt), kernels=kernels).get().any()


def test_wrong_arguments(queue):
    x, spec = tensor_of(queue, noise(2, 3, 4, 4)), cb.PreprocessSpec(4, 4)
    with pytest.raises(ValueError, match=r"\[B, C, H, W\]"):
        cb.class_map(x[0])
    with pytest.raises(ValueError, match="sizes"):
        cb.class_map(x, geometry=[spec.geometry(cb.FrameFormat("rgb", n, n)) for n in (8, 9)])
    with pytest.raises(ValueError, match="overlaps"):
        cb.class_map(x, out=x.base_data)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["f", "f2"])
def test_volumes(queue, kernels, dtype):
    values = noise(2, 3, 4, 5, 19).astype(dtype)
    for view in lambda x: x, lambda x: x.transpose((0, 4, 2, 1, 3))[::-1, :, 1:]:
        x, expected = view(tensor_of(queue, values)), view(values)
        assert_array_equal(cb.class_map(x, kernels=kernels).get(), expected.argmax(1))
        assert_array_equal(cb.binary_mask(x, 0.5, kernels=kernels).get(), expected > 0.5)
    with pytest.raises(ValueError, match="holds volumes"):
        cb.class_map(x, geometry=cb.PreprocessSpec(8, 8).geometry(cb.FrameFormat("rgb", 9, 9)))
