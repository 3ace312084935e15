"""Finding a frame's planes in the caller's memory, and checking that they fit."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clbridge.frames.format import FrameFormat, Plane, pixels_of, planes_of
from clbridge.plans.layout import Layout, dense_strides, layout_of, overlaps
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef

_BYTE = np.dtype(np.uint8)


def by_part(label: str, frame: Any) -> dict[str, Any]:
    """Name a frame's operands. The frame is one piece of memory, or a tuple with one per plane."""
    if type(frame) not in (tuple, list):
        return {label: frame}
    if not frame:
        raise ValueError(f"{label} is empty. Pass the frame's memory, or each of its planes.")
    if any(part is None for part in frame):  # None would be taken for an omitted operand.
        raise TypeError(f"A part of {label} is None. Pass memory for each of the frame's planes.")
    return {f"part {index} of {label}": part for index, part in enumerate(frame)}


def slots_of(recorder: Recorder, label: str) -> list[str]:
    """The slots that ``by_part`` has filled."""
    parts = (f"part {index} of {label}" for index in itertools.count())
    return list(itertools.takewhile(recorder.operands.__contains__, parts)) or [label]


def locate(fmt: FrameFormat, parts: Sequence[TensorRef], label: str) -> list[TensorRef]:
    """Each plane as rows of bytes, top row first. ``parts`` is the frame, or each of its planes."""
    given = tuple(part.layout for part in parts)
    pixels = pixels_of(fmt)
    separate = len(given) > 1
    if len(given) not in (1, pixels.planes):
        raise ValueError(
            f"{label} has {len(given)} parts, but {fmt.name} has {pixels.planes} plane(s). "
            "For a batch, pass a list of formats too, one for each frame."
        )
    if separate and _look_like_frames(fmt, given):
        raise ValueError(
            f"Each part of {label} could hold a whole frame, so the parts do not look like planes. "
            "For a batch, pass a list of formats too. If they are planes, give the format one "
            "offset per plane, such as offsets=(0, 0)."
        )
    for layout in given:
        _check_dtype(fmt, layout, label)
    planes = []
    for index, plane in enumerate(planes_of(fmt, separate=separate)):
        layout = given[index if separate else 0]
        name = f"plane {index} of {label}" if pixels.planes > 1 else label
        if fmt.pitch is None and fmt.offsets is None and (separate or not index):
            _check_shape(fmt, plane, layout, name if separate else label, whole=not separate)
        if separate or pixels.planes == 1:
            plane = _with_strides(fmt, plane, layout, name)
        elif not _contiguous(layout):
            raise ValueError(
                f"{label} must be contiguous. Pass a copy() of it, or a tuple with one tensor per "
                "plane."
            )
        if _contiguous(layout) and plane.stop > layout.nbytes:
            raise ValueError(
                f"The frame does not fit its buffer: {name} needs {plane.stop} bytes "
                f"({plane.rows} rows of {plane.row_bytes}, pitch {plane.pitch}, from byte "
                f"{plane.offset}), but has only {layout.nbytes}. Check {fmt!r}."
            )
        start, pitch = layout.offset + plane.offset, plane.pitch
        if math.gcd(layout.storage.origin, start, pitch) % pixels.sample_bytes:
            raise ValueError(
                f"{name} is not aligned to its {pixels.sample_bytes}-byte samples. Its offset and "
                f"pitch must be multiples of {pixels.sample_bytes}."
            )
        if fmt.bottom_up:
            start, pitch = start + (plane.rows - 1) * pitch, -pitch
        shape = plane.rows, plane.row_bytes
        rows = layout_of(layout.storage, start, shape, (pitch, 1), _BYTE)
        planes.append(TensorRef(parts[index * separate].slot, rows))
    for (i, a), (j, b) in itertools.combinations(enumerate(planes), 2):
        if not separate and overlaps(a.layout, b.layout):
            raise ValueError(
                f"Plane {j} of {label} overlaps plane {i}. Check the offsets of {fmt!r}. The size "
                "of a plane is its pitch times its number of rows."
            )
    return planes


