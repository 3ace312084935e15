"""Writes docs/operators.md from the compiler's rules: python -m tests.support.operator_table."""

import collections
import sys
import textwrap

import onnx

from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops import RULES
from clbridge.compiler.specialise import NEWEST_OPSET, obstacle
from tests.support import machine

PATH = machine.ROOT / "docs" / "operators.md"
INTRODUCTION = f"""[The opencl provider](opencl.md) has kernels for these ONNX operators, in opsets
7 to {NEWEST_OPSET}. To see whether a model has any other node, create a session with
`provider="opencl"` and read `session.cpu_nodes`. This page is generated from the code by the
command `python -m tests.support.operator_table`."""
REMARKS = """Some operators have restrictions. ONNX Runtime runs a node that a kernel does not
support, and the session's warning says why."""
DEFINED = """ONNX defines each of these operators as a graph of simpler ones. The provider replaces
the node with that graph, so it runs as kernels if all the simpler operators do."""
OTHERS = """ONNX Runtime runs these operators [on the CPU](opencl.md#nodes-that-have-no-kernel). It
also runs any operator from another domain that is not listed above. If all the inputs of such a
node are constants, the node is evaluated only once, and does not slow the runs down."""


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
        "# Operators",
        paragraph(INTRODUCTION),
        table(("Family", "Operators"), ((t, ", ".join(families[m])) for m, t in titles.items())),
        paragraph(REMARKS),
        table(("Operators", "Remark"), ((", ".join(n), d) for d, n in remarks.items() if d)),
        "## Expanded",
        paragraph(DEFINED),
        paragraph(", ".join(defined) + "."),
        "## Left to ONNX Runtime",
        paragraph(OTHERS),
        paragraph(", ".join(name for name in rest if name not in defined) + "."),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
