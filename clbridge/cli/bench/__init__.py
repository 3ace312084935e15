"""Find the fastest provider for a model, and time the hand-off between OpenCL and the model."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.cli import device_flags, numbers, outputs, report, spec_flags
from clbridge.cli.bench import advice, handoff, layers, plots, survey, system, tables, trace
from clbridge.cli.bench.results import Case
from clbridge.cli.bench.source import Feed, Source
from clbridge.cli.compare import inputs
from clbridge.cli.streams import private_stdout, quiet_runtime
from clbridge.files import replacing
from clbridge.hardware.runtime import onnxruntime
from clbridge.model.probes import operator_model
from clbridge.opencl.queues import info_of

_FOR_A_MODEL = (
    "layers", "timeout", "frame_size", "no_frame", "dim", "shape", "input", "provider",
    "provider_option",
)  # fmt: skip
_METHOD = "Method    Results are checked first. The rivals then take turns, with the same settings."
_TRACED_BYTES = 4_915_200
_PROFILE_SHARE = 0.1  # Of --seconds.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", nargs="?", type=Path, metavar="MODEL",
        help="the .onnx file to time (default: a single Relu, which shows the hand-off alone)",
    )  # fmt: skip
    add("--json", action="store_true", help="print one JSON object instead of the tables")
    add("--plot", type=Path, metavar="FILE", help="save a plot as a .png, .svg or .pdf file")
    add("--trace", type=Path, metavar="FILE", help="save a timeline as .json, for ui.perfetto.dev")
    add(
        "--seconds", type=numbers.seconds, metavar="S",
        help="measure for about this long (default: 30, or 2 per size without MODEL)",
    )  # fmt: skip
    add(
        "--sizes", type=_sizes, metavar="LIST",
        help="the Relu's tensor sizes, such as 1KB,4.9MB (default: six from 1 KB to 100 MB)",
    )  # fmt: skip
    group = parser.add_argument_group("with MODEL")
    add = group.add_argument
    add("--layers", action="store_true", help="show each layer's time on the opencl provider")
    add(
        "--timeout", type=numbers.seconds, metavar="S",
        help=f"the seconds to wait for a provider's first result (default: {survey.TIMEOUT:g})",
    )  # fmt: skip
    add(
        "--frame-size", type=spec_flags.size, metavar="WxH",
        help="the size of the NV12 frame that feeds an image model (default: 1920x1080)",
    )  # fmt: skip
    add("--no-frame", action="store_true", help="leave the frame and its pre-processing out")
    inputs.add_flags_by_name(group)
    spec_flags.add_spec_flags(parser)
    device_flags.add(parser)


def _sizes(text: str) -> list[int]:
    sizes = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMG]?)B?\s*", part.upper())
        nbytes = int(float(match[1]) * 1000 ** " KMG".index(match[2] or " ")) if match else 0
        if nbytes < 4:
            raise argparse.ArgumentTypeError(
                f"{part!r} is not a size of 4 bytes or more, such as 4.9MB"
            )
        sizes.append(nbytes // 4 * 4)
    return sizes


def _check(options: argparse.Namespace) -> None:
    """Check the flags first, so that a mistake does not waste a long measurement."""
    if options.model and options.sizes:
        raise ValueError(
            "--sizes does not apply to a MODEL. To size its input, use --size or --shape."
        )
    flags = [f"--{name.replace('_', '-')}" for name in _FOR_A_MODEL if getattr(options, name)]
    flags += spec_flags.given_spec_flags(options)
    if flags and not options.model:
        raise ValueError(f"{flags[0]} needs a MODEL. Name an .onnx file, or leave {flags[0]} out.")
    if options.provider_option and not options.provider:
        raise ValueError("--provider-option needs --provider, such as --provider opencl.")
    for flag, path, endings in (
        ("--plot", options.plot, plots.ENDINGS),
        ("--trace", options.trace, (".json",)),
    ):
        if path and (path.suffix.lower() not in endings or path.is_dir()):
            raise ValueError(f"{flag} needs a file that ends in {' or '.join(endings)}, not {path}")
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"The folder for {flag} {path} cannot be made ({error.strerror}). Choose another."
            ) from error
        if path:
            outputs.check_unread(path, outputs.files_read(options.model, options.config))
            outputs.check_writable(path.parent)


@dataclasses.dataclass
class _Findings:
    #: The runtime and its provider, in words.
    setting: str
    cases: list[Case]
    #: The fields of the JSON that depend on what was timed.
    facts: dict[str, Any]
    #: This makes the sessions for a trace, each with its source of inputs.
    traced: Callable[[], list[tuple[cb.Session, Source]]]
    layers: Sequence[layers.LayerTime] = ()


def _time_relu(
    queue: cl.CommandQueue, options: argparse.Namespace, show: Callable[[str], None]
) -> _Findings:
    sizes, largest = options.sizes or handoff.SIZES, info_of(queue).profile.max_allocation
    if max(sizes) > largest:
        raise ValueError(
            f"A buffer on this device holds at most {report.size(largest)}. Pass smaller --sizes."
        )
    setting = (
        f"ONNX Runtime {onnxruntime().__version__}, a Relu on the cpu provider with one thread"
    )
    show(f"Device    {report.device_name(queue.device)}\nRuntime   {setting}\n{_METHOD}")
    default = f"clbridge {'mapped' if info_of(queue).unified else 'staged'}"
    cases = []
    for nbytes in sizes:
        seconds = 2 if options.seconds is None else options.seconds
        cases.append(handoff.Handoff(queue, nbytes).measure(default, seconds))
        show(f"\n{tables.of_case(cases[-1])}")

    def traced() -> list[tuple[cb.Session, Source]]:
        timed, shape = (
            device_flags.with_profiling(queue),
            [(options.sizes or [_TRACED_BYTES])[0] // 4],
        )
        session = cb.Session(timed, operator_model("Relu", shape, shape), provider="cpu")
        return [(session, Source(timed, Feed({"x": np.zeros(shape, np.float32)})))]

    return _Findings(setting, cases, {"provider": "cpu", "runtime_provider": "cpu"}, traced)


def _time_model(
    queue: cl.CommandQueue, options: argparse.Namespace, show: Callable[[str], None]
) -> _Findings:
    found = survey.Survey(queue, options)
    show(f"Device    {report.device_name(queue.device)}")
    show(report.plain(f"Inputs    {inputs.described(found.feed.values)}"))
    if guessed := found.feed.guessed:
        print(
            "clbridge bench: The model leaves some shapes or values open, so they were guessed. To "
            f"time your own, change these flags: `{guessed}`",
            file=sys.stderr,
        )
    seconds = 30 if options.seconds is None else options.seconds
    case = found.measure(seconds)
    setting = f"ONNX Runtime {onnxruntime().__version__}, {found.bridged.name} provider"
    setting += " unless a row names another"
    show(f"Runtime   {setting}\n{_METHOD}\n\n{tables.of_case(case)}")

    timed, opencl, profile = device_flags.with_profiling(queue), found.report("opencl"), None
    if (options.layers or options.json) and opencl.way:
        tensors = Source(timed, found.feed)()
        profile = layers.profile(found.open(opencl, timed), tensors, seconds * _PROFILE_SHARE)
    if options.layers:
        show(f"\n{tables.of_layers(profile)}")
    reference = found.reference.provider.name
    recommendation = advice.recommend(case, found.reports, options.model, dict(options.dim))
    show(f"\n{tables.of_providers(case, found.reports, reference)}")
    show(f"\n{tables.of_recommendation(recommendation)}")
    keywords: dict[str, object] = {"dims": dict(options.dim)} if options.dim else {}
    if unit := found.try_unit(seconds * _PROFILE_SHARE):
        show("\n" + "\n".join(report.lines(f"The card's {unit.unit} matrix unit: {unit.detail}")))
        if unit.options:
            show(f"  {advice.python_line(options.model, ('opencl', unit.options), keywords)}")
    if shared := found.try_shared_route(seconds * _PROFILE_SHARE):
        show("\n" + "\n".join(report.lines(f"DirectML's shared route: {shared.detail}")))
        if shared.recommended:
            choice = found.report("directml").choice
            show(f"  {advice.python_line(options.model, choice, {'route': 'shared'} | keywords)}")

    def traced() -> list[tuple[cb.Session, Source]]:
        also = [opencl] if options.layers and opencl.way and opencl is not found.chosen else []
        return [(found.open(r, timed), Source(timed, found.feed)) for r in (found.chosen, *also)]

    facts = {
        "provider": found.chosen.name,
        "runtime_provider": found.bridged.name,
        "reference_provider": reference,
        "inputs": {name: f"{x.dtype}{list(x.shape)}" for name, x in found.feed.values.items()},
        "spec": found.feed.spec and repr(found.feed.spec),
        "providers": found.reports,
        "recommendation": recommendation,
        "matrix_unit": unit,
        "shared_route": shared,
        "layers": profile,
    }
    return _Findings(setting, [case], facts, traced, profile if profile and options.layers else ())


def main(options: argparse.Namespace) -> int:
    _check(options)
    figure = options.plot and plots.new_figure()

    def show(text: str) -> None:
        if not options.json:
            print(text, flush=True)

    with private_stdout() if options.json else contextlib.nullcontext(sys.stdout) as out:
        quiet_runtime()
        queue = device_flags.queue_from(options)
        device = report.device_name(queue.device)
        found = (_time_model if options.model else _time_relu)(queue, options, show)
        if options.json:
            record = {
                "device": device,
                "runtime": onnxruntime().__version__,
                "model": options.model and str(options.model),
                **found.facts,
                "cases": found.cases,
                "system": system.describe(queue),
            }
            print(json.dumps(record, default=dataclasses.asdict), file=out, flush=True)
        if options.plot:
            with replacing(options.plot) as path:
                plots.save(figure, found.cases, found.layers, f"{device}. {found.setting}.", path)
        if options.trace:
            timeline = trace.record(found.traced())
            with replacing(options.trace) as path:
                path.write_text(json.dumps(timeline), "ascii")
    return 0
