"""Running one layer, or a whole plan, on seeded noise and away from the caller's queue."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.compiler import lowering
from clbridge.compiler.expressions import FLOAT16
from clbridge.compiler.layers import Layer, Product, Window
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.stages import Compiler, StageGraph
from clbridge.compiler.tuning.timing import Rival
from clbridge.compiler.views import SLACK, Buffer, View, dense
from clbridge.errors import BridgeError
from clbridge.integers import round_up
from clbridge.opencl import memory, queues
from clbridge.opencl.binding import bind
from clbridge.opencl.replay import Numbers, Slots, replay
from clbridge.plans.layout import WIDEST_ACCESS, DType, extent
from clbridge.plans.plan import Plan

#: How far two methods may differ by rounding, as a fraction of the largest output.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


class Workbench:
    """A separate queue and compiler for tuning. What they pack and allocate is freed with them."""

    def __init__(self, session: queues.QueueInfo, compiler: Compiler) -> None:
        self.queue = cl.CommandQueue(session.context, session.device)
        self.info = queues.info_of(self.queue)
        self.compiler = copy.copy(compiler)
        self.compiler.memo = dict(compiler.memo)

    def rival(self, plan: Plan, slots: Slots, starts: Numbers) -> Rival:
        """Make a rival and run it once, since some drivers finish a build at the first launch."""
        bound = bind(self.info, plan, self.info.scratch)

        def run(repeats: int) -> None:
            for _ in range(repeats if plan.commands else 0):
                replay(self.queue, self.info, bound, dict(slots), None, starts)
            self.queue.finish()

        run(1)
        return run

    def noise(self, low: int, high: int, dtype: DType) -> tuple[cl.Buffer, int]:
        """Make memory for the bytes from ``low`` to ``high``. The second result is where 0 is."""
        start = round_up(max(-low, 0), WIDEST_ACCESS)
        self.info.profile.check_allocation(start + high + SLACK)
        random, size = np.random.default_rng(0), (start + high + SLACK) // dtype.itemsize
        if dtype.kind == "f":
            values: NDArray[Any] = 2 * random.random(size, np.float32) - 1
        else:
            values = random.integers(0, 4, size, np.uint8)
        buffer = memory.allocate(self.info, size * dtype.itemsize)
        cl.enqueue_copy(self.queue, buffer, values.astype(dtype, copy=False))
        return buffer, start


class PlanTrial:
    """A stage of the model. Its plans have the same inputs and results."""

    def __init__(self, bench: Workbench, graph: StageGraph) -> None:
        self._bench, self._graph = bench, graph
        self._slots: Slots = {}
        self._starts: dict[str, int] = {}
        for ref in (*graph.inputs.values(), *(result.ref for result in graph.results)):
            reach = extent(0, ref.shape, ref.strides, ref.dtype.itemsize)
            self._slots[ref.slot], self._starts[ref.slot] = bench.noise(*reach, ref.dtype)

    def rival(self, chosen: Mapping[Layer, Method]) -> Rival:
        plan, _ = self._bench.compiler.plan(self._graph, chosen)
        return self._bench.rival(plan, self._slots, self._starts)


class LayerTrial:
    """One layer by itself, with its own weights and with inputs of its own shapes and strides."""

    def __init__(self, bench: Workbench, layer: Product | Window, default: Method) -> None:
        self._bench = bench
        self._slots: Slots = {}
        self._starts: dict[str, int] = {}
        out = layer.out
        result = Buffer(out.size, layer.dtype, out.buffer.stored, slot="out")
        if layer.dtype.kind != "f" or result.stored.kind != "f":  # A cast was fused with it.
            result.stored = layer.dtype
        self._slots["out"] = memory.allocate(bench.info, result.nbytes)
        layer = layer.bare(dense(result, out.shape, range(out.rank)[::-1]))
        self._layers: list[Product | Window] = [layer.with_views(self._in_noise).replace(node=None)]
        if isinstance(layer, Product) and layer.before:  # Some methods compute that too.
            before = layer.before.with_views(self._in_noise).replace(
                out=layer.before.out, node=None
            )
            self._layers = [before, layer.replace(before=before, node=None)]
        self._layer = self._layers[-1]
        self.default, self._expected = self._run(default)

    def _in_noise(self, x: View) -> View:
        if x.known or x.buffer.slot == "out":
            return x
        slot, size = f"operand {len(self._slots)}", x.buffer.stored.itemsize
        reach = extent(x.offset * size, x.shape, tuple(s * size for s in x.strides), size)
        self._slots[slot], self._starts[slot] = self._bench.noise(*reach, x.buffer.stored)
        return x.of(dataclasses.replace(x.buffer, slot=slot))

    def rival(self, method: Method) -> Rival:
        """Make a rival for a method, or raise if its result differs from the default's."""
        rival, found = self._run(method)
        expected = self._expected
        if expected.dtype.kind == "f":
            peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            half = self._layer.half or expected.dtype == FLOAT16
            tolerance = peak * (_HALF_TOLERANCE if half else _TOLERANCE)
            agrees = np.allclose(found, expected, 0, tolerance, equal_nan=True)
        else:
            agrees = np.array_equal(found, expected)
        if not agrees:
            raise BridgeError("its result differs from the default method's")
        return rival

    def _run(self, method: Method) -> tuple[Rival, NDArray[Any]]:
        bench, layer, out = self._bench, self._layer, self._slots["out"]
        plan, _ = lowering.lower(bench.compiler.target, {}, [*self._layers], {layer: method})
        # These bytes are NaN, which reveals any output that the method fails to write.
        cl.enqueue_fill_buffer(bench.queue, out, np.full(1, 255, np.uint8), 0, out.size)
        rival = bench.rival(plan, self._slots, self._starts)
        host = np.empty(out.size, np.uint8)
        memory.read(bench.queue, host, out, 0, None).wait()
        return rival, host.view(layer.out.buffer.stored)
