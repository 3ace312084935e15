"""Half precision: what stays in float32, what overflows, and how close real models come."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.compiler.test_models import MODELS, photo, tokens
from tests.support import machine, planning
from tests.support.graphs import Graph, assert_agree
from tests.support.memory import tensor_of
from tests.support.models import plain_run
from tests.support.native import copies
from tests.support.resnet import resnet50

pytestmark = pytest.mark.sweep(sample=1)

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


class Half(Graph):
    """A float16 file, or a float32 file that asks for half precision."""

    def __init__(self, queue, kernels, dtype):
        super().__init__()
        self.queue, self.dtype = queue, np.dtype(dtype)
        self.options = {"kernels": kernels} | ({"precision": "float16"} if dtype == "f4" else {})

    def given(self, values):
        return self.input(np.asarray(values, self.dtype))

    def constant(self, values):
        return self.weight(values, self.dtype)

    def through_product(self, x, width):
        """An identity matrix leaves ``x`` as it is, but makes it a product's operand."""
        return self.node("MatMul", x, self.constant(np.eye(width)))

    def session(self, y, dtype=None):
        model = self.model({y: np.dtype(dtype or self.dtype)})
        return cb.Session(self.queue, model, provider=("opencl", self.options), cpu_fallback=False)

    def result(self, y, dtype=None):
        return self.session(y, dtype).run(self.feeds)[y].get().astype("d")


@pytest.fixture(params=["f2", "f4"], ids=["float16 file", "on request"])
def g(request, queue, kernels):
    return Half(queue, kernels, request.param)


@pytest.fixture
def on_gpu(g):
    """The GPU variant stores a product's input in half. The CPU variant has no reason to."""
    g.options["kernels"] = "gpu"
    return g


def test_a_root_mean_square_of_large_values(g):
    values = np.tile([300.0, -300, 1, 2], 4)[None]
    x = g.given(values)
    mean = g.node("ReduceMean", g.node("Mul", x, x), g.weight([-1]))
    y = g.node("Div", x, g.node("Sqrt", g.node("Add", mean, g.constant(1e-5))))
    assert_allclose(g.result(g.through_product(y, 16)), values / np.sqrt(45_001.25), 2e-3)


def test_a_layer_normalisation_over_the_channels(g):
    values = np.zeros((1, 8, 1, 8))
    values[0, 3] = 400
    x, axis = g.given(values), g.weight([1])
    centred = g.node("Sub", x, g.node("ReduceMean", x, axis))
    variance = g.node("ReduceMean", g.node("Pow", centred, g.constant(2)), axis)
    y = g.node("Div", centred, g.node("Sqrt", g.node("Add", variance, g.constant(1e-5))))
    assert_allclose(g.result(y), (values - 50) / values.std(1), 2e-3)


@pytest.mark.parametrize("size", [100, 1e-4])
@pytest.mark.parametrize("spelling", ["LpNormalization", "ReduceL2", "Mul", "MatMul"])
def test_an_l2_norm(g, size, spelling):
    values = (size * np.random.default_rng(0).uniform(0.9, 1.1, (2, 512))).astype(g.dtype)
    x, axis = g.given(values), g.weight([1])
    if spelling == "LpNormalization":
        y = g.node(spelling, x)
    elif spelling == "ReduceL2":
        y = g.node("Div", x, g.node(spelling, x, axis))
    else:
        squares = g.node("Mul", x, x)
        if spelling == "Mul":
            total = g.node("ReduceSum", squares, axis)
        else:  # As in a divisive normalisation, the squares are a product's operand.
            total = g.node("MatMul", squares, g.constant(np.ones((512, 512))))
        y = g.node("Div", x, g.node("Sqrt", total))
    wide = values.astype("d")
    assert_allclose(g.result(y), wide / np.linalg.norm(wide, axis=1, keepdims=True), 2e-3)


SQUARES = {
    "plain": lambda g, x: g.node("Mul", x, x),
    "scaled": lambda g, x: g.node("Mul", g.node("Neg", x), g.node("Mul", x, g.constant(-1))),
    "masked": lambda g, x: g.node("Mul", g.node("Mul", x, x), g.given(np.ones((1, 16, 4, 16)))),
}


