"""The image task: formats, ranges, alpha and luma."""

import gc
import weakref

import cv2
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.support import frames
from tests.support.memory import buffer_of, contents, noise, tensor_of
from tests.support.models import model, unary

pytestmark = pytest.mark.filterwarnings("error::clbridge.errors.GuessWarning")

COPY = unary("Identity", "float[N, 3, H, W]")
TWICE = """(float[N, C, H, W] x) => (float[N, C, A, B] y) <float[4] scales = {1, 1, 2, 2}> {
    y = Resize(x, , scales) }"""
RGBA = noise(0, (12, 16, 4))


def results(pipeline, source, fmt):
    """Those of the first call, of a replay, and of a stream."""
    called = [pipeline(source, fmt) for _ in range(4)]
    return [x.get()[0] for x in (called[0], called[-1], *pipeline.stream([source], fmt))]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("bgra", "u1", 255), ("rgba64le", "u2", 65535), ("rgbaf16", "f2", 1), ("rgbaf32", "f4", 1)],
)
def test_alpha_is_carried_over(load, queue, name, dtype, white):
    pixels = (RGBA * (white / 255)).astype(dtype)
    pipeline = cb.Pipeline(load(COPY), cb.PreprocessSpec(16, 12), task="image")
    for found in results(pipeline, tensor_of(queue, pixels), cb.FrameFormat(name, 16, 12)):
        assert_array_equal(found[..., 3], pixels[..., 3], strict=True)
        assert_allclose(found.astype(float), pixels, atol=white / 1000)


