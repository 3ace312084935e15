"""A recurrent state on the opencl provider."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.compiler.passes.launches import Fault
from clbridge.compiler.verdicts import Verdict
from clbridge.model.engine import Links
from clbridge.opencl import memory
from clbridge.opencl.tensor import Tensor, assemble


class DeviceState:
    """A state's values, which stay on the device."""

    def __init__(
        self, queue: cl.CommandQueue, links: Links, initial: Mapping[str, NDArray[Any]]
    ) -> None:
        self.links, self.lock = links, threading.RLock()
        self.inputs: dict[str, Tensor] = {}
        for name, array in initial.items():
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            data = cl.Buffer(queue.context, flags, hostbuf=bytes_of(array)) if array.size else None
            self.inputs[name] = assemble(queue, data, array.shape, array.dtype)
        #: For each output, the tensor from two runs ago. The next run may write to it again.
        self.spare: dict[str, Tensor] = {}
        #: The runs that are not yet known to have succeeded, oldest first. Each maps to the
        #: values that it started from, so that it can be undone.
        self.unconfirmed: dict[Verdict, dict[str, Tensor]] = {}

    def advance(self, outputs: Mapping[str, Tensor], pending: Verdict | None = None) -> None:
        """Make the outputs the next inputs. A ``pending`` run can be undone until it is settled."""
        if pending:
            self.unconfirmed[pending] = self.inputs
        self.spare = {output: self.inputs[name] for name, output in self.links if not pending}
        self.inputs = {name: outputs[output] for name, output in self.links}

    def settle(self, run: Verdict) -> Fault | None:
        """Wait for a run. If it has failed, undo it and those after it."""
        try:
            fault = run.fault()
        except cl.Error:
            self._take_back(run)
            raise
        if fault:
            self._take_back(run)
        with self.lock:
            if earlier := self.unconfirmed.pop(run, None):
                self.spare = {output: earlier[name] for name, output in self.links}
        return fault

    def _take_back(self, run: Verdict) -> None:
        with self.lock:
            if run in self.unconfirmed:
                self.inputs, self.spare, self.unconfirmed = self.unconfirmed[run], {}, {}

    def get(self) -> dict[str, NDArray[Any]]:
        # Later runs write to the same memory, so the reads must be enqueued under the lock. The
        # wait happens outside the lock, so that it does not delay a non-blocking run.
        with self.lock:
            reads = {name: tensor.get_async() for name, tensor in self.inputs.items()}
            unconfirmed = self.unconfirmed.copy()
        for _, event in reads.values():
            event.wait()
        for run, earlier in unconfirmed.items():
            if run.fault() is not None:
                return {name: tensor.get() for name, tensor in earlier.items()}
        return {name: array for name, (array, _) in reads.items()}


def bytes_of(array: NDArray[Any]) -> memory.Bytes:
    return array.reshape(-1).view(np.uint8)
