"""Pinned and scratch memory that is reused from run to run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.bridge.shared.pool import Pool
from clbridge.opencl import memory
from clbridge.opencl.queues import info_of
from clbridge.opencl.tensor import Tensor, assemble, empty
from clbridge.opencl.wrapping import wrap
from clbridge.plans.layout import Layout


class Staging:
    """The working memory of one run at a time. Each use has a block, which never shrinks.

    The next run may reuse a block at once, because it first waits for the queue.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._info = queue, info_of(queue)
        #: Set when a block is replaced, so that whoever holds the old one can let it go.
        self.outgrown = False
        self._blocks: dict[Hashable, Any] = {}

    def pinned(self, use: Hashable, nbytes: int) -> memory.Bytes:
        block: memory.Bytes = self._block(use, nbytes, lambda n: memory.pinned(self._info, n))
        return block[:nbytes]

    def host(self, use: Hashable, like: Layout) -> NDArray[Any]:
        """A dense array in plain host memory, with the shape and dtype of ``like``."""
        block = self._block((use, "host"), like.nbytes, lambda n: np.empty(n, np.uint8))
        return np.ndarray(like.shape, like.dtype, block)

    def scratch(self, use: Hashable, like: Layout, *, host: bool, svm: bool) -> Tensor:
        """A dense tensor with the shape and dtype of ``like``."""

        def make(nbytes: int) -> Tensor:
            if svm:
                return empty(self._queue, (nbytes,), np.dtype(np.uint8), svm=True)
            buffer = memory.allocate(self._info, nbytes, host=host)
            return assemble(self._queue, buffer, (nbytes,), np.dtype(np.uint8))

        block = self._block((use, host, svm), like.nbytes, make)
        return wrap(self._queue, block, like.shape, like.dtype)

    def shared(self, use: Hashable, like: Layout, pool: Pool) -> Tensor:
        """The same, in a buffer that DirectML can use."""
        block = self._block(
            (use, "shared"), like.nbytes, lambda n: pool.empty((n,), np.dtype("u1"))
        )
        return wrap(self._queue, block, like.shape, like.dtype)

    def _block(self, key: Hashable, nbytes: int, make: Callable[[int], Any]) -> Any:
        size = self._blocks[key].nbytes if key in self._blocks else 0
        if size < nbytes:
            if size:
                del self._blocks[key]
                self.outgrown = True
            # Pinning is slow, so a block that has to grow leaves room to grow again.
            grown = min(size * 3 // 2, self._info.profile.max_allocation)
            self._blocks[key] = make(max(nbytes, grown))
        return self._blocks[key]
