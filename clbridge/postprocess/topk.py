"""The highest scores along the last axis."""

from __future__ import annotations

import itertools
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from clbridge.errors import integer
from clbridge.opencl import memory, programs, queues
from clbridge.opencl.layout import Layout
from clbridge.opencl.results import result
from clbridge.opencl.tensor import Tensor, dependencies, record
from clbridge.opencl.wrapping import Source
from clbridge.postprocess.operands import FLOAT16, FLOAT32, INT32, check_apart, queue_of, readable

_FILES = ("lanes.cl", "keys.cl", "topk.cl")
_SIGNATURE = "pllllliiipplpl"


def topk(
    x: Array,
    k: int,
    *,
    softmax: bool = False,
    out: tuple[Source, Source] | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the ``k`` highest values along the last axis (float32) and their indices (int32).

    They come in falling order, ties to the lower index and NaN last. With ``softmax`` the values
    are probabilities over the whole axis. The kernel runs on ``x.queue``, and the call does not
    block. The results are ``out`` if that is given, and otherwise new memory.

    >>> probabilities, classes = cb.topk(logits, 5, softmax=True)
    """
    queue = queue_of(x, "x")
    info = queues.info_of(queue)
    cpu = info.cpu_shaped(kernels)
    try:
        scores = readable(queue, x, "x")
        if not scores.ndim:
            raise ValueError("x must have at least one axis, got a scalar")
        n, k = scores.shape[-1], integer("k", k, 0)
        if k > n:
            raise ValueError(
                f"k is {k}, but the last axis of x {scores.shape} has only {n} values. "
                "Reshape or transpose x so that the classes come last."
            )
        if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("out must be a pair: (values, indices)")
        shape = (*scores.shape[:-1], k)
        values = result(queue, out and out[0], "out[0]", shape, FLOAT32)
        indices = result(queue, out and out[1], "out[1]", shape, INT32)
        if out is not None:
            check_apart([values, indices], [scores])
        operands = [scores, values, indices]
        if not values.size:
            dependencies(queue, operands, wait_for)
            return values, indices

        macros = {"LANES": 16 if cpu else 1, "HALF": scores.dtype == FLOAT16}
        group, (kernel,) = programs.grouped(info, _FILES, macros, {"topk": _SIGNATURE + "l" * cpu})
        *loops, outer, inner = _row_axes(scores._layout)
        rows = outer[0] * inner[0]
        group = min(max(1, rows // (16 * info.compute_units)), group) if cpu else group
        grid = programs.round_up(rows, group) if cpu else rows * group
        with memory.scratch(queue, "topk", 8 * rows * k) as keys:
            wait = after = dependencies(queue, operands, wait_for)
            offsets = itertools.product(
                *([i * step for i in range(length)] for length, step in loops)
            )
            for number, offset in enumerate(offsets):
                done = 4 * number * rows * k
                arguments: list[Any] = [
                    scores.base_data, scores.offset + sum(offset), outer[1], inner[1], inner[0],
                    scores.strides[-1], n, k, bool(softmax), keys,
                    values.base_data, values.offset + done,
                    indices.base_data, indices.offset + done,
                ]  # fmt: skip
                event = kernel(queue, (grid,), (group,), *arguments, *[rows] * cpu, wait_for=after)
                after = [event]
        record(queue, event, wait, operands)
    except cl.Error as error:
        raise queues.driver_error("ranking scores", error) from error
    return values, indices


def _row_axes(layout: Layout) -> list[tuple[int, int]]:
    """(length, stride) of all axes but the last, merged where they can be; at least two."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(layout.shape[:-1], layout.strides, strict=False):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length > 1:
            axes.append((length, stride))
    return [(1, 0)] * (2 - len(axes)) + axes
