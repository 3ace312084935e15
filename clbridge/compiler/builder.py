"""``Builder``, to which rules add layers. It evaluates layers on constants on the host instead.

float16 is only a type for storage. Activations and folded constants of that type are kept in
float32, until the precision pass finds those that are safe in half.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.compiler.expressions import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT32,
    OPERATORS,
    Instruction,
    leaf_for,
)
from clbridge.compiler.graph import Graph, OnnxNode
from clbridge.compiler.layers import Elementwise, Gather, Indexing, Layer
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View, broadcast_shape, constant, dense, full
from clbridge.errors import BridgeError
from clbridge.plans.layout import DType, Shape
from clbridge.symbolic import fixed, opaque

#: Kernels count elements in an int.
MAX_ELEMENTS = 2**31 - 2**20
MAX_AXES = 8

# The host evaluates shape-dependent constants of up to this many elements.
_SHAPE_ARITHMETIC = 4096


_Widths = tuple[tuple[int, int], ...]


class Declined(Exception):
    """A rule cannot run its node. The message completes "The node needs the CPU because"."""


class UseDefinition(Exception):
    """A rule leaves this form of its operator to the function by which ONNX defines it."""


class NeedsValue(Exception):
    """A rule needs the contents of a tensor that is on the device."""

    def __init__(self, value: View) -> None:
        super().__init__()
        self.value = value


class NeedsCount(Exception):
    """The data decide the size of a node's result, so a later stage has to finish the node.

    That stage calls the rule ``rest`` with ``inputs``. The first of those is the size.
    """

    def __init__(self, rest: Callable[..., View], inputs: Sequence[View]) -> None:
        super().__init__()
        self.rest, self.inputs = rest, inputs


class Builder:
    def __init__(self, target: Target, memo: dict[Any, Any]) -> None:
        """``memo`` keeps what is derived from the weights, for all the plans of a session."""
        self.target, self.memo = target, memo
        self.layers: list[Layer] = []
        #: The node that new layers are for.
        self.node: OnnxNode | None = None
        #: For each tensor that is another with zeros around it: both of them, and the widths.
        self._padded: dict[Buffer, tuple[View, View, _Widths]] = {}

    def call(self, graph: Graph, inputs: Mapping[str, View | None]) -> list[View]:
        """Add the nodes of a branch or a function, and return its outputs."""
        raise NotImplementedError

    def value(self, x: View) -> NDArray[Any]:
        """The contents of an input that decides a shape or a branch."""
        if x.known:
            self.check_size(x.shape, x.dtype)
            return x.rounded()
        if x.size:
            raise NeedsValue(x)
        return np.empty(x.shape, x.dtype)

    def integers(self, x: View) -> list[int]:
        return [int(n) for n in self.value(x).ravel().tolist()]

    def lengths(self, x: View) -> list[int]:
        """As ``integers``, for sizes and positions. A template is not tied to their values."""
        if not x.known:
            return self.integers(x)
        self.check_size(x.shape, x.dtype)
        return list(_listed(x))

    def check_size(self, shape: Shape, dtype: DType) -> None:
        size, profile = math.prod(shape), self.target.profile
        if any(n < 0 for n in shape):
            raise ValueError(f"the shape {list(shape)} has a negative length")
        if size * dtype.itemsize > profile.max_allocation or size > MAX_ELEMENTS:
            raise BridgeError(
                f"{self.node or 'The model'} needs a tensor of {dtype}{list(shape)}, which is "
                f"{size * dtype.itemsize:,} bytes. {profile.name} allows "
                f"{profile.max_allocation:,} bytes in a buffer, and a kernel can address "
                f"{MAX_ELEMENTS:,} elements. Use a smaller input or batch, or check the "
                "model's constants."
            )

    def new(
        self,
        shape: Shape,
        dtype: DType,
        order: Sequence[int] | None = None,
        stored: DType | None = None,
    ) -> View:
        """Make an activation. ``order`` lists its axes from outermost to innermost in memory."""
        stored = stored or computed(dtype)
        self.check_size(shape, stored)
        if not self.target.supports(dtype):
            raise Declined(f"the device does not support {dtype}")
        return dense(Buffer(math.prod(shape), dtype, stored, slack=True), shape, order)

    def folds(self, shape: Shape, inputs: Sequence[View]) -> bool:
        """Whether the host should work out a result of this shape, and not the device."""
        for x in inputs:
            if not x.known:
                return False
        size = math.prod(shape)
        if size <= _SHAPE_ARITHMETIC:
            return all(x.size <= _SHAPE_ARITHMETIC or x.steady for x in inputs)
        steady = all(x.steady or x.buffer.size == 1 for x in inputs)
        return steady and size <= 4 * sum(x.buffer.size for x in inputs)

    def derive(
        self, function: Callable[..., Any], *arguments: Any, dtype: DType | None = None
    ) -> View:
        """Evaluate ``function`` on the host. The result is cached if all its views are steady.

        The function gets each view's contents in their stored type. If ``dtype`` is float16, its
        result is not rounded.
        """
        steady = all(x.steady for x in arguments if type(x) is View)
        arguments = fixed(arguments) if steady else arguments
        key = function, dtype, *arguments
        if steady and key in self.memo:
            return self.memo[key]  # type: ignore[no-any-return]
        for x in arguments:
            if type(x) is View:
                self.check_size(x.shape, x.dtype)
        result = _derived(function, dtype, steady, *arguments)
        if steady:
            self.memo[key] = result
        return result

    def add(self, layer: Layer) -> None:
        """Add a layer that computes in the type of its output."""
        out = layer.out
        if out.rank - out.shape.count(1) > MAX_AXES and out.size:
            raise Declined(f"a tensor has more than {MAX_AXES} axes")
        for name in layer.OPERANDS:
            if x := getattr(layer, name):
                if not self.target.supports(x.dtype):
                    raise Declined(f"the device does not support {x.dtype}")
                setattr(layer, name, self.stored(x))
        if out.size:
            layer.expression, layer.node = (Instruction("value", out.dtype),), self.node
            self.layers.append(layer)

    def _elementwise(self, out: View, op: str | None, inputs: Sequence[View]) -> View:
        if not all(map(self.target.supports, [x.dtype for x in inputs])):
            raise Declined("the device does not support float64")
        if out.size:
            leaves = tuple([leaf_for(x.broadcast(out.shape)) for x in inputs])
            last = (Instruction(op, out.dtype, tuple(range(len(leaves)))),) if op else ()
            self.layers.append(Elementwise(out, expression=leaves + last, node=self.node))
        return out

    def map(self, op: str, *arguments: View | float) -> View:
        """Apply one of ``OPERATORS``, with broadcasting. Numbers take the tensors' type."""
        views = [x for x in arguments if isinstance(x, View)]
        typed = views[1:] if op == "where" else views
        dtype, operator = typed[0].dtype, OPERATORS[op]
        if len({x.dtype for x in typed}) > 1:
            raise ValueError(f"its inputs differ in type: {', '.join(str(x.dtype) for x in typed)}")
        shape = broadcast_shape(*[x.shape for x in views])
        result = BOOL if operator.boolean else dtype
        if operator.fold and self.folds(shape, views):
            return self.derive(_fold, operator.fold, dtype, result, *arguments, dtype=result)
        inputs = [x if isinstance(x, View) else _number(x, dtype) for x in arguments]
        out = self.like(shape, result, *views)
        if op in ("max", "min") and _is_number(inputs[1]):
            op = "floor_at" if op == "max" else "cap_at"
        return self._elementwise(out, op, inputs)

    def plus(self, x: View, *terms: View | None) -> View:
        """Add the terms that are present."""
        return functools.reduce(functools.partial(self.map, "add"), filter(None, terms), x)

    def within(self, x: View, low: int, high: int, complaint: str, outside: bool = False) -> View:
        """Return values that must lie in ``low..high``, or ``outside`` it.

        If any does not, the node is said to do the ``complaint``, such as "divides by zero".
        """
        if x.known:
            if _any_within(x, low, high, outside):
                raise ValueError(f"it {complaint}")
            return x
        inside = self.map("and", self.map("at_most", low, x), self.map("at_most", x, high))
        wrong = inside if outside else self.map("not", inside)
        # Each value is gathered from a table of its own, in which only index 0 is in range.
        out, index = self.like(x.shape, x.dtype, x), self.cast(wrong, INT32)
        self.add(Gather(out, x, index, Indexing(1, 0, (1,), (0,), complaint)))
        return out

    def like(self, shape: Shape, dtype: DType, *models: View) -> View:
        """Make an activation with the memory order of the largest non-constant in ``models``."""
        fitting = [x for x in models if x.rank == len(shape) and not x.known]
        model = max(fitting, key=lambda x: min(x.size, x.buffer.size), default=None)
        return self.new(shape, dtype, model and model.order())

    def cast(self, x: View, dtype: DType, op: str = "cast") -> View:
        """Convert ``x`` to ``dtype``.

        A "cast" to float16 rounds only if its result is stored in half. An "exact_cast" always
        rounds, and overflows to infinity.
        """
        if x.dtype == dtype:
            return x
        if self.folds(x.shape, [x]):
            if op == "bitcast":
                return self.derive(_reinterpreted, x, x.dtype, dtype)
            stored = dtype if op == "exact_cast" else computed(dtype)
            return self.derive(_converted, x, stored, dtype=dtype)
        return self._elementwise(self.like(x.shape, dtype, x), op, [x])

    def widen(self, x: View) -> View:
        """Convert float16 to float32, for arithmetic with values of that type."""
        return self.cast(x, FLOAT32) if x.dtype == FLOAT16 else x

    def assign(self, target: View, source: View) -> View:
        if target.dtype != source.dtype:
            raise ValueError(f"its inputs differ in type: {target.dtype} and {source.dtype}")
        return self._elementwise(target, None, [source])

    def copy(self, x: View) -> View:
        """Copy ``x`` to a new activation in C order."""
        return self.assign(self.new(x.shape, x.dtype), x)

    def stored(self, x: View) -> View:
        """Copy ``x`` to memory if it is a counter. A layer's own operands must be in memory."""
        return self.copy(x) if x.buffer.counting else x

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        shape = tuple(shape)
        if math.prod(shape) != x.size or any(n < 0 for n in shape):
            raise ValueError(f"the shape {list(x.shape)} cannot be reshaped to {list(shape)}")
        if found := x.reshaped(shape):
            return found
        if self.folds(shape, [x]):
            packed = self.derive(np.ascontiguousarray, x, dtype=x.dtype)
        else:
            packed = self.copy(x)
        return dense(packed.buffer, shape)._replace(steady=packed.steady)

    def concat(self, parts: Sequence[View], axis: int) -> View:
        # As ONNX Runtime does, this lets an empty part have any shape.
        first, *others = parts = [x for x in parts if x.size] or parts
        axis = first.axis(axis)
        if not others:
            return first
        if any(x.pick(axis, 0).shape != first.pick(axis, 0).shape for x in others):
            raise ValueError(
                f"the shapes {[list(x.shape) for x in parts]} must be equal except on axis {axis}"
            )
        shape = first.splice(axis, 1, (sum(x.shape[axis] for x in parts),), (0,)).shape
        if len({x.dtype for x in parts}) == 1 and self.folds(shape, parts):
            return self.derive(_concatenate, axis, *parts, dtype=first.dtype)
        out, start = self.like(shape, first.dtype, *parts), 0
        alike = all(x._replace(offset=first.offset) == first for x in others)
        if alike and (grid := _grid_of([x.offset for x in parts])):  # Then one copy makes it all.
            counts, steps = zip(*grid, strict=True)
            self.assign(
                out.split(axis, *counts, first.shape[axis]), first.splice(axis, 0, counts, steps)
            )
            return out
        for x in parts:
            self.assign(out.slice(axis, start, start := start + x.shape[axis]), x)
        return out

    def pad(
        self, x: View, before: Sequence[int], after: Sequence[int], fill: View | None = None
    ) -> View:
        """Pad ``x`` with ``fill``, or with zeros. A negative width crops instead."""
        pairs = []
        for axis, (n, low, high) in enumerate(zip(x.shape, before, after, strict=True)):
            x = x.slice(axis, max(-low, 0), max(n + min(high, 0), 0))
            # If cropping removes more than the whole axis, the rest comes off the other border.
            pairs.append((max(low + min(n + high, 0), 0), max(high + min(n + low, 0), 0)))
        widths = tuple(pairs)
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
        if shape == x.shape:
            return x
        if self.folds(shape, [x, fill] if fill else [x]):
            return self.derive(_pad, x, widths, fill or 0, dtype=x.dtype)
        out = inner = self.like(shape, x.dtype, x)
        for axis, (low, high) in enumerate(widths):
            end, stride = low + x.shape[axis], out.strides[axis]
            borders = [inner.slice(axis, 0, low), inner.slice(axis, end, None)]
            if low == high and x.rank < MAX_AXES:
                borders = [inner.splice(axis, 1, (2, low), (end * stride, stride))]
            for border in borders:
                self.assign(border, fill or full((), 0, x.dtype))
            inner = inner.slice(axis, low, low + x.shape[axis])
        self.assign(inner, x)
        if x.size and (fill is None or (fill.known and not fill.numpy().any())):
            self._padded[out.buffer] = out, x, widths
        return out

    def unpadded(self, x: View) -> tuple[View, _Widths]:
        """If ``x`` is a tensor with zeros around it, even transposed: that one, and the widths."""
        if x.buffer in self._padded:
            out, source, widths = self._padded[x.buffer]
            was, now = _by_stride(out), _by_stride(x)
            order = [axis for _, axis in sorted(zip(now, was, strict=False))]
            if x.rank == out.rank and out.transpose(*order) == x:
                return source.transpose(*order), tuple(widths[axis] for axis in order)
        return x, ()


