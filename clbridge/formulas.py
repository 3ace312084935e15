"""Arithmetic on numbers that only a C host will know, such as a frame's size.

Most functions here take plain numbers too, so one piece of code can plan for either kind.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


@dataclass(frozen=True)
class Formula:
    """``pattern`` is C, with ``{}`` for each operand. Without operands, it is a variable's name."""

    pattern: str
    operands: tuple[Any, ...] = ()
    #: What the generated code calls it.
    name: str = field(default="", compare=False)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name or self.pattern} is not known until the code runs")

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else Formula("({} + {})", (self, other))

    def __sub__(self, other: Any) -> Any:
        return self if other == 0 else Formula("({} - {})", (self, other))

    def __rsub__(self, other: Any) -> Any:
        return Formula("({} - {})", (other, self))

    def __neg__(self) -> Any:
        return 0 - self

    def __mul__(self, other: Any) -> Any:
        return 0 if other == 0 else self if other == 1 else Formula("({} * {})", (self, other))

    def __truediv__(self, other: Any) -> Any:
        return Formula("({} / {})", (self, other))

    def __floordiv__(self, other: Any) -> Any:
        return self if other == 1 else Formula("clb_quotient({}, {})", (self, other))

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rshift__(self, bits: int) -> Any:
        return self // 2**bits

    def __lt__(self, other: Any) -> Any:
        return Formula("({} < {})", (self, other))

    def __gt__(self, other: Any) -> Any:
        return Formula("({} > {})", (self, other))

    __radd__, __rmul__ = __add__, __mul__


def variable(name: str) -> Any:
    return Formula(name)


def named(name: str, value: Any) -> Any:
    """Name a value, so that the generated code is easier to read."""
    derived = isinstance(value, Formula) and value.operands
    return Formula(value.pattern, value.operands, name) if derived else value


def where(condition: Any, then: _T, otherwise: _T) -> _T:
    if isinstance(condition, Formula):
        return cast(_T, Formula("({} ? {} : {})", (condition, then, otherwise)))
    return then if condition else otherwise


def lesser(a: int, b: int) -> int:
    return cast(int, Formula("clb_min({}, {})", (a, b))) if _is_open(a, b) else min(a, b)


def greater(a: int, b: int) -> int:
    return cast(int, Formula("clb_max({}, {})", (a, b))) if _is_open(a, b) else max(a, b)


def is_among(value: Formula, choices: list[int]) -> Any:
    """1 if ``value`` is one of the ``choices``, and otherwise 0."""
    tests = " || ".join(f"{{0}} == {choice}" for choice in choices)
    return Formula(f"({tests})", (value,))


def _is_open(*values: Any) -> bool:
    return any(isinstance(value, Formula) for value in values)
