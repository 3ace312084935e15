"""The flags that describe a frame and its pre-processing, which several commands share."""

from __future__ import annotations

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

import clbridge as cb
from clbridge.frames.format import CHROMA_LOCATIONS
from clbridge.model.signature import TensorInfo

#: The size of a tile for a model that takes any size.
TILE = 256, 256


def extent(text: str) -> tuple[int, ...]:
    """One length for all sides, or a width and a height, perhaps with a depth."""
    if not re.fullmatch(r"\d+([xX]\d+){0,2}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 640x480")
    return tuple(map(int, text.lower().split("x")))


def size(text: str) -> tuple[int, int]:
    lengths = extent(text)
    if lengths[2:]:
        raise argparse.ArgumentTypeError(
            f"{text!r} has a depth, which only the --size of clbridge run takes. Pass WxH here, or "
            "give a volume's shape with --shape or --dim, if this command has them"
        )
    return lengths[0], lengths[-1]


class _SizeWithDepth(argparse.Action):
    """Keeps the lengths as ``extent``, and as ``size`` the width and height."""

    def __call__(self, _: Any, options: argparse.Namespace, lengths: Any, *__: Any) -> None:
        options.extent, options.size = lengths, (lengths * 2)[:2]


def numbers(text: str) -> list[float]:
    """A list such as ``0.485,0.456,0.406``, in which a number may be a fraction: ``1/255``."""
    try:
        parts = [part.partition("/") for part in text.split(",")]
        return [float(top) / float(bottom or 1) for top, _, bottom in parts]
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number, or several with commas"
        ) from None


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of integers with commas"
        ) from None


def add_spec_flags(parser: argparse.ArgumentParser, *, depth: bool = False) -> None:
    add = parser.add_argument_group(
        "pre-processing",
        "Each value of the tensor is (pixel * scale - mean) / std, where a pixel runs from 0 to "
        "255. The size, layout and dtype come from the model, if it declares them. These flags "
        "override --config. Write a list that starts with a minus sign as --mean=-1,0,1.",
    ).add_argument
    add(
        "--config", type=Path, metavar="FILE",
        help="read the settings from a Hugging Face or timm configuration",
    )  # fmt: skip
    if depth:
        parser.set_defaults(extent=None)
        meaning = "the tensor's width and height, and for a 3-D model its depth"
        add("--size", type=extent, action=_SizeWithDepth, metavar="WxH[xD]", help=meaning)
    else:
        add("--size", type=size, metavar="WxH", help="the tensor's width and height")
    add(
        "--fit", choices=("stretch", "letterbox", "crop"),
        help="ignore the aspect ratio, pad the picture, or cut off the excess (default: stretch)",
    )  # fmt: skip
    add(
        "--interpolation", choices=("nearest", "linear", "cubic", "area"),
        help="the filter to resize with (default: linear)",
    )  # fmt: skip
    add(
        "--antialias", action=argparse.BooleanOptionalAction,
        help="resize as Pillow does (default: as OpenCV does)",
    )  # fmt: skip
    add("--channels", choices=("rgb", "bgr", "gray"), help="the tensor's channels (default: rgb)")
    for name, meaning in (
        ("scale", "the factor for each pixel; pass 1 for a model of 0 to 255 (default: 1/255)"),
        ("mean", "subtract this after scaling (default: 0)"),
        ("std", "divide by this last (default: 1)"),
        ("pad", "the colour of the padding, from 0 to 255 (default: 114)"),
    ):
        add(f"--{name}", type=numbers, metavar="X[,X,X]", help=meaning)
    add("--layout", choices=("nchw", "nhwc"), help="put the channels first or last")
    add("--dtype", choices=("float32", "float16", "uint8", "int8"), help="the tensor's data type")
    add("--crop-fraction", type=float, metavar="X", help="the share that a centre crop keeps")
    add(
        "--align", choices=("center", "center-floor", "top-left"),
        help="where the picture is placed in the tensor (default: center)",
    )  # fmt: skip
    add("--pad-multiple", type=int, metavar="N", help="pad the sides only up to a multiple of N")
    add("--shortest-edge", type=int, metavar="N", help="resize each picture's shorter side to N")
    add("--longest-edge", type=int, metavar="N", help="keep each picture's longer side within N")
    add("--quant-scale", type=float, metavar="X", help="the step of a quantised integer dtype")
    add("--zero-point", type=int, metavar="N", help="the integer that stands for zero in it")


def given_spec_flags(options: argparse.Namespace) -> list[str]:
    """List the flags for pre-processing that are on the command line."""
    names = [name for name in ("config", "size") if getattr(options, name)]
    return [f"--{name.replace('_', '-')}" for name in (*names, *_given(options, cb.PreprocessSpec))]


