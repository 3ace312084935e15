"""A class for every pixel of the frame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clbridge.frames.geometry import Geometry
from clbridge.frames.records import finite
from clbridge.opencl.operations import Operations
from clbridge.opencl.tensor import Tensor
from clbridge.pipeline.frame import Frame, Outputs
from clbridge.pipeline.tasks.base import Misfit, Task, unsettled
from clbridge.postprocess import masks
from clbridge.postprocess.levels import floats

if TYPE_CHECKING:
    from clbridge.native.frames import HostFrame
    from clbridge.native.steps import Ref, Steps

#: How far a matte's values may lie outside 0..1.
_OVERSHOOT = 0.25


class Segment(Task):
    name, options = "segment", ("threshold",)

    def __init__(self, *shared: Any, threshold: float | None = None, **more: Any) -> None:
        super().__init__(*shared, **more)
        self.guessing = threshold is None
        #: For one channel. None means that they are the classes themselves.
        self._threshold: float | None = 0.5 if self.guessing else finite("threshold", threshold)
        self._stated = not self.guessing

    def _maps(self, given: Tensor | Ref, frame: Frame) -> Any:
        x = frame.as_nchw(given)
        if x.ndim != 4 or x.shape[0] != 1 or min(x.shape[2:]) < 2:
            raise self._misfit(given, "[1, classes, height, width]")
        if x.shape[1] > 1:
            if self._stated:
                raise Misfit(
                    f"threshold= is for an output with one channel, but this has {x.shape[1]}, of "
                    "which the best is taken. Leave it out."
                )
            self.guessing = False
            self.observer.classes(x.shape[1])
        return x

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> Any:
        x = self._maps(self._sole(outputs), frame)
        if x.shape[1] == 1 and self.reads_values:
            self._weigh(x.get(), frame)
        return self._classes(self._on_queue, x, self._threshold, frame.geometry, self._cpu, out)

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        x, level = self._maps(self._sole(outputs), frame), None
        if (
            x.shape[1] == 1
            and self._threshold is not None
            and (self._stated or x.dtype.kind == "f")
        ):
            if self.guessing and not self._agreeing:
                raise unsettled("where the foreground starts", "threshold=")
            level = steps.setting("threshold", self._threshold)
        return {"classes": self._classes(steps, x, level)}

    @staticmethod
    def _classes(
        on: Operations,
        given: Any,
        level: float | None,
        geometry: Geometry | None = None,
        cpu: bool = False,
        out: Any = None,
    ) -> Any:
        """Without a ``level``, one channel holds the classes. Without ``geometry``, no resizing."""
        x = floats(on, given)
        if x.shape[1] > 1:
            operands = {"logits": x, "out": out}
            found = on.call(masks.plan_class_map, operands, geometry, cpu, stage="class_map")
        elif level is None:
            size = x.shape[3], x.shape[2]
            geometry = geometry or Geometry(size, size, (0, 0, *size), (0, 0, *size))
            operands = {"classes": x, "out": out}
            found = on.call(masks.plan_resized_classes, operands, geometry, stage="class_map")
        else:
            operands, options = {"logits": x[:, 0], "out": out}, (level, geometry, cpu)
            found = on.call(masks.plan_binary_mask, operands, *options, stage="binary_mask")
        return found["out"]

    def _weigh(self, values: NDArray[Any], frame: Frame) -> None:
        """Tell probabilities, logits and classes apart."""
        if self._stated:
            self.observer.classes(2)
        elif values.dtype.kind != "f":  # The model has chosen the classes itself.
            self._threshold, self.guessing = None, False
            if not 0 <= values.min() <= values.max() < 65536:
                raise Misfit(
                    "The output is whole numbers, but not classes, which run from 0 to 65,535."
                )
        elif (values < 0).any() or (values % 1).any():
            self.observer.classes(2)
            if (np.abs(values - 0.5) > 0.5 + _OVERSHOOT).any():
                self._threshold, self.guessing = 0.0, False
            self._agrees(frame)
        elif not np.isin(values, (0, 1, 255)).all() and self._threshold == 0.5:
            self.observer.note(
                "the output holds whole numbers, which are taken for classes. If they are scores, "
                "pass threshold=."
            )
            self._threshold, self.guessing = None, False
        else:
            self._agrees(frame)
