"""The ways to get a frame through a user's model. Each call times its own stages."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.bridge.loading import RuntimeModel
from clbridge.cli.bench import baseline, plain
from clbridge.cli.bench.results import INWARD, MODEL, OUTWARD, PREPARE
from clbridge.cli.bench.source import Source
from clbridge.cli.compare.inputs import Values, in_session, on_device
from clbridge.frames.tensor_format import normalisation
from clbridge.opencl import memory, tracing

_now = time.perf_counter
_LEVELS = 2.5  # OpenCV rounds to bytes after each step.


@dataclass
class Rival:
    """One way from the source to outputs on the device."""

    provider: str
    #: This does one call's work, and returns the time that each stage took.
    call: Callable[[], list[float]]
    #: The stages, in order, with the bytes that each copies.
    copied: dict[str, int]
    #: This returns the inputs that the last call fed to the model.
    fed: Callable[[], Values]
    out: Mapping[str, cb.Tensor]

    def result(self) -> tuple[Values, Values]:
        """Return one call's inputs and outputs. Earlier outputs are overwritten first."""
        for tensor in self.out.values():
            if tensor.size:
                tensor.set(np.full(tensor.shape, 99).astype(tensor.dtype))
        self.call()
        return self.fed(), {name: tensor.get() for name, tensor in self.out.items()}


def _laps(marks: list[float]) -> list[float]:
    return [end - start for start, end in itertools.pairwise(marks)]


def _nbytes(values: Values) -> int:
    return sum(array.nbytes for array in values.values())


def plain_ways(queue: cl.CommandQueue, model: RuntimeModel, source: Source) -> tuple[Rival, Rival]:
    """Return the two ways without clbridge: "runtime alone" and "read-run-write"."""
    values, convert = {name: value.copy() for name, value in source.values.items()}, None
    downloads: list[tuple[Any, Any]] = [
        (values[name], tensor.base_data) for name, tensor in source.tensors.items() if tensor.size
    ]
    if source.spec:
        downloads.append((host := source.picture.copy(), source.frame))
        convert = plain.converter(host, source.format, source.spec)
        values[next(iter(values))] = convert()
    first = baseline.run(model, values)
    out = on_device(queue, first)

    def alone() -> list[float]:
        start = _now()
        baseline.run(model, values)
        return [_now() - start]

    def read_run_write() -> list[float]:
        marks = [_now()]
        for array, buffer in downloads:
            cl.enqueue_copy(queue, array, buffer)
        marks.append(_now())
        if convert:
            convert()
            marks.append(_now())
        results = baseline.run(model, values)
        marks.append(_now())
        uploads = [
            memory.write(queue, out[name].base_data, 0, array, None)
            for name, array in results.items()
            if array.size
        ]
        for event in uploads:
            event.wait()
        return _laps([*marks, _now()])

    by_provider = (_nbytes(values) + _nbytes(first)) * (not model.provider.on_host)
    copied = {INWARD: sum(array.nbytes for array, _ in downloads)}
    copied |= {PREPARE: 0} if convert else {}
    copied |= {MODEL: by_provider, OUTWARD: _nbytes(first)}
    return (
        Rival(model.provider.name, alone, {MODEL: by_provider}, lambda: values, {}),
        Rival(model.provider.name, read_run_write, copied, lambda: values, out),
    )


def session_way(queue: cl.CommandQueue, session: cb.Session, source: Source) -> Rival:
    inputs = in_session(session, source.values)
    out = session.run(source(inputs))
    # On the opencl provider, whatever crosses to the host does so in the middle of the model.
    bridged = session.provider != "opencl"

    def call() -> list[float]:
        with cb.measure() if bridged else contextlib.nullcontext() as cost:
            marks = [_now()]
            if source.spec:
                source(inputs)
                queue.finish()
                marks.append(_now())
            session.run(inputs, out=out)
            queue.finish()
            end = _now()
        if cost:  # The way back also has the wait for its transfers.
            stages = cost.stages
            for stage in (tracing.INWARD, tracing.MODEL):
                marks.append(marks[-1] + (stages[stage].seconds or 0))
        return _laps([*marks, end])

    with cb.measure() as cost:  # With ``out``, the transfers can differ from the first run's.
        session.run(inputs, out=out)
    copied = {PREPARE: 0} if source.spec else {}
    if bridged:
        moved = (cost.stages[stage].nbytes for stage in tracing.RUN_STAGES)
        copied |= dict(zip((INWARD, MODEL, OUTWARD), moved, strict=True))
    else:
        copied[MODEL] = cost.copied_bytes
    return Rival(
        session.provider, call, copied, lambda: {n: t.get() for n, t in inputs.items()}, out
    )


def check_input(name: str, fed: Values, plainly: Values, spec: cb.PreprocessSpec | None) -> None:
    """Raise unless a way has pre-processed the frame as the plain way has."""
    if spec is None:
        return
    ours, theirs = (next(iter(values.values())).astype(float) for values in (fed, plainly))
    allowed = _LEVELS * np.abs(normalisation(spec)[0]).max() + spec.dtype.endswith("int8")
    if not np.abs(ours - theirs).max() <= allowed:
        raise cb.BridgeError(
            f"{name!r} pre-processed the frame differently from OpenCV, so it was not timed. "
            "Run clbridge doctor, or leave pre-processing out with --no-frame."
        )


def check_output(name: str, got: Values, expected: Values) -> None:
    """Raise unless a way has delivered what ONNX Runtime gives on the same provider."""
    if not all(
        np.allclose(got[output].astype(float), value.astype(float), 1e-3, 1e-3, equal_nan=True)
        for output, value in expected.items()
    ):
        raise cb.BridgeError(
            f"{name!r} gave a different result from ONNX Runtime alone, so it was not timed. A "
            "model with random operators cannot be timed. For any other, run: clbridge doctor"
        )
