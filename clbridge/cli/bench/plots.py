"""Plotting a benchmark's results with matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clbridge.cli import report
from clbridge.cli.bench import tables
from clbridge.cli.bench.layers import LayerTime
from clbridge.cli.bench.results import ALONE, INWARD, MODEL, OUTWARD, PREPARE, Case, Segment, Way
from clbridge.errors import require

ENDINGS = (".png", ".svg", ".pdf")
_COLOURS = {PREPARE: "#0072b2", INWARD: "#d55e00", MODEL: "#c8c8c8", OUTWARD: "#e69f00"}
_SLOWEST_LAYERS = 10
# In inches.
_WIDTH, _ROW, _MARGINS = 9, 0.36, 1.6
#: Without these keywords, a dollar sign in a user's text would start a formula.
_VERBATIM: dict[str, Any] = {"parse_math": False}


def new_figure() -> Any:
    figure = require("matplotlib.figure", "--plot", "matplotlib").Figure
    return figure(figsize=(_WIDTH, 3.6), dpi=110, layout="constrained")


def save(
    figure: Any, cases: Sequence[Case], layers: Sequence[LayerTime], setting: str, path: Path
) -> None:
    if cases[0].ways[0].stages:
        title = _drawable(cases[0].name)
        _model(figure, cases[0], layers)
    else:
        title = "The hand-off, through a Relu"
        _sizes(figure, cases)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", **_VERBATIM)
    figure.supxlabel(_drawable(setting), x=0.01, ha="left", fontsize=7, color="#555", **_VERBATIM)
    figure.savefig(path)


def _drawable(text: str) -> str:
    """Escape ``text``, and spell out what the font lacks, which it would draw as empty boxes."""
    from matplotlib import font_manager

    known = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties())
    ).get_charmap()
    return "".join(c if ord(c) in known else ascii(c)[1:-1] for c in report.plain(text))


def _model(figure: Any, case: Case, layers: Sequence[LayerTime]) -> None:
    slowest = sorted(layers, key=lambda layer: -layer.seconds)[:_SLOWEST_LAYERS]
    heights = [_MARGINS + _ROW * len(case.ways)]
    heights += [0.9 + 0.22 * len(slowest)] * bool(slowest)
    figure.set_figheight(sum(heights))
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    whole, copies = panels[0].subplots(1, 2, sharey=True, width_ratios=(3, 2))
    _whole_calls(whole, case.ways)
    _copies(copies, case.ways)
    handles, names = whole.get_legend_handles_labels()
    bars = dict(zip(names, handles, strict=True))
    shown = [name for name in _COLOURS if name in bars]
    panels[0].legend(
        [bars[name] for name in shown], shown,
        loc="outside upper right", ncols=4, frameon=False, fontsize=9,
    )  # fmt: skip
    if slowest:
        _layers(panels[1].subplots(), slowest, len(layers))


def _stack(axes: Any, row: int, stages: Sequence[Segment], scale: float) -> float:
    """Draw one bar, and return its length."""
    left = 0.0
    for stage in stages:
        width = stage.seconds * scale
        axes.barh(row, width, 0.62, left, color=_COLOURS[stage.name], label=stage.name)
        left += width
    return left


def _whole_calls(axes: Any, ways: Sequence[Way]) -> None:
    for row, way in enumerate(ways):
        _stack(axes, row, way.stages, 1e3)
        low, high = 1e3 * way.p25_seconds, 1e3 * way.p75_seconds
        axes.plot([low, high], [row, row], color="black", linewidth=1, marker="|", markersize=5)
        axes.text(high, row, f"  {report.duration(way.seconds)}", va="center", fontsize=9)
    axes.set_yticks(range(len(ways)), list(map(tables.label, ways)))
    axes.set_ylim(len(ways) - 0.5, -0.5)
    axes.set_xlim(0, 1250 * max(way.p75_seconds for way in ways))
    axes.set_xlabel("milliseconds per call: median and quartiles")
    axes.set_title("The whole call", loc="left", fontsize=10)


def _copies(axes: Any, ways: Sequence[Way]) -> None:
    longest = 0.0
    for row, way in enumerate(ways):
        stages = [stage for stage in way.stages if stage.name in (INWARD, OUTWARD)]
        length = _stack(axes, row, stages, 1e6)
        moved = sum(stage.copied_bytes for stage in stages)
        lines = [f"  {report.duration(length / 1e6)}, {report.size(moved)}"] if stages else []
        if inner := way.copied_bytes - moved:
            lines.append(f"  +{report.size(inner)} in the model")
        text = "\n".join(lines) or "  none"
        axes.text(length, row, text, va="center", fontsize=8 if inner else 9)
        longest = max(longest, length)
    axes.set(xlim=(0, 2.1 * longest), xlabel="microseconds per call")
    axes.tick_params(left=False)
    axes.set_title("The copy overhead, on its own scale", loc="left", fontsize=10)


def _layers(axes: Any, slowest: Sequence[LayerTime], count: int) -> None:
    for row, layer in enumerate(slowest):
        axes.barh(row, 1e6 * layer.seconds, 0.62, color=_COLOURS[MODEL])
        parts = [report.duration(layer.seconds), _drawable(tables.short(layer.op_type))]
        parts += [f"{layer.gflops:.1f} GFLOP/s"] if layer.gflops else []
        text = f"  {', '.join(filter(None, parts))}"
        axes.text(1e6 * layer.seconds, row, text, va="center", fontsize=8, **_VERBATIM)
    names = [tables.short(_drawable(layer.name), 32) for layer in slowest]
    axes.set_yticks(range(len(names)), names, fontsize=8, **_VERBATIM)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set(xlim=(0, 1.6e6 * slowest[0].seconds or 1), xlabel="microseconds per call")
    title = f"The slowest {len(slowest)} of {count} layers, on the opencl provider"
    axes.set_title(title, loc="left", fontsize=10)


def _sizes(figure: Any, cases: Sequence[Case]) -> None:
    whole, overhead = figure.subplots(1, 2)
    places = range(len(cases))
    for number, name in enumerate(way.name for way in cases[0].ways):
        ways = [case.way(name) for case in cases]
        colour = "#888" if name == ALONE else f"C{number - 1}"
        style = {"color": colour} | ({"linestyle": "--"} if name == ALONE else {"marker": "o"})
        whole.plot([1e6 * way.seconds for way in ways], label=name, **style)
        quartiles = ([1e6 * w.p25_seconds for w in ways], [1e6 * w.p75_seconds for w in ways])
        whole.vlines(places, *quartiles, color=colour)
        if name != ALONE:
            _overheads(overhead, ways, [case.way(ALONE) for case in cases], colour)
    whole.set(yscale="log", ylabel="microseconds per call")
    whole.set_title("The whole call: median and quartiles", loc="left", fontsize=10)
    # Within the noise, an overhead can be negative.
    overhead.set_yscale("symlog", linthresh=10)
    overhead.axhline(0, color="#888", linestyle="--")
    overhead.set_title("The overhead (hollow points are noise)", loc="left", fontsize=10)
    for axes in (whole, overhead):
        sizes = [case.name.removesuffix(" each way") for case in cases]
        axes.set_xticks(places, sizes, fontsize=8)
        axes.set_xlabel("tensor size, each way")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)


def _overheads(axes: Any, ways: Sequence[Way], alone: Sequence[Way], colour: str) -> None:
    pairs = list(zip(ways, alone, strict=True))
    excess = [1e6 * (way.seconds - bare.seconds) for way, bare in pairs]
    faces = ["white" if way.against(bare) == "draw" else colour for way, bare in pairs]
    axes.plot(excess, color=colour)
    axes.scatter(range(len(ways)), excess, facecolors=faces, edgecolors=colour, zorder=3)
