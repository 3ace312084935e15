"""Using ONNX Runtime to fold constants, and to run the nodes that have no rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.bridge.engine import BridgeEngine
from clbridge.bridge.routes import RouteChoice
from clbridge.compiler.builder import MAX_AXES
from clbridge.compiler.graph import Graph, Model, OnnxNode, dtype_of, plain
from clbridge.compiler.target import Target
from clbridge.compiler.views import View, constant
from clbridge.errors import BridgeError
from clbridge.hardware import providers, runtime
from clbridge.model.calls import Calls
from clbridge.model.engine import Transfer
from clbridge.model.signature import element_dtype
from clbridge.opencl import tracing
from clbridge.opencl.tensor import Tensor
from clbridge.plans.layout import DType, Shape

_FATAL_ONLY = 4
_THREADED_PIECES = 16


def _protos(node: OnnxNode) -> list[onnx.NodeProto]:
    try:
        return [ir.serde.serialize_node(original) for original in node.originals]
    except ir.serde.SerdeError as error:
        raise BridgeError(
            f"{node} could not be handed to ONNX Runtime: {plain(error.__cause__)}. Export the "
            "model again, with its names in UTF-8."
        ) from error


def _serialised(
    model: Model,
    nodes: Iterable[OnnxNode],
    constants: Mapping[str, NDArray[Any]],
    inputs: Mapping[str, tuple[DType, tuple[int | None, ...]]],
    outputs: Iterable[str],
) -> bytes:
    """Serialise some nodes as a model of their own. ``inputs`` gives types and shapes."""
    graph = onnx.helper.make_graph(
        [proto for node in nodes for proto in _protos(node)],
        "piece",
        [
            onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(dtype), shape)
            for name, (dtype, shape) in inputs.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            onnx.numpy_helper.from_array(x.astype(object) if x.dtype.kind == "S" else x, name)
            for name, x in constants.items()
        ],
    )
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opsets.items()]
    # Before version 4, every weight had to be listed as an input.
    proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(model.ir_version, 4))
    return bytes(proto.SerializeToString())


def _declared(x: View) -> tuple[DType, tuple[int | None, ...]]:
    """Return the type and shape with which a piece declares an input.

    The lengths are left free, so that one piece serves all sizes. An input that looks like a shape
    keeps its length, because that length determines another tensor's rank.
    """
    is_shape = x.known and x.rank == 1 and x.dtype.kind == "i" and x.size <= MAX_AXES
    return x.dtype, x.shape if is_shape else (None,) * x.rank


def _plain_session(content: bytes, options: Any = None) -> Any:
    """Make a CPU session. The caller's ``options`` may register custom operators."""
    ort = runtime.onnxruntime()
    if options is None:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return ort.InferenceSession(content, options, [providers.CPU.runtime_name])


def _inferred_outputs(content: bytes) -> list[tuple[Shape, DType]]:
    """The outputs whose size ONNX can tell without running the model."""
    try:
        outputs = onnx.shape_inference.infer_shapes(content).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []
    types = (output.type.tensor_type for output in outputs)
    return [
        (tuple(max(d.dim_value, 0) for d in kind.shape.dim), dtype_of(kind.elem_type))
        for kind in types
        if kind.elem_type
    ]


def fold(
    model: Model,
    node: OnnxNode,
    inputs: Mapping[str, NDArray[Any]],
    check_size: Callable[[Shape, DType], None],
) -> list[View | None] | None:
    """Evaluate a node whose inputs are all constants, or return None if that is not possible."""
    if not node.originals:
        return None
    names = [name for name in node.outputs if name]
    if sum(array.nbytes for array in inputs.values()) > onnx.checker.MAXIMUM_PROTOBUF:
        return None
    content = _serialised(model, [node], inputs, {}, names)
    for shape, dtype in _inferred_outputs(content):
        check_size(shape, dtype)
    try:
        session = _plain_session(content)
        if not all(output.type.startswith("tensor") for output in session.get_outputs()):
            return None
        arrays = dict(zip(names, session.run(None, {}), strict=True))
    except Exception:  # The node then runs normally, which reports the error.
        return None
    return [constant(arrays[name]) if name else None for name in node.outputs]


