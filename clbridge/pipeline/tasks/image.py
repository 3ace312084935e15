"""The output is a picture, such as an enlargement or a depth map."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.errors import choice, integer
from clbridge.frames.format import FrameFormat, pixels_of, upright_size
from clbridge.frames.geometry import visible
from clbridge.frames.pixel_formats import ALIASES, PIXEL_FORMATS
from clbridge.frames.records import finite, flag
from clbridge.frames.tensor_format import free_size, normalisation
from clbridge.frames.tiles import trimmings
from clbridge.opencl import queues
from clbridge.opencl.operations import Operations
from clbridge.opencl.tensor import Tensor
from clbridge.pipeline.borders import likely_border
from clbridge.pipeline.frame import Frame, Outputs, sample
from clbridge.pipeline.tasks.base import Task, unsettled
from clbridge.postprocess import levels
from clbridge.postprocess.to_frame import to_frame
from clbridge.preprocess.preprocessor import Preprocessor
from clbridge.preprocess.spec import PreprocessSpec

if TYPE_CHECKING:
    from clbridge.native.frames import HostFrame
    from clbridge.native.steps import Ref, Steps

_TILING = "overlap", "scale", "blend"
_OVERLAP = 16
_USUAL_RANGES = (0, 1), (-1, 1), (0, 255)


class _Picture(NamedTuple):
    """The part of an output that shows the frame."""

    x: Any
    #: The size to give it.
    size: Sequence[int]
    #: Its edges in the upright frame.
    shown: levels.Edges


class Image(Task):
    name, options = "image", ("output_format", "output_range", "border", "tile", *_TILING)

    def __init__(
        self,
        *shared: Any,
        output_format: str | FrameFormat | None = None,
        output_range: Sequence[float] | str | None = None,
        border: int | None = None,
        tile: bool | None = None,
        **more: Any,
    ) -> None:
        self._tiling = {name: more.pop(name) for name in _TILING if name in more}
        super().__init__(*shared, **more)
        self._tiled = bool(self._tiling) if tile is None else flag("tile", tile)
        for name in () if self._tiled else self._tiling:
            raise ValueError(f"{name}= is for tiles. Pass tile=True too.")
        if not isinstance(output_format, FrameFormat | None):
            output_format = ALIASES[choice("output_format", output_format, ALIASES)]
        self._format, self._range = output_format, _checked_range(output_range)
        self._border = border if border is None else integer("border", border)
        self._probed: dict[PreprocessSpec, int] = {}
        self.guessing = output_range is None

    def _probe(self, spec: PreprocessSpec) -> int:
        if self._model.session is None:
            raise unsettled("how many pixels it trims from each side", "border= with that number")
        if spec not in self._probed:
            self._probed[spec] = likely_border(self._model.session, spec)
        return self._probed[spec]

    def tiling(self, spec: PreprocessSpec) -> dict[str, Any] | None:
        if not self._tiled:
            return None
        if spec.fit != "stretch" or spec.crop_fraction != 1 or free_size(spec):
            raise ValueError(
                "Tiles are never resized. They need fit='stretch' crop_fraction=1 and a fixed size."
            )
        border = self._probe(spec) if self._border is None else self._border
        if border and self._border is None:
            self.observer.note(
                f"the model seems to trim {border} pixels a side. If it does not, pass border=."
            )
        side = min(spec.width, spec.height)
        overlap = max(_OVERLAP if side > 2 * _OVERLAP else side // 4, border)
        return {"overlap": overlap, "border": border} | self._tiling

    def _keeps_alpha(self, frame: Frame) -> bool:
        # The fourth channel may be padding, so it is only carried into the same format.
        return (
            levels.has_alpha(frame.fmt) and self._format_for(frame, (1, 1)).name == frame.fmt.name
        )

    def begin(self, frame: Frame, wait_for: queues.WaitFor) -> None:
        if self._keeps_alpha(frame):
            frame.alpha = levels.read_alpha(self._queue, frame.source, frame.fmt, wait_for)

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> Tensor:
        if isinstance(out, cl.Image | list | tuple):
            raise TypeError("out must be one tensor or buffer, because the result is packed")
        given = self._sole(outputs)
        x = self._as_picture(given, frame)
        x, size, shown = (
            _Picture(x, x.shape[:1:-1], (0, 0, *upright_size(frame.fmt)))
            if self._tiled
            else self._without_padding(x, frame)
        )
        ends = self._black_and_white(x, frame)
        if self.reads_values and self._range is None:
            self._check_range(sample(x), frame, ends.min(), ends.max())
            self.guessing = self.guessing and frame.is_blank

        def enlarged() -> Tensor:
            cubic = PreprocessSpec(*size, interpolation="cubic")
            return Preprocessor(self._queue, cubic)(frame.source, frame.fmt)

        x, spec = self._shaded(self._on_queue, x, frame, ends, enlarged)
        fmt = frame.result_format = self._format_for(frame, size)
        result = to_frame(x, fmt, spec, out=out, kernels=self.kernels)
        if frame.alpha is not None:
            levels.write_alpha(result, fmt, frame.alpha, shown)
        assert isinstance(result, Tensor)
        return result

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        from clbridge.native.frames import HostFrame

        x, size, shown = self._picture_for(self._sole(outputs), frame, source)
        cubic, ends = PreprocessSpec(1, 1, interpolation="cubic"), self._black_and_white(x, frame)
        x, spec = self._shaded(steps, x, frame, ends, lambda: source.enlarged(cubic, size))
        fmt = self._format_for(frame, (2, 2) if self._tiled else size)
        result = HostFrame(steps, source.port._replace(name="image", role="output", fmt=fmt))
        result.write(x, spec, size)
        if self._keeps_alpha(frame):
            result.write_alpha(source.read_alpha(), shown)
        return {}

    def _shaded(
        self, on: Operations, x: Any, frame: Frame, ends: NDArray[Any], enlarged: Callable[[], Any]
    ) -> tuple[Any, PreprocessSpec]:
        """Return the floats that become the picture, and the spec that turns them into pixels.

        A model that gives only luma gets its colour from the ``enlarged`` frame.
        """
        x, channels, (black, white) = levels.floats(on, x), _channels_of(x, frame.spec), ends
        if self._range == "auto":
            x = levels.stretched(on, x)
        if self._tiled and channels == frame.spec.channels == "gray":
            luma, x = x, enlarged()
            levels.replace_luma(on, x, luma, float(black[0]), float(white[0]))
            channels, black, white = "rgb", np.zeros(1), np.ones(1)
        return x, _spec_between(frame.spec, channels, black, white)

    def _picture_for(self, x: Ref, frame: Frame, source: HostFrame) -> _Picture:
        if not self._tiled:
            source.fix_size("Without tiles, the size of the result follows the frame")
            return self._without_padding(self._as_picture(x, frame), frame)
        if x.shape[1] not in (1, 3):
            raise ValueError(f"The model's tiles have {x.shape[1]} channels, and not 1 or 3.")
        return _Picture(x, x.shape[:1:-1], (0, 0, *source.upright_size))

    def _as_picture(self, given: Tensor | Ref, frame: Frame) -> Any:
        x = frame.as_nchw(given, (1, 3))
        if x.ndim != 4 or x.shape[1] not in (1, 3) or x.shape[0] != 1 or not x.size:
            raise self._misfit(given, "a picture with 1 or 3 channels")
        return x

    def _format_for(self, frame: Frame, size: Sequence[int]) -> FrameFormat:
        given = frame.output_format or self._format or frame.fmt
        wanted, source = (given, frame.fmt) if isinstance(given, str) else (given.name, given)
        if PIXEL_FORMATS[wanted].model != "yuv":
            return FrameFormat(wanted, *size, white=source.white if wanted == source.name else None)
        if pixels_of(source).model != "yuv":
            raise ValueError(
                f"{wanted} needs a matrix and a range, which the {source.name} source lacks. As "
                "output_format, pass a FrameFormat that has them. Its size is ignored."
            )
        colour = {name: getattr(source, name) for name in ("matrix", "range", "chroma_location")}
        return FrameFormat(wanted, *size, **colour)

    def _without_padding(self, x: Any, frame: Frame) -> _Picture:
        geometry, result = frame.geometry, x.shape[:1:-1]
        border = self._trimmed(frame, result)
        inner = np.subtract(geometry.tensor_size, 2 * border)
        start, extent = np.reshape(visible(geometry), (2, 2))
        start, stop = np.clip([start - border, start + extent - border], 0, inner)
        (left, top), (right, bottom) = np.rint(np.array([start, stop]) * result / inner).astype(int)
        if right <= left or bottom <= top:
            raise ValueError(f"the model trims {border} pixels a side, which leaves nothing of it")
        size, whole = np.array([right - left, bottom - top]), upright_size(frame.fmt)
        edges = (np.array([start, stop]) + border - geometry.content[:2]) * whole
        edges = edges / geometry.content[2:]
        if frame.spec.fit == "stretch" and geometry.content[2:] != whole:
            # Enlarging one side undoes the stretch, and loses nothing.
            in_frame = edges[1] - edges[0]
            size = np.rint(in_frame * (size / in_frame).max()).astype(int)
        x = x[:, :, int(top) : int(bottom), int(left) : int(right)]
        return _Picture(x, size.tolist(), tuple(edges.ravel().tolist()))

    def _trimmed(self, frame: Frame, result: tuple[int, int]) -> int:
        """Work out how many pixels the model trims from each side."""
        tensor, border = frame.geometry.tensor_size, self._border
        if border is not None:
            if not 0 <= 2 * border < min(tensor):
                raise ValueError(f"{border=} does not fit a tensor of {tensor}")
            return border
        across, down = map(Fraction, result, tensor)
        border = next((border for _, border in trimmings(tensor, result)), 0)
        if border and across == down:  # Then the model may as well resize the whole picture.
            plain = dataclasses.replace(
                frame.spec,
                width=tensor[0],
                height=tensor[1],
                fit="stretch",
                crop_fraction=1,
                pad_multiple=None,
                shortest_edge=None,
                longest_edge=None,
            )
            border = self._probe(plain)
        if border:
            self.observer.note(
                f"the model seems to trim {border} pixels a side, so the result lacks them. To "
                "keep them, pass tile=True. If it trims nothing, pass border=0."
            )
        return border

    def _black_and_white(self, x: Any, frame: Frame) -> NDArray[np.float64]:
        """The output's values for both, per channel. By default they are those of the input."""
        if self._range is not None:
            return np.reshape((0.0, 1.0) if self._range == "auto" else self._range, (2, 1))
        spec = frame.spec
        if x.dtype == np.uint8 and spec.dtype != "uint8":
            ends = np.array([[0.0], [255.0]])
        else:
            if x.dtype.kind == "f":  # The model has undone any quantisation.
                spec = dataclasses.replace(spec, dtype="float32", quant_scale=1, zero_point=0)
            if (x.shape[1] == 1) != (spec.channels == "gray"):
                means: Any = {n: np.mean(getattr(spec, n)) for n in ("scale", "mean", "std")}
                spec = dataclasses.replace(spec, **means)
            gain, black = normalisation(spec)
            ends = np.array([black, black + 255 * gain])[:, : x.shape[1]]
        return ends

    def _check_range(self, values: NDArray[Any], frame: Frame, low: float, high: float) -> None:
        """Check the guess that black is ``low`` in the output, and white is ``high``."""
        # This is what the output would be if the model changed nothing.
        given = low + (high - low) * frame.levels() / 255

        def fits(sample: NDArray[Any], low: float, high: float) -> bool:
            slack = (high - low) / 8
            return bool(np.mean((sample < low - slack) | (sample > high + slack)) < 0.05)

        if np.isnan(values).any() and not np.isnan(given).any():
            self.observer.note(
                "the output has NaN, which comes out black. Check scale= and dtype=."
            )
        usual = next((ends for ends in _USUAL_RANGES if fits(values, *ends)), None)
        # A dark picture fits a narrow range too, but then so does the input.
        narrower = usual and usual[1] - usual[0] < 0.6 * (high - low) and not fits(given, *usual)
        flat = 0 < np.ptp(values) < (high - low) / 16 and np.ptp(given) > (high - low) / 4
        if narrower or flat or (fits(given, low, high) and not fits(values, low, high)):
            fills = usual and np.ptp(values) >= (usual[1] - usual[0]) / 4
            self.observer.note(
                f"the output's values do not seem to run from {low:.3g} to {high:.3g}, so the "
                "result may be too dark or too bright. Pass the values for black and white, as "
                f"in output_range={usual if fills else 'auto'!r}."
            )


def _channels_of(x: Any, spec: PreprocessSpec) -> str:
    return "gray" if x.shape[1] == 1 else "bgr" if spec.channels == "bgr" else "rgb"


def _checked_range(given: Any) -> tuple[float, ...] | str | None:
    if given is None or isinstance(given, str):
        return given and choice("output_range", given, ("auto",))
    ends = tuple(finite("output_range", end) for end in np.ravel(given).tolist())
    if len(ends) != 2 or ends[0] == ends[1]:
        raise ValueError(f"output_range must be two different numbers or 'auto', got {given!r}")
    return ends


def _spec_between(
    like: PreprocessSpec, channels: Any, black: NDArray[Any], white: NDArray[Any]
) -> PreprocessSpec:
    """The spec that ``to_frame`` undoes, for a tensor with these values for black and white."""
    sign = np.where(black < 0, -1, 1)  # A spec would warn of a mean that is far above its white.
    return PreprocessSpec(
        1,
        1,
        interpolation=like.interpolation,
        antialias=like.antialias,
        channels=channels,
        scale=(sign * (white - black) / 255).tolist(),
        mean=(-sign * black).tolist(),
        std=sign.tolist(),
    )
