"""What exporters and quantisers write, where ONNX's own cases do not reach."""

import io

import numpy as np
import onnx
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.graphs import Graph, assert_agree, unoptimised_run
from tests.support.memory import tensor_of


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def levels(*shape, dtype="u1"):
    """With 7 bits, since ONNX Runtime's products saturate beyond that on some processors."""
    return np.random.default_rng(shape).integers(0, 128, shape).astype(dtype)


def check_node(queue, opset, op_type, x, *constants, **attributes):
    g = Graph(opset)
    names = ["" if value is None else g.weight(value) for value in constants]
    g.check(queue, "cpu", [g.node(op_type, g.input(x), *names, **attributes)])


def check_model(queue, model, *inputs, tolerance=1e-4):
    session = cb.Session(queue, model, provider="opencl", cpu_fallback=False)
    outputs = [output.name for output in model.graph.output]
    for feeds in inputs:
        found = session.run({name: tensor_of(queue, x) for name, x in feeds.items()})
        assert_agree(found, unoptimised_run(model.SerializeToString(), feeds, outputs), tolerance)


@pytest.mark.parametrize("stride", [1, 3], ids=["no output", "one output"])
@pytest.mark.parametrize(
    ("opset", "op_type", "attributes"),
    [
        (11, "MaxPool", {}),
        (11, "AveragePool", {}),
        (11, "AveragePool", {"count_include_pad": 1}),
        (19, "AveragePool", {"count_include_pad": 1}),
    ],
)
def test_a_pool_may_be_longer_than_its_input(queue, opset, op_type, attributes, stride):
    window = {"kernel_shape": [3, 2], "strides": [stride, 2]}
    check_node(queue, opset, op_type, normal(1, 3, 2, 8), **window, **attributes)


def test_same_padding_adds_nothing_to_a_transposed_convolution(queue):
    x, w = normal(1, 3, 4), normal(3, 2, 2)
    check_node(queue, 11, "ConvTranspose", x, w, strides=[5], auto_pad="SAME_UPPER")


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_the_largest_end_also_ends_a_backward_slice(queue, end):
    check_node(queue, 11, "Slice", normal(5), *np.int64([[-1], [end], [0], [-1]]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_to_the_same_shape_changes_nothing(queue, mode):
    scales = np.float32([1, 1, 1.1, 1.1])
    check_node(queue, 11, "Resize", normal(1, 2, 5, 6), np.float32([]), scales, mode=mode)


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("ReduceMean", {"axes": [0]}), ("Hardmax", {"axis": 0})]
)
def test_an_empty_axis(queue, op_type, attributes):
    check_node(queue, 13, op_type, normal(0, 3), **attributes)


def test_old_one_hot_counts_from_the_end(queue):
    check_node(queue, 9, "OneHot", np.int64([1, -1, 7]), np.int64(4), np.float32([0, 1]))


@pytest.mark.parametrize("bounds", [(np.float32(0),), (None, np.float32(0))])
def test_a_clip_bound_that_is_left_out_is_finite(queue, bounds):
    check_node(queue, 11, "Clip", np.float32([np.inf, -np.inf, np.nan, 1]), *bounds)


@pytest.mark.parametrize("attributes", [{}, {"across_channels": 1}, {"normalize_variance": 0}])
def test_mean_variance_normalisation_before_opset_9(queue, attributes):
    check_node(queue, 8, "MeanVarianceNormalization", normal(2, 3, 4, 5), **attributes)


def test_simplified_layer_normalisation(queue):
    g = Graph(14)
    x, scale = g.input(normal(3, 6)), g.weight(normal(6))
    g.check(queue, "cpu", g.node("SimplifiedLayerNormalization", x, scale, outputs=2))


@pytest.mark.parametrize(
    ("lengths", "attributes"), [(3, {}), ([1, 4, 2], {}), (None, {}), (None, {"keepdims": 0})]
)
def test_a_split_into_a_sequence(queue, lengths, attributes):
    g = Graph(13)
    given = [g.weight(lengths, "i8")] if lengths else []
    parts = g.node("SplitToSequence", g.input(normal(2, 7)), *given, axis=-1, **attributes)
    g.check(queue, "cpu", [g.node("SequenceAt", parts, g.weight(n, "i8")) for n in (1, -1, 1)])


