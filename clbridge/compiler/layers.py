"""Layers: what a model has to compute, apart from how it is computed.

A layer has shapes and types, and no kernel. A list of layers is a graph, whose edges are the
buffers that one layer writes and later ones read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from clbridge.compiler.expressions import FLOAT32, Expression, Instruction, loads, with_views
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, View
from clbridge.plans.layout import DType, Shape


@dataclass(eq=False)
class Layer:
    out: View
    _: KW_ONLY
    #: The element-wise operators that the layer's values pass through before they are stored.
    expression: Expression = ()
    #: The node that the layer is for, and the last of the nodes that are fused with it.
    node: OnnxNode | None = None
    last_node: OnnxNode | None = None

    #: The names of the fields that hold the layer's own operands.
    OPERANDS: ClassVar[tuple[str, ...]] = ()
    #: Whether it passes each output through its expression exactly once.
    FUSABLE: ClassVar[bool] = True

    @property
    def dtype(self) -> DType:
        """The type of the values that go into its expression."""
        for step in self.expression:
            if step.op == "value":
                return step.dtype
        raise AssertionError("the layer has not been added")

    @property
    def vectorised(self) -> bool:
        """Whether its kernels compute a vector of outputs at a time."""
        return True

    @property
    def inner(self) -> Expression:
        """Element-wise operators that its kernel applies on the way, to other values."""
        return ()

    def operands(self) -> list[View]:
        return [x for name in self.OPERANDS if (x := getattr(self, name))] + loads(self.inner)

    def reads(self) -> list[View]:
        return self.operands() + loads(self.expression)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)  # Twice as fast as dataclasses.replace.

    def bare(self, out: View) -> Self:
        """The layer without its fused operators, writing to ``out``."""
        return self.replace(out=out, expression=(Instruction("value", self.dtype),))

    def with_views(self, change: Callable[[View], View]) -> Self:
        own = {name: change(x) for name in ("out", *self.OPERANDS) if (x := getattr(self, name))}
        return self.replace(expression=with_views(self.expression, change), **own)


@dataclass(eq=False)
class Elementwise(Layer):
    """Only an expression, which may be a plain copy."""

    @property
    def dtype(self) -> DType:
        return FLOAT32


class Stencil(NamedTuple):
    """Where a window lies in the input. Each field has a number for x, y and z."""

    size: Shape
    window: Shape = (1, 1, 1)
    stride: Shape = (1, 1, 1)
    dilation: Shape = (1, 1, 1)
    padding: Shape = (0, 0, 0)

    @property
    def taps(self) -> int:
        return math.prod(self.window)


@dataclass(eq=False)
class Product(Layer):
    """A dense convolution or a matrix product.

    The axes of ``out`` and ``x`` are the channels; then x, y, z and the batch, which number the
    pixels; and then up to three for the groups, each of which has its own matrix.
    """

    x: View
    #: Its axes are those of the groups, then those of the rows, and then the columns. The rows
    #: are the window's taps, followed by the channels of ``x``.
    matrix: View
    group_rank: int
    #: None if the window is one pixel, which is never in the padding.
    stencil: Stencil | None = None
    #: Whether both operands may be read in half. The precision pass decides that.
    half: bool = False
    #: The method, once it is chosen. If that splits the sum, ``out`` is for the first of ``parts``.
    method: Any = None
    parts: int = 1
    #: The depthwise convolution that makes ``x`` for this layer alone, if a method could do both.
    before: Window | None = None

    OPERANDS = ("x", "matrix")

    @property
    def rows(self) -> int:
        return math.prod(self.matrix.shape[self.group_rank : -1])

    @property
    def columns(self) -> int:
        return self.out.shape[0]

    @property
    def pixels(self) -> int:
        return math.prod(self.out.shape[1:5])

    @property
    def groups(self) -> int:
        return math.prod(self.out.shape[5:])

    @property
    def multiply_adds(self) -> int:
        return self.out.size * self.rows


#: As in window.cl.
WINDOW_MODES = ("weighted", "sum", "mean", "maximum", "index")


@dataclass(eq=False)
class Window(Layer):
    """A depthwise convolution or a pool. window.cl describes the axes, and the three shapes."""

    x: View
    mode: str
    stencil: Stencil
    #: A convolution's weights. Their axes are a channel's outputs, the taps, 1 and the channels.
    matrix: View | None = None
    low: Shape = ()
    high: Shape = ()
    index_strides: Shape = ()
    #: As for a product.
    half: bool = False
    method: Any = None

    OPERANDS = ("x", "matrix")

    @property
    def vectorised(self) -> bool:
        return self.mode != "index"

    @property
    def multiply_adds(self) -> int:
        return self.out.size * self.stencil.taps


@dataclass(eq=False)
class Pair(Product):
    """A pointwise convolution that also computes ``before``. ``x`` is that layer's input."""

    @property
    def inner(self) -> Expression:
        return self.before.expression if self.before else ()


#: The queries that give zeros and not NaN: none, those whose keys are all masked, or all such.
ZEROS = ("never", "masked", "nan")


@dataclass(eq=False)
class Attention(Layer):
    """``softmax(scores(queries @ keys)) @ values``, for matrices with the same batch axes."""

    queries: View
    keys: View
    values: View
    #: What scales and masks the first product. Its tensors have the axes of that product.
    scores: Expression
    #: One of ``ZEROS``.
    zeros: str
    #: If it is causal, a query sees the keys up to its own number plus this.
    diagonal: int | None = None

    OPERANDS = ("queries", "keys", "values")

    @property
    def multiply_adds(self) -> int:
        return (self.queries.size + self.out.size) * self.keys.shape[-1]

    def has_kernel(self, target: Target) -> bool:
        """Otherwise it has to be spelt out. A single query has few scores to store."""
        (queries, depth), (keys, width) = self.queries.shape[-2:], self.values.shape[-2:]
        # A CPU keeps its queries and their sums on the stack.
        fits = max(depth, width) <= 256 if target.cpu else target.profile.group_limit >= 128
        # The kernels add up their chunks of keys in turn, so more keys would round too much.
        return fits and queries > 1 and keys <= (2**17 if target.cpu else 98_304)

    @property
    def inner(self) -> Expression:
        return self.scores

    def with_views(self, change: Callable[[View], View]) -> Self:
        return super().with_views(change).replace(scores=with_views(self.scores, change))


