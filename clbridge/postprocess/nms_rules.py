"""The checks of a call to ``nms``. They need only layouts, so a steady loop makes them once."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.errors import choice, integer
from clbridge.frames.geometry import Geometry, tensor_to_frame
from clbridge.opencl.layout import DType, Layout, Shape
from clbridge.opencl.memory import constant
from clbridge.opencl.results import check_result
from clbridge.postprocess.operands import (
    FLOAT32,
    FLOATS,
    INT32,
    KINDS,
    check_input,
    check_layouts_apart,
    geometries,
)

INPUTS = ("boxes", "scores", "objectness", "classes", "keypoints", "columns")
_FORMATS = ("xyxy", "xywh", "cxcywh")  # As in boxes.cl.


@dataclass(frozen=True, eq=False)
class Rules:
    context: int
    inputs: tuple[Layout, ...]
    #: The shape and dtype of each field of the result.
    results: dict[str, tuple[Shape, DType]]
    box_format: int
    iou: float
    score: float
    limit: int
    #: The placements of boxes.cl, and whether there is one for each image.
    places: tuple[cl.Buffer, bool]


def rules(context: cl.Context, inputs: tuple[Layout | None, ...], *settings: Any) -> Rules:
    """``inputs`` follow ``INPUTS``. The ``settings`` are those that ``_rules`` names."""
    try:
        return _rules(context, inputs, *settings)
    except TypeError:  # Perhaps only the cache's, at an array or a list.
        return _rules.__wrapped__(context, inputs, *settings)


@functools.lru_cache(maxsize=256, typed=True)
def _rules(
    context: cl.Context, inputs: tuple[Any, ...], box_format: Any, normalized: bool, iou: Any,
    score: Any, limit: Any, geometry: Any,
) -> Rules:  # fmt: skip
    boxes, scores, objectness, classes, keypoints, columns = inputs
    check_input("boxes", boxes, ("B", "N", 4), FLOATS, context.int_ptr)
    batch, n, _ = boxes.shape

    def check(label: str, layout: Layout | None, *pattern: int | str) -> None:
        if layout is not None:
            pattern = pattern or (1,) * (len(layout.shape) == 3)
            dtypes = KINDS if label == "classes" else FLOATS
            check_input(label, layout, (batch, n, *pattern), dtypes, context.int_ptr)

    check("scores", scores, "C")
    check("objectness", objectness)
    check("classes", classes)
    check("keypoints", keypoints, "K", "D")
    check("columns", columns, "M")
    if classes is not None and scores.shape[2] != 1:
        raise ValueError(f"With classes=, scores must have one column, got {scores.shape}")
    if keypoints is not None and keypoints.shape[3] < 2:
        raise ValueError(f"keypoints needs x and y on its last axis, got {keypoints.shape}")
    if n * scores.shape[2] >= 2**31:
        raise ValueError(f"scores {scores.shape} has 2**31 or more for an image. Split it.")

    rows = batch, integer("limit", limit, 0, 2**30)
    results: dict[str, tuple[Shape, DType]] = {
        "boxes": ((*rows, 4), FLOAT32),
        "scores": (rows, FLOAT32),
        "classes": (rows, INT32),
        "indices": (rows, INT32),
        "count": (rows[:1], INT32),
    }
    for name, layout in (("keypoints", keypoints), ("columns", columns)):
        if layout is not None:
            results[name] = (*rows, *layout.shape[2:]), FLOAT32
    placed = geometries(geometry, batch)
    return Rules(
        context.int_ptr,
        tuple(filter(None, inputs)),
        results,
        _FORMATS.index(choice("box_format", box_format, _FORMATS)),
        1.0 if iou is None else _threshold("iou", iou, 0, 1),
        _threshold("score", score, -math.inf, math.inf),
        rows[1],
        (_places(context, placed, normalized), len(placed) > 1),
    )


@functools.lru_cache(maxsize=256)
def check_out(rules: Rules, out: tuple[Layout, ...]) -> None:
    for (name, wanted), layout in zip(rules.results.items(), out, strict=True):
        check_result(f"out.{name}", layout, *wanted, rules.context)
    check_layouts_apart(out, rules.inputs)


def _threshold(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return float(value)


@functools.lru_cache(maxsize=256)
def _places(context: cl.Context, placed: tuple[Geometry, ...], normalized: bool) -> cl.Buffer:
    """A ``placement`` of boxes.cl for each geometry, or one that changes nothing."""
    rows = [] if placed else [[1, 1, 0, 0, -math.inf, -math.inf, math.inf, math.inf, 0]]
    for geometry in placed:
        matrix, (x, y, width, height) = tensor_to_frame(geometry), geometry.roi
        linear = matrix[:, :2] * (geometry.tensor_size if normalized else 1)
        rows.append(
            [*linear.sum(axis=1), *matrix[:, 2], x, y, x + width, y + height, linear[0, 0] == 0]
        )
    return constant(context, np.array(rows, np.float32))
