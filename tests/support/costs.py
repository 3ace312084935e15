"""Small models that a careless compiler makes expensive. Each gives a model and its inputs."""

import numpy as np
import onnx

from tests.support.graphs import RandomGraph


def _finished(g, y, dtype="f", free=None):
    model = g.model({y: np.dtype(dtype)})
    if free is not None:
        model.graph.input[0].type.tensor_type.shape.dim[free].dim_param = "N"
    return model, g.feeds


def lstm(steps, size=32):
    g = RandomGraph(0)
    weights = [g.weight(g.normal(1, 4 * size, n) / 8) for n in (16, size)]
    y = g.node("LSTM", g.input(g.normal(steps, 1, 16)), *weights, hidden_size=size)
    return _finished(g, y, free=0)


def dilated_transpose(dilation):
    g = RandomGraph(0)
    x, w = g.input(g.normal(1, 8, 32, 32)), g.weight(g.normal(8, 8, 3, 3))
    return _finished(g, g.node("ConvTranspose", x, w, dilations=[dilation] * 2))


def col2im(block, stride):
    g = RandomGraph(0)
    x = g.input(g.normal(1, 3 * block**2, ((256 - block) // stride + 1) ** 2))
    sizes = g.weight([256, 256]), g.weight([block, block])
    return _finished(g, g.node("Col2Im", x, *sizes, strides=[stride] * 2))


def scatter(updates, bins, dtype="f", reduction="add"):
    """Its values are small integers, so the order of the updates cannot change the result."""
    g = RandomGraph(0)
    x, values = (g.input(g.noise.integers(1, 9, n).astype(dtype)) for n in (bins, updates))
    if reduction == "mul":
        g.feeds[values] = np.sign(g.noise.standard_normal(updates)).astype(dtype)
    index = g.input(g.noise.integers(-bins, bins, updates))
    return _finished(g, g.node("ScatterElements", x, index, values, reduction=reduction), dtype)


def calls(count):
    header = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
    chain = "".join(f"v{n + 1} = own.step(v{n}) " for n in range(count))
    model = onnx.parser.parse_model(f"""{header} g (float[N] v0) => (float[N] v{count}) {{{chain}}}
        <domain: "own", opset_import: ["": 21]> step (x) => (y) {{ t = Neg(x)  y = Abs(t) }}""")
    return model, {"v0": np.float32([1, -2, 3])}


def window(op_type, channels, *, stride=1, taps=3, side=512, after_conv=False):
    """A pool, or a depthwise Conv. After a dense Conv, the channels are last in memory."""
    g = RandomGraph(0)
    x = g.input(g.normal(1, channels, side, side + 3))
    if after_conv:
        x = g.node("Conv", x, g.weight(g.normal(channels, channels, 1, 1)))
    own = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [(taps - 1) // 2] * 4}
    if op_type != "Conv":
        return _finished(g, g.node(op_type, x, **own))
    w = g.weight(g.normal(channels, 1, taps, taps))
    return _finished(g, g.node("Conv", x, w, group=channels, **own))