@dataclass(eq=False)
class Reduction(Layer):
    """Combines ``x``, or its products with ``factor``, along the last axis."""

    x: View
    op: Literal["sum", "prod", "max", "min"]
    factor: View | None = None

    OPERANDS = ("x", "factor")


@dataclass(eq=False)
class Normalisation(Layer):
    """Normalises ``x`` along the first axis."""

    x: View
    op: Literal["softmax", "log_softmax", "standardise", "root_mean_square"]
    epsilon: float = 0.0

    OPERANDS = ("x",)


@dataclass(eq=False)
class Scan(Layer):
    """The running totals of ``x`` along the last axis."""

    x: View
    op: Literal["sum", "prod"]

    OPERANDS = ("x",)
    FUSABLE = False


class Indexing(NamedTuple):
    """How an index finds its place. indexing.cl describes the first four fields."""

    depth: int
    index_step: int
    lengths: Shape
    steps: Shape
    #: If the index may be out of range, what the device then reports, as a clause about the node.
    complaint: str | None


@dataclass(eq=False)
class Gather(Layer):
    """``x`` and ``index`` have the axes of ``out``. An index moves the place in ``x``."""

    x: View
    index: View
    indexing: Indexing

    OPERANDS = ("x", "index")


@dataclass(eq=False)
class Scatter(Layer):
    """Combines ``x`` with what ``out`` holds. ``x`` and ``index`` have one more axis in
    front, along which the updates go in turn.
    """

    x: View
    index: View
    indexing: Indexing
    reduction: Literal["none", "add", "mul", "max", "min"]
    #: Whether the updates of different work items may fall on one element.
    atomic: bool = False

    OPERANDS = ("x", "index")
    FUSABLE = False

    @property
    def vectorised(self) -> bool:
        return False


@dataclass(eq=False)
class Merge(Layer):
    """One round of sorting the indices of ``x`` along the first axis. rank.cl has the fields."""

    x: View
    #: The result of the round before, if there was one.
    order: View | None
    span: int
    keep: int
    largest: bool

    OPERANDS = ("x", "order")
    FUSABLE = False
    FAN_IN: ClassVar[int] = 16

    @property
    def vectorised(self) -> bool:
        return False


@dataclass(eq=False)
class Resample(Layer):
    """Resizes along one axis, by a table. resample.cl describes the fields."""

    x: View
    places: View
    weights: View
    taps: int
    step: int

    OPERANDS = ("x", "places", "weights")


@dataclass(eq=False)
class GridSample(Layer):
    """``x`` and ``grid`` have the axes of ``out``. grid_sample.cl describes the other fields."""

    x: View
    grid: View
    taps: int
    size: Shape
    steps: Shape
    grid_step: int
    padding: str
    units: str

    OPERANDS = ("x", "grid")
    PADDINGS: ClassVar[tuple[str, ...]] = ("zeros", "border", "reflection")
    UNITS: ClassVar[tuple[str, ...]] = ("edges", "centres", "pixels")

    @property
    def vectorised(self) -> bool:
        """The first axis has the channels, which share a point of the grid."""
        return self.x.strides[0] == 1 and self.x.shape[0] >= 4


@dataclass(eq=False)
class RoiAlign(Layer):
    """Pools regions of ``x`` into bins. roi_align.cl describes the axes and the fields."""

    x: View
    rois: View
    images: View
    scale: float
    #: The samples in a bin along each axis, or 0 for about one per pixel.
    samples: int
    centred: bool
    largest: bool

    OPERANDS = ("x", "rois", "images")


@dataclass(eq=False)
class Fold(Layer):
    """Adds overlapping blocks up to a picture. fold.cl describes the axes and the fields."""

    x: View
    #: Its size counts the blocks.
    stencil: Stencil
    tap_steps: Shape
    block_steps: Shape

    OPERANDS = ("x",)

    @property
    def vectorised(self) -> bool:
        return False


@dataclass(eq=False)
class Compaction(Layer):
    """Lists the places at which ``x`` is true. compact.cl describes the fields.

    ``out`` repeats the list's first element for each block.
    """

    x: View
    ends: View

    OPERANDS = ("x", "ends")
    FUSABLE = False
    BLOCK: ClassVar[int] = 128

    @property
    def vectorised(self) -> bool:
        return False


@dataclass(eq=False)
class Suppression(Layer):
    """For each row of scores, the indices of the boxes that survive, and then -1."""

    boxes: View
    scores: View
    iou: View
    #: Whether a box is a centre and a size, and not two corners.
    centred: bool

    OPERANDS = ("boxes", "scores", "iou")
    FUSABLE = False


@dataclass(eq=False)
class Loop(Layer):
    """Runs the layers of ``body`` once for each of ``steps``. They write nothing but ``out``."""

    body: list[Layer]
    #: The body's buffers that stand for one step of a tensor, whose first axis has the steps.
    moving: dict[Buffer, View]
    steps: int

    FUSABLE = False

    def operands(self) -> list[View]:
        """Also the body's own activations, as those must last through all the steps."""
        used = (x for layer in self.body for x in (layer.out, *layer.reads()))
        return [self.moving.get(x.buffer, x) for x in used]
