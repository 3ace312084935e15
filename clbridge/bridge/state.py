"""A recurrent model's state, which stays with ONNX Runtime from one run to the next."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.bridge.binding import devices_of, download, value_at
from clbridge.bridge.loading import RuntimeModel
from clbridge.model.engine import Direction, Links, Transfer
from clbridge.plans.layout import address_of, bytes_at


@dataclass
class _StateInput:
    name: str
    value: Any
    on_host: bool


class StateValues:
    """A state's values between two resets. A frame that is in flight keeps the old object."""

    def __init__(
        self, model: RuntimeModel, links: Links, initial: Mapping[str, NDArray[Any]]
    ) -> None:
        self._model, self._links, self._initial = model, links, initial
        devices = devices_of(model, "output")
        #: The device on which each output is to stay, or None for the host.
        self.outputs = {output: devices.get(output) for _, output in links}
        self.lock = threading.RLock()
        #: The values, in the order of the links. A run replaces the whole list, and never modifies
        #: a value.
        self.inputs = [
            _StateInput(name, value_at(address_of(array), array.shape, array.dtype), True)
            for name, array in initial.items()
        ]

    def __del__(self) -> None:
        if "inputs" in vars(self):
            with self._model.lock:  # Device memory must be freed before its session is.
                self.inputs.clear()
                vars(self).clear()

    def advance(self, produced: dict[str, Any]) -> list[Transfer]:
        """Move the next values out of a run's outputs. Return the input and output records."""
        with self._model.lock:
            records = [self._record(x.name, "input", x) for x in self.inputs]
            self.inputs = [
                _StateInput(name, produced[output], self.outputs[output] is None)
                for name, output in self._links
            ]
            for carried, (_, output) in zip(self.inputs, self._links, strict=True):
                records.append(self._record(output, "output", carried))
            for output in self.outputs:
                del produced[output]
        return records

    def get(self) -> dict[str, NDArray[Any]]:
        """Copy the values without ``lock``, which a stream's caller and worker must not share."""
        with self._model.lock:
            return {
                carried.name: self._copy(carried, output)
                for carried, (_, output) in zip(self.inputs, self._links, strict=True)
            }

    def _copy(self, carried: _StateInput, output: str) -> NDArray[Any]:
        value = carried.value
        array = np.empty(value.shape(), self._initial[carried.name].dtype)
        if array.size and carried.on_host:
            array.reshape(-1).view(np.uint8)[:] = bytes_at(value.data_ptr(), array.nbytes)
        elif array.size:
            array[...] = download(self._model, output, value, self.outputs[output], array.dtype)
        return array

    def _record(self, name: str, direction: Direction, carried: _StateInput) -> Transfer:
        nbytes = math.prod(carried.value.shape()) * self._initial[carried.name].itemsize
        crosses = carried.on_host and not self._model.provider.on_host
        return Transfer(name, "state", nbytes, 0, 0, nbytes * crosses, direction)
