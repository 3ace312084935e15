"""``Network``: a model whose every shape is fixed, planned with no driver."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from clbridge.compiler import graph
from clbridge.compiler.passes.launches import STATUS
from clbridge.compiler.specialise import NeedsInputs
from clbridge.compiler.stages import Compiler, StageGraph
from clbridge.compiler.target import Target
from clbridge.compiler.views import View, constant
from clbridge.errors import BridgeError
from clbridge.model.signature import TensorInfo, admits, fixed
from clbridge.model.source import ModelSource, path_or_bytes, read_proto
from clbridge.native.steps import Ref, Steps
from clbridge.plans.commands import Address
from clbridge.plans.layout import Layout, Shape, new_layout
from clbridge.plans.profile import Profile

_LISTED = 5


class Network:
    """``shapes`` fixes inputs and outputs by name. ``links`` maps each state to its output."""

    def __init__(
        self,
        source: ModelSource,
        dims: Mapping[str, int] | None = None,
        *,
        half: bool = False,
        shapes: Mapping[str, Shape] | None = None,
        constants: Mapping[str, Any] | None = None,
        links: Mapping[str, str] | None = None,
    ) -> None:
        self._source = path_or_bytes(source)
        model = graph.load(self._source, dims)
        self.signature, self.metadata = model.signature, model.metadata
        self._compiler = Compiler(model, Target(Profile("any card"), half=half))
        self._shapes, self.links = dict(shapes or {}), dict(links or {})
        self._constants = {n: self._constant(n, value) for n, value in (constants or {}).items()}
        for name, output in self.links.items():
            self.signature.lookup("input", name)
            self.signature.lookup("output", output)
            if name in self._constants:
                raise ValueError(f"{name!r} cannot be both a constant and a state.")
        for name in self._shapes.keys() - self.signature.outputs.keys():
            self.fix(name, self._shapes[name])

    def _constant(self, name: str, value: Any) -> NDArray[Any]:
        info = self.signature.lookup("input", name)
        shape = self._shapes.get(name, fixed(info.shape))
        array = np.asarray(value)
        if shape is not None and not array.ndim:
            array = np.full(shape, array)
        cast = array.astype(info.dtype) if array.dtype.kind in "biuf" else None
        exact = cast is not None and (cast.dtype.kind == "f" or (cast == array).all())
        if cast is None or not (exact and admits(info.shape, cast.shape)):
            raise ValueError(f"The input {name!r} is {info}, which cannot hold that constant.")
        return cast

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        """Those that each run needs, with the shapes that are known so far."""
        wanted = {*self.signature.required, *self._shapes, *self.links} - self._constants.keys()
        return {
            name: TensorInfo(name, self._shapes.get(name, info.shape), info.dtype)
            for name, info in self.signature.accepted.items()
            if name in wanted
        }

    def fix(self, name: str, shape: Shape) -> None:
        info = self.signature.lookup("input", name)
        if not (admits(info.shape, shape) and self._shapes.setdefault(name, shape) == shape):
            known = self.inputs.get(name, info)
            raise ValueError(
                f"The input {name!r} is {known}, so its shape cannot be {list(shape)}."
            )

    def _layouts(self) -> dict[str, Layout]:
        layouts = {}
        for name, info in self.inputs.items():
            if (shape := fixed(info.shape)) is None or 0 in shape:
                free = [f"--dim {d}=N, or " for d in info.shape or () if isinstance(d, str)]
                raise ValueError(
                    f"The input {name!r} is {info}, but compiled code needs a fixed shape that is "
                    f"not empty. Pass {''.join(free[:1])}--shape {name}=AxB with each length."
                )
            layouts[name] = new_layout(shape, info.dtype)
        return layouts

    def _graph(self) -> StageGraph:
        inputs: dict[str, Layout | View] = dict(self._layouts())
        inputs |= {name: constant(array) for name, array in self._constants.items()}
        try:
            return self._compiler.graph(self._compiler.first, inputs, {})
        except NeedsInputs as need:
            name = min(need.args)
            raise BridgeError(
                f"The value of the input {name!r} decides a shape or a branch, so compiled code "
                f"has to know it. Pass --constant {name}=VALUE."
            ) from None

    def prepare(self, steps: Steps) -> tuple[dict[str, Ref], dict[str, Ref]]:
        """Plan for the card of ``steps``, and return the inputs and the outputs."""
        profile, compiler = steps.profile, self._compiler
        compiler.target = compiler.target._replace(profile=profile, matrix_unit=profile.matrix_unit)
        found = self._graph()
        if found.left:
            reasons = [f"{node} needs it because {why}." for node, why in found.left.items() if why]
            reasons += [f"{n} has a size that depends on the data." for n in found.left if n.rest]
            reasons = reasons or [f"{next(iter(found.left))} needs a value that a kernel computes."]
            rest = f" So do {len(reasons) - _LISTED} more." if reasons[_LISTED:] else ""
            raise BridgeError(
                f"The model needs the host, which compiled code never waits for. "
                f"{' '.join(reasons[:_LISTED])}{rest} With --stages, you get the kernels before "
                "and after a model that takes whole frames, and run the model with ONNX Runtime."
            )
        self._check_outputs({r.name: r.ref.shape for r in found.results})
        self._plan, self._faults = compiler.plan(found, {})
        slots = {name: ref.slot for name, ref in found.inputs.items()}
        inputs = {
            name: steps.scratch(x.shape, x.dtype, slots.get(name, ""))
            for name, x in self._layouts().items()
        }
        outputs = {
            r.name: steps.scratch(r.ref.shape, r.ref.dtype, r.ref.slot) for r in found.results
        }
        return inputs, {name: outputs[name] for name in self.signature.outputs}

    def run(self, steps: Steps) -> None:
        """Record the plan that ``prepare`` has made."""
        steps.append(self._plan, list(map(str, self._faults)))

    def advance(self, steps: Steps, inputs: dict[str, Ref], outputs: dict[str, Ref]) -> None:
        """Feed the linked outputs back, and take both ends out of the dicts."""
        for name, output in self.links.items():
            state, following = inputs.pop(name), outputs[output]
            if (state.shape, state.dtype) != (following.shape, following.dtype):
                raise ValueError(
                    f"The state {name!r} is {state.dtype}{list(state.shape)}, but {output!r} is "
                    f"{following.dtype}{list(following.shape)}. A compiled state cannot change."
                )
            word = 1 if state.layout.nbytes % 4 else 4
            size = state.layout.nbytes // word
            steps.launch(
                steps.helper("advance_state", word),
                (size,),
                (steps.profile.group,),
                state=state,
                next=following,
                size=size,
                status=Address(STATUS) if self._faults else None,
            )
            steps.publish(name, "state", state)
        for output in set(self.links.values()):
            del outputs[output]

    def outputs(self) -> dict[str, TensorInfo]:
        """The outputs' shapes, as far as they can be told, even if the model needs the host."""
        known = {r.name: r.ref.shape for r in self._graph().results if r.final}
        if known.keys() != self.signature.outputs.keys():
            known = self._inferred() | known
        self._check_outputs(known)
        known |= self._shapes
        return {
            name: TensorInfo(name, known.get(name, info.shape), info.dtype)
            for name, info in self.signature.outputs.items()
        }

    def _check_outputs(self, known: Mapping[str, Shape]) -> None:
        for name, info in self.signature.outputs.items():
            real = TensorInfo(name, known.get(name, info.shape), info.dtype)
            if name in self._shapes and not admits(real.shape, self._shapes[name]):
                raise ValueError(f"The output {name!r} is {real}. Leave its --shape out.")

    def _inferred(self) -> dict[str, Shape]:
        proto, layouts = read_proto(self._source, weights=False), self._layouts()
        for value in (value for value in proto.graph.input if value.name in layouts):
            kind, shape = value.type.tensor_type.elem_type, layouts[value.name].shape
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
        outputs = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph.output
        shapes = {y.name: y.type.tensor_type.shape.dim for y in outputs}
        return {
            name: tuple(d.dim_value for d in dims)
            for name, dims in shapes.items()
            if dims and all(d.dim_value > 0 for d in dims)
        }
