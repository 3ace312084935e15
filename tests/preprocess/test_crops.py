import dataclasses
import math
from fractions import Fraction

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.preprocess.test_sources import image_of
from tests.support import accuracy, cases, frames, reference
from tests.support.memory import buffer_of, tensor_of

pytestmark = [pytest.mark.sweep(sample=1), pytest.mark.any_system]

SPEC = cb.PreprocessSpec(16, 12, scale=1)
PICTURE, FORMAT = np.dstack(frames.random_components("rgb", 60, 40)), cb.FrameFormat("rgb", 60, 40)


def has_doubles(queue):
    return "cl_khr_fp64" in queue.device.extensions


def exact_resize(row, size, interpolation, antialias):
    """What the libraries' nearest and area filters would make of one row, if they never rounded."""
    scale, half, last = Fraction(row.size, size[0]), Fraction(1, 2), row.size - 1
    if interpolation == "area" and not antialias and scale >= 1:  # No pixel is picked here.
        return accuracy.library_resize(row, size, interpolation, antialias)

    def result(i):
        centre, first = (i + half) * scale, math.floor(i * scale)
        if interpolation == "nearest":
            return row[0, math.floor(centre) if antialias else first]
        if antialias:
            reach = max(scale, 1) * half
            start, stop = (math.floor(centre + side + half) for side in (-reach, reach))
            return row[0, start:stop].mean()
        share = float(max(i + 1 - (first + 1) / scale, 0))
        return row[0, first] * (1 - share) + row[0, min(first + 1, last)] * share

    return np.array([[result(i) for i in range(size[0])]])


def rounding_decides(spec, fmt):
    """Whether the libraries' result hangs on how doubles round, in its size or in a sample."""
    geometry = spec.geometry(fmt)
    source, target = geometry.roi[2:][:: -1 if fmt.orientation > 4 else 1], geometry.content[2:]
    fitted = (Fraction(source[1 - axis] * target[axis], source[axis]) for axis in (0, 1))
    if spec.fit != "stretch" and any(length.denominator == 2 for length in fitted):
        return True
    if spec.interpolation not in ("nearest", "area"):
        return False
    # Where it enlarges, OpenCV's area filter starts from the pixel that its nearest filter takes.
    method = spec.interpolation if spec.antialias else "nearest", spec.antialias
    for before, after in zip(source, target, strict=True):
        ramp = np.arange(before, dtype="f")[None]
        theirs = accuracy.library_resize(ramp, (after, 1), *method)
        if np.abs(theirs - exact_resize(ramp, (after, 1), *method)).max() > 0.25:
            return True
    return False


@pytest.mark.kernels
def test_three_boxes_at_once_equal_three_calls(queue, kernels, guard):
    preprocess, source = cb.Preprocessor(queue, SPEC, kernels=kernels), buffer_of(queue, PICTURE)
    boxes = tensor_of(queue, np.float32([[4, 6, 36, 30], [10.7, 5.2, 19.1, 9], [50, -8, 75, 20]]))
    batch = preprocess.crops(source, FORMAT, boxes)
    assert guard.calls["kernel"] == {"cpu": 1, "gpu": 2}[kernels]  # A GPU first places the boxes.
    rois = (4, 6, 32, 24), (10, 5, 10, 4), (50, 0, 10, 20)
    singles = [preprocess(source, dataclasses.replace(FORMAT, roi=roi)).get() for roi in rois]
    assert_allclose(batch.get(), np.concatenate(singles), atol=0.002)
    assert preprocess.crops(source, FORMAT, boxes[:0]).get().shape == (0, 3, 12, 16)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["rgb48le", "rgbaf16", "yuv422p12le"])
def test_wide_samples(queue, kernels, name):
    """A CPU reads the small box in windows, and the large one pixel by pixel."""
    parts, fmt = frames.random_components(name, 61, 9), frames.format_of(name, 61, 9)
    source, rois = buffer_of(queue, frames.tight(name, parts)), [(0, 0, 61, 9), (54, 3, 7, 6)]
    boxes = tensor_of(queue, np.int32([(x, y, x + w, y + h) for x, y, w, h in rois]))
    batch = cb.Preprocessor(queue, SPEC, kernels=kernels).crops(source, fmt, boxes).get()
    rgb = frames.decoded(name, parts, fmt.matrix, fmt.range)
    for crop, roi in zip(batch, rois, strict=True):
        expected = reference.levels(rgb, SPEC, dataclasses.replace(fmt, roi=roi))
        assert_allclose(reference.as_levels(crop, SPEC), expected, atol=0.002)


