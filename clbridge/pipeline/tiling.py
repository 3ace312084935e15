"""``Tiler``: a model over a frame of any size, one batch of tiles at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pyopencl as cl

from clbridge.errors import BridgeError, choice, integer
from clbridge.frames.format import FrameFormat, upright_size
from clbridge.frames.records import finite
from clbridge.frames.tensor_format import free_size, tensor_shape
from clbridge.frames.tiles import TileAxis, trimmings
from clbridge.model.signature import admits
from clbridge.opencl import executor, queues
from clbridge.opencl.operations import execute
from clbridge.opencl.tensor import Tensor, empty, tensor_layout
from clbridge.opencl.wrapping import Source
from clbridge.plans.layout import Shape
from clbridge.plans.planes import by_part
from clbridge.postprocess.stitch import BLENDABLE, Order, plan_stitch
from clbridge.preprocess.preprocessor import FrameSource
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.preprocess.tiles import plan_tiles
from clbridge.session import Session, queue_of, raise_faults

#: If the model's batch size is free, a batch has about this many pixels, and at most this many
#: tiles.
_BATCH_PIXELS, _MAX_BATCH = 512 * 512, 16
_MAX_DENOMINATOR = 256
_INT32 = np.dtype(np.int32)


class Tiler:
    """Runs a model over a frame of any size in tiles, and stitches the results on the device.

    The constructor runs the model once on blank tiles, to learn the shape of its output. Several
    threads may share one tiler.

    Args:
        session: A model with one input and one output, which are both batches of images.
        spec: The size of a tile, and how pixels become the model's values. Tiles are never resized,
            so the spec must not letterbox, crop or set an edge length.
        overlap: How many pixels of context a tile has on each side, including ``border``.
        scale: The factor by which the model enlarges a tile. By default, it is worked out from the
            size of the output, and must be a whole number or one over a whole number. Pass any
            other factor, such as 1.5.
        border: How many input pixels the model itself trims from each side of a tile.
        blend: How tiles are joined. ``"crop"`` takes each pixel from one tile. If ``overlap`` is at
            least the radius of the model's receptive field, the result then equals one run on the
            whole frame. For a model with a stride, the frame, the tile and ``overlap`` must also be
            multiples of the stride. ``"feather"`` fades each tile into the next, which hides the
            seams of a model with a larger receptive field.

    Raises:
        ValueError: The spec does not fit the model, or the size of the output does not match
            ``scale`` and ``border``.

    Example:
        >>> upscaler = cb.Session(queue, "upscaler.onnx")
        >>> tiler = cb.Tiler(upscaler, cb.PreprocessSpec(256, 256), overlap=8, border=7)
    """

    def __init__(
        self,
        session: Session,
        spec: PreprocessSpec,
        *,
        overlap: int = 16,
        scale: float | None = None,
        border: int = 0,
        blend: Literal["crop", "feather"] = "crop",
    ) -> None:
        _check_model(session, spec)
        self._session, self._spec, self._queue = session, spec, queue_of(session)
        options = session.provider_options if session.provider == "opencl" else {}
        self._cpu = queues.info_of(self._queue).cpu_shaped(options.get("kernels", "auto"))  # type: ignore[arg-type]

        declared = (session.inputs[0].shape or (None,))[0]
        self._fixed_batch = isinstance(declared, int)
        fitting = min(max(_BATCH_PIXELS // (spec.width * spec.height), 1), _MAX_BATCH)
        self._batch = declared if isinstance(declared, int) else fitting
        #: Working memory that no call is using. It is kept because new memory costs page faults on
        #: a CPU.
        self._idle: list[tuple[Tensor, ...]] = []
        output = functools.cache(lambda: _trial_run(session, spec, self._batch))
        self._order, self._axes, self._reach = tiling_of(
            spec, output, overlap=overlap, scale=scale, border=border, blend=blend
        )
        self._output_shape = output().shape

    def __call__(
        self,
        source: FrameSource,
        fmt: FrameFormat,
        *,
        out: Source | None = None,
        wait_for: queues.WaitFor = None,
    ) -> Tensor:
        """Run the model over one frame.

        The call blocks on ONNX Runtime's providers. On ``"opencl"``, it returns once the kernels
        are enqueued, unless they can report an error, such as a bad index or an overflow in half
        precision. Do not modify the source until the result's events are complete.

        Args:
            source: The frame: a buffer, a tensor or a ``cl.Image``, or a tuple with one per plane.
            fmt: The frame's format.
            out: A contiguous tensor or a buffer for the result. It must not overlap the source.
            wait_for: Events to wait for first.

        Returns:
            A tensor of the model's dtype and of shape ``[1, C, height * scale, width * scale]``, or
            with the channels last if that is the spec's layout. The height and width are those of
            the frame's ``roi``, turned upright. Without ``out``, it is in new memory, which the
            caller owns.

        Example:
            >>> y = tiler(buffer, cb.FrameFormat("bgr", 1920, 1080))  # [1, 3, 2160, 3840]
        """
        if not isinstance(fmt, FrameFormat):
            raise TypeError(f"fmt must be a FrameFormat, got {type(fmt).__name__}")
        try:
            return self._run(by_part("source", source), fmt, out, wait_for)
        except BridgeError:
            with contextlib.suppress(BridgeError, cl.Error):  # Its other batches may fail too.
                raise_faults(self._session)
            raise
        except cl.Error as error:
            raise queues.driver_error("running the tiles", error) from error

    def _new_memory(self) -> tuple[Tensor, ...]:
        """Allocate one batch: the tiles, their results, and their positions before and after."""
        spec, session = self._spec, self._session
        shape = tensor_shape(spec, self._batch, (spec.width, spec.height))
        x = session.empty(session.inputs[0].name, shape)
        y = session.empty(session.outputs[0].name, self._output_shape)
        return x, y, *(empty(self._queue, (self._batch, n), _INT32) for n in (2, 6))

    def _run(
        self, frame: dict[str, Any], fmt: FrameFormat, out: Any, wait_for: queues.WaitFor
    ) -> Tensor:
        queue, spec, cpu, most = self._queue, self._spec, self._cpu, self._batch
        sides = zip(self._axes, upright_size(fmt), strict=True)
        across, down = axes = [axis._replace(length=length) for axis, length in sides]
        stitching = spec.layout, (across.result_length, down.result_length), self._reach, cpu
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self._new_memory()
        x, y, corners, places = memory

        tiles = ((i, j) for j in range(down.tiles) for i in range(across.tiles))
        while batch := list(itertools.islice(tiles, most)):
            # If the model's batch size is fixed, the last tile is repeated to fill the batch.
            used, n = len(batch), most if self._fixed_batch else len(batch)
            starts = [(across.start(i), down.start(j)) for i, j in batch + batch[-1:] * (n - used)]
            corners[:n].set(np.array(starts, _INT32) - across.border, async_=True)
            operands = frame | {"corners": corners[:n], "tiles": x[:n], "out": out}
            execute("cut tiles", queue, operands, wait_for, plan_tiles, spec, cpu, fmt)

            # DirectML cannot write in place to a part of a shared buffer.
            part = None if n < most and tensor_layout(y).storage.shared else y[:n]
            (results,) = self._session.run(x[:n], out=part, is_blocking=False).values()

            found = np.array([list(map(TileAxis.place, axes, tile)) for tile in batch], _INT32)
            places[:used].set(found.swapaxes(1, 2).reshape(used, 6), async_=True)
            operands = {
                "tiles": y if part is not None else results,
                "places": places[:used],
                "out": out,
            }
            out = execute(
                "stitch tiles", queue, operands, None, plan_stitch, self._order, *stitching
            )["out"]
        # On Intel's CPU runtime, a thread that waits for a marker lends its core to the kernels.
        executor.record(queues.enqueue_marker(queue, None), list(out.events), [out])
        queue.flush()
        self._idle.append(memory)
        raise_faults(self._session)
        return out  # type: ignore[no-any-return]


def tiling_of(
    spec: PreprocessSpec,
    output: Callable[[], Any],
    *,
    overlap: int,
    border: int,
    scale: float | None = None,
    blend: str = "crop",
) -> tuple[Order, list[TileAxis], int]:
    """Return the axes of a batch's ``output``, the tiles along x and y, and a blend's reach."""
    overlap, border = integer("overlap", overlap, 0), integer("border", border, 0)
    feather = choice("blend", blend, ("crop", "feather")) == "feather"
    wanted = None if scale is None else _fraction(scale)
    tile = spec.width, spec.height
    if overlap < border:
        raise ValueError(
            "overlap includes the border that the model trims, so it must be at least "
            f"{border}; got {overlap}"
        )
    if 2 * overlap >= min(tile):
        raise ValueError(
            f"overlap={overlap} on each side leaves nothing of a {spec.width}x{spec.height} "
            f"tile. Pass at most {(min(tile) - 1) // 2}, or use larger tiles."
        )
    y = output()
    order, found = _read_output(y.shape, spec, border, wanted)
    axes = [TileAxis(0, side, overlap, border, found) for side in tile]
    if any(axis.step % found.denominator for axis in axes):
        raise ValueError(
            f"With a scale of {found}, the tile's size minus twice the overlap must be a "
            f"multiple of {found.denominator}, but it is "
            f"{axes[0].step}x{axes[1].step}. Change overlap or the tile's size."
        )
    reach = axes[0].reach if feather else 0
    if feather and not reach:
        raise ValueError(
            "blend='feather' needs the results of neighbouring tiles to overlap, but with "
            f"overlap={overlap} and border={border} they do not. Pass a larger overlap."
        )
    if feather and y.dtype not in BLENDABLE:
        raise TypeError(
            "blend='feather' works only on float32, float16 or uint8, but the model's output "
            f"is {y.dtype}. Pass blend='crop'."
        )
    return order, axes, reach


def result_size(tiler: Tiler, fmt: FrameFormat) -> list[int]:
    sides = zip(tiler._axes, upright_size(fmt), strict=True)
    return [axis._replace(length=length).result_length for axis, length in sides]


def _trial_run(session: Session, spec: PreprocessSpec, batch: int) -> Tensor:
    """Run a batch of blank tiles, since few models with a free size declare the output's shape."""
    blank = np.zeros(tensor_shape(spec, batch, (spec.width, spec.height)), spec.dtype)
    raise_faults(session)
    x = session.empty(session.inputs[0].name, blank.shape)
    x.set(blank, async_=True)
    (y,) = session.run(x, is_blocking=False).values()
    with contextlib.suppress(BridgeError):  # Blank tiles need not be a valid input.
        raise_faults(session)
    if y.ndim not in (3, 4) or not y.size or len(y) != batch:
        cure = (
            " If the model does not really accept any batch size, set the size with the session's "
            "dims." * (batch > 1)
        )
        raise ValueError(
            "The model must give a picture for each tile, but an input of shape "
            f"{list(blank.shape)} gives an output of shape {list(y.shape)}.{cure}"
        )
    return y


