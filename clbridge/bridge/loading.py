"""From a path, bytes or a ModelProto to a running ONNX Runtime session."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyopencl as cl

from clbridge.bridge import starting
from clbridge.errors import BridgeError
from clbridge.hardware import providers, runtime
from clbridge.hardware.discovery import placements
from clbridge.hardware.placement import Placement
from clbridge.hardware.runtime import onnxruntime
from clbridge.model.engine import EngineInfo, Node
from clbridge.model.signature import signature_of
from clbridge.model.source import ModelSource, checked_dims, declared_symbols, path_or_bytes

_STOP_SPINNING = "session.force_spinning_stop"
_SPIN_MICROSECONDS = "session.intra_op.spin_duration_us"  # Unknown to 1.24, which ignores it.
_RECORD_NODES = "session.record_ep_graph_assignment_info"

_options_lock = threading.RLock()
# A SessionOptions cannot be copied or reset, so this records what was added to each one.
_applied: weakref.WeakKeyDictionary[Any, tuple[dict[str, int], object]] = (
    weakref.WeakKeyDictionary()
)
# DirectML and WebGPU fail when two threads call them, even in separate sessions.
_exclusive = threading.RLock()


@dataclass(frozen=True)
class RuntimeModel:
    """An ``onnxruntime.InferenceSession``, and what is known of it."""

    session: Any
    provider: providers.Provider
    info: EngineInfo
    dims: dict[str, int]
    #: Held around every call into the provider.
    lock: AbstractContextManager[Any]


def load(
    source: ModelSource,
    provider_choice: providers.ProviderChoice,
    options: Any,
    dims: Mapping[str, int] | None,
    device: cl.Device,
    cpu_fallback: bool,
    share_cores: bool,
) -> RuntimeModel:
    """Build the session for a queue on ``device``.

    ``share_cores`` says that the OpenCL driver runs on the same CPU cores as ONNX Runtime.
    """
    model = path_or_bytes(source)
    named, given = providers.resolve(provider_choice)
    symbols = functools.cache(lambda: declared_symbols(model))
    lengths = checked_dims(dims, symbols()) if dims else {}
    check_options(options)

    *better, last = placements(named, given, device)
    failures: list[str] = []
    for placement in (*better, last):
        placement = replace(placement, reason=" ".join([placement.reason, *failures]))
        if placement.off_device and named is None and not cpu_fallback:
            raise BridgeError(
                "cpu_fallback=False forbids running the model away from the queue's device. "
                f"{placement.reason}"
            )
        # A provider that was named may be meant for a model that never needs the late library.
        probed = named is None and placement.provider.loads_late
        if probed and (why := starting.failure_to_start(placement, given)):
            failures.append(why)
            continue
        try:
            session = _start(model, placement, given, options, lengths, share_cores)
            break
        except BridgeError as error:
            if placement.provider is last.provider:
                raise
            failures.append(str(error))

    provider, nodes = placement.provider, _cpu_nodes(session, placement.provider)
    if nodes != () and not cpu_fallback:
        raise BridgeError(_forbidden(provider, nodes))
    concerns = [runtime.mixed_flavours()]
    if placement.off_device or failures:
        concerns.append(
            f"{placement.reason} To choose the device yourself, pass provider=(name, options)."
        )
    if nodes and set(_assignment(session)) == {providers.CPU.runtime_name}:
        concerns.append(
            f"The {provider.name} provider took none of the model's nodes, so all run on the CPU."
        )
    for concern in filter(None, concerns):
        warnings.warn(concern, RuntimeWarning, stacklevel=4)
    info = EngineInfo(
        signature_of(session, lambda name: name in (symbols() or ())),
        provider.name,
        placement.options | given,
        placement.reason,
        nodes,
    )
    return RuntimeModel(session, provider, info, lengths, _lock(provider))


def check_options(options: Any) -> None:
    if not isinstance(options, onnxruntime().SessionOptions | None):
        raise TypeError(
            f"options must be an onnxruntime.SessionOptions, got {type(options).__name__}"
        )


def _lock(provider: providers.Provider) -> AbstractContextManager[Any]:
    return _exclusive if provider.exclusive else contextlib.nullcontext()


def _start(
    model: Path | bytes,
    placement: Placement,
    given: providers.Settings,
    options: Any,
    dims: dict[str, int],
    share_cores: bool,
) -> Any:
    ort, provider = onnxruntime(), placement.provider
    options = options or ort.SessionOptions()
    starting.check_no_graph_capture(provider, given, options)
    with _options_lock:
        chosen = _configure(options, placement, given, dims, share_cores)
    failure, said = None, "ONNX Runtime would have used the CPU instead. Its log has the cause."
    with _lock(provider):
        try:
            source = str(model) if isinstance(model, Path) else model
            session = starting.create(provider, source, options, chosen)
            # If a provider fails to start, ONNX Runtime may only log that and use the CPU.
            if session.get_providers()[0] == provider.runtime_name:
                starting.started(provider, placement.options | given)
                return session
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            failure, said = error, runtime.message(error)
        if provider is not providers.CPU and (why := starting.failure_to_start(placement, given)):
            raise BridgeError(why) from failure
    described = f"the model {str(model)!r}" if isinstance(model, Path) else "the model"
    raise BridgeError(
        f"ONNX Runtime {ort.__version__} could not load {described} on the {provider.name} "
        f"provider: {said}{_hint(model, said)}"
    ) from failure


def _configure(
    options: Any,
    placement: Placement,
    given: providers.Settings,
    dims: dict[str, int],
    share_cores: bool,
) -> list[Any] | None:
    provider = placement.provider
    old_dims, old_plugin = _applied.get(options, ({}, None))
    plugin = provider, placement.options | given
    chosen = starting.attach(placement, given, options)
    if (old_dims and old_dims != dims) or (chosen is None and old_plugin not in (None, plugin)):
        raise ValueError(
            "These options already hold the dims or the plugin provider of an earlier Session, and "
            "ONNX Runtime cannot remove them. Pass a new SessionOptions."
        )
    if not old_dims:
        for name, length in dims.items():
            options.add_free_dimension_override_by_name(name, length)
    _applied[options] = dims, plugin if chosen is None else old_plugin
    if share_cores:
        # By default, ONNX Runtime's threads spin long after a run, and starve the OpenCL driver's
        # threads. A waiting thread should also give up its core soon during a run: in a stream, the
        # thread that it waits for may have lost its core to a kernel.
        _set_default(options, _STOP_SPINNING)
        _set_default(options, _SPIN_MICROSECONDS, "100")
    if provider is not providers.CPU:
        _set_default(options, _RECORD_NODES)
    return chosen


def _set_default(options: Any, key: str, value: str = "1") -> None:
    try:
        options.get_session_config_entry(key)
    except RuntimeError:  # Not set by the caller.
        options.add_session_config_entry(key, value)


def _assignment(session: Any) -> dict[str, list[Node]]:
    nodes: dict[str, list[Node]] = {}
    for part in session.get_provider_graph_assignment_info():
        nodes.setdefault(part.ep_name, []).extend(Node(n.name, n.op_type) for n in part.get_nodes())
    return nodes


def _cpu_nodes(session: Any, provider: providers.Provider) -> tuple[Node, ...] | None:
    if provider is providers.CPU:
        return ()
    try:
        return tuple(_assignment(session).get(providers.CPU.runtime_name, ()))
    except Exception:  # The caller has turned the record off.
        return None


def _forbidden(provider: providers.Provider, nodes: tuple[Node, ...] | None) -> str:
    if nodes is None:
        return (
            "cpu_fallback=False needs ONNX Runtime's record of where each node runs, which your "
            f"options turn off. Leave {_RECORD_NODES} unset."
        )
    listing = ", ".join(f"{op} {name!r}" if name else op for name, op in nodes[:8])
    return (
        f"cpu_fallback=False, but the {provider.name} provider leaves {len(nodes)} node(s) to the "
        f"CPU: {listing}{', ...' * (len(nodes) > 8)}. Replace those operators, or pass "
        "cpu_fallback=True. Nodes that only compute shapes go away if you set the free dimensions "
        "with dims=."
    )


def _hint(model: Path | bytes, message: str) -> str:
    if "protobuf" in message.lower():
        return " Check that it is a whole ONNX file, and not a Git LFS pointer or a web page."
    if isinstance(model, bytes) and "external" in message.lower():
        return " A model with external weights must be passed as a path."
    return ""
