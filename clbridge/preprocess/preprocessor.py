"""``Preprocessor``: frames to a model's input, in one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import pyopencl as cl

from clbridge.frames.format import FrameFormat
from clbridge.frames.tensor_format import free_size
from clbridge.opencl import queues
from clbridge.opencl.operations import execute
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source
from clbridge.plans.planes import by_part
from clbridge.preprocess.crops import plan_crops
from clbridge.preprocess.resize import plan_frames
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.preprocess.warps import plan_warps

FrameSource: TypeAlias = Source | Sequence[Source]


class Preprocessor:
    """Converts, resizes and normalises frames on the device, in one kernel.

    The first call with a new pixel format compiles a program. Several threads may share one
    preprocessor.

    Args:
        queue: The queue that the kernels run on.
        spec: The description of the tensor to make.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Example:
        >>> preprocess = cb.Preprocessor(queue, cb.PreprocessSpec(640, 640, fit="letterbox"))
    """

    def __init__(
        self, queue: cl.CommandQueue, spec: PreprocessSpec, *, kernels: queues.Kernels = "auto"
    ) -> None:
        info = queues.info_of(queue)
        if not isinstance(spec, PreprocessSpec):
            raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
        self._queue, self._spec, self._cpu = queue, spec, info.cpu_shaped(kernels)
        self._plan = functools.partial(plan_frames, spec, self._cpu)

    def __call__(
        self,
        source: FrameSource | Sequence[FrameSource],
        fmt: FrameFormat | Sequence[FrameFormat],
        *,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Turn a frame, or a batch of frames, into a model's input.

        The call does not block. Do not modify the source until the result's events are complete.

        Args:
            source: The frame: a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
                For a batch, pass a list of frames.
            fmt: The frame's format. For a batch, pass a list with one format per frame, or
                ``[fmt]`` if they all share it.
            out: A contiguous tensor or a buffer for the result.
            wait_for: Events to wait for first.

        Returns:
            A tensor of shape ``[B, C, H, W]`` or ``[B, H, W, C]``, depending on the spec's layout.
            Without ``out``, it is in new memory, which the caller owns.

        Raises:
            ValueError: The source is too small for its format, or its shape contradicts the format.

        Example:
            >>> x = preprocess(buffer, cb.FrameFormat("bgr", 1920, 1080))
        """
        operands: dict[str, Any] = {}
        if type(fmt) is FrameFormat:
            operands = by_part("source", source)
        elif isinstance(fmt, list | tuple):
            if not isinstance(source, list | tuple) or len(fmt) not in (1, len(source)):
                raise ValueError(
                    f"fmt is a list of {len(fmt)} format(s), so source must be a list with one "
                    "frame per format. If all the frames share one format, pass [fmt]."
                )
            fmt = tuple(fmt) * (len(source) if len(fmt) == 1 else 1)
            for index, item in enumerate(source):
                operands |= _frame(f"source[{index}]", item, fmt[index])
        else:
            operands = _frame("source", source, fmt)
        operands["out"] = out
        return execute("preprocess", self._queue, operands, wait_for, self._plan, fmt)["out"]

    def crops(
        self,
        source: FrameSource,
        fmt: FrameFormat,
        boxes: Source,
        *,
        count: Source | None = None,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Cut boxes out of one frame, and resize them into a batch.

        The call does not block. Do not modify the source until the result's events are complete.
        The spec must have a fixed size.

        Args:
            source: The frame: a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
            fmt: The frame's format.
            boxes: A tensor of shape ``[N, 4]`` or ``[1, N, 4]``, with left, top, right and bottom
                in the frame's pixels. Each box is widened to whole pixels, clipped to the frame,
                and then processed like a ``roi``. An empty box gives only padding.
            count: A tensor with one int32, such as ``Detections.count``. Only the first ``count``
                boxes are cut out, and the others give padding.
            out: A contiguous tensor or a buffer for the result.
            wait_for: Events to wait for first.

        Returns:
            A batch of N images in the spec's layout. Without ``out``, it is in new memory, which
            the caller owns.

        Example:
            >>> faces = preprocess.crops(buffer, fmt, found.boxes, count=found.count)
        """
        spec = self._spec
        if fields := free_size(spec):
            raise ValueError(
                f"All crops must have the same size, so leave {fields} out of the spec."
            )
        operands = _frame("source", source, fmt) | {"boxes": boxes, "count": count, "out": out}
        found = execute("crops", self._queue, operands, wait_for, plan_crops, spec, self._cpu, fmt)
        return found["out"]

    def warps(
        self,
        source: FrameSource,
        fmt: FrameFormat,
        matrices: Source,
        *,
        count: Source | None = None,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Cut rotated or perspective crops out of one frame, into a batch.

        The call does not block. Do not modify the source until the result's events are complete.
        Points outside the frame or its ``roi``, or behind the horizon, become padding.

        Args:
            source: The frame: a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
            fmt: The frame's format.
            matrices: A tensor of shape ``[N, 2, 3]`` or ``[N, 3, 3]``, optionally with a batch axis
                of 1 in front. Each matrix maps the stored frame's pixels to the tensor's, as in
                ``cv2.warpAffine`` and ``cv2.warpPerspective``. A matrix that is singular or
                contains NaN gives only padding.
            count: A tensor with one int32, such as ``Detections.count``. Only the first ``count``
                matrices are used, and the others give padding.
            out: A contiguous tensor or a buffer for the result.
            wait_for: Events to wait for first.

        Returns:
            A batch of N images in the spec's layout. Without ``out``, it is in new memory, which
            the caller owns.

        Raises:
            ValueError: The spec letterboxes, crops, has no fixed size, or asks for ``antialias`` or
                the ``"area"`` filter.

        Example:
            >>> matrices = cb.alignment(found.keypoints, template)
            >>> aligner = cb.Preprocessor(queue, cb.PreprocessSpec(112, 112))
            >>> faces = aligner.warps(buffer, fmt, matrices, count=found.count)
        """
        spec = self._spec
        if fields := free_size(spec):
            raise ValueError(
                f"All warps must have the same size, so leave {fields} out of the spec."
            )
        operands = _frame("source", source, fmt)
        operands |= {"matrices": matrices, "count": count, "out": out}
        found = execute("warps", self._queue, operands, wait_for, plan_warps, spec, self._cpu, fmt)
        return found["out"]


def _frame(label: str, source: Any, fmt: Any) -> dict[str, Any]:
    if not isinstance(fmt, FrameFormat):
        raise TypeError(f"The format of {label} must be a FrameFormat, got {type(fmt).__name__}")
    return by_part(label, source)
