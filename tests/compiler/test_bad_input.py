"""Bad models, bad indices and failing drivers, on the opencl provider."""

import contextlib
import dataclasses
import gc
import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from clbridge.opencl import memory, programs, queues
from clbridge.plans.profile import Profile
from tests.support.memory import F, tensor_of
from tests.support.models import model
from tests.support.native import ADD4, CHAIN, GATHER, TOTAL, VALUES, lists, native

pytestmark = pytest.mark.filterwarnings("ignore:The opencl provider leaves")

WEIGHTED = "(float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }"
ODD_NAME = '*/ "}\n#error odd\x1b[2J{0}%s\u202e'


def driver_error(queue):
    with pytest.raises(cl.Error) as caught:
        cl.Buffer(queue.context, F.READ_WRITE, 0)
    return type(caught.value)(*caught.value.args)


def test_the_ort_format(queue, tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "model.ort"
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    ort.InferenceSession(model(ADD4).SerializeToString(), options, ["CPUExecutionProvider"])
    for source in (path, path.read_bytes()):
        with pytest.raises(cb.BridgeError, match=r"\.ort format. Pass the \.onnx file"):
            native(queue, source)


def test_a_file_that_is_cut_short_anywhere(queue):
    whole = model(WEIGHTED).SerializeToString()
    for size in range(len(whole)):
        with pytest.raises(cb.BridgeError, match="Check that it is a whole ONNX file"):
            native(queue, whole[:size])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[4] x) => (float[4] y) { y = Add(x, lost) }", "provides the value 'lost'"),
        ("(float[4] x) => (float[4] y) { s = Add(x, y)  y = Add(s, x) }", "not valid ONNX"),
        ("(float[4] x) => (int64[4] y) { y = Add(x, x) }", "declares its output 'y' as int64"),
        ("(float[4] x) => (float[4] y) { y = Add(x) }", "The Add node that makes 'y'"),
        ("(float[4] x) => (float[4] y) { y = Unheard(x) }", "Unheard node .* Replace the operator"),
        ("(string[4] x) => (string[4] y) { y = Identity(x) }", "only dense tensors of numbers"),
    ],
)
def test_a_model_that_cannot_run(queue, graph, message):
    with pytest.raises(cb.BridgeError, match=message):
        native(queue, graph, cpu_fallback=True)


def test_a_weight_with_too_few_bytes_or_an_unknown_type(queue):
    source = model(WEIGHTED)
    source.graph.initializer[0].dims[:] = [2**40]
    with pytest.raises(cb.BridgeError, match="The weight 'w' could not be read"):
        native(queue, source)
    source = model(WEIGHTED)
    source.graph.input[0].type.tensor_type.elem_type = 999
    with pytest.raises(cb.BridgeError, match="999"):
        native(queue, source)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"provider": ("opencl", {"device_id": 1})},
            ValueError,
            "no option 'device_id'.*'kernels'",
        ),
        ({"provider": ("opencl", {"kernels": "fast"})}, ValueError, "'auto', 'cpu', 'gpu'"),
        ({"provider": ("opencl", {"precision": 16})}, ValueError, "'float32', 'float16'"),
        ({"route": "device"}, ValueError, "route must be one of"),
        ({"dims": {"batch": 1}}, ValueError, "free dimensions are 'N'"),
        ({"options": {}}, TypeError, "SessionOptions"),
    ],
)
def test_wrong_options(queue, keywords, error, message):
    with pytest.raises(error, match=message):
        native(queue, CHAIN, **keywords)


def test_an_input_that_is_too_large(queue):
    session = native(queue, CHAIN)
    with pytest.raises(cb.BridgeError, match=r"float32\[1099511627776\].*smaller input"):
        session.run(np.broadcast_to(np.float32(1), 2**40))
    with pytest.raises(cb.BridgeError, match="smaller input"):
        native(queue, CHAIN, dims={"N": 2**40})
    assert lists(session.run(VALUES))["z"] == list(5 * VALUES)


