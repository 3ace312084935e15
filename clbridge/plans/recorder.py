"""``Recorder``: an operation makes its plan with it, from a profile and its operands' layouts."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from clbridge.formulas import Formula
from clbridge.integers import round_up
from clbridge.plans import programs
from clbridge.plans.commands import (
    Address,
    Argument,
    Command,
    Computed,
    Constant,
    Copy,
    Fill,
    Flush,
    ImageCopy,
    Launch,
    LayerInfo,
    Number,
    Repeat,
)
from clbridge.plans.layout import (
    DType,
    Layout,
    Shape,
    Storage,
    check_disjoint,
    check_fits,
    check_kernel_access,
    dense_layout,
    new_layout,
)
from clbridge.plans.plan import Plan
from clbridge.plans.profile import Profile
from clbridge.plans.programs import Grid, Kernel, Program
from clbridge.plans.references import ImageInfo, ImageRef, TensorRef
from clbridge.symbolic import opaque

#: The most operations in one launch, and in one submission. Windows resets a GPU that spends two
#: seconds on either.
MAX_WORK = 10**10
MAX_SUBMITTED_WORK = 5 * MAX_WORK

_BYTE = np.dtype(np.uint8)

#: What a plan knows about an operand. A plain buffer has only its storage, and no shape.
Description: TypeAlias = Layout | Storage | ImageInfo


class Recorder:
    """``context`` is the handle of the context that the operands must belong to."""

    def __init__(
        self, profile: Profile, operands: Mapping[str, Description], context: int = 0
    ) -> None:
        self.profile, self.operands, self.context = profile, operands, context
        #: The tensors that the commands have read and written so far.
        self.reads: dict[TensorRef, None] = {}
        self._writes: dict[TensorRef, None] = {}
        #: The layer of a model that new launches belong to.
        self.layer: LayerInfo | None = None
        self._commands: list[Command] = []
        self._scratch: list[TensorRef] = []
        self._results: list[TensorRef] = []
        self._unflushed = 0

    def tensor(self, slot: str, shape: Shape | None = None, dtype: DType = _BYTE) -> TensorRef:
        """Return a checked operand. ``shape`` and ``dtype`` apply only to a plain buffer."""
        found = self.operands.get(slot)
        if isinstance(found, Storage):
            found = dense_layout(found, (found.size,) if shape is None else shape, dtype)
        if isinstance(found, ImageInfo):
            raise TypeError(
                f"{slot} is an Image, whose bytes cannot be addressed. "
                "Copy it to a buffer with cl.enqueue_copy."
            )
        if found is None:
            raise TypeError(f"{slot} must be a Tensor, a pyopencl Array or a cl.Buffer, got None")
        check_fits(slot, found, self.context)
        return TensorRef(slot, found)

    def input(self, slot: str, shape: Shape | None = None, dtype: DType = _BYTE) -> TensorRef:
        """An operand that a kernel can read an element at a time."""
        found = self.tensor(slot, shape, dtype)
        if not found.layout.aligned:
            raise ValueError(
                f"{slot} has an offset or strides that are not multiples of its "
                f"{found.dtype.itemsize}-byte elements. Pass a copy() of it, which is aligned."
            )
        return found

    def output(self, slot: str, shape: Shape | None = None, dtype: DType = _BYTE) -> TensorRef:
        """An operand that the call returns as a tensor."""
        found = self.tensor(slot, shape, dtype)
        if isinstance(self.operands[slot], Storage):
            self._results.append(found)
        return found

    def result(self, slot: str, shape: Shape, dtype: DType) -> TensorRef:
        """A dense output. It gets new memory unless the caller has passed some."""
        if slot not in self.operands:
            self._results.append(self._new(slot, shape, dtype))
            return self._results[-1]
        found = self.output(slot, shape, dtype)
        if (found.dtype, found.shape) != (dtype, shape):
            raise (TypeError if found.dtype != dtype else ValueError)(
                f"{slot} must be {dtype}{list(shape)}, got {found.dtype}{list(found.shape)}. Pass "
                "a tensor of that dtype and shape, or let the call allocate its result."
            )
        if not found.layout.dense:
            raise ValueError(
                f"{slot} must be contiguous and aligned to its elements, but has strides "
                f"{found.strides} at offset {found.offset}. Pass a whole tensor, or a slice along "
                "its first axis."
            )
        return found

    def scratch(self, shape: Shape, dtype: Any, slot: str = "") -> TensorRef:
        """Uninitialised memory for one run. Plans share it."""
        slot = slot or f"scratch {len(self._scratch)}"
        self._scratch.append(self._new(slot, shape, np.dtype(dtype)))
        return self._scratch[-1]

    def _new(self, slot: str, shape: Shape, dtype: DType) -> TensorRef:
        self.profile.check_allocation(math.prod(shape) * dtype.itemsize)
        return TensorRef(slot, new_layout(shape, dtype))

    def program(self, file: str, macros: Mapping[str, int]) -> Program:
        return programs.program(self.profile, file, macros)

    def launch(
        self,
        kernel: Kernel,
        grid: Grid,
        group: Grid,
        /,
        *,
        work: int = 0,
        **given: Any,
    ) -> None:
        """Add a launch, unless ``grid`` is empty. The grid is rounded up to whole work groups.

        An argument fills the parameter of the same name. If there is no such parameter, the
        argument's attributes fill the parameters called ``name_attribute``.

        Given the ``work`` of one work item, in operations, a long launch is split into several.
        Its kernel may then ask for global ids, but not for group ids or the global size.
        """
        grid = tuple(map(round_up, grid, group))
        if 0 in grid:
            return
        arguments = tuple([get(self, given) for get in _getters(kernel, tuple(given))])
        long = work * math.prod(grid) > MAX_WORK
        for origin, part in _split(grid, group, MAX_WORK // work) if long else [(None, grid)]:
            self._unflushed += work * math.prod(part)
            if self._unflushed > MAX_SUBMITTED_WORK:
                self._commands.append(Flush())
                self._unflushed = work * math.prod(part)
            self._commands.append(Launch(kernel, part, group, origin, arguments, self.layer))

    def pointer(self, value: Any, *, write: bool) -> Address | None:
        """Return the argument for a kernel's pointer or image, and note how it is used."""
        if value is None or type(value) is Address:
            return value
        if isinstance(value, TensorRef):
            (self._writes if write else self.reads)[value] = None
            if value.slot in self.operands:
                check_kernel_access(value.slot, value.layout, write=write)
        return Address(value if isinstance(value, Constant) else value.slot)

    def fill(self, target: TensorRef, byte: int) -> None:
        """Set every byte of a dense tensor in a buffer."""
        self._writes[target] = None
        self._commands.append(Fill(target.address, target.layout.nbytes, byte))

    def copy(self, target: TensorRef, source: TensorRef, start: int) -> None:
        """Fill a dense tensor with the bytes of ``source``'s buffer, from byte ``start`` on."""
        self._writes[target] = self.reads[source] = None
        size = target.layout.nbytes
        self._commands.append(Copy(target.address, Address(source.slot, start), size))

    def copy_image(
        self,
        rows: TensorRef,
        image: ImageRef,
        origin: tuple[int, int],
        region: tuple[int, int],
        *,
        to_image: bool = False,
    ) -> None:
        """Copy a rectangle of an image to dense scratch memory, or from it."""
        size = rows.layout.nbytes
        self._commands.append(ImageCopy(rows.address, size, image.slot, origin, region, to_image))

    @contextlib.contextmanager
    def repeat(self, name: str, values: range) -> Iterator[Number]:
        """Run the commands of the block once for each value. It yields their counter."""
        outer, self._commands = self._commands, []
        unflushed, self._unflushed = self._unflushed, 0
        yield Number(name)
        unflushed += self._unflushed * len(values)
        if values and self._commands:
            if unflushed > MAX_SUBMITTED_WORK:
                self._commands.append(Flush())
                unflushed = 0
            outer.append(Repeat(Number(name), values, tuple(self._commands)))
        self._commands, self._unflushed = outer, unflushed

    def finish(self) -> Plan:
        """Check what the commands do to the caller's memory, and return them."""
        writes = [ref for ref in self._writes if ref.slot in self.operands]
        written = {ref.slot for ref in writes}
        inputs = [r for r in self.reads if r.slot in self.operands and r.slot not in written]
        check_disjoint(
            [(ref.slot, ref.layout) for ref in writes], [(ref.slot, ref.layout) for ref in inputs]
        )
        outputs = writes + [ref for ref in self._results if ref.slot not in written]
        commands, results, scratch = self._commands, self._results, self._scratch
        return Plan(tuple(commands), tuple(inputs), tuple(outputs), tuple(results), tuple(scratch))


