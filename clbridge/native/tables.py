"""Writing one model's plans as the constant tables that clbridge.h describes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from clbridge.compiler.passes.launches import STATUS
from clbridge.compiler.units import PROVEN
from clbridge.formulas import Formula, variable
from clbridge.frames.format import pixels_of
from clbridge.native import frames
from clbridge.native.steps import FramePort, Loop, Steps, TensorPort
from clbridge.native.text import LONGEST_STRING, Numbers, braces, comment, string, wrapped
from clbridge.plans.commands import (
    PACKED,
    Address,
    Computed,
    Constant,
    Copy,
    Fill,
    Launch,
    Number,
    Packed,
    Repeat,
)
from clbridge.plans.programs import DIVISION, Parameter, Program, packer, source_of

_IMAGE_TYPES = {
    "uint8": ("CL_UNORM_INT8", "CL_UNSIGNED_INT8"),
    "uint16": ("CL_UNORM_INT16", "CL_UNSIGNED_INT16"),
    "float16": ("CL_HALF_FLOAT",) * 2,
    "float32": ("CL_FLOAT",) * 2,
}
_READ, _WRITTEN, _MEASURED = "CLB_READ", "CLB_WRITTEN", "CLB_MEASURED"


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


class Tables:
    """``plans`` has the same model's steps for each card."""

    def __init__(self, name: str, plans: Sequence[Steps], weights: Weights) -> None:
        self._name, self._first, self.weights = name, plans[0], weights
        self._definitions: dict[tuple[str, tuple[str, ...]], str] = {}
        self.numbers = Numbers()
        self._texts: dict[str, int] = {}
        self._order: list[int] = []
        self._programs: dict[Program, tuple[int, str]] = {}
        self._words: dict[bytes, int] = {}
        self._word_count = self._argument_count = 0
        self._arguments: dict[tuple[str, ...], int] = {}
        self._argument_lines: list[str] = []
        #: How the commands use each port's buffers.
        self.uses: dict[int, set[str]] = {}
        for number, port in enumerate(self._first.ports):
            for given in _numbers_of(number, port):
                self.numbers.given(given)
        self._plans = [_PlanWriter(self, steps).entry() for steps in plans]

    def array(self, kind: str, what: str, lines: Iterable[str]) -> str:
        """Define an array, unless an equal one exists, and return its name."""
        if not (lines := tuple(lines)):
            return "NULL"
        number = sum(
            name.startswith(f"clb_{self._name}_{what}") for name in self._definitions.values()
        )
        return self._definitions.setdefault((kind, lines), f"clb_{self._name}_{what}{number or ''}")

    def program(self, program: Program) -> int:
        if program not in self._programs:
            first, options = len(self._order), " ".join(program.options[:-1])
            self._order += [self._texts.setdefault(t, len(self._texts)) for t in _pieces(program)]
            digest = hashlib.sha256(f"{options}\n{program.source}".encode()).hexdigest()[:32]
            texts = map(string, (digest, program.file, options))
            entry = braces(*texts, first, len(self._order) - first)
            self._programs[program] = len(self._programs), entry
        return self._programs[program][0]

    def constant(self, kind: str, content: bytes) -> str:
        if kind in ("int", "long"):
            value = int.from_bytes(content, "little", signed=True)
            if abs(value) < 2**31:
                return braces(f"CLB_{kind.upper()}", len(content), value)
        if content not in self._words:
            self._words[content] = self._word_count
            self._word_count += len(content) // 4
        return braces("CLB_WORDS", len(content), self._words[content])

    def arguments(self, title: str, arguments: tuple[str, ...]) -> int:
        if arguments not in self._arguments:
            self._arguments[arguments] = self._argument_count
            self._argument_lines += comment(f"{self._argument_count}: {title}"), *wrapped(arguments)
            self._argument_count += len(arguments)
        return self._arguments[arguments]

    def code(self, labels: Sequence[str], size: int, checksum: int) -> str:
        steps, numbers, array = self._first, self.numbers, self.array
        settings = [
            braces(string(s.name), numbers.given(s.name), *map(repr, map(float, s[1:]))) + ","
            for s in steps.settings
        ]
        limits = [f"{braces(numbers.index(f), string(text))}," for f, text in steps.limits]
        result = [numbers.size(side) for side in steps.result_size]
        derive = numbers.statements()
        slots, ports, buffers = self._ports("\n".join(derive))
        words = np.frombuffer(b"".join(self._words), "<u4").tolist()
        texts = (
            "\n    ".join(map(string, text.splitlines(keepends=True))) + ",\n"
            for text in self._texts
        )
        tables = [
            f"{checksum:#010x}",
            array("clb_port", "ports", ports),
            f"{buffers}, {numbers.count}",
            f"clb_{self._name}_derive",
            array("clb_setting", "settings", [*settings, "{NULL, 0, 0, 0, 0}"]),
            array("clb_limit", "limits", [*limits, "{0, NULL}"]),
            ", ".join(result),
            array("char *const", "texts", texts),
            array("unsigned short", "order", wrapped(self._order)),
            braces(string(DIVISION[False]), string(DIVISION[True])),
            array("clb_program", "programs", (f"{x}," for _, x in self._programs.values())),
            len(self._programs),
            array("cl_uint", "words", wrapped(f"{word:#x}" for word in words)),
            array("clb_argument", "arguments", self._argument_lines),
            array("clb_plan", "plans", self._plans),
            len(self._plans),
        ]
        model = [
            string(self._name),
            f"{len(slots)}, {array('clb_slot', 'slots', slots)}",
            f"{len(labels)}, {array('char *const', 'labels', wrapped(map(string, labels)))}",
            size,
            array(
                "clb_tables",
                "tables",
                [braces("\n        " + ",\n        ".join(map(str, tables)))],
            ),
        ]
        function = _block(f"static void clb_{self._name}_derive(double *n)\n", derive, "")
        arrays = (
            _block(f"static const {kind} {name}[] = ", lines, ";")
            for (kind, lines), name in self._definitions.items()
        )
        return "\n".join(
            [
                f"/* What follows from the bindings, such as the frame's size. */\n{function}",
                *arrays,
                _block(f"const clb_model {self._name} = ", [f"{x}," for x in model], ";"),
            ]
        )

    def _ports(self, derive: str) -> tuple[list[str], list[str], int]:
        """The public and the private description of each slot, and the number of their buffers."""
        slots, ports, buffer = [], [], 0
        for number, port in enumerate(self._first.ports):
            given, count = _numbers_of(number, port), len(_slots_of(port))
            use = {how for index in range(count) for how in self.uses.get(buffer + index, ())}
            if isinstance(port, FramePort):
                use |= {_MEASURED for name in given if name in derive}
                fields, form = (string(port.fmt.name), 0, "NULL", 0, count), self._format(port)
            else:
                ref, form = port.ref, "NULL"
                shape = self.array("size_t", "shape", wrapped(ref.shape))
                fields = string(ref.dtype.name), len(ref.shape), shape, ref.layout.nbytes, 0
            slots.append(f"{braces(string(port.name), f'CLB_{port.role.upper()}', *fields)},")
            first = self.numbers.given(given[0])
            ports.append(f"{braces(' | '.join(sorted(use)) or 0, buffer, first, form)},")
            buffer += count
        return slots, ports, buffer

    def _format(self, port: FramePort) -> str:
        fmt, pixels = port.fmt, pixels_of(port.fmt)
        planes = [braces(0, 0, 0)] * 3
        for c in pixels.components:  # Of those that share a plane, the last is the most subsampled.
            planes[c.plane] = braces(c.step, 1 << c.sub_x, 1 << c.sub_y)
        colours = (
            f"CLB_{getattr(fmt, name).upper()}" if fmt.matrix and name in port.stated else 0
            for name in ("matrix", "range")
        )
        entry = braces(
            pixels.sample_bytes,
            braces(*_IMAGE_TYPES[pixels.sample]),
            braces(*planes),
            int(pixels.model == "yuv"),
            *((fmt.width, fmt.height) if "size" in port.stated else (0, 0)),
            *colours,
            fmt.orientation,
        )
        return self.array("clb_format", "format", [entry])


