"""Running the model on one frame while the caller's thread moves its neighbours.

Every OpenCL call stays on the caller's thread and queue. Only inference has a thread of its own.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import pyopencl as cl

from clbridge.bridge.engine import Flight
from clbridge.bridge.state import State
from clbridge.opencl import queues
from clbridge.opencl.tensor import Tensor

# On Windows, Ctrl-C does not end a wait for a lock.
_PATIENCE = 0.1


class _Pipeline:
    def __init__(self, state: State | None) -> None:
        self._flights: collections.deque[Flight] = collections.deque()
        self._futures: collections.deque[Future[None]] = collections.deque()
        self._state, self._failed = state, False
        self._worker: threading.Thread | None = None
        # Python joins an executor's thread at exit, so no run outlives ONNX Runtime.
        self._pool = ThreadPoolExecutor(1, "clbridge-stream")

    def __len__(self) -> int:
        return len(self._futures)

    def add(self, flight: Flight) -> None:
        self._flights.append(flight)
        self._futures.append(self._pool.submit(self._infer, flight))

    def _infer(self, flight: Flight) -> None:
        self._worker = threading.current_thread()
        if not self._failed:
            try:
                flight.infer(self._state)
            except BaseException:
                self._failed = True  # Later frames must not touch the state.
                raise

    def oldest(self) -> dict[str, Tensor]:
        future = self._futures.popleft()
        while not future.done():
            wait([future], _PATIENCE)
        try:
            future.result()
        finally:
            del future  # It holds the error, whose traceback holds this frame.
        try:
            results = self._flights[0].receive()
        except cl.Error as error:
            raise queues.driver_error("streaming", error) from error
        self._flights.popleft()
        return results

    def close(self) -> None:
        for future in self._futures:
            future.cancel()
        for flight in self._flights:
            flight.interrupt()
        if threading.current_thread() is self._worker:  # The garbage collector may run anywhere.
            self._pool.submit(self._abandon)
            self._pool.shutdown(wait=False)
        else:
            self._pool.shutdown()
            self._abandon()

    def _abandon(self) -> None:
        while self._flights:
            self._flights.popleft().abandon()


def stream(
    start: Callable[[Any], Flight], source: Iterator[Any], depth: int, state: State | None
) -> Generator[dict[str, Tensor], None, None]:
    pipeline, failures = _Pipeline(state), []
    try:
        while True:
            try:
                pipeline.add(start(next(source)))
            except StopIteration:
                break
            except Exception as error:  # It belongs after the results of the frames before it.
                failures.append(error)
                break
            if len(pipeline) == depth:
                yield pipeline.oldest()
        while pipeline:
            yield pipeline.oldest()
        if failures:
            raise failures.pop()
    finally:
        pipeline.close()
