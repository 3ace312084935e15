"""Naming the axes of a stack, and putting them in the order that a model needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.cli.run.stacks.files import UNKNOWN, Stack
from clbridge.cli.run.stacks.model_input import ModelInput
from clbridge.model.signature import admits

#: A last axis of up to this length is more likely to be channels than a width.
_FEW = 7


def describe(stack: Stack) -> str:
    known = UNKNOWN not in stack.axes
    return f"{stack.array.dtype.name}{list(stack.array.shape)}" + (
        f" with the axes {stack.axes}" if known else ""
    )


def with_axes(stack: Stack, axes: str, channels: int | None) -> Stack:
    """Apply ``--axes``. Pages that run through slices and ``channels`` become two axes."""
    array, pages = stack.array, stack.axes == f"{UNKNOWN}YX"
    if pages and len(axes) == 4 and "C" in axes[:2]:
        # With one channel, the pages of all the file's channels would pass for slices.
        if channels is None or channels == 1 or len(array) % channels:
            raise ValueError(
                f"it is {describe(stack)}, and does not say how many channels its pages run "
                "through. Only a model that takes all of several channels can tell. Save it with "
                "its axes, as an ImageJ hyperstack or a .npy file. If it has one channel, pass "
                f"--axes {axes.replace('C', '')}"
            )
        lengths = [channels if axis == "C" else -1 for axis in axes[:2]]
        array = array.reshape(*lengths, *array.shape[1:])
    if len(axes) != array.ndim:
        raise ValueError(
            f"it is {describe(stack)}, but --axes {axes} names {len(axes)} axes. Give a letter "
            f"for each of its {array.ndim}"
        )
    return dataclasses.replace(stack, array=array, axes=axes)


def guessed(stack: Stack, model: ModelInput) -> Stack:
    """Name the axes that the file does not, if only one reading fits the model."""
    shape, names = stack.array.shape, list(stack.axes)
    if names[-1] == "X" and shape[-1] <= _FEW:  # tifffile saves such channels as if a width.
        stack = dataclasses.replace(stack, axes=UNKNOWN * len(shape))
        names = list(stack.axes)
    if set(names) == {UNKNOWN} and (model.channels or len(shape) > len(model.axes)):
        if admits(model.info.shape, (1, *shape)) and model.channels != 1:
            return dataclasses.replace(stack, axes=model.axes)
        if admits(model.info.shape, shape) and shape[0] == 1:
            return dataclasses.replace(stack, axes=f"T{model.axes}")
    doubt = ValueError(
        f"it is {describe(stack)}, and it does not say what its axes are. The model takes "
        f"{model.info}. Name them with a letter each, as in --axes {_example(stack, model)}"
    )
    unknown = [place for place, name in enumerate(names) if name == UNKNOWN]
    if not {"C", "S"} & set(names) and len(shape) > len(model.space):
        fitting = [place for place in unknown if shape[place] == (model.channels or 1)]
        if model.channels not in (1, None) and len(fitting) > 1:
            raise doubt
        if fitting:
            names[fitting[-1]] = "C"
            unknown.remove(fitting[-1])
        elif model.channels not in (1, None) and not model.takes_pictures:
            raise doubt
    free = [name for name in "TZYX" if name not in names]
    # Which of two outer axes is time, and whether one of them is channels, only the user knows.
    doubtful = "T" in free[-len(unknown) :] and len([p for p in unknown if shape[p] > 1]) > 1
    if doubtful and shape[unknown[0]] > 1:
        raise doubt
    if len(unknown) > len(free) or (len(unknown) == 1 and free == ["T"] and "C" not in names):
        raise doubt
    if len(shape) > len(model.space) and names[-1] == UNKNOWN and shape[-1] <= _FEW:
        raise doubt
    for place in reversed(unknown):
        names[place] = free.pop()
    return dataclasses.replace(stack, axes="".join(names))


def _example(stack: Stack, model: ModelInput) -> str:
    shape = stack.array.shape
    if len(shape) > 2 and shape[-1] <= _FEW:
        return "TZYXC"[-len(shape) :]
    if len(shape) == len(model.axes) and model.channels != 1:
        return f"C{model.space}"
    return ("TZCYX" if len(shape) > 4 or model.channels != 1 else "TZYX")[-len(shape) :]


class Arranged(NamedTuple):
    """A stack as ``[time, *slices, channels, *space]``, of which the model sees the last two."""

    array: NDArray[Any]
    #: The letters of the axes before the channels, starting with ``T``.
    outer: str
    space: str
    #: The file's own axes, with ``C`` for any colours.
    axes: str
    #: Whether its channels are the colours of a picture, perhaps with alpha.
    is_rgb: bool

    @property
    def channels(self) -> int:
        return int(self.array.shape[len(self.outer)])

    def position(self, index: Sequence[int]) -> dict[str, int]:
        return {a: n for a, n in zip(self.outer, index, strict=True) if a in self.axes}

    def outer_only(self, results: NDArray[Any]) -> NDArray[Any]:
        """Put the axes that results were gathered along in the file's order."""
        results, outer = (results, self.outer) if "T" in self.axes else (results[0], self.outer[1:])
        order = [outer.index(axis) for axis in self.axes if axis in outer]
        return np.moveaxis(results, order, range(len(order)))

    def restored(self, results: NDArray[Any]) -> tuple[NDArray[Any], str]:
        """Give results of the form of ``array`` the file's axes. One channel needs no axis."""
        axes, present = self.axes, f"{self.outer}C{self.space}"
        if results.shape[len(self.outer)] == 1:
            axes = axes if self.channels == 1 else axes.replace("C", "")
        elif "C" not in axes:
            place = min(map(axes.index, self.space))
            axes = f"{axes[:place]}C{axes[place:]}"
        kept = results[tuple(slice(None) if axis in axes else 0 for axis in present)]
        order = [axis for axis in present if axis in axes]
        return kept.transpose([order.index(axis) for axis in axes]), axes


def arranged(stack: Stack, model: ModelInput, picked: Sequence[int] | None) -> Arranged:
    """Order the axes for the model, and keep the ``picked`` channels."""
    array, axes = stack.array, stack.axes.replace("S", "C")
    if axes.count("C") > 1:
        raise ValueError(
            f"it is {describe(stack)}, so each of its channels has colours too. To run the "
            f"channels one by one, pass --axes {stack.axes.replace('C', 'T').replace('S', 'C')}"
        )
    if missing := [axis for axis in model.space if axis not in axes]:
        raise ValueError(
            f"it is {describe(stack)}, but the model takes {model.info}, which needs the axes "
            f"{model.space}. If one of its axes is {missing[0]}, say so with --axes"
        )
    outer = "T" + "".join(axis for axis in "ZY" if axis in axes and axis not in model.space)
    absent = "".join(axis for axis in "TC" if axis not in axes)
    order = [(absent + axes).index(axis) for axis in f"{outer}C{model.space}"]
    array = array[(None,) * len(absent)].transpose(order)
    if picked:
        if not 0 <= min(picked) <= max(picked) < (count := array.shape[len(outer)]):
            raise ValueError(f"its channels run from 0 to {count - 1}. Check --pick-channels")
        array = array.take(picked, len(outer))
    is_rgb = "S" in stack.axes and not picked and array.shape[len(outer)] <= 4
    return Arranged(array, outer, model.space, axes, is_rgb)
