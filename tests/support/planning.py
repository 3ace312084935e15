"""Compiling a model for a profile, with no driver, and looking at the result."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np

from clbridge.compiler import graph, lowering
from clbridge.compiler.layers import Attention, Pair, Product, Window
from clbridge.compiler.methods.packing import matrix_type
from clbridge.compiler.specialise import NeedsInputs
from clbridge.compiler.stages import Compiler
from clbridge.compiler.target import Target
from clbridge.compiler.views import constant
from clbridge.model.signature import fixed
from clbridge.model.source import path_or_bytes
from clbridge.opencl.queues import info_of
from clbridge.plans.layout import new_layout
from clbridge.plans.plan import Plan
from clbridge.plans.profile import Profile

CARD = Profile("a card")
#: As a driver reports them.
AMPERE = CARD._replace(vendor="nvidia", wave=32, local_memory=49152, matrix_unit="nvidia")
AMPERE, TURING = (AMPERE._replace(capability=n) for n in (86, 75))
RADEON = CARD._replace(vendor="amd", wave=32)
INTEL = CARD._replace(vendor="intel", local_memory=2**16)
#: A card for each of the compilers' targets.
CARDS = {
    "gfx900": RADEON._replace(wave=64),
    "gfx1030": RADEON,
    "gfx1100": RADEON._replace(matrix_unit="rdna3", local_memory=2**16),
    "gfx1201": RADEON._replace(matrix_unit="rdna4", local_memory=2**16),
    "tgllp": INTEL,
    "dg2": INTEL._replace(matrix_unit="arc"),
    "bmg": INTEL._replace(matrix_unit="xe2"),
    "sm_75": TURING,
    "sm_86": AMPERE,
}
#: Those that have a matrix unit.
UNIT_CARDS = {target: card for target, card in CARDS.items() if card.matrix_unit}


class Compiled(NamedTuple):
    plan: Plan
    #: With their methods, in the order of the plan's launches.
    layers: list


def compiled(source, feed, profile=CARD, dims=None, **settings):
    """``feed`` has the inputs in order, or by name. ``settings`` are fields of ``Target``."""
    model = graph.load(path_or_bytes(source), dims)
    declared = model.signature.inputs
    settings.setdefault("fixed", all(fixed(x.shape) is not None for x in declared.values()))
    compiler = Compiler(model, Target(profile, **settings))
    feed = feed if isinstance(feed, dict) else dict(zip(declared, feed, strict=True))
    inputs = {name: new_layout(x.shape, x.dtype) for name, x in feed.items()}
    try:
        stage = compiler.graph(compiler.first, inputs, {})
    except NeedsInputs as need:
        stage = compiler.graph(
            compiler.first, inputs | {n: constant(feed[n]) for n in need.args}, {}
        )
    assert not stage.left
    layers = lowering.with_methods(compiler.target, compiler.memo, stage.layers, {})
    return Compiled(compiler.plan(stage, {})[0], layers)


@contextlib.contextmanager
def profile_with(queue, **facts):
    """Makes new sessions on the queue take its device to have these facts."""
    info = info_of(queue)
    with mock.patch.object(info, "profile", info.profile._replace(**facts)):
        yield


def arena_and_live_bytes(queue, source, feed, kernels, dims=None):
    """The memory that the activations get, and the least that the layers could do with."""
    plan, layers = compiled(source, feed, info_of(queue).profile, dims, cpu=kernels == "cpu")
    return sum(ref.layout.nbytes for ref in plan.scratch), live_peak(layers)


def live_peak(layers):
    """An activation is live from the first layer that writes it to the last that reads it."""
    written, needed, live = set(), set(), []
    for layer in layers:
        written = written | ({layer.out.buffer} if layer.out.buffer.slot is None else set())
        live.append(written)
    peak = 0
    for layer, written in zip(layers[::-1], live[::-1], strict=True):
        needed |= {x.buffer for x in (layer.out, *layer.reads())}
        peak = max(peak, sum(buffer.nbytes for buffer in written & needed))
    return peak


def _parts_of(layer):
    """A pair's second layer reads only weights, and counts as it would in a launch of its own."""
    return (layer.before, layer.replace(x=layer.before.out)) if type(layer) is Pair else (layer,)


def fraction_in_half(layers):
    """The multiply-adds that read both operands in half, as a fraction.

    It leaves out the first layer, and any other that reads the caller's own float32 memory.
    """
    apart = (part for layer in layers for part in _parts_of(layer))
    _, *rest = (x for x in apart if isinstance(x, Product | Window) and x.matrix)
    rest = [x for x in rest if not isinstance(x.x.buffer.slot, str)]
    work = [(x.multiply_adds, {x.x.buffer.stored, matrix_type(x)}) for x in rest]
    for x in (layer for layer in layers if isinstance(layer, Attention)):
        keys = x.keys.shape[-1]
        work += [
            (x.queries.size * keys, {x.queries.buffer.stored, x.keys.buffer.stored}),
            (x.out.size * keys, {x.values.buffer.stored}),
        ]
    return sum(n for n, types in work if types == {np.dtype("f2")}) / sum(n for n, _ in work)
