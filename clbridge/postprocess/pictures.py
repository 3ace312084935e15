"""What the kernels that make pictures share: their view of a tensor."""

from __future__ import annotations

from clbridge.frames.geometry import ORIENTATIONS, Geometry
from clbridge.integers import ceil_div
from clbridge.plans.layout import DType
from clbridge.plans.references import TensorRef
from clbridge.postprocess.checks import FLOAT32

_WINDOW = 8  # Floats, as in gather.cl.


def as_stored(tensor: TensorRef, geometry: Geometry | None) -> TensorRef:
    """``[B, C, H, W]`` with its last two axes in the order of the frame's."""
    if geometry is None or not ORIENTATIONS[geometry.orientation][0]:
        return tensor
    return tensor.transpose(0, 1, 3, 2)


def windows(dtype: DType, length: int, stride: int, span: int) -> int:
    """How many vector loads read_columns in picture.cl needs, or 0 if it cannot use them.

    ``span`` is the number of columns that 8 neighbouring lanes read.
    """
    needed = ceil_div(span, _WINDOW)
    plain = dtype == FLOAT32 and stride == 4
    return needed if plain and needed <= 2 and length >= needed * _WINDOW else 0