@pytest.mark.parametrize("size", [300, 1e-4])
@pytest.mark.parametrize("mixer", ["Conv", "MatMul"])
@pytest.mark.parametrize("square", SQUARES)
def test_a_variance_that_is_blurred_twice(on_gpu, square, mixer, size):
    g, values = on_gpu, size * np.random.default_rng(0).choice([-1, 1], (1, 16, 4, 16))
    energy = SQUARES[square](g, x := g.given(values))
    for _ in range(2):
        if mixer == "Conv":
            energy = g.node("Conv", energy, g.constant(np.ones((16, 1, 1, 1))), group=16)
        else:
            energy = g.node("MatMul", energy, g.constant(np.full((16, 16), 1 / 16)))
    assert_allclose(g.result(g.node("Div", x, g.node("Sqrt", energy))), np.sign(values), 2e-3)


def test_a_soft_argmax(queue, kernels):
    g = Half(queue, kernels, "f4")
    weights = g.node("Softmax", g.given(50 * np.eye(1, 3840, 3001)))
    assert_allclose(g.result(g.node("MatMul", weights, g.constant(np.c_[:3840]))), 3001, 1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
def test_any_product_that_gives_coordinates(queue, side):
    g, places = Half(queue, "gpu", "f4"), np.arange(256).reshape(16, 16) + 12_000
    operands = [g.node("Add", g.given(places), g.given(np.zeros(16))), g.constant(np.eye(16))]
    y = g.node("Floor", g.node("MatMul", *operands[:: 1 if side == "left" else -1]))
    assert_array_equal(g.result(y), places)


@pytest.mark.parametrize("op_type", ["Concat", "Slice"])
def test_an_output_that_overflows_in_its_last_copy_names_a_node(queue, kernels, op_type):
    g = Half(queue, kernels, "f2")
    y = g.node("MatMul", g.given(np.full((2, 16), 300)), g.constant(np.full((16, 16), 30)))
    if op_type == "Concat":
        y = g.node("Concat", y, y, axis=0)
    else:
        y = g.node("Slice", y, g.weight([1]), g.weight([2]))
    with pytest.raises(cb.BridgeError, match=f"The (MatMul|{op_type}) node .* overflows in half"):
        g.result(y)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("weight", "scale", "x"), [(30, 2, 1e-3), (1e-3, 3e-7, 6e4)])
def test_a_fold_that_would_overflow_or_vanish(g, op_type, weight, scale, x):
    variance, channels = 1e-7 if weight > 1 else 1, 16
    values = np.zeros((1, channels, 1, 2))
    values[0, 0, 0, 0] = x
    y = g.node(op_type, g.given(values), g.constant(np.full((channels, channels, 1, 1), weight)))
    statistics = (g.constant([value] * channels) for value in (scale, 0, 0, variance))
    y = g.node("BatchNormalization", y, *statistics, epsilon=1e-9)
    x, weight, scale, variance = np.array([x, weight, scale, variance], g.dtype).astype("d")
    expected = x * weight * scale / np.sqrt(variance + 1e-9)
    assert_allclose(g.result(y)[0, :, 0], [[expected, 0]] * channels, 2e-3)


def test_constants_that_overflow_only_on_the_way(g):
    big = g.node("Mul", g.constant([300.0] * 16), g.constant([400.0] * 16))
    small = g.node("Mul", g.constant([1e-4] * 16), g.constant([1e-4] * 16))
    y = g.node("Mul", g.node("Mul", g.given(np.full((1, 16), 100)), big), small)
    assert_allclose(g.result(g.through_product(y, 16)), 0.12, 3e-3)


@pytest.mark.parametrize("side", [128, 320])
def test_an_index_that_is_split_into_x_and_y(g, side):
    heat = np.zeros((1, side * side))
    heat[0, 100 * side + 127] = 1
    _, index = g.node("TopK", g.given(heat), g.weight([1]), outputs=2)
    if g.dtype == np.float16:  # Its own Cast to float16 would have to round.
        g.dtype = np.dtype("f")
    place, width = g.node("Cast", index, to=FLOAT), g.constant(side)
    row = g.node("Floor", g.node("Div", place, width))
    column = g.node("Sub", place, g.node("Mul", row, width))
    point = g.node("Concat", *[column, row] * 8, axis=1)
    assert g.result(g.through_product(point, 16))[0, :2].tolist() == [127, 100]


