"""``--task segment``: a class for every pixel of the picture."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli.run import drawing
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result, name_of


class Segment(Report):
    flags: ClassVar = {"threshold": "threshold"}

    def classes(self, count: int | None, head: str | None = None) -> None:
        # A model with one mask often names only its foreground in its metadata.
        if count != 2 or self._options.labels or len(self.labels or ()) != 1:
            super().classes(count)

    def __call__(self, result: cb.Tensor, frame: InputFrame) -> Result:
        classes = result.get()[0]
        classes = classes.view(np.uint8) if classes.dtype == bool else classes
        counts = np.bincount(classes.ravel())
        entries = [
            self._entry(int(index), pixels=int(counts[index]))
            for index in np.argsort(-counts, kind="stable")
            if counts[index]
        ]
        lines = [(e["index"], f"{name_of(e)} {e['pixels'] / classes.size:.1%}") for e in entries]

        def annotated() -> NDArray[Any]:
            canvas = drawing.Canvas(drawing.tinted(frame.picture(), classes))
            canvas.legend([line for line in lines if line[0]][:10])
            return frame.at_its_depth(canvas.picture)

        return Result({"segments": entries}, ", ".join(t for _, t in lines), annotated, classes)
