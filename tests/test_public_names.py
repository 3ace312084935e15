"""Every public name is a promise. A change here must keep old programs working."""

import clbridge as cb

NAMES = """
    BridgeError Detections FrameFormat Geometry PreprocessSpec Preprocessor Session Tensor
    binary_mask class_map default_queue detect devices from_dlpack instance_masks nms to_frame
    to_onnx topk wrap
"""


def test_the_public_names():
    assert cb.__all__ == NAMES.split()
    assert all(getattr(cb, name).__doc__ for name in cb.__all__)
