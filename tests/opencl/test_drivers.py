import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

import clbridge as cb
from clbridge.opencl import drivers
from tests.support import machine


def test_the_default_queue_keeps_its_context(context):
    assert cb.default_queue().context == cb.default_queue().context


def test_pyopencl_ctx_chooses(context, monkeypatch):
    device = context.devices[0]
    index = drivers.platforms().index(device.platform)
    for request in (f"{index}:{device.name[:12].upper()}", f"{device.platform.name}:{device.name}"):
        monkeypatch.setenv("PYOPENCL_CTX", request)
        assert cb.default_queue().device.name == device.name
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(cb.BridgeError, match="choose from: 0:0"):
        cb.default_queue()


@pytest.mark.skipif(sys.platform != "linux", reason="hides the drivers in Linux's way")
def test_the_embedded_driver_is_found_with_no_system_driver(tmp_path):
    machine.need("embedded", drivers.embedded_library(), "intel-opencl-rt is not installed")
    code = "import clbridge as cb; print(cb.default_queue().device.platform.name)"
    done = machine.python(
        "-c", code, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None, PYOPENCL_CTX=None
    )
    assert done.stdout.strip() == "Intel(R) OpenCL", done.stderr


def fake_platform(name, kind, unified):
    platform = SimpleNamespace(name=name)
    device = SimpleNamespace(
        type=kind, host_unified_memory=unified, available=True, platform=platform
    )
    platform.get_devices = lambda: [device]
    return platform


def test_a_discrete_gpu_is_preferred_and_the_embedded_driver_is_not_loaded(monkeypatch):
    platforms = [
        fake_platform("PoCL", cl.device_type.CPU, True),
        fake_platform("OpenCLOn12", cl.device_type.GPU, False),
        fake_platform("integrated", cl.device_type.GPU, True),
        fake_platform("discrete", cl.device_type.GPU, False),
    ]
    monkeypatch.setattr(drivers, "system_platforms", lambda: platforms)
    monkeypatch.setattr(drivers, "_load_embedded", pytest.fail)
    assert drivers._best_device().platform.name == "discrete"
    platforms.pop()
    assert drivers._best_device().platform.name == "integrated"


@pytest.mark.parametrize(
    ("processor", "cure"), [("aarch64", "apt install pocl-opencl-icd"), ("x86_64", r"\[driver\]")]
)
def test_no_driver_at_all(monkeypatch, processor, cure):
    monkeypatch.setattr(drivers, "system_platforms", list)
    monkeypatch.setattr(drivers, "_load_embedded", lambda: None)
    monkeypatch.setattr(drivers.platform, "machine", lambda: processor)
    monkeypatch.setattr(drivers, "sys", SimpleNamespace(platform="linux"))
    with pytest.raises(cb.BridgeError, match=cure):
        cb.default_queue()
