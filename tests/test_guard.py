"""The guard must catch the faults that it is there for."""

import numpy as np
import pyopencl as cl
import pyopencl.array

from tests.support.guard import POISON
from tests.support.memory import contents, tensor_of


def test_a_kernel_on_a_mapped_buffer_is_a_fault(queue, guard):
    tensor = tensor_of(queue, np.zeros(4, np.float32))
    with tensor.map("r"):
        tensor.fill(1.0).finish()
    assert guard.faults.pop() == "a kernel was enqueued on a mapped buffer"


def test_memory_is_poisoned_by_the_unmap(queue):
    with tensor_of(queue, np.zeros(4, np.uint8)).map() as view:
        assert not view.any()
    assert (view == POISON).all()


def test_a_write_through_a_read_map_is_lost(queue):
    buffer = tensor_of(queue, np.zeros(4, np.uint8)).base_data
    view, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, 4, np.uint8)
    view[:] = 7
    view.base.release(queue)
    assert not contents(queue, buffer).any()
