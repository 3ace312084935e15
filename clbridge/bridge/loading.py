"""From a path, bytes or a ModelProto to a running ONNX Runtime session."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from clbridge.bridge import providers
from clbridge.bridge.declared import declared_symbols
from clbridge.bridge.runtime import onnxruntime
from clbridge.bridge.signature import Signature
from clbridge.errors import BridgeError, integer

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_STOP_SPINNING = "session.force_spinning_stop"
_RECORD_NODES = "session.record_ep_graph_assignment_info"

_options_lock = threading.Lock()
# ONNX Runtime's options can be neither copied nor undone, so what went into them is remembered.
_applied: weakref.WeakKeyDictionary[Any, tuple[dict[str, int], object]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Model:
    session: Any
    provider: providers.Provider
    signature: Signature
    dims: dict[str, int]


def load(
    source: ModelSource,
    provider_choice: providers.ProviderChoice,
    options: Any,
    dims: Mapping[str, int] | None,
    *,
    share_cores: bool,
) -> Model:
    """Build the session. ``share_cores`` says that the OpenCL device is the CPU too."""
    model = _path_or_bytes(source)
    provider, settings = providers.resolve(provider_choice)
    symbols = functools.cache(lambda: declared_symbols(model))
    lengths = _checked_dims(dims, symbols()) if dims else {}

    ort = onnxruntime()
    if options is None:
        options = ort.SessionOptions()
    elif not isinstance(options, ort.SessionOptions):
        raise TypeError(
            f"options must be an onnxruntime.SessionOptions, got {type(options).__name__}"
        )
    described = f"the model {str(model)!r}" if isinstance(model, Path) else "the model"
    try:
        with _options_lock:
            chosen = _configure(options, provider, settings, lengths, share_cores)
        with providers.exclusive_lock if provider.exclusive else contextlib.nullcontext():
            session = ort.InferenceSession(
                str(model) if isinstance(model, Path) else model, options, chosen, enable_fallback=0
            )
    except (BridgeError, _ReusedOptions):
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
        raise BridgeError(
            f"ONNX Runtime {ort.__version__} could not load {described} on the {provider.name} "
            f"provider: {str(error).strip()}{_hint(model, str(error))}"
        ) from error
    # A provider that fails to start leaves a warning and the CPU.
    if session.get_providers()[0] != provider.runtime_name:
        raise BridgeError(
            f"The {provider.name} provider did not start, and ONNX Runtime would have used "
            f"{session.get_providers()[0]}. Its log has the cause, often a missing driver or "
            "library. To run on the CPU, pass provider='cpu'."
        )
    if not provider.on_host:
        _warn_if_idle(session, provider)
    signature = Signature(session, lambda name: name in (symbols() or ()))
    return Model(session, provider, signature, lengths)


class _ReusedOptions(ValueError):
    pass


def _configure(
    options: Any,
    provider: providers.Provider,
    settings: dict[str, str],
    dims: dict[str, int],
    share_cores: bool,
) -> list[Any] | None:
    old_dims, old_plugin = _applied.get(options, ({}, None))
    plugin = (provider, settings) if provider.plugin else None
    if (old_dims and old_dims != dims) or (old_plugin and old_plugin != plugin):
        raise _ReusedOptions(
            "These options keep the dims or the plugin provider of an earlier Session, which "
            "ONNX Runtime cannot take back. Pass a new SessionOptions."
        )
    chosen = providers.attach(provider, settings, options)
    if not old_dims:
        for name, length in dims.items():
            options.add_free_dimension_override_by_name(name, length)
    _applied[options] = dims, plugin
    if share_cores:
        # ONNX Runtime's threads otherwise spin long after a run, and starve the OpenCL driver's.
        _set_default(options, _STOP_SPINNING)
    if not provider.on_host:
        _set_default(options, _RECORD_NODES)
    return chosen


def _set_default(options: Any, key: str) -> None:
    try:
        options.get_session_config_entry(key)
    except RuntimeError:  # Not set by the caller.
        options.add_session_config_entry(key, "1")


def _warn_if_idle(session: Any, provider: providers.Provider) -> None:
    try:
        used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    except Exception:  # The caller has turned the record off.
        return
    if used and provider.runtime_name not in used:
        warnings.warn(
            f"The {provider.name} provider took none of the model's nodes, so all run on the CPU.",
            RuntimeWarning,
            stacklevel=4,
        )


def _path_or_bytes(source: Any) -> Path | bytes:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise ValueError(f"The model {str(path)!r} {problem}. Pass the path of an .onnx file.")
        return path
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "SerializeToString") and hasattr(source, "graph"):
        try:
            return bytes(source.SerializeToString())
        except Exception as error:
            raise ValueError(
                f"The ModelProto could not be serialised ({error}). If it is over 2 GB, save it "
                "with save_as_external_data=True and pass the path."
            ) from error
    raise TypeError(
        f"model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
    )


def _checked_dims(dims: Mapping[str, int], symbols: dict[str, list[str]] | None) -> dict[str, int]:
    if not isinstance(dims, Mapping):
        raise TypeError(f"dims must map names to lengths, such as {{'batch': 1}}; got {dims!r}")
    if symbols is not None:
        known = sorted({symbol for names in symbols.values() for symbol in names})
        for name in dims:
            if name not in known:
                raise ValueError(
                    f"dims names {name!r}, but the model's free dimensions are "
                    f"{', '.join(map(repr, known)) or 'none'}."
                )
    return {name: integer(f"dims[{name!r}]", length, 0) for name, length in dims.items()}


def _hint(model: Path | bytes, message: str) -> str:
    if "protobuf" in message.lower():
        return " Check that it is a whole ONNX file, and not a Git LFS pointer or a web page."
    if isinstance(model, bytes) and "external" in message.lower():
        return " A model with external weights must be passed as a path."
    return ""
