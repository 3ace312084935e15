"""Planning the launches that turn whole frames into a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.frames.format import FrameFormat, chroma_site, pixels_of
from clbridge.frames.geometry import visible
from clbridge.frames.taps import Taps, as_words, pack_taps
from clbridge.frames.tensor_format import TensorFormat, channel_count, free_size, tensor_shape
from clbridge.integers import ceil_div, round_up
from clbridge.plans import cache, programs
from clbridge.plans.commands import Constant
from clbridge.plans.profile import Profile
from clbridge.plans.programs import Grid, Kernel
from clbridge.plans.recorder import Recorder
from clbridge.preprocess.plan import ColourTransform, ResizePlan, resize_plan
from clbridge.preprocess.sources import Macros, frame_arguments, places_in_units, sources_of

LANES = 16

_HEADER_WORDS = 48  # The struct has 33 words. The rest aligns the tables after it.
_WINDOW = 32  # Bytes, as in gather.cl.
_LINE = 1024  # Pixels; as floats they stay in a CPU's first-level cache.
_MAX_UNROLLED = 4


def plan_frames(
    spec: TensorFormat, cpu: bool, recorder: Recorder, fmt: FrameFormat | tuple[FrameFormat, ...]
) -> None:
    """One launch for each frame of ``source``. A tuple of formats makes it a batch."""
    batch = isinstance(fmt, tuple)
    formats = fmt if isinstance(fmt, tuple) else (fmt,)
    sizes = {spec.geometry(item).tensor_size for item in formats} or {(spec.width, spec.height)}
    if len(sizes) > 1:
        raise ValueError(
            f"With {free_size(spec)}, these frames give tensors of different sizes, "
            f"{sorted(sizes)}, which cannot form one batch. Leave {free_size(spec)} out of the "
            "spec, or make one call per frame."
        )
    shape = tensor_shape(spec, len(formats), sizes.pop())
    out = recorder.result("out", shape, np.dtype(spec.dtype))
    for index, item in enumerate(formats):
        label = f"source[{index}]" if batch else "source"
        frame, macros = frame_arguments(recorder, item, label, cpu)
        kernel, grid, group, constants = _choose_kernel(recorder.profile, spec, cpu, item, macros)
        recorder.launch(kernel, grid, group, out=out.item(index), **frame, **constants)


class _Choice(NamedTuple):
    kernel: Kernel
    grid: Grid
    group: Grid
    constants: dict[str, Any]


@cache.shared
def _choose_kernel(
    profile: Profile, spec: TensorFormat, cpu: bool, fmt: FrameFormat, source: Macros
) -> _Choice:
    resolved = resize_plan(spec, fmt)
    x = _padded(resolved.x)
    width, height = resolved.geometry.tensor_size
    # With more taps, loads far outnumber stores, and runs would spread each over more cache lines.
    few_taps = max(x.count, resolved.y.count) <= 2
    pixels = run_length(spec, width) if few_taps and not cpu else 1
    cpu = cpu and not source and shortest_row(fmt) >= 4
    constants: dict[str, Any] = {"table": Constant(_table(resolved, fmt, cpu))}
    macros = macros_for(fmt, spec, source) | {"LANES": LANES if cpu else 1}
    if cpu and (run := _separable_run(resolved, x, fmt)):
        file, constants["run"] = "preprocess/separable.cl", run
        macros |= {"LINE": _LINE, "WINDOWS": _windows(fmt, np.arange(2), LANES // 2)}
    else:
        file = "preprocess/resample.cl"
        macros["TAPS_X"] = x.count if x.count <= _MAX_UNROLLED else 0
        macros["TAPS_Y"] = x.count if resolved.y.count == x.count <= 2 else 0
        macros["TILED"] = cpu and resolved.transposed
        macros["WINDOWS"] = _windows(fmt, *_spans(x, LANES // 2)) if cpu else 0
    if pixels > 1:
        unscaled = x.count == resolved.y.count == 1 and (np.diff(resolved.x.start) == 1).all()
        macros |= {"RUN": pixels, "TRANSPOSED": resolved.transposed}
        macros["UNSCALED"] = unscaled and not resolved.transposed
    kernel = programs.program(profile, file, macros)["preprocess"]
    if not cpu:
        return _Choice(kernel, (width // pixels, height), profile.pixel_group, constants)
    bands = _band_count(profile, len(resolved.y.start), resolved.transposed)
    return _Choice(kernel, (bands,), (1,), constants)


def macros_for(fmt: FrameFormat, spec: TensorFormat, source: Macros) -> dict[str, int]:
    """Return the kernel's macros. They hold no sizes, so frames of any size share a program."""
    pixels, site = pixels_of(fmt), chroma_site(fmt)
    first, last = pixels.components[0], pixels.components[-1]
    bits = 8 * min(pixels.sample_bytes, 2)
    return {
        "COMPONENTS": len(pixels.components),
        "YUV": pixels.model == "yuv",
        "SOURCES": len(sources_of(pixels)),
        "STEP0": first.step,
        "STEP1": last.step,
        **{f"AT{i}": at for i, at in enumerate((places_in_units(pixels) * 3)[:3])},
        "SUB_X": last.sub_x,
        "SUB_Y": last.sub_y,
        "SAMPLE_BYTES": pixels.sample_bytes,
        "FLOATING": pixels.floating,
        "SAMPLE_MASK": 2**bits - 2**pixels.unused_bits,
        "CHANNELS": channel_count(spec),
        "BGR": spec.channels == "bgr",
        "INTERLEAVED": spec.layout == "nhwc" and channel_count(spec) > 1,
        "ELEMENT": ("float32", "float16", "uint8", "int8").index(spec.dtype),
        "IMAGE": 0,
        **({"SITED": 1, "SITE_X": site[0], "SITE_Y": site[1]} if site else {}),
        **dict(source),
    }


