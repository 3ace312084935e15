"""Non-maximum suppression: of any boxes with ``nms``, or of a known head's with ``detect``."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pyopencl.array import Array

from clbridge.errors import choice, integer
from clbridge.opencl import queues
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import KINDS, TensorRef
from clbridge.postprocess.checks import FLOATS, Geometries, hashable_geometry, readable
from clbridge.postprocess.detections import Detections
from clbridge.postprocess.heads import HEADS, Head, HeadName, HeadOptions, slot_of
from clbridge.postprocess.suppression import BOX_FORMATS, Candidates, Rules, plan_suppression

_STRIDES = 8, 16, 32
_OUT = {field.name: f"out.{field.name}" for field in dataclasses.fields(Detections)}


def nms(
    boxes: Array,
    scores: Array,
    *,
    iou: float | None = 0.45,
    score: float = 0.25,
    limit: int = 300,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    per_class: bool = True,
    multi_label: bool = False,
    geometry: Geometries = None,
    normalized: bool = False,
    objectness: Array | None = None,
    classes: Array | None = None,
    keypoints: Array | None = None,
    columns: Array | None = None,
    out: Detections | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Detections:
    """Select the best boxes by greedy non-maximum suppression.

    The kernels run on the queue of ``boxes``, and the call does not block. The inputs may be
    float32 or float16, with any strides.

    Args:
        boxes: The boxes of each image, ``[B, N, 4]``.
        scores: The score of each box for each class, ``[B, N, C]``.
        iou: A box is dropped if its intersection over union with a better box that was kept is
            above this. ``None`` drops nothing.
        score: Only boxes whose score is above this are candidates.
        limit: The most boxes to keep for each image.
        box_format: ``"xyxy"`` means two corners, ``"xywh"`` the top left corner and the size, and
            ``"cxcywh"`` the centre and the size. The results are always corners.
        per_class: Whether only boxes of the same class suppress each other.
        multi_label: Whether a box is a candidate for every class that passes ``score``, and not
            only for its best class.
        geometry: Maps the results to the frame's pixels, and clips the boxes to it. Pass one
            ``Geometry``, or a list with one for each image.
        normalized: Whether the coordinates run from 0 to 1, and are not the tensor's pixels.
        objectness: A factor for each box's scores, ``[B, N]``.
        classes: The class of each box, ``[B, N]``. ``scores`` must then have one column.
        keypoints: Points that belong to each box, ``[B, N, K, D]``, with x and y first.
        columns: Any other values that belong to each box, ``[B, N, M]``.
        out: The result of an earlier call, to be overwritten.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        The boxes that were kept. Without ``out``, they are in new memory, which the caller owns.

    Example:
        >>> head = output.transpose((0, 2, 1))
        >>> found = cb.nms(head[..., :4], head[..., 4:], box_format="cxcywh")
    """
    queue = queue_of(boxes, "boxes")
    cpu = queues.info_of(queue).cpu_shaped(kernels)
    rules = _rules(iou, score, limit, per_class, multi_label, geometry, cpu)
    operands = {
        "boxes": boxes,
        "scores": scores,
        "objectness": objectness,
        "classes": classes,
        "keypoints": keypoints,
        "columns": columns,
        **_slots_of(out),
    }
    box_format = choice("box_format", box_format, BOX_FORMATS)
    found = execute(
        "nms", queue, operands, wait_for, _plan_nms, box_format, bool(normalized), rules
    )
    return out or _detections(found)


def _plan_nms(recorder: Recorder, box_format: str, normalized: bool, rules: Rules) -> None:
    boxes = readable(recorder, "boxes", ("B", "N", 4))
    scores = readable(recorder, "scores", (*boxes.shape[:2], "C"))

    def optional(slot: str, *pattern: int | str) -> TensorRef | None:
        if slot not in recorder.operands:
            return None
        pattern = pattern or (1,) * (len(recorder.tensor(slot).shape) == 3)
        dtypes = KINDS if slot == "classes" else FLOATS
        return readable(recorder, slot, (*boxes.shape[:2], *pattern), dtypes)

    given = Candidates(
        boxes,
        scores,
        optional("objectness"),
        optional("classes"),
        optional("keypoints", "K", "D"),
        optional("columns", "M"),
        box_format,
        normalized,
    )
    if given.classes and scores.shape[2] != 1:
        raise ValueError(f"With classes=, scores must have one column, got {scores.shape}")
    plan_suppression(recorder, given, rules)


def detect(
    outputs: Array | Mapping[str, Array],
    head: HeadName,
    *,
    geometry: Geometries = None,
    iou: float | Literal["auto"] | None = "auto",
    score: float = 0.25,
    limit: int = 300,
    classes: Iterable[int] | None = None,
    per_class: bool = True,
    multi_label: bool = False,
    normalized: bool | None = None,
    keypoints: tuple[int, int] | None = None,
    columns: int = 0,
    size: tuple[int, int] | None = None,
    strides: Sequence[int] = _STRIDES,
    out: Detections | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Detections:
    """Decode the outputs of a well-known detector, and select the best boxes as ``nms`` does.

    The kernels run on the queue of the outputs, and the call does not block.

    Args:
        outputs: The dict that ``Session.run`` returned, or the detector's only output.
        head: The layout of the outputs. It is one of ``"yolov5"``, ``"yolov8"``, ``"yolo11"``,
            ``"yolov7"``, ``"yolov10"``, ``"yolox"``, ``"detr"``, ``"rtdetr"``, ``"rfdetr"``,
            ``"yunet"``, ``"fastestdet"``, ``"ssd"`` and ``"boxes"``.
        geometry: Maps the results to the frame's pixels, and clips the boxes to it. Pass one
            ``Geometry``, or a list with one for each image.
        iou: The overlap above which a box is dropped. ``"auto"`` means 0.45, or ``None`` for a
            head that needs no suppression.
        score: Only boxes whose score is above this are candidates.
        limit: The most boxes to keep for each image.
        classes: The only classes to keep, such as ``[0, 2]``. Boxes of other classes suppress
            nothing, and do not count towards ``limit``.
        per_class: Whether only boxes of the same class suppress each other.
        multi_label: Whether a box is a candidate for every class that passes ``score``.
        normalized: Pass ``True`` if this export gives coordinates from 0 to 1, although its head
            usually gives pixels. Pass ``False`` for an ``"ssd"`` export that gives pixels.
        keypoints: For a pose model, the number of keypoints and of values in each, such as
            ``(17, 3)``. They follow the classes in each row.
        columns: How many other values end each row, such as 32 mask coefficients.
        size: The model's input size as (width, height). ``"yolox"`` and ``"yunet"`` need it if
            there is no ``geometry``.
        strides: The strides of the grids of ``"yolox"`` and ``"yunet"``.
        out: The result of an earlier call, to be overwritten.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        The boxes that were kept. Without ``out``, they are in new memory, which the caller owns.

    Example:
        >>> found = cb.detect(session.run(x), "yolov8", geometry=spec.geometry(fmt))
    """
    name = choice("head", head, HEADS)
    if isinstance(outputs, list | tuple):
        raise TypeError("outputs must be the dict that Session.run gives, or one tensor")
    named = outputs if isinstance(outputs, Mapping) else {"outputs": outputs}
    queue = queue_of(next(iter(named.values()), None), "An output")
    cpu = queues.info_of(queue).cpu_shaped(kernels)
    rules = rules_for(name, iou, score, limit, classes, per_class, multi_label, geometry, cpu)
    if size is None and geometry:
        size = (geometry[0] if isinstance(geometry, Sequence) else geometry).tensor_size
    options = _head_options(name, named, size, strides, keypoints, columns, normalized)
    # What the head has no use for need not be on the device.
    operands = {slot_of(name, key): x for key, x in named.items() if isinstance(x, Array)}
    operands |= _slots_of(out)
    found = execute("detect", queue, operands, wait_for, _plan_detect, options, rules)
    return out or _detections(found)


def candidates_of(
    recorder: Recorder,
    outputs: Mapping[str, Any],
    head: str,
    size: Any,
    keypoints: Any,
    columns: int,
    normalized: bool | None,
    strides: Sequence[int] = _STRIDES,
) -> Candidates:
    """Record how ``detect`` reads ``outputs``, which are the recorder's operands by ``slot_of``."""
    options = _head_options(head, outputs, size, strides, keypoints, columns, normalized)
    return _decode(recorder, options)


