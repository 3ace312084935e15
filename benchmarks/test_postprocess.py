"""Post-processing beside NumPy, OpenCV and ONNX Runtime."""

import cv2
import numpy as np
import onnxruntime as ort
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from clbridge.cli import report
from clbridge.opencl.queues import info_of
from tests.support.boxes import OPERATOR
from tests.support.memory import tensor_of
from tests.support.models import model

CLASSES, LIMIT = 80, 300


def yolo_head(n, candidates):
    """[1, 84, n] as YOLOv8 gives it, with ten candidates on each object."""
    random = np.random.default_rng(0)
    head = np.vstack([random.uniform(20, 600, (4, n)), random.uniform(0, 0.2, (CLASSES, n))])
    chosen, owner = random.permutation(n)[:candidates], np.arange(candidates) // 10
    objects = np.vstack([random.uniform(50, 590, (2, n)), random.uniform(20, 120, (2, n))])
    head[:4, chosen] = objects[:, owner] + random.normal(0, 2, (4, candidates))
    head[4 + owner % CLASSES, chosen] = random.permutation(np.linspace(0.3, 0.99, candidates))
    return head.astype("f")[None]


def best_candidates(head):
    """Only the boxes that pass need an argmax, which is many times as fast as doing all."""
    best = head[0, 4:].max(axis=0)
    chosen = np.flatnonzero(best > 0.25)
    return chosen, head[0, :4, chosen], best[chosen], head[0, 4:, chosen].argmax(axis=1)


def with_opencv(head):
    chosen, boxes, scores, labels = best_candidates(head)
    boxes[:, :2] -= boxes[:, 2:] / 2
    return chosen[cv2.dnn.NMSBoxesBatched(boxes, scores, labels, 0.25, 0.45)[:LIMIT]]


def with_operator():
    session = ort.InferenceSession(OPERATOR.SerializeToString())
    limits = {"limit": np.array(LIMIT), "iou": np.array(0.45, "f"), "score": np.array(0.25, "f")}

    def call(head):
        chosen, boxes, scores, labels = best_candidates(head)
        centre = boxes[:, :2] + labels[:, None].astype("f") * 1024  # Each class has its own place.
        corners = np.hstack([centre - boxes[:, 2:] / 2, centre + boxes[:, 2:] / 2])
        (kept,) = session.run(
            None, {"boxes": corners[None], "scores": scores[None, None], **limits}
        )
        return chosen[kept[:, 2]]

    return call


def add_row(row, title, case, times):
    peer = min(seconds for name, seconds in times.items() if name != "clbridge")
    cells = {name: report.duration(seconds) for name, seconds in times.items()}
    row(title, {"case": case, **cells, "speed-up": f"{peer / times['clbridge']:.2f}"})


@pytest.mark.parametrize(("n", "candidates"), [(8400, 200), (8400, 6000), (84_000, 60_000)])
def test_nms(queue, compare, row, n, candidates):
    head, operator = yolo_head(n, candidates), with_operator()
    rows = tensor_of(queue, head).transpose((0, 2, 1))
    boxes, scores = rows[..., :4], rows[..., 4:]
    found = cb.nms(boxes, scores, box_format="cxcywh")
    rivals = {
        "clbridge": lambda: cb.nms(boxes, scores, box_format="cxcywh", out=found).count.get(),
        "NumPy, OpenCV": lambda: with_opencv(head),
        "NumPy, ONNX Runtime": lambda: operator(head),
    }
    if candidates > 10_000:
        del rivals["NumPy, OpenCV"]  # It cannot stop at the limit, and takes seconds.
    for peer in list(rivals.values())[1:]:
        assert_array_equal(peer(), found.get()[0]["data"]["index"])
    add_row(
        row, "NMS, call to count", f"84x{n}, {candidates} candidates", compare(rivals, "clbridge")
    )


@pytest.mark.parametrize("n", [8400, 84_000])
def test_nms_memory(queue, row, n):
    cells = {"boxes": str(n)}
    for multi_label in (False, True):
        own = cl.CommandQueue(queue.context)  # Scratch memory belongs to a queue.
        cb.detect(tensor_of(own, yolo_head(n, n)), "yolov8", multi_label=multi_label).get()
        used = sum(info_of(own).scratch._sizes.values())
        cells["multi-label" if multi_label else "best class"] = report.size(used)
    row("NMS scratch memory, every box a candidate", cells)