def test_activations_that_are_too_large_together(queue):
    size = min(queue.device.max_mem_alloc_size // 4, 2**30)
    count = queue.device.global_mem_size // (4 * size) + 3
    up = " ".join(f"s{k + 1} = Add(s{k}, s{k})" for k in range(count))
    down = " ".join(f"t{k} = Add(t{k + 1}, s{k})" for k in reversed(range(count)))
    graph = f"(float[{size}] s0) => (float[N] t0) {{ {up} t{count} = Neg(s{count}) {down} }}"
    with pytest.raises(cb.BridgeError, match=r"for its activations, but .* Use a smaller"):
        native(queue, graph)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape(huge)",
        "c = Expand(one, huge)",
        "c = Tile(square, huge)",
        "c = Range(one, many, one)",
        "pads = Concat<axis = 0>(huge, huge)  c = Pad(square, pads)",
        'c = Resize(square, "", "", huge)',
        "o = ConstantOfShape(huge)  c = EyeLike(o)",
        "depth = Cast<to = 7>(many)  c = OneHot(huge, depth, pair)",
        "depth = Cast<to = 7>(many)  c = HannWindow(depth)",
        "c = MelWeightMatrix(large, large, large, one, one)",
    ],
)
def test_a_constant_of_an_absurd_size(queue, nodes):
    graph = f"""(float[1] x) => (float[] y) <int64[2] huge = {{4000000, 4000000}},
        float one = {{1}}, float many = {{1e13}}, float[1, 1] square = {{1}},
        float[2] pair = {{0, 1}}, int64 large = {{4000000}}> {{ {nodes}  y = Add(x, c) }}"""
    with pytest.raises(cb.BridgeError, match=r"node .* needs a tensor of .* model's constants"):
        native(queue, graph, cpu_fallback=True)


def with_external_weight(folder, location, graph=WEIGHTED):
    source = model(graph)
    (weight,) = source.graph.initializer
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=str(location))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    return folder / "model.onnx"


def test_external_weights_in_the_folder_of_the_model(queue, tmp_path):
    path, data = with_external_weight(tmp_path, "data/w.bin"), tmp_path / "data" / "w.bin"
    data.parent.mkdir()
    with pytest.raises(cb.BridgeError, match=r"'w' could not be read.* in one folder"):
        native(queue, path)
    data.write_bytes(VALUES[:3].tobytes())
    with pytest.raises(cb.BridgeError, match=r"'w' could not be read.* complete"):
        native(queue, path)
    data.write_bytes(VALUES.tobytes())
    with pytest.raises(cb.BridgeError, match="must be passed as a path"):
        native(queue, path.read_bytes())
    session = native(queue, path)
    data.unlink()
    assert_array_equal(session.run(VALUES)["y"].get(), 2 * VALUES)


def test_an_external_weight_inside_a_loop(queue, tmp_path):
    source = model("""(float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
        d = Identity(c)  w = Constant<value = float[1] {0}>()  u = Add(v, w) }> }""")
    weight = source.graph.node[0].attribute[0].g.node[1].attribute[0].t
    weight.CopyFrom(onnx.numpy_helper.from_array(VALUES))
    onnx.save(
        source, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0,
        convert_attribute=True,
    )  # fmt: skip
    session = native(queue, tmp_path / "model.onnx", cpu_fallback=True)
    assert_array_equal(session.run({"x": VALUES, "n": 2})["y"].get(), 3 * VALUES)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_weights_outside_the_folder_of_the_model(queue, tmp_path, way):
    outside = tmp_path / "w.bin"
    outside.write_bytes(VALUES.tobytes())
    location = {"relative": "../w.bin", "absolute": outside, "link": "w.bin"}[way]
    path = with_external_weight(tmp_path / "model", location)
    if way == "link":
        with contextlib.suppress(OSError):  # Wine makes no link, and gives no error.
            (path.parent / "w.bin").symlink_to(outside)
        if not (path.parent / "w.bin").is_symlink():
            pytest.skip("this account cannot make links")
    with pytest.raises(cb.BridgeError, match=r"outside its folder. Save the model again"):
        native(queue, path)


def oddly_named(graph):
    source = model(graph)
    for node in source.graph.node:
        node.name += ODD_NAME
        for names in (node.input, node.output):
            names[:] = [name + ODD_NAME for name in names]
    for value in (*source.graph.input, *source.graph.output):
        value.name += ODD_NAME
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += ODD_NAME
    return source


