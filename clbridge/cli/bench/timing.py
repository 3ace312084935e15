"""Timing rivals in turns, so that a change in the machine's load hits them all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

_MIN_ROUNDS = 5
_BURST_SECONDS = 0.005
_SPIN_SECONDS = 0.08


def in_turns(
    rivals: Mapping[str, Callable[[], object]], seconds: float, *, spinning: bool = False
) -> dict[str, list[float]]:
    """Each call's duration, over about ``seconds`` in all.

    A turn is a short burst of calls. The first of them is not counted, because it pays for what
    the previous rival left in the caches and the thread pools. With ``spinning``, each turn
    starts with a pause in which ONNX Runtime's threads give up the cores, and has as long again
    for the scheduler to spread its own.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    order, rounds, clock = list(rivals), 0, time.perf_counter
    pause = min(_SPIN_SECONDS, seconds) * spinning
    deadline = clock() + seconds
    while rounds < _MIN_ROUNDS or clock() < deadline:
        for name in order:
            call, durations = rivals[name], samples[name]
            time.sleep(pause)
            warm = clock() + pause
            call()
            while clock() < warm:
                call()
            stop = clock() + max(pause, _BURST_SECONDS)
            while True:
                start = clock()
                call()
                end = clock()
                durations.append(end - start)
                if end > stop:
                    break
        rounds += 1
        # So that nobody always follows the same rival.
        order = order[::-1] if rounds % 2 else order[1:] + order[:1]
    return samples