def _by_stride(x: View) -> list[int]:
    return sorted(range(x.rank), key=lambda axis: (x.strides[axis], x.shape[axis]))


def computed(dtype: DType) -> DType:
    """The type in which values of ``dtype`` are computed."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def _grid_of(offsets: list[int]) -> list[tuple[int, int]] | None:
    """The length and the stride of each axis of a grid that has these offsets, in this order."""
    if len(offsets) == 1:
        return []
    step = offsets[1] - offsets[0]
    breaks = (n for n, offset in enumerate(offsets) if offset != offsets[0] + n * step)
    starts = offsets[:: (run := next(breaks, len(offsets)))]
    if offsets != [start + n * step for start in starts for n in range(run)]:
        return None
    outer = _grid_of(starts)
    return None if outer is None else [*outer, (run, step)]


@opaque
def _derived(function: Callable[..., Any], dtype: DType | None, steady: bool, *given: Any) -> View:
    with np.errstate(all="ignore"):
        array = function(*(x.numpy() if type(x) is View else x for x in given))
    result = constant(array, steady=steady)
    result.buffer.dtype = dtype or result.dtype
    return result


@opaque
def _listed(x: View) -> list[int]:
    return [int(n) for n in x.rounded().ravel().tolist()]


@opaque
def _any_within(x: View, low: int, high: int, inside: bool) -> bool:
    return bool((((x.numpy() >= low) & (x.numpy() <= high)) == inside).any())


@opaque
@functools.lru_cache(maxsize=256, typed=True)
def _number(value: float, dtype: DType) -> View:
    array = np.array([value]).astype(computed(dtype))
    return View(Buffer(1, dtype, array.dtype, array), (), ())


def _is_number(x: View) -> bool:
    """Whether it is one constant, and not NaN."""
    return x.known and x.buffer.size == 1 and not np.isnan(np.asarray(x.buffer.array)[0])


def _fold(function: Callable[..., Any], dtype: DType, result: DType, *arguments: Any) -> Any:
    arrays = (
        _converted(x, computed(x.dtype))
        if isinstance(x, np.ndarray)
        else np.array(x).astype(computed(dtype))
        for x in arguments
    )
    return _converted(np.asarray(function(*arrays)), computed(result))


def _converted(x: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return x.astype(dtype, copy=False)


def _reinterpreted(x: NDArray[Any], dtype: DType, new: DType) -> NDArray[Any]:
    return _converted(x, dtype).view(new)


def _concatenate(axis: int, *parts: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(parts, axis)


def _pad(x: NDArray[Any], widths: Any, fill: Any) -> NDArray[Any]:
    return np.pad(x, widths, constant_values=fill)
