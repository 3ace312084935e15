"""Planning the conversion of a tensor to a frame, and packing the plan for to_frame.cl."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from clbridge.frames import colour
from clbridge.frames.format import FrameFormat, pixels_of, roi_of
from clbridge.frames.geometry import ORIENTATIONS, Geometry, visible
from clbridge.frames.pixel_formats import Component, PixelFormat
from clbridge.frames.taps import Floats, Taps, as_words, pack_taps, taps
from clbridge.frames.tensor_format import TensorFormat
from clbridge.integers import ceil_div, round_up
from clbridge.plans import cache
from clbridge.plans.commands import Constant
from clbridge.plans.references import KINDS
from clbridge.postprocess import pictures

_LANES = 16
HEADER_WORDS = 48  # The struct has 36 words. The rest aligns the tables after it.
# As in to_frame.cl. Narrower strips would fit a first-level cache, but defeat its prefetching.
_KEPT_FLOATS, _KEPT_ROWS = 18432, 32
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class FramePlan:
    geometry: Geometry
    table: Constant
    macros: dict[str, int]
    #: How many runs are written, across and down. A run is one or more of the blocks of pixels that
    #: share their chroma.
    runs: tuple[int, int]
    #: The frame's components, in the order in which the kernel takes them.
    components: tuple[Component, ...]
    #: Whether the kernel takes the tensor's channels in reverse.
    reverses_channels: bool
    #: Whether every sample of the frame is written.
    covers_all: bool
    #: The left, top, right and bottom edge of the pixels that are written.
    covered: tuple[int, int, int, int]


@cache.shared
def frame_plan(
    spec: TensorFormat | None,
    fmt: FrameFormat,
    cpu: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> FramePlan:
    """Plan for a picture whose ``shape`` and ``strides`` are in the order [channel, y, x]."""
    channels, size, pixels = shape[0], (shape[2], shape[1]), pixels_of(fmt)
    if spec is None:
        geometry = Geometry(
            (fmt.width, fmt.height), (1, 1), roi_of(fmt), (0, 0, 1, 1), fmt.orientation
        )
    else:
        geometry = spec.geometry(fmt)
    first, last = pixels.components[0], pixels.components[-1]
    across, down = 1 << last.sub_x, 1 << last.sub_y
    sources, (columns, rows) = _rectangles(geometry, size)
    x, y = _filters(spec, geometry, sources, [columns, rows])
    swapped = ORIENTATIONS[geometry.orientation][0]
    length, stride = size[swapped], strides[2 - swapped]
    right = columns.stop
    if right == fmt.width and first.plane == last.plane:
        right = round_up(right, across)  # The last pair of an odd row has a spare luma.
    unrolled = x.count if x.count == y.count <= 2 else 0
    unscaled = unrolled == 1 and bool((np.diff(x.start) == 1).all()) and len(columns) >= _LANES
    if right > columns.stop and not cpu:  # A run would read a pixel for the spare luma too.
        unscaled = False
    channels_last = (channels, strides[0], stride) == (3, dtype.itemsize, 3 * dtype.itemsize)
    interleaved = unscaled and channels_last and not cpu
    unscaled = interleaved or (unscaled and stride == dtype.itemsize)
    run = across if cpu else _run_length(first.step, across, dtype, unrolled, unscaled)
    x, y = _in_blocks(x, columns, run, _LANES * across), _in_blocks(y, rows, down, down)
    kept, strip = _kept_rows(y, down, channels) if cpu else (0, 0)
    span = int(np.ptp(x.start.reshape(-1, 8), axis=1).max()) + x.count
    order = _memory_order(pixels)
    reverses = (spec is not None and spec.channels == "bgr") != (order[0] == 2)
    macros = {
        "LANES": _LANES if cpu else 1,
        "COMPONENTS": len(pixels.components),
        "YUV": pixels.model == "yuv",
        "STEP0": first.step,
        "STEP1": last.step,
        "SUB_X": last.sub_x,
        "SUB_Y": last.sub_y,
        "SAMPLE_BYTES": pixels.sample_bytes,
        "FLOATING": pixels.floating,
        "CHANNELS": channels,
        "KIND": KINDS.index(dtype),
        "TAPS": unrolled,
        "WINDOWS": pictures.windows(dtype, length, stride, span) if cpu else 0,
        "UNSCALED": unscaled,
        "INTERLEAVED": interleaved,
        "REVERSED": interleaved and reverses,
        "KEEPS": kept > 0,
        "RUN": run,
    }

    sizes = [columns.start, rows.start, right, rows.stop, length, kept, strip or len(x.start)]
    axes, tables = pack_taps([x, y], HEADER_WORDS)
    colours = _colours(spec, fmt, channels, order, reverses)
    header = np.concatenate([sizes, [pixels.unused_bits], axes, as_words(colours)])
    table = np.concatenate([np.pad(header, (0, HEADER_WORDS - len(header))), *tables])
    return FramePlan(
        geometry,
        Constant(table.astype(np.int32)),
        macros,
        (ceil_div(right, run) - columns.start // run, len(y.start) // down),
        tuple(pixels.components[index] for index in order),
        reverses,
        (len(columns), len(rows)) == (fmt.width, fmt.height),
        (columns.start, rows.start, columns.stop, rows.stop),
    )


def _rectangles(geometry: Geometry, size: tuple[int, int]) -> tuple[list[range], list[range]]:
    """The pixels that are read and those that are written, along the frame's x and y."""
    left, top, width, height = visible(geometry)
    corners = geometry.to_frame([left, top, left + width, top + height]).reshape(2, 2)
    targets = [
        _whole(corners[0, axis], corners[1, axis], geometry.frame_size[axis]) for axis in (0, 1)
    ]
    sources, swapped = [], ORIENTATIONS[geometry.orientation][0]
    for along in (int(swapped), int(not swapped)):
        start, extent = visible(geometry)[along::2]
        ratio = size[along] / geometry.tensor_size[along]
        sources.append(_whole(start * ratio, (start + extent) * ratio, size[along]))
    return sources, targets


