"""The table of execution providers, and how a caller's choice is looked up in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from clbridge.hardware.reports import AMD, APPLE, INTEL, NVIDIA, QUALCOMM

Settings: TypeAlias = dict[str, str]
ProviderChoice: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Provider:
    name: str
    runtime_name: str
    #: What to install if it is missing.
    package: str
    #: What else it needs in order to start.
    needs: str = "its own drivers and libraries"
    #: The kinds of device that it can use, each with the options that choose that kind.
    kinds: Mapping[str, Settings] = field(default_factory=lambda: {"gpu": {}})
    #: The vendor whose GPUs and NPUs it supports, or None if it supports any vendor's.
    vendor: int | None = None
    #: The API whose numbering its ``device_id`` follows.
    numbered_by: Literal["directml", "cuda", "hip"] | None = None
    #: How it selects one of several GPUs, if it has no ``device_id``.
    told_apart_by: Literal["luid", "power"] | None = None
    #: The options with which a caller chooses the device.
    selectors: tuple[str, ...] = ("device_id",)
    #: The kinds of device for which ``"auto"`` considers it.
    auto: tuple[str, ...] = ("gpu",)
    #: Whether it computes in host memory. Any other uploads inputs and downloads outputs.
    on_host: bool = False
    #: Whether an output can stay in its GPU's memory for the next run.
    resident: bool = False
    #: The module of a provider that is registered as a plugin.
    plugin: str | None = None
    #: Whether the process may make only one call into it at a time.
    exclusive: bool = False
    #: Whether its first session fixes the device for the whole process.
    one_device: bool = False
    #: Whether it loads a library only when the first convolution runs.
    loads_late: bool = False
    #: The provider that takes the nodes that this one lacks, on the same device.
    fallback: Provider | None = None


_CUDA_LIBRARIES = (
    "NVIDIA's driver, and the CUDA and cuDNN that it was built for: "
    'pip install "onnxruntime-gpu[cuda,cudnn]"'
)

CPU = Provider(
    "cpu", "CPUExecutionProvider", "onnxruntime", kinds={"cpu": {}}, auto=("cpu",), on_host=True
)
CUDA = Provider(
    "cuda",
    "CUDAExecutionProvider",
    "onnxruntime-gpu[cuda,cudnn]",
    _CUDA_LIBRARIES,
    vendor=NVIDIA,
    numbered_by="cuda",
    resident=True,
    loads_late=True,
)
#: clbridge's own provider. It is not one of ONNX Runtime's, so ``PROVIDERS`` leaves it out.
OPENCL = Provider("opencl", "opencl", "clbridge", kinds={}, selectors=(), auto=())
DIRECTML = Provider(
    "directml",
    "DmlExecutionProvider",
    "onnxruntime-directml or onnxruntime-windowsml, which exist for Windows only",
    "a GPU with a Direct3D 12 driver, at a device_id that `clbridge devices` lists",
    kinds={"gpu": {}, "software": {}},
    numbered_by="directml",
    selectors=("device_id", "performance_preference", "device_filter"),
    resident=True,
    exclusive=True,
)
OPENVINO = Provider(
    "openvino",
    "OpenVINOExecutionProvider",
    "onnxruntime-ep-openvino",
    "an Intel device and its driver; onnxruntime-openvino, on Windows, also needs the matching "
    "openvino package",
    # Without precision=ACCURACY, OpenVINO runs a float32 model in float16 on a GPU.
    kinds={
        "gpu": {"device_type": "GPU", "precision": "ACCURACY"},
        "npu": {"device_type": "NPU"},
        "cpu": {"device_type": "CPU"},
    },
    vendor=INTEL,
    told_apart_by="luid",
    selectors=("device_type", "device_id", "device_luid"),
    plugin="onnxruntime_ep_openvino",
)
#: In the order in which ``"auto"`` tries them.
PROVIDERS = (
    CUDA,
    # "auto" skips TensorRT. The wheel lists it even if its libraries are missing, and building an
    # engine takes minutes.
    Provider(
        "tensorrt",
        "TensorrtExecutionProvider",
        "onnxruntime-gpu",
        f"TensorRT's libraries on the path, {_CUDA_LIBRARIES}",
        vendor=NVIDIA,
        numbered_by="cuda",
        auto=(),
        resident=True,
        fallback=CUDA,
    ),
    Provider(
        "migraphx",
        "MIGraphXExecutionProvider",
        "onnxruntime-migraphx",
        "ROCm with MIGraphX",
        vendor=AMD,
        numbered_by="hip",
        resident=True,
    ),
    DIRECTML,
    OPENVINO,
    Provider(
        "coreml",
        "CoreMLExecutionProvider",
        "onnxruntime, on macOS",
        "macOS",
        kinds={"gpu": {"MLComputeUnits": "CPUAndGPU", "ModelFormat": "MLProgram"}},
        vendor=APPLE,
        selectors=("MLComputeUnits",),
    ),
    # "auto" skips QNN, because its GPU back end takes only models with fixed shapes.
    Provider(
        "qnn",
        "QNNExecutionProvider",
        "onnxruntime-qnn",
        "a Snapdragon, and its drivers",
        kinds={"gpu": {"backend_type": "gpu"}, "npu": {"backend_type": "htp"}},
        vendor=QUALCOMM,
        selectors=("backend_type", "backend_path"),
        auto=(),
        plugin="onnxruntime_qnn",
    ),
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        "onnxruntime-ep-webgpu",
        "a GPU with a Direct3D 12, Vulkan or Metal driver",
        told_apart_by="power",
        selectors=("adapterIndex", "powerPreference"),
        resident=True,
        plugin="onnxruntime_ep_webgpu",
        exclusive=True,
        one_device=True,
    ),
    Provider(
        "acl",
        "ACLExecutionProvider",
        "a build from source with --use_acl, of version 1.31 or earlier: no wheel has it, and "
        "later versions dropped it",
        "an Arm CPU, and the Arm Compute Library",
        kinds={"cpu": {}},
        auto=("cpu",),
        on_host=True,
    ),
    CPU,
)


def by_runtime_name(name: str) -> Provider:
    known = (provider for provider in PROVIDERS if provider.runtime_name == name)
    return next(known, Provider(name, name, f"a build that has {name}", kinds={}, auto=()))


def resolve(choice: ProviderChoice) -> tuple[Provider | None, Settings]:
    """Return the named provider, or None for "auto", and its options as strings."""
    name, options = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, {})
    if not isinstance(name, str) or not isinstance(options, Mapping):
        raise TypeError(
            f"provider must be one name or (name, options), such as ('cuda', {{'device_id': 1}}); "
            f"got {choice!r}"
        )
    settings = {str(key): str(value) for key, value in options.items()}
    if name.lower() == "auto":
        if settings:
            raise ValueError(
                "Provider options belong to one provider, so 'auto' cannot take them. Name the "
                "provider, as in ('cuda', {'device_id': 1}), or leave the options out."
            )
        return None, settings
    if name.lower() == OPENCL.name:
        return OPENCL, settings
    for provider in PROVIDERS:
        if name.lower() in (provider.name, provider.runtime_name.lower()):
            if "device_id" in settings and "device_id" not in provider.selectors:
                raise ValueError(
                    f"{provider.name} has no device_id. Leave it out to run on the queue's own "
                    f"device, or choose one with {' or '.join(map(repr, provider.selectors))}."
                )
            return provider, settings
    if "ExecutionProvider" in name:
        return by_runtime_name(name), settings
    raise ValueError(
        f"Unknown provider {name!r}. Use 'auto', 'opencl', "
        f"{', '.join(repr(p.name) for p in PROVIDERS)}, or a full name from ONNX Runtime, such "
        "as 'XnnpackExecutionProvider'."
    )
