"""The check that a program must pass before it may use a matrix unit.

Compilers go wrong on one program and not on its neighbour, so the check launches that very program.
Its operands are small integers, whose sums are exact in any order. Every size ends in a part of a
tile, and NaN surrounds the operands. The sums must equal the portable kernel's.

Compiled code carries its checks, so the device makes the operands from one short list of numbers.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT16, FLOAT32, Instruction, leaf_for
from clbridge.compiler.layers import Attention, Elementwise, Layer, Product, Stencil
from clbridge.compiler.methods.attention import SIDE
from clbridge.compiler.methods.calls import Method, ProductTrial, Trial
from clbridge.compiler.methods.gpu_methods import Tiled
from clbridge.compiler.methods.gpu_products import PANEL
from clbridge.compiler.passes.launches import make_launches
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View, constant, dense
from clbridge.integers import ceil_div, round_up
from clbridge.plans.commands import PACKED, Address, Argument, Constant, Fill, Launch, Packed
from clbridge.plans.layout import Shape, layout_of, new_layout
from clbridge.plans.plan import Check, Plan
from clbridge.plans.programs import MAX_PROGRAMS, Kernel, packer
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.plans.strided import plan_copy

_PORTABLE = Tiled(32, 32)
_WIDTH, _BATCH = 7, 2
_MARGIN = 64  # The NaN before and after each operand.
#: By the axes that can be in the padding. The rows go round the longest ring of stages.
_WINDOWS = {0: (1, 1, 1), 2: (3, 2, 1), 3: (2, 2, 2)}
_CHANNELS = {0: 136, 2: 24, 3: 24}
#: An operand's element is the number at the sum of its indices, each times one of these steps.
_STEPS = 1, 11, 13, 37, 101
#: The first is the zero that pads a matrix.
_NUMBERS = Constant(np.r_[0, np.random.default_rng(0).integers(-4, 5, 6143)].astype(FLOAT16))


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def check_for(target: Target, kernel: Kernel, trial: Trial) -> Check:
    if isinstance(trial, ProductTrial):
        found, expected = _products(target, trial)
    else:
        found, expected = _attentions(target)
    (launch,), (sums,) = found.launches(), found.results
    commands = Fill(sums.address, sums.layout.nbytes, 255), _redirected(launch, kernel, sums)
    return Check(kernel.program, dataclasses.replace(found, commands=commands) + expected)


def _attentions(target: Target) -> tuple[Plan, Plan]:
    """Without its softmax, attention is two products. NumPy gives their sums."""
    count, depth = SIDE + 5, 37
    given = [_numbers((n, count), 1000 * i) for i, n in enumerate((depth, depth, SIDE + 3))]
    q, k, v = (
        as_strided(_NUMBERS.array[x.offset // 2 :], x.shape, x.strides).astype(int) for x in given
    )
    sums = constant(q.T @ k @ v.T, FLOAT32)
    queries, keys, values = (_surrounded(target, x, 1, round_up(x.shape[0], 8)) for x in given)
    found, expected = (_result(slot, sums.shape) for slot in ("found", "expected"))
    value = (Instruction("value", FLOAT32),)
    layer = Attention(found, queries.move(0, 1), keys, values.move(0, 1), value, "never")
    copy = Elementwise(expected, expression=(leaf_for(sums),))
    return _plan(target, layer.replace(expression=value)), _plan(target, copy)


def _products(target: Target, trial: ProductTrial) -> tuple[Plan, Plan]:
    window, depth = _WINDOWS[trial.axes], _CHANNELS[trial.axes]
    channels = depth if trial.wide and not trial.ragged else depth - 3
    planes = 2 if trial.axes == 3 else 1
    height = ceil_div(trial.tile[0] + 1, _WIDTH * planes * _BATCH)
    pixels, columns = (_WIDTH, height, planes, _BATCH), trial.tile[1] + 5
    stencil = Stencil(pixels[:3], window)
    if trial.axes:
        size, padding = (2 * _WIDTH - 1, height, planes), (1, 1, planes - 1)
        stencil = Stencil(size, window, stride=(2, 1, 1), dilation=(1, 2, 1), padding=padding)

    x = _numbers((channels, *stencil.size, _BATCH), 0)
    matrix = _numbers((stencil.taps, channels, columns), 500)
    shape = (columns, *pixels)
    found = _product(
        target,
        trial.method,
        "found",
        shape,
        _surrounded(target, x, 1 if trial.wide else 2, depth),
        _matrix(target, matrix, depth if trial.axes else channels),
        stencil if trial.axes else None,
    )
    expected = _product(
        target,
        _PORTABLE,
        "expected",
        shape,
        _surrounded(target, x, 2, depth),
        _matrix(target, matrix, channels),
        stencil,
    )
    return found, expected


def _numbers(shape: Shape, skip: int, steps: Shape = _STEPS) -> TensorRef:
    """Small integers with no pattern. With a ``skip`` of -1 and no steps, they are all zero."""
    strides = tuple(2 * step for step in steps[: len(shape)])
    whole = new_layout(_NUMBERS.array.shape, FLOAT16)
    layout = layout_of(whole.storage, 2 * (skip + 1), shape, strides, FLOAT16)
    assert layout.stop <= whole.nbytes
    slot: Any = _NUMBERS
    return TensorRef(slot, layout)


def _in_nan(target: Target, size: int, strides: Shape, *contents: TensorRef) -> Buffer:
    """Make an operand's memory. The compiler must not know its contents, or it would pack them."""
    recorder = Recorder(target.profile, {})
    memory = TensorRef(PACKED, new_layout((size + 2 * _MARGIN,), FLOAT16))
    recorder.fill(memory, 255)
    for x in contents:
        plan_copy(recorder, memory.view(x.shape, tuple(2 * n for n in strides), 2 * _MARGIN), x)
    slot = Packed(memory.layout.nbytes, recorder.finish().commands)
    return Buffer(size + 2 * _MARGIN, FLOAT16, FLOAT16, slot=slot, slack=True)


