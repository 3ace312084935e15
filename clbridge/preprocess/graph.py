"""A plan as ONNX nodes. They are standard operators, valid from opset 11 on."""

from __future__ import annotations

from typing import Any

import numpy as np

from clbridge.frames.format import FrameFormat, pixels_of, planes_of
from clbridge.frames.geometry import visible
from clbridge.frames.taps import Floats, Taps
from clbridge.frames.tensor_format import TensorFormat
from clbridge.preprocess.plan import ResizePlan

MIN_OPSET = 11


class GraphWriter:
    """Collects nodes whose values all have names that start with ``prefix``."""

    def __init__(self, onnx: Any, prefix: str) -> None:
        self.onnx, self._prefix = onnx, prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input is a name, or numbers that become a constant."""
        name = f"{self._prefix}{operator}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(self.onnx.helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"{self._prefix}constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def type_of(self, dtype: str) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def preprocess(
    node: GraphWriter, frame: str, plan: ResizePlan, spec: TensorFormat, fmt: FrameFormat
) -> str:
    """Add the nodes of the whole conversion. They convert only the pixels that a tap reads."""
    (columns, across), (rows, down) = _used(plan.x), _used(plan.y)
    x = _decode(
        node, _components(node, frame, fmt, columns, rows), plan, fmt, len(columns), len(rows)
    )
    x = _resample(node, x, across, plan.x.weights, len(rows))  # [channel, u, row]
    x = _resample(node, node("Transpose", x, perm=[0, 2, 1]), down, plan.y.weights, len(across))
    if plan.transposed:
        x = node("Transpose", x, perm=[0, 2, 1])
    if not pixels_of(fmt).floating:
        x = node("Clip", x, 0.0, 255.0)

    colours, (left, top, width, height) = plan.colours, visible(plan.geometry)
    mix = colours.mix * colours.gain[:, None]
    if pixels_of(fmt).model == "gray":
        x = node("Mul", x, mix.sum(axis=1)[:, None, None])
    elif spec.channels == "gray":
        x = node("Reshape", node("MatMul", mix, node("Reshape", x, [3, -1])), [1, height, width])
    else:
        x = node("Gather", x, [2, 1, 0], axis=0) if spec.channels == "bgr" else x
        x = node("Mul", x, colours.gain[:, None, None])
    bias, (full_width, full_height) = colours.bias, plan.geometry.tensor_size
    if (width, height) != (full_width, full_height):
        # Pad takes one value for all channels, so it pads with zero and each channel is shifted.
        margins = [0, top, left, 0, full_height - top - height, full_width - left - width]
        x, bias = (
            node("Pad", node("Add", x, (bias - colours.pad)[:, None, None]), margins),
            colours.pad,
        )
    x = node("Reshape", node("Add", x, bias[:, None, None]), [1, -1, full_height, full_width])
    return to_dtype(
        node, x if spec.layout == "nchw" else node("Transpose", x, perm=[0, 2, 3, 1]), spec
    )


def to_dtype(node: GraphWriter, x: str, spec: TensorFormat) -> str:
    if "int" in spec.dtype:
        limits = np.iinfo(spec.dtype)
        x = node("Round", node("Clip", x, float(limits.min), float(limits.max)))
    return x if spec.dtype == "float32" else node("Cast", x, to=node.type_of(spec.dtype))


def _used(taps: Taps) -> tuple[np.ndarray, np.ndarray]:
    """The source positions that are read, and each tap's index among them."""
    positions = taps.start[:, None] + np.arange(taps.count)
    used, index = np.unique(positions, return_inverse=True)
    return used, index.reshape(positions.shape)


def _components(
    node: GraphWriter, frame: str, fmt: FrameFormat, columns: np.ndarray, rows: np.ndarray
) -> str:
    """Gather the samples as [component * column, row], since Gather is fast only on whole rows."""
    pixels = pixels_of(fmt)
    size, samples = pixels.sample_bytes, node("Reshape", frame, [-1])
    total, parts = fmt.nbytes // size, []
    transposed: dict[int, str] = {}
    for component in pixels.components:
        plane = planes_of(fmt)[component.plane]
        if component.plane not in transposed:
            pitch = (plane.pitch if plane.rows > 1 else plane.row_bytes) // size
            start = plane.offset // size
            stop, x = start + plane.rows * pitch, samples
            if (start, min(stop, total)) != (0, total):
                x = node("Slice", x, [start], [min(stop, total)])
            if stop > total:  # The last row has no padding.
                x = node("Concat", x, np.zeros(stop - total, pixels.sample), axis=0)
            wanted = rows >> component.sub_y
            wanted = plane.rows - 1 - wanted if fmt.bottom_up else wanted
            x = node("Gather", node("Reshape", x, [plane.rows, pitch]), wanted, axis=0)
            transposed[component.plane] = node("Transpose", x, perm=[1, 0])
        at = ((columns >> component.sub_x) * component.step + component.at) // size
        parts.append(node("Gather", transposed[component.plane], at, axis=0))
    return node("Cast", node("Concat", *parts, axis=0), to=node.type_of("float32"))


def _decode(
    node: GraphWriter, x: str, plan: ResizePlan, fmt: FrameFormat, columns: int, rows: int
) -> str:
    pixels, matrix = pixels_of(fmt), plan.colours.to_rgb
    if pixels.unused_bits:
        x = node(
            "Mul", node("Floor", node("Mul", x, 0.5**pixels.unused_bits)), 2.0**pixels.unused_bits
        )
    if pixels.model == "yuv":
        x = node("Add", node("MatMul", matrix[:, :3], node("Reshape", x, [3, -1])), matrix[:, 3:])
        x = node("Clip", x, 0.0, 255.0)
    elif pixels.sample != "uint8":
        x = node("Mul", x, matrix[0, 0])
        x = node("Clip", x, 0.0, 255.0) if pixels.sample == "uint16" else x
    return node("Reshape", x, [-1, columns, rows])


def _resample(node: GraphWriter, x: str, index: np.ndarray, weights: Floats, length: int) -> str:
    """Filter along the middle axis of [channel, position, ``length``]."""
    if index.shape[1] == 1:
        return node("Gather", x, index[:, 0], axis=1)
    products = node("MatMul", weights[:, None], node("Gather", x, index, axis=1))
    return node("Reshape", products, [-1, len(index), length])
