"""Programs as text: the files in ``clbridge._kernels``, their options and their parameters."""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from clbridge.plans.profile import Profile

MAX_PROGRAMS = 256
#: A program's last option, by whether the device can round a division correctly.
DIVISION = {True: "-cl-fp32-correctly-rounded-divide-sqrt", False: "-DINEXACT_DIVISION=1"}

Grid: TypeAlias = tuple[int, ...]

_STRUCT_CODES = {"int": "i", "long": "q", "float": "f"}


class Parameter(NamedTuple):
    """A kernel's parameter, as its source declares it."""

    name: str
    #: Such as ``"long4"``. It is None for a pointer or an image.
    type: str | None
    writable: bool


@functools.cache
def packer(kind: str) -> Callable[[Any], bytes]:
    """Packs a number or a vector as the driver takes it. A short vector is padded with zeros."""
    scalar = kind.rstrip("0123456789")
    lanes = int(kind.removeprefix(scalar) or 1)
    pack, zeros = struct.Struct(f"={lanes}{_STRUCT_CODES[scalar]}").pack, (0,) * lanes
    if kind == "float":  # Unlike struct, ctypes makes a number that is too large infinite.
        return lambda value: bytes(ctypes.c_float(value))
    return pack if lanes == 1 else lambda values: pack(*values, *zeros[len(values) :])


@dataclass(frozen=True)
class Program:
    """All that a compiler is given: ``file``, with ``generated`` in place of its line GENERATED."""

    file: str
    options: tuple[str, ...]
    generated: str = ""

    @property
    def source(self) -> str:
        return source_of(self.file).replace("\nGENERATED\n", f"\n{self.generated}\n")

    def __getitem__(self, name: str) -> Kernel:
        return _kernel(self, name)


class Kernel(NamedTuple):
    program: Program
    name: str
    parameters: tuple[Parameter, ...]

    def __hash__(self) -> int:
        program = self.program
        return hash((program.options, program.generated, self.name))


@functools.lru_cache(maxsize=4 * MAX_PROGRAMS)
def _kernel(program: Program, name: str) -> Kernel:
    return Kernel(program, name, parameters_of(program.source, name))


def program(
    profile: Profile,
    file: str,
    macros: Mapping[str, int],
    generated: str = "",
    flags: tuple[str, ...] = (),
) -> Program:
    """Macros are integers, so that no user's text can reach the compiler."""
    return _program(file, tuple(macros.items()), profile.exact_division, generated, flags)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _program(
    file: str,
    macros: tuple[tuple[str, int], ...],
    exact_division: bool,
    generated: str,
    flags: tuple[str, ...],
) -> Program:
    # Without -w, PoCL prints a count of its warnings to standard error. A CPU without AVX-512 gets
    # dozens.
    options = ("-w", *(f"-D{name}={int(value)}" for name, value in macros), *flags)
    return Program(file, (*options, DIVISION[exact_division]), generated)


@functools.cache
def source_of(file: str) -> str:
    """Read a file, and inline each of its includes once.

    A driver's own include path breaks on spaces and accents.
    """
    seen = set()

    def lines(name: str) -> Iterator[str]:
        seen.add(name)
        yield f'#line 1 "{name}"'
        text = _kernel_folder().joinpath(name).read_text("utf-8")
        for number, line in enumerate(text.splitlines(), 1):
            if include := re.fullmatch(r'#include "(.+)"', line):
                yield from () if include[1] in seen else lines(include[1])
                line = f'#line {number + 1} "{name}"'
            yield line

    return "\n".join(lines(file)) + "\n"


def parameters_of(source: str, kernel: str) -> tuple[Parameter, ...]:
    """Read a kernel's parameters from its source. A macro may stand for several of them.

    A driver can tell them too, but not for a program that comes from a cache of binaries.
    """
    source = source.replace("\\\n", " ")
    definitions = re.findall(r"^#define (\w+)(?:\((\w+)\))? (.*)", source, re.MULTILINE)
    macros = {name: (formal, body) for name, formal, body in definitions}

    def expand(declarations: str) -> Iterator[Parameter]:
        for declaration in declarations.split(","):
            first, *others = words = re.findall(r"\w+|\*", declaration)
            if first in macros:
                formal, body = macros[first]
                body = re.sub(rf"\b{formal}\b", others[0], body) if formal else body
                yield from expand(body.replace("##", ""))
            elif first in ("global", "read_only"):
                yield Parameter(words[-1], None, first == "global" and "const" not in words)
            else:
                yield Parameter(words[-1], first, False)

    (signature, *_) = re.findall(rf"\bvoid {kernel}\(((?:[^()]|\(\w+\))*)\)", source)
    return tuple(expand(signature))


def files_in(folder: str) -> list[str]:
    """The kernel files of a folder, in order, by the names that ``source_of`` takes."""
    names = (entry.name for entry in _kernel_folder().joinpath(folder).iterdir())
    return sorted(f"{folder}/{name}" for name in names if name.endswith(".cl"))


def _kernel_folder() -> Traversable:
    try:
        return importlib.resources.files("clbridge._kernels")
    except ModuleNotFoundError:  # In a clone, Python imports the source and not what is installed.
        return Path(__file__).parents[2] / "kernels"
