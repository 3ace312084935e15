"""Measuring the time to a provider's first result.

This is done in a new process, so that nothing is left over from another provider, and so that a
crash or a hang can be reported.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import pyopencl as cl

import clbridge as cb
from clbridge.cli.compare.inputs import Values, on_device
from clbridge.cli.streams import plain_warnings, quiet_runtime
from clbridge.hardware.providers import Settings
from clbridge.opencl import programs

#: "none" is for a provider that compiles nothing, and "unknown" for a cache that cannot be seen.
Caches: TypeAlias = Literal["none", "cold", "partly warm", "warm", "unknown"]
_T = TypeVar("_T")

_LOG_LINES = 4
_LONGEST_WAIT = 2e6  # Seconds. The system counts a wait in 32-bit milliseconds.


@dataclasses.dataclass(frozen=True)
class Request:
    device: str | None
    model: Path
    provider: tuple[str, Settings]
    dims: dict[str, int]
    values: Values


@dataclasses.dataclass(frozen=True)
class FirstResult:
    #: The time from making the session until its first outputs are on the device.
    seconds: float
    #: The state in which that process found the caches of compiled programs.
    caches: Caches
    #: The same time with warm caches. If they were not warm, a second process measures it.
    warm_seconds: float


def measure(request: Request, timeout: float) -> FirstResult:
    """Time the first result, or raise a ``BridgeError`` if the provider fails."""
    tuning = _tuning_seconds(request.provider)
    # Tuning has a progress bar, and warnings that no later session repeats.
    seconds, caches = in_a_child(
        functools.partial(first_result, request), timeout + tuning, loud=bool(tuning)
    )
    if caches in ("none", "warm") and not tuning:
        return FirstResult(seconds, caches, seconds)
    again = dataclasses.replace(request, provider=once_tuned(request.provider))
    return FirstResult(
        seconds, caches, in_a_child(functools.partial(first_result, again), timeout)[0]
    )


def _tuning_seconds(provider: tuple[str, Settings]) -> float:
    name, options = provider
    if name != "opencl" or "tune" not in options:
        return 0
    from clbridge.compiler.tuning.tuner import time_limit  # It imports onnx, which takes long.

    return time_limit(options["tune"]) or 0


def once_tuned(provider: tuple[str, Settings]) -> tuple[str, Settings]:
    """Drop the ``tune`` option, so that later sessions reuse what the first one has tuned."""
    name, options = provider
    if _tuning_seconds(provider):
        options = {key: value for key, value in options.items() if key != "tune"}
    return name, options


def in_a_child(work: Callable[[], _T], timeout: float, *, loud: bool = False) -> _T:
    """Call ``work`` in a new process. If it is ``loud``, its standard error is the user's."""
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "reply")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", reply],
                input=pickle.dumps(work),
                stdout=subprocess.DEVNULL,
                stderr=None if loud else subprocess.PIPE,
                timeout=min(timeout, _LONGEST_WAIT),
                # With -P, this makes the child import just what this process does.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        except subprocess.TimeoutExpired:
            raise cb.BridgeError(
                f"It gave no result in {timeout:g} s. To wait longer, raise --timeout."
            ) from None
        answer: _T | str | None = pickle.loads(reply.read_bytes()) if reply.exists() else None
    if isinstance(answer, str):
        raise cb.BridgeError(answer)
    if done.returncode or answer is None:
        status = done.returncode if abs(done.returncode) < 256 else hex(done.returncode)
        log = (done.stderr or b"").decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
        raise cb.BridgeError("\n".join([f"Its process died, with status {status}.", *log]))
    return answer


def serve() -> None:
    """Do the work of ``in_a_child``, and send back its result or an error message."""
    try:
        with plain_warnings("bench"):
            quiet_runtime()
            answer = pickle.load(sys.stdin.buffer)()
    except (cb.BridgeError, cl.Error, ValueError, TypeError) as error:
        answer = str(error)
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))


def first_result(request: Request) -> tuple[float, Caches]:
    queue = cb.default_queue(request.device)
    inputs = on_device(queue, request.values)
    before, start = programs.lookups.copy(), time.perf_counter()
    session = cb.Session(queue, request.model, provider=request.provider, dims=request.dims)
    session.run(inputs)
    queue.finish()
    seconds, found = time.perf_counter() - start, programs.lookups - before
    if session.provider == "cpu":
        return seconds, "none"
    if session.provider != "opencl" or not found:  # PoCL and NVIDIA keep their own caches.
        return seconds, "unknown"
    return seconds, "cold" if not found[True] else "partly warm" if found[False] else "warm"
