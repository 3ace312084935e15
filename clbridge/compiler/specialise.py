"""Specialising a graph for the shapes of its inputs.

Each node is folded into a constant, turned into layers, or left for a later stage.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

from clbridge.compiler import fallback
from clbridge.compiler.builder import Builder, Declined, NeedsCount, NeedsValue, UseDefinition
from clbridge.compiler.expressions import FLOAT16, STORED
from clbridge.compiler.graph import Graph, Model, OnnxNode, definition, identity
from clbridge.compiler.halves import fits_in_half
from clbridge.compiler.ops import RULES
from clbridge.compiler.ops.movement import chosen_branch
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View
from clbridge.errors import BridgeError

#: Values by name. An optional input that was left out is None.
Scope: TypeAlias = MutableMapping[str, View | None]

#: The newest opset whose changes the rules know of.
NEWEST_OPSET = 29

# An integer input of up to this many elements may become part of a plan's key when a shape is
# computed from it.
_SMALL = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_NO_RULE = "there is no kernel for its operator"
_DATA_DEPENDENT = "a shape inside it depends on the values that it computes"


@dataclass(eq=False)
class Stage:
    """What is left of a model to run. The first stage is all of it.

    A stage ends where the host has to step in: to run nodes with ONNX Runtime, or to read a value
    that decides a shape. The next one is planned when those values and shapes are known.
    """

    nodes: list[OnnxNode]
    #: The model's outputs that are still to be made.
    outputs: list[str]
    #: The values that the host knows.
    known: Mapping[str, View | None]
    #: The inputs that are so far known to decide a shape or a branch by their contents.
    deciding: frozenset[str] = frozenset()
    #: The values that it reads from earlier stages, or from the caller.
    inputs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = Graph(self.nodes, {}, [], self.outputs).captures()


class NeedsInputs(Exception):
    """The stage has to be planned again, with the contents of more of its inputs."""


class Specialiser(Builder):
    def __init__(self, target: Target, memo: dict[Any, Any], model: Model) -> None:
        super().__init__(target, memo)
        self._model = model
        self._scope: Scope = {}

    def run(
        self, stage: Stage, inputs: Mapping[str, View]
    ) -> tuple[Scope, dict[OnnxNode, str | None]]:
        """Compile as much of a stage as possible, and return its values and leftover nodes.

        A leftover node maps to the reason why ONNX Runtime must run it, or to None if it only has
        to wait for a later stage.
        """
        self._scope = scope = {**stage.known, **inputs}
        names = {x.buffer: name for name, x in inputs.items()}
        left: dict[OnnxNode, str | None] = {}
        pending = stage.nodes[::-1]
        while pending:
            node = pending.pop()
            if not all(name in scope for name in node.needs()):
                left[node] = obstacle(node)
                continue
            try:
                self._visit(node)
            except Declined as reason:
                left[node] = str(reason)
            except (NeedsCount, NeedsValue) as need:
                self._scope = scope
                if isinstance(need, NeedsValue):
                    self._ask_for_inputs(need.value, names)
                if (
                    node.op_type == "If"
                    and (condition := scope[node.inputs[0]])
                    and condition.known
                ):
                    pending += reversed(self._open(node, chosen_branch(self, node, condition)))
                elif isinstance(need, NeedsValue):
                    given = (x.buffer for name in node.needs() if (x := scope[name]))
                    left[node] = None if need.value.buffer in given else _DATA_DEPENDENT
                elif node.op_type in RULES:
                    held = {f"{node.outputs[0]} ({n})": x for n, x in enumerate(need.inputs)}
                    scope.update(held)
                    left[dataclasses.replace(node, inputs=tuple(held), rest=need.rest)] = None
                else:
                    left[node] = _DATA_DEPENDENT
            self._scope = scope
        self.node = None
        return scope, left

    def _ask_for_inputs(self, wanted: View, names: Mapping[Buffer, str]) -> None:
        """Raise ``NeedsInputs`` if the host had better read those, and work the value out."""
        sources = self._sources(wanted.buffer)
        small = all(b.size <= _SMALL and b.dtype.kind != "f" for b in sources)
        if sources and (small or wanted.buffer in names):
            raise NeedsInputs(*(names[buffer] for buffer in sources)) from None

    def _open(self, node: OnnxNode, branch: Graph) -> list[OnnxNode]:
        """The nodes that take the place of an If, so that a stage can end among them."""
        self._scope.update(branch.constants)
        if (key := (identity, branch)) not in self.memo:
            ends = zip(branch.outputs, node.outputs, strict=True)
            self.memo[key] = [identity(inner, outer, node.opset) for inner, outer in ends if outer]
        return [*branch.nodes, *self.memo[key]]

    def _sources(self, buffer: Buffer) -> set[Buffer]:
        """Find the stage's inputs from which a buffer's contents are computed."""
        found = {buffer}
        for layer in reversed(self.layers):
            if layer.out.buffer in found:
                found.update(x.buffer for x in layer.reads())
        return {source for source in found if isinstance(source.slot, str)}

    def call(self, graph: Graph, inputs: Mapping[str, View | None]) -> list[View]:
        outer = self._scope
        self._scope = collections.ChainMap({**graph.constants, **inputs}, outer)
        for node in graph.nodes:
            try:
                self._visit(node)
            except Declined as reason:
                raise Declined(f"it contains a {node.op_type!r} node, and {reason}") from None
        outputs: list[Any] = [self._scope.get(name) for name in graph.outputs]
        self._scope = outer
        return outputs

    def _visit(self, node: OnnxNode) -> None:
        if not node.originals:  # Errors inside an expanded operator name the outer node.
            self._evaluate(node)
            return
        scope, self.node = self._scope, node
        try:
            self._evaluate(node)
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            shapes = [list(x.shape) for name in node.inputs if name and (x := scope[name])]
            raise BridgeError(
                f"{node} cannot take inputs of the shapes {shapes}: {error}. Check the sizes of "
                "the model's inputs."
            ) from error

    def _evaluate(self, node: OnnxNode) -> None:
        scope, remembered = self._scope, len(self.memo)
        given = [x for name in node.needs() if (x := scope[name])]
        known = all(x.known for x in given) and not _is_random(node)
        steady = known and all(x.steady for x in given)
        outputs = self.memo.get((node, *given)) if steady else None
        if outputs is None:
            try:
                outputs = self._apply(node)
            except (Declined, NeedsCount):
                if not (outputs := known and self._fold(node)):
                    raise
            if steady and any(y and not y.known and self.folds(y.shape, given) for y in outputs):
                folded = self._fold(node)
                if folded and not any(y and _spoilt_by_half(y) for y in folded):
                    outputs = folded
            self._scope = scope
            if steady and all(y is None or y.known for y in outputs):
                while len(self.memo) > remembered:  # The steps to this result are not needed again.
                    self.memo.popitem()
                for y in filter(None, outputs):
                    y.buffer.lasting = True
                outputs = self.memo[node, *given] = [y and y._replace(steady=True) for y in outputs]
            elif any(x.known and not x.steady for x in given):
                outputs = [y._replace(steady=False) if y and y.steady else y for y in outputs]
        for place, name in enumerate(node.outputs):
            if name:
                scope[name] = outputs[place]

    def _apply(self, node: OnnxNode) -> Sequence[View | None]:
        if reason := obstacle(node):
            raise Declined(reason)
        inputs = [self._scope[name] if name else None for name in node.inputs]
        for x in inputs:
            if x and x.dtype not in STORED:
                raise Declined(f"no kernel takes {x.dtype}")
        if rule := node.rest or RULES.get(node.op_type):
            with contextlib.suppress(UseDefinition):
                outputs = rule(self, node, *inputs)
                return [outputs] if isinstance(outputs, View) else outputs
        # Most definitions need only the ranks, and then one serves for inputs of every size.
        for shaped in (False, True):
            types = tuple(x and (x.dtype, x.shape if shaped else (None,) * x.rank) for x in inputs)
            if (key := (definition, node, types)) not in self.memo:
                self.memo[key] = definition(node, types)
            if body := self.memo[key]:
                padded = [*inputs, *[None] * len(body.inputs)]
                return self.call(body, dict(zip(body.inputs, padded, strict=False)))
        raise Declined(_NO_RULE)

    def _fold(self, node: OnnxNode) -> list[View | None] | None:
        given = {name: self.value(x) for name in node.needs() if (x := self._scope[name])}
        return fallback.fold(self._model, node, given, self.check_size)


def _spoilt_by_half(x: View) -> bool:
    """Whether a constant that ONNX Runtime has folded may have overflowed or vanished."""
    if x.dtype != FLOAT16:
        return False
    array = x.numpy()
    return not (np.isfinite(array).all() and array.any() and fits_in_half(array))


def obstacle(node: OnnxNode) -> str | None:
    """Say why a node cannot run as kernels whatever its inputs are, or return None."""
    key = node.op_type, node.opset
    if key not in _obstacles:
        op_type = node.op_type.partition("+")[0]
        if "+" in node.op_type or not onnx.defs.has(op_type, node.opset):
            # Retired operators have rules, though ONNX no longer describes them.
            _obstacles[key] = None if node.op_type in RULES else _NO_RULE
        else:
            schema: Any = onnx.defs.get_schema(op_type, node.opset)
            defined = (
                schema.function_opset_versions + schema.context_dependent_function_opset_versions
            )
            _obstacles[key] = (
                None if min(defined, default=node.opset + 1) <= node.opset else _NO_RULE
            )
            if op_type in RULES:
                newer = schema.since_version > NEWEST_OPSET
                _obstacles[key] = f"its opset is newer than {NEWEST_OPSET}" if newer else None
    if node.get("broadcast"):
        return "it uses the broadcasting rules from before opset 7"
    return _obstacles[key]


_obstacles: dict[tuple[str, int], str | None] = {}


def _is_random(node: OnnxNode) -> bool:
    inner = (n for body in node.attributes.values() if isinstance(body, Graph) for n in body.nodes)
    return node.op_type.startswith(_RANDOM) or any(map(_is_random, inner))


def certain_fallback(graph: Graph) -> dict[OnnxNode, str]:
    """Find the nodes that ONNX Runtime must run whatever the input shapes are."""
    known, found = set(graph.constants), {}
    for node in graph.nodes:
        constant = known.issuperset(node.needs()) and not _is_random(node)
        if constant or node.op_type in ("Shape", "Size"):
            known.update(node.outputs)
        elif reason := obstacle(node):
            found[node] = reason
    return found
