"""The devices that ONNX Runtime's own providers, and its registered plugins, offer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from clbridge.hardware.providers import DIRECTML
from clbridge.hardware.reports import DeviceReport, Kind, PciAddress, is_software, vendor_of

_KINDS: dict[str, Kind] = {"CPU": "cpu", "GPU": "gpu", "NPU": "npu"}


def reports(ep_devices: Iterable[Any]) -> list[DeviceReport]:
    return [_report(offer) for offer in ep_devices]


def is_plugins(offer: Any) -> bool:
    return "library_path" in offer.ep_metadata


def _report(offer: Any) -> DeviceReport:
    device, facts = offer.device, offer.device.metadata

    def number(text: str | None) -> int | None:
        digits = (text or "").removesuffix(" MB")
        return int(digits) if digits.isdecimal() else None

    kind = _KINDS.get(device.type.name, "accelerator")
    if kind == "gpu" and is_software(device.vendor_id, device.device_id):
        kind = "software"
    # DirectML's device_id counts DXGI adapters. An NPU is not one, so it gets no number.
    directml = offer.ep_name == DIRECTML.runtime_name and "DxgiAdapterNumber" in facts
    return DeviceReport(
        "onnxruntime",
        facts.get("Description", "").strip(),
        vendor_of(device.vendor_id, device.vendor),
        kind,
        number(offer.ep_options.get("device_id", facts["DxgiAdapterNumber"])) if directml else None,
        offer.ep_name,
        luid=number(facts.get("LUID")),
        pci=PciAddress.parse(facts.get("pci_bus_id", "")),
        memory=(number(facts.get("DxgiVideoMemory")) or 0) * 2**20 or None,
        integrated={"0": True, "1": False}.get(facts.get("Discrete")),
        rank=number(facts.get("DxgiHighPerformanceIndex")),
        from_plugin=is_plugins(offer),
        handle=offer,
    )
