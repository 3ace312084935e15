"""Taking one sample of a stack, such as a time point or a slice, to its result."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images, spec_flags
from clbridge.cli.run.reading import InputFrame, Reader, unscaled
from clbridge.cli.run.stacks.model_input import ModelInput
from clbridge.cli.run.stacks.values import Scale
from clbridge.pipeline.frame import Frame
from clbridge.pipeline.runner import Runner
from clbridge.pipeline.tasks.base import Misfit, Task

#: The size of a tile for a model that takes any size, by its number of axes.
_TILES = {1: (4096,), 2: spec_flags.TILE[::-1], 3: (64, 128, 128)}


@dataclass
class Sampled:
    #: One array of ``[channels, *space]`` if the result is a map, and otherwise each output.
    arrays: dict[str, NDArray[Any]]
    #: Gives what the model received, as ``[channels, *space]``.
    received: Callable[[], NDArray[Any]]
    #: How many samples of the result there are for each of the input, along each axis.
    scales: Sequence[float] | None = None
    #: Whether it is a picture, which has three colours even if it is grey.
    is_picture: bool = False


class _Slice(Frame):
    """However many slices agree with a guess, a later one may still overturn it."""

    is_blank = True


class _Maps(_Slice):
    """For outputs that are known to have their channels first."""

    def as_nchw(self, x: Any, channels: Sequence[int] = ()) -> Any:
        return x


class AsTensors:
    """Gives the model each sample at its own size, whole or in tiles."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        session: cb.Session,
        for_tiles: Callable[[], cb.Session],
        model: ModelInput,
        task: Task,
        options: argparse.Namespace,
    ) -> None:
        self._queue, self._session, self._model = queue, session, model
        self._for_tiles, self._task, self._options = for_tiles, task, options
        self._tiler = functools.lru_cache(1)(self._make_tiler)

    def size(self) -> list[int | None]:
        """The lengths that the model and ``--size`` fix, in the order of the axes."""
        lengths, stated = self._model.lengths, self._options.extent or (None,)
        stated = stated[::-1] if stated[1:] else stated * len(lengths)
        if any(a and b and a != b for a, b in zip(lengths, stated, strict=True)):
            raise Misfit(f"--size does not fit the model's {self._model.info}. Leave it out.")
        return [fixed or given for fixed, given in zip(lengths, stated, strict=True)]

    def fits(self, shape: Sequence[int]) -> bool:
        padded = zip(self.size(), self._padded(shape), strict=True)
        return self._options.tile or all(size in (None, length) for size, length in padded)

    def _padded(self, shape: Sequence[int]) -> list[int]:
        multiple = self._options.pad_multiple or 1
        return [length + -length % multiple for length in shape]

    def _make_tiler(self, space: Sequence[int]) -> cb.Tiler:
        """Along a free axis that is shorter than a tile, the tile shrinks if the model allows."""
        options, rank = self._options, len(space)
        tile = np.array([n or usual for n, usual in zip(self.size(), _TILES[rank], strict=True)])
        border, overlap = (
            n[::-1] if isinstance(n, tuple) else n for n in (options.border or 0, options.overlap)
        )
        blend: Any = options.blend or "crop"
        make = functools.partial(cb.Tiler, self._for_tiles(), border=border)
        whole = np.add(space, np.multiply(2, border))
        if (short := (whole < tile) & [n is None for n in self._model.lengths]).any():
            # The model may need a multiple of its stride. Then the tiler mirrors the sample.
            with contextlib.suppress(ValueError, cb.BridgeError):
                return make(
                    tile=np.where(short, whole, tile).tolist(),
                    overlap=None if overlap is None else np.where(short, border, overlap).tolist(),
                    blend="crop" if short.all() else blend,
                )
        try:
            return make(tile=tile.tolist(), overlap=overlap, blend=blend)
        except (ValueError, TypeError) as error:
            raise Misfit(_in_order_of_flags(str(error))) from error

    def __call__(self, sample: NDArray[Any], scale: Scale, is_map: bool) -> Sampled:
        x, space = scale.to_model(sample), sample.shape[1:]
        if (padded := tuple(self._padded(space))) != space:
            x = np.pad(
                x, [(0, a - b) for a, b in zip((len(x), *padded), x.shape, strict=True)], "reflect"
            )
        outputs, task = self._run(x), self._task
        if task.name == "classify":
            unused: Any = None
            return Sampled(_named(task.finish(outputs, _Maps(*[unused] * 4), None)), lambda: x)
        if not is_map:
            return Sampled(_named(outputs), lambda: x)
        if len(outputs) > 1:
            raise Misfit(f"Choose an output with --tensor. The model's are {', '.join(outputs)}.")
        ((name, y),) = outputs.items()
        y = channels_first(
            y, padded, self._model.channels_last and not self._options.tile, task.name
        )
        y, scales = self._without_padding(y, space, padded)
        if task.name == "segment":
            result = self._classes(y, space)
            scales = [1] * len(space) if result.shape[1:] == space else scales
        else:
            result = y.get()[0]
        if task.name == "image":
            result = scale.to_file(result, self._options.output_range)
        return Sampled({name: result}, lambda: x, scales)

    def _run(self, x: NDArray[Any]) -> dict[str, cb.Tensor]:
        if self._options.tile:
            return {
                self._session.outputs[0].name: self._tiler(x.shape[1:])(
                    cb.from_dlpack(self._queue, x[None])
                )
            }
        if self._model.batch not in (None, 1):
            raise Misfit(
                f"The model takes batches of exactly {self._model.batch}, and this command feeds "
                "one sample at a time. Pass --tile, or export it with a batch of 1."
            )
        x = np.ascontiguousarray(np.moveaxis(x, 0, -1)) if self._model.channels_last else x
        return self._task.chosen(self._session.run(cb.from_dlpack(self._queue, x[None])))

    def _without_padding(
        self, y: Any, space: Sequence[int], padded: Sequence[int]
    ) -> tuple[Any, list[float]]:
        """Cut off what ``--pad-multiple`` added, and tell the model's scale along each axis."""
        sizes = y.shape[2:]
        scales = [scale for scale in map(_whole_scale, padded, sizes) if scale]
        if len(scales) < len(sizes):
            trimmed = (
                f"the model turns {list(padded)} into {list(sizes)}, so it seems to trim a "
                "border. To get the whole result, pass --tile and the border as --border N"
            )
            if self._task.name == "segment":
                raise ValueError(trimmed)
            self._task.observer.note(f"{trimmed}.")
            scales = [Fraction(math.ceil(a / b)) for a, b in zip(sizes, padded, strict=True)]
        kept = (
            slice(size - math.floor((given - length) * scale))
            for size, given, length, scale in zip(sizes, padded, space, scales, strict=True)
        )
        return y[(slice(None), slice(None), *kept)], list(map(float, scales))

    def _classes(self, y: Any, space: Sequence[int]) -> NDArray[Any]:
        """The pipeline's task holds the guesses. To it, a volume is a tall picture."""
        shape = y.shape[2:]
        if y.ndim == 3:
            y = cb.from_dlpack(self._queue, np.stack([y.get()] * 2, 2))
        elif y.ndim == 5:
            y = (y if y.flags.c_contiguous else y.copy()).reshape(1, y.shape[1], -1, shape[-1])
        shape = tuple(space) if len(space) == 2 else shape
        width, rows = shape[-1], math.prod(shape[:-1]) if shape[1:] else 2
        unused: Any = None
        frame = _Maps(None, unused, unused, unscaled((width, rows)))
        classes: NDArray[Any] = self._task.finish({"": y}, frame, None).get()
        return classes.reshape(1, *shape) if shape[1:] else classes[:, 0]


