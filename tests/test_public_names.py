"""Every public name is a promise. A change here must keep old programs working."""

import clbridge as cb
from tests.support import machine, surface

NAMES = """
    BridgeError Detections FrameFormat Geometry Pipeline PreprocessSpec Preprocessor Session Tensor
    Tiler alignment binary_mask class_map default_queue detect devices from_dlpack instance_masks
    measure nms normalize queue_for to_frame to_onnx topk wrap
"""


def test_the_public_names():
    assert cb.__all__ == NAMES.split()
    assert all(getattr(cb, name).__doc__ for name in cb.__all__)


def test_the_signatures_and_flags():
    pinned = (machine.ROOT / "tests" / "public_surface.txt").read_text("utf-8").splitlines()
    assert [*surface.library(), *surface.command_line()] == pinned


def test_the_manual_has_them_all():
    page = " ".join((machine.ROOT / "docs" / "api.md").read_text("utf-8").split())
    assert [line for line in surface.library() if "(" in line and line not in page] == []
