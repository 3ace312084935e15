"""What ONNX Runtime's optimisers write: their operators one by one, and whole models."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import clbridge as cb
from tests.compiler.test_models import MODELS, SMALL, check, tokens
from tests.support import machine
from tests.support.graphs import RandomGraph

pytestmark = [pytest.mark.costly, pytest.mark.skipif(machine.SIMULATED, reason="too slow")]


class Case(RandomGraph):
    """Each of ``OPERATORS`` adds one node. It returns its outputs, or those and plain ONNX's."""

    def fused(self, op_type, *inputs, **attributes):
        return self.node(f"com.microsoft.{op_type}", *inputs, **attributes)

    def vector(self, n, optional=False):
        return self.pick(*[""] * optional, self.weight(self.normal(n)))

    def conv(self):
        activation, parameters = self.pick(
            ("Relu", []), ("Sigmoid", []), ("Tanh", []), ("LeakyRelu", [0.3]),
            ("Clip", [-0.5, 1.5]), ("HardSigmoid", [0.3, 0.4]),
        )  # fmt: skip
        groups = self.pick(1, 16)
        x, w = self.normal(2, 16, 7, 9), self.normal(32, 16 // groups, 3, 3) / 8
        inputs = self.input(x), self.weight(w), self.vector(32)
        residual = [self.input(self.normal(2, 32, 7, 9))] * self.pick(0, 1)
        own = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
        return [self.fused("FusedConv", *inputs, *residual, group=groups, pads=[1] * 4, **own)]

    def gemm(self):
        activation = self.pick(
            {"activation": "Relu"},
            {"activation": "LeakyRelu", "activation_alpha": 0.3},
            {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
            {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 0.7},
        )
        inputs = self.input(self.normal(24, 24)), self.either(self.normal(24, 24) / 4)
        flags = {"transA": self.pick(0, 1), "transB": self.pick(0, 1), "alpha": 0.5, "beta": 2.0}
        return [self.fused("FusedGemm", *inputs, self.vector(24), **flags, **activation)]

    def matmul(self):
        flags = {f"trans{kind}{side}": self.pick(0, 1) for kind in ("", "Batch") for side in "AB"}

        def stored(x, side):
            x = x.swapaxes(-1, -2) if flags[f"trans{side}"] else x
            return np.ascontiguousarray(np.moveaxis(x, -2, 0) if flags[f"transBatch{side}"] else x)

        a, b = stored(self.normal(2, 3, 5, 17), "A"), stored(self.normal(2, 3, 17, 9), "B")
        return [self.fused("FusedMatMul", self.input(a), self.either(b), alpha=0.25, **flags)]

    def gelu(self):
        x, bias = self.input(3 * self.normal(2, 5, 37)), self.vector(37)
        return [
            self.fused("Gelu", x),
            self.fused("BiasGelu", x, bias),
            self.fused("FastGelu", x, *[bias] * self.pick(0, 1)),
            self.fused("QuickGelu", x, **self.pick({}, {"alpha": 1.0})),
        ]

    def mask(self, batch, queries, keys, starts):
        ends = self.noise.integers(2, keys + 1, batch)
        rows = np.arange(keys) < ends[:, None]
        each = self.noise.random((batch, queries, keys)) < 0.7
        each[..., 0] = True
        masks = [ends, rows, each, *[np.concatenate([ends, ends // 2 - 1])] * starts]
        return self.pick("", *(self.input(mask.astype("i4")) for mask in masks))

    def attributes(self):
        return self.pick({}, {"scale": 0.1}, {"mask_filter_value": -3.0}, {"unidirectional": 1})

    def attention(self):
        n, widths = self.pick(1, 9, 70), self.pick([48, 48, 48], [24, 24, 48])
        x, w = self.input(self.normal(2, n, 40)), self.weight(self.normal(40, sum(widths)) / 6)
        mask = self.mask(2, n, n, starts=True) if n > 1 else ""
        bias = self.pick("", self.input(self.normal(self.pick(1, 2), 3, n, n)))
        own = {"num_heads": 3, "qkv_hidden_sizes": widths} | self.attributes()
        return [self.fused("Attention", x, w, self.vector(sum(widths)), mask, "", bias, **own)]

    def multi_head(self):
        attributes, by_head = self.attributes(), self.pick(0, 0, 1)
        queries = self.pick(1, 9, 70)
        keys = queries + (queries == 1) if "unidirectional" in attributes else self.pick(5, 33)
        q = self.input(self.normal(2, queries, 48))
        k, v = (
            self.input(self.normal(*(2, 3, keys, 16) if by_head else (2, keys, 48))) for _ in "kv"
        )
        bias, mask = self.vector(144, optional=True), self.mask(2, queries, keys, starts=False)
        scores = self.pick("", self.input(self.normal(1, 3, queries, keys)))
        inputs = q, k, v, bias, mask, scores
        return [self.fused("MultiHeadAttention", *inputs, num_heads=3, **attributes)]

    def skip_norm(self):
        x, skip = self.normal(2, 5, 40), self.normal(*self.pick((2, 5), (1, 5), (5,)), 40)
        inputs = self.input(x), self.input(skip), self.vector(40)
        bias, found = self.vector(40, optional=True), []
        for kind, rest in (("", [self.vector(40, optional=True), bias]), ("Simplified", [bias])):
            op_type = f"Skip{kind}LayerNormalization"
            y, _, _, total = self.fused(op_type, *inputs, *rest, outputs=4, epsilon=0.01)
            self.nodes[-1].output[1:3] = "", ""
            found += y, total
        return found

    def embed_norm(self):
        def ids(n, batch=2):
            return self.input(self.noise.integers(0, n, (batch, 7), "i4"))

        words, positions, segments = (self.weight(self.normal(n, 40)) for n in (50, 9, 2))
        kinds, segments = self.pick((ids(2), segments), ("", ""))
        mask = self.pick("", self.input((np.arange(7) < [[7], [3]]).astype("i4")))
        inputs = ids(50), kinds, words, positions, segments, self.vector(40), self.vector(40), mask
        places = self.pick("", ids(9), ids(9, 1))
        return self.fused("EmbedLayerNormalization", *inputs, places, outputs=3, epsilon=0.01)

    def quantised(self):
        def levels(*shape):
            return self.noise.integers(0, 128, shape, "u1")

        per_column = self.pick((), (24,))
        b, bias = self.either(levels(40, 24)), self.vector(24, optional=True)
        scale = self.weight(self.noise.uniform(0.01, 0.02, per_column), "f")
        zero = self.pick("", self.weight(levels(*per_column)))
        a, a_scale, a_zero = self.input(levels(2, 5, 40)), self.input(np.float32(0.1)), levels()
        integers = a, b, a_scale, scale, self.input(a_zero), zero, bias
        x = self.input(self.normal(2, 5, 40))
        w, biases = self.weight(levels(40, 72)), self.vector(72)
        scales = self.weight(0.01, "f"), self.weight(0.002, "f")
        zeros = self.weight(64, "u1"), self.weight(60, "u1")
        tables = [self.weight(levels(*shape)) for shape in ((50, 8), (9, 8), (2, 8), (8,), (8,))]
        ids = [self.input(self.noise.integers(0, n, (2, 7), "i4")) for n in (50, 2)]
        embedding = *ids, *tables, "", *[scales[0]] * 5, *[zeros[0]] * 5
        return [
            self.fused("QEmbedLayerNormalization", *embedding, outputs=2)[0],
            self.fused("MatMulIntegerToFloat", *integers),
            self.fused("DynamicQuantizeMatMul", x, b, scale, zero, bias),
            self.fused("QAttention", a, w, biases, *scales, "", *zeros, num_heads=2),
        ]

    # ONNX Runtime has these only for GPUs, so each is compared with the nodes that it stands for.

    def group_norm(self):
        last, silu = self.several(2, 0, 1)
        x, skip = self.normal(2, 24, 5, 7), self.normal(2, 24, *self.pick((5, 7), (1, 1)))
        scale, shift, bias = (self.vector(24) for _ in range(3))
        x, skip = self.input(x), self.input(skip)

        def inward(t):
            return self.node("Transpose", t, perm=[0, 2, 3, 1]) if last else t

        def plain(t):
            y = self.node("GroupNormalization", t, scale, shift, num_groups=4, epsilon=0.01)
            return inward(self.node("Mul", y, self.node("Sigmoid", y)) if silu else y)

        own = {"groups": 4, "epsilon": 0.01, "activation": silu, "channels_last": last}
        column = self.node("Reshape", bias, self.weight([24, 1, 1]))
        total = self.node("Sum", x, skip, column)
        both = self.fused(
            "SkipGroupNorm", inward(x), scale, shift, inward(skip), bias, outputs=2, **own
        )
        ours = [self.fused("GroupNorm", inward(x), scale, shift, **own), *both]
        return ours, [plain(x), plain(total), inward(total)]

    def diffusion(self):
        x, w, bias = (
            self.input(self.normal(2, 5, 24)),
            self.weight(self.normal(24, 24)),
            self.vector(24),
        )
        a, b = self.node("Split", self.node("Add", x, bias), axis=2, num_outputs=2, outputs=2)
        product = self.node("Add", self.node("MatMul", x, w), bias)
        picture, filters = self.normal(1, 6, 7, 5), self.normal(24, 3, 3, 5)
        planar = (np.ascontiguousarray(np.moveaxis(t, -1, 1)) for t in (picture, filters))
        conv = self.node("Conv", *map(self.input, planar), bias)
        return [
            self.fused("BiasSplitGelu", x, bias),
            self.fused("GemmFastGelu", x, w, bias),
            self.fused("BiasAdd", x, bias, x),
            self.fused("NhwcConv", self.input(picture), self.weight(filters), bias),
        ], [
            self.node("Mul", a, self.node("Gelu", b)),
            self.node("Gelu", product, approximate="tanh"),
            self.node("Sum", x, bias, x),
            self.node("Transpose", conv, perm=[0, 2, 3, 1]),
        ]

    def packed_heads(self):
        packed = self.normal(2, 9, 3, 3, 16)
        q, k, v = (self.input(packed[:, :, :, n].reshape(2, 9, 48)) for n in range(3))
        plain = self.fused("MultiHeadAttention", q, k, v, num_heads=3)
        pairs = self.input(np.ascontiguousarray(packed[:, :, :, 1:]))
        ours = ([self.input(packed)], [q, pairs])
        return [self.fused("MultiHeadAttention", *x, num_heads=3) for x in ours], [plain, plain]


OPERATORS = (
    "conv", "gemm", "matmul", "gelu", "attention", "multi_head", "skip_norm", "embed_norm",
    "quantised", "group_norm", "diffusion", "packed_heads",
)  # fmt: skip


def check_operator(queue, kernels, operator, seed, precision="float32"):
    case = Case(seed)
    outputs, expected = getattr(case, operator)(), None
    if isinstance(outputs, tuple):
        (outputs, theirs), nodes = outputs, case.nodes
        case.nodes = [node for node in nodes if not set(node.output) & set(outputs)]
        found = case.expected(list(dict.fromkeys(theirs)))
        expected, case.nodes = {a: found[b] for a, b in zip(outputs, theirs, strict=True)}, nodes
    tolerance = 1e-4 if precision == "float32" else 5e-3
    case.check(queue, kernels, outputs, tolerance, expected, precision=precision)


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("operator", OPERATORS)
def test_some(queue, kernels, poisoned_arena, operator):
    check_operator(queue, kernels, operator, 0)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("operator", ["conv", "matmul", "attention", "multi_head"])
def test_some_in_half(queue, poisoned_arena, operator):
    check_operator(queue, "gpu", operator, 1, "float16")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 18))
@pytest.mark.parametrize("operator", OPERATORS)
def test_many(queue, poisoned_arena, operator, seed):
    kernels = machine.KERNEL_SHAPES[seed % len(machine.KERNEL_SHAPES)]
    check_operator(queue, kernels, operator, seed, "float16" if seed % 4 > 1 else "float32")


def test_a_cache_is_left_to_onnx_runtime(queue):
    case = Case(0)
    x, past = case.input(case.normal(1, 2, 8)), case.input(case.normal(2, 1, 2, 3, 4))
    weights = case.weight(case.normal(8, 24)), case.vector(24)
    outputs = case.fused("Attention", x, *weights, "", past, num_heads=2, outputs=2)
    with pytest.raises(cb.BridgeError, match="it has a cache of past keys and values"):
        case.check(queue, "cpu", outputs)


def test_a_negative_token_is_reported(queue):
    case = Case(0)
    ids, table = case.input(np.int32([[1, -1]])), case.weight(case.normal(4, 8))
    y = case.fused(
        "EmbedLayerNormalization", ids, "", table, table, "", case.vector(8), case.vector(8)
    )
    with pytest.raises(cb.BridgeError, match="was given an id outside 0 to 3"):
        case.check(queue, "cpu", [y], expected={y: np.zeros((1, 2, 8), "f")})


def saved_at_the_extended_level(source, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    return path


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(
            name, kernels, marks=[pytest.mark.long] * (kernels == "gpu" or name not in SMALL)
        )
        for kernels in ("cpu", "gpu")
        for name in MODELS
    ],
)
def test_a_model_saved_at_the_extended_level(queue, data, tmp_path, name, kernels):
    path = saved_at_the_extended_level(data / "models" / f"{name}.onnx", tmp_path / "m.onnx")
    check(queue, path, MODELS[name](data), 1e-2 if "fp16" in name else 1e-4, kernels=kernels)


@pytest.mark.sweep
@pytest.mark.network
@pytest.mark.parametrize(
    ("kernels", "half"),
    [
        ("cpu", False),
        *(
            pytest.param(*x, marks=pytest.mark.long)
            for x in (("gpu", False), ("cpu", True), ("gpu", True))
        ),
    ],
)
def test_minilm_after_the_transformer_optimiser(queue, tmp_path, kernels, half):
    machine.module("torch")
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(machine.minilm(), "bert", num_heads=12, hidden_size=384)
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(path := str(tmp_path / "minilm.onnx"))
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert operators >= {"Attention", "SkipLayerNormalization", "EmbedLayerNormalization"}
    check(queue, path, tokens(2, 21), 1e-2 if half else 1e-4, kernels=kernels)


def test_causal_attention_with_more_keys_than_queries_is_declined(queue):
    """ONNX Runtime's CPU provider lets the last query see every key, which no other query does."""
    g = Case(0)
    q, k = g.input(g.normal(1, 3, 8)), g.input(g.normal(1, 5, 8))
    y = g.fused("MultiHeadAttention", q, k, k, num_heads=2, unidirectional=1)
    with pytest.raises(cb.BridgeError, match="more keys than queries"):
        cb.Session(queue, g.model({y: np.dtype("f")}), provider="opencl", cpu_fallback=False)
