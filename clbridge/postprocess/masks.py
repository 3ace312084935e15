"""Class maps, binary masks and instance masks, at the size of the frame."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from pyopencl.array import Array

from clbridge.frames.geometry import ORIENTATIONS, Geometry, tensor_to_frame, visible
from clbridge.frames.records import finite
from clbridge.integers import ceil_div
from clbridge.opencl import queues
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source
from clbridge.plans.layout import DType, Shape
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ABSENT, TensorRef
from clbridge.plans.strided import row_grid
from clbridge.postprocess import pictures
from clbridge.postprocess.checks import (
    FLOAT32,
    INT32,
    Geometries,
    geometries,
    hashable_geometry,
    readable,
)

_BOOL, _BYTE = np.dtype(bool), np.dtype(np.uint8)


def class_map(
    logits: Array,
    *,
    geometry: Geometries = None,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Find the class with the highest logit at each pixel, for semantic segmentation.

    Ties go to the lower class, and NaN never wins. The call does not block.

    Args:
        logits: A float32 or float16 tensor of shape ``[B, C, H, W]``, or ``[B, C, D, H, W]`` for
            volumes.
        geometry: The result of ``spec.geometry(fmt)``, or a list with one per image. If it is
            given, the logits are resized linearly to the frame, and any letterbox is removed.
            Pixels that the model did not see are 0. Volumes are never resized.
        out: A contiguous tensor or a buffer for the result.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        A tensor of shape ``[B, H, W]`` or ``[B, D, H, W]``, with the frame's size if ``geometry``
        is given. It is uint8, or int32 for more than 256 classes. Without ``out``, it is in new
        memory, which the caller owns.

    Example:
        >>> labels = cb.class_map(logits, geometry=spec.geometry(fmt))
    """
    queue = queue_of(logits, "logits")
    options = hashable_geometry(geometry), queues.info_of(queue).cpu_shaped(kernels)
    operands = {"logits": logits, "out": out}
    return execute("class_map", queue, operands, wait_for, plan_class_map, *options)["out"]


def plan_class_map(recorder: Recorder, geometry: Geometries, cpu: bool) -> None:
    axes = "BCDHW" if len(recorder.input("logits").shape) > 4 else "BCHW"
    logits = readable(recorder, "logits", tuple(axes))
    masks, wide = _Masks(recorder, logits, geometry, cpu), logits.shape[1] > 256
    if not logits.shape[1]:
        raise ValueError(f"logits {logits.shape} has no classes")
    masks.launch("class_map", logits, logits.shape[2:-2], INT32 if wide else _BYTE, wide=wide)


def plan_resized_classes(recorder: Recorder, geometry: Geometry) -> None:
    """Resize ``[B, 1, H, W]`` whole numbers to the frame, as int32 ``[B, height, width]``."""
    classes = readable(recorder, "classes", ("B", 1, "H", "W"))
    _Masks(recorder, classes, geometry, cpu=False).launch("nearest_class", classes, (), INT32)


