"""Write C that runs a model on a host's own OpenCL queue, with no Python."""

from __future__ import annotations

import argparse
import importlib.resources
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import clbridge as cb
from clbridge.cli import device_flags, images, outputs, report, spec_flags, task_flags
from clbridge.cli.compare.inputs import add_shape_flag
from clbridge.cli.run.tasks import REPORTS
from clbridge.cli.run.tasks.base import Report, with_flags
from clbridge.cli.streams import quiet_options, quiet_runtime
from clbridge.errors import choice
from clbridge.frames.pixel_formats import ALIASES, PIXEL_FORMATS
from clbridge.model.signature import TensorInfo
from clbridge.pipeline import tasks
from clbridge.pipeline.frame import Frame
from clbridge.pipeline.runner import Runner

if TYPE_CHECKING:  # These import onnx, which is slow.
    from clbridge.native.network import Network
    from clbridge.pipeline.compiling import Pictures

_TILED = ("image",)
#: What stands in for a fact that only the host will give.
_UNSTATED: dict[str, Any] = {"frame_size": (2, 2), "matrix": "bt709", "range": "limited"}


class _PrintCMakeFile(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(Path(str(importlib.resources.files("clbridge.native")), "clbridge.cmake").as_posix())
        parser.exit()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx file")
    add(
        "-o", "--output", required=True, metavar="DIR/NAME",
        help="write NAME.h, NAME.c, NAME.weights and the runtime to this folder",
    )  # fmt: skip
    add(
        "--task",
        choices=REPORTS,
        help="what to make of the outputs (default: leave them as they are)",
    )
    task_flags.add_labels(parser)
    add("--sample", type=Path, metavar="PICTURE", help="run this picture, to settle any guesses")
    add("--device", metavar="D", help="the OpenCL device for --sample")
    add("--stages", action="store_true", help="write only the kernels before and after the model")
    add(
        "--output-format",
        metavar="NAME",
        help="the pixel format of --task image (default: --format)",
    )
    add("--force", action="store_true", help="replace files that this command did not write")
    add(
        "--cmake-file", action=_PrintCMakeFile, nargs=0, help="print the path of the CMake function"
    )
    add = (group := parser.add_argument_group("the model")).add_argument
    device_flags.add_dims(group)
    add_shape_flag(group)
    add("--input", metavar="NAME", help="the input that frames feed, if the model has several")
    add(
        "--constant", type=device_flags.pair, action="append", default=[], metavar="NAME=VALUE",
        help="fix an input to a number, a list or a .npy file, as in sr=16000; may be repeated",
    )  # fmt: skip
    add(
        "--state", type=device_flags.pair, action="append", default=[], metavar="INPUT=OUTPUT",
        help="feed this output to this input in the next run; may be repeated",
    )  # fmt: skip
    add(
        "--provider-option",
        type=device_flags.pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="precision=float16 runs a float32 model in half precision",
    )
    task_flags.add(parser, _TILED)
    spec_flags.add_spec_flags(parser)
    spec_flags.add_frame_flags(
        parser,
        "--format is fixed. The size, matrix, range and orientation are only defaults, which each "
        "frame may override.",
        memory=False,
    )


def _check_flags(options: argparse.Namespace) -> None:
    task_flags.check(options, _TILED)
    if options.output_format and options.task != "image":
        raise ValueError("--output-format is for --task image.")
    if options.output_format:
        choice("--output-format", options.output_format, ALIASES)
    if options.device and not options.sample:
        raise ValueError("--device is for --sample. The code itself serves every device.")
    for_frames = options.task or options.sample or options.input or options.tensor
    for_frames = for_frames or spec_flags.given_spec_flags(options)
    if not options.format and (for_frames or spec_flags.describes_a_frame(options)):
        raise ValueError("Say which pixel format the frames have, as in --format nv12.")
    for key, _ in (pair for pair in options.provider_option if pair[0] != "precision"):
        raise ValueError(
            f"The only --provider-option of compiled code is precision, and not {key!r}. The host "
            "chooses the matrix unit, in clb_options."
        )


def _value(text: str) -> Any:
    try:
        if text.endswith(".npy"):
            return np.load(text)
        words = {"true": "1", "false": "0"}
        parts = [words.get(part.lower(), part) for part in text.split(",")]
        values = [int(part) if part.lstrip("-").isdecimal() else float(part) for part in parts]
    except (ValueError, OSError, EOFError):
        raise ValueError(
            f"--constant {text!r} is neither numbers nor a readable .npy file."
        ) from None
    return values if values[1:] else values[0]


def _is_yuv(name: str) -> bool:
    return name.lower() in ALIASES and PIXEL_FORMATS[ALIASES[name.lower()]].model == "yuv"


def _formats(options: argparse.Namespace) -> tuple[cb.FrameFormat, Any]:
    """Those of the frame and of any image. The matrix and the range serve whichever is YUV."""
    filled = vars(options) | {n: vars(options)[n] or value for n, value in _UNSTATED.items()}
    colours, result = {n: filled[n] for n in ("matrix", "range")}, options.output_format
    if not _is_yuv(options.format):
        filled |= {name: vars(options)[name] for name in colours}
        if result and _is_yuv(result):
            site = options.chroma_location
            result = cb.FrameFormat(result, 2, 2, chroma_location=site, **colours)
            filled |= dict.fromkeys((*colours, "chroma_location"))
    return spec_flags.format_from(argparse.Namespace(**filled)), result


def _image_input(network: Network, name: str | None) -> TensorInfo:
    free = {n: info for n, info in network.inputs.items() if n not in network.links}
    found = [info for info in free.values() if name in (None, info.name)]
    found = [info for info in found if len(info.shape or ()) == 4] if found[1:] else found
    if len(found) != 1:
        listing = ", ".join(f"{info.name!r} ({info})" for info in free.values())
        raise ValueError(f"Choose the input for frames with --input. The model's are {listing}.")
    return found[0]


def _own_size(options: argparse.Namespace, info: TensorInfo) -> tuple[int, int] | None:
    if options.task != "image" or not spec_flags.is_unsized(options, info):
        return None
    if not options.frame_size:
        raise ValueError("An image model needs either --tile or --frame-size WxH.")
    width, height = options.frame_size
    return (height, width) if (options.orientation or 1) > 4 else (width, height)


def _pictures(
    options: argparse.Namespace, network: Network, note: Callable[[str], None]
) -> tuple[Pictures, Report]:
    from clbridge.native.steps import FramePort
    from clbridge.pipeline.compiling import Pictures

    info, (fmt, result) = _image_input(network, options.input), _formats(options)
    spec, name = spec_flags.spec_for(options, info, _own_size(options, info)), options.task or "raw"
    model = tasks.Model(tuple(network.signature.outputs.values()), network.metadata)
    if options.sample:
        picture = images.read_rgb(options.sample)
        if len(network.signature.required) > 1:
            raise ValueError("--sample needs a model with one input. State the options instead.")
        quiet_runtime()
        queue, dims = device_flags.queue_from(options), dict(options.dim)
        session = cb.Session(
            queue, options.model, provider="cpu", dims=dims, options=quiet_options()
        )
        model = model._replace(session=session)
    observer = REPORTS[name](model, options, note)
    given = observer.task_options() | ({"output_format": result} if result else {})
    task = tasks.create(model, name, given, observer)
    if options.sample:
        rgb = cb.FrameFormat("rgb", picture.shape[1], picture.shape[0])
        frame = Frame(cb.from_dlpack(queue, picture), rgb, spec, spec.geometry(rgb))
        frame.output_format = "rgb"
        Runner(session, task, task.tiler(spec)).run(frame)
    observer.checks = False
    stated = {flag.removeprefix("frame_") for flag in _UNSTATED if vars(options)[flag]}
    source = FramePort("frame", "input", fmt, frozenset(stated))
    return Pictures(info.name, spec, source, task), observer


def main(options: argparse.Namespace) -> int:
    from clbridge.native import files
    from clbridge.native.network import Network
    from clbridge.pipeline.compiling import compile_to_c

    _check_flags(options)
    paths, read = files.paths_of(options.output), outputs.files_read(options.model, options.config)
    for path in paths:
        outputs.check_unread(path, filter(None, [*read, options.labels, options.sample]))
    outputs.check_writable(paths[0].parent)
    precision = dict(options.provider_option).get("precision", "float32")
    network = Network(
        options.model,
        dict(options.dim),
        half=choice("precision", precision, ("float32", "float16")) == "float16",
        shapes=dict(options.shape),
        constants={name: _value(text) for name, text in options.constant},
        links=dict(options.state),
    )
    notes: dict[str, None] = {}
    try:
        pictures, observer = (
            _pictures(options, network, notes.setdefault) if options.format else (None, None)
        )
        if not observer:
            model = tasks.Model((), network.metadata)
            observer = Report(model, options, notes.setdefault)
        paths, models = compile_to_c(
            options.output,
            network,
            pictures,
            lambda: observer.labels or (),
            stages=options.stages,
            force=options.force,
        )
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from error
    finally:
        for text in notes:
            print(report.plain(f"clbridge compile: {text}"), file=sys.stderr)
    print(report.plain(f"Wrote {', '.join(path.name for path in paths)} to {paths[0].parent}"))
    for name, plans in models.items():
        print(name, *(report.plain(f"  {line}") for line in files.describe(plans[0])), sep="\n")
    return 0