_Getter: TypeAlias = Callable[[Recorder, Mapping[str, Any]], Argument]


@functools.lru_cache(maxsize=4 * programs.MAX_PROGRAMS)
def _getters(kernel: Kernel, names: tuple[str, ...]) -> list[_Getter]:
    """For each parameter, the function that finds its argument among those with these names."""
    getters, unused = [], set(names)
    for parameter in kernel.parameters:
        name, attribute = parameter.name, ""
        if name not in names:
            name, _, attribute = name.rpartition("_")
        if name not in names:
            raise TypeError(f"The launch of {kernel.name} has no argument for {parameter.name}")
        unused.discard(name)
        getters.append(_getter(parameter, name, attribute))
    if unused:
        raise TypeError(f"The kernel {kernel.name} has no parameter {', '.join(unused)}")
    return getters


def _getter(parameter: programs.Parameter, name: str, attribute: str) -> _Getter:
    if parameter.type is None:
        return lambda recorder, given: recorder.pointer(
            getattr(given[name], attribute) if attribute else given[name], write=parameter.writable
        )
    pack = opaque(programs.packer(parameter.type))

    def offset(recorder: Recorder, given: Mapping[str, Any]) -> Argument:
        tensor = given[name]
        if type(tensor.offset) is Number:
            return tensor.offset
        if isinstance(tensor.data, Address | TensorRef):
            return Address(tensor.data.slot, tensor.offset)
        return pack(tensor.offset)

    def number(recorder: Recorder, given: Mapping[str, Any]) -> Argument:
        value = getattr(given[name], attribute) if attribute else given[name]
        try:
            return value if type(value) is Number else pack(value)
        except (struct.error, TypeError):
            lanes = tuple(value) if np.iterable(value) else (value,)
            if not any(isinstance(lane, Formula) for lane in lanes):
                raise
            return Computed(lanes)

    return offset if attribute == "offset" else number


def _split(grid: Grid, group: Grid, most: int) -> Iterator[tuple[Grid, Grid]]:
    """Yield the origin and size of each part. It has up to ``most`` work items, or one group."""
    part = list(grid)
    for axis in reversed(range(len(grid))):
        others = math.prod(part) // part[axis]
        part[axis] = min(grid[axis], max(most // others // group[axis], 1) * group[axis])
    for origin in itertools.product(*map(range, [0] * len(grid), grid, part)):
        yield origin, tuple(min(p, g - o) for p, g, o in zip(part, grid, origin, strict=True))
