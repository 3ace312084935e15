"""The file that stores the results of tuning, for one model on one device.

Nothing in the file is run or compiled. It only names methods, and an unknown name selects the
default.
"""

from __future__ import annotations

import functools
import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from clbridge import files
from clbridge.opencl.queues import QueueInfo
from clbridge.plans import programs

if TYPE_CHECKING:
    from clbridge.compiler.stages import Compiler

#: Increase this when the file's fields or the text from ``choices.describe`` change.
VERSION = 1

_RETRY_SECONDS = (0.01, 0.05, 0.2)


class LayerKey(NamedTuple):
    #: ``kind`` describes what is the same for every input size, and ``layout`` the rest.
    kind: str
    layout: str
    #: How many values the layer computes.
    size: int


class Outcome(NamedTuple):
    #: The name of the winner, or None for the default.
    method: str | None = None
    #: The names of the methods that have been tried.
    tried: tuple[str, ...] = ()


Outcomes: TypeAlias = dict[LayerKey, Outcome]


class Store:
    def __init__(self, info: QueueInfo, compiler: Compiler) -> None:
        self._info, self._compiler = info, compiler
        self.folder = files.cache_folder() / "tuning"

    @functools.cached_property
    def key(self) -> dict[str, str]:
        """Everything known that can affect a timing."""
        device, target = self._info.device, self._compiler.target
        variant = "cpu" if target.cpu else "gpu"
        return {
            "device": f"{target.profile.name}, {target.profile.compute_units} compute units",
            "driver": f"{device.platform.name.strip()} {device.driver_version.strip()}",
            "kernels": f"{variant}, {target.matrix_unit}" if target.matrix_unit else variant,
            "precision": "float16" if target.half else "float32",
            "source": _source_digest(),
            "model": _digest(self._outline()),
        }

    @property
    def path(self) -> Path:
        return self.folder / f"{_digest(self.key)}.json"

    def _outline(self) -> list[Any]:
        """The model without the values of its weights, which do not change its speed."""
        graph, signature = self._compiler.model.graph, self._compiler.model.signature
        return [
            [(info.dtype.name, info.shape) for info in signature.inputs.values()],
            [(node.op_type, node.inputs) for node in graph.nodes],
            [x.shape for x in graph.constants.values()],
        ]

    def read(self) -> Outcomes:
        """Read the outcomes. A missing, damaged or outdated file counts as empty."""
        try:
            if not self.folder.is_dir():  # If nothing was ever tuned, skip computing the key.
                return {}
            content = json.loads(self.path.read_bytes())
            if (content["version"], content["key"]) != (VERSION, self.key):
                return {}
            return dict(_parsed(**entry) for entry in content["layers"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return {}

    def update(self, outcomes: Mapping[LayerKey, Outcome]) -> None:
        """Merge the outcomes into the file, which another process may have changed."""
        for pause in _RETRY_SECONDS:
            try:
                return self._write({**self.read(), **outcomes})
            except PermissionError:  # Windows does not replace a file while someone reads it.
                time.sleep(pause)
        return self._write({**self.read(), **outcomes})

    def _write(self, outcomes: Outcomes) -> None:
        layers = [key._asdict() | outcome._asdict() for key, outcome in outcomes.items()]
        content = {"version": VERSION, "key": self.key, "layers": layers}
        with files.replacing(self.path) as temporary:
            temporary.write_text(json.dumps(content, indent=1), "utf-8")


def _parsed(kind: Any, layout: Any, size: Any, method: Any, tried: Any) -> tuple[LayerKey, Outcome]:
    texts = kind, layout, "" if method is None else method, *tried
    if type(size) is not int or size < 0 or any(type(text) is not str for text in texts):
        raise ValueError("The entry is damaged")
    return LayerKey(kind, layout, size), Outcome(method, tuple(tried))


@functools.cache
def _source_digest() -> str:
    return _digest([programs.source_of(file) for file in programs.files_in("ops")])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
