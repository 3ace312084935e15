"""Plans are plain data: made with no driver, joined, and then bound and replayed."""

import dataclasses
import pickle
from unittest import mock

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.opencl import binding, programs
from clbridge.opencl.queues import Scratch, info_of
from clbridge.opencl.replay import replay
from clbridge.plans import recorder as recording
from clbridge.plans.commands import Flush, Packed, Repeat
from clbridge.plans.layout import dense_layout, storage_of
from clbridge.plans.plan import Plan
from clbridge.plans.recorder import Recorder
from clbridge.postprocess import suppression
from clbridge.postprocess.topk import plan_topk as topk_plan
from clbridge.preprocess.resize import plan_frames
from tests.support import planning
from tests.support.graphs import Graph
from tests.support.memory import buffer_of, contents, tensor_of

WEIGHTS = np.random.default_rng(0).standard_normal((5, 3, 4, 4), "f")


def classifier():
    g = Graph()
    y = g.node("Conv", g.input(np.zeros((1, 3, 4, 4), "f")), g.weight(WEIGHTS))
    return g.model({g.node("Flatten", y): np.dtype("f")}), g.feeds


def operand(shape, dtype, space):
    dtype = np.dtype(dtype)
    storage = storage_of(0, int(np.prod(shape)) * dtype.itemsize, 0, space, 0, False, False, False)
    return dense_layout(storage, shape, dtype)


def renamed(value, names):
    """A copy of some plain data, with other names for its slots."""
    if isinstance(value, str):
        return names.get(value, value)
    if hasattr(value, "slot") and dataclasses.is_dataclass(value):
        return dataclasses.replace(value, slot=renamed(value.slot, names))
    if isinstance(value, tuple) and not hasattr(value, "parameters"):
        parts = [renamed(part, names) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, Plan):
        return type(value)(
            *(renamed(getattr(value, f.name), names) for f in dataclasses.fields(value))
        )
    return value


def whole_pipeline(profile):
    """From a frame to its best class. The three plans meet in the model's own slots."""
    before = Recorder(profile, {"source": operand((48,), "u1", 2)})
    plan_frames(cb.PreprocessSpec(4, 4), False, before, cb.FrameFormat("rgb", 4, 4))
    model = planning.compiled(*classifier(), profile).plan
    after = Recorder(profile, {"x": operand((1, 5), "f", 3)})
    topk_plan(after, 1, False, False)
    return (
        renamed(before.finish(), {"out": model.inputs[0].slot})
        + model
        + renamed(after.finish(), {"x": model.outputs[0].slot})
    )


def test_planning_needs_no_driver():
    with mock.patch.multiple(cl, Context=None, Program=None, Buffer=None, Kernel=None):
        files = [program.file for program in whole_pipeline(planning.CARD).programs()]
    assert files == [
        "preprocess/resample.cl",
        "ops/patch_gpu.cl",
        "postprocess/topk.cl",
        "ops/pack.cl",
    ]


def test_joined_plans_survive_pickling_and_run_as_one(queue):
    info, pixels = info_of(queue), np.random.default_rng(1).integers(0, 256, (4, 4, 3), "u1")
    plan = pickle.loads(pickle.dumps(whole_pipeline(info.profile)))
    assert [ref.slot for ref in plan.inputs] == ["source"]
    slots = {ref.slot: buffer_of(queue, np.zeros(ref.shape, ref.dtype)) for ref in plan.outputs}
    bound = binding.bind(info, plan, Scratch())
    replay(queue, info, bound, slots | {"source": buffer_of(queue, pixels)}, None)
    scores = (WEIGHTS * pixels.transpose(2, 0, 1) / 255).sum((1, 2, 3))
    assert contents(queue, slots["out[1]"], "i4") == scores.argmax()
    np.testing.assert_allclose(contents(queue, slots["out[0]"], "f"), scores.max(), 1e-5)


def test_weights_are_stored_once_and_in_the_models_order():
    (packed,) = planning.compiled(*classifier()).plan.constants()
    assert isinstance(packed, Packed)
    (source,) = Plan(tuple(packed.commands)).constants()
    np.testing.assert_array_equal(source.array, WEIGHTS.ravel())


def test_a_long_repeat_is_flushed_and_counts(either_queue, monkeypatch):
    """NMS takes its candidates in rounds, each of which starts at the counter."""
    queue, plans, real = either_queue, [], binding.bind
    monkeypatch.setattr(binding, "bind", lambda *given: plans.append(given[1]) or real(*given))
    monkeypatch.setattr(recording, "MAX_SUBMITTED_WORK", 10**5)
    monkeypatch.setattr(suppression, "ROUND_TESTS", 1)
    count = 3 * suppression.SHORTEST_ROUND
    corners = np.zeros((1, count, 2), "f")
    corners[0, -1] = corners[0, count // 2] = 50
    corners[0, -1] += 50
    boxes, scores = np.concatenate([corners, corners + 9], 2), np.linspace(1, 0.5, count, dtype="f")
    given = tensor_of(queue, boxes), tensor_of(queue, scores[None, :, None])
    found = cb.nms(*given, kernels="gpu")
    assert found.indices.get()[0, : found.count.get()[0]].tolist() == [0, count // 2, count - 1]
    (repeat,) = (command for command in plans[0].commands if isinstance(command, Repeat))
    assert len(repeat.values) == 3 and isinstance(repeat.commands[-1], Flush)


def test_a_kernel_with_a_small_limit_gets_a_more_cautious_plan(queue, monkeypatch):
    groups, real = [], cl.enqueue_nd_range_kernel

    def launch(queue, kernel, grid, group, *others):
        groups.append(int(np.prod(group)))
        return real(queue, kernel, grid, group, *others)

    monkeypatch.setattr(programs.BuiltProgram, "group_limit", lambda *_: 16)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    _, indices = cb.topk(tensor_of(queue, np.float32([[3, 9, 1]])), 2, kernels="gpu")
    assert indices.get().tolist() == [[1, 0]]
    assert set(groups) == {16}
