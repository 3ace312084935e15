"""Telling a detector's head from its outputs, and reading two that ``detect`` does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import clbridge as cb
from clbridge.postprocess.heads import HEADS as _KNOWN

HEADS = (*_KNOWN, "ssd", "fastestdet")


def guess(shapes: Mapping[str, tuple[int, ...]]) -> str:
    rows = [shape for shape in shapes.values() if len(shape) == 3]
    if {"cls_8", "kps_8"} <= shapes.keys():
        return "yunet"
    if shapes.keys() == {"boxes", "scores"} and len(rows) == 2 and shapes["boxes"][2] == 4:
        return "ssd"
    if len(rows) == 1 and 4 < rows[0][1] < rows[0][2] // 4:
        return "yolov8"
    listing = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
    raise ValueError(
        f"The outputs, {listing}, do not tell which head this is. Pass --head: {', '.join(HEADS)}."
    )


def detect(
    outputs: dict[str, cb.Tensor], head: Any, keypoints: list[int] | None, **rules: Any
) -> dict[str, Any]:
    """The detections of one picture, as ``Detections.get`` gives them."""
    if head in _KNOWN:
        prototypes = sum(x.shape[1] for x in outputs.values() if x.ndim == 4)
        points: Any = keypoints and tuple(keypoints)
        return cb.detect(outputs, head, keypoints=points, columns=prototypes, **rules).get()[0]
    boxes, scores = _ssd(outputs) if head == "ssd" else _fastestdet(outputs)
    found = cb.nms(boxes, scores, normalized=True, **rules).get()[0]
    found["class_id"] += head == "ssd"
    return found


def _ssd(outputs: dict[str, cb.Tensor]) -> tuple[cb.Tensor, cb.Tensor]:
    """Corners on 0..1, and scores whose first class is the background."""
    boxes, scores = outputs.get("boxes"), outputs.get("scores")
    if boxes is None or scores is None or scores.ndim != 3 or scores.shape[2] < 2:
        raise ValueError(
            "An ssd head has the outputs 'boxes' [1, N, 4] and 'scores' [1, N, 1 + C]."
        )
    return boxes, scores[..., 1:]


def _fastestdet(outputs: dict[str, cb.Tensor]) -> tuple[cb.Tensor, cb.Tensor]:
    """A few hundred cells, which are decoded on the host."""
    head, *others = outputs.values()
    if others or head.ndim != 4 or head.shape[1] < 6:
        raise ValueError("A fastestdet head is one output, [1, 5 + C, rows, columns].")
    cells = head.get()[0].astype(np.float32).transpose(1, 2, 0)
    centres = (np.indices(cells.shape[:2])[::-1].transpose(1, 2, 0) + np.tanh(cells[..., 1:3])) / (
        cells.shape[1::-1]
    )
    halves = (1 + np.tanh(cells[..., 3:5] / 2)) / 4
    corners = np.concatenate([centres - halves, centres + halves], axis=2)
    scores = cells[..., :1].clip(0) ** 0.6 * cells[..., 5:].clip(0) ** 0.4
    assert head.queue is not None
    first, second = (a.reshape(1, -1, a.shape[2]).astype(np.float32) for a in (corners, scores))
    return cb.from_dlpack(head.queue, first), cb.from_dlpack(head.queue, second)