class AsPictures:
    """Gives the model each slice as it would get a picture: resized, and in its colours."""

    def __init__(self, reader: Reader, runner: Callable[[], Runner], task: Task) -> None:
        self._reader, self._runner, self._task = reader, runner, task

    def __call__(self, sample: NDArray[Any], white: float, is_map: bool) -> Sampled:
        pixels = np.divide(np.moveaxis(sample, 0, 2), white, dtype=np.float32, order="C")
        frame = self._reader.slice(images.from_samples(pixels, None))
        result, name = self._runner().run(_Slice(**vars(frame.for_pipeline))), self._task.name
        received = functools.partial(_received, frame)
        if not is_map:
            return Sampled(_named(result), received)
        if name == "segment":
            return Sampled({"": result.get()}, received, (1, 1))
        spec, key = frame.spec(), ""
        if name == "image":
            y = np.moveaxis(result.get()[0], 2, 0) * np.float32(white)
        else:
            ((key, tensor),) = result.items()
            size = frame.geometry.tensor_size[::-1]
            y = channels_first(tensor, size, spec.layout == "nhwc", name).get()[0]
        scales = np.divide(y.shape[1:], sample.shape[1:]).tolist()
        covers = spec.fit == "stretch" or (name == "image" and spec.fit == "letterbox")
        known = covers and spec.crop_fraction == 1
        return Sampled({key: y}, received, scales if known else None, name == "image")


def _in_order_of_flags(message: str) -> str:
    """The tiler lists lengths in array order, whereas the flags start with the width."""
    lengths = r"\b\d+(x\d+)+\b|\(\d+(, \d+)+\)"
    return re.sub(lengths, lambda found: "x".join(re.findall(r"\d+", found[0])[::-1]), message)


def _received(frame: InputFrame) -> NDArray[np.uint8]:
    return np.moveaxis(frame.received(), 2, 0)


def _named(result: Any) -> dict[str, NDArray[Any]]:
    """Read a classification or a model's outputs, without the axis of the batch."""
    tensors = (
        result
        if isinstance(result, dict)
        else dict(zip(("scores", "indices"), result, strict=True))
    )
    arrays = {name: x.get() for name, x in tensors.items()}
    return {name: x[0] if x.shape[:1] == (1,) else x for name, x in arrays.items()}


def channels_first(y: Any, space: Sequence[int], last: bool, task: str) -> Any:
    """View an output as ``[1, channels, *space]``. Its layout need not be the input's."""
    rank = len(space) + 2
    if y.ndim not in (rank, rank - 1) or y.shape[0] != 1 or not y.size:
        raise Misfit(
            f"--task {task} needs an output with a batch, channels and {len(space)} more axes, "
            f"but the output is {y.dtype}{list(y.shape)}. Check the task."
        )
    if y.ndim < rank:
        return y[:, None]
    views = [y, y.transpose((0, rank - 1, *range(1, rank - 1)))][:: -1 if last else 1]
    return next((view for view in views if view.shape[2:] == tuple(space)), views[0])


def _whole_scale(given: int, result: int) -> Fraction | None:
    """The factor n or 1 / n that explains a result's length, if there is one."""
    if result % given == 0:
        return Fraction(result // given)
    stride = round(given / result)
    return Fraction(1, stride) if stride > 1 and abs(given / stride - result) < 1 else None
