"""Videos that need more than decoding: HDR, fields, new shapes, alpha, odd clocks and chroma."""

import json
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from tests.support import machine
from tests.support.media import read_video, write_video
from tests.support.models import model, unary

COPY = unary("Identity", "float[1, 3, H, W]")
MEANS = model("(float[1, 3, 8, 8] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }")


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    """Gives the records of a run."""
    monkeypatch.chdir(tmp_path)

    def run(network, name, *flags, task="image"):
        onnx.save(network, "m.onnx")
        status, out, err = command(
            "run", "m.onnx", name, "--task", task, "-o=out", "--json", *flags
        )
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run


def ffmpeg(pictures, *words):
    machine.need("ffmpeg", shutil.which("ffmpeg"), "FFmpeg is not installed")
    height, width, channels = pictures[0].shape
    source = f"-f rawvideo -pix_fmt {'rgba' if channels == 4 else 'rgb24'} -s {width}x{height} -i -"
    command = ["ffmpeg", "-v", "error", *source.split(), *" ".join(words).split()]
    subprocess.run(command, input=np.stack(pictures).tobytes(), check=True)


def pictures_of(records):
    return [picture for _, picture in read_video(records[0]["output"])]


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(("transfer", "nits"), [("smpte2084", 203), ("arib-std-b67", 1000)])
def test_hdr_is_tone_mapped_for_a_classifier(run, transfer, nits):
    """PQ's level is that of white paper. HLG's is the peak of the display that it is made for."""
    colour = np.full((32, 32, 3), (190, 70, 60), np.uint8)
    to_hdr = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl={nits}"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    ffmpeg([colour] * 2, f"-vf format=gbrp,{to_hdr},format=yuv420p10le {tags} -c:v ffv1 a.mkv")
    scores = {e["index"]: e["score"] for e in run(MEANS, "a.mkv", task="classify")[0]["top"]}
    mapped, untouched = [scores[n] for n in range(3)], pictures_of(run(COPY, "a.mkv"))[0][0, 0]
    # Tone mapping darkens, to leave room for highlights. It is the colour that must come back.
    errors = [np.abs(x / np.sum(x) - colour[0, 0] / 320).max() for x in (mapped, untouched)]
    assert errors[0] < errors[1] / 2


def test_fields_are_not_combed(run):
    woven = np.zeros((6, 48, 96, 3), np.uint8)
    for field in range(12):
        woven[field // 2, field % 2 :: 2, 6 * field : 6 * field + 12] = 255
    ffmpeg(woven, "-vf setfield=tff -flags +ildct+ilme -top 1 -c:v mpeg2video -q:v 1 a.ts")
    found = pictures_of(run(COPY, "a.ts"))
    assert len(found) == 6
    assert max(np.abs(np.diff(x.astype(int), axis=0)).mean() for x in found[1:-1]) < 3


def test_a_square_stays_one_when_the_shape_changes(run):
    for name, shape in (("a.ts", (48, 64)), ("b.ts", (64, 48))):
        picture = np.zeros((*shape, 3), np.uint8)
        picture[12:36, 12:36] = 255
        write_video(Path(name), [picture] * 3, "libx264")
    Path("both.ts").write_bytes(Path("a.ts").read_bytes() + Path("b.ts").read_bytes())
    bright = [x[..., 0] > 128 for x in pictures_of(run(COPY, "both.ts"))]
    assert [(x.any(0).sum(), x.any(1).sum()) for x in bright] == [(24, 24)] * 3 + [(18, 18)] * 3


def test_a_square_stays_one_when_the_pixels_get_wider(run):
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[12:36, 12:36] = 255
    for width in (64, 32):
        ffmpeg([picture] * 3, f"-vf setsar=1,scale={width}:48 -pix_fmt yuv420p {width}.h264")
    Path("both.h264").write_bytes(Path("64.h264").read_bytes() + Path("32.h264").read_bytes())
    bright = [x[..., 0] > 128 for x in pictures_of(run(COPY, "both.h264"))]
    assert [(x.any(0).sum(), x.any(1).sum()) for x in bright] == [(24, 24)] * 6


def test_a_jump_of_the_clock(run):
    for offset in (0, 36000):
        pictures = [np.full((32, 32, 3), 90, np.uint8)] * 3
        ffmpeg(pictures, f"-output_ts_offset {offset} -c:v mpeg2video {offset}.ts")
    Path("both.ts").write_bytes(Path("0.ts").read_bytes() + Path("36000.ts").read_bytes())
    assert_allclose([record["time"] for record in run(COPY, "both.ts")], 0.04 * np.arange(6))


def test_the_alpha_of_vp9(run):
    rgba = np.full((32, 32, 4), (200, 0, 0, 255), np.uint8)
    rgba[:, 16:, 3] = 0
    ffmpeg([rgba] * 2, "-c:v libvpx-vp9 -pix_fmt yuva420p -lossless 1 a.webm")
    first, _ = pictures_of(run(COPY, "a.webm"))
    assert_allclose(first[8, [4, 28]], [(200, 0, 0), (255, 255, 255)], atol=6)


@pytest.mark.parametrize(
    "words",
    ["-output_ts_offset 36000 -c:v mpeg2video a.ts", "-c:v libx264 -bf 2 -b_strategy 0 a.avi"],
)
def test_times_start_at_zero_and_are_even(run, words):
    ffmpeg([np.full((32, 32, 3), 30 * n, np.uint8) for n in range(6)], words)
    records = run(COPY, words.split()[-1])
    assert_allclose([record["time"] for record in records], 0.04 * np.arange(6))
    with av.open(records[0]["output"]) as box:
        assert box.duration == pytest.approx(0.24e6, rel=0.01)


@pytest.mark.parametrize(
    ("site", "words"), [("left", "-c:v libx264 -qp 0 a.mp4"), ("center", "-c:v mjpeg -q:v 1 a.avi")]
)
def test_colour_stays_on_its_luma_when_enlarged(run, site, words):
    y, x = np.mgrid[:48, :48]
    spot = np.exp(-((x - 23.3) ** 2 + (y - 22.6) ** 2) / 30)[..., None] * (220, 20, 0) + 30
    levels = "full" if site == "center" else "limited"
    convert = f"-vf format=gbrp,zscale=m=170m:r={levels}:c={site},format=yuv420p -strict -1"
    ffmpeg([np.rint(spot).astype(np.uint8)] * 2, convert, words)
    graph = """(float[1, 3, H, W] x) => (float[1, 3, A, B] y) <float[4] scales = {1, 1, 4, 4}> {
        y = Resize<mode = "linear">(x, , scales) }"""
    with av.open(run(model(graph), words.split()[-1])[0]["output"]) as box:
        planes = next(box.decode(video=0)).to_ndarray().astype(float)

    def centre(plane):
        weights = np.maximum(plane - (plane.max() + 3 * plane[0, 0]) / 4, 0).sum(axis=0)
        return np.average(np.arange(len(weights)), weights=weights)

    # H.264's chroma lies on the even columns.
    assert abs(2 * centre(planes[240:].reshape(96, 96)) - centre(planes[:192])) < 0.4
