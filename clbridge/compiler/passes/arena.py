"""Placing activations in the arena, which is the memory that a session's plans share.

Activations whose lifetimes do not overlap can use the same bytes. The arena cannot be smaller than
the peak size of the activations that are live together. Finding the best placement is NP-hard, so a
few greedy ones are tried in turn, until one is close to that peak.
"""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clbridge.compiler.layers import Layer
from clbridge.compiler.views import SLACK, Buffer
from clbridge.integers import round_up
from clbridge.symbolic import opaque

_ALIGNMENT = 128
_CLOSE_ENOUGH = 1.05
_REORDERINGS = 8
#: With more overlapping lifetimes than this for each activation, only the sweep is quick enough.
_MAX_OVERLAPS = 64


class Place(NamedTuple):
    #: The arena has several blocks if it is larger than one buffer can be.
    block: int
    offset: int
    size: int


class Lifetime(NamedTuple):
    #: The first and the last layer that use an activation, and its bytes.
    first: int
    last: int
    size: int


def place_activations(
    layers: Sequence[Layer], block_size: int
) -> tuple[dict[Buffer, Place], list[int]]:
    """Each activation's place, and the bytes that each block of the arena needs."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, layer in enumerate(layers):
        for x in (layer.out, *layer.reads()):
            if x.buffer.in_arena:
                first.setdefault(x.buffer, number)
                last[x.buffer] = number
    lifetimes = [
        Lifetime(number, last[b], min(round_up(b.nbytes + SLACK, _ALIGNMENT), block_size))
        for b, number in first.items()
    ]
    places = place(lifetimes, block_size)
    return dict(zip(first, places, strict=True)), _blocks(places)


@opaque
def place(lifetimes: Sequence[Lifetime], block_size: int) -> list[Place]:
    """``lifetimes`` are in the order of their first layers."""
    peak, best, least = _peak(lifetimes), [], math.inf
    for places in _attempts(lifetimes, peak, block_size):
        if (total := sum(_blocks(places))) < least:
            best, least = places, total
        if least <= _CLOSE_ENOUGH * peak:
            break
    return best


def _attempts(lifetimes: Sequence[Lifetime], peak: int, block_size: int) -> Iterator[list[Place]]:
    if not (overlaps := _overlaps(tuple([lifetime[:2] for lifetime in lifetimes]))):
        yield _sweep(lifetimes, block_size)
        return
    # For a chain of layers, the best placement alternates between the arena's two ends.
    order = list(range(len(lifetimes)))
    yield _first_fit(lifetimes, overlaps, order, block_size, ceiling=min(peak, block_size))
    yield _sweep(lifetimes, block_size)
    order.sort(key=lambda n: -lifetimes[n].size)
    for _ in range(_REORDERINGS):
        yield (places := _first_fit(lifetimes, overlaps, order, block_size))
        # Activations that ended above the target size are placed first in the next attempt.
        ends = [block * block_size + offset + size for block, offset, size in places]
        order.sort(key=lambda n: ends[n] <= _CLOSE_ENOUGH * peak)


@opaque
def _blocks(places: Iterable[Place]) -> list[int]:
    used: dict[int, int] = {}
    for block, offset, size in places:
        used[block] = max(used.get(block, 0), offset + size)
    return [used[block] for block in range(len(used))]


def _peak(lifetimes: Sequence[Lifetime]) -> int:
    changes: dict[int, int] = collections.defaultdict(int)
    for first, last, size in lifetimes:
        changes[first] += size
        changes[last + 1] -= size
    return max(itertools.accumulate(changes[layer] for layer in sorted(changes)), default=0)


@functools.lru_cache(maxsize=16)
def _overlaps(spans: tuple[tuple[int, int], ...]) -> list[list[int]] | None:
    """For each activation, those that are ever live with it. None if there are too many."""
    found: list[list[int]] = []
    live: list[int] = []
    budget = _MAX_OVERLAPS * len(spans)
    for number, (first, _) in enumerate(spans):
        live = [n for n in live if spans[n][1] >= first]
        if (budget := budget - len(live)) < 0:
            return None
        for other in live:
            found[other].append(number)
        found.append(live.copy())
        live.append(number)
    return found


def _first_fit(
    lifetimes: Sequence[Lifetime],
    overlaps: list[list[int]],
    order: list[int],
    block_size: int,
    ceiling: int = 0,
) -> list[Place]:
    """Give each activation in ``order`` the lowest place that is free for its whole lifetime.

    If that place is above all the activations that it overlaps, it moves up to end at ``ceiling``,
    provided that there is room.
    """
    places: dict[int, Place] = {}
    for number in order:
        block, offset, size = 0, 0, lifetimes[number].size
        for other in sorted([places[n] for n in overlaps[number] if n in places]):
            if (block, offset + size) <= other[:2]:
                break
            block, offset = max((block, offset), (other.block, other.offset + other.size))
            if offset + size > block_size:
                block, offset = block + 1, 0
        else:
            offset = offset and max(offset, ceiling - size)
        places[number] = Place(block, offset, size)
    return [places[number] for number in range(len(lifetimes))]


def _sweep(lifetimes: Sequence[Lifetime], block_size: int) -> list[Place]:
    """Give each activation the smallest gap that is free at its first layer."""
    places: list[Place] = []
    gaps: list[Place] = []  # In order.
    ending: list[tuple[int, Place]] = []  # A heap.
    blocks = itertools.count()
    for first, last, size in lifetimes:
        while ending and ending[0][0] < first:
            _release(gaps, heapq.heappop(ending)[1])
        gap = min((g for g in gaps if g.size >= size), key=lambda g: g.size, default=None)
        if gap is None:
            gaps.append(gap := Place(next(blocks), 0, block_size))
        rest = [Place(gap.block, gap.offset + size, gap.size - size)] if gap.size > size else []
        gaps[(at := gaps.index(gap)) : at + 1] = rest
        places.append(Place(gap.block, gap.offset, size))
        heapq.heappush(ending, (last, places[-1]))
    return places


def _release(gaps: list[Place], place: Place) -> None:
    at = bisect.bisect(gaps, place)
    gaps.insert(at, place)
    for left in (at, at - 1):
        if 0 <= left < len(gaps) - 1:
            a, b = gaps[left : left + 2]
            if (a.block, a.offset + a.size) == (b.block, b.offset):
                gaps[left : left + 2] = [Place(a.block, a.offset, a.size + b.size)]
