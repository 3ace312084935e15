import importlib.util
import json
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import machine

EXAMPLES = machine.ROOT / "examples"


def test_existing_pipeline(context, tmp_path):
    done = machine.python(EXAMPLES / "existing_pipeline.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    y, x = np.mgrid[-128:128, -128:128]
    expected = [
        (cv2.Laplacian(np.float32(x * x + y * y <= r * r), -1) < -0.5).sum() for r in (20, 50, 100)
    ]
    assert [int(n) for n in re.findall(r"(\d+) edge pixels", done.stdout)] == expected


def run(name, data, output, *files):
    done = machine.python(
        "-m", f"examples.{name}", *(data / f for f in files), output, cwd=machine.ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, np.array(Image.open(output))


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("name", "models", "photo", "first"),
    [
        ("detection", ["yunet_n_320_320.onnx"], "astronaut", "face 0.8"),
        ("custom_head", ["fastestdet.onnx", "coco_labels.txt"], "chelsea", "cat 0.8"),
        (
            "crop_and_classify",
            ["fastestdet.onnx", "squeezenet_fp16.onnx", "imagenet_labels.txt"],
            "coffee",
            "espresso",
        ),
    ],
)
@pytest.mark.any_system
def test_examples_that_draw_boxes(context, data, tmp_path, name, models, photo, first):
    files = [*(f"models/{model}" for model in models), f"photos/{photo}.png"]
    printed, picture = run(name, data, tmp_path / "out.png", *files)
    assert printed.startswith(first)
    left, top, _, bottom = json.loads(printed.splitlines()[0].partition(" at ")[2])
    assert picture[(top + bottom) // 2, left].tolist() == [0, 255, 0]


@pytest.mark.sweep
def test_super_resolution(context, data, tmp_path):
    files = "models/super_resolution.onnx", "photos/chelsea.png"
    _, picture = run("super_resolution", data, tmp_path / "out.png", *files)
    photo = np.array(Image.open(data / files[1]).convert("RGB"))
    assert picture.shape == (900, 1353, 3)
    assert cv2.PSNR(cv2.resize(picture, (451, 300), interpolation=cv2.INTER_AREA), photo) > 35


# Ray asks the network which cloud it is in, so it gets a network of its own, with only loopback.
ISOLATED = """
import fcntl, runpy, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
runpy.run_module("examples.many_files", run_name="__main__", alter_sys=True)
"""


@pytest.mark.sweep
@pytest.mark.costly
def test_many_files_on_a_local_ray(context, data, tmp_path):
    machine.need("ray", importlib.util.find_spec("ray"), "ray is not installed")
    unshare = ["unshare", "--net", "--map-root-user"]
    isolated = shutil.which("unshare") and subprocess.run([*unshare, "true"]).returncode == 0
    machine.need("ray", isolated, "Ray cannot be given a network of its own")
    (tmp_path / "broken.png").write_text("no picture")
    photos = [data / "photos" / "chelsea.png", data / "photos" / "coffee.png"] * 9
    network = data / "models" / "squeezenet_fp16.onnx"
    photos.insert(3, tmp_path / "broken.png")
    done = machine.python(
        *unshare[1:], sys.executable, "-c", ISOLATED, network, *photos,
        executable=unshare[0], cwd=machine.ROOT,
        RAY_USAGE_STATS_ENABLED=0, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, RAY_ADDRESS="local",
    )  # fmt: skip
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record["source"] for record in records] == list(map(str, photos)), done.stderr
    assert (done.returncode, "cannot identify" in records.pop(3)["error"]) == (1, True)
    assert [record["index"] for record in records] == [285, 967] * 9
