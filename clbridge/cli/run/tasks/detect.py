"""``--task detect``: boxes with a class and a score."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, ClassVar

from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli.run import drawing, labels
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result, name_of, rounded
from clbridge.pipeline.tasks.base import Model

_LISTED = 10
# These were trained on BGR from 0 to 255, and not on the default, which is RGB from 0 to 1.
_BGR_LEVELS = "yunet", "yolox"


class Detect(Report):
    flags: ClassVar = {n: n for n in ("head", "normalized", "score", "iou", "limit", "keypoints")}

    def __init__(
        self, model: Model, options: argparse.Namespace, note: Callable[[str], None]
    ) -> None:
        super().__init__(model, options, note)
        self._head: str | None = None
        self._found_any = False
        if options.score > 1:
            note(
                f"scores run from 0 to 1, so none will pass --score {options.score:g}. For "
                f"{options.score:g}%, pass --score {options.score / 100:g}."
            )
        left_out = [info for info in model.outputs if options.tensor not in (None, info.name)]
        if any(len(info.shape or ()) == 4 and (info.shape or ())[1] == 32 for info in left_out):
            note(
                "this model seems to make masks, whose coefficients pass for classes without "
                "their output. Leave --tensor out."
            )

    def __call__(self, result: cb.Detections, frame: InputFrame) -> Result:
        (found,) = result.get()
        entries = [self._detection(found, row) for row in range(len(found["xyxy"]))]
        self._found_any |= bool(entries)

        def annotated() -> NDArray[Any]:
            canvas = drawing.Canvas(frame.picture())
            canvas.boxes([(f"{name_of(e)} {e['score']:.2f}", e) for e in entries])
            return frame.at_its_depth(canvas.picture)

        texts = [
            f"{name_of(e)} {e['score']:.2f} at {[round(n) for n in e['box']]}"
            for e in entries[:_LISTED]
        ]
        texts += [f"and {len(entries) - _LISTED} more"] * (len(entries) > _LISTED)
        return Result({"detections": entries}, ", ".join(texts) or "nothing", annotated)

    def _detection(self, found: dict[str, Any], row: int) -> dict[str, Any]:
        fields = {"score": found["confidence"], "box": found["xyxy"]}
        if "keypoints" in found["data"]:
            fields["keypoints"] = found["data"]["keypoints"]
        values = {name: rounded(column[row]) for name, column in fields.items()}
        return self._entry(found["class_id"][row], **values)

    def classes(self, count: int | None, head: str | None = None) -> list[int] | None:
        """Check the labels against the number of classes, which some heads do not show."""
        self._head = head
        if head == "yunet":
            self.labels = self.labels or ["face"]
        names, own = self.labels or [], self._own_names or []
        if not self._options.labels:
            if own and count not in (None, len(own)):
                self._note(
                    f"the number of names in the model's metadata is {len(own)}, but as --head "
                    f"{head} the number of classes is {count}. Check --head, or pass --labels."
                )
        elif head == "detr" and len(names) - 1 == count:
            pass  # The last one names "no object".
        elif count or own:
            self._check_labels(count or len(own))
        elif labels.is_background(names[0]):
            self._note(
                f"the labels start with {names[0]!r}, but --head {head} usually has no such "
                "class. If the names are off by one, remove it from --labels."
            )
        wanted = self._options.classes
        return labels.select(wanted, names, count) if wanted else None

    def finish(self) -> None:
        options = self._options
        if not self._head or self._found_any or options.score > 1 or options.classes:
            return
        advice = "check that --channels, --scale, --mean and --std match the model's training"
        if self._head in _BGR_LEVELS and (options.channels, options.scale) != ("bgr", [1]):
            advice += f". A {self._head} model usually needs --channels bgr --scale 1"
        if self._head == "ssd":
            advice += ". If class 0 is not a background, pass --head boxes"
        self._note(
            f"nothing scored above --score {options.score:g}. If you expected more, {advice}."
        )
