"""Streaming every file through the model, so that one broken file stops no other."""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.cli import images
from clbridge.cli.run import drawing, videos
from clbridge.cli.run.console import Console
from clbridge.cli.run.paths import File, Names, member_name
from clbridge.cli.run.reading import InputFrame, Leftover, Reader
from clbridge.cli.run.stacks import files
from clbridge.cli.run.stacks.outcomes import Outcome
from clbridge.cli.run.stacks.runner import Stacks
from clbridge.cli.run.tasks.base import Report, Result, naming_flags, with_flags
from clbridge.files import replacing
from clbridge.pipeline.frame import Frame
from clbridge.pipeline.runner import Runner
from clbridge.pipeline.tasks.base import Misfit, Model, Task
from clbridge.pipeline.tasks.image import Image

_FAILURES = (cb.BridgeError, cl.Error, ValueError, TypeError, OSError, MemoryError)
_SIZE_HINT = " If the model needs sides that are multiples of N, pass --pad-multiple N or --tile"


@dataclass
class Job:
    """One file, and where its results go. They appear only once it has succeeded."""

    file: File
    #: By their field in the JSON record.
    targets: dict[str, Path]
    #: Whether they may replace files that have appeared in the meantime.
    force: bool = False
    is_stack: bool = False
    #: Why it failed. The exception itself would keep the picture alive.
    error: str | None = None
    #: What was wrong with the end of the file, if that leaves the results good.
    leftover: str | None = None
    #: Set once later frames are of no use.
    abandoned: bool = False
    _files: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _sink: Any = None

    def fail(self, error: BaseException) -> None:
        # The path in an OSError would be that of a temporary file.
        cause = getattr(error, "strerror", None) or str(error).strip()
        self.error = self.error or cause or "there is not enough memory"

    def save(self, frame: InputFrame, result: Result) -> None:
        if "input" in self.targets and not frame.number:
            drawing.pillow().fromarray(frame.received()).save(self._temporary("input"))
        if "mask" in self.targets and result.mask is not None:
            wide = result.mask.max() > 255
            mask = drawing.pillow().fromarray(result.mask.astype(np.uint16 if wide else np.uint8))
            if not wide:
                mask.putpalette(drawing.palette(256).tobytes())
            mask.save(self._temporary("mask"))
        if "output" in self.targets:
            self._save_output(frame, result.content())

    def _save_output(self, frame: InputFrame, content: Any) -> None:
        ending = self.targets["output"].suffix
        if ending in (".png", ".tif"):
            images.save(self._temporary("output"), content, frame.profile)
            return
        if self._sink is None:
            path = self._temporary("output")
            sink: Any = (
                videos.encoder(frame.queue, path, frame.tags)
                if ending == ".mp4"
                else zipfile.ZipFile(path, "w")
            )
            self._sink = self._files.enter_context(sink)
        if ending == ".mp4":
            self._sink(content, frame.time, frame.duration)
            return
        _add_arrays(self._sink, content, "" if frame.number is None else f"{frame.number}/")

    def save_stacks(self, outcome: Outcome) -> None:
        for target in self.targets:
            content, path = outcome.contents[target], self._temporary(target)
            if isinstance(content, files.Stack):
                files.write(path, content)
            else:
                with zipfile.ZipFile(path, "w") as archive:
                    _add_arrays(archive, content, "")

    def _temporary(self, target: str) -> Path:
        return self._files.enter_context(replacing(self.targets[target], self.force))

    def close(self) -> None:
        """Put the results in their places, or after an error discard them."""
        error, self._sink = ValueError(self.error) if self.error else None, None
        try:
            self._files.__exit__(error and ValueError, error, None)  # type: ignore[arg-type]
        except _FAILURES as failure:
            self.fail(failure)