@pytest.mark.parametrize("grid", ["constant", "range", "affine"])
def test_a_grid_on_a_wide_picture(queue, kernels, grid):
    """The flow is a product's operand too, and so is the grid in the affine form."""
    g, width = Half(queue, kernels, "f4"), 3840
    stripes = np.broadcast_to(np.arange(width) % 2, (1, 1, 2, width))
    points = np.stack(np.meshgrid(np.linspace(-1, 1, width), [-1, 1]), -1)[None]
    if grid == "range":
        steps = g.node("Range", *map(g.constant, (0, width, 1)))
        xs = g.node("Sub", g.node("Mul", steps, g.constant(2 / (width - 1))), g.constant(1))
        xs = g.node("Mul", g.node("Unsqueeze", xs, g.weight([1])), g.constant([1, 0]))
        base = g.node("Add", xs, g.constant(points * [0, 1]))
    elif grid == "affine":
        base = g.node("MatMul", g.constant(points), g.given(np.eye(2)))
    else:
        base = g.constant(points)
    moved = g.node("Add", base, g.given(np.zeros_like(points)))
    y = g.node("GridSample", g.given(stripes), moved, align_corners=1)
    features = g.through_product(g.node("Reshape", moved, g.weight([-1, 16])), 16)
    y = g.node("Add", y, g.node("Mul", g.node("ReduceMax", features), g.constant(0)))
    assert_allclose(g.result(y), stripes, atol=1e-3)


def test_positions_that_become_angles(g):
    positions = g.node("Cast", g.input(np.arange(1000, 1016)[:, None]), to=FLOAT)
    rates = np.geomspace(1, 1e-3, 16, dtype="f")[None]
    waves = g.node("Sin", g.node("MatMul", positions, g.weight(rates)))
    waves = g.node("Cast", waves, to=HALF if g.dtype == np.float16 else FLOAT)
    expected = np.sin(np.arange(1000, 1016)[:, None] * rates.astype("d"))
    assert_allclose(g.result(g.through_product(waves, 16)), expected, atol=2e-3)


def test_a_mask_before_a_pool(queue, kernels):
    g = Half(queue, kernels, "f4")
    values, hidden = np.ones((1, 16, 2, 2)), np.float32([[0, 1], [1, 1]])
    masked = g.node("Add", g.given(values), g.node("Mul", g.given(hidden), g.constant(-1e9)))
    pooled = g.node("MaxPool", masked, kernel_shape=[2, 2])
    y = g.node("Conv", pooled, g.constant(np.ones((16, 16, 1, 1))))
    assert_array_equal(g.result(y), np.full((1, 16, 1, 1), 16))


def overflowing(g, level=300):
    """Conv, Relu and Conv. At the default level, the middle tensor is 144,000."""
    x = g.given(np.full((1, 16, 3, 3), level))
    y = g.node("Conv", x, g.constant(np.full((16, 16, 1, 1), 30)), name="first")
    y = g.node("Relu", y, name="rectify")
    return g.node("Conv", y, g.constant(np.full((16, 16, 1, 1), 1 / 1024)), name="second")


def test_the_cpu_variant_needs_no_half_between_products(g):
    if "cpu" not in machine.KERNEL_SHAPES:
        pytest.skip("the CPU variant takes this driver too long to build")
    g.options["kernels"] = "cpu"
    assert_allclose(g.result(overflowing(g)), 2250, 1e-3)


@pytest.mark.kernels
def test_an_overflow_is_an_error_that_names_the_node(on_gpu):
    g = on_gpu
    session = g.session(y := overflowing(g))
    calm = {name: x / 10 for name, x in g.feeds.items()}
    message = "Conv node 'first', followed by the Relu node 'rectify', .* Run the model in float32"
    with pytest.raises(cb.BridgeError, match=message):
        session.run(g.feeds)
    assert_allclose(session.run(calm)[y].get(), 225, 1e-3)
    assert copies(session)[-1] == ("status word", "output", "staged", 4)
    results = session.stream([calm, g.feeds, calm])
    assert_allclose(next(results)[y].get(), 225, 1e-3)
    with pytest.raises(cb.BridgeError, match=message):
        next(results)
    assert np.isfinite(session.run(g.feeds, is_blocking=False)[y].get()).all()


