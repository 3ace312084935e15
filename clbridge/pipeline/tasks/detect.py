"""Boxes with a class and a score."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import choice
from clbridge.opencl.operations import dry_run
from clbridge.opencl.wrapping import from_dlpack
from clbridge.pipeline import heads
from clbridge.pipeline.frame import Frame, Outputs
from clbridge.pipeline.tasks.base import Misfit, Task, unsettled
from clbridge.plans.recorder import Recorder
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.heads import HEADS, slot_of
from clbridge.postprocess.nms import candidates_of, detect, rules_for
from clbridge.postprocess.suppression import Candidates, plan_suppression

if TYPE_CHECKING:
    from clbridge.native.frames import HostFrame
    from clbridge.native.steps import Ref, Steps

_READING = "normalized", "keypoints", "columns", "strides"
_RULES = "score", "iou", "limit", "classes", "per_class", "multi_label"
_OTHER_SIX = {
    "yolov10": "If this is a YOLOv5 with one class, pass head='yolov5'.",
    "rtdetr": "Older releases of Ultralytics put two class scores there: export the model again.",
}
_EXTRA_VALUES = {
    "pose": "Pass keypoints=, such as 17,3.",
    "obb": "Rotated boxes are not supported: use task='raw'.",
}


class _Decoding(NamedTuple):
    head: Any
    #: Further arguments for ``detect``.
    arguments: dict[str, Any]
    #: What the head makes of the outputs.
    candidates: Candidates
    #: Whether it rests on values. Then the first frame with a detection decides for all later ones.
    from_values: bool


class Detect(Task):
    name, options = "detect", ("head", *_READING, *_RULES)

    def __init__(self, *shared: Any, head: str | None = None, **more: Any) -> None:
        self._reading = {name: more.pop(name) for name in _READING if name in more}
        self._rules = {name: more.pop(name) for name in _RULES if name in more}
        super().__init__(*shared, **more)
        self._head = head if head is None else choice("head", head, HEADS)
        self._metadata = self._model.metadata
        self._decoding: _Decoding | None = None
        self.guessing = True
        if isinstance(self._rules.get("classes"), Iterator):  # Every frame needs them.
            self._rules["classes"] = list(self._rules["classes"])
        rules_for(None, **self._rules)

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> Detections:
        size, how = frame.geometry.tensor_size, self._decoding
        if self.guessing:
            try:
                how = self._decoding = self._decide(
                    outputs, frame, functools.partial(dry_run, self._queue)
                )
            except (ValueError, TypeError) as error:
                raise Misfit(_without_advice_for_tensors(str(error))) from error
        if how is None:
            nothing = from_dlpack(self._queue, np.full((1, 1, 6), np.nan, np.float32))
            return detect(nothing, "yolov10", limit=self._rules.get("limit", 300), out=out)
        outputs = heads.oriented(outputs, how.head, size)
        arguments: dict[str, Any] = self._rules | how.arguments | {"kernels": self.kernels}
        if self.observer.checks or (self.guessing and not self._head):
            # Mapping to the frame clips the boxes, which would hide what is wrong with them.
            everything: dict[str, Any] = arguments | {"classes": None}
            (found,) = detect(outputs, how.head, size=size, **everything).get()
            self._check(how, outputs, found, size)
            if how.from_values and len(found["xyxy"]) and not frame.is_blank:
                self.guessing = False
        self.guessing &= how.from_values
        return detect(outputs, how.head, geometry=frame.geometry, out=out, **arguments)

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        from clbridge.native.steps import NoValues, Steps

        how = self._decoding
        try:
            if how is None:
                how = self._decoding = self._decide(
                    outputs, frame, functools.partial(Steps, steps.card)
                )
        except NoValues:
            how = None
        except (ValueError, TypeError) as error:
            raise Misfit(_without_advice_for_tensors(str(error))) from error
        if how is None or (self.guessing and how.from_values):
            raise unsettled("which head this is", f"head= with one of {', '.join(HEADS)}")
        reading = dict(how.arguments)
        wanted = reading.pop("classes", self._rules.get("classes"))
        rules = rules_for(how.head, **self._rules | {"classes": wanted})
        rules = rules._replace(
            score=steps.setting("score", rules.score),
            iou=steps.setting("iou", rules.iou, 0, 1),
            places=source.places(frame.spec),
        )
        given = _candidates(steps.use, outputs, how.head, frame.geometry.tensor_size, reading)
        found = steps.call(plan_suppression, {}, given, rules)
        return {slot.removeprefix("out."): x for slot, x in found.items() if slot != "out.indices"}

    def assemble(self, parts: Outputs, out: Any) -> Detections:
        return out or Detections(**parts)

    def _check(
        self, how: _Decoding, outputs: Outputs, found: dict[str, Any], size: tuple[int, int]
    ) -> None:
        given, corners = how.candidates, None
        if given.classes or given.box_format == "xyxy":  # Then one output has the boxes as rows.
            (rows,) = (
                x.get()[0] if x.ndim == 3 else x.get()[:, 1:]
                for name, x in outputs.items()
                if slot_of(how.head, name) == given.boxes.slot
            )
            if how.head in _OTHER_SIX and given.classes and (rows[:, 5] % 1 > 0).any():
                raise Misfit(
                    f"head={how.head!r} takes the sixth value of a box for its class, but those "
                    f"are not whole numbers. {_OTHER_SIX[how.head]}"
                )
            corners = rows[found["data"]["index"]] if given.box_format == "xyxy" else None
        if len(found["xyxy"]) and (
            doubt := heads.doubt(how.head, found, corners, given.normalized, size)
        ):
            if not self._head:  # It was only a guess.
                raise Misfit(f"The outputs fit no head well. As head={how.head!r}, {doubt}")
            self.observer.note(f"as head={how.head!r}, {doubt}")

    def _decide(
        self,
        outputs: dict[str, Any],
        frame: Frame,
        recorder_of: Callable[[dict[str, Any]], Recorder],
    ) -> _Decoding | None:
        """Return None if the frame is blank, and its values tell no head."""
        size, values = frame.geometry.tensor_size, []

        def read(x: Any) -> NDArray[Any]:
            values.append(x)
            return np.asarray(x.get())

        head, normalized, likely = self._head, self._reading.get("normalized"), None
        if not head or self.observer.checks:
            likely = heads.likely(outputs, size, self._metadata, read)
        if head and likely and HEADS[likely] != HEADS[head]:
            self.observer.note(f"this model looks like head={likely!r}, and not like {head=}.")
        if not head:
            if not likely and values and frame.is_blank:
                return None
            if not (head := likely):
                listing = ", ".join(f"{name!r} {list(x.shape)}" for name, x in outputs.items())
                raise ValueError(
                    f"The outputs, {listing}, do not tell which head this is. Pass head= with one "
                    f"of {', '.join(HEADS)}."
                )
            if normalized is None:
                normalized = heads.likely_normalized(outputs, head, read)
            units = "" if normalized is None else f" {normalized=}"
            self.observer.note(f"reading the outputs as {head=}{units}.")

        # Ultralytics' segmenting models add mask coefficients, one for each prototype.
        prototypes = sum(frame.as_nchw(x).shape[1] for x in outputs.values() if x.ndim == 4)
        arguments: dict[str, Any] = {"columns": prototypes if head.startswith("yolo") else 0}
        arguments |= self._reading | {"keypoints": self._keypoints(), "normalized": normalized}
        given = _candidates(recorder_of, outputs, head, size, arguments)
        if not self._head and head == "yolov8":
            (rows,) = (x for x in heads.oriented(outputs, head, size).values() if x.ndim == 3)
            if heads.ends_in_angles(read(rows[0, 4 : 4 + given.scores.shape[2]])):
                raise ValueError(
                    "The last value of each box looks like an angle, as for oriented boxes (OBB). "
                    f"{_EXTRA_VALUES['obb']} If it is a class's score, pass head='yolov8'."
                )
        if wanted := self.observer.classes(given.class_count, head):
            arguments["classes"] = wanted
        return _Decoding(head, arguments, given, bool(values) and not self._head)

    def _keypoints(self) -> tuple[int, ...] | None:
        stated = re.findall(r"\d+", self._metadata.get("kpt_shape", ""))
        shape = self._reading.get("keypoints") or [int(length) for length in stated]
        if not isinstance(shape, Sequence):
            raise TypeError(f"keypoints= must be two integers, such as (17, 3); got {shape!r}")
        if not shape and (task := self._metadata.get("task")) in _EXTRA_VALUES:
            raise ValueError(
                f"This is a model for {task}, whose extra values would pass for classes. "
                + _EXTRA_VALUES[task]
            )
        return tuple(shape) or None


def _candidates(
    recorder_of: Callable[[dict[str, Any]], Recorder],
    outputs: dict[str, Any],
    head: str,
    size: tuple[int, int],
    arguments: dict[str, Any],
) -> Candidates:
    outputs = heads.oriented(outputs, head, size)
    recorder = recorder_of({slot_of(head, name): x for name, x in outputs.items()})
    return candidates_of(recorder, outputs, head, size, **arguments)


def _without_advice_for_tensors(message: str) -> str:
    """Reword an error of ``detect``, whose own caller could reshape or convert the outputs."""
    message = re.sub(r"(, or swap the axes| Slice or transpose| For another layout).*", "", message)
    message = re.sub(r"Convert it with astype.*", "Export the model with float32 outputs.", message)
    return message.replace("the head's name", "head=").removesuffix(".") + "."
