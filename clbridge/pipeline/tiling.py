"""``Tiler``: a model over a frame or a tensor of any size, one batch of tiles at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyopencl as cl

from clbridge.errors import BridgeError, integer
from clbridge.frames.format import FrameFormat, upright_size
from clbridge.frames.tensor_format import free_size, tensor_shape
from clbridge.model.signature import TensorInfo, admits, fixed
from clbridge.opencl import executor, queues
from clbridge.opencl.operations import execute
from clbridge.opencl.tensor import Tensor, empty, tensor_layout
from clbridge.opencl.wrapping import Source, as_tensor, from_dlpack, svm_behind
from clbridge.pipeline.tile_grid import CHANNELS_LAST, TileGrid, TileOptions
from clbridge.plans.layout import Shape
from clbridge.plans.planes import by_part
from clbridge.postprocess.stitch import place_of, plan_stitch
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.preprocess.tiles import plan_tensor_tiles, plan_tiles
from clbridge.session import Session, queue_of, raise_faults

#: If the model's batch size is free, a batch has about this many pixels, and at most this many
#: tiles.
_BATCH_PIXELS, _MAX_BATCH = 512 * 512, 16
#: The kernels count to twice an axis's length in 32 bits.
_MAX_LENGTH = 2**30 - 1
_INT32 = np.dtype(np.int32)


class _Batch(NamedTuple):
    """What a trial run has shown about the tiles of one shape."""

    input_shape: Shape
    output_shape: Shape
    grid: TileGrid
    #: Working memory that no call is using. It is kept because new memory costs page faults on a
    #: CPU.
    idle: list[tuple[Tensor, ...]]


class _Input(NamedTuple):
    """A frame or a tensor, as the loop over its tiles sees it."""

    batch: _Batch
    items: int
    lengths: Sequence[int]
    operands: dict[str, Any]
    #: The function that plans the cutting of a batch, followed by its options.
    cutting: tuple[Any, ...]


class Tiler:
    """Runs a model over a frame or a tensor of any size in tiles, and stitches the results.

    Pass ``spec`` for frames, or ``tile`` for tensors such as volumes. All the work is on the
    device, and needs memory for only one batch of tiles. The tiler runs the model once on blank
    tiles, to learn the shape of its output. Several threads may share one tiler.

    For tensors, each of ``overlap``, ``scale`` and ``border`` is one number, or one per axis.

    Args:
        session: A model with one input and one output, which are both batches of tiles.
        spec: For frames, the size of a tile, and how pixels become the model's values. Tiles are
            never resized, so the spec must not letterbox, crop or set an edge length.
        tile: For tensors of shape ``[N, C, *axes]``, a tile's length along each of the one to three
            axes, in array order. If the model's size is fixed, you may leave it out.
        overlap: How many pixels of context a tile has on each side, including ``border``. The
            default is 16 for frames. For tensors it is a quarter of the tile's side, up to 16.
        scale: The factor by which the model enlarges a tile. By default, it is worked out from the
            size of the output, and must be a whole number or one over a whole number. Pass any
            other factor, such as 1.5.
        border: How many input pixels the model itself trims from each side of a tile.
        blend: How tiles are joined. ``"crop"`` takes each pixel from one tile. If ``overlap`` is at
            least the radius of the model's receptive field, the result then equals one run on the
            whole input. For a model with a stride, the input, the tile and ``overlap`` must also be
            multiples of the stride. ``"feather"`` fades each tile into the next, which hides the
            seams of a model with a larger receptive field.

    Raises:
        ValueError: The spec or the tile does not fit the model, or the size of the output does not
            match ``scale`` and ``border``.

    Example:
        >>> upscaler = cb.Session(queue, "upscaler.onnx")
        >>> tiler = cb.Tiler(upscaler, cb.PreprocessSpec(256, 256), overlap=8, border=7)
        >>> for_tensors = cb.Tiler(upscaler, tile=(256, 256), overlap=8, border=7)
    """

    def __init__(
        self,
        session: Session,
        spec: PreprocessSpec | None = None,
        *,
        tile: int | Sequence[int] | None = None,
        overlap: int | Sequence[int] | None = None,
        scale: float | Sequence[float] | None = None,
        border: int | Sequence[int] = 0,
        blend: Literal["crop", "feather"] = "crop",
    ) -> None:
        self._input = info = _sole_input(session)
        self._session, self._spec, self._queue = session, spec, queue_of(session)
        options = session.provider_options if session.provider == "opencl" else {}
        self._cpu = queues.info_of(self._queue).cpu_shaped(options.get("kernels", "auto"))  # type: ignore[arg-type]
        if spec is not None and tile is not None:
            raise TypeError("Pass spec for frames or tile for tensors, but not both.")
        size = _checked_tile(info, tile) if spec is None else _checked_spec(info, spec)
        self._options = TileOptions(size, overlap=overlap, scale=scale, border=border, blend=blend)

        declared, channels = (info.shape or (None, None))[:2]
        self._fixed_batch = isinstance(declared, int)
        fitting = min(max(_BATCH_PIXELS // math.prod(self._options.tile), 1), _MAX_BATCH)
        self._batch_size = n = declared if isinstance(declared, int) else fitting
        #: It is None until a call, if only a tensor can tell the number of channels.
        self._batch: _Batch | None = None
        if spec is not None:
            self._prepare(tensor_shape(spec, n, (spec.width, spec.height)))
        elif isinstance(channels, int):
            self._prepare((n, channels, *self._options.tile))

    def __call__(
        self,
        source: Any,
        fmt: FrameFormat | None = None,
        *,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Run the model over one frame, or over a tensor.

        The call blocks on ONNX Runtime's providers. On ``"opencl"``, it returns once the kernels
        are enqueued, unless they can report an error, such as a bad index or an overflow in half
        precision. Do not modify the source until the result's events are complete.

        Args:
            source: A frame is a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
                A tensor has the shape ``[N, C, *axes]`` and any strides. It may also be a pyopencl
                array or any array with ``__dlpack__``. Its values are cast to the model's dtype,
                and are not scaled.
            fmt: The frame's format. Leave it out for a tensor.
            out: A contiguous tensor or a buffer for the result. It must not overlap the source.
            wait_for: Events to wait for first.

        Returns:
            A tensor with the dtype and the channels of the model's output, whose axes are ``scale``
            times the source's. For a frame, it is ``[1, C, height * scale, width * scale]``, or has
            the channels last if that is the spec's layout. The height and width are those of the
            frame's ``roi``, turned upright. Without ``out``, it is in new memory, which the caller
            owns.

        Example:
            >>> y = tiler(buffer, cb.FrameFormat("bgr", 1920, 1080))  # [1, 3, 2160, 3840]
        """
        try:
            given = self._tensor(source, fmt) if self._spec is None else self._frame(source, fmt)
            if out is not None and not isinstance(out, Source) and hasattr(out, "__dlpack__"):
                out = as_tensor(self._queue, out, "out")
            return self._run(given, out, wait_for)
        except BridgeError:
            with contextlib.suppress(BridgeError, cl.Error):  # Its other batches may fail too.
                raise_faults(self._session)
            raise
        except cl.Error as error:
            raise queues.driver_error("running the tiles", error) from error

    def _frame(self, source: Any, fmt: FrameFormat | None) -> _Input:
        if not isinstance(fmt, FrameFormat):
            raise TypeError(
                f"fmt must be a FrameFormat, got {type(fmt).__name__}. To tile tensors, give the "
                "tiler tile= in place of a spec."
            )
        assert self._batch
        cutting = plan_tiles, self._spec, self._cpu, fmt
        return _Input(self._batch, 1, upright_size(fmt)[::-1], by_part("source", source), cutting)

    def _tensor(self, source: Any, fmt: FrameFormat | None) -> _Input:
        if fmt is not None:
            raise TypeError(
                "This tiler takes tensors, so leave fmt out. To tile frames, give the tiler a "
                "PreprocessSpec in place of tile=."
            )
        foreign = hasattr(source, "__dlpack__") and svm_behind(source) is None
        x = (
            from_dlpack(self._queue, source)
            if foreign
            else as_tensor(self._queue, source, "source")
        )
        tile, info = self._options.tile, self._input
        if x.ndim != len(tile) + 2:
            axes = ", ".join(("D", "H", "W")[-len(tile) :])
            raise ValueError(
                f"source must have shape [N, C, {axes}], got {list(x.shape)}. Add a batch or a "
                "channel axis with None, as in clbridge.from_dlpack(queue, x)[None, None]. Give a "
                "plain buffer a shape with clbridge.wrap."
            )
        if not x.size:
            raise ValueError(f"source has shape {list(x.shape)}, so there is nothing to tile")
        shape = self._batch_size, x.shape[1], *tile
        if not admits(info.shape, shape):
            raise ValueError(
                f"source {list(x.shape)} has {x.shape[1]} channels, but the model takes {info}. "
                "The channels are the second axis, so transpose the tensor if they come last."
            )
        cutting = plan_tensor_tiles, tile, info.dtype, self._cpu
        return _Input(self._prepare(shape), x.shape[0], x.shape[2:], {"source": x}, cutting)

    def _prepare(self, shape: Shape) -> _Batch:
        batch = self._batch
        if batch is None or batch.input_shape != shape:
            y = _trial_run(self._session, shape)
            batch = self._batch = _Batch(shape, y.shape, self._options.grid(y.shape, y.dtype), [])
        return batch

    def _new_memory(self, batch: _Batch) -> tuple[Tensor, ...]:
        """Allocate one batch: the tiles, their results, and their positions before and after."""
        session, columns = self._session, (2 if self._spec else 4, 1 + 3 * len(batch.grid.axes))
        x = session.empty(self._input.name, batch.input_shape)
        y = session.empty(session.outputs[0].name, batch.output_shape)
        return x, y, *(empty(self._queue, (self._batch_size, n), _INT32) for n in columns)

    def _corner(self, item: int, start: Shape) -> list[int]:
        """A row of "corners". A frame's has x and y, and a tensor's has x, y, z and the item."""
        return [*start[::-1]] if self._spec else [*(*start[::-1], 0, 0)[:3], item]

    def _run(self, given: _Input, out: Any, wait_for: queues.WaitFor) -> Tensor:
        queue, most, grid = self._queue, self._batch_size, given.batch.grid
        axes = grid.over(given.lengths)
        size = tuple(axis.result_length for axis in axes)
        if max(*given.lengths, *size) > _MAX_LENGTH:
            raise ValueError(
                f"An axis of the source or of the result has over {_MAX_LENGTH:,} values. Cut the "
                "source into parts."
            )
        stitching = grid.channels, self._options.channels, given.items, size, grid.reach, self._cpu
        try:
            memory = given.batch.idle.pop()
        except IndexError:
            memory = self._new_memory(given.batch)
        x, y, corners, places = memory

        # Each tile has its item, where it starts along each axis, and its place along each.
        starts = [[axis.start(i) - axis.border for i in range(axis.tiles)] for axis in axes]
        spans = [[axis.place(i) for i in range(axis.tiles)] for axis in axes]
        tiles = (
            (item, *tile)
            for item in range(given.items)
            for tile in zip(itertools.product(*starts), itertools.product(*spans), strict=True)
        )
        while batch := list(itertools.islice(tiles, most)):
            # If the model's batch size is fixed, the last tile is repeated to fill the batch.
            used, n = len(batch), most if self._fixed_batch else len(batch)
            rows = [self._corner(item, start) for item, start, _ in batch + batch[-1:] * (n - used)]
            corners[:n].set(np.array(rows, _INT32), async_=True)
            operands = given.operands | {"corners": corners[:n], "tiles": x[:n], "out": out}
            execute("cut tiles", queue, operands, wait_for, *given.cutting)

            # DirectML cannot write in place to a part of a shared buffer.
            part = None if n < most and tensor_layout(y).storage.shared else y[:n]
            (results,) = self._session.run(x[:n], out=part, is_blocking=False).values()

            rows = [place_of(item, place) for item, _, place in batch]
            places[:used].set(np.array(rows, _INT32), async_=True)
            operands = {
                "tiles": y if part is not None else results,
                "places": places[:used],
                "out": out,
            }
            out = execute("stitch tiles", queue, operands, None, plan_stitch, *stitching)["out"]
        # On Intel's CPU runtime, a thread that waits for a marker lends its core to the kernels.
        executor.record(queues.enqueue_marker(queue, None), list(out.events), [out])
        queue.flush()
        given.batch.idle.append(memory)
        raise_faults(self._session)
        return out  # type: ignore[no-any-return]


