"""The entry point of every kernel operation, which finds or makes its plan and runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import pyopencl as cl

from clbridge.opencl import executor, queues
from clbridge.opencl.binding import bind_recorded
from clbridge.opencl.replay import BoundPlan
from clbridge.opencl.storage import describe
from clbridge.opencl.tensor import Tensor, empty, with_layout
from clbridge.opencl.wrapping import as_tensor, exports_opencl, is_memory, queue_for
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import ImageInfo


def execute(
    stage: str,
    queue: cl.CommandQueue,
    operands: dict[str, Any],
    wait_for: queues.WaitFor,
    plan: Callable[..., None],
    *options: Any,
) -> dict[str, Tensor]:
    """Enqueue the commands that ``plan(recorder, *options)`` records. It does not block.

    ``operands`` has the caller's tensors, buffers and images by slot, and None for one that was
    left out. ``plan`` runs only for new layouts or ``options``, which must be hashable. The
    result has a tensor for each of the plan's outputs.
    """
    info = queues.info_of(queue)
    try:
        layouts, slots, tensors = gather(queue, operands)
        bound: BoundPlan | None = info.plans.get(key := (plan, options, *layouts))
        if bound is None:
            described = dict(zip(layouts[::2], layouts[1::2], strict=True))
            bound = bind_recorded(info, described, plan, *options)
            info.plans.put(key, bound, bound.nbytes)
        for result in bound.plan.results:
            if result.slot in slots:
                tensors[result.slot] = with_layout(queue, slots[result.slot], result.layout)
            else:
                tensors[result.slot] = tensor = empty(queue, result.shape, result.dtype)
                slots[result.slot] = tensor.base_data
        executor.submit(stage, queue, info, bound, slots, tensors.values(), wait_for)
    except cl.Error as error:
        raise queues.driver_error("enqueueing kernels", error) from error
    return tensors


class Operations(Protocol):
    """Where plans go: onto a queue at once, or into the steps of a C host."""

    def call(
        self, plan: Callable[..., None], operands: Mapping[str, Any], *options: Any, stage: str = ""
    ) -> Mapping[str, Any]:
        """As ``execute``. The result has at least the outputs that the caller did not pass."""


class OnQueue(NamedTuple):
    queue: cl.CommandQueue

    def call(
        self, plan: Callable[..., None], operands: Mapping[str, Any], *options: Any, stage: str = ""
    ) -> dict[str, Tensor]:
        return execute(stage, self.queue, dict(operands), None, plan, *options)


def queue_of(x: Any, label: str) -> cl.CommandQueue:
    """The queue that an operation on ``x`` runs on."""
    queue = getattr(x, "queue", None)
    if isinstance(queue, cl.CommandQueue):
        return queue
    if exports_opencl(x):
        return queue_for(x)
    if isinstance(x, dict):
        raise TypeError(f"{label} is a dict. Pick one output by name: {', '.join(map(repr, x))}.")
    raise TypeError(
        f"{label} must be a Tensor or a pyopencl Array with a queue, got {type(x).__name__}. "
        "Use clbridge.wrap for a buffer, or clbridge.from_dlpack for host memory."
    )


def gather(
    queue: cl.CommandQueue, operands: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], dict[str, Tensor]]:
    """Return each slot followed by its description, the slots' memory, and the tensors."""
    key: list[Any] = []
    slots: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for slot, value in operands.items():
        if value is None:
            continue
        if type(value) is Tensor:
            tensors[slot], slots[slot] = value, value.base_data
            key += slot, value._layout
        elif type(value) is cl.Buffer and not (storage := describe(value)).borrowed:
            slots[slot] = value
            key += slot, storage
        elif isinstance(value, cl.Image):
            slots[slot] = value
            key += slot, _describe_image(value)
        else:
            tensors[slot] = tensor = as_tensor(queue, value, slot)
            slots[slot] = tensor.base_data
            key += slot, tensor._storage if is_memory(value) else tensor._layout
    return key, slots, tensors


def dry_run(queue: cl.CommandQueue, tensors: dict[str, Tensor]) -> Recorder:
    """Return a recorder in which a plan for ``tensors`` can be inspected. Nothing is enqueued."""
    info, layouts = queues.info_of(queue), {slot: x._layout for slot, x in tensors.items()}
    return Recorder(info.profile, layouts, info.context_handle)


def _describe_image(image: Any) -> ImageInfo:
    context, layout = image.context.int_ptr, image.format
    return ImageInfo(
        context,
        image.type,
        image.flags,
        layout.channel_order,
        layout.channel_data_type,
        image.width,
        image.height,
    )
