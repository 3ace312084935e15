"""The results of a benchmark, as the records that ``--json`` prints."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from clbridge.cli import report
from clbridge.cli.bench import noise

ALONE, PLAIN = "runtime alone", "read-run-write"
PREPARE, INWARD, MODEL, OUTWARD = "pre-process", "to the host", "model", "to the device"
_MOSTLY = 0.9


@dataclass(frozen=True)
class Segment:
    name: str
    seconds: float
    copied_bytes: int


@dataclass(frozen=True)
class Way:
    """The times of one way to get data through the model, such as one route."""

    name: str
    #: The median and the 99th percentile of whole calls.
    seconds: float
    p99_seconds: float
    #: The bytes that clbridge, the driver or the provider copies between the device and the model.
    copied_bytes: int
    #: The bounds of the middle half of the calls.
    p25_seconds: float
    p75_seconds: float
    #: The median in each round, so that two ways can be compared round by round.
    turn_seconds: list[float]
    provider: str = "cpu"
    #: Whether that provider's result agrees with the CPU provider's.
    agrees: bool = True
    #: The stages' times add up to ``seconds``.
    stages: list[Segment] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, turns: Sequence[Sequence[float]], copied: int) -> Way:
        calls = list(itertools.chain(*turns))
        low, median, high, tail = np.percentile(calls, [25, 50, 75, 99]).tolist()
        return cls(name, median, tail, copied, low, high, list(map(statistics.median, turns)))

    @classmethod
    def of_stages(
        cls, name: str, turns: Sequence[Sequence[Sequence[float]]], copied: Mapping[str, int]
    ) -> Way:
        """Summarise calls that each have one time per stage, in the order of ``copied``."""
        way = cls.of(name, [list(map(sum, turn)) for turn in turns], sum(copied.values()))
        # The stages' own medians would not add up, so each gets its share of the typical calls.
        calls = sorted(itertools.chain(*turns), key=sum)
        quarter = len(calls) // 4
        spent = np.sum(calls[quarter : len(calls) - quarter], axis=0)
        times = (way.seconds * spent / spent.sum()).tolist()
        return replace(way, stages=list(map(Segment, copied, times, copied.values())))

    def outside_the_model(self) -> float:
        return sum(stage.seconds for stage in self.stages if stage.name != MODEL)

    def against(self, rival: Way) -> noise.Outcome:
        bounds = noise.interval(self.turn_seconds, rival.turn_seconds)
        return noise.outcome(rival.seconds / self.seconds, bounds)


@dataclass
class Case:
    """All the ways for one model or one size, and the verdict on them."""

    name: str
    #: The way that a session on the chosen provider takes by default for plain buffers.
    default: str
    ways: list[Way]
    #: How many times as fast the default way is as the plain way.
    speedup: float = field(init=False)
    speedup_interval: noise.Interval | None = field(init=False)
    #: It is None if only the plain way's result agrees with the CPU provider's.
    outcome: noise.Outcome | None = field(init=False)
    verdict: str = field(init=False)

    def __post_init__(self) -> None:
        ours, plain = self.way(self.default), self.way(PLAIN)
        self.speedup = plain.seconds / ours.seconds
        self.speedup_interval = noise.interval(ours.turn_seconds, plain.turn_seconds)
        self.outcome = None if plain.agrees and not ours.agrees else ours.against(plain)
        self.verdict = self._verdict(ours, plain)

    def way(self, name: str) -> Way:
        return next(way for way in self.ways if way.name == name)

    def _verdict(self, ours: Way, plain: Way) -> str:
        rounds = len(ours.turn_seconds)
        if self.outcome is None:
            return f"There is no verdict: {ours.name} and {PLAIN} give different results."
        if self.speedup_interval is None:
            return f"It is a draw: {rounds} rounds are too few to tell {ours.name} from {PLAIN}."
        low, high = self.speedup_interval
        evidence = (
            f"Round by round, it is {low:.2f} to {high:.2f} times as fast "
            f"({noise.CONFIDENCE:.0%} confidence, {rounds} rounds)."
        )
        gap = abs(plain.seconds - ours.seconds)
        claim = f"by {report.duration(gap)}"
        if ours.stages and ours.provider == plain.provider:
            # Both run the same model in the same way, so this is all that clbridge can change.
            here, there = (report.duration(way.outside_the_model()) for way in (ours, plain))
            evidence += f" Outside the model, it takes {here}, and {PLAIN} takes {there}."
            outside = plain.outside_the_model() - ours.outside_the_model()
            own = max(outside if self.speedup > 1 else -outside, 0)
            if own < _MOSTLY * gap:
                claim = (
                    f"but only {report.duration(own)} of the difference is due to clbridge. The "
                    "rest is in the model itself, whose time depends on what ran just before it"
                )
        if self.outcome == "draw":
            return f"It is a draw: {ours.name} is within the noise of {PLAIN}. {evidence}"
        return (
            f"clbridge {'wins' if self.outcome == 'win' else 'LOSES'} here: {ours.name} is "
            f"{ratio(self.speedup)} than {PLAIN}, {claim}. {evidence}"
        )


def ratio(speedup: float) -> str:
    return f"{speedup:.2f}x faster" if speedup >= 1 else f"{1 / speedup:.2f}x slower"
