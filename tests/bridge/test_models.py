"""Whatever ONNX Runtime runs on numeric tensors."""

import itertools
import sys
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.support.memory import F, buffer_of, contents, tensor_of
from tests.support.models import NONZERO, model, plain_run, unary


def floats(queue, values):
    return tensor_of(queue, np.float32(values))


def test_several_inputs_and_outputs(queue, route):
    graph = model("""
        (float[N, 2] a, int64[2] b, bool flag) => (float[N, 2] sum, int64 top, bool other) {
            c = Cast<to = 1>(b)  sum = Add(a, c)
            top = ReduceMax<keepdims = 0>(b)  other = Not(flag)
        }""")
    inputs = {"flag": np.array(True), "a": np.float32([[1, 2], [3, 4]]), "b": np.int64([5, 9])}
    session = cb.Session(queue, graph, route=route)
    assert [(i.name, i.shape, i.dtype) for i in session.inputs] == [
        ("a", ("N", 2), "float32"), ("b", (2,), "int64"), ("flag", (), "bool"),
    ]  # fmt: skip
    top = buffer_of(queue, np.int64([0, 77]))
    results = session.run({k: tensor_of(queue, v) for k, v in inputs.items()}, out={"top": top})
    assert list(results) == [o.name for o in session.outputs] == ["sum", "top", "other"]
    for name, expected in plain_run(graph, inputs).items():
        assert_array_equal(results[name].get(), expected, strict=True)
    assert contents(queue, top, "i8").tolist() == [9, 77]


@pytest.mark.parametrize(
    ("name", "number"), [("bfloat16", 16), ("float8_e4m3fn", 17), ("float8_e5m2", 19)]
)
def test_types_that_numpy_lacks(queue, route, name, number):
    tensor = f"{name.replace('_', '')}[3]"
    graph = model(
        f"({tensor} x) => ({tensor} y) {{ f = Cast<to=1>(x) n = Neg(f) y = Cast<to={number}>(n) }}"
    )
    values = np.array([1, -2, 0.5], getattr(ml_dtypes, name))
    assert_array_equal(
        cb.Session(queue, graph, route=route).run(tensor_of(queue, values))["y"].get(), -values
    )


def test_a_shape_that_depends_on_the_data(either_queue, route, capfd):
    session = cb.Session(either_queue, model(NONZERO), route=route)
    inputs = [1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 0, 1]
    results = [session.run(floats(either_queue, values))["y"] for values in inputs]
    assert [r.get().tolist() for r in results] == [[[0]], [[0, 1]], [[]], [[2]]]
    assert results[2].shape == (1, 0)
    assert (session.transfers[1].nbytes, session.transfers[1].copied_bytes) == (8, 8)
    assert capfd.readouterr().err == ""


def test_out_for_a_shape_that_depends_on_the_data(queue, route):
    session = cb.Session(queue, model(NONZERO), route=route)
    out = tensor_of(queue, np.int64([[9, 9]]))
    with pytest.raises(ValueError, match=r"shape \(1, 3\), but out has \(1, 2\)"):
        session.run(floats(queue, [1, 1, 1]), out=out)
    assert session.run(floats(queue, [0, 1, 1]), out=out)["y"].get().tolist() == [[1, 2]]