def _surrounded(target: Target, x: TensorRef, step: int, depth: int) -> View:
    """Lay the channels out ``step`` apart, with NaN between them and after each pixel."""
    _, *pixels = x.shape
    pitch = step * depth + 8
    strides = step, *(pitch * math.prod(pixels[:axis]) for axis in range(len(pixels)))
    return View(_in_nan(target, pitch * math.prod(pixels), strides, x), x.shape, strides, _MARGIN)


def _matrix(target: Target, values: TensorRef, depth: int) -> View:
    """Give each tap ``depth`` rows, which end with zeros. The spare columns are NaN."""
    taps, _, columns = values.shape
    pitch, zeros = round_up(columns, PANEL), _numbers((taps, depth, columns), -1, (0, 0, 0))
    strides = depth * pitch, pitch, 1
    buffer = _in_nan(target, taps * depth * pitch, strides, zeros, values)
    return View(buffer, values.shape, strides, _MARGIN)


def _product(
    target: Target,
    method: Method,
    slot: str,
    shape: Shape,
    x: View,
    matrix: View,
    stencil: Stencil | None,
) -> Plan:
    """Plan one launch, which writes its sums to ``slot`` as [pixel][column]."""
    out, value = _result(slot, shape[::-1]), (Instruction("value", FLOAT32),)
    out = out.transpose(*range(out.rank)[::-1])
    return _plan(target, Product(out, x, matrix, 0, stencil, True, method, expression=value))


def _result(slot: str, shape: Shape) -> View:
    return dense(Buffer(math.prod(shape), FLOAT32, FLOAT32, slot=slot), shape)


def _plan(target: Target, layer: Layer) -> Plan:
    buffer = layer.out.buffer
    results = (TensorRef(str(buffer.slot), new_layout((buffer.size,), FLOAT32)),)
    plan = make_launches(Builder(target, {}), [layer]).plan
    return dataclasses.replace(plan, outputs=results, results=results)


def _redirected(launch: Launch, kernel: Kernel, sums: TensorRef) -> Launch:
    """Give the launch's arguments to ``kernel``, and make that skip its fused operators."""
    names = (parameter.name for parameter in launch.kernel.parameters)
    given: dict[str, Argument] = dict(zip(names, launch.arguments, strict=True))
    given["bare_sums"] = Address(sums.slot)

    def unused(kind: str | None) -> bytes | None:
        return packer(kind)(() if kind[-1].isdigit() else 0) if kind else None

    arguments = (given.get(name) or unused(kind) for name, kind, _ in kernel.parameters)
    return launch._replace(kernel=kernel, arguments=tuple(arguments), layer=None)
