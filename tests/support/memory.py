"""Moving test data with pyopencl alone."""

import contextlib
import threading
import time

import numpy as np
import pyopencl as cl
from hypothesis import strategies as st

import clbridge as cb

F = cl.mem_flags


def buffer_of(queue, array, flags=F.READ_WRITE):
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return cl.Buffer(queue.context, flags | F.COPY_HOST_PTR, hostbuf=raw if raw.size else b"\0")


def tensor_of(queue, array, flags=F.READ_WRITE):
    array = np.asarray(array)
    return cb.wrap(queue, buffer_of(queue, array, flags), array.shape, array.dtype)


class Foreign:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def contents(queue, buffer, dtype=np.uint8):
    queue.finish()
    readable = cl.Buffer(queue.context, F.READ_WRITE, buffer.size)
    copied = cl.enqueue_copy(queue, readable, buffer)
    host = np.empty(buffer.size, np.uint8)
    cl.enqueue_copy(queue, host, readable, wait_for=[copied])
    return host.view(dtype)


def mapped(*buffers):
    """Those that are mapped. PoCL counts an unmap only after it has started the next command."""
    lagging = any(b.context.devices[0].platform.name.startswith("Portable") for b in buffers)
    deadline = time.monotonic() + 2 * lagging
    while (found := [b for b in buffers if b.map_count]) and time.monotonic() < deadline:
        time.sleep(0.001)
    return found


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@st.composite
def placements(draw, shape, itemsize):
    """(offset, strides, buffer size): permuted, padded, flipped, unaligned, never overlapping."""
    grain = draw(st.sampled_from([itemsize, itemsize, 1]))
    if draw(st.booleans()):
        order, gaps, signs = range(len(shape))[::-1], st.just(0), st.just(1)
    else:
        order = draw(st.permutations(range(len(shape))))
        gaps, signs = st.integers(0, 3), st.sampled_from([1, 1, -1])
    offset, reach, strides = draw(st.integers(0, 40)) * grain, itemsize, [0] * len(shape)
    size = offset
    for axis in order:
        stride = reach + draw(gaps) * grain
        strides[axis] = stride * draw(signs)
        offset += stride * max(shape[axis] - 1, 0) * (strides[axis] < 0)
        reach = stride * max(shape[axis], 1)
    return offset, tuple(strides), size + reach + draw(st.integers(0, 9))


@contextlib.contextmanager
def late_fill(queue, buffer, value, *, opens_itself=True):
    """Fill ``buffer`` behind a gate. Yields the fill's event.

    The gate opens at the end of the block; or, for calls that block, soon after its start, by
    when a call that does not wait has already read the old contents.
    """
    gate = cl.UserEvent(queue.context)
    event = cl.enqueue_fill_buffer(queue, buffer, value, 0, buffer.size, wait_for=[gate])
    queue.flush()
    opener = threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE])
    if opens_itself:
        opener.start()
    try:
        yield event
    finally:
        if not opens_itself:
            opener.start()
        opener.join()


@contextlib.contextmanager
def nothing_is_made(monkeypatch):
    """Fails if a program, a kernel or a buffer is made inside the block."""
    made = []

    def counting(kind):
        real = kind.__init__

        def init(self, *arguments, **keywords):
            made.append(kind.__name__)
            real(self, *arguments, **keywords)

        return init

    with monkeypatch.context() as patch:
        for kind in (cl.Program, cl.Kernel, cl.SVMAllocation):
            patch.setattr(kind, "__init__", counting(kind))

        class CountedBuffer(type):
            def __call__(cls, *arguments, **keywords):
                made.append("Buffer")
                return real_buffer(*arguments, **keywords)

            def __instancecheck__(cls, instance):
                return isinstance(instance, real_buffer)

        real_buffer = cl.Buffer
        patch.setattr(cl, "Buffer", CountedBuffer("Buffer", (), {}))
        yield
    assert made == []
