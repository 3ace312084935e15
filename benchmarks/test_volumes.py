"""``normalize`` and ``Tiler`` on volumes, against doing the same on the host."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.cli.report import duration
from tests.support.graphs import Graph
from tests.support.memory import tensor_of

#: The dtype, the shape, the percentiles and the axes.
NORMALISED = {
    "256x256x256 uint16": ("u2", (256,) * 3, (1, 99.8), None),
    "256x256x256 uint8": ("u1", (256,) * 3, (1, 99.8), None),
    "256x256x256 float32": ("f4", (256,) * 3, (1, 99.8), None),
    "256x256x256 uint16, by the mean": ("u2", (256,) * 3, None, None),
    "100x512x512 uint16, each slice": ("u2", (100, 512, 512), (1, 99.8), (1, 2)),
    "100x256x256 uint16, each pixel": ("u2", (100, 256, 256), (1, 99.8), 0),
    "2048x2048x3 uint16, each channel": ("u2", (2048, 2048, 3), (1, 99.8), (0, 1)),
    "128x128 uint16": ("u2", (128, 128), (1, 99.8), None),
}


def stack(shape, dtype):
    """A dim, noisy background with a tail of bright values, as a microscope gives."""
    values = 100 + np.random.default_rng(0).gamma(0.5, 400, shape)
    return (values / 32 if dtype == "u1" else values).astype(dtype)


@pytest.mark.parametrize("name", NORMALISED)
def test_normalize(queue, compare, row, name):
    dtype, shape, percentiles, axes = NORMALISED[name]
    host, over = stack(shape, dtype), {"axis": axes, "keepdims": True}
    x = tensor_of(queue, host)

    def numpy():
        """It may assume that there is no NaN, and works in float32 and in place."""
        if percentiles:
            low, high = np.float32(np.percentile(host, percentiles, **over))
            span = high - low
        else:
            low, span = np.float32([host.mean(**over), host.std(**over)])
        y = np.subtract(host, low, dtype="f")
        y /= span
        return y

    assert_allclose(cb.normalize(x, percentiles, axes=axes).get(), numpy(), 1e-5, 1e-5)
    rivals = {"clbridge": lambda: cb.normalize(x, percentiles, axes=axes).finish(), "NumPy": numpy}
    times = compare(rivals, "clbridge")
    cells = {who: duration(seconds) for who, seconds in times.items()}
    ratio = f"{times['NumPy'] / times['clbridge']:.1f}"
    row("normalize, into new memory", {"input": name, **cells, "speed-up": ratio})


def unet(width=8):
    """A 3-D U-Net of two levels, with random weights."""
    g, random = Graph(), np.random.default_rng(0)

    def weight(*shape):
        return g.weight(random.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5))

    def block(x, inputs, outputs):
        for channels in inputs, outputs:
            x = g.node("Relu", g.node("Conv", x, weight(outputs, channels, 3, 3, 3), pads=[1] * 6))
        return x

    top = block(g.input(np.zeros((1, 1, 32, 64, 64), "f")), 1, width)
    low = block(g.node("MaxPool", top, kernel_shape=[2] * 3, strides=[2] * 3), width, 2 * width)
    up = g.node("ConvTranspose", low, weight(2 * width, width, 2, 2, 2), strides=[2] * 3)
    y = block(g.node("Concat", top, up, axis=1), 2 * width, width)
    return g.model({g.node("Conv", y, weight(2, width, 1, 1, 1)): np.dtype("f")})


def spans(length, tile, overlap):
    """Each tile's part of an axis, the part that it fills, and where that is in the tile."""
    starts = [*range(0, length - tile, tile - 2 * overlap), length - tile]
    seams = [0, *((a + b + tile) // 2 for a, b in itertools.pairwise(starts)), length]
    return [
        (slice(start, start + tile), slice(a, b), slice(a - start, b - start))
        for start, (a, b) in zip(starts, itertools.pairwise(seams), strict=True)
    ]


@pytest.mark.parametrize("provider", ["opencl", "cpu"])
def test_a_unet_in_tiles(queue, compare, row, provider):
    network, tile, overlap = unet(), (32, 64, 64), (4, 8, 8)
    tiler = cb.Tiler(cb.Session(queue, network, provider=provider), tile=tile, overlap=overlap)
    plain = ort.InferenceSession(network.SerializeToString(), providers=["CPUExecutionProvider"])
    x = tensor_of(queue, stack((1, 1, 56, 160, 160), "u2"))

    def on_the_host():
        host = x.get().astype("f")
        y = np.empty((1, 2, *host.shape[2:]), "f")
        for along in itertools.product(*map(spans, host.shape[2:], tile, overlap)):
            cut, filled, kept = zip(*along, strict=True)
            y[..., *filled] = plain.run(None, {"x0": host[..., *cut].copy()})[0][..., *kept]
        return tensor_of(queue, y)

    expected = on_the_host().get()
    assert_allclose(tiler(x).get(), expected, 0, 1e-4 * np.abs(expected).max())
    rivals = {"Tiler": lambda: tiler(x).finish(), "read back, and ONNX Runtime": on_the_host}
    times = compare(rivals, "Tiler", longer=3, spinning=True)
    cells = {who: duration(seconds) for who, seconds in times.items()}
    ratio = f"{times['read back, and ONNX Runtime'] / times['Tiler']:.2f}"
    row("A 3-D U-Net over 56x160x160 uint16", {"provider": provider, **cells, "speed-up": ratio})
