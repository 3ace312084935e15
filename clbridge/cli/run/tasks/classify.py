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
        top = [
            self._entry(index, score=score)
            for index, score in zip(indices, rounded(scores), strict=True)
        ]
        lines = [(entry["index"], f"{name_of(entry)} {entry['score']:.3f}") for entry in top]

        def annotated() -> NDArray[Any]:
            canvas = drawing.Canvas(frame.picture())
            canvas.legend(lines)
            return frame.at_its_depth(canvas.picture)

        return Result({"top": top}, ", ".join(text for _, text in lines), annotated)
