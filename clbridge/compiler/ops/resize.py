"""Resizing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.builder import Builder, computed
from clbridge.compiler.expressions import FLOAT32, INT32
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import (
    Resample,
)
from clbridge.compiler.ops.elementwise import clip
from clbridge.compiler.ops.indexing import take
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, constant
from clbridge.frames import taps
from clbridge.symbolic import opaque

_TIE = 1e-6  # As in ONNX Runtime, a fraction this close to 0.5 counts as a tie.
_NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Resize", "Upsample")
def resize(g: Builder, node: OnnxNode, x: View, *inputs: View | None) -> View:
    old = node.op_type == "Upsample" or node.opset < 11
    roi, scales, sizes = (None, *inputs, None, None)[:3] if old else (*inputs, None, None)[:3]
    axes = [x.axis(axis) for axis in node.get("axes", range(x.rank))]
    mode = node.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    wanted = g.lengths(sizes) if sizes and sizes.size else None
    given = None if wanted else g.value(scales) if scales else node.get("scales")
    outputs, factors = _scaling(node, [x.shape[axis] for axis in axes], wanted, given)
    regions: Any = [(0.0, 1.0)] * len(axes)
    if mode == "tf_crop_and_resize" and roi:
        regions = g.value(roi).astype(FLOAT32).reshape(2, -1).T
    shape = list(x.shape)
    for axis, n in zip(axes, outputs, strict=True):
        shape[axis] = n
    g.check_size(tuple(shape), x.dtype)
    if 0 in shape:
        return g.new(tuple(shape), x.dtype)
    if tuple(shape) == x.shape and mode != "tf_crop_and_resize":
        return x  # As in ONNX Runtime, even if a scale is a little over 1.

    y, outside, repeats = x, [], [1] * x.rank
    # The innermost axis is the slowest to resize, so do it before enlarging the other axes.
    for axis, n, factor, region in sorted(
        zip(axes, outputs, factors, regions, strict=True), key=lambda a: -a[0]
    ):
        length = x.shape[axis]
        if n == length and factor == 1 and tuple(region) == (0, 1):
            continue
        places, weights, beyond = _sampling(node, mode, old, length, n, factor, *region)
        if beyond:
            outside.append(beyond.repeat(1, *[1] * (x.rank - 1 - axis)))
        if not places:
            repeats[axis] = int(factor)
        else:
            y = _resample(g, y, axis, places, weights) if weights else take(g, y, places, axis)
    if max(repeats, default=1) > 1:
        out = target = g.like(tuple(shape), y.dtype, y)
        for axis in reversed(range(x.rank)):
            target, y = target.split(axis, y.shape[axis], repeats[axis]), y.repeat(axis + 1, 1)
        g.assign(target, y)
        y = out
    if y.dtype.kind == "f" and x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        y = clip(g, g.map("rint", y) if node.get("antialias") else y, limits.min, limits.max)
    for mask in outside:
        y = g.map("where", mask, node.get("extrapolation_value", 0.0), y)
    return g.cast(y, x.dtype)


@opaque
def _scaling(
    node: OnnxNode, given: list[int], sizes: list[int] | None, scales: Any
) -> tuple[list[int], list[float]]:
    """Each axis's new length, and its factor.

    They are in float32, as in ONNX Runtime, since rounding decides which pixel is the nearest.
    """
    lengths = np.array(given, FLOAT32)
    if not sizes:
        factors = np.asarray(scales, FLOAT32)
        if not (factors > 0).all():
            raise ValueError(f"its scales must be positive, but are {factors.tolist()}")
        return [int(n) for n in factors * lengths], factors.tolist()
    factors = np.array(sizes, FLOAT32) / np.maximum(lengths, 1)
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        factors[:] = factors.min() if policy == "not_larger" else factors.max()
        sizes = [math.floor(n + 0.5) for n in factors * lengths]
    return sizes, factors.tolist()


@opaque
def _sampling(
    node: OnnxNode, mode: str, old: bool, length: int, n: int, factor: float, *region: Any
) -> tuple[View | None, View | None, View | None]:
    """For each output along an axis: the places that it reads, their weights, and if it is outside.

    Nearest neighbours have no weights, and no places either if each input is only repeated.
    """
    centres = _centres(mode, length, n, np.float32(factor), *region)
    beyond = None
    if mode == "tf_crop_and_resize":
        beyond = constant((centres < 0) | (centres > length - 1))
    if node.get("mode", "nearest") != "nearest":
        places, weights = _filter(node, centres, length, factor)
        return constant(places, INT32), constant(weights), beyond
    legacy = "ceil" if factor < 1 else "floor"
    rounding = legacy if old else node.get("nearest_mode", "round_prefer_floor")
    places = np.clip(_NEAREST[rounding](centres), 0, length - 1).astype(INT32)
    repeated = factor % 1 == 0 and n == length * factor and (places == np.arange(n) // factor).all()
    return None if repeated else constant(places), None, beyond


def _centres(mode: str, length: int, n: int, factor: Any, start: Any, end: Any) -> Any:
    """Where each output lies in the input."""
    at, half, last = np.arange(n, dtype=FLOAT32), np.float32(0.5), np.float32(length - 1)
    if mode == "asymmetric":
        return at / factor
    if mode == "align_corners":
        return at * last / np.float32(max(n - 1, 1))
    if mode == "tf_crop_and_resize":
        share = (
            at * (end - start) * last / np.float32(n - 1)
            if n > 1
            else at + half * (end - start) * last
        )
        return start * last + share
    if mode == "tf_half_pixel_for_nn":
        return (at + half) / factor
    shift = {
        "half_pixel": 0,
        "pytorch_half_pixel": 0,
        "half_pixel_symmetric": length * half * (1 - np.float32(n) / (factor * length)),
    }[mode]
    return at if n == 1 and mode == "pytorch_half_pixel" else shift + (at + half) / factor - half


def _filter(node: OnnxNode, centres: NDArray[Any], length: int, factor: float) -> tuple[Any, Any]:
    """For each output, the places that it reads and their weights."""
    cubic = {"linear": False, "bilinear": False, "cubic": True}[node.get("mode")]
    narrowing = min(factor, 1) if node.get("antialias") else 1
    reach = math.ceil((1 + cubic) / narrowing)
    places = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(places - centres[:, None]) * narrowing
    weights = (
        taps.cubic(distance, node.get("cubic_coeff_a", -0.75))
        if cubic
        else np.maximum(1 - distance, 0)
    )
    if node.get("exclude_outside"):
        weights *= (places >= 0) & (places < length)
    total = weights.sum(axis=1, keepdims=True)
    return np.clip(places, 0, length - 1), weights / np.where(total, total, 1)


def _resample(g: Builder, x: View, axis: int, places: View, weights: View) -> View:
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT32
    x, (n, count) = g.stored(x), places.shape
    source = x.pick(axis, 0).repeat(axis, n)
    out = g.like(source.shape, dtype, x)
    strides = [count if a == axis else 0 for a in range(x.rank)]
    tables = places, g.derive(np.ndarray.astype, weights, computed(dtype))
    columns, factors = (table.strided(out.shape, strides) for table in tables)
    g.add(Resample(out, source, columns, factors, count, x.strides[axis]))
    return out