class Piece:
    """Nodes that run together on ONNX Runtime's CPU provider, through the bridge."""

    def __init__(
        self, queue: cl.CommandQueue, content: bytes, route: RouteChoice, options: Any
    ) -> None:
        self._engine = BridgeEngine(queue, content, "cpu", route, options, None, cpu_fallback=True)
        self._engine.stages = tracing.FALLBACK_STAGES
        self._calls = Calls(queue, self._engine)

    def run(self, values: Mapping[str, Any]) -> tuple[dict[str, Tensor], tuple[Transfer, ...]]:
        inputs = {name: values[name] for name in self._engine.info.signature.inputs}
        try:
            outputs = self._engine.run(*self._calls.gather(inputs, None, None), None)
        except BridgeError as error:
            raise BridgeError(plain(error)) from error
        return outputs, self._engine.transfers


class Pieces:
    """The pieces of a session. Plans for other shapes share them."""

    def __init__(
        self, queue: cl.CommandQueue, model: Model, target: Target, route: RouteChoice, options: Any
    ) -> None:
        self._queue, self._model, self._target = queue, model, target
        self._route, self._options = route, options
        self._made: dict[object, tuple[Piece, dict[OnnxNode, str]]] = {}

    def next_piece(
        self,
        left: Mapping[OnnxNode, str | None],
        values: Mapping[str, View | None],
        outputs: Collection[str],
    ) -> tuple[Piece | None, dict[OnnxNode, str]]:
        """Make a piece from the leftover nodes that can run now, and return their reasons."""
        chosen: dict[OnnxNode, str] = {}
        made: set[str] = set()
        for node, reason in left.items():
            if reason and all(name in values or name in made for name in node.needs()):
                chosen[node] = reason
                made.update(node.outputs)
        # ONNX Runtime could not finish a node that kernels have begun, so that comes first.
        if not chosen or any(node.rest for node in left):
            return None, {}
        given = (values.get(name) for node in left for name in node.needs())
        key = (
            *left,
            *chosen,
            *outputs,
            *(x and (x if x.steady else _declared(x)) for x in given),
        )
        if key not in self._made:
            self._made[key] = self._make(chosen, list(left), values, outputs)
        return self._made[key]

    def _make(
        self,
        chosen: dict[OnnxNode, str],
        left: Sequence[OnnxNode],
        values: Mapping[str, View | None],
        outputs: Collection[str],
    ) -> tuple[Piece, dict[OnnxNode, str]]:
        while True:
            nodes = [node for node in left if node in chosen]
            wanted = {*outputs, *(n for node in left if node not in chosen for n in node.needs())}
            given = {name: x for name in Graph(nodes, {}, [], []).captures() if (x := values[name])}
            content = _serialised(
                self._model,
                nodes,
                {name: x.rounded() for name, x in given.items() if x.steady},
                {name: _declared(x) for name, x in given.items() if not x.steady},
                [name for node in nodes for name in node.outputs if name in wanted],
            )
            # A value that no kernel can take, such as a sequence, cannot leave the piece. The nodes
            # that read it must join the piece.
            foreign, count = self._foreign_outputs(content, nodes[0]), len(chosen)
            feeding: set[str] = set()
            for node in reversed(left):
                if node not in chosen and foreign.intersection(node.needs()):
                    chosen[node] = "no kernel takes the type of its input"
                elif node not in chosen and feeding.intersection(node.outputs):
                    chosen[node] = "it lies between two nodes that must run on the CPU together"
                if node in chosen:
                    feeding.update(node.needs())
            if len(chosen) == count:
                return Piece(self._queue, content, self._route, self._next_options()), chosen

    def _next_options(self) -> Any:
        """Return options for a new piece.

        Each piece has its own thread pool. Later pieces get only one thread, so that a model with
        hundreds of pieces does not exhaust the process's threads.
        """
        if self._options is not None or len(self._made) < _THREADED_PIECES:
            return self._options
        options = runtime.onnxruntime().SessionOptions()
        options.intra_op_num_threads = 1
        return options

    def _foreign_outputs(self, content: bytes, first: OnnxNode) -> set[str]:
        try:
            outputs = _plain_session(content, self._options).get_outputs()
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise BridgeError(
                f"{first} has no OpenCL kernel, and ONNX Runtime could not load it or a node that "
                f"follows it: {plain(runtime.message(error))} Replace the operator. If it is a "
                "custom one, pass options= with a SessionOptions that registers its library."
            ) from error
        return {output.name for output in outputs if not self._takes(output.name, output.type)}

    def _takes(self, name: str, kind: str) -> bool:
        try:
            return self._target.supports(element_dtype("output", name, kind))
        except BridgeError:
            return False
