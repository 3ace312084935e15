"""Spelling things in C. Whatever a model or a user has named stays text."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from clbridge.formulas import Formula

_ESCAPES = {ord("\n"): r"\n", ord('"'): r"\"", ord("\\"): r"\\", ord("?"): r"\?"}
#: C99 promises only 4,095 characters in a string.
LONGEST_STRING = 4000


def string(text: str | None) -> str:
    if text is None:
        return "NULL"
    content = text.encode(errors="replace")
    if b"\0" in content or len(content) > LONGEST_STRING:
        raise ValueError(f"{text[:40]!r} is too long for a string in C, or has a NUL. Rename it.")
    letters = (_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in content)
    return f'"{"".join(letters)}"'


def comment(text: str) -> str:
    plain = re.sub(r"[^ -~]|[*?\\]", "_", text)
    return f"/* {plain} */"


def braces(*items: Any) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def wrapped(items: Iterable[Any]) -> list[str]:
    """Fill lines with the items, and break none of them."""
    text = " ".join(f"{item},".replace(" ", "\0") for item in items)
    lines = textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


class Numbers:
    """The array of a pipeline's numbers, and the function that derives those that are not given."""

    def __init__(self) -> None:
        self._given: dict[str, int] = {}
        self._derived: dict[tuple[Any, ...], int] = {}
        self.count = 0

    def given(self, name: str) -> int:
        if name not in self._given:
            self._given[name] = self.count
            self.count += 1
        return self._given[name]

    def index(self, *values: Any) -> int:
        """Where these values lie, one after another."""
        first = values[0]
        if len(values) == 1 and isinstance(first, Formula) and not first.operands:
            return self.given(first.pattern)
        if values not in self._derived:
            self._derived[values] = self.count
            self.count += len(values)
        return self._derived[values]

    def size(self, value: Any) -> str:
        """As a clb_size."""
        return f"CLB_NUMBER({self.index(value)})" if isinstance(value, Formula) else str(int(value))

    def statements(self) -> list[str]:
        """The function's body. A formula that has a name or several users gets a variable."""
        uses: collections.Counter[Formula] = collections.Counter()
        names: dict[Formula, str] = {}
        lines: list[str] = []

        def count(value: Any) -> None:
            if isinstance(value, Formula):
                uses[value] += 1
                for operand in value.operands if uses[value] == 1 else ():
                    count(operand)

        def spell(value: Any) -> str:
            if not isinstance(value, Formula):
                return repr(int(value) if value == int(value) else float(value))
            if value not in names:
                if value.operands:
                    text, name = value.pattern.format(*map(spell, value.operands)), value.name
                    if not name and uses[value] == 1:
                        return text
                else:
                    text, name = f"n[{self.given(value.pattern)}]", value.pattern
                taken = not name or name in names.values()
                names[value] = f"{name or 'part'}_{len(names)}" if taken else name
                lines.append(f"const double {names[value]} = {_bare(text)};")
            return names[value]

        for values in self._derived:
            for value in values:
                count(value)
        results = [
            f"n[{first + lane}] = {_bare(spell(value))};"
            for values, first in self._derived.items()
            for lane, value in enumerate(values)
            if value != 0
        ]
        return [*lines, *results] or ["(void)n;"]


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text