def test_a_sequence_with_another_reader_is_left_to_the_cpu(queue):
    g = Graph(13)
    parts = g.node("SplitToSequence", g.input(normal(2, 7)))
    outputs = [g.node("SequenceAt", parts, g.weight(1, "i8")), g.node("SequenceLength", parts)]
    model = g.model(dict(zip(outputs, map(np.dtype, ("f4", "i8")), strict=True)))
    with pytest.warns(RuntimeWarning, match="SplitToSequence"):
        found = cb.Session(queue, model, provider="opencl").run(g.feeds)
    assert_agree(found, g.expected(outputs), 0)


FROM, TO = (np.float32(0.05), np.uint8(60)), (np.float32(0.03), np.uint8(100))
PICTURE, SIGNED = levels(2, 3, 4, 6), levels(2, 3, 4, 6, dtype="i1")
COLUMNS = levels(4, 6, dtype="i1"), np.float32([1, 2, 3, 4]) / 4000, np.zeros(4, "i1")
QUANTISED = [
    ("QLinearAdd", [PICTURE, *FROM, levels(6), *FROM, *TO], {}),
    ("QLinearMul", [*[SIGNED, FROM[0], np.int8(5)] * 2, np.float32(0.5), np.int8(-9)], {}),
    ("QLinearSigmoid", [PICTURE, *FROM, *TO], {}),
    ("QLinearLeakyRelu", [PICTURE, *FROM, *TO], {"alpha": 0.2}),
    ("QLinearSoftmax", [PICTURE, *FROM, np.float32(1 / 256), np.uint8(0)], {"opset": 13}),
    ("QLinearSoftmax", [PICTURE, *FROM, np.float32(1 / 256), np.uint8(0)], {"opset": 11}),
    ("QLinearAveragePool", [PICTURE, *FROM, *TO], {"kernel_shape": [2, 2]}),
    ("QLinearGlobalAveragePool", [PICTURE, *FROM, *TO], {"channels_last": 1}),
    ("QLinearConcat", [*TO, PICTURE, *FROM, PICTURE, *TO], {"axis": -1}),
    ("QLinearWhere", [PICTURE > 60, PICTURE, *FROM, levels(6), *TO, *TO], {}),
    ("QGemm", [levels(3, 6), *FROM, *COLUMNS, np.int32([9, 0, 900, -900]), *TO], {"transB": 1}),
    ("QGemm", [levels(3, 6), *FROM, *COLUMNS], {"transB": 1, "alpha": 0.5}),
    ("QuantizeLinear", [normal(5), np.float32(0.001), np.int16(3)], {}),
    ("DequantizeLinear", [levels(5, dtype="u2"), np.float32(0.001), np.uint16(3)], {}),
    (
        "DynamicQuantizeLSTM",
        [
            normal(3, 2, 4), levels(1, 4, 12), levels(1, 3, 12), normal(1, 24), *[None] * 4,
            *[np.float32([0.005]), np.uint8([64])] * 2,
        ],
        {"hidden_size": 3},
    ),
]  # fmt: skip


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"), QUANTISED, ids=[case[0] for case in QUANTISED]
)
def test_what_onnx_runtimes_quantiser_writes(queue, op_type, inputs, attributes):
    g = Graph(13)
    names = ["" if x is None else g.input(x) if x.ndim > 1 else g.weight(x) for x in inputs]
    y = g.node(f"com.microsoft.{op_type}", *names, **attributes)
    # As floats, a level that is rounded the other way is within the tolerance.
    model = g.model({g.node("Cast", y, to=onnx.TensorProto.FLOAT): np.dtype("f4")})
    check_model(queue, model, g.feeds, tolerance=0.05)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")  # The exporter has many.
@pytest.mark.parametrize("opset", [11, 17])
def test_a_pytorch_model_at_two_sizes(queue, opset):
    torch = machine.module("torch")
    nn = torch.nn

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
            self.up = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)

        def forward(self, x):
            y = nn.functional.pixel_shuffle(self.up(self.down(x)), 2).clone()
            y[..., 1:3] += torch.arange(y.shape[2])[:, None]
            return y

    torch.manual_seed(0)
    file, sizes = io.BytesIO(), [(1, 3, 8, 12), (2, 3, 10, 6)]
    torch.onnx.export(
        Detector().eval(), (torch.zeros(sizes[0]),), file, dynamo=False, opset_version=opset,
        input_names=["x"], dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}},
    )  # fmt: skip
    model = onnx.load_from_string(file.getvalue())
    check_model(queue, model, *({"x": normal(*size)} for size in sizes))
