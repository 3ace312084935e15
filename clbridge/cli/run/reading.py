"""From a file to the model's input: decode, upload, and pre-process on the device."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images, spec_flags
from clbridge.cli.run import videos
from clbridge.cli.run.paths import File
from clbridge.cli.run.stacks.files import read_npy
from clbridge.frames.format import pixels_of, planes_of, upright_size
from clbridge.frames.tensor_format import normalisation
from clbridge.model.signature import TensorInfo, admits
from clbridge.opencl import memory
from clbridge.pipeline.frame import Frame

_RAW_DURATION = Fraction(1, 25)
#: By the number of channels and the bytes in a sample.
_PHOTO_FORMATS = {
    (3, 1): "rgb",
    (3, 2): "rgb48le",
    (3, 4): "rgbf32",
    (4, 1): "rgba",
    (4, 2): "rgba64le",
    (4, 4): "rgbaf32",
}


class Leftover(ValueError):
    """The end of a file is unusable, but the results of its frames so far are good."""


class _Stitched(Frame):
    """The tiler's result has the spec's layout, but not the proportions of a tile."""

    def as_nchw(self, x: Any, channels: Sequence[int] = ()) -> Any:
        return x if self.spec.layout == "nchw" else x.transpose((0, 3, 1, 2))


@dataclass
class InputFrame:
    """The input of one run, and what is known of the picture that it was made from."""

    queue: cl.CommandQueue
    spec: Callable[[], cb.PreprocessSpec]
    #: The size of the upright picture that results are in; None if the input came as it is.
    size: tuple[int, int] | None
    #: That picture, as RGB.
    picture: Callable[[], NDArray[np.uint8]]
    #: The frame's memory and format, or else the model's input.
    source: tuple[list[cl.Buffer], cb.FrameFormat] | None = None
    x: cb.Tensor | None = None
    #: Whether the task needs an input that came as it is to be a picture.
    pictorial: bool = False
    #: The pixels of a still picture, whose format the result keeps.
    photo: NDArray[Any] | None = None
    #: The place of the frame in a file that has several, and its time and duration in seconds.
    number: int | None = None
    time: Fraction = Fraction(0)
    duration: Fraction = _RAW_DURATION
    tags: videos.Tags = dataclasses.field(default_factory=videos.Tags)
    #: The ICC profile of a photo, which its result keeps.
    profile: bytes | None = None
    #: What the file has and a picture that is made from it will lack.
    dropped: Sequence[str] = ()
    #: Whether the classes are made from tiles, and so cover the picture at its own size.
    stitched: bool = False

    @property
    def geometry(self) -> cb.Geometry:
        spec = self.spec()
        if self.size is None:
            return unscaled((spec.width, spec.height))
        if self.stitched:
            return unscaled(self.size)
        return spec.geometry(cb.FrameFormat("rgb", *self.size))

    @property
    def deep(self) -> bool:
        """Whether it is a frame of a video that has more than 8 bits."""
        fmt = self.source[1] if self.source and self.number is not None else None
        return fmt is not None and pixels_of(fmt).bits > 8

    def at_its_depth(self, annotated: NDArray[np.uint8]) -> NDArray[Any]:
        """A drawing on ``picture()``, with the frame's own depth wherever nothing was drawn."""
        if not self.deep:
            return annotated
        assert self.source and self.size
        spec = cb.PreprocessSpec(*self.size, scale=257, layout="nhwc")
        exact = cb.Preprocessor(self.queue, spec)(*self.source).get()[0]
        drawn = (annotated != self.picture()).any(axis=2, keepdims=True)
        return np.where(
            drawn, annotated * np.uint16(257), exact.clip(0, 65535).round().astype("u2")
        )

    def received(self) -> NDArray[np.uint8]:
        x = cb.Preprocessor(self.queue, self.spec())(*self.source) if self.source else self.x
        assert x is not None
        return picture_of(x.get(), self.spec())

    @property
    def for_pipeline(self) -> Frame:
        if self.source:
            source, fmt = self.source
            opaque = "rgb48le" if pixels_of(fmt).bits > 8 else "rgb"
            output_format = opaque if self.photo is None else fmt.name
            kind = _Stitched if self.stitched else Frame
            return kind(source, fmt, self.spec(), self.geometry, output_format=output_format)
        if not self.pictorial:
            unused: Any = None
            return Frame(None, unused, unused, unused, self.x)
        fmt = cb.FrameFormat("rgb", *self.geometry.frame_size)
        return Frame(None, fmt, self.spec(), self.geometry, self.x)


def unscaled(size: tuple[int, int]) -> cb.Geometry:
    return cb.Geometry(size, size, (0, 0, *size), (0, 0, *size))


