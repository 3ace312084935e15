"""``--task raw``: every output as it is, with a summary of its values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result


class Raw(Report):
    def __call__(self, result: dict[str, cb.Tensor], frame: InputFrame) -> Result:
        arrays = {name: x.get() for name, x in result.items()}
        return Result(*self.describe(arrays), lambda: arrays)

    def describe(self, arrays: dict[str, NDArray[Any]]) -> tuple[dict[str, Any], str]:
        described = {name: _statistics(array) for name, array in arrays.items()}
        summary = "; ".join(
            f"{name} {facts['dtype']}{facts['shape']}"
            + (f" from {facts['min']:g} to {facts['max']:g}" if arrays[name].size else "")
            for name, facts in described.items()
        )
        return {"outputs": described}, summary


def _statistics(array: NDArray[Any]) -> dict[str, Any]:
    numbers: dict[str, float | None] = dict.fromkeys(("min", "max", "mean"))
    if array.size:
        with np.errstate(all="ignore"):
            found = array.min(), array.max(), array.mean(dtype=float)
        numbers = dict(zip(numbers, map(float, found), strict=True))
    return {"shape": list(array.shape), "dtype": array.dtype.name, **numbers}
