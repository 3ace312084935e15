"""One search for faster methods: layer by layer, and then on the whole plan."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

import pyopencl as cl

from clbridge.compiler.builder import Declined
from clbridge.compiler.methods.calls import Method
from clbridge.compiler.tuning import timing
from clbridge.compiler.tuning.choices import Choices, Tunable, name_of
from clbridge.compiler.tuning.store import LayerKey, Outcome, Outcomes
from clbridge.compiler.tuning.trials import LayerTrial, PlanTrial, Workbench
from clbridge.errors import BridgeError

FAILURES = BridgeError, Declined, cl.Error, MemoryError

#: A method wins a layer if it takes at most this fraction of the time of the best so far.
_MARGIN = 0.95
#: The fraction of the time that the layers get. The rest is for confirming on the whole plan.
_FOR_LAYERS = 0.75


class Search:
    """A search that continues from the outcomes in ``stored``, which may be empty."""

    def __init__(self, layers: Mapping[LayerKey, Tunable], stored: Outcomes) -> None:
        self._layers = dict(sorted(layers.items(), key=lambda item: -item[1].work))
        self._before = {key: stored.get(key, Outcome()) for key in self._layers}
        #: This includes untimed layers, so that they do not inherit a similar layer's winner.
        self.outcomes = dict(self._before)
        #: What went wrong, in sentences.
        self.problems: list[str] = []

    def untried(self) -> int:
        return sum(len(self._candidates(key)) for key in self._layers)

    def _candidates(self, key: LayerKey) -> list[Method]:
        tried = self.outcomes[key].tried
        return [method for method in self._layers[key].methods[1:] if name_of(method) not in tried]

    def run(self, bench: Workbench, whole: PlanTrial, choices: Choices, seconds: float) -> None:
        start = timing.clock()
        cutoff = start + _FOR_LAYERS * seconds
        with _progress(self.untried()) as advance:
            old = whole.rival(choices.methods(self._before))
            for key in self._layers:
                if self._candidates(key) and timing.clock() < cutoff:
                    self._time_layer(bench, key, cutoff, advance)
            if all(self.outcomes[key].method == was.method for key, was in self._before.items()):
                return
            try:
                new = whole.rival(choices.methods(self.outcomes))
                confirmed = timing.within(1, new, old, start + seconds)
            except FAILURES as error:
                self._note(
                    "The faster methods were dropped, because the model failed with them", error
                )
                confirmed = False
        if not confirmed:
            for key, was in self._before.items():
                self.outcomes[key] = self.outcomes[key]._replace(method=was.method)

    def _time_layer(
        self, bench: Workbench, key: LayerKey, cutoff: float, advance: Callable[[], object]
    ) -> None:
        tunable, (winner, tried) = self._layers[key], self.outcomes[key]
        try:
            trial = LayerTrial(bench, tunable.layer, tunable.methods[0])
            best = trial.rival(tunable.method(winner)) if winner else trial.default
        except FAILURES as error:
            self._note(f"The {key.kind} could not be timed", error)
            return
        for method in self._candidates(key):
            if timing.clock() >= cutoff:
                break
            try:
                rival = trial.rival(method)
                if timing.within(_MARGIN, rival, best, cutoff):
                    winner, best = name_of(method), rival
                del rival  # Free a losing method's weights before the next method uploads its own.
            except FAILURES as error:
                self._note(f"{name_of(method)} was skipped for the {key.kind}", error)
            tried += (name_of(method),)
            self.outcomes[key] = Outcome(winner, tried)
            advance()

    def _note(self, what: str, error: Exception) -> None:
        self.problems.append(f"{what}: {(str(error) or type(error).__name__).rstrip('.')}.")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    """Yields the function that advances the bar, which only a terminal shows."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc="Tuning", unit="method", leave=False) as bar:
        yield bar.update
