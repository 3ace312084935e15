"""``PreprocessSpec``: what a model wants to be fed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from clbridge.errors import choice, integer
from clbridge.frames.format import MAX_SIDE, FrameFormat
from clbridge.frames.geometry import Geometry
from clbridge.frames.records import describe, finite, flag, settle
from clbridge.frames.taps import Interpolation
from clbridge.preprocess.configs import config_fields
from clbridge.preprocess.fitting import fit
from clbridge.preprocess.model_inputs import model_fields

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True, repr=False)
class PreprocessSpec:
    """The input of a model, and how a frame becomes it. It can be hashed and pickled.

    A value is ``(pixel * scale - mean) / std``, with ``pixel`` on 0..255 and unrounded. ``scale``,
    ``mean``, ``std`` and ``pad`` (a pixel value) are one number, or one for each output channel.
    ``interpolation`` means what it does in OpenCV, or with ``antialias`` what it does in Pillow.

    >>> spec = cb.PreprocessSpec(640, 640, fit="letterbox")
    """

    width: int
    height: int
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
    #: The share of the resized picture that the tensor shows: timm's ``crop_pct``.
    crop_fraction: float = 1.0
    #: Where the picture sits. ``"center"`` rounds a letterbox as Ultralytics does and a crop as
    #: torchvision does; ``"center-floor"`` rounds a crop as Hugging Face does.
    align: Literal["center", "center-floor", "top-left"] = "center"
    #: Pad a letterbox only up to a multiple of this, so that the tensor's size follows the frame's.
    pad_multiple: int | None = None
    #: An integer ``dtype`` holds ``round(value / quant_scale) + zero_point``.
    quant_scale: float = 1.0
    zero_point: int = 0

    __repr__ = describe

    def __post_init__(self) -> None:
        channels = "gray" if self.channels == "grey" else self.channels  # type: ignore[comparison-overlap]
        dtype = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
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

    def _per_channel(self, name: str, given: Any) -> float | tuple[float, ...]:
        if not isinstance(given, Iterable) or isinstance(given, str):
            return finite(name, given)
        values = tuple(finite(name, value) for value in np.ravel(given).tolist())  # type: ignore[call-overload]
        if len(values) not in (1, channel_count(self)):
            raise ValueError(
                f"{name} must be one number, or one a channel of {self.channels!r}; got {given}"
            )
        return values[0] if len(values) == 1 else values

    def _check_fit(self) -> None:
        if not 0.01 <= self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be between 0.01 and 1, got {self.crop_fraction}")
        if self.fit == "letterbox" and self.crop_fraction != 1:
            raise ValueError(
                "crop_fraction is for fit='crop' or 'stretch': a letterbox crops nothing"
            )
        if self.pad_multiple is not None:
            settle(self, pad_multiple=integer("pad_multiple", self.pad_multiple, 1))
            if self.fit != "letterbox":
                raise ValueError(f"pad_multiple needs fit='letterbox', got fit={self.fit!r}")
            if self.width % self.pad_multiple or self.height % self.pad_multiple:
                raise ValueError(
                    f"width and height must be multiples of pad_multiple={self.pad_multiple}, "
                    f"got {self.width}x{self.height}"
                )

    def _check_values(self) -> None:
        for name in ("scale", "std"):
            if not np.all(getattr(self, name)):
                raise ValueError(f"{name} must not be zero, got {getattr(self, name)}")
        if np.min(self.pad) < 0 or np.max(self.pad) > 255:
            raise ValueError(f"pad is a pixel value, on 0..255; got {self.pad}")
        if self.quant_scale <= 0:
            raise ValueError(f"quant_scale must be positive, got {self.quant_scale}")
        with np.errstate(over="ignore", invalid="ignore"):
            gain, bias = normalisation(self)
            peak = np.abs([bias, bias + 255 * gain]).max()
        if np.min(self.mean) > 255 * np.max(np.abs(self.scale)) * 2:
            warnings.warn(
                f"mean={self.mean} is far above the brightest pixel, which scale makes "
                f"{255 * np.max(self.scale):g}. If mean and std are on 0..255, pass scale=1.",
                RuntimeWarning,
                stacklevel=4,
            )
        floating = self.dtype.startswith("float")
        if not peak <= float(np.finfo(self.dtype if floating else "float32").max):
            raise ValueError(
                f"scale, mean and std give values up to {peak:g}, too large for {self.dtype}"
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
                f"This scale and std would round every pixel to a few levels of {self.dtype}. "
                "Pass scale=1 alone for plain pixels, or the model's quant_scale and zero_point."
            )
        if self.dtype == "int8" and np.all(gain == 1) and not np.any(bias):
            raise ValueError("int8 would saturate every pixel above 127. Pass zero_point=-128.")

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any
    ) -> PreprocessSpec:
        """Read a Hugging Face ``preprocessor_config.json`` or a timm configuration.

        ``config`` is the file, its folder, or its contents. A step that cannot be honoured is
        refused by name. Keywords replace fields, and the steps that they stand for.

        >>> spec = cb.PreprocessSpec.from_config("preprocessor_config.json", dtype="float16")
        """
        return cls(**config_fields(config, overrides))

    @classmethod
    def from_model(cls, model: Any, **overrides: Any) -> PreprocessSpec:
        """Take size, layout and dtype from a model, a ``Session``, or one of its ``inputs``.

        A model does not say how its pixels are scaled: pass that as keywords. One channel means
        grey, and a uint8 input gets ``scale=1``.

        >>> spec = cb.PreprocessSpec.from_model(session, fit="letterbox")
        """
        return cls(**model_fields(model, overrides))

    def split(
        self,
        model: str | os.PathLike[str] | bytes | ModelProto | None = None,
        *,
        input: str | None = None,
    ) -> tuple[PreprocessSpec, ModelProto]:
        """Return a spec that stops at uint8 pixels, and a new model that takes it from there.

        A quarter of the bytes of float32 then travel to the provider, at the price of rounding
        each pixel to a whole level. ``model`` is left alone.

        >>> spec, model = spec.split("model.onnx")
        """
        from clbridge.preprocess.export import split  # It imports this module.

        return split(self, model, input)

    def geometry(self, fmt: FrameFormat) -> Geometry:
        """Where a frame of this format lands in the tensor."""
        if not isinstance(fmt, FrameFormat):
            raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
        return fit(self, fmt)


def channel_count(spec: PreprocessSpec) -> int:
    return 1 if spec.channels == "gray" else 3


def normalisation(spec: PreprocessSpec) -> tuple[np.ndarray, np.ndarray]:
    """Gain and bias for each output channel, from a pixel to the value before any rounding."""
    divisor = np.broadcast_to(spec.std, channel_count(spec)) * spec.quant_scale
    return np.divide(spec.scale, divisor), spec.zero_point - np.divide(spec.mean, divisor)


def tensor_shape(spec: PreprocessSpec, batch: int, size: tuple[int, int]) -> tuple[int, ...]:
    (width, height), channels = size, channel_count(spec)
    return (
        (batch, channels, height, width)
        if spec.layout == "nchw"
        else (batch, height, width, channels)
    )
