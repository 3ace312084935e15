"""How a plan refers to tensors and images whose memory comes later."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clbridge.plans.commands import Address
from clbridge.plans.layout import DType, Layout, Shape, layout_of

#: The types that read_kind() in lanes.cl reads, in its order.
KINDS = tuple(map(np.dtype, ("float32", "float16", "int32")))


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A tensor in a plan: a slot, and a place in the memory that the slot will hold.

    As a kernel's argument, it fills the parameters of INPUT, OUTPUT or VIEW.
    """

    slot: str
    layout: Layout

    @property
    def data(self) -> TensorRef:
        return self

    @property
    def address(self) -> Address:
        return Address(self.slot, self.layout.offset)

    @property
    def offset(self) -> int:
        return self.layout.offset

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def kind(self) -> int:
        return KINDS.index(self.dtype)

    def view(
        self, shape: Shape, strides: Shape, skip: int = 0, dtype: DType | None = None
    ) -> TensorRef:
        """Another tensor in the same memory, which starts ``skip`` bytes later."""
        storage, offset = self.layout.storage, self.offset + skip
        dtype = self.dtype if dtype is None else dtype
        return TensorRef(self.slot, layout_of(storage, offset, shape, strides, dtype))

    def item(self, index: int) -> TensorRef:
        return self.view(self.shape[1:], self.strides[1:], index * self.strides[0])

    def transpose(self, *axes: int) -> TensorRef:
        return self.view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))


@dataclass(frozen=True)
class ImageRef:
    """An image in a plan."""

    slot: str


class ImageInfo(NamedTuple):
    """What a plan knows about an image. The first five fields are as OpenCL reports them."""

    context: int
    type: int
    flags: int
    channel_order: int
    channel_type: int
    width: int
    height: int


class _Absent:
    """The argument for a VIEW that has no tensor."""

    data, offset, strides, kind = None, 0, (), -1


ABSENT = _Absent()