def test_names_do_not_reach_the_kernels(queue, monkeypatch):
    built, real = [], programs.build
    monkeypatch.setattr(programs, "build", lambda *given: built.append(given) or real(*given))
    inputs = {"x": VALUES, "at": np.int64([3, 0])}
    native(queue, GATHER).run(inputs)
    ordinary, built[:] = built.copy(), []
    outputs = native(queue, oddly_named(GATHER)).run({n + ODD_NAME: x for n, x in inputs.items()})
    assert lists(outputs) == {"y" + ODD_NAME: [4, 1]}
    assert built == ordinary != []


@pytest.mark.parametrize(
    ("graph", "at", "cpu_fallback"),
    [
        (GATHER, [9], False),
        (GATHER, [[0]], False),
        (GATHER.replace("Gather(x, at)", "Reshape(x, at)"), [3], False),
        (GATHER.replace("Gather(x, at)", "Gather(x, lost)"), [0], False),
        (GATHER.replace("Gather(x, at)", "Unique(x)"), [0], False),
        (GATHER.replace("Gather", "Unheard"), [0], True),
        (GATHER.replace("y = Gather(x,", "s = SequenceConstruct(x) y = SequenceAt(s,"), [5], True),
        (GATHER.replace("Gather(x, at)", "Add(y, x)"), [0], False),
    ],
    ids=["index", "rank", "shape", "missing", "refusal", "load", "piece", "cycle"],
)
def test_names_are_plain_text_in_messages(queue, graph, at, cpu_fallback):
    inputs = {"x" + ODD_NAME: VALUES, "at" + ODD_NAME: np.int64(at)}
    with pytest.raises((cb.BridgeError, ValueError)) as caught:
        native(queue, oddly_named(graph), cpu_fallback=cpu_fallback).run(inputs)
    assert str(caught.value).isprintable()


def test_names_that_are_not_utf_8(queue):
    graph = "(float[4] x) => (float[K] y) { HELD = Add(x, x)  [NODE] y = Unique(HELD) }"
    whole = model(graph).SerializeToString()
    session = native(queue, whole.replace(b"NODE", b"\xb2\xe3_1"), cpu_fallback=True)
    assert lists(session.run(VALUES)) == {"y": [0, 2, 6, 8]}
    for name in (b"HELD", b"ique"):
        with pytest.raises(cb.BridgeError, match=r"Un.* node 'NODE'"):
            native(queue, whole.replace(name, b"\xb2\xe3_1"), cpu_fallback=True)


@pytest.mark.parametrize("bad", [4, -5, 2**32, -(2**63)])
def test_an_index_out_of_range_reads_zero(queue, kernels, bad):
    session = native(queue, GATHER, provider=("opencl", {"kernels": kernels}))
    x = tensor_of(queue, np.float32([9, 1, 2, 3, 4, 9]))[1:5]
    inputs = {"x": x, "at": tensor_of(queue, [3, bad, -4])}
    with pytest.raises(cb.BridgeError, match=r"The Gather node 'lookup' .* out of range"):
        session.run(inputs)
    assert lists(session.run(inputs, is_blocking=False)) == {"y": [4, 0, 1]}
    with pytest.raises(cb.BridgeError, match=r"did not block .* 'lookup' .* out of range"):
        session.check()
    assert lists(session.run({"x": x, "at": np.int64([1])})) == {"y": [2]}


def test_an_index_out_of_range_writes_nothing(queue):
    graph = """(float[4] x, int64[3] at, int64[3] to) => (float[4] y) {
        [read] picked = Gather(x, at)  [write] y = ScatterElements(x, to, picked) }"""
    session, around = native(queue, graph), tensor_of(queue, np.full(8, 9, "f"))
    inputs = {"x": VALUES, "at": np.int64([3, 3, 3]), "to": np.int64([4, 1, -5])}
    with pytest.raises(cb.BridgeError, match=r"The ScatterElements node 'write' .* out of range"):
        session.run(inputs)
    session.run(inputs, out=around[2:6], is_blocking=False)
    assert around.get().tolist() == [9, 9, 1, 4, 3, 4, 9, 9]


