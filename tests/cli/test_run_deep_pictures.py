"""TIFF files, and pictures of more than 8 bits, keep their values."""

import json

import cv2
import imagecodecs
import numpy as np
import onnx
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

from tests.support.memory import noise
from tests.support.models import unary

RGB, GREY = noise(0, (6, 10, 3)), np.uint8([[10, 20, 30], [40, 50, 60]])


@pytest.fixture
def copied(command, tmp_path, monkeypatch):
    """Gives the path of a file's result through a model that changes nothing."""
    monkeypatch.chdir(tmp_path)

    def copied(name, *flags, channels=3):
        onnx.save(unary("Identity", f"float[1, {channels}, H, W]"), "m.onnx")
        status, out, err = command(
            "run", "m.onnx", name, "--task=image", "-o=out", "--json", *flags
        )
        assert status == 0, err
        return json.loads(out)["output"]

    return copied


def png(path):
    return cv2.imread(path, cv2.IMREAD_UNCHANGED)[..., ::-1]


@pytest.mark.parametrize("name", ["a.png", "a.ppm", "a.tif"])
def test_neighbouring_levels_of_16_bits(copied, name):
    ramp = np.dstack([np.arange(256, dtype="u2").reshape(16, 16) + n for n in (30000, 40000, 9)])
    cv2.imwrite(name, ramp[..., ::-1])
    assert_array_equal(png(copied(name)), ramp, strict=True)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.jp2"), ("YCbCr", "a.jp2"), ("YCbCr", "a.tif"), ("LAB", "a.tif"), ("PA", "a.tif")],
)
def test_other_colour_spaces(copied, mode, name):
    picture = Image.fromarray(RGB)
    (picture.quantize() if mode == "PA" else picture).convert(mode).save(
        name, compression="tiff_lzw"
    )
    assert_allclose(png(copied(name)).astype(int), RGB, atol=24 if mode == "LAB" else 3)


def test_twelve_bits_of_avif(copied):
    ramp = np.dstack([np.arange(256, dtype="u2").reshape(16, 16) + n for n in (2000, 3000, 9)])
    imagecodecs.imwrite("a.avif", ramp, level=100, bitspersample=12)
    assert_allclose(png(copied("a.avif")) / 65535 * 4095, ramp, atol=1.1)


@pytest.mark.parametrize("flags", [(), ("--white=4095",)])
def test_twelve_packed_bits(copied, flags):
    tifffile.imwrite("a.tif", np.uint16([[0, 100, 4095, 2000]]), bitspersample=12)
    assert png(copied("a.tif", *flags))[0, :3, 0].tolist() == [0, 1600, 65535]


def test_masked_pixels_stay(copied):
    picture = np.full((6, 10), 0.5, "f")
    picture[2, 3], picture[4, 8] = np.nan, -1e30
    tifffile.imwrite("a.tif", picture)
    assert_allclose(tifffile.imread(copied("a.tif", channels=1)), picture, rtol=1e-6)


def test_a_deep_result_keeps_its_profile(copied):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tifffile.imwrite("a.tif", RGB * np.uint16(257), iccprofile=profile)
    with Image.open(path := copied("a.tif")) as result:
        assert result.info["icc_profile"] == profile
    assert_array_equal(png(path), RGB * np.uint16(257))


@pytest.mark.parametrize(("shape", "channels"), [((6, 10), 1), ((6, 10), 3), ((6, 10, 3), 3)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_numbers_come_out_as_they_went_in(copied, dtype, shape, channels):
    values = np.linspace(-1766, 2134, np.prod(shape)).reshape(shape).astype(dtype)
    tifffile.imwrite("a.tif", values, photometric="rgb" if shape[2:] else "minisblack")
    found = tifffile.imread(copied("a.tif", channels=channels))
    assert_allclose(found, values.astype("f"), rtol=1e-6, strict=True)


def test_white_is_the_same_for_every_file(command, tmp_path):
    onnx.save(unary("Identity", "float[1, 1, 4, 5]"), network := tmp_path / "m.onnx")
    for name, peak in (("a.tif", 1), ("b.tif", 200), ("c.tif", 4000)):
        tifffile.imwrite(tmp_path / name, np.full((2, 3), peak, "f"))
    _, out, err = command("run", network, tmp_path, "--task=raw", "--json")
    assert_allclose(
        [json.loads(line)["outputs"]["y"]["max"] for line in out.splitlines()], [1, 200, 4000], 1e-6
    )
    assert err.count("above --white 1") == 2


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (GREY, {"extratags": [(274, "H", 1, 6)]}, [[40, 10], [50, 20], [60, 30]]),
        (np.uint16([[0, 65535]]), {"photometric": "miniswhite"}, [[65535, 0]]),
        (GREY > 25, {"photometric": "miniswhite"}, 255 * (GREY <= 25)),
        (np.uint16([[0, 4095]]), {"bitspersample": 12}, [[0, 65535]]),
        (
            RGB.transpose(2, 0, 1) * np.uint16(257),
            {"photometric": "rgb", "planarconfig": 2},
            RGB * np.uint16(257),
        ),
        (RGB, {"compression": "lzw", "tile": (16, 16), "byteorder": ">"}, RGB),
    ],
    ids=["turned", "white is zero", "one bit", "12 bits", "planar", "tiles"],
)
def test_tiff_layouts(copied, stored, options, expected):
    tifffile.imwrite("a.tif", stored, **options)
    found = png(copied("a.tif"))
    assert_array_equal(found, np.broadcast_to(np.atleast_3d(expected), found.shape))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("P", None), ("CMYK", "tiff_lzw"), ("RGB", "jpeg"), ("LA", None), ("1", "group4")],
)
def test_tiff_files_that_pillow_writes(copied, mode, compression):
    Image.fromarray(RGB).convert(mode).save("a.tif", compression=compression)
    with Image.open(copied("a.tif")) as found, Image.open("a.tif") as given:
        assert_allclose(
            np.array(found.convert("RGBA"), int), np.array(given.convert("RGBA")), atol=2
        )
