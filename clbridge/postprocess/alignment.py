"""From landmarks or a quadrilateral to the matrices that ``Preprocessor.warps`` takes."""

from __future__ import annotations

import itertools
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pyopencl.array import Array

from clbridge.errors import choice
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.plans import cache
from clbridge.plans.commands import Constant
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import KINDS
from clbridge.postprocess.checks import FLOAT32, readable

_NOISE = 2.0**-21  # As in alignment.cl.


def alignment(
    points: Array, template: ArrayLike, *, kind: Literal["similarity", "perspective"] = "similarity"
) -> Tensor:
    """Find the matrix that maps each set of points onto a template, for ``Preprocessor.warps``.

    The kernel runs on the queue of ``points``, and the call does not block.

    Args:
        points: A tensor of shape ``[N, K, 2]`` or ``[B, N, K, 2]``, with N sets of K points in the
            frame's pixels. Any columns after x and y are ignored.
        template: Where the K points should land in the warped image, as a list or a NumPy array of
            shape ``[K, 2]``.
        kind: ``"similarity"`` finds the rotation, scale and shift with the least squared error.
            ``"perspective"`` maps four points exactly.

    Returns:
        A float32 tensor of shape ``[N, 3, 3]`` or ``[B, N, 3, 3]``, in new memory that the caller
        owns. A set of points that does not determine a matrix gives zeros, which
        ``Preprocessor.warps`` turns into padding.

    Raises:
        ValueError: The template does not determine a matrix, or does not have K points.

    Example:
        >>> plate = [(0, 0), (93, 0), (93, 23), (0, 23)]
        >>> matrices = cb.alignment(found.keypoints[:, :, :4], plate, kind="perspective")
    """
    queue = queue_of(points, "points")
    options = choice("kind", kind, ("similarity", "perspective")), _as_bytes(template)
    return execute("alignment", queue, {"points": points}, None, _plan, *options)["out"]


def _as_bytes(template: ArrayLike) -> bytes:
    """The template as float64, in a form that can be part of a plan's key."""
    if isinstance(template, Array):
        raise TypeError(
            "template must be on the host. Pass a list or a NumPy array, such as template.get()."
        )
    try:
        values = np.asarray(template, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"template must be a list or an array of (x, y): {error}") from error
    if values.ndim != 2 or values.shape[1] != 2:
        raise ValueError(f"template must have shape [K, 2], got {list(values.shape)}")
    return values.tobytes()


def _plan(recorder: Recorder, kind: str, template: bytes) -> None:
    points = readable(recorder, "points", None, KINDS)
    shape = points.shape
    if len(shape) not in (3, 4) or shape[-1] < 2:
        raise ValueError(
            f"points must have shape [N, K, 2] or [B, N, K, 2], got {list(shape)}. "
            "For a single set, pass points[None]."
        )
    if shape[-2] != (length := len(_points(template))):
        raise ValueError(
            f"points has shape {list(shape)}, so each set has {shape[-2]} points, but template has "
            f"{length}. Give the template one (x, y) per point, or slice the points."
        )
    table = _table(kind, template)
    out = recorder.result("out", (*shape[:-2], 3, 3), FLOAT32)
    if len(shape) == 3:
        points = points.view((1, *shape), (0, *points.strides))
    images, sets = points.shape[:2]
    arguments: dict[str, Any] = {"size": length} if kind == "similarity" else {}
    kernel = recorder.program("postprocess/alignment.cl", {"LANES": 1})[kind]
    recorder.launch(
        kernel,
        (images * sets,),
        (recorder.profile.group_limit,),
        points=points,
        sets=sets,
        total=images * sets,
        table=table,
        out=out,
        **arguments,
    )


def _points(template: bytes) -> NDArray[np.float64]:
    return np.frombuffer(template, np.float64).reshape(-1, 2)


@cache.shared
def _table(kind: str, template: bytes) -> Constant:
    """Pack the template in the form that the ``kind`` kernel of alignment.cl reads."""
    points = _points(template)
    if not (np.abs(points) < 2**24).all():
        raise ValueError(
            f"template must hold finite pixel coordinates below 2**24, got {points.tolist()}"
        )
    table = _centred(points) if kind == "similarity" else _projective_basis(points)
    return Constant(np.ascontiguousarray(table, np.float32))


def _centred(points: NDArray[np.float64]) -> NDArray[np.float64]:
    if len(np.unique(points, axis=0)) < 2:
        raise ValueError(
            f"A similarity needs a template of two or more different points, got {points.tolist()}"
        )
    mean = points.mean(axis=0)
    return np.vstack([mean, points - mean])


def _projective_basis(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """The first three points, homogeneous, and each scaled so that they add up to the fourth."""
    if len(points) != 4:
        raise ValueError(
            f"kind='perspective' needs exactly four points, but template has {len(points)}. Select "
            "four corners, or use kind='similarity'."
        )
    corners = np.column_stack([points, np.ones(4)])
    areas = np.linalg.det(np.array(list(itertools.combinations(corners, 3))))
    if np.abs(areas).min() <= _NOISE * np.ptp(points, axis=0).max() ** 2:
        raise ValueError(
            f"Three points of template {points.tolist()} lie on one line, so they define no "
            "perspective transform. Give the four corners of a quadrilateral."
        )
    basis: NDArray[np.float64] = corners[:3] * np.linalg.solve(corners[:3].T, corners[3])[:, None]
    return basis
