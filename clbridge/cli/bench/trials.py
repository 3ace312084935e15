"""Trying what is off by default on a model: the card's matrix unit, and the shared route.

They may never have run on such a card. So they run only in a new process, where a driver's crash
does no harm.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
import warnings
from typing import Any, NamedTuple

import pyopencl as cl

import clbridge as cb
from clbridge.cli import agreement
from clbridge.cli.bench import startup, timing
from clbridge.cli.bench.providers import Agreement
from clbridge.cli.bench.results import ratio
from clbridge.cli.compare.inputs import Values, in_session
from clbridge.errors import MatrixUnitWarning
from clbridge.model.source import read_proto

#: A smaller gain could be noise.
_FASTER = 1.05


@dataclasses.dataclass(frozen=True)
class UnitReport:
    unit: str
    #: What happened, in sentences.
    detail: str
    #: The opencl provider's options with the unit, if it is right and faster.
    options: dict[str, object] | None = None


@dataclasses.dataclass(frozen=True)
class RouteReport:
    detail: str
    #: Whether it is right and faster.
    recommended: bool = False


class _Race(NamedTuple):
    agreement: Agreement
    #: The time by default over that with the change.
    gain: float


def of_unit(
    unit: str, request: startup.Request, expected: Values, seconds: float, timeout: float
) -> UnitReport:
    """``request`` is for the opencl provider as it was timed, without the unit."""
    name, options = request.provider
    options = {**options, "precision": "float16"}
    change = {"provider": (name, {**options, "matrix_unit": unit})}
    race = functools.partial(_race, request, change, expected, seconds)
    try:
        found = startup.in_a_child(race, timeout + seconds)
    except cb.BridgeError as error:
        return UnitReport(unit, f"It did not run. {error}")
    if not found.agreement.agrees:
        return UnitReport(unit, f"In half precision, the output {found.agreement.text}.")
    if found.gain < _FASTER:
        return UnitReport(unit, "It is right, but no faster than the opencl provider without it.")
    detail = (
        f"It is {ratio(found.gain)} than the opencl provider without it. It needs half precision, "
        f"in which the output {found.agreement.text}."
    )
    return UnitReport(unit, detail, {**options, "matrix_unit": True})


def of_shared_route(
    request: startup.Request, expected: Values, seconds: float, timeout: float
) -> RouteReport:
    """``request`` is for the directml provider as it was timed."""
    race = functools.partial(_race, request, {"route": "shared"}, expected, seconds)
    try:
        found = startup.in_a_child(race, timeout + seconds)
    except cb.BridgeError as error:
        return RouteReport(f"It did not run. {error}")
    if not found.agreement.agrees:
        return RouteReport(f"The output {found.agreement.text}.")
    if found.gain < _FASTER:
        return RouteReport("It is right, but no faster than the default route.")
    return RouteReport(
        f"It is right, and {ratio(found.gain)} than the default route. Take the inputs from "
        "session.empty, or use a Pipeline.",
        recommended=True,
    )


def _race(
    request: startup.Request, change: dict[str, Any], expected: Values, seconds: float
) -> _Race:
    """Time a session against one with the arguments in ``change``."""
    queue = cb.default_queue(request.device)
    usual: dict[str, Any] = {"provider": request.provider, "dims": request.dims}
    calls = {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", MatrixUnitWarning)
        try:
            for name, arguments in {"usual": usual, "changed": usual | change}.items():
                session = cb.Session(queue, request.model, **arguments)
                inputs = in_session(session, request.values)
                session.run(inputs)  # The session learns the shapes of its outputs.
                outputs = session.run(inputs)
                calls[name] = functools.partial(_finished, queue, session, inputs, outputs)
        except MatrixUnitWarning as reason:
            raise cb.BridgeError(str(reason)) from None
    proto = read_proto(request.model, weights=False)
    tolerance = agreement.tolerance_for(proto, session.provider_options)
    found = Agreement.of({key: x.get() for key, x in outputs.items()}, expected, tolerance)
    times = {key: statistics.median(s) for key, s in timing.in_turns(calls, seconds).items()}
    return _Race(found, times["usual"] / times["changed"])


def _finished(queue: cl.CommandQueue, session: cb.Session, inputs: Any, out: Any) -> None:
    session.run(inputs, out=out)
    queue.finish()
