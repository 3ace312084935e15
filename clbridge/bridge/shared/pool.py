"""A session's shared buffers. Making one is slow, so each is lent to tensor after tensor."""

from __future__ import annotations

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from clbridge.bridge import accounting
from clbridge.bridge.shared import blocks
from clbridge.bridge.shared.blocks import Block
from clbridge.bridge.shared.direct3d import Device
from clbridge.integers import round_up
from clbridge.opencl import external, queues
from clbridge.opencl.storage import assign
from clbridge.opencl.tensor import Tensor, assemble
from clbridge.plans.layout import DType, Shape, storage_of

#: Direct3D 12 allocates in such steps anyway.
_STEP = 2**16
#: A buffer is freed once about this many runs have not needed it.
_IDLE_RUNS = 8
_LOAN = "_clbridge_loan"


class Pool:
    """``tensors`` is the number of the model's inputs and outputs."""

    def __init__(self, queue: cl.CommandQueue, device: Device, tensors: int) -> None:
        self._queue, self._info, self._device = queue, queues.info_of(queue), device
        #: The ``shared`` of each tensor's ``Storage``.
        self.identity = device.pointer.value or 0
        self._make: Callable[[cl.CommandQueue, Device, int], Block] = blocks.HostBlock
        if not self._info.unified:
            self._make = functools.partial(blocks.ImportedBlock, external.Importer(queue.device))
        #: The blocks whose tensors have been dropped. Any thread may add one at any time.
        self.returned: collections.deque[Block] = collections.deque()
        #: The other blocks that no tensor has, each with the number of loans made before that.
        self._idle: dict[Block, int] = {self._make(queue, device, _STEP): 0}
        self._lock, self._loans, self._patience = threading.RLock(), 0, _IDLE_RUNS * tensors
        (first,) = self._idle
        #: Whether the driver may copy a block in order to hand it over.
        self.driver_copies = self._info.unified and accounting.map_copies(self._info, first.storage)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return assemble(self._queue, None, shape, dtype)
        self._info.profile.check_allocation(nbytes)
        block = self._take(round_up(nbytes, _STEP))
        whole = block.storage
        place = whole.context, nbytes, whole.flags, whole.space, whole.origin
        # The loan rides on an object of the caller's own, so it ends when they drop that.
        buffer: Any = cl.Buffer.from_int_ptr(block.buffer.int_ptr)
        assign(buffer, storage_of(*place, False, False, True, False, self.identity))
        loan = _Loan(block, self)
        vars(buffer).update({_LOAN: loan, "get_sub_region": loan.get_sub_region})
        tensor = assemble(self._queue, buffer, shape, dtype)
        block.events = tensor.events
        return tensor

    def _take(self, nbytes: int) -> Block:
        with self._lock:
            self._loans += 1
            self._collect()
            for block in reversed(self._idle):
                if nbytes <= block.storage.size <= 2 * nbytes and block.is_free:
                    del self._idle[block]
                    return block
            queues.release_finished()
        return self._make(self._queue, self._device, nbytes)

    def _collect(self) -> None:
        if dropped := [self.returned.popleft() for _ in range(len(self.returned))]:
            # The caller's own commands leave no event on a tensor.
            marker = queues.enqueue_marker(self._queue)
            self._queue.flush()
            for block in dropped:
                block.events, self._idle[block] = [*block.events, marker], self._loans
        for block, since in list(self._idle.items()):
            if self._loans - since > self._patience:
                del self._idle[block]


class _Loan:
    def __init__(self, block: Block, pool: Pool) -> None:
        self.block, self._pool = block, weakref.ref(pool)

    def get_sub_region(self, *arguments: Any, **keywords: Any) -> cl.Buffer:
        """A sub-buffer need not show in its parent's reference count, so it holds the loan too."""
        part = self.block.buffer.get_sub_region(*arguments, **keywords)
        vars(part)[_LOAN] = self
        return part

    def __del__(self) -> None:
        if pool := self._pool():
            pool.returned.append(self.block)


def block_of(buffer: Any) -> Block:
    """The block behind the buffer of a tensor whose storage is ``shared``."""
    block: Block = vars(buffer)[_LOAN].block
    return block
