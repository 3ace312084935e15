"""Asking every source for its devices, and where that puts a provider."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.hardware import (
    from_cuda,
    from_dxgi,
    from_opencl,
    from_runtime,
    from_system,
    placement,
)
from clbridge.hardware.matching import Unit, match
from clbridge.hardware.placement import Placement
from clbridge.hardware.providers import CPU, Provider, Settings
from clbridge.hardware.runtime import installed, onnxruntime
from clbridge.opencl import drivers

EVERYTHING = ("embedded", "onnxruntime", "cuda", "hip")


def survey(also: Collection[str | None] = EVERYTHING) -> list[Unit]:
    """This machine's devices. ``also`` names those of the costly sources that are wanted."""
    platforms = drivers.platforms() if "embedded" in also else drivers.system_platforms()
    found = from_opencl.sightings(platforms) + from_dxgi.sightings()
    if "cuda" in also:
        found += from_cuda.sightings("cuda")
    if "hip" in also:
        found += from_cuda.sightings("hip")
    if "onnxruntime" in also:
        with contextlib.suppress(BridgeError):
            found += from_runtime.sightings(onnxruntime().get_ep_devices())
    return match(found + from_system.sightings())


def placements(provider: Provider | None, given: Settings, device: cl.Device) -> list[Placement]:
    """What to try, in order, for a queue on ``device``. No ``provider`` means "auto"."""
    if provider is CPU:
        return [Placement(CPU, {}, "cpu was asked for.")]
    if provider and given.keys() & provider.selectors:
        return [placement.chosen(provider, given)]
    available = installed()
    if provider and provider not in available and provider.kinds:
        return [Placement(provider, {}, f"{provider.name} was asked for.")]
    if provider is None and from_opencl.kind_of(device) == "cpu":
        own = Unit([from_opencl.sighting(device)])
        return placement.automatic(own, [own], available)
    # A provider's own driver is loaded only if that provider may be used.
    wanted = [provider] if provider else [p for p in available if "gpu" in p.auto]
    units = survey(["onnxruntime", *(p.numbered_by for p in wanted)])
    own = _unit_of(device, units)
    if provider is None:
        return placement.automatic(own, units, available)
    return [placement.named(provider, own, units)]


def _unit_of(device: cl.Device, units: list[Unit]) -> Unit:
    with contextlib.suppress(cl.Error):
        while device.parent_device is not None:
            device = device.parent_device
    is_cpu = from_opencl.kind_of(device) == "cpu"
    for unit in units:
        if (is_cpu and unit.kind == "cpu") or device in [s.handle for s in unit.seen_by("opencl")]:
            return unit
    return Unit([from_opencl.sighting(device)])  # Of a driver that the loader does not list.
