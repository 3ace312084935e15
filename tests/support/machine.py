"""What this machine has. Whatever it lacks is a visible skip, or a failure where it is required."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clbridge.opencl import drivers

ROOT = Path(__file__).parents[2]


def _connect_to_remote_pocl():
    """Start the driver's threads with real-time priority, which they inherit from this one.

    Its sending thread writes a timestamp to the caller's stack after each request. If the reply
    overtakes it, the caller has returned and the process crashes. `.ci/drivers` keeps the process
    on one core, so that with this priority the sender always finishes first.
    """
    usual = os.sched_getscheduler(0), os.sched_getparam(0)
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        for platform in drivers.system_platforms():
            drivers.devices_of(platform)
    finally:
        os.sched_setscheduler(0, *usual)


REMOTE = os.environ.get("POCL_DEVICES") == "remote"
if REMOTE:
    _connect_to_remote_pocl()

_wanted = os.environ.get("CLBRIDGE_TEST_PLATFORM", "").lower()
DEVICES = [d for d in drivers.all_devices() if _wanted in d.platform.name.lower()]
SIMULATED = any(d.platform.name == "Oclgrind" for d in DEVICES)
#: Fewer random cases, where every build is slow.
BRIEF = SIMULATED or bool(os.environ.get("CLBRIDGE_TEST_BRIEF"))
#: Whether to run the slow and exhaustive tests too.
SWEEPS = bool(os.environ.get("CLBRIDGE_TEST_SWEEPS"))
#: rusticl takes minutes over one CPU-shaped program, which no GPU is given.
KERNEL_SHAPES = ("gpu",) if any(d.platform.name == "rusticl" for d in DEVICES) else ("cpu", "gpu")


def label(device):
    if device is None:
        return "none"
    name = device.platform.name
    return "PoCL" if name.startswith("Portable") else name.split("(")[0].split()[0]


def need(what, present, reason):
    if not present:
        required = os.environ.get("CLBRIDGE_TEST_REQUIRE", "").split(",")
        fatal = what in required or (what == "device" and os.environ.get("CI"))
        (pytest.fail if fatal else pytest.skip)(reason)


def module(name):
    # transformers would take the clone's kernels/ for a package of Hugging Face's.
    sys.modules.setdefault("kernels", None)
    need(name, importlib.util.find_spec(name) is not None, f"{name} is not installed")
    return importlib.import_module(name)


def need_svm(queue):
    if not drivers.svm_capabilities(queue.device):
        pytest.skip("the device has no shared virtual memory")


def runtime_has(op_type):
    """Whether ONNX Runtime's CPU provider has a kernel for the operator."""
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    kernels = get_all_opkernel_def()
    return any((k.op_name, k.provider) == (op_type, "CPUExecutionProvider") for k in kernels)


def minilm():
    hub = module("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        need("network", False, str(error))


def data_folder():
    folder = os.environ.get("CLBRIDGE_TEST_DATA")
    need("data", folder and Path(folder).is_dir(), "CLBRIDGE_TEST_DATA names no folder")
    return Path(folder)


def python(*arguments, cwd=None, timeout=300, executable=sys.executable, **environment):
    """Run a child Python. A variable that is None is unset."""
    merged = {**os.environ, "PYTHONUTF8": "1", **environment}
    return subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
