"""Planning non-maximum suppression, for ``nms`` and ``detect`` alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clbridge.formulas import Formula
from clbridge.frames.geometry import Geometry, tensor_to_frame
from clbridge.integers import ceil_div, round_up
from clbridge.plans import cache
from clbridge.plans.commands import Constant, Number
from clbridge.plans.layout import DType, Shape
from clbridge.plans.programs import Program
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ABSENT, TensorRef
from clbridge.postprocess import sorting
from clbridge.postprocess.checks import FLOAT32, INT32, Geometries, geometries

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")  # As in boxes.cl.

#: The tests for overlap that one work group of a GPU may make in one launch.
ROUND_TESTS = 2**25
#: The candidates that a round has at least. If more boxes can be kept, a screen comes before it.
SHORTEST_ROUND = 4096

_RUN = 1024  # The boxes of a CPU's work item: a page of each class's scores.
_TEST_WORK = 20


class Rules(NamedTuple):
    iou: float
    score: float
    limit: int
    per_class: bool
    multi_label: bool
    geometry: Geometries
    cpu: bool
    #: The only classes to keep, in order. If it is empty, all are kept.
    wanted: tuple[int, ...] = ()
    #: In place of ``geometry``, what a kernel has made of it: for pixels, and for 0 to 1.
    places: tuple[TensorRef, TensorRef] | None = None
    #: A tensor with one value, which takes the place of an ``iou`` below 1.
    given_iou: TensorRef | None = None


@dataclass(frozen=True)
class Candidates:
    """The arguments of ``nms`` that a detector's head decides."""

    boxes: TensorRef
    scores: TensorRef
    objectness: TensorRef | None = None
    classes: TensorRef | None = None
    keypoints: TensorRef | None = None
    columns: TensorRef | None = None
    box_format: str = "xyxy"
    normalized: bool = False
    #: The class of the first column of ``scores``.
    first_class: int = 0

    @property
    def class_count(self) -> int | None:
        """One more than the highest class, if the shapes tell."""
        return None if self.classes else self.first_class + self.scores.shape[2]


def plan_suppression(
    recorder: Recorder, given: Candidates, rules: Rules, indices: TensorRef | None = None
) -> None:
    """The results go to the slots ``out.boxes``, ``out.scores`` and so on.

    If there is a tensor for the ``indices`` of the kept boxes, that is the only result.
    """

    def result(slot: str, shape: Shape, dtype: DType) -> TensorRef:
        return recorder.scratch(shape, dtype) if indices else recorder.result(slot, shape, dtype)

    (batch, n, classes), limit = given.scores.shape, rules.limit
    if given.keypoints and given.keypoints.shape[3] < 2:
        raise ValueError(f"keypoints needs x and y on its last axis, got {given.keypoints.shape}")
    if n * classes >= 2**31 - 2**16:
        raise ValueError(
            f"scores has shape {given.scores.shape}, which is too many scores per image: the limit "
            "is just under 2**31. Split the boxes over several calls."
        )
    if rules.wanted and rules.wanted[-1] >= (known := given.class_count or math.inf):
        raise ValueError(
            f"classes= has {rules.wanted[-1]}, which is not one of the model's classes. Pass "
            f"indices below {known}."
        )
    placed = geometries(rules.geometry, batch)
    placing: dict[str, Any] = {
        "limit": limit,
        "places": rules.places[given.normalized]
        if rules.places
        else _places(placed, given.normalized),
        "place_stride": len(placed) > 1,
    }
    results: dict[str, Any] = {
        "out_boxes": result("out.boxes", (batch, limit, 4), FLOAT32),
        "out_scores": result("out.scores", (batch, limit), FLOAT32),
        "out_classes": result("out.classes", (batch, limit), INT32),
        "out_indices": indices or result("out.indices", (batch, limit), INT32),
    }
    count = result("out.count", (batch,), INT32)

    cpu, per_box = rules.cpu, classes if rules.multi_label else min(classes, 1)
    macros = {"LANES": 16 if cpu else 1, "RUN": _RUN if cpu else 1, **sorting.macros()}
    group = recorder.profile.group
    program = recorder.program("postprocess/nms.cl", macros | {"GROUP": group})
    lists = ceil_div(n, _RUN) * bool(classes) if cpu else 1
    capacity = n * per_box
    room = round_up(min(limit, capacity), 16)
    shared: dict[str, Any] = {
        "boxes": given.boxes,
        "format": BOX_FORMATS.index(given.box_format),
        "classes": classes,
        "first_class": given.first_class,
        "keys": recorder.scratch((batch, capacity), np.uint64),
        "capacity": capacity,
        "counts": recorder.scratch((batch, lists), np.uint32),
    }
    if batch and not cpu:
        recorder.fill(shared["counts"], 0)
    items, group = (lists, 1) if cpu else (n * bool(classes), group)
    recorder.launch(
        program["candidates"],
        (items, batch),
        (group, 1),
        scores=given.scores,
        objectness=given.objectness or ABSENT,
        given=given.classes or ABSENT,
        n=n,
        threshold=rules.score,
        multi_label=rules.multi_label,
        wanted=Constant(np.array(rules.wanted, np.int32)) if rules.wanted else None,
        wanted_count=len(rules.wanted),
        **shared,
    )
    shared |= {
        "labels": given.classes or ABSENT,
        "iou": rules.iou,
        "given_iou": rules.given_iou or ABSENT,
        "per_class": rules.per_class,
        "kept": recorder.scratch((batch, 5, room), FLOAT32),
        "room": room,
    }
    if cpu:
        recorder.launch(
            program["suppress"],
            (batch,),
            (1,),
            lists=lists,
            apart=_RUN * per_box,
            out_count=count,
            **shared,
            **placing,
            **results,
        )
    else:
        _plan_rounds(recorder, program, group, shared, placing | results, count)

    for name, source in (("keypoints", given.keypoints), ("columns", given.columns)):
        if "out.boxes" in recorder.operands and (f"out.{name}" in recorder.operands) != bool(
            source
        ):
            raise ValueError(
                f"out and this call must both have {name}, or neither. Pass as out the result of a "
                "call with the same arguments."
            )
        if source:
            target = recorder.result(f"out.{name}", (batch, limit, *source.shape[2:]), FLOAT32)
            points, depth = (*source.shape[2:], 1)[:2]
            recorder.launch(
                program["follow"],
                (limit, points, batch),
                (recorder.profile.group_limit, 1, 1),
                source=source,
                points=points,
                depth=depth,
                are_points=name == "keypoints",
                indices=results["out_indices"],
                out=target,
                **placing,
            )


