"""The flags that say what to make of a model's outputs, which `run` and `compile` share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from clbridge.cli import numbers, spec_flags
from clbridge.postprocess.heads import HEADS

# Each of these flags belongs to one task.
_TASK_OF = {"classes": "detect", "normalized": "detect", "output_range": "image"}


def add_labels(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", type=Path, metavar="FILE", help="class names, one per line or as JSON or YAML")
    add(
        "--labels-encoding", metavar="NAME",
        help="the encoding of --labels, such as cp1252 or gbk (default: detected)",
    )  # fmt: skip
    add("--tensor", metavar="NAME", help="the output to use, if the model has several")


def add(parser: argparse.ArgumentParser, tiled: Sequence[str]) -> None:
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
        f"For --task {' or '.join(tiled)}. A tile has the model's size. If that is free, it is "
        "--size, or 256x256 for a picture.",
    ).add_argument
    add("--tile", action="store_true", help="run the model over the whole picture, in tiles")
    add(
        "--overlap", type=_lengths, metavar="N",
        help="pixels of context around a tile (default: 16, or less for a small tile)",
    )  # fmt: skip
    add(
        "--border", type=_lengths, metavar="N",
        help="the pixels that the model trims from each side, with or without --tile "
        "(default: for a picture, found from its output)",
    )  # fmt: skip
    add("--blend", choices=("crop", "feather"), help="how tiles are joined (default: crop)")


def _output_range(text: str) -> str | list[float]:
    if text == "auto":
        return text
    ends = spec_flags.numbers(text)
    if len(ends) != 2 or ends[0] == ends[1] or not all(map(math.isfinite, ends)):
        raise argparse.ArgumentTypeError(f"{text!r} is not two different numbers, such as 0,1")
    return ends


def _lengths(text: str) -> int | tuple[int, ...]:
    lengths = spec_flags.extent(text)
    return lengths if lengths[1:] else lengths[0]


def check(options: argparse.Namespace, tiled: Sequence[str]) -> None:
    """``tiled`` lists the tasks that the command can run in tiles."""
    owners: dict[str, Sequence[str]] = {name: (task,) for name, task in _TASK_OF.items()}
    owners |= {"tile": tiled, "border": tiled if options.tile else ("image",)}
    for name, tasks in owners.items():
        if getattr(options, name) not in (None, False) and options.task not in tasks:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(
                f"{flag} is for --task {' or '.join(tasks)}, and not for --task "
                f"{options.task or 'raw'}."
            )
    for name in ("overlap", "blend"):
        if getattr(options, name) is not None and not options.tile:
            raise ValueError(f"--{name} is for tiles. Pass --tile too.")
