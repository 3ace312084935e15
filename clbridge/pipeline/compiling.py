"""Joining pre-processing, a model and a task as plans for C, which ``native`` then writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clbridge.formulas import lesser, named, where
from clbridge.frames.format import MAX_SIDE
from clbridge.frames.tensor_format import free_size, tensor_shape
from clbridge.integers import ceil_div
from clbridge.model.signature import TensorInfo, fixed
from clbridge.native import files
from clbridge.native.cards import CARDS, Card
from clbridge.native.frames import HostFrame
from clbridge.native.network import Network
from clbridge.native.steps import FramePort, Ref, Steps
from clbridge.pipeline.frame import Frame
from clbridge.pipeline.tasks.base import Raw, Task
from clbridge.pipeline.tile_grid import TileOptions
from clbridge.postprocess.stitch import place_of, plan_stitch
from clbridge.preprocess.spec import PreprocessSpec

_NOWHERE = 2**30


class Pictures(NamedTuple):
    """How frames reach the model's ``input``, and what becomes of its outputs."""

    input: str
    spec: PreprocessSpec
    source: FramePort
    task: Task

    @property
    def frame(self) -> Frame:
        return Frame(None, self.source.fmt, self.spec, self.spec.geometry(self.source.fmt))


def compile_to_c(
    target: str | os.PathLike[str],
    network: Network,
    pictures: Pictures | None,
    labels: Callable[[], Sequence[str]],
    *,
    stages: bool,
    force: bool,
) -> tuple[list[Path], dict[str, list[Steps]]]:
    """Return the files and each symbol's plans. The task may add to the ``labels`` as it plans."""
    files.check_replaceable(paths := files.paths_of(target), force=force)
    name = paths[0].stem
    if pictures:
        _fix_input(network, pictures)
    if not stages:
        every = (_whole(card, network, pictures) for card in CARDS)
        models = {name: [x for x in every if x.checks or not x.profile.matrix_unit]}
    elif pictures is None or pictures.task.tiling(pictures.spec) is not None or network.links:
        cause = "cannot have --state" if network.links else "cannot have --tile"
        raise ValueError(
            "--stages gives only the kernels between a frame and one run of a model, so it "
            f"{cause if pictures else 'needs --format'}. Your own code runs the model."
        )
    else:
        cards = [card for card in CARDS if not card.vendor_id]
        models = {f"{name}_pre": [_before(card, network, pictures) for card in cards]}
        if not isinstance(pictures.task, Raw):
            outputs = network.outputs()
            models[f"{name}_post"] = [_after(card, outputs, pictures) for card in cards]
    for first, *_ in models.values():
        names = [port.name for port in first.ports]
        for twice in (name for name in names if names.count(name) > 1):
            raise ValueError(f"Two slots would be called {twice!r}. Rename the model's tensor.")
    files.write(paths, models, labels())
    return paths, models


def _fix_input(network: Network, pictures: Pictures) -> None:
    spec, info = pictures.spec, network.inputs[pictures.input]
    if info.dtype != spec.dtype:
        raise ValueError(f"The pre-processing makes {spec.dtype}, but the model takes {info}.")
    declared = (info.shape or (None,))[0]
    tiled = pictures.task.tiling(spec) is not None
    batch = declared if tiled and isinstance(declared, int) else 1
    network.fix(info.name, tensor_shape(spec, batch, pictures.frame.geometry.tensor_size))


def _source(steps: Steps, pictures: Pictures) -> HostFrame:
    source = HostFrame(steps, pictures.source)
    if fields := free_size(pictures.spec):
        source.fix_size(f"With {fields}, the model's input follows the frame")
    return source


def _whole(card: Card, network: Network, pictures: Pictures | None) -> Steps:
    steps = Steps(card)
    source = pictures and _source(steps, pictures)
    inputs, outputs = network.prepare(steps)
    if not (pictures and source):
        network.run(steps)
    elif (tiling := pictures.task.tiling(pictures.spec)) is None:
        source.resize(pictures.spec, inputs.pop(pictures.input))
        network.run(steps)
    elif len(inputs) > 1 or len(outputs) > 1:
        raise ValueError("A tiled model must have one input and one output.")
    else:
        ((name, y),), x = outputs.items(), inputs.pop(pictures.input)
        outputs = {name: _in_tiles(steps, source, network, pictures.spec, x, y, tiling)}
    network.advance(steps, inputs, outputs)
    for name, x in inputs.items():
        steps.publish(name, "input", x)
    if pictures and source:
        outputs = pictures.task.record(steps, pictures.task.chosen(outputs), pictures.frame, source)
    for name, y in outputs.items():
        steps.publish(name, "output", y)
    return steps


def _before(card: Card, network: Network, pictures: Pictures) -> Steps:
    steps, info = Steps(card), network.inputs[pictures.input]
    x = steps.scratch(fixed(info.shape) or (), info.dtype)
    _source(steps, pictures).resize(pictures.spec, x)
    steps.publish(f"model/{info.name}", "output", x)
    return steps


def _after(card: Card, outputs: dict[str, TensorInfo], pictures: Pictures) -> Steps:
    steps, given = Steps(card), {}
    source = _source(steps, pictures)
    for name, info in pictures.task.chosen(outputs).items():
        if (shape := fixed(info.shape)) is None:
            raise ValueError(
                f"The output {name!r} is {info}, but the kernels after the model need a fixed "
                f"shape. If it always has the same one, pass it, as in --shape {name}=1x100x4."
            )
        given[name] = steps.scratch(shape, info.dtype)
        steps.publish(f"model/{name}", "input", given[name])
    for name, y in pictures.task.record(steps, given, pictures.frame, source).items():
        steps.publish(name, "output", y)
    return steps


def _in_tiles(
    steps: Steps,
    source: HostFrame,
    network: Network,
    spec: PreprocessSpec,
    x: Ref,
    y: Ref,
    options: dict[str, Any],
) -> Ref:
    """As a ``Tiler``, but the result is always NCHW."""
    if y.ndim not in (3, 4) or y.shape[0] != x.shape[0]:
        raise ValueError(f"The model must give a picture for each tile, but gives {list(y.shape)}.")
    grid = TileOptions(spec, **options).grid(y.shape, y.dtype)
    down, across = grid.over(source.upright_size[::-1])
    size = named("result_width", across.result_length), named("result_height", down.result_length)
    too_large = f"Its result would have over {MAX_SIDE:,} pixels a side. Cut it into parts."
    steps.limits += [(side > MAX_SIDE, too_large) for side in size]
    columns, batch = named("tiles_across", across.tiles), x.shape[0]
    count = named("tiles", columns * down.tiles)
    corners, places = (steps.scratch((batch, n), np.int32) for n in (2, 7))
    cut = source.tile_cutter(spec)
    with steps.loop("batch", ceil_div(count, batch)) as number:
        for item in range(batch):
            index = number * batch + item
            tile = named("tile", lesser(index, count - 1))
            column, row = named("column", tile % columns), named("row", tile // columns)
            corner = across.start(column) - across.border, down.start(row) - down.border
            steps.put(corners, 2 * item, corner)
            *place, above, below = place_of(0, (down.place(row), across.place(column)))
            # A tile that only fills the batch is stitched nowhere.
            steps.put(places, 7 * item, (*place, where(index < count, above, _NOWHERE), below))
        cut(x, corners)
        network.run(steps)
        operands = {"tiles": y, "places": places}
        stitching = grid.channels, "first", 1, size[::-1], grid.reach, False
        return steps.call(plan_stitch, operands, *stitching)["out"]
