"""``--task classify``: the classes with the highest scores."""

from __future__ import annotations

from typing import Any, ClassVar

from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli.run import drawing
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result, name_of, rounded


class Classify(Report):
    flags: ClassVar = {"k": "top", "softmax": "softmax"}

    def __call__(self, result: tuple[cb.Tensor, cb.Tensor], frame: InputFrame) -> Result:
        scores, indices = (x.get()[0] for x in result)
        fields, summary = self.describe({"scores": scores, "indices": indices})

        def annotated() -> NDArray[Any]:
            canvas = drawing.Canvas(frame.picture())
            canvas.legend([(entry["index"], _caption(entry)) for entry in fields["top"]])
            return frame.at_its_depth(canvas.picture)

        return Result(fields, summary, annotated)

    def describe(self, arrays: dict[str, NDArray[Any]]) -> tuple[dict[str, Any], str]:
        top = [
            self._entry(index, score=score)
            for index, score in zip(arrays["indices"], rounded(arrays["scores"]), strict=True)
        ]
        return {"top": top}, ", ".join(map(_caption, top))


def _caption(entry: dict[str, Any]) -> str:
    return f"{name_of(entry)} {entry['score']:.3f}"
