"""What is printed and saved for a stack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.cli.run.stacks.axes import Arranged
from clbridge.cli.run.stacks.files import Stack, Step
from clbridge.cli.run.tasks.base import Report


@dataclass
class Outcome:
    #: The fields and the summary of each line to print.
    lines: list[tuple[dict[str, Any], str]]
    #: What can be saved, by its field in the JSON record.
    contents: dict[str, Stack | dict[str, NDArray[Any]]] = field(default_factory=dict)


def of_arrays(
    results: dict[str, NDArray[Any]], given: Arranged, report: Report, task: str
) -> Outcome:
    """For results that lack the input's axes of space. Each classification has its own line."""
    arrays = {name: given.outer_only(array) for name, array in results.items()}
    if task == "raw":
        fields, summary = report.describe(arrays)
        outer = "".join(axis for axis in given.axes if axis in given.outer)
        return Outcome([({"axes": outer} | fields, summary)], {"output": arrays})
    lines = []
    for index in np.ndindex(results["scores"].shape[:-1]):
        fields, summary = report.describe({name: x[index] for name, x in results.items()})
        lines.append(({"position": given.position(index)} | fields, summary))
    return Outcome(lines, {"output": arrays})


def of_map(name: str, result: Stack, report: Report, task: str) -> Outcome:
    array, axes = result.array, result.axes
    if task == "segment" and "C" in axes:
        array, axes = array.squeeze(axes.index("C")), axes.replace("C", "")
    if task == "image":
        size = [array.shape[axes.index(axis)] for axis in "XYZ" if axis in axes]
        fields, summary = {"size": size}, sides(size)
    else:
        fields, summary = report.describe({name: array})
    facts: dict[str, Any] = {"axes": axes, "shape": list(array.shape)}
    return Outcome([(facts | fields, summary)], {"output": Stack(array, axes, result.steps)})


def scaled(stack: Stack, space: str, scales: Sequence[float] | None) -> dict[str, Step]:
    """The steps of a result. Those along ``space`` are left out if its scales are not known."""
    steps = {axis: step for axis, step in stack.steps.items() if axis not in space}
    for axis, scale in zip(space, scales or (), strict=False):
        if step := stack.steps.get(axis):
            steps[axis] = step._replace(size=step.size / scale)
    return steps


def sides(lengths: Iterable[object]) -> str:
    return "x".join(map(str, lengths))
