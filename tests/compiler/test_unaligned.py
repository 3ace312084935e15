"""The GPU variant loads 16 bytes at a time where it can, and stays right where it cannot."""

import numpy as np
import pyopencl as cl
import pytest

import clbridge as cb
from tests.support import machine, planning
from tests.support.alignment import view_of
from tests.support.graphs import Graph, assert_agree
from tests.support.memory import contents

pytestmark = [pytest.mark.kernels, pytest.mark.sweep(sample=3)]

NHWC, NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def _window(g, op_type, x, *weights, **attributes):
    y = g.node(op_type, g.node("Transpose", x, perm=NCHW), *weights, **attributes)
    return g.node("Transpose", y, perm=NHWC)


#: Each reads and writes [1, 3, 5, channels], with the channels last in memory.
LAYERS = {
    "elementwise": lambda g, x, w, n: g.node("Add", g.node("Relu", x), w(n)),
    "convolution": lambda g, x, w, n: _window(g, "Conv", x, w(n, n, 2, 2), w(n), pads=[1, 0, 0, 1]),
    "product": lambda g, x, w, n: g.node("MatMul", x, w(n, n)),
    "few rows": lambda g, x, w, n: g.node(
        "MatMul", g.node("Gather", x, g.weight(1), axis=1), w(n, n)
    ),
    "depthwise": lambda g, x, w, n: _window(g, "Conv", x, w(n, 1, 3, 3), group=n, pads=[1] * 4),
    "pool": lambda g, x, w, n: _window(g, "MaxPool", x, kernel_shape=[2, 2]),
    "global pool": lambda g, x, w, n: _window(g, "GlobalAveragePool", x),
    "norm": lambda g, x, w, n: g.node("LayerNormalization", x, w(n), w(n)),
    "softmax": lambda g, x, w, n: g.node("Softmax", x),
    "sum of squares": lambda g, x, w, n: g.node("ReduceSumSquare", x, g.weight([3])),
}
#: The channels, the offset in values, and the gap beyond an aligned pitch.
PLACES = {"aligned": (16, 0, 0), "ragged": (19, 0, 0), "offset": (16, 1, 0), "pitch": (16, 0, 3)}


def cases():
    """A slow driver runs each layer in one of the ways. Every way comes several times."""
    for i, layer in enumerate(LAYERS):
        ways = [(place, dtype) for place in PLACES for dtype in ("f4", "f2")]
        for j, way in enumerate(ways):
            sampled = (i * 3 - j) % (8 if machine.BRIEF else 4) == 0
            yield pytest.param(layer, *way, marks=[] if sampled else pytest.mark.long)


def build(layer, channels, dtype, before=lambda g, x: x):
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(noise.standard_normal((1, 3, 5, channels)).astype(dtype))
    y = LAYERS[layer](
        g, before(g, x), lambda *s: g.weight(noise.standard_normal(s), dtype), channels
    )
    return g, x, y


@pytest.mark.parametrize(("layer", "place", "dtype"), list(cases()))
def test_the_callers_views(queue, poisoned_arena, layer, place, dtype):
    channels, offset, gap = PLACES[place]
    g, x, y = build(layer, channels, dtype)
    expected = g.expected([y])
    out = view_of(queue, np.zeros_like(expected[y]), offset, gap)
    session = cb.Session(queue, g.model({y: out.dtype}), provider=("opencl", {"kernels": "gpu"}))
    found = session.run(view_of(queue, g.feeds[x], offset, gap), out=out)
    assert_agree(found, expected, 1e-5 if dtype == "f4" else 2e-3)
    assert np.isfinite(contents(queue, out.base_data, dtype)).sum() == out.size


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("layer", ["convolution", "few rows", "depthwise"])
def test_padded_channels(queue, poisoned_arena, layer, dtype):
    """The padding is NaN here, and must reach no output."""
    g, _, y = build(layer, 22, dtype, before=lambda g, x: g.node("Neg", x))
    first, second = planning.compiled(g.model({y: np.dtype(dtype)}), g.feeds).layers
    assert 24 in first.out.strides and 24 in second.x.strides
    g.check(queue, "gpu", [y], 1e-5 if dtype == "f4" else 2e-3)


def test_host_memory_that_starts_anywhere(queue):
    """Its offset is 0, and only the host pointer says that it is not aligned."""
    g, x, y = build("product", 16, "f")
    session = cb.Session(
        queue, g.model({y: np.dtype("f")}), provider=("opencl", {"kernels": "gpu"})
    )
    block = np.zeros(g.feeds[x].size + 8, "f")
    for start in range(4):
        part = block[start : start + g.feeds[x].size]
        part[:] = g.feeds[x].ravel()
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        assert_agree(
            session.run(cl.Buffer(queue.context, flags, hostbuf=part)), g.expected([y]), 1e-5
        )
