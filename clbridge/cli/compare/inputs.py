"""Made-up inputs for any model, and the flags that set their shapes and values."""

from __future__ import annotations

import argparse
import math
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

import clbridge as cb
from clbridge.bridge.loading import RuntimeModel
from clbridge.cli import device_flags, report, spec_flags
from clbridge.cli.compare import shapes
from clbridge.hardware import runtime
from clbridge.model.signature import Dims, TensorInfo, admits, fixed
from clbridge.model.source import declared_symbols, path_or_bytes
from clbridge.opencl.tensor import empty
from clbridge.plans.layout import Shape

Values: TypeAlias = dict[str, NDArray[Any]]

#: The attributes that ``add_flags`` sets.
FLAGS = ("dim", "size", "shape", "input")

_MAX_ELEMENTS = 2**28
# A guess stays small, because a model's layers can be hundreds of times as large as its input.
_MAX_GUESSED_ELEMENTS = 2**22
_SEARCH_SECONDS = 15
_SAMPLE_RATE = re.compile("sr|sampl(e|ing)_?rate", re.IGNORECASE)


def _shape(text: str) -> tuple[str, Shape]:
    name, _, lengths = text.rpartition("=")
    parts = lengths.lower().split("x") if lengths else []
    if not (name and all(part.isdecimal() for part in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SHAPE, such as audio=1x512")
    return name, tuple(map(int, parts))


def _content(text: str) -> tuple[str, str]:
    name, _, content = text.partition("=")
    if not (name and content):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER or NAME=FILE.npy")
    return name, content


def add_shape_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="NAME=AxB",
        help="set the whole shape of an input, such as audio=1x512; may be repeated",
    )  # fmt: skip


def add_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--size", type=spec_flags.size, metavar="WxH",
        help="the width and height of an image input, if the model leaves them free",
    )  # fmt: skip
    add_flags_by_name(group)


def add_flags_by_name(group: argparse._ActionsContainer) -> None:
    device_flags.add_dims(group)
    add = group.add_argument
    add_shape_flag(group)
    add(
        "--input", type=_content, action="append", default=[], metavar="NAME=VALUE",
        help="fill an input with a number, or read it from an .npy file; may be repeated",
    )  # fmt: skip


def dims_from(options: argparse.Namespace) -> dict[str, int]:
    """Return the lengths from ``--dim``, after checking that the model has their names."""
    dims = dict(options.dim)
    symbols = declared_symbols(path_or_bytes(options.model)) if dims else None
    known = sorted({name for names in (symbols or {}).values() for name in names})
    if symbols is not None and (unknown := [name for name in dims if name not in known]):
        has = f"its named ones are {_listed(known)}" if known else "none of its axes has a name"
        raise ValueError(
            f"--dim names the dimension {unknown[0]!r}, which the model does not have: {has}. "
            "To set an axis that has no name, give the whole shape with --shape INPUT=1x512."
        )
    return dims


def accepted(
    model: RuntimeModel,
    infos: Sequence[TensorInfo],
    options: argparse.Namespace,
    first: Sequence[int],
    cure: str | None = None,
) -> Values:
    """Return seeded values for the inputs ``infos``, on which ``model`` runs.

    The flags in ``options`` set shapes and values. Any axis that is still free gets the lengths
    in ``first``, and then other guesses, until the model accepts one. If it accepts none, the
    error ends with ``cure``, or else with the flags that apply to this model.
    """
    known, contents = {info.name: info for info in infos}, dict(options.input)
    for flag, pairs in (("--shape", options.shape), ("--input", options.input)):
        if unknown := [name for name, _ in pairs if name not in known]:
            raise ValueError(
                f"{flag} names {unknown[0]!r}, but the model's inputs are {_listed(list(known))}."
            )
    files = {n: _read(known[n], c) for n, c in contents.items() if c.lower().endswith(".npy")}
    given = _given_shapes(known, options, {name: array.shape for name, array in files.items()})

    failure, deadline = None, time.monotonic() + _SEARCH_SECONDS
    for guess in shapes.guesses(infos, given, first):
        guessed = [guess[i.name] for i in infos if fixed(given.get(i.name, i.shape)) is None]
        if failure and sum(map(math.prod, guessed)) > _MAX_GUESSED_ELEMENTS:
            continue
        random = np.random.default_rng(0)
        values = {
            name: files[name] if name in files
            else _made_up(known[name], shape, contents.get(name), random)
            for name, shape in guess.items()
        }  # fmt: skip
        try:
            model.session.run(None, values)
            return values
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            failure = failure or (values, error)
        if time.monotonic() > deadline:
            break
    assert failure
    values, cause = failure
    cure = cure or _cure([info for info in infos if info.name not in files], values, options)
    raise cb.BridgeError(
        f"The model failed on the inputs {described(values)}. {cure} "
        f"ONNX Runtime said:\n{runtime.message(cause)}"
    ) from cause


