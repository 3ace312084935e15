"""Seeded scenes, and suppression by other means."""

import numpy as np

from tests.support.models import model

OPERATOR = model("""
    (float[B, N, 4] boxes, float[B, C, N] scores, int64 limit, float iou, float score)
    => (int64[K, 3] kept) { kept = NonMaxSuppression(boxes, scores, limit, iou, score) }""")


def scene(seed, batch, n, classes, extent=100):
    """Corners on a coarse grid, so that many overlaps fall exactly on a threshold."""
    random = np.random.default_rng(seed)
    corner = random.integers(0, extent // 2, (batch, n, 2)) * 2
    boxes = np.concatenate([corner, corner + random.integers(0, 16, (batch, n, 2)) * 2], -1)
    return boxes.astype("f"), (random.integers(0, 200, (batch, n, classes)) / 256).astype("f")


def candidates(scores, score, multi_label):
    """(box, class) pairs in the order in which they are considered."""
    pairs = (
        np.argwhere(scores > score)
        if multi_label
        else [(i, row.argmax()) for i, row in enumerate(scores) if row.max() > score]
    )
    return sorted(map(tuple, pairs), key=lambda pair: -scores[pair])


def greedy(boxes, scores, *, iou=0.45, score=0.25, limit=300, per_class=True, multi_label=False):
    """The kept (box, class) pairs of one image."""
    kept, area = [], (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    for index, label in candidates(scores, score, multi_label):
        rivals = [i for i, c in kept if c == label or not per_class]
        sides = np.minimum(boxes[rivals, 2:], boxes[index, 2:]) - np.maximum(
            boxes[rivals, :2], boxes[index, :2]
        )
        shared = sides.clip(0).prod(axis=1)
        with np.errstate(invalid="ignore"):
            if (
                len(kept) < limit
                and not (shared / (area[rivals] + area[index] - shared) > np.float32(iou)).any()
            ):
                kept.append((index, label))
    return kept


def pairs(image):
    return list(zip(image["data"]["index"], image["class_id"], strict=True))