def _plan_rounds(
    recorder: Recorder,
    program: Program,
    group: int,
    shared: dict[str, Any],
    results: dict[str, Any],
    count: TensorRef,
) -> None:
    """The GPU's way: sort the candidates, then take them in rounds that each end soon."""
    keys, counts, room = shared["keys"], shared["counts"], shared["room"]
    batch, capacity = keys.shape
    kept_counts = recorder.scratch((batch,), INT32)
    runs = max(sorting.run_count(capacity), 1)
    recorder.launch(
        program["sort_candidates"],
        (runs * group, batch),
        (group, 1),
        work=sorting.RUN_WORK,
        keys=keys,
        capacity=capacity,
        counts=counts,
        kept_counts=kept_counts,
    )
    keys = sorting.merge(recorder, program["merge_runs"], keys, capacity, capacity, counts)
    shared = shared | {"keys": keys, "kept_counts": kept_counts}

    # A candidate meets the boxes that are kept, and costs as much as four groups' worth besides.
    suppresses = isinstance(shared["iou"], Formula) or shared["iou"] < 1
    rivals = min(room, SHORTEST_ROUND) * suppresses + 4 * group
    length = max(ROUND_TESTS // rivals // group * group, SHORTEST_ROUND)
    screened, span = room > SHORTEST_ROUND and suppresses, 8 * SHORTEST_ROUND
    starts = range(0, capacity if room else 0, length)

    def suppress(start: int | Number) -> None:
        recorder.launch(
            program["suppress_round"],
            (group, batch),
            (group, 1),
            work=min(length, capacity) // group * rivals * _TEST_WORK,
            round_offset=start,
            round_length=length,
            screened=screened,
            **shared,
            **results,
        )

    if screened:
        for start in starts:
            for first in range(0, min(start, room), span):
                recorder.launch(
                    program["screen"],
                    (length, batch),
                    (recorder.profile.group_limit, 1),
                    work=span * _TEST_WORK,
                    round_offset=start,
                    round_length=length,
                    kept_offset=first,
                    span=span,
                    **shared,
                )
            suppress(start)
    else:
        with recorder.repeat("round", starts) as counter:
            suppress(counter)
    clear = program["clear_unused"]
    recorder.launch(
        clear,
        (max(results["limit"], 1), batch),
        (recorder.profile.group_limit, 1),
        kept_counts=kept_counts,
        out_count=count,
        **results,
    )


@cache.shared
def _places(placed: tuple[Geometry, ...], normalized: bool) -> Constant:
    """A ``placement`` of boxes.cl for each geometry, or one that changes nothing."""
    rows = [] if placed else [[1, 1, 0, 0, -math.inf, -math.inf, math.inf, math.inf, 0]]
    for geometry in placed:
        matrix, (x, y, width, height) = tensor_to_frame(geometry), geometry.roi
        linear = matrix[:, :2] * (geometry.tensor_size if normalized else 1)
        rows.append(
            [*linear.sum(axis=1), *matrix[:, 2], x, y, x + width, y + height, linear[0, 0] == 0]
        )
    return Constant(np.array(rows, np.float32))
