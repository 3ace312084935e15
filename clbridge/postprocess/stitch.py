"""Planning the launches that put a batch of tiles' results into the whole frame's or tensor's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from clbridge.plans.layout import Shape, check_kernel_access
from clbridge.plans.recorder import Recorder
from clbridge.plans.strided import plan_copy, row_grid

#: The types that can be blended, in the order of BLEND in stitch.cl.
BLENDABLE = tuple(map(np.dtype, ("float32", "float16", "uint8")))

#: Where a batch has its channels: before the tiled axes, after them, or nowhere.
Channels: TypeAlias = Literal["first", "last", "none"]


def place_of(item: int, spans: Sequence[Sequence[int]]) -> list[int]:
    """A row of "places", from the tile's ``TileAxis.place`` along each axis."""
    return [item, *itertools.chain(*reversed(spans))]


def plan_stitch(
    recorder: Recorder,
    given: Channels,
    wanted: Channels,
    items: int,
    size: Shape,
    reach: Shape,
    cpu: bool,
) -> None:
    """Copy one of the "tiles" to "out" per row of "places". The axes are in array order."""
    tiles, places, rank = recorder.input("tiles"), recorder.input("places"), len(size)
    tile = tiles.shape[2:] if given == "first" else tiles.shape[1 : 1 + rank]
    channels = {"first": tiles.shape[1], "last": tiles.shape[-1], "none": 1}[given]
    if given != wanted and channels > 1:
        moved = (rank + 1, *range(1, rank + 1)) if given == "last" else (*range(2, rank + 2), 1)
        turned = tiles.transpose(0, *moved)
        tiles = recorder.scratch(turned.shape, turned.dtype)
        plan_copy(recorder, tiles, turned)
    planes, depth = (channels, 1) if wanted == "first" else (1, channels)
    shape = (items, channels, *size) if wanted == "first" else (items, *size, channels)
    out = recorder.result("out", shape, tiles.dtype)
    blend = BLENDABLE.index(tiles.dtype) + 1 if any(reach) else 0
    if blend:
        check_kernel_access("out", out.layout, write=False)
    macros = {"LANES": 1, "CPU": cpu, "AXES": rank, "BYTES": tiles.dtype.itemsize, "BLEND": blend}
    kernel = recorder.program("postprocess/stitch.cl", macros)["stitch"]
    width, height, slices = (*tile[::-1], 1, 1)[:3]
    for n in range(places.shape[0]):
        recorder.launch(
            kernel,
            *row_grid(recorder.profile, cpu, width * depth, height, slices * planes),
            tile=tiles.item(n),
            tile_size=(width, height, slices, planes),
            out=out,
            size=(*size[::-1], 1, 1, 1)[:4],
            depth=depth,
            places=places.item(n),
            reach=reach[::-1],
        )
