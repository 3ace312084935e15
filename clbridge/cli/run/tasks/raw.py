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
        described = {name: _statistics(array) for name, array in arrays.items()}
        summary = "; ".join(
            f"{name} {facts['dtype']}{facts['shape']}"
            + (f" from {facts['min']:g} to {facts['max']:g}" if arrays[name].size else "")
            for name, facts in described.items()
        )
        return Result({"outputs": described}, summary, lambda: arrays)


def _statistics(array: NDArray[Any]) -> dict[str, Any]:
    values = array.astype(float)
    with np.errstate(all="ignore"):
        numbers = {
            f.__name__: float(f(values)) if array.size else None for f in (np.min, np.max, np.mean)
        }
    return {"shape": list(array.shape), "dtype": array.dtype.name, **numbers}
