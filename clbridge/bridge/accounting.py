"""Counting the bytes that a run copies, and who copies them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from clbridge.bridge.loading import RuntimeModel
from clbridge.model.engine import Direction, Transfer
from clbridge.opencl.queues import QueueInfo
from clbridge.plans.layout import HOST_ALLOCATED, HOST_FORCED, HOST_POINTER, Storage

_INTEL = 0x8086


def map_copies(info: QueueInfo, storage: Storage) -> bool:
    """Whether the driver may copy when it maps this memory. OpenCL offers no way to ask."""
    if not info.unified:
        return True
    if info.cpu or storage.svm:
        return False
    if info.device.vendor_id != _INTEL:
        return not storage.flags & HOST_ALLOCATED
    if storage.flags & HOST_POINTER:  # Only whole pages and cache lines are shared.
        return bool(storage.origin % 4096 or storage.size % 64)
    return info.hides_buffers and not storage.flags & HOST_FORCED


def transfer(
    model: RuntimeModel,
    name: str,
    direction: Direction,
    route: Any,
    nbytes: int,
    copied: int,
    by_driver: int = 0,
) -> Transfer:
    """The record of a tensor that ONNX Runtime reads or writes."""
    by_provider = 0 if model.provider.on_host or route == "shared" else nbytes
    return Transfer(name, route, nbytes, copied, by_driver, by_provider, direction)


def amended(
    planned: Iterable[Transfer], changes: Iterable[Transfer], *, repeated: bool = False
) -> tuple[Transfer, ...]:
    """Replace or add records by name, inputs first. A ``repeated`` run uploads inputs twice."""
    records = {(t.direction, t.name): t for t in (*planned, *changes)}
    return tuple(
        dataclasses.replace(t, provider_copied_bytes=2 * t.provider_copied_bytes)
        if repeated and t.direction == "input"
        else t
        for t in sorted(records.values(), key=lambda t: t.direction)
    )
