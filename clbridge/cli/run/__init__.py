"""Run a model on pictures, stacks, videos, raw frames or .npy files."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyopencl as cl

import clbridge as cb
from clbridge.cli import device_flags, outputs, spec_flags, task_flags
from clbridge.cli.run import paths, tileable
from clbridge.cli.run.batch import Batch, Job, pipeline_for
from clbridge.cli.run.console import Console
from clbridge.cli.run.reading import Reader
from clbridge.cli.run.stacks import flags as stack_flags
from clbridge.cli.run.stacks.model_input import ModelInput
from clbridge.cli.run.stacks.runner import Stacks
from clbridge.cli.run.stacks.samples import AsPictures, AsTensors
from clbridge.cli.run.tasks import REPORTS
from clbridge.cli.run.tasks.base import Report, naming_flags
from clbridge.cli.streams import quiet_options, quiet_runtime
from clbridge.errors import require
from clbridge.pipeline import tasks
from clbridge.pipeline.runner import Runner

_TILED = "image", "segment", "raw"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx file")
    add("inputs", nargs="+", metavar="INPUT", help='a file, a folder, or a glob: "dir/**/*.jpg"')
    add("--task", required=True, choices=REPORTS, help="how to read the model's output")
    task_flags.add_labels(parser)
    add("--json", action="store_true", help="print a line of JSON for each picture")
    add("-o", "--output", type=Path, metavar="DIR", help="write the results to this folder")
    add("--save-input", type=Path, metavar="DIR", help="write the picture that the model received")
    add("--force", action="store_true", help="replace the results of an earlier run")
    device_flags.add_dims(parser)

    task_flags.add(parser, _TILED)
    stack_flags.add(parser)
    spec_flags.add_spec_flags(parser, depth=True)
    spec_flags.add_frame_flags(
        parser,
        "These describe raw files. --matrix, --range and --chroma-location also apply to videos, "
        "and --white also applies to pictures of 16 bits or more.",
    )
    device_flags.add(parser)


def _check_flags(options: argparse.Namespace) -> None:
    paths.check_order(options.model, options.inputs)
    task_flags.check(options, _TILED)
    if options.task == "image" and not options.output:
        raise ValueError("--task image makes pictures. Say where they go, with -o DIR.")
    if options.white is not None and not 0 < options.white < math.inf:
        raise ValueError("--white must be above 0, such as 4095 for 12 bits.")


def _check_packages(files: list[paths.File], draws: bool) -> None:
    kinds = {file.kind for file in files}
    for module, needed in (("PIL", draws or "image" in kinds), ("av", kinds == {"video"})):
        if needed:
            require(module, "This", '".[run]"')


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat a job scheduler's stop or a closed terminal as Ctrl-C, which leaves no partial file."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
                number = getattr(signal, name, None)
                # Under nohup, the signal is ignored and must stay so.
                if number and signal.getsignal(number) != signal.SIG_IGN:
                    before = signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, before)
        yield


def _load(queue: cl.CommandQueue, model: Any, options: argparse.Namespace) -> cb.Session:
    provider, dims = device_flags.provider_from(options), dict(options.dim)
    return cb.Session(queue, model, provider=provider, dims=dims, options=quiet_options())


def _stacks(
    queue: cl.CommandQueue,
    session: cb.Session,
    options: argparse.Namespace,
    reader: Reader,
    report: Report,
    console: Console,
) -> Stacks | None:
    model = ModelInput.of(session.inputs[0], options.layout)
    stack_flags.check(options, model)
    if model is None:
        return None

    @functools.cache
    def for_tiles() -> cb.Session:
        if not model.channels_last:
            return session
        edited = tileable.with_output(options.model, options.tensor)
        return _load(queue, tileable.with_channels_first(edited, model.info.name), options)

    # A stack is stretched as a whole, and not slice by slice.
    unit = {"output_range": (0, 1)} if options.output_range == "auto" else {}
    task = tasks.create(tasks.Model.of(session), options.task, report.task_options() | unit, report)
    runner = functools.cache(lambda: pipeline_for(session, task, options, reader))
    tensors = AsTensors(queue, session, for_tiles, model, task, options)
    pictures = AsPictures(reader, runner, task)
    return Stacks(queue, session, model, task, tensors, pictures, report, options, console)


def _check_pictures(jobs: list[Job], reader: Reader, runner: Callable[[], Runner]) -> None:
    """Raise at once what would be raised for every picture, unless there are stacks to run."""
    pictures = [job for job in jobs if not (job.is_stack or job.error)]
    try:
        if pictures:
            reader.check([job.file for job in pictures])
            runner()
    except ValueError as error:
        if not any(job.is_stack for job in jobs):
            raise
        for job in pictures:
            job.fail(error)


def main(options: argparse.Namespace) -> int:
    _check_flags(options)
    folders = [folder for folder in (options.output, options.save_input) if folder]
    with _stopping_cleanly(), contextlib.closing(Console(options.json)) as console:
        quiet_runtime()
        queue = device_flags.queue_from(options)
        session = _load(queue, options.model, options)
        if options.tile and session.outputs[1:]:
            if options.tensor not in (known := [output.name for output in session.outputs]):
                raise ValueError(f"--tile needs one output. Choose it with --tensor, from {known}.")
            session = _load(queue, tileable.with_output(options.model, options.tensor), options)
        reader = Reader(queue, session, options, console.note)
        report = REPORTS[options.task](tasks.Model.of(session), options, console.note)
        with naming_flags():
            task = tasks.create(
                tasks.Model.of(session), options.task, report.task_options(), report
            )
        runner = functools.cache(lambda: pipeline_for(session, task, options, reader))
        stacks = _stacks(queue, session, options, reader, report, console)
        batch = Batch(runner, stacks, reader, report, console)

        files = paths.expand(options.inputs, bool(options.format), folders, console.failure)
        _check_packages(files, bool(folders) and options.task != "raw")
        jobs = [batch.job(file, options) for file in files]
        _check_pictures(jobs, reader, runner)
        read = outputs.files_read(options.model, options.config) if folders else []
        names = paths.Names(files, [*read, options.labels], options.force)
        for job in jobs:
            batch.name_results(job, names, options)
        for folder in folders:
            outputs.check_writable(folder)
        batch.run(jobs)
        return int(console.failed)
