"""No command replaces what it reads or what another wrote, or starts work that it cannot save."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import clbridge as cb
from clbridge.cli.run import batch
from tests.support.graphs import Graph
from tests.support.models import model

CONFIG = '{"image_processor_type": "ViTImageProcessor"}'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    y = g.node("Add", g.input(np.ones((1, 3, 8, 8), "f")), g.weight(np.ones((3, 8, 8), "f")))
    external = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    onnx.save(g.model({y: np.dtype("f")}), "m.onnx", **external)
    Path("c.json").write_text(CONFIG)
    Path("config.json").write_text(CONFIG)
    Image.new("RGB", (8, 8)).save("a.png")


@pytest.mark.parametrize(
    "words",
    [
        "export m.onnx.data --model m.onnx --force --split",
        "export config.json --config . --force --split",
        "bench m.onnx --config c.json --trace c.json",
    ],
)
def test_an_input_is_not_replaced(command, words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = command(*words.split())
    assert status and "is also an input" in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_result_that_another_command_wrote_meanwhile(command, monkeypatch):
    def save(job, *others, real=batch.Job.save):
        real(job, *others)
        job.targets["output"].write_text("theirs")

    monkeypatch.setattr(batch.Job, "save", save)
    status, _, err = command(*["run", "m.onnx", "a.png", "--task", "image", "-o", "out"])
    assert status == 1 and "Pass --force" in err
    assert [path.read_text() for path in Path("out").iterdir()] == ["theirs"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a folder that even root cannot write")
@pytest.mark.parametrize(
    "words",
    [
        "run m.onnx a.png --task raw -o /proc/self",
        "export /proc/self/a.onnx --model m.onnx --split",
        "bench m.onnx --trace /proc/self/a.json",
    ],
)
def test_a_folder_that_cannot_be_written(command, words):
    with cb.measure() as cost:
        status, _, err = command(*words.split())
    assert status and "Nothing can be written" in err and cost.runs == 0


def test_a_result_that_would_be_too_wide(command):
    graph = """(float[N, 3, 64, 64] x) => (float[N, 3, 128, 128] y)
        <float[4] scales = {1, 1, 2, 2}> { y = Resize(x, , scales) }"""
    onnx.save(model(graph), "twice.onnx")
    Image.new("RGB", (16400, 64)).save("wide.png")
    with cb.measure() as cost:
        status, _, err = command(
            *["run", "twice.onnx", "wide.png", "--task", "image", "--tile", "-o", "out"]
        )
    assert status == 1 and "32,800x128 pixels, which is too wide" in err and cost.runs < 4
