"""Which axes of a model's input are its channels, and which are space."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from clbridge.model.signature import TensorInfo


class ModelInput(NamedTuple):
    """An input of a batch, channels and one to three axes. None stands for a free length."""

    info: TensorInfo
    batch: int | None
    channels: int | None
    lengths: tuple[int | None, ...]
    channels_last: bool

    @staticmethod
    def of(info: TensorInfo, layout: str | None) -> ModelInput | None:
        if info.shape is None or not 3 <= len(info.shape) <= 5:
            return None
        last = layout == "nhwc" if layout else _has_channels_last(info.shape)
        batch, *rest = (length if isinstance(length, int) else None for length in info.shape)
        channels = rest.pop(-1 if last else 0)
        return ModelInput(info, batch, channels, tuple(rest), last)

    @property
    def space(self) -> str:
        """The letters of the axes that the model sees at once."""
        return "ZYX"[-len(self.lengths) :]

    @property
    def axes(self) -> str:
        """The letters of all its axes but the batch."""
        return f"{self.space}C" if self.channels_last else f"C{self.space}"

    @property
    def takes_pictures(self) -> bool:
        return self.space == "YX" and self.channels in (1, 3, None)

    def is_like(self, output: tuple[Any, ...]) -> bool:
        """Whether an output's shape has as many axes, or lacks only that of the channels."""
        shape = self.info.shape or ()
        space = shape[1:-1] if self.channels_last else shape[2:]
        return len(output) == len(shape) or (output[1:] == space and None not in space)


def _has_channels_last(shape: tuple[Any, ...]) -> bool:
    first, last = shape[1], shape[-1]
    if first in (1, 3) or last in (1, 3):
        return first not in (1, 3)
    if re.search("^c$|chan", str(last), re.IGNORECASE):
        return True
    others = (length for length in shape[1:-1] if isinstance(length, int))
    return isinstance(last, int) and last < min(others, default=math.inf)
