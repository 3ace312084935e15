"""Real providers other than the CPU's: WebGPU, OpenVINO and DirectML."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.bridge.binding import Binding
from tests.support import frames, machine
from tests.support.memory import tensor_of
from tests.support.models import NONZERO, model, plain_run, unary

pytestmark = pytest.mark.providers


def partly_supported():
    """No provider but the CPU's has Det."""
    graph = model("(float[2, 2] x) => (float y) { n = Neg(x)  y = Det(n) }")
    graph.graph.node[1].name = "odd"  # The text format of onnx 1.17 cannot name a node.
    return graph


def test_new_contents_are_seen_and_the_copies_are_owned_up_to(queue, route, device_provider):
    session = cb.Session(queue, unary("Neg"), provider=device_provider, route=route)
    x, y = (tensor_of(queue, np.zeros(4, "f")) for _ in range(2))
    for value in (1.0, 2.0):
        session.run(x.fill(value), out=y)
        assert y.get().tolist() == [-value] * 4
    assert (session.provider, session.cpu_nodes) == (device_provider[0], ())
    assert [(t.provider_copied_bytes, t.zero_copy) for t in session.transfers] == [(16, False)] * 2


@pytest.mark.filterwarnings("ignore:.*all run on the CPU")
def test_changing_shapes(queue, device_provider):
    session = cb.Session(queue, model(NONZERO), provider=device_provider)
    for values in ([1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0]):
        found = session.run(np.float32(values))["y"].get()
        assert found.tolist() == [np.flatnonzero(values).tolist()]
    # As exporters do, it gives the output the names of other lengths.
    graph = model("(float[A, B] x, int64[2] s) => (float[A, B] y) { n = Neg(x) y = Reshape(n, s) }")
    session = cb.Session(queue, graph, provider=device_provider)
    for shape in ((2, 3), (2, 3), (3, 2)):
        result = session.run({"x": np.arange(6, dtype="f").reshape(2, 3), "s": np.int64(shape)})[
            "y"
        ]
        assert result.get().tolist() == (-np.arange(6)).reshape(shape).tolist()


@pytest.mark.filterwarnings("ignore:.*all run on the CPU")
def test_a_length_that_depends_on_the_data_is_never_cut_short(queue, device_provider):
    graph = "(float[6] x, int64[1] n) => (float[K] y) <int64[1] o = {0}> {"
    graph += "s = Slice(x, o, n)  y = Neg(s) }"
    session, x = cb.Session(queue, model(graph), provider=device_provider), np.ones(6, "f")
    for length in (2, 2, 2, 5, 1):
        assert session.run({"x": x, "n": np.int64([length])})["y"].get().tolist() == [-1] * length
    with pytest.raises(ValueError, match=r"shape \(5,\), but out has \(2,\)"):
        session.run({"x": x, "n": np.int64([5])}, out=tensor_of(queue, x[:2]))


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("name", "sizes", "fields"),
    [
        ("fastestdet", [(352, 352)] * 2, {"channels": "bgr"}),
        ("ultraface_rfb_320", [(320, 240)] * 2, {"scale": 1, "mean": 127, "std": 128}),
        ("yunet_n_dynamic", [(96, 64), (64, 128), (96, 64)], {"scale": 1, "channels": "bgr"}),
    ],
)
def test_real_models(queue, data, device_provider, name, sizes, fields):
    if device_provider[0] == "directml" and name != "fastestdet" and cb.devices()[0].kind != "gpu":
        pytest.skip("under Wine, DirectML cannot compile this model")
    path = data / "models" / f"{name}.onnx"
    session = cb.Session(queue, path, provider=device_provider)
    for size, photo in zip(sizes, ("astronaut", "coffee", "chelsea"), strict=False):
        rgb = frames.photo(data, photo)
        preprocess = cb.Preprocessor(queue, cb.PreprocessSpec(*size, **fields))
        x = preprocess(tensor_of(queue, rgb), cb.FrameFormat("rgb", *rgb.shape[1::-1]))
        results = session.run(x)
        for output, expected in plain_run(path, {session.inputs[0].name: x.get()}).items():
            assert_allclose(results[output].get(), expected, atol=1e-3, strict=True)
    assert "Conv" not in {node.op_type for node in session.cpu_nodes}


@pytest.mark.filterwarnings("ignore:.*all run on the CPU")
def test_nodes_on_the_cpu_are_shown_and_can_be_forbidden(queue, device_provider):
    def session(graph, **keywords):
        return cb.Session(queue, graph, provider=device_provider, **keywords)

    partly = session(partly_supported())
    assert [(node.name, node.op_type) for node in partly.cpu_nodes] == [("odd", "Det")]
    assert partly.run(np.float32([[1, 2], [3, 4]]))["y"].get() == pytest.approx(-2)
    with pytest.raises(cb.BridgeError, match=r"1 node.*Det 'odd'"):
        session(partly_supported(), cpu_fallback=False)
    assert session(unary("Neg"), cpu_fallback=False).cpu_nodes == ()
    with pytest.warns(RuntimeWarning, match="all run on the CPU"):
        session(model("(float[2, 2] x) => (float y) { y = Det(x) }"))

    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "0")
    assert session(partly_supported(), options=options).cpu_nodes is None
    with pytest.raises(cb.BridgeError, match="needs ONNX Runtime's record"):
        session(partly_supported(), options=options, cpu_fallback=False)


