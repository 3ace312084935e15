"""Importing ONNX Runtime, which is an extra and is loaded only when a model is."""

from __future__ import annotations

from typing import Any

from clbridge.errors import BridgeError


def onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        if error.name == "onnxruntime":
            problem = "ONNX Runtime is not installed."
        else:
            problem = f"ONNX Runtime did not import ({error})."
        raise BridgeError(
            f"{problem} Install exactly one flavour, through one of clbridge's extras: [cpu] "
            "(onnxruntime), [directml] (onnxruntime-directml), [windowsml] "
            "(onnxruntime-windowsml), [cuda] (onnxruntime-gpu) or [openvino] "
            '(onnxruntime-openvino). For example: pip install ".[cpu]"'
        ) from error
    return onnxruntime
