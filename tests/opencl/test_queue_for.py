import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from tests.support.memory import Foreign, buffer_of, tensor_of
from tests.support.models import unary


def test_an_array_gives_its_own_queue(queue):
    assert cb.queue_for(cla.zeros(queue, 3, "f")) is queue
    assert cb.queue_for(tensor_of(queue, np.zeros(3))) is queue


def test_anything_else_gives_the_kept_queue_of_its_context(queue):
    x = tensor_of(queue, np.zeros(3, "f"))
    kept = cb.queue_for(x.base_data)
    assert (kept.context, kept.device) == (queue.context, queue.device)
    for array in buffer_of(queue, np.zeros(3)), x.with_queue(None), Foreign(x):
        assert cb.queue_for(array) is kept


def test_the_error_for_a_foreign_context_names_the_cure(queue):
    elsewhere, values = cl.Context([queue.device]), np.arange(3, dtype="f")
    array = Foreign(tensor_of(cl.CommandQueue(elsewhere), values))
    with pytest.raises(ValueError, match=r"clbridge\.queue_for"):
        cb.Session(queue, unary("Neg")).run(array)
    assert_array_equal(cb.Session(cb.queue_for(array), unary("Neg")).run(array)["y"].get(), -values)


@pytest.mark.parametrize("array", [np.zeros(3), None, 7])
def test_what_is_not_opencl_memory(array):
    with pytest.raises(TypeError, match="default_queue"):
        cb.queue_for(array)
