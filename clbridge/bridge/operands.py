"""Turning the arguments of a run into tensors, and checking them before anything is enqueued."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from clbridge.bridge.engine import CallKey
from clbridge.bridge.plan import Call, Setting
from clbridge.bridge.signature import TensorInfo, fixed
from clbridge.bridge.state import State
from clbridge.opencl import queues
from clbridge.opencl.layout import Layout, Shape, check_disjoint, check_fits, host_layout
from clbridge.opencl.tensor import Tensor, assemble
from clbridge.opencl.wrapping import as_tensor, is_memory, svm_behind

# A key holds three items for each operand: its role, its name and its layout.
_INPUT, _NUMPY, _OUT = "input", "numpy", "output"
# It may end with three that are no operand: this role, a state's links, and whether to snapshot.
_MODE = "mode"
_HOST_ARRAYS = (np.ndarray, np.generic)


class Operands:
    def __init__(self, setting: Setting) -> None:
        self._queue, self._shapes = setting.queue, setting.shapes
        self._signature = signature = setting.model.signature
        self._sole_input, self._sole_output = signature.sole("input"), signature.sole("output")
        self._fixed = {
            (role, name): (shape, info.dtype)
            for role, infos in ((_INPUT, signature.accepted), (_OUT, signature.outputs))
            for name, info in infos.items()
            if (shape := fixed(info.shape)) is not None
        }

    def gather(
        self, inputs: Any, out: Any, wait_for: queues.WaitFor
    ) -> tuple[CallKey, list[Any], list[cl.Event]]:
        """A call's key, operands and wait list. This runs every time, so it checks little."""
        queue = self._queue
        wait = [] if wait_for is None else queues.foreign_events(queue, wait_for)
        if type(inputs) is Tensor and type(out) is Tensor and not (inputs.events or out.events):
            # The tightest loop there is, spelt out: a microsecond shows beside fine-grained SVM.
            source, target = self._sole_input, self._sole_output
            if source and target:
                return (
                    (_INPUT, source, inputs._layout, _OUT, target, out._layout),
                    [inputs, out],
                    wait,
                )
        key: list[Any] = []
        operands: list[Any] = []
        for role, given in ((_INPUT, inputs),) if out is None else ((_INPUT, inputs), (_OUT, out)):
            for name, value in given.items() if type(given) is dict else self._named(role, given):
                if type(value) is not Tensor:
                    if role is _INPUT and isinstance(value, _HOST_ARRAYS) and not svm_behind(value):
                        value = np.asarray(value)
                        key += _NUMPY, name, host_layout(value)
                        operands.append(value)
                        continue
                    value = self._tensor(role, name, value, key)
                if value.events:
                    same = value.queue is queue
                    wait += value.events if same else queues.foreign_events(queue, value.events)
                key += role, name, value._layout
                operands.append(value)
        return tuple(key), operands, wait

    def gather_with(
        self, inputs: Any, out: Any, wait_for: queues.WaitFor, state: State | None, snapshot: bool
    ) -> tuple[CallKey, list[Any], list[cl.Event]]:
        """As ``gather``, for a call with a state or in a stream."""
        links = () if state is None else self.links_of(state)
        if links:
            # A state's own tensors do not count when asking whether a name may be left out.
            signature, (fed, carried) = self._signature, zip(*links, strict=True)
            inputs = _by_sole_name(inputs, [n for n in signature.required if n not in fed])
            out = _by_sole_name(out, [n for n in signature.outputs if n not in carried])
        key, operands, wait = self.gather(inputs, out, wait_for)
        return (*key, _MODE, links, snapshot), operands, wait

    def links_of(self, state: State) -> tuple[tuple[str, str], ...]:
        if not isinstance(state, State):
            raise TypeError(f"state must come from session.state(), got {type(state).__name__}")
        if state._model.signature is not self._signature:
            raise ValueError("The state is another session's. Make one with this one's state().")
        return state._links

    def _named(self, role: str, given: Any) -> Any:
        name = self._sole_input if role is _INPUT else self._sole_output
        if type(given) not in (Tensor, cl.Buffer) and isinstance(given, Mapping):
            return given.items()
        if name is None or type(given) in (list, tuple):
            kind = ValueError if name is None else TypeError
            raise kind(
                f"Pass the {role}s as a dict by name, not as a {type(given).__name__}. "
                f"The model's {role}s are {self._signature.listing(role)}."
            )
        return ((name, given),)

    def _tensor(self, role: str, name: str, value: Any, key: list[Any]) -> Tensor:
        if type(value) is cl.Buffer and (known := self._fixed.get((role, name))):
            return assemble(self._queue, value, *known)
        info, label = self._signature.lookup(role, name), f"The {role} {name!r}"
        if not is_memory(value):
            return as_tensor(self._queue, value, label)
        shape = fixed(info.shape)
        if shape is None and role is _OUT:
            shape = self._shapes.expected(name, _input_shapes(tuple(key)))
        if shape is None:
            raise ValueError(_needs_shape(label, info))
        return as_tensor(self._queue, value, label, shape, info.dtype)

    def check(self, key: CallKey) -> Call:
        """Check a call whose key is new."""
        inputs, out = _layouts(key, _INPUT, _NUMPY), _layouts(key, _OUT)
        context = queues.info_of(self._queue).context_handle
        labelled_inputs = {f"inputs[{name!r}]": layout for name, layout in inputs.items()}
        labelled_out = {f"out[{name!r}]": layout for name, layout in out.items()}
        for label, layout in (labelled_inputs | labelled_out).items():
            check_fits(label, layout, context)
        links, snapshot = key[-2:] if key and key[-3] is _MODE else ((), False)
        for name, output in links:
            if name in inputs or output in out:
                raise ValueError(
                    f"The state feeds the output {output!r} to the input {name!r}, and neither "
                    "passes through OpenCL. Leave them out of inputs and out."
                )
        self._signature.check(inputs, out, dict(links))
        for name, layout in out.items():
            self._shapes.check(name, _input_shapes(key), layout.shape)
        check_disjoint(labelled_out, labelled_inputs)
        carried = frozenset(output for _, output in links)
        return Call(inputs, out, frozenset(_layouts(key, _NUMPY)), carried, snapshot)


def _by_sole_name(given: Any, names: list[str]) -> Any:
    bare = given is not None and not isinstance(given, Mapping | list | tuple)
    return {names[0]: given} if bare and len(names) == 1 else given


def _layouts(key: CallKey, *roles: str) -> dict[str, Layout]:
    return {key[i + 1]: key[i + 2] for i in range(0, len(key), 3) if key[i] in roles}


def _input_shapes(key: CallKey) -> dict[str, Shape]:
    return {name: layout.shape for name, layout in _layouts(key, _INPUT, _NUMPY).items()}


def _needs_shape(label: str, info: TensorInfo) -> str:
    return (
        f"{label} is {info}, so bare memory does not say what shape it has. "
        f"Pass clbridge.wrap(queue, buffer, shape, {info.dtype.name!r})."
    )
