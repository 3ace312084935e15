"""Loading a model with onnx-ir, as lists of nodes whose attributes are plain Python values."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import InlinePass

from clbridge.compiler.views import View, constant
from clbridge.errors import BridgeError
from clbridge.model.signature import Signature, TensorInfo, element_dtype
from clbridge.model.source import checked_dims, is_ort_format, read_proto, symbols_of
from clbridge.plans.layout import DType


@dataclass(eq=False)
class OnnxNode:
    name: str
    #: An operator from a domain other than ONNX's own has the domain as a prefix.
    op_type: str
    opset: int
    #: An input or output that is left out has an empty name.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The values from outside that its branches and bodies read.
    captures: tuple[str, ...] = ()
    #: The nodes of the model that it stands for. A node from an operator's definition has none.
    originals: tuple[ir.Node, ...] = ()
    #: Other nodes whose products are computed in one launch with this one's.
    siblings: tuple[OnnxNode, ...] = ()
    #: If an earlier stage has begun the node, the rule that finishes it.
    rest: Callable[..., View] | None = None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def needs(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captures) if name]

    @property
    def label(self) -> str:
        """Its name in a table."""
        return ", ".join(node.name or node.outputs[0] for node in (self, *self.siblings))

    def __str__(self) -> str:
        """Describe the node for a message. A node with no name is identified by its output."""
        joined = self.op_type == "+".join(node.op_type for node in self.originals)
        op_type = self.originals[0].op_type if joined else self.op_type
        op_type = op_type if op_type.isidentifier() else repr(op_type)
        which = " or ".join(
            repr(node.name) if node.name else f"that makes {node.outputs[0]!r}"
            for node in (self, *self.siblings)
        )
        return f"The {op_type} node {which}"


@dataclass(eq=False)
class Graph:
    nodes: list[OnnxNode]
    constants: dict[str, View]
    inputs: list[str]
    outputs: list[str]

    def captures(self) -> list[str]:
        own = {*self.constants, *self.inputs, *(n for node in self.nodes for n in node.outputs)}
        needed = [*(name for node in self.nodes for name in node.needs()), *self.outputs]
        return [name for name in dict.fromkeys(needed) if name not in own]


@dataclass(frozen=True)
class Model:
    graph: Graph
    signature: Signature
    opsets: dict[str, int]
    ir_version: int
    metadata: dict[str, str]


def dtype_of(code: int) -> DType:
    """Return the NumPy type for an ONNX data type code."""
    return ir.DataType(code).numpy()


def identity(source: str, target: str, opset: int) -> OnnxNode:
    original = ir.node("Identity", [ir.Value(name=source)], outputs=[ir.Value(name=target)])
    return OnnxNode("", "Identity", opset, (source,), (target,), originals=(original,))


def plain(message: object) -> str:
    """Another library's message, which may quote the model, with control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(message))


def load(source: Path | bytes, dims: Mapping[str, int] | None) -> Model:
    """Load a model. ``dims`` gives lengths for its named dimensions."""
    if is_ort_format(source):
        raise BridgeError(
            "The opencl provider cannot read ONNX Runtime's own .ort format. Pass the .onnx file "
            "that it was made from, or choose another provider."
        )
    try:
        proto = read_proto(source, weights=False)
        if not proto.graph.output:
            raise ValueError("The model has no outputs")
        if not proto.opset_import:
            raise ValueError("The model does not say which opset it uses")
    except ValueError as error:
        cure = " Check that it is a whole ONNX file, and not a Git LFS pointer or a web page."
        raise BridgeError(f"{str(error).rstrip('.')}.{cure}") from None
    try:
        if not all(value.type.WhichOneof("value") for value in proto.graph.output):
            proto = onnx.shape_inference.infer_shapes(proto)
        _make_dense(proto.graph)
        model = ir.serde.deserialize_model(proto)
        if model.functions:
            _inline(model)
        model.graph.sort()
        _rename_in_branches(model.graph)
    except Exception as error:  # onnx-ir raises several kinds.
        raise _invalid(plain(error.__cause__ or error)) from error
    signature = _signature(proto.graph, checked_dims(dims, symbols_of(proto)) if dims else {})
    opsets = {"" if name == "ai.onnx" else name: n for name, n in model.opset_imports.items()}
    graph = _Reader(source, opsets).graph(model.graph)
    if missing := graph.captures():
        raise _invalid(f"no node, input or weight provides the value {missing[0]!r}")
    return Model(graph, signature, opsets, model.ir_version, dict(model.metadata_props))


def _invalid(problem: str) -> BridgeError:
    return BridgeError(f"The model is not valid ONNX: {problem.rstrip('.')}. Export it again.")


