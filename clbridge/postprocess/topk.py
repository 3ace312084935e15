"""The highest scores along the last axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from pyopencl.array import Array

from clbridge.errors import integer
from clbridge.opencl import queues
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.plans.strided import plan_copy
from clbridge.postprocess import sorting
from clbridge.postprocess.checks import FLOAT16, FLOAT32, INT32, readable


def topk(
    x: Array,
    k: int,
    *,
    softmax: bool = False,
    out: tuple[Source, Source] | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> tuple[Tensor, Tensor]:
    """Find the ``k`` highest values along the last axis, and their indices.

    The kernels run on the queue of ``x``, and the call does not block.

    Args:
        x: A float32 or float16 tensor, such as a classifier's logits.
        k: How many values to return. It must not exceed the length of the last axis.
        softmax: Whether to return probabilities, from a softmax over the whole last axis.
        out: A pair of contiguous tensors or buffers, for the values and the indices.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        The float32 values and their int32 indices, both of shape ``[..., k]``, in descending order
        of value. Ties go to the lower index, and NaN comes last. Without ``out``, they are in new
        memory, which the caller owns.

    Example:
        >>> probabilities, classes = cb.topk(logits, 5, softmax=True)
    """
    queue = queue_of(x, "x")
    cpu = queues.info_of(queue).cpu_shaped(kernels)
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("out must be a pair: (values, indices)")
    operands = {"x": x, "out[0]": out and out[0], "out[1]": out and out[1]}
    found = execute(
        "topk", queue, operands, wait_for, plan_topk, integer("k", k, 0), bool(softmax), cpu
    )
    return found["out[0]"], found["out[1]"]


def plan_topk(recorder: Recorder, k: int, softmax: bool, cpu: bool) -> None:
    scores = readable(recorder, "x", None)
    if not scores.shape:
        raise ValueError("x must have at least one axis, got a scalar")
    *batch, n = scores.shape
    if k > n:
        raise ValueError(
            f"k is {k}, but the last axis of x {scores.shape} has only {n} values. "
            "Reshape or transpose x so that the classes come last."
        )
    values = recorder.result("out[0]", (*batch, k), FLOAT32)
    indices = recorder.result("out[1]", (*batch, k), INT32)
    if not (rows := math.prod(batch)) * k:
        return
    if len(_row_axes(scores)) > 2:
        packed = recorder.scratch(scores.shape, scores.dtype)
        plan_copy(recorder, packed, scores)
        scores = packed
    (_, outer_stride), (inner_rows, inner_stride) = _row_axes(scores)
    shared: dict[str, Any] = {
        "scores": scores,
        "outer_stride": outer_stride,
        "inner_stride": inner_stride,
        "inner_rows": inner_rows,
        "stride": scores.strides[-1],
        "n": n,
        "k": k,
        "softmax": softmax,
    }
    macros = {"LANES": 16 if cpu else 1, "HALF": scores.dtype == FLOAT16, **sorting.macros()}
    group = recorder.profile.group
    program = recorder.program("postprocess/topk.cl", macros | {"GROUP": group})
    if cpu:
        group = min(max(1, rows // (16 * recorder.profile.compute_units)), group)
        recorder.launch(
            program["topk"],
            (rows,),
            (group,),
            rows=rows,
            keys=recorder.scratch((rows, k), np.uint64),
            values=values,
            indices=indices,
            **shared,
        )
        return

    runs = sorting.run_count(n)
    keys = recorder.scratch((rows, runs * min(k, sorting.RUN_KEYS)), np.uint64)
    sums = recorder.scratch((rows, runs, 2), FLOAT32)
    shared |= {"row_length": keys.shape[1], "partial_sums": sums, "runs": runs}
    recorder.launch(
        program["sort_scores"],
        (runs * group, rows),
        (group, 1),
        work=sorting.RUN_WORK,
        keys=keys,
        **shared,
    )
    keys = sorting.merge(recorder, program["merge_runs"], keys, n, k, None)
    recorder.launch(
        program["write_topk"],
        (k, rows),
        (group, 1),
        work=(10 + runs // group) * sorting.READ_WORK,
        keys=keys,
        values=values,
        indices=indices,
        **shared,
    )


def _row_axes(scores: TensorRef) -> list[tuple[int, int]]:
    """(length, stride) of all axes but the last, merged where possible and padded to two."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(scores.shape[:-1], scores.strides, strict=False):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length > 1:
            axes.append((length, stride))
    return [(1, 0)] * (2 - len(axes)) + axes
