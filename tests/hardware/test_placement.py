import pytest

import clbridge as cb
from clbridge.hardware import discovery, placement, providers, selection
from clbridge.hardware.matching import match
from clbridge.hardware.reports import APPLE, DeviceReport
from tests.support.hardware import (
    ANONYMOUS_TWINS,
    IRIS,
    LAPTOP,
    PROCESSOR,
    RADEON,
    RTX,
    TWINS,
    device_of,
    opencl,
    seen,
    table,
    warp,
)

ARC = "Intel(R) Arc(TM) A770 Graphics"
TWO_INTELS = [opencl(IRIS, luid=1), opencl(ARC, 1, luid=0x1A2B)]
OPENVINO = {"device_type": "GPU", "precision": "ACCURACY"}


def auto(reports, platform, *installed):
    devices = match(reports)
    return placement.automatic(device_of(devices, platform), devices, table(*installed))


def named(name, reports, platform=None):
    devices = match(reports)
    own = (
        next(d for d in devices if d.kind == "cpu")
        if platform is None
        else device_of(devices, platform)
    )
    return placement.named(providers.resolve(name)[0], own, devices)


@pytest.mark.parametrize(
    ("reports", "platform", "installed", "best", "options"),
    [
        (LAPTOP, 0, "directml", "directml", {"device_id": "1"}),
        (LAPTOP, 1, "directml webgpu", "directml", {"device_id": "0"}),
        (LAPTOP, 0, "tensorrt cuda webgpu", "cuda", {"device_id": "0"}),
        (LAPTOP, 1, "cuda webgpu", "webgpu", {"powerPreference": "low-power"}),
        (LAPTOP, 0, "openvino webgpu", "webgpu", {"powerPreference": "high-performance"}),
        (LAPTOP, 1, "openvino", "openvino", OPENVINO),
        (TWO_INTELS, 1, "openvino", "openvino", OPENVINO | {"device_luid": "2b1a000000000000"}),
        (
            [opencl(RADEON, bus=3), seen("hip", RADEON, 0, 9), seen("hip", RADEON, 1, 3)],
            *(0, "migraphx", "migraphx", {"device_id": "1"}),
        ),
        (
            [DeviceReport("opencl", "Apple M2", APPLE, number=0, group=0)],
            *(0, "coreml", "coreml", {"MLComputeUnits": "CPUAndGPU", "ModelFormat": "MLProgram"}),
        ),
    ],
)
def test_auto_takes_the_best_provider_on_the_same_device(
    reports, platform, installed, best, options
):
    first, *_, last = auto(reports, platform, *installed.split())
    assert (first.provider.name, first.options, first.off_device) == (best, options, False)
    assert first.device.name in first.reason
    assert (last.provider.name, last.off_device) == ("cpu", True)


@pytest.mark.parametrize(
    ("reports", "platform", "installed", "why"),
    [
        (LAPTOP, 0, "", r"cuda (onnxruntime-gpu[cuda,cudnn]), directml (onnxruntime-directml)"),
        (LAPTOP, 1, "cuda", "openvino (onnxruntime-ep-openvino)"),
        (ANONYMOUS_TWINS, 0, "directml", "not unique"),
        (TWINS, 0, "webgpu", "cannot distinguish this device from"),
        (TWINS, 0, "cuda", "cuda does not list that GPU"),
        ([opencl(RTX), warp(0)], 0, "directml", "directml does not list that GPU"),
    ],
)
def test_auto_never_takes_another_device_and_says_why(reports, platform, installed, why):
    (only,) = auto(reports, platform, installed)
    assert (only.provider.name, only.off_device) == ("cpu", True)
    assert why in only.reason
    assert 'Pass provider="opencl"' in only.reason


def test_auto_on_a_cpu():
    devices = match(LAPTOP)
    chosen = placement.automatic(
        devices[2], devices, table("directml", "openvino", "webgpu", "acl")
    )
    assert [(p.provider.name, p.off_device) for p in chosen] == [("acl", False), ("cpu", False)]
    assert not any("opencl" in p.reason for p in chosen)


