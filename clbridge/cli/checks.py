"""The doctor's checks. Each runs as a process, which takes a JSON request and prints a verdict."""

from __future__ import annotations

import faulthandler
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.bridge import starting
from clbridge.bridge.shared import starting as sharing
from clbridge.cli import devices, families
from clbridge.errors import MatrixUnitWarning
from clbridge.hardware import from_opencl, providers, runtime
from clbridge.hardware.placement import Placement
from clbridge.model import probes
from clbridge.opencl.profiles import profile_of
from clbridge.opencl.queues import info_of

#: This marks the verdict's line, because drivers print to standard output too.
MARK = "clbridge-verdict "

# Each operator has the shapes of its inputs, followed by the shape of its output.
_MODELS: dict[str, list[tuple[int, ...]]] = {
    "Identity": [(3, 37, 41)] * 2,
    "Relu": [(3, 37, 41)] * 2,
    "Add": [(3, 37, 41)] * 3,
    "MatMul": [(33, 47), (47, 29), (33, 29)],
    "Conv": [(1, 4, 20, 24), (8, 4, 3, 3), (1, 8, 18, 22)],
}


class _Skipped(Exception):
    pass


class _Warning(Exception):
    pass


def _difference(got: NDArray[Any], expected: NDArray[Any], tolerance: float) -> str | None:
    if got.shape != expected.shape:
        return f"gave shape {got.shape}, not {expected.shape}"
    wrong = ~(np.abs(got.astype(float) - expected) <= tolerance)
    if not wrong.any():
        return None
    if not got.any():
        return "gave only zeros"
    return (
        f"gave {wrong.sum()} wrong values of {wrong.size}, such as {got[wrong][0]:g} instead "
        f"of {expected[wrong][0]:g}"
    )


def _inventory() -> dict[str, Any]:
    found, names, described = devices.records(), [], "No ONNX Runtime"
    try:
        names = [provider.name for provider in runtime.installed()]
        names.append(providers.OPENCL.name)
        flavour = " and ".join(runtime.flavours()) or "ONNX Runtime"
        described = f"{flavour} {runtime.onnxruntime().__version__}, with {', '.join(names[:-1])}"
    except cb.BridgeError:
        pass
    obstacles = devices.obstacles(found)
    units = {
        f"{driver.platform_index}:{driver.device_index}": profile_of(driver.device).matrix_unit
        for device in cb.devices()
        for driver in device.opencl
    }
    facts = {"runtime": described, "obstacles": obstacles, "matrix_units": units}
    return {"devices": found, "providers": names, **facts}


def _model(queue: cl.CommandQueue, request: dict[str, Any]) -> str:
    name, settings, route = request["provider"], request.get("options", {}), request["route"]
    if route == "svm" and not info_of(queue).svm:
        raise _Skipped("The device has no shared virtual memory.")
    if route == "shared" and (why := sharing.obstacle(queue.device, info_of(queue).unified)):
        raise _Skipped(why)
    provider = providers.resolve(name)[0]
    if provider and provider is not providers.CPU:
        why = starting.failure_to_start(Placement(provider, {}, ""), settings)
        if why:
            # A wheel offers TensorRT whether or not its user has any use for it.
            raise (cb.BridgeError if provider.auto or request.get("named") else _Skipped)(why)
    try:
        carrier = cb.Session(
            queue, probes.accumulator_model(), provider=(name, settings), route=route
        )
    except cb.BridgeError as error:
        # The shared route is off until it is named, so its refusal harms nobody.
        raise (_Warning if route == "shared" else cb.BridgeError)(str(error)) from error
    random, faults, on_cpu = np.random.default_rng(0), [], []
    for operator, shapes in _MODELS.items():
        model = probes.operator_model(operator, *shapes)
        plain = runtime.onnxruntime().InferenceSession(model, None, [providers.CPU.runtime_name])
        try:
            session = cb.Session(queue, model, provider=(name, settings), route=route)
            tensors = {info.name: session.empty(info.name) for info in session.inputs}
            for _ in range(2):  # A provider could keep the first run's inputs.
                # Small whole numbers give exact sums at any precision, float16 included.
                values = {
                    n: random.integers(-4, 5, t.shape).astype("f") for n, t in tensors.items()
                }
                for input_name, tensor in tensors.items():
                    tensor.set(values[input_name])
                got = session.run(tensors)["y"].get()
                if fault := _difference(got, plain.run(None, values)[0], 0.05):
                    faults.append(f"{operator} {fault}, without raising an error.")
                    break
            on_cpu += [operator] * bool(session.cpu_nodes)
        except cb.BridgeError as error:
            faults.append(f"{operator}: {error}")
    try:
        faults += _carrying(carrier)
    except cb.BridgeError as error:
        faults.append(f"State: {error}")
    if faults or len(on_cpu) == len(_MODELS):
        raise cb.BridgeError("\n".join(faults) or "The provider left every operator to the CPU.")
    if name == "auto":
        if session.provider == "cpu" and from_opencl.kind_of(queue.device) == "gpu":
            raise _Warning(session.provider_reason)
        return f"It chose the {session.provider} provider. {session.provider_reason}"
    return f"{', '.join(_MODELS)} and a state agree with the CPU provider" + (
        f", to which it left {', '.join(on_cpu)}" if on_cpu else ""
    )


