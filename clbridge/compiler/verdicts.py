"""Reporting the faults that kernels find, also for runs that nobody waits for."""

from __future__ import annotations

import collections
import threading
from typing import Protocol

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.compiler.passes.launches import Fault
from clbridge.errors import BridgeError
from clbridge.opencl import tracing


class Verdict:
    """Whether one run succeeded."""

    def __init__(self) -> None:
        #: Each stage's status word, with the faults that it can stand for.
        self.statuses: list[tuple[NDArray[np.int32], list[Fault]]] = []
        #: It is complete once the run has finished and the words have been read.
        self.done: cl.Event | None = None

    @property
    def is_known(self) -> bool:
        complete = cl.command_execution_status.COMPLETE
        return self.done is None or self.done.command_execution_status <= complete

    def fault(self) -> Fault | None:
        """Wait for the run, and return the first fault that its kernels reported."""
        if self.done:
            tracing.timed(tracing.MODEL, self.done.wait, waiting=True)()
        return next((faults[word[0] - 1] for word, faults in self.statuses if word[0]), None)


class Undoable(Protocol):
    def settle(self, verdict: Verdict) -> Fault | None: ...


class Unreported:
    """A session's runs that did not block, and may yet turn out to have failed."""

    def __init__(self) -> None:
        #: Each has its state, if any. The oldest is first.
        self.runs: collections.deque[tuple[Verdict, Undoable | None]] = collections.deque()
        self._lock = threading.RLock()

    def check(self, *, wait: bool) -> None:
        """Raise the first fault of those that have finished, or with ``wait`` of them all."""
        with self._lock:
            taken = []
            while self.runs and (wait or self.runs[0][0].is_known):
                taken.append(self.runs.popleft())
        faults = [state.settle(run) if state else run.fault() for run, state in taken]
        if fault := next(filter(None, faults), None):
            raise BridgeError(
                f"A run that did not block has failed, so its outputs are not valid. {fault}"
            )
