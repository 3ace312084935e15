"""``Steps``: all that generated code does for one kind of card, recorded one step after another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from clbridge.compiler.passes.launches import STATUS
from clbridge.formulas import Formula, variable
from clbridge.frames.format import FrameFormat
from clbridge.native.cards import Card
from clbridge.plans.commands import Address, Command, Constant, Copy, Fill, Flush
from clbridge.plans.layout import NO_STORAGE, DType, Layout, Shape, layout_of, sliced
from clbridge.plans.plan import Check, Plan
from clbridge.plans.programs import Kernel
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef

_BYTE = np.dtype(np.uint8)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class NoValues(Exception):
    """Something has asked for the values of a tensor that will exist only in a C host."""


class Ref(TensorRef):
    """A tensor whose lengths may be formulas. It can stand in for a ``Tensor`` that is not read."""

    __slots__ = ()

    @staticmethod
    def at(slot: Any, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Ref:
        if not any(isinstance(n, Formula) for n in (offset, *shape, *strides)):
            return Ref(slot, layout_of(NO_STORAGE, offset, shape, strides, dtype))
        nbytes = math.prod(shape) * dtype.itemsize
        return Ref(
            slot, Layout(NO_STORAGE, offset, shape, strides, dtype, nbytes, 0, 0, 1, True, False)
        )

    @staticmethod
    def dense(slot: Any, shape: Shape, dtype: DType) -> Ref:
        strides = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        return Ref.at(slot, 0, shape, tuple(strides), dtype)

    def view(self, shape: Shape, strides: Shape, skip: int = 0, dtype: DType | None = None) -> Ref:
        dtype = self.dtype if dtype is None else dtype
        return Ref.at(self.slot, self.offset + skip, shape, strides, dtype)

    def transpose(self, *axes: Any) -> Any:
        return TensorRef.transpose(self, *(axes[0] if len(axes) == 1 else axes))

    def __getitem__(self, index: Any) -> Ref:
        parts = index if isinstance(index, tuple) else (index,)
        key = tuple((p.start, p.stop, p.step) if isinstance(p, slice) else p for p in parts)
        return Ref(self.slot, sliced(self.layout, key))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get(self) -> Any:
        raise NoValues


class TensorPort(NamedTuple):
    """A tensor that the host binds. ``role`` is "input", "output" or "state"."""

    name: str
    role: str
    ref: TensorRef


class FramePort(NamedTuple):
    name: str
    role: str
    fmt: FrameFormat
    #: Which of its "size", "matrix" and "range" the host may leave out.
    stated: frozenset[str]


class Setting(NamedTuple):
    name: str
    initial: float
    lowest: float = -_LARGEST_FLOAT
    highest: float = _LARGEST_FLOAT


class Loop(NamedTuple):
    """As a ``Repeat`` from 0, whose number of rounds is a formula."""

    counter: str
    rounds: int
    commands: list[Command]


class Steps(Recorder):
    """Every tensor starts as scratch memory. ``publish`` makes it the host's."""

    def __init__(self, card: Card, operands: Mapping[str, Ref] | None = None) -> None:
        super().__init__(card.profile, {})
        self.card = card
        self.ports: list[TensorPort | FramePort] = []
        self.settings: list[Setting] = []
        #: Formulas that must be 0 for a frame, each with its message.
        self.limits: list[tuple[Any, str]] = []
        self.result_size: tuple[int, int] = (0, 0)
        self.checks: tuple[Check, ...] = ()
        self.faults: list[str] = []
        #: The bytes of each slot that the host does not bind.
        self.sizes: dict[str, int] = {}
        self.use(operands or {})

    @property
    def commands(self) -> list[Any]:
        return self._commands

    def use(self, operands: Mapping[str, Ref]) -> Steps:
        """Give these operands to the planner that is called next."""
        self._given, self._made = operands, dict[str, Ref]()
        self.operands = {name: ref.layout for name, ref in operands.items()}
        return self

    def call(
        self,
        plan: Callable[..., None],
        operands: Mapping[str, Ref | None],
        *options: Any,
        stage: str = "",
    ) -> dict[str, Ref]:
        """Record what ``plan(recorder, *options)`` does, and return the results that it makes."""
        self.use({slot: ref for slot, ref in operands.items() if ref is not None})
        plan(self, *options)
        return self._made

    def tensor(self, slot: str, shape: Shape | None = None, dtype: DType = _BYTE) -> Ref:
        return self._given[slot]

    def result(self, slot: str, shape: Shape, dtype: DType) -> Ref:
        if slot in self._given:
            return self._given[slot]
        return self._made.setdefault(slot, self.scratch(shape, dtype))

    def scratch(self, shape: Shape, dtype: Any, slot: str = "") -> Ref:
        ref = Ref.dense(slot or f"step {len(self.sizes)}", shape, np.dtype(dtype))
        self.sizes[ref.slot] = ref.layout.nbytes
        return ref

    def publish(self, name: str, role: str, ref: TensorRef) -> None:
        self.ports.append(TensorPort(name, role, ref))

    def setting(self, name: str, initial: float, *bounds: float) -> Any:
        """A number that ``clb_set`` changes."""
        setting = Setting(name, initial, *bounds)
        self.settings.append(setting._replace(initial=np.clip(initial, *setting[2:]).item()))
        return variable(name)

    def append(self, plan: Plan, faults: list[str]) -> None:
        """Add a model's plan. Its status is not cleared in each run, but once it is reported."""
        self._commands += [
            c for c in plan.commands if not (isinstance(c, Fill) and c.target.slot == STATUS)
        ]
        self.sizes |= {ref.slot: ref.layout.nbytes for ref in plan.scratch}
        self.checks, self.faults = plan.checks, faults

    @contextlib.contextmanager
    def loop(self, counter: str, rounds: int) -> Iterator[int]:
        outer, self._commands = self._commands, []
        yield variable(counter)
        self._commands = [*outer, Loop(counter, rounds, [*self._commands, Flush()])]  # type: ignore[list-item]

    def upload(self, target: Ref, source: Constant, start: int, nbytes: int) -> None:
        """Copy a part of a constant to the start of ``target``."""
        self._commands.append(Copy(target.address, Address(source, start), nbytes))

    def put(self, table: Ref, word: int, values: tuple[int, ...]) -> None:
        """Write up to eight integers, from that word of ``table`` on."""
        out = table.view((), (), 4 * word)
        self.launch(self.helper("put_numbers"), (len(values),), (1,), out=out, values=values)

    def helper(self, name: str, word: int = 4) -> Kernel:
        return self.program("native/tables.cl", {"BYTES": word})[name]
