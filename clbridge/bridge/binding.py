"""ONNX Runtime's IO binding: bind host memory, run, and read what the runtime allocated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from clbridge.bridge import providers
from clbridge.bridge.loading import Model
from clbridge.bridge.runtime import onnxruntime
from clbridge.bridge.signature import ONNX_TYPES
from clbridge.opencl.layout import DType, Shape, array_at

_FATAL_ONLY = 4


class Named(Protocol):
    name: str
    value: Any


def value_at(address: int, shape: Shape, dtype: DType) -> Any:
    """An OrtValue that points at host memory. Binding one is six times as fast as a pointer."""
    view = array_at(address or 4096, shape, None, f"u{dtype.itemsize}")
    wrap = onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type
    return wrap(view, ONNX_TYPES[dtype.name])._get_c_value()


class Binding:
    """The binding of one run at a time.

    It calls the C++ objects behind ONNX Runtime's Python classes, whose bookkeeping for graph
    capture takes longer than a small model does.
    """

    def __init__(self, model: Model) -> None:
        self._outer = model.session.io_binding()
        self._inner, self._session = self._outer._iobinding, model.session._sess
        self._on_host = model.provider.on_host
        self._lock = providers.exclusive_lock if model.provider.exclusive else None
        # An output that was bound with a wrong shape is put right by a second run, which would
        # also log any other failure.
        self._quiet = onnxruntime().RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY

    def run(self, inputs: Sequence[Named], outputs: Sequence[Named]) -> None:
        """Run with every output bound, and unbind."""
        inner = self._inner
        if not self._on_host:
            with self.results(inputs, outputs, ()):
                return
        try:
            for leg in inputs:
                inner.bind_ortvalue_input(leg.name, leg.value)
            for leg in outputs:
                inner.bind_ortvalue_output(leg.name, leg.value)
            self._session.run_with_iobinding(inner, self._quiet)
        finally:
            inner.clear_binding_inputs()
            inner.clear_binding_outputs()

    @contextlib.contextmanager
    def results(
        self, inputs: Sequence[Named], outputs: Sequence[Named], unbound: Sequence[str]
    ) -> Iterator[list[Any]]:
        """Run, and lend the OrtValues that the runtime allocated for the ``unbound`` outputs."""
        inner = self._inner
        try:
            with self._lock or contextlib.nullcontext():
                # A device provider copies an input when it is bound, so every run binds afresh.
                for leg in inputs:
                    inner.bind_ortvalue_input(leg.name, leg.value)
                for name in unbound:
                    self._outer.bind_output(name)
                for leg in outputs:
                    inner.bind_ortvalue_output(leg.name, leg.value)
                inner.synchronize_inputs()
                self._session.run_with_iobinding(inner, self._quiet if outputs else None)
                inner.synchronize_outputs()
            yield self._outer.get_outputs()[: len(unbound)] if unbound else []
        finally:
            with self._lock or contextlib.nullcontext():
                inner.clear_binding_inputs()
                inner.clear_binding_outputs()
