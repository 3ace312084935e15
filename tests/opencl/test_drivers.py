import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import clbridge as cb
from clbridge.hardware import selection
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


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_the_embedded_driver_is_found_with_no_registry_entry():
    import winreg

    machine.need("embedded", not drivers.system_platforms(), "the system has a driver")
    with pytest.raises(FileNotFoundError):
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SOFTWARE\Khronos\OpenCL\Vendors")
    assert cb.default_queue().device.platform.name == "Intel(R) OpenCL"


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_a_path_that_the_embedded_driver_cannot_open(monkeypatch):
    monkeypatch.setattr(drivers, "embedded_library", lambda: Path("C:/\U0001f600/intelocl64.dll"))
    assert "Move the environment" in drivers._load_embedded.__wrapped__()


@pytest.mark.parametrize(
    ("processor", "cure"), [("aarch64", "apt install pocl-opencl-icd"), ("x86_64", r"\[driver\]")]
)
def test_no_driver_at_all(monkeypatch, processor, cure):
    monkeypatch.setattr(drivers, "system_platforms", list)
    monkeypatch.setattr(drivers, "_load_embedded", lambda: None)
    monkeypatch.setattr(drivers.platform, "machine", lambda: processor)
    monkeypatch.setattr(drivers, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(selection, "_chosen", {})
    with pytest.raises(cb.BridgeError, match=cure):
        cb.default_queue()


def test_building_kernels_prints_nothing(choice_of_device):
    program = (
        "import numpy as np, clbridge as cb;"
        "cb.topk(cb.from_dlpack(cb.default_queue(), np.ones(99, 'f')), 1)[0].get()"
    )
    caches = {"PYOPENCL_NO_CACHE": 1, "POCL_KERNEL_CACHE": 0}
    done = machine.python("-c", program, cwd=machine.ROOT, PYOPENCL_CTX=choice_of_device, **caches)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
