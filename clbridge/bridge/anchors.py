"""Working around a crash in ONNX Runtime's DirectML provider.

All of an adapter's sessions take their temporary memory from the allocator of the session that was
started last, even if that one failed to load. Once it is freed, the others crash. So whenever there
are others, a tiny session is started last, and kept for as long as any of them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from clbridge.hardware.runtime import onnxruntime
from clbridge.model.probes import accumulator_model

#: Each live session, with the anchors that all of them share, by the provider's options.
_anchors: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def anchored(create: Callable[[], Any], providers: list[Any]) -> Any:
    """Return the session that ``create`` starts on ``providers``."""
    others = list(_anchors.items())
    anchors = others[0][1] if others else {}
    try:
        session = create()
    except Exception:
        if others:
            with contextlib.suppress(Exception):  # The provider itself does not start.
                anchors[repr(providers)] = _anchor(providers)
        raise
    if others:
        anchors[repr(providers)] = _anchor(providers)
    _anchors[session] = anchors
    return session


def _anchor(providers: list[Any]) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    model = accumulator_model()  # Its length is free, so nothing is compiled.
    return onnxruntime().InferenceSession(model, options, providers, enable_fallback=0)
