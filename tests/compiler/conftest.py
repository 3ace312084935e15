import numpy as np
import pyopencl as cl
import pytest

from clbridge.compiler.runs import DeviceRun


@pytest.fixture
def poisoned_arena(monkeypatch):
    """Every run finds its scratch memory full of NaN, or of -1 for the integers."""
    real = DeviceRun._run_plan

    def run_plan(run, plan, *arguments):
        for slot, nbytes in plan.bound.scratch_sizes:
            found = plan.bound.scratch.reserve(run._info, slot, nbytes)
            cl.enqueue_fill_buffer(run._queue, found, np.uint8(255), 0, found.size)
        real(run, plan, *arguments)

    monkeypatch.setattr(DeviceRun, "_run_plan", run_plan)
