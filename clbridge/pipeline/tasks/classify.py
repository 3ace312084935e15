"""The classes with the highest scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from clbridge.errors import integer
from clbridge.frames.records import flag
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import wrap
from clbridge.pipeline.frame import Frame, Outputs
from clbridge.pipeline.tasks.base import Misfit, Task, on_unit_range, unsettled
from clbridge.postprocess.levels import floats
from clbridge.postprocess.topk import plan_topk, topk

if TYPE_CHECKING:
    from clbridge.native.frames import HostFrame
    from clbridge.native.steps import Ref, Steps


class Classify(Task):
    name, options = "classify", ("k", "softmax")

    def __init__(self, *shared: Any, k: int = 5, softmax: bool | None = None, **more: Any) -> None:
        super().__init__(*shared, **more)
        self._k, self._stated = integer("k", k, 1), softmax is not None
        self._softmax, self.guessing = self._stated and flag("softmax", softmax), not self._stated

    def _check_scores(self, x: Tensor | Ref) -> None:
        if sum(length != 1 for length in x.shape) > 1 or not x.size:
            raise self._misfit(x, "one score for each class")
        if x.size == 1 and x.dtype.kind != "f":
            raise self._misfit(x, "one score for each class, and not the class itself")
        self.observer.classes(x.size)

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> tuple[Tensor, Tensor]:
        self._check_scores(x := self._sole(outputs))
        if self.reads_values and not self._stated:
            self._weigh(x.get(), frame)
        row = floats(self._on_queue, wrap(self._queue, x, (1, 1, 1, x.size)))[0, 0]
        k = min(self._k, x.size)
        return topk(row, k, softmax=self._softmax, out=out, kernels=self.kernels)

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        self._check_scores(x := self._sole(outputs))
        if self.guessing and not self._agreeing:
            raise unsettled("whether the scores need a softmax", "softmax=True or softmax=False")
        row = floats(steps, x.view((1, 1, 1, x.size), (0, 0, 0, x.dtype.itemsize)))[0, 0]
        found = steps.call(plan_topk, {"x": row}, min(self._k, x.size), self._softmax, False)
        return {"scores": found["out[0]"], "indices": found["out[1]"]}

    def assemble(self, parts: Outputs, out: Any) -> tuple[Tensor, ...]:
        return tuple(parts.values())

    def _weigh(self, scores: NDArray[Any], frame: Frame) -> None:
        """Settle on a softmax or on none, so that all scores mean the same."""
        either = scores.dtype.kind == "f" and scores.size > 1
        logits = either and not on_unit_range(scores)
        if logits and not self._softmax and (self._agreeing or not self.guessing):
            changed = (
                "The scores of some pictures are between 0 and 1 and those of others are not. "
                "Pass softmax=True or softmax=False."
            )
            if self.observer.checks:
                raise Misfit(changed)
            self.observer.note(changed)
        if logits or not either or abs(scores.sum(dtype=float) - 1) < 0.01:
            self._softmax, self.guessing = self._softmax or logits, False
        else:
            self._agrees(frame)
