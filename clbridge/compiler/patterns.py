"""Replacing common sequences of nodes with a single node that has a faster rule.

Element-wise chains such as GELU and SiLU need no pattern, because fusion joins them anyway.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from clbridge.compiler.graph import Graph, OnnxNode


class _Index:
    def __init__(self, graph: Graph) -> None:
        self._constants = graph.constants
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        self._readers: dict[str, set[OnnxNode | None]] = collections.defaultdict(set)
        for name in graph.outputs:
            self._readers[name].add(None)
        for node in graph.nodes:
            for name in node.needs():
                self._readers[name].add(node)
        self._replaceable = set(graph.inputs)

    def maker(self, node: OnnxNode | None, place: int, *op_types: str) -> OnnxNode | None:
        """Return the node that produces input ``place``, if it is one of ``op_types``."""
        found = self._makers.get(node.inputs[place]) if node and place < len(node.inputs) else None
        return found if found and found.op_type in op_types else None

    def numbers(self, node: OnnxNode, place: int) -> list[float]:
        """Return the values of input ``place`` if it is a short constant, or else no values."""
        name = node.inputs[place] if place < len(node.inputs) else ""
        found = None if name in self._replaceable else self._constants.get(name)
        return found.numpy().ravel().tolist() if found and found.size <= 8 else []

    def is_private(self, nodes: list[OnnxNode]) -> bool:
        """Whether only the last of ``nodes`` makes something that others read."""
        inner = (name for node in nodes[:-1] for name in node.outputs if name)
        return all(self._readers[name] <= set(nodes) for name in inner)


def _batch_normalisation(
    index: _Index, node: OnnxNode
) -> Iterator[tuple[list[OnnxNode], OnnxNode]]:
    conv = index.maker(node, 0, "Conv", "ConvTranspose")
    if conv and not node.get("training_mode") and node.get("spatial", 1) and len(node.outputs) == 1:
        inputs = (*conv.inputs, "")[:3] + node.inputs[1:]
        attributes = conv.attributes | {"epsilon": node.get("epsilon", 1e-5)}
        op_type = f"{conv.op_type}+BatchNormalization"
        yield (
            [conv, node],
            OnnxNode(conv.name, op_type, conv.opset, inputs, node.outputs, attributes),
        )


def _layer_normalisation(
    index: _Index, divide: OnnxNode
) -> Iterator[tuple[list[OnnxNode], OnnxNode]]:
    """``d / sqrt(mean(d * d) + epsilon)``, where ``d = x - mean(x)``, along the last axis."""
    centre, root = index.maker(divide, 0, "Sub"), index.maker(divide, 1, "Sqrt")
    mean, add = index.maker(centre, 1, "ReduceMean"), index.maker(root, 0, "Add")
    variance = index.maker(add, 0, "ReduceMean")
    square = index.maker(variance, 0, "Pow", "Mul")
    if not (centre and root and mean and add and variance and square):
        return
    squares = (
        index.numbers(square, 1) == [2] if square.op_type == "Pow" else len({*square.inputs}) == 1
    )
    along_last = all(
        list(node.get("axes") or index.numbers(node, 1)) == [-1] and node.get("keepdims", 1)
        for node in (mean, variance)
    )
    linked = mean.inputs[0] == centre.inputs[0] and square.inputs[0] == centre.outputs[0]
    if squares and along_last and linked and len(index.numbers(add, 1)) == 1:
        nodes = [mean, centre, square, variance, add, root, divide]
        inputs = centre.inputs[0], add.inputs[1]
        yield nodes, OnnxNode(divide.name, "Sub+Div", divide.opset, inputs, divide.outputs)


_BY_LAST_OPERATOR = {"BatchNormalization": _batch_normalisation, "Div": _layer_normalisation}


def rewrite(graph: Graph) -> None:
    index = _Index(graph)
    replaced: dict[OnnxNode, OnnxNode | None] = {}
    for node in graph.nodes:
        for value in node.attributes.values():
            if isinstance(value, Graph):
                rewrite(value)
        pattern = _BY_LAST_OPERATOR.get(node.op_type)
        for nodes, new in pattern(index, node) if pattern else ():
            if index.is_private(nodes):
                new.originals = tuple(original for old in nodes for original in old.originals)
                # ONNX Runtime would need these, if it had to run the original nodes.
                made = {name for old in nodes for name in old.outputs} | set(new.inputs)
                new.captures = tuple({n for old in nodes for n in old.needs()} - made)
                replaced |= dict.fromkeys(nodes) | {node: new}
    replaced |= _picked_splits(graph, index)
    graph.nodes = [kept for node in graph.nodes if (kept := replaced.get(node, node))]


def _picked_splits(graph: Graph, index: _Index) -> dict[OnnxNode, OnnxNode | None]:
    """Merge each SplitToSequence with the SequenceAt nodes that read it at fixed indices."""
    picks: dict[OnnxNode, list[OnnxNode]] = collections.defaultdict(list)
    for node in graph.nodes:
        split = node.op_type == "SequenceAt" and index.maker(node, 0, "SplitToSequence")
        if split and len(index.numbers(node, 1)) == 1:
            picks[split].append(node)
    replaced: dict[OnnxNode, OnnxNode | None] = {}
    for split, readers in picks.items():
        if index._readers[split.outputs[0]] == set(readers):
            places = tuple(index.numbers(node, 1)[0] for node in readers)
            replaced |= dict.fromkeys(readers)
            replaced[split] = OnnxNode(
                split.name,
                "SplitToSequence+SequenceAt",
                split.opset,
                split.inputs,
                tuple(node.outputs[0] for node in readers),
                split.attributes | {"places": places},
                tuple({node.inputs[1] for node in readers}),
                tuple(original for node in (split, *readers) for original in node.originals),
            )
    return replaced
