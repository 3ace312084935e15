"""What the tasks share: the labels, the spelling of options, and the form of a result."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from clbridge.cli.run import labels
from clbridge.cli.run.reading import InputFrame
from clbridge.pipeline.tasks.base import Misfit, Model, Observer

# The tiler's scale, which always has a value here, is not the flag of that name.
_OPTION = re.compile(
    r"\b(task|tensor|softmax|head|normalized|keypoints|threshold|output_range|tile|border|overlap"
    r"|blend|fit|crop_fraction|dtype|scale(?!=\d))=('\w+'|-?\w+|\(.*?\))?"
)


def with_flags(message: str) -> str:
    """Spell the options in one of the library's messages as this command's flags."""

    def flag(found: re.Match[str]) -> str:
        name, value = found[1].replace("_", "-"), re.sub(r"[' ()]", "", found[2] or "True")
        if value in ("True", "False"):
            return f"--{name}" if value == "True" else f"--no-{name}"
        return f"--{name}={value}" if name == "output-range" else f"--{name} {value}"

    return _OPTION.sub(flag, message)


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from error


@dataclass
class Result:
    fields: dict[str, Any]
    summary: str
    #: Makes what ``--output`` saves, which is a picture or a dict of arrays.
    content: Callable[[], Any]
    mask: NDArray[Any] | None = None


class Report(Observer):
    """Puts a pipeline's results into words and pictures, and checks the labels."""

    checks = True
    #: Each option of the pipeline's task, with the flag that sets it.
    flags: ClassVar[dict[str, str]] = {}

    def __init__(
        self, model: Model, options: argparse.Namespace, note: Callable[[str], None]
    ) -> None:
        self._options, self._note = options, note
        metadata = model.metadata
        self._own_names = labels.from_metadata(metadata)
        self.labels = self._own_names
        if options.labels:
            self.labels = labels.read(options.labels, options.labels_encoding, note)
        if "names" in metadata and not self.labels:
            note("the names in the model's metadata cannot be read. Pass --labels.")

    def task_options(self) -> dict[str, Any]:
        given = {name: getattr(self._options, flag) for name, flag in self.flags.items()}
        given["tensor"] = self._options.tensor
        return {name: value for name, value in given.items() if value is not None}

    def note(self, text: str) -> None:
        self._note(with_flags(text))

    def classes(self, count: int | None, head: str | None = None) -> Iterable[int] | None:
        if count is not None:
            self._check_labels(count)
        return None

    def __call__(self, result: Any, frame: InputFrame) -> Result:
        raise NotImplementedError

    def describe(self, arrays: dict[str, NDArray[Any]]) -> tuple[dict[str, Any], str]:
        """The fields and the summary of a result that is on the host, and has no picture."""
        raise NotImplementedError

    def finish(self) -> None:
        """Called after the last picture."""

    def _check_labels(self, classes: int) -> None:
        if self.labels and not labels.fit(self.labels, classes):
            raise Misfit(
                f"{self._label_count()}, but the model has "
                f"{_counted(classes, 'class', 'classes')}, so the names would be wrong. Pass the "
                "labels that the model was trained with, and look for a heading or a background "
                "class among them."
            )

    def _label_count(self) -> str:
        source = self._options.labels or "The model's metadata"
        return f"{source} has {_counted(len(self.labels or ()), 'label', 'labels')}"

    def _entry(self, index: int, **fields: Any) -> dict[str, Any]:
        if self.labels and not 0 <= index < len(self.labels):
            raise Misfit(
                f"{self._label_count()}, but the model gave class {index}. Pass the labels that "
                "the model was trained with."
            )
        return {"index": int(index), "label": self.labels and self.labels[index], **fields}


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


def name_of(entry: dict[str, Any]) -> str:
    # ImageNet's names list their synonyms.
    return str(entry["label"] or f"class {entry['index']}").split(",")[0]


def rounded(values: Any) -> Any:
    """Convert to lists of floats that have no more digits than float32 holds."""
    return np.asarray(values, np.float32).astype(str).astype(float).tolist()
