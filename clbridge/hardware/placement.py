"""Choosing a provider, and the options that put it on the queue's own device. All pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from clbridge.errors import BridgeError
from clbridge.hardware.matching import Unit
from clbridge.hardware.providers import CPU, PROVIDERS, Provider, Settings
from clbridge.hardware.sightings import MICROSOFT, VENDORS


@dataclass(frozen=True)
class Placement:
    provider: Provider
    #: The options that clbridge adds, which choose the device.
    aim: Settings
    #: Why this provider and this device, as a sentence.
    reason: str
    unit: Unit | None = None
    #: Whether the model will not run on the GPU that the queue is on.
    astray: bool = False


def _suits(provider: Provider, unit: Unit) -> bool:
    if any(s.within == provider.runtime_name for s in unit.sightings) and not provider.kinds:
        return True
    vendor = unit.first("vendor")
    # DirectML refuses Windows' own software adapter.
    if unit.kind not in provider.kinds or (unit.kind, vendor) == ("software", MICROSOFT):
        return False
    return unit.kind == "cpu" or provider.vendor in (None, vendor)


def luid_option(luid: int) -> str:
    """A LUID as ``device_luid`` spells it."""
    return luid.to_bytes(8, "little").hex()


def aim(provider: Provider, unit: Unit, units: Sequence[Unit]) -> Settings | str | None:
    """The options that put ``provider`` on ``unit``; or why nobody can tell; or None if it
    cannot run there."""
    if not _suits(provider, unit):
        return None
    settings = dict(provider.kinds.get(unit.kind, {}))
    if source := provider.numbered_by:
        number = unit.number(source)
        return unit.doubt(source) if number is None else settings | {"device_id": str(number)}
    rivals = [u for u in units if u is not unit and u.kind == unit.kind and _suits(provider, u)]
    if not rivals or not provider.kinds:
        return settings
    if provider.told_apart_by == "luid" and (luid := unit.first("luid")):
        return settings | {"device_luid": luid_option(luid)}
    integrated = unit.first("integrated")
    if (
        provider.told_apart_by == "power"
        and integrated is not None
        and all(rival.first("integrated") is (not integrated) for rival in rivals)
    ):
        return settings | {"powerPreference": "low-power" if integrated else "high-performance"}
    return f"its options do not tell this device from {rivals[0].name}"


def _on_own_device(provider: Provider, unit: Unit, settings: Settings) -> str:
    if provider.numbered_by is None:
        return f"{unit.name}, the queue's own device"
    how = unit.matched_by.get(provider.numbered_by) or unit.matched_by.get("onnxruntime")
    return f"{unit.name}, the queue's own device: device_id {settings['device_id']}, by {how}"


def automatic(own: Unit, units: Sequence[Unit], installed: Sequence[Provider]) -> list[Placement]:
    """What ``provider="auto"`` tries, in order. The last is always the CPU provider."""
    found, obstacles = [], []
    for provider in installed:
        if own.kind not in provider.auto or provider is CPU:
            continue
        settings = aim(provider, own, units)
        if isinstance(settings, dict):
            where = _on_own_device(provider, own, settings)
            reason = f"{provider.name} is the best installed provider for {where}."
            found.append(Placement(provider, settings, reason, own))
        elif settings:
            obstacles.append(f"{provider.name} is not sure to take it: {settings}")
        elif _suits(provider, own):
            obstacles.append(f"{provider.name} does not list it")
    if own.kind != "gpu":
        what = "the CPU" if own.kind == "cpu" else f"{own.name}, which is not a real GPU"
        return [*found, Placement(CPU, {}, f"The queue's device is {what}.")]
    if not (found or obstacles):
        wanted = (p for p in PROVIDERS if "gpu" in p.auto and _could_serve(p, own))
        obstacles.append(
            "no installed provider can use it. These can: "
            + ", ".join(f"{p.name} ({p.package.split()[0].rstrip(',')})" for p in wanted)
        )
    reason = f"The queue is on {own.name}, but the model runs on the CPU"
    reason += f": {'; '.join(obstacles)}." if obstacles else "."
    return [*found, Placement(CPU, {}, reason, astray=True)]


def _could_serve(provider: Provider, unit: Unit) -> bool:
    on_windows = unit.number("directml") is not None or unit.doubt("directml")
    return _suits(provider, unit) and bool(provider.numbered_by != "directml" or on_windows)


def named(provider: Provider, own: Unit, units: Sequence[Unit]) -> Placement:
    """Where a provider goes that the caller names without choosing a device."""
    settings = aim(provider, own, units) if own.kind != "software" else None
    if isinstance(settings, dict):
        where = _on_own_device(provider, own, settings)
        return Placement(provider, settings, f"{provider.name} was asked for, on {where}.", own)
    if settings:
        raise BridgeError(
            f"The queue is on {own.name}, and {provider.name} is not sure to take it: {settings}. "
            f"Choose one yourself: provider=({provider.name!r}, {{{provider.selectors[0]!r}: ...}})"
        )
    vendor = VENDORS.get(provider.vendor or 0)
    lack = f"{provider.name} was asked for. It does not list {own.name}, the queue's device"
    if vendor and own.kind == "gpu" and not _suits(provider, own):
        lack = f"{provider.name} was asked for. It takes no GPU but {vendor}'s, and the queue is "
        lack += f"on {own.name}"
    for unit in units:
        settings = aim(provider, unit, units) if unit.kind != "software" else None
        if isinstance(settings, dict):
            reason = f"{lack}, so it runs on {unit.name}."
            return Placement(provider, settings, reason, unit, astray=own.kind == "gpu")
    reason = f"{lack}, so it chooses a device itself."
    return Placement(provider, {}, reason, astray=own.kind == "gpu" and bool(provider.kinds))


def chosen(provider: Provider, given: Settings) -> Placement:
    """The caller's options choose the device. The other defaults for its kind still hold."""
    defaults: Settings = {}
    for settings in provider.kinds.values():
        selection = {key: value for key, value in settings.items() if key in provider.selectors}
        if len(provider.kinds) == 1 or all(
            given.get(key, value).startswith(value) for key, value in selection.items()
        ):
            # A LUID picks among the devices of one kind, so that kind must be said too.
            defaults = {k: v for k, v in settings.items() if k not in selection}
            defaults |= selection if "device_luid" in given else {}
            break
    return Placement(provider, defaults, f"{provider.name} was asked for, with its device.")
