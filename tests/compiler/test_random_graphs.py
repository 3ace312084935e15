"""Seeded random graphs against ONNX Runtime, for faults in fusion, views and the arena."""

import random

import numpy as np
import onnx
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.graphs import Graph

pytestmark = pytest.mark.any_system

SIZES = (1, 2, 3, 5, 8, 17, 33)


class RandomGraph(Graph):
    """Each method adds nodes that read ``x``, which has four axes, and returns their result."""

    def __init__(self, seed, special):
        super().__init__()
        self.pick, self.noise = random.Random(seed), np.random.default_rng(seed)
        shape = [self.pick.choice(n) for n in ((1, 2), SIZES, SIZES[:5], SIZES[:6])]
        x = self.normal(*shape)
        if special:
            x.flat[self.noise.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        self.values = {self.input(x): x}
        # ONNX leaves open what the others make of NaN, or they spread it over a whole tensor.
        moves = [self.binary, self.with_weight, self.unary, self.select, self.transposed]
        moves += [self.reshaped, self.sliced, self.joined, self.split, self.padded, self.gathered]
        if not special:
            moves += [self.conv, self.conv, self.pool, self.product, self.reduced, self.normalised]
        while len(self.values) < 10:
            x = self.pick.choice(list(self.values)[-self.pick.choice((1, 1, 2, 9)) :])
            if self.values[x].size:
                y = self.pick.choice(moves)(x, self.values[x].shape)
            else:
                y = self.pick.choice([self.unary, self.transposed])(x, None)
            self.values |= self.expected([y])

    def normal(self, *shape):
        return self.noise.standard_normal(shape, "f")

    def integers(self, *values):
        return self.weight(values, "i8")

    def partner(self, shape, but=None):
        """A value that broadcasts to ``shape``, or that differs from it along ``but`` alone."""

        def fits(other):
            pairs = enumerate(zip(other, shape, strict=True))
            return all(a == b or (a == 1 if but is None else n == but) for n, (a, b) in pairs)

        return self.pick.choice([name for name, x in self.values.items() if fits(x.shape)])

    def unary(self, x, shape):
        return self.node(self.pick.choice(["Neg", "Abs", "LeakyRelu", "Identity", "Sin"]), x)

    def binary(self, x, shape):
        return self.node(self.pick.choice(["Add", "Mul"]), self.partner(shape), x)

    def with_weight(self, x, shape):
        weight = self.normal(*(self.pick.choice((1, n)) for n in shape[self.pick.randrange(5) :]))
        return self.node(self.pick.choice(["Sub", "Mul"]), x, self.weight(weight))

    def select(self, x, shape):
        mask = self.input(self.noise.random(shape[2:]) < 0.5)
        return self.node("Where", mask, x, self.partner(shape))

    def transposed(self, x, shape):
        return self.node("Transpose", x, perm=self.pick.sample(range(4), 4))

    def reshaped(self, x, shape):
        return self.node("Reshape", x, self.integers(*self.pick.sample(shape, 4)))

    def sliced(self, x, shape):
        axis, step = self.pick.randrange(4), self.pick.choice((1, 1, 2, -1))
        ends = [self.pick.randrange(shape[axis] // 2 + 1), self.pick.choice((99, 99, 99, -1, 1))]
        ends = ends if step > 0 else [-1 - end for end in ends]
        return self.node("Slice", x, *map(self.integers, (*ends, axis, step)))

    def joined(self, x, shape):
        axis = self.pick.randrange(4)
        return self.node("Concat", self.partner(shape, axis), x, axis=axis)

    def split(self, x, shape):
        axis = self.pick.randrange(4)
        first = self.pick.randint(0, shape[axis])
        lengths = self.integers(first, shape[axis] - first)
        a, b = self.node("Split", x, lengths, axis=axis, outputs=2)
        return self.node("Concat", self.node("Neg", b), a, axis=axis)

    def padded(self, x, shape):
        pads = self.integers(*self.pick.choices((0, 0, 0, 1, 2), k=8))
        return self.node("Pad", x, pads, mode=self.pick.choice(["constant", "edge"]))

    def gathered(self, x, shape):
        axis = self.pick.randrange(4)
        index = self.noise.integers(-shape[axis], shape[axis], self.pick.choice(SIZES[:4]))
        return self.node("Gather", x, self.pick.choice([self.input, self.weight])(index), axis=axis)

    def conv(self, x, shape):
        groups, side = self.pick.choice((1, 1, shape[1])), self.pick.choice((1, 3))
        filters = groups if groups > 1 else self.pick.choice(SIZES)
        w = self.normal(filters, shape[1] // groups, side, side) / side / (shape[1] / groups) ** 0.5
        return self.node(
            "Conv", x, self.weight(w.astype("f")), self.weight(self.normal(filters)), group=groups,
            pads=[side // 2] * 4, strides=[self.pick.choice((1, 1, 2))] * 2,
        )  # fmt: skip

    def pool(self, x, shape):
        op_type = self.pick.choice(["MaxPool", "AveragePool"])
        return self.node(op_type, x, kernel_shape=[3, 3], pads=[1] * 4)

    def product(self, x, shape):
        own = self.node("Transpose", x, perm=[0, 1, 3, 2])
        other = self.pick.choice([own, self.weight(self.normal(shape[3], self.pick.choice(SIZES)))])
        return self.node("Softsign", self.node("MatMul", x, other))

    def reduced(self, x, shape):
        axes = self.integers(*self.pick.sample(range(4), self.pick.randint(1, 3)))
        return self.node(self.pick.choice(["ReduceMean", "ReduceMax", "ReduceL1"]), x, axes)

    def normalised(self, x, shape):
        return self.node("Softmax", x, axis=self.pick.randrange(4))

    def outputs(self):
        """The values that nothing reads, and some that something does."""
        read = {name for node in self.nodes for name in node.input}
        return [name for name in self.values if name not in read or self.pick.random() < 0.15]


def check(queue, kernels, seed):
    graph = RandomGraph(seed, special=seed % 4 == 3)
    graph.check(queue, kernels, graph.outputs())


@pytest.mark.sweep(sample=4)
@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(4 if machine.BRIEF else 12))
def test_some(queue, kernels, poisoned_arena, seed):
    check(queue, kernels, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12, 300))
def test_many(queue, poisoned_arena, seed):
    check(queue, machine.KERNEL_SHAPES[seed // 4 % len(machine.KERNEL_SHAPES)], seed)


class HalfGraph(RandomGraph):
    """Values of any magnitude, with normalisations that square them on the way to a product."""

    def __init__(self, seed, dtype):
        Graph.__init__(self)
        self.pick, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.magnitude = np.dtype(dtype), self.pick.choice((3e-4, 0.03, 1, 300, 9000))
        shape = [self.pick.choice(n) for n in ((1, 2), (8, 17, 24, 33), (3, 5), (8, 17))]
        x = self.normal(*shape) * np.float32(self.magnitude)
        self.values = {self.input(x.astype("f2").astype("f")): x}
        moves = [self.conv, self.conv, self.weighed, self.pool, self.joined, self.transposed]
        moves += [self.by_root_mean_square, self.standardised, self.through_square, self.amplified]
        while len(self.values) < 8:
            x = self.pick.choice(list(self.values)[-self.pick.choice((1, 1, 2)) :])
            self.values |= self.expected([self.pick.choice(moves)(x, self.values[x].shape)])

    def weight(self, array, dtype=None):
        """Both types of file have the same weights."""
        array = np.asarray(array, dtype)
        return super().weight(array.astype("f2").astype("f") if array.dtype == "f" else array)

    def weighed(self, x, shape):
        w = self.normal(shape[3], self.pick.choice((8, 17))) / np.float32(shape[3] ** 0.5)
        return self.node("MatMul", x, self.weight(w))

    def by_root_mean_square(self, x, shape):
        axes = self.integers(*self.pick.choice([[1], [3], [2, 3]]))
        mean = self.node("ReduceMean", self.node("Mul", x, x), axes)
        root = self.node("Sqrt", self.node("Add", mean, self.weight(1e-7, "f")))
        return self.node("Div", x, root)

    def standardised(self, x, shape):
        mean = self.node("ReduceMean", x, self.integers(1, 2, 3))
        return self.by_root_mean_square(self.node("Sub", x, mean), shape)

    def through_square(self, x, shape):
        squares = self.node("Pow", x, self.weight(2, "f"))
        pooled = self.node("AveragePool", squares, kernel_shape=[3, 3], pads=[1] * 4)
        return self.node("Sqrt", pooled)

    def amplified(self, x, shape):
        return self.node("Mul", x, self.weight(self.pick.choice((3, 20)), "f"))

    def file(self, y):
        model = self.model({y: self.dtype})
        for tensor in model.graph.initializer if self.dtype == "f2" else ():
            if tensor.data_type == onnx.TensorProto.FLOAT:
                half = onnx.numpy_helper.to_array(tensor).astype("f2")
                tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
        model.graph.input[0].type.tensor_type.elem_type = model.graph.output[
            0
        ].type.tensor_type.elem_type
        return model


def check_half(queue, seed):
    """The result is float32's, to 1%. Only a value beyond half's range may be an error instead."""
    graph = HalfGraph(seed, "f2" if seed % 2 else "f4")
    y = list(graph.values)[-1]
    options = {"kernels": machine.KERNEL_SHAPES[0] if seed % 6 >= 4 else "gpu"}
    options |= {"precision": "float16"} if graph.dtype == "f4" else {}
    options |= {"matrix_unit": "nvidia"} if seed % 6 in (2, 3) and not machine.BRIEF else {}
    session = cb.Session(queue, graph.file(y), provider=("opencl", options), cpu_fallback=False)
    try:
        found = session.run(graph.feeds["x0"].astype(graph.dtype))[y].get()
    except cb.BridgeError as error:
        assert "overflows in half" in str(error)
        assert max(abs(x).max() for x in graph.values.values()) > 65_000
    else:
        expected = graph.values[y]
        np.testing.assert_allclose(found, expected, 0, 0.01 * abs(expected).max(), equal_nan=False)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("seed", range(2 if machine.BRIEF else 10))
def test_some_in_half(queue, poisoned_arena, seed):
    check_half(queue, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10, 200))
def test_many_in_half(queue, poisoned_arena, seed):
    check_half(queue, seed)
