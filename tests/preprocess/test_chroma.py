"""``chroma_location``, in reading and in writing, against zimg."""

import shutil
import subprocess

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.frames.format import CHROMA_LOCATIONS
from tests.support import machine
from tests.support.memory import buffer_of, noise, tensor_of
from tests.support.models import unary

WIDTH, HEIGHT = 40, 12
COLOURS = {"matrix": "bt709", "range": "limited"}
SPEC = cb.PreprocessSpec(WIDTH, HEIGHT, scale=1)


def zimg(samples, source, target, location):
    machine.need("ffmpeg", shutil.which("ffmpeg"), "FFmpeg is not installed")
    options = f"filter=bilinear:min=709:m=709:rin=tv:r=tv:cin={location}:c={location}"
    words = f"""ffmpeg -v error -f rawvideo -pix_fmt {source} -s {WIDTH}x{HEIGHT} -i -
        -vf zscale={options},format={target} -f rawvideo -"""
    done = subprocess.run(words.split(), input=samples.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.uint16 if "le" in target else np.uint8)


def frame(name, **fields):
    return cb.FrameFormat(name, WIDTH, HEIGHT, **COLOURS, **fields)


def samples_of(fmt):
    return noise(0, fmt.nbytes) // 4 + 96


@pytest.mark.kernels
@pytest.mark.parametrize("location", CHROMA_LOCATIONS)
@pytest.mark.parametrize("name", ["yuv420p", "yuv422p"])
def test_reading(queue, kernels, name, location):
    fmt, preprocess = (
        frame(name, chroma_location=location),
        cb.Preprocessor(queue, SPEC, kernels=kernels),
    )
    full = zimg(samples := samples_of(fmt), name, "yuv444p16le", location)
    expected = preprocess(buffer_of(queue, full), frame("yuv444p16le")).get()
    assert_allclose(preprocess(buffer_of(queue, samples), fmt).get(), expected, atol=0.05)


@pytest.mark.kernels
@pytest.mark.parametrize("location", CHROMA_LOCATIONS)
@pytest.mark.parametrize("name", ["yuv420p", "yuv422p10le"])
def test_writing(queue, kernels, name, location):
    x = tensor_of(queue, noise(0, (2, 3, HEIGHT, WIDTH)).astype("f"))
    full = cb.to_frame(x, frame("yuv444p16le"), SPEC).get()[1]
    found = cb.to_frame(x, frame(name, chroma_location=location), SPEC, kernels=kernels).get()[1]
    assert_allclose(found, zimg(full, "yuv444p16le", name, location), atol=1)


@pytest.mark.parametrize("name", ["nv12", "nv21", "p010", "yuy2", "uyvy"])
@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (7, 5)])
def test_other_layouts_agree_with_planes(queue, kernels, name, size):
    planar = {"p010": "yuv420p10le", "yuy2": "yuv422p", "uyvy": "yuv422p"}.get(name, "i420")
    spec = cb.PreprocessSpec(*size, scale=1)
    x, results = tensor_of(queue, noise(0, (1, 3, *size[::-1])) / np.float32(4) + 96), []
    for own in (name, planar):
        fmt = cb.FrameFormat(own, *size, **COLOURS, chroma_location="left")
        written = cb.to_frame(x, fmt, spec, kernels=kernels)
        results.append(cb.Preprocessor(queue, spec, kernels=kernels)(written, fmt).get())
    assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("way", ["image", "crops", "warps", "tiles", "shrunk"])
def test_every_reader_honours_it(queue, kernels, way):
    fmt = frame("nv12", chroma_location="topleft")
    preprocess = cb.Preprocessor(queue, SPEC, kernels=kernels)
    source = buffer_of(queue, samples := samples_of(fmt))
    expected = preprocess(source, fmt).get()
    if way == "image":
        found = preprocess(cl.image_from_array(queue.context, samples.reshape(-1, WIDTH)), fmt)
    elif way == "crops":
        found = preprocess.crops(source, fmt, tensor_of(queue, np.float32([[0, 0, WIDTH, HEIGHT]])))
    elif way == "warps":
        found = preprocess.warps(source, fmt, tensor_of(queue, np.eye(3, dtype="f")[None]))
    elif way == "tiles":
        copy = unary("Identity", "float[N, 3, 8, 8]")
        session = cb.Session(queue, copy, provider=("opencl", {"kernels": kernels}))
        found = cb.Tiler(session, cb.PreprocessSpec(8, 8, scale=1), overlap=1)(source, fmt)
    else:
        small = cb.PreprocessSpec(4, 2, scale=1, interpolation="area")
        found = cb.Preprocessor(queue, small, kernels=kernels)(source, fmt)
        expected = expected.reshape(1, 3, 2, 6, 4, 10).mean((3, 5))
    assert_allclose(found.get(), expected, atol=0.01)


def test_mistakes():
    with pytest.raises(ValueError, match="cannot honour chroma_location"):
        cb.to_onnx(SPEC, frame("nv12", chroma_location="left"))
    with pytest.raises(ValueError, match="only for YUV"):
        cb.FrameFormat("rgb", 2, 2, chroma_location="left")
    with pytest.raises(ValueError, match="'topleft'"):
        frame("nv12", chroma_location="middle")
