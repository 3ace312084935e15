"""Runs the manual's code and commands, and checks its links.

The README's program and the first examples of each way in run as pasted. Any other excerpt runs in
a small world that has the names which it takes for granted.
"""

import importlib.util
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import onnx
import pyopencl as cl
import pytest
import tifffile
from numpy.testing import assert_allclose
from PIL import Image

import clbridge as cb
from clbridge.compiler.ops import RULES
from clbridge.frames import pixel_formats
from clbridge.opencl import drivers
from clbridge.postprocess.heads import HEADS
from tests.bridge.conftest import provider_named
from tests.support import frames, machine
from tests.support.memory import buffer_of, tensor_of
from tests.support.models import model

PAGES = {p.name: p for p in (machine.ROOT / "README.md", *sorted(machine.ROOT.glob("docs/*.md")))}
DETECTOR = model("""(float[batch, 3, 640, 640] image) => (float[batch, 84, 8400] scores)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {705600},
    int64[3] to = {0, 84, 8400}> {
    flat = Flatten(image)  part = Slice(flat, zero, end, one)  scores = Reshape(part, to) }""")
UPSCALER = model("""(float[N, 3, H, W] x) => (float[N, 3, A, B] y)
    <int64[2] start = {7, 7}, int64[2] stop = {-7, -7}, int64[2] axes = {2, 3},
    float[4] scales = {1, 1, 2, 2}> {
    inner = Slice(x, start, stop, axes)  y = Resize(inner, , scales) }""")
RECURRENT = model(
    "(float[2] x, float[2] h0) => (float[2] y, float[2] hn) { hn = Add(x, h0) y = Neg(hn) }"
)
DEPTH = model(
    "(float[1, 3, 8, 8] x) => (float[1, 1, 8, 8] y) { y = ReduceL2 <axes = [1]> (x) }", 17
)
SEGMENTER = model("""(float[N, 1, D, H, W] x) => (float[N, 2, D, H, W] y) {
    other = Neg(x)  y = Concat <axis = 1> (other, x) }""")
#: The heading that ends each page's first example.
OPENINGS = {"python.md": "## Pipelines", "command-line.md": "## `clbridge run`"}
#: The first commands need these. The test data has the same networks under other names.
TRAINED = {
    "face_detection_yunet_2023mar.onnx": "yunet_n_320_320.onnx",
    "super-resolution-10.onnx": "super_resolution.onnx",
}
#: What marks the blocks that have a test of their own.
TESTED_APART = (
    "program.ramp", "cv2.UMat(", "@rule(", "PixelFormat(", "HEADS[", "clip.nv12",
    "ORT_ENABLE_EXTENDED", "optimize_model", "pyclesperanto",
)  # fmt: skip


def text_of(name):
    return PAGES[name].read_text("utf-8")


def fenced(text):
    """The language and the code of each block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def opening(name):
    """The start of a page, if its blocks depend on one another."""
    return text_of(name).partition(OPENINGS[name])[0] if name in OPENINGS else ""


def blocks(language):
    """Those that stand alone."""
    codes = {
        name: [c for of, c in fenced(text_of(name).removeprefix(opening(name))) if of == language]
        for name in PAGES
    }
    return [pytest.param(c, id=f"{name}-{n}") for name in PAGES for n, c in enumerate(codes[name])]


def run_block(code, names, capsys):
    """A comment after a ``print`` must be what it prints, unless it starts with a capital."""
    exec(code, names)
    out = capsys.readouterr().out
    promised = re.findall(r"^print\(.*\)\s+# ([^A-Z].*)", code, re.M)
    assert [line for line in out.splitlines() if line in promised] == promised, out
    return out


def block(text):
    (code,) = (p.values[0] for p in blocks("python") if text in p.values[0])
    return code


def commands_in(code):
    lines = re.findall("^clbridge (.*)", code.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def briefly(words):
    """The same command, without its long measurements. The doctor's checks have their own tests."""
    if words[0] == "compile":  # tests/native runs these, with the real models.
        return [*words, "--help"]
    has_model = any(word.endswith(".onnx") for word in words)
    if words[0] == "bench":
        return [*words, "--seconds", "0", *([] if has_model else ["--sizes", "1KB"])]
    return [*words, "--help"] if words[0] == "doctor" and not has_model else words


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(DETECTOR, "model.onnx")
    onnx.save(SEGMENTER, "unet.onnx")
    config = {"image_processor_type": "ViTImageProcessor"}
    Path("preprocessor_config.json").write_text(json.dumps(config))


