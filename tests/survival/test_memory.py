"""Memory that a driver misreports or cannot supply, and a consumer that mishandles it."""

import numpy as np
import pyopencl as cl
import pytest

import clbridge as cb
from clbridge.opencl import replay
from tests.support import machine
from tests.support.memory import tensor_of
from tests.support.models import model, unary


@pytest.mark.parametrize("parent_is_kept", [True, False])
def test_sub_buffers_of_host_memory(queue, parent_is_kept):
    if machine.REMOTE:
        pytest.skip("the remote driver has no sub-buffers of host memory")
    host, session = np.ones(4096, "f"), cb.Session(queue, unary("Neg"), provider="opencl")
    parent = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    parts = [parent.get_sub_region(*at) for at in ((0, 4096), (4096, 4096), (1024, 12288))]
    parent = parent if parent_is_kept else None
    first, second, across = (cb.wrap(queue, part, 1024, "f") for part in parts)
    with pytest.raises(ValueError, match="overlap"):
        session.run(first, out=across)
    assert (session.run(first, out=second)["y"].get() == -1).all()


@pytest.mark.parametrize("owner", ["session", "queue"])
def test_a_driver_that_allocates_at_first_use(queue, monkeypatch, owner):
    def launch(queue, bound, slots, *others, real=replay.launch):
        if any(slots[slot].size > 2**16 for _, slot in bound.scratch):
            raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueNDRangeKernel", -4, ""))
        return real(queue, bound, slots, *others)

    graph = "(float[N] x) => (float[N] y) { s = Softmax(x)  y = LogSoftmax(s) }"
    session = cb.Session(queue, model(graph), provider="opencl")

    def work(length):
        x = tensor_of(queue, np.ones(length, "f"))
        y = session.run(x)["y"] if owner == "session" else cb.topk(x, length, kernels="gpu")[0]
        return y.get()

    expected = work(8)
    monkeypatch.setattr(replay, "launch", launch)
    with pytest.raises(cb.BridgeError, match="out of memory"):
        work(2**17)
    assert np.array_equal(work(8), expected)


def test_pytorch_is_refused_opencl_memory(queue):
    torch, x = machine.module("torch"), tensor_of(queue, np.ones(4, "f"))
    for take in (torch.from_dlpack, torch.as_tensor, lambda x: torch.from_dlpack(x, device="cpu")):
        with pytest.raises(BufferError, match=r"Pass it tensor\.get"):
            take(x)
    assert torch.from_dlpack(x.__dlpack__(dl_device=(1, 0))).tolist() == [1] * 4
