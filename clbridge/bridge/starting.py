"""Starting one provider: attaching it to a session, and finding out why if it will not start."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from clbridge.bridge import plugins
from clbridge.bridge.anchors import anchored
from clbridge.errors import BridgeError
from clbridge.hardware import runtime
from clbridge.hardware.placement import Placement
from clbridge.hardware.providers import DIRECTML, Provider, Settings
from clbridge.hardware.runtime import onnxruntime
from clbridge.model.probes import operator_model

_WINDOWS = sys.platform == "win32"
_GRAPH_CAPTURE = (
    "enable_graph_capture",
    "enableGraphCapture",
    "enable_cuda_graph",
    "trt_cuda_graph_enable",
    "enable_hip_graph",
)

_lock = threading.RLock()
#: For each provider that is limited to one device per process, the options that chose the device.
_pinned: dict[str, Settings] = {}


def attach(placement: Placement, given: Settings, options: Any) -> list[Any] | None:
    """Return the ``providers`` argument of an ``InferenceSession``.

    A plugin is added to ``options`` instead, and the result is then None.
    """
    provider, ort = placement.provider, onnxruntime()
    settings = placement.options | given
    _check_pin(provider, settings)
    if offers := plugins.offers_of(provider):
        if not options.has_providers():
            offer, accepted = plugins.choose(placement, given, offers)
            options.add_provider_for_devices([offer], accepted)
        return None
    if provider.runtime_name not in ort.get_available_providers():
        raise BridgeError(_missing(provider))
    # NVIDIA's wheels are on no library path, and PyTorch for Windows keeps CUDA in its own folder.
    packages = ("nvidia", "torch") if _WINDOWS else ("nvidia",)
    if provider.numbered_by == "cuda" and any(map(importlib.util.find_spec, packages)):
        # Its output is dropped, since a failed start reports the reason.
        with _lock, contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
    chosen = [(provider.runtime_name, settings)]
    if provider.fallback:
        chosen.append((provider.fallback.runtime_name, _selection(provider, settings)))
    return chosen


def create(provider: Provider, model: str | bytes, options: Any, chosen: list[Any] | None) -> Any:
    """Start an ``InferenceSession``. ``chosen`` is what ``attach`` returned."""
    start = functools.partial(
        onnxruntime().InferenceSession, model, options, chosen, enable_fallback=0
    )
    return anchored(start, chosen) if provider is DIRECTML and chosen else start()


def started(provider: Provider, settings: Settings) -> None:
    if provider.one_device:
        _pinned.setdefault(provider.name, _selection(provider, settings))


def _selection(provider: Provider, settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key in provider.selectors}


def _check_pin(provider: Provider, settings: Settings) -> None:
    wanted = _selection(provider, settings)
    if wanted and _pinned.get(provider.name, wanted) != wanted:
        raise BridgeError(
            f"The {provider.name} provider can use only one device per process, and it has already "
            f"started with {_pinned[provider.name] or 'its default'}. Use another process for "
            f"{wanted}."
        )


def _missing(provider: Provider) -> str:
    ort, flavours = onnxruntime(), runtime.flavours()
    here = f"{flavours[0] if len(flavours) == 1 else 'ONNX Runtime'} {ort.__version__}"
    problem = (
        f"The {provider.name} provider is not installed: {here} has "
        f"{', '.join(ort.get_available_providers())}."
    )
    cure = f"Uninstall that package, then install {provider.package}."
    if not provider.kinds:
        cure = f"Register its plugin with ONNX Runtime first, or install {provider.package}."
    return f"{problem} {runtime.mixed_flavours() or cure}"


def check_no_graph_capture(provider: Provider, given: Settings, options: Any) -> None:
    """A captured graph goes on using the memory of its first run, and gives stale results."""
    if provider.on_host:
        return
    prefix = "ep.dml." if provider is DIRECTML else f"ep.{provider.runtime_name.lower()}."
    for name in _GRAPH_CAPTURE:
        found = {key: given.get(key) for key in (name, prefix + name)}
        with contextlib.suppress(RuntimeError):  # The entry is not set.
            found[prefix + name] = options.get_session_config_entry(prefix + name)
        for key, value in found.items():
            if str(value).lower() in ("1", "true"):
                raise ValueError(
                    f"{key} is not supported. A captured graph replays the memory of its first "
                    "run, but clbridge binds new memory in every run, so the results would be "
                    f"wrong. Leave {key} out."
                )


def failure_to_start(placement: Placement, given: Settings) -> str | None:
    """Start the provider on a trivial model. Return why that failed, or None if it worked."""
    provider, ort, said = placement.provider, onnxruntime(), ""
    picture = np.ones((1, 1, 3, 3), np.float32)
    convolution = "Conv", picture.shape, picture.shape, (1, 1, 1, 1)
    probe = operator_model(*convolution if provider.loads_late else ("Identity", (1,), (1,)))
    with _lock, _captured_log() as log:
        try:
            options = ort.SessionOptions()
            chosen = attach(placement, given, options)
            session = create(provider, probe, options, chosen)
            if session.get_providers()[0] == provider.runtime_name:
                if provider.loads_late:
                    session.run(None, {"x": picture, "w": picture})
                return None
        except Exception as error:
            said = runtime.message(error)
    # ONNX Runtime logs why a provider's library did not load, and does not raise.
    logged = [re.sub(r"^[^\]]*\] *|\x1b\[m|\r", "", line) for line in log]
    causes = [_without_source_lines(text) for text in (*logged, said) if text]
    options = f" with {placement.options | given}" if placement.options or given else ""
    return " ".join([
        f"The {provider.name} provider did not start{options}:",
        " ".join(f"{cause.rstrip('. ')}." for cause in causes) or "ONNX Runtime does not say why.",
        runtime.mixed_flavours() or f"It needs {provider.needs}.",
    ])  # fmt: skip


def _without_source_lines(text: str) -> str:
    return re.sub(r"^\S+\.(?:cc|cpp|h):\d+ .*?\) (?:const )?", "", text.strip())


@contextlib.contextmanager
def _captured_log() -> Iterator[list[str]]:
    """Collect ONNX Runtime's warnings and errors from standard error. Other lines go through."""
    lines: list[str] = []
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            real = os.dup(2)
        except OSError:  # A program with no console.
            yield lines
            return
        stack.callback(os.close, real)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(real, 2)
            file.seek(0)
            written = file.read()
            # On Windows the log is UTF-16 and other libraries' lines are not, so each entry is
            # found as bytes. The start of its line is a colour and the time.
            encoding = "utf-16-le" if _WINDOWS else "utf-8"
            parts = "[E:onnxruntime", "[W:onnxruntime", "\n"
            marks = tuple(re.escape(part.encode(encoding)) for part in parts)
            entry = re.compile(rb"[^\n]*?(?:%b|%b)(.*?)%b" % marks, re.DOTALL)
            lines += [found.decode(encoding, "replace") for found in entry.findall(written)]
            os.write(2, entry.sub(b"", written))
