"""Turning the arguments of a run into a ``Call``, which is checked before anything is enqueued."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clbridge.model.engine import Call, Engine, Links
from clbridge.model.signature import Signature, TensorInfo, fixed
from clbridge.opencl import queues
from clbridge.opencl.tensor import Tensor, assemble, tensor_layout
from clbridge.opencl.wrapping import as_tensor, is_memory, svm_behind
from clbridge.plans.layout import Layout, check_disjoint, check_fits, host_layout, new_layout

#: A state's links, whether all inputs must be copied, and whether the run overlaps other work.
Mode: TypeAlias = tuple[Links, bool, bool]
PLAIN: Mode = (), False, False

# A call's key is its mode, and then three items for each operand: its role, name and layout.
_INPUT, _NUMPY, _NUMBER, _OUT = "input", "numpy", "number", "output"
_HOST_ARRAYS, _NUMBERS = (np.ndarray, np.generic), (bool, int, float)
_MAX_CALLS = 256


class Calls:
    """Checks the arguments of one session's runs. Layouts seen before are not checked again."""

    def __init__(self, queue: cl.CommandQueue, engine: Engine) -> None:
        self._queue, self._engine = queue, engine
        self._signature = signature = engine.info.signature
        self._sole_input, self._sole_output = signature.sole("input"), signature.sole("output")
        self._fixed = {
            (role, name): (shape, info.dtype)
            for role, infos in ((_INPUT, signature.accepted), (_OUT, signature.outputs))
            for name, info in infos.items()
            if (shape := fixed(info.shape)) is not None
        }
        #: For each input whose type is narrower than float32, its size in bytes as float32.
        self._as_float32 = {
            name: 4 * math.prod(shape)
            for (role, name), (shape, dtype) in self._fixed.items()
            if role is _INPUT and dtype.itemsize < 4 and math.prod(shape) > 1
        }
        #: The inputs and outputs for which a plain buffer is accepted with no further check.
        self._bare = {k: v for k, v in self._fixed.items() if k[1] not in self._as_float32}
        context = queues.info_of(queue).context_handle
        self._checked = functools.lru_cache(_MAX_CALLS)(
            functools.partial(_check, signature, context)
        )

    def gather(
        self, inputs: Any, out: Any, wait_for: queues.WaitFor, mode: Mode = PLAIN
    ) -> tuple[Call, list[Any], list[cl.Event]]:
        """The call, its operands, and the events that it must wait for."""
        queue = self._queue
        wait = [] if wait_for is None else queues.foreign_events(queue, wait_for)
        if mode is PLAIN and type(inputs) is Tensor and type(out) is Tensor:
            # A fast path for one input and one output. With fine-grained SVM, a run is so short
            # that a microsecond matters.
            source, target = self._sole_input, self._sole_output
            if source and target and not (inputs.events or out.events):
                first, second = tensor_layout(inputs), tensor_layout(out)
                call = self._checked(mode, _INPUT, source, first, _OUT, target, second)
                return call, [inputs, out], wait
        if mode[0]:
            # Inputs and outputs that the state carries do not count when deciding whether a value
            # may be passed without its name.
            signature, (fed, carried) = self._signature, zip(*mode[0], strict=True)
            inputs = _by_sole_name(inputs, [n for n in signature.required if n not in fed])
            out = _by_sole_name(out, [n for n in signature.outputs if n not in carried])
        key: list[Any] = [mode]
        operands: list[Any] = []
        shapes = None
        for role, given in ((_INPUT, inputs),) if out is None else ((_INPUT, inputs), (_OUT, out)):
            for name, value in given.items() if type(given) is dict else self._named(role, given):
                if type(value) is cl.Buffer and (known := self._bare.get((role, name))):
                    value = assemble(queue, value, *known)
                elif type(value) is not Tensor:
                    if role is _INPUT and (on_host := self._host_input(name, value)):
                        key += on_host[:3]
                        operands.append(on_host[3])
                        continue
                    if role is _OUT and shapes is None and (role, name) not in self._fixed:
                        given_inputs = _layouts(key, _INPUT, _NUMPY, _NUMBER).items()
                        shapes = self._engine.output_shapes({n: t.shape for n, t in given_inputs})
                    value = self._tensor(role, name, value, shapes or {})
                if value.events:
                    same = value.queue is queue
                    wait += value.events if same else queues.foreign_events(queue, value.events)
                key += role, name, tensor_layout(value)
                operands.append(value)
        return self._checked(*key), operands, wait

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

    def _host_input(self, name: str, value: Any) -> tuple[str, str, Layout, NDArray[Any]] | None:
        """The role, name, layout and array of a NumPy input or a plain number."""
        if isinstance(value, _HOST_ARRAYS) and not svm_behind(value):
            array = np.asarray(value)
            return _NUMPY, name, host_layout(array), array
        if type(value) in _NUMBERS:
            info = self._signature.lookup(_INPUT, name)
            if all(length == 1 for length in info.shape or ()):
                array = _number(info, value)
                return _NUMBER, name, new_layout(array.shape, array.dtype), array
        return None

    def _tensor(self, role: str, name: str, value: Any, shapes: Mapping[str, Any]) -> Tensor:
        known = self._fixed.get((role, name))
        if role is _INPUT and name in self._as_float32 and is_memory(value):
            self._suspect_float32(name, value.size)
        info, label = self._signature.lookup(role, name), f"The {role} {name!r}"
        if not is_memory(value):
            return as_tensor(self._queue, value, label)
        shape = known[0] if known else shapes.get(name)
        if shape is None:
            raise ValueError(
                f"{label} is {info}, which is not a fixed shape, and a plain buffer has no shape "
                f"of its own. Pass clbridge.wrap(queue, buffer, shape, {info.dtype.name!r})."
            )
        return as_tensor(self._queue, value, label, shape, info.dtype)

    def _suspect_float32(self, name: str, nbytes: int) -> None:
        if self._as_float32.get(name) == nbytes and self._as_float32.pop(name, 0):
            info = self._signature.accepted[name]
            warnings.warn(
                f"The input {name!r} is {info}, but its buffer has {nbytes:,} bytes, which is "
                "exactly what float32 would take. clbridge does not convert inputs, so the buffer "
                f"must hold {info.dtype}. If it does, silence this warning by passing "
                f"clbridge.wrap(queue, buffer, shape, {info.dtype.name!r}).",
                RuntimeWarning,
                stacklevel=5,
            )


