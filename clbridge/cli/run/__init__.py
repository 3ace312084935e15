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
from clbridge.cli import device_flags, numbers, outputs, spec_flags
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
from clbridge.postprocess.heads import HEADS

# Each of these flags belongs to one task.
_TASK_OF = {
    "classes": "detect", "normalized": "detect", "output_range": "image", "tile": "image",
    "border": "image",
}  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx file")
    add("inputs", nargs="+", metavar="INPUT", help='a file, a folder, or a glob: "dir/**/*.jpg"')
    add("--task", required=True, choices=REPORTS, help="how to read the model's output")
    add("--labels", type=Path, metavar="FILE", help="class names, one per line or as JSON or YAML")
    add(
        "--labels-encoding", metavar="NAME",
        help="the encoding of --labels, such as cp1252 or gbk (default: detected)",
    )  # fmt: skip
    add("--tensor", metavar="NAME", help="the output to use, if the model has several")
    add("--json", action="store_true", help="print a line of JSON for each picture")
    add("-o", "--output", type=Path, metavar="DIR", help="write the results to this folder")
    add("--save-input", type=Path, metavar="DIR", help="write the picture that the model received")
    add("--force", action="store_true", help="replace the results of an earlier run")
    device_flags.add_dims(parser)

    add = parser.add_argument_group("--task classify").add_argument
    add("--top", type=numbers.count, default=5, metavar="K", help="classes to list (default: 5)")
    add(
        "--softmax", action=argparse.BooleanOptionalAction,
        help="apply a softmax (default: only if the scores are not between 0 and 1)",
    )  # fmt: skip

    add = parser.add_argument_group("--task detect").add_argument
    add("--head", choices=HEADS, help="the layout of the outputs (default: told from the model)")
    add(
        "--normalized", action=argparse.BooleanOptionalAction,
        help="whether the model's coordinates run from 0 to 1 (default: as usual for the head)",
    )  # fmt: skip
    add(
        "--score", type=float, default=0.25, metavar="X",
        help="keep boxes that score above X, from 0 to 1 (default: 0.25)",
    )  # fmt: skip
    add(
        "--iou", type=float, metavar="X",
        help="drop a box that overlaps a better one by more than X (default: 0.45, for heads "
        "that need it)",
    )  # fmt: skip
    add(
        "--limit", type=numbers.count, default=300, metavar="N",
        help="keep at most N boxes per picture (default: 300)",
    )  # fmt: skip
    add("--classes", metavar="A,B", help="keep only these classes, given by name or by index")
    add(
        "--keypoints", type=spec_flags.integers, metavar="K,D",
        help="each box has K keypoints of D values (default: from the model's metadata)",
    )  # fmt: skip

    parser.add_argument_group("--task segment").add_argument(
        "--threshold", type=float, metavar="X",
        help="for an output with one channel, the value above which a pixel is foreground "
        "(default: 0.5 if the values are between 0 and 1, and otherwise 0)",
    )  # fmt: skip
    parser.add_argument_group("--task image").add_argument(
        "--output-range", type=_output_range, metavar="BLACK,WHITE",
        help="the output's values for black and white, or 'auto' for each picture's lowest and "
        "highest (default: as in the input). Write a negative one as --output-range=-1,1",
    )  # fmt: skip
    add = parser.add_argument_group(
        "tiles",
        "For --task image. A tile has the model's size. If that is free, it is --size or 256x256.",
    ).add_argument
    add("--tile", action="store_true", help="run the model over the whole picture, in tiles")
    add("--overlap", type=int, metavar="N", help="pixels of context around a tile (default: 16)")
    add(
        "--border", type=int, metavar="N",
        help="the pixels that the model trims from each side, with or without --tile "
        "(default: found from its output)",
    )  # fmt: skip
    add("--blend", choices=("crop", "feather"), help="how tiles are joined (default: crop)")
    spec_flags.add_spec_flags(parser)
    spec_flags.add_frame_flags(
        parser,
        "These describe raw files. --matrix, --range and --chroma-location also apply to videos, "
        "and --white also applies to pictures of 16 bits or more.",
    )
    device_flags.add(parser)


def _output_range(text: str) -> str | list[float]:
    if text == "auto":
        return text
    ends = spec_flags.numbers(text)
    if len(ends) != 2 or ends[0] == ends[1] or not all(map(math.isfinite, ends)):
        raise argparse.ArgumentTypeError(f"{text!r} is not two different numbers, such as 0,1")
    return ends


def _check_flags(options: argparse.Namespace) -> None:
    paths.check_order(options.model, options.inputs)
    for name, task in _TASK_OF.items():
        if getattr(options, name) not in (None, False) and options.task != task:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} is for --task {task}, and not for --task {options.task}.")
    if options.task == "image" and not options.output:
        raise ValueError("--task image makes pictures. Say where they go, with -o DIR.")
    if options.white is not None and not 0 < options.white < math.inf:
        raise ValueError("--white must be above 0, such as 4095 for 12 bits.")
    for name in ("overlap", "blend"):
        if getattr(options, name) is not None and not options.tile:
            raise ValueError(f"--{name} is for tiles. Pass --tile too.")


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
        task = tasks.create(session, options.task, report.task_options(), report)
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
        report = REPORTS[options.task](session, options, console.note)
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
