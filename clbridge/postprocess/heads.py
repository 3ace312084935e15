"""The output layouts of well-known detectors, each turned into the candidates of ``nms``."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.errors import integer
from clbridge.opencl import memory, programs
from clbridge.opencl.layout import Shape
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor, assemble
from clbridge.postprocess.nms import Candidates
from clbridge.postprocess.operands import FLOAT32, permuted, readable, restrided, view

_FILES = ("lanes.cl", "keys.cl", "views.cl", "heads.cl")
_SIGNATURES = {"decode_grid": "pvpvipvpviiifiippp", "activate": "pviiip"}


@dataclass
class Head:
    """One call's outputs and options, and the steps that must run before suppression."""

    queue: cl.CommandQueue
    name: str
    outputs: Mapping[str, Any]
    size: tuple[int, int] | None
    strides: Sequence[int]
    keypoints: tuple[int, int] | None
    columns: int
    #: Holds the scratch memory until everything is enqueued.
    stack: contextlib.ExitStack
    inputs: list[Tensor] = field(default_factory=list)
    steps: list[Callable[[list[cl.Event]], cl.Event]] = field(default_factory=list)

    def read(self, name: str, *pattern: int | str) -> Tensor:
        if name not in self.outputs:
            raise ValueError(
                f"A {self.name} head has an output {name!r}, but these are {self.listing()}. "
                "For another layout, slice it and use nms."
            )
        self.inputs.append(
            readable(self.queue, self.outputs[name], f"The {self.name} output {name!r}", pattern)
        )
        return self.inputs[-1]

    def main(self, *pattern: int | str) -> Tensor:
        """The only output with three axes. Prototypes for masks have four."""
        names = [name for name, x in self.outputs.items() if getattr(x, "ndim", 0) == 3]
        if len(names) != 1:
            raise ValueError(
                f"A {self.name} head is one output of three axes: pass that. "
                f"These are {self.listing()}"
            )
        for name, x in self.outputs.items():
            if getattr(x, "ndim", 0) == 4 and not self.columns:
                raise ValueError(
                    f"{name!r} looks like mask prototypes, whose coefficients would "
                    f"pass for classes. Pass columns={x.shape[1]}, or only the head's own output."
                )
        return self.read(names[0], *pattern)

    def listing(self) -> str:
        return ", ".join(
            f"{name!r} {list(getattr(x, 'shape', ()))}" for name, x in self.outputs.items()
        )

    def scratch(self, purpose: str, shape: Shape) -> Tensor:
        lent = memory.scratch(self.queue, f"head {purpose}", 4 * math.prod(shape))
        return assemble(self.queue, self.stack.enter_context(lent), shape, FLOAT32)

    def step(self, name: str, batch: int, count: int, *arguments: Any) -> None:
        info = info_of(self.queue)
        kernel = programs.program(info, _FILES, {"LANES": 1, "GROUP": 1}).kernel(
            name, _SIGNATURES[name]
        )
        grid, group = (programs.round_up(count, kernel.group), batch), (kernel.group, 1)
        if batch and count:
            self.steps.append(
                lambda wait: kernel(self.queue, grid, group, *arguments, wait_for=wait)
            )

    def levels(self) -> list[tuple[int, int, int]]:
        """(stride, columns, cells) for each level of a grid."""
        if self.size is None:
            raise ValueError(
                f"A {self.name} head needs the model's input size: pass geometry= or size="
            )
        width, height = self.size
        return [(s, -(-width // s), -(-width // s) * -(-height // s)) for s in self.strides]

    def tail(self, rows: Tensor, start: int) -> dict[str, Any]:
        """Scores, keypoints and columns: they follow one another from column ``start``."""
        count, depth = self.keypoints or (0, 0)
        stop = rows.shape[2] - count * depth - self.columns
        if stop <= start:
            raise ValueError(
                f"A {self.name} head needs over {rows.shape[2] - stop + start} values a box, "
                f"but has {rows.shape[2]}. Check the head's name, keypoints= and columns=."
            )
        found: dict[str, Any] = {"scores": _columns(rows, start, stop - start)}
        if self.keypoints:
            found["keypoints"] = _columns(rows, stop, count, depth)
        if self.columns:
            found["columns"] = _columns(rows, stop + count * depth, self.columns)
        return found

    def no_tail(self) -> None:
        if self.keypoints or self.columns:
            raise ValueError(f"A {self.name} head takes no keypoints= or columns=")


def _columns(rows: Tensor, start: int, *shape: int) -> Tensor:
    step = rows.strides[2]
    strides = (*rows.strides[:2], *(step * n for n in (*shape[1:], 1)))
    return restrided(rows, (*rows.shape[:2], *shape), start * step, strides)


def _check_order(head: Head, rows: Tensor) -> Tensor:
    """Both orders of the last two axes are about, and the wrong one gives plausible nonsense."""
    if rows.shape[2] > max(4 * rows.shape[1], 256):
        raise ValueError(
            f"As a {head.name} head this would be {rows.shape[1]} boxes of {rows.shape[2]} values. "
            "Check the head's name, or swap the axes with transpose((0, 2, 1)). "
            "If it is right, use nms."
        )
    return rows


def _yolov5(head: Head) -> Candidates:
    rows = _check_order(head, head.main("B", "N", "5 + C"))
    tail = head.tail(rows, 5)
    return Candidates(
        _columns(rows, 0, 4), objectness=_columns(rows, 4, 1), box_format="cxcywh", **tail
    )


def _yolov8(head: Head) -> Candidates:
    rows = _check_order(head, permuted(head.main("B", "4 + C", "N"), 0, 2, 1))
    tail = head.tail(rows, 4)
    return Candidates(_columns(rows, 0, 4), box_format="cxcywh", **tail)


def _yolov10(head: Head) -> Candidates:
    count, depth = head.keypoints or (0, 0)
    rows = head.main("B", "N", 6 + count * depth + head.columns)
    tail = head.tail(rows, 4)
    tail["scores"] = _columns(rows, 4, 1)
    return Candidates(_columns(rows, 0, 4), classes=_columns(rows, 5, 1), **tail)


def _detr(head: Head) -> Candidates:
    head.no_tail()
    boxes = head.read("pred_boxes", "B", "N", 4)
    logits = head.read(
        "logits" if "pred_logits" not in head.outputs else "pred_logits", *boxes.shape[:2], "C"
    )
    (batch, n, classes), softmax = logits.shape, head.name == "detr"
    scores = head.scratch("scores", logits.shape)
    head.step("activate", batch, n, *view(logits), n, classes, softmax, scores.base_data)
    # The last class of a softmax means "no object".
    return Candidates(
        boxes, _columns(scores, 0, max(classes - softmax, 0)), box_format="cxcywh", normalized=True
    )


def _yolox(head: Head) -> Candidates:
    levels = head.levels()
    total = sum(cells for _, _, cells in levels)
    rows = head.main("B", "N", "5 + C")
    if rows.shape[1] != total:
        raise ValueError(
            f"A yolox head of size {head.size} and strides {head.strides} has {total} boxes, but "
            f"this has {rows.shape[1]}. Check geometry= or size=, and strides=."
        )
    if head.keypoints:
        raise ValueError("A yolox head takes no keypoints=")
    tail, batch, first = head.tail(rows, 5), len(rows), 0
    boxes = head.scratch("boxes", (batch, total, 4))
    for stride, columns, cells in levels:
        level = restrided(rows, (batch, cells, 4), first * rows.strides[1], rows.strides)
        head.step(
            "decode_grid", batch, cells, *view(level), *view(None), 0, *view(None), *view(None), 0,
            cells, columns, stride, first, total, boxes.base_data, None, None,
        )  # fmt: skip
        first += cells
    return Candidates(boxes, objectness=_columns(rows, 4, 1), box_format="cxcywh", **tail)


def _yunet(head: Head) -> Candidates:
    head.no_tail()
    levels = head.levels()
    total, first = sum(cells for _, _, cells in levels), 0
    batch = len(head.read(f"cls_{levels[0][0]}", "B", levels[0][2], 1))
    boxes = head.scratch("boxes", (batch, total, 4))
    points = head.scratch("points", (batch, total, 5, 2))
    scores = head.scratch("scores", (batch, total, 1))
    for stride, columns, cells in levels:
        raw, kps, cls, obj = (
            view(head.read(f"{name}_{stride}", batch, cells, width))
            for name, width in (("bbox", 4), ("kps", 10), ("cls", 1), ("obj", 1))
        )
        head.step(
            "decode_grid", batch, cells, *raw, *kps, 5, *cls, *obj, 1,
            cells, columns, stride, first, total,
            boxes.base_data, points.base_data, scores.base_data,
        )  # fmt: skip
        first += cells
    return Candidates(boxes, scores, keypoints=points, box_format="cxcywh")


def lengths(name: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    if (
        not isinstance(values, Sequence | np.ndarray)
        or not len(values)
        or count not in (None, len(values))
    ):
        raise TypeError(f"{name} must be {count or 'some'} integers, got {values!r}")
    return tuple(integer(name, value, 1) for value in values)


#: Each head's reader, and whether its boxes still need suppressing.
HEADS: dict[str, tuple[Callable[[Head], Candidates], bool]] = {
    "yolov5": (_yolov5, True),
    "yolov8": (_yolov8, True),
    "yolo11": (_yolov8, True),
    "yolov10": (_yolov10, False),
    "detr": (_detr, False),
    "rtdetr": (_detr, False),
    "yolox": (_yolox, True),
    "yunet": (_yunet, True),
}
