"""The five files that compiling writes."""

from __future__ import annotations

import contextlib
import importlib.resources
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from clbridge.files import replacing
from clbridge.native.pools import Weights
from clbridge.native.steps import FramePort, Steps
from clbridge.native.tables import Tables
from clbridge.native.text import comment

_BANNER = "/* Written by `clbridge compile`. Do not edit it: run that command again. */\n"
_RUNTIME = "clbridge.h", "clbridge.c"
_NO_VERSION = "0x00000000"
_TAKEN = re.compile(
    r"(?i:cl_\w*|clb_\w*|clbridge)|and|auto|bool|break|case|catch|char|class|const|continue|default"
    r"|delete|do|double|else|enum|export|extern|false|float|for|friend|goto|if|inline|int|long|main"
    r"|namespace|new|not|operator|or|private|public|register|return|short|signed|sizeof|static"
    r"|struct|switch|template|this|throw|true|try|typedef|union|unsigned|using|virtual|void|while"
    r"|asm|mutable|nullptr|protected|restrict|typename|volatile|xor"
    # A header with one of these names would hide the C library's.
    r"|(?i:assert|ctype|errno|features|limits|malloc|math|memory|signal|std(arg|def|int|io|lib)"
    r"|strings?|time|wchar|windows)"
)


def paths_of(target: str | os.PathLike[str]) -> list[Path]:
    """The files for ``DIR/NAME``."""
    path = Path(target)
    name = path.name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or _TAKEN.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name the model in C. Use letters, digits and underscores, as in "
            "out/detector, and no name that C or its library has taken."
        )
    if os.fspath(target).endswith(("/", os.sep)):
        raise ValueError(
            f"{target} is a folder. Add a name for the model, as in {path / 'detector'}."
        )
    return [path.with_name(n) for n in (f"{name}.h", f"{name}.c", f"{name}.weights", *_RUNTIME)]


def check_replaceable(paths: Sequence[Path], *, force: bool) -> None:
    """An earlier build's files may be replaced, but nobody else's."""
    for path in (path for path in paths if path.exists()):
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Choose another name for the model.")
        with path.open("rb") as file:
            if not (force or file.read(40).startswith((_BANNER[:32].encode(), Weights.START))):
                raise ValueError(
                    f"{path} exists, and compile did not write it. Choose another name, or pass "
                    "--force to replace it."
                )


def write(
    paths: Sequence[Path], models: Mapping[str, Sequence[Steps]], labels: Sequence[str]
) -> None:
    """``models`` has the plans of each symbol that the files define."""
    package = importlib.resources.files("clbridge.native")
    runtime = [package.joinpath(name).read_text("utf-8") for name in _RUNTIME]
    version = f"{zlib.crc32(''.join(runtime).encode()):#010x}"
    weights = Weights()
    tables = [Tables(name, plans, weights) for name, plans in models.items()]
    size, checksum = len(weights.content), zlib.crc32(weights.content)
    source = (
        "#ifndef CL_TARGET_OPENCL_VERSION\n#define CL_TARGET_OPENCL_VERSION 120\n#endif\n"
        f'#define CLB_TABLES\n#include "{paths[0].name}"\n\n'
        f"#if CLB_{paths[0].stem}_WEIGHTS != {checksum:#010x}\n"
        f'#error "{paths[0].name} is not from the same run of clbridge compile."\n'
        "#endif\n"
        + _version_check(paths[1], version)
        + "\n"
        + "\n".join(table.code(labels, size, checksum) for table in tables)
    )
    texts = [
        _header(paths[0], models, version, checksum),
        source,
        *(text.replace(_NO_VERSION, version) for text in runtime),
    ]
    header, code, *rest = ((_BANNER + text).encode() for text in texts)
    with contextlib.ExitStack() as stack:  # No file is replaced until all have been written.
        for path, content in zip(paths, (header, code, bytes(weights.content), *rest), strict=True):
            stack.enter_context(replacing(path)).write_bytes(content)


def _version_check(path: Path, version: str) -> str:
    return (
        f"#if CLB_VERSION != {version}\n"
        f'#error "{path.name} is for another version of clbridge.h. Run clbridge compile again."\n'
        "#endif\n"
    )


def describe(steps: Steps) -> list[str]:
    """A line for each thing that the host binds or sets."""
    rows = [
        (
            port.role,
            port.name,
            f"a frame of {port.fmt.name}"
            if isinstance(port, FramePort)
            else f"{port.ref.dtype}{list(port.ref.shape)}",
        )
        for port in steps.ports
    ]
    rows += [("setting", s.name, f"{s.initial:g}") for s in steps.settings]
    width = max(len(name) for _, name, _ in rows)
    return [f"{role:7}  {name:{width}}  {what}" for role, name, what in rows]


def _header(path: Path, models: Mapping[str, Sequence[Steps]], version: str, checksum: int) -> str:
    guard = f"CLB_{path.stem}_WEIGHTS"
    declarations = "\n".join(
        "".join(f"{comment(line)}\n" for line in describe(plans[0]))
        + f"extern CLB_API const clb_model {name};\n"
        for name, plans in models.items()
    )
    return (
        f"#ifndef {guard}\n#define {guard} {checksum:#010x}\n\n"
        f'#include "clbridge.h"\n\n{_version_check(path, version)}\n'
        f'#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{declarations}\n'
        "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
    )
