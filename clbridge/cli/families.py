"""The doctor checks a driver with one tiny model per family of the opencl provider's kernels."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.cli import agreement
from clbridge.hardware import providers, runtime

#: Together, these models launch every kernel in kernels/ops. They have few nodes, because each
#: may be another program to build. Their sizes are odd, so that the last vector or tile is partial.
FAMILIES = {
    "elementwise": """(float[3, 5, 37] x, float[5, 1] w) => (float[3, 5, 37] Sigmoid) {
        product = Mul(x, w)  Sigmoid = Sigmoid(product) }""",
    "convolve": """(float[1, 5, 9, 11] x, float[19, 5, 3, 3] w, float[13, 132] a,
        float[132, 21] b, float[3, 132] c)
        => (float[1, 19, 9, 11] Conv, float[13, 21] MatMul, float[3, 21] Gemm) {
        Conv = Conv<pads = [1, 1, 1, 1]>(x, w)  MatMul = MatMul(a, b)  Gemm = Gemm(c, b) }""",
    "window": """(float[1, 19, 9, 11] x, float[19, 1, 3, 3] w)
        => (float[1, 19, 9, 11] Conv, float[1, 19, 4, 5] MaxPool,
        int64[1, 19, 4, 5] MaxPool_indices) {
        Conv = Conv<group = 19, pads = [1, 1, 1, 1]>(x, w)
        MaxPool, MaxPool_indices = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x) }""",
    # A CPU uses other kernels when the weights are constants. Here they are a sine wave.
    "network": """(float[1, 19, 13, 14] x)
        => (float[1, 19, 13, 14] Conv, float[1, 19, 6, 6] MaxPool)
        <float zero = {0}, float count = {3249}, float one = {1}, int64[4] shape = {19, 19, 3, 3}> {
        steps = Range(zero, count, one)  wave = Sin(steps)  w = Reshape(wave, shape)
        Conv = Conv<pads = [1, 1, 1, 1]>(x, w)  hidden = Conv<pads = [1, 1, 1, 1]>(x, w)
        MaxPool = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(hidden) }""",
    # These are large enough for a matrix unit.
    "half": """(float16[1, 24, 9, 11] x, float16[21, 24, 3, 3] w, float16[13, 136] a,
        float16[136, 21] b, float16[21, 19] v)
        => (float16[1, 21, 9, 11] Conv, float16[13, 21] MatMul, float16[13, 19] Attention) {
        Conv = Conv<pads = [1, 1, 1, 1]>(x, w)  MatMul = MatMul(a, b)
        scores = MatMul(a, b)  shares = Softmax(scores)  Attention = MatMul(shares, v) }""",
    "mobile": """(float[1, 3, 13, 14] x) => (float[1, 20, 7, 7] Conv)
        <float zero = {0}, float count = {540}, float one = {1}, int64[4] first = {20, 3, 3, 3},
        int64[4] second = {20, 1, 3, 9}, int64[4] third = {20, 27, 1, 1}, int64[1] start = {0},
        int64[1] three = {3}, int64[1] twenty = {20}, int64[1] channels = {1}> {
        steps = Range(zero, count, one)  wave = Sin(steps)  w = Reshape(wave, first)
        lines = Reshape(wave, second)  taps = Slice(lines, start, three, three)
        rows = Reshape(wave, third)  mixer = Slice(rows, start, twenty, channels)
        hidden = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        blurred = Conv<pads = [1, 1, 1, 1], group = 20>(hidden, taps)
        Conv = Conv(blurred, mixer) }""",
    "attention": """(float[2, 21, 19] q, float[2, 19, 37] k, float[2, 37, 19] v)
        => (float[2, 21, 19] Attention) {
        scores = MatMul(q, k)  shares = Softmax(scores)  Attention = MatMul(shares, v) }""",
    "reduce": """(float[7, 301] x) => (float[7, 1] ReduceMean, float[1, 301] ReduceMax,
        float[7, 301] Softmax, float[7, 301] CumSum)
        <int64 axis = {1}, int64[1] across = {1}, int64[1] down = {0}> {
        ReduceMean = ReduceMean(x, across)  ReduceMax = ReduceMax(x, down)
        Softmax = Softmax(x)  CumSum = CumSum(x, axis) }""",
    "indexing": """(float[23, 19] x, int64[7, 1] rows, float[7, 19] updates)
        => (float[7, 1, 19] Gather, float[23, 19] ScatterND) {
        Gather = Gather(x, rows)  ScatterND = ScatterND(x, rows, updates) }""",
    "rank": """(float[3, 101] x) => (float[3, 5] TopK, int64[3, 5] TopK_indices)
        <int64[1] k = {5}> { TopK, TopK_indices = TopK(x, k) }""",
    "resample": """(float[1, 3, 9, 11] x) => (float[1, 3, 14, 19] Resize)
        <int64[4] sizes = {1, 3, 14, 19}> { Resize = Resize<mode = "linear">(x, , , sizes) }""",
    "grid_sample": """(float[1, 3, 9, 11] x, float[1, 5, 7, 2] grid)
        => (float[1, 3, 5, 7] GridSample) { GridSample = GridSample(x, grid) }""",
    "regions": """(float[1, 3, 9, 37] x) => (float[2, 3, 3, 5] RoiAlign, int64[4, N] NonZero)
        <float[2, 4] boxes = {0, 1, 30.5, 7, 4.5, 2, 9, 8}, int64[2] images = {0, 0}> {
        RoiAlign = RoiAlign<output_height = 3, output_width = 5>(x, boxes, images)
        positive = Relu(x)  NonZero = NonZero(positive) }""",
    "planes": """(float[1, 3, 9, 37] x, float[1, 12, 35] columns)
        => (float[1, 3, 7, 35] AveragePool, float[1, 3, 6, 8] Col2Im)
        <int64[2] size = {6, 8}, int64[2] block = {2, 2}> {
        AveragePool = AveragePool<kernel_shape = [3, 3]>(x)
        Col2Im = Col2Im(columns, size, block) }""",
}


def check(queue: cl.CommandQueue, family: str, settings: Mapping[str, str]) -> str:
    """Run a family's model and return a summary. Raise if it differs from the CPU provider."""
    import onnx.parser

    text = f'<ir_version: 8, opset_import: ["": 18]> {family} {FAMILIES[family]}'
    model = onnx.parser.parse_model(text).SerializeToString()
    plain = runtime.onnxruntime().InferenceSession(model, None, [providers.CPU.runtime_name])
    session = cb.Session(queue, model, provider=("opencl", settings), cpu_fallback=False)
    random, values = np.random.default_rng(0), {}
    for info in plain.get_inputs():
        # All values differ, even in float16, so TopK has no ties and no index is scattered twice.
        order = random.permutation(np.prod(info.shape)).reshape(info.shape).astype(np.int64)
        fractions = (2.2 * order / order.size - 1.1).astype("f2" if "16" in info.type else "f4")
        values[info.name] = order if "int" in info.type else fractions
    outputs = session.run({name: cb.from_dlpack(queue, v) for name, v in values.items()})

    asked = session.provider_options.get("precision", "float32")
    tolerance = agreement.Tolerance("float16" if "float16" in text else asked)
    faults = [
        f"{name} {found.text}."
        for (name, tensor), expected in zip(outputs.items(), plain.run(None, values), strict=True)
        if not (found := agreement.compare(tensor.get(), expected, tolerance)).agrees
    ]
    if faults:
        raise cb.BridgeError("\n".join(faults))
    names = [name for name in outputs if "_" not in name]
    summary = f"{', '.join(names)} {'agree' if names[1:] else 'agrees'} with the CPU provider"
    uses_unit = "matrix_unit" in settings and "float16" in text
    return f"{summary}. {session.provider_reason}" if uses_unit else summary