def spec_from(options: argparse.Namespace, model_input: Any = None) -> cb.PreprocessSpec:
    fields = _given(options, cb.PreprocessSpec)
    if options.size and (options.shortest_edge or options.longest_edge):
        raise ValueError(
            "--size fixes the size, so it cannot go with --shortest-edge or --longest-edge."
        )
    if options.size:
        fields["width"], fields["height"] = options.size
    if options.config:
        read = cb.PreprocessSpec.from_config(options.config, **fields)
        # A configuration describes pixels. How the model stores them is the model's to say.
        unsaid = {"layout", "dtype", "quant_scale"} - fields.keys()
        fields = {name: value for name, value in vars(read).items() if name not in unsaid}
    if model_input is not None:
        return _fitted(model_input, fields)
    if not fields.keys() & {"width", "shortest_edge", "longest_edge"}:
        raise ValueError("The tensor's size is not known. Pass --size, --config or --model.")
    return cb.PreprocessSpec(**fields)


def _is_free(model_input: TensorInfo) -> bool:
    return sum(not isinstance(length, int) for length in (model_input.shape or ())[1:]) >= 2


def is_unsized(options: argparse.Namespace, model_input: TensorInfo) -> bool:
    """Whether neither the model nor a flag gives a size, which leaves the picture's own."""
    sized = options.size or options.config or options.shortest_edge or options.longest_edge
    return _is_free(model_input) and not sized and not options.tile


def spec_for(
    options: argparse.Namespace, model_input: TensorInfo, own_size: tuple[int, int] | None
) -> cb.PreprocessSpec:
    """The spec of ``run`` and ``compile``. With ``own_size``, a picture of it is not resized."""
    given = changed(options)
    if _is_free(model_input):
        given.fit = given.fit or ("letterbox" if given.pad_multiple else None)
        if given.tile:
            given.size = given.size or TILE
        elif own_size and given.pad_multiple:
            given.longest_edge = max(own_size)
        elif own_size:
            given.size = own_size
    return spec_from(given, model_input)


def changed(options: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(options) | changes)


def _fitted(model_input: Any, fields: dict[str, Any]) -> cb.PreprocessSpec:
    """``PreprocessSpec.from_model``, whose errors name flags."""
    try:
        return cb.PreprocessSpec.from_model(model_input, **fields)
    except ValueError as error:
        message = str(error).replace("width= and height=", "--size WxH")
        raise ValueError(re.sub(r"layout='(\w+)'", r"--layout \1", message)) from error


def add_frame_flags(
    parser: argparse.ArgumentParser, description: str | None = None, *, memory: bool = True
) -> None:
    """Without ``memory``, the flags that say where the pixels lie are left out."""
    add = parser.add_argument_group("the frame", description).add_argument
    add("--format", metavar="NAME", help="its pixel format, such as nv12, bgra or yuv420p")
    add("--frame-size", type=size, metavar="WxH", help="its width and height in pixels")
    add("--matrix", choices=("bt601", "bt709", "bt2020"), help="the colour matrix of YUV")
    add("--range", choices=("limited", "full"), help="the range of YUV samples")
    add(
        "--chroma-location", choices=CHROMA_LOCATIONS,
        help="where a chroma sample lies among its pixels (default: each sample is repeated)",
    )  # fmt: skip
    add("--white", type=float, metavar="X", help="the value of white in 16-bit or float samples")
    add("--orientation", type=int, metavar="1..8", help="how to turn it upright, as in EXIF")
    if not memory:
        parser.set_defaults(pitch=None, offsets=None, bottom_up=None, roi=None)
        return
    add("--pitch", type=integers, metavar="N[,N]", help="bytes from row to row (default: tight)")
    add("--offsets", type=integers, metavar="N[,N]", help="the byte at which each plane starts")
    add("--bottom-up", action="store_true", default=None, help="the last row is stored first")
    add("--roi", type=integers, metavar="X,Y,W,H", help="the part of the frame to use")


def describes_a_frame(options: argparse.Namespace) -> bool:
    return bool(options.format or options.frame_size or _given(options, cb.FrameFormat))


def format_from(options: argparse.Namespace) -> cb.FrameFormat:
    if not (options.format and options.frame_size):
        raise ValueError("Describe the frame, as in: --format bgr --frame-size 1920x1080")
    fields = _given(options, cb.FrameFormat)
    if len(fields.get("pitch", ())) == 1:
        fields["pitch"] = fields["pitch"][0]
    try:
        return cb.FrameFormat(options.format, *options.frame_size, **fields)
    except ValueError as error:
        raise ValueError(re.sub(r"(matrix|range)='(\w+)',?", r"--\1 \2", str(error))) from error


def _given(options: argparse.Namespace, record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record) if field.kw_only)
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}
