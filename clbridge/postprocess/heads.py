"""The output layouts of well-known detectors, each turned into the candidates of ``nms``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from clbridge.integers import ceil_div
from clbridge.plans.layout import Shape
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ABSENT, TensorRef
from clbridge.postprocess.checks import FLOAT32, readable
from clbridge.postprocess.suppression import Candidates

HeadName: TypeAlias = Literal[
    "yolov5",
    "yolov8",
    "yolo11",
    "yolov7",
    "yolov10",
    "detr",
    "rtdetr",
    "rfdetr",
    "yolox",
    "yunet",
    "fastestdet",
    "ssd",
    "boxes",
]


class HeadOptions(NamedTuple):
    name: str
    #: The name and shape of each output, whether or not it is on the device.
    outputs: tuple[tuple[str, Shape], ...]
    size: tuple[int, ...] | None
    strides: tuple[int, ...]
    keypoints: tuple[int, ...] | None
    columns: int
    normalized: bool | None


def slot_of(head: str, output: str) -> str:
    return f"The {head} output {output!r}"


class Head:
    """One call's outputs and options, and the launches that must come before suppression."""

    def __init__(self, recorder: Recorder, options: HeadOptions) -> None:
        self.recorder = recorder
        self.name, outputs, self.size, self.strides, self.keypoints, self.columns, _ = options
        self.shapes, self.normalized = dict(outputs), options.normalized

    def read(self, name: str, *pattern: int | str) -> TensorRef:
        if name not in self.shapes:
            raise ValueError(
                f"A {self.name} head has an output {name!r}, but these are {self.listing()}. "
                "For another layout, slice it and use nms."
            )
        slot = slot_of(self.name, name)
        if slot not in self.recorder.operands:
            raise TypeError(f"{slot} must be a Tensor or a pyopencl Array")
        return readable(self.recorder, slot, pattern)

    def main(self, *pattern: int | str) -> TensorRef:
        """The only output with three axes. Prototypes for masks have four."""
        names = [name for name, shape in self.shapes.items() if len(shape) == 3]
        if len(names) != 1:
            raise ValueError(
                f"A {self.name} head is one output with three axes, but these are "
                f"{self.listing()}. Check the head's name, or pass only that output."
            )
        for name, shape in self.shapes.items():
            if len(shape) == 4 and not self.columns:
                raise ValueError(
                    f"{name!r} looks like mask prototypes, whose coefficients would "
                    f"pass for classes. Pass columns={min(shape[1], shape[3])}, or only "
                    "the head's own output."
                )
        return self.read(names[0], *pattern)

    def listing(self) -> str:
        return ", ".join(f"{name!r} {list(shape)}" for name, shape in self.shapes.items())

    def launch(self, name: str, batch: int, count: int, **arguments: Any) -> None:
        """A kernel of heads.cl, with one work item for each of an image's ``count`` boxes."""
        kernel = self.recorder.program("postprocess/heads.cl", {"LANES": 1})[name]
        self.recorder.launch(
            kernel, (count, batch), (self.recorder.profile.group_limit, 1), **arguments
        )

    def levels(self) -> list[tuple[int, int, int]]:
        """(stride, columns, cells) for each level of a grid."""
        if self.size is None:
            raise ValueError(
                f"A {self.name} head needs the model's input size: pass geometry= or size="
            )
        width, height = self.size
        return [
            (s, ceil_div(width, s), ceil_div(width, s) * ceil_div(height, s)) for s in self.strides
        ]

    def tail(self, rows: TensorRef, start: int) -> dict[str, Any]:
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


def _columns(rows: TensorRef, start: int, *shape: int) -> TensorRef:
    step = rows.strides[2]
    strides = (*rows.strides[:2], *(step * n for n in (*shape[1:], 1)))
    return rows.view((*rows.shape[:2], *shape), strides, start * step)


def _check_order(head: Head, rows: TensorRef) -> TensorRef:
    """Exports use both orders of the last two axes, and the wrong one gives plausible nonsense."""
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
    rows = _check_order(head, head.main("B", "4 + C", "N").transpose(0, 2, 1))
    tail = head.tail(rows, 4)
    return Candidates(_columns(rows, 0, 4), box_format="cxcywh", **tail)


