"""``devices``: each physical device once, with every number that it goes by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyopencl as cl

from clbridge.errors import BridgeError
from clbridge.hardware import placement, runtime
from clbridge.hardware.matching import Unit
from clbridge.hardware.providers import Provider
from clbridge.hardware.sightings import VENDORS, Sighting
from clbridge.hardware.survey import survey


@dataclass(frozen=True)
class OpenCLDevice:
    """One driver's view of a device."""

    platform: str
    #: With ``device_index``, what ``PYOPENCL_CTX`` takes.
    platform_index: int
    device_index: int
    device: cl.Device = field(repr=False)


@dataclass(frozen=True)
class Device:
    """A physical device. Whatever is not known, or does not apply, is None."""

    #: What ``default_queue`` and ``--device`` take.
    index: int
    name: str
    vendor: str | None
    #: ``"gpu"``, ``"npu"``, ``"accelerator"``, ``"cpu"`` or ``"software"``.
    kind: str
    integrated: bool | None
    #: In bytes.
    memory: int | None
    #: The best driver first. Empty if it has none.
    opencl: tuple[OpenCLDevice, ...]
    directml_id: int | None
    cuda_id: int | None
    #: The installed providers that can use it, each with the options that put it there.
    providers: dict[str, dict[str, str]]
    #: The route of a plain buffer.
    route: Literal["mapped", "staged"] | None
    #: By what each source was found to mean this device.
    matched_by: dict[str, str]
    #: Why an id, or a provider's options, cannot be told.
    unknown: dict[str, str]
    luid: int | None
    uuid: str | None
    pci_address: str | None


def devices() -> list[Device]:
    """List each physical device once, the fastest GPU first.

    It needs neither an OpenCL driver nor ONNX Runtime, and starts no provider.

    >>> mine = next(d for d in cb.devices() if queue.device in [o.device for o in d.opencl])
    >>> mine.directml_id
    """
    try:
        installed = runtime.installed()
    except BridgeError:
        installed = []
    return described(survey(), installed)


def described(units: Sequence[Unit], installed: Sequence[Provider]) -> list[Device]:
    return [_device(index, unit, units, installed) for index, unit in enumerate(units)]


def drivers_of(unit: Unit) -> list[Sighting]:
    """A device's OpenCL drivers: the maker's before a layer over Direct3D, Intel's before PoCL."""

    def order(sighting: Sighting) -> tuple[bool, bool]:
        platform = sighting.handle.platform.name
        return platform == "OpenCLOn12", unit.kind == "cpu" and platform != "Intel(R) OpenCL"

    return sorted(unit.seen_by("opencl"), key=order)


def _device(index: int, unit: Unit, units: Sequence[Unit], installed: Sequence[Provider]) -> Device:
    aims = {provider.name: placement.aim(provider, unit, units) for provider in installed}
    doubts = {source: unit.doubt(source) for source in ("directml", "cuda")} | aims
    drivers, address = drivers_of(unit), unit.first("pci")
    shared = unit.kind == "cpu" or bool(drivers and drivers[0].integrated)
    # A CPU's drivers differ on how much memory it has, and whose it is.
    facts = Unit(unit.seen_by("system") + unit.sightings) if unit.kind == "cpu" else unit
    return Device(
        index,
        unit.name,
        VENDORS.get(facts.first("vendor")),
        unit.kind,
        unit.first("integrated"),
        facts.first("memory"),
        tuple(
            OpenCLDevice(s.handle.platform.name, int(s.within or 0), s.number or 0, s.handle)
            for s in drivers
        ),
        unit.number("directml"),
        unit.number("cuda"),
        {name: settings for name, settings in aims.items() if isinstance(settings, dict)},
        ("mapped" if shared else "staged") if drivers else None,
        dict(unit.matched_by),
        {name: why for name, why in doubts.items() if isinstance(why, str)},
        unit.first("luid"),
        None if unit.kind == "cpu" else unit.first("uuid"),
        address and str(address),
    )
