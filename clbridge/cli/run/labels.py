"""Reading class names, as people save them."""

from __future__ import annotations

import ast
import contextlib
import csv
import difflib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from clbridge.errors import require

_BACKGROUND = re.compile(r"_*(background|no[ _-]?obj(ect)?|unlabell?ed|n/a|\?+)_*", re.IGNORECASE)
#: The keys under which Ultralytics, Hugging Face, PaddleDetection and others keep the names.
_KEYS = (
    "id2label", "names", "label_names", "label_list", "class_names", "classes", "labels",
    "categories",
)  # fmt: skip
_UNREAD = {
    "a TensorFlow label map (.pbtxt)": r"\A(\s|#.*\n)*item\s*:?\s*\{",
    "XML": r"\A\s*<\?xml",
    "settings, as in a Darknet .data file": r"^\s*names\s*=",
}
_JSON = re.compile(r"""\s*((//|/\*).+\s+)*(\{|\[\s*(["'].*["']|[\[{]\s*\S))""")
_INDEX = r'"?(?P<index>\d+)(?:\.0)?"?'
_INDEX_FIRST = re.compile(rf"{_INDEX}(?:\s*[,;:]\s*|\s+)(?P<name>.*?)[,;]*")
_INDEX_LAST = re.compile(rf"(?P<name>.*?)\s*[,;:\s]\s*{_INDEX}[,;]*")


def read(
    path: Path, encoding: str | None = None, note: Callable[[str], None] = lambda _: None
) -> list[str]:
    """Read one name per line, perhaps after its index, or the names in a JSON or YAML file."""
    text, suffix = _text(path, encoding, note), path.suffix.lower()
    for kind, pattern in _UNREAD.items():
        if re.search(pattern, text, re.MULTILINE):
            raise ValueError(
                f"The labels {path} are {kind}. Save the names one per line, starting with the "
                "model's class 0."
            )
    try:
        if suffix in (".yaml", ".yml") or re.search(r"^names *:|\A- .*\s+- ", text, re.MULTILINE):
            if not isinstance(content := _yaml(text), str):  # Bare lines are one text in YAML.
                return _listed(content)
        elif suffix == ".json" or _JSON.match(text):
            return _listed(_json(text))
        # An empty line between names keeps its place: it is a class with no name.
        lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())]
        if not any(line.strip(",;") for line in lines):
            raise ValueError("they are empty. Give one name per line")
        return _table(lines) or _numbered(lines) or [_unquoted(line) for line in lines]
    except (ValueError, RecursionError, csv.Error) as error:
        raise ValueError(f"The labels {path} cannot be used: {error}.") from error


def _text(path: Path, encoding: str | None, note: Callable[[str], None]) -> str:
    chardet = require("chardet", "--labels", '".[run]"')
    try:
        content = path.read_bytes()
        sample = content.rstrip(b"\x1a")  # DOS ends a text file with Ctrl-Z.
        used = encoding or chardet.detect(sample, max_bytes=len(sample) + 1)["encoding"]
        text = content.decode(used)
    except OSError as error:
        raise ValueError(f"The labels {path} could not be read: {error.strerror}") from error
    except LookupError:
        raise ValueError(f"--labels-encoding {encoding} is not known. Try cp1252 or gbk.") from None
    except (TypeError, UnicodeError):  # No encoding was found, or it does not fit.
        text = None
    if text is None or "\0" in text:
        raise ValueError(
            f"The labels {path} are not text in {encoding or 'a known encoding'}. Save them as "
            "UTF-8, or pass their encoding as --labels-encoding."
        )
    if not (encoding or used.lower().startswith(("utf", "ascii"))):
        note(f"reading {path} as {used}. If the names are garbled, pass --labels-encoding.")
    return text.removeprefix("\ufeff").rstrip("\x1a")


def _table(lines: list[str]) -> list[str] | None:
    """Return the names in a CSV file of three or more columns, one of which is headed as names."""
    for delimiter in ",;\t":
        heading, *rows = (row for row in csv.reader(lines, delimiter=delimiter) if any(row))
        named = [n for n, title in enumerate(heading) if re.search("(?i)name$|^label$", title)]
        if named and sum(map(bool, heading)) > 2 and all(len(row) > named[0] for row in rows):
            if rows and all(row[0].isdecimal() for row in rows):
                return _listed(_unique([(row[0], row[named[0]]) for row in rows]))
            return [row[named[0]] for row in rows]
    return None


def _numbered(lines: list[str]) -> list[str] | None:
    """Return the names, if each line has an index from 0. A spreadsheet adds headings and gaps."""
    for pattern in _INDEX_FIRST, _INDEX_LAST:
        rows = [
            (place, line, pattern.fullmatch(line))
            for place, line in enumerate(lines, 1)
            if line.strip(",;")
        ]
        first, rows = rows[0], list(itertools.dropwhile(lambda row: not row[2], rows))
        indices = [int(match["index"]) if match else -1 for *_, match in rows]
        if sorted(indices) == list(range(len(rows))) and len(rows) >= min(len(lines), 2):
            names = {int(match["index"]): match["name"] for *_, match in rows if match}
            # In "digit 0" and "digit 1", the number is a part of the name.
            if pattern is _INDEX_FIRST or len(set(names.values())) == len(names):
                return [_unquoted(names[index]) for index in range(len(rows))]
        elif pattern is _INDEX_FIRST and indices[:2] == [0, 1]:
            index = next(n for n, given in enumerate(indices) if given != n)
            raise _misnumbered(rows[index], index)
        elif _follow_class_0([row[2] for row in rows if row is not first], pattern):
            raise _misnumbered(first, 0)
    return None


