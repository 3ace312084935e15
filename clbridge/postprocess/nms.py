"""Non-maximum suppression."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from clbridge.errors import choice, integer
from clbridge.frames.geometry import Geometry, tensor_to_frame
from clbridge.opencl import programs, queues
from clbridge.opencl.memory import constant
from clbridge.opencl.results import result
from clbridge.opencl.tensor import Tensor, dependencies, record
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.nms_workspace import workspace
from clbridge.postprocess.operands import (
    FLOAT32,
    INT32,
    KINDS,
    Geometries,
    check_apart,
    geometries,
    queue_of,
    readable,
    view,
)

_FORMATS = ("xyxy", "xywh", "cxcywh")  # As in boxes.cl.


def nms(
    boxes: Array,
    scores: Array,
    *,
    iou: float | None = 0.45,
    score: float = 0.25,
    limit: int = 300,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    per_class: bool = True,
    multi_label: bool = False,
    geometry: Geometries = None,
    normalized: bool = False,
    objectness: Array | None = None,
    classes: Array | None = None,
    keypoints: Array | None = None,
    columns: Array | None = None,
    out: Detections | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Detections:
    """Keep the best boxes, greedily and exactly. The call does not block.

    ``boxes`` is ``[B, N, 4]`` and ``scores`` ``[B, N, C]``, with any strides. A box enters with its
    best class, or with ``multi_label`` with each, if that score is above ``score``. It is dropped
    if its IoU with a better kept box is above ``iou``; ``None`` drops nothing. ``geometry`` maps
    the results to the frame, from the tensor's pixels or, if ``normalized``, from 0..1.

    ``objectness`` ``[B, N]`` multiplies the scores. Where C is 1, ``classes`` ``[B, N]`` gives each
    box its class. ``keypoints`` ``[B, N, K, D]``, with x and y first, and ``columns`` ``[B, N, M]``
    follow their boxes. The result is new memory, or ``out``, which is an earlier result.

    >>> head = output.transpose((0, 2, 1))
    >>> found = cb.nms(head[..., :4], head[..., 4:], box_format="cxcywh")
    """
    queue = queue_of(boxes, "boxes")
    given = Candidates(
        boxes, scores, objectness, classes, keypoints, columns, box_format, normalized
    )
    try:
        job = Suppression(
            queue, given, iou, score, limit, per_class, multi_label, geometry, out, kernels
        )
        operands = job.inputs + job.outputs
        wait = dependencies(queue, operands, wait_for)
        record(queue, job.enqueue(wait), wait, operands)
    except cl.Error as error:
        raise queues.driver_error("suppressing boxes", error) from error
    return job.found


@dataclass
class Candidates:
    """The arguments of ``nms`` that a head decides."""

    boxes: Any
    scores: Any
    objectness: Any = None
    classes: Any = None
    keypoints: Any = None
    columns: Any = None
    box_format: str = "xyxy"
    normalized: bool = False


class Suppression:
    """A call of ``nms``, with everything checked and allocated, and nothing enqueued yet."""

    def __init__(
        self, queue: cl.CommandQueue, given: Candidates, iou: Any, score: Any, limit: Any,
        per_class: bool, multi_label: bool, geometry: Geometries, out: Detections | None,
        kernels: queues.Kernels,
    ) -> None:  # fmt: skip
        self._queue, self._info = queue, queues.info_of(queue)
        self._cpu = self._info.cpu_shaped(kernels)
        self._read(given)
        self._format = _FORMATS.index(choice("box_format", given.box_format, _FORMATS))
        self._iou = 1.0 if iou is None else _threshold("iou", iou, 0, 1)
        self._score = _threshold("score", score, -math.inf, math.inf)
        self._limit = integer("limit", limit, 0, 2**30)
        self._per_class, self._multi_label = bool(per_class), bool(multi_label)
        placed = geometries(geometry, len(self._boxes))
        self._places = _places(self._info.context, placed, bool(given.normalized)), len(placed) > 1
        self._allocate(out)

    def _read(self, given: Candidates) -> None:
        queue = self._queue
        self._boxes = readable(queue, given.boxes, "boxes", ("B", "N", 4))
        batch, n, _ = self._boxes.shape
        self._scores = readable(queue, given.scores, "scores", (batch, n, "C"))
        self.inputs = [self._boxes, self._scores]

        def optional(x: Any, label: str, *pattern: int | str, **keywords: Any) -> Tensor | None:
            if x is None:
                return None
            if not pattern and getattr(x, "ndim", 0) == 3:
                pattern = (1,)
            self.inputs.append(readable(queue, x, label, (batch, n, *pattern), **keywords))
            return self.inputs[-1]

        self._objectness = optional(given.objectness, "objectness")
        self._labels = optional(given.classes, "classes", dtypes=KINDS)
        self._keypoints = optional(given.keypoints, "keypoints", "K", "D")
        self._columns = optional(given.columns, "columns", "M")
        if self._labels is not None and self._scores.shape[2] != 1:
            raise ValueError(
                f"With classes=, scores must have one column, got {self._scores.shape}"
            )
        if self._keypoints is not None and self._keypoints.shape[3] < 2:
            raise ValueError(
                f"keypoints needs x and y on its last axis, got {self._keypoints.shape}"
            )
        if n * self._scores.shape[2] >= 2**31:
            raise ValueError(
                f"scores {self._scores.shape} has 2**31 or more for an image. Split it."
            )

    def _allocate(self, out: Detections | None) -> None:
        if out is not None and not isinstance(out, Detections):
            raise TypeError(
                f"out must be the Detections of an earlier call, got {type(out).__name__}"
            )
        rows = len(self._boxes), self._limit
        wanted = {
            "boxes": ((*rows, 4), FLOAT32),
            "scores": (rows, FLOAT32),
            "classes": (rows, INT32),
            "indices": (rows, INT32),
            "count": (rows[:1], INT32),
        }
        for name, source in (("keypoints", self._keypoints), ("columns", self._columns)):
            if out is not None and (source is None) != (getattr(out, name) is None):
                raise ValueError(f"out and this call must both have {name}, or neither")
            if source is not None:
                wanted[name] = (*rows, *source.shape[2:]), FLOAT32
        tensors = {
            name: result(self._queue, out and getattr(out, name), f"out.{name}", shape, dtype)
            for name, (shape, dtype) in wanted.items()
        }
        self.outputs = list(tensors.values())
        self.found = Detections(**tensors) if out is None else out
        self._tensors = tensors
        if out is not None:
            check_apart(self.outputs, self.inputs)

    def enqueue(self, wait: list[cl.Event]) -> cl.Event:
        queue, (batch, n, classes) = self._queue, self._scores.shape
        if not batch:
            return cl.enqueue_marker(queue, wait)
        space = workspace(self._info, self._cpu)
        group, boxes = space.group, view(self._boxes)
        capacity = n * classes if self._multi_label else n
        room = programs.round_up(min(self._limit, capacity), 16)
        capacity += space.leaders
        with space.lock:
            after = space.prepare(queue, batch, capacity, room, wait)
            if n and classes:
                event = space.collect(
                    queue, (programs.round_up(-(-n // space.run), group), batch), (group, 1),
                    *boxes, self._format, *view(self._scores), *view(self._objectness), n, classes,
                    self._score, self._multi_label, space.keys, capacity, space.counts,
                    wait_for=after,
                )  # fmt: skip
                after = [event]
            targets = [item for t in self.outputs[:5] for item in (t.base_data, t.offset)]
            event = space.suppress(
                queue, (batch * group,), (group,),
                *boxes, self._format, *view(self._labels), classes, self._iou, self._per_class,
                self._limit, space.keys, capacity, space.counts, space.kept, room, *self._places,
                *targets, wait_for=after,
            )  # fmt: skip
            space.counts_are_zero = True
        follow = space.follow
        for name, source in (("keypoints", self._keypoints), ("columns", self._columns)):
            if source is not None and (target := self._tensors[name]).size:
                points, depth = (*source.shape[2:], 1)[:2]
                rows = programs.round_up(self._limit, follow.group)
                event = follow(
                    queue, (rows, points, batch), (follow.group, 1, 1),
                    *view(source), points, depth, name == "keypoints", self._limit, *targets[6:8],
                    *self._places, target.base_data, target.offset, wait_for=[event],
                )  # fmt: skip
        return event


def _threshold(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return float(value)


@functools.lru_cache(maxsize=256)
def _places(context: cl.Context, placed: tuple[Geometry, ...], normalized: bool) -> cl.Buffer:
    """A ``placement`` of boxes.cl for each geometry, or one that changes nothing."""
    rows = [] if placed else [[1, 1, 0, 0, -math.inf, -math.inf, math.inf, math.inf, 0]]
    for geometry in placed:
        matrix, (x, y, width, height) = tensor_to_frame(geometry), geometry.roi
        linear = matrix[:, :2] * (geometry.tensor_size if normalized else 1)
        rows.append(
            [*linear.sum(axis=1), *matrix[:, 2], x, y, x + width, y + height, linear[0, 0] == 0]
        )
    return constant(context, np.array(rows, np.float32))
