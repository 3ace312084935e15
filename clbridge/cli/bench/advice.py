"""Recommending a provider and a route, with the line of Python that opens such a session."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clbridge.cli.bench.providers import ProviderReport
from clbridge.cli.bench.results import PLAIN, Case, Way, ratio

#: The route of each way that works with plain buffers. "svm" needs another kind of memory.
_ROUTES = {"clbridge mapped": "mapped", "clbridge staged": "staged"}
#: A median over this multiple of the fastest is never a draw, however noisy the rounds are.
_CLOSE = 1.15


@dataclass(frozen=True)
class Recommendation:
    provider: str
    way: str
    reason: str
    python: str


def recommend(
    case: Case, reports: Sequence[ProviderReport], model: Path, dims: Mapping[str, int]
) -> Recommendation | None:
    """Recommend the fastest provider that agrees with the CPU provider, if there is one.

    A draw goes to the chosen provider, and then to the one that copies least.
    """
    sound = {report.name: report for report in reports if report.status == "ok" and report.way}
    if not sound:
        return None
    ways = [_best_route(case, case.way(report.way)) for report in sound.values() if report.way]
    fastest = min(ways, key=lambda way: way.seconds)
    unbeaten = [way for way in ways if way.against(fastest) != "loss"]
    level = [way for way in unbeaten if way.seconds <= _CLOSE * fastest.seconds]
    chosen = case.way(case.default).provider
    best = min(level, key=lambda way: (way.provider != chosen, way.copied_bytes, way.seconds))

    others = sorted((way for way in ways if way is not best), key=lambda way: way.seconds)
    if tied := [way.provider for way in level if way is not best]:
        why = "it copies no more bytes"
        if best.provider == chosen:
            why = "it is your choice of provider or the default"
        reason = (
            f"It is as fast as {' and '.join(tied)}, within the noise, and {why}. More --seconds "
            "may find a winner."
        )
    elif others:
        reason = f"It is {ratio(others[0].seconds / best.seconds)} than {others[0].provider}."
        if others[0] in unbeaten:
            reason += " The rounds are too few or too noisy to be sure: try more --seconds."
    else:
        reason = "No other provider ran and agreed."
    report, plain = sound[best.provider], case.way(PLAIN)
    keywords: dict[str, object] = {}
    if best.name != report.way:
        keywords["route"] = _ROUTES[best.name]
        reason += f" Its {_ROUTES[best.name]} route is faster than its default route."
    if plain.agrees and best.against(plain) == "loss":
        reason += f" But {PLAIN} is {ratio(best.seconds / plain.seconds)}, and needs no clbridge."
    keywords |= {"dims": dict(dims)} if dims else {}
    return Recommendation(
        best.provider, best.name, reason, python_line(model, report.choice, keywords)
    )


def _best_route(case: Case, automatic: Way) -> Way:
    routes = (w for w in case.ways if w.name in _ROUTES and w.provider == automatic.provider)
    return next((way for way in routes if way.against(automatic) == "win"), automatic)


def python_line(
    model: Path, choice: tuple[str, Mapping[str, object]], keywords: Mapping[str, object]
) -> str:
    name, options = choice
    provider = f"({_literal(name)}, {_literal(options)})" if options else _literal(name)
    rest = "".join(f", {key}={_literal(value)}" for key, value in keywords.items())
    return f"session = cb.Session(queue, {_literal(model.as_posix())}, provider={provider}{rest})"


def _literal(value: object) -> str:
    """Spell ``value`` as printable Python, with double quotes where that is possible."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    text = str(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else repr(value)
