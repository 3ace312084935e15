"""A recurrent model's state, which stays with ONNX Runtime from one run to the next."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.bridge.binding import device_of, value_at
from clbridge.bridge.loading import Model
from clbridge.bridge.routes import Direction, Transfer
from clbridge.bridge.signature import TensorInfo, admits, fixed
from clbridge.opencl.layout import address_of
from clbridge.opencl.tensor import Tensor


@dataclass
class _Carried:
    name: str
    value: Any
    on_host: bool


class State:
    """The values that one sequence of runs carries forward. ``Session.state`` makes one."""

    def __init__(
        self, model: Model, links: Mapping[str, str], initial: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(links, Mapping) or not isinstance(initial, Mapping | None):
            raise TypeError(
                "links must map each state input to the output that feeds it, such as "
                "{'h0': 'hn'}, and initial must map those inputs to arrays"
            )
        if stray := [name for name in initial or () if name not in links]:
            raise ValueError(f"initial has {stray[0]!r}, but the state's inputs are {list(links)}")
        self._model, self._links = model, tuple(links.items())
        self._initial = {
            name: _starting_value(_linked(model, name, output), (initial or {}).get(name))
            for name, output in self._links
        }
        self._outputs = {output: device_of(model, output) for output in links.values()}
        self.reset()

    def __del__(self) -> None:
        if "_carry" in vars(self):
            with self._model.lock:  # This may be the last reference to the session.
                vars(self).clear()

    def reset(self) -> None:
        """Go back to the initial values, from the next frame that is taken: as at a new scene."""
        self._carry = Carry(self._model, self._links, self._initial, self._outputs)

    def __repr__(self) -> str:
        return f"<clbridge state: {', '.join(f'{o} -> {i}' for i, o in self._links)}>"


class Carry:
    """A state's values from one reset to the next. Frames that are in flight keep theirs."""

    def __init__(
        self,
        model: Model,
        links: tuple[tuple[str, str], ...],
        initial: dict[str, NDArray[Any]],
        outputs: dict[str, Any],
    ) -> None:
        self._model, self._links, self._initial = model, links, initial
        #: The device on which each output is to stay, or None for the host.
        self.outputs = outputs
        self.lock = threading.RLock()
        self.inputs = [
            _Carried(name, value_at(address_of(array), array.shape, array.dtype), True)
            for name, array in initial.items()
        ]

    def __del__(self) -> None:
        if "inputs" in vars(self):
            with self._model.lock:  # A device's memory must go before the session that gave it.
                self.inputs.clear()
                vars(self).clear()

    def advance(self, produced: dict[str, Any]) -> list[Transfer]:
        """Take the next values out of a run's outputs. Returns the records of both ends."""
        records = []
        with self._model.lock:
            for carried, (_, output) in zip(self.inputs, self._links, strict=True):
                records.append(self._record(carried.name, "input", carried))
                carried.value, carried.on_host = produced[output], self.outputs[output] is None
                records.append(self._record(output, "output", carried))
            for output in self.outputs:
                del produced[output]
        return records

    def _record(self, name: str, direction: Direction, carried: _Carried) -> Transfer:
        nbytes = math.prod(carried.value.shape()) * self._initial[carried.name].itemsize
        crosses = carried.on_host and not self._model.provider.on_host
        return Transfer(name, "state", nbytes, 0, 0, nbytes * crosses, direction)


def _linked(model: Model, name: str, output: str) -> TensorInfo:
    signature = model.signature
    wanted, given = signature.lookup("input", name), signature.lookup("output", output)
    if output in signature.accepted:
        raise ValueError(f"The output {output!r} is itself an input, so it is no state")
    shape = fixed(given.shape)
    if wanted.dtype != given.dtype or (shape is not None and not admits(wanted.shape, shape)):
        raise ValueError(
            f"The output {output!r} is {given}, so it cannot feed the input {name!r}, which is "
            f"{wanted}. The model's outputs are {signature.listing('output')}."
        )
    return wanted


def _starting_value(info: TensorInfo, given: Any) -> NDArray[Any]:
    if given is None:
        shape = fixed(info.shape)
        if shape is None:
            raise ValueError(
                f"The state {info.name!r} is {info}, so it has no shape to start from. Pass "
                f"initial={{{info.name!r}: array}}, or fix its dimensions with Session's dims."
            )
        return np.zeros(shape, info.dtype)
    array = np.array(given.get() if isinstance(given, Tensor) else given, order="C")
    if array.dtype != info.dtype or not admits(info.shape, array.shape):
        raise (TypeError if array.dtype != info.dtype else ValueError)(
            f"initial[{info.name!r}] must be {info}, got {array.dtype}{list(array.shape)}"
        )
    return array
