"""Non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import pyopencl as cl
from pyopencl.array import Array

from clbridge.opencl import programs, queues
from clbridge.opencl.tensor import Tensor, dependencies, empty, record
from clbridge.opencl.wrapping import as_tensor
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.nms_rules import INPUTS, check_out, rules
from clbridge.postprocess.nms_workspace import workspace
from clbridge.postprocess.operands import (
    Geometries,
    queue_of,
    view,
)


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
        self._per_class, self._multi_label = bool(per_class), bool(multi_label)
        self._read = read = {
            name: as_tensor(queue, x, name)
            for name in INPUTS
            if (x := getattr(given, name)) is not None or name == "scores"
        }
        self.inputs = list(read.values())
        self._rules = rules(
            self._info.context,
            tuple([read[name]._layout if name in read else None for name in INPUTS]),
            given.box_format, bool(given.normalized), iou, score, limit,
            tuple(geometry) if type(geometry) is list else geometry,
        )  # fmt: skip
        self._tensors = self._results(out)
        self.outputs = list(self._tensors.values())
        self.found = Detections(**self._tensors) if out is None else out

    def _results(self, out: Detections | None) -> dict[str, Tensor]:
        queue, wanted = self._queue, self._rules.results
        if out is None:
            return {name: empty(queue, *kind) for name, kind in wanted.items()}
        if not isinstance(out, Detections):
            raise TypeError(
                f"out must be the Detections of an earlier call, got {type(out).__name__}"
            )
        for name in ("keypoints", "columns"):
            if (name in wanted) == (getattr(out, name) is None):
                raise ValueError(f"out and this call must both have {name}, or neither")
        tensors = {
            name: as_tensor(queue, getattr(out, name), "out", *kind)
            for name, kind in wanted.items()
        }
        check_out(self._rules, tuple([tensor._layout for tensor in tensors.values()]))
        return tensors

    def enqueue(self, wait: list[cl.Event]) -> cl.Event:
        queue, read, rules = self._queue, self._read, self._rules
        batch, n, classes = read["scores"].shape
        if not batch:
            return cl.enqueue_marker(queue, wait)
        space = workspace(self._info, self._cpu)
        group, boxes = space.group, view(read["boxes"])
        capacity = n * classes if self._multi_label else n
        room = programs.round_up(min(rules.limit, capacity), 16)
        capacity += space.leaders
        with space.lock:
            after = space.prepare(queue, batch, capacity, room, wait)
            if n and classes:
                event = space.collect(
                    queue, (programs.round_up(-(-n // space.run), group), batch), (group, 1),
                    *boxes, rules.box_format, *view(read["scores"]), *view(read.get("objectness")),
                    n, classes, rules.score, self._multi_label, space.keys, capacity, space.counts,
                    wait_for=after,
                )  # fmt: skip
                after = [event]
            targets = [item for t in self.outputs[:5] for item in (t.base_data, t.offset)]
            event = space.suppress(
                queue, (batch * group,), (group,),
                *boxes, rules.box_format, *view(read.get("classes")), classes, rules.iou,
                self._per_class, rules.limit, space.keys, capacity, space.counts, space.kept, room,
                *rules.places, *targets, wait_for=after,
            )  # fmt: skip
            space.counts_are_zero = True
        follow = space.follow
        for name in ("keypoints", "columns"):
            if (source := read.get(name)) is not None and (target := self._tensors[name]).size:
                points, depth = (*source.shape[2:], 1)[:2]
                rows = programs.round_up(rules.limit, follow.group)
                event = follow(
                    queue, (rows, points, batch), (follow.group, 1, 1),
                    *view(source), points, depth, name == "keypoints", rules.limit, *targets[6:8],
                    *rules.places, target.base_data, target.offset, wait_for=[event],
                )  # fmt: skip
        return event
