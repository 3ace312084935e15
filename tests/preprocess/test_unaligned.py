"""The GPU variant loads and stores widely where it can. Any other address must be right too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.preprocess import test_warps
from tests.support import alignment, cases, frames, reference
from tests.support.memory import buffer_of, contents, tensor_of
from tests.support.models import unary

pytestmark = pytest.mark.kernels

WIDTH, HEIGHT = 37, 5
#: A format for each way in which components share their bytes. The outputs take turns.
OUTPUTS = {
    "nv12": {"dtype": "float16"},
    "nv21": {"layout": "nhwc"},
    "i420": {"dtype": "uint8", "layout": "nhwc"},
    "yuy2": {"dtype": "int8", "zero_point": -128},
    "uyvy": {"channels": "gray"},
    "p010": {"dtype": "float16", "layout": "nhwc"},
    "yuv422p10le": {},
    "gray": {"dtype": "uint8", "channels": "gray"},
    "gbrp": {"channels": "bgr"},
    "rgb": {"dtype": "float16", "channels": "bgr"},
    "bgra": {},
    "rgb48le": {"layout": "nhwc"},
    "rgba64le": {"dtype": "uint8"},
    "rgbaf16": {"dtype": "float16", "layout": "nhwc"},
    "rgbf32": {"dtype": "float16", "channels": "gray"},
    "rgbaf32": {"layout": "nhwc", "channels": "bgr"},
}


def spec_for(name, width, height, **keywords):
    output = OUTPUTS[name]
    pad = 114 if output.get("channels") == "gray" else (10, 114, 250)
    scale = 1 if "int" in output.get("dtype", "") else 1 / 255
    return cb.PreprocessSpec(width, height, pad=pad, **{"scale": scale} | output | keywords)


def placed_frames(name, **keywords):
    """The format, the bytes and the RGB picture of one frame in each placement."""
    parts = frames.random_components(name, WIDTH, HEIGHT)
    rows = [p[::-1] if keywords.get("bottom_up") else p for p in frames.planes(name, parts)]
    for placement in alignment.placements(name):
        fmt, block = alignment.laid_out(name, WIDTH, HEIGHT, rows, placement, **keywords)
        yield fmt, block, frames.decoded(name, parts, fmt.matrix, fmt.range)


def check(queue, spec, **keywords):
    """Every placement of the frame, and then the aligned frame with a tensor that is not."""
    placed, size = list(placed_frames(**keywords)), np.dtype(spec.dtype).itemsize
    preprocess = cb.Preprocessor(queue, spec, kernels="gpu")
    fmt, _, rgb = placed[0]
    expected = reference.levels(rgb, spec, fmt, clamp=not frames.is_float(fmt.name))
    shape = expected.shape if spec.layout == "nhwc" else np.roll(expected.shape, 1)
    uses = [(frame, 16) for frame in placed] + [(placed[0], size), (placed[0], 8)]
    for (fmt, block, _), offset in uses:
        end = offset + expected.size * size
        buffer = buffer_of(queue, np.full(end + 16, alignment.POISON, np.uint8))
        out = cb.wrap(queue, buffer, (1, *shape), spec.dtype, offset=offset)
        preprocess(buffer_of(queue, block), fmt, out=out)
        ours = reference.as_levels(out.get()[0], spec)
        assert_allclose(ours, expected, 0, cases.tolerance(spec), err_msg=f"{fmt}, at {offset}")
        assert (np.delete(contents(queue, buffer), np.s_[offset:end]) == alignment.POISON).all()


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_frame_that_is_not_scaled(queue, name):
    """The padding starts within a run, and the region at columns that are aligned and are not."""
    for align in ("top-left", "center"):
        check(queue, spec_for(name, 48, HEIGHT, fit="letterbox", align=align), name=name)
    for left in (1, 2, 16):
        check(queue, spec_for(name, 16, 3), name=name, roi=(left, 1, 16, 3), bottom_up=left == 16)


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_frame_that_is_scaled(queue, name):
    """Padding lies on either side of the content, or above and below it."""
    for size in ((32, 3), (24, 7)):
        check(queue, spec_for(name, *size, fit="letterbox"), name=name)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("name", ["nv12", "bgra"])
@pytest.mark.parametrize(
    ("width", "interpolation", "orientation"),
    [(8, "linear", 6), (16, "nearest", 7), (40, "linear", 2), (13, "linear", 1), (16, "cubic", 5)],
)
def test_other_widths_filters_and_orientations(queue, name, width, interpolation, orientation):
    spec = spec_for(name, width, 19, fit="letterbox", interpolation=interpolation)
    check(queue, spec, name=name, orientation=orientation)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("name", ["nv12", "yuy2", "bgra", "rgbaf32"])
@pytest.mark.any_system
def test_crops_and_warps(queue, name):
    spec = spec_for(name, *test_warps.SIZE, dtype="float32", scale=1, zero_point=0)
    preprocess = cb.Preprocessor(queue, spec, kernels="gpu")
    box = tensor_of(queue, np.float32([[0, 0, WIDTH, HEIGHT]]))
    matrices = np.float32([[[0.5, 0, 2], [0, 2, 1], [0, 0, 1]]])
    for fmt, block, rgb in placed_frames(name):
        (crop,) = preprocess.crops(buffer_of(queue, block), fmt, box).get()
        expected = reference.levels(rgb, spec, fmt)
        assert_allclose(reference.as_levels(crop, spec), expected, 0, cases.tolerance(spec))
        warped = test_warps.run(queue, "gpu", matrices, spec, fmt, block)
        test_warps.check(warped, matrices, rgb, spec, fmt)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("name", "element", "orientation"),
    [("nv12", "float16", 1), ("rgb", "float", 1), ("bgra", "uint8", 2), ("p010", "float", 6)],
)
def test_tiles(queue, name, element, orientation):
    """The last tile of a row starts at an odd column, and every tile is mirrored on one side."""
    network = unary("Identity", f"{element}[N, 3, 8, 16]")
    session = cb.Session(queue, network, provider=("opencl", {"kernels": "gpu"}))
    spec = cb.PreprocessSpec.from_model(session, scale=1 if element == "uint8" else 1 / 255)
    tiler, results = cb.Tiler(session, spec, overlap=0), []
    for fmt, block, rgb in placed_frames(name, orientation=orientation):
        results.append(tiler(buffer_of(queue, block), fmt).get()[0])
        ours = reference.as_levels(results[-1], spec)
        assert_allclose(ours, reference.UPRIGHT[orientation](rgb), 0, cases.tolerance(spec))
        assert_array_equal(results[-1], results[0])