def _inline(model: ir.Model) -> None:
    """Give each call's nodes new names first. onnx-ir would try those of all earlier calls."""
    calls: collections.Counter[ir.Function] = collections.Counter()
    names: dict[ir.Node | ir.Value, str] = {}

    def rename(function: ir.Function) -> bool:
        calls[function] += 1
        for node in function.all_nodes():
            own: list[ir.Node | ir.Value] = [node, *(x for x in node.outputs if x.name)]
            for named in own:
                name = names.setdefault(named, named.name or f"node{len(names)}")
                named.name = f"{name}_{calls[function]}" if calls[function] > 1 else name
        return True

    InlinePass(rename)(model)


def _rename_in_branches(graph: ir.Graph) -> None:
    """Give each value a name of its own, so that a branch's nodes can join the main graph's."""
    if not (branches := list(graph.subgraphs())):
        return
    taken: set[str | None] = set()
    for number, inner in enumerate([graph, *branches]):
        made = (value for node in inner for value in node.outputs)
        for value in dict.fromkeys([*inner.inputs, *inner.initializers.values(), *made]):
            while number and value.name and value.name in taken:
                value.name = f"{value.name}_{number}"
            taken.add(value.name)


def _make_dense(graph: onnx.GraphProto) -> None:
    """Replace the sparse weights, which onnx-ir does not read."""
    for sparse in graph.sparse_initializer:
        if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
            raise ValueError(f"its sparse weight {sparse.values.name!r} is in another file")
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(tuple(sparse.dims), values.dtype)
        if array.nbytes > onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError(f"its sparse weight {sparse.values.name!r} is over 2 GB when dense")
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        array.flat[flat] = values
        graph.initializer.append(onnx.numpy_helper.from_array(array, sparse.values.name))
    del graph.sparse_initializer[:]


def definition(node: OnnxNode, inputs: Iterable[tuple[DType, Any] | None]) -> Graph | None:
    """The function by which ONNX defines a node's operator, given its inputs' types and shapes."""
    if not (node.opset and onnx.defs.has(node.op_type, node.opset)):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, node.opset)  # Its stub lacks the functions.
    defaults = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    }
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]:
        call = onnx.helper.make_node(node.op_type, node.inputs, node.outputs, **node.attributes)
        types = [
            onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(x[0]), x[1])
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), call.SerializeToString(), [t.SerializeToString() for t in types]
        )
    elif versions := [v for v in schema.function_opset_versions if v <= node.opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    if not body:
        return None
    proto = onnx.FunctionProto.FromString(body)
    # The function may list optional outputs that none of its nodes produces.
    outputs, made = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name for name in outputs if name in made]
    function = ir.serde.deserialize_function(proto)
    opsets = {"": max(versions)} | dict(function.opset_imports)
    graph = _Reader(b"", opsets, defaults | node.attributes).graph(function)
    graph.outputs = outputs
    return graph


class _Reader:
    def __init__(
        self, source: Path | bytes, opsets: Mapping[str, int], caller: dict[str, Any] | None = None
    ) -> None:
        """``caller`` has the attributes that the nodes of a function refer to."""
        self._source, self._opsets, self._caller = source, opsets, caller

    def graph(self, graph: Any) -> Graph:
        constants, nodes = {}, []
        for name, value in getattr(graph, "initializers", {}).items():
            array = self._array(value.const_value)
            if isinstance(value.const_value, ir.ExternalTensor):  # ONNX Runtime may need it too.
                value.const_value = ir.Tensor(array, name=name)
            constants[name] = constant(array, steady=True)
        for node in map(self._node, graph):
            if len(node.inputs) not in _input_counts(node.op_type, node.opset):
                raise BridgeError(
                    f"{node} has {len(node.inputs)} input(s), which is not valid ONNX in opset "
                    f"{node.opset}. Export the model again."
                )
            if node.originals and (unknown := _unknown_attributes(node)):
                raise BridgeError(
                    f"{node} has the attribute {unknown[0]!r}, which that operator does not have "
                    f"in opset {node.opset}. Check its spelling, or export the model again."
                )
            if node.op_type == "Constant" and (given := _constant(node.attributes)) is not None:
                constants[node.outputs[0]] = constant(given, steady=True)
            else:
                nodes.append(node)
        inputs, outputs = ([v.name for v in values] for values in (graph.inputs, graph.outputs))
        needed, live = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                needed.update(node.needs())
                live.append(node)
        return Graph(live[::-1], constants, inputs, outputs)

    def _node(self, node: ir.Node) -> OnnxNode:
        attributes = {name: self._attribute(a) for name, a in node.attributes.items()}
        attributes = {name: value for name, value in attributes.items() if value is not None}
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):  # ONNX Runtime may need it too.
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(attributes[name]))
        inner = [value for value in attributes.values() if isinstance(value, Graph)]
        domain = "" if node.domain == "ai.onnx" else node.domain
        node.name, node.op_type = _text(node.name or ""), _text(node.op_type)
        return OnnxNode(
            node.name or "",
            f"{domain}.{node.op_type}" if domain else node.op_type,
            self._opsets.get(domain, 0),
            tuple((value and value.name) or "" for value in node.inputs),
            tuple(value.name or "" for value in node.outputs),
            attributes,
            tuple(dict.fromkeys(name for graph in inner for name in graph.captures())),
            (node,) if self._caller is None else (),
        )

    def _attribute(self, attribute: Any) -> Any:
        if attribute.is_ref():
            value = (self._caller or {}).get(attribute.ref_attr_name)
            return value.decode() if isinstance(value, bytes) else value
        if attribute.type == ir.AttributeType.GRAPH:
            return self.graph(attribute.value)
        if attribute.type == ir.AttributeType.TENSOR:
            return self._array(attribute.value)
        return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value

    def _array(self, tensor: Any) -> NDArray[Any]:
        try:
            if isinstance(tensor, ir.ExternalTensor):
                path = self._weights_file(str(tensor.location))
                tensor = ir.ExternalTensor(
                    path.name,
                    tensor.offset,
                    tensor.length,
                    tensor.dtype,
                    shape=tensor.shape,
                    name=tensor.name or "",
                    base_dir=path.parent,
                )
                # Copy the data, because a file that stays mapped is locked on Windows.
                return np.array(tensor.numpy())
            return np.asarray(tensor.numpy())
        except (OSError, ValueError, TypeError, AssertionError) as error:
            raise BridgeError(
                f"The weight {tensor.name!r} could not be read: {plain(error)}. Check that the "
                "model and its data files are complete, and in one folder."
            ) from error

    def _weights_file(self, location: str) -> Path:
        if not isinstance(self._source, Path):
            raise BridgeError(
                "A model with external weights must be passed as a path, so that clbridge can "
                "find its data files."
            )
        path = (self._source.parent / location).resolve()
        # In a download cache, the model and its weights are both links into another folder.
        folders = self._source.parent.resolve(), self._source.resolve().parent
        if not any(path.is_relative_to(folder) for folder in folders):
            raise BridgeError(
                f"The model keeps weights in {location!r}, which is outside its folder. Save the "
                "model again, with its data file in the same folder."
            )
        return path


