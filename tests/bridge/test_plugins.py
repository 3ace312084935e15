"""OpenVINO as a plugin, which offers only Intel's devices and ignores the options that pick one."""

import importlib.util
import json
import shutil
import sys
from types import SimpleNamespace

import pytest

import clbridge as cb
from clbridge.bridge import plugins
from clbridge.hardware import from_runtime, placement, providers
from clbridge.hardware.matching import PhysicalDevice, match
from clbridge.hardware.providers import OPENVINO
from tests.support import hardware, machine

PROGRAM = """
import sys
import numpy as np, clbridge as cb
from clbridge.model.probes import operator_model

queue, model = cb.default_queue(), operator_model("Neg", [3], [3])
assert cb.Session(queue, model).provider == "cpu"
assert "onnxruntime_ep_openvino" not in sys.modules
for options in ({}, {"device_type": "CPU", "precision": "ACCURACY"}):
    session = cb.Session(queue, model, provider=("openvino", options), cpu_fallback=False)
    for value in (1, 2):
        print(session.provider, *session.run(np.full(3, value, "f"))["y"].get())
cb.Session(queue, model, provider=("openvino", {"device_type": "GPU.7"}))
"""


@pytest.mark.providers
def test_the_openvino_plugin_is_registered_on_demand(choice_of_device):
    present = importlib.util.find_spec(OPENVINO.plugin)
    machine.need("openvino-plugin", present, f"{OPENVINO.package} is not installed")
    where = {"cwd": machine.ROOT, "PYOPENCL_CTX": choice_of_device}
    done = machine.python("-c", PROGRAM, **where)
    if next(d for d in cb.devices() if d.kind == "cpu").vendor != "Intel":
        assert "found no device. It needs an Intel device" in done.stderr.splitlines()[-1]
        emulator = shutil.which("qemu-x86_64")
        machine.need("openvino-plugin", emulator, "needs an Intel CPU, or QEMU to act as one")
        done = machine.python(
            "-cpu", "Haswell", sys.executable, "-c", PROGRAM, executable=emulator, **where
        )
    expected = ["openvino -1.0 -1.0 -1.0", "openvino -2.0 -2.0 -2.0"] * 2
    assert done.stdout.splitlines() == expected, done.stderr
    assert "is ignored" not in done.stderr
    assert "has no device for {'device_type': 'GPU.7'}" in done.stderr.splitlines()[-1]


def offer(name, **facts):
    device = SimpleNamespace(type=SimpleNamespace(name=name[:3]), metadata=facts)
    return SimpleNamespace(ep_metadata={"ov_device": name}, ep_options={}, device=device)


OFFERS = [offer("CPU"), offer("GPU.0", LUID="1"), offer("GPU.1", LUID="6699"), offer("NPU")]


def chosen(where, given):
    found, options = plugins.choose(where, given, OFFERS)
    return found.ep_metadata["ov_device"], {key: json.loads(v) for key, v in options.items()}


ACCURATE = {"load_config": {"GPU": {"EXECUTION_MODE_HINT": "ACCURACY"}}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"device_type": "GPU"}, ("GPU.0", ACCURATE)),
        ({"device_type": "GPU.1"}, ("GPU.1", ACCURATE)),
        ({"device_luid": "2B1A000000000000"}, ("GPU.1", ACCURATE)),
        ({"device_type": "NPU", "load_config": "{}"}, ("NPU", {"load_config": {}})),
    ],
)
def test_the_callers_options_pick_the_offer(given, expected):
    assert chosen(placement.chosen(OPENVINO, given), given) == expected


def test_the_queues_own_gpu_picks_the_offer():
    devices = [PhysicalDevice([hardware.opencl(hardware.IRIS, luid=luid)]) for luid in (1, 6699)]
    assert chosen(placement.named(OPENVINO, devices[1], devices), {}) == ("GPU.1", ACCURATE)


@pytest.mark.parametrize("given", [{"device_type": "HETERO:GPU,CPU"}, {"device_id": "1"}])
def test_options_that_the_plugin_would_ignore_are_refused(given):
    with pytest.raises(cb.BridgeError, match=r"can be 'CPU', 'GPU\.0', 'GPU\.1', 'NPU'"):
        chosen(placement.chosen(OPENVINO, given), given)


def windows_ml(provider, name, luid):
    """What a plugin from Windows ML's catalogue offers."""
    device = SimpleNamespace(
        type=SimpleNamespace(name="GPU"),
        metadata={"Description": name, "LUID": str(luid)},
        vendor_id=hardware.seen("opencl", name).vendor,
        vendor="",
        device_id=luid,
    )
    plugin = {"ep_name": provider.runtime_name, "ep_metadata": {"library_path": "plugin.dll"}}
    return SimpleNamespace(device=device, ep_options={}, **plugin)


@pytest.mark.parametrize(
    ("name", "small", "large"),
    [
        ("migraphx", "AMD Radeon 780M", "AMD Radeon RX 7900 XT"),
        ("NvTensorRTRTXExecutionProvider", "NVIDIA GeForce RTX 3050", hardware.RTX),
    ],
)
@pytest.mark.parametrize("own", [0, 1])
def test_a_registered_plugin_gets_the_queues_own_card(name, small, large, own):
    provider, cards = providers.resolve(name)[0], {small: 11, large: 22}
    offers = [windows_ml(provider, *card) for card in cards.items()]
    reports = [hardware.opencl(card, 0, n, luid=cards[card]) for n, card in enumerate(cards)]
    devices = match(reports + from_runtime.reports(offers))
    where = placement.named(provider, hardware.device_of(devices, 0, own), devices)
    assert plugins.choose(where, {}, offers) == (offers[own], {})
    assert not where.off_device
    with pytest.raises(cb.BridgeError, match="does not offer"):
        plugins.choose(where, {}, [offers[1 - own]])