@pytest.mark.parametrize(
    ("name", "given", "added"),
    [
        ("openvino", {"device_type": "GPU.1"}, {"precision": "ACCURACY"}),
        ("openvino", {"device_luid": "0a"}, OPENVINO),
        ("openvino", {"device_type": "NPU"}, {}),
        ("coreml", {"MLComputeUnits": "ALL"}, {"ModelFormat": "MLProgram"}),
        ("qnn", {"backend_path": "QnnHtp.dll"}, {}),
    ],
)
def test_choosing_a_device_keeps_the_other_defaults(name, given, added):
    assert placement.chosen(*providers.resolve((name, given))).options == added


def test_a_device_id_that_would_choose_nothing():
    with pytest.raises(ValueError, match=r"webgpu has no device_id.*powerPreference"):
        providers.resolve(("webgpu", {"device_id": 1}))


def test_webgpu_takes_an_adapter_index_for_one_of_two_cards():
    with pytest.raises(cb.BridgeError, match=r"provider=\('webgpu', {'adapterIndex'"):
        named("webgpu", TWINS, 0)
    provider, given = providers.resolve(("webgpu", {"adapterIndex": 1}))
    (where,) = discovery.placements(provider, given, device=None)
    assert (where.options, where.off_device) == ({}, False)


def test_a_named_provider():
    assert named("tensorrt", LAPTOP, 0).options == {"device_id": "0"}
    assert named("openvino", LAPTOP).options == {"device_type": "CPU"}
    from_cpu, from_iris = named("directml", LAPTOP), named("cuda", LAPTOP, 1)
    assert (from_cpu.options, from_cpu.off_device) == ({"device_id": "1"}, False)
    assert (from_iris.options, from_iris.off_device) == ({"device_id": "0"}, True)
    assert "supports only NVIDIA's GPUs" in from_iris.reason
    assert named("directml", [warp(0), PROCESSOR]).options == {}
    assert named("VitisAIExecutionProvider", LAPTOP, 0).options == {}
    with pytest.raises(cb.BridgeError, match=r"not unique.*\('directml', \{'device_id'"):
        named("directml", ANONYMOUS_TWINS, 0)


@pytest.mark.parametrize(
    ("wanted", "name"),
    [("high-performance", RTX), ("Minimum_Power", IRIS), (1, IRIS), ("rtx", RTX), ("4070", RTX)],
)
def test_selecting(wanted, name):
    assert selection.select(wanted, match(LAPTOP)).name == name


@pytest.mark.parametrize(
    ("wanted", "reports", "error", "message"),
    [
        ("rtx", TWINS, ValueError, r"matches 2 devices.*0 \(NVIDIA.*1 \(NVIDIA"),
        (9, TWINS, ValueError, "matches no devices"),
        ("", TWINS, ValueError, "matches no devices"),
        ("high-performance", [warp(0), PROCESSOR], cb.BridgeError, "asks for a GPU"),
        (0, TWINS[2:], cb.BridgeError, "has no OpenCL driver"),
    ],
)
def test_selecting_what_is_not_there(wanted, reports, error, message):
    with pytest.raises(error, match=message):
        selection.select(wanted, match(reports))


def test_the_default_is_the_best_gpu_with_a_driver_of_its_own(monkeypatch):
    def default(*reports):
        def discover(also):
            assert "embedded" not in also
            return match(reports)

        monkeypatch.setattr(selection, "discover", discover)
        return selection._choose(None, "").place

    layered = opencl(RADEON, 2, driver="OpenCLOn12")
    assert default(layered, opencl(IRIS, 0), opencl(RTX, 1)) == (1, 0)
    assert default(layered, opencl(IRIS, 0)) == (0, 0)
    assert default(layered) == (2, 0)


def test_selecting_on_this_machine(context):
    (mine,) = (d for d in cb.devices() if context.devices[0] in [o.device for o in d.opencl])
    assert cb.default_queue(mine.index).device == mine.opencl[0].device
    if mine.kind == "cpu":
        assert (
            cb.default_queue("cpu") is cb.default_queue(mine.name) is cb.default_queue(mine.index)
        )
    with pytest.raises(TypeError, match="device must be an index"):
        cb.default_queue(1.5)
