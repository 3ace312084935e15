import json

import numpy as np
import onnx
import pytest

import clbridge as cb
from tests.support.models import plain_run, unary

FRAME = "--format", "NV12", "--frame-size", "64x48", "--matrix", "bt709", "--range", "limited"


def test_it_writes_what_the_function_returns(command, tmp_path):
    flags = (
        "--size",
        "32x32",
        "--fit",
        "letterbox",
        "--mean",
        "0.4,0.5,0.6",
        "--scale",
        "1/128",
        "--pitch",
        "80",
    )
    status, out, _ = command("export", tmp_path / "é.onnx", *FRAME, *flags)
    spec = cb.PreprocessSpec(32, 32, fit="letterbox", mean=(0.4, 0.5, 0.6), scale=1 / 128)
    fmt = cb.FrameFormat("nv12", 64, 48, pitch=80, matrix="bt709", range="limited")
    assert status == 0 and repr(spec) in out
    assert onnx.load(tmp_path / "é.onnx") == cb.to_onnx(spec, fmt)


def test_a_model_a_config_and_the_split(command, tmp_path):
    onnx.save(unary("Identity", "float16[1, 4, 8, 3]"), tmp_path / "m.onnx")
    (tmp_path / "c.json").write_text(json.dumps({"size": {"width": 8, "height": 4}}))
    sources = "--model", tmp_path / "m.onnx", "--config", tmp_path / "c.json"
    assert command("export", tmp_path / "out.onnx", "--split", *sources)[0] == 0
    white = np.full((1, 4, 8, 3), 255, np.uint8)
    assert (plain_run(tmp_path / "out.onnx", {"pixels": white})["y"] == 1).all()


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("m.onnx", (*FRAME, "--force"), "also an input"),
        ("old.onnx", FRAME, "--force"),
        ("new.onnx", (), "--format"),
        ("new.onnx", FRAME[:4], "needs matrix"),
        ("new.onnx", (*FRAME, "--size", "9x9"), "width 8, not 9"),
        ("new.onnx", (*FRAME, "--std", "0"), "std must not be zero"),
    ],
)
def test_mistakes_lose_nothing(command, tmp_path, output, flags, message):
    onnx.save(unary("Identity", "float[1, 3, 8, 8]"), tmp_path / "m.onnx")
    (tmp_path / "old.onnx").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = command("export", tmp_path / output, "--model", tmp_path / "m.onnx", *flags)
    assert status == 1 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
