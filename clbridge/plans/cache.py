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


#: The most plans that one cache keeps, and the most memory that they may take.
MAX_PLANS, MAX_BYTES = 512, 2**25


@dataclass(slots=True)
class _Entry(Generic[_T]):
    plan: _T
    nbytes: int
    last_use: int


class PlanCache(Generic[_T]):
    """Looking a plan up takes no lock, and hashes its key only once."""

    def __init__(self) -> None:
        #: The newest plans, which are kept whatever the limits are.
        self.least = 1
        self._entries: dict[object, _Entry[_T]] = {}
        self._clock, self._lock, self._nbytes = itertools.count(), threading.RLock(), 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: object) -> _T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_use = next(self._clock)
        return entry.plan

    def put(self, key: object, plan: _T, nbytes: int = 0) -> _T:
        entries = self._entries
        with self._lock:
            self._nbytes += nbytes - (entries[key].nbytes if key in entries else 0)
            entries[key] = _Entry(plan, nbytes, next(self._clock))
            while len(self) > self.least and (len(self) > MAX_PLANS or self._nbytes > MAX_BYTES):
                oldest, _ = min(entries.items(), key=lambda item: item[1].last_use)
                self._nbytes -= entries.pop(oldest).nbytes
        return plan
