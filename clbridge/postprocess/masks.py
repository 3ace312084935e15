"""Class maps, binary masks and instance masks, at the size of the frame."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from clbridge.frames.geometry import ORIENTATIONS, Geometry, tensor_to_frame, visible
from clbridge.frames.records import finite
from clbridge.opencl import memory, programs, queues
from clbridge.opencl.layout import DType, Layout, Shape
from clbridge.opencl.results import result
from clbridge.opencl.tensor import Tensor, assemble, dependencies, record
from clbridge.opencl.wrapping import Source
from clbridge.postprocess import pictures
from clbridge.postprocess.operands import (
    FLOAT32,
    INT32,
    Geometries,
    check_apart,
    geometries,
    queue_of,
    readable,
    view,
)

_BOOL, _BYTE = np.dtype(bool), np.dtype(np.uint8)
_SHARED = "pliipviivvvii"
_SIGNATURES = {
    "class_map": _SHARED + "i",
    "threshold_mask": _SHARED + "fpvpv",
    "combine": "piipvipvipv",
}


def class_map(
    logits: Array,
    *,
    geometry: Geometries = None,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Return the class with the highest of ``logits`` ``[B, C, H, W]`` at each pixel.

    The result is uint8, or int32 above 256 classes. With ``geometry`` it has the frame's size: the
    logits are resized linearly, and the letterbox undone, in the same kernel. Ties go to the lower
    class, and NaN never wins. It is ``out`` or new memory, and the call does not block.

    >>> labels = cb.class_map(logits, geometry=spec.geometry(fmt))
    """
    with _Masks(logits, "logits", geometry, kernels) as job:
        classes = job.logits.shape[1]
        if not classes:
            raise ValueError(f"logits {job.logits.shape} has no classes")
        tensor = job.result(out, (), INT32 if classes > 256 else _BYTE, [job.logits])
        job.run(
            tensor,
            wait_for,
            lambda wait: job.launch("class_map", tensor, job.logits, wait, classes > 256),
        )
    return tensor


