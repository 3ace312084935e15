"""Decoding and encoding video, with PyAV."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images
from clbridge.cli.run import filters
from clbridge.errors import require
from clbridge.frames.format import planes_of
from clbridge.frames.pixel_formats import ALIASES

# FFmpeg's numbers for a matrix and a range.
_MATRICES, _UNTAGGED = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}, (0, 2, 3)
_LIMITED, _FULL, _BT709, _BT2020 = 1, 2, 1, 9
_SWSCALE = {"bt601": "ITU601", "bt709": "ITU709", "bt2020": "BT2020"}
# FFmpeg's own decoders of these codecs skip the alpha.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_HDR_METADATA = "MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL", "DOVI_METADATA"
# In seconds. As for ffmpeg, a longer gap in a broadcast stream is a jump of its clock.
_LONGEST_GAP = 10
# The signs of the rotating part of a display matrix, and the EXIF orientation that they mean.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip


class Tags(NamedTuple):
    """How a player is to show a video's pixels. A result keeps these."""

    #: The primaries and the transfer function are numbered as in ITU-T H.273.
    primaries: int = 2
    transfer: int = 2
    #: The width of an upright pixel over its height.
    aspect: Fraction = Fraction(1)


class Decoded(NamedTuple):
    planes: list[Any]
    fmt: cb.FrameFormat
    #: When the frame appears and how long it stays, in seconds.
    time: Fraction
    duration: Fraction
    tags: Tags
    #: What the file has and a result will lack.
    dropped: list[str]


def _av() -> Any:
    return require("av", "Video", '".[run]"')


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Given a name, FFmpeg would take some for addresses, and follow those in a playlist.
    options = {"protocol_whitelist": "none"}
    with (
        path.open("rb") as file,
        _av().open(file, options=options, metadata_errors="replace") as box,
    ):
        yield box


def decode(
    path: Path,
    matrix: str | None,
    levels: str | None,
    note: Callable[[str], None],
    expect: Callable[[int], None],
    *,
    site: str | None = None,
    sdr: bool = False,
) -> Iterator[Decoded]:
    """Yield the frames, in the decoder's own format if they need no filter.

    ``matrix``, ``levels`` and the chroma's ``site`` overrule the tags. ``sdr`` tone-maps HDR.
    """
    av = _av()
    try:
        with _opened(path) as box:
            stream = box.streams.best("video")
            if stream is None or (codec := stream.codec_context) is None:
                raise ValueError("it has no video that FFmpeg can decode")
            images.check_size(codec.width, codec.height)
            step = 1 / (stream.guessed_rate or Fraction(25))
            expect(stream.frames or round((box.duration or 0) / av.time_base / step))
            centred = codec.name in ("mjpeg", "mpeg1video")
            site = site or ("center" if centred else "left")
            colours, tone_map = (codec.color_primaries, codec.color_trc), None
            if sdr and (transfer := filters.HDR_TRANSFERS.get(codec.color_trc)):
                known = {"in_color_matrix": matrix, "in_range": levels}
                stated = "".join(f":{key}={value}" for key, value in known.items() if value)
                tone_map = f"in_transfer={transfer}{stated}"
                colours, matrix, levels = (_BT709, _BT709), None, None
            # The filters keep no times, but give one frame for each.
            facts: collections.deque[tuple[Fraction, Fraction, list[str]]] = collections.deque()
            frames = _timed(box, stream, _frames(box, stream, path, note), step, facts.append)
            for frame in filters.filtered(
                av, frames, tone_map, lambda: codec.sample_aspect_ratio or Fraction(1)
            ):
                planes, fmt = _planes(frame, path, matrix, levels, site, note)
                aspect = stream.sample_aspect_ratio or Fraction(1)
                time, duration, dropped = facts.popleft()
                dropped += ["HDR (which is tone-mapped)"] * bool(tone_map)
                tags = Tags(*colours, 1 / aspect if fmt.orientation > 4 else aspect)
                yield Decoded(planes, fmt, time, duration, tags, dropped)
    except av.FFmpegError as error:
        raise ValueError(f"FFmpeg could not decode it: {error.strerror}") from error


def _timed(
    box: Any, stream: Any, frames: Iterator[Any], step: Fraction, tell: Callable[[Any], None]
) -> Iterator[Any]:
    """Tell each frame's time from the first, its duration and what it will lose, and yield it."""
    start, last = None, -step
    restarts = box.format.flags & _av().format.Flags.ts_discont.value
    for frame in frames:
        # AVI stores only the order of decoding, so the time of presentation is not to be trusted.
        stamp = frame.dts if box.format.name == "avi" else frame.pts
        if stamp is not None and start is None:
            start = stamp * stream.time_base - (last + step)
        time = last if stamp is None else stamp * stream.time_base - start
        if start is not None and restarts and abs(time - last) > _LONGEST_GAP:
            start, time = start + time - (last + step), last + step
        last = time if time > last else last + step
        tell((last, (frame.duration or 0) * stream.time_base or step, _dropped(box, frame)))
        yield frame


