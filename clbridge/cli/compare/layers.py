"""Finding the first layer that differs, by making every layer's result an output of the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import clbridge as cb
from clbridge.cli import agreement
from clbridge.cli.compare.inputs import Values
from clbridge.cli.streams import exact_options
from clbridge.hardware import providers, runtime
from clbridge.model.signature import ONNX_TYPES, element_dtype
from clbridge.model.source import path_or_bytes, read_proto


@dataclass(frozen=True)
class NodeResult:
    name: str
    op_type: str
    outputs: tuple[str, ...]
    #: Whether it has branches or a body, whose values cannot become outputs.
    nested: bool


@dataclass(frozen=True)
class ExposedModel:
    model: Path | bytes
    #: The layers, sorted so that each comes after those that it reads from.
    layers: list[NodeResult]
    #: The outputs that the model had to begin with.
    outputs: list[str]
    #: The CPU provider's value for every output.
    expected: Values


def expose(path: Path, values: Values) -> ExposedModel:
    import onnx
    import onnx_ir as ir

    proto = read_proto(path)
    graph = ir.serde.deserialize_model(proto).graph
    graph.sort()
    layers = [
        NodeResult(
            node.name or "",
            node.op_type,
            tuple(value.name for value in node.outputs if value.name),
            any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()),
        )
        for node in graph
        if node.op_type != "Constant"
    ]
    own = [output.name for output in proto.graph.output]
    inner = [name for layer in layers for name in layer.outputs if name not in own]

    # ONNX Runtime infers the types, even after operators that onnx does not know.
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    try:
        plain = _unfused(path_or_bytes(proto))
        types = {o.name: n for o in plain.get_outputs() if (n := _element_type(o.name, o.type))}
        expected = dict(zip(types, plain.run(list(types), values), strict=True))
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
        raise cb.BridgeError(runtime.message(error)) from error
    del proto.graph.output[len(own) :]
    proto.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name], None)
        for name in inner
        if name in types
    )
    return ExposedModel(path_or_bytes(proto), layers, own, expected)


def _unfused(model: Path | bytes) -> Any:
    ort = runtime.onnxruntime()
    options = exact_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, [providers.CPU.runtime_name])


def _element_type(name: str, declared: str) -> int | None:
    """Return ONNX's number for a type, or None if no buffer can hold it, as with a sequence."""
    try:
        return ONNX_TYPES[element_dtype("output", name, declared).name]
    except cb.BridgeError:
        return None


def first_difference(
    exposed: ExposedModel, got: Mapping[str, cb.Tensor], tolerance: agreement.Tolerance
) -> list[str]:
    """Return the finding as lines. ``got`` has the provider's outputs for the exposed model."""

    def compare(name: str) -> agreement.Comparison:
        return agreement.compare(got[name].get(), exposed.expected[name], tolerance)

    earlier = 0.0
    for number, layer in enumerate(exposed.layers, 1):
        results = {name: compare(name) for name in layer.outputs if name in exposed.expected}
        for name, found in results.items():
            if found.agrees:
                continue
            which = repr(layer.name) if layer.name else f"that makes {name!r}"
            lines = [
                f"The first layer that differs is the {layer.op_type} node {which}, "
                f"number {number} of {len(exposed.layers)}.",
                f"Its output {name!r} {found.text}.",
            ]
            lines += [f"The layers before it agree to within {earlier:.1e}."] * (number > 1)
            if found.error < 2 * earlier:
                lines.append("The difference grew gradually, which suggests rounding, not a fault.")
            lines += ["The nodes inside it were not compared one by one."] * layer.nested
            if all(compare(output).agrees for output in exposed.outputs):
                lines.append(
                    "In this second run, which fused fewer layers, the model's own outputs agreed. "
                    "So this layer may not be the cause."
                )
            return lines
        earlier = max([earlier, *(found.error for found in results.values())])
    return [
        "No single layer differs when every layer is made an output. Such a run neither fuses "
        "layers nor reuses memory, so the cause is probably one of those two optimisations."
    ]
