"""Packing a plan into the buffer that kernels/plan.cl reads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from clbridge.frames.format import FrameFormat
from clbridge.frames.geometry import visible
from clbridge.frames.taps import Taps, as_words, pack_taps
from clbridge.opencl.programs import round_up
from clbridge.preprocess.plan import Plan, Tone

LANES = 16
_HEADER_WORDS = 48  # The structure's 33, rounded up so that the tables are aligned.


def padded(taps: Taps) -> Taps:
    """With the last result repeated up to a whole number of vectors."""
    index = np.minimum(np.arange(round_up(len(taps.start), LANES)), len(taps.start) - 1)
    return Taps(taps.start[index], taps.weights[index])


def pack(plan: Plan, fmt: FrameFormat) -> NDArray[np.int32]:
    axes, tables = pack_taps([padded(plan.x), padded(plan.y)], _HEADER_WORDS)
    sizes = [fmt.width, *plan.geometry.tensor_size, plan.transposed, *visible(plan.geometry)]
    return np.concatenate([header(sizes, plan.tone, axes), *tables])


def header(sizes: list[int], tone: Tone, axes: list[int]) -> NDArray[np.int32]:
    m = tone.to_rgb
    decode = [m[0, 0], m[0, 2], m[0, 3], m[1, 1], m[1, 2], m[1, 3], m[2, 1], m[2, 3]]
    encode = [np.broadcast_to(values, 3) for values in (tone.gain, tone.bias, tone.pad)]
    words = np.concatenate([sizes, as_words(np.concatenate([decode, *encode])), axes])
    return np.pad(words, (0, _HEADER_WORDS - len(words))).astype(np.int32)
