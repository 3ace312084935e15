"""What the plans of one compiled model share. Equal things are stored once."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator

from clbridge.native.text import LONGEST_STRING, Numbers, braces, comment, string, wrapped
from clbridge.plans.commands import (
    Constant,
)
from clbridge.plans.programs import Program, source_of


class Weights:
    """The file of all constants. Equal ones are stored once, whichever plan they come from."""

    START = b"clbridge weights"

    def __init__(self) -> None:
        self.content = bytearray(self.START)
        self._places: dict[bytes, int] = {}
        self._known: dict[Constant, int] = {}

    def place(self, constant: Constant) -> int:
        if constant not in self._known:
            data = constant.array.tobytes()
            if (key := hashlib.sha256(data).digest()) not in self._places:
                self._places[key] = len(self.content)
                self.content += data + bytes(-len(data) % 16)
            self._known[constant] = self._places[key]
        return self._known[constant]


class Pools:
    """The arrays, programs, arguments and numbers that commands refer to by index."""

    def __init__(self, name: str, weights: Weights) -> None:
        self._name, self.weights, self.numbers = name, weights, Numbers()
        #: Each array's name, by its C type and its lines.
        self.definitions: dict[tuple[str, tuple[str, ...]], str] = {}
        #: The pieces of the programs' sources, and the order in which they are put together.
        self.texts: dict[str, int] = {}
        self.order: list[int] = []
        self.programs: dict[Program, tuple[int, str]] = {}
        self.words: dict[bytes, int] = {}
        self.argument_lines: list[str] = []
        self._arguments: dict[tuple[str, ...], int] = {}
        self._word_count = self._argument_count = 0
        #: How the commands use each port's buffers.
        self.uses: dict[int, set[str]] = {}

    def array(self, kind: str, what: str, lines: Iterable[str]) -> str:
        """Define an array, unless an equal one exists, and return its name."""
        if not (lines := tuple(lines)):
            return "NULL"
        number = sum(
            name.startswith(f"clb_{self._name}_{what}") for name in self.definitions.values()
        )
        return self.definitions.setdefault((kind, lines), f"clb_{self._name}_{what}{number or ''}")

    def program(self, program: Program) -> int:
        if program not in self.programs:
            first, options = len(self.order), " ".join(program.options[:-1])
            self.order += [self.texts.setdefault(t, len(self.texts)) for t in _pieces(program)]
            digest = hashlib.sha256(f"{options}\n{program.source}".encode()).hexdigest()[:32]
            texts = map(string, (digest, program.file, options))
            entry = braces(*texts, first, len(self.order) - first)
            self.programs[program] = len(self.programs), entry
        return self.programs[program][0]

    def constant(self, kind: str, content: bytes) -> str:
        if kind in ("int", "long"):
            value = int.from_bytes(content, "little", signed=True)
            if abs(value) < 2**31:
                return braces(f"CLB_{kind.upper()}", len(content), value)
        if content not in self.words:
            self.words[content] = self._word_count
            self._word_count += len(content) // 4
        return braces("CLB_WORDS", len(content), self.words[content])

    def arguments(self, title: str, arguments: tuple[str, ...]) -> int:
        if arguments not in self._arguments:
            self._arguments[arguments] = self._argument_count
            self.argument_lines += comment(f"{self._argument_count}: {title}"), *wrapped(arguments)
            self._argument_count += len(arguments)
        return self._arguments[arguments]


def _pieces(program: Program) -> Iterator[str]:
    """Cut a source where its files and its generated code meet, so that programs share the rest."""
    for part in re.split(r"(?m)^(?=#line )|^(GENERATED)\n", source_of(program.file)):
        lines = (f"{program.generated}\n" if part == "GENERATED" else part or "").splitlines(True)
        piece = ""
        for line in lines:
            if len(piece + line) > LONGEST_STRING:
                yield piece
                piece = ""
            piece += line
        if piece:
            yield piece
