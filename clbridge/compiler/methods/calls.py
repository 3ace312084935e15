"""``Call``: a layer's kernel, with its arguments and the way in which its work is divided."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import Expression
from clbridge.compiler.target import Target
from clbridge.compiler.views import View
from clbridge.integers import ceil_div, round_up
from clbridge.plans.layout import Shape
from clbridge.symbolic import opaque

#: The cost of one access to a GPU's global memory, in operations.
ACCESS_WORK = 30
#: The lanes of a CPU's widest vector.
CPU_LANES = 16
#: A CPU's work item needs this many operations to repay its overhead.
ITEM_WORK = 2**14


class Partition(NamedTuple):
    """How a launch divides its outputs among work items."""

    grid: Shape
    #: What the kernel needs to find its part.
    arguments: dict[str, Any]
    #: The operations per work item, which decide how a long launch is split. 0 means never.
    work: int = 0


#: Takes the lengths of the output's axes, as the kernel gets them, and the lanes of a vector.
Partitioner: TypeAlias = Callable[[Shape, int], Partition]


class ProductTrial(NamedTuple):
    """What the layer of a kernel's check must have in common with the kernel's own layer."""

    method: Method
    tile: tuple[int, int]
    #: As AXES, a RUN above 1, and RAGGED in product_gpu.cl.
    axes: int
    wide: bool
    ragged: bool


class AttentionTrial(NamedTuple):
    """One check suits every program for attention."""


Trial: TypeAlias = ProductTrial | AttentionTrial


@dataclass(slots=True)
class Call:
    """See kernels/ops/outputs.cl."""

    file: str
    kernel: str
    #: The kernel's own tensors. Their axes are those of the output, whatever their lengths.
    tensors: dict[str, View] = field(default_factory=dict)
    macros: dict[str, int] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The operations for each output.
    work: int = 1
    #: Without it, the outputs are divided as FOR_EACH_OUTPUT expects.
    partition: Partitioner | None = None
    #: How many axes must stay as they are. The others may be reordered and merged.
    pinned: int = 0
    #: Gives the output and the fused tensors the axes that the kernel expects.
    axes: Callable[[View], View] | None = None
    #: Element-wise operators that the kernel applies on its way, as the function ``inner``.
    inner: Expression = ()
    #: The length of the kernel's vectors. Without it, they are as long as the tensors allow.
    lanes: int | None = None
    #: The tensors that a GPU loads in vectors, each with any further strides that the kernel adds.
    #: The first decides whether it can. If there is none, the output does.
    vectors: dict[str, Shape] = field(default_factory=dict)
    #: On a CPU, whether axis 0 holds whole vectors, for inputs of any size.
    whole: bool = False
    #: The size of a GPU's work group, unless it is the profile's usual one.
    group: int = 0
    #: Build options of a vendor's own.
    flags: tuple[str, ...] = ()
    #: Set if the kernel must pass a check before its first use.
    trial: Trial | None = None


class Method(Protocol):
    """One way to compute a product or a window: a frozen dataclass of tile and group sizes."""

    def __hash__(self) -> int: ...

    def valid_on(self, target: Target) -> bool: ...

    def expand(self, g: Builder, layer: Any) -> None:
        """Append the layer with this method, and any other layers that it needs around it."""

    def call(self, g: Builder, layer: Any) -> Call: ...


@opaque
def by_outputs(cpu: bool, work: int, shape: Shape, lanes: int) -> Partition:
    """Divide the outputs as FOR_EACH_OUTPUT expects. Each takes ``work`` operations."""
    rows = math.prod(shape[1:])
    if not cpu:
        items = ceil_div(shape[0], lanes) * rows
        return Partition(
            (items,), {"rows": rows, "band": 1, "piece": 1}, work * lanes * ACCESS_WORK
        )
    piece = round_up(max(ITEM_WORK // work, 1), CPU_LANES if work < ITEM_WORK else lanes)
    band = max(piece // shape[0], 1)
    grid = max(shape[0] // piece, 1), ceil_div(rows, band)
    return Partition(grid, {"rows": rows, "band": band, "piece": piece})
