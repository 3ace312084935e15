"""Fitting a frame into a tensor, to the pixel as the libraries that train models do it."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from clbridge.frames.format import FrameFormat, roi_of
from clbridge.frames.geometry import ORIENTATIONS, Geometry

if TYPE_CHECKING:
    from clbridge.preprocess.spec import PreprocessSpec


def uncropped_size(spec: PreprocessSpec) -> tuple[int, int]:
    """The size that the picture must cover before the tensor is cut out of it."""
    return math.floor(spec.width / spec.crop_fraction), math.floor(spec.height / spec.crop_fraction)


@functools.lru_cache(maxsize=256)
def fit(spec: PreprocessSpec, fmt: FrameFormat) -> Geometry:
    roi, orientation = roi_of(fmt), fmt.orientation
    width, height = roi[:1:-1] if ORIENTATIONS[orientation][0] else roi[2:]
    size = _resized(spec, width, height)
    tensor = spec.width, spec.height
    if multiple := spec.pad_multiple:
        tensor = -(-size[0] // multiple) * multiple, -(-size[1] // multiple) * multiple
    left, top = (_position(spec, outer - inner) for outer, inner in zip(tensor, size, strict=True))
    return Geometry((fmt.width, fmt.height), tensor, roi, (left, top, *size), orientation)


def _resized(spec: PreprocessSpec, width: int, height: int) -> tuple[int, int]:
    cover_width, cover_height = uncropped_size(spec)
    if spec.fit == "stretch":
        return cover_width, cover_height
    if spec.fit == "letterbox":  # As Ultralytics.
        ratio = min(spec.width / width, spec.height / height)
        return max(round(width * ratio), 1), max(round(height * ratio), 1)
    if spec.width == spec.height:  # As torchvision, timm and Hugging Face: by the shorter side.
        short = min(width, height)
        return cover_width * width // short, cover_height * height // short
    ratio = min(width / cover_width, height / cover_height)  # As timm.
    return round(width / ratio), round(height / ratio)


def _position(spec: PreprocessSpec, spare: int) -> int:
    """Where the picture starts, if the tensor is ``spare`` pixels longer than it."""
    if spec.align == "top-left":
        return 0
    if spare >= 0:
        return spare // 2
    return -round(-spare / 2) if spec.align == "center" else -(-spare // 2)