def _check(signature: Signature, context: int, *key: Any) -> Call:
    links, transient, overlapped = key[0]
    inputs, out = _layouts(key, _INPUT, _NUMPY, _NUMBER), _layouts(key, _OUT)
    labelled_inputs = [(f"inputs[{name!r}]", layout) for name, layout in inputs.items()]
    labelled_out = [(f"out[{name!r}]", layout) for name, layout in out.items()]
    for label, layout in labelled_inputs + labelled_out:
        check_fits(label, layout, context)
    for name, output in links:
        if name in inputs or output in out:
            raise ValueError(
                f"The state feeds the output {output!r} to the input {name!r}, so you cannot pass "
                "either of them yourself. Leave them out of inputs and out."
            )
    signature.check(inputs, out, dict(links))
    check_disjoint(labelled_out, labelled_inputs)
    return Call(
        inputs,
        out,
        frozenset(_layouts(key, _NUMPY, _NUMBER)),
        frozenset(inputs if transient else _layouts(key, _NUMBER)),
        frozenset(output for _, output in links),
        overlapped,
    )


def _number(info: TensorInfo, value: float) -> NDArray[Any]:
    """Convert a Python number for an input with one element. Only a float may be rounded."""
    kinds = {bool: "b", int: "iufV", float: "fV"}[type(value)]
    if info.dtype.kind not in kinds:
        raise TypeError(
            f"The input {info.name!r} must be {info}, got {value!r}. Nothing is cast, so pass a "
            "number of that type."
        )
    try:
        with np.errstate(over="raise"):
            return np.full([1] * len(info.shape or ()), np.array(value, info.dtype))
    except (OverflowError, FloatingPointError):
        raise ValueError(f"The input {info.name!r} is {info}, which cannot hold {value}") from None


def _by_sole_name(given: Any, names: list[str]) -> Any:
    bare = given is not None and not isinstance(given, Mapping | list | tuple)
    return {names[0]: given} if bare and len(names) == 1 else given


def _layouts(key: Any, *roles: str) -> dict[str, Layout]:
    return {key[i + 1]: key[i + 2] for i in range(1, len(key), 3) if key[i] in roles}
