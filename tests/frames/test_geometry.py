import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.frames.taps import taps
from tests.support import cases, reference


def geometry(frame, *size, **keywords):
    return cb.PreprocessSpec(*size, **keywords).geometry(cb.FrameFormat("rgb", *frame))


def test_a_letterbox_rounds_as_ultralytics_does():
    found = geometry((3775, 1571), 1280, 1280, fit="letterbox")
    assert found.content == (0, 373, 1280, 533)
    assert_allclose(found.to_frame([0, 373, 1280, 906]), [0, 0, 3775, 1571], atol=1e-9)
    assert_allclose(found.to_frame([[-5, 0, 640, 2000]], clip=True), [[0, 0, 1887.5, 1571]])


def test_other_letterboxes():
    assert geometry((1920, 1080), 640, 640, fit="letterbox", align="top-left").content == (
        0,
        0,
        640,
        360,
    )
    tight = geometry((1920, 1080), 640, 640, fit="letterbox", pad_multiple=32)
    assert (tight.tensor_size, tight.content) == ((640, 384), (0, 12, 640, 360))
    assert geometry((30000, 1), 64, 64, fit="letterbox").content == (0, 31, 64, 1)


def test_crops_round_as_torchvision_and_hugging_face_do():
    assert geometry((451, 300), 224, 224, fit="crop", crop_fraction=0.95).content == (
        -64,
        -6,
        353,
        235,
    )
    assert geometry(
        (451, 300), 224, 224, fit="crop", crop_fraction=0.95, align="center-floor"
    ).content[:2] == (-64, -5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mark_is_found_where_the_geometry_says(orientation):
    fmt = cb.FrameFormat("rgb", 40, 30, roi=(4, 2, 30, 20), orientation=orientation)
    spec, picture = (
        cb.PreprocessSpec(60, 60, fit="letterbox", interpolation="nearest", pad=0),
        np.zeros((30, 40, 3)),
    )
    picture[5:9, 10:17] = 255
    rows, columns = np.nonzero(reference.levels(picture, spec, fmt)[..., 0])
    box, found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], spec.geometry(fmt)
    assert_allclose(found.to_tensor([10, 5, 17, 9]), box)
    assert_allclose(found.to_frame(box), [10, 5, 17, 9])
    assert_allclose(found.to_tensor(found.to_frame([[[1, 2], [3, 4]]])), [[[1, 2], [3, 4]]])
    assert found.to_frame(np.zeros((0, 4))).shape == (0, 4)


@given(st.integers(1, 5000), st.integers(1, 700), st.sampled_from(cases.FILTERS))
def test_taps_stay_inside_and_sum_to_one(source, target, method):
    found = taps(
        source, target, range(target), method[0], antialias=method[1], enlarging=target > source
    )
    assert_allclose(found.weights.sum(axis=1), 1)
    assert found.start[0] >= 0 and found.start[-1] + found.count <= source
    assert (np.diff(found.start) >= 0).all()
