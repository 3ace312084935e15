"""Checking the arguments that the post-processing calls have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from clbridge.frames.geometry import Geometry
from clbridge.plans.layout import DType
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import KINDS, TensorRef

FLOAT32, FLOAT16, INT32 = KINDS
FLOATS = FLOAT32, FLOAT16

#: One geometry for all images, or one for each.
Geometries: TypeAlias = Geometry | Sequence[Geometry] | None
#: For each axis, the length that it must have, or a letter if any length is allowed.
Pattern: TypeAlias = tuple[int | str, ...]


def readable(
    recorder: Recorder, slot: str, pattern: Pattern | None, dtypes: tuple[DType, ...] = FLOATS
) -> TensorRef:
    """An input that has one of ``dtypes``, and a shape that fits ``pattern``."""
    x = recorder.input(slot)
    if x.dtype not in dtypes:
        raise TypeError(
            f"{slot} must be {' or '.join(map(str, dtypes))}, got {x.dtype}. Convert it with "
            "astype(). If it is a plain buffer, give it a dtype with clbridge.wrap."
        )
    if pattern is not None and (
        len(pattern) != len(x.shape)
        or any(isinstance(p, int) and p != n for p, n in zip(pattern, x.shape, strict=True))
    ):
        raise ValueError(
            f"{slot} must have shape [{', '.join(map(str, pattern))}], got {list(x.shape)}. You "
            "can slice it, transpose it, or add an axis with None, all without a copy."
        )
    if max(x.shape, default=0) >= 2**31 - 1024:
        raise ValueError(f"{slot} has shape {list(x.shape)}, but an axis must be below 2**31")
    return x


def hashable_geometry(geometry: Geometries) -> Geometry | tuple[Geometry, ...] | None:
    if geometry is None or isinstance(geometry, Geometry):
        return geometry
    if not isinstance(geometry, list | tuple) or not all(isinstance(g, Geometry) for g in geometry):
        raise TypeError(
            "geometry must be the result of spec.geometry(fmt), or a list with one such result per "
            "image"
        )
    return tuple(geometry)


def geometries(geometry: Geometries, batch: int) -> tuple[Geometry, ...]:
    """Return the geometries as a tuple, which is empty, has one for all images, or has one each."""
    if geometry is None or isinstance(geometry, Geometry):
        return () if geometry is None else (geometry,)
    if len(geometry) != batch:
        raise ValueError(
            f"geometry has {len(geometry)} items, but the batch has {batch} images. Pass one "
            "geometry per image, or a single one without a list."
        )
    return tuple(geometry)