def _whole(start: float, stop: float, length: int) -> range:
    """Round an interval to the nearest whole pixels, and keep at least one."""
    first = min(round(start), length - 1)
    return range(first, max(round(stop), first + 1))


def _filters(
    spec: TensorFormat | None, geometry: Geometry, sources: list[range], targets: list[range]
) -> list[Taps]:
    """The taps of the pixels that are written, in the order in which they are stored."""
    enlarging = any(len(t) > len(s) for s, t in zip(sources, targets, strict=True))
    backwards, filters = ORIENTATIONS[geometry.orientation][1:], []
    for source, target, mirrored in zip(sources, targets, backwards, strict=True):
        found = taps(
            len(source),
            len(target),
            range(len(target)),
            spec.interpolation if spec else "linear",
            antialias=spec is not None and spec.antialias,
            enlarging=enlarging,
        ).moved(source.start)
        filters.append(Taps(found.start[::-1], found.weights[::-1]) if mirrored else found)
    return filters


def _run_length(step: int, across: int, dtype: np.dtype, unrolled: int, unscaled: bool) -> int:
    """How many pixels of a row a GPU's work item makes, if each takes ``step`` bytes of a plane."""
    filling = 16 // math.gcd(step, 16)  # The fewest that fill whole stores of 16 bytes.
    if unscaled:
        return max(filling, 16 // dtype.itemsize)
    # A filter loads single values, and a longer run spreads each load over more cache lines.
    return max(min(filling, 4) if unrolled else 1, across)


def _in_blocks(found: Taps, target: range, block: int, step: int) -> Taps:
    """Extend the taps to whole blocks and steps, by repeating those of the edge pixels."""
    before = target.start % block
    index = np.clip(np.arange(round_up(before + len(target), step)) - before, 0, len(target) - 1)
    return Taps(found.start[index], found.weights[index])


def _kept_rows(y: Taps, down: int, channels: int) -> tuple[int, int]:
    """How many filtered rows a CPU caches, and their width. Both are 0 if few rows are reused."""
    kept = y.count + int(np.ptp(y.start.reshape(-1, down), axis=1).max())
    distinct = int(np.ptp(y.start)) + y.count
    if kept > _KEPT_ROWS or len(y.start) * y.count < 1.5 * distinct:
        return 0, 0
    return kept, _KEPT_FLOATS // (kept * channels) // (2 * _LANES) * 2 * _LANES


def _memory_order(pixels: PixelFormat) -> list[int]:
    """Sort the components by their position in the plane that they share. Luma stays first."""
    luma = int(pixels.model == "yuv")
    rest = range(luma, len(pixels.components))
    return [*range(luma), *sorted(rest, key=lambda index: pixels.components[index].at)]


def _colours(
    spec: TensorFormat | None, fmt: FrameFormat, channels: int, order: list[int], reverses: bool
) -> Floats:
    """Compute the last fields of the plan in to_frame.cl, from ``gain`` on."""
    pixels = pixels_of(fmt)
    white = 255 if pixels.model == "yuv" else colour.white_of(fmt)
    scale, mean, std = (1 / 255, 0, 1) if spec is None else (spec.scale, spec.mean, spec.std)
    gain, bias = (
        np.broadcast_to(np.divide(value, scale) * white / 255, 3)[:: -1 if reverses else 1]
        for value in (std, mean)
    )
    mix = np.zeros((3, 4))
    if pixels.model == "yuv":
        from_rgb = np.linalg.inv(np.vstack([colour.to_rgb(fmt), [0, 0, 0, 1]]))
        mix = from_rgb[order] / 2**pixels.unused_bits
    elif pixels.model == "gray":
        mix[0, :3] = colour.GRAY
    if channels == 1:
        mix[:, 0] = mix[:, :3].sum(axis=1)
    limits = _LARGEST_HALF if pixels.sample == "float16" else white, 2**pixels.bits - 1
    return np.concatenate([gain, bias, limits, mix.ravel()])
