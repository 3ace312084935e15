"""Keeping the plans that were used most recently."""

from __future__ import annotations

import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T")

#: For a function that makes a table, so that plans which differ only in their memory share it.
shared = functools.lru_cache(maxsize=128)


@dataclass(slots=True)
class _Entry(Generic[_T]):
    plan: _T
    last_use: int


class PlanCache(Generic[_T]):
    """Looking a plan up takes no lock, and hashes its key only once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[object, _Entry[_T]] = {}
        self._clock, self._lock = itertools.count(), threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: object) -> _T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_use = next(self._clock)
        return entry.plan

    def put(self, key: object, plan: _T) -> _T:
        with self._lock:
            if len(self._entries) >= self.capacity:
                oldest, _ = min(self._entries.items(), key=lambda item: item[1].last_use)
                del self._entries[oldest]
            self._entries[key] = _Entry(plan, next(self._clock))
        return plan