@pytest.fixture
def world(queue, folder):
    def zeros(*shape):
        return tensor_of(queue, np.zeros(shape, "f"))

    fmt = cb.FrameFormat("nv12", 1920, 1080, matrix="bt709", range="limited")
    spec, buffer = cb.PreprocessSpec(640, 640, fit="letterbox"), zeros(8192 * 270).data
    session = cb.Session(queue, "model.onnx", provider="cpu", dims={"batch": 1})
    found = cb.nms(
        zeros(1, 9, 4), zeros(1, 9, 1), columns=zeros(1, 9, 8), keypoints=zeros(1, 9, 5, 2), limit=2
    )
    return {
        "cb": cb, "cl": cl, "queue": queue, "fmt": fmt, "spec": spec, "session": session,
        "preprocess": cb.Preprocessor(queue, spec), "geometry": spec.geometry(fmt), "found": found,
        **dict.fromkeys(["buffer", "frame", "first", "second"], buffer), "camera": [buffer] * 3,
        **dict.fromkeys(["first_format", "second_format"], fmt), "event": cl.enqueue_marker(queue),
        "x": zeros(1, 3, 640, 640), "sequence": [zeros(2)] * 2,
        "logits": zeros(1, 3, 8, 8), "prototypes": zeros(1, 8, 8, 8), "output": zeros(1, 84, 8400),
    }  # fmt: skip


@pytest.fixture
def follow(command, no_children, tmp_path, monkeypatch, capsys):
    """Runs a text's blocks in order, in an empty folder. Gives the names and what was printed."""
    monkeypatch.chdir(tmp_path)
    names = {}

    def follow(steps):
        printed = ""
        for language, code in steps:
            if language == "python":
                printed += run_block(code, names, capsys)
            for words in commands_in(code):
                status, out, err = command(*briefly(words))
                assert status == 0, err
                printed += out
        return names, printed

    return follow


def test_the_readmes_program_and_commands(follow):
    steps = fenced(text_of("README.md"))
    program = next(step for step in steps if step[0] == "python")
    _, printed = follow([program, *(step for step in steps if step[0] == "sh")])
    assert printed.startswith("[0.0, 0.0, 0.0, 10.0, 20.0, 30.0]\n")


@pytest.mark.any_system
def test_the_complete_program(follow):
    follow(fenced(opening("python.md")))
    outlined = np.array(Image.open("outlined.png"))
    assert outlined[[103, 120, 240, 360], [160, 160, 337, 463], :3].tolist() == [
        [0, 255, 0], [255, 255, 255], [0, 255, 0], [0, 255, 0],
    ]  # fmt: skip


@pytest.mark.sweep
@pytest.mark.any_system
def test_the_first_commands(follow, data):
    from matplotlib import cbook

    text = opening("command-line.md")
    assert re.findall(r"^hf download \S+ (\S+)", text, re.M) == list(TRAINED)
    for name, ours in TRAINED.items():
        shutil.copyfile(data / "models" / ours, name)
    shutil.copyfile(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), "photo.jpg")
    _, printed = follow(fenced(text))
    face = re.findall(r"\[(\d+), (\d+), (\d+), (\d+)\]", printed)[0]
    assert_allclose(np.float32(face), [178, 128, 353, 337], atol=15)
    assert Path("faces/photo.detect.png").exists() and Path("bench.png").exists()
    assert cv2.imread("tripled/photo.image.png").shape == (1800, 1536, 3)
    assert 'session = cb.Session(queue, "face_detection' in printed


