"""Checking a tiler's options, and fitting its grid of tiles to the shape of the model's output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from clbridge.errors import choice, integer
from clbridge.frames.records import finite
from clbridge.frames.tiles import TileAxis, trimmings
from clbridge.plans.layout import DType, Shape
from clbridge.postprocess.stitch import BLENDABLE, Channels
from clbridge.preprocess.spec import PreprocessSpec

_OVERLAP = 16
_MAX_DENOMINATOR = 256
CHANNELS_LAST = "If the model takes its channels last, add a Transpose to its input."


class TileGrid(NamedTuple):
    """The axes are in array order."""

    #: Where the model's output has its channels.
    channels: Channels
    axes: tuple[TileAxis, ...]
    #: How far a blend extends past a seam, along each axis.
    reach: Shape

    def over(self, lengths: Sequence[int]) -> list[TileAxis]:
        return [axis._replace(length=n) for axis, n in zip(self.axes, lengths, strict=True)]


class TileOptions:
    """``tile`` is a spec for frames, whose options are single numbers, or a shape for tensors."""

    def __init__(
        self,
        tile: PreprocessSpec | Shape,
        *,
        overlap: Any = None,
        scale: Any = None,
        border: Any = 0,
        blend: str = "crop",
    ) -> None:
        self._frames = isinstance(tile, PreprocessSpec)
        #: Where the tiles and the stitched result have their channels.
        self.channels: Channels = "first"
        if isinstance(tile, PreprocessSpec):
            self.channels = "first" if tile.layout == "nchw" else "last"
            tile = tile.height, tile.width
        self.tile = tile
        self._border = tuple(integer("border", n, 0) for n in self._per_axis("border", border))
        if overlap is None and self._frames:
            overlap = _OVERLAP
        elif overlap is None:
            overlap = np.maximum(np.minimum(np.array(tile) // 4, _OVERLAP), self._border)
        self._overlap = tuple(integer("overlap", n, 0) for n in self._per_axis("overlap", overlap))
        self._feather = choice("blend", blend, ("crop", "feather")) == "feather"
        self._scale = (
            None if scale is None else tuple(map(_fraction, self._per_axis("scale", scale)))
        )
        if np.less(self._overlap, self._border).any():
            raise ValueError(
                "overlap includes the border that the model trims, so it must be at least "
                f"{_option(self._border)}; got {_option(self._overlap)}"
            )
        most = [(side - 1) // 2 for side in tile]
        if np.greater(self._overlap, most).any():
            raise ValueError(
                f"overlap={_option(self._overlap)} on each side leaves nothing of a "
                f"{self._size(tile)} tile. Pass at most "
                f"{min(most) if self._frames else _option(most)}, or use larger tiles."
            )

    def _per_axis(self, name: str, value: Any) -> Sequence[Any]:
        if self._frames or isinstance(value, str) or not np.iterable(value):
            return [value] * len(self.tile)
        if len(values := list(value)) != len(self.tile):
            raise ValueError(
                f"{name} must be one number, or one for each axis of the {self._size(self.tile)} "
                f"tile; got {value!r}"
            )
        return values

    def _size(self, sides: Sequence[int]) -> str:
        return "x".join(map(str, sides[::-1] if self._frames else sides))

    def grid(self, shape: Shape, dtype: DType) -> TileGrid:
        """The grid for a model that gives this output for a batch of tiles."""
        channels, scale = self._read_output(shape)
        options = zip(self.tile, self._overlap, self._border, scale, strict=True)
        axes = tuple(TileAxis(0, *row) for row in options)
        if any(axis.step % axis.scale.denominator for axis in axes):
            raise ValueError(
                f"With a scale of {_option(scale)}, the tile's size minus twice the overlap must "
                f"be a multiple of {_option([n.denominator for n in scale])}, but it is "
                f"{self._size([axis.step for axis in axes])}. Change overlap or the tile's size."
            )
        reach = tuple(axis.reach if self._feather else 0 for axis in axes)
        if self._feather and not any(reach):
            raise ValueError(
                "blend='feather' needs the results of neighbouring tiles to overlap, but with "
                f"overlap={_option(self._overlap)} and border={_option(self._border)} they do "
                "not. Pass a larger overlap."
            )
        if self._feather and dtype not in BLENDABLE:
            raise TypeError(
                "blend='feather' works only on float32, float16 or uint8, but the model's output "
                f"is {dtype}. Pass blend='crop'."
            )
        return TileGrid(channels, axes, reach)

    def _sizes(self, shape: Shape) -> dict[Channels, Shape]:
        """The output's sides for each place of its channels, with the tiles' own place first."""
        if len(shape) == len(self.tile) + 1:
            return {"none": shape[1:]}
        sides: dict[Channels, Shape] = {"first": shape[2:], "last": shape[1:-1]}
        # Along one axis, a number of channels would pass for a length that was scaled down.
        return {self.channels: sides[self.channels]} | (sides if len(self.tile) > 1 else {})

    def _read_output(self, shape: Shape) -> tuple[Channels, tuple[Fraction, ...]]:
        """Find where the output has its channels, and the model's scale along each axis."""
        inner = [side - 2 * n for side, n in zip(self.tile, self._border, strict=True)]
        sizes, fitting = self._sizes(shape), []
        for channels, size in sizes.items():
            scale = tuple(map(Fraction, size, inner))
            # A scale is usually n or 1/n. Any other ratio more likely means that border is missing.
            usual = all(1 in (n.numerator, n.denominator) for n in scale)
            may_differ = not self._frames and (channels != "last" or self._scale)
            if (scale == self._scale if self._scale else usual) and (
                may_differ or len(set(scale)) == 1
            ):
                fitting.append((channels, scale))
        if fitting:
            return min(fitting, key=lambda found: len(set(found[1])) > 1)
        size = max(sizes.values(), key=min)
        wanted = f"scale={_option(self._scale)}" if self._scale else "any whole scale"
        raise ValueError(
            f"The model turns a {self._size(self.tile)} tile into {self._size(size)}, which does "
            f"not fit border={_option(self._border)} with {wanted}. {self._cure(size)}"
        )

    def _cure(self, size: Shape) -> str:
        for scale, border in trimmings(self.tile, size):
            return f"That fits {scale=} and {border=}."
        cure = "Pass the scale, and the border that the model trims from each side."
        if self._frames:
            return cure
        axes = (next(trimmings((a,), (b,)), (0, 0)) for a, b in zip(self.tile, size, strict=True))
        scales, borders = zip(*axes, strict=True)
        if all(scales) and any(borders):
            return f"That fits scale={_option(scales)} and border={_option(borders)}."
        return f"{cure} {CHANNELS_LAST}"


def _option(values: Sequence[object]) -> str:
    """A number for each axis, as a user would write it."""
    return str(values[0]) if len(set(values)) == 1 else f"({', '.join(map(str, values))})"


def _fraction(scale: float) -> Fraction:
    found = Fraction(finite("scale", scale)).limit_denominator(_MAX_DENOMINATOR)
    if found <= 0 or not math.isclose(found, scale, rel_tol=1e-6):
        raise ValueError(f"scale must be a positive ratio, such as 2, 1.5 or 1 / 8; got {scale}")
    return found
