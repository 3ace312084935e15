"""What ``clbridge run`` reads and writes. The model gives its input back, to be compared."""

import functools
import gc
import json
import os
import signal
import struct
import sys
import weakref
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from clbridge.cli.run import paths, videos
from tests.support import frames, machine
from tests.support.media import read_video, write_video
from tests.support.models import model, unary

# Blocks of 16, so that JPEG and subsampled chroma keep them.
COLOURS = np.uint8(
    [[[200, 40, 30], [20, 180, 60], [255] * 3], [[30, 60, 210], [9] * 3, [230, 220, 50]]]
)
PICTURE = COLOURS.repeat(16, 0).repeat(16, 1)


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    """Gives (status, the records, standard error)."""
    monkeypatch.chdir(tmp_path)
    onnx.save(unary("Relu", "float[1, 3, 2, 3]"), "model.onnx")

    def run(*arguments, task="raw"):
        flags = "--task", task, "--json", "--interpolation=nearest", "--antialias", "--layout=nchw"
        status, out, err = command("run", "model.onnx", *arguments, *flags)
        assert "Traceback" not in err
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def received(record):
    with np.load(record["output"]) as arrays:
        y = arrays[f"{record['frame']}/y" if "frame" in record else "y"]
    return y[0].transpose(1, 2, 0) * 255


