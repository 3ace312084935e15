"""Telling a detector's head from the model's metadata and outputs, and checking that choice."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.integers import ceil_div
from clbridge.pipeline.frame import Outputs
from clbridge.postprocess.heads import boxes_and_scores

#: Coordinates that run from 0 to 1 stay below this, even for a box that leaves the picture.
_NORMALIZED = 4
#: For some heads, the number of boxes for each cell of their grids, and the axis of the boxes.
_GRIDS = {"yolov5": (3, 1), "yolov8": (1, 2), "yolo11": (1, 2)}


#: Gives a tensor's values. With it, the caller learns whether a guess rests on any.
Read: TypeAlias = Callable[[Any], NDArray[Any]]


def likely(
    outputs: Outputs, size: tuple[int, int], metadata: Mapping[str, str], read: Read
) -> str | None:
    """Return the head that the evidence points to, if any. ``size`` is the model's input's."""
    shapes = {name: x.shape for name, x in outputs.items()}
    rows = [x for x in outputs.values() if x.ndim == 3]
    if {"cls_8", "kps_8"} <= shapes.keys():
        return "yunet"
    if {"dets", "labels"} <= shapes.keys() and len(shapes["labels"]) == 3:
        return "rfdetr"
    if "pred_boxes" in shapes and (found := shapes.keys() & {"logits", "pred_logits"}):
        logits = read(outputs[found.pop()])
        if np.mean(logits.max(-1) < 0) > 0.5:  # With a sigmoid, most queries score low throughout.
            return "rtdetr"
        # Most of DETR's queries choose its last class, which means "no object".
        return "detr" if np.mean(logits.argmax(-1) == logits.shape[-1] - 1) > 0.5 else None
    if [(len(shape), shape[-1:]) for shape in shapes.values()] == [(2, (7,))]:
        images, *_, classes, scores = read(*outputs.values()).T
        fits = not (images.any() or (classes % 1).any())
        return "yolov7" if fits and (scores <= 1).all() and (classes >= 0).all() else None
    if len(rows) == 2 and (pair := boxes_and_scores(shapes)):
        return _with_scores(*(read(outputs[name]) for name in pair))
    return _alone(rows[0], _cells(size), metadata, read) if len(rows) == 1 else None


def _with_scores(boxes: NDArray[Any], scores: NDArray[Any]) -> str | None:
    """Choose by whether class 0 is a background."""
    if scores.ndim != 3 or not ((scores >= 0) & (scores <= 1.001)).all():
        return None
    rows = scores[0] if scores.shape[1:2] == boxes.shape[1:2] else scores[0].T
    sums = rows.sum(axis=1, dtype=np.float32)
    # No picture is so full that most of a detector's many boxes hold an object.
    crowded = np.sum(rows[:, :1] > 0.5) > max(len(rows) / 2, 16)
    softmax = sums.any() and np.allclose(sums[sums > 0], 1, atol=0.01)
    # Boxes in pixels seldom come with a background, so they need both signs of one.
    background = (crowded or softmax) if _is_normalized(boxes) else (crowded and softmax)
    return "ssd" if background and rows.shape[1] > 1 else "boxes"


def _alone(x: Any, cells: int, metadata: Mapping[str, str], read: Read) -> str | None:
    """Choose among the heads that are a single output."""
    _, first, second = x.shape
    if metadata.get("head") == "RTDETRDecoder":
        return "rtdetr"
    if min(first, second) > 5 and max(first, second) == 3 * cells:
        return "yolov5"
    if 4 < first < second // 4:
        return "yolov8"
    # These Ultralytics exports choose their boxes themselves.
    final = metadata.get("end2end", "").lower() == "true"
    if final or re.search(r"""['"]nms['"]: *[Tt]rue""", metadata.get("args", "")):
        return "yolov10"
    if second > 5 and first == cells:  # YOLOX gives each centre as an offset from its cell.
        centres = read(x[..., :2])
        if np.median(centres) < 1 and centres.min() < 0:
            return "yolox"
    names = _count_names(metadata)
    if names and (first == 4 + names < second or (first, second) == (cells, 4 + names)):
        return "yolov8"
    return "yolov5" if names > 1 and second == 5 + names else None


def ends_in_angles(scores: NDArray[Any]) -> bool:
    """Whether the last row of ``[classes, boxes]`` is in radians, while the others are scores."""
    others, last = scores[:-1], scores[-1]
    if not others.size or (np.abs(others - 0.5) > 0.501).any():
        return False
    crowded = np.median(last) > 0.1 > np.median(others.max(axis=0)) and len(last) > 100
    return bool(crowded or (np.abs(last - 0.5) > 0.501).any())


def _count_names(metadata: Mapping[str, str]) -> int:
    """Ultralytics writes the names of the classes as a Python literal."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return len(ast.literal_eval(metadata.get("names", "").strip()))
    return 0


def _cells(size: tuple[int, int]) -> int:
    return sum(ceil_div(size[0], stride) * ceil_div(size[1], stride) for stride in (8, 16, 32))


def oriented(outputs: Outputs, head: str, size: tuple[int, int]) -> Outputs:
    """Swap the last two axes of a YOLO export whose number of boxes shows that it needs that."""
    per_cell, axis = _GRIDS.get(head, (0, 0))
    boxes = per_cell * _cells(size)

    def turned(x: Any) -> Any:
        swapped = axis and x.ndim == 3 and x.shape[axis] < x.shape[3 - axis] == boxes
        return x.transpose((0, 2, 1)) if swapped else x

    return {name: turned(x) for name, x in outputs.items()}


def likely_normalized(outputs: Outputs, head: str, read: Read) -> bool | None:
    """For separate boxes and scores, tell the units if they are not those usual for ``head``."""
    pair = head in ("ssd", "boxes") and boxes_and_scores({n: x.shape for n, x in outputs.items()})
    if not pair or not (boxes := read(outputs[pair[0]])).any():
        return None
    return None if (found := _is_normalized(boxes)) == (head == "ssd") else found


def _is_normalized(boxes: NDArray[Any]) -> bool:
    return not (np.abs(boxes[np.isfinite(boxes)]) > _NORMALIZED).any()


def doubt(
    head: str,
    found: Mapping[str, Any],
    corners: NDArray[Any] | None,
    normalized: bool,
    size: tuple[int, int],
) -> str | None:
    """Say what is odd about the boxes that were ``found``, which are in the model's own units.

    If the model is meant to give ``corners``, those are the same boxes as it gave them.
    """
    reach = np.abs(found["xyxy"]).max()
    if not normalized and reach <= min(_NORMALIZED, min(size) / 4):
        other = {"yolov10": "rtdetr", "yolov5": "yolox"}.get(head)
        return (
            "every box is a speck in the corner. "
            + f"Such values are what head={other!r} expects, so try that first. " * bool(other)
            + "If the model's coordinates run from 0 to 1, pass normalized=True."
        )
    if normalized and reach > _NORMALIZED:
        cure = "Pass normalized=False." if head == "ssd" else "Check head= and normalized=."
        return f"coordinates should run from 0 to 1, but these are far larger. {cure}"
    if corners is not None and np.mean((corners[:, 2:4] <= corners[:, :2]).any(axis=1)) > 0.25:
        return (
            "a box is two corners, but some of these end before they start, so they are probably "
            "wrong. Check head=. For other ways to give a box, use clbridge.nms from Python."
        )
    if reach > 8 * max(size):
        return "some boxes lie far outside the picture. Check head=."
    if found["confidence"].max() > 1.01:
        return "some scores are above 1. Check head= and keypoints=."
    return None
