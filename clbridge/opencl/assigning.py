"""Assigning one tensor to another, whatever their strides and types."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from clbridge.opencl import queues
from clbridge.opencl.binding import bind_recorded
from clbridge.opencl.executor import submit
from clbridge.opencl.placed import PlacedArray
from clbridge.plans.layout import array_at, overlaps
from clbridge.plans.recorder import Recorder
from clbridge.plans.strided import plan_cast

_TARGET, _VALUE = "The tensor", "The value"


def assign(
    queue: cl.CommandQueue, target: PlacedArray, value: PlacedArray, wait_for: queues.WaitFor
) -> None:
    """Enqueue ``target[...] = value``."""
    if value._layout is target._layout and value.base_data is target.base_data:
        return  # As after ``x[1:] += 1``.
    info = queues.info_of(queue)
    if overlaps(target._layout, value._layout):
        value.events.extend(queues.foreign_events(queue, wait_for))
        value = value.copy(queue)
    bound = info.plans.get(key := (_plan, target._layout, value._layout))
    if bound is None:
        operands = {_TARGET: target._layout, _VALUE: value._layout}
        bound = info.plans.put(key, bind_recorded(info, operands, _plan))
    slots = {_TARGET: target.base_data, _VALUE: value.base_data}
    submit("copy", queue, info, bound, slots, [value, target], wait_for)


def _plan(recorder: Recorder) -> None:
    target, value = recorder.tensor(_TARGET), recorder.tensor(_VALUE)
    # NumPy works out the strides, on an array that is never read.
    stand_in = array_at(4096, value.shape, value.strides, "|u1")
    spare = (1,) * (len(value.shape) - len(target.shape))
    try:
        strides = np.broadcast_to(stand_in, spare + target.shape).strides[len(spare) :]
    except ValueError:
        raise ValueError(
            f"A value of shape {list(value.shape)} cannot be broadcast to {list(target.shape)}, "
            "the shape of the view that it is assigned to."
        ) from None
    if target.layout.nbytes:
        plan_cast(recorder, target, value.view(target.shape, strides))
