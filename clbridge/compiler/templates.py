"""Planning a stage for new sizes by doing only the arithmetic of an earlier plan again.

A template is the planner, traced for inputs of one size. It serves every size for which the planner
would take the same decisions, and then gives the same plan.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from clbridge.symbolic import alike, traced

_T = TypeVar("_T")
_MOST_TEMPLATES, _PATIENCE = 32, 2
#: The templates that are tried for a size. Each can cost a tenth of a plan before it fails.
_NEAREST = 4


@dataclass
class _Template(Generic[_T]):
    replay: Callable[..., _T | None]
    #: The least and the most elements of the inputs that it has served.
    least: int
    most: int
    used: bool = False

    def distance(self, elements: int) -> float:
        return math.log(max(self.least / elements, elements / self.most, 1))


class Templates(Generic[_T]):
    """The templates of one function. ``elements`` says how large its arguments are."""

    def __init__(self) -> None:
        self._templates: collections.deque[_Template[_T]] = collections.deque(
            maxlen=_MOST_TEMPLATES
        )
        self._misses: collections.Counter[Hashable] = collections.Counter()

    def replay(self, given: tuple[Any, ...], elements: int) -> _T | None:
        """Return what the function gives for these arguments, if a template can tell."""
        for template in sorted(self._templates, key=lambda t: t.distance(elements))[:_NEAREST]:
            try:
                found = template.replay(*given)
            except (ValueError, LookupError, ArithmeticError):  # The planner will name the node.
                continue
            if found is not None:
                template.used = True
                template.least = min(template.least, elements)
                template.most = max(template.most, elements)
                return found
        return None

    def missed(
        self,
        function: Callable[..., _T | None],
        given: tuple[Any, ...],
        elements: int,
        result: _T,
        outline: Hashable,
    ) -> None:
        """Note a call that no template has served. Similar results have the same ``outline``.

        Tracing costs as much as ten plans, so it waits until such results have recurred. Each
        template that has been of no use makes it wait twice as long.
        """
        self._misses[outline] += 1
        if self._misses[outline] < _PATIENCE * 2 ** sum(not t.used for t in self._templates):
            return
        del self._misses[outline]
        template: _Template[_T] = _Template(_nothing, elements, elements)
        self._templates.appendleft(template)
        # A rule may do something with a size that a stand-in cannot. It is then always run itself.
        with contextlib.suppress(Exception):
            replay = traced(function, *given)
            if alike(replay(*given), result):
                template.replay = replay


def _nothing(*given: Any) -> None:
    """Stands for a function that could not be traced."""
