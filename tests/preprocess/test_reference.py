"""Seeded frames, with poisoned padding, against the float64 reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.plans import programs
from tests.support import cases, frames, reference
from tests.support.memory import buffer_of, contents, tensor_of

pytestmark = pytest.mark.costly

# Every kind of output is compiled with some format, and every format with some output.
OUTPUTS = {
    "gray": {"channels": "gray", "dtype": "uint8"},
    "gray16": {"layout": "nhwc"},
    "bgr": {"layout": "nhwc", "dtype": "float16"},
    "rgba": {"channels": "bgr"},
    "bgra": {"layout": "nhwc", "dtype": "uint8", "channels": "bgr"},
    "gbrp": {"channels": "gray"},
    "nv21": {"dtype": "int8", "zero_point": -128},
    "i420": {"dtype": "float16", "channels": "bgr"},
    "uyvy": {"channels": "gray", "layout": "nhwc"},
}


def check(queue, kernels, spec, fmt, block, rgb):
    expected = reference.levels(rgb, spec, fmt, clamp=not frames.is_float(fmt.name))
    size = expected.size * np.dtype(spec.dtype).itemsize
    buffer = buffer_of(queue, np.full(size + 128, 255, np.uint8))
    shape = expected.shape if spec.layout == "nhwc" else np.roll(expected.shape, 1)
    out = cb.wrap(queue, buffer, (1, *shape), spec.dtype, offset=64)
    cb.Preprocessor(queue, spec, kernels=kernels)(buffer_of(queue, block), fmt, out=out)
    assert_allclose(
        reference.as_levels(out.get()[0], spec), expected, atol=cases.tolerance(spec), rtol=0
    )
    assert (np.delete(contents(queue, buffer), np.s_[64:-64]) == 255).all()


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.kernels if name in frames.NAMES else pytest.mark.long)
        for name in frames.ALL_NAMES
    ],
)
def test_every_format(queue, kernels, name):
    # Nearly every example compiles a program, so the commonest formats get the most.
    @settings(max_examples=settings().max_examples if name in ("rgb", "nv12") else 10)
    @given(cases.pitched_frames(name), cases.specs(**OUTPUTS.get(name, {})))
    def examples(frame, spec):
        check(queue, kernels, spec, *frame)

    examples()


@pytest.mark.sweep(sample=2)
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["grayf32", "rgb48le", "rgba64le", "rgbaf16", "yuv422p10le"])
def test_wide_samples_on_each_path(queue, kernels, name):
    """A CPU reads far columns one by one, near ones in windows, and wide filters as lines."""
    parts, fmt = frames.random_components(name, 141, 9), frames.format_of(name, 141, 9)
    parts = [part * 3 - 1 for part in parts] if frames.is_float(name) else parts
    block, rgb = frames.tight(name, parts), frames.decoded(name, parts, fmt.matrix, fmt.range)
    for width, interpolation in ((11, "linear"), (130, "nearest"), (19, "area")):
        spec = cb.PreprocessSpec(width, 4, interpolation=interpolation)
        check(queue, kernels, spec, fmt, block, rgb)


@pytest.mark.sweep(sample=6)
@pytest.mark.parametrize("name", ["rgb", "nv12"])
@pytest.mark.parametrize(("interpolation", "antialias"), cases.FILTERS)
@pytest.mark.parametrize(
    ("frame", "tensor"),
    [((2999, 41), (130, 9)), ((1600, 18), (640, 7)), ((33, 9), (700, 40)), ((3000, 7), (3, 2))],
)
def test_long_rows(queue, kernels, name, interpolation, antialias, frame, tensor):
    parts = frames.random_components(name, *frame)
    fmt = frames.format_of(name, *frame, orientation=2 if antialias else 1)
    spec = cb.PreprocessSpec(
        *tensor, interpolation=interpolation, antialias=antialias, mean=(0.4, 0.5, 0.6)
    )
    check(
        queue,
        kernels,
        spec,
        fmt,
        frames.tight(name, parts),
        frames.decoded(name, parts, fmt.matrix, fmt.range),
    )


@pytest.mark.cpu_shape
def test_the_shapes_really_are_different_kernels(queue, monkeypatch):
    built, real = [], programs.program

    def program(info, file, macros):
        built.append((file.removeprefix("preprocess/"), macros["LANES"]))
        return real(info, file, macros)

    monkeypatch.setattr(programs, "program", program)
    source = tensor_of(queue, np.zeros((200, 200, 3), np.uint8))
    for kernels in ("cpu", "gpu"):
        for antialias in (False, True):
            spec = cb.PreprocessSpec(32, 32, antialias=antialias)
            cb.Preprocessor(queue, spec, kernels=kernels)(source, cb.FrameFormat("rgb", 200, 200))
    assert built == [
        ("resample.cl", 16),
        ("separable.cl", 16),
        ("resample.cl", 1),
        ("resample.cl", 1),
    ]
