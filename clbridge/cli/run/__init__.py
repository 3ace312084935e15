"""Run a model on images, videos, raw frames or .npy files."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import clbridge as cb
from clbridge.cli import device_flags, outputs, spec_flags, task_flags
from clbridge.cli.run import paths
from clbridge.cli.run.batch import Batch
from clbridge.cli.run.console import Console
from clbridge.cli.run.reading import Reader
from clbridge.cli.run.tasks import REPORTS
from clbridge.cli.run.tasks.base import Report, with_flags
from clbridge.cli.streams import quiet_options, quiet_runtime
from clbridge.errors import require
from clbridge.pipeline import tasks
from clbridge.pipeline.runner import Runner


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

    task_flags.add(parser)
    spec_flags.add_spec_flags(parser)
    spec_flags.add_frame_flags(
        parser,
        "These describe raw files. --matrix, --range and --chroma-location also apply to videos, "
        "and --white also applies to pictures of 16 bits or more.",
    )
    device_flags.add(parser)


def _check_flags(options: argparse.Namespace) -> None:
    paths.check_order(options.model, options.inputs)
    task_flags.check(options)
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


def _pipeline(
    session: cb.Session, options: argparse.Namespace, reader: Reader, report: Report
) -> Runner:
    """Unlike a ``Pipeline``, this takes a spec with each frame, and arrays that need none."""
    spec = reader.tile_spec() if options.tile else None
    try:
        task = tasks.create(tasks.Model.of(session), options.task, report.task_options(), report)
        return Runner(session, task, task.tiler(spec) if spec else None)
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from error


def main(options: argparse.Namespace) -> int:
    _check_flags(options)
    folders = [folder for folder in (options.output, options.save_input) if folder]
    with _stopping_cleanly(), contextlib.closing(Console(options.json)) as console:
        quiet_runtime()
        queue = device_flags.queue_from(options)
        session = cb.Session(
            queue,
            options.model,
            provider=device_flags.provider_from(options),
            dims=dict(options.dim),
            options=quiet_options(),
        )
        reader = Reader(queue, session, options, console.note)
        report = REPORTS[options.task](tasks.Model.of(session), options, console.note)
        files = paths.expand(options.inputs, bool(options.format), folders, console.failure)
        _check_packages(files, bool(folders) and options.task != "raw")
        reader.check(files)
        read = outputs.files_read(options.model, options.config) if folders else []
        names = paths.Names(files, [*read, options.labels], options.force)
        batch = Batch(_pipeline(session, options, reader, report), reader, report, console)
        jobs = [batch.job(file, names, options) for file in files]
        for folder in folders:
            outputs.check_writable(folder)
        batch.run(jobs)
        return int(console.failed)