@pytest.mark.parametrize("in_image", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_alpha_follows_the_roi_and_the_orientation(queue, orientation, in_image):
    fmt = cb.FrameFormat("rgba", 16, 12, roi=(3, 2, 8, 6), orientation=orientation, bottom_up=True)
    pixels = np.dstack([RGBA[..., :3], RGBA[..., 0]])
    source = cl.image_from_array(queue.context, pixels, 4) if in_image else buffer_of(queue, pixels)
    spec = cb.PreprocessSpec(8, 8, fit="letterbox")
    pipeline = cb.Pipeline(cb.Session(queue, COPY, provider="cpu"), spec, task="image")
    found = pipeline(source, fmt).get()[0]
    assert found.shape == ((8, 6, 4) if orientation > 4 else (6, 8, 4))
    assert_array_equal(found[..., 3], found[..., 0])
    assert sorted(found[..., 0].ravel()) == sorted(pixels[::-1][2:8, 3:11, 0].ravel())


@pytest.mark.parametrize("options", [{}, {"overlap": 2}])
def test_alpha_is_enlarged_with_the_picture(load, queue, options):
    spec = cb.PreprocessSpec(8, 8) if options else cb.PreprocessSpec(16, 12)
    pipeline = cb.Pipeline(load(TWICE), spec, task="image", **options)
    for found in results(pipeline, buffer_of(queue, RGBA), cb.FrameFormat("rgba", 16, 12)):
        assert_array_equal(found[..., :3], RGBA[..., :3].repeat(2, 0).repeat(2, 1))
        assert_allclose(found[..., 3], cv2.resize(RGBA[..., 3], (32, 24)), atol=1)


def test_alpha_is_cut_as_a_crop_and_a_border_cut_the_picture(load, queue):
    graph = """(float[1, 3, 12, 12] x) => (float[1, 3, 8, 8] y) <int64[2] start = {2, 2},
        int64[2] stop = {-2, -2}, int64[2] axes = {2, 3}> { y = Slice(x, start, stop, axes) }"""
    pipeline = cb.Pipeline(load(graph), cb.PreprocessSpec(12, 12, fit="crop"), "image", border=2)
    for found in results(pipeline, buffer_of(queue, RGBA), cb.FrameFormat("rgba", 16, 12)):
        assert_array_equal(found, RGBA[2:10, 4:12])


def test_another_format_does_not_take_padding_for_alpha(load, queue):
    pipeline = cb.Pipeline(load(COPY), cb.PreprocessSpec(16, 12), "image", output_format="bgra")
    for found in results(pipeline, buffer_of(queue, RGBA), cb.FrameFormat("rgb0", 16, 12)):
        assert_array_equal(found, np.dstack([RGBA[..., 2::-1], np.full((12, 16), 255)]))


def test_yuv_stays_yuv_and_loses_its_pitch(load, queue):
    planes = frames.tight("nv12", frames.encoded(RGBA[..., :3] // 4 + 96, "bt709")).reshape(18, 16)
    colours = {"matrix": "bt709", "range": "limited"}
    source = buffer_of(queue, np.pad(planes, [(0, 0), (0, 8)]))
    pipeline, out = cb.Pipeline(load(COPY), cb.PreprocessSpec(16, 12), "image"), 0 * planes
    out = buffer_of(queue, out)
    for _ in range(4):
        pipeline(source, cb.FrameFormat("nv12", 16, 12, pitch=24, **colours), out=out)
        assert pipeline.result_format == cb.FrameFormat("nv12", 16, 12, **colours)
        assert_array_equal(contents(queue, out), planes.ravel())
        cl.enqueue_fill_buffer(queue, out, np.uint8(0), 0, out.size)
    with pytest.raises(ValueError, match="nv12 needs a matrix and a range"):
        pipeline = cb.Pipeline(load(COPY), cb.PreprocessSpec(16, 12), "image", output_format="nv12")
        pipeline(buffer_of(queue, RGBA), cb.FrameFormat("rgba", 16, 12))


@pytest.mark.kernels
def test_an_auto_range_is_each_frames_own(load, queue):
    graph = unary("Log", "float[1, 1, 12, 16]")
    spec, fmt = cb.PreprocessSpec(16, 12, channels="gray"), cb.FrameFormat("gray", 16, 12)
    pipeline = cb.Pipeline(load(graph), spec, task="image", output_range="auto")
    source = tensor_of(queue, RGBA[..., 0])
    for divisor in (1, 2, 3, 8):
        source.set(pixels := RGBA[..., 0] // divisor)
        logs = np.log(np.where(pixels, pixels, pixels[pixels > 0].min()).astype(float))
        expected = 255 * (logs - logs.min()) / np.ptp(logs)
        assert_allclose(pipeline(source, fmt).get()[0, :, :, 0], expected, atol=0.51)
    assert not pipeline(source.fill(9), fmt).get().any()


@pytest.mark.parametrize("ends", [(-1, 1), (-100, -90), (255, 0)])
@pytest.mark.filterwarnings("error")
def test_a_stated_range(queue, ends):
    graph = f"""(float[1, 3, H, W] x) => (float[1, 3, H, W] y)
        <float low = {{{ends[0]}}}, float span = {{{ends[1] - ends[0]}}}> {{
        scaled = Mul(x, span)  y = Add(scaled, low) }}"""
    session = cb.Session(queue, model(graph), provider="cpu")
    pipeline = cb.Pipeline(session, cb.PreprocessSpec(16, 12), task="image", output_range=ends)
    found = pipeline(tensor_of(queue, RGBA[..., :3]), cb.FrameFormat("rgb", 16, 12))
    assert_array_equal(found.get()[0], RGBA[..., :3])


@pytest.mark.kernels
def test_a_luma_model_in_tiles_keeps_the_colour(load, queue):
    rgb = cv2.resize(RGBA[:3, :4, :3] // 2 + 64, (16, 12))
    spec = cb.PreprocessSpec(8, 8, channels="gray")
    pipeline = cb.Pipeline(load(TWICE), spec, task="image", overlap=2)
    found = pipeline(tensor_of(queue, rgb), cb.FrameFormat("rgb", 16, 12)).get()[0]
    ours = cv2.cvtColor(found, cv2.COLOR_RGB2YCrCb)
    theirs = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)
    assert_allclose(ours[..., 0], theirs[..., 0].repeat(2, 0).repeat(2, 1), atol=1)
    cubic = cv2.resize(theirs, (32, 24), interpolation=cv2.INTER_CUBIC)
    assert_allclose(ours[..., 1:], cubic[..., 1:], atol=2)


def test_a_dropped_pipeline_frees_its_session_without_the_collector(queue):
    session = cb.Session(queue, unary("Identity", "float[1, 3, 8, 8]"))
    alive = weakref.ref(session)
    gc.disable()
    try:
        cb.Pipeline(session, cb.PreprocessSpec(8, 8), task="image", tile=True)
        del session
        assert alive() is None
    finally:
        gc.enable()
