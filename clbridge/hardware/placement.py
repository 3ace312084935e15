"""Pure functions that choose a provider, and the options that put it on the queue's device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from clbridge.errors import BridgeError
from clbridge.hardware.matching import PhysicalDevice
from clbridge.hardware.providers import CPU, OPENCL, PROVIDERS, Provider, Settings
from clbridge.hardware.reports import MICROSOFT, VENDORS


@dataclass(frozen=True)
class Placement:
    provider: Provider
    #: The options that clbridge adds, which choose the device.
    options: Settings
    #: A sentence that says why this provider and this device were chosen.
    reason: str
    device: PhysicalDevice | None = None
    #: Whether the model will not run on the GPU that the queue is on.
    off_device: bool = False


def _suits(provider: Provider, device: PhysicalDevice) -> bool:
    if any(r.group == provider.runtime_name for r in device.reports) and not provider.kinds:
        return True
    vendor = device.first("vendor")
    # DirectML refuses Windows' own software adapter.
    if device.kind not in provider.kinds or (device.kind, vendor) == ("software", MICROSOFT):
        return False
    return device.kind == "cpu" or provider.vendor in (None, vendor)


def luid_option(luid: int) -> str:
    """Format a LUID for the ``device_luid`` option."""
    return luid.to_bytes(8, "little").hex()


def device_options(
    provider: Provider, device: PhysicalDevice, devices: Sequence[PhysicalDevice]
) -> Settings | str | None:
    """Return the options that make ``provider`` use ``device``.

    If those options cannot be determined, the result is a string that says why. If the provider
    cannot use the device at all, the result is None.
    """
    if provider is OPENCL:
        return {} if device.reports_from("opencl") else None
    if not _suits(provider, device):
        return None
    settings = dict(provider.kinds.get(device.kind, {}))
    if source := provider.numbered_by:
        # A plugin that the user registered needs no number, which only its own driver could give.
        if any(r.from_plugin and r.group == provider.runtime_name for r in device.reports):
            return settings
        number = device.number(source)
        return (
            device.why_id_unknown(source)
            if number is None
            else settings | {"device_id": str(number)}
        )
    rivals = [
        d for d in devices if d is not device and d.kind == device.kind and _suits(provider, d)
    ]
    if not rivals or not provider.kinds:
        return settings
    if provider.told_apart_by == "luid" and (luid := device.first("luid")):
        return settings | {"device_luid": luid_option(luid)}
    integrated = device.first("integrated")
    if (
        provider.told_apart_by == "power"
        and integrated is not None
        and all(rival.first("integrated") is (not integrated) for rival in rivals)
    ):
        return settings | {"powerPreference": "low-power" if integrated else "high-performance"}
    return f"its options cannot distinguish this device from {rivals[0].name}"


def _on_own_device(provider: Provider, device: PhysicalDevice, settings: Settings) -> str:
    if provider.numbered_by is None or "device_id" not in settings:
        return f"{device.name}, the queue's own device"
    how = device.matched_by.get(provider.numbered_by) or device.matched_by.get("onnxruntime")
    number = settings["device_id"]
    return f"{device.name}, the queue's own device (device_id {number}, matched by {how})"


def automatic(
    own: PhysicalDevice, devices: Sequence[PhysicalDevice], installed: Sequence[Provider]
) -> list[Placement]:
    """List what ``provider="auto"`` tries, in order. The CPU provider is always last."""
    found, obstacles = [], []
    for provider in installed:
        if own.kind not in provider.auto or provider is CPU:
            continue
        settings = device_options(provider, own, devices)
        if isinstance(settings, dict):
            where = _on_own_device(provider, own, settings)
            reason = f"{provider.name} is the best installed provider for {where}."
            found.append(Placement(provider, settings, reason, own))
        elif settings:
            obstacles.append(f"{provider.name} might use the wrong device, because {settings}")
        elif _suits(provider, own):
            obstacles.append(f"{provider.name} does not list that GPU among its devices")
    if own.kind != "gpu":
        what = "the CPU" if own.kind == "cpu" else f"{own.name}, which is not a real GPU"
        return [*found, Placement(CPU, {}, f"The queue's device is {what}.")]
    if not (found or obstacles):
        wanted = (p for p in PROVIDERS if "gpu" in p.auto and _could_serve(p, own))
        obstacles.append(
            "no installed provider can use that GPU. You can install one of these: "
            + ", ".join(f"{p.name} ({p.package.split()[0].rstrip(',')})" for p in wanted)
        )
    reason = f"The queue is on {own.name}, but the model runs on the CPU"
    reason += f": {'; '.join(obstacles)}." if obstacles else "."
    reason += ' Pass provider="opencl" to run it on this GPU, with nothing more to install.'
    return [*found, Placement(CPU, {}, reason, off_device=True)]


def _could_serve(provider: Provider, device: PhysicalDevice) -> bool:
    on_windows = device.number("directml") is not None or device.why_id_unknown("directml")
    return _suits(provider, device) and bool(provider.numbered_by != "directml" or on_windows)


def named(provider: Provider, own: PhysicalDevice, devices: Sequence[PhysicalDevice]) -> Placement:
    """Choose a device for a provider that the caller has named without choosing one."""
    settings = device_options(provider, own, devices) if own.kind != "software" else None
    if isinstance(settings, dict):
        where = _on_own_device(provider, own, settings)
        return Placement(provider, settings, f"{provider.name} was asked for, on {where}.", own)
    if settings:
        raise BridgeError(
            f"The queue is on {own.name}, but {provider.name} might use the wrong device, because "
            f"{settings}. Choose the device yourself, with "
            f"provider=({provider.name!r}, {{{provider.selectors[0]!r}: ...}})."
        )
    vendor = VENDORS.get(provider.vendor or 0)
    lack = f"{provider.name} was asked for. It does not list the queue's device ({own.name})"
    if vendor and own.kind == "gpu" and not _suits(provider, own):
        lack = f"{provider.name} was asked for. It supports only {vendor}'s GPUs and the queue "
        lack += f"is on {own.name}"
    for device in devices:
        settings = device_options(provider, device, devices) if device.kind != "software" else None
        if isinstance(settings, dict):
            reason = f"{lack}, so it runs on {device.name}."
            return Placement(provider, settings, reason, device, off_device=own.kind == "gpu")
    reason = f"{lack}, so it chooses a device itself."
    return Placement(provider, {}, reason, off_device=own.kind == "gpu" and bool(provider.kinds))


def chosen(provider: Provider, given: Settings) -> Placement:
    """Place a provider whose options choose the device, and add the defaults for that kind."""
    defaults: Settings = {}
    for settings in provider.kinds.values():
        selection = {key: value for key, value in settings.items() if key in provider.selectors}
        if len(provider.kinds) == 1 or all(
            given.get(key, value).startswith(value) for key, value in selection.items()
        ):
            # A LUID selects among devices of one kind, so the kind must be passed with it.
            defaults = {k: v for k, v in settings.items() if k not in selection}
            defaults |= selection if "device_luid" in given else {}
            break
    reason = f"{provider.name} was asked for, and its options choose the device."
    return Placement(provider, defaults, reason)