def _follow_class_0(matches: list[Any], pattern: re.Pattern[str]) -> bool:
    """Whether rows are numbered from 1, unlike the names "1 euro" and "2 euro", or "grade 1"."""
    if not matches or not all(m and int(m["index"]) == n for n, m in enumerate(matches, 1)):
        return False
    if all(re.search(r'^[\d."]+ *[,;\t]|[,;\t] *[\d."]+$', match[0]) for match in matches):
        return True
    return pattern is _INDEX_FIRST and 1 < len(matches) == len({m["name"] for m in matches})


def _misnumbered(row: tuple[int, str, Any], index: int) -> ValueError:
    return ValueError(
        f"they are numbered, but line {row[0]} is {row[1]!r}, where class {index} should be. "
        "Number every line from 0, or none"
    )


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r'"[^"]*"', name) else name


def from_metadata(metadata: Mapping[str, str]) -> list[str] | None:
    """Ultralytics writes the names into its exports."""
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        return _listed(_json(metadata["names"]))
    return None


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found and str(key).isdecimal():
            raise ValueError(f"index {key} appears twice. Give each index one name")
        found[key] = value
    return found


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        # Many lists of names are Python's repr of a dict.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return ast.literal_eval(text.strip())
        if text.startswith(("//", "/*", "#"), error.pos):
            problem = "has a comment, which JSON does not allow. Remove it"
        else:
            problem = f"is not valid JSON at column {error.colno} ({error.msg}). Correct it"
        raise ValueError(f"line {error.lineno} {problem}") from error


def _yaml(text: str) -> Any:
    yaml = require("yaml", "A YAML file", '".[run]"')

    @functools.cache  # An alias is the same node again.
    def plain(node: Any) -> Any:
        """Leave values as text, so that a class may be called "no" or "007"."""
        if isinstance(node, yaml.MappingNode):
            return _unique((str(key.value), plain(value)) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        return None if node is None or node.tag.endswith(":null") else node.value

    try:
        return plain(yaml.compose(text, yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ValueError(f"they are not valid YAML: {' '.join(str(error).split())}") from error


def _listed(content: Any) -> list[str]:
    """Find the names in a list or a map, which may be one of a configuration's values."""
    names, stated = content, None
    if isinstance(content, dict):
        names = next((content[key] for key in _KEYS if key in content), content)
        stated = content.get("nc") if names is not content else None
    if isinstance(names, list) and all(isinstance(n, dict) and "id" in n for n in names):
        names = _unique((str(entry["id"]), entry.get("name")) for entry in names)
    if isinstance(names, list) and all(isinstance(n, list) and len(n) == 2 for n in names):
        names = _in_order(_unique((str(key), value) for key, value in names)) or names
    if isinstance(names, dict):
        names = _in_order(names)
    if not isinstance(names, list) or not names:
        raise ValueError("there is no list of names, and no map from indices to names")
    if stated is not None and str(stated) != str(len(names)):
        raise ValueError(f"nc is {stated}, but there are {len(names)} names. Make them agree")
    # Keras gives each class as [id, name].
    names = [name[-1] if isinstance(name, list) and name else name for name in names]
    for index, name in enumerate(names):
        if type(name) not in (str, int, float, bool):
            kind = "null" if name is None else f"a {type(name).__name__}"
            raise ValueError(f"the name of class {index} is {kind}. Give it a name in quotes")
    return [str(name) for name in names]


def _in_order(names: dict[Any, Any]) -> list[Any] | None:
    if not all(str(key).isdecimal() for key in names):
        if not all(str(value).isdecimal() for value in names.values()):
            return None
        names = _unique((n, name) for name, n in names.items())  # As PyTorch's class_to_idx.
    by_index = {int(key): name for key, name in names.items()}
    for index in range(len(by_index)):
        if index not in by_index:
            raise ValueError(f"index {index} is missing. Give a name for every index from 0")
    return [by_index[index] for index in range(len(by_index))]


def is_background(name: str) -> bool:
    return bool(_BACKGROUND.fullmatch(name))


def fit(names: Sequence[str], classes: int) -> bool:
    """Tell whether there is one name per class. A background after the last one shifts none."""
    return len(names) == classes or (len(names) == classes + 1 and is_background(names[-1]))


def select(text: str, names: Sequence[str] | None, count: int | None) -> list[int]:
    """Return the classes that ``--classes`` lists by index or by name, of ``count`` in all."""
    count, chosen = count or (len(names) if names else None), []
    for word in map(str.strip, text.split(",")):
        if word.isdecimal() and (count is None or int(word) < count):
            found = [int(word)]
        else:
            found = [i for i, name in enumerate(names or ()) if word.casefold() in _synonyms(name)]
        if not found:
            close = difflib.get_close_matches(word, names or (), 1)
            raise ValueError(
                f"--classes has {word!r}, which is not one of the model's classes. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + f"Pass indices{f' below {count}' if count else ''}, or names from --labels."
            )
        chosen += found
    return chosen


def _synonyms(name: str) -> list[str]:
    return [part.strip() for part in name.casefold().split(",")]
