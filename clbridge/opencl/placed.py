"""The base of ``Tensor``: a pyopencl array that knows where its bytes lie."""

from __future__ import annotations

import functools
from typing import Any, Self

import pyopencl as cl
from pyopencl.array import Array

from clbridge.opencl import queues
from clbridge.opencl.storage import Memory, describe
from clbridge.plans.layout import Layout, Storage, check_fits, layout_of


class PlacedArray(Array):
    _lease: queues.Lease | None = None  # For memory that ``base_data`` does not own.

    def __init__(self, cq: Any, *args: Any, _queue: Any = None, **kwargs: Any) -> None:
        # Array would warn about every view of SVM that is not bound to this very queue.
        super().__init__(cq, *args, **kwargs)
        self.queue = self.queue or _queue

    @functools.cached_property
    def _storage(self) -> Storage:
        fine = self.queue is not None and queues.info_of(self.queue).all_svm_is_fine
        return describe(self.base_data, fine_grained=fine)

    @functools.cached_property
    def _layout(self) -> Layout:
        return layout_of(self._storage, self.offset, self.shape, self.strides, self.dtype)

    @property
    def _borrowed(self) -> object:
        if self._storage.borrowed or self._lease:
            return self.base_data, self._lease and self._lease.owner
        return None

    def _new_with_changes(self, data: Any, *args: Any, **kwargs: Any) -> Self:
        view = super()._new_with_changes(data, *args, **kwargs)
        if data is not None and data is self.base_data:
            view._storage, view._lease = self._storage, self._lease
        return view

    def _checked(self, queue: cl.CommandQueue | None) -> tuple[cl.CommandQueue, Layout]:
        queue = queue or self.queue
        if queue is None:
            raise ValueError("The tensor has no queue. Give it one with tensor.with_queue(queue).")
        check_fits("The tensor", self._layout, queues.info_of(queue).context_handle)
        return queue, self._layout


def data_of(tensor: PlacedArray) -> Memory:
    assert tensor.base_data is not None, "only an empty tensor has no memory"
    return tensor.base_data
