"""Compiling a stage of a model for one set of input shapes. It needs a profile, and no driver."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from clbridge.compiler import lowering, patterns
from clbridge.compiler.graph import Graph, Model, OnnxNode
from clbridge.compiler.layers import Layer
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.passes.launches import Fault
from clbridge.compiler.specialise import Scope, Specialiser, Stage
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View
from clbridge.errors import BridgeError
from clbridge.plans.layout import Layout, dense_strides, new_layout
from clbridge.plans.plan import Plan
from clbridge.plans.references import TensorRef


class Result(NamedTuple):
    """A tensor that a stage writes."""

    name: str
    ref: TensorRef
    #: Whether it is an output of the model, and not a value for a later stage.
    final: bool


class StageGraph(NamedTuple):
    """A stage as fused layers, whose methods are still open."""

    layers: list[Layer]
    #: The inputs that a layer reads, by name.
    inputs: dict[str, TensorRef]
    results: list[Result]
    #: The nodes that are left, as ``Specialiser.run`` gives them, and the values so far.
    left: dict[OnnxNode, str | None]
    values: Scope
    #: The values that those nodes read and that the host knows.
    known: dict[str, View | None]


class Compiler:
    """Compiles one model. Its plans have the folded constants and the packed weights in common."""

    def __init__(self, model: Model, target: Target) -> None:
        self.model, self.target = model, target
        self.memo: dict[Any, Any] = {}
        body, signature = model.graph, model.signature
        patterns.rewrite(body)
        self._makers = {name: node for node in body.nodes for name in node.outputs}
        optional = dict.fromkeys(set(signature.inputs) - set(signature.required))
        #: The stage with which each run starts.
        self.first = Stage(body.nodes, list(dict.fromkeys(body.outputs)), optional | body.constants)

    def graph(
        self, stage: Stage, inputs: Mapping[str, Layout | View], out: Mapping[str, Layout]
    ) -> StageGraph:
        """An input is a ``View`` if the plan may depend on its contents.

        Of a layout, only the shape, the strides, the type and the alignment count. The plan's
        offsets are from each tensor's first element.
        """
        builder = Specialiser(self.target, self.memo, self.model)
        refs = {
            name: TensorRef(f"input {number}", x)
            for number, (name, x) in enumerate(inputs.items())
            if isinstance(x, Layout)
        }
        views = {n: x if isinstance(x, View) else _view_of(refs[n]) for n, x in inputs.items()}
        values, left = builder.run(stage, views)
        results: list[Result] = []

        def export(name: str, x: View | None, final: bool) -> None:
            if x is None:
                raise BridgeError(
                    f"The output {name!r} is an empty optional value, which clbridge cannot "
                    "return. Pass the optional input that it comes from, or remove the output "
                    "from the model."
                )
            builder.check_size(x.shape, x.dtype)
            if final and x.dtype != (declared := self.model.signature.outputs[name]).dtype:
                raise BridgeError(
                    f"The model is not valid ONNX: it declares its output {name!r} as {declared}, "
                    f"but its nodes produce {x.dtype}. Export the model again."
                )
            # A run refuses an ``out`` of another shape, before it enqueues anything of this plan.
            given = final and name in out and out[name].shape == x.shape
            layout = out[name] if given else new_layout(x.shape, x.dtype)
            results.append(Result(name, TensorRef(f"result {len(results)}", layout), final))
            target = _view_of(results[-1].ref)
            if not self.target.supports(x.dtype):
                target, x = _as_bits(target), _as_bits(x)
            builder.assign(target, x)
            if x.size:  # An overflow in this copy is that of the node that made the value.
                builder.layers[-1].last_node = self._makers.get(name)

        for name in stage.outputs:
            if name in values:
                export(name, values[name], final=True)
        known: dict[str, View | None] = {}
        for name in Graph(list(left), {}, [], []).captures():
            if (x := values[name]) is None or x.known:
                known[name] = x
            elif name not in inputs:
                export(name, x, final=False)

        layers = lowering.optimise(self.target, self.memo, builder.layers)
        read = {x.buffer.slot for layer in layers for x in layer.reads()}
        refs = {name: ref for name, ref in refs.items() if ref.slot in read}
        return StageGraph(layers, refs, results, left, values, known)

    def plan(self, graph: StageGraph, chosen: Mapping[Layer, Method]) -> tuple[Plan, list[Fault]]:
        """A layer that is not in ``chosen`` gets its default method."""
        plan, faults = lowering.lower(self.target, self.memo, graph.layers, chosen)
        inputs, outputs = tuple(graph.inputs.values()), tuple(r.ref for r in graph.results)
        return dataclasses.replace(plan, inputs=inputs, outputs=outputs), faults


def _view_of(ref: TensorRef) -> View:
    layout, dtype = ref.layout, ref.dtype
    size = math.prod(layout.shape)
    buffer = Buffer(size, dtype, dtype, slot=ref.slot, alignment=layout.alignment)
    if layout.dense:
        return View(buffer, layout.shape, dense_strides(layout.shape, 1))
    return View(buffer, layout.shape, tuple(s // dtype.itemsize for s in layout.strides))


def _as_bits(x: View) -> View:
    """View a tensor of an unsupported type as integers, so that a kernel can copy it."""
    dtype, buffer = np.dtype(f"u{x.dtype.itemsize}"), x.buffer
    if buffer.array is not None:
        return x.of(Buffer(buffer.size, dtype, dtype, np.asarray(buffer.array).view(dtype)))
    return x.of(dataclasses.replace(buffer, dtype=dtype, stored=dtype))
