"""The library's exception, and the argument checks that every stage shares."""

from __future__ import annotations

import importlib
import inspect
import operator
from collections.abc import Collection
from types import ModuleType
from typing import Any


class BridgeError(RuntimeError):
    """An OpenCL driver, ONNX Runtime or the installation failed.

    It is a ``RuntimeError``. Wrong arguments raise ``ValueError`` or ``TypeError`` instead.

    Example:
        >>> try:
        ...     session = cb.Session(queue, "model.onnx", provider="directml")
        ... except cb.BridgeError:
        ...     session = cb.Session(queue, "model.onnx", provider="cpu")
    """


class MatrixUnitWarning(RuntimeWarning):
    """A session runs without the matrix unit that it was asked to use."""


class GuessWarning(RuntimeWarning):
    """A pipeline has guessed how to read a model's output, or doubts the way that it was told."""


def caller_level() -> int:
    """Find the ``stacklevel`` of the first frame outside clbridge. It varies by caller."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("clbridge."):
        level, frame = level + 1, frame.f_back
    return level


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return ``value`` as an ``int`` within ``low..high``, or raise an error that names it."""
    if type(value) is bool or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    return number


def choice(name: str, value: object, choices: Collection[str]) -> Any:
    """Return ``value`` in lower case if it is one of ``choices``, or raise an error with them."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require(module: str, purpose: str, package: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BridgeError(
            f"{purpose} needs {module}, which did not import ({error}). Run: pip install {package}"
        ) from error