def run_length(spec: TensorFormat, width: int) -> int:
    """How many neighbouring pixels a GPU's work item makes, if every row holds whole runs.

    They fill 16 bytes of a channel. Bytes stop at 8, as more pixels would take too many registers.
    """
    pixels = 4 if spec.dtype == "float32" else 8
    return pixels if width % pixels == 0 else 1


def _padded(taps: Taps, before: int = 0, length: int = 0) -> Taps:
    """Repeat the taps at either end, to fill ``length`` and a whole number of vectors."""
    results = len(taps.start)
    index = np.clip(np.arange(round_up(max(results, length), LANES)) - before, 0, results - 1)
    return Taps(taps.start[index], taps.weights[index])


def _table(plan: ResizePlan, fmt: FrameFormat, cpu: bool) -> NDArray[np.int32]:
    """The plan as plan.cl reads it. A GPU's tables cover the tensor's padding too."""
    size, content = plan.geometry.tensor_size, visible(plan.geometry)
    filters = [
        _padded(taps) if cpu else _padded(taps, content[along], size[along])
        for taps, along in ((plan.x, int(plan.transposed)), (plan.y, int(not plan.transposed)))
    ]
    axes, tables = pack_taps(filters, _HEADER_WORDS)
    sizes = [fmt.width, *size, plan.transposed, *content]
    return np.concatenate([header(sizes, plan.colours, axes), *tables])


def header(sizes: list[int], colours: ColourTransform, axes: list[int]) -> NDArray[np.int32]:
    m = colours.to_rgb
    decode = [m[0, 0], m[0, 2], m[0, 3], m[1, 1], m[1, 2], m[1, 3], m[2, 1], m[2, 3]]
    encode = [np.broadcast_to(values, 3) for values in (colours.gain, colours.bias, colours.pad)]
    words = np.concatenate([sizes, as_words(np.concatenate([decode, *encode])), axes])
    return np.pad(words, (0, _HEADER_WORDS - len(words))).astype(np.int32)


def _band_count(profile: Profile, rows: int, transposed: bool) -> int:
    """Enough bands to balance the cores. A transposed band must fill whole cache lines."""
    return max(1, min(rows // (32 if transposed else 4), 16 * profile.compute_units))


def shortest_row(fmt: FrameFormat) -> int:
    """The bytes in a row of the narrowest source, as read_unit in frame_read.cl counts them."""
    return min(
        ((fmt.width - 1) >> s.sub_x) * s.step + min(s.step, 4) for s in sources_of(pixels_of(fmt))
    )


def _spans(x: Taps, run: int) -> tuple[np.ndarray, np.ndarray]:
    """For each group of ``run`` results, its first source column and how many columns it reads."""
    begin = np.arange(0, len(x.start), run)
    a, b = x.start[begin], x.start[np.minimum(begin + run, len(x.start)) - 1]
    return np.minimum(a, b), np.abs(a - b) + x.count


def _windows(fmt: FrameFormat, first: np.ndarray, span: np.ndarray | int) -> int:
    """How many windows gather() needs for these runs of columns, or 0 if two will not do."""
    reach = max(
        int((((first + span - 1) >> s.sub_x) - (first >> s.sub_x)).max()) * s.step + min(s.step, 4)
        for s in sources_of(pixels_of(fmt))
    )
    windows = ceil_div(reach, _WINDOW)
    return windows if windows <= 2 and windows * _WINDOW <= shortest_row(fmt) else 0


def _separable_run(resolved: ResizePlan, x: Taps, fmt: FrameFormat) -> int:
    """How many results share a line in separable.cl, or 0 if the direct kernel is the better."""
    _, span = _spans(x, LANES)
    # Packed RGB can be blended without decoding, so the separable kernel wins with fewer taps,
    # unless most pixels are skipped.
    packed = pixels_of(fmt).model == "rgb" and pixels_of(fmt).planes == 1
    # The direct kernel loads wide pixels a word at a time, but writes a transposed frame faster.
    wide = pixels_of(fmt).sample_bytes > 1 and not resolved.transposed
    fewest_taps, pixels_per_tap = (4, 4) if wide else (9, 2)
    dense = x.count * resolved.y.count >= fewest_taps
    dense = dense and span.max() <= pixels_per_tap * LANES * x.count
    if x.count <= _MAX_UNROLLED and not (packed and dense):
        return 0
    run = max((_LINE - x.count) // max(int(span.max()) - x.count + 1, 1), 1) * LANES
    while run and _spans(x, run)[1].max() > _LINE:
        run -= LANES
    return run
