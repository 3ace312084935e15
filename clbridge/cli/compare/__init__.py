"""``clbridge doctor MODEL`` compares one provider's results with the CPU provider's."""

from __future__ import annotations

import argparse
import collections
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import pyopencl as cl

import clbridge as cb
from clbridge.bridge import loading
from clbridge.cli import agreement, device_flags, report
from clbridge.cli.compare import inputs, layers, magnitudes
from clbridge.cli.compare.inputs import Values
from clbridge.cli.streams import exact_options, quiet_options, quiet_runtime
from clbridge.hardware import runtime
from clbridge.model.engine import Node
from clbridge.model.source import read_proto

_NAMES_SHOWN = 5


def main(options: argparse.Namespace, say: Callable[..., None]) -> int:
    quiet_runtime()
    queue, dims = device_flags.queue_from(options), inputs.dims_from(options)
    provider = options.provider or "opencl", dict(options.provider_option)
    say(f"ONNX Runtime {runtime.onnxruntime().__version__}", "")
    say(f"Device     {report.device_name(queue.device)}")

    def load(model: Path | bytes) -> cb.Session:
        return cb.Session(queue, model, provider=provider, dims=dims, options=quiet_options())

    session = load(options.model)
    settings = session.provider_options
    tolerance = agreement.tolerance_for(read_proto(options.model, weights=False), settings)
    reference = loading.load(
        options.model, "cpu", exact_options(), dims, queue.device,
        cpu_fallback=True, share_cores=False,
    )  # fmt: skip
    values, expected = _baseline(reference, options, tolerance)

    say(f"Provider   {', '.join([session.provider, *map('='.join, settings.items())])}")
    say(f"Inputs     {inputs.described(values)}")
    say(f"Tolerance  {tolerance.share:g} of an output's largest value, for {tolerance.precision}")
    say()

    differing = 0
    for name, tensor in session.run(inputs.on_device(queue, values)).items():
        found = agreement.compare(tensor.get(), expected[name], tolerance)
        say(f"   {'ok' if found.agrees else 'FAILED':<7} {name!r} {found.text}")
        differing += not found.agrees
    if "matrix_unit" in settings:
        say("", *report.lines(session.provider_reason))
    say("", *_left_to_cpu(session.cpu_nodes))
    if not differing:
        say("Every output agrees with the CPU provider.")
        given = dict(options.input)
        _say_verdicts(say, magnitudes.verdicts(queue, session, reference, values, given, tolerance))
        return 0
    say(f"Outputs that differ from the CPU provider's: {differing} of {len(expected)}.", "")
    del session, reference, expected

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first session gave the same warnings.
            exposed = layers.expose(options.model, values)
            outputs = load(exposed.model).run(inputs.on_device(queue, values))
        say(*layers.first_difference(exposed, outputs, tolerance))
    except (cb.BridgeError, cl.Error, ValueError, MemoryError) as error:
        problem = (
            "The first layer that differs is not known, because the model did not run with every "
            f"layer as an output: {str(error) or 'there is not enough memory.'}"
        )
        say(*report.lines(problem))
    return 1


def _say_verdicts(say: Callable[..., None], verdicts: Iterable[tuple[str, str]]) -> None:
    statuses: list[str] = []
    for status, text in verdicts:
        if not statuses:
            say("", "With inputs of other magnitudes:")
        statuses.append(status)
        say(*report.lines(f"   {status:<7} {text}", indent=11))
    if "WARNING" in statuses:
        advice = (
            "A warning matters only if your real inputs have that magnitude. To check with them, "
            "pass --input NAME=FILE.npy."
        )
        say(*report.lines(advice))


def _baseline(
    reference: loading.RuntimeModel, options: argparse.Namespace, tolerance: agreement.Tolerance
) -> tuple[Values, Values]:
    """Return inputs that the CPU provider accepts, and its outputs for them."""
    signature = reference.info.signature
    wanted = {*signature.required, *dict(options.shape), *dict(options.input)}
    infos = [info for name, info in signature.inputs.items() if name in wanted]
    values = inputs.accepted(reference, infos, options, first=(64, 1))
    first, second = (reference.session.run(None, values) for _ in range(2))
    for name, a, b in zip(signature.outputs, first, second, strict=True):
        if not agreement.compare(a, b, tolerance).agrees:
            raise ValueError(
                f"The output {name!r} changes from run to run on the CPU provider, so it cannot "
                "be compared. Export the model with its random numbers as an input."
            )
    return values, dict(zip(signature.outputs, first, strict=True))


def _left_to_cpu(nodes: Sequence[Node] | None) -> Iterator[str]:
    if nodes is None:
        yield "The provider does not report which nodes it left to the CPU."
        return
    yield f"Nodes left to the CPU: {len(nodes) or 'none'}."
    by_operator = collections.defaultdict(list)
    for node in nodes:
        by_operator[node.op_type].append(node.name)
    for operator, names in by_operator.items():
        shown = [repr(name) for name in names if name][:_NAMES_SHOWN]
        shown += ["..."] * (0 < len(shown) < len(names))
        yield f"   {len(names)} {operator}  {', '.join(shown)}".rstrip()
