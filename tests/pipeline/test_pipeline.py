"""``Pipeline``: its calls, its streams and its memory. Later calls are replays, so tests repeat."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.bridge.plan import TransferPlan
from clbridge.opencl import executor
from tests.support import frames, machine
from tests.support.leaks import check_flat
from tests.support.memory import buffer_of, late_fill, noise, nothing_is_made, tensor_of
from tests.support.models import model, unary

SPEC, FORMAT = cb.PreprocessSpec(8, 8, scale=1), cb.FrameFormat("rgb", 8, 8)
NEGATIVE = unary("Neg", "float[1, 3, 8, 8]")
#: Each of 32 boxes has four coordinates and two scores.
DETECTOR = """(float[1, 3, 8, 8] x) => (float[1, 6, 32] y) <int64[3] shape = {1, 6, 32}> {
    y = Reshape(x, shape) }"""
MEANS = """(float[1, 3, 8, 8] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }"""


def picture(seed):
    return noise(seed, (8, 8, 3))


def negative(seed):
    return -picture(seed).transpose(2, 0, 1)[None].astype("f")


def host(result):
    if isinstance(result, cb.Detections):
        result = [x for x in vars(result).values() if x is not None]
    result = result.values() if isinstance(result, dict) else result
    return [result.get()] if isinstance(result, cb.Tensor) else [x.get() for x in result]


#: Each task's model and options, and the same work by hand.
TASKS = {
    "raw": (NEGATIVE, {}, lambda y: y),
    "classify": (
        MEANS,
        {"k": 2, "softmax": True},
        lambda y: cb.topk(y[:, :, 0, 0], 2, softmax=True),
    ),
    "detect": (
        DETECTOR,
        {"head": "yolov8", "score": 99, "limit": 7, "classes": [1]},
        lambda y: cb.detect(
            y, "yolov8", score=99, limit=7, classes=[1], geometry=SPEC.geometry(FORMAT)
        ),
    ),
    "segment": (NEGATIVE, {}, cb.class_map),
    "image": (NEGATIVE, {"output_range": (0, -255)}, lambda y: cb.to_frame(-y, FORMAT, SPEC)),
}


@pytest.fixture(params=TASKS)
def case(request, load, either_queue):
    """A pipeline, and a function that gives the right result for a seed."""
    graph, options, by_hand = TASKS[request.param]
    session = load(graph, either_queue)

    def expected(seed):
        x = tensor_of(either_queue, -negative(seed))
        return host(by_hand(session.run(x)["y"]))

    return cb.Pipeline(session, SPEC, task=request.param, **options), expected


def check(result, expected):
    for found, wanted in zip(host(result), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_results_are_right_and_the_callers_own(case, either_queue):
    pipeline, expected = case
    source, results = tensor_of(either_queue, picture(0)), []
    for seed in range(6):
        source.set(picture(seed))
        results.append(pipeline(source.base_data, FORMAT))
    for seed, result in enumerate(results):
        check(result, expected(seed))


def test_out_is_overwritten_and_nothing_is_made(case, either_queue, monkeypatch):
    pipeline, expected = case
    source = tensor_of(either_queue, picture(0))
    out = pipeline(source, FORMAT)
    for _ in range(4):
        pipeline(source, FORMAT, out=out)
    source.set(picture(1))
    with nothing_is_made(monkeypatch):
        result = pipeline(source, FORMAT, out=out)
    check(out, expected(1))
    check(result, expected(1))


def test_a_streams_source_may_be_reused_at_once(case, either_queue):
    pipeline, expected = case
    buffer, other = buffer_of(either_queue, picture(0)), cl.CommandQueue(either_queue.context)

    def camera():
        for seed in range(8):
            cl.enqueue_copy(other, buffer, picture(seed))
            yield buffer

    results = list(pipeline.stream(camera(), FORMAT))
    assert len(results) == 8
    for seed, result in enumerate(results):
        check(result, expected(seed))


def test_threads_share_a_pipeline(case, either_queue):
    pipeline, expected = case

    def work(seed):
        source, wanted = buffer_of(either_queue, picture(seed)), expected(seed)
        for _ in range(15):
            check(pipeline(source, FORMAT), wanted)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_it_waits_for_events(load, queue):
    pipeline, source = cb.Pipeline(load(NEGATIVE), SPEC), buffer_of(queue, picture(0))
    for level in range(1, 5):
        with late_fill(cl.CommandQueue(queue.context), source, np.uint8(level)) as event:
            assert (pipeline(source, FORMAT, wait_for=iter([event]))["y"].get() == -level).all()


def test_formats_and_sizes_may_change(load, queue):
    spec = cb.PreprocessSpec(longest_edge=8, scale=1)
    pipeline = cb.Pipeline(load(unary("Neg", "float[1, 3, H, W]")), spec)
    for seed in range(12):
        name, rows = ("rgb", "bgr")[seed % 2], (8, 4, 2)[seed % 3]
        stored = picture(seed)[:rows, :, :: 1 if name == "rgb" else -1]
        y = pipeline(tensor_of(queue, stored), cb.FrameFormat(name, 8, rows))["y"]
        assert_array_equal(y.get(), negative(seed)[:, :, :rows])


@pytest.mark.parametrize("kind", ["planes", "one buffer twice", "image", "svm", "host"])
def test_kinds_of_source(load, queue, kind):
    pipeline, fmt = cb.Pipeline(load(NEGATIVE), SPEC), cb.FrameFormat("rgbp", 8, 8)
    planes = tensor_of(queue, np.zeros((3, 8, 8), "u1"))
    if kind == "svm":
        machine.need_svm(queue)
    kept = []
    for seed in range(5):
        values = np.ascontiguousarray(picture(seed).transpose(2, 0, 1))
        planes.set(values)
        source = tuple(planes[n].copy() if kind == "planes" else planes[n] for n in range(3))
        if kind == "image":
            rgba = np.dstack([picture(seed), values[0]])
            source, fmt = cl.image_from_array(queue.context, rgba, 4), cb.FrameFormat("rgba", 8, 8)
        elif kind == "host":
            source = cb.from_dlpack(queue, values)
        elif kind == "svm":
            kept.append(source := cl.SVMAllocation(queue.context, 192, 0, 1))
            cb.wrap(queue, source, (3, 8, 8), "u1").set(values)
        assert_array_equal(pipeline(source, fmt)["y"].get(), negative(seed))


def test_a_frame_is_one_replay_that_does_not_block(queue, monkeypatch):
    graph, options, _ = TASKS["detect"]
    session = cb.Session(queue, model(graph), provider="opencl")
    pipeline, source = cb.Pipeline(session, SPEC, "detect", **options), buffer_of(queue, picture(0))
    for _ in range(3):
        pipeline(source, FORMAT)
    session.run(negative(0))  # This one copies.
    calls, real = [], executor.submit_all
    monkeypatch.setattr(executor, "submit_all", lambda *given: calls.append(real(*given)))
    with cb.measure() as cost, late_fill(queue, source, np.uint8(0), opens_itself=False):
        found = pipeline(source, FORMAT)
    assert (len(calls), found.count.get()[0], cost.runs, cost.copied_bytes) == (1, 0, 1, 0)
    assert list(cost.stages) == ["preprocess", "model", "detect"]


@pytest.mark.filterwarnings("ignore:.*CPU")
def test_a_model_whose_shapes_depend_on_the_data(load, queue):
    graph = "(float[1, 3, 8, 8] x) => (int64[4, K] y, float[1, 3, 8, 8] n) {"
    pipeline = cb.Pipeline(load(graph + "y = NonZero(x)  n = Neg(x) }"), SPEC, tensor="y")
    source = tensor_of(queue, picture(0))
    for count in (1, 1, 1, 1, 5, 2):
        source.set((np.arange(192) < count).astype("u1").reshape(8, 8, 3))
        assert {n: y.shape for n, y in pipeline(source, FORMAT).items()} == {"y": (4, count)}


def test_a_bad_index_is_raised_however_many_frames_were_good(load, queue):
    graph = """(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) <float[2] table = {5, 6}> {
        i = Cast<to = 7>(x)  y = Gather(table, i) }"""
    pipeline, source = cb.Pipeline(load(graph), SPEC), tensor_of(queue, picture(0))
    for _ in range(5):
        assert (pipeline(source.fill(1), FORMAT)["y"].get() == 6).all()
    with pytest.raises(cb.BridgeError, match="Gather"):
        pipeline(source.fill(9), FORMAT)


def test_a_stream_prepares_a_frame_while_the_model_runs(queue, monkeypatch):
    asked, overlapped, infer = threading.Event(), [], TransferPlan.infer

    def slowly(*arguments):
        overlapped.append(asked.wait(10))
        return infer(*arguments)

    def camera():
        yield buffer_of(queue, picture(0))
        asked.set()
        yield buffer_of(queue, picture(1))
        yield buffer_of(queue, picture(2)[:1])

    monkeypatch.setattr(TransferPlan, "infer", slowly)
    pipeline = cb.Pipeline(cb.Session(queue, NEGATIVE, provider="cpu"), SPEC)
    results = pipeline.stream(camera(), FORMAT)
    for seed in range(2):
        assert_array_equal(next(results)["y"].get(), negative(seed))
    with pytest.raises(ValueError, match="does not fit its buffer"):
        next(results)
    assert overlapped == [True, True]


def test_the_svm_route(load, queue):
    machine.need_svm(queue)
    pipeline, source = cb.Pipeline(load(NEGATIVE, route="svm"), SPEC), tensor_of(queue, picture(0))
    for seed in range(4):
        source.set(picture(seed))
        y = pipeline(source, FORMAT)["y"]
        assert isinstance(y.base_data, cl.SVMPointer) and np.array_equal(y.get(), negative(seed))


@pytest.mark.unguarded
@pytest.mark.sweep
@pytest.mark.large
def test_nothing_leaks(load, queue):
    graph, options, _ = TASKS["detect"]
    session = load(graph)
    pipeline = cb.Pipeline(session, SPEC, task="detect", **options)
    ring = [buffer_of(queue, picture(seed)) for seed in range(3)]

    def work(count, pipeline=pipeline):
        for seed in range(count):
            pipeline(ring[seed % 3], FORMAT).count.get()
        for found in pipeline.stream(ring[:1] * count, FORMAT):
            found.count.get()

    check_flat(queue, work, 1000)
    alive = weakref.ref(session)
    gc.disable()
    try:
        del session, pipeline, work
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("spec", "options", "kind", "message"),
    [
        (SPEC, {"task": "find"}, ValueError, "'classify', 'detect'"),
        (SPEC, {"task": "classify", "top": 3}, TypeError, "no option 'top'.*k, softmax"),
        (SPEC, {"task": "detect", "head": "yolo"}, ValueError, "'yolov8'"),
        (SPEC, {"task": "detect", "iou": 2}, ValueError, "iou must be between"),
        (SPEC, {"task": "image", "output_range": (1, 1)}, ValueError, "two different"),
        (SPEC, {"task": "image", "output_format": "png"}, ValueError, "output_format must"),
        (SPEC, {"task": "image", "tile": False, "overlap": 2}, ValueError, "is for tiles"),
        (SPEC, {"tensor": "z"}, ValueError, "no output 'z'"),
        (cb.PreprocessSpec(9, 8), {}, ValueError, r"\[1, 3, 8, 9\], but the model takes"),
        (None, {}, TypeError, "PreprocessSpec"),
    ],
)
def test_mistakes(queue, spec, options, kind, message):
    with pytest.raises(kind, match=message):
        cb.Pipeline(cb.Session(queue, NEGATIVE, provider="cpu"), spec, **options)


@pytest.mark.sweep(sample=1)
def test_a_real_detector_after_black_frames(load, queue, data):
    session = load(data / "models" / "ultraface_rfb_320.onnx")
    spec = cb.PreprocessSpec.from_model(session, scale=1, mean=127, std=128)
    rgb, fmt = frames.photo(data, "astronaut"), cb.FrameFormat("rgb", 512, 512)
    sources = [buffer_of(queue, x) for x in (0 * rgb, 0 * rgb, *[rgb] * 4)]
    with pytest.warns(RuntimeWarning, match="head='ssd'"):
        pipeline = cb.Pipeline(session, spec, task="detect", score=0.7)
        boxes = [found.get()[0]["xyxy"] for found in pipeline.stream(sources, fmt)]
    assert list(map(len, boxes)) == [0, 0, 1, 1, 1, 1]
    assert_allclose(boxes[-1], [[178, 60, 272, 175]], atol=15)
