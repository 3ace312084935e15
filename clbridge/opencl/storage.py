"""Asking the driver what an allocation is."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from clbridge.opencl import spaces
from clbridge.plans.layout import (
    HOST_ALLOCATED,
    HOST_FORCED,
    HOST_POINTER,
    HOST_SPACE,
    NO_STORAGE,
    Storage,
    address_of,
    storage_of,
)

Memory: TypeAlias = cl.MemoryObjectHolder | cl.SVMPointer


def describe(memory: Memory | None, *, fine_grained: bool = False) -> Storage:
    """Describe an allocation."""
    if type(memory) is cl.Buffer:
        # Querying the driver takes longer than a small model does. A buffer cannot be weakly
        # referenced, so the result is cached as an attribute of the buffer.
        notes = memory.__dict__
        if "_clbridge" not in notes:
            notes["_clbridge"] = _query(memory, notes)
        storage: Storage = notes["_clbridge"]
        return storage
    if memory is None:
        return NO_STORAGE
    if isinstance(memory, cl.SVMPointer):
        size = memory.size or 0
        return storage_of(0, size, 0, HOST_SPACE, memory.svm_ptr, True, fine_grained, True)
    return _query(memory, getattr(memory, "__dict__", {}))


def describe_new(buffer: cl.Buffer, context: int, size: int, flags: int) -> None:
    """Cache the description of a newly created buffer, so that ``describe`` needs no query."""
    notes = buffer.__dict__
    name = notes["_clbridge_space"] = spaces.new_name(buffer.int_ptr, size)
    notes["_clbridge"] = storage_of(context, size, flags, name.number, 0, *[False] * 4)


def assign(buffer: cl.Buffer, storage: Storage) -> None:
    """Set what ``describe`` gives for this Python object."""
    buffer.__dict__["_clbridge"] = storage


def _query(memory: cl.MemoryObjectHolder, notes: dict[str, Any]) -> Storage:
    buffer: Any = memory
    flags, borrowed = int(buffer.flags), not isinstance(buffer, cl.Buffer)
    parent = _parent(buffer)
    if flags & HOST_POINTER:
        space, origin, borrowed = HOST_SPACE, _host_address(buffer), True
    elif parent is not None:
        outer = _query(parent, notes)
        space, origin, borrowed = outer.space, outer.origin + buffer.offset, outer.borrowed
        flags |= outer.flags & (HOST_POINTER | HOST_ALLOCATED | HOST_FORCED)
    else:
        name = notes["_clbridge_space"] = spaces.name_of(buffer.int_ptr)
        space, origin = name.number if name else buffer.int_ptr, 0
    context, part = buffer.context.int_ptr, parent is not None or bool(buffer.offset)
    return storage_of(context, buffer.size, flags, space, origin, False, False, borrowed, part)


def _host_address(buffer: Any) -> int:
    """Intel's runtime gives a sub-buffer its parent's address plus its size, and not its offset."""
    reported = address_of(buffer.get_host_array((1,), np.uint8))
    try:
        parent = buffer.associated_memobject
    except cl.Error:  # As in ``_parent``.
        return reported if buffer.uses_svm_pointer else int(reported - buffer.size + buffer.offset)
    return reported if parent is None else int(_host_address(parent) + buffer.offset)


def _parent(buffer: Any) -> Any:
    try:
        return buffer.associated_memobject
    except cl.Error:  # Intel's runtime, for a buffer over SVM or a parent that was released.
        return None
