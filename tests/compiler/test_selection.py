"""The operators whose result has a size that depends on the data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from tests.support import boxes as oracle
from tests.support import machine
from tests.support.memory import tensor_of
from tests.support.models import model, plain_run
from tests.support.native import assert_as_onnx_runtime, copies, native

NMS = """(float[B, N, 4] boxes, float[B, C, N] scores, float[1] iou, float[1] least)
    => (int64[K, 3] kept) <int64[1] most = {%d}> {
    [sift] kept = NonMaxSuppression<center_point_box = %d>(boxes, scores, most, iou, least) }"""


def run(session, queue, feed):
    """Also checks that the host reads nothing but sizes and the status word."""
    outputs = session.run({name: tensor_of(queue, x) for name, x in feed.items()})
    assert {nbytes for *_, nbytes in copies(session)} <= {4}
    return outputs


def variant(queue, graph, kernels):
    return native(queue, graph, provider=("opencl", {"kernels": kernels}))


@pytest.mark.kernels
@pytest.mark.parametrize(("kind", "dtype"), [("float", "f"), ("bool", "?")])
def test_nonzero(queue, kernels, poisoned_arena, kind, dtype):
    graph = f"({kind}[A, B, C] x) => (int64[3, K] y) {{ y = NonZero(x) }}"
    session, noise = variant(queue, graph, kernels), np.random.default_rng(0)
    largest = (3, 9, 31) if machine.SIMULATED else (7, 130, 171)
    for shape, share in (((1, 2, 3), 0.5), (largest, 0.3), ((2, 16, 8), 1), ((2, 16, 8), 0)):
        x = (np.where(noise.random(shape) < share, np.nan, -0.0)).astype(dtype)
        stored = (255 * x.view("u1")).view("?") if dtype == "?" else x  # As a mask often has it.
        assert_array_equal(run(session, queue, {"x": stored})["y"].get(), np.nonzero(x))
    assert session.run(np.zeros((2, 0, 3), dtype))["y"].shape == (3, 0)


def test_compress_reads_only_a_size(queue):
    graph = """(float[N, 3] x, float[N] level) => (float[K, 3] y) <float zero = {0}> {
        above = Greater(level, zero)  y = Compress<axis = 0>(x, above) }"""
    x, level = (np.random.default_rng(0).standard_normal(s, "f") for s in ((300, 3), 300))
    found = run(native(queue, graph), queue, {"x": x, "level": level})
    assert_array_equal(found["y"].get(), x[level > 0])


@pytest.mark.kernels
@pytest.mark.parametrize(("most", "centred"), [(5, 0), (2**62, 1)])
def test_suppression(queue, kernels, poisoned_arena, most, centred):
    source = model(NMS % (most, centred))
    session = variant(queue, source, kernels)
    n = 40 if machine.SIMULATED else 1500
    for seed, (batch, classes, iou, least) in enumerate(
        [(2, 3, 0.5, 0.3), (1, 1, 0.1, -1), (1, 2, 1, 2)]
    ):
        boxes, scores = oracle.scene(seed, batch, n, classes)
        boxes[:, ::7, 2] *= -1
        feed = {"boxes": boxes, "scores": np.round(scores.transpose(0, 2, 1), 2).copy()}
        feed |= {"iou": np.float32([iou]), "least": np.float32([least])}
        assert_as_onnx_runtime(run(session, queue, feed), source, feed)
    with pytest.raises(cb.BridgeError, match="'sift' has an iou_threshold outside 0 to 1"):
        session.run(feed | {"iou": np.float32([1.5])})


def test_a_detector_with_its_own_post_processing(queue):
    """As torchvision exports it: a filter, and then suppression in a branch."""
    source = model("""(float[N, 4] boxes, float[N] scores) => (float[K, 4] y)
        <float level = {0.6}, int64[1] first = {0}, int64[2] both = {0, 1}, int64 zero = {0}> {
        good = Greater(scores, level)  at = NonZero(good)  rows = Squeeze(at, first)
        b = Gather(boxes, rows)  s = Gather(scores, rows)  n = Size(s)  none = Equal(n, zero)
        kept = If(none) <
            then_branch = empty () => (int64[K] t) { t = Identity(rows) },
            else_branch = some () => (int64[K] t)
                <int64[1] most = {100}, float[1] iou = {0.4}, int64 two = {2}> {
                b3 = Unsqueeze(b, first)  s3 = Unsqueeze(s, both)
                found = NonMaxSuppression(b3, s3, most, iou)  t = Gather<axis = 1>(found, two) }>
        y = Gather(b, kept) }""")
    session = native(queue, source)
    for seed, top in enumerate((1, 0.5, 1)):
        boxes, scores = oracle.scene(seed, 1, 200, 1)
        feed = {"boxes": boxes[0], "scores": top * scores.ravel()}
        assert (len(plain_run(source, feed)["y"]) > 1) == (top == 1)
        assert_as_onnx_runtime(run(session, queue, feed), source, feed)


@pytest.mark.filterwarnings("ignore:The opencl provider leaves")
def test_a_selection_between_nodes_of_onnx_runtime(queue):
    source = model("""(float[N] x) => (int64[2, K] y) {
        none = SequenceEmpty<dtype = 7>()  at = NonZero(x)  one = SequenceInsert(none, at)
        two = SequenceInsert(one, at)  y = ConcatFromSequence<axis = 0>(two) }""")
    feed = {"x": np.float32([1, 0, 2])}
    assert_as_onnx_runtime(native(queue, source, cpu_fallback=True).run(feed), source, feed)
