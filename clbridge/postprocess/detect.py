"""From a well-known detector's outputs to ``Detections``, in one call."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Literal

import pyopencl as cl
from pyopencl.array import Array

from clbridge.errors import choice, integer
from clbridge.opencl import queues
from clbridge.opencl.tensor import dependencies, record
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.heads import HEADS, Head, lengths
from clbridge.postprocess.nms import Suppression
from clbridge.postprocess.operands import Geometries, check_apart, geometries, queue_of


def detect(
    outputs: Array | Mapping[str, Array],
    head: Literal["yolov5", "yolov8", "yolo11", "yolov10", "detr", "rtdetr", "yolox", "yunet"],
    *,
    geometry: Geometries = None,
    iou: float | Literal["auto"] | None = "auto",
    score: float = 0.25,
    limit: int = 300,
    per_class: bool = True,
    multi_label: bool = False,
    normalized: bool = False,
    keypoints: tuple[int, int] | None = None,
    columns: int = 0,
    size: tuple[int, int] | None = None,
    strides: Sequence[int] = (8, 16, 32),
    out: Detections | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Detections:
    """Decode a detector's ``head`` from what ``Session.run`` gave, and go on as ``nms`` does.

    ``iou`` is 0.45 by default, or None for a head that needs no suppression. After its classes a
    row may have ``keypoints``, as (how many, values for each), and then other ``columns``. A grid
    head needs its ``strides`` and the model's input ``size``, which ``geometry`` also tells. The
    call does not block, and ownership is as for ``nms``.

    >>> found = cb.detect(session.run(x), "yolov8", geometry=spec.geometry(fmt))
    """
    name = choice("head", head, HEADS)
    reader, overlapping = HEADS[name]
    if isinstance(outputs, list | tuple):
        raise TypeError("outputs must be the dict that Session.run gives, or one tensor")
    named = outputs if isinstance(outputs, Mapping) else {"outputs": outputs}
    queue = queue_of(next(iter(named.values()), None), "An output")
    if size is None and geometry:
        size = geometries(geometry[0] if isinstance(geometry, Sequence) else geometry, 1)[
            0
        ].tensor_size
    size = None if size is None else lengths("size", size, 2)  # type: ignore[assignment]
    keypoints = None if keypoints is None else lengths("keypoints", keypoints, 2)  # type: ignore[assignment]
    if iou == "auto":
        iou = 0.45 if overlapping else None
    try:
        with contextlib.ExitStack() as stack:
            call = Head(
                queue, name, named, size, lengths("strides", strides), keypoints,
                integer("columns", columns, 0), stack,
            )  # fmt: skip
            given = reader(call)
            given.normalized |= normalized
            job = Suppression(
                queue,
                given,
                iou,
                score,
                limit,
                per_class,
                multi_label,
                geometry,
                out,
                kernels,
            )
            if out is not None:
                check_apart(job.outputs, call.inputs)
            operands = call.inputs + job.outputs
            wait = after = dependencies(queue, operands, wait_for)
            for step in call.steps:
                after = [step(after)]
            record(queue, job.enqueue(after), wait, operands)
    except cl.Error as error:
        raise queues.driver_error("decoding detections", error) from error
    return job.found
