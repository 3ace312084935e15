"""One frame on its way through a pipeline."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.frames.format import FrameFormat
from clbridge.frames.geometry import Geometry, visible
from clbridge.frames.tensor_format import normalisation
from clbridge.opencl.tensor import Tensor
from clbridge.preprocess.spec import PreprocessSpec

Outputs: TypeAlias = dict[str, Tensor]

#: The checks look at this many values along each side of a picture, or up to twice as many.
_SAMPLES = 64
#: A frame is blank if none of its channels varies by more levels than this.
_NOISE = 16


@dataclass
class Frame:
    """Without a ``source``, ``x`` is given as it is. Only some tasks then need the other fields."""

    source: Any
    fmt: FrameFormat
    spec: PreprocessSpec
    #: Where the results are to lie.
    geometry: Geometry
    #: The model's input, and the frame's fourth channel. The pipeline fills these in.
    x: Any = None
    alpha: Tensor | None = None
    #: The pixel format of a picture that is made from this frame, if not the pipeline's.
    output_format: str | None = None
    #: The whole format of that picture, once it is made.
    result_format: FrameFormat | None = None

    def levels(self) -> NDArray[np.float32]:
        """A sample of the model's input without its padding, on 0..255. The call blocks."""
        left, top, width, height = visible(self.geometry)
        shown = self.as_nchw(self.x)[:, :, top : top + height, left : left + width]
        gain, bias = (np.reshape(n, (-1, 1, 1)) for n in normalisation(self.spec))
        return np.asarray((sample(shown) - bias) / gain, np.float32)

    @functools.cached_property
    def is_blank(self) -> bool:
        """Whether it shows nothing, as when a video starts, and so can settle no guess."""
        return self.source is not None and bool(np.ptp(self.levels(), axis=(2, 3)).max() < _NOISE)

    def as_nchw(self, x: Any, channels: Sequence[int] = ()) -> Any:
        """View an output as NCHW, preferably with one of these numbers of ``channels``.

        Its layout need not be the input's, but its proportions are.
        """
        x = x[(None,) * (4 - x.ndim)] if x.ndim in (2, 3) else x
        width, height = self.geometry.tensor_size
        orders = [(0, 1, 2, 3), (0, 3, 1, 2)][:: 1 if self.spec.layout == "nchw" else -1]

        def misfit(order: tuple[int, ...]) -> tuple[bool, float]:
            _, depth, rows, columns = (x.shape[axis] for axis in order)
            return depth not in channels, abs(math.log(rows * width / (columns * height)))

        return x.transpose(min(orders, key=misfit)) if x.ndim == 4 and x.size else x


def sample(x: Any) -> NDArray[np.float32]:
    """Read some values of an NCHW tensor, evenly spread."""
    rows, columns = (max(length // _SAMPLES, 1) for length in x.shape[2:])
    return np.asarray(x[:, :, ::rows, ::columns].get(), np.float32)
