"""``Tuner``, which applies the winning methods to plans, and searches for them if asked."""

from __future__ import annotations

import math

from clbridge.compiler.layers import Layer
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.stages import Compiler, StageGraph
from clbridge.compiler.tuning import timing
from clbridge.compiler.tuning.choices import Choices, Site
from clbridge.compiler.tuning.search import FAILURES, Search
from clbridge.compiler.tuning.store import Store
from clbridge.compiler.tuning.trials import PlanTrial, Workbench
from clbridge.opencl.binding import CheckFailed, GroupTooLarge
from clbridge.opencl.queues import QueueInfo

#: The time limit of ``"tune": True``.
DEFAULT_SECONDS = 60.0


def time_limit(option: str | None) -> float | None:
    """Convert the "tune" option to seconds. None means that stored results are ignored too."""
    if option is None:
        return 0
    if option.lower() in ("true", "false"):
        return DEFAULT_SECONDS if option.lower() == "true" else None
    try:
        seconds = float(option)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(
            f"tune must be True, False or a time limit in seconds above zero; got {option!r}. "
            "To use the stored results without tuning again, leave the option out."
        )
    return seconds


class Tuner:
    """Chooses the methods for all the plans of a session. It is not thread-safe.

    ``seconds`` comes from ``time_limit``, and covers the tuning of all those plans together.
    """

    def __init__(self, info: QueueInfo, compiler: Compiler, seconds: float | None) -> None:
        self._info, self._compiler = info, compiler
        self._reads, self._searches = seconds is not None, bool(seconds)
        self._seconds_left = seconds or 0
        #: What went wrong, in sentences. The planner passes them on.
        self.problems: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Start from the stored results for the compiler's present target."""
        self._store = Store(self._info, self._compiler)
        self._outcomes = self._store.read() if self._reads else {}
        self._kept: dict[Site, str | None] = {}
        self._untried = 0

    @property
    def summary(self) -> str:
        """The text about tuning that ends ``provider_reason``."""
        winners = sum(name is not None for name in list(self._kept.values()))
        if not (winners or self._searches):
            return ""
        text = f"Tuning changed the method of {winners} layer(s)."
        if self._untried:
            text += f" {self._untried} method(s) are left untimed. Tune again to time them."
        return text

    def choose(self, graph: StageGraph) -> dict[Layer, Method]:
        """A layer that is not in the result keeps its default method."""
        if not self._outcomes and not self._searches:
            return {}
        choices = Choices(self._compiler.target, graph.layers, self._kept)
        if self._searches and (search := Search(choices.new_layers(), self._outcomes)).untried():
            if self._seconds_left > 0:
                self._search(search, graph, choices)
            self._untried += search.untried()
        self._kept |= choices.sites(self._outcomes)
        return choices.methods(self._outcomes)

    def _search(self, search: Search, graph: StageGraph, choices: Choices) -> None:
        """Run the search and keep its outcomes."""
        start = timing.clock()
        try:
            bench = Workbench(self._info, self._compiler)
            search.run(bench, PlanTrial(bench, graph), choices, self._seconds_left)
        except (CheckFailed, GroupTooLarge):  # The planner tries again, more cautiously.
            raise
        except FAILURES as error:
            self.problems.append(f"The model could not be timed: {str(error).rstrip('.')}.")
            return
        finally:
            self._seconds_left -= timing.clock() - start
        self._outcomes |= search.outcomes
        self.problems += search.problems
        try:
            self._store.update(search.outcomes)
        except OSError as error:
            self.problems.insert(
                0,
                f"The results were not saved ({error}), so only this session uses them. Set "
                "CLBRIDGE_CACHE to a folder that you can write to.",
            )
