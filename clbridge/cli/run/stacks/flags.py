"""The flags for stacks."""

from __future__ import annotations

import argparse
import math
import re

from clbridge.cli import spec_flags
from clbridge.cli.run.stacks.model_input import ModelInput

#: The flags that make any TIFF or .npy file a stack.
_OWN = "axes", "normalize", "pick_channels", "nan"


def _axes(text: str) -> str:
    axes = text.upper()
    if not re.fullmatch("[TZCSYX]+", axes) or len(set(axes)) < len(axes):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not axes such as ZCYX. Use each of T, Z, C, Y and X at most once"
        )
    return axes


def _normalization(text: str) -> str | list[float]:
    if text == "zscore":
        return text
    ends = spec_flags.numbers(text) if re.fullmatch(r"[\d.]+,[\d.]+", text) else []
    if not (ends and ends[0] < ends[1] <= 100):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither zscore nor two rising percentiles, such as 1,99.8"
        )
    return ends


def add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "stacks",
        "For TIFF and .npy files with slices, time points or any number of channels. For these, "
        "--size, --overlap and --border may be WxHxD, and the border is 0 unless you pass it.",
    ).add_argument
    add(
        "--axes",
        type=_axes,
        metavar="TZCYX",
        help="a letter for each axis of the file, in its order (default: as the file says)",
    )
    add(
        "--normalize",
        type=_normalization,
        nargs="?",
        const=[1, 99.8],
        metavar="LOW,HIGH",
        help="map these percentiles of each channel to 0 and 1 (default: 1,99.8), or pass zscore "
        "to use its mean and standard deviation",
    )
    add(
        "--pick-channels",
        type=spec_flags.integers,
        metavar="N[,N]",
        help="give the model these channels, counted from 0 (default: all)",
    )
    add("--nan", type=float, metavar="X", help="give the model X in place of each NaN")


def given(options: argparse.Namespace) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in _OWN if getattr(options, name) is not None]


def check(options: argparse.Namespace, model: ModelInput | None) -> None:
    for flag in given(options):
        if options.task == "detect":
            hint = " For a detector's coordinates, pass --normalized." if options.normalize else ""
            raise ValueError(f"{flag} is for stacks, which --task detect does not take.{hint}")
        if model is None:
            raise ValueError(
                f"{flag} needs a model whose input has a batch, channels and one to three more "
                "axes. Leave it out."
            )
    if options.normalize and options.white:
        raise ValueError("--normalize finds the scale in each file, so it cannot go with --white.")
    if options.nan is not None and not math.isfinite(options.nan):
        raise ValueError("--nan must be a finite number, such as 0.")
    if min(options.extent or [1]) < 1 or (options.pad_multiple or 1) < 1:
        raise ValueError("--size and --pad-multiple must be at least 1.")
    for name in ("extent", "overlap", "border"):
        lengths, rank = getattr(options, name), len(model.space) if model else 2
        if isinstance(lengths, tuple) and len(lengths) not in (1, rank):
            flag, form = name.replace("extent", "size"), ("N", "WxH", "WxHxD")[rank - 1]
            problem = "has a depth" if len(lengths) == 3 else f"has {len(lengths)} lengths"
            raise ValueError(f"--{flag} {problem}, but the model is {rank}-D. Pass it as {form}.")