def result_size(tiler: Tiler, fmt: FrameFormat) -> list[int]:
    """The width and the height of a frame's result."""
    assert tiler._batch
    return [axis.result_length for axis in tiler._batch.grid.over(upright_size(fmt)[::-1])][::-1]


def _trial_run(session: Session, shape: Shape) -> Tensor:
    """Run a batch of blank tiles, since few models with a free size declare the output's shape."""
    raise_faults(session)
    x = session.empty(session.inputs[0].name, shape)
    x.set(np.zeros(shape, x.dtype), async_=True)
    try:
        (y,) = session.run(x, is_blocking=False).values()
    except (BridgeError, ValueError) as error:
        if fixed((session.inputs[0].shape or (None, None))[1:]):
            raise
        raise type(error)(
            f"{error} If the model downsamples, a tile's sides must be multiples of its stride."
        ) from error
    with contextlib.suppress(BridgeError):  # Blank tiles need not be a valid input.
        raise_faults(session)
    if x.ndim - y.ndim not in (0, 1) or not y.size or len(y) != len(x):
        cure = (
            " If the model does not really accept any batch size, set the size with the session's "
            "dims."
        )
        raise ValueError(
            f"The model must give a {('signal', 'picture', 'volume')[x.ndim - 3]} for each tile, "
            f"but an input of shape {list(shape)} gives an output of shape {list(y.shape)}."
            f"{cure if len(x) > 1 else ''}"
        )
    return y


