"""Choosing how a tensor reaches the host."""

from __future__ import annotations

from typing import Literal, TypeAlias

from clbridge.errors import BridgeError, choice
from clbridge.model.engine import Direction, Route
from clbridge.opencl.queues import QueueInfo
from clbridge.plans.layout import (
    HOST_ALLOCATED,
    HOST_POINTER,
    HOST_UNREADABLE,
    HOST_UNWRITABLE,
    IMMUTABLE,
    Layout,
    Storage,
)

RouteChoice: TypeAlias = Literal["auto", "mapped", "staged", "svm", "shared"]


def checked_route(info: QueueInfo, route: str) -> RouteChoice:
    checked: RouteChoice = choice("route", route, ("auto", "mapped", "staged", "svm", "shared"))
    if checked == "svm" and not info.svm:
        raise BridgeError(
            f"{info.device.name.strip()} has no shared virtual memory. Use route='auto'."
        )
    return checked


def host_may_touch(storage: Storage, direction: Direction) -> bool:
    return not storage.flags & (HOST_UNREADABLE if direction == "input" else HOST_UNWRITABLE)


def choose(
    info: QueueInfo, forced: RouteChoice, name: str, direction: Direction, layout: Layout
) -> Route:
    storage, label = layout.storage, f"The {direction} {name!r}"
    if direction == "output" and storage.flags & IMMUTABLE == IMMUTABLE:
        raise ValueError(f"{label} is in read-only memory. Pass a writable buffer as out.")
    if forced in ("staged", "shared") or (forced != "auto" and not layout.nbytes):
        return forced
    if storage.svm:
        return "svm"
    if forced == "svm":
        raise ValueError(
            f"{label} is in a buffer, and route='svm' needs shared virtual memory. "
            "Allocate it with cl.SVMAllocation, or use route='auto'."
        )
    if not host_may_touch(storage, direction):
        if forced == "mapped":
            raise ValueError(
                f"{label} is in a buffer whose HOST_NO_ACCESS, HOST_READ_ONLY or HOST_WRITE_ONLY "
                "flag forbids the mapping that route='mapped' needs. Use route='auto' or 'staged'."
            )
        return "staged"
    shared = info.unified or storage.flags & (HOST_ALLOCATED | HOST_POINTER)
    return "mapped" if shared or forced == "mapped" else "staged"


def is_part(layout: Layout) -> bool:
    """Whether mapping this tensor would also block writes to the rest of its buffer."""
    storage = layout.storage
    return not storage.fine_grained and (storage.sub_buffer or layout.nbytes < storage.size)
