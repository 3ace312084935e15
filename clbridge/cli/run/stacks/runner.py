"""Running a model over every sample of a stack, and gathering the results."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images, spec_flags, tiff
from clbridge.cli.run.console import Console
from clbridge.cli.run.paths import File
from clbridge.cli.run.stacks import axes, files, outcomes, routing, values
from clbridge.cli.run.stacks.axes import Arranged
from clbridge.cli.run.stacks.files import UNKNOWN, Stack
from clbridge.cli.run.stacks.model_input import ModelInput
from clbridge.cli.run.stacks.outcomes import Outcome
from clbridge.cli.run.stacks.samples import AsPictures, AsTensors, Sampled
from clbridge.cli.run.tasks.base import Report
from clbridge.pipeline.tasks.base import Task

#: The flags for pre-processing that apply to any number of axes and channels.
_GENERAL = "--size", "--scale", "--mean", "--std", "--layout", "--pad-multiple"

_Sampler = Callable[[NDArray[Any]], Sampled]


class Stacks:
    """Reads a stack, has ``tensors`` or ``pictures`` run each sample, and gathers the results."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        session: cb.Session,
        model: ModelInput,
        task: Task,
        tensors: AsTensors,
        pictures: AsPictures,
        report: Report,
        options: argparse.Namespace,
        console: Console,
    ) -> None:
        self._queue, self._model, self._task, self._report = queue, model, task, report
        self._tensors, self._pictures = tensors, pictures
        self._options, self._console = options, console
        shapes = [y.shape or () for y in session.outputs if options.tensor in (None, y.name)]
        #: Whether the result has the input's axes of space.
        self._is_map = options.task in ("segment", "image") or (
            options.task == "raw"
            and (options.tile or (len(shapes) == 1 and model.is_like(shapes[0])))
        )

    def takes(self, file: File) -> bool:
        found = routing.is_stack(file, self._model, self._options, self._console.note)
        if found and self._options.task == "detect":
            raise ValueError(
                "it is a stack, which --task detect does not take. Save its slices as pictures, or "
                "pass --task raw"
            )
        return found

    def endings(self, file: File) -> dict[str, str]:
        """How the names of a file's results end, by their field in the JSON record."""
        own = "npy" if file.kind == "npy" else "tif"
        result = own if self._is_map else "npz"
        return {"output": f"{self._options.task}.{result}", "input": f"input.{own}"}

    def run(self, file: File) -> Outcome:
        stack = self._read(file)
        given = axes.arranged(stack, self._model, self._options.pick_channels)
        white = (
            1.0
            if self._options.normalize
            else values.white_of(stack.array.dtype, self._options.white)
        )
        sampler = self._sampler(given, white)
        if not self._options.normalize and self._model.info.dtype.kind == "f":
            self._mention_scale(file, given.array)
        results, received, last = self._gather(file, given, sampler)
        if not self._is_map:
            outcome = outcomes.of_arrays(results, given, self._report, self._options.task)
        else:
            ((name, maps),) = results.items()
            if last.is_picture and 1 in (given.channels, self._model.channels):
                maps = _if_grey(maps, len(given.outer))
            if self._options.output_range == "auto":
                values.stretch(maps, white)
            result = Stack(*given.restored(maps), outcomes.scaled(stack, given.space, last.scales))
            result = result if file.kind == "npy" else files.in_imagej_order(result)
            outcome = outcomes.of_map(name, result, self._report, self._options.task)
        if received is not None:
            same = received.shape[-len(given.space) :] == given.array.shape[-len(given.space) :]
            outcome.contents["input"] = Stack(
                *given.restored(received), stack.steps if same else {}
            )
        return outcome

    def _read(self, file: File) -> Stack:
        options, model = self._options, self._model
        if file.kind == "npy":
            array = files.read_npy(file.path)
            stack = Stack(array, UNKNOWN * array.ndim)
        elif tiff.is_tiff(file.path):
            stack = files.read_tiff(file.path, model.channels)
        else:
            return _picture(file.path, self._console.note)
        if not stack.array.size or stack.array.dtype.kind not in "biuf":
            raise ValueError(
                f"it is {axes.describe(stack)}. A stack needs at least one integer or float"
            )
        if options.axes:
            channels = None if options.pick_channels else model.channels
            return axes.with_axes(stack, options.axes, channels)
        if UNKNOWN in stack.axes:
            stack = axes.guessed(stack, model)
            if stack.axes != model.space[-2:]:
                self._console.note(
                    f"taking unnamed axes for {stack.axes}. If they are not, pass --axes."
                )
        return stack

    def _sampler(self, given: Arranged, white: float) -> _Sampler:
        """Choose how the samples reach the model, or say why they cannot."""
        model, options, count = self._model, self._options, given.channels
        space = given.array.shape[-len(given.space) :]
        # Normalising would turn an opaque picture's alpha into zeros.
        coloured = given.is_rgb and (count == 3 or not options.normalize)
        pictorial = model.takes_pictures and (coloured or count in (1, model.channels or 3))
        if model.channels not in (None, count) and not pictorial:
            raise ValueError(
                f"it has the axes {given.axes}, with {count} channel{'s' if count > 1 else ''}, "
                f"but the model takes {model.channels}. If the axes are others, pass --axes. To "
                "choose channels, pass --pick-channels"
            )
        fits = self._tensors.fits(space)
        special = [flag for flag in spec_flags.given_spec_flags(options) if flag not in _GENERAL]
        narrow = model.info.dtype in ("uint8", "int8")
        if pictorial and (special or narrow or not fits or model.channels not in (None, count)):
            if not fits and options.task != "classify":
                self._console.note(
                    "slices are resized to the model's size. To keep their own, pass --tile."
                )
            if count not in (1, model.channels or 3):
                self._console.note(
                    "channels are taken for the colours of a picture, and are mixed to suit the "
                    "model. To choose among them instead, pass --pick-channels."
                )
            return functools.partial(self._pictures, white=white, is_map=self._is_map)
        if special:
            raise ValueError(
                f"{special[0]} is for a 2-D model with 1 or 3 channels, and this one takes "
                f"{model.info}. Leave it out"
            )
        if not fits:
            wanted = [length or "any" for length in self._tensors.size()]
            cure = "Resample it to that" if options.task == "classify" else "Pass --tile"
            raise ValueError(
                f"its {given.space} size is {outcomes.sides(space)}, but the model is to get "
                f"{outcomes.sides(wanted)}, and only 2-D pictures are resized. {cure}"
            )
        stored = np.dtype(np.float32) if options.normalize else given.array.dtype
        scale = values.Scale(options, stored, white, model.info.dtype, count)
        return functools.partial(self._tensors, scale=scale, is_map=self._is_map)

    def _mention_scale(self, file: File, array: NDArray[Any]) -> None:
        def note(text: str) -> None:
            self._console.note(f"{text} To scale each file by its own values, pass --normalize.")

        if array.dtype != bool:
            spread = array[tuple(slice(None, None, n // 32 + 1) for n in array.shape)]
            images.check_scale(spread, file.path, note, self._options.white, clips=False)

    def _samples(self, file: File, given: Arranged) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
        """Yield each sample's index and values, and where NaN leaves it without a class."""
        options, depth = self._options, len(given.outer) - 1
        has_classes = options.task in ("segment", "classify")
        for time, point in enumerate(given.array):
            if options.normalize:
                point = values.normalized(self._queue, point, depth, options.normalize)
            for index in np.ndindex(point.shape[:depth]):
                sample, masked = point[index], None
                replaces = sample.dtype.kind == "f" and (has_classes or options.nan is not None)
                if replaces and (nan := np.isnan(sample)).any():
                    sample = np.where(nan, options.nan or 0, sample)
                    if options.nan is None:  # A network would spread it, and no class shows that.
                        masked = nan.any(axis=0, keepdims=True)
                        self._console.note(
                            f"{file.name} has NaN, which the model gets as 0. To choose the "
                            "value, pass --nan."
                        )
                yield (time, *index), sample, masked

    def _gather(
        self, file: File, given: Arranged, sampler: _Sampler
    ) -> tuple[dict[str, NDArray[Any]], NDArray[Any] | None, Sampled]:
        """Return the results, any inputs that are to be saved, and the last sample."""
        outer, task = given.array.shape[: len(given.outer)], self._task
        results: dict[str, NDArray[Any]] = {}
        received: dict[str, NDArray[Any]] = {}
        self._console.expect(int(np.prod(outer)))
        for index, sample, masked in self._samples(file, given):
            guessing = task.guessing
            sampled = sampler(sample)
            if guessing and not task.guessing and any(index):  # All must have the same reading.
                return self._gather(file, given, sampler)
            for name, array in sampled.arrays.items():
                if task.name == "segment":
                    array = _as_classes(array, masked)
                _store(results, name, array, outer, index)
            if self._options.save_input:
                _store(received, "", sampled.received(), outer, index)
            self._console.advance()
        return results, received.get(""), sampled


def _picture(path: Path, note: Callable[[str], None]) -> Stack:
    """A picture that is not a TIFF file, for the flags that only stacks have."""
    pixels = (
        images.decode(path, lambda text: None if "--white" in text else note(text))
        .flattened()
        .pixels
    )
    return Stack(pixels[..., 0], "YX") if images.is_grey(pixels) else Stack(pixels, "YXS")


def _if_grey(pictures: NDArray[Any], channel_axis: int) -> NDArray[Any]:
    """Keep one of three colours that are the same."""
    grey = images.is_grey(np.moveaxis(pictures, channel_axis, -1))
    return pictures.take([0], channel_axis) if grey else pictures


def _as_classes(classes: NDArray[Any], masked: NDArray[np.bool_] | None) -> NDArray[Any]:
    classes = classes.view(np.uint8) if classes.dtype == bool else classes
    classes = classes if classes.dtype == np.uint8 else classes.astype(np.uint16)
    if masked is not None and masked.shape == classes.shape:
        classes[masked] = 0
    return classes


def _store(
    results: dict[str, NDArray[Any]],
    name: str,
    array: NDArray[Any],
    outer: tuple[int, ...],
    index: tuple[int, ...],
) -> None:
    if np.prod(outer) == 1:
        results[name] = array.reshape(outer + array.shape)
        return
    if name not in results:
        results[name] = np.empty(outer + array.shape, array.dtype)
    if results[name].shape != outer + array.shape:
        raise ValueError(
            f"the output {name!r} changes its shape from one sample to the next, so the results "
            "cannot be stacked. Choose another with --tensor"
        )
    if not np.can_cast(array.dtype, results[name].dtype):
        results[name] = results[name].astype(array.dtype)
    results[name][index] = array
