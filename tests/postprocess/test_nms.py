import cv2
import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.opencl import tracing
from clbridge.plans import recorder
from clbridge.postprocess import sorting, suppression
from tests.support import boxes as oracle
from tests.support import machine
from tests.support.memory import late_fill, nothing_is_made, tensor_of
from tests.support.models import plain_run

MOST = 150 if machine.SIMULATED else 1300


@pytest.fixture
def nms(queue, kernels):
    def nms(boxes, scores, dtype="f", **keywords):
        operands = (tensor_of(queue, np.asarray(a, dtype)[None]) for a in (boxes, scores))
        return oracle.pairs(cb.nms(*operands, kernels=kernels, **keywords).get()[0])

    return nms


@pytest.mark.kernels
@given(
    st.data(),
    st.integers(1, 2),
    st.integers(1, MOST),
    st.sampled_from([1, 3, 21]),
    st.sampled_from("ef"),
)
def test_against_plain_greedy_suppression(queue, kernels, data, batch, n, classes, dtype):
    boxes, scores = oracle.scene(n, batch, n, classes)
    options = {
        "iou": data.draw(st.sampled_from([0, 0.3, 0.45, 0.5, 0.7])),
        "score": data.draw(st.sampled_from([0.5, 0.75])),
        "limit": data.draw(st.sampled_from([1, 20, 300])),
        "per_class": data.draw(st.booleans()),
        "multi_label": data.draw(st.booleans()) and n * classes < 3 * MOST,
    }
    box_format, a, b = (
        data.draw(st.sampled_from(["xyxy", "xywh", "cxcywh"])),
        boxes[..., :2],
        boxes[..., 2:],
    )
    a, b = (b, a) if data.draw(st.booleans()) else (a, b)
    coded = {"xyxy": [a, b], "xywh": [a, b - a], "cxcywh": [(a + b) / 2, b - a]}[box_format]
    rows = np.concatenate([*coded, scores], -1).astype(dtype)
    head = (
        tensor_of(queue, rows.swapaxes(1, 2)).transpose((0, 2, 1))
        if data.draw(st.booleans())
        else tensor_of(queue, rows)
    )

    found = cb.nms(head[..., :4], head[..., 4:], box_format=box_format, kernels=kernels, **options)
    for image, result in enumerate(found.get()):
        assert oracle.pairs(result) == oracle.greedy(boxes[image], scores[image], **options)
        index, unused = result["data"]["index"], np.s_[image, len(result["xyxy"]) :]
        assert_array_equal(result["xyxy"], boxes[image, index])
        assert_array_equal(result["confidence"], scores[image, index, result["class_id"]])
        assert not found.boxes.get()[unused].any() and (found.classes.get()[unused] == -1).all()


@given(st.integers(1, 400), st.integers(1, 4), st.sampled_from([0.1, 0.3, 0.45, 0.5, 0.6]))
def test_against_onnx_runtime_and_opencv(nms, n, classes, iou):
    boxes, scores = oracle.scene(n, 1, n, classes, extent=40)
    limits = {"limit": np.array(n), "iou": np.array(iou, "f"), "score": np.array(0.25, "f")}
    theirs = plain_run(oracle.OPERATOR, {"boxes": boxes, "scores": scores.swapaxes(1, 2), **limits})
    ours = nms(boxes[0], scores[0], iou=iou, multi_label=True, limit=n * classes)
    assert sorted(ours) == sorted((index, label) for _, label, index in theirs["kept"])

    boxes[..., 2:] += 1  # OpenCV takes two empty boxes for the same one.
    sized = np.hstack([boxes[0, :, :2], boxes[0, :, 2:] - boxes[0, :, :2]])
    kept = cv2.dnn.NMSBoxes(sized, scores[0].max(axis=1), 0.25, iou + 1e-4)
    assert [
        i for i, _ in nms(boxes[0], scores[0], iou=iou + 1e-4, per_class=False, limit=n)
    ] == list(kept)


