"""Foreseeing the shapes of outputs, so that memory can be bound for them before a run.

A model's declared shapes are only a first guess. Exporters leave dimensions unnamed, and reuse a
name for different lengths; and some shapes depend on the data. So what runs really produce
overrules the declaration, and an output that proves unforeseeable is left to ONNX Runtime.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping

from clbridge.bridge.loading import Model
from clbridge.bridge.signature import Dims, admits, fixed
from clbridge.opencl.layout import Shape

_MAX_REMEMBERED = 1024


class OutputShapes:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = model.signature.outputs
        self._static = all(
            fixed(info.shape) is not None for info in model.signature.inputs.values()
        )
        self._lock = threading.RLock()
        self._seen: dict[tuple[str, frozenset[tuple[str, Shape]]], Shape] = {}
        self._misdeclared: set[str] = set()
        self._data_dependent: set[str] = set()
        #: Changes whenever something is learnt, which outdates the plans made before.
        self.epoch = 0

    def declared(self, name: str, inputs: Mapping[str, Shape]) -> Dims | None:
        """The declared shape, with each name that the inputs settle replaced by its length."""
        if name in inputs:
            return inputs[name]
        dims = self._outputs[name].shape
        if dims is None or name in self._misdeclared:
            return None
        lengths: dict[object, set[int]] = {key: {n} for key, n in self._model.dims.items()}
        for input_name, shape in inputs.items():
            symbols = self._model.signature.lookup("input", input_name).shape or ()
            for symbol, length in zip(symbols, shape, strict=False):
                if isinstance(symbol, str):
                    lengths.setdefault(symbol, set()).add(length)
        return tuple(min(lengths[d]) if len(lengths.get(d, ())) == 1 else d for d in dims)

    def expected(self, name: str, inputs: Mapping[str, Shape]) -> Shape | None:
        if name in self._data_dependent:
            return None
        seen = self._seen.get((name, frozenset(inputs.items())))
        return fixed(self.declared(name, inputs)) if seen is None else seen

    def bindable(self, name: str, shape: Shape) -> bool:
        """Whether memory of this shape may be bound: it is right, or the run will say so."""
        dims = self._outputs[name].shape
        if self._model.provider.on_host:
            # ONNX Runtime refuses to bind a shape that contradicts the model, even the true one.
            return admits(dims, shape)
        # A download from a device may fill memory of the wrong shape without a word.
        return self._static and shape == dims and name not in self._misdeclared

    def check(self, name: str, inputs: Mapping[str, Shape], shape: Shape) -> None:
        """Raise if the shape of ``out[name]`` cannot be right."""
        dims = self.declared(name, inputs)
        if dims is not None and not admits(dims, shape):
            raise ValueError(
                f"The output {name!r} has shape {dims} for these inputs, but out has {shape}. "
                "Pass that shape. If the model's declaration is wrong, one run without out= "
                "corrects it."
            )

    def learn(self, name: str, inputs: Mapping[str, Shape], shape: Shape) -> None:
        key = name, frozenset(inputs.items())
        with self._lock:
            if name in self._data_dependent and name in self._misdeclared:
                return
            if not admits(self.declared(name, inputs), shape):
                self._misdeclared.add(name)
            elif name in self._data_dependent or self._seen.get(key) == shape:
                return
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            if self._seen.setdefault(key, shape) != shape:
                self._data_dependent.add(name)
            self.epoch += 1