class _PlanWriter:
    """The buffers and the commands for one card."""

    def __init__(self, tables: Tables, steps: Steps) -> None:
        self._tables, self._steps, self._numbers = tables, steps, tables.numbers
        #: Each buffer's index by its slot, and its kind, size and place.
        self._indices: dict[Any, int] = {}
        self._buffers: list[tuple[str, Any, int]] = []
        self._in_runs: set[int] = set()
        #: Where each of the host's tensors starts.
        self._offsets: dict[Any, Any] = {}
        self._loading: list[str] = []
        for number, port in enumerate(steps.ports):
            for slot in _slots_of(port):
                self._add(
                    slot,
                    *(("SCRATCH", steps.sizes[slot]) if port.role == "state" else ("BOUND", 0)),
                )
            if isinstance(port, TensorPort):
                self._offsets[port.ref.slot] = variable(_numbers_of(number, port)[0])
        self._bound = len(self._buffers)

    def entry(self) -> str:
        steps, tables = self._steps, self._tables
        for check in steps.checks:
            found, expected = check.plan.results
            # All the checks use the same buffers, so each is as large as any needs.
            own = {ref.slot: ("check", ref.slot) for ref in (found, expected, *check.plan.scratch)}
            for ref in (found, expected, *check.plan.scratch):
                index = self._indices.get(own[ref.slot]) or self._add(own[ref.slot], "SCRATCH", 0)
                self._buffers[index] = "SCRATCH", max(self._buffers[index][1], ref.layout.nbytes), 0
            lines = list(self._commands(check.plan.commands, own))
            ends = [self._indices[own[ref.slot]] for ref in (found, expected)]
            self._loading += *lines, self._command("COMPARE", *ends, size=[found.layout.nbytes])
        running = list(self._commands(steps.commands, None))
        buffers = [
            braces(
                f"CLB_{kind}",
                int(i >= self._bound and i not in self._in_runs),
                self._numbers.size(size),
                place,
            )
            for i, (kind, size, place) in enumerate(self._buffers)
        ]
        commands = [
            comment("Once, when it is loaded."),
            *self._loading,
            comment("In each run."),
            *running,
        ]
        card, unit = steps.card, steps.profile.matrix_unit
        entry = braces(
            string(unit),
            int(unit in PROVEN),
            f"{card.vendor_id:#x}",
            string(card.name_start),
            string(card.extension),
            steps.profile.local_memory,
            tables.array("clb_buffer", "buffers", wrapped(buffers)),
            len(buffers),
            tables.array("clb_command", "commands", commands if running else ()),
            len(self._loading),
            len(self._loading) + len(running),
            self._indices.get(STATUS, -1),
            tables.array(
                "char *const", "faults", (f"{string(text[:1000])}," for text in steps.faults)
            ),
        )
        return f"{comment(f'For {steps.profile.name}.')}\n    {entry},"

    def _add(self, slot: Any, kind: str, size: Any, place: int = 0) -> int:
        self._indices[slot] = len(self._buffers)
        self._buffers.append((kind, size, place))
        return self._indices[slot]

    def _buffer(self, slot: Any, own: dict[str, Any] | None, use: str) -> int:
        """``own`` renames the slots of commands that run when the model is loaded."""
        slot = (own or {}).get(slot, slot)
        if isinstance(slot, Constant):
            size, place = slot.array.nbytes, self._tables.weights.place(slot)
            if (slot := ("constant", place, size)) not in self._indices:
                self._add(slot, "CONSTANT", size, place)
        elif isinstance(slot, Packed) and slot not in self._indices:
            self._add(slot, "SCRATCH", slot.nbytes)
            self._loading += list(self._commands(slot.commands, {PACKED: slot}))
        elif slot not in self._indices:
            self._add(slot, "SCRATCH", self._steps.sizes[slot])
        if own is None:
            self._in_runs.add(self._indices[slot])
            self._tables.uses.setdefault(self._indices[slot], set()).add(use)
        return self._indices[slot]

    def _offset(self, address: Address) -> Any:
        return self._offsets.get(address.slot, 0) + address.offset

    def _command(
        self,
        kind: str,
        target: int = 0,
        source: int = 0,
        count: int = 0,
        *,
        kernel: str | None = None,
        start: Sequence[Any] = (0,),
        size: Sequence[Any] = (0,),
        group: Sequence[int] = (0,),
    ) -> str:
        sizes = (braces(*map(self._numbers.size, values)) for values in (start, size, group))
        rank = len(size) if kernel else 0
        return f"{braces(f'CLB_{kind}', string(kernel), target, source, count, rank, *sizes)},"

    def _commands(self, commands: Iterable[Any], own: dict[str, Any] | None) -> Iterator[str]:
        for c in commands:
            if isinstance(c, Launch):
                yield self._launch(c, own)
            elif isinstance(c, Fill):
                target = self._buffer(c.target.slot, own, _WRITTEN)
                yield self._command(
                    "FILL", target, c.byte, start=[self._offset(c.target)], size=[c.nbytes]
                )
            elif isinstance(c, Copy):
                ends = (
                    self._buffer(c.target.slot, own, _WRITTEN),
                    self._buffer(c.source.slot, own, _READ),
                )
                starts = [self._offset(c.target), self._offset(c.source)]
                yield self._command("COPY", *ends, start=starts, size=[c.nbytes])
            elif isinstance(c, Repeat | Loop):
                inner = list(self._commands(c.commands, own))
                name, first, step, rounds = (
                    (c.counter, 0, 1, c.rounds)
                    if isinstance(c, Loop)
                    else (c.counter.name, c.values.start, c.values.step, len(c.values))
                )
                counter = self._numbers.given(name)
                yield self._command(
                    "REPEAT", counter, 0, len(inner), start=[first, step], size=[rounds]
                )
                yield from inner
            else:
                yield self._command("FLUSH")

    def _launch(self, launch: Launch, own: dict[str, Any] | None) -> str:
        kernel, tables, layer = launch.kernel, self._tables, launch.layer
        pairs = zip(kernel.parameters, launch.arguments, strict=True)
        arguments = tuple(self._argument(*pair, own) for pair in pairs)
        title = f"{kernel.name}, for {layer.op_type} {layer.name}" if layer else kernel.name
        line = self._command(
            "LAUNCH",
            tables.program(kernel.program),
            tables.arguments(title, arguments),
            len(arguments),
            kernel=kernel.name,
            start=launch.origin or (0,),
            size=launch.grid,
            group=launch.group,
        )
        return f"{line} {comment(layer.name)}" if layer and layer.name else line

    def _argument(self, parameter: Parameter, given: Any, own: dict[str, Any] | None) -> str:
        if given is None:
            return braces("CLB_NULL", 0, 0)
        if (kind := parameter.type) is None:
            index = self._buffer(given.slot, own, _WRITTEN if parameter.writable else _READ)
            changes = index < self._bound or isinstance(self._buffers[index][1], Formula)
            return braces("CLB_SLOT" if changes else "CLB_BUFFER", 0, index)
        if isinstance(given, Address):
            offset = self._offset(given)
            given = Computed((offset,)) if isinstance(offset, Formula) else packer(kind)(offset)
        elif isinstance(given, Number):
            given = Computed((variable(given.name) * given.scale + given.added,))
        if isinstance(given, bytes):
            return self._tables.constant(kind, given)
        scalar = kind.rstrip("0123456789")
        count = int(kind.removeprefix(scalar) or 1)
        first = self._numbers.index(*(*given.lanes, *[0] * count)[:count])
        return braces(f"CLB_{scalar.upper()}S", count * (8 if scalar == "long" else 4), first)


def _numbers_of(number: int, port: TensorPort | FramePort) -> list[str]:
    return frames.numbers_of(port) if isinstance(port, FramePort) else [f"offset_of_slot{number}"]


def _slots_of(port: TensorPort | FramePort) -> list[str]:
    return frames.slots_of(port) if isinstance(port, FramePort) else [port.ref.slot]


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


def _block(start: str, lines: Iterable[str], end: str) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"{start}{{\n{body}}}{end}\n"
