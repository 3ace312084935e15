"""Operators with random attributes and sizes that ONNX's own cases lack, against ONNX Runtime."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import machine
from tests.support.graphs import RandomGraph

pytestmark = pytest.mark.costly

CHANNELS = (1, 3, 17) if machine.SIMULATED else (1, 3, 16, 19, 40, 70)


class Case(RandomGraph):
    """Each of ``OPERATORS`` adds one node, and returns its outputs."""

    def expected(self, outputs):
        if self.nodes[0].op_type == "Col2Im":  # ONNX Runtime is right only in two dimensions.
            evaluator = ReferenceEvaluator(self.model({outputs[0]: np.dtype("f")}))
            return {outputs[0]: evaluator.run(None, self.feeds)[0]}
        return super().expected(outputs)

    def picture(self, channels, rank=None):
        rank = rank or self.pick(1, 2, 2, 3)
        size = self.several(rank, 7, 8, 9) if rank == 3 else self.several(rank, 7, 8, 13, 22)
        return self.input(self.normal(self.pick(1, 2), channels, *size)), rank

    def window(self, rank, dilated=True):
        taps = self.several(rank, 1, 2, 3, 4)
        window = {"kernel_shape": taps, "strides": self.several(rank, 1, 1, 2, 3)}
        if self.pick(0, 0, 1):
            window["strides"] = np.minimum(window["strides"], taps).tolist()
            return window | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        window["pads"] = [self.random.randrange(n) for n in taps * 2]
        return window | ({"dilations": self.several(rank, 1, 1, 2)} if dilated else {})

    def conv(self, transposed=False):
        groups = self.pick(1, 1, 2, 3, 20)
        depth, filters = (1, self.pick(1, 2)) if groups == 20 else self.several(2, *CHANNELS)
        x, rank = self.picture(groups * depth)
        window = self.window(rank)
        lead = (groups * depth, filters) if transposed else (groups * filters, depth)
        if transposed and "pads" in window:
            window["output_padding"] = [self.random.randrange(n) for n in window["strides"]]
        w = self.either(self.normal(*lead, *window["kernel_shape"]))
        bias = [self.either(self.normal(groups * filters))] * self.pick(0, 1)
        y = self.node(
            "ConvTranspose" if transposed else "Conv", x, w, *bias, group=groups, **window
        )
        if self.pick(0, 1):
            statistics = (self.weight(abs(self.normal(groups * filters))) for _ in range(4))
            y = self.node("BatchNormalization", y, *statistics)
        return [y]

    def conv_transpose(self):
        return self.conv(transposed=True)

    def pool(self):
        x, rank = self.picture(self.pick(*CHANNELS))
        op_type = self.pick("MaxPool", "AveragePool", "LpPool")
        window = self.window(rank, dilated=op_type == "MaxPool")
        window["ceil_mode"] = self.pick(0, 1) * ("pads" in window)
        if op_type == "MaxPool":
            return self.node(op_type, x, outputs=2, storage_order=self.pick(0, 1), **window)
        # ONNX Runtime 1.24 miscounts the padding in three dimensions.
        counts_padding = self.pick(0, 1) * (rank < 3 or not ort.__version__.startswith("1.24."))
        own = (
            {"p": self.pick(1, 2, 3)}
            if op_type == "LpPool"
            else {"count_include_pad": counts_padding}
        )
        return [self.node(op_type, x, **window, **own)]

    def product(self):
        m, k, n = self.several(3, 1, 5, 16, 37, 130)
        batch = self.several(self.pick(0, 1, 2, 4), 1, 2, 3)
        own = [[self.pick(1, n) for n in batch[self.pick(0, 0, 1, 9) :]] for _ in "ab"]
        dtype = self.pick("f", "f", "f", "i4")
        a, b = (
            (4 * x).astype(dtype) for x in (self.normal(*own[0], m, k), self.normal(*own[1], k, n))
        )
        return [self.node("MatMul", self.input(a), self.either(b))]

    def resize(self):
        x, _ = self.picture(self.pick(1, 3, 19), 2)
        mode = self.pick("nearest", "nearest", "linear", "linear", "cubic")
        attributes = {
            "mode": mode,
            "nearest_mode": self.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
            "coordinate_transformation_mode": self.pick(
                "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
            ),
            "antialias": self.pick(0, 0, 1) * (mode != "nearest"),
        }
        if self.pick(0, 1):
            scales = self.weight([1, 1, *self.several(2, 0.3, 0.5, 1.5, 2, 3)], "f")
            return [self.node("Resize", x, "", scales, **attributes)]
        sizes = self.weight([*self.feeds[x].shape[:2], *self.several(2, 2, 5, 16, 26, 39)])
        return [self.node("Resize", x, "", "", sizes, **attributes)]

    def rows(self):
        """A tensor with one long axis, and that axis."""
        shape, axis = self.several(3, 1, 2, 5, 17), self.pick(0, 1, 2, 2)
        shape[axis] = self.pick(3, 16, 77, 1100, 77 if machine.SIMULATED else 9001)
        return self.normal(*shape), axis

    def reduction(self):
        x, axis = self.rows()
        op_type = "Reduce" + self.pick("Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare")
        axes = self.weight(sorted({axis, self.pick(0, 1, 2)}))
        return [self.node(op_type, self.input(x + 1), axes, keepdims=self.pick(0, 1))]

    def ranking(self):
        x, axis = self.rows()
        k, x = self.pick(1, 3, x.shape[axis] // 2, x.shape[axis]), self.input(np.round(x * 8))
        best = self.node("ArgMax", x, axis=axis, select_last_index=self.pick(0, 1))
        top = self.node("TopK", x, self.weight([k]), axis=axis, largest=self.pick(0, 1), outputs=2)
        total = self.node(
            "CumSum", x, self.weight(axis), exclusive=self.pick(0, 1), reverse=self.pick(0, 1)
        )
        return [best, *top, total]

    def normalisation(self):
        x, axis = self.rows()
        shape, x, kind = (
            x.shape,
            self.input(x),
            self.pick("Softmax", "LogSoftmax", "Layer", "Instance"),
        )
        if kind.endswith("Softmax"):
            return [self.node(kind, x, axis=axis)]
        own, attributes = (shape[axis:], {"axis": axis}) if kind == "Layer" else (shape[1:2], {})
        scale, bias = (self.either(self.normal(*own)) for _ in range(2))
        return [self.node(f"{kind}Normalization", x, scale, bias, epsilon=0.01, **attributes)]

    def recurrent(self):
        op_type, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction, size = self.pick("forward", "reverse", "bidirectional"), self.pick(3, 20)
        steps, batch, ways = (
            self.pick(1, 4, 5, 11),
            self.pick(1, 3),
            1 + (direction == "bidirectional"),
        )
        shapes = (ways, gates * size, 5), (ways, gates * size, size), (ways, 2 * gates * size)
        lengths = self.input(self.noise.integers(1, steps + 1, batch, "i4"))
        attributes = {"linear_before_reset": self.pick(0, 1)} if op_type == "GRU" else {}
        return self.node(
            op_type, self.input(self.normal(steps, batch, 5)),
            *(self.weight(self.normal(*shape) / 3) for shape in shapes), self.pick("", lengths),
            self.input(self.normal(ways, batch, size)), hidden_size=size, direction=direction,
            outputs=2 + (op_type == "LSTM"), **attributes,
        )  # fmt: skip

    def grid_sample(self):
        x, _ = self.picture(self.pick(1, 19), 2)
        grid = self.input(self.normal(len(self.feeds[x]), 5, 6, 2))
        if self.pick(0, 1):  # The channels are then last in memory.
            x = self.node("Conv", x, self.weight(self.normal(19, self.feeds[x].shape[1], 1, 1)))
        attributes = {
            "mode": self.pick("linear", "nearest", "cubic"),
            "padding_mode": self.pick("zeros", "border", "reflection"),
            "align_corners": self.pick(0, 1),
        }
        return [self.node("GridSample", x, grid, **attributes)]

    def col2im(self):
        rank = self.pick(1, 2, 2, 3)
        size, taps = np.array(self.several(rank, 10, 12, 13)), np.array(self.several(rank, 1, 2, 4))
        strides, dilations, before, after = (
            np.array(self.several(rank, 1, 1, 2, 3)) for _ in "sdba"
        )
        blocks = (size + before + after - 2 - (taps - 1) * dilations - 1) // strides + 1
        x = self.input(self.normal(2, self.pick(1, 3) * taps.prod(), blocks.prod()))
        pads = [*(before - 1).tolist(), *(after - 1).tolist()]
        attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads}
        return [self.node("Col2Im", x, self.weight(size), self.weight(taps), **attributes)]

    def roi_align(self):
        x, _ = self.picture(self.pick(*CHANNELS), 2)
        x = self.node("Conv", x, self.weight(self.normal(19, *self.feeds[x].shape[1:2], 1, 1)))
        corners = np.sort(self.noise.uniform(-4, 26, (6, 2, 2)), 1).reshape(6, 4).astype("f")
        attributes = {
            "mode": self.pick("avg", "avg", "max"),
            "coordinate_transformation_mode": self.pick("half_pixel", "output_half_pixel"),
            "output_height": self.pick(1, 3),
            "output_width": self.pick(2, 7),
            "sampling_ratio": self.pick(0, 0, 1, 2),
            "spatial_scale": self.pick(1.0, 0.5),
        }
        images = self.noise.integers(0, len(self.feeds["x0"]), 6)
        source = self.pick(x, "x0")
        return [
            self.node("RoiAlign", source, self.input(corners), self.either(images), **attributes)
        ]

    def deform_conv(self):
        if not machine.runtime_has("DeformConv"):
            pytest.skip("this ONNX Runtime has no DeformConv")
        groups, sets = self.several(2, 1, 1, 2)
        x, _ = self.picture(2 * self.pick(1, 3, 10), 2)
        batch, channels, *size = self.feeds[x].shape
        taps, strides, dilations = (self.several(2, 1, 2, top) for top in (3, 2, 2))
        pads = self.several(4, 0, 1)
        outputs = [
            (size[a] + pads[a] + pads[a + 2] - (taps[a] - 1) * dilations[a] - 1) // strides[a] + 1
            for a in (0, 1)
        ]
        count, filters = sets * taps[0] * taps[1], groups * self.pick(1, 9)
        w = self.either(self.normal(filters, channels // groups, *taps))
        offsets = self.input(2 * self.normal(batch, 2 * count, *outputs))
        bias = self.pick("", self.weight(self.normal(filters)))
        mask = self.pick("", self.input(self.normal(batch, count, *outputs)))
        window = {"strides": strides, "dilations": dilations, "pads": pads, "offset_group": sets}
        return [self.node("DeformConv", x, w, offsets, bias, mask, group=groups, **window)]

    def scatter(self):
        x, axis = self.normal(4, 19, 6), self.pick(0, 1, 2)
        index = self.noise.integers(-x.shape[axis], x.shape[axis], (3, 17, 5))
        inputs = self.input(x), self.either(index), self.input(self.normal(*index.shape))
        reduction = self.pick("add", "mul", "max", "min")
        scattered = self.node("ScatterElements", *inputs, axis=axis, reduction=reduction)
        return [
            self.node("GatherElements", scattered, self.input(index[:1, :1]), axis=axis),
            scattered,
        ]

    def integer_product(self):
        def bytes_of(*shape):
            return self.noise.integers(0, 256, shape, "u1")

        depth, filters = self.several(2, *CHANNELS)
        x, w = self.input(bytes_of(1, depth, 8, 9)), self.either(bytes_of(filters, depth, 3, 3))
        zeros = self.input(bytes_of()), self.weight(bytes_of())
        return [
            self.node("ConvInteger", x, w, *zeros, pads=[1, 0, 1, 2]),
            self.node("MatMulInteger", x, self.either(bytes_of(9, filters)), *zeros),
        ]


OPERATORS = (
    "conv", "conv_transpose", "pool", "product", "resize", "reduction", "ranking", "normalisation",
    "recurrent", "grid_sample", "scatter", "integer_product", "col2im", "roi_align", "deform_conv",
)  # fmt: skip


def check(queue, kernels, operator, seed):
    case = Case(seed)
    outputs = getattr(case, operator)()
    try:
        case.check(queue, kernels, outputs)
    except AssertionError as error:
        shapes = {name: x.shape for name, x in case.feeds.items()}
        error.add_note(f"{shapes} {' '.join(str(case.nodes).split())}")
        raise


@pytest.mark.sweep(sample=4)
@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(1 if machine.BRIEF else 2))
@pytest.mark.parametrize("operator", OPERATORS)
def test_some(queue, kernels, poisoned_arena, operator, seed):
    check(queue, kernels, operator, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 62))
@pytest.mark.parametrize("operator", OPERATORS)
def test_many(queue, poisoned_arena, operator, seed):
    check(queue, machine.KERNEL_SHAPES[seed % len(machine.KERNEL_SHAPES)], operator, seed)