def bound(graph, logits, shape):
    """A call of ONNX Runtime, with its memory bound beforehand."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model(graph).SerializeToString(), options)
    binding, out = session.io_binding(), np.empty(shape, np.int64)
    binding.bind_cpu_input("x", logits)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return lambda: session.run_with_iobinding(binding) or out


ARGMAX = """(float[1, 21, 512, 512] x) => (int64[1, 512, 512] y) {
    y = ArgMax<axis = 1, keepdims = 0>(x) }"""
RESIZED_ARGMAX = """(float[1, 21, 512, 512] x) => (int64[1, 1080, 1920] y) <int64[1] start = {112},
    int64[1] stop = {400}, int64[1] axis = {2}, int64[4] size = {1, 21, 1080, 1920}> {
    inner = Slice(x, start, stop, axis)  large = Resize<mode = "linear">(inner, , , size)
    y = ArgMax<axis = 1, keepdims = 0>(large) }"""


def test_class_map(queue, compare, row):
    logits = np.random.default_rng(0).standard_normal((1, 21, 512, 512), np.float32)
    x, theirs = tensor_of(queue, logits), np.empty((1, 512, 512), np.intp)
    out = cb.class_map(x)
    rivals = {
        "clbridge": lambda: cb.class_map(x, out=out).finish(),
        "NumPy, OpenCV": lambda: logits.argmax(1, theirs),
        "ONNX Runtime": bound(ARGMAX, logits, out.shape),
    }
    for peer in list(rivals.values())[1:]:
        assert_array_equal(out.get(), peer())
    add_row(row, "Pictures", "argmax of 21x512x512", compare(rivals, "clbridge"))


def test_class_map_in_the_frame(queue, compare, row):
    logits = np.random.default_rng(0).standard_normal((1, 21, 512, 512), np.float32)
    geometry = cb.PreprocessSpec(512, 512, fit="letterbox").geometry(
        cb.FrameFormat("rgb", 1920, 1080)
    )
    x, large = tensor_of(queue, logits), np.empty((21, 1080, 1920), "f")
    out = cb.class_map(x, geometry=geometry)

    # OpenCV has the faster resize, and ONNX Runtime the faster argmax.
    argmax = bound(ARGMAX.replace("512, 512", "1080, 1920"), large[None], out.shape)

    def peer():
        for plane, target in zip(logits[0], large, strict=True):
            cv2.resize(plane[112:400], (1920, 1080), target)
        return argmax()

    rivals = {
        "clbridge": lambda: cb.class_map(x, geometry=geometry, out=out).finish(),
        "OpenCV, ONNX Runtime": peer,
        "ONNX Runtime": bound(RESIZED_ARGMAX, logits, out.shape),
    }
    for rival in list(rivals.values())[1:]:
        assert (out.get() != rival()).mean() < 1e-4
    add_row(row, "Pictures", "the same, resized to 1080p", compare(rivals, "clbridge"))


@pytest.mark.parametrize("size", [(1920, 1080), (1280, 720), (960, 540)])
def test_to_frame(queue, compare, row, size):
    picture = np.random.default_rng(0).random((1, 3, *size[::-1]), np.float32)
    x, fmt = tensor_of(queue, picture), cb.FrameFormat("bgr", 1920, 1080)
    out, theirs = cb.to_frame(x, fmt), np.empty((1080, 1920, 3), "u1")
    planes = [np.empty(size[::-1], "u1") for _ in range(3)]
    small = theirs if size[0] == 1920 else np.empty((*size[::-1], 3), "u1")

    def peer():
        for plane, target in zip(picture[0, ::-1], planes, strict=True):
            cv2.addWeighted(plane, 255, plane, 0, 0, target, dtype=cv2.CV_8U)
        cv2.merge(planes, small)
        return theirs if small is theirs else cv2.resize(small, (1920, 1080), theirs)

    assert np.abs(out.get()[0].astype(int) - peer()).max() <= 1
    rivals = {"clbridge": lambda: cb.to_frame(x, fmt, out=out).finish(), "NumPy, OpenCV": peer}
    add_row(row, "Pictures", f"{size[1]}p tensor to 1080p BGR", compare(rivals, "clbridge"))