@pytest.mark.sweep
@pytest.mark.costly
def test_a_model_saved_at_the_extended_level(world, data):
    shutil.copy(data / "models" / "yolox_nano.onnx", ".")
    exec(block("ORT_ENABLE_EXTENDED"), world)
    assert "FusedConv" in {node.op_type for node in onnx.load("extended.onnx").graph.node}
    assert world["session"].cpu_nodes == ()


@pytest.mark.sweep
@pytest.mark.costly
@pytest.mark.network
def test_a_model_after_the_transformer_optimiser(world, capsys):
    machine.module("torch")
    machine.minilm()
    run_block(block("optimize_model"), world, capsys)
    assert "Attention" in {node.op_type for node in onnx.load("minilm.onnx").graph.node}


@pytest.mark.filterwarnings("ignore:The queue is on")
@pytest.mark.parametrize(
    "code", [p for p in blocks("python") if not any(text in p.values[0] for text in TESTED_APART)]
)
def test_python(world, code, capsys):
    if "session.state" in code:
        world["session"] = cb.Session(world["queue"], RECURRENT, provider="cpu")
    if "upscaler.onnx" in code:
        onnx.save(UPSCALER, "upscaler.onnx")
    run_block(code, world, capsys)
    world["queue"].finish()


@pytest.mark.providers
@pytest.mark.unguarded
def test_the_program_for_windows(data, choice_of_device, tmp_path, monkeypatch, capsys):
    provider_named("directml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    shutil.copy(data / "models" / "fastestdet.onnx", tmp_path)
    photos = (
        cv2.resize(frames.photo(data, name), (1920, 1080)) for name in ("chelsea", "astronaut")
    )
    np.hstack([frames.tight("nv12", frames.encoded(x, "bt709")) for x in photos]).tofile(
        "clip.nv12"
    )
    code = block("clip.nv12")
    exec(code, shared := {})
    assert capsys.readouterr().out.startswith("0 bytes copied to and from the model, in 2 runs\n")
    exec(code.replace('"directml", route="shared"', '"cpu"'), plain := {})
    assert (shared["session"].provider, plain["session"].provider) == ("directml", "cpu")
    for found, expected in zip(shared["boxes"], plain["boxes"], strict=True):
        assert len(expected)
        assert_allclose(found, expected, atol=0.5, strict=True)


def test_adding_an_operator(queue):
    gate = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
        g (float[9] x) => (float[9] y) { y = com.example.Gate <alpha = 1.5> (x) }""")
    x = np.linspace(-4, 4, 9, dtype="f")
    with mock.patch.dict(RULES):
        exec(block("@rule("), {})
        session = cb.Session(queue, gate, provider="opencl", cpu_fallback=False)
        y = session.run(tensor_of(queue, x))["y"].get()
    assert_allclose(y, x / (1 + np.exp(-1.5 * x)), rtol=1e-5)


def test_adding_a_pixel_format(queue, monkeypatch):
    exec(block("PixelFormat("), names := {})
    monkeypatch.setitem(pixel_formats.PIXEL_FORMATS, "yvyu422", names["row"])
    monkeypatch.setitem(pixel_formats.ALIASES, "yvyu422", "yvyu422")
    fmt = cb.FrameFormat("yvyu422", 64, 2, matrix="bt601", range="limited")
    frame = np.random.default_rng(0).integers(100, 156, (2, 64, 2), "u1")
    spec = cb.PreprocessSpec(64, 2, scale=1, layout="nhwc")
    x = cb.Preprocessor(queue, spec)(buffer_of(queue, frame), fmt)
    assert_allclose(x.get()[0], cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_YVYU), atol=1)
    assert (cb.to_frame(x, fmt, spec).get().ravel() == frame.ravel()).all()


def test_adding_a_head(queue):
    outputs = {
        "rects": tensor_of(queue, np.float32([[[10, 20, 30, 40], [11, 20, 30, 40], [0, 0, 5, 5]]])),
        "probabilities": tensor_of(queue, np.float32([[[0, 0.9], [0, 0.8], [0.1, 0]]])),
    }
    with mock.patch.dict(HEADS):
        exec(block("HEADS["), {})
        (found,) = cb.detect(outputs, "rects").get()
    assert (found["xyxy"].tolist(), found["class_id"].tolist()) == ([[10, 20, 40, 60]], [1])


def test_opencvs_umat(tmp_path):
    machine.need("system-driver", drivers.system_platforms(), "OpenCV needs a system driver")
    picture = cv2.resize(np.random.default_rng(0).integers(0, 255, (9, 9, 3), "u1"), (300, 200))
    np.save(tmp_path / "picture.npy", picture)
    code = "import cv2, numpy as np, pyopencl as cl, clbridge as cb\n"
    code += f"picture = np.load('picture.npy')\n{block('cv2.UMat(')}np.save('x.npy', x.get())"
    kind = "GPU" if any(map(drivers.is_gpu, drivers.all_devices())) else "CPU"
    done = machine.python("-c", code, cwd=tmp_path, OPENCV_OPENCL_DEVICE=f":{kind}:")
    assert done.returncode == 0, done.stderr
    expected = cv2.resize(cv2.GaussianBlur(picture, (5, 5), 0), (224, 224))[..., ::-1]
    assert_allclose(np.load(tmp_path / "x.npy")[0].transpose(1, 2, 0) * 255, expected, atol=2)


@pytest.mark.sweep
@pytest.mark.any_system
@pytest.mark.local_driver
def test_pyclesperanto(folder):
    machine.need("pyclesperanto", importlib.util.find_spec("pyclesperanto"), "it is not installed")
    machine.need("pyclesperanto", drivers.system_platforms(), "it needs a system driver")
    stack = np.zeros((40, 70, 70), "u2")
    stack[5:9, 5:9, 5:9] = stack[30:34, 60:64, 60:64] = 1000
    tifffile.imwrite("stack.tif", stack)
    code = "import clbridge as cb\n"
    done = machine.python("-c", f"{code}{block('pyclesperanto')}print(labels.get().max())")
    assert done.stdout.split() == ["2"], done.stderr


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "code", [p for p in blocks("sh") if commands_in(p.values[0]) and "README" not in p.id]
)
def test_commands(command, no_children, folder, code, request):
    Path("photos").mkdir()
    for name in ("photo.jpg", "street.jpg", "photos/a.jpg"):
        Image.new("RGB", (64, 48)).save(name)
    Path("labels.txt").write_text("thing\n" * 80)
    onnx.save(DEPTH, "depth.onnx")
    cells = np.arange(9 * 20 * 24, dtype="u2").reshape(9, 20, 24)
    tifffile.imwrite("cells.tif", cells, imagej=True, metadata={"axes": "ZYX"})
    np.save("cells.npy", cells)
    named = onnx.load("model.onnx")
    in_pixels = onnx.numpy_helper.from_array(np.float32([300] * 4 + [1] * 80)[:, None], "sizes")
    named.graph.initializer.append(in_pixels)
    named.graph.node[-1].output[0] = "shares"
    named.graph.node.append(onnx.helper.make_node("Mul", ["shares", "sizes"], ["scores"]))
    names = dict(enumerate(["person", "bicycle", *["thing"] * 78]))
    onnx.helper.set_model_props(named, {"names": str(names)})
    onnx.save(named, "yolo11n.onnx")
    del named.metadata_props[:]
    onnx.save(named, "model.onnx")
    for words in commands_in(code):
        for name in words[1:2] if words[0] != "export" else []:
            if name.endswith(".onnx") and not Path(name).exists():
                shutil.copyfile(request.getfixturevalue("data") / "models" / name, name)
        status, _, err = command(*briefly(words))
        assert status == 0, err


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    text = re.sub(r"^```.*?^```", "", text_of(name), flags=re.M | re.S)
    for link in re.findall(r"""(?:\]\(|src=")(?!http)([^)"]*)""", text):
        target, _, anchor = link.partition("#")
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), link
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", text_of("README.md"), re.M)
    assert sorted(listed) == sorted(set(PAGES) - {"README.md"})