def test_a_broken_model_is_not_blamed_on_the_provider(queue, device_provider):
    with pytest.raises(cb.BridgeError, match=r"could not load the model.*whole ONNX file"):
        cb.Session(queue, b"<html></html>", provider=device_provider)


def test_threads_share_a_session(queue, device_provider):
    session = cb.Session(queue, unary("Neg", "float[64]"), provider=device_provider)

    def work(seed):
        x = tensor_of(queue, np.full(64, seed, "f"))
        return {value for _ in range(20) for value in session.run(x)["y"].get().tolist()}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{-seed} for seed in range(4)]


def test_directml_moves_a_buffer_through_identity(queue, route, directml):
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.dml.disable_graph_fusion", "1")
    session = cb.Session(queue, unary("Identity"), provider=directml, route=route, options=options)
    values = np.arange(1000, dtype="f")
    assert session.run(tensor_of(queue, values))["y"].get().tolist() == values.tolist()
    assert (session.provider_options, session.cpu_nodes) == (directml[1], ())


def test_directml_runs_never_overlap(queue, directml, monkeypatch):
    inside, crowds, start = [], [], threading.Barrier(4)

    def run(self, *arguments, real=Binding._run):
        inside.append(self)
        time.sleep(0.002)  # Lets any other thread in that could come.
        try:
            return real(self, *arguments)
        finally:
            crowds.append(len(inside))
            inside.remove(self)

    def work(seed):
        session = cb.Session(queue, unary("Neg", "float[4]"), provider=directml)
        start.wait()
        return {session.run(np.full(4, seed, "f"))["y"].get()[3] for _ in range(10)}

    monkeypatch.setattr(Binding, "_run", run)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{-seed} for seed in range(4)]
    gc.collect()
    assert crowds == [1] * 40


def test_directml_with_an_id_that_does_not_exist(queue, directml):
    with pytest.raises(
        cb.BridgeError, match=r"(?s)did not start.*'77'.*887A0002.*clbridge devices"
    ):
        cb.Session(queue, unary("Neg"), provider=("directml", {"device_id": 77}))


def test_directml_is_never_put_on_a_software_adapter(queue, directml):
    if any(device.kind == "gpu" for device in cb.devices()):
        pytest.skip("there is a real GPU")
    assert cb.Session(queue, unary("Neg")).provider == "cpu"
    with pytest.raises(cb.BridgeError, match="directml provider did not start:"):
        cb.Session(queue, unary("Neg"), provider="directml")


def test_openvino_with_a_device_that_does_not_exist(queue):
    present = "OpenVINOExecutionProvider" in ort.get_available_providers()
    machine.need("openvino", present, "onnxruntime-openvino is not installed")
    with pytest.raises(cb.BridgeError, match=r"did not start.*GPU\.7 is not available"):
        cb.Session(queue, unary("Neg"), provider=("openvino", {"device_type": "GPU.7"}))
    if queue.device.type == 2:  # A CPU.
        assert cb.Session(queue, unary("Neg"), provider="openvino").provider_options == {
            "device_type": "CPU"
        }


def test_cuda_without_its_libraries_names_one(queue):
    present = "CUDAExecutionProvider" in ort.get_available_providers()
    machine.need("cuda-wheel", present, "onnxruntime-gpu is not installed")
    if any(device.cuda_id is not None for device in cb.devices()):
        pytest.skip("CUDA may well start")
    for name in ("cuda", "tensorrt"):
        with pytest.raises(
            cb.BridgeError, match=r"did not start.*(libcu|CUDA failure).*cuda,cudnn"
        ):
            cb.Session(queue, unary("Neg"), provider=name)


def test_a_directml_session_outlives_newer_ones(queue, directml):
    """NonZero needs temporary memory, which ONNX Runtime takes from the newest session."""
    old = cb.Session(queue, model(NONZERO), provider=directml)
    cb.Session(queue, unary("Neg"), provider=directml)
    gc.collect()
    assert old.run(np.float32([1, 0, 1]))["y"].get().tolist() == [[0, 2]]
    with pytest.raises(cb.BridgeError):
        cb.Session(queue, unary("Abs", "bfloat16[2]"), provider=directml)
    gc.collect()
    assert old.run(np.float32([0, 1, 0]))["y"].get().tolist() == [[1]]
