import dataclasses

import cv2
import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.preprocess.test_sources import image_of
from tests.support import cases, frames, reference
from tests.support.memory import F, buffer_of, contents, nothing_is_made, tensor_of

pytestmark = [pytest.mark.sweep(sample=1), pytest.mark.any_system]

SPEC = cb.PreprocessSpec(8, 8, mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))
ORDER, TYPE = cl.channel_order, cl.channel_type
# Nearly every example compiles a program, so the other formats are swept only by `-m long`.
SWEPT = "gray", "rgb", "bgra", "gbrp", "nv12", "yv12"


def noise(*shape):
    """A picture on 0..1, with some of it out of range."""
    return np.random.default_rng(sum(shape)).uniform(-0.2, 1.2, shape).astype("f")


def expected_planes(fmt, picture, method=("linear", False)):
    """The rows of bytes for an upright RGB picture on 0..1, by the float64 reference."""
    name, floating = fmt.name, frames.is_float(fmt.name)
    size = (fmt.height, fmt.width) if fmt.orientation > 4 else (fmt.width, fmt.height)
    rgb = reference.resize((picture if floating else picture.clip(0, 1)) * 255.0, *size, *method)
    rgb = rgb if floating else rgb.clip(0, 255)
    rgb = reference.UPRIGHT[{6: 8, 8: 6}.get(fmt.orientation, fmt.orientation)](rgb)
    parts = frames.encoded(rgb, fmt.matrix, fmt.range, name)
    if name in frames.YUV_422:  # The spare luma of an odd row repeats the last.
        parts[0] = np.pad(parts[0], ((0, 0), (0, fmt.width % 2)), "edge")
    planes = frames.planes(name, parts, alpha=frames.white_of(name))
    return [plane[::-1] if fmt.bottom_up else plane for plane in planes]


def assert_same_samples(name, ours, expected):
    ours, expected = (
        np.ravel(block).view(frames.dtype_of(name)).astype("f8") for block in (ours, expected)
    )
    if frames.is_float(name):
        assert_allclose(ours, expected, rtol=2**-10 * name.endswith("16"), atol=1e-5)
        return
    error = np.abs(ours - expected) / (64 if name == "p010" else 1)
    # float32 is good to about a fiftieth of a 16-bit step, so more of those samples are near a tie.
    ties = error.size // (100 if frames.bits_of(name) < 16 else 25)
    assert error.max() <= 1 and error.sum() <= 2 + ties, "only a tie may round the other way"


def check(queue, kernels, fmt, picture, method, layout="nchw", channels="rgb"):
    spec = dataclasses.replace(
        SPEC, interpolation=method[0], antialias=method[1], layout=layout, channels=channels
    )
    values = np.float32((picture - spec.mean) / spec.std)[None]
    buffer = buffer_of(queue, np.full(fmt.nbytes, 7, np.uint8))
    x = tensor_of(queue, values if layout == "nhwc" else np.moveaxis(values, 3, 1))
    cb.to_frame(x, fmt, spec, out=buffer, kernels=kernels)
    planes = expected_planes(fmt, picture[..., :: 1 if channels == "rgb" else -1], method)
    if fmt.pitch is None:
        expected = np.concatenate([plane.ravel() for plane in planes])
    else:
        expected = frames.pitched(planes, fmt.pitch, fmt.offsets, 7)
    assert_same_samples(fmt.name, contents(queue, buffer), expected)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.kernels if name in SWEPT else pytest.mark.long)
        for name in frames.ALL_NAMES
    ],
)
@settings(max_examples=15)
@given(st.data(), st.integers(1, 40), st.integers(1, 12), st.sampled_from(cases.FILTERS))
def test_against_the_reference(queue, kernels, name, data, columns, rows, method):
    fmt, _, _ = data.draw(cases.pitched_frames(name, whole=True))
    order = data.draw(st.sampled_from([("nchw", "rgb"), ("nhwc", "bgr")]))
    check(queue, kernels, fmt, noise(rows, columns, 3), method, *order)


