"""Telling a stack from a picture, and from an array that is the model's input as it stands."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable

import numpy as np

from clbridge.cli import spec_flags, tiff
from clbridge.cli.run import reading
from clbridge.cli.run.paths import File
from clbridge.cli.run.stacks import files, flags
from clbridge.cli.run.stacks.model_input import ModelInput


def is_stack(
    file: File, model: ModelInput, options: argparse.Namespace, note: Callable[[str], None]
) -> bool:
    asked = flags.given(options)
    if file.kind == "npy":
        return bool(asked) or _npy_is_stack(file, model, options)
    if file.kind == "image" and tiff.is_tiff(file.path):
        return bool(asked) or _tiff_is_stack(file, model, options, note)
    needed = [flag for flag in asked if flag != "--axes"]  # Other files have known axes.
    if needed and file.kind != "image":
        raise ValueError(f"{needed[0]} is for stacks and still pictures. Save it as a TIFF stack")
    return bool(needed)


def _needs_a_size(model: ModelInput, options: argparse.Namespace) -> bool:
    """A picture is then refused, whereas a stack runs at its own size."""
    return options.task not in ("image", "detect") and spec_flags.is_unsized(options, model.info)


def _npy_is_stack(file: File, model: ModelInput, options: argparse.Namespace) -> bool:
    with contextlib.suppress(ValueError):  # Reading it will say what is wrong.
        array = files.read_npy(file.path)
        x = reading.as_input(array, model.info)
        if x is not None and not options.tile:
            if options.task == "raw" or (options.task == "classify" and len(x) == 1):
                return False
            channels = x.shape[1 + model.axes.index("C")]
            return not (model.takes_pictures and channels in (1, 3))
        if model.takes_pictures and reading.is_picture(array):
            return array.ndim == 2 and _needs_a_size(model, options)
        return array.ndim >= len(model.space) and array.dtype.kind in "biuf"
    return False


def _tiff_is_stack(
    file: File, model: ModelInput, options: argparse.Namespace, note: Callable[[str], None]
) -> bool:
    header = files.read_header(file.path)
    if not model.takes_pictures:
        return True
    if header.obstacle:
        return False
    outer = {a for a, n in zip(header.axes, header.shape, strict=True) if n > 1} - set("YXS")
    if outer:  # Pages that the file does not name may as well be separate pictures.
        return options.task != "detect" or outer != {files.UNKNOWN}
    if header.colours_in_doubt and model.channels not in (None, header.shape[-3]):
        if header.dtype != np.uint8 and options.task != "detect":
            return True
        note(f"{file.name} is stored as RGB. If its planes are slices, pass --axes ZYX.")
    # A picture's way through RGB would round the values that a float result keeps.
    measured = options.task == "image" and not np.can_cast(header.dtype, np.uint16)
    return "S" not in header.axes and (measured or _needs_a_size(model, options))