def _yolov10(head: Head) -> Candidates:
    count, depth = head.keypoints or (0, 0)
    rows = head.main("B", "N", 6 + count * depth + head.columns)
    tail = head.tail(rows, 4)
    tail["scores"] = _columns(rows, 4, 1)
    return Candidates(_columns(rows, 0, 4), classes=_columns(rows, 5, 1), **tail)


def _yolov7(head: Head) -> Candidates:
    """An export that chooses its boxes itself. Each row starts with the index of its image."""
    head.no_tail()
    if len(head.shapes) != 1:
        raise ValueError(f"A {head.name} head is one output, but these are {head.listing()}.")
    rows = head.read(*head.shapes, "N", 7)
    rows = rows.view((1, *rows.shape), (0, *rows.strides))
    return Candidates(_columns(rows, 1, 4), _columns(rows, 6, 1), classes=_columns(rows, 5, 1))


def _queries(head: Head, boxes: str, logits: str, *, softmax: bool) -> Candidates:
    """The DETR family gives each query a box, as centre and size on 0..1, and a row of logits."""
    head.no_tail()
    centred = head.read(boxes, "B", "N", 4)
    rows = head.read(logits, *centred.shape[:2], "C")
    batch, n, classes = rows.shape
    scores = head.recorder.scratch(rows.shape, FLOAT32)
    head.launch(
        "activate", batch, n, logits=rows, n=n, classes=classes, softmax=softmax, out=scores
    )
    # The last class of a softmax means "no object".
    kept = _columns(scores, 0, max(classes - softmax, 0))
    return Candidates(centred, kept, box_format="cxcywh", normalized=True)


def _detr(head: Head, softmax: bool = True) -> Candidates:
    logits = "pred_logits" if "pred_logits" in head.shapes else "logits"
    return _queries(head, "pred_boxes", logits, softmax=softmax)


def _rtdetr(head: Head) -> Candidates:
    if len(head.shapes) > 1:
        return _detr(head, softmax=False)
    # Ultralytics exports one output. Its older releases give a score for every class.
    head.no_tail()
    rows = head.main("B", "N", "4 + C")
    if rows.shape[2] == 6:
        found = _yolov10(head)
    else:
        found = Candidates(_columns(rows, 0, 4), **head.tail(_check_order(head, rows), 4))
    return dataclasses.replace(found, box_format="cxcywh", normalized=True)


def _rfdetr(head: Head) -> Candidates:
    return _queries(head, "dets", "labels", softmax=False)


def boxes_and_scores(shapes: Mapping[str, Shape]) -> tuple[str, str] | None:
    """Find the names of the outputs ``[B, N, 4]`` and ``[B, N, C]``, which exporters vary."""
    if {"boxes", "scores"} <= shapes.keys():
        return "boxes", "scores"
    names = [name for name, shape in shapes.items() if len(shape) == 3]
    if len(names) != 2:
        return None
    # With four classes the shapes are the same, and the names or their order must tell.
    boxes, scores = sorted(names, key=lambda name: (shapes[name][2] != 4, "box" not in name))
    fits = shapes[boxes][2] == 4 and shapes[boxes][1] in shapes[scores][1:]
    return (boxes, scores) if fits else None


def _boxes(head: Head) -> Candidates:
    head.no_tail()
    names = boxes_and_scores(head.shapes)
    if names is None:
        raise ValueError(
            f"A {head.name} head has two outputs, boxes [B, N, 4] and scores [B, N, C], but "
            f"these are {head.listing()}."
        )
    boxes = head.read(names[0], "B", "N", 4)
    batch, n, _ = boxes.shape
    if head.shapes[names[1]][1:2] != (n,) and head.shapes[names[1]][2:] == (n,):
        return Candidates(boxes, head.read(names[1], batch, "C", n).transpose(0, 2, 1))
    return Candidates(boxes, head.read(names[1], batch, n, "C"))


