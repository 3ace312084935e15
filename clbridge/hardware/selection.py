"""``default_queue``: choosing an OpenCL device for a program that has none."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import pyopencl as cl

from clbridge.errors import BridgeError, integer
from clbridge.hardware.listing import drivers_of
from clbridge.hardware.matching import Unit
from clbridge.hardware.survey import survey
from clbridge.opencl import drivers

_lock = threading.RLock()
# On Intel's runtime a queue does not keep its context alive, so both are held.
_defaults: dict[cl.Device, tuple[cl.Context, cl.CommandQueue]] = {}
_chosen: dict[tuple[int | str | None, str], cl.Device] = {}


def default_queue(device: int | str | None = None) -> cl.CommandQueue:
    """Return an in-order queue, for programs that have none of their own.

    ``device`` is an index in ``devices()``, a part of a name, ``"cpu"``, ``"high-performance"`` or
    ``"minimum-power"``. Without it, the device is the one that ``PYOPENCL_CTX`` names; otherwise
    the fastest GPU, Intel's CPU runtime or any other, in that order. Every call that arrives at
    the same device returns the same queue, which lives as long as the process. It never prompts.

    >>> queue = cb.default_queue("high-performance")
    """
    if isinstance(device, str):
        # Two digits are an index, as from a settings file. More are a name, such as "4070".
        device = int(device) if len(device) < 3 and device.isdecimal() else device
    elif device is not None:
        if not hasattr(device, "__index__"):
            raise TypeError(
                f"device must be an index from devices(), a name or a kind; got {device!r}. "
                "For a cl.Device, make a cl.Context and a queue yourself."
            )
        device = integer("device", device, 0)
    key = device, os.environ.get("PYOPENCL_CTX", "").strip()
    with _lock:
        if key not in _chosen:
            _chosen[key] = _choose(*key)
        chosen = _chosen[key]
        if chosen not in _defaults:
            try:
                context = cl.Context([chosen])
                _defaults[chosen] = context, cl.CommandQueue(context)
            except cl.Error as error:
                raise BridgeError(
                    f"{chosen.name.strip()} did not open: {error}. "
                    "Choose another of the devices that `clbridge devices` lists."
                ) from error
        return _defaults[chosen][1]


def _choose(wanted: int | str | None, variable: str) -> cl.Device:
    if wanted is None and variable:
        return drivers.requested_device(variable)
    if wanted is not None:
        # Only an index needs every source. The CUDA driver would be a needless guest.
        unit = select(wanted, survey() if isinstance(wanted, int) else survey(["embedded"]))
    else:
        # With a GPU at hand the embedded runtime, which is large, is never loaded.
        usable = [u for u in survey(()) if u.kind == "gpu" and u.seen_by("opencl")] or sorted(
            (u for u in survey(["embedded"]) if u.seen_by("opencl")), key=lambda u: u.kind != "cpu"
        )
        if not usable:
            raise BridgeError(drivers.no_driver_message())
        unit = _natively(usable)[0]
    device: cl.Device = drivers_of(unit)[0].handle
    return device


def _natively(units: list[Unit]) -> list[Unit]:
    """Those with a driver of their own, if any has. Microsoft's layer over Direct3D is slow."""
    return [u for u in units if drivers_of(u)[0].handle.platform.name != "OpenCLOn12"] or units


def select(wanted: int | str, units: Sequence[Unit]) -> Unit:
    listing = "; ".join(f"{index} ({unit.name})" for index, unit in enumerate(units))
    text = str(wanted).strip().lower()
    kind = text.replace("_", "-").replace(" ", "-")
    if kind in ("gpu", "high-performance", "minimum-power"):
        gpus = [unit for unit in units if unit.kind == "gpu" and unit.seen_by("opencl")]
        if not gpus:
            raise BridgeError(
                f"{wanted!r} asks for a GPU, and none has an OpenCL driver. Install the GPU's "
                f"driver, or choose from: {listing}"
            )
        if kind != "minimum-power":
            return gpus[0]
        return ([unit for unit in gpus if unit.first("integrated")] or gpus)[-1]
    if kind == "cpu":
        found = [unit for unit in units if unit.kind == "cpu"]
    elif isinstance(wanted, int):
        found = list(units[wanted : wanted + 1])
    else:
        names = {unit: [name.lower() for name in unit.known("name")] for unit in units}
        found = [unit for unit in units if text in names[unit]] or [
            unit for unit in units if text and any(text in name for name in names[unit])
        ]
    found = [unit for unit in found if unit.seen_by("opencl")] or found
    if len(found) != 1:
        raise ValueError(
            f"{wanted!r} matches {len(found) or 'no'} devices. Pass 'cpu', 'high-performance', "
            f"'minimum-power', or an index or a name from: {listing}"
        )
    if not found[0].seen_by("opencl"):
        cure = drivers.no_driver_cure() if found[0].kind == "cpu" else "Install its maker's driver."
        raise BridgeError(f"{found[0].name} has no OpenCL driver. {cure}")
    return found[0]
