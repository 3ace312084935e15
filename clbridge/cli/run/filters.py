"""The FFmpeg filter graph that a video's frames pass through. For most videos it is empty."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

#: PQ and HLG, by their numbers in ITU-T H.273.
HDR_TRANSFERS = {16: "smpte2084", 18: "arib-std-b67"}


def filtered(
    av: Any, frames: Iterable[Any], tone_map: str | None, aspect: Callable[[], Fraction]
) -> Iterator[Any]:
    """Yield a frame for each of ``frames``, deinterlaced and in the shape of the first.

    ``tone_map`` has the options that describe an HDR video to the scale filter, if it is to be SDR.
    ``aspect`` gives the width over the height of the pixels that are being decoded.
    """
    graph, known, size, interlaced = None, None, (0, 0), False
    for frame in frames:
        if not known:
            size, first_aspect = (frame.width, frame.height), aspect()
        interlaced |= bool(frame.interlaced_frame)
        if known != (form := (frame.width, frame.height, frame.format.name, interlaced)):
            yield from _drained(av, graph, None)
            steps = _steps(frame, size, aspect() / first_aspect, interlaced, tone_map)
            graph, known = _graph(av, frame, steps), form
        yield from _drained(av, graph, frame) if graph else [frame]
    yield from _drained(av, graph, None)


def _steps(
    frame: Any, size: tuple[int, int], stretch: Fraction, interlaced: bool, tone_map: str | None
) -> list[tuple[str, str]]:
    steps, (width, height) = [], size
    if interlaced:
        steps.append(("bwdif", "mode=send_frame:deint=interlaced"))
    if tone_map:
        sdr = "out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709:out_range=limited"
        steps += ("scale", f"{tone_map}:{sdr}:intent=perceptual"), ("format", "yuv420p")
    wider = frame.width * stretch * height / (frame.height * width)
    if stretch != 1 or abs(wider - 1) > 0.01:
        sides = width * min(wider, 1), height / max(wider, 1)
        fit = ":".join(str(max(side // 2 * 2, 2)) for side in sides)
        steps += ("scale", fit), ("pad", f"{width}:{height}:-1:-1")
    return steps


def _graph(av: Any, frame: Any, steps: list[tuple[str, str]]) -> Any:
    if not steps:
        return None
    graph = av.filter.Graph()
    source = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000:"
        f"colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )
    nodes = [graph.add(*step) for step in (("buffer", source), *steps, ("buffersink",))]
    graph.link_nodes(*nodes).configure()
    return graph


def _drained(av: Any, graph: Any, frame: Any) -> Iterator[Any]:
    """Push a frame, or None at the end, and yield those that come out."""
    if graph:
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()
