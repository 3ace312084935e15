"""The docstrings describe every public name, their examples run, and docs/api.md shows them."""

import doctest
import inspect
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.memory import tensor_of
from tests.support.models import model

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


@pytest.fixture(scope="module")
def api_page():
    machine.module("docstring_parser")
    from tests.support import api_page

    return api_page


@pytest.fixture(scope="module")
def entries(api_page):
    return list(api_page.entries(api_page.PUBLIC))


def test_the_page_is_current(api_page):
    written = (machine.ROOT / "docs" / "api.md").read_text("utf-8")
    assert written == api_page.page(), "Run: python -m tests.support.api_page > docs/api.md"


def test_every_public_name_has_a_section(api_page):
    listed = [name for _, _, names in api_page.SECTIONS for name in names.split()]
    assert sorted(listed) == sorted(api_page.PUBLIC)


def test_every_argument_field_and_property_is_described(entries):
    described = {e.name: [n for n, text in e.descriptions().items() if text] for e in entries}
    assert described == {e.name: list(e.types()) for e in entries}
    assert [name for e in entries for name, get in e.properties.items() if not get.__doc__] == []


def test_every_result_is_described(entries):
    giving = [e for e in entries if not e.is_class and e.thing.__annotations__["return"] != "None"]
    assert [e.name for e in giving if not (e.section("Returns") or e.section("Yields"))] == []


def test_no_text_is_lost(entries):
    """The parser silently drops a section that it does not know."""
    for entry in entries:
        shown = re.findall(r"\w+", " ".join(entry.blocks()))
        written = re.findall(r"\w+", inspect.getdoc(entry.thing))
        assert set(written) - {*shown, "Args", "Attributes", "Example"} == set(), entry.name


@pytest.mark.filterwarnings("ignore:The queue is on")
def test_the_examples_run(entries, queue, choice_of_device, tmp_path, monkeypatch):
    def zeros(*shape):
        return tensor_of(queue, np.zeros(shape, "f"))

    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    monkeypatch.chdir(tmp_path)
    onnx.save(DETECTOR, "model.onnx")
    onnx.save(UPSCALER, "upscaler.onnx")
    config = {"image_processor_type": "ViTImageProcessor"}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    fmt = cb.FrameFormat("nv12", 1920, 1080, matrix="bt709", range="limited")
    spec, buffer = cb.PreprocessSpec(640, 640, fit="letterbox"), zeros(8192 * 270).data
    found = cb.nms(
        zeros(1, 9, 4), zeros(1, 9, 1), columns=zeros(1, 9, 8), keypoints=zeros(1, 9, 5, 2), limit=2
    )
    upscaler = cb.Session(queue, UPSCALER, provider="cpu")
    names = {
        "cb": cb, "numpy": np, "onnx": onnx, "queue": queue, "fmt": fmt, "spec": spec,
        "session": cb.Session(queue, DETECTOR, provider="cpu", dims={"batch": 1}),
        "preprocess": cb.Preprocessor(queue, spec), "geometry": spec.geometry(fmt), "found": found,
        "tiler": cb.Tiler(upscaler, cb.PreprocessSpec(256, 256), overlap=8, border=7),
        "buffer": buffer, "camera": [buffer] * 3, "template": [(n, n * n) for n in range(5)],
        "x": zeros(1, 3, 640, 640), "tensor": zeros(4, 4), "logits": zeros(1, 3, 8, 8),
        "prototypes": zeros(1, 8, 8, 8), "output": zeros(1, 84, 8400),
    }  # fmt: skip
    names["pipeline"] = cb.Pipeline(names["session"], spec, task="detect", head="yolov8")
    with cb.measure() as names["cost"]:
        names["session"].run(names["x"])
    session = cb.Session(queue, RECURRENT, provider="cpu")
    recurrent = {"session": session, "state": session.state({"h0": "hn"}), "x": zeros(2)}

    for entry in entries:
        examples = doctest.DocTestParser().get_examples(inspect.getdoc(entry.thing))
        assert examples or not entry.is_called, entry.name
        code = "".join(example.source for example in examples)
        exec(compile(code, entry.name, "exec"), names | (recurrent if "state" in code else {}))
        queue.finish()
