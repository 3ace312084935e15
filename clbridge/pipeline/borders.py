"""Finding the border that a model trims from a picture."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from clbridge.frames.format import FrameFormat
from clbridge.frames.tensor_format import tensor_shape
from clbridge.frames.tiles import trimmings
from clbridge.opencl.wrapping import from_dlpack
from clbridge.preprocess.preprocessor import Preprocessor
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.session import Session, queue_of

_SHIFT = 4


def likely_border(session: Session, spec: PreprocessSpec) -> int:
    """Find how many pixels the model trims from each side.

    Sizes alone do not tell: 64 pixels become 192 at three times the size, and at four times less 8
    a side. But when a picture is shifted, its result moves by the scale times as much.
    """
    if len(session.outputs) != 1:
        return 0
    queue, tile = queue_of(session), (spec.width, spec.height)
    blocks = np.random.default_rng(0).integers(
        0, 256, (tile[1] // 4 + 1, tile[0] // 4 + 2, 3), "u1"
    )
    picture = blocks.repeat(4, 0).repeat(4, 1)
    source, declared = from_dlpack(queue, picture), (session.inputs[0].shape or (1,))[0]
    batch = declared if isinstance(declared, int) else 1

    def result(left: int) -> NDArray[np.float32]:
        fmt = FrameFormat("rgb", picture.shape[1], picture.shape[0], roi=(left, 0, *tile))
        x = session.empty(session.inputs[0].name, tensor_shape(spec, batch, tile))
        Preprocessor(queue, spec)([source] * batch, [fmt], out=x)
        (y,) = session.run(x).values()
        planes = np.atleast_3d((y[0] if y.ndim == 4 else y).get().astype(np.float32))
        return np.moveaxis(planes, 2, 0) if planes.shape[2] < planes.shape[0] else planes

    first, second = result(0), result(_SHIFT)
    height, width = first.shape[-2:]
    moves = {border: _SHIFT * scale for scale, border in trimmings(tile, (width, height))}
    if width * tile[1] == height * tile[0] and _SHIFT * width % tile[0] == 0:
        moves[0] = _SHIFT * width // tile[0]
    errors = {
        border: np.abs(first[..., moved:] - second[..., :-moved]).mean()
        for border, moved in moves.items()
        if moved < width // 2
    }
    if width * tile[1] == height * tile[0] and tile[0] % width == 0 and 0 not in errors:
        return 0  # It shrinks by a whole factor that is too large for this test.
    # The least border stands, unless another fits clearly better.
    least = min(errors, default=0)
    return min(errors, key=lambda border: errors[border] * (1 + (border != least)), default=0)
