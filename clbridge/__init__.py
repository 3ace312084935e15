"""Run an ONNX model in the middle of an OpenCL pipeline.

What ``__all__`` lists and the command line are public. Submodules are not.
"""

from clbridge.bridge.session import Session
from clbridge.errors import BridgeError
from clbridge.frames.format import FrameFormat
from clbridge.frames.geometry import Geometry
from clbridge.opencl.drivers import default_queue
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import from_dlpack, wrap
from clbridge.postprocess.topk import topk
from clbridge.preprocess.export import to_onnx
from clbridge.preprocess.preprocessor import Preprocessor
from clbridge.preprocess.spec import PreprocessSpec

__version__ = "0.1.0"

__all__ = [
    "BridgeError",
    "FrameFormat",
    "Geometry",
    "PreprocessSpec",
    "Preprocessor",
    "Session",
    "Tensor",
    "default_queue",
    "from_dlpack",
    "to_onnx",
    "topk",
    "wrap",
]