def _text(name: str | bytes) -> str:
    """Decode a name that is not UTF-8. Protobuf reads it as bytes, but cannot write it back."""
    return name.decode(errors="replace") if isinstance(name, bytes) else name


@functools.lru_cache(maxsize=1024)
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    known = op_type.isascii() and 0 < opset < 2**31 and onnx.defs.has(op_type, opset)
    return onnx.defs.get_schema(op_type, opset) if known else None


def _input_counts(op_type: str, opset: int) -> range:
    """Return the input counts that ONNX allows. An unknown operator may have any count."""
    schema = _schema(op_type, opset)
    return range(schema.min_input, schema.max_input + 1) if schema else range(2**31)


def _unknown_attributes(node: OnnxNode) -> list[str]:
    """Those that ONNX's checker refuses. It passes any on LayerNormalization, and private ones."""
    schema = node.attributes and _schema(node.op_type, node.opset)
    newer = node.opset > onnx.defs.onnx_opset_version()
    if not schema or newer or node.op_type == "LayerNormalization":
        return []
    known = _attribute_names(schema)
    return [name for name in node.attributes if name not in known and not name.startswith("__")]


@functools.lru_cache(maxsize=1024)
def _attribute_names(schema: onnx.defs.OpSchema) -> frozenset[str]:
    return frozenset(schema.attributes)


def _constant(attributes: dict[str, Any]) -> NDArray[Any] | None:
    for name, value in attributes.items():
        if name == "value":
            return np.asarray(value)
        if name.startswith(("value_float", "value_int")):
            return np.array(value, np.float32 if "float" in name else np.int64)
    return None


def _signature(graph: onnx.GraphProto, dims: Mapping[str, int]) -> Signature:
    def info(kind: str, value: onnx.ValueInfoProto) -> TensorInfo:
        optional = kind == "input" and value.type.HasField("optional_type")
        declared = value.type.optional_type.elem_type if optional else value.type
        text = (declared.WhichOneof("value") or "of no type").removesuffix("_type")
        if text == "tensor":
            code = declared.tensor_type.elem_type
            element = ir.DataType(code).name.lower() if code in list(ir.DataType) else code
            text = f"tensor({element})"
        dtype = element_dtype(kind, value.name, text)
        if not declared.tensor_type.HasField("shape"):
            return TensorInfo(value.name, None, dtype)
        shape = (
            d.dim_value
            if d.HasField("dim_value") and d.dim_value >= 0
            else dims.get(d.dim_param, d.dim_param or None)
            for d in declared.tensor_type.shape.dim
        )
        return TensorInfo(value.name, tuple(shape), dtype)

    weights = {tensor.name for tensor in graph.initializer}
    accepted = {}
    for value in graph.input:
        try:
            accepted[value.name] = info("input", value)
        except BridgeError:
            if value.name not in weights:
                raise
    inputs = {name: found for name, found in accepted.items() if name not in weights}
    required = tuple(
        v.name for v in graph.input if v.name in inputs and v.type.HasField("tensor_type")
    )
    return Signature(inputs, {v.name: info("output", v) for v in graph.output}, required, accepted)
