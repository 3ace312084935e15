"""A CPU's compiler vectorises loops over integers itself, with code for each width that is left."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.models import model
from tests.support.native import native


@pytest.mark.cpu_shape
@pytest.mark.parametrize(
    ("result", "nodes", "expected"),
    [
        ("uint8[S, S]", "y = EyeLike <dtype = 2> (x)", lambda x: np.eye(len(x))),
        ("uint8[S]", "y = ReduceMax <keepdims = 0> (x, last)", lambda x: x.max(1)),
        ("int64[S]", "y = ArgMin <axis = 1, keepdims = 0> (x)", lambda x: x.argmin(1)),
    ],
    ids=["element-wise", "maximum", "index"],
)
def test_rows_of_every_length(queue, result, nodes, expected):
    source = model(f"(uint8[S, S] x) => ({result} y) <int64[1] last = {{1}}> {{ {nodes} }}")
    session = native(queue, source, provider=("opencl", {"kernels": "cpu"}))
    random = np.random.default_rng(0)
    for length in range(1, 130, 3):
        x = random.integers(0, 256, (length, length), "u1")
        assert_array_equal(session.run(x)["y"].get(), expected(x))
