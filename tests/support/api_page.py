"""Generates the API page from docstrings: ``python -m tests.support.api_page > docs/api.md``.

Types are shown as the source spells them, so the page does not depend on any installed version.
"""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from pathlib import Path

from docstring_parser.google import GoogleParser, Section, SectionType

import clbridge as cb
from tests.support import surface

HEAD = """\
# API

<!-- Generated from the docstrings: python -m tests.support.api_page > docs/api.md -->

This page describes every public name. These names and the [command line](command-line.md), with its
JSON, keep working in later releases. Submodules are private. You do not import `Device`,
`OpenCLDevice`, `State`, `TensorInfo`, `Transfer`, `Node`, `Measurement` or `Cost`: other calls
return them.

Wrong arguments raise `ValueError` or `TypeError`, and any other failure raises `BridgeError`. A
call that does not block only enqueues its work. Its results carry their events, so later calls and
`get()` wait for them. The examples assume `import clbridge as cb`."""

ALIASES = """\
## Types

`cl` is pyopencl, `Array` is `pyopencl.array.Array`, and `TensorFormat` is the base class of
`PreprocessSpec`. The other names in the types above are short for the following."""

#: Each section's title, the page of the manual that explains it, and its names.
SECTIONS = [
    ("Choosing a device", "providers.md", "default_queue queue_for devices Device OpenCLDevice"),
    ("Pipelines", "python.md#pipelines", "Pipeline"),
    ("Tensors", "python.md#tensors", "wrap from_dlpack Tensor"),
    ("Running a model", "python.md#sessions", "Session State TensorInfo Transfer Node BridgeError"),
    (
        "Pre-processing",
        "frames.md",
        "FrameFormat PreprocessSpec Preprocessor Geometry alignment to_onnx",
    ),
    ("Tiles and volumes", "volumes.md", "Tiler normalize"),
    (
        "Post-processing",
        "results.md",
        "topk detect nms Detections class_map binary_mask instance_masks to_frame",
    ),
    ("Measuring", "python.md#measuring", "measure Measurement Cost"),
]

PUBLIC = {name: getattr(cb, name) for name in cb.__all__} | {r.__name__: r for r in surface.RECORDS}

_PARSER = GoogleParser(
    [Section(title, title, SectionType.MULTIPLE) for title in ("Args", "Attributes", "Raises")]
    + [Section(title, title, SectionType.SINGULAR) for title in ("Returns", "Yields", "Example")]
)


class Entry:
    """A function, a class or a method, with its parsed docstring."""

    def __init__(self, name, thing):
        self.name, self.thing = name, thing
        self.doc = _PARSER.parse(inspect.getdoc(thing))
        self.is_class = inspect.isclass(thing)
        self.is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
        self.is_called = thing not in (cb.Tensor, cb.BridgeError, *surface.RECORDS)
        members = surface.own_members(thing) if self.is_class else {}
        self.methods = {k: v for k, v in members.items() if inspect.isroutine(v)}
        self.properties = {k: v.fget for k, v in members.items() if isinstance(v, property)}

    def section(self, title):
        return [item for item in self.doc.meta if item.args[0] == title]

    def types(self):
        """The annotation of each argument or field."""
        if not (self.is_called or self.is_record):
            return {}
        return {
            "**" * (p.kind is p.VAR_KEYWORD) + name: _spelling(p.annotation)
            for name, p in inspect.signature(self.thing).parameters.items()
            if name != "self"
        }

    def descriptions(self):
        """What the docstring says about each argument or field."""
        items = self.section("Attributes" if self.is_record else "Args")
        return {item.args[1]: item.description for item in items}

    def blocks(self):
        yield f"{'####' if '.' in self.name else '###'} `{self.name}`"
        if self.is_called:
            call = textwrap.fill(surface.call(self.name, self.thing), 100, subsequent_indent="    ")
            yield f"```text\n{call}\n```"
        yield _prose(f"{self.doc.short_description}\n\n{self.doc.long_description or ''}")
        described = self.descriptions()
        given = [_item(f"`{n}` (`{t}`)", described.get(n, "")) for n, t in self.types().items()]
        properties = [
            _item(f"`{name}` (`{_spelling(get.__annotations__['return'])}`)", inspect.getdoc(get))
            for name, get in self.properties.items()
        ]
        yield from _list("Fields" if self.is_record else "Arguments", given)
        yield from _list("Properties", properties)
        for title in ("Returns", "Yields"):
            yield from (_prose(f"**{title}:** {i.description}") for i in self.section(title))
        raised = [_item(f"`{i.args[1]}`", i.description) for i in self.section("Raises")]
        yield from _list("Raises", raised)
        yield from (f"```pycon\n{i.description}\n```" for i in self.section("Example"))


def entries(names):
    for name in names:
        entry = Entry(name, PUBLIC[name])
        yield entry
        yield from (Entry(f"{name}.{key}", method) for key, method in entry.methods.items())


def _spelling(annotation):
    # A NamedTuple wraps its annotations.
    return getattr(annotation, "__forward_arg__", annotation).replace("queues.", "")


def _prose(text, first="", rest=""):
    """Rewrap paragraphs and bullet points as Markdown, without breaking short code spans."""
    text = re.sub(r"`[^`]+`", _unbreakable, text.strip().replace("``", "`"))
    lines = []
    for paragraph in text.split("\n\n"):
        for part in re.split(r"\n\s*(?=- )", paragraph):
            lines += textwrap.wrap(
                " ".join(part.split()), 100, initial_indent=rest if lines else first,
                subsequent_indent=rest + "  " * part.startswith("- "),
                break_long_words=False, break_on_hyphens=False,
            )  # fmt: skip
        lines.append("")
    return "\n".join(lines).strip().replace("\0", " ")


def _unbreakable(span):
    return re.sub(r"\s+", "\0", span[0]) if len(span[0]) < 70 else span[0]


def _item(label, text):
    return _prose(f"{label}: {text}", "- ", "  ")


def _list(title, items):
    return [f"**{title}:**", "\n".join(items)] if items else []


def _aliases(types):
    """The definition of each type alias that ``types`` mention, directly or through another."""
    root, defined, used = Path(cb.__file__).parent, {}, {}
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in ("cli", "compiler"):
            for node in ast.parse(path.read_text("utf-8")).body:
                if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias":
                    defined[node.target.id] = ast.unparse(node.value).strip("'")
    while new := set(re.findall(r"\w+", " ".join([*types, *used.values()]))) & defined.keys():
        used |= {name: defined.pop(name) for name in new}
    return "\n".join(_item(f"`{name}`", f"`{used[name]}`") for name in sorted(used))


def page():
    contents, blocks = ["| Section | Names |", "|---|---|"], []
    for title, manual, names in SECTIONS:
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        contents.append(f"| {title} | {links} |")
        blocks += f"## {title}", f"[The manual]({manual}) explains how these are used."
        blocks += (block for entry in entries(names.split()) for block in entry.blocks())
    types = re.findall(r"^- `[*\w]+`\s+\(`([^`]+)`\)", "\n".join(blocks), re.MULTILINE)
    return "\n\n".join([HEAD, "\n".join(contents), *blocks, ALIASES, _aliases(types)]) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode("utf-8"))
