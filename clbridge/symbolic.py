"""Running a function once on symbolic sizes, to get a quick one that does only its arithmetic.

A ``Size`` stands in for an integer. It has a value, and writes each operation on it into a trace as
a line of Python. Whatever reveals something about the value, such as a comparison or a conversion
to ``int``, writes a guard too. So the trace is right for any arguments that pass its guards.

The lines hold only operators, integers and names of their own. Other objects are in a table.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_VARIABLE = re.compile(r"\bv\d+")
_active: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("trace", default=None)


class _StandIn:
    """A value that another run of the trace may change. ``name`` is its variable."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: _Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value


class _Array(_StandIn):
    """Stands in for a NumPy array or scalar, which can only be had by tying the trace to it."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        known = self.trace.spell((self.value.shape, self.value.tobytes()))
        self.trace.guard(f"({self.name}.shape, {self.name}.tobytes()) == {known}")
        return np.asarray(self.value, dtype)

    def __float__(self) -> float:
        return float(np.asarray(self))


def _arithmetic(symbol: str, function: Any, neutral: int | None, swapped: bool = False) -> Any:
    def apply(self: Size, other: Any) -> Any:
        if isinstance(other, Size):
            name, value = other.name, other.value
        elif not isinstance(other, int):
            return function(other, int(self)) if swapped else function(int(self), other)
        elif other == neutral:
            return self
        else:
            name, value = f"({other:d})", other
        if swapped:
            return self.trace.size(f"{name} {symbol} {self.name}", function(value, self.value))
        return self.trace.size(f"{self.name} {symbol} {name}", function(self.value, value))

    return apply


def _comparison(symbol: str, function: Any) -> Any:
    def compare(self: Size, other: Any) -> Any:
        if other is self:
            return function(0, 0)
        if not isinstance(other, Size | int):
            return function(int(self), other) if np.isscalar(other) else NotImplemented
        name, value = (other.name, other.value) if isinstance(other, Size) else (int(other), other)
        result = function(self.value, value)
        self.trace.guard(f"{'' if result else 'not '}{self.name} {symbol} {name}")
        return result

    return compare


class Size(_StandIn):
    """It is no ``int``, so that not even NumPy or a built-in can read its value unnoticed."""

    __slots__ = ()

    __add__ = __radd__ = _arithmetic("+", operator.add, 0)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul, 1)
    __sub__ = _arithmetic("-", operator.sub, 0)
    __floordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__ = _arithmetic("%", operator.mod, None)
    __rsub__ = _arithmetic("-", operator.sub, None, swapped=True)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, None, swapped=True)
    __rmod__ = _arithmetic("%", operator.mod, None, swapped=True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.trace.guard(f"{self.name} == {self.value}")
        return int(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        return str(int(self))

    def __hash__(self) -> int:
        """Unlike that of its value, so that no cache mixes it with integers or other traces."""
        return hash((self.value, self.trace))


class _Trace:
    def __init__(self) -> None:
        #: Each expression or guard once, in order, with its variable if it has one.
        self._lines: dict[str, str] = {}
        self._sizes: dict[str, Size] = {}
        self._table: dict[str, Any] = {}
        #: By ``id``: each object that has been spelt, its name, and whether it holds a stand-in.
        self._spelt: dict[int, tuple[Any, str, bool]] = {}

    def clear(self) -> None:
        """Free what is recorded. A cache may keep a size alive, and may even compare it later."""
        for held in self._lines, self._sizes, self._table, self._spelt:
            held.clear()

    def guard(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = ""

    def _assign(self, expression: str) -> str:
        return self._lines.setdefault(expression, f"v{len(self._lines)}")

    def size(self, expression: str, value: int) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = Size(self, self._assign(expression), value)
        return self._sizes[expression]

    def lift(self, expression: str, value: Any) -> Any:
        """Return a stand-in for what ``expression`` gives, which now is ``value``.

        Integers, bytes and arrays may change. What holds them, and any other value, may not.
        """
        if type(value) is int:
            return self.size(expression, value)
        name = self._assign(expression)
        if isinstance(value, bytes):
            return _StandIn(self, name, value)
        if isinstance(value, np.ndarray | np.generic):
            self.guard(f"{name}.dtype == {self.spell(value.dtype)}")
            return _Array(self, name, value)
        parts: list[Any]
        if isinstance(value, tuple | list):
            self.guard(f"type({name}) is {self.spell(type(value))} and len({name}) == {len(value)}")
            parts = [self.lift(f"{name}[{n}]", x) for n, x in enumerate(value)]
        elif isinstance(value, dict):
            self.guard(f"list({name}) == {self.spell(list(value))}")
            parts = [(k, self.lift(f"{name}[{self.spell(k)}]", x)) for k, x in value.items()]
        elif dataclasses.is_dataclass(type(value)):
            self.guard(f"type({name}) is {self.spell(type(value))}")
            parts = [self.lift(f"{name}.{field}", x) for field, x in _fields(value).items()]
        else:
            self.guard(f"{name} == {self.spell(value)}")
            return value
        lifted = _like(value, parts)
        self._spelt[id(lifted)] = lifted, name, True
        return lifted

    def spell(self, value: Any) -> str:
        """Return an expression that gives ``value`` as another run of the trace has it."""
        return self._spell(value)[0]

    def _spell(self, value: Any) -> tuple[str, bool]:
        if isinstance(value, _StandIn):
            assert value.trace is self
            return value.name, True
        if type(value) is int or value is None:
            return str(value), False
        changeable = isinstance(value, list | dict)
        if changeable or id(value) not in self._spelt:
            parts = [self._spell(part) for part in _parts(value)]
            if varies := any(varying for _, varying in parts):
                name = self._construct(value, [text for text, _ in parts])
            else:
                name = f"c{len(self._table)}"
                self._table[name] = value.copy() if changeable else value
            self._spelt[id(value)] = value, name, varies
        return self._spelt[id(value)][1:]

    def _construct(self, value: Any, parts: list[str]) -> str:
        kind, listed = self.spell(type(value)), "".join(f"{text}, " for text in parts)
        if type(value) is tuple:
            return self._assign(f"({listed})")
        if isinstance(value, tuple):
            return self._assign(f"new({kind}, ({listed}))")
        if isinstance(value, list | dict):
            given = f"({listed})"
        else:
            given = ", ".join(map("{}={}".format, _fields(value), parts))
        # The comment keeps it apart from an equal object.
        return self._assign(f"{kind}({given})  # {len(self._lines)}")

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        spelt = [self._spell(x) for x in (*arguments, *keywords.values())]
        token = _active.set(None)
        try:
            plain = _rebuilt((arguments, keywords), lambda x: x.value)
            result = function(*plain[0], **plain[1])
        finally:
            _active.reset(token)
        if not any(varies for _, varies in spelt):
            return result
        names = [""] * len(arguments) + [f"{name}=" for name in keywords]
        listed = ", ".join(name + text for name, (text, _) in zip(names, spelt, strict=True))
        return self.lift(f"{self.spell(function)}({listed})", result)

    def finish(self, result: Any) -> Callable[..., Any]:
        """Make the function, without the variables that neither it nor a guard needs."""
        lines = [f"return {self.spell(result)}"]
        needed = set(_VARIABLE.findall(lines[0]))
        for text, name in reversed(self._lines.items()):
            if not name or name in needed:
                lines.append(f"{name} = {text}" if name else text)
                needed.update(_VARIABLE.findall(text))
        names = self._table | {"new": tuple.__new__}
        exec("\n    ".join(["def replay(*given):", *reversed(lines)]), names)
        return cast(Callable[..., Any], names.pop("replay"))


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return list(value.items())
    return list(_fields(value).values()) if dataclasses.is_dataclass(type(value)) else ()


def _like(model: Any, parts: list[Any]) -> Any:
    if isinstance(model, tuple):
        return tuple.__new__(type(model), parts)
    return type(model)(parts) if isinstance(model, list | dict) else type(model)(*parts)


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with what ``change`` makes of each stand-in in it."""
    if isinstance(value, _StandIn):
        return change(value)
    parts = _parts(value)
    changed = [_rebuilt(part, change) for part in parts]
    return value if all(map(operator.is_, parts, changed)) else _like(value, changed)


def alike(a: Any, b: Any) -> bool:
    """Whether two pieces of plain data hold the same values."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    ours, theirs = _parts(a), _parts(b)
    if not ours:
        return bool(a == b)
    return type(a) is type(b) and len(ours) == len(theirs) and all(map(alike, ours, theirs))


def fixed(value: _T) -> _T:
    """Return the value with plain integers in it. A trace then holds only for those."""
    if _active.get() is None:
        return value
    return cast(_T, _rebuilt(value, lambda x: int(x) if isinstance(x, Size) else np.asarray(x)))


def opaque(function: _F) -> _F:
    """Mark a pure function that a trace calls again, instead of following its arithmetic."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if (trace := _active.get()) is None:
            return function(*arguments, **keywords)
        return trace.call(function, arguments, keywords)

    return cast(_F, wrapper)


def traced(function: Callable[..., _T], *arguments: Any) -> Callable[..., _T | None]:
    """Return a function that gives the same results, or None if its arguments fail a guard.

    The result must be plain data: tuples, lists, dicts and dataclasses.
    """
    token = _active.set(trace := _Trace())
    try:
        return trace.finish(function(*trace.lift("given", arguments)))
    finally:
        _active.reset(token)
        trace.clear()
