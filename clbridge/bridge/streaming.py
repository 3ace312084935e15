"""Running the model on one frame while the caller's thread moves its neighbours.

Every OpenCL call stays on the caller's thread and queue. Only inference has a thread of its own.

Ctrl-C can strike between any two lines of the caller's thread. So the two talk through queues
that are written in C: an executor's own locks can be left held.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pyopencl as cl

from clbridge.bridge.engine import Flight
from clbridge.opencl.queues import driver_error
from clbridge.opencl.tensor import Tensor

# On Windows, Ctrl-C does not end a wait for a lock.
_PATIENCE = 0.1


class _Pipeline:
    def __init__(self, plan: Callable[[Any], Flight]) -> None:
        self._plan = plan
        self._flights: collections.deque[Flight] = collections.deque()
        #: How many of them have gone to the worker. After a failure, the last one may not have.
        self._pending = 0
        self._todo: queue.SimpleQueue[Flight | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._orphaned = False
        self._worker = threading.Thread(target=self._work, name="clbridge-stream", daemon=True)

    def results(self, source: Iterator[Any], depth: int) -> Iterator[dict[str, Tensor]]:
        failures = []
        _open.add(self)
        self._worker.start()
        while True:
            try:
                self._add(next(source))
            except StopIteration:
                break
            except Exception as error:  # It belongs after the results of the frames before it.
                failures.append(error)
                break
            if self._pending == depth:
                yield self._oldest()
        while self._pending:
            yield self._oldest()
        if failures:
            raise failures.pop()

    def _add(self, inputs: Any) -> None:
        try:
            self._flights.append(self._plan(inputs))  # Before anything is mapped.
            self._flights[-1].send()
        except cl.Error as error:
            raise driver_error("streaming", error) from error
        self._todo.put(self._flights[-1])
        self._pending += 1

    def _work(self) -> None:
        try:
            for flight in iter(self._todo.get, None):
                flight.infer()
                self._outcomes.put(None)
        except BaseException as error:  # Later frames are not run: they would touch the state.
            self._outcomes.put(error)
        if self._orphaned:
            self._abandon()

    def _oldest(self) -> dict[str, Tensor]:
        outcome: list[BaseException | None] = []
        while not outcome:
            with contextlib.suppress(queue.Empty):
                outcome.append(self._outcomes.get(timeout=_PATIENCE))
        if outcome[0] is not None:
            raise outcome.pop()  # type: ignore[misc]
        try:
            results = self._flights[0].receive()
        except cl.Error as error:
            raise driver_error("streaming", error) from error
        self._flights.popleft()
        self._pending -= 1
        return results

    def close(self) -> None:
        """Stop, and release everything. A second call finishes one that was interrupted."""
        self._todo.put(None)
        for flight in self._flights:
            flight.interrupt()
        # The garbage collector may drop a stream on any thread.
        self._orphaned = threading.current_thread() is self._worker
        if not self._orphaned:
            self._abandon()
            if self._worker.is_alive():
                self._worker.join()
            # An interrupted run's traceback leads back here, and would keep the session alive.
            while not self._outcomes.empty():
                self._outcomes.get()
        _open.discard(self)

    def _abandon(self) -> None:
        while self._flights:
            self._flights[0].abandon()
            self._flights.popleft()


_open: set[_Pipeline] = set()


@atexit.register
def _close_all() -> None:
    """No model may be running when Python takes its memory, and ONNX Runtime, away."""
    for pipeline in list(_open):
        pipeline.close()


def stream(
    plan: Callable[[Any], Flight], source: Iterator[Any], depth: int
) -> Generator[dict[str, Tensor], None, None]:
    pipeline = _Pipeline(plan)
    try:
        try:
            yield from pipeline.results(source, depth)
        finally:
            pipeline.close()
    except KeyboardInterrupt:  # It may have struck the clean-up itself.
        pipeline.close()
        raise
