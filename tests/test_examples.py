import re

import cv2
import numpy as np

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