def _ssd(head: Head) -> Candidates:
    found = _boxes(head)
    classes = found.scores.shape[2] - 1
    if classes < 1:
        raise ValueError(
            "The first class of an ssd head is the background, but these scores have no other. "
            "For scores without a background, use the head 'boxes'."
        )
    scores = _columns(found.scores, 1, classes)
    return Candidates(found.boxes, scores, normalized=head.normalized is None, first_class=1)


def _fastestdet(head: Head) -> Candidates:
    head.no_tail()
    (name, shape), *others = head.shapes.items()
    if others or len(shape) != 4 or shape[1] < 6:
        raise ValueError(
            "A fastestdet head is one output, [B, 5 + C, rows, columns], but these are "
            f"{head.listing()}."
        )
    (batch, values, rows, columns), cells = shape, head.read(name, *shape)
    boxes = head.recorder.scratch((batch, rows * columns, 4), FLOAT32)
    scores = head.recorder.scratch((batch, rows * columns, values - 5), FLOAT32)
    head.launch(
        "decode_fastestdet",
        batch,
        rows * columns,
        cells=cells,
        rows=rows,
        columns=columns,
        classes=values - 5,
        out_boxes=boxes,
        out_scores=scores,
    )
    return Candidates(boxes, scores, box_format="cxcywh", normalized=True)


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
    tail, batch, first = head.tail(rows, 5), rows.shape[0], 0
    boxes = head.recorder.scratch((batch, total, 4), FLOAT32)
    for stride, columns, cells in levels:
        level = rows.view((batch, cells, 4), rows.strides, first * rows.strides[1])
        head.launch(
            "decode_grid",
            batch,
            cells,
            raw=level,
            points=ABSENT,
            point_count=0,
            scores=ABSENT,
            objectness=ABSENT,
            classes=0,
            cells=cells,
            columns=columns,
            stride=stride,
            first=first,
            total=total,
            out_boxes=boxes,
            out_points=None,
            out_scores=None,
        )
        first += cells
    return Candidates(boxes, objectness=_columns(rows, 4, 1), box_format="cxcywh", **tail)


def _yunet(head: Head) -> Candidates:
    head.no_tail()
    levels = head.levels()
    total, first = sum(cells for _, _, cells in levels), 0
    batch = head.read(f"cls_{levels[0][0]}", "B", levels[0][2], 1).shape[0]
    boxes = head.recorder.scratch((batch, total, 4), FLOAT32)
    points = head.recorder.scratch((batch, total, 5, 2), FLOAT32)
    scores = head.recorder.scratch((batch, total, 1), FLOAT32)
    for stride, columns, cells in levels:
        raw, kps, cls, obj = (
            head.read(f"{name}_{stride}", batch, cells, width)
            for name, width in (("bbox", 4), ("kps", 10), ("cls", 1), ("obj", 1))
        )
        head.launch(
            "decode_grid",
            batch,
            cells,
            raw=raw,
            points=kps,
            point_count=5,
            scores=cls,
            objectness=obj,
            classes=1,
            cells=cells,
            columns=columns,
            stride=stride,
            first=first,
            total=total,
            out_boxes=boxes,
            out_points=points,
            out_scores=scores,
        )
        first += cells
    return Candidates(boxes, scores, keypoints=points, box_format="cxcywh")


class HeadLayout(NamedTuple):
    decode: Callable[[Head], Candidates]
    #: Whether its boxes still need suppressing.
    overlapping: bool = True


HEADS = {
    "yolov5": HeadLayout(_yolov5),
    "yolov8": HeadLayout(_yolov8),
    "yolo11": HeadLayout(_yolov8),
    "yolov7": HeadLayout(_yolov7, overlapping=False),
    "yolov10": HeadLayout(_yolov10, overlapping=False),
    "detr": HeadLayout(_detr, overlapping=False),
    "rtdetr": HeadLayout(_rtdetr, overlapping=False),
    "rfdetr": HeadLayout(_rfdetr, overlapping=False),
    "yolox": HeadLayout(_yolox),
    "yunet": HeadLayout(_yunet),
    "fastestdet": HeadLayout(_fastestdet),
    "ssd": HeadLayout(_ssd),
    "boxes": HeadLayout(_boxes),
}