def _dropped(box: Any, frame: Any) -> list[str]:
    components = frame.format.components
    coloured = [c for c in components[1:] if not c.is_alpha]
    has = {
        "sound": box.streams.audio,
        "subtitles": box.streams.subtitles,
        "other video streams": len(box.streams.video) > 1,
        "transparency (which becomes white)": any(c.is_alpha for c in components),
        "bits beyond the tenth": components[0].bits > 10,
        "colour detail beyond 4:2:0": any(c.height > (frame.height + 1) // 2 for c in coloured),
        "HDR metadata other than the colour tags": any(map(frame.side_data.get, _HDR_METADATA)),
    }
    return [name for name, present in has.items() if present]


def _frames(box: Any, stream: Any, path: Path, note: Callable[[str], None]) -> Iterator[Any]:
    packets = frames = end = last = 0
    # Threads that work on whole frames would swallow the decoder's errors.
    decoder = stream.codec_context
    alpha_mode = {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode")
    if alpha_mode == "1" and decoder.name in _WITH_ALPHA:
        decoder = _av().CodecContext.create(_WITH_ALPHA[decoder.name], "r")
    decoder.thread_type = "SLICE"
    for packet in box.demux():
        if packet.pts is not None:
            end = max(end, (packet.pts + (packet.duration or 0)) * packet.time_base)
        if packet.stream is stream:
            packets += bool(packet.size)
            last = max(last, packet.dts or 0)
            if packet.is_corrupt:  # Also where two whole files were joined.
                note(f"{path} has a gap or a damaged packet near frame {frames}.")
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise ValueError(f"it is damaged at frame {frames}")
                frames += 1
                yield frame
    # A file that was cut off simply ends early. Only these kinds state their length reliably.
    kind, stated = box.format.name, (box.duration or 0) / _av().time_base
    length = stream.duration * stream.time_base if stream.duration else 0
    short_avi = kind == "avi" and max(packets, last + 3) < stream.frames * 0.99
    if (
        short_avi
        or ("mp4" in kind and packets < stream.frames and end < length * 0.99)
        or ("matroska" in kind and end < stated - max(0.25, 2 / (stream.guessed_rate or 1)))
    ):
        raise ValueError(f"it is cut off after {frames} frames")
    if not frames:
        raise ValueError("it has no frames")


def _planes(
    frame: Any,
    path: Path,
    matrix: str | None,
    levels: str | None,
    site: str,
    note: Callable[[str], None],
) -> tuple[list[Any], cb.FrameFormat]:
    images.check_size(frame.width, frame.height)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    name, fields = frame.format.name, {"orientation": _orientation(frame)}
    colour: dict[str, Any] = {}
    if name.startswith(("yuv", "nv", "p0", "p2", "p4", "yuyv", "uyvy")):
        colour = _colour(frame, path, matrix, levels, note) | {"chroma_location": site}
    # FFmpeg's "gray" may be of limited range, which clbridge's is not.
    stretched = name.startswith("gray") and (levels or frame.color_range) in ("limited", _LIMITED)
    name = name.replace("yuvj", "yuv")  # Its range is in ``colour``.
    deep = max(component.bits for component in frame.format.components) > 8
    # FFmpeg's way to 16-bit RGB is 0.4% too dark.
    if colour and deep and name not in ALIASES and not has_alpha:
        note(f"{path} is {name}, which FFmpeg converts to 4:4:4 on the CPU.")
        name, same = "yuv444p16le", _FULL if colour["range"] == "full" else _LIMITED
        frame = frame.reformat(format=name, src_color_range=same, dst_color_range=same)
    as_it_is = name in ALIASES and not (stretched or has_alpha)
    if as_it_is and all(plane.line_size > 0 for plane in frame.planes):
        pitch = [plane.line_size for plane in frame.planes]
        fmt = cb.FrameFormat(name, frame.width, frame.height, pitch=pitch, **colour, **fields)
        return list(frame.planes), fmt

    source = {}
    if colour:
        note(f"{path} is {name}, which FFmpeg converts to RGB on the CPU.")
        full = colour["range"] == "full"
        source = {"src_colorspace": _SWSCALE[colour["matrix"]], "src_color_range": 1 + full}
    name = "rgb48le" if deep else "rgb24"
    wanted = ("rgba64le" if deep else "rgba") if has_alpha else name
    rgb = images.Photo(frame.to_ndarray(format=wanted, **source), None, []).flattened().pixels
    return [np.ascontiguousarray(rgb)], cb.FrameFormat(name, frame.width, frame.height, **fields)


def _colour(
    frame: Any, path: Path, matrix: str | None, levels: str | None, note: Callable[[str], None]
) -> dict[str, Any]:
    if matrix is None and frame.colorspace not in (*_MATRICES, *_UNTAGGED):
        raise ValueError(
            f"its matrix is number {frame.colorspace} of ITU-T H.273, which clbridge lacks. Pass "
            "the nearest as --matrix"
        )
    jpeg = frame.format.name.startswith("yuvj")
    tagged_range = "full" if jpeg else {_LIMITED: "limited", _FULL: "full"}.get(frame.color_range)
    known = {"matrix": matrix or _MATRICES.get(frame.colorspace), "range": levels or tagged_range}
    high_definition = max(frame.width, frame.height) >= 1280 and not jpeg
    usual = {"matrix": "bt709" if high_definition else "bt601", "range": "limited"}
    assumed = {key: usual[key] for key, value in known.items() if value is None}
    if assumed:
        note(
            f"{path} has no tag for its colour {' or '.join(assumed)}: assuming "
            f"{' '.join(f'--{key} {value}' for key, value in assumed.items())}, as players do. "
            "Pass other values if the colours are off."
        )
    return known | assumed


def _orientation(frame: Any) -> Any:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d, *_ = (int(n) for n in np.sign(np.frombuffer(bytes(matrix), np.int32)))
    if (a, b, c, d) not in _ORIENTATIONS:
        raise ValueError("it is turned by an angle that is no multiple of 90 degrees")
    return _ORIENTATIONS[a, b, c, d]


def _as_yuv(queue: cl.CommandQueue, rgb: NDArray[Any], name: str, matrix: int) -> Any:
    """FFmpeg's own conversion would centre the chroma, and be 0.4% too bright in 10 bits."""
    height, width, _ = rgb.shape
    frame = _av().VideoFrame(width, height, name)
    frame.colorspace, frame.color_range = matrix, _LIMITED
    pitch = [plane.line_size for plane in frame.planes]
    colour: dict[str, Any] = {"matrix": _MATRICES[matrix], "range": "limited"}
    fmt = cb.FrameFormat(name, width, height, pitch=pitch, chroma_location="left", **colour)
    x = cb.from_dlpack(queue, rgb[None].astype(np.float32))
    spec = cb.PreprocessSpec(1, 1, scale=np.iinfo(rgb.dtype).max / 255, layout="nhwc")
    samples = cb.to_frame(x, fmt, spec).get()
    for plane, place in zip(frame.planes, planes_of(fmt), strict=True):
        own = samples.reshape(-1).view(np.uint8)[place.offset : place.stop]
        np.frombuffer(plane, np.uint8)[: len(own)] = own
    return frame


@contextlib.contextmanager
def encoder(
    queue: cl.CommandQueue, path: Path, tags: Tags
) -> Iterator[Callable[[NDArray[Any], Fraction, Fraction], None]]:
    """Yield a function that adds an RGB picture to a new MP4 file, given its time and duration.

    Both are in seconds. If the first picture is uint16, the video has 10 bits.
    """
    av, tick = _av(), Fraction(1, 90000)
    matrix = _BT2020 if tags.primaries == _BT2020 else _BT709

    durations: collections.deque[Fraction] = collections.deque()

    def encode(frame: Any) -> None:
        for packet in box.streams[0].encode(frame):
            packet.duration = max(round(durations.popleft() / packet.time_base), 1)
            box.mux(packet)

    def add(rgb: NDArray[Any], time: Fraction, duration: Fraction) -> None:
        deep = rgb.dtype == np.uint16
        if not box.streams:
            codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
            if deep and codec == "mpeg4":
                raise ValueError("its 10 bits need an FFmpeg with libx264, as in PyAV's own wheels")
            # With B-frames, an MP4 file that has pauses states the wrong length.
            stream = box.add_stream(codec, options={"crf": "18", "preset": "veryfast", "bf": "0"})
            # Players need 4:2:0, which needs even sides.
            stream.height, stream.width = (side + side % 2 for side in rgb.shape[:2])
            stream.pix_fmt, settings = "yuv420p10le" if deep else "yuv420p", stream.codec_context
            settings.time_base = tick if codec == "libx264" else Fraction(1, 30000)
            settings.colorspace, settings.color_range = matrix, _LIMITED
            settings.color_primaries, settings.color_trc, settings.sample_aspect_ratio = tags
        stream = box.streams[0]
        even = np.pad(rgb, [(0, side % 2) for side in rgb.shape[:2]] + [(0, 0)], "edge")
        frame = _as_yuv(queue, even, stream.pix_fmt, matrix).reformat(stream.width, stream.height)
        frame.pts, frame.time_base = round(time / tick), tick
        durations.append(duration)
        encode(frame)

    try:
        with path.open("wb") as file, av.open(file, "w", format="mp4") as box:
            yield add
            encode(None)
    except av.FFmpegError as error:
        raise ValueError(f"FFmpeg could not write the video: {error.strerror}") from error
