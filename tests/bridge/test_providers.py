import numpy as np
import onnxruntime as ort
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.memory import tensor_of
from tests.support.models import NONZERO, model, unary


@pytest.mark.parametrize("name", ["auto", "cpu", "CPU", "CPUExecutionProvider", ("cpu", {})])
def test_names_of_the_cpu(queue, name):
    assert cb.Session(queue, unary("Neg"), provider=name).provider == "cpu"


def test_a_missing_provider_names_its_package(queue):
    if "DmlExecutionProvider" in ort.get_available_providers():
        pytest.skip("DirectML is installed")
    with pytest.raises(cb.BridgeError, match="install onnxruntime-directml"):
        cb.Session(queue, unary("Neg"), provider="directml")


def test_wrong_providers(queue):
    with pytest.raises(ValueError, match="'directml'"):
        cb.Session(queue, unary("Neg"), provider="direct-ml")
    with pytest.raises(TypeError, match="one name"):
        cb.Session(queue, unary("Neg"), provider=["cuda", "cpu"])


def test_without_onnx_runtime_the_error_names_the_extras(context):
    code = """if True:
        import sys
        import clbridge as cb
        assert not {"onnxruntime", "onnx"} & set(sys.modules)
        sys.modules["onnxruntime"] = None
        cb.Session(cb.default_queue(), b"")
    """
    error = machine.python("-c", code).stderr.splitlines()[-1]
    assert "BridgeError" in error
    assert all(f"[{extra}]" in error for extra in ("cpu", "directml", "cuda", "openvino"))


@pytest.fixture
def webgpu(queue):
    machine.module("onnxruntime_ep_webgpu")

    def session(graph, **keywords):
        try:
            return cb.Session(queue, graph, provider="webgpu", **keywords)
        except cb.BridgeError as error:
            machine.need("onnxruntime_ep_webgpu", False, str(error))

    return session


def test_a_device_provider_sees_new_contents_and_owns_up_to_its_copies(queue, route, webgpu):
    session = webgpu(unary("Neg"), route=route)
    x, y = (tensor_of(queue, np.zeros(4, "f")) for _ in range(2))
    for value in (1.0, 2.0):
        session.run(x.fill(value), out=y)
        assert y.get().tolist() == [-value] * 4
    assert session.provider == "webgpu"
    assert [(t.provider_copied_bytes, t.zero_copy) for t in session.transfers] == [(16, False)] * 2


def test_changing_shapes_on_a_device_provider(queue, webgpu):
    with pytest.warns(RuntimeWarning, match="all run on the CPU"):
        session = webgpu(model(NONZERO))
    for values in ([1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0]):
        assert session.run(np.float32(values))["y"].get().tolist() == [
            np.flatnonzero(values).tolist()
        ]
    session = webgpu(
        model("(float[6] x, int64[2] s) => (float[A, B] y) { n = Neg(x) y = Reshape(n, s) }")
    )
    for shape in ((2, 3), (2, 3), (3, 2)):
        result = session.run({"x": np.arange(6, dtype="f"), "s": np.int64(shape)})["y"]
        assert result.get().tolist() == (-np.arange(6)).reshape(shape).tolist()