@pytest.mark.sweep(sample=10)
@pytest.mark.kernels
@pytest.mark.parametrize("name", frames.ALL_NAMES)
def test_every_format(queue, kernels, name):
    """Odd on both axes, and wide enough for whole vectors."""
    check(queue, kernels, frames.format_of(name, 71, 5), noise(3, 40, 3), ("linear", False))


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("name", ["bgr", "nv21"])
@pytest.mark.parametrize(
    ("tensor", "frame", "method"),
    [
        ((1600, 21), (3203, 41), ("linear", False)),
        ((300, 9), (1500, 70), ("cubic", False)),
        ((1400, 150), (701, 33), ("cubic", True)),
        ((90, 300), (45, 7), ("linear", True)),
    ],
)
def test_several_strips_and_bands(queue, kernels, name, tensor, frame, method):
    for orientation in (1, 3):
        fmt = frames.format_of(name, *frame, orientation=orientation)
        check(queue, kernels, fmt, noise(*tensor[::-1], 3), method)


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("name", ["p010", "yuv422p10le", "yuv420p12le", "yuv444p16le", "rgb48le"])
@pytest.mark.parametrize("levels", ["limited", "full"])
def test_deep_samples_survive_a_round_trip(queue, kernels, name, levels):
    """Chroma is moderate, because YUV outside the RGB cube is clamped."""
    colour = {"matrix": "bt2020", "range": levels} if name in frames.YUV else {}
    fmt, parts = cb.FrameFormat(name, 70, 30, **colour), frames.random_components(name, 70, 30)
    top = frames.white_of(name) + 1
    if colour:
        parts = [parts[0] // 2 + top // 4, *(c // 8 + top // 16 * 7 for c in parts[1:])]
    block, spec = frames.tight(name, parts), dataclasses.replace(SPEC, width=70, height=30)
    x = cb.Preprocessor(queue, spec, kernels=kernels)(buffer_of(queue, block), fmt)
    back = cb.to_frame(x, fmt, spec, kernels=kernels).get()
    assert back.dtype == np.uint16
    assert_array_equal(back.ravel(), block.view(np.uint16))


@pytest.mark.parametrize(
    ("name", "kept"), [("rgbaf32", (np.nan, np.inf, -np.inf)), ("rgbaf16", (0, 65504, -65504))]
)
def test_floats_are_not_clamped(queue, kernels, name, kept):
    picture = (noise(2, 19, 3) * 1000 - 500).astype(frames.dtype_of(name))
    picture[0, 0] = np.nan, np.inf, -np.inf
    x = tensor_of(queue, np.moveaxis(picture, 2, 0)[None].copy())
    frame = cb.to_frame(x, cb.FrameFormat(name, 19, 2), kernels=kernels).get()[0]
    picture[0, 0] = kept
    assert_array_equal(frame, np.dstack([picture, np.ones_like(picture[..., 0])]), strict=True)


def test_a_masked_pixel_reaches_only_its_neighbours(queue, kernels):
    picture = np.ones((12, 40), "f")
    picture[6, 21] = np.nan
    x = tensor_of(queue, picture[None, None])
    frame = cb.to_frame(x, cb.FrameFormat("grayf32", 120, 36), kernels=kernels).get()[0, ..., 0]
    assert np.isnan(frame[18:21, 63:66]).all()
    frame[16:23, 61:68] = 1
    assert_allclose(frame, 1, rtol=1e-6)


def test_white(queue, kernels):
    x = tensor_of(queue, np.float32([[[[-1, 0.2, 1, 2]]]]))
    for name, white, expected in [
        ("gray16", 4095, [0, 819, 4095, 4095]),
        ("gray16", 100_000, [0, 20_000, 65535, 65535]),
        ("rgb48le", 1000, [0, 200, 1000, 1000]),
        ("grayf32", 255, [-255, 51, 255, 510]),
    ]:
        frame = cb.to_frame(x, cb.FrameFormat(name, 4, 1, white=white), kernels=kernels).get()
        assert frame[0, 0, :, -1].tolist() == expected


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["uyvy", "p010"])
def test_an_odd_roi_in_new_memory(queue, kernels, name):
    """The picture is not resized, so that a CPU reads whole vectors where it can."""
    fmt, grey = frames.format_of(name, 81, 6, roi=(3, 1, 70, 4)), noise(4, 70).clip(0, 1)
    made = cb.to_frame(tensor_of(queue, grey[None, None]), fmt, kernels=kernels).get()
    whole = np.dstack([np.pad(grey, ((1, 1), (3, 8)))] * 3)
    expected = expected_planes(frames.format_of(name, 81, 6), whole)
    assert_same_samples(name, made, np.concatenate([plane.ravel() for plane in expected]))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "orders", "kind"),
    [
        ("bgra", [ORDER.BGRA], TYPE.UNORM_INT8),
        ("rgba64le", [ORDER.RGBA], TYPE.UNSIGNED_INT16),
        ("rgbaf16", [ORDER.RGBA], TYPE.HALF_FLOAT),
        ("yuy2", [ORDER.RGBA], TYPE.UNORM_INT8),
        ("nv12", [ORDER.R, ORDER.RG], TYPE.UNORM_INT8),
        ("p010", [ORDER.R], TYPE.UNORM_INT16),
    ],
)
def test_images_get_what_buffers_get(either_queue, kernels, name, orders, kind):
    queue, x = either_queue, tensor_of(either_queue, noise(1, 3, 3, 20))
    for keywords in ({}, {"roi": (3, 1, 30, 6), "bottom_up": True}):
        fmt = frames.format_of(name, 38, 8, **keywords)
        before = frames.planes(name, frames.random_components(name, 38, 8))
        buffer = buffer_of(queue, np.concatenate([plane.ravel() for plane in before]))
        cb.to_frame(x, fmt, out=buffer, kernels=kernels)
        before = before if len(orders) == len(before) else [np.vstack(before)]
        images = [image_of(queue, *pair, kind) for pair in zip(before, orders, strict=True)]
        done = cb.to_frame(x, fmt, out=images if images[1:] else images[0], kernels=kernels)
        after = [np.empty_like(rows) for rows in before]
        for rows, image in zip(after, images, strict=True):
            cl.enqueue_copy(queue, rows, image, origin=(0, 0), region=image.shape, wait_for=[done])
        assert_array_equal(np.concatenate([a.ravel() for a in after]), contents(queue, buffer))


