"""Planning the launches that put a batch of tiles' results into the whole frame's."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from clbridge.plans.layout import check_kernel_access
from clbridge.plans.recorder import Recorder
from clbridge.plans.strided import plan_copy

#: The types that can be blended, in the order of BLEND in stitch.cl.
BLENDABLE = tuple(map(np.dtype, ("float32", "float16", "uint8")))


#: The axes of a model's output.
Order: TypeAlias = Literal["nchw", "nhwc", "nhw"]


def plan_stitch(
    recorder: Recorder, order: Order, layout: str, size: tuple[int, int], reach: int, cpu: bool
) -> None:
    """Copy one of the "tiles" to "out" per row of "places". ``layout`` is that of "out"."""
    tiles, places = recorder.input("tiles"), recorder.input("places")
    lengths = {"c": 1} | dict(zip(order, tiles.shape, strict=True))
    width, height, channels = lengths["w"], lengths["h"], lengths["c"]
    if order != layout and channels > 1:
        given = tiles.transpose(*map(order.index, layout))
        tiles = recorder.scratch(given.shape, given.dtype)
        plan_copy(recorder, tiles, given)
    planes, depth = (channels, 1) if layout == "nchw" else (1, channels)
    shape = tuple((lengths | {"n": 1, "w": size[0], "h": size[1]})[axis] for axis in layout)
    out = recorder.result("out", shape, tiles.dtype)
    blend = BLENDABLE.index(tiles.dtype) + 1 if reach else 0
    if blend:
        check_kernel_access("out", out.layout, write=False)
    macros = {"LANES": 1, "CPU": cpu, "BYTES": tiles.dtype.itemsize, "BLEND": blend}
    kernel = recorder.program("postprocess/stitch.cl", macros)["stitch"]
    across, group = (1, (1, 1, 1)) if cpu else (width * depth, (*recorder.profile.pixel_group, 1))
    for n in range(places.shape[0]):
        recorder.launch(
            kernel,
            (across, height, planes),
            group,
            tile=tiles.item(n),
            tile_size=(width, height),
            out=out,
            size=size,
            depth=depth,
            places=places.item(n),
            reach=reach,
        )