def test_known_cases(nms):
    assert len(nms([[100, 100, 110, 110], [112, 100, 122, 110]], [[0.9], [0.8]], iou=0.5)) == 2
    last_class = np.outer([0.9, 0.8], np.arange(80) == 79)
    assert nms([[0, 0, 400, 400], [0, 0, 400, 390]], last_class, "f2") == [(0, 79)]
    twins = [[0, 0, 9, 9]] * 2, [[0.9, 0, 0, 0], [0, 0, 0, 0.8]]
    assert (nms(*twins), nms(*twins, per_class=False)) == ([(0, 0), (1, 3)], [(0, 0)])
    chain = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]], [[0.9], [0.8], [0.7]]
    assert nms(*chain) == [(0, 0), (2, 0)]
    assert len(nms(*chain, iou=None)) == 3


@pytest.mark.kernels
def test_values_that_are_not_finite(nms):
    boxes = [
        [0, 0, 1, 1],
        [2, 0, 3, 1],
        [4, 0, 5, 1],
        [np.nan, 0, 7, 1],
        [0, 0, np.inf, 1],
        [8, 0, 9, 1],
    ]
    scores = [[np.nan, 0.5], [np.nan, np.nan], [0.3, np.inf], [0.9, 0], [0.9, 0], [-np.inf] * 2]
    assert nms(boxes, scores) == [(2, 1), (0, 1)]
    assert nms(boxes, scores, multi_label=True, score=-np.inf) == [(2, 1), (0, 1), (2, 0)]


@pytest.mark.kernels
def test_nothing_to_keep(queue, nms, kernels):
    assert nms([[0, 0, 1, 1]], [[0.25]]) == nms([[0, 0, 1, 1]], [[1]], limit=0) == []
    assert nms(np.zeros((0, 4)), np.zeros((0, 3))) == nms(np.zeros((2, 4)), np.zeros((2, 0))) == []
    assert cb.nms(*[tensor_of(queue, np.zeros((0, 5, 4), "f"))] * 2, kernels=kernels).get() == []


def test_a_crowd_hides_nothing(nms):
    boxes = np.tile(np.float32([0, 0, 10, 10]), (40_000, 1))
    boxes[-1] += 100
    assert nms(boxes, np.linspace(1, 0.5, 40_000)[:, None]) == [(0, 0), (39_999, 0)]
    apart = np.arange(3000)[:, None] * 2 + [0, 0, 1, 1]
    assert nms(apart, np.full((3000, 1), 0.5), limit=5000) == [(i, 0) for i in range(3000)]


@pytest.mark.kernels
@pytest.mark.parametrize("normalized", [False, True])
def test_boxes_and_keypoints_go_back_to_each_frame(queue, kernels, normalized):
    spec = cb.PreprocessSpec(128, 96, fit="letterbox")
    formats = (
        cb.FrameFormat("rgb", 400, 100),
        cb.FrameFormat("rgb", 300, 200, orientation=6, roi=(10, 20, 250, 90)),
    )
    geometry, unit = (
        [spec.geometry(fmt) for fmt in formats],
        np.float32([128, 96] if normalized else [1, 1]),
    )
    boxes, scores = oracle.scene(0, 2, 30, 2)
    points, columns = (
        np.random.default_rng(0).random((2, 30, *s), "f") * 90 for s in ((3, 3), (5,))
    )
    found = cb.nms(
        tensor_of(queue, boxes / np.tile(unit, 2)), tensor_of(queue, scores), geometry=geometry,
        keypoints=tensor_of(queue, points / np.append(unit, np.float32(1))),
        columns=tensor_of(queue, columns),
        normalized=normalized, limit=40, kernels=kernels,
    )  # fmt: skip
    for image, result in enumerate(found.get()):
        rows = image, result["data"]["index"]
        assert len(rows[1]) > 10
        assert_allclose(result["xyxy"], geometry[image].to_frame(boxes[rows], clip=True), atol=1e-3)
        assert_allclose(
            result["data"]["keypoints"][..., :2],
            geometry[image].to_frame(points[rows][..., :2]),
            atol=1e-3,
        )
        assert_array_equal(result["data"]["keypoints"][..., 2], points[rows][..., 2])
        assert_array_equal(result["data"]["columns"], columns[rows])
    assert not found.keypoints.get()[:, 30:].any()


def test_supervision_takes_the_result_as_it_is(queue):
    supervision = machine.module("supervision")
    boxes, scores = (tensor_of(queue, a) for a in oracle.scene(0, 1, 30, 2))
    for score in (0.25, 2):
        (result,) = cb.nms(boxes, scores, score=score, columns=scores).get()
        theirs = supervision.Detections(**result)
        assert len(theirs[theirs.class_id == 1]) == (result["class_id"] == 1).sum()


