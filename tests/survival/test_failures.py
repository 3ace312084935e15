"""A failure at each call of a run into OpenCL or ONNX Runtime, one after another."""

import gc
import itertools
import threading

import numpy as np
import onnxruntime as ort
import pyopencl as cl
import pyopencl.tools
import pytest

import clbridge as cb
from clbridge.bridge import binding, operands, plan
from clbridge.opencl import memory, queues
from tests.support import boxes as oracle
from tests.support.memory import F, late_fill, mapped, tensor_of
from tests.support.models import model

pytestmark = pytest.mark.any_system

GRAPH = model("""(float[4] a, float[4] b, float[4] c) => (float[4] y, float[4] z, int64[1, K] n,
    float[4] a) { s = Add(a, b)  y = Add(s, c)  z = Neg(y)  n = NonZero(a) }""")
VALUES = np.float32([1, 0, 3, 4])


class Saboteur:
    """Fails the call with a given number, and lets the others through."""

    def __init__(self, monkeypatch, queue, error):
        self.countdown, self.struck, self._error = None, [], error
        try:
            cl.Buffer(queue.context, F.READ_WRITE, 0)
        except cl.Error as real:
            self._from_driver = real
        for owner, names in [
            (cl, ["enqueue_copy", "enqueue_fill_buffer", "enqueue_map_buffer", "enqueue_marker"]),
            (cl, ["enqueue_nd_range_kernel"]),
            (cl.Event, ["wait"]),
            (cl.Kernel, ["_set_arg_multi"]),
            (cl.CommandQueue, ["flush"]),
            (plan, ["enqueue_marker"]),
            (queues, ["enqueue_marker"]),
            (memory, ["allocate"]),
            (queues.Scratch, ["reserve"]),
            (operands.DeviceOperand, ["unmap"]),
        ]:
            for name in names:
                monkeypatch.setattr(owner, name, self._wrapped(name, getattr(owner, name), True))
        for owner, name in [
            (ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"),
            (ort.InferenceSession, "io_binding"),
        ]:
            monkeypatch.setattr(owner, name, self._wrapped(name, getattr(owner, name), False))
        saboteur = self

        class Proxy:
            def __init__(self, real):
                self.real = real

            def __getattr__(self, name):
                method = saboteur._wrapped(name, getattr(self.real, name), False)
                return lambda *values: method(*(v.real if type(v) is Proxy else v for v in values))

        def init(self, model, real=binding.Binding.__init__):
            real(self, model)
            self._inner, self._session = Proxy(self._inner), Proxy(self._session)

        monkeypatch.setattr(binding.Binding, "__init__", init)

    def _wrapped(self, name, real, opencl):
        def call(*arguments, **keywords):
            if self.countdown is not None and next(self.countdown) == 0:
                self.struck.append(name)
                if self._error is KeyboardInterrupt:
                    raise KeyboardInterrupt
                raise (
                    type(self._from_driver)(*self._from_driver.args)
                    if opencl
                    else RuntimeError(name)
                )
            return real(*arguments, **keywords)

        return call


@pytest.mark.sweep(sample=3)
@pytest.mark.unguarded
@pytest.mark.parametrize("route", ["auto", "staged"])
@pytest.mark.parametrize(
    ("way", "error"),
    [
        ("run", cb.BridgeError),
        ("stream", cb.BridgeError),
        ("overlapped", cb.BridgeError),
        ("run", KeyboardInterrupt),
    ],
)
def test_a_failure_at_each_call(either_queue, monkeypatch, route, way, error):
    queue, saboteur = either_queue, Saboteur(monkeypatch, either_queue, error)
    inputs = {
        "a": tensor_of(queue, VALUES),
        "b": tensor_of(queue, VALUES.repeat(2))[::2],
        "c": tensor_of(queue, VALUES, F.HOST_NO_ACCESS),
    }
    out = {"y": tensor_of(queue, VALUES), "z": tensor_of(queue, VALUES.repeat(2))[::2]}
    threads, graph, buffers = threading.active_count(), GRAPH.SerializeToString(), []

    def remember(queue, buffer, flags, *others, real=memory.map_range):
        if flags != memory.READ | memory.WRITE:  # Pinned memory stays mapped by design.
            buffers.append(buffer)
        return real(queue, buffer, flags, *others)

    def call(session):
        if way == "run":
            return session.run(inputs, out=out)
        return list(session.stream([inputs] * 2, depth=1 + (way == "overlapped"), copy=False))[-1]

    monkeypatch.setattr(memory, "map_range", remember)
    for number in itertools.count():
        session = cb.Session(queue, graph, provider="cpu", route=route)
        saboteur.countdown = itertools.count(number, -1)
        try:
            call(session)
        except error:
            pass
        else:
            assert len(saboteur.struck) == number, f"{saboteur.struck[-1]} failed in silence"
            break
        finally:
            saboteur.countdown = None
        where = saboteur.struck[-1]
        assert not mapped(*buffers), where
        assert threading.active_count() == threads, where
        assert all(x.get().tolist() == VALUES.tolist() for x in inputs.values()), where
        results = {name: x.get().tolist() for name, x in call(session).items()}
        assert results == {
            "y": [3, 0, 9, 12], "z": [-3, 0, -9, -12], "n": [[0, 2, 3]], "a": [1, 0, 3, 4],
        }, where  # fmt: skip
        buffers.clear()
    # Where two threads make the calls, their numbers differ from one try to the next.
    assert way == "overlapped" or set(saboteur.struck) >= {
        "allocate", "enqueue_map_buffer", "unmap", "enqueue_copy", "enqueue_nd_range_kernel",
        "wait", "io_binding", "bind_ortvalue_input", "run_with_iobinding", "get_outputs",
        "clear_binding_inputs",
    }  # fmt: skip


@pytest.mark.unguarded
@pytest.mark.parametrize("error", [cb.BridgeError, KeyboardInterrupt])
def test_a_failure_at_each_command_of_a_list(either_queue, kernels, monkeypatch, error):
    """No list may count on what an earlier run, perhaps a broken one, left in scratch memory."""
    saboteur, (boxes, scores) = (
        Saboteur(monkeypatch, either_queue, error),
        oracle.scene(0, 1, 90, 2),
    )
    given = tensor_of(either_queue, boxes), tensor_of(either_queue, scores)
    cb.nms(*given, kernels=kernels)
    for number in itertools.count():
        saboteur.countdown = itertools.count(number, -1)
        try:
            cb.nms(*given, kernels=kernels)
        except error:
            pass
        else:
            assert len(saboteur.struck) == number, f"{saboteur.struck[-1]} failed in silence"
            break
        finally:
            saboteur.countdown = None
        (found,) = cb.nms(*given, kernels=kernels).get()
        assert oracle.pairs(found) == oracle.greedy(boxes[0], scores[0]), saboteur.struck[-1]
    assert saboteur.struck.count("enqueue_nd_range_kernel") == (2 if kernels == "cpu" else 4)


@pytest.mark.unguarded
def test_a_list_that_fails_halfway_keeps_borrowed_memory(queue, monkeypatch):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    boxes = cb.wrap(queue, pool.allocate(16), (1, 1, 4), "f")
    cb.nms(boxes, boxes).count.finish()
    launches, real = itertools.count(), cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *given: 1 / 0 if next(launches) else real(*given)
    )
    with late_fill(queue, boxes.base_data, np.uint8(0), opens_itself=False):
        with pytest.raises(ZeroDivisionError):
            cb.nms(boxes, boxes)
        del boxes
        gc.collect()
        assert pool.active_blocks == 1