def binary_mask(
    logits: Array,
    threshold: float = 0.0,
    *,
    geometry: Geometries = None,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Return where ``logits``, ``[B, H, W]`` or ``[B, C, H, W]``, are above ``threshold``.

    The result is bool, a byte of 0 or 1, with the same axes. No sigmoid is applied: for
    probabilities, pass 0.5. ``geometry``, ownership and blocking are as for ``class_map``.

    >>> foreground = cb.binary_mask(logits, geometry=spec.geometry(fmt))
    """
    if getattr(logits, "ndim", 3) not in (3, 4):
        raise ValueError(f"logits must be [B, H, W] or [B, C, H, W], got {list(logits.shape)}")
    flat, level = getattr(logits, "ndim", 0) == 3, finite("threshold", threshold)
    with _Masks(logits[:, None] if flat else logits, "logits", geometry, kernels) as job:
        tensor = job.result(out, () if flat else job.logits.shape[1:2], _BOOL, [job.logits])
        extra = level, *view(None), *view(None)
        job.run(
            tensor,
            wait_for,
            lambda wait: job.launch("threshold_mask", tensor, job.logits, wait, *extra),
        )
    return tensor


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
    """Return a bool mask of the frame's size for each detection: ``[B, N, height, width]``.

    Its logits are ``prototypes`` ``[B, M, H, W]`` weighted by its ``coefficients`` ``[B, N, M]``.
    It is empty outside its box, from ``boxes`` ``[B, N, 4]`` in frame pixels, and so are those from
    number ``count`` ``[B]`` on. Ownership and blocking are as for ``class_map``.

    >>> masks = cb.instance_masks(protos, found.columns, found.boxes, geometry, count=found.count)
    """
    level = finite("threshold", threshold)
    if geometry is None:
        raise TypeError("instance_masks needs geometry, to relate the boxes to the prototypes")
    if coefficients is None:
        raise TypeError("coefficients is None. Give detect or nms columns=, so that they follow.")
    with _Masks(prototypes, "prototypes", geometry, kernels) as job:
        queue, (batch, depth, height, width) = job.queue, job.logits.shape
        weights = readable(queue, coefficients, "coefficients", (batch, "N", depth))
        n = weights.shape[1]
        corners = readable(queue, boxes, "boxes", (batch, n, 4))
        counts = None if count is None else readable(queue, count, "count", (batch,), (INT32,))
        inputs = [t for t in (job.logits, weights, corners, counts) if t is not None]
        tensor = job.result(out, (n,), _BOOL, inputs)
        with memory.scratch(queue, "instance logits", 4 * batch * n * height * width) as buffer:

            def enqueue(wait: list[cl.Event]) -> cl.Event:
                combine = job.kernel("combine")
                combined = combine(
                    queue, *pictures.grid(combine, job.cpu, width, height, batch * n),
                    buffer, width, height, *view(job.logits), depth, *view(weights), n,
                    *view(counts), wait_for=wait,
                )  # fmt: skip
                logits = assemble(queue, buffer, (batch, n, height, width), FLOAT32)
                return job.launch(
                    "threshold_mask",
                    tensor,
                    logits,
                    [combined],
                    level,
                    *view(corners),
                    *view(counts),
                )

            job.run(tensor, wait_for, enqueue)
    return tensor


class _Masks:
    """What the three calls share. As a context, it turns a driver's failure into ours."""

    def __init__(
        self, logits: Any, label: str, geometry: Geometries, kernels: queues.Kernels
    ) -> None:
        self.queue = queue_of(logits, label)
        self.cpu = queues.info_of(self.queue).cpu_shaped(kernels)
        self.logits = readable(self.queue, logits, label, ("B", "C", "H", "W"))
        self._placed = geometries(geometry, len(self.logits))
        sizes = {g.frame_size for g in self._placed} or {
            (self.logits.shape[3], self.logits.shape[2])
        }
        if len(sizes) > 1:
            raise ValueError(
                f"One tensor cannot hold masks of sizes {sorted(sizes)}. Make a call an image."
            )
        if self._placed and 0 in self.logits.shape[2:]:
            raise ValueError(f"{label} {self.logits.shape} has no pixels to resize")
        self._width, self._height = sizes.pop()

    def __enter__(self) -> _Masks:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, cl.Error):
            raise queues.driver_error("making masks", error) from error

    def result(self, out: Any, channels: Shape, dtype: DType, inputs: list[Tensor]) -> Tensor:
        tensor = result(
            self.queue, out, "out", (len(self.logits), *channels, self._height, self._width), dtype
        )
        if out is not None:
            check_apart([tensor], inputs)
        self._inputs = inputs
        return tensor

    def run(
        self,
        tensor: Tensor,
        wait_for: queues.WaitFor,
        enqueue: Callable[[list[cl.Event]], cl.Event],
    ) -> None:
        operands = [tensor, *self._inputs]
        wait = dependencies(self.queue, operands, wait_for)
        if tensor.size:
            record(self.queue, enqueue(wait), wait, operands)

    def kernel(self, name: str) -> programs.Kernel:
        macros = {"LANES": 16 if self.cpu else 1, "RESIZE": bool(self._placed)}
        program = programs.program(
            queues.info_of(self.queue), (*pictures.FILES, "boxes.cl", "masks.cl"), macros
        )
        return program.kernel(name, _SIGNATURES[name])

    def launch(
        self, name: str, tensor: Tensor, logits: Tensor, wait: list[cl.Event], *extra: Any
    ) -> cl.Event:
        kernel, (batch, channels) = self.kernel(name), logits.shape[:2]
        depth = (1 if name == "class_map" else channels) * (1 if self._placed[1:] else batch)
        for image, geometry in enumerate(self._placed or [None]):
            stored = pictures.as_stored(logits, geometry)
            event = kernel(
                self.queue, *pictures.grid(kernel, self.cpu, self._width, self._height, depth),
                tensor.base_data, tensor.offset, self._width, self._height, *view(stored), image,
                channels, *_mapping(geometry, stored._layout), *extra, wait_for=wait,
            )  # fmt: skip
            wait = [event]
        return event


@functools.lru_cache(maxsize=256)
def _mapping(geometry: Geometry | None, logits: Layout) -> tuple[Any, ...]:
    """MAPPING_PARAMETERS of masks.cl. The logits span the whole tensor, at any resolution."""
    lengths = logits.shape[:1:-1]
    if geometry is None:
        nothing = np.zeros(4, np.int32)
        return nothing, nothing, np.array([0, 0, *lengths], np.int32), lengths[0], 0
    matrix, swapped, axes = tensor_to_frame(geometry), ORIENTATIONS[geometry.orientation][0], []
    for axis, length in enumerate(lengths):
        along = axis ^ swapped
        step, origin = matrix[axis, along], matrix[axis, 2]
        (start, extent), full = visible(geometry)[along::2], geometry.tensor_size[along]
        scale = length / full / step
        edges = sorted(origin + step * position for position in (start, start + extent))
        axes.append((
            scale, (0.5 - origin) * scale - 0.5,
            start * length // full, -(-(start + extent) * length // full) - 1,
            *(math.ceil(edge - 0.5) for edge in edges),
        ))  # fmt: skip
    affine, bounds, covered = np.transpose(axes).reshape(3, 4)
    span = math.floor(7 * abs(affine[0]) + 0.01) + 3  # With room for a float's rounding.
    return (
        affine.astype(np.float32), bounds.astype(np.int32), covered.astype(np.int32),
        lengths[0], pictures.windows(logits.dtype, lengths[0], logits.strides[3], span),
    )  # fmt: skip