def _add_arrays(archive: zipfile.ZipFile, arrays: dict[str, Any], folder: str) -> None:
    for name, array in arrays.items():
        with archive.open(f"{folder}{member_name(name)}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)


def pipeline_for(
    session: cb.Session, task: Task, options: argparse.Namespace, reader: Reader
) -> Runner:
    """Unlike a ``Pipeline``, this takes a spec with each frame, and arrays that need none."""
    if not options.tile:
        return Runner(session, task)
    given = {name: getattr(options, name) for name in ("tile", "border", "overlap", "blend")}
    given = {name: value for name, value in given.items() if value is not None}
    # Whatever the task, the image task knows how to find a border and choose an overlap.
    tiling, spec = Image(Model.of(session), task.observer, **given), reader.tile_spec()
    with naming_flags():
        return Runner(session, task, tiling.tiler(spec))


class Batch:
    """``runner`` gives the pipeline for pictures. ``stacks`` is None if the model takes none."""

    def __init__(
        self,
        runner: Callable[[], Runner],
        stacks: Stacks | None,
        reader: Reader,
        report: Report,
        console: Console,
    ) -> None:
        self._runner, self._stacks, self._reader = runner, stacks, reader
        self._describe, self._console = report, console
        self._mentioned: set[str] = set()
        #: What has been read and not reported. In place of a frame, None marks the end of a file.
        self._pending: collections.deque[tuple[Job, InputFrame | None]] = collections.deque()

    def job(self, file: File, options: argparse.Namespace) -> Job:
        job = Job(file, {}, options.force)
        try:
            job.is_stack = self._stacks is not None and self._stacks.takes(file)
        except _FAILURES as error:
            job.fail(error)
        return job

    def name_results(self, job: Job, names: Names, options: argparse.Namespace) -> None:
        folders = {"output": options.output, "mask": options.output, "input": options.save_input}
        try:
            for target, ending in {} if job.error else self._endings(job, options.task).items():
                if folders[target]:
                    job.targets[target] = names.claim(folders[target], job.file.path, ending)
        except OSError as error:  # Such as a name that is too long.
            job.error = f"its result cannot be written: {error.strerror}"

    def _endings(self, job: Job, task: str) -> dict[str, str]:
        if self._stacks and job.is_stack:
            return self._stacks.endings(job.file)
        still = not self._reader.is_sequence(job.file)
        ending = "npz" if task == "raw" else "png" if still else "mp4"
        if task == "image" and images.holds_numbers(job.file.path):
            ending = "tif"
        mask = {"mask": "mask.png"} if task == "segment" and still else {}
        return {"output": f"{task}.{ending}", **mask, "input": "input.png"}

    def run(self, jobs: Sequence[Job]) -> None:
        self._console.expect(len(jobs))
        try:
            for alone, group in itertools.groupby(jobs, lambda j: j.is_stack or bool(j.error)):
                if alone:
                    for job in group:
                        self._run_stack(job)
                else:
                    source = self._read(list(group))
                    while not self._stream(source):
                        pass
        except BaseException:
            for job in jobs:
                job.error = "the run was stopped"
                job.close()
            raise
        self._describe.finish()

    def _run_stack(self, job: Job) -> None:
        lines = []
        try:
            if self._stacks and not job.error:
                outcome = self._stacks.run(job.file)
                job.save_stacks(outcome)
                lines = outcome.lines
        except Misfit as error:
            raise Misfit(with_flags(str(error))) from error
        except cb.BridgeError as error:
            job.error = (
                str(error).strip().removesuffix(".")
                + "."
                + (_SIZE_HINT if self._reader.unsized else "")
            )
        except _FAILURES as error:
            job.fail(error)
        self._pending.append((job, None))
        self._close_finished()
        if not job.error:
            for number, (fields, summary) in enumerate(lines):
                self._print(job, fields, summary, first=not number)
            self._console.advance()

    def _read(self, jobs: Sequence[Job]) -> Iterator[Frame]:
        for job in jobs:
            try:
                for frame in () if job.error else self._reader.frames(job.file, self._expect):
                    if job.abandoned:
                        break
                    self._pending.append((job, frame))
                    yield frame.for_pipeline
            except Leftover as error:
                job.leftover = str(error)
            except _FAILURES as error:
                job.fail(error)
            self._pending.append((job, None))

    def _expect(self, frames: int) -> None:
        self._console.expect(max(frames - 1, 0))

    def _stream(self, source: Iterator[Frame]) -> bool:
        """Return False if the pipeline fails on a frame. The next call reruns those after it."""
        again = [frame.for_pipeline for _, frame in self._pending if frame]
        stream = self._runner().stream(itertools.chain(again, source))
        with contextlib.closing(stream):
            while True:
                failure = outputs = None
                try:
                    outputs = next(stream, None)
                except Misfit as error:
                    raise Misfit(with_flags(str(error))) from error
                except ValueError as error:
                    failure = with_flags(str(error))
                except _FAILURES as error:
                    failure = str(error).strip() or "there is not enough memory"
                    failure += _SIZE_HINT * self._reader.own_size
                self._close_finished()
                if not self._pending:
                    return True
                job, frame = self._pending.popleft()
                assert frame is not None
                if outputs is None:
                    job.error, job.abandoned = failure, True
                    return False
                self._report(job, frame, outputs)
                self._close_finished()

    def _report(self, job: Job, frame: InputFrame, outputs: Any) -> None:
        if job.abandoned:
            return
        place: dict[str, Any] = {}
        try:
            result = self._describe(outputs, frame)
            job.save(frame, result)
        except Misfit:
            raise
        except _FAILURES as error:
            job.fail(error)
            job.abandoned = True
            return
        if job.targets.get("output", Path()).suffix in (".png", ".tif", ".mp4"):
            self._mention(job, frame)
        if frame.number is None:
            job.close()  # So that whoever reads the line finds the files.
            if job.error:
                return
        else:
            place = {"frame": frame.number, "time": round(float(frame.time), 6)}
        self._print(job, place | result.fields, result.summary, first=not frame.number)
        self._console.advance()

    def _print(self, job: Job, fields: dict[str, Any], summary: str, first: bool) -> None:
        paths = {name: str(path) for name, path in job.targets.items()}
        arrow = f" -> {paths['output']}" if "output" in paths and first else ""
        self._console.result({"source": job.file.name} | fields | paths, summary + arrow)

    def _mention(self, job: Job, frame: InputFrame) -> None:
        """Say what a result lacks, for the first file that loses it."""
        if new := [name for name in frame.dropped if name not in self._mentioned]:
            self._mentioned.update(new)
            self._console.note(
                f"results do not keep these, which {job.file.name} has: {', '.join(new)}."
            )

    def _close_finished(self) -> None:
        while self._pending and self._pending[0][1] is None:
            job, _ = self._pending.popleft()
            job.close()
            if cause := job.error or job.leftover:
                self._console.failure(f"{job.file.name}: {cause.removesuffix('.')}.")
                self._console.advance()
