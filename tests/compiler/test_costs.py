"""Small models whose plans once grew with something other than their work."""

import gc
import tracemalloc

import numpy as np
import pyopencl as cl
import pytest

from clbridge.opencl import queues
from clbridge.plans import cache
from tests.support import costs, machine
from tests.support.graphs import assert_agree
from tests.support.memory import tensor_of
from tests.support.models import model, plain_run
from tests.support.native import ADD4, VALUES, held, native
from tests.support.planning import CARD, compiled


def check(queue, kernels, source, feed, tolerance=1e-5):
    session = native(queue, source, provider=("opencl", {"kernels": kernels}))
    found = session.run({name: tensor_of(queue, x) for name, x in feed.items()})
    assert_agree(found, plain_run(source, feed), tolerance)


def launches(source, feed, cpu=False):
    return list(compiled(source, feed, CARD._replace(cpu=cpu), cpu=cpu).plan.launches())


@pytest.mark.parametrize("cpu", [True, False])
def test_a_plan_does_not_grow_with_steps_or_taps(cpu):
    assert len(launches(*costs.lstm(5000), cpu)) == len(launches(*costs.lstm(50), cpu)) < 10
    assert len(launches(*costs.col2im(64, 64), cpu)) == 1
    assert len(launches(*costs.dilated_transpose(64), cpu)) <= 2


@pytest.mark.costly
@pytest.mark.parametrize(
    "case",
    [lambda: costs.lstm(300), lambda: costs.col2im(64, 32), lambda: costs.dilated_transpose(64)],
    ids=["LSTM", "Col2Im", "ConvTranspose"],
)
def test_they_are_right(queue, kernels, poisoned_arena, case):
    check(queue, kernels, *case())


@pytest.mark.parametrize("bins", [10, 10**4, 10**7])
def test_a_long_scatter_fills_a_card(bins):
    found = [x for x in launches(*costs.scatter(4 * 10**6, bins)) if x.kernel.name == "scatter"]
    assert len(found) <= 2
    assert found[0].grid[0] >= 10_000


@pytest.mark.kernels
@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("bins", [3, 30_000])
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [("f", "add"), ("i8", "add"), ("f", "max"), ("i1", "min"), ("i4", "mul")],
)
def test_a_long_scatter_is_right(queue, kernels, poisoned_arena, bins, dtype, reduction):
    updates = 16_411 if machine.SIMULATED else 100_003
    check(queue, kernels, *costs.scatter(updates, bins, dtype, reduction), tolerance=0)


@pytest.mark.kernels
@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "Conv"])
@pytest.mark.parametrize(("stride", "after_conv"), [(1, False), (2, False), (3, True)])
def test_windows_over_few_channels(queue, poisoned_arena, op_type, stride, after_conv):
    side = 50 if machine.SIMULATED else 131
    check(queue, "cpu", *costs.window(op_type, 3, stride=stride, side=side, after_conv=after_conv))


def test_each_call_of_a_function_finds_its_names_at_once(queue, monkeypatch):
    from onnx_ir.passes.common import inliner

    suffixes, real = set(), inliner._make_unique_name

    def watched(name, *others):
        suffixes.add((found := real(name, *others)).removeprefix(name))
        return found

    monkeypatch.setattr(inliner, "_make_unique_name", watched)
    source, feed = costs.calls(200)
    assert native(queue, source).run(feed)["v200"].get().tolist() == [1, 2, 3]
    assert suffixes == {""}  # It counts up until a name is free.


@pytest.mark.unguarded
def test_a_run_polls_only_a_few_of_those_that_wait(queue):
    class Waiting:
        polls, status = 0, cl.command_execution_status.QUEUED

        @property
        def command_execution_status(self):
            Waiting.polls += 1
            return self.status

    session = native(queue, ADD4)
    session.run({"a": VALUES, "b": VALUES})
    queues.held.extend((Waiting(), None) for _ in range(1000))
    try:
        with held(queue):
            session.run({"a": VALUES, "b": VALUES}, is_blocking=False)
        assert 0 < Waiting.polls < 100
    finally:
        Waiting.status = cl.command_execution_status.COMPLETE
        queue.finish()
        queues.release_finished()
    assert not queues.held


@pytest.mark.any_system
def test_kept_plans_are_bounded_by_their_memory(queue, monkeypatch):
    """Each plan has a table with a place and a weight for each output."""
    monkeypatch.setattr(cache, "MAX_BYTES", 2**23)
    source = model("""(float[1, 1, N] x) => (float[1, 1, M] y) <float[3] by = {1, 1, 1.5}> {
        y = Resize<mode = "linear">(x, "", by) }""")
    session = native(queue, source)
    session.run(np.zeros((1, 1, 50_100), "f"))
    tracemalloc.start()
    try:
        for n in range(50_000, 50_030):
            session.run(np.zeros((1, 1, n), "f"))
        gc.collect()
        assert 2**21 < tracemalloc.get_traced_memory()[0] < 2**23
    finally:
        tracemalloc.stop()
