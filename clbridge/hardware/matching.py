"""Working out which sightings are of one device. A pure function, which never guesses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from clbridge.hardware.sightings import VENDORS, Sighting

_KIND_ORDER = ("gpu", "npu", "accelerator", "cpu", "software")


@dataclass(eq=False)
class Unit:
    """One physical device."""

    sightings: list[Sighting]
    #: For each source but the first: by what it was matched.
    matched_by: dict[str, str] = field(default_factory=dict)
    #: Sightings that may or may not be of this device.
    doubtful: list[Sighting] = field(default_factory=list)

    def known(self, fact: str) -> list[Any]:
        return [v for s in self.sightings if (v := getattr(s, fact)) not in (None, "")]

    def first(self, fact: str) -> Any:
        return next(iter(self.known(fact)), None)

    def seen_by(self, source: str) -> list[Sighting]:
        return [s for s in self.sightings if s.source == source]

    @property
    def kind(self) -> str:
        return "software" if "software" in self.known("kind") else str(self.first("kind"))

    @property
    def name(self) -> str:
        # A CPU's drivers add their own words to its name.
        named = self.seen_by("system") if self.kind == "cpu" else []
        maker = VENDORS.get(self.first("vendor"), "Unknown")
        return named[0].name if named else self.first("name") or f"{maker} {self.kind.upper()}"

    def number(self, source: str) -> int | None:
        """Its ``device_id`` in ``source``."""
        return next((s.number for s in self.sightings if _numbers(s, source)), None)

    def doubt(self, source: str) -> str | None:
        """Why its ``device_id`` in ``source`` cannot be told, if it may have one."""
        rivals = {s.number: s for s in self.doubtful if _numbers(s, source)}
        if not rivals or self.number(source) is not None:
            return None
        choices = " or ".join(f"{number} ({s.name})" for number, s in rivals.items())
        alike = any(_same_name(a, b) for a in self.sightings for b in rivals.values())
        return (
            f"it may be device_id {choices}, but the drivers report no LUID, UUID or PCI address "
            f"in common, and {'the name is not unique' if alike else 'the names differ'}"
        )


def _numbers(sighting: Sighting, source: str) -> bool:
    # ONNX Runtime's sightings have a number only where it is DirectML's.
    own = "directml" if sighting.source == "onnxruntime" else sighting.source
    return own == source and sighting.number is not None


def _plain(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", name.lower()))
    return [word for word in words if word not in ("amd", "intel", "nvidia")]


def _akin(a: Sighting, b: Sighting) -> bool:
    return (a.vendor, a.kind) == (b.vendor, b.kind)


def _same_name(a: Sighting, b: Sighting) -> bool:
    return _akin(a, b) and bool(a.name) and _plain(a.name) == _plain(b.name)


_Test: TypeAlias = Callable[[Sighting, Sighting], Any]
_ALL = ("luid", "pci", "uuid")

#: Strongest first: a rule's name, its test, and the identifiers that overrule it if they differ.
#: Two drivers may give one device different UUIDs, so those overrule only a name.
_RULES: tuple[tuple[str, _Test, tuple[str, ...]], ...] = (
    ("LUID", lambda a, b: a.luid and a.luid == b.luid, ()),
    ("UUID", lambda a, b: a.uuid and a.uuid == b.uuid, ("luid", "pci")),
    ("PCI address", lambda a, b: a.pci and b.pci and a.pci.agrees(b.pci), ("luid",)),
    ("vendor and name", _same_name, _ALL),
    # Linux names no card. Its list is whole, though, so a maker's only card is the one.
    ("vendor", lambda a, b: _akin(a, b) and not (a.name and b.name), _ALL),
)


def _could_be_one(a: Unit, b: Unit, identifiers: Iterable[str]) -> bool:
    if {s.roster for s in a.sightings} & {s.roster for s in b.sightings}:
        return False
    for fact in identifiers:
        pairs = list(itertools.product(a.known(fact), b.known(fact)))
        if pairs and not any(x.agrees(y) if fact == "pci" else x == y for x, y in pairs):
            return False
    return True


def _has_lookalikes(pair: tuple[Unit, Unit], units: Collection[Unit], alike: _Test) -> bool:
    """Whether either could be two devices. One list may show both where another hides one."""
    known = pair[0].sightings + pair[1].sightings
    similar = [
        unit
        for unit in units
        for test in [alike if unit.known("name") else _akin]
        if any(test(a, b) for a, b in itertools.product(known, unit.sightings))
    ]
    return any(
        not _could_be_one(a, b, ("luid", "pci"))
        for own in pair
        for a, b in itertools.combinations([u for u in similar if _could_be_one(own, u, _ALL)], 2)
    )


def _without_echoes(sightings: list[Sighting]) -> list[Sighting]:
    """Windows lists a GPU again, under another LUID, for each remote or virtual display."""
    real = {s.luid for s in sightings if s.source in ("opencl", "cuda") and s.luid}
    adapters = [s for s in sightings if s.source == "directml"]
    echoes: set[int | None] = set()
    addresses: set[object] = set()
    for adapter in sorted(adapters, key=lambda s: (s.luid not in real, s.display_only)):
        if adapter.luid not in real and (adapter.display_only or adapter.pci in addresses):
            echoes.add(adapter.luid)
        addresses |= {adapter.pci} - {None}
    return [s for s in sightings if s.luid is None or s.luid not in echoes]


def match(sightings: Iterable[Sighting]) -> list[Unit]:
    """Each device once, the fastest first. Within a device, sightings keep their order."""
    everything = _without_echoes(list(sightings))
    others = [s for s in everything if s.kind != "cpu"]
    unit_of = {id(s): Unit([s]) for s in others}
    rosters: dict[object, list[Sighting]] = {}
    for sighting in others:
        rosters.setdefault(sighting.roster, []).append(sighting)

    for rule, alike, identifiers in _RULES:
        for left, right in itertools.combinations(rosters.values(), 2):
            pairs = [
                (a, b)
                for a, b in itertools.product(left, right)
                if alike(a, b) and _could_be_one(unit_of[id(a)], unit_of[id(b)], identifiers)
            ]
            for a, b in pairs:
                pair = unit_of[id(a)], unit_of[id(b)]
                if identifiers is _ALL and _has_lookalikes(pair, set(unit_of.values()), alike):
                    continue
                if sum(a is x or b is y for x, y in pairs) == 1:
                    joined = _join(*pair, rule, everything)
                    unit_of |= {id(s): joined for s in joined.sightings}

    units = _settle_doubts(list(dict.fromkeys(unit_of.values())))
    if processor := [s for s in everything if s.kind == "cpu"]:
        units.append(Unit(processor))
    return sorted(units, key=speed_order)


def _join(a: Unit, b: Unit, rule: str, order: list[Sighting]) -> Unit:
    a, b = sorted((a, b), key=lambda unit: order.index(unit.sightings[0]))
    # A chain is as strong as its weakest link, and the rules come in falling strength.
    how = {s.source: rule for s in b.sightings if not a.seen_by(s.source)}
    return Unit(sorted(a.sightings + b.sightings, key=order.index), a.matched_by | how)


def _settle_doubts(units: list[Unit]) -> list[Unit]:
    """Note what each OpenCL device may also be, and leave those entries out of the list."""
    with_opencl = [unit for unit in units if unit.seen_by("opencl")]
    rivals = {
        unit: [
            other
            for other in units
            if _akin(unit.sightings[0], other.sightings[0])
            and _could_be_one(unit, other, ("luid", "pci"))
        ]
        for unit in with_opencl
    }
    for unit, candidates in rivals.items():
        unit.doubtful = [s for other in candidates for s in other.sightings]
    kept = list(with_opencl)
    # An OpenCL device accounts for one entry of each other list.
    spent: dict[Unit, set[object]] = {unit: set() for unit in with_opencl}
    for unit in (unit for unit in units if unit not in with_opencl):
        claimants = [owner for owner in with_opencl if unit in rivals[owner]]
        rosters = {s.roster for s in unit.sightings}
        if free := [owner for owner in claimants if not spent[owner] & rosters]:
            spent[free[0]] |= rosters
        elif claimants:  # One device more than OpenCL has, though nobody can say which.
            blank = replace(unit.sightings[0], number=None, luid=None, uuid=None, pci=None)
            kept.append(Unit([blank], doubtful=claimants[0].doubtful))
        else:
            kept.append(unit)
    return kept


def speed_order(unit: Unit) -> tuple[int, int, bool]:
    """By Windows' own order where there is one; otherwise discrete before integrated."""
    rank = unit.first("rank")
    return (
        _KIND_ORDER.index(unit.kind),
        1 << 16 if rank is None else rank,
        unit.first("integrated") is not False,
    )