def _sole_input(session: Session) -> TensorInfo:
    if not isinstance(session, Session):
        raise TypeError(f"session must be a Session, got {type(session).__name__}")
    if len(session.inputs) != 1 or len(session.outputs) != 1:
        raise ValueError(
            f"A tiled model must have one input and one output, but this is {session!r}. Remove "
            "the other outputs with onnx.utils.extract_model."
        )
    return session.inputs[0]


def _checked_spec(info: TensorInfo, spec: PreprocessSpec) -> PreprocessSpec:
    if not isinstance(spec, PreprocessSpec):
        raise TypeError(
            f"spec must be a PreprocessSpec, got {type(spec).__name__}. To tile tensors, pass "
            "tile= by name."
        )
    if spec.fit != "stretch" or spec.crop_fraction != 1 or free_size(spec):
        raise ValueError(
            "Tiles are never resized, so leave fit, crop_fraction, shortest_edge and longest_edge "
            "out of the spec. To process only a part of the frame, give its format a roi."
        )
    batch = (info.shape or (1,))[0]
    shape = tensor_shape(spec, batch if isinstance(batch, int) else 1, (spec.width, spec.height))
    if info.dtype != spec.dtype or not admits(info.shape, shape):
        raise ValueError(
            f"The spec makes tiles of {spec.dtype}{list(shape)}, but the model takes {info}. Use "
            "PreprocessSpec.from_model(session) to get the model's size, layout and dtype."
        )
    return spec


def _checked_tile(info: TensorInfo, tile: Any) -> Shape:
    declared = info.shape[2:] if info.shape else None
    if declared is not None and not 1 <= len(declared) <= 3:
        raise ValueError(
            f"A tiled model must take [N, C, *axes] with one to three axes, but this takes {info}."
        )
    if tile is None and (tile := fixed(declared)) is None:
        raise TypeError(
            f"The model takes {info}, which does not fix the size of a tile. Pass tile= for "
            "tensors, or a PreprocessSpec for frames."
        )
    sides = tile if np.iterable(tile) else [tile] * len(declared or [None])
    sides = tuple(integer("tile", side, 1) for side in sides)
    if not 1 <= len(sides) <= 3 or not admits(declared, sides):
        raise ValueError(
            f"tile={sides} does not fit the model, which takes {info}. Pass a length for each of "
            "the one to three axes after the batch and the channels, in that order. "
            f"{CHANNELS_LAST}"
        )
    return sides