def is_picture(array: NDArray[Any]) -> bool:
    channels = array.shape[2] if array.ndim == 3 else 1 if array.ndim == 2 else 0
    return channels in (1, 3, 4) and array.dtype.name in ("uint8", "uint16")


def as_input(array: NDArray[Any], info: TensorInfo) -> NDArray[Any] | None:
    """The array with a batch axis, if it is the model's input with or without one."""
    if array.dtype.newbyteorder("=") != info.dtype:
        return None
    if admits(info.shape, array.shape):
        return array
    return (
        array[None]
        if admits(info.shape, (1, *array.shape))
        and not (is_picture(array) and len(info.shape or ()) == 4)
        else None
    )


def picture_of(x: NDArray[Any], spec: cb.PreprocessSpec) -> NDArray[np.uint8]:
    """A tensor as an RGB picture, with only its normalisation undone."""
    values = np.nan_to_num(x[0].astype(np.float32))
    values = values.transpose(1, 2, 0) if spec.layout == "nchw" else values
    gain, bias = normalisation(spec)
    pixels = np.rint((values - bias) / gain).clip(0, 255).astype(np.uint8)
    pixels = pixels[..., ::-1] if spec.channels == "bgr" else pixels
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


class Reader:
    def __init__(
        self,
        queue: cl.CommandQueue,
        session: cb.Session,
        options: argparse.Namespace,
        note: Callable[[str], None],
    ) -> None:
        if len(session.inputs) != 1:
            listing = ", ".join(f"{info.name!r} ({info})" for info in session.inputs)
            raise ValueError(
                f"This command feeds one input, and the model has {listing or 'none'}. "
                "Use clbridge.Session from Python."
            )
        self._queue, self._options, self._note = queue, options, note
        (self._input,) = session.inputs
        self._raw = spec_flags.format_from(options) if options.format else None
        shared = dict.fromkeys(("matrix", "range", "chroma_location", "white"))
        if self._raw is None and spec_flags.describes_a_frame(
            spec_flags.changed(options, **shared)
        ):
            raise ValueError("The frame's flags describe raw files, and need --format too.")
        #: Whether neither the model nor a flag gives a size.
        self.unsized = spec_flags.is_unsized(options, self._input)
        #: Whether the model gets each picture at the picture's own size.
        self.own_size = self.unsized and options.task == "image"
        self._spec = functools.lru_cache(16)(self._make_spec)

    def check(self, files: Sequence[File]) -> None:
        """Raise at once what would otherwise be raised for every picture."""
        if any(file.kind != "npy" for file in files):
            self._spec_for((64, 64), self.own_size)

    def _spec_for(self, size: tuple[int, int], own_size: bool) -> cb.PreprocessSpec:
        if self._options.tile:
            spec = self.tile_spec()
            whole = dataclasses.replace(spec, width=size[0], height=size[1])
            # Tiles are cut from the source. Unless it is saved, a small copy does for the checks.
            return whole if self._options.save_input else spec
        return self._spec(size if own_size else None)

    def tile_spec(self) -> cb.PreprocessSpec:
        return self._spec(None)

    def _make_spec(self, own_size: tuple[int, int] | None, **changes: Any) -> cb.PreprocessSpec:
        options = spec_flags.changed(self._options, **changes)
        spec = spec_flags.spec_for(options, self._input, own_size)
        batch = (self._input.shape or [1])[0]
        if isinstance(batch, int) and batch != 1 and not options.tile:
            raise ValueError(
                f"The model takes batches of exactly {batch}, and this command feeds one picture "
                "at a time. Export it with a batch of 1, or a free one."
            )
        return spec

    def is_sequence(self, file: File) -> bool:
        if file.kind == "raw" and self._raw and os.path.exists(file.name):
            return _raw_layout(self._raw, file.path.stat().st_size)[1] > 1
        return file.kind == "video"

    def frames(self, file: File, expect: Callable[[int], None]) -> Iterator[InputFrame]:
        """Yield the frames of a file. ``expect`` is told how many a sequence has."""
        options, path = self._options, file.path
        if file.kind == "video":
            if options.white:
                self._note("--white is for pictures and raw files, and is ignored for videos.")
            sdr = options.task in ("classify", "detect", "segment")
            decoded = videos.decode(
                path,
                options.matrix,
                options.range,
                self._note,
                expect,
                site=options.chroma_location,
                sdr=sdr,
            )
            for number, (planes, fmt, time, duration, tags, dropped) in enumerate(decoded):
                yield self._frame(
                    planes, fmt, number=number, time=time, duration=duration, tags=tags,
                    dropped=dropped,
                )  # fmt: skip
        elif file.kind == "raw":
            yield from self._raw_frames(path, expect)
        elif file.kind == "npy":
            yield self._array(path)
        else:
            yield self._photo(images.decode(path, self._note, options.white))

    def slice(self, photo: images.Photo) -> InputFrame:
        """A slice of a stack, which keeps its size if nothing gives another."""
        return self._photo(photo, own_size=self.unsized)

    def _photo(self, photo: images.Photo, own_size: bool = False) -> InputFrame:
        kept = self._options.task == "image"
        pixels, profile, dropped, white = photo if kept else photo.flattened()
        height, width, channels = pixels.shape
        fmt = cb.FrameFormat(_PHOTO_FORMATS[channels, pixels.itemsize], width, height, white=white)
        dropped = dropped + ["bits beyond the eighth"] * (pixels.itemsize > 1 and not kept)
        planes = [images.bled(pixels) if channels == 4 else pixels]
        return self._frame(planes, fmt, own_size, profile=profile, dropped=dropped, photo=pixels)

    def _frame(
        self, planes: list[Any], fmt: cb.FrameFormat, own_size: bool = False, **facts: Any
    ) -> InputFrame:
        source = [memory.constant(self._queue.context, np.frombuffer(p, np.uint8)) for p in planes]
        size = upright_size(fmt)
        spec = self._spec_for(size, own_size or self.own_size)
        facts["stitched"] = self._options.tile and self._options.task == "segment"

        def picture() -> NDArray[np.uint8]:
            plain = cb.PreprocessSpec(*size, scale=1, layout="nhwc", dtype="uint8")
            rgb: NDArray[np.uint8] = cb.Preprocessor(self._queue, plain)(source, fmt).get()[0]
            return rgb

        return InputFrame(self._queue, lambda: spec, size, picture, (source, fmt), **facts)

    def _raw_frames(self, path: Path, expect: Callable[[int], None]) -> Iterator[InputFrame]:
        fmt = self._raw
        if fmt is None:
            raise ValueError(
                "a raw file needs its frames described: --format nv12 --frame-size WxH"
            )
        images.check_size(fmt.width, fmt.height)
        step, count, spare = _raw_layout(fmt, size := path.stat().st_size)
        misfit = (
            f"its {size:,} bytes are not a whole number of {fmt.width}x{fmt.height} {fmt.name} "
            f"frames of {step:,}{f', so the last {spare:,} were not read' * bool(count)}. "
            "Check --format, --frame-size and --pitch"
        )
        if not count:
            raise ValueError(misfit)
        expect(count)
        with path.open("rb") as file:
            for number in range(count):
                place = {"number": number, "time": number * _RAW_DURATION} if count > 1 else {}
                yield self._frame([file.read(step)], fmt, False, **place)
        if spare:
            raise Leftover(misfit)

    def _array(self, path: Path) -> InputFrame:
        array, info = read_npy(path), self._input
        given, dtype = as_input(array, info), array.dtype.newbyteorder("=")
        if (self._options.tile or given is None) and is_picture(array):
            images.check_size(*array.shape[1::-1])
            pixels = np.asarray(array, dtype)
            return self._photo(images.from_array(pixels, path, self._note, self._options.white))
        if self._options.tile:
            raise ValueError(
                f"it is {dtype}{list(array.shape)}, but --tile needs a picture, which is uint8 or "
                "uint16 [height, width] or [height, width, 3]"
            )
        if given is None:
            raise ValueError(
                f"it is {dtype}{list(array.shape)}: neither the model's input, {info}, nor a "
                "picture, which is uint8 or uint16 [height, width] or [height, width, 3]"
            )
        x = cb.from_dlpack(self._queue, np.array(given, dtype, order="C"))

        def spec() -> cb.PreprocessSpec:
            planar = x.ndim == 4 and self._options.layout != "nhwc" and x.shape[1] in (1, 3)
            size = x.shape[3:1:-1] if planar else x.shape[2:0:-1]
            return self._spec(None, size=size if x.ndim == 4 else None)

        if x.ndim > 1 and len(x) != 1 and self._options.task != "raw":
            raise ValueError(f"it is a batch of {len(x)}, which only --task raw takes")
        if pictorial := self._options.task not in ("classify", "raw"):
            spec()  # It raises if the array is no picture.
        return InputFrame(
            self._queue, spec, None, lambda: picture_of(x.get(), spec()), x=x, pictorial=pictorial
        )


def _raw_layout(fmt: cb.FrameFormat, size: int) -> tuple[int, int, int]:
    """Return the bytes per frame, the frames in a file of ``size`` bytes, and the bytes left."""
    step = max(plane.offset + plane.pitch * plane.rows for plane in planes_of(fmt))
    count, spare = divmod(size, step)
    # The last frame may lack the padding of its last row.
    return (step, count + 1, 0) if spare == fmt.nbytes else (step, count, spare)