def _check_model(session: Session, spec: PreprocessSpec) -> None:
    if not isinstance(session, Session):
        raise TypeError(f"session must be a Session, got {type(session).__name__}")
    if not isinstance(spec, PreprocessSpec):
        raise TypeError(f"spec must be a PreprocessSpec, got {type(spec).__name__}")
    if len(session.inputs) != 1 or len(session.outputs) != 1:
        raise ValueError(
            f"A tiled model must have one input and one output, but this is {session!r}. Remove "
            "the other outputs with onnx.utils.extract_model."
        )
    if spec.fit != "stretch" or spec.crop_fraction != 1 or free_size(spec):
        raise ValueError(
            "Tiles are never resized, so leave fit, crop_fraction, shortest_edge and longest_edge "
            "out of the spec. To process only a part of the frame, give its format a roi."
        )
    (info,), size = session.inputs, (spec.width, spec.height)
    batch = (info.shape or (1,))[0]
    shape = tensor_shape(spec, batch if isinstance(batch, int) else 1, size)
    if info.dtype != spec.dtype or not admits(info.shape, shape):
        raise ValueError(
            f"The spec makes tiles of {spec.dtype}{list(shape)}, but the model takes {info}. Use "
            "PreprocessSpec.from_model(session) to get the model's size, layout and dtype."
        )


