"""Reading and writing frames whose size, pitch, matrix and range are known only to a C host."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clbridge.formulas import is_among, named, variable, where
from clbridge.frames.format import FrameFormat, chroma_site, pixels_of, upright_size
from clbridge.frames.geometry import ORIENTATIONS
from clbridge.frames.tensor_format import TensorFormat, free_size, tensor_shape, uncropped_size
from clbridge.integers import ceil_div, round_up
from clbridge.native.steps import FramePort, Ref, Steps
from clbridge.plans.commands import Constant
from clbridge.postprocess import levels
from clbridge.postprocess.frame_plan import HEADER_WORDS, FramePlan, frame_plan
from clbridge.postprocess.to_frame import launch_frame, subsample, unsampled_format
from clbridge.preprocess.crops import PLACEMENT_WORDS, crop_macros, crop_table
from clbridge.preprocess.resize import macros_for
from clbridge.preprocess.sources import buffer_arguments
from clbridge.preprocess.tiles import launch_tiles, tile_table

#: In the order of clbridge.h, as are the numbers that a frame gives.
MATRICES, RANGES = ("bt601", "bt709", "bt2020"), ("limited", "full")
_FIELDS = "width", "height", "colours", "x", "y", "roi_width", "roi_height", "orientation"
_BYTE, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_WAY_BACK_WORDS = 9  # A placement of boxes.cl.
_BACKWARDS_WORD = 25  # In the tile_plan of tiles.cl.
_X_AXIS_WORD = 8  # In the plan of to_frame.cl.


def numbers_of(port: FramePort) -> list[str]:
    planes = range(pixels_of(port.fmt).planes)
    fields = (*_FIELDS, *(f"{what}{plane}" for plane in planes for what in ("offset", "pitch")))
    return [f"{port.name}_{field}" for field in fields]


def slots_of(port: FramePort) -> list[str]:
    return [f"plane {plane} of {port.name}" for plane in range(pixels_of(port.fmt).planes)]


class HostFrame:
    """A frame that the host binds, as formulas."""

    def __init__(self, steps: Steps, port: FramePort) -> None:
        self._steps, self.port = steps, port
        steps.ports.append(port)
        self._fmt = dataclasses.replace(port.fmt, pitch=None, offsets=None, bottom_up=False)
        numbers = list(map(variable, numbers_of(port)))
        self._width, self._height, self._colours, *roi, orientation = numbers[: len(_FIELDS)]
        self._roi: Any = tuple(roi)
        self._turn = tuple(
            named(name, is_among(orientation, [n for n, row in ORIENTATIONS.items() if row[i]]))
            for i, name in enumerate(("transposed", "mirrored", "flipped"))
        )
        self.upright_size = (
            named("upright_width", where(self._turn[0], roi[3], roi[2])),
            named("upright_height", where(self._turn[0], roi[2], roi[3])),
        )
        places = numbers[len(_FIELDS) :]
        self._planes: list[Any] = [
            Ref.at(slot, offset, (1, 1), (pitch, 1), _BYTE)
            for slot, offset, pitch in zip(slots_of(port), places[::2], places[1::2], strict=True)
        ]
        self._places: tuple[Ref, Ref] | None = None

    def fix_size(self, reason: str) -> None:
        """Accept only frames of the compiled size."""
        if "size" not in self.port.stated:
            raise ValueError(f"{reason}, so the code serves one size. Pass --frame-size WxH.")
        size = upright_size(self._fmt)
        message = (
            f"{reason}, so this code takes only frames whose upright roi is {size[0]}x{size[1]}. "
            "Compile it with another --frame-size."
        )
        for given, wanted in zip(self.upright_size, size, strict=True):
            self._steps.limits.append((given - wanted, message))

    def _by_colours(self, table: Callable[[FrameFormat], Constant], fmt: FrameFormat) -> Any:
        """Stack the start of a table for each matrix and range, and return the frame's."""
        every: list[dict[str, Any]] = [{"matrix": m, "range": r} for m in MATRICES for r in RANGES]
        formats = [dataclasses.replace(fmt, **x) for x in every] if fmt.matrix else [fmt]
        stack = Constant(np.array([table(x).array[:HEADER_WORDS] for x in formats]))
        start = self._colours * 4 * HEADER_WORDS if fmt.matrix else 0
        return Ref.at(stack, start, (HEADER_WORDS,), (4,), _INT32)

    def _place(self, spec: TensorFormat, size: Sequence[int] | None) -> tuple[Any, dict[str, Any]]:
        """Return the program that reads the frame, and the tables that its first kernel makes."""
        steps, cover = self._steps, size or uncropped_size(spec)
        if free_size(spec):
            geometry = spec.geometry(self._fmt)
            size, cover = geometry.tensor_size, geometry.content[2:]
            unfree = dict.fromkeys(("pad_multiple", "shortest_edge", "longest_edge"))
            spec = dataclasses.replace(spec, fit="stretch", **unfree)  # type: ignore[arg-type]
        size = size or (spec.width, spec.height)
        macros = crop_macros(self._fmt, spec, (), cpu=False)
        # The code may run on a CPU, whose compiler needs that macro.
        program = steps.program("native/frame.cl", macros | {"ON_CPU": True})
        tables: dict[str, Any] = {
            "table": steps.scratch((HEADER_WORDS,), _INT32),
            "placements": steps.scratch((PLACEMENT_WORDS,), _INT32),
            "lines": steps.scratch((size[0] + size[1], 2), _INT32),
        }
        pixels, shares = (steps.scratch((_WAY_BACK_WORDS,), np.float32) for _ in range(2))
        self._places = self._places or (pixels, shares)
        steps.launch(
            program["place_frame"],
            (steps.profile.group_limit,),
            (steps.profile.group_limit,),
            given=self._by_colours(lambda fmt: crop_table(spec, fmt), self._fmt),
            frame_width=self._width,
            roi=self._roi,
            turn=self._turn,
            sizes=(*size, *cover),
            from_pixels=pixels,
            from_shares=shares,
            **tables,
        )
        return program, tables

    def places(self, spec: TensorFormat) -> tuple[Ref, Ref]:
        """What suppression needs to map boxes back to the frame."""
        if self._places is None:
            self._place(spec, None)
        assert self._places
        return self._places

    def resize(self, spec: TensorFormat, out: Ref) -> None:
        """Pre-process the frame. If ``out`` has another size than the spec, it is stretched."""
        size = out.shape[:1:-1] if spec.layout == "nchw" else out.shape[2:0:-1]
        as_stated = free_size(spec) or size == (spec.width, spec.height)
        program, tables = self._place(spec, None if as_stated else size)
        frame = buffer_arguments(self._fmt, self._planes, self._height)
        group = (*self._steps.profile.pixel_group, 1)
        self._steps.launch(program["crops"], (*size, 1), group, out=out, **tables, **frame)

    def enlarged(self, spec: TensorFormat, size: Sequence[int]) -> Ref:
        out = self._steps.scratch(tensor_shape(spec, 1, (size[0], size[1])), spec.dtype)
        self.resize(spec, out)
        return out

    def tile_cutter(self, spec: TensorFormat) -> Callable[[Ref, Ref], None]:
        """Return a function that fills a batch of tiles from their corners."""
        steps, table = self._steps, self._steps.scratch((HEADER_WORDS,), _INT32)
        given = self._by_colours(lambda fmt: tile_table(spec, fmt), self._fmt)
        steps.upload(table, given.slot, given.offset, 4 * HEADER_WORDS)
        steps.put(table, 0, (self._width, spec.width, spec.height, self._turn[0], *self._roi))
        steps.put(table, _BACKWARDS_WORD, self._turn[1:])
        macros = macros_for(self._fmt, spec, ()) | {"LANES": 1}
        frame = buffer_arguments(self._fmt, self._planes, self._height)

        def cut(tiles: Ref, corners: Ref) -> None:
            operands = {"tiles": tiles, "corners": corners}
            steps.call(launch_tiles, operands, spec, macros, table, frame)

        return cut

    def read_alpha(self) -> Ref:
        dtype = np.dtype(pixels_of(self._fmt).sample)
        arguments = self._planes[0], dtype, self._roi, self._turn
        return self._steps.call(levels.plan_alpha, {}, *arguments)["out"]

    def write_alpha(self, alpha: Ref, shown: levels.Edges) -> None:
        arguments = self._planes[0], self._fmt, self._steps.result_size, shown
        self._steps.call(levels.plan_write_alpha, {"alpha": alpha}, *arguments)

    def write(self, x: Ref, spec: TensorFormat, size: Sequence[int]) -> None:
        """As ``to_frame``. If ``size`` has formulas, it is that of ``x``."""
        steps, fmt, (width, height) = self._steps, self._fmt, size
        steps.result_size = width, height
        launch_frame(steps, self._plan(x, spec, fmt), x, 0, self._planes)
        if chroma_site(fmt):
            full = steps.scratch((3, height, width), np.uint16)
            planes = [full.item(index) for index in range(3)]
            launch_frame(steps, self._plan(x, spec, unsampled_format(fmt)), x, 0, planes)
            subsample(steps, fmt, full, self._planes, (0, 0, width, height), self._colours % 2)

    def _plan(self, x: Ref, spec: TensorFormat, fmt: FrameFormat) -> FramePlan:
        steps, (width, height) = self._steps, self._steps.result_size
        is_free = not isinstance(width, int)
        # So small a picture gets the kernel that serves every size.
        shape = (x.shape[1], fmt.height, fmt.width) if is_free else x.shape[1:]
        strides = (0, 0, 0) if is_free else x.strides[1:]

        def plan_for(fmt: FrameFormat) -> FramePlan:
            return frame_plan(spec, fmt, False, shape, strides, x.dtype)

        plan, pixels = plan_for(fmt), pixels_of(fmt)
        header = self._by_colours(lambda fmt: plan_for(fmt).table, fmt)
        if not is_free:
            table = steps.scratch(plan.table.array.shape, _INT32)
            steps.upload(table, plan.table, 0, table.layout.nbytes)
            steps.upload(table, header.slot, header.offset, 4 * HEADER_WORDS)
            return dataclasses.replace(plan, table=table)  # type: ignore[arg-type]

        first, last = pixels.components[0], pixels.components[-1]
        across, down = 1 << last.sub_x, 1 << last.sub_y
        right = round_up(width, across) if first.plane == last.plane else width
        columns, rows = round_up(width, 16 * across), round_up(height, down)
        table = steps.scratch((HEADER_WORDS + columns + rows,), _INT32)
        steps.upload(table, header.slot, header.offset, 4 * HEADER_WORDS)
        steps.put(table, 0, (0, 0, right, height, width, 0, columns))
        # With one tap, the weights count for nothing, and may lie anywhere in the table.
        starts = HEADER_WORDS, HEADER_WORDS + columns
        axes = 1, columns, starts[0], starts[0], 1, rows, starts[1], starts[1]
        steps.put(table, _X_AXIS_WORD, axes)
        for start, length, side in zip(starts, (columns, rows), (width, height), strict=True):
            out, group = table.view((), (), 4 * start), (steps.profile.group,)
            steps.launch(
                steps.helper("count_up"), (length,), group, out=out, count=length, last=side - 1
            )
        runs = ceil_div(right, plan.macros["RUN"]), rows // down
        return dataclasses.replace(plan, table=table, runs=runs)  # type: ignore[arg-type]
