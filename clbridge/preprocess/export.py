"""Pre-processing as an ONNX model, alone or in front of another."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from clbridge.errors import BridgeError
from clbridge.frames.format import FrameFormat, chroma_site, natural_shape, pixels_of
from clbridge.frames.tensor_format import TensorFormat, free_size, normalisation, tensor_shape
from clbridge.model.signature import Dims
from clbridge.model.source import read_proto
from clbridge.preprocess import graph
from clbridge.preprocess.model_inputs import declared_input
from clbridge.preprocess.plan import resize_plan

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET, _IR_VERSION = 13, 7  # These apply when there is no model to extend.
_Spec = TypeVar("_Spec", bound=TensorFormat)


def to_onnx(
    spec: TensorFormat,
    fmt: FrameFormat,
    model: str | os.PathLike[str] | bytes | ModelProto | None = None,
    *,
    input: str | None = None,
) -> ModelProto:
    """Build an ONNX model that does the work of a ``Preprocessor``, with standard operators.

    Args:
        spec: The ``PreprocessSpec`` that describes the tensor to make.
        fmt: The format of the frames.
        model: A model's path, bytes or ``onnx.ModelProto``, which is not modified. If it is given,
            the result is a copy of it with the pre-processing in front.
        input: The name of the input of ``model`` to feed. By default, it is the only image input.

    Returns:
        A new ``onnx.ModelProto``. Its input ``"frame"`` has the shape ``[height, width, channels]``
        for packed grey or RGB without row padding. For any other format, it is a flat array of the
        frame's samples.

    Raises:
        ValueError: The spec's shape or dtype does not fit the model's input.

    Example:
        >>> onnx.save(cb.to_onnx(spec, fmt, "model.onnx"), "model-nv12.onnx")
    """
    if not isinstance(spec, TensorFormat):
        raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
    if isinstance(fmt, FrameFormat) and chroma_site(fmt):
        raise ValueError(
            "An exported graph repeats each chroma sample, so it cannot honour chroma_location. "
            "Leave that out, or use spec.split with a Preprocessor."
        )
    resolved = resize_plan(spec, fmt)
    shape = tensor_shape(spec, 1, resolved.geometry.tensor_size)
    target = _Target(model, input, spec, shape)
    return target.fed_by(
        "frame", pixels_of(fmt).sample, natural_shape(fmt),
        lambda node, frame: graph.preprocess(node, frame, resolved, spec, fmt),
    )  # fmt: skip


def split(spec: _Spec, model: Any, name: str | None) -> tuple[_Spec, ModelProto]:
    free = bool(free_size(spec))
    size: Any = ("width", "height") if free else (spec.width, spec.height)
    target = _Target(model, name, spec, ("batch", *tensor_shape(spec, 1, size)[1:]))

    def normalise(node: graph.GraphWriter, pixels: str) -> str:
        gain, bias = (v[:, None, None] if spec.layout == "nchw" else v for v in normalisation(spec))
        x = node("Cast", pixels, to=node.type_of("float32"))
        return graph.to_dtype(node, node("Add", node("Mul", x, gain), bias), spec)

    plain = dataclasses.replace(
        spec, scale=1, mean=0, std=1, dtype="uint8", quant_scale=1, zero_point=0
    )
    return plain, target.fed_by("pixels", "uint8", target.dims, normalise)


def _upgraded(onnx: Any, model: Any) -> Any:
    """Convert the model if its opset is too old for the new nodes. A newer opset is kept."""
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not versions:
        model.opset_import.add(domain="", version=_OPSET)
    elif max(versions) < graph.MIN_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, graph.MIN_OPSET)
        except Exception as error:  # The converter raises several kinds.
            raise BridgeError(
                f"The model's opset {max(versions)} could not be raised to {graph.MIN_OPSET}: "
                f"{error}. Export it again with a later opset."
            ) from error
    if model.ir_version < 4:
        # Before IR version 4, weights had to be listed as inputs. In later versions, that makes
        # them overridable.
        weights = {tensor.name for tensor in model.graph.initializer}
        for value in [value for value in model.graph.input if value.name in weights]:
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 6)
    return model


class _Target:
    """A private copy of a model, and the input that the new nodes will feed."""

    def __init__(self, source: Any, name: str | None, spec: TensorFormat, shape: Dims) -> None:
        import onnx

        self._onnx = onnx
        if source is None:
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
            value = onnx.helper.make_tensor_value_info("tensor", element, shape)
            self._model = onnx.helper.make_model(
                onnx.helper.make_graph([], "preprocess", [value], [value]),
                opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
                ir_version=_IR_VERSION,
                producer_name="clbridge",
                doc_string=repr(spec),
            )
        else:
            self._model = _upgraded(onnx, read_proto(source))
        fed = declared_input(self._model, name)
        name, dims, dtype = fed.name, fed.shape, fed.dtype
        self._input = next(value for value in self._model.graph.input if value.name == name)
        self.dims = shape if dims is None else dims
        pairs = zip(self.dims, shape, strict=False)
        differs = any(a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
        if dtype != spec.dtype or len(self.dims) != 4 or differs:
            raise ValueError(
                f"The model's input {name!r} is {dtype}{list(self.dims)}, but the spec makes "
                f"{spec.dtype}{list(shape)}. Use PreprocessSpec.from_model to get a spec that fits."
            )

    def fed_by(
        self, name: str, dtype: str, shape: Dims, build: Callable[[graph.GraphWriter, str], str]
    ) -> ModelProto:
        """Replace the input with a new one, and the nodes that ``build`` makes from that."""
        body, prefix = self._model.graph, "clbridge/"
        taken = set(_names(body))
        while any(other.startswith(prefix) for other in taken):
            prefix = "_" + prefix
        while name in taken:
            name += "_"
        node = graph.GraphWriter(self._onnx, prefix)
        build(node, name)
        node.nodes[-1].output[0] = self._input.name
        for position, new in enumerate(node.nodes):
            body.node.insert(position, new)
        body.initializer.extend(node.constants)
        self._input.CopyFrom(
            self._onnx.helper.make_tensor_value_info(name, node.type_of(dtype), shape)
        )
        model: ModelProto = self._model
        return model


def _names(body: Any) -> Iterator[str]:
    for values in (body.input, body.output, body.initializer):
        yield from (value.name for value in values)
    for node in body.node:
        yield from (node.name, *node.output)
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _names(inner)
