"""Against OpenCV and Pillow themselves."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import clbridge as cb
from tests.support import accuracy, cases, frames, reference
from tests.support.memory import buffer_of

pytestmark = [pytest.mark.sweep(sample=1), pytest.mark.costly]


@pytest.mark.parametrize(("name", "limit"), [("rgb", 1.5), ("nv12", 2.5)])
@pytest.mark.parametrize(("interpolation", "antialias"), cases.FILTERS)
@pytest.mark.large
def test_real_photos(queue, data, name, limit, interpolation, antialias):
    from_reference, from_library = accuracy.errors(
        queue, "auto", data, name, interpolation, antialias
    )
    assert from_reference <= 0.01
    if (name, interpolation, antialias) == ("rgb", "cubic", True) and limit < from_library < 1.9:
        pytest.xfail(
            "Pillow clips a cubic's overshoot between its two passes; clbridge, after both"
        )
    assert from_library <= limit


@pytest.mark.parametrize("interpolation", accuracy.OPENCV)
@given(st.tuples(*[st.integers(1, 120)] * 4))
def test_the_reference_means_what_opencv_means(interpolation, sizes):
    picture = np.dstack(frames.random_components("rgb", *sizes[:2])).astype("f8")
    theirs = cv2.resize(picture, sizes[2:], interpolation=accuracy.OPENCV[interpolation])
    # OpenCV's area filter leaves out any tap that covers under a thousandth of a pixel.
    assert_allclose(reference.resize(picture, *sizes[2:], interpolation), theirs, atol=0.05)


@pytest.mark.parametrize("name", ["nv12", "nv21", "i420", "yv12", "yuy2", "uyvy"])
def test_yuv_layouts_are_opencvs(queue, name):
    parts = frames.random_components(name, 32, 16)
    parts[0] = parts[0].clip(16)  # OpenCV clamps luma before the matrix.
    block = frames.tight(name, parts)
    shaped = block.reshape(16, 32, 2) if name in frames.YUV_422 else block.reshape(24, 32)
    theirs = cv2.cvtColor(shaped, getattr(cv2, f"COLOR_YUV2RGB_{name.upper()}"))
    spec = cb.PreprocessSpec(32, 16, scale=1, layout="nhwc")
    ours = cb.Preprocessor(queue, spec)(buffer_of(queue, block), frames.format_of(name, 32, 16))
    assert_allclose(ours.get()[0], theirs, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_are_pillows(queue, kernels, orientation):
    pixels = np.dstack(frames.random_components("rgb", 35, 19))
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    spec = cb.PreprocessSpec(*upright.size, scale=1, layout="nhwc", dtype="uint8")
    fmt = cb.FrameFormat("rgb", 35, 19, orientation=orientation)
    assert_array_equal(
        cb.Preprocessor(queue, spec, kernels=kernels)(buffer_of(queue, pixels), fmt).get()[0],
        upright,
    )
