"""Execution providers, as a table, and attaching one to a session that is being built."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from clbridge.bridge.runtime import onnxruntime
from clbridge.errors import BridgeError, require

ProviderChoice: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Provider:
    name: str
    runtime_name: str
    #: The package to install.
    package: str
    #: Whether it computes in host memory. Any other uploads inputs and downloads outputs.
    on_host: bool = False
    #: The module of a provider that is registered as a plugin.
    plugin: str | None = None
    #: Whether the process may make only one call into it at a time.
    exclusive: bool = False


CPU = Provider("cpu", "CPUExecutionProvider", "onnxruntime", on_host=True)
PROVIDERS = (
    CPU,
    Provider("directml", "DmlExecutionProvider", "onnxruntime-directml", exclusive=True),
    Provider("cuda", "CUDAExecutionProvider", "onnxruntime-gpu"),
    Provider("tensorrt", "TensorrtExecutionProvider", "onnxruntime-gpu"),
    Provider("openvino", "OpenVINOExecutionProvider", "onnxruntime-openvino"),
    Provider(
        "webgpu", "WebGpuExecutionProvider", "onnxruntime-ep-webgpu", plugin="onnxruntime_ep_webgpu"
    ),
)

#: Held around every call into an exclusive provider.
exclusive_lock = threading.RLock()
_plugin_lock = threading.Lock()


def resolve(choice: ProviderChoice) -> tuple[Provider, dict[str, str]]:
    """The provider that the caller names, and its options as ONNX Runtime takes them."""
    name, options = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, {})
    if not isinstance(name, str) or not isinstance(options, Mapping):
        raise TypeError(
            f"provider must be one name or (name, options), such as ('cuda', {{'device_id': 1}}); "
            f"got {choice!r}"
        )
    settings = {str(key): str(value) for key, value in options.items()}
    if name.lower() == "auto":
        if settings:
            raise ValueError("Provider options need a named provider, not 'auto'")
        return CPU, settings
    for provider in PROVIDERS:
        if name.lower() in (provider.name, provider.runtime_name.lower()):
            return provider, settings
    if name.endswith("ExecutionProvider"):
        return Provider(name, name, f"a build of ONNX Runtime that has {name}"), settings
    raise ValueError(
        f"Unknown provider {name!r}. Use 'auto', "
        f"{', '.join(repr(p.name) for p in PROVIDERS)}, or ONNX Runtime's own name for one."
    )


def attach(provider: Provider, settings: dict[str, str], options: Any) -> list[Any] | None:
    """Return the ``providers`` of an ``InferenceSession``; a plugin goes into ``options``."""
    ort = onnxruntime()
    if provider.plugin and (devices := _plugin_devices(provider, provider.plugin)):
        if not options.has_providers():
            options.add_provider_for_devices(devices[:1], settings)
        return None
    if provider.runtime_name not in ort.get_available_providers():
        raise BridgeError(
            f"The {provider.name} provider is not installed: ONNX Runtime {ort.__version__} here "
            f"has {', '.join(ort.get_available_providers())}. Uninstall that flavour, then "
            f"install {provider.package}."
        )
    return [(provider.runtime_name, settings)]


def _plugin_devices(provider: Provider, module: str) -> list[Any]:
    ort = onnxruntime()

    def listed() -> list[Any]:
        return [d for d in ort.get_ep_devices() if d.ep_name == provider.runtime_name]

    with _plugin_lock:
        if not listed() and provider.runtime_name not in ort.get_available_providers():
            plugin = require(module, f"The {provider.name} provider", provider.package)
            ort.register_execution_provider_library(provider.name, plugin.get_library_path())
            if not listed():
                ort.unregister_execution_provider_library(provider.name)
                raise BridgeError(
                    f"The {provider.name} provider found no device. Install the GPU's driver."
                )
        return listed()
