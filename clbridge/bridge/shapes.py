"""Predicting the shapes of outputs, so that memory can be bound for them before a run.

A model's declared shapes are only a first guess. Exporters leave dimensions unnamed or reuse a name
for different lengths, and some shapes depend on the data. So the shapes that runs really produce
override the declaration, and ONNX Runtime allocates any output that cannot be predicted.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import NamedTuple

from clbridge.bridge.loading import RuntimeModel
from clbridge.model.signature import Dims, admits, fixed
from clbridge.plans.layout import Shape

_MAX_REMEMBERED = 1024


class InputShapes(NamedTuple):
    """The shapes of a call's inputs, and what follows from them."""

    shapes: Mapping[str, Shape]
    #: The lengths that each named dimension has among them.
    lengths: dict[object, set[int]]
    #: The shapes that the outputs had in earlier runs with these inputs.
    seen: dict[str, Shape]


class OutputShapes:
    def __init__(self, model: RuntimeModel) -> None:
        self._signature, self._dims = model.info.signature, model.dims
        self._on_host, self._outputs = model.provider.on_host, self._signature.outputs
        self._static = all(fixed(i.shape) is not None for i in self._signature.inputs.values())
        self._lock = threading.RLock()
        self._known: dict[frozenset[tuple[str, Shape]], InputShapes] = {}
        self._misdeclared: set[str] = set()
        self._data_dependent: set[str] = set()
        #: It increases whenever a run reveals a new shape, which invalidates earlier plans.
        self.epoch = 0

    def given(self, shapes: Mapping[str, Shape]) -> InputShapes:
        key = frozenset(shapes.items())
        if known := self._known.get(key):
            return known
        lengths: dict[object, set[int]] = {symbol: {n} for symbol, n in self._dims.items()}
        for name, shape in shapes.items():
            symbols = self._signature.lookup("input", name).shape or ()
            for symbol, length in zip(symbols, shape, strict=False):
                if isinstance(symbol, str):
                    lengths.setdefault(symbol, set()).add(length)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        return self._known.setdefault(key, InputShapes(shapes, lengths, {}))

    def declared(self, name: str, inputs: InputShapes) -> Dims | None:
        """The declared shape, with each named dimension that the inputs determine filled in."""
        if name in inputs.shapes:
            return inputs.shapes[name]
        dims, lengths = self._outputs[name].shape, inputs.lengths
        if dims is None or name in self._misdeclared:
            return None
        return tuple(min(lengths[d]) if len(lengths.get(d, ())) == 1 else d for d in dims)

    def expected(self, name: str, inputs: InputShapes) -> Shape | None:
        if name in self._data_dependent:
            return None
        return inputs.seen[name] if name in inputs.seen else fixed(self.declared(name, inputs))

    def bindable(self, name: str, shape: Shape, shared: bool) -> bool:
        """Whether memory of this shape is safe to bind, because a wrong shape would be noticed."""
        dims = self._outputs[name].shape
        if self._on_host or shared:
            # ONNX Runtime refuses to bind a shape that contradicts the model, even the true one.
            return admits(dims, shape)
        # A download from a device may fill memory of the wrong shape without any error.
        return self._static and shape == dims and name not in self._misdeclared

    def check(self, name: str, inputs: InputShapes, shape: Shape) -> None:
        """Raise if the shape of ``out[name]`` cannot be right."""
        dims = self.declared(name, inputs)
        if dims is not None and not admits(dims, shape):
            raise ValueError(
                f"The output {name!r} has shape {dims} for these inputs, but out has {shape}. Pass "
                "a tensor of the output's shape. If the model declares a wrong shape, run it once "
                "without out=, so that the session learns the real one."
            )

    def learn(self, name: str, inputs: InputShapes, shape: Shape) -> None:
        with self._lock:
            if name in self._data_dependent and name in self._misdeclared:
                return
            if not admits(self.declared(name, inputs), shape):
                self._misdeclared.add(name)
            elif name in self._data_dependent or inputs.seen.get(name) == shape:
                return
            if inputs.seen.setdefault(name, shape) != shape:
                self._data_dependent.add(name)
            self.epoch += 1