def on_device(queue: cl.CommandQueue, values: Values) -> dict[str, cb.Tensor]:
    """Upload each array to a new tensor."""
    return _filled({name: empty(queue, x.shape, x.dtype) for name, x in values.items()}, values)


def in_session(session: cb.Session, values: Values) -> dict[str, cb.Tensor]:
    """Upload each input to the memory that costs the session least."""
    return _filled({name: session.empty(name, x.shape) for name, x in values.items()}, values)


def _filled(tensors: dict[str, cb.Tensor], values: Values) -> dict[str, cb.Tensor]:
    for name, tensor in tensors.items():
        tensor.set(values[name])
    return tensors


def described(values: Values) -> str:
    """Describe each input's dtype and shape. A lone integer shows its value, as it may matter."""
    return ", ".join(
        f"{name!r} {x.dtype}{list(x.shape)}" + (f" = {x.item():d}" if _is_setting(x) else "")
        for name, x in values.items()
    ) or "none"  # fmt: skip


def flags_for(infos: Sequence[TensorInfo], values: Values) -> str:
    """Return the flags that would set the free shapes and lone integers to what ``values`` has."""
    words = []
    for info in infos:
        x = values[info.name]
        if fixed(info.shape) is None:
            words += ["--shape", f"{info.name}={'x'.join(map(str, x.shape))}"]
        if _is_setting(x) and fixed(info.shape) is not None:
            words += ["--input", f"{info.name}={x.item():d}"]
    return report.plain(shlex.join(words))


def _is_setting(x: NDArray[Any]) -> bool:
    return x.size == 1 and x.ndim < 2 and x.dtype.kind in "iub"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _cure(infos: Sequence[TensorInfo], values: Values, options: argparse.Namespace) -> str:
    """Name only the flags that can change something for this model."""
    sentences = ["Check the lengths that --dim gives."] * bool(options.dim)
    if flags := flags_for(infos, values):
        sentences.append(f"Pass these flags, with the numbers that the model expects: `{flags}`.")
    return " ".join([*sentences, "To give an input real values, pass --input NAME=FILE.npy."])


def _given_shapes(
    known: Mapping[str, TensorInfo], options: argparse.Namespace, of_files: Mapping[str, Shape]
) -> dict[str, Dims]:
    given: dict[str, Dims] = {}
    if options.size:
        given = {n: dims for n, i in known.items() if (dims := shapes.with_size(i, options.size))}
        if not given:
            listing = ", ".join(f"{name!r} {info}" for name, info in known.items()) or "none"
            raise ValueError(
                "--size needs a model that takes a picture of that size, but its inputs are "
                f"{listing}. Leave --size out. If an axis is free, --shape can set it."
            )
    for name, shape in {**dict(options.shape), **of_files}.items():
        if not admits(known[name].shape, shape):
            raise ValueError(f"The input {name!r} must be {known[name]}, not {list(shape)}.")
        given[name] = shape
    for name, info in known.items():
        if info.shape is None and name not in given:
            example = shlex.quote(f"{name}=1x3x224x224")
            raise ValueError(
                f"The model does not say how many axes the input {name!r} has. Give its shape, "
                f"as in `--shape {example}`."
            )
    return given


def _made_up(
    info: TensorInfo, shape: Shape, number: str | None, random: np.random.Generator
) -> NDArray[Any]:
    dtype = info.dtype
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(
            f"The input {info.name!r} would be {list(shape)}, which is too large to make up. "
            "If a flag set that shape, choose a smaller one. Otherwise, pass the input as a file "
            "with --input NAME=FILE.npy."
        )
    if number is not None:
        try:
            return np.full(shape, int(number) if dtype.kind in "iub" else float(number), dtype)
        except (ValueError, OverflowError):
            raise ValueError(
                f"--input cannot give {info.name!r} the value {number!r}. Pass a number that fits "
                f"{dtype}, or an .npy file."
            ) from None
    if dtype.kind not in "iub":
        return np.asarray(random.random(shape, np.float32), dtype)
    if _SAMPLE_RATE.fullmatch(info.name) and dtype.itemsize > 1:
        return np.full(shape, 16000, dtype)
    if "mask" in info.name.lower() or math.prod(shape) == 1:  # A lone integer may be a length.
        return np.ones(shape, dtype)
    # Bytes are taken for pixels. Wider integers may be indices, and 0 and 1 suit every table.
    pixels = dtype.itemsize == 1 and dtype.kind != "b"
    return random.integers(0, 256 if pixels else 2, shape, np.uint8).astype(dtype)


def _read(info: TensorInfo, path: str) -> NDArray[Any]:
    try:
        with open(path, "rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, MemoryError) as error:
        raise ValueError(
            f"{path} could not be read ({error}). Pass a file that numpy.save wrote."
        ) from error
    if array.dtype != info.dtype:
        raise ValueError(
            f"{path} holds {array.dtype}, but the input {info.name!r} takes {info.dtype}. Convert "
            "the array before you save it."
        )
    return np.array(array, order="C")
