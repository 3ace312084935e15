import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import collections
import contextlib
import shutil
import zlib

import hypothesis
import pyopencl as cl
import pytest

import clbridge as cb
from clbridge import files
from clbridge.cli import main
from clbridge.cli.bench import startup
from clbridge.opencl import drivers
from tests.support import machine
from tests.support.guard import Guard

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # Shrinking compiles many programs, and a seeded failure is easy to repeat.
    phases=[hypothesis.Phase.generate],
    max_examples=15 if machine.BRIEF else 60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "deep", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if (
            item.path.parent.name in ("preprocess", "postprocess")
            or item.path.stem == "test_tiling"
        ):
            item.add_marker("frames")
    usual = [item for item in items if "long" not in item.keywords]
    if not machine.SWEEPS:
        kept = set(sampled(usual, lambda sample, cases: sample))
    elif machine.BRIEF:
        kept = set(sampled(usual, lambda sample, cases: 3 * sample or cases))
    else:
        kept = set(usual)
    if "long" in config.option.markexpr:  # Then -m itself keeps or drops the long tests.
        kept |= set(items) - set(usual)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def sampled(items, wanted):
    """Of a test that is marked ``sweep(sample=n)``, ``wanted(n, cases)`` remain, spread evenly."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sweep"):
            sweeps[item.function, marker.kwargs.get("sample", 0)].append(item)
        else:
            yield item
    for (function, sample), cases in sweeps.items():
        # Tests start at different cases, so that together they cover each variant of the kernels.
        start = zlib.crc32(function.__name__.encode())
        count = wanted(sample, len(cases))
        yield from (cases[(start + n * len(cases) // count) % len(cases)] for n in range(count))


def pytest_report_header():
    return [f"OpenCL: {d.platform.version.strip()}; {d.name.strip()}" for d in machine.DEVICES]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """What the user has tuned must not reach a test. The demo's model and programs may."""
    folder = tmp_path_factory.mktemp("cache")
    for path in files.cache_folder().glob("resnet18*"):
        shutil.copy(path, folder)
    with contextlib.suppress(OSError):  # Windows may not allow the link.
        (built := files.cache_folder() / "programs").mkdir(parents=True, exist_ok=True)
        (folder / "programs").symlink_to(built, target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLBRIDGE_CACHE", str(folder))
        yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session", params=machine.DEVICES or [None], ids=machine.label)
def context(request):
    machine.need("device", request.param is not None, "no OpenCL device")
    return cl.Context([request.param])


@pytest.fixture
def choice_of_device(context):
    """The PYOPENCL_CTX that makes a child process use this context's device."""
    device = context.devices[0]
    platform = device.platform
    return f"{drivers.platforms().index(platform)}:{platform.get_devices().index(device)}"


@pytest.fixture
def queue(context):
    queue = cl.CommandQueue(context)
    yield queue
    queue.finish()


@pytest.fixture(params=["in-order", "out-of-order"])
def either_queue(request, context):
    flags = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    flags *= request.param == "out-of-order"
    if flags & ~context.devices[0].queue_properties:
        pytest.skip("the device has no out-of-order queues")
    queue = cl.CommandQueue(context, properties=flags)
    yield queue
    queue.finish()


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.cpu_shape),
        pytest.param("gpu", marks=pytest.mark.gpu_shape),
    ]
)
def kernels(request):
    """Each shape of kernel in turn. ``-m "not cpu_shape"`` leaves only the GPU's."""
    return request.param


@pytest.fixture(autouse=True)
def guard(request, monkeypatch):
    guard = Guard()
    if not request.node.get_closest_marker("unguarded"):
        guard.install(monkeypatch)
    yield guard
    assert guard.faults == []


@pytest.fixture(scope="session")
def data():
    return machine.data_folder()


@pytest.fixture(scope="session")
def resnet18():
    machine.module("huggingface_hub")
    from clbridge.cli import resnet

    try:
        return resnet.load()
    except cb.BridgeError as error:
        machine.need("network", False, str(error))


@pytest.fixture
def command(capsys):
    """Runs the command line on the default device. Gives (status, stdout, stderr)."""
    machine.need("device", machine.DEVICES, "no OpenCL device")

    def command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def no_children(monkeypatch):
    """Makes bench take its first results in this process, which is quicker and can be patched."""

    def here(work, timeout, loud=False):
        try:
            return work()
        except ValueError as error:
            raise cb.BridgeError(str(error)) from error

    monkeypatch.setattr(startup, "in_a_child", here)
