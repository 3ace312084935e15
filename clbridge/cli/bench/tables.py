"""Printing a benchmark's results as tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from clbridge.cli import report
from clbridge.cli.bench.advice import Recommendation
from clbridge.cli.bench.layers import LayerTime
from clbridge.cli.bench.providers import ProviderReport
from clbridge.cli.bench.results import (
    ALONE,
    INWARD,
    MODEL,
    OUTWARD,
    PLAIN,
    PREPARE,
    Case,
    Way,
    ratio,
)

_NAME_WIDTH = 44


def short(name: str, width: int = _NAME_WIDTH) -> str:
    """Escape a node's name and keep its end, which is where an exporter's long names differ."""
    text = report.plain(name)
    return text if len(text) <= width else f"...{text[3 - width :]}"


def label(way: Way) -> str:
    return way.name + " (disagrees)" * (not way.agrees)


def of_case(case: Case) -> str:
    alone, plain = case.way(ALONE), case.way(PLAIN)
    rows = [[case.name, "median", "spread", "99%", "over runtime", f"vs {PLAIN}", "copied"]]
    for way in case.ways:
        over = way.seconds - alone.seconds
        excess = "+-"[over < 0] + report.duration(abs(over))
        speedup = "draw" if way.against(plain) == "draw" else ratio(plain.seconds / way.seconds)
        rows.append([
            label(way),
            report.duration(way.seconds),
            f"{(way.p75_seconds - way.p25_seconds) / way.seconds:.1%}",
            report.duration(way.p99_seconds),
            "" if way is alone else "draw" if way.against(alone) == "draw" else excess,
            "" if way is alone or way is plain else speedup,
            report.size(way.copied_bytes),
        ])  # fmt: skip
    parts = [report.table(rows)]
    if plain.stages:
        parts.append(_stages([way for way in case.ways if way is not alone]))
    return "\n\n".join([*parts, case.verdict.replace(". ", ".\n")])


def _stages(ways: Sequence[Way]) -> str:
    present = {stage.name for way in ways for stage in way.stages}
    names = [name for name in (PREPARE, INWARD, MODEL, OUTWARD) if name in present]
    rows = [["By stage (bytes copied)", *names, "total"]]
    for way in ways:
        cells = {
            stage.name: report.duration(stage.seconds)
            + f" ({report.size(stage.copied_bytes)})" * bool(stage.copied_bytes)
            for stage in way.stages
        }
        rows.append([label(way), *(cells.get(n, "-") for n in names), report.duration(way.seconds)])
    return report.table(rows)


def of_providers(case: Case, reports: Sequence[ProviderReport], reference: str) -> str:
    rows = [
        ["By provider", "median", "copied", "first result", "caches", "if warm", f"vs {reference}"]
    ]
    for found in reports:
        if found.way and found.first_result and found.agreement:
            way, first, error = case.way(found.way), found.first_result, found.agreement.error
            agreeing = f"agrees to {error:.0e}" if error else "agrees"
            rows.append([
                ", ".join([found.name, *map("=".join, found.options.items())]),
                report.duration(way.seconds),
                report.size(way.copied_bytes),
                f"{first.seconds:.2f} s",
                first.caches,
                f"{first.warm_seconds:.2f} s",
                agreeing if found.agreement.agrees else "DISAGREES",
            ])  # fmt: skip
    notes = (line for found in reports for note in _notes(found) for line in report.lines(note))
    return "\n".join([report.table(rows), *notes])


def _notes(found: ProviderReport) -> Iterator[str]:
    if found.status == "failed":
        yield f"{found.name} FAILED. {found.detail}"
    if found.status == "skipped":
        yield f"{found.name} was skipped. {found.detail}"
    if found.status == "disagrees" and found.agreement:
        yield (
            f"{found.name} DISAGREES: {found.agreement.text}. To find the layer, run: "
            f"clbridge doctor MODEL --provider {found.name}"
        )
    if found.cpu_nodes:
        counts = ", ".join(f"{count} {op}" for op, count in found.cpu_nodes.items())
        yield report.plain(f"{found.name} left nodes to the CPU: {counts}.")


def of_layers(layers: Sequence[LayerTime] | None) -> str:
    if layers is None:
        return "There are no times by layer, because the opencl provider failed."
    total = sum(layer.seconds for layer in layers)
    rows = [["By layer, on opencl", "operator", "kernels", "time", "share", "GFLOP/s"]]
    for layer in layers:
        kernels = (name + f" x{count}" * (count > 1) for name, count in layer.kernels.items())
        rows.append([
            short(layer.name),
            short(layer.op_type),
            ", ".join(kernels),
            report.duration(layer.seconds),
            f"{layer.seconds / total:.1%}" if total else "",
            f"{layer.gflops:.1f}" if layer.gflops else "",
        ])  # fmt: skip
    rows.append(
        ["total, without the gaps between launches", "", "", report.duration(total), "", ""]
    )
    return report.table(rows, left=3)


def of_recommendation(found: Recommendation | None) -> str:
    if found is None:
        return "No provider can be recommended, because none ran and agreed."
    return f"Use the {found.provider} provider. {found.reason}\n\n    {found.python}"
