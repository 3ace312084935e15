"""Tensors while a model is being compiled: strided views of buffers that have no memory yet."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.plans.commands import Slot
from clbridge.plans.layout import WIDEST_ACCESS, DType, Shape, dense_strides
from clbridge.symbolic import opaque

# A model's layers have few distinct shapes, so functions of shapes and strides are cached.
by_geometry = functools.lru_cache(maxsize=512)
#: The spare bytes after a buffer that has ``slack``.
SLACK = 32

_new = tuple.__new__  # Three times as fast as a named tuple's own constructor.


@dataclass(eq=False, slots=True)
class Buffer:
    """A flat array. Unless a field says otherwise, it is an activation in the arena."""

    size: int
    #: Its type in the model, and the type that its memory holds. They differ only between float16
    #: and float32.
    dtype: DType
    stored: DType
    #: Its contents, in the stored type, if the host knows them.
    array: NDArray[Any] | None = None
    #: The slot that holds it, if it is an input, an output or a constant that a kernel reads.
    slot: Slot | None = None
    #: Whether element i simply has the value i. Such a counting buffer needs no memory.
    counting: bool = False
    #: The largest power of two, up to ``WIDEST_ACCESS``, that is known to divide its address.
    alignment: int = WIDEST_ACCESS
    #: Whether a kernel may read a whole vector where only the vector's start is in the buffer.
    slack: bool = False
    #: Whether it is a constant that the session keeps for all its plans.
    lasting: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.stored.itemsize

    @property
    def in_arena(self) -> bool:
        return self.slot is None and self.array is None and not self.counting


#: For a view of which only the shape and strides matter.
NOWHERE = Buffer(0, np.dtype(np.uint8), np.dtype(np.uint8))


class View(NamedTuple):
    """A tensor. Its strides and its offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    #: Whether it is a constant that is the same for inputs of any shape.
    steady: bool = False

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> bool:
        """Whether the host knows its contents."""
        return self.buffer.array is not None

    def numpy(self) -> NDArray[Any]:
        """Its contents, in the stored type."""
        assert self.known
        array = np.asarray(self.buffer.array)
        if self.size == array.size and self.strides == dense_strides(self.shape, 1):
            return array.reshape(self.shape)
        if not self.size:
            return np.empty(self.shape, array.dtype)
        strides = [stride * array.itemsize for stride in self.strides]
        return np.ndarray(self.shape, array.dtype, array, self.offset * array.itemsize, strides)

    def rounded(self) -> NDArray[Any]:
        """Its contents, in its own type."""
        if self.buffer.stored == self.dtype:
            return self.numpy()
        with np.errstate(over="ignore"):
            return self.numpy().astype(self.dtype)

    def of(self, buffer: Buffer) -> View:
        """The same places in another buffer."""
        return _new(View, (buffer, *self[1:]))

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        buffer, _, _, offset, steady = self
        return _new(View, (buffer, tuple(shape), tuple(strides), offset + skip, steady))

    def axis(self, axis: int) -> int:
        """Check an axis that may be negative, and return it counted from the start."""
        rank = len(self.shape)
        if not -rank <= axis < rank:
            raise ValueError(f"there is no axis {axis} in the shape {list(self.shape)}")
        return axis % rank

    def transpose(self, *axes: int) -> View:
        return self.strided(_picked(self.shape, axes), _picked(self.strides, axes))

    def move(self, axis: int, to: int) -> View:
        """Move ``axis`` to position ``to``, like ``numpy.moveaxis``."""
        axes = list(range(self.rank))
        axes.insert(self.axis(to), axes.pop(self.axis(axis)))
        return self.transpose(*axes)

    def splice(self, axis: int, count: int, shape: Shape, strides: Shape, skip: int = 0) -> View:
        """Replace ``count`` axes, starting at ``axis``, with axes of this shape and strides."""
        return self.strided(
            self.shape[:axis] + shape + self.shape[axis + count :],
            self.strides[:axis] + strides + self.strides[axis + count :],
            skip,
        )

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> View:
        """Slice one axis, with Python's rules for ``start:stop:step``."""
        axis = self.axis(axis)
        length, first, step = _sliced(self.shape[axis], start, stop, step)
        stride = self.strides[axis]
        return self.splice(axis, 1, (length,), (stride * step,), stride * first)

    def pick(self, axis: int, index: int) -> View:
        """Select one index along ``axis``, and remove that axis."""
        axis = self.axis(axis)
        return self.splice(axis, 1, (), (), self.strides[axis] * index)

    def repeat(self, axis: int, *lengths: int) -> View:
        """Insert new axes before ``axis``. Their stride is 0, so the values repeat."""
        return self.splice(axis, 0, lengths, (0,) * len(lengths))

    def split(self, axis: int, *lengths: int) -> View:
        """Split ``axis`` into several axes of these lengths."""
        if math.prod(lengths) != self.shape[axis]:
            raise ValueError(
                f"axis {axis} of {list(self.shape)} does not split into {list(lengths)}"
            )
        return self.splice(axis, 1, lengths, dense_strides(lengths, self.strides[axis]))

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        return self.strided(shape, _broadcast_strides(self.shape, self.strides, shape))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, or None if that needs a copy."""
        if shape == self.shape:
            return self
        strides = _reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self.strided(shape, strides)

    def order(self) -> Shape:
        """Return the axes from outermost to innermost in memory. Stride 0 counts as outermost."""
        return _order(self.strides)

    def is_whole(self) -> bool:
        """Whether it has each element of its buffer once, in any order of the axes."""
        return _dense_size(self.shape, self.strides) == self.buffer.size


@opaque
def _sliced(length: int, start: int | None, stop: int | None, step: int) -> tuple[int, int, int]:
    picked = range(length)[start:stop:step]
    return len(picked), picked[0] if picked else 0, step if len(picked) > 1 else 1


@by_geometry
def _picked(values: Shape, places: Shape) -> Shape:
    return tuple(values[place] for place in places)


@by_geometry
def _broadcast_strides(old: Shape, strides: Shape, new: Shape) -> Shape:
    extra = len(new) - len(old)
    pairs = list(zip(old, new[extra:], strict=False))
    if extra < 0 or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(f"the shape {list(old)} does not broadcast to {list(new)}")
    kept = (s * (own == wanted) for s, (own, wanted) in zip(strides, pairs, strict=True))
    return (*[0] * extra, *kept)


@by_geometry
def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    if 0 in new:
        return dense_strides(new, 1)
    axes = [axis for axis in zip(old, strides, strict=True) if axis[0] != 1]
    found, left, stride = [], 1, 1
    for length in reversed(new):
        while left % length:  # Take another old axis, which must continue the one before.
            more, step = axes.pop()
            if left > 1 and step != stride * left:
                return None
            left, stride = left * more, stride if left > 1 else step
        found.append(stride)
        left, stride = left // length, stride * length
    return tuple(found[::-1])


@by_geometry
def _order(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or 2**62)))


@by_geometry
def _dense_size(shape: Shape, strides: Shape) -> int | None:
    reach = 1
    for stride, length in sorted(zip(strides, shape, strict=True), key=lambda axis: axis[0]):
        if length > 1 and stride != reach:
            return None
        reach *= length
    return reach


@by_geometry
def _ordered_strides(shape: Shape, order: Shape) -> Shape:
    strides, reach = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], reach = reach, reach * shape[axis]
    return tuple(strides)


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """View a whole buffer. ``order`` lists the axes from outermost to innermost in memory."""
    if order is None:
        return View(buffer, shape, dense_strides(shape, 1))
    return _new(View, (buffer, shape, _ordered_strides(shape, tuple(order)), 0, False))


def constant(value: Any, dtype: Any = None, *, steady: bool = False) -> View:
    array = np.asarray(value, dtype, order="C")
    buffer = Buffer(array.size, array.dtype, array.dtype, array.reshape(-1), lasting=steady)
    return View(buffer, array.shape, dense_strides(array.shape, 1), 0, steady)


@opaque
def table(function: Callable[..., Any], *arguments: Any) -> View:
    """Make a constant that follows from sizes."""
    return constant(function(*arguments))


def full(shape: Shape, value: Any, dtype: DType) -> View:
    return constant(value, dtype).broadcast(shape)


def counter(shape: Shape, axis: int) -> View:
    """Each element's index along ``axis``, as int64."""
    strides = tuple(int(a == axis % len(shape)) for a in range(len(shape)))
    int64 = np.dtype(np.int64)
    return View(Buffer(shape[axis], int64, int64, counting=True), shape, strides)


@by_geometry
def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    lengths = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in lengths)