def test_a_shape_that_changes_without_changing_size(queue):
    session = cb.Session(
        queue, model("(float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    )
    for shape in ((2, 3), (2, 3), (3, 2), (6, 1)):
        assert session.run({"x": floats(queue, range(6)), "s": np.int64(shape)})["y"].shape == shape


def test_named_dimensions_are_bound_from_the_first_run(queue):
    session = cb.Session(queue, unary("Neg", "float[N, 2]"), route="mapped")
    for rows in (3, 1, 0, 5):
        assert_array_equal(
            session.run(floats(queue, np.ones((rows, 2))))["y"].get(), -np.ones((rows, 2))
        )
        assert [t.copied_bytes for t in session.transfers] == [0, 0]


@pytest.mark.parametrize("declared", ["N", "unrelated"])
def test_a_derived_shape_is_learnt_whatever_the_model_calls_it(queue, declared):
    graph = model(f"(float[N] x) => (float[{declared}] y) {{ y = Concat<axis = 0>(x, x) }}")
    session = cb.Session(queue, graph, route="mapped")
    for values, copied in (([1, 2], 16), ([3, 4], 0), ([5], 8), ([6, 7], 0)):
        assert session.run(floats(queue, values))["y"].get().tolist() == values * 2
        assert session.transfers[1].copied_bytes == copied
    out = buffer_of(queue, np.zeros(4, "f"))
    assert session.run(floats(queue, [8, 9]), out=out)["y"].get().tolist() == [8, 9, 8, 9]


def test_a_fixed_shape_that_is_declared_wrongly(queue, route):
    session = cb.Session(queue, model("(float[N] x) => (float[1] y) { y = Neg(x) }"), route=route)
    assert session.run(floats(queue, [1, 2]))["y"].get().tolist() == [-1, -2]
    out = floats(queue, [0, 0, 0, 0])
    session.run(floats(queue, [3, 4]), out=out[::2])
    assert out.get().tolist() == [-3, 0, -4, 0]


def test_unknown_rank_is_not_taken_for_a_scalar(queue):
    graph = unary("Neg")
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.ClearField("shape")
    session = cb.Session(queue, graph)
    assert session.inputs[0].shape is None
    assert session.run(floats(queue, [[1], [2]]))["y"].get().tolist() == [[-1], [-2]]
    with pytest.raises(ValueError, match="wrap"):
        session.run(buffer_of(queue, np.zeros(2, "f")))


@pytest.mark.parametrize("others", ["", ", float[N] y"])
def test_an_output_that_is_an_input(either_queue, route, others):
    queue = either_queue
    session = cb.Session(
        queue, model(f"(float[N] x) => (float[N] x{others}) {{ y = Neg(x) }}"), route=route
    )
    x, out = floats(queue, [1, 2]), floats(queue, [0, 0, 0])
    result = session.run(x)["x"]
    assert session.transfers[1].copied_bytes == 8
    session.run(x, out={"x": out[::2]})
    assert out.get().tolist() == [1, 0, 2]
    x.fill(5.0)
    assert result.get().tolist() == [1, 2]
    assert session.run(np.float32([3, 4]))["x"].get().tolist() == [3, 4]


def test_weights_listed_as_inputs(queue):
    graph = model("(float[2] x, float[2] w = {10, 20}) => (float[2] y) { y = Add(x, w) }")
    session, x = cb.Session(queue, graph), floats(queue, [1, 2])
    assert [i.name for i in session.inputs] == ["x"]
    assert session.run({"x": x, "w": x})["y"].get().tolist() == [2, 4]
    assert session.run(x)["y"].get().tolist() == [11, 22]


def test_plain_numbers_for_inputs_with_one_element(queue):
    graph = model("""(int64 sr, float[1] gain, bool on, uint8 level) => (float[1] y) {
        a = Cast<to = 1>(sr)  b = Cast<to = 1>(level)  c = Mul(a, gain)  y = Where(on, c, b) }""")
    session, given = cb.Session(queue, graph), {"sr": 16000, "gain": 0.5, "on": True, "level": 7}
    for change, expected in (({}, 8000), ({"sr": 8000, "gain": 3}, 24000), ({"on": False}, 7)):
        assert session.run(given | change)["y"].get().tolist() == [expected]
    frames = (given | {"sr": sr} for sr in (2, 4, 6))
    assert [r["y"].get()[0] for r in session.stream(frames, depth=3, copy=False)] == [1, 2, 3]
    for change, error, message in [
        ({"sr": 0.5}, TypeError, "'sr' must be int64"),
        ({"on": 1}, TypeError, "'on' must be bool"),
        ({"level": 256}, ValueError, "cannot hold 256"),
        ({"sr": 2**63}, ValueError, "cannot hold"),
        ({"gain": 1e39}, ValueError, "cannot hold"),
    ]:
        with pytest.raises(error, match=message):
            session.run(given | change)


@pytest.mark.parametrize("name", ["float16", "uint8"])
def test_a_bare_buffer_that_float32_would_just_fill_draws_one_warning(queue, name):
    session, values = cb.Session(queue, unary("Identity", f"{name}[6]")), np.ones(6, name)
    with pytest.warns(RuntimeWarning, match=f"'x' is {name}.*24 bytes.*float32") as caught:
        for _ in range(3):
            session.run(buffer_of(queue, np.ones(6, "f")))
    assert [warning.filename for warning in caught] == [__file__]
    session = cb.Session(queue, unary("Identity", f"{name}[6]"))
    with warnings.catch_warnings(action="error"):
        for source in (
            buffer_of(queue, values),
            buffer_of(queue, values.repeat(3)),
            cb.wrap(queue, buffer_of(queue, np.ones(24 // values.itemsize, name)), 6, name),
        ):
            assert_array_equal(session.run(source)["y"].get(), values)


@pytest.mark.unguarded
@pytest.mark.parametrize("out", ["new", "bare", "rows of one buffer"])
@pytest.mark.local_driver
def test_planning_grows_linearly_with_the_number_of_tensors(queue, out):
    def steps(n):
        """The lines of Python that the first run with a new shape takes."""
        ends = (", ".join(f"float[N] {side}{i}" for i in range(n)) for side in "xy")
        body = " ".join(f"y{i} = Neg(x{i})" for i in range(n))
        session = cb.Session(queue, model("({}) => ({}) {{ {} }}".format(*ends, body)))
        inputs, rows = {f"x{i}": floats(queue, [i]) for i in range(n)}, floats(queue, [[0]] * n)
        targets = {
            f"y{i}": buffer_of(queue, np.float32(0)) if out == "bare" else rows[i]
            for i in range(n * (out != "new"))
        }
        count, before = itertools.count(), sys.gettrace()
        sys.settrace(trace := lambda *_: (next(count), trace)[1])
        try:
            results = session.run(inputs, out=targets)
        finally:
            sys.settrace(before)
        assert results[f"y{n - 1}"].get() == 1 - n
        return next(count)

    assert steps(400) < 4.5 * steps(100)


def test_no_inputs_and_an_optional_one(queue):
    constant = model("() => (float[2] y) { y = Constant<value_floats = [1.0, 2.0]>() }")
    assert cb.Session(queue, constant).run({})["y"].get().tolist() == [1, 2]
    session = cb.Session(
        queue, model("(optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }")
    )
    assert session.run(floats(queue, [1]))["y"].get()
    assert not session.run({})["y"].get()


def test_external_weights_in_a_folder_with_accents(queue, tmp_path):
    graph = model("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(
        graph, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    folder = tmp_path / "modèle 模型"
    folder.mkdir()
    for name in ("m.onnx", "w.bin"):
        (tmp_path / name).rename(folder / name)
    assert cb.Session(queue, folder / "m.onnx").run(floats(queue, [1, 2]))["y"].get().tolist() == [
        11,
        22,
    ]


def test_dims_are_fixed_by_name(queue):
    session = cb.Session(queue, unary("Neg", "float[N, 2]").SerializeToString(), dims={"N": 1})
    assert session.inputs[0].shape == session.outputs[0].shape == (1, 2)
    assert session.run(buffer_of(queue, np.float32([1, 2])))["y"].get().tolist() == [[-1, -2]]
    with pytest.raises(ValueError, match=r"'batch'.*free dimensions are 'N'"):
        cb.Session(queue, unary("Neg"), dims={"batch": 1})


def test_options_are_not_reused_with_other_dims(queue):
    options = ort.SessionOptions()
    for _ in range(2):
        assert cb.Session(queue, unary("Neg"), options=options, dims={"N": 2}).inputs[0].shape == (
            2,
        )
    with pytest.raises(ValueError, match="new SessionOptions"):
        cb.Session(queue, unary("Neg"), options=options, dims={"N": 3})


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            "(string[1] words) => (string[1] y) { y = Identity(words) }",
            "input 'words' is tensor.string",
        ),
        (
            "(float[1] x) => (seq(float[1]) many) { many = SequenceConstruct(x) }",
            "output 'many' is seq",
        ),
        ("(map(int64, float) table, float x) => (float y) { y = Neg(x) }", "input 'table' is map"),
        (
            "(int4[2] nibbles) => (float[2] y) { y = Cast<to = 1>(nibbles) }",
            "'nibbles' is tensor.int4",
        ),
    ],
)
def test_other_values_are_refused_at_load(queue, graph, message):
    with pytest.raises(cb.BridgeError, match=message):
        cb.Session(queue, model(graph))


def test_files_that_are_not_models(queue, tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        cb.Session(queue, tmp_path / "absent.onnx")
    with pytest.raises(cb.BridgeError, match="whole ONNX file"):
        cb.Session(queue, b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(TypeError, match="path, bytes"):
        cb.Session(queue, 3)


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize(
    "name",
    ["squeezenet_fp16", "fastestdet", "ultraface_rfb_320", "yunet_n_dynamic", "super_resolution"],
)
def test_real_models(queue, route, data, name):
    path = data / "models" / f"{name}.onnx"
    session = cb.Session(queue, path, route=route)
    (info,) = session.inputs
    shape = [d if isinstance(d, int) else 96 if axis else 1 for axis, d in enumerate(info.shape)]
    for seed in range(2):
        values = np.random.default_rng(seed).random(shape).astype(info.dtype)
        results = session.run(tensor_of(queue, values, F.READ_ONLY))
        for output, expected in plain_run(path, {info.name: values}).items():
            assert_allclose(results[output].get(), expected, rtol=0, atol=0, strict=True)
    if route == "mapped":
        assert sum(t.copied_bytes for t in session.transfers) == 0