def test_wrong_images(queue, guard):
    x, zeros = tensor_of(queue, noise(2, 3, 4, 4)), np.zeros((4, 32), np.uint8)
    image = image_of(queue, zeros, ORDER.RGBA, TYPE.HALF_FLOAT)
    for picture, fmt, message in [
        (x, cb.FrameFormat("rgbaf16", 4, 4), "2 pictures"),
        (x[:1], cb.FrameFormat("rgbaf32", 4, 4), "'rgbaf16'"),
        (x[:1], cb.FrameFormat("rgba", 4, 4), "layout in memory"),
        (x[:1], cb.FrameFormat("rgbaf16", 5, 4), "4x4 image"),
    ]:
        with pytest.raises(ValueError, match=message):
            cb.to_frame(picture, fmt, out=image)
    assert guard.calls["kernel"] == guard.calls["copy"] == 0


def test_a_round_trip_through_a_letterbox_is_exact(queue, kernels, monkeypatch):
    pixels, fmt = np.dstack(frames.random_components("bgr", 40, 22)), cb.FrameFormat("bgr", 40, 22)
    spec = dataclasses.replace(SPEC, width=40, height=40, fit="letterbox", dtype="float16")
    x = cb.Preprocessor(queue, spec)([buffer_of(queue, p) for p in (pixels, ~pixels)], [fmt] * 2)
    out = cb.to_frame(x, fmt, spec, kernels=kernels)
    assert_array_equal(out.get(), [pixels, ~pixels])
    with nothing_is_made(monkeypatch):
        assert cb.to_frame(x[::-1], fmt, spec, out=out, kernels=kernels) is out
    assert_array_equal(out.get(), [~pixels, pixels])


