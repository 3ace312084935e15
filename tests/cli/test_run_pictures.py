"""What happens to the size, range, colour and timing of pictures and videos."""

import json
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import onnx
import pillow_heif
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageCms

from tests.support.media import write_video
from tests.support.models import model, unary

COPY = unary("Identity", "float[1, 3, H, W]")
RGB = np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8)
SMALL = RGB[:32, :48]


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    """Gives the first result, as a picture or the path of a video, and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(network, source, *flags):
        if not isinstance(network, Path):
            onnx.save(model(network) if isinstance(network, str) else network, network := "m.onnx")
        if isinstance(source, np.ndarray):
            Image.fromarray(source).save(source := "photo.png")
        words = "--task=image", "-o", "out", "--json", "--force"
        status, out, err = command("run", network, source, *flags, *words)
        assert status == (0 if out else 1), err
        path = out and json.loads(out.splitlines()[0])["output"]
        return np.array(Image.open(path)) if path.endswith(".png") else path, err

    return run


def trimming(shape):
    return f"""(float[1, 3, {shape}] x) => (float[1, 3, h, w] y) <int64[2] start = {{28, 28}},
        int64[2] stop = {{-28, -28}}, int64[2] axes = {{2, 3}}> {{
        y = Slice(x, start, stop, axes) }}"""


def test_a_model_that_trims_its_border_is_not_stretched(run):
    found, err = run(trimming("H, W"), RGB)
    assert found.shape == (244, 395, 3)
    assert (found == RGB[28:-28, 28:-28]).all()
    assert "trim 28 pixels" in err


def test_the_padding_is_cut_where_a_trimming_model_leaves_it(run):
    found, _ = run(trimming("224, 224"), RGB[:100, :224], "--fit=letterbox")
    assert (found == RGB[:100, 28:196]).all()


def test_a_model_that_shrinks_is_told_from_one_that_trims(run):
    graph = """(float[1, 3, 112, 112] x) => (float[1, 3, 56, 56] y) {
        y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"""
    assert run(graph, RGB[:112, :112])[1] == ""
    assert "trim 28 pixels" in run(trimming("112, 112"), RGB[:112, :112])[1]


def test_a_model_that_needs_even_sides(run):
    graph = """(float[1, 3, H, W] x) => (float[1, 3, h, w] y) <float[4] s = {1, 1, 2, 2}> {
        packed = SpaceToDepth<blocksize = 2>(x)  same = DepthToSpace<blocksize = 2>(packed)
        y = Resize(same, , s) }"""
    assert "pass --pad-multiple" in run(graph, RGB)[1]
    found, err = run(graph, RGB, "--pad-multiple", 2)
    assert (found.shape, err) == ((600, 902, 3), "")
    assert (found[::2, ::2] == RGB).all()


@pytest.mark.parametrize(
    ("gain", "bias", "flags", "advice"),
    [
        (1 / 255, 0, "--scale=1", "0,1"),
        (255, 0, "", "0,255"),
        (2, -1, "", "-1,1"),
        (0.5, 0.5, "--mean=0.5 --std=0.5", "0,1"),
        (900, 100, "", "auto"),
        (10 / 255, 0, "--scale=1", "auto"),
        (0.02, 0, "", "auto"),
    ],
)
def test_an_output_in_another_range_than_the_input(run, gain, bias, flags, advice):
    graph = f"""(float[1, 3, H, W] x) => (float[1, H, W] y)
        <float gain = {{{gain}}}, float bias = {{{bias}}}, int64 green = {{1}}> {{
        g = Gather<axis = 1>(x, green)  m = Mul(g, gain)  y = Add(m, bias) }}"""
    assert f"--output-range={advice}." in run(graph, SMALL, *flags.split())[1]
    found, err = run(graph, SMALL, *flags.split(), f"--output-range={advice}")
    assert err == ""
    assert (found == SMALL[..., [1, 1, 1]]).all()


@pytest.mark.parametrize("flags", ["", "--scale=1", "--mean=0.485,0.456,0.406 --std=0.229"])
@pytest.mark.parametrize("picture", [SMALL, SMALL // 255], ids=["bright", "dark"])
def test_an_output_in_the_range_of_the_input_gets_no_note(run, picture, flags):
    found, err = run(COPY, picture, *flags.split())
    assert ((found == picture).all(), err) == (True, "")


@pytest.mark.parametrize(
    ("output", "last"),
    [
        ("float[H, W, 3]", "y = Transpose<perm = [1, 2, 0]>(s)"),
        ("float[3, H, W]", "y = Identity(s)"),
        ("uint8[3, H, W]", "m = Mul(s, full)  r = Round(m)  y = Cast<to = 2>(r)"),
    ],
)
def test_outputs_without_a_batch_axis(run, output, last):
    graph = f"""(float[1, 3, H, W] x) => ({output} y) <int64[1] a = {{0}}, float full = {{255}}> {{
        s = Squeeze(x, a)  {last} }}"""
    found, err = run(graph, SMALL)
    assert ((found == SMALL).all(), err) == (True, "")


def test_a_mask_of_zeros_and_ones_is_not_black_without_a_note(run):
    graph = "(float[1, 3, H, W] x) => (uint8[1, 3, H, W] y) { r = Round(x)  y = Cast<to = 2>(r) }"
    assert "--output-range=0,1" in run(graph, SMALL)[1]
    assert (run(graph, SMALL, "--output-range=0,1")[0] == 255 * (SMALL > 127)).all()


def test_a_colour_photo_through_a_small_model_of_the_luma(run):
    network = unary("Identity", "float[1, 1, 224, 224]")
    assert "shrunk to the model's size and lost its colour" in run(network, RGB)[1]
    assert "pass --tile" in run(network, RGB)[1]
    assert run(network, RGB[:224, :224, 0])[1] == run(network, RGB, "--tile")[1] == ""


def test_a_photo_keeps_its_profile(run):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(SMALL).save("wide.jpg", icc_profile=profile)
    assert run(COPY, "wide.jpg")[1] == ""
    assert Image.open("out/wide.image.png").info["icc_profile"] == profile


def test_what_results_lack_is_mentioned_once(run):
    Path("in").mkdir()
    for name in "ab":
        (exif := Image.Exif())[0x010F] = "A maker of cameras"
        Image.fromarray(SMALL).save(f"in/{name}.png", exif=exif)
    with av.open("in/c.mkv", "w") as box:
        video, sound = box.add_stream("ffv1", 25), box.add_stream("pcm_s16le", 8000)
        video.width, video.height, video.pix_fmt = 48, 32, "yuv420p"
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 960), "i2"), "s16", "mono")
        samples.sample_rate = 8000
        box.mux(sound.encode(samples))
        for _ in range(3):
            box.mux(video.encode(av.VideoFrame.from_ndarray(SMALL, "rgb24")))
        box.mux(video.encode())
    _, err = run(COPY, "in")
    assert (err.count("EXIF"), err.count("sound")) == (1, 1)


@pytest.mark.parametrize("flags", [[], ["--tile", "--size=24x24", "--overlap=4"]])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_transparency_is_kept(run, flags, dtype):
    rgba = np.dstack([SMALL, SMALL[::-1, :, 0]])
    Image.fromarray(rgba).save("photo.png")
    np.save("photo.npy", rgba * np.uint16(257))
    found, err = run(COPY, "photo.png" if dtype == "u1" else "photo.npy", *flags)
    assert np.array_equal(found, rgba) and "transparency" not in err


def test_a_heic_photo_comes_out_upright(run):
    blocks, exif = SMALL[:2, :3].repeat(32, 0).repeat(32, 1), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    Image.fromarray(np.rot90(blocks)).save(
        "IMG_1.HEIC", exif=exif.tobytes(), quality=-1, chroma=444
    )
    assert_allclose(run(COPY, "IMG_1.HEIC")[0], blocks.astype(int), atol=3)


@pytest.mark.parametrize("name", ["colour.png", "colour.tif", "colour.ppm", "grey.png", "a.npy"])
def test_twelve_bits_in_sixteen(run, name):
    picture = SMALL[..., [0, 0, 0]] if "grey" in name else SMALL
    samples = np.rint(picture / 255 * 4095).astype(np.uint16)
    if name.endswith(".npy"):
        np.save(name, samples)
    else:
        cv2.imwrite(name, samples[..., 0] if "grey" in name else samples[..., ::-1])
    assert "pass --white" in run(COPY, name)[1]
    found, err = run(COPY, name, "--white", 4095)
    assert (found == picture).all()
    assert "--white" not in err


@pytest.mark.parametrize(("turn", "ratio"), [(0, Fraction(64, 45)), (90, Fraction(45, 64))])
def test_a_video_keeps_the_shape_of_its_pixels(run, turn, ratio):
    write_video(
        Path("dvd.mp4"), [SMALL] * 2, "libx264", turn=(turn, False), aspect=Fraction(64, 45)
    )
    with av.open(run(COPY, "dvd.mp4")[0]) as box:
        assert box.streams.video[0].sample_aspect_ratio == ratio


def test_a_video_with_a_pause_keeps_its_length(run):
    times = [Fraction(n, 25) for n in (*range(50), 250, 251)]
    write_video(Path("screen.mkv"), [np.roll(SMALL, n, 1) for n in range(52)], times=times, rate=25)
    with av.open(run(COPY, "screen.mkv")[0]) as box:
        assert box.duration / av.time_base == pytest.approx(10.08)
        assert [frame.pts * frame.time_base for frame in box.decode(video=0)] == times


def test_a_title_in_windows_1252(run):
    path = write_video(Path("old.avi"), [SMALL], title="Cafe")
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("cp1252")))
    assert run(COPY, path)[0].endswith("old.image.mp4")


def test_invisible_pixels_do_not_darken_an_edge(run):
    rgba = np.zeros((32, 32, 4), np.uint8)
    rgba[9:22, 9:22] = 255
    found, _ = run(COPY, rgba, "--size=48x48")
    visible = found[found[..., 3] > 0]
    assert (visible[:, :3] == 255).all() and visible[:, 3].min() < 128
