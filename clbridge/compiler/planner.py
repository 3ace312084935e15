"""Finding or making the plan for a stage, and telling the caller what is left to the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import pyopencl as cl
from numpy.typing import NDArray

from clbridge.bridge.routes import RouteChoice
from clbridge.compiler import units
from clbridge.compiler.fallback import Piece, Pieces
from clbridge.compiler.graph import Model, OnnxNode
from clbridge.compiler.passes.launches import Fault
from clbridge.compiler.specialise import NeedsInputs, Stage, certain_fallback
from clbridge.compiler.stages import Compiler, Result, StageGraph
from clbridge.compiler.target import Target
from clbridge.compiler.templates import Templates
from clbridge.compiler.tuning.tuner import Tuner
from clbridge.compiler.views import View, constant
from clbridge.errors import BridgeError, MatrixUnitWarning, caller_level
from clbridge.model.engine import Node
from clbridge.model.signature import admits, fixed
from clbridge.opencl.binding import CheckFailed, GroupTooLarge, bind
from clbridge.opencl.queues import Scratch, info_of
from clbridge.opencl.replay import BoundPlan
from clbridge.plans.cache import PlanCache
from clbridge.plans.layout import WIDEST_ACCESS, Layout, Shape, new_layout
from clbridge.plans.plan import Plan
from clbridge.plans.references import TensorRef

#: Even if they take more memory than the cache allows, this many are kept for each stage of a run.
LEAST_PLANS = 2


class StagePlan(NamedTuple):
    """All that a run does in one stage."""

    bound: BoundPlan
    #: The inputs that a kernel reads, by name.
    inputs: dict[str, TensorRef]
    results: list[Result]
    faults: list[Fault]
    #: The nodes that ONNX Runtime then runs, and the arrays on the host that they take.
    piece: Piece | None
    arrays: dict[str, NDArray[Any]]
    next: Stage | None


class _Made(NamedTuple):
    """The part of a ``StagePlan`` that is plain data."""

    plan: Plan
    inputs: dict[str, TensorRef]
    results: list[Result]
    faults: list[Fault]


class Planner:
    """Makes and binds a session's plans, and keeps the ones that were used most recently."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        model: Model,
        target: Target,
        route: RouteChoice,
        options: Any,
        cpu_fallback: bool,
        tuning_seconds: float | None,
    ) -> None:
        self._info, self.compiler = info_of(queue), Compiler(model, target)
        #: The arena, the status word and the buffers for NumPy inputs.
        self.scratch = Scratch()
        self.tuner = Tuner(self._info, self.compiler, tuning_seconds)
        #: Why the session has stopped using its matrix unit, if it has.
        self.unit_failure = ""
        #: How many layers of the newest plan run on that unit, or None before the first plan.
        self.unit_layers: int | None = None
        self.cpu_nodes: tuple[Node, ...] = ()
        self._pieces = Pieces(queue, model, target, route, options)
        self._plans: PlanCache[StagePlan] = PlanCache()
        self._templates: MutableMapping[Stage, dict[Target, Templates[_Made]]]
        self._templates = weakref.WeakKeyDictionary()
        self._cpu_fallback, self._lock = cpu_fallback, threading.RLock()
        self._left_to_cpu: dict[OnnxNode, str] = {}
        self._foreseen = False

        self.signature = signature = model.signature
        plan = self._foresee({})
        # If the caller can override a weight, that may change an output's shape.
        replaceable = model.ir_version >= 4 and len(signature.accepted) > len(signature.required)
        if not plan:
            self._announce({}, more=True)
        elif not (plan.next or replaceable):
            outputs = {
                r.name: dataclasses.replace(signature.outputs[r.name], shape=r.ref.shape)
                for r in plan.results
            }
            self.signature = dataclasses.replace(signature, outputs=outputs)
        self._foreseen = True

    def output_shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape | None]:
        """Predict the output shapes from the first plan, or else from named dimensions."""
        lengths: dict[object, int] = {}
        for name, shape in inputs.items():
            info = self.signature.lookup("input", name)
            if not admits(info.shape, shape):
                raise ValueError(
                    f"The input {name!r} must be {info}, got {info.dtype}{list(shape)}. Reshape or "
                    "resize it."
                )
            lengths |= {d: n for d, n in zip(info.shape or (), shape, strict=False) if d}
        shapes = {
            name: fixed(info.shape and tuple(lengths.get(d, d) for d in info.shape))
            for name, info in self.signature.outputs.items()
        }
        plan = self._foresee(inputs)
        return shapes | {r.name: r.ref.shape for r in (plan.results if plan else ()) if r.final}

    def _foresee(self, given: Mapping[str, Shape]) -> StagePlan | None:
        """Plan the first stage for dense inputs, or return None if that needs unknown values."""

        def unknown(name: str) -> NDArray[Any]:
            raise NeedsInputs

        accepted, stage, shapes = self.signature.accepted, self.compiler.first, dict(given)
        for name in set(self.signature.required) - set(given):
            if (shape := fixed(accepted[name].shape)) is None:
                return None
            shapes[name] = shape
        inputs = {n: new_layout(shapes[n], accepted[n].dtype) for n in stage.inputs if n in shapes}
        with contextlib.suppress(NeedsInputs):
            return self.plan(stage, inputs, {}, unknown, 0)
        return None

    def plan(
        self,
        stage: Stage,
        layouts: Mapping[str, Layout],
        out: Mapping[str, Layout],
        read: Callable[[str], NDArray[Any]],
        depth: int,
    ) -> StagePlan:
        """The plan for a stage that follows ``depth`` others.

        ``read`` gives the contents of an input. It is called without the lock, as it may wait.
        """
        cpu = self.compiler.target.cpu
        # Such an output has the same plan as one that the run allocates.
        out = {
            n: x for n, x in out.items() if not (x.dense and _alignment(x, cpu) == WIDEST_ACCESS)
        }
        while True:
            contents = {name: read(name) for name in layouts if name in stage.deciding}
            key = (
                stage,
                *[(name, _outline(x, cpu)) for name, x in layouts.items()],
                *[array.tobytes() for array in contents.values()],
                None,
                *[(name, _outline(x, cpu)) for name, x in out.items()],
            )
            if plan := self._plans.get(key):
                return plan
            inputs: dict[str, Layout | View] = dict(layouts)
            inputs |= {name: constant(array.copy()) for name, array in contents.items()}
            with self._lock:
                if self._plans.get(key):  # Another thread has just made it.
                    continue
                try:
                    plan = self._make(stage, inputs, out)
                except NeedsInputs as need:
                    stage.deciding |= set(need.args)
                except GroupTooLarge as error:
                    profile = self.compiler.target.profile._replace(group_limit=error.limit)
                    self.compiler.target = self.compiler.target._replace(profile=profile)
                except CheckFailed as error:
                    self._drop_unit(error)
                else:
                    self._plans.least = max(self._plans.least, LEAST_PLANS * (depth + 1))
                    held = (*plan.arrays.values(), *contents.values())
                    self._plans.put(key, plan, plan.bound.nbytes + sum(x.nbytes for x in held))
                    self._report_tuning()
                    return plan

    def _make(
        self, stage: Stage, inputs: Mapping[str, Layout | View], out: Mapping[str, Layout]
    ) -> StagePlan:
        compiler, given = self.compiler, (dict(inputs), dict(out))
        templates = self._templates.setdefault(stage, {}).setdefault(compiler.target, Templates())
        elements = 1 + sum(math.prod(x.shape) for x in inputs.values())
        if made := templates.replay(given, elements):
            return self._bound(stage, made)

        def complete(graph: StageGraph) -> _Made:
            plan, faults = compiler.plan(graph, self.tuner.choose(graph))
            return _Made(plan, graph.inputs, graph.results, faults)

        def whole(*given: Any) -> _Made | None:
            return None if (graph := compiler.graph(stage, *given)).left else complete(graph)

        graph = compiler.graph(stage, inputs, out)
        unmade = [name for name in stage.outputs if name not in graph.values]
        piece, cpu_nodes = self._pieces.next_piece(graph.left, graph.values, unmade)
        self._announce(cpu_nodes, more=bool(unmade))
        found = self._bound(stage, made := complete(graph))
        if not graph.left:  # A template cannot hold the nodes and the values for a later stage.
            if stage.deciding or stage is not compiler.first or not compiler.target.fixed:
                kernels = hash(tuple(launch.kernel for launch in made.plan.launches()))
                templates.missed(whole, given, elements, made, kernels)
            return found

        arrays = {n: x.rounded() for n, x in graph.known.items() if x and piece and not x.steady}
        rest = [node for node in graph.left if node not in cpu_nodes]
        following = Stage(rest, unmade, graph.known) if unmade else None
        return found._replace(piece=piece, arrays=arrays, next=following)

    def _bound(self, stage: Stage, made: _Made) -> StagePlan:
        bound = bind(self._info, made.plan, self.scratch)
        if self.compiler.target.matrix_unit:
            earlier = 0 if stage is self.compiler.first else self.unit_layers or 0
            self.unit_layers = earlier + units.count_layers(made.plan)
        return StagePlan(bound, made.inputs, made.results, made.faults, None, {}, None)

    def _drop_unit(self, error: CheckFailed) -> None:
        target = self.compiler.target
        self.unit_failure = units.failure(target, str(error))
        self.compiler.target = target._replace(matrix_unit=None)
        self.tuner.restart()
        self._plans = PlanCache()  # Earlier plans may use the unit.
        warnings.warn(self.unit_failure, MatrixUnitWarning, stacklevel=caller_level())

    def _report_tuning(self) -> None:
        problems, self.tuner.problems = list(dict.fromkeys(self.tuner.problems)), []
        if problems:
            rest = len(problems) - 5
            listing = " ".join(problems[:5]) + (f" {rest} more are not shown." if rest > 0 else "")
            message = f"Tuning had {len(problems)} problem(s). {listing}"
            warnings.warn(message, RuntimeWarning, stacklevel=caller_level())

    def _announce(self, nodes: Mapping[OnnxNode, str], *, more: bool) -> None:
        """If there is ``more`` to plan, the first warning includes the nodes that have no rule."""
        if more and not self._foreseen:
            nodes = certain_fallback(self.compiler.model.graph) | dict(nodes)
        new = {node: why for node, why in nodes.items() if node not in self._left_to_cpu}
        if not new:
            return
        reasons = [f"{node} needs the CPU because {why}." for node, why in new.items()]
        listing = " ".join(reasons[:5]) + (f" So do {len(new) - 5} more." if reasons[5:] else "")
        if not self._cpu_fallback:
            raise BridgeError(
                f"cpu_fallback=False, but the opencl provider cannot run the whole model. "
                f"{listing} Replace those operators, or pass cpu_fallback=True."
            )
        self._left_to_cpu |= new
        places = {node: place for place, node in enumerate(self.compiler.first.nodes)}
        in_order = sorted(self._left_to_cpu, key=lambda node: places.get(node, len(places)))
        originals = (original for node in in_order for original in node.originals)
        self.cpu_nodes = tuple(Node(node.name or "", node.op_type) for node in originals)
        warnings.warn(
            f"The opencl provider leaves {len(new)} node(s) to ONNX Runtime, so each run waits "
            f"while their tensors go to the host and back. {listing} The results are not "
            "affected. To avoid the wait, replace those operators in the model.",
            RuntimeWarning,
            stacklevel=caller_level(),
        )


def _alignment(layout: Layout, cpu: bool) -> int:
    """The CPU variant loads from any address, so one plan serves them all."""
    return WIDEST_ACCESS if cpu else layout.alignment


@functools.lru_cache(maxsize=256)
def _outline(layout: Layout, cpu: bool) -> object:
    """What a plan depends on, of all that a layout says."""
    strides = None if layout.dense else layout.strides
    return layout.shape, strides, layout.dtype, _alignment(layout, cpu)
