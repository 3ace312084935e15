"""What the kernels that make pictures share: their grid, and their view of a tensor."""

from __future__ import annotations

from clbridge.frames.geometry import ORIENTATIONS, Geometry
from clbridge.opencl import programs
from clbridge.opencl.layout import DType
from clbridge.opencl.tensor import Tensor
from clbridge.postprocess.operands import FLOAT32, permuted

FILES = ("lanes.cl", "gather.cl", "views.cl", "picture.cl")

_WINDOW = 8  # Floats, as in gather.cl.


def grid(
    kernel: programs.Kernel, cpu: bool, width: int, height: int, depth: int = 1
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For FOR_EACH_RUN in picture.cl."""
    if cpu:
        return (1, height, depth), (1, 1, 1)
    pixels, group = kernel.tiles(width, height)
    return (*pixels, depth), (*group, 1)


def as_stored(tensor: Tensor, geometry: Geometry | None) -> Tensor:
    """``[B, C, H, W]`` with its last two axes in the order of the frame's."""
    if geometry is None or not ORIENTATIONS[geometry.orientation][0]:
        return tensor
    return permuted(tensor, 0, 1, 3, 2)


def windows(dtype: DType, length: int, stride: int, span: int) -> int:
    """For read_columns in picture.cl, where 8 neighbouring lanes reach over ``span`` columns."""
    needed = -(-span // _WINDOW)
    plain = dtype == FLOAT32 and stride == 4
    return needed if plain and needed <= 2 and length >= needed * _WINDOW else 0
