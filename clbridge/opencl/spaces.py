"""Names for the address spaces of buffers, which tell whether two tensors can overlap.

A buffer's handle would do. But a loop that allocates its results gets other handles in each round,
and every check and plan that is cached by layout would be made again. So clbridge's own buffers
take their names over from those of the same size that have gone.
"""

from __future__ import annotations

import itertools
import weakref

_MAX_SIZES = 1024

_unused = itertools.count(-1, -1)  # No handle is negative.
_free: dict[int, list[int]] = {}
_held: weakref.WeakValueDictionary[int, Name] = weakref.WeakValueDictionary()


class Name:
    """Every Python object for the buffer, or for a part of it, must hold this."""

    __slots__ = ("__weakref__", "_free", "number")

    def __init__(self, handle: int, size: int) -> None:
        if len(_free) > _MAX_SIZES:
            _free.clear()
        self._free = _free.setdefault(size, [])
        try:
            self.number = self._free.pop()
        except IndexError:
            self.number = next(_unused)
        _held[handle] = self

    def __del__(self) -> None:
        self._free.append(self.number)


def name_of(handle: int) -> Name | None:
    return _held.get(handle)
