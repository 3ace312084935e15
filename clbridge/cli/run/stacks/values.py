"""From a file's samples to the model's values, and back."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images


def normalized(
    queue: cl.CommandQueue, samples: NDArray[Any], channel_axis: int, how: str | list[float]
) -> NDArray[np.float32]:
    """Apply ``--normalize`` to each channel, over all the other axes."""
    result = np.empty(samples.shape, np.float32)
    percentiles: Any = None if how == "zscore" else how
    dtype = samples.dtype.newbyteorder("=")
    for channel, normal in zip(
        *(np.moveaxis(x, channel_axis, 0) for x in (samples, result)), strict=True
    ):
        x = cb.from_dlpack(queue, np.array(channel, dtype, order="C"))
        normal[...] = cb.normalize(x, percentiles).get()
    return result


class Scale:
    """The rule for pictures, with any number of channels: ``(pixel * scale - mean) / std``.

    Values are kept relative to white, so that by default a float reaches the model unchanged.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        stored: np.dtype[Any],
        white: float,
        wanted: np.dtype[Any],
        count: int,
    ) -> None:
        self._wanted, self._exact = wanted, np.result_type(wanted, np.float32)
        self._white = white
        scale, mean, std = (_per_channel(options, n, count) for n in ("scale", "mean", "std"))
        if not (np.all(scale) and np.all(std)):
            raise ValueError("--scale and --std must not be zero")
        self._gain, self._bias = scale * 255 / std, -mean / std
        if wanted.kind != "f":
            scaled = options.normalize or options.white or options.scale
            if scaled or options.mean or options.std or not np.can_cast(stored, wanted):
                raise ValueError(
                    f"the model takes {wanted}, which cannot hold its values. Save it as {wanted} "
                    "and pass no flag that scales it, or export the model with a float input"
                )
            self._white = 1.0

    def to_model(self, samples: NDArray[Any]) -> NDArray[Any]:
        """Convert ``[channels, *space]``, into new memory."""
        if self._wanted.kind != "f":
            return np.array(samples, self._wanted, order="C")
        with np.errstate(over="raise"):
            try:
                x = np.divide(samples, self._white, dtype=self._exact, order="C")
                if np.any(self._gain != 1) or np.any(self._bias):
                    x *= _along_first(self._gain, x)
                    x += _along_first(self._bias, x)
                return np.asarray(x, self._wanted)
            except FloatingPointError:
                raise ValueError(
                    f"its values are too large for the model's {self._wanted}. Pass --normalize "
                    "or --white"
                ) from None

    def to_file(self, y: NDArray[Any], ends: list[float] | str | None) -> NDArray[Any]:
        """Put ``[channels, *space]`` on the file's scale. ``ends`` is ``--output-range``."""
        if y.dtype.kind != "f" and ends is None:
            return y
        y = y.astype(np.result_type(y, np.float32))
        if isinstance(ends, list):
            y = (y - ends[0]) / (ends[1] - ends[0])
        elif ends is None and (np.any(self._gain != 1) or np.any(self._bias)):
            gain, bias = (
                n if len(n) == len(y) else n.mean(keepdims=True) for n in (self._gain, self._bias)
            )
            y = (y - _along_first(bias, y)) / _along_first(gain, y)
        return y if ends == "auto" else np.multiply(y, self._white, out=y)


def stretch(results: NDArray[Any], white: float) -> None:
    """Apply ``--output-range auto`` to a whole stack, so that its slices share one scale."""
    finite = np.isfinite(results)
    low, high = (
        results.min(where=finite, initial=np.inf),
        results.max(where=finite, initial=-np.inf),
    )
    if low <= high:
        results -= low
        results *= white / ((high - low) or 1)


def white_of(dtype: np.dtype[Any], stated: float | None) -> float:
    return (
        float(stated or images.full_scale(dtype))
        if dtype.itemsize > 1
        else images.full_scale(dtype)
    )


def _per_channel(options: argparse.Namespace, name: str, count: int) -> NDArray[np.float64]:
    values = getattr(options, name) or [{"scale": 1 / 255, "mean": 0, "std": 1}[name]]
    if len(values) not in (1, count) or not np.isfinite(values).all():
        raise ValueError(
            f"--{name} needs one finite number, or one for each of its {count} channels"
        )
    return np.broadcast_to(np.array(values, float), count)


def _along_first(values: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    return values.astype(like.dtype).reshape(-1, *(1,) * (like.ndim - 1))