def test_the_largest_half_and_true_infinities_are_no_overflow(on_gpu):
    g = on_gpu
    values = np.tile([[32_752.0], [-np.inf], [np.nan]], 16)
    y = g.node("Mul", g.through_product(g.node("Abs", g.given(np.eye(16))), 16), g.constant(1))
    y = g.node("MatMul", g.node("Mul", g.given(values), g.constant(2)), g.node("Abs", y))
    found = g.result(y)
    assert_array_equal(found[0], 65_504)
    assert not np.isfinite(found[1:]).any()


def test_a_float16_output_that_overflows(queue, kernels):
    g = Half(queue, kernels, "f2")
    x = g.given([1, 300, 2])
    with pytest.raises(cb.BridgeError, match=r"Mul node .* with that output in float32"):
        g.result(g.node("Mul", x, x))


def test_the_models_own_cast_overflows_as_onnx_says(queue, kernels):
    g = Half(queue, kernels, "f2")
    values = np.float32([1e5, -1e5, 65_519, 1 + 2**-12])
    for x in (g.input(values), g.weight(values)):
        session = g.session(y := g.node("Neg", g.node("Cast", x, to=HALF)))
        assert session.run(g.feeds)[y].get().tolist() == [-np.inf, np.inf, -65_504, -1]


def test_a_run_that_overflows_leaves_the_state_as_it_was(queue):
    g = Half(queue, "gpu", "f2")
    x, h = g.given(np.full((1, 16), 2000)), g.given(np.zeros((1, 16)))
    total = g.node("Add", x, g.through_product(h, 16))
    model = g.model(dict.fromkeys([total, y := g.node("Identity", total)], g.dtype))
    session = cb.Session(queue, model, provider=("opencl", g.options))
    state = session.state({h: total})
    session.run(g.feeds[x] * 20, state=state)
    with pytest.raises(cb.BridgeError, match="overflows in half"):
        session.run(g.feeds[x] * 20, state=state)
    assert_array_equal(session.run(g.feeds[x] * 4, state=state)[y].get(), 48_000)


DETECTORS = ("fastestdet", "ultraface_rfb_320", "yolox_nano", "yunet_n_320_320", "yunet_n_dynamic")
NETWORKS = [*MODELS, *(pytest.param(n, marks=pytest.mark.network) for n in ("resnet18", "minilm"))]


def network(request, data, name):
    if name == "minilm":
        return machine.minilm(), tokens(1, 128)
    if name in MODELS:
        return data / "models" / f"{name}.onnx", MODELS[name](data)
    cat = (photo(data, (224, 224), 1 / 255, name="chelsea") - 0.45) / 0.225
    return resnet50() if name == "resnet50" else request.getfixturevalue(name)[0], [cat]


def check_in_half(request, queue, data, name, **options):
    source, inputs = network(request, data, name)
    provider = "opencl", {"precision": "float16", **options}
    session = cb.Session(queue, source, provider=provider, cpu_fallback=False)
    if not isinstance(inputs, dict):
        inputs = dict(zip((info.name for info in session.inputs), inputs, strict=True))
    found = session.run({name: tensor_of(queue, x) for name, x in inputs.items()})
    assert_agree(found, plain_run(source, inputs), 0.02 if name in DETECTORS else 0.01)
    return session


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="whole models take this driver too long to build")
def test_yolox_in_half(request, queue, data, poisoned_arena, kernels):
    check_in_half(request, queue, data, "yolox_nano", kernels=kernels)


@pytest.mark.long
@pytest.mark.parametrize("name", [*NETWORKS, "resnet50"])
def test_every_model_in_half(request, queue, data, poisoned_arena, kernels, name):
    check_in_half(request, queue, data, name, kernels=kernels)


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", NETWORKS)
def test_nine_tenths_of_the_multiply_adds_read_halves(request, data, name):
    layers = planning.compiled(*network(request, data, name), half=True).layers
    assert planning.fraction_in_half(layers) >= 0.9
