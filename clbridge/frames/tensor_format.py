"""``TensorFormat``: the description of an image tensor, and where a frame lands in it."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from clbridge.errors import choice, integer
from clbridge.frames.format import MAX_SIDE, FrameFormat, roi_of, upright_size
from clbridge.frames.geometry import Geometry
from clbridge.frames.records import describe, finite, flag, settle
from clbridge.frames.taps import Interpolation
from clbridge.integers import ceil_div, round_up


@dataclass(frozen=True, repr=False)
class TensorFormat:
    """The fields of a ``PreprocessSpec``, which describes them. ``to_frame`` needs them too."""

    width: int = None  # type: ignore[assignment]
    height: int = None  # type: ignore[assignment]
    _: KW_ONLY
    fit: Literal["stretch", "letterbox", "crop"] = "stretch"
    interpolation: Interpolation = "linear"
    antialias: bool = False
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    scale: float | Sequence[float] = 1 / 255
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    pad: float | Sequence[float] = 114
    layout: Literal["nchw", "nhwc"] = "nchw"
    dtype: Literal["float32", "float16", "uint8", "int8"] = "float32"
    crop_fraction: float = 1.0
    align: Literal["center", "center-floor", "top-left"] = "center"
    pad_multiple: int | None = None
    quant_scale: float = 1.0
    zero_point: int = 0
    shortest_edge: int | None = None
    longest_edge: int | None = None

    __repr__ = describe

    def __post_init__(self) -> None:
        channels = "gray" if self.channels == "grey" else self.channels  # type: ignore[comparison-overlap]
        dtype = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        self._check_edges()
        settle(
            self,
            width=integer("width", self.width, 1, MAX_SIDE),
            height=integer("height", self.height, 1, MAX_SIDE),
            fit=choice("fit", self.fit, ("stretch", "letterbox", "crop")),
            interpolation=choice(
                "interpolation", self.interpolation, ("nearest", "linear", "cubic", "area")
            ),
            antialias=flag("antialias", self.antialias),
            channels=choice("channels", channels, ("rgb", "bgr", "gray")),
            layout=choice("layout", self.layout, ("nchw", "nhwc")),
            dtype=choice("dtype", dtype, ("float32", "float16", "uint8", "int8")),
            crop_fraction=finite("crop_fraction", self.crop_fraction),
            align=choice("align", self.align, ("center", "center-floor", "top-left")),
            quant_scale=finite("quant_scale", self.quant_scale),
            zero_point=integer("zero_point", self.zero_point),
        )
        for name in ("scale", "mean", "std", "pad"):
            settle(self, **{name: self._per_channel(name, getattr(self, name))})
        self._check_fit()
        self._check_values()

    def _check_edges(self) -> None:
        for name in ("shortest_edge", "longest_edge"):
            if getattr(self, name) is not None:
                settle(self, **{name: integer(name, getattr(self, name), 1, MAX_SIDE)})
        edge = self.shortest_edge or self.longest_edge
        if edge and edge > (self.longest_edge or edge):
            raise ValueError(
                f"shortest_edge={edge} is above longest_edge={self.longest_edge}. Pass a larger "
                "longest_edge."
            )
        for name in ("width", "height"):
            if getattr(self, name) is None and not edge:
                raise TypeError(
                    f"The spec has no {name}. Pass width and height, or pass shortest_edge to make "
                    "the size depend on the picture."
                )
            if getattr(self, name) is None:
                settle(self, **{name: edge})

    def _per_channel(self, name: str, given: Any) -> float | tuple[float, ...]:
        if not isinstance(given, Iterable) or isinstance(given, str):
            return finite(name, given)
        values = tuple(finite(name, value) for value in np.ravel(given).tolist())  # type: ignore[call-overload]
        if len(values) not in (1, channel_count(self)):
            raise ValueError(
                f"{name} must be one number, or one per channel of {self.channels!r}; got {given}"
            )
        return values[0] if len(values) == 1 else values

    def _check_fit(self) -> None:
        if not 0.01 <= self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be between 0.01 and 1, got {self.crop_fraction}")
        if self.fit == "letterbox" and self.crop_fraction != 1:
            raise ValueError(
                "crop_fraction needs fit='crop' or 'stretch', because a letterbox crops nothing. "
                "Leave crop_fraction out, or change fit."
            )
        edges = self.shortest_edge or self.longest_edge
        if edges and (self.fit == "crop" or self.crop_fraction != 1):
            raise ValueError(
                "shortest_edge and longest_edge keep the whole picture, so they cannot be combined "
                "with fit='crop' or crop_fraction. For a centre crop, leave both edges out."
            )
        if self.pad_multiple is not None:
            settle(self, pad_multiple=integer("pad_multiple", self.pad_multiple, 1))
            if self.fit != "letterbox":
                raise ValueError(f"pad_multiple needs fit='letterbox', got fit={self.fit!r}")
            if not edges and (self.width % self.pad_multiple or self.height % self.pad_multiple):
                raise ValueError(
                    f"width and height must be multiples of pad_multiple={self.pad_multiple}, "
                    f"got {self.width}x{self.height}"
                )

    def _check_values(self) -> None:
        for name in ("scale", "std"):
            if not np.all(getattr(self, name)):
                raise ValueError(f"{name} must not be zero, got {getattr(self, name)}")
        if np.min(self.pad) < 0 or np.max(self.pad) > 255:
            raise ValueError(f"pad is a pixel value, so it must be within 0..255; got {self.pad}")
        if self.quant_scale <= 0:
            raise ValueError(f"quant_scale must be positive, got {self.quant_scale}")
        with np.errstate(over="ignore", invalid="ignore"):
            gain, bias = normalisation(self)
            peak = np.abs([bias, bias + 255 * gain]).max()
        if np.min(self.mean) > 255 * np.max(np.abs(self.scale)) * 2:
            warnings.warn(
                f"mean={self.mean} is far above the brightest pixel, which is "
                f"{255 * np.max(self.scale):g} after scaling. If mean and std are on 0..255, pass "
                "scale=1.",
                RuntimeWarning,
                stacklevel=4,
            )
        floating = self.dtype.startswith("float")
        if not peak <= float(np.finfo(self.dtype if floating else "float32").max):
            raise ValueError(
                f"scale, mean and std give values up to {peak:g}, which is too large for "
                f"{self.dtype}. Use a smaller scale or a larger std."
            )
        if floating:
            if (self.quant_scale, self.zero_point) != (1, 0):
                raise ValueError(
                    f"quant_scale and zero_point need an integer dtype, got {self.dtype}"
                )
            return
        limits = np.iinfo(self.dtype)
        integer(f"zero_point for {self.dtype}", self.zero_point, limits.min, limits.max)
        if (self.quant_scale, self.zero_point) != (1, 0):
            return
        if np.abs(gain).max() * 255 < 8:
            raise ValueError(
                f"With this scale and std, all pixels would round to a few levels of {self.dtype}. "
                "For plain pixels, pass scale=1 with no mean or std. For a quantised input, pass "
                "the model's quant_scale and zero_point."
            )
        if self.dtype == "int8" and np.all(gain == 1) and not np.any(bias):
            raise ValueError("int8 would saturate every pixel above 127. Pass zero_point=-128.")

    def geometry(self, fmt: FrameFormat) -> Geometry:
        """Work out where a frame lands in the tensor.

        Args:
            fmt: The frame's format.

        Returns:
            A ``Geometry``, which post-processing uses to map its results back to the frame.

        Example:
            >>> geometry = spec.geometry(fmt)
        """
        if not isinstance(fmt, FrameFormat):
            raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
        return _fit(self, fmt)


def free_size(spec: TensorFormat) -> str:
    """Name the fields that make the tensor's size depend on the frame. Empty if it is fixed."""
    names = "pad_multiple", "shortest_edge", "longest_edge"
    return " and ".join(name for name in names if getattr(spec, name))