def png(array, width=None):
    """Pillow writes no 16-bit colour, and no header that lies."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width or array.shape[1], width or len(array), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in array))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def test_pictures_as_people_save_them(run):
    folder, image = Path("mes phötos [1] 写真"), Image.fromarray(PICTURE)
    folder.mkdir()
    for value, undo in {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}.items():
        exif = Image.Exif()
        exif[0x0112] = value
        image.transpose(undo).save(folder / f"turned {value}.JPG", exif=exif, quality=100)
    image.convert("CMYK").save(folder / "print.jpeg", quality=100)
    image.quantize(6).save(folder / "palette.GIF")
    alpha = np.dstack([PICTURE, np.full_like(PICTURE[..., 0], 255)])
    alpha[:16, 32:] = 0  # Transparent black, where the picture is white.
    Image.fromarray(alpha).save(folder / "été.webp", lossless=True, exact=True)
    (folder / "deep.png").write_bytes(png(PICTURE * np.uint16(257)))
    np.save(folder / "array.npy", np.asfortranarray(PICTURE))
    for name in ("notes.txt", "Thumbs.db", "._turned 2.JPG", "frames.yuv"):
        (folder / name).write_text("no picture")
    (folder / "folder.png").mkdir()

    status, records, err = run(folder, "-o", "résultats")
    assert (status, len(records), err) == (0, 12, "")
    for record in records:
        assert_allclose(received(record), COLOURS, atol=2.5, err_msg=record["source"])
    assert [r["source"] for r in run(folder / "*.JP?")[1]] == [
        str(folder / f"turned {n}.JPG") for n in range(2, 9)
    ]
    assert len(run("**/*.npy")[1]) == 1


def test_grey_pictures(run):
    grey = PICTURE[..., 0]
    Image.fromarray(grey).save("8.png")
    Image.fromarray(grey * np.uint16(257)).save("16.tiff")
    Image.fromarray(grey).convert("LA").save("no extension", "PNG")
    Image.fromarray(grey.astype("i4") * (2**31 // 255)).save("32.tiff")
    overshooting = grey / np.float32(255)
    overshooting[0, 32] = 1.02
    Image.fromarray(overshooting).save("float.tif")
    status, records, err = run("8.png", "*.tif*", "no extension", "-o", ".")
    assert (status, len(records), "white" in err) == (0, 5, False)
    for record in records:
        assert_allclose(received(record), COLOURS[..., [0, 0, 0]], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "how", "stored"),
    [
        ("709.mkv", {}, PICTURE),
        ("601 full.MKV", {"matrix": "bt601", "full": True}, PICTURE),
        ("ten bits.mkv", {"pixels": "yuv420p10le"}, PICTURE),
        ("444.mkv", {"pixels": "yuv444p", "full": True}, PICTURE),
        ("rgb.avi", {"pixels": "bgr24", "codec": "rawvideo"}, PICTURE),
        ("vidéo.mp4", {"codec": "libx264", "turn": (90, False)}, np.rot90(PICTURE, -1)),
        ("phone.mov", {"codec": "libx264", "turn": (-90, False)}, np.rot90(PICTURE)),
        ("mirror.mp4", {"codec": "libx264", "turn": (180, True)}, PICTURE[::-1]),
    ],
)
def test_videos(run, name, how, stored):
    write_video(Path(name), [stored, 255 - stored], **how)
    status, records, err = run(name, "-o", "out")
    assert (status, [(r["frame"], r["time"]) for r in records]) == (0, [(0, 0), (1, 0.1)])
    assert "assuming" not in err
    for record, colours in zip(records, (COLOURS, 255 - COLOURS), strict=True):
        assert_allclose(received(record), colours, atol=3)


def test_a_videos_frames_go_up_as_they_are_decoded(tmp_path):
    path = write_video(tmp_path / "odd.mp4", [PICTURE[:30, :42]], "libx264")
    ((planes, fmt, *_),) = videos.decode(path, None, None, pytest.fail, lambda _: None)
    assert (fmt.name, fmt.matrix, fmt.range, fmt.width) == ("i420", "bt709", "limited", 42)
    assert fmt.pitch[0] == planes[0].line_size > 42


def test_an_untagged_video_gets_a_stated_assumption(run):
    write_video(Path("plain.avi"), [PICTURE], tagged=False)
    _, (wrong,), err = run("plain.avi", "-o", "a")
    assert "assuming --matrix bt601 --range limited" in err
    assert np.abs(received(wrong) - COLOURS).max() > 10
    _, (right,), err = run("plain.avi", "-o", "b", "--matrix", "bt709", "--range", "limited")
    assert err == ""
    assert_allclose(received(right), COLOURS, atol=3)


def test_raw_frames_and_tensors(run):
    planes = frames.planes("nv12", frames.encoded(PICTURE, "bt709"))
    block = np.vstack([np.pad(plane, ((0, 0), (0, 16))) for plane in planes]).tobytes()
    Path("two.bin").write_bytes(2 * block)
    Path("cut.yuv").write_bytes(block[:-17])
    np.save("tensor.npy", (COLOURS.transpose(2, 0, 1) / 255).astype(">f4"))
    flags = ["--format", "nv12", "--frame-size", "48x32", "--pitch", "64", "--matrix", "bt709"]
    status, records, err = run(
        "*.bin", "cut.yuv", "tensor.npy", *flags, "--range=limited", "-o", "o"
    )
    assert (status, [r.get("frame") for r in records]) == (1, [0, 1, None])
    assert "cut.yuv: its 3,055 bytes are not a whole number" in err
    for record in records:
        assert_allclose(received(record), COLOURS, atol=2)


@pytest.mark.parametrize("count", [1, 10])
def test_stray_bytes_after_raw_frames_cost_none_of_them(run, count):
    Path("frames.rgb").write_bytes(PICTURE.tobytes() * count + bytes(100))
    status, records, err = run("frames.rgb", "--format=rgb", "--frame-size=48x32", "-o", "out")
    assert (status, len(records)) == (1, count)
    assert "the last 100 were not read" in err
    assert_allclose(received(records[-1]), COLOURS, atol=1e-3)


def test_a_file_that_failed_does_not_stay_in_memory(run, monkeypatch):
    Image.fromarray(PICTURE).save("whole.png")
    for number in range(3):
        Path(f"cut {number}.png").write_bytes(Path("whole.png").read_bytes()[:-40])
    opened, alive, real = [], [], Image.open

    def spy(path):
        gc.collect()
        alive.append(sum(image() is not None for image in opened))
        opened.append(weakref.ref(image := real(path)))
        return image

    monkeypatch.setattr(Image, "open", spy)
    assert run("cut*.png")[:2] == (1, [])
    assert alive == [0] * 3


def test_naming_the_results_of_inputs_with_one_name_takes_linear_work(tmp_path, monkeypatch):
    looked, real = [], paths._identity
    monkeypatch.setattr(paths, "_identity", lambda path: looked.append(path) or real(path))
    names = paths.Names([], [], False)
    found = {names.claim(tmp_path, Path(f"{n}/image.jpg"), "raw.npz") for n in range(200)}
    assert (len(found), len(looked)) == (200, 400)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows limits the whole path")
def test_a_name_that_is_too_long_for_its_result_fails_alone(run):
    names = ["a" * 246 + ".png", "b.png"]
    for name in names:
        Image.fromarray(PICTURE).save(name)
    status, records, err = run(*names, "-o", ".", task="image")
    assert (status, [record["source"] for record in records]) == (1, ["b.png"])
    assert "too long" in err
    assert sorted(os.listdir()) == [names[0], "b.image.png", "b.png", "model.onnx"]


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("../../up", "%2E./%2E./up"),
        ("/etc/up", "%2Fetc/up"),
        ("C:\\..\\up", "C:%5C..%5Cup"),
        ("model/dense:0", "model/dense:0"),
    ],
)
def test_the_name_of_an_output_stays_inside_the_archive(run, name, member):
    network = unary("Relu", "float[1, 3, 2, 3]")
    network.graph.node[0].output[0] = network.graph.output[0].name = name
    onnx.save(network, "model.onnx")
    Image.fromarray(PICTURE).save("a.png")
    (record,) = run("a.png", "-o", ".")[1]
    assert list(record["outputs"]) == [name]
    with np.load(record["output"]) as arrays:
        assert list(arrays) == [member]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such file names")
@pytest.mark.parametrize("task", ["classify", "raw"])
def test_names_cannot_forge_a_line_or_command_the_terminal(command, tmp_path, task):
    evil = "\x1b[2J\nphoto.png: dog"
    network = model("(float[1, 3, 8, 8] x) => (float[1, 3, 1, 1] y) { y = GlobalMaxPool(x) }")
    network.graph.node[0].output[0] = network.graph.output[0].name = evil
    onnx.helper.set_model_props(network, {"names": repr(dict.fromkeys(range(3), evil))})
    onnx.save(network, path := tmp_path / "model.onnx")
    Image.fromarray(PICTURE).save(photo := tmp_path / f"{evil}.png")
    _, out, err = command("run", path, photo, f"{evil}.jpg", "--task", task, "-o", tmp_path)
    for text in out, err:
        assert text.removesuffix("\n").isprintable()
        assert r"\x1b[2J\nphoto.png" in text


def test_broken_files_are_named_and_stop_no_other(run):
    Image.fromarray(PICTURE).save("good.png")
    noise = list(np.random.default_rng(0).integers(0, 255, (20, 32, 48, 3), np.uint8))
    whole = {
        ending: write_video(Path(f"whole.{ending}"), noise, "libx264", **options).read_bytes()
        for ending, options in (
            ("mp4", {"movflags": "frag_keyframe"}),
            ("mkv", {}),
            ("mov", {}),
            ("avi", {}),
        )
    }
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.save("shape.npy", np.zeros(5))
    broken = {
        "empty.jpg": (b"", "empty"),
        "text.png": (b"hello", "not an image"),
        "cut.png": (Path("good.png").read_bytes()[:-40], "truncated"),
        "bomb.png": (png(np.zeros((1, 1, 3)), 13_000), "over 150,000,000 pixels"),
        "text.mp4": (b"hello", "FFmpeg could not decode"),
        "frames.yuv": (b"hello", "--format"),
        **{f"cut.{e}": (data[: len(data) // 2], "") for e, data in whole.items()},
        "objects.npy": (None, "not a whole .npy file of numbers"),
        "shape.npy": (None, "neither the model's input"),
        "absent.png": (None, "does not exist"),
        "*.bmp": (None, "matches no images"),
    }
    for name, (content, _) in broken.items():
        if content is not None:
            Path(name).write_bytes(content)
    status, records, err = run(*broken, "good.png", "-o", "out")
    assert (status, [r["source"] for r in records if "frame" not in r]) == (1, ["good.png"])
    for name, (_, cause) in broken.items():
        lines = [line for line in err.splitlines() if line.startswith(f"clbridge run: {name}")]
        assert cause in lines[-1]
        assert name[:3] != "cut" or lines[-1].startswith(f"clbridge run: {name}: ")
    assert os.listdir("out") == ["good.raw.npz"]


def test_a_file_on_which_the_model_fails_stops_no_other(run):
    graph = "(int64[1] i) => (float[1] y) <float[3] t = {5, 6, 7}> { y = Gather(t, i) }"
    onnx.save(model(graph), "model.onnx")
    for name, index in enumerate([0, 9, 9, 2, 1, 9]):
        np.save(f"{name}.npy", np.int64([index]))
    status, records, err = run(".")
    assert (status, [r["outputs"]["y"]["max"] for r in records]) == (1, [5, 7, 6])
    assert [line.split(":")[1][-5:] for line in err.splitlines()] == ["1.npy", "2.npy", "5.npy"]


def test_results_replace_no_input_and_not_one_another(run):
    Path("other").mkdir()
    names = ["a.png", "a.bmp", os.path.join("other", "A.png"), "a.image.png"]
    for level, name in enumerate(names):
        Image.fromarray(np.full_like(PICTURE, level)).save(name)
    before = [Path(name).read_bytes() for name in names]
    for flags in ([], ["--force"]):
        status, records, _ = run(*names, "-o", ".", *flags, task="image")
        assert (status, [np.array(Image.open(r["output"])).max() for r in records]) == (
            0,
            [0, 1, 2, 3],
        )
        assert [Path(name).read_bytes() for name in names] == before
    assert len(run(".", "-o", ".", "--force", task="image")[1]) == 2, "results are no inputs"
    status, records, err = run(*names, "-o", ".", task="image")
    assert (status, records, "--force" in err) == (1, [], True)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGBREAK" if os.name == "nt" else "SIGHUP"])
def test_an_interrupted_video_leaves_no_file(run, monkeypatch, request, name):
    number = getattr(signal, name)
    # A job in the background inherits an order to ignore some of these.
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, usual)))
    write_video(Path("clip.mkv"), [PICTURE] * 6)

    def orientation(frame):
        if frame.time > 0.35:
            signal.raise_signal(number)
        return 1

    monkeypatch.setattr(videos, "_orientation", orientation)
    status, records, _ = run("clip.mkv", "-o", "out", task="image")
    assert (status, len(records), os.listdir("out")) == (130, 3, [])


def test_a_video_comes_out_upright_in_its_own_colours_and_time(run):
    onnx.save(unary("Relu", "float[1, 3, H, W]"), "model.onnx")
    write_video(
        Path("clip.mp4"), [np.rot90(PICTURE)] * 3, "libx264", matrix="bt601", turn=(-90, False)
    )
    _, records, _ = run("clip.mp4", "-o", "out", task="image")
    times, pictures = zip(*read_video(records[0]["output"]), strict=True)
    assert times == (0, 0.1, 0.2)
    assert_allclose(pictures[2][8::16, 8::16], COLOURS.astype(int), atol=6)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_json_stays_clean(context, tmp_path):
    import pty
    import subprocess
    import termios

    onnx.save(unary("Relu", "float[1, 3, 8, 8]"), tmp_path / "model.onnx")
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    code = """if True:
        import os, sys
        from clbridge import cli
        real = cli.run.paths.expand
        cli.run.paths.expand = lambda *a: (os.write(1, b"driver"), print("library")) and real(*a)
        sys.exit(cli.main(["run", "model.onnx", "a.png", "a.png", "--task", "raw", "--json"]))
    """
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    out = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=terminal,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(machine.ROOT), *sys.path])},
    )  # fmt: skip
    shown = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)
    assert [json.loads(line)["source"] for line in out.splitlines()] == ["a.png"] * 2
    assert all(text in shown for text in ("driver", "library", "0/2", "%|"))
