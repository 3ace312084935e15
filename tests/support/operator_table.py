"""Writes the end of docs/opencl.md from the rules: python -m tests.support.operator_table."""

import collections
import sys
import textwrap

import onnx

from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops import RULES
from clbridge.compiler.specialise import NEWEST_OPSET, obstacle
from tests.support import machine

PATH = machine.ROOT / "docs" / "opencl.md"
HEADING = "\n## Operators\n"
NOTICE = "<!-- Generated from here on: python -m tests.support.operator_table -->"
INTRODUCTION = f"""These operators have kernels, in opsets 7 to {NEWEST_OPSET}.
[not_native.toml](../tests/compiler/not_native.toml) lists those of ONNX's own test cases that still
need the host, each with its reason."""
REMARKS = """Some have restrictions. ONNX Runtime runs a node that breaks one."""
DEFINED = """ONNX defines each of these operators as a graph of simpler ones. The provider replaces
the node with that graph, so it runs as kernels if all the simpler operators do:"""
OTHERS = """ONNX Runtime runs these operators [on the CPU](#nodes-that-have-no-kernel), as it does
any other that is not listed above:"""


def paragraph(text):
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def summary(module):
    return module.__doc__.splitlines()[0].rstrip(".")


def page():
    families, remarks = collections.defaultdict(list), collections.defaultdict(list)
    for name, rule in sorted(RULES.items()):
        if "+" not in name:  # Those stand for several nodes.
            families[rule.__module__].append(name)
            remarks[" ".join((rule.__doc__ or "").split())].append(name)
    schemas = (schema for schema in onnx.defs.get_all_schemas() if not schema.domain)
    rest = sorted({s.name for s in schemas if not s.deprecated} - {*RULES, "Constant"})
    defined = [name for name in rest if not obstacle(OnnxNode("", name, NEWEST_OPSET, (), ()))]

    def table(heading, rows):
        return "\n".join(f"| {a} | {b} |" for a, b in [heading, ("---", "---"), *rows])

    titles = {module: summary(sys.modules[module]) for module in sorted(families)}
    parts = [
        PATH.read_text("utf-8").partition(HEADING)[0] + HEADING.rstrip(),
        NOTICE,
        paragraph(INTRODUCTION),
        table(("Family", "Operators"), ((t, ", ".join(families[m])) for m, t in titles.items())),
        paragraph(REMARKS),
        table(("Operators", "Remark"), ((", ".join(n), d) for d, n in remarks.items() if d)),
        paragraph(DEFINED),
        paragraph(", ".join(defined) + "."),
        paragraph(OTHERS),
        paragraph(", ".join(name for name in rest if name not in defined) + "."),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