def channel_count(spec: TensorFormat) -> int:
    return 1 if spec.channels == "gray" else 3


def normalisation(spec: TensorFormat) -> tuple[np.ndarray, np.ndarray]:
    """The gain and bias per output channel that turn a pixel into its unrounded value."""
    divisor = np.broadcast_to(spec.std, channel_count(spec)) * spec.quant_scale
    return np.divide(spec.scale, divisor), spec.zero_point - np.divide(spec.mean, divisor)


def tensor_shape(spec: TensorFormat, batch: int, size: tuple[int, int]) -> tuple[int, ...]:
    (width, height), channels = size, channel_count(spec)
    return (
        (batch, channels, height, width)
        if spec.layout == "nchw"
        else (batch, height, width, channels)
    )


def uncropped_size(spec: TensorFormat) -> tuple[int, int]:
    """The size that the picture must cover before the tensor is cut out of it."""
    return math.floor(spec.width / spec.crop_fraction), math.floor(spec.height / spec.crop_fraction)


@functools.lru_cache(maxsize=256)
def _fit(spec: TensorFormat, fmt: FrameFormat) -> Geometry:
    """Place the frame in the tensor, with the same rounding as the libraries that train models."""
    roi, orientation = roi_of(fmt), fmt.orientation
    size = _resized(spec, *upright_size(fmt))
    tensor = size if free_size(spec) else (spec.width, spec.height)
    if multiple := spec.pad_multiple:
        tensor = round_up(size[0], multiple), round_up(size[1], multiple)
    if max(tensor) > MAX_SIDE:
        raise ValueError(
            f"{fmt!r} would become a tensor of {tensor[0]}x{tensor[1]}, but a side can be at most "
            f"{MAX_SIDE:,}. Pass a smaller longest_edge."
        )
    left, top = (_position(spec, outer - inner) for outer, inner in zip(tensor, size, strict=True))
    return Geometry((fmt.width, fmt.height), tensor, roi, (left, top, *size), orientation)


