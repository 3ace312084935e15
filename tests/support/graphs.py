"""Building models node by node, and comparing the opencl provider with ONNX Runtime on them."""

import random

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

import clbridge as cb
from tests.support.memory import tensor_of


class Graph:
    def __init__(self, opset=21):
        self.opset, self.nodes, self.weights, self.feeds = opset, [], [], {}

    def input(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = np.asarray(array)
        return name

    def weight(self, array, dtype=None):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        domain, _, op_type = op_type.rpartition(".")
        self.nodes.append(helper.make_node(op_type, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def model(self, outputs):
        """``outputs`` are names, or a dict of their dtypes."""

        def declared(name, dtype, shape=None):
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(dtype), shape
            )

        graph = helper.make_graph(
            self.nodes,
            "test",
            [declared(name, x.dtype, x.shape) for name, x in self.feeds.items()],
            [
                declared(name, outputs[name])
                if isinstance(outputs, dict)
                else helper.make_empty_tensor_value_info(name)
                for name in outputs
            ],
            self.weights,
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def expected(self, outputs):
        return unoptimised_run(self.model(outputs).SerializeToString(), self.feeds, outputs)

    def check(self, queue, kernels, outputs, tolerance=1e-4, expected=None, **options):
        expected = expected or self.expected(outputs)
        model = self.model({name: y.dtype for name, y in expected.items()})
        provider = "opencl", {"kernels": kernels, **options}
        session = cb.Session(queue, model, provider=provider, cpu_fallback=False)
        found = session.run({name: tensor_of(queue, x) for name, x in self.feeds.items()})
        assert_agree(found, expected, tolerance)
        return session


class RandomGraph(Graph):
    def __init__(self, seed):
        super().__init__()
        self.noise, self.random = np.random.default_rng(seed), random.Random(seed)

    def pick(self, *choices):
        return self.random.choice(choices)

    def several(self, n, *choices):
        return self.random.choices(choices, k=n)

    def normal(self, *shape):
        return self.noise.standard_normal(shape, "f")

    def either(self, array):
        return self.pick(self.weight, self.weight, self.input)(array)


def unoptimised_run(source, feeds, outputs):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    return dict(zip(outputs, session.run(list(outputs), feeds), strict=True))


def assert_agree(found, expected, tolerance):
    """Each output is within ``tolerance`` of its largest finite value. Integers are equal."""
    for name, theirs in expected.items():
        ours = found[name].get()
        assert (name, ours.shape, ours.dtype) == (name, theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        ours, theirs = ours.astype("d"), theirs.astype("d")
        peak = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * peak, err_msg=name)


def chain(nodes):
    """Residual blocks of five nodes, each with its own weights. Gives the graph and its output."""
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(noise.standard_normal((1, 16, 8, 8), "f"))
    for _ in range(nodes // 5):
        y = g.node("Conv", x, g.weight(noise.standard_normal((16, 16, 1, 1), "f") / 4))
        y = g.node("Mul", g.node("Tanh", y), g.weight(noise.random((16, 1, 1), "f") / 1000))
        x = g.node("Add", g.node("Neg", y), x)
    return g, x
