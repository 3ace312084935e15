"""``--task segment``: a class for every pixel of the picture."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli.run import drawing
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result, name_of

_PART = 2**18


class Segment(Report):
    flags: ClassVar = {"threshold": "threshold"}

    def classes(self, count: int | None, head: str | None = None) -> None:
        # A model with one mask often names only its foreground in its metadata.
        if count != 2 or self._options.labels or len(self.labels or ()) != 1:
            super().classes(count)

    def __call__(self, result: cb.Tensor, frame: InputFrame) -> Result:
        classes = result.get()[0]
        classes = classes.view(np.uint8) if classes.dtype == bool else classes
        fields, summary = self.describe({"classes": classes})

        def annotated() -> NDArray[Any]:
            canvas = drawing.Canvas(drawing.tinted(frame.picture(), classes))
            shown = [entry for entry in fields["segments"] if entry["index"]][:10]
            canvas.legend([(entry["index"], _caption(entry, classes.size)) for entry in shown])
            return frame.at_its_depth(canvas.picture)

        return Result(fields, summary, annotated, classes)

    def describe(self, arrays: dict[str, NDArray[Any]]) -> tuple[dict[str, Any], str]:
        (classes,) = arrays.values()
        # bincount widens its input to 64 bits, so it gets a part at a time.
        parts, length = (
            np.array_split(classes.ravel("K"), classes.size // _PART + 1),
            int(classes.max()) + 1,
        )
        counts = np.sum([np.bincount(part, minlength=length) for part in parts], axis=0)
        entries = [
            self._entry(int(index), pixels=int(counts[index]))
            for index in np.argsort(-counts, kind="stable")
            if counts[index]
        ]
        return {"segments": entries}, ", ".join(_caption(e, classes.size) for e in entries)


def _caption(entry: dict[str, Any], pixels: int) -> str:
    return f"{name_of(entry)} {entry['pixels'] / pixels:.1%}"
