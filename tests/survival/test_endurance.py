"""Memory, handles and threads stay flat. ``pytest -m long -s`` runs the long forms."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clbridge as cb
from tests.support.leaks import MEGABYTE, check_flat, resident
from tests.support.memory import buffer_of, tensor_of
from tests.support.models import model

pytestmark = [pytest.mark.unguarded, pytest.mark.costly]

# Each of the 16x16 pixels is a box, whose corners and scores are its channels. The last output's
# shape depends on the data.
DETECTOR = model("""(float[1, 3, 16, 16] x) => (float[1, 6, 128] head, int64[4, K] bright)
    <int64[3] shape = {1, 6, 128}, float level = {99}> {
    head = Reshape(x, shape)  above = Greater(x, level)  bright = NonZero(above) }""")
SPEC = cb.PreprocessSpec(16, 16, scale=1)
FORMAT = cb.FrameFormat("nv12", 64, 48, matrix="bt709", range="full")


def forms(short, long):
    return [short, pytest.param(long, marks=pytest.mark.long)]


def grey(queue, level):
    return buffer_of(queue, np.repeat(np.uint8([level, 128]), [64 * 48, 64 * 24]))


@pytest.mark.sweep
@pytest.mark.parametrize("count", forms(1_500, 100_000))
@pytest.mark.parametrize(("way", "route"), [("run", "mapped"), ("stream", "staged")])
def test_many_frames(queue, way, route, count):
    session = cb.Session(queue, DETECTOR, provider="cpu", route=route)
    preprocess, buffers = cb.Preprocessor(queue, SPEC), [grey(queue, n) for n in (50, 150, 250)]

    def work(frames):
        source = (preprocess(buffers[i % 3], FORMAT) for i in range(frames))
        results = session.stream(source) if way == "stream" else map(session.run, source)
        for i, outputs in enumerate(results):
            found = cb.detect(outputs["head"], "yolov8", limit=4, geometry=SPEC.geometry(FORMAT))
            assert round(found.scores[0, 0].get().item()) == 50 + i % 3 * 100
            assert outputs["bright"].shape == (4, 768 * bool(i % 3))

    check_flat(queue, work, count)


@pytest.mark.sweep
@pytest.mark.parametrize("count", forms(100, 1_000))
def test_many_sessions(queue, count):
    """With the collector off: pinned memory and threads must go as their session does."""
    graph = model("(float[262144] x) => (float[262144] y) { y = Neg(x) }").SerializeToString()
    x, peaks = buffer_of(queue, np.ones(262144, "f")), []

    def work(sessions):
        gc.disable()
        try:
            for i in range(sessions):
                session = cb.Session(queue, graph, provider="cpu", route="staged")
                outputs = next(session.stream([x] * 3)) if i % 2 else session.run(x)
                assert outputs["y"][-1].get() == -1
            peaks.append(resident())
        finally:
            gc.enable()

    check_flat(queue, work, count)
    assert max(peaks) - resident() < 32 * MEGABYTE


@pytest.mark.parametrize("count", forms(40, 5_000))
def test_eight_threads_on_one_session_and_one_preprocessor(either_queue, count):
    queue, start = either_queue, threading.Barrier(8)
    session, preprocess = cb.Session(queue, DETECTOR, provider="cpu"), cb.Preprocessor(queue, SPEC)

    def work(level):
        source, x = grey(queue, level), preprocess(grey(queue, 0), FORMAT)
        start.wait()
        frames = (preprocess(source, FORMAT, out=x) for _ in range(count))
        results = session.stream(frames) if level % 60 else map(session.run, frames)
        return {
            (round(cb.detect(r["head"], "yolov8").scores[0, 0].get().item()), r["bright"].size > 0)
            for r in results
        }

    levels = range(30, 241, 30)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, levels)) == [{(level, level > 99)} for level in levels]


def test_threads_read_and_wait_on_one_queue(either_queue):
    """Intel's CPU runtime crashes within seconds here, unless reads and markers take turns."""
    interval = sys.getswitchinterval()

    def work(number):
        x = tensor_of(either_queue, np.float32([number]))
        if number % 2:
            return {x.get().item() for _ in range(4_000)}
        return {x.__dlpack__() and number for _ in range(4_000)}

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [{number} for number in range(8)]
    finally:
        sys.setswitchinterval(interval)