def test_a_failed_build(queue, monkeypatch):
    session, real = native(queue, CHAIN), programs.build

    def broken(context, device, program):
        generated = f"{program.generated}\n#error broken"
        return real(context, device, dataclasses.replace(program, generated=generated))

    with monkeypatch.context() as patch:
        patch.setattr(programs, "build", broken)
        with pytest.raises(cb.BridgeError, match=r"did not build on .* Update the driver"):
            session.run(VALUES)
    assert lists(session.run(VALUES))["z"] == list(5 * VALUES)


def test_a_failed_upload_of_the_weights(queue, monkeypatch):
    def refuse(*_):
        raise driver_error(queue)

    monkeypatch.setattr(memory, "constant", refuse)
    with pytest.raises(cb.BridgeError, match="OpenCL failed while loading the model"):
        native(queue, WEIGHTED)


@pytest.mark.unguarded
@pytest.mark.parametrize("way", ["run", "stream", "interrupt"])
def test_a_failure_at_each_call(either_queue, monkeypatch, way):
    queue, struck, countdown = either_queue, [], [None]
    error = KeyboardInterrupt() if way == "interrupt" else driver_error(queue)
    expected = KeyboardInterrupt if way == "interrupt" else cb.BridgeError

    def sabotage(owner, name):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            if countdown[0] and next(countdown[0]) == 0:
                struck.append(name)
                raise error
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    for name in ("enqueue_copy", "enqueue_fill_buffer", "enqueue_nd_range_kernel"):
        sabotage(cl, name)
    for target in [
        (cl.Event, "wait"), (cl.Kernel, "_set_arg_multi"), (cl.CommandQueue, "flush"),
        (queues, "enqueue_marker"), (memory, "allocate"), (Profile, "check_allocation"),
    ]:  # fmt: skip
        sabotage(*target)
    inputs = {"x": tensor_of(queue, VALUES, F.WRITE_ONLY), "at": np.arange(4)}
    for number in itertools.count():
        session = native(queue, TOTAL)
        state = session.state({"h0": "hn"}, {"h0": VALUES})
        countdown[0] = itertools.count(number, -1)
        try:
            if way == "stream":
                list(session.stream([inputs], state=state))
            else:
                session.run(inputs, state=state)
        except expected:
            pass
        else:
            assert len(struck) == number, f"{struck[-1]} failed in silence"
            break
        finally:
            countdown[0] = None
        assert lists(session.run(inputs, state=state)) == {"y": list(2 * VALUES)}, struck[-1]
    assert len(set(struck)) == 9


def test_dropping_a_session_frees_its_buffers(queue, monkeypatch):
    graph = """(float[4] x, int64[4] at, float[4] h0) => (float[4] y, float[4] hn)
        <float[4] w = {1, 2, 3, 4}> {
        s = Add(x, w)  picked = Gather(s, at)  hn = Add(picked, h0)  y = Add(s, s) }"""
    seen, real = {}, cl.Kernel._set_arg_multi

    def set_arg(kernel, pairs):
        for value in pairs[1::2]:
            if isinstance(value, cl.Buffer) and value.int_ptr not in seen:
                seen[value.int_ptr] = cl.Buffer.from_int_ptr(value.int_ptr, retain=True)
        real(kernel, pairs)

    monkeypatch.setattr(cl.Kernel, "_set_arg_multi", set_arg)
    gc.disable()  # A device's memory is too scarce to wait for the collector.
    try:
        session = native(queue, graph)
        session.run({"x": VALUES, "at": np.arange(4)}, state=session.state({"h0": "hn"}))
        assert sum(buffer.reference_count > 1 for buffer in seen.values()) >= 4
        del session
        queue.finish()
        queues.release_finished()
        assert [buffer.reference_count for buffer in seen.values()] == [1] * len(seen)
    finally:
        gc.enable()


def test_batches_that_do_not_broadcast_name_the_node(queue):
    graph = "(float[A, 4, 5] a, float[B, 5, 4] b) => (float[A, 4, 4] y) { [both] y = MatMul(a, b) }"
    with pytest.raises((ValueError, cb.BridgeError), match="'both' cannot take inputs"):
        native(queue, graph).run({"a": np.ones((3, 4, 5), "f"), "b": np.ones((2, 5, 4), "f")})
