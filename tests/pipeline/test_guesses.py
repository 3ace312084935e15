"""What a pipeline guesses from values stays open until a frame gives evidence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.support.memory import noise, tensor_of
from tests.support.models import unary

pytestmark = pytest.mark.filterwarnings("error::clbridge.errors.GuessWarning")

FORMAT = cb.FrameFormat("gray", 4, 4)
BLACK, PICTURE = np.zeros((4, 4), "u1"), noise(0, (4, 4))
COPY = unary("Identity", "float[1, 1, 4, 4]")
FLAT = "(float[1, 1, 4, 4] x) => (float[1, 16] y) { y = Flatten(x) }"


def spec_of(**fields):
    return cb.PreprocessSpec(4, 4, channels="gray", **fields)


@pytest.mark.parametrize("logits", [True, False])
def test_a_softmax(load, queue, logits):
    scale = 0.02 if logits else 1 / 255
    pipeline = cb.Pipeline(load(FLAT), spec_of(scale=scale), task="classify", k=99)
    for pixels in (BLACK, BLACK, BLACK, PICTURE, *[PICTURE // 8] * 3):
        scores, indices = pipeline(tensor_of(queue, pixels), FORMAT)
    expected = scale * pixels.ravel()
    expected = np.exp(expected) / np.exp(expected).sum() if logits else expected
    assert_allclose(scores.get(), [np.sort(expected)[::-1]], rtol=1e-5)
    assert indices.get()[0, 0] == expected.argmax()


@pytest.mark.parametrize(("fields", "threshold"), [({}, 0.5), ({"scale": 0.01}, 0)])
def test_a_threshold(load, queue, fields, threshold):
    spec = spec_of(**fields)
    pipeline = cb.Pipeline(load(COPY), spec, task="segment")
    for pixels in (BLACK, BLACK, PICTURE, *[PICTURE // 3] * 3):
        mask = pipeline(tensor_of(queue, pixels), FORMAT)
        assert_array_equal(mask.get(), [spec.scale * pixels > threshold], strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_model_that_gives_the_classes(load, queue, orientation):
    graph = "(float[1, 1, 4, 4] x) => (int64[1, 1, 4, 4] y) { y = Cast<to = 7>(x) }"
    spec = spec_of(scale=2, interpolation="nearest", fit="letterbox")
    pipeline, large = (
        cb.Pipeline(load(graph), spec, "segment"),
        PICTURE[:2].repeat(3, 0).repeat(3, 1),
    )
    fmt, source = cb.FrameFormat("gray", 12, 6, orientation=orientation), tensor_of(queue, large)
    for _ in range(4):
        assert_array_equal(pipeline(source, fmt).get(), [2 * large.astype("i4")], strict=True)


def test_a_head_that_a_black_frame_does_not_tell(load, queue):
    """YOLOX's centres are offsets, of which some are negative."""
    graph = """(float[1, 1, 32, 32] x) => (float[1, 21, 6] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {126}, int64[3] to = {1, 21, 6}> {
        flat = Flatten(x)  part = Slice(flat, zero, end, one)  y = Reshape(part, to) }"""
    spec = cb.PreprocessSpec(32, 32, channels="gray", scale=0.01)
    pipeline, fmt = cb.Pipeline(load(graph), spec, task="detect"), cb.FrameFormat("grayf32", 32, 32)
    found = pipeline(tensor_of(queue, np.zeros((32, 32), "f")), fmt)
    assert found.count.get().tolist() == [0]
    with pytest.raises(ValueError, match="do not tell which head this is"):
        pipeline(tensor_of(queue, noise(0, (32, 32)) / np.float32(255)), fmt)


def test_a_doubtful_range_is_mentioned_once(load, queue):
    pipeline = cb.Pipeline(load(unary("Neg", "float[1, 1, 4, 4]")), spec_of(), task="image")
    pipeline(tensor_of(queue, BLACK), FORMAT)
    with pytest.warns(RuntimeWarning, match=r"output_range=\(-1, 1\)"):
        pipeline(tensor_of(queue, PICTURE), FORMAT)
    pipeline(tensor_of(queue, PICTURE), FORMAT)


def test_logits_that_begin_between_0_and_1(load, queue):
    pipeline = cb.Pipeline(load(FLAT), spec_of(scale=0.02), task="classify", k=16)
    for _ in range(4):
        pipeline(tensor_of(queue, PICTURE // 8), FORMAT)
    with pytest.warns(RuntimeWarning, match="Pass softmax=True") as caught:
        scores, _ = pipeline(tensor_of(queue, PICTURE), FORMAT)
    assert (scores.get().sum(), caught[0].filename) == (pytest.approx(1), __file__)


def test_a_hard_mask_is_settled_in_the_end(load, queue):
    pipeline = cb.Pipeline(load(COPY), spec_of(scale=1), task="segment")
    source = tensor_of(queue, np.uint8(255) * (PICTURE > 99))
    for _ in range(30):
        pipeline(source, FORMAT)
    with cb.measure() as cost:
        mask = pipeline(source, FORMAT)
    assert "get" not in cost.stages and np.array_equal(mask.get(), [PICTURE > 99])


@pytest.mark.parametrize(
    ("graph", "fields", "options"),
    [
        (
            unary("Identity", "uint8[1, 1, 4, 4]"),
            {"dtype": "uint8", "scale": 1},
            {"threshold": 128},
        ),
        (COPY, {"scale": 1.4 / 256, "mean": 0.2}, {}),
    ],
    ids=["of bytes", "that overshoots"],
)
def test_a_matte(load, queue, graph, fields, options):
    pipeline = cb.Pipeline(load(graph), spec_of(**fields), task="segment", **options)
    assert_array_equal(pipeline(tensor_of(queue, PICTURE), FORMAT).get(), [PICTURE > 128])
