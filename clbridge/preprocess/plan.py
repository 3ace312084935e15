"""A spec and a frame format, resolved into plain numbers that any back end can follow.

The steps, in order: samples become RGB by ``to_rgb``, and are clamped to 0..255; that is
resampled, and clamped again; then each output channel is ``mix @ rgb * gain + bias``. Nothing is
rounded before the end. Float samples keep their own scale until ``gain``.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from clbridge.frames import colour
from clbridge.frames.format import FrameFormat, pixels_of
from clbridge.frames.geometry import ORIENTATIONS, Geometry, visible
from clbridge.frames.taps import Floats, Taps, taps
from clbridge.frames.tensor_format import TensorFormat, normalisation


@dataclass(frozen=True)
class ColourTransform:
    to_rgb: Floats
    mix: Floats
    gain: Floats
    bias: Floats
    #: The final value of the padding, for each output channel.
    pad: Floats


@dataclass(frozen=True)
class ResizePlan:
    geometry: Geometry
    colours: ColourTransform
    #: Taps along the frame's stored rows and columns, for the visible part of the content.
    x: Taps
    y: Taps
    #: Whether the results of ``x`` run down the tensor, and those of ``y`` across it.
    transposed: bool


def colour_transform(spec: TensorFormat, fmt: FrameFormat) -> ColourTransform:
    gain, bias = normalisation(spec)
    mix = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": colour.GRAY[None]}[spec.channels]
    pad = np.multiply(spec.pad, gain) + bias
    to_rgb = colour.to_rgb(fmt)
    if pixels_of(fmt).floating:  # Floats are not clamped, and on 0..255 they could overflow.
        to_rgb, gain = np.eye(3, 4), gain * to_rgb[0, 0]
    return ColourTransform(to_rgb, mix, gain, bias, pad)


def resize_plan(spec: TensorFormat, fmt: FrameFormat) -> ResizePlan:
    geometry = spec.geometry(fmt)
    transposed, *backwards = ORIENTATIONS[geometry.orientation]
    sources = geometry.roi[2:]
    targets = [geometry.content[2 + (axis ^ transposed)] for axis in (0, 1)]
    enlarging = any(target > source for source, target in zip(sources, targets, strict=True))

    def along(axis: int) -> Taps:
        first, length = visible(geometry)[axis ^ transposed :: 2]
        first -= geometry.content[axis ^ transposed]
        found = taps(
            sources[axis],
            targets[axis],
            range(first, first + length),
            spec.interpolation,
            antialias=spec.antialias,
            enlarging=enlarging,
        )
        return (found.mirrored(sources[axis]) if backwards[axis] else found).moved(
            geometry.roi[axis]
        )

    return ResizePlan(geometry, colour_transform(spec, fmt), along(0), along(1), transposed)
