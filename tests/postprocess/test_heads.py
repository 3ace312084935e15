"""Each head, on made-up outputs, against its decoding in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from tests.support import boxes as oracle
from tests.support.memory import nothing_is_made, tensor_of

pytestmark = pytest.mark.kernels

GEOMETRY = cb.PreprocessSpec(64, 32, fit="letterbox").geometry(cb.FrameFormat("rgb", 320, 120))
POISON = -77
CELLS = np.float32([(x, y, s) for s in (8, 16, 32) for y in range(32 // s) for x in range(64 // s)])


def random(*shape):
    return np.random.default_rng(sum(shape)).random((2, *shape), np.float32)


def corners(centre, size):
    return np.concatenate([centre - size / 2, centre + size / 2], -1)


def check(found, boxes, scores, keypoints=None, **options):
    assert not any((t.get() == POISON).any() for t in vars(found).values() if t is not None)
    for image, result in enumerate(found.get()):
        assert oracle.pairs(result) == oracle.greedy(boxes[image], scores[image], **options) != []
        rows = image, result["data"]["index"]
        assert_allclose(result["xyxy"], GEOMETRY.to_frame(boxes[rows], clip=True), atol=1e-3)
        assert_allclose(result["confidence"], scores[(*rows, result["class_id"])], atol=1e-6)
        if keypoints is not None:
            assert_allclose(
                result["data"]["keypoints"][..., :2], GEOMETRY.to_frame(keypoints[rows]), atol=1e-3
            )


@pytest.fixture
def detect(either_queue, kernels, monkeypatch):
    def detect(outputs, head, **keywords):
        named = {name: tensor_of(either_queue, array) for name, array in outputs.items()}
        found = cb.detect(named, head, geometry=GEOMETRY, kernels=kernels, limit=50, **keywords)
        for tensor in vars(found).values():
            if tensor is not None:  # The second call must write all of it again.
                tensor.set(np.full(tensor.shape, POISON, tensor.dtype))
        with nothing_is_made(monkeypatch):
            return cb.detect(
                named, head, geometry=GEOMETRY, kernels=kernels, limit=50, out=found, **keywords
            )

    return detect


@pytest.mark.parametrize("classes", [3, 20])
def test_yolov5(detect, classes):
    rows = random(40, 5 + classes)
    rows[..., :4] *= 40
    found = detect({"output0": rows}, "yolov5")
    check(found, corners(rows[..., :2], rows[..., 2:4]), rows[..., 5:] * rows[..., 4:5])


def test_yolov8_with_keypoints_and_mask_coefficients(detect):
    rows = random(40, 4 + 3 + 6 + 2)
    rows[..., :4] *= 40
    outputs = {"output0": rows.swapaxes(1, 2), "output1": random(2, 4, 4)}
    found = detect(outputs, "YOLO11", keypoints=(2, 3), columns=2)
    with pytest.raises(ValueError, match="columns=2"):
        detect(outputs, "yolo11")
    points = rows[..., 7:13].reshape(2, 40, 2, 3)[..., :2]
    check(found, corners(rows[..., :2], rows[..., 2:4]), rows[..., 4:7], points)
    assert_allclose(found.columns.get()[1, 0], rows[1, found.indices.get()[1, 0], 13:])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("count", [5, 20])
def test_only_the_wanted_classes_are_kept(queue, kernels, count, multi_label):
    rows = random(200, 4 + count)
    rows[..., :4] *= 40
    boxes, scores = corners(rows[..., :2], rows[..., 2:4]), rows[..., 4:].copy()
    if not multi_label:  # A box whose best class is unwanted does not come back as another.
        scores[scores < scores.max(-1, keepdims=True)] = 0
    scores[..., np.setdiff1d(range(count), [1, 4])] = 0
    options = {"limit": 6, "multi_label": multi_label, "per_class": False}
    outputs = tensor_of(queue, rows.swapaxes(1, 2))
    found = cb.detect(
        outputs, "yolov8", geometry=GEOMETRY, classes=[4, 1, 4], kernels=kernels, **options
    )
    check(found, boxes, scores, **options)
    assert found.count.get().tolist() == [6, 6]


def test_wanted_classes_are_those_that_the_result_would_have(queue, kernels):
    def kept(outputs, head, classes):
        named = {name: tensor_of(queue, np.float32([rows])) for name, rows in outputs.items()}
        (found,) = cb.detect(named, head, classes=classes, kernels=kernels).get()
        return found["class_id"].tolist()

    given = {"y": [[0, 0, 9, 9, 0.9, 700], [0, 0, 9, 9, 0.8, 3], [0, 0, 9, 9, 0.7, 0]]}
    assert kept(given, "yolov10", np.array([0, 700])) == [700, 0]
    ssd = {"boxes": [[0, 0, 1, 1]] * 2, "scores": [[0, 0.9, 0.1], [0, 0.1, 0.9]]}
    assert kept(ssd, "ssd", [2]) == [2]
    for classes, error, words in (
        ([3], ValueError, "indices below 3"),
        ([], ValueError, "pass None"),
        ([-1], ValueError, "at least 0"),
        (1, TypeError, "list of indices"),
        (["cat"], TypeError, "integer"),
    ):
        with pytest.raises(error, match=words):
            kept(ssd, "ssd", classes)


def test_yolov10_suppresses_nothing(detect):
    boxes, labels = oracle.scene(0, 2, 30, 1, extent=10)[0], np.arange(30) % 7
    rows = np.dstack([boxes, random(30, 1), np.float32([labels] * 2)])
    check(
        detect({"output0": rows}, "yolov10"),
        boxes,
        rows[..., 4:5] * np.eye(7, dtype="f")[labels],
        iou=1,
    )


@pytest.mark.parametrize("head", ["detr", "rtdetr", "rfdetr"])
def test_detr(detect, head):
    logits, boxes = random(20, 5) * 8 - 4, random(20, 4)
    odds = np.exp(logits)
    scores = (odds / odds.sum(-1, keepdims=True))[..., :-1] if head == "detr" else odds / (1 + odds)
    pixels = corners(boxes[..., :2], boxes[..., 2:]) * [64, 32, 64, 32]
    names = ("labels", "dets") if head == "rfdetr" else ("logits", "pred_boxes")
    check(detect({names[0]: logits, names[1]: boxes}, head), pixels, scores, iou=1)


def test_rtdetr_as_ultralytics_exports_it(detect):
    rows, labels = random(20, 9), np.arange(20) % 7
    pixels = corners(rows[..., :2], rows[..., 2:4]) * [64, 32, 64, 32]
    check(detect({"output0": rows}, "rtdetr"), pixels, rows[..., 4:], iou=1)
    rows = np.dstack([rows[..., :5], np.float32([labels] * 2)])
    scores = rows[..., 4:5] * np.eye(7, dtype="f")[labels]
    check(detect({"output0": rows}, "rtdetr"), pixels, scores, iou=1)


def test_ssd_leaves_the_background_out_and_counts_from_one(detect):
    boxes, scores = corners(random(30, 2), random(30, 3)[..., :2]), random(30, 4)
    found = detect({"scores": scores, "boxes": boxes}, "ssd")
    check(found, boxes * [64, 32, 64, 32], scores * np.float32([0, 1, 1, 1]))
    outputs = {"scores": scores.swapaxes(1, 2), "boxes": boxes * 30}
    check(detect(outputs, "ssd", normalized=False), boxes * 30, scores * np.float32([0, 1, 1, 1]))


@pytest.mark.parametrize(
    ("classes", "names"), [(3, ["913", "904"]), (4, ["pred_scores", "pred_bboxes"])]
)
def test_plain_boxes_and_scores_under_any_names(detect, classes, names):
    boxes, scores = oracle.scene(0, 2, 30, 1, extent=10)[0], random(30, classes)
    check(detect(dict(zip(names, (scores, boxes), strict=True)), "boxes"), boxes, scores)


def test_fastestdet(detect):
    head = random(8, 3, 5)
    head[:, 1:5] = head[:, 1:5] * 4 - 2
    rows = head.reshape(2, 8, 15).swapaxes(1, 2)
    cells = np.float32([(x, y) for y in range(3) for x in range(5)])
    boxes = corners((cells + np.tanh(rows[..., 1:3])) / [5, 3], 1 / (1 + np.exp(-rows[..., 3:5])))
    scores = rows[..., :1] ** 0.6 * rows[..., 5:] ** 0.4
    check(detect({"758": head}, "fastestdet"), boxes * [64, 32, 64, 32], scores)


def grid_boxes(raw):
    return corners(
        (CELLS[:, :2] + raw[..., :2]) * CELLS[:, 2:], np.exp(raw[..., 2:4]) * CELLS[:, 2:]
    )


def test_yolox(detect):
    rows = random(len(CELLS), 8)
    check(detect({"output": rows}, "yolox"), grid_boxes(rows), rows[..., 5:] * rows[..., 4:5])


def test_yunet(detect):
    rows = random(len(CELLS), 16)
    parts = {"bbox": np.s_[:4], "kps": np.s_[4:14], "cls": np.s_[14:15], "obj": np.s_[15:]}
    outputs = {
        f"{name}_{s}": rows[:, CELLS[:, 2] == s, part]
        for name, part in parts.items()
        for s in (8, 16, 32)
    }
    points = (CELLS[:, None, :2] + rows[..., 4:14].reshape(2, -1, 5, 2)) * CELLS[:, None, 2:]
    check(detect(outputs, "yunet"), grid_boxes(rows), rows[..., 14:15] * rows[..., 15:], points)


@pytest.mark.parametrize(
    ("shape", "head", "keywords", "message"),
    [
        ((84, 2100), "yolov5", {}, "84 boxes of 2100 values"),
        ((2100, 85), "yolov8", {}, "85 boxes of 2100 values"),
        ((300, 6), "yolov8", {}, "6 boxes of 300 values"),
        ((56, 60), "yolov8", {"keypoints": (18, 3)}, "needs over 58"),
        ((30, 85), "yolov10", {}, r"\[B, N, 6\]"),
        ((42, 85), "yolox", {}, "input size"),
        ((41, 85), "yolox", {"size": (64, 32)}, "has 42 boxes"),
        ((42, 85), "yunet", {"size": (64, 32)}, "'cls_8'"),
        ((42, 85), "ssd", {}, "two outputs"),
        ((42, 85), "fastestdet", {}, "rows, columns"),
        ((42, 85), "rfdetr", {}, "'dets'"),
        ((42, 85), "retinanet", {}, "'yolov8'"),
    ],
)
def test_outputs_that_are_not_that_head(queue, shape, head, keywords, message):
    with pytest.raises(ValueError, match=message):
        cb.detect(tensor_of(queue, random(*shape)), head, **keywords)


def test_outputs_on_the_host_are_not_overlooked(queue):
    outputs = {"output0": tensor_of(queue, random(8, 40)), "output1": random(2, 4, 4)}
    with pytest.raises(ValueError, match="columns=2"):
        cb.detect(outputs, "yolov8")
    outputs = {"pred_boxes": tensor_of(queue, random(9, 4)), "logits": random(9, 3)}
    with pytest.raises(TypeError, match="'logits' must be a Tensor"):
        cb.detect(outputs, "detr")
