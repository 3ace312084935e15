"""The commands of a plan, and their arguments.

A command holds none of the caller's memory. It names slots, and each run says which memory is in
which slot. A slot's name is also what error messages call it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from clbridge.plans.programs import Grid, Kernel


@dataclass(frozen=True, eq=False)
class Constant:
    """A slot that holds a contiguous array. Plans that share this object share its memory."""

    array: NDArray[Any]
    #: Whether it outlives the plan, as a model's weight does.
    lasting: bool = False

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


#: The slot that the commands of a ``Packed`` write.
PACKED = "packed"


@dataclass(frozen=True, eq=False)
class Packed:
    """A constant that the device makes from other constants, once, before its first use."""

    nbytes: int
    commands: Sequence[Command]
    lasting: bool = False


Slot: TypeAlias = str | Constant | Packed


class Address(NamedTuple):
    """A slot, and an offset in bytes from where the slot starts in its memory.

    For a pointer or an image, a kernel gets that memory. For a number, it gets the whole offset.
    """

    slot: Slot
    offset: int = 0


class Number(NamedTuple):
    """An integer that is known only at run time, such as the counter of a ``Repeat``.

    A kernel gets that integer times ``scale``, plus ``added``.
    """

    name: str
    scale: int = 1
    added: int = 0


class Computed(NamedTuple):
    """A number or a vector that has formulas in it. Only a C host can replay that."""

    lanes: tuple[Any, ...]


#: None is a null pointer.
Argument: TypeAlias = bytes | Address | Number | Computed | None


class LayerInfo(NamedTuple):
    """The layer of a model that a launch belongs to."""

    #: Its place in the plan, and the name and operator of its node.
    number: int
    name: str
    op_type: str
    #: The arithmetic operations of the whole layer, as its direct formula counts them.
    operations: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: Grid
    group: Grid
    #: The first global ids, if they are not zeros.
    origin: Grid | None
    #: One for each of the kernel's parameters.
    arguments: tuple[Argument, ...]
    layer: LayerInfo | None = None


class Fill(NamedTuple):
    target: Address
    nbytes: int
    byte: int


class Copy(NamedTuple):
    target: Address
    source: Address
    nbytes: int


class ImageCopy(NamedTuple):
    """Copies between a rectangle of an image and dense rows in a buffer."""

    rows: Address
    nbytes: int
    image: str
    origin: tuple[int, int]
    region: tuple[int, int]
    to_image: bool


class Repeat(NamedTuple):
    """Runs ``commands`` once for each of ``values``, which they can read as ``counter``."""

    counter: Number
    values: range
    commands: Sequence[Command]


class Flush(NamedTuple):
    """Ends a submission. Windows's watchdog times all the commands of a submission together."""


Command: TypeAlias = Launch | Fill | Copy | ImageCopy | Repeat | Flush
