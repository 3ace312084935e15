"""Delivering the outputs that cannot be bound to their memory before a run."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.bridge import routes
from clbridge.bridge.legs import HostLeg, Leg
from clbridge.opencl import memory
from clbridge.opencl.layout import Layout
from clbridge.opencl.queues import hold, info_of
from clbridge.opencl.strided import StridedCopy
from clbridge.opencl.tensor import Tensor, assemble, data_of, dependencies, record


def _writable_at_once(layout: Layout) -> bool:
    return layout.dense and routes.host_may_touch(layout.storage, "output")


def store(queue: cl.CommandQueue, label: str, target: Tensor, host: memory.Bytes) -> int:
    """Enqueue a write of dense host bytes to ``target``. Returns the bytes that it copies."""
    if not host.size:
        return 0
    if _writable_at_once(target._layout):
        wait = dependencies(queue, [target])
        event = memory.write(queue, data_of(target), target.offset, host, wait)
        copied = host.size
    else:
        with memory.scratch(queue, "unbound output", host.size) as buffer:
            dense = assemble(queue, buffer, target.shape, target.dtype)
            unpack = StridedCopy(info_of(queue), label, target._layout, dense._layout)
            wait = dependencies(queue, [target])
            written = memory.write(queue, buffer, 0, host, wait)
            hold(written, None)
            event = unpack(queue, data_of(target), buffer, [written])
        copied = 2 * host.size
    record(queue, event, wait, [target])
    return copied


class Forwarded:
    """An output that is also an input. ONNX Runtime would leave its bound memory unwritten."""

    def __init__(self, queue: cl.CommandQueue, source: Leg, index: int, layout: Layout) -> None:
        self.name, self._queue, self._source, self._index = source.name, queue, source.index, index
        self._label, self._copy = f"The output {self.name!r}", None
        copies = 1
        if isinstance(source, HostLeg):
            copies += (not source.layout.dense) + (not _writable_at_once(layout))
        elif layout.nbytes:
            self._copy = StridedCopy(info_of(queue), self._label, layout, source.layout)
        nbytes = layout.nbytes
        self.transfer = routes.Transfer(
            self.name, "staged", nbytes, copies * nbytes, 0, 0, "output"
        )

    def deliver(self, operands: list[Any]) -> None:
        source, target = operands[self._source], operands[self._index]
        if self._copy is not None:
            wait = dependencies(self._queue, [source, target])
            event = self._copy(self._queue, target.base_data, source.base_data, wait)
            record(self._queue, event, wait, [source, target])
        elif target.nbytes:
            host = np.ascontiguousarray(source).reshape(-1).view(np.uint8)
            store(self._queue, self._label, target, host)
            target.finish()  # The caller is free to change its array after the run.