@pytest.mark.kernels
def test_only_what_the_picture_covers_is_written(queue, kernels):
    fmt, white = (
        frames.format_of("nv12", 40, 8, roi=(3, 1, 20, 4), range="full"),
        np.ones((1, 1, 2, 2), "f"),
    )
    planes = [tensor_of(queue, np.full((rows, 40), 7, "u1")) for rows in (8, 4)]
    cb.to_frame(tensor_of(queue, white), fmt, out=planes, kernels=kernels)
    luma, chroma = np.full((8, 40), 7), np.full((4, 40), 7)
    luma[1:5, 3:23], chroma[:3, 2:24] = 255, 128
    assert_array_equal(planes[0].get(), luma)
    assert_array_equal(planes[1].get(), chroma)
    new = cb.to_frame(tensor_of(queue, white), fmt, kernels=kernels).get()[0]
    assert_array_equal(new, np.r_[(luma.ravel() == 255) * 255, [128] * 160])
    crop = cb.PreprocessSpec(2, 2, fit="crop", channels="gray")
    made = cb.to_frame(tensor_of(queue, white), cb.FrameFormat("gray", 4, 2), crop, kernels=kernels)
    assert made.get()[0, ..., 0].tolist() == [[0, 255, 255, 0]] * 2


def test_against_opencv(queue, kernels):
    picture = cv2.GaussianBlur(noise(90, 160, 3), (0, 0), 3)
    x, fmt = tensor_of(queue, np.moveaxis(picture, 2, 0)[None]), frames.format_of("i420", 400, 220)
    theirs = cv2.cvtColor(
        cv2.resize(np.rint(picture * 255).astype("u1"), (400, 220)), cv2.COLOR_RGB2YUV_I420
    )
    assert_allclose(
        cb.to_frame(x, fmt, kernels=kernels).get()[0].astype(int), theirs.ravel(), atol=2
    )


def test_values_that_are_not_finite(queue, kernels):
    x = tensor_of(queue, np.float32([[[[np.nan, np.inf, -np.inf, 0.5]]]]))
    assert cb.to_frame(x, cb.FrameFormat("gray", 4, 1), kernels=kernels).get().ravel().tolist() == [
        0,
        255,
        0,
        128,
    ]


def test_wrong_arguments(queue, guard):
    x, fmt, block = (
        tensor_of(queue, noise(1, 3, 4, 4)),
        cb.FrameFormat("rgb", 4, 4),
        np.zeros(48, "u1"),
    )
    for arguments, out, message in [
        ((x, fmt), buffer_of(queue, block[1:]), "needs 48 bytes"),
        ((x, fmt), buffer_of(queue, block, F.READ_ONLY), "READ_ONLY"),
        ((x, fmt), x.base_data, "overlaps"),
        ((x[:, :2], fmt), None, "1 or 3"),
        ((x, cb.FrameFormat("rgb48le", 4, 4)), buffer_of(queue, block), "needs 96 bytes"),
        ((x, frames.format_of("nv12", 4, 4, offsets=(0, 8))), None, "overlaps"),
        ((tensor_of(queue, noise(2, 3, 4, 4)), fmt), buffer_of(queue, block), "2 pictures"),
    ]:
        with pytest.raises(ValueError, match=message):
            cb.to_frame(*arguments, out=out)
    assert guard.calls["kernel"] == 0


def test_a_missing_plane(queue):
    x, fmt = tensor_of(queue, noise(1, 3, 4, 4)), frames.format_of("nv12", 4, 4)
    whole = buffer_of(queue, np.zeros(24, "u1"))
    for out in ((whole, None), (None, whole), (None,)):
        with pytest.raises(TypeError, match="part of out is None"):
            cb.to_frame(x, fmt, out=out)
    with pytest.raises(ValueError, match="out is empty"):
        cb.to_frame(x, fmt, out=())
