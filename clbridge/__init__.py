"""Run an ONNX model in the middle of an OpenCL pipeline.

What ``__all__`` lists and the command line are public. Submodules are not.
"""

from clbridge.errors import BridgeError
from clbridge.frames.format import FrameFormat
from clbridge.frames.geometry import Geometry
from clbridge.hardware.listing import devices
from clbridge.hardware.selection import default_queue
from clbridge.measuring import measure
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import from_dlpack, queue_for, wrap
from clbridge.pipeline.pipeline import Pipeline
from clbridge.pipeline.tiling import Tiler
from clbridge.postprocess.alignment import alignment
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.masks import binary_mask, class_map, instance_masks
from clbridge.postprocess.nms import detect, nms
from clbridge.postprocess.to_frame import to_frame
from clbridge.postprocess.topk import topk
from clbridge.preprocess.export import to_onnx
from clbridge.preprocess.normalize import normalize
from clbridge.preprocess.preprocessor import Preprocessor
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.session import Session

__version__ = "0.1.0"

__all__ = [
    "BridgeError",
    "Detections",
    "FrameFormat",
    "Geometry",
    "Pipeline",
    "PreprocessSpec",
    "Preprocessor",
    "Session",
    "Tensor",
    "Tiler",
    "alignment",
    "binary_mask",
    "class_map",
    "default_queue",
    "detect",
    "devices",
    "from_dlpack",
    "instance_masks",
    "measure",
    "nms",
    "normalize",
    "queue_for",
    "to_frame",
    "to_onnx",
    "topk",
    "wrap",
]
