import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import clbridge as cb
from clbridge.bridge import starting
from clbridge.hardware import discovery
from clbridge.hardware.matching import match
from tests.support import hardware, machine
from tests.support.models import unary


@pytest.mark.parametrize("name", ["cpu", "CPU", "CPUExecutionProvider", ("cpu", {})])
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


def test_acl_and_unlisted_providers(queue):
    with pytest.raises(cb.BridgeError, match=r"from source.*1\.31 or earlier"):
        cb.Session(queue, unary("Neg"), provider="acl")
    with pytest.raises(cb.BridgeError, match="RknpuExecutionProvider provider is not installed"):
        cb.Session(queue, unary("Neg"), provider="RknpuExecutionProvider")


@pytest.fixture
def pretend(queue, monkeypatch):
    """Makes the queue's device one of a made-up machine, whose providers compute on the CPU."""
    asked, real = [], ort.InferenceSession

    def pretend(reports, own, *installed, broken=(), nodes_on=(), no_conv=()):
        class Session(real):
            def __init__(self, model, options, providers, **keywords):
                asked.extend(providers)
                self.name = providers[0][0]
                if self.name in broken:
                    raise RuntimeError("the driver is too old")
                super().__init__(model, options, ["CPUExecutionProvider"])
                self.lacks_a_library = self.name in no_conv and b"Conv" in model

            def run(self, *arguments):
                if self.lacks_a_library:
                    raise RuntimeError("libcudnn.so.9 was not found")
                return super().run(*arguments)

            def get_providers(self):
                return [self.name]

            def get_provider_graph_assignment_info(self):
                node = SimpleNamespace(name="", op_type="Neg")
                return [SimpleNamespace(ep_name=n, get_nodes=lambda: [node]) for n in nodes_on]

        reports = [replace(r, handle=queue.device) if r is reports[own] else r for r in reports]
        names = [provider.runtime_name for provider in hardware.table(*installed)]
        monkeypatch.setattr(discovery, "discover", lambda _: match(reports))
        monkeypatch.setattr(discovery, "installed", lambda: hardware.table(*installed))
        monkeypatch.setattr(discovery.from_opencl, "kind_of", lambda _: "gpu")
        monkeypatch.setattr(ort, "get_available_providers", lambda: names)
        monkeypatch.setattr(ort, "InferenceSession", Session)
        monkeypatch.setattr(ort, "preload_dlls", lambda: None)
        return asked

    return pretend


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("own", "provider", "options"),
    [
        (0, "auto", {"device_id": "1"}),
        (1, "auto", {"device_id": "0"}),
        (0, "directml", {"device_id": "1"}),
        (
            0,
            ("directml", {"disable_metacommands": 1}),
            {"device_id": "1", "disable_metacommands": "1"},
        ),
        (0, ("directml", {"device_id": 0}), {"device_id": "0"}),
        (0, ("directml", {"device_filter": "npu"}), {"device_filter": "npu"}),
    ],
)
def test_the_runtime_is_given_the_queues_own_device(queue, pretend, own, provider, options):
    asked = pretend(hardware.LAPTOP, own, "directml")
    session = cb.Session(queue, unary("Neg"), provider=provider)
    assert asked == [("DmlExecutionProvider", options)]
    assert (session.provider, session.provider_options) == ("directml", options)
    assert provider != "auto" or f"device_id {1 - own}, matched by LUID" in session.provider_reason


def test_a_gpu_queue_on_the_cpu_provider_is_warned_of(queue, pretend):
    pretend(hardware.ANONYMOUS_TWINS, 0, "directml")
    with pytest.warns(RuntimeWarning, match="runs on the CPU.*not unique") as caught:
        assert cb.Session(queue, unary("Neg")).provider == "cpu"
    assert caught[0].filename == __file__
    with pytest.raises(cb.BridgeError, match=r"cpu_fallback=False.*not unique"):
        cb.Session(queue, unary("Neg"), cpu_fallback=False)
    with warnings.catch_warnings(action="error"):
        cb.Session(queue, unary("Neg"), provider="cpu")


def test_auto_moves_on_aloud_and_a_named_provider_does_not(queue, pretend):
    pretend(hardware.LAPTOP, 0, "cuda", "directml", broken=["CUDAExecutionProvider"])
    with pytest.warns(RuntimeWarning, match="cuda provider did not start.*driver is too old"):
        session = cb.Session(queue, unary("Neg"))
    assert (session.provider, "too old" in session.provider_reason) == ("directml", True)
    with pytest.raises(cb.BridgeError, match=r"driver is too old.*onnxruntime-gpu\[cuda"):
        cb.Session(queue, unary("Neg"), provider="cuda")


TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))


def test_auto_moves_on_from_cuda_without_cudnn(queue, pretend):
    pretend(hardware.LAPTOP, 0, "cuda", "directml")
    assert cb.Session(queue, unary("Neg")).provider == "cuda"
    pretend(hardware.LAPTOP, 0, "cuda", "directml", no_conv=[CUDA])
    with pytest.warns(RuntimeWarning, match=r"libcudnn.*onnxruntime-gpu\[cuda,cudnn\]"):
        assert cb.Session(queue, unary("Neg")).provider == "directml"
    assert cb.Session(queue, unary("Neg"), provider="cuda").provider == "cuda"


@pytest.mark.parametrize(
    ("name", "option", "entry"),
    [
        ("cuda", "enable_cuda_graph", None),
        ("tensorrt", "trt_cuda_graph_enable", None),
        ("directml", "enable_graph_capture", None),
        ("directml", None, "ep.dml.enable_graph_capture"),
        ("webgpu", "enableGraphCapture", None),
        ("webgpu", None, "ep.webgpuexecutionprovider.enableGraphCapture"),
    ],
)
def test_graph_capture_is_refused_by_name(queue, pretend, monkeypatch, name, option, entry):
    def session(value):
        options = ort.SessionOptions()
        if entry:
            options.add_session_config_entry(entry, str(int(value)))
        provider = name, {option: value} if option else {}
        return cb.Session(queue, unary("Neg"), provider=provider, options=options)

    pretend(hardware.LAPTOP, 0, "cuda", name)
    monkeypatch.setattr(starting.plugins, "offers_of", lambda _: [])
    monkeypatch.setattr(starting, "_pinned", {})
    for value in (True, 1):
        with pytest.raises(ValueError, match=f"Leave {option or entry} out"):
            session(value)
    assert session(False).provider == name


SECOND_CUDA_DEVICE = [hardware.TWINS[0], hardware.seen("cuda", hardware.RTX, 1, luid=1)]


@pytest.mark.parametrize(
    ("given", "device_id"), [({}, "1"), ({"trt_fp16_enable": "1"}, "1"), ({"device_id": "3"}, "3")]
)
def test_cuda_is_behind_tensorrt_on_the_same_device(queue, pretend, given, device_id):
    asked = pretend(SECOND_CUDA_DEVICE, 0, "cuda", "tensorrt")
    assert cb.Session(queue, unary("Neg"), provider=("tensorrt", given)).provider == "tensorrt"
    device = {"device_id": device_id}
    assert asked == [(TENSORRT, device | given), (CUDA, device)]


@pytest.mark.parametrize(
    ("nodes_on", "warned"), [([CPU], True), ([CUDA, CPU], False), ([TENSORRT, CPU], False)]
)
def test_a_model_is_said_to_run_on_the_cpu_only_if_all_of_it_does(
    queue, pretend, recwarn, nodes_on, warned
):
    pretend(hardware.LAPTOP, 0, "cuda", "tensorrt", nodes_on=nodes_on)
    assert len(cb.Session(queue, unary("Neg"), provider="tensorrt").cpu_nodes) == 1
    assert any("all run on the CPU" in str(warning.message) for warning in recwarn) == warned


@pytest.mark.parametrize(
    ("windows", "package", "provider", "preloads"),
    [
        (True, "torch", "cuda", 1),
        (True, "torch", "tensorrt", 1),
        (True, "nvidia", "cuda", 1),
        (False, "nvidia", "cuda", 1),
        (False, "torch", "cuda", 0),
        (True, "other", "cuda", 0),
        (True, "torch", "directml", 0),
    ],
)
def test_cudas_libraries_are_preloaded_from_the_package_that_has_them(
    queue, pretend, monkeypatch, tmp_path, windows, package, provider, preloads
):
    asked, calls = pretend(hardware.LAPTOP, 0, "cuda", "tensorrt", "directml"), []
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, package, raising=False)
    for absent in {"torch", "nvidia"} - {package}:
        monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.setattr(starting, "_WINDOWS", windows)
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append(list(asked)))
    assert cb.Session(queue, unary("Neg"), provider=provider).provider == provider
    assert calls == [[]] * preloads  # No session had been asked for yet.
