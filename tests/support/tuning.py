"""Methods whose speed a test decides, and the clock that they advance."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from clbridge.compiler import methods as all_methods
from clbridge.compiler.passes import launches
from clbridge.compiler.tuning import timing
from clbridge.opencl import replay
from clbridge.plans.commands import LayerInfo

_real_methods = all_methods._offered


@dataclasses.dataclass(frozen=True)
class Staged:
    """The real default for a product, with weights of its own and a made-up time."""

    #: In milliseconds, when the layer runs by itself.
    alone: int
    #: In a model, if that is different.
    inside: int = 0
    fault: str = ""

    def expand(self, g, layer):
        if layer.matrix.steady:
            factor = {"wrong": 1.02, "rounding": 1 + 2e-5}.get(self.fault, 1)
            layer = layer.replace(matrix=g.derive(_scaled, layer.matrix, factor, self))
        next(_real_methods(g.target, layer)).expand(g, layer)
        g.layers[-1] = g.layers[-1].replace(method=self)

    def call(self, g, layer):
        call = next(_real_methods(g.target, layer)).call(g, layer)
        if self.fault == "build" or (self.fault == "build inside" and layer.node):
            call.macros["for"] = 1
        return call


def _scaled(matrix, factor, method):
    return matrix * np.array(factor, matrix.dtype)


class Run(NamedTuple):
    method: Staged
    #: The layer's output channels, which tell it from the others.
    channels: int
    in_model: bool


#: The layer of a launch whose method is staged.
_Marked = collections.namedtuple("_Marked", [*LayerInfo._fields, "run"])


class Stopwatch:
    """Offers ``methods`` for every layer. Time passes only when one is built or launched."""

    def __init__(self, monkeypatch, methods):
        self.methods, self.now, self.build_seconds = methods, 0.0, 0
        self.runs, self.queues = [], set()
        real_record, real_launch = launches._Launcher._record, replay.launch

        def record(launcher, number, layer, *arguments):
            method, commands = getattr(layer, "method", None), launcher._recorder._commands
            if not isinstance(method, Staged):
                return real_record(launcher, number, layer, *arguments)
            self.now += 0 if layer.node else self.build_seconds
            if method.fault != "idle":
                real_record(launcher, number, layer, *arguments)
                run = Run(method, layer.columns, layer.node is not None)
                marked = _Marked(*commands[-1].layer, run)
                commands[-1] = commands[-1]._replace(layer=marked)
            return None

        def launch(queue, command, *arguments):
            if run := getattr(command.launch.layer, "run", None):
                method = run.method
                if method.fault == "launch":
                    cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 0)  # The driver refuses.
                if method.fault == "interrupt":
                    raise KeyboardInterrupt
                self.now += ((run.in_model and method.inside) or method.alone) / 1000
                self.runs.append(run)
                self.queues.add(queue.int_ptr)
            return real_launch(queue, command, *arguments)

        monkeypatch.setattr(all_methods, "_offered", lambda target, layer: iter(self.methods))
        monkeypatch.setattr(launches._Launcher, "_record", record)
        monkeypatch.setattr(replay, "launch", launch)
        monkeypatch.setattr(timing, "clock", lambda: self.now)

    def timed(self):
        """Each layer and method that has run alone since the last call, in order."""
        runs, self.runs = self.runs, []
        return list(dict.fromkeys((run.channels, run.method) for run in runs if not run.in_model))

    def used(self, call):
        """The method of each layer that ``call`` runs in a model."""
        first = len(self.runs)
        call()
        return [run.method for run in self.runs[first:] if run.in_model]
