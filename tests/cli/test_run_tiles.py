import json

import av
import cv2
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from tests.support import frames
from tests.support.models import model, plain_run, unary

INVERT = model("""(float[2, 3, 48, 48] x) => (float[2, 3, 48, 48] y) <float one = {1}> {
    y = Sub(one, x) }""")


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(network, source, *flags):
        if isinstance(network, onnx.ModelProto):
            onnx.save(network, network := "model.onnx")
        if isinstance(source, np.ndarray):
            Image.fromarray(source).save(source := "photo.png")
        return command("run", network, source, "--task", "image", "-o", "out", "--json", *flags)

    return run


def saved(out):
    return np.array(Image.open(json.loads(out)["output"]))


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("provider", ["cpu", "opencl"])
@pytest.mark.costly
@pytest.mark.large
def test_waifu2x_keeps_the_whole_picture(run, data, provider):
    path, rgb = data / "models" / "waifu2x_upconv7.onnx", frames.photo(data, "chelsea")[:71, :101]
    status, out, err = run(path, rgb, "--tile", "--size", 64, "--provider", provider)
    assert status == 0, err
    assert "seems to trim 7 pixels" in err
    x = np.pad(rgb, [(7, 7), (7, 7), (0, 0)], "reflect").transpose(2, 0, 1)[None] / np.float32(255)
    (y,) = plain_run(path, {"input": x}).values()
    assert_allclose(saved(out), y[0].transpose(1, 2, 0).clip(0, 1) * 255, atol=0.53)


def test_a_model_of_the_luma_keeps_the_colour(run, data):
    path = data / "models" / "super_resolution.onnx"
    rgb = frames.photo(data, "coffee")[60:284, 180:450]
    status, out, err = run(path, rgb, "--tile")
    assert (status, json.loads(out)["size"]) == (0, [810, 672]), err
    found, plain = (
        cv2.cvtColor(picture, cv2.COLOR_RGB2YCrCb).astype(int)
        for picture in (saved(out), cv2.resize(rgb, (810, 672), interpolation=cv2.INTER_CUBIC))
    )
    assert np.percentile(np.abs(found - plain)[..., 1:], 99) <= 2
    luma = (rgb[:, :224] @ [0.299, 0.587, 0.114] / 255).astype("f")
    (y,) = plain_run(path, {"input": luma[None, None]}).values()
    assert np.percentile(np.abs(found[:, :600, 0] - 255 * y[0, 0, :, :600]), 95) < 1.1


@pytest.mark.parametrize(("scale", "border"), [(4, 8), (3, 0)])
def test_the_border_is_found_where_the_sizes_do_not_tell(run, scale, border):
    """Both models make 192 pixels of 64."""
    network = model(f"""(float[1, 3, 64, 64] x) => (float[1, 3, 192, 192] y)
        <int64[2] start = {{{border}, {border}}}, int64[2] stop = {{{64 - border}, {64 - border}}},
        int64[2] axes = {{2, 3}}, float[4] scales = {{1, 1, {scale}, {scale}}}> {{
        inner = Slice(x, start, stop, axes)  y = Resize(inner, , scales) }}""")
    rgb = np.dstack(frames.random_components("rgb", 90, 70))
    status, out, err = run(network, rgb, "--tile")
    assert status == 0, err
    assert (saved(out) == rgb.repeat(scale, 0).repeat(scale, 1)).all()


def test_a_video(run):
    pictures = [np.full((50, 70, 3), (n, 90, 200), "u1") for n in (20, 120, 220)]
    with av.open("clip.mkv", "w") as box:
        stream = box.add_stream("ffv1", 25)
        stream.width, stream.height, stream.pix_fmt = 70, 50, "bgr0"
        for picture in pictures:
            box.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        box.mux(stream.encode())
    status, _, err = run(INVERT, "clip.mkv", "--tile", "--blend", "feather", "--overlap", 4)
    assert status == 0, err
    with av.open("out/clip.image.mp4") as box:
        found = [frame.to_ndarray(format="rgb24") for frame in box.decode(video=0)]
    assert_allclose(found, 255 - np.array(pictures), atol=4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--overlap", 3], "--overlap is for tiles. Pass --tile too."),
        (["--size", 48, "--longest-edge", 48], "--size fixes the size"),
        (["--shortest-edge", 48], "give its size with --size"),
        (["--tile", "--task", "classify"], "--tile is for --task image or segment or raw"),
        (["--tile", "--overlap", 24], "--overlap 24 on each side leaves nothing"),
        (["--tile", "--border", 5], "--border 0"),
        (["--tile", "--fit", "letterbox"], "never resized"),
    ],
)
def test_bad_flags(run, flags, message):
    status, out, err = run(INVERT, np.zeros((9, 9, 3), "u1"), *flags)
    assert (status, out) == (1, "")
    assert message in err


def test_a_size_that_follows_the_picture(run):
    network, rgb = unary("Identity", "float[1, 3, H, W]"), np.zeros((20, 50, 3), "u1")
    status, out, err = run(network, rgb, "--shortest-edge", 30, "--longest-edge", 60)
    assert (status, saved(out).shape) == (0, (24, 60, 3)), err