def _look_like_frames(fmt: FrameFormat, parts: tuple[Layout, ...]) -> bool:
    together = sorted(planes_of(fmt), key=lambda plane: plane.offset)
    one_after_another = all(a.stop <= b.offset for a, b in itertools.pairwise(together))
    sizes = {part.nbytes for part in parts}
    return one_after_another and len(sizes) == 1 and min(sizes) >= fmt.nbytes


def _check_shape(fmt: FrameFormat, plane: Plane, layout: Layout, name: str, *, whole: bool) -> None:
    """If the array has more than one axis, its rows must match the format's unpadded rows."""
    shape, size = [n for n in layout.shape if n != 1], layout.dtype.itemsize
    rows = [math.prod(shape[axis:]) * size for axis in range(1, len(shape))]
    if whole and pixels_of(fmt).planes > 1:
        fits = plane.row_bytes in (*rows, size) and layout.nbytes == fmt.nbytes
    else:
        # A list of pixels fits too. A one-row frame looks like that once axes of length 1 are
        # dropped.
        steps = [[component.step] for component in pixels_of(fmt).components]
        listed = rows in steps and layout.nbytes == plane.rows * plane.row_bytes
        fits = rows[:1] == [plane.row_bytes] or listed
    if rows and not fits:
        raise ValueError(
            f"{name} has shape {layout.shape}, but {fmt!r} has rows of {plane.row_bytes} bytes. "
            "Check that the format has the width before the height, and a pitch if the rows are "
            "padded. Use 'rgbp' for [3, H, W] and 'rgba' for [H, W, 4], and pass a batch as a list."
        )


def _contiguous(layout: Layout, first_axis: int = 0) -> bool:
    shape, strides = layout.shape[first_axis:], layout.strides[first_axis:]
    tight = dense_strides(shape, layout.dtype.itemsize)
    return all(n <= 1 or a == b for n, a, b in zip(shape, strides, tight, strict=True))


def _check_dtype(fmt: FrameFormat, layout: Layout, label: str) -> None:
    """Accept bytes, the format's sample type, or an integer type as wide as a whole pixel."""
    pixels, dtype = pixels_of(fmt), layout.dtype
    whole = dtype.kind in "iuV" and dtype.itemsize in (1, pixels.components[0].step)
    if dtype != pixels.sample and not whole:
        raise TypeError(
            f"{label} holds {dtype}, but {fmt.name} has {pixels.sample} samples. Use a pixel "
            "format that matches the data, or view the data as uint8."
        )


def _with_strides(fmt: FrameFormat, plane: Plane, layout: Layout, name: str) -> Plane:
    """Take the pitch from a strided array, which may be a view into a larger picture."""
    if _contiguous(layout):
        return plane
    rows_axis = 0
    while len(layout.shape) - rows_axis > 2 and layout.shape[rows_axis] == 1 != plane.rows:
        rows_axis += 1
    rows = layout.shape[rows_axis] if len(layout.shape) > 1 else 0
    shaped = rows == plane.rows and layout.nbytes == plane.rows * plane.row_bytes
    if not (shaped and _contiguous(layout, rows_axis + 1)):
        raise ValueError(
            f"{name} has shape {layout.shape} and strides {layout.strides}, which are not "
            f"{plane.rows} contiguous rows of {plane.row_bytes} bytes. Pass a copy() of it, which "
            "is contiguous."
        )
    if plane.offset or (fmt.pitch is not None and plane.pitch != layout.strides[rows_axis]):
        raise ValueError(
            f"{name} is a view with a pitch of {layout.strides[rows_axis]}, which contradicts "
            f"{fmt!r}. Leave pitch and offsets out of the format, so that the view's own are used."
        )
    return dataclasses.replace(plane, pitch=layout.strides[rows_axis])