def binary_mask(
    logits: Array,
    threshold: float = 0.0,
    *,
    geometry: Geometries = None,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Mark the pixels whose logit is above a threshold. The call does not block.

    Args:
        logits: A float32 or float16 tensor of shape ``[B, H, W]``, ``[B, C, H, W]`` or
            ``[B, C, D, H, W]``.
        threshold: The value that a logit must exceed. No sigmoid is applied, so pass 0.5 if the
            model gives probabilities.
        geometry: Resizes the logits to the frame first, as in ``class_map``.
        out: A contiguous tensor or a buffer for the result.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        A bool tensor with the same axes as ``logits``, and with the frame's size if ``geometry`` is
        given. Each element is a byte of 0 or 1. Without ``out``, it is in new memory, which the
        caller owns.

    Example:
        >>> foreground = cb.binary_mask(logits, geometry=spec.geometry(fmt))
    """
    queue = queue_of(logits, "logits")
    options = hashable_geometry(geometry), queues.info_of(queue).cpu_shaped(kernels)
    operands, level = {"logits": logits, "out": out}, finite("threshold", threshold)
    found = execute("binary_mask", queue, operands, wait_for, plan_binary_mask, level, *options)
    return found["out"]


def plan_binary_mask(recorder: Recorder, level: float, geometry: Geometries, cpu: bool) -> None:
    logits = readable(recorder, "logits", None)
    if len(shape := logits.shape) not in (3, 4, 5):
        raise ValueError(
            f"logits must be [B, H, W], [B, C, H, W] or [B, C, D, H, W], got {list(shape)}"
        )
    if len(shape) == 3:
        logits = logits.view((shape[0], 1, *shape[1:]), (logits.strides[0], 0, *logits.strides[1:]))
    _Masks(recorder, logits, geometry, cpu).launch(
        "threshold_mask", logits, shape[1:-2], _BOOL, threshold=level, boxes=ABSENT, counts=ABSENT
    )


def instance_masks(
    prototypes: Array,
    coefficients: Array,
    boxes: Array,
    geometry: Geometries,
    *,
    count: Array | None = None,
    threshold: float = 0.0,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Make a mask of the frame's size for each detection, from a model's prototype masks.

    The logits of a mask are the sum of the prototypes, weighted by the detection's coefficients. A
    mask is empty outside its box. The call does not block.

    Args:
        prototypes: The model's prototype masks, of shape ``[B, M, H, W]``.
        coefficients: The weights of each detection, of shape ``[B, N, M]``. They are usually
            ``Detections.columns``.
        boxes: The boxes, of shape ``[B, N, 4]``, as left, top, right and bottom in the frame's
            pixels.
        geometry: The result of ``spec.geometry(fmt)``, or a list with one per image.
        count: The number of used detections per image, as int32 ``[B]``. The masks of the other
            detections are empty.
        threshold: The value that a logit must exceed.
        out: A contiguous tensor or a buffer for the result.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        A bool tensor of shape ``[B, N, height, width]``. Without ``out``, it is in new memory,
        which the caller owns. It takes a byte per pixel for all N rows, so keep N small.

    Example:
        >>> weights, boxes = found.columns, found.boxes
        >>> masks = cb.instance_masks(prototypes, weights, boxes, geometry, count=found.count)
    """
    level = finite("threshold", threshold)
    if geometry is None:
        raise TypeError(
            "instance_masks needs geometry, to relate the boxes to the prototypes. Pass "
            "spec.geometry(fmt)."
        )
    if coefficients is None:
        raise TypeError(
            "coefficients is None. Pass columns= to detect or nms, so that the result's columns "
            "hold the mask coefficients."
        )
    queue = queue_of(prototypes, "prototypes")
    options = hashable_geometry(geometry), queues.info_of(queue).cpu_shaped(kernels)
    operands = {
        "prototypes": prototypes,
        "coefficients": coefficients,
        "boxes": boxes,
        "count": count,
        "out": out,
    }
    found = execute("instance_masks", queue, operands, wait_for, _plan_instances, level, *options)
    return found["out"]


def _plan_instances(recorder: Recorder, level: float, geometry: Geometries, cpu: bool) -> None:
    prototypes = readable(recorder, "prototypes", ("B", "C", "H", "W"))
    masks = _Masks(recorder, prototypes, geometry, cpu)
    batch, depth, height, width = prototypes.shape
    coefficients = readable(recorder, "coefficients", (batch, "N", depth))
    n = coefficients.shape[1]
    boxes = readable(recorder, "boxes", (batch, n, 4))
    counted = "count" in recorder.operands
    counts = readable(recorder, "count", (batch,), (INT32,)) if counted else ABSENT
    logits, combine = recorder.scratch((batch, n, height, width), FLOAT32), masks.program["combine"]
    recorder.launch(
        combine,
        *row_grid(recorder.profile, cpu, width, height, batch * n),
        out=logits,
        width=width,
        height=height,
        prototypes=prototypes,
        depth=depth,
        coefficients=coefficients,
        detections=n,
        counts=counts,
    )
    masks.launch("threshold_mask", logits, (n,), _BOOL, threshold=level, boxes=boxes, counts=counts)


class _Masks:
    """The part that the three plans share: it finds the masks' size and launches per geometry."""

    def __init__(self, recorder: Recorder, x: TensorRef, geometry: Geometries, cpu: bool) -> None:
        self._recorder, self._cpu, self._placed = recorder, cpu, geometries(geometry, x.shape[0])
        if self._placed and len(x.shape) == 5:
            raise ValueError(
                f"geometry resizes pictures, but {x.slot} {list(x.shape)} holds volumes. Leave "
                "geometry out."
            )
        sizes = {g.frame_size for g in self._placed} or {(x.shape[-1], x.shape[-2])}
        if len(sizes) > 1:
            raise ValueError(
                f"The frames have different sizes, {sorted(sizes)}, so one tensor cannot hold "
                "their masks. Make one call per image."
            )
        if self._placed and 0 in x.shape[2:]:
            raise ValueError(f"{x.slot} {x.shape} has no pixels to resize")
        self._size = sizes.pop()
        macros = {"LANES": 16 if cpu else 1, "RESIZE": bool(self._placed)}
        self.program = recorder.program("postprocess/masks.cl", macros)

    def launch(
        self, name: str, logits: TensorRef, planes: Shape, dtype: DType, **arguments: Any
    ) -> None:
        """Write ``out``, which has the axes ``planes`` between its batch and its rows."""
        recorder, batch, (width, height) = self._recorder, logits.shape[0], self._size
        out = recorder.result("out", (batch, *planes, height, width), dtype)
        # Each part has its logits, its result, its first image, its planes and its geometry.
        parts: list[tuple[TensorRef, TensorRef, int, int, Geometry | None]]
        if len(logits.shape) == 5:
            # The slices of a volume stand in for the images, or else for the channels.
            volumes = logits if len(planes) == 2 else logits.transpose(0, 2, 1, 3, 4)
            parts = [
                (volumes.item(n), out.item(n), 0, math.prod(planes), None) for n in range(batch)
            ]
        else:
            depth = math.prod(planes) * (1 if self._placed[1:] else batch)
            parts = [(logits, out, n, depth, g) for n, g in enumerate(self._placed or [None])]
        for given, result, image, depth, geometry in parts:
            stored = pictures.as_stored(given, geometry)
            recorder.launch(
                self.program[name],
                *row_grid(recorder.profile, self._cpu, width, height, depth),
                out=result,
                width=width,
                height=height,
                logits=stored,
                first_image=image,
                channels=given.shape[1],
                map=_mapping(geometry, stored),
                **arguments,
            )


class _Mapping(NamedTuple):
    """The MAPPING_PARAMETERS of masks.cl."""

    affine: Any
    bounds: Any
    covered: Any
    length: int
    windows: int


def _mapping(geometry: Geometry | None, logits: TensorRef) -> _Mapping:
    """Map the frame's pixels to the logits, which cover the whole tensor at any resolution."""
    lengths = logits.shape[:1:-1]
    if geometry is None:
        return _Mapping((), (), (0, 0, *lengths), lengths[0], 0)
    matrix, swapped, axes = tensor_to_frame(geometry), ORIENTATIONS[geometry.orientation][0], []
    for axis, length in enumerate(lengths):
        along = axis ^ swapped
        step, origin = matrix[axis, along], matrix[axis, 2]
        (start, extent), full = visible(geometry)[along::2], geometry.tensor_size[along]
        scale = length / full / step
        edges = sorted(origin + step * position for position in (start, start + extent))
        axes.append(
            (
                scale,
                (0.5 - origin) * scale - 0.5,
                start * length // full,
                ceil_div((start + extent) * length, full) - 1,
                *(math.ceil(edge - 0.5) for edge in edges),
            )
        )
    affine, bounds, covered = np.transpose(axes).reshape(3, 4)
    span = math.floor(7 * abs(affine[0]) + 0.01) + 3  # With room for a float's rounding.
    windows = pictures.windows(logits.dtype, lengths[0], logits.strides[3], span)
    return _Mapping(affine, bounds.astype(int), covered.astype(int), lengths[0], windows)