def rules_for(
    head: str | None,
    iou: Any = "auto",
    score: Any = 0.25,
    limit: Any = 300,
    classes: Any = None,
    per_class: Any = True,
    multi_label: Any = False,
    geometry: Geometries = None,
    cpu: bool = False,
) -> Rules:
    """Check these arguments of ``detect``."""
    if iou == "auto":
        iou = 0.45 if head and HEADS[head].overlapping else None
    rules = _rules(iou, score, limit, per_class, multi_label, geometry, cpu)
    return rules if classes is None else rules._replace(wanted=_wanted(classes))


def _head_options(
    name: str,
    outputs: Mapping[str, Any],
    size: Any,
    strides: Any,
    keypoints: Any,
    columns: Any,
    normalized: Any,
) -> HeadOptions:
    return HeadOptions(
        name,
        tuple([(key, x.shape if hasattr(x, "ndim") else ()) for key, x in outputs.items()]),
        None if size is None else _lengths("size", size, 2),
        _lengths("strides", strides),
        None if keypoints is None else _lengths("keypoints", keypoints, 2),
        integer("columns", columns, 0),
        None if normalized is None else bool(normalized),
    )


def _decode(recorder: Recorder, options: HeadOptions) -> Candidates:
    given = HEADS[options.name].decode(Head(recorder, options))
    return dataclasses.replace(given, normalized=given.normalized or bool(options.normalized))