def _carrying(session: cb.Session) -> list[str]:
    """Check a state that stays on the provider's device, and an output with a free shape."""
    x = np.arange(1, 8, dtype=np.float32)
    state = session.state({"w": "total"}, {"w": 0 * x})
    got = np.stack([session.run(x, state=state)["y"].get() for _ in range(3)])
    fault = _difference(got, np.outer([-1, -2, -3], x), 0.05)
    return [f"A state {fault}, without raising an error."] if fault else []


def _kernels(queue: cl.CommandQueue) -> str:
    random = np.random.default_rng(0)
    planes = random.integers(0, 256, (72, 64), np.uint8)
    chroma = (planes[48:].reshape(24, 32, 2).repeat(2, 0).repeat(2, 1) - 128.0) * 255 / 224
    to_rgb = np.array([[0, -0.187324, 1.8556], [1.5748, -0.468124, 0]])  # BT.709
    rgb = ((planes[:48, :, None] - 16.0) * 255 / 219 + chroma @ to_rgb).clip(0, 255)
    halved = rgb.reshape(24, 2, 32, 2, 3).mean((1, 3)).transpose(2, 0, 1)[None]
    fmt = cb.FrameFormat("nv12", 64, 48, matrix="bt709", range="limited")
    frame, spec = cb.from_dlpack(queue, planes), cb.PreprocessSpec(32, 24, scale=1)
    box_filter = cb.PreprocessSpec(32, 24, scale=1, interpolation="area", antialias=True)
    x = cb.Preprocessor(queue, spec)(frame, fmt)
    picture = cb.to_frame(x, cb.FrameFormat("rgb", 32, 24), spec)
    whole = cb.from_dlpack(queue, np.array([[0, 0, 64, 48]], "f"))

    # The boxes come in equal pairs that lie far apart, so the better box of each pair is kept.
    scores = random.permutation(600).astype("f") + 1
    corners = (np.arange(600) // 2 * 20)[:, None] + np.array([0, 0, 10, 10])
    boxes, on_device = (cb.from_dlpack(queue, a.astype("f")[None]) for a in (corners, scores))
    kept = np.sort(scores.reshape(-1, 2).max(1))[::-1]

    results = {
        "resize": (x, halved, 0.05),
        "antialias": (cb.Preprocessor(queue, box_filter)(frame, fmt), halved, 0.05),
        "crops": (cb.Preprocessor(queue, spec).crops(frame, fmt, whole), halved, 0.05),
        "topk": (cb.topk(on_device, 5)[1][0], np.argsort(-scores)[:5], 0),
        "nms": (cb.nms(boxes, on_device[..., None]).scores[0], kept, 0),
        "class_map": (cb.class_map(x), x.get().argmax(1), 0),
        "to_frame": (cb.wrap(queue, picture, (24, 32, 3)), halved[0].transpose(1, 2, 0), 0.55),
    }
    faults = [
        f"{name} {fault}."
        for name, (tensor, expected, tolerance) in results.items()
        if (fault := _difference(tensor.get(), expected, tolerance))
    ]
    if faults:
        raise cb.BridgeError("\n".join(faults))
    return f"{', '.join(results)} agree with NumPy"


def _families(queue: cl.CommandQueue, request: dict[str, Any]) -> dict[str, Any]:
    """Check several families in one process, since starting one takes longer than a check."""
    try:
        runtime.onnxruntime()
    except cb.BridgeError:
        raise _Skipped("It needs ONNX Runtime. Any flavour will do.") from None

    def one(family: str) -> dict[str, Any]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MatrixUnitWarning)
            detail = families.check(queue, family, request["options"])
        if reasons := [str(w.message) for w in caught if w.category is MatrixUnitWarning]:
            raise _Warning(reasons[0])
        return {"detail": detail}

    return {
        "parts": {family: _judged(functools.partial(one, family)) for family in request["families"]}
    }


def _findings(request: dict[str, Any]) -> dict[str, Any]:
    if request["check"] == "inventory":
        return _inventory()
    os.environ["PYOPENCL_CTX"] = request["opencl"]
    queue = cb.default_queue()
    if request["check"] == "families":
        return _families(queue, request)
    return {"detail": _kernels(queue) if request["check"] == "kernels" else _model(queue, request)}


def verdict(request: dict[str, Any]) -> dict[str, Any]:
    return _judged(lambda: _findings(request))


def _judged(check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"status": "ok", **check()}
    except (_Skipped, _Warning) as reason:
        status = "skipped" if isinstance(reason, _Skipped) else "WARNING"
        return {"status": status, "detail": str(reason)}
    except Exception as error:  # Whatever went wrong belongs in the report.
        named = "" if isinstance(error, cb.BridgeError) else f"{type(error).__name__}: "
        return {"status": "FAILED", "detail": f"{named}{error}"}


if __name__ == "__main__":
    if sys.platform == "win32":
        import msvcrt

        # Python makes standard error binary, and ONNX Runtime's log then reaches it as UTF-16.
        # In text mode the log stops at a character outside the code page, so only this process
        # uses it.
        msvcrt.setmode(2, os.O_TEXT)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    print(f"\n{MARK}{json.dumps(verdict(json.loads(sys.argv[1])))}", flush=True)
