"""Trying the card's matrix unit on a model.

The unit may never have run on such a card. So it runs only in a new process, where a driver's
crash does no harm.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
import warnings
from typing import NamedTuple

import clbridge as cb
from clbridge.cli import agreement
from clbridge.cli.bench import startup, timing
from clbridge.cli.bench.providers import Agreement
from clbridge.cli.bench.results import ratio
from clbridge.cli.compare.inputs import Values, on_device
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


class _Race(NamedTuple):
    agreement: Agreement
    #: The time without the unit over that with it.
    gain: float


def trial(
    unit: str, request: startup.Request, expected: Values, seconds: float, timeout: float
) -> UnitReport:
    """``request`` is for the opencl provider as it was timed, without the unit."""
    race = functools.partial(_race, unit, request, expected, seconds)
    try:
        found = startup.in_a_child(race, timeout + seconds)
    except cb.BridgeError as error:
        return UnitReport(unit, f"It did not run. {error}")
    if not found.agreement.agrees:
        return UnitReport(unit, f"In half precision, the output {found.agreement.text}.")
    if found.gain < _FASTER:
        return UnitReport(unit, "It is right, but no faster than the opencl provider without it.")
    options = {**request.provider[1], "precision": "float16", "matrix_unit": True}
    detail = (
        f"It is {ratio(found.gain)} than the opencl provider without it. It needs half precision, "
        f"in which the output {found.agreement.text}."
    )
    return UnitReport(unit, detail, options)


def _race(unit: str, request: startup.Request, expected: Values, seconds: float) -> _Race:
    queue, (name, without) = cb.default_queue(request.device), request.provider
    inputs, options = (
        on_device(queue, request.values),
        {"precision": "float16", "matrix_unit": unit},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", MatrixUnitWarning)
        try:
            plain, session = (
                cb.Session(queue, request.model, provider=(name, own), dims=request.dims)
                for own in (without, {**without, **options})
            )
            outputs = session.run(inputs)
        except MatrixUnitWarning as reason:
            raise cb.BridgeError(str(reason)) from None
    tolerance = agreement.tolerance_for(read_proto(request.model, weights=False), options)
    found = Agreement.of({key: x.get() for key, x in outputs.items()}, expected, tolerance)
    calls = {
        "plain": functools.partial(plain.run, inputs, out=plain.run(inputs)),
        "unit": functools.partial(session.run, inputs, out=outputs),
    }
    times = {key: statistics.median(s) for key, s in timing.in_turns(calls, seconds).items()}
    return _Race(found, times["plain"] / times["unit"])
