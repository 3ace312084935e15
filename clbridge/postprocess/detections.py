"""``Detections``: the result of suppression, on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from clbridge.opencl.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Detections:
    """What ``nms`` or ``detect`` kept: tensors that the caller owns, batch first.

    Each image has ``limit`` rows by falling score, of which the first ``count`` are used. The rest
    are zero, with -1 as class and index.

    >>> (first,) = found.get()
    >>> supervision.Detections(**first)
    """

    #: float32 ``[B, limit, 4]``: left, top, right, bottom.
    boxes: Tensor
    #: float32 ``[B, limit]``.
    scores: Tensor
    #: int32 ``[B, limit]``.
    classes: Tensor
    #: int32 ``[B, limit]``: each box's place in the input.
    indices: Tensor
    #: int32 ``[B]``.
    count: Tensor
    #: float32 ``[B, limit, K, D]``, if keypoints were given.
    keypoints: Tensor | None = None
    #: float32 ``[B, limit, M]``, if other columns were given.
    columns: Tensor | None = None

    def get(self) -> list[dict[str, Any]]:
        """Block, and copy the used rows to NumPy arrays: a dict for each image.

        The keys are ``xyxy``, ``confidence``, ``class_id``, and ``data``, which is a dict of
        ``index`` and any ``keypoints`` and ``columns``.
        """
        pending = {name: t.get_async() for name, t in vars(self).items() if t is not None}
        for _, event in pending.values():
            event.wait()
        host = {name: array for name, (array, _) in pending.items()}
        extras = {"index": "indices", "keypoints": "keypoints", "columns": "columns"}
        return [
            {
                "xyxy": host["boxes"][image, :count],
                "confidence": host["scores"][image, :count],
                "class_id": host["classes"][image, :count],
                "data": {
                    key: host[name][image, :count] for key, name in extras.items() if name in host
                },
            }
            for image, count in enumerate(host["count"])
        ]

    def __repr__(self) -> str:
        batch, limit = self.scores.shape
        return f"<clbridge.Detections: {batch} image(s), up to {limit} boxes each>"
