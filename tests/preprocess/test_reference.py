"""Seeded frames, with poisoned padding, against the float64 reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clbridge as cb
from tests.support import frames, reference
from tests.support.memory import buffer_of, tensor_of

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("name", ["rgb", "bgr", "nv12"])
@given(st.data(), st.integers(1, 300), st.integers(1, 24), st.integers(1, 70), st.integers(1, 20))
def test_linear(queue, kernels, name, data, width, height, columns, rows):
    parts = frames.random_components(name, width, height, seed=width)
    planes = frames.planes(name, parts)
    pitches = [plane.shape[1] + data.draw(st.integers(0, 9)) for plane in planes]
    offsets = np.cumsum([data.draw(st.integers(0, 9)), pitches[0] * height])[: len(planes)]
    fmt = frames.format_of(name, width, height, pitch=pitches, offsets=offsets)
    spec = cb.PreprocessSpec(
        columns, rows, fit=data.draw(st.sampled_from(["stretch", "letterbox", "crop"]))
    )
    out = tensor_of(queue, np.full((1, 3, rows, columns), np.nan, "f"))
    source = buffer_of(queue, frames.pitched(planes, pitches, offsets))
    cb.Preprocessor(queue, spec, kernels=kernels)(source, fmt, out=out)
    expected = reference.levels(frames.decoded(name, parts, fmt.matrix, fmt.range), spec, fmt)
    assert_allclose(reference.as_levels(out.get()[0], spec), expected, atol=0.002)
