"""Writing one model's plans as the constant tables that clbridge.h describes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from clbridge.frames.format import pixels_of
from clbridge.native.commands import PlanWriter, numbers_of, slots_of
from clbridge.native.pools import Pools, Weights
from clbridge.native.steps import FramePort, Steps
from clbridge.native.text import braces, string, wrapped
from clbridge.plans.programs import DIVISION

_IMAGE_TYPES = {
    "uint8": ("CL_UNORM_INT8", "CL_UNSIGNED_INT8"),
    "uint16": ("CL_UNORM_INT16", "CL_UNSIGNED_INT16"),
    "float16": ("CL_HALF_FLOAT",) * 2,
    "float32": ("CL_FLOAT",) * 2,
}


class Tables:
    """``plans`` has the same model's steps for each card."""

    def __init__(self, name: str, plans: Sequence[Steps], weights: Weights) -> None:
        self._name, self._first, self._pools = name, plans[0], Pools(name, weights)
        for number, port in enumerate(self._first.ports):
            for given in numbers_of(number, port):
                self._pools.numbers.given(given)
        self._plans = [PlanWriter(self._pools, steps).entry() for steps in plans]

    def code(self, labels: Sequence[str], size: int, checksum: int) -> str:
        steps, pools = self._first, self._pools
        numbers, array = pools.numbers, pools.array
        settings = [
            braces(string(s.name), numbers.given(s.name), *map(repr, map(float, s[1:]))) + ","
            for s in steps.settings
        ]
        limits = [f"{braces(numbers.index(f), string(text))}," for f, text in steps.limits]
        result = [numbers.size(side) for side in steps.result_size]
        derive = numbers.statements()
        slots, ports, buffers = self._ports("\n".join(derive))
        words = np.frombuffer(b"".join(pools.words), "<u4").tolist()
        texts = (
            "\n    ".join(map(string, text.splitlines(keepends=True))) + ",\n"
            for text in pools.texts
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
            array("unsigned short", "order", wrapped(pools.order)),
            braces(string(DIVISION[False]), string(DIVISION[True])),
            array("clb_program", "programs", (f"{x}," for _, x in pools.programs.values())),
            len(pools.programs),
            array("cl_uint", "words", wrapped(f"{word:#x}" for word in words)),
            array("clb_argument", "arguments", pools.argument_lines),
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
            for (kind, lines), name in pools.definitions.items()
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
            given, count = numbers_of(number, port), len(slots_of(port))
            use = {how for n in range(count) for how in self._pools.uses.get(buffer + n, ())}
            if isinstance(port, FramePort):
                use |= {"CLB_MEASURED" for name in given if name in derive}
                fields, form = (string(port.fmt.name), 0, "NULL", 0, count), self._format(port)
            else:
                ref, form = port.ref, "NULL"
                shape = self._pools.array("size_t", "shape", wrapped(ref.shape))
                fields = string(ref.dtype.name), len(ref.shape), shape, ref.layout.nbytes, 0
            slots.append(f"{braces(string(port.name), f'CLB_{port.role.upper()}', *fields)},")
            first = self._pools.numbers.given(given[0])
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
        return self._pools.array("clb_format", "format", [entry])


def _block(start: str, lines: Iterable[str], end: str) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"{start}{{\n{body}}}{end}\n"