@pytest.mark.kernels
@pytest.mark.parametrize("method", cases.FILTERS, ids=str)
@given(st.data())
def test_against_the_reference(queue, kernels, method, data):
    fmt, block, rgb = data.draw(cases.pitched_frames("rgb" if method[1] else "nv12", whole=True))
    spec = data.draw(cases.specs([method]))
    xs, ys = (
        st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True)
        for n in (fmt.width, fmt.height)
    )
    boxes = np.int32([np.ravel([data.draw(xs), data.draw(ys)], "F") for _ in range(2)])
    preprocess = cb.Preprocessor(queue, spec, kernels=kernels)
    batch = preprocess.crops(buffer_of(queue, block), fmt, tensor_of(queue, boxes.T.copy()).T).get()
    for crop, (x1, y1, x2, y2) in zip(batch, boxes, strict=True):
        part = dataclasses.replace(fmt, roi=(min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)))
        assume(has_doubles(queue) or not rounding_decides(spec, part))
        assert_allclose(
            reference.as_levels(crop, spec), reference.levels(rgb, spec, part), atol=0.005
        )


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("antialias", [False, True], ids=["OpenCV", "Pillow"])
@pytest.mark.parametrize("interpolation", ["nearest", "area"])
def test_samples_between_two_pixels_fall_as_in_the_libraries(
    queue, kernels, interpolation, antialias
):
    """A device without doubles cannot repeat their rounding, and must give the exact answer."""
    resize = accuracy.library_resize if has_doubles(queue) else exact_resize
    row = np.random.default_rng(0).integers(0, 256, (1, 480), np.uint8)
    widths, source = range(1, row.size + 1), buffer_of(queue, row)
    boxes = tensor_of(queue, np.int32([[0, 0, width, 1] for width in widths]))

    for target in (18, 33, 50, 105, 224):
        spec = cb.PreprocessSpec(
            target, 1, interpolation=interpolation, antialias=antialias, channels="gray", scale=1
        )
        preprocess = cb.Preprocessor(queue, spec, kernels=kernels)
        ours = preprocess.crops(source, cb.FrameFormat("gray", row.size, 1), boxes).get()
        expected = [
            resize(row[:, :width].astype("f"), (target, 1), interpolation, antialias)
            for width in widths
        ]
        assert_allclose(ours[:, 0], expected, atol=0.005, err_msg=f"to {target} pixels")


@pytest.mark.kernels
def test_boxes_with_nothing_in_them_give_padding(queue, kernels):
    nothing = [[5, 5, 5, 9], [70, 0, 90, 9], [np.nan, 0, 9, 9], [np.inf, 0, np.inf, 9]]
    boxes = tensor_of(queue, np.float16([[*nothing, [-np.inf, -9, np.inf, 99], [0, 0, 9, 9]]]))
    preprocess, source = cb.Preprocessor(queue, SPEC, kernels=kernels), buffer_of(queue, PICTURE)
    batch = preprocess.crops(source, FORMAT, boxes, count=tensor_of(queue, np.int32([5]))).get()
    assert (batch[[0, 1, 2, 3, 5]] == 114).all()
    assert_allclose(batch[4], preprocess(source, FORMAT).get()[0], atol=0.002)


def test_crops_of_an_image(queue, kernels):
    pixels, fmt = np.dstack([PICTURE, PICTURE[..., 0]]), cb.FrameFormat("rgba", 60, 40)
    image = image_of(
        queue, pixels.reshape(40, -1), cl.channel_order.RGBA, cl.channel_type.UNORM_INT8
    )
    preprocess, boxes = (
        cb.Preprocessor(queue, SPEC, kernels=kernels),
        tensor_of(queue, np.int32([[3, 4, 50, 33]])),
    )
    assert_array_equal(
        preprocess.crops(image, fmt, boxes).get(),
        preprocess.crops(buffer_of(queue, pixels), fmt, boxes).get(),
    )


def test_crops_of_planes_in_separate_images(queue, kernels):
    parts, fmt = frames.random_components("nv12", 60, 40), frames.format_of("nv12", 60, 40)
    images = [
        image_of(queue, rows, cl.channel_order.R, cl.channel_type.UNORM_INT8)
        for rows in frames.planes("nv12", parts)
    ]
    boxes = tensor_of(queue, np.int32([[3, 4, 50, 33]]))
    (crop,) = cb.Preprocessor(queue, SPEC, kernels=kernels).crops(images, fmt, boxes).get()
    rgb = frames.decoded("nv12", parts, fmt.matrix, fmt.range)
    expected = reference.levels(rgb, SPEC, dataclasses.replace(fmt, roi=(3, 4, 47, 29)))
    assert_allclose(reference.as_levels(crop, SPEC), expected, atol=0.005)


def test_wrong_boxes(queue):
    preprocess, source = cb.Preprocessor(queue, SPEC), buffer_of(queue, PICTURE)
    with pytest.raises(ValueError, match=r"\[N, 4\]"):
        preprocess.crops(source, FORMAT, tensor_of(queue, np.zeros((2, 3, 4), "f")))
    with pytest.raises(TypeError, match="float32"):
        preprocess.crops(source, FORMAT, tensor_of(queue, np.zeros((3, 4))))
    with pytest.raises(ValueError, match="one int32"):
        preprocess.crops(
            source,
            FORMAT,
            tensor_of(queue, np.zeros((3, 4), "f")),
            count=tensor_of(queue, np.int64(1)),
        )


@pytest.mark.sweep
def test_millions_of_taps_lose_no_level(queue, kernels):
    spec, fmt = (
        cb.PreprocessSpec(1, 1, scale=1, interpolation="area"),
        frames.format_of("nv12", 3840, 2160, range="full"),
    )
    source = buffer_of(queue, np.repeat(np.uint8([201, 201, 128]), 3840 * 1080))
    boxes = tensor_of(queue, np.int32([[0, 0, 3840, 2160]]))
    assert_allclose(
        cb.Preprocessor(queue, spec, kernels=kernels).crops(source, fmt, boxes).get(),
        201,
        atol=0.02,
    )