def test_it_waits_on_the_device_and_reuses_out(either_queue, kernels, monkeypatch):
    boxes, scores = (tensor_of(either_queue, a) for a in oracle.scene(0, 1, 30, 1))
    out, other = cb.nms(boxes, scores, kernels=kernels), cl.CommandQueue(either_queue.context)
    out.get()
    with (
        late_fill(other, scores.base_data, np.float32(3), opens_itself=False) as event,
        nothing_is_made(monkeypatch),
    ):
        for _ in range(20):
            assert cb.nms(boxes, scores, out=out, wait_for=[event], kernels=kernels) is out
    assert set(out.get()[0]["confidence"]) == {3}


def test_wrong_arguments(queue, guard):
    boxes, scores = (tensor_of(queue, a) for a in oracle.scene(0, 1, 30, 2))
    out = cb.nms(boxes, scores, limit=30)
    guard.calls.clear()
    for operands, keywords, error, message in [
        ((boxes[0], scores[0]), {}, ValueError, r"\[B, N, 4\], got \[30, 4\]"),
        ((boxes, scores.transpose((0, 2, 1))), {}, ValueError, r"\[1, 30, C\].*transpose"),
        ((boxes, scores), {"iou": 45}, ValueError, "between 0 and 1"),
        ((boxes, scores), {"score": np.nan}, ValueError, "score"),
        ((boxes, scores), {"box_format": "yxyx"}, ValueError, "'cxcywh'"),
        ((boxes, scores), {"geometry": cb.FrameFormat("rgb", 1, 1)}, TypeError, "spec.geometry"),
        ((boxes, scores), {"geometry": []}, ValueError, "batch has 1"),
        ((boxes, scores), {"classes": scores[..., 0]}, ValueError, "one column"),
        ((boxes, scores), {"out": out}, ValueError, r"out.boxes must be float32\[1, 300, 4\]"),
        ((out.boxes, scores), {"out": out, "limit": 30}, ValueError, "overlaps"),
    ]:
        with pytest.raises(error, match=message):
            cb.nms(*operands, **keywords)
    assert guard.calls["kernel"] == 0


@pytest.mark.kernels
@pytest.mark.parametrize("iou", [0.45, None])
@pytest.mark.parametrize("limit", [5, 400])
@pytest.mark.costly
def test_the_gpu_shape_in_many_short_launches(queue, monkeypatch, limit, iou):
    """With tiny limits, a small scene needs merges, rounds, screens and split launches."""
    monkeypatch.setattr(sorting, "RUN_KEYS", 32)
    monkeypatch.setattr(sorting, "FAN_IN", 3)
    monkeypatch.setattr(suppression, "ROUND_TESTS", 1)
    monkeypatch.setattr(suppression, "SHORTEST_ROUND", 20)
    monkeypatch.setattr(recorder, "MAX_WORK", 10**5)
    boxes, scores = oracle.scene(0, 2, 330, 1)
    found = cb.nms(
        tensor_of(queue, boxes), tensor_of(queue, scores), iou=iou, limit=limit, score=0,
        kernels="gpu",
    )  # fmt: skip
    for image, result in enumerate(found.get()):
        expected = oracle.greedy(boxes[image], scores[image], iou=iou or 1, limit=limit, score=0)
        assert oracle.pairs(result) == expected
        assert (found.indices.get()[image, len(expected) :] == -1).all()


@pytest.mark.parametrize("n", [12_000, pytest.param(100_000, marks=pytest.mark.long)])
@pytest.mark.costly
def test_the_gpu_shape_keeps_very_many_boxes_in_rounds(queue, n):
    """Each box has a twin with a lower score, which is far behind it in the order."""
    cells = np.stack(np.divmod(np.arange(2 * n) % n, 300) * 2, 1) * 3 + [0, 0, 2, 2]
    scores = np.linspace(1, 0.5, 2 * n, dtype="f")[None, :, None]
    with tracing.recording() as trace:
        found = cb.nms(
            tensor_of(queue, cells.astype("f")[None]), tensor_of(queue, scores), limit=2 * n,
            kernels="gpu",
        )  # fmt: skip
    assert_array_equal(found.get()[0]["data"]["index"], np.arange(n))
    assert [name for name, *_ in trace.commands].count("suppress_round") >= 2 * n / 8192