def _fraction(scale: float) -> Fraction:
    found = Fraction(finite("scale", scale)).limit_denominator(_MAX_DENOMINATOR)
    if found <= 0 or not math.isclose(found, scale, rel_tol=1e-6):
        raise ValueError(f"scale must be a positive ratio, such as 2, 1.5 or 1 / 8; got {scale}")
    return found


def _sizes(shape: Shape, spec: PreprocessSpec) -> dict[Order, tuple[int, int]]:
    """Return the output's width and height for each possible axis order, the spec's first."""
    orders: list[Order] = [spec.layout, "nchw", "nhwc"] if len(shape) == 4 else ["nhw"]
    return {order: (shape[order.index("w")], shape[order.index("h")]) for order in orders}


def _read_output(
    shape: Shape, spec: PreprocessSpec, border: int, scale: Fraction | None
) -> tuple[Order, Fraction]:
    """Find the output's axis order, which may differ from the input's, and the model's scale."""
    inner, sizes = (spec.width - 2 * border, spec.height - 2 * border), _sizes(shape, spec)
    for order, size in sizes.items():
        across, down = map(Fraction, size, inner)
        # A scale is usually n or 1/n. Any other ratio more likely means that border is missing.
        usual = 1 in (across.numerator, across.denominator)
        if across == down and (across == scale if scale else usual):
            return order, across
    size = max(sizes.values(), key=min)
    guess = next(trimmings((spec.width, spec.height), size), None)
    cure = (
        "That fits scale={} and border={}.".format(*guess)
        if guess
        else "Pass the scale, and the border that the model trims from each side."
    )
    raise ValueError(
        f"The model turns a {spec.width}x{spec.height} tile into {size[0]}x{size[1]}, which does "
        f"not fit border={border} with {f'scale={scale}' if scale else 'any whole scale'}. {cure}"
    )
