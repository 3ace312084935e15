"""Finding out whether the queue's device can share memory with DirectML, before it is trusted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import pyopencl as cl

from clbridge.bridge.shared.direct3d import Device
from clbridge.bridge.shared.pool import Pool
from clbridge.errors import BridgeError
from clbridge.hardware import from_opencl, providers
from clbridge.hardware.discovery import placements
from clbridge.hardware.providers import DIRECTML, ProviderChoice
from clbridge.model.calls import Calls
from clbridge.model.engine import Engine, EngineInfo
from clbridge.model.probes import operator_model
from clbridge.opencl import external
from clbridge.opencl.queues import QueueInfo
from clbridge.opencl.tensor import copy_into, empty

_CURE = (
    'Pass provider="opencl", which also copies nothing, or route="staged", which copies through '
    "the host."
)
#: The check's tensors span several pages, and end inside one.
_LENGTH, _ROUNDS = 5003, 3


def obstacle(device: cl.Device, unified: bool) -> str | None:
    """Say why the device certainly cannot share."""
    if unified or external.is_offered(device):
        return None
    return (
        f"{device.name.strip()} cannot share memory with DirectML, because its OpenCL driver has "
        f"no {external.EXTENSION}. {_CURE}"
    )


def checked_provider(info: QueueInfo, choice: ProviderChoice) -> ProviderChoice:
    """Only DirectML shares its memory, so that is what "auto" means."""
    provider, settings = providers.resolve(choice)
    if provider not in (None, DIRECTML):
        raise ValueError(
            f"route='shared' is only for provider='directml', and not for {provider.name!r}. "
            "Use route='auto'."
        )
    if why := obstacle(info.device, info.unified):
        raise BridgeError(why)
    placed = placements(DIRECTML, settings, info.device)[-1].options | settings
    if not placed.keys() & DIRECTML.selectors:  # DirectML would not say which adapter it takes.
        settings = settings | {"device_id": "0"}
    return DIRECTML.name, settings


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BridgeError, cl.Error) as error:
        cause = str(error).removesuffix(".")
        raise BridgeError(f"route='shared' does not work here. {cause}. {_CURE}") from error


def open_pool(
    queue: cl.CommandQueue,
    info: QueueInfo,
    model: EngineInfo,
    start: Callable[[bytes, Pool], Engine],
) -> Pool:
    """Make and check a session's pool. ``start`` loads another model as the session was loaded."""
    if "device_id" not in model.options:
        raise BridgeError(
            "route='shared' has to know which adapter DirectML is on. Pass "
            "provider=('directml', {'device_id': N}), with an id that `clbridge devices` lists."
        )
    with _explained():
        device = Device(int(model.options["device_id"]))
    if not info.unified and from_opencl.report(info.device).luid not in (None, device.luid):
        raise BridgeError(
            f"route='shared' needs DirectML on the queue's own card, {info.device.name.strip()}, "
            f"but device_id {model.options['device_id']} is another. Leave device_id out."
        )
    with _explained():
        signature = model.signature
        pool = Pool(queue, device, len(signature.inputs) + len(signature.outputs))
        _check(queue, start(operator_model("Neg", [_LENGTH], [_LENGTH]), pool))
    return pool


def _check(queue: cl.CommandQueue, negation: Engine) -> None:
    """Send changing patterns both ways, in the same buffers, so that a stale cache shows too."""
    shape, dtype = (_LENGTH,), np.dtype(np.float32)
    x, y, plain = (
        negation.empty(shape, dtype),
        negation.empty(shape, dtype),
        empty(queue, shape, dtype),
    )
    calls, random = Calls(queue, negation), np.random.default_rng(0)
    for _ in range(_ROUNDS):
        pattern = random.integers(1, 1000, shape).astype(dtype)
        plain.set(pattern)
        copy_into(queue, "The pattern", x, plain)
        negation.run(*calls.gather(x, y, None), None, True)
        if wrong := np.count_nonzero(y.copy().get() != -pattern):
            raise BridgeError(
                f"In its start-up check, {wrong:,} of {_LENGTH:,} values did not arrive. If "
                "`clbridge doctor` fails DirectML's other routes too, update the graphics driver."
            )