def _resized(spec: TensorFormat, width: int, height: int) -> tuple[int, int]:
    if spec.shortest_edge or spec.longest_edge:
        short, long = _by_edges(spec, *sorted((width, height)))
        return (short, long) if width < height else (long, short)
    cover_width, cover_height = uncropped_size(spec)
    if spec.fit == "stretch":
        return cover_width, cover_height
    if spec.fit == "letterbox":  # As Ultralytics.
        ratio = min(spec.width / width, spec.height / height)
        return max(round(width * ratio), 1), max(round(height * ratio), 1)
    if spec.width == spec.height:  # As torchvision, timm and Hugging Face: by the shorter side.
        short = min(width, height)
        return cover_width * width // short, cover_height * height // short
    ratio = min(width / cover_width, height / cover_height)  # As timm.
    return round(width / ratio), round(height / ratio)


def _by_edges(spec: TensorFormat, short: int, long: int) -> tuple[int, int]:
    """Round as transformers does for DETR, or for Segment Anything without ``shortest_edge``."""
    most, wanted = spec.longest_edge or math.inf, spec.shortest_edge
    if not wanted:
        return max(int(short * (most / long) + 0.5), 1), int(most)
    exact = most * short / long if long / short * wanted > most else wanted
    if round(exact) == short:
        return short, long
    return max(round(exact), 1), int(exact * long / short)


def _position(spec: TensorFormat, spare: int) -> int:
    """Where the picture starts, if the tensor is ``spare`` pixels longer than it."""
    if spec.align == "top-left":
        return 0
    if spare >= 0:
        return spare // 2
    return -round(-spare / 2) if spec.align == "center" else ceil_div(spare, 2)
