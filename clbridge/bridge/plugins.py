"""Providers that come as plugins: registering one, and picking among the devices that it offers."""

from __future__ import annotations

import json
import threading
from typing import Any

from clbridge.errors import BridgeError, require
from clbridge.hardware.from_runtime import is_plugins
from clbridge.hardware.placement import Placement, luid_option
from clbridge.hardware.providers import OPENVINO, Provider, Settings
from clbridge.hardware.runtime import onnxruntime

_lock = threading.RLock()


def offers_of(provider: Provider) -> list[Any]:
    """List the devices that a provider's plugin offers, and register the plugin if needed."""
    ort = onnxruntime()

    def listed() -> list[Any]:
        offers = (offer for offer in ort.get_ep_devices() if offer.ep_name == provider.runtime_name)
        return [offer for offer in offers if is_plugins(offer)]

    if provider.on_host:
        return []
    with _lock:
        if listed() or not provider.plugin:
            return listed()
        if provider.runtime_name in ort.get_available_providers():  # Built in.
            return []
        plugin = require(provider.plugin, f"The {provider.name} provider", provider.package)
        try:
            ort.register_execution_provider_library(provider.name, plugin.get_library_path())
        except Exception as error:
            raise BridgeError(
                f"The {provider.name} plugin did not load: {error} Upgrade ONNX Runtime and "
                f"{provider.package}."
            ) from error
        if not listed():
            ort.unregister_execution_provider_library(provider.name)
            raise BridgeError(
                f"The {provider.name} provider found no device. It needs {provider.needs}."
            )
        return listed()


def choose(placement: Placement, given: Settings, offers: list[Any]) -> tuple[Any, Settings]:
    """Return the offered device to use, and the options to start it with."""
    provider, settings = placement.provider, placement.options | given
    if provider is OPENVINO:
        offer = _offer_for(placement, {}, _meant_by_openvino_options(given, offers))
        return offer, _for_openvino_plugin(settings, offer)
    # A plugin that the user registered takes its device from the offer, and may refuse the options
    # that clbridge would add.
    return _offer_for(placement, given, offers), settings if provider.plugin else given


def _offer_for(placement: Placement, given: Settings, offers: list[Any]) -> Any:
    device, numbered = placement.device, {o.ep_options.get("device_id"): o for o in offers}
    if "device_id" in given and None not in numbered:
        if given["device_id"] not in numbered:
            raise BridgeError(
                f"The {placement.provider.name} provider has no device_id {given['device_id']}. "
                f"Choose from {', '.join(numbered)}."
            )
        return numbered[given["device_id"]]
    if device is None:
        return offers[0]
    alike = [offer for offer in offers if offer.device.type.name.lower() == device.kind]
    names = {str(fact) for fact in (*device.known("luid"), *device.known("pci"))}
    for offer in alike:
        facts = offer.device.metadata
        another = "LUID" in facts and device.known("luid") and facts["LUID"] not in names
        named = names & {facts.get("LUID"), facts.get("pci_bus_id")}
        if named or (len(alike) == 1 and not another):
            return offer
    # Its options choose the device instead.
    if alike and placement.provider.told_apart_by == "power":
        return alike[0]
    raise BridgeError(
        f"The {placement.provider.name} provider does not offer {device.name}. "
        f"It needs {placement.provider.needs}."
    )


def _meant_by_openvino_options(given: Settings, offers: list[Any]) -> list[Any]:
    """Filter the offers by the options that choose a device, which OpenVINO's plugin ignores."""

    def names(offer: Any) -> set[tuple[str, str]]:
        name, luid = offer.ep_metadata["ov_device"], int(offer.device.metadata.get("LUID", 0))
        return {
            ("device_type", name.lower()),
            ("device_type", name.lower().partition(".")[0]),
            ("device_luid", luid_option(luid)),
        }

    wanted = {key: value for key, value in given.items() if key in OPENVINO.selectors}
    found = [o for o in offers if {(k, v.lower()) for k, v in wanted.items()} <= names(o)]
    if not found:
        offered = ", ".join(repr(offer.ep_metadata["ov_device"]) for offer in offers)
        raise BridgeError(
            f"The openvino plugin has no device for {wanted}. Its device_type can be "
            f"{offered}. The provider needs {OPENVINO.needs}."
        )
    return found


def _for_openvino_plugin(settings: Settings, offer: Any) -> Settings:
    """Adapt the options to the plugin, which takes the precision only inside ``load_config``."""
    kept = {key: value for key, value in settings.items() if key not in OPENVINO.selectors}
    if kept.get("precision") == "ACCURACY" and "load_config" not in kept:
        kind = offer.ep_metadata["ov_device"].partition(".")[0]
        kept["load_config"] = json.dumps({kind: {"EXECUTION_MODE_HINT": kept.pop("precision")}})
    return kept