def _plan_detect(recorder: Recorder, options: HeadOptions, rules: Rules) -> None:
    plan_suppression(recorder, _decode(recorder, options), rules)


def _rules(
    iou: Any,
    score: Any,
    limit: Any,
    per_class: Any,
    multi_label: Any,
    geometry: Geometries,
    cpu: bool,
) -> Rules:
    return Rules(
        1.0 if iou is None else _threshold("iou", iou, 0, 1),
        _threshold("score", score, -math.inf, math.inf),
        integer("limit", limit, 0, 2**30),
        bool(per_class),
        bool(multi_label),
        hashable_geometry(geometry),
        cpu,
    )


def _wanted(classes: Any) -> tuple[int, ...]:
    if not isinstance(classes, Iterable) or isinstance(classes, str):
        raise TypeError(f"classes must be a list of indices, such as [0, 2]; got {classes!r}")
    if not (wanted := {integer("A class", index, 0, 2**31 - 1) for index in classes}):
        raise ValueError("classes is empty, so nothing would be kept. To keep all, pass None.")
    return tuple(sorted(wanted))


def _slots_of(out: Detections | None) -> dict[str, Any]:
    if out is None:
        return {}
    if not isinstance(out, Detections):
        raise TypeError(f"out must be the Detections of an earlier call, got {type(out).__name__}")
    return {slot: getattr(out, name) for name, slot in _OUT.items()}


def _detections(found: dict[str, Tensor]) -> Detections:
    return Detections(**{name: found[slot] for name, slot in _OUT.items() if slot in found})


def _threshold(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return float(value)


def _lengths(name: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    if (
        not isinstance(values, Sequence | np.ndarray)
        or not len(values)
        or count not in (None, len(values))
    ):
        raise TypeError(f"{name} must be {count or 'some'} integers, got {values!r}")
    return tuple(integer(name, value, 1) for value in values)
