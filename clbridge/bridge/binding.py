"""ONNX Runtime's IO binding: bind host memory, run, and keep what the runtime allocated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from clbridge.bridge.loading import RuntimeModel
from clbridge.errors import BridgeError
from clbridge.hardware.runtime import message, onnxruntime
from clbridge.model.signature import ONNX_TYPES
from clbridge.plans.layout import DType, Shape, array_at

_FATAL_ONLY = 4


class Named(Protocol):
    name: str
    value: Any


def value_at(address: int, shape: Shape, dtype: DType) -> Any:
    """Make an OrtValue that points at host memory. It binds six times as fast as a pointer."""
    view = array_at(address or 4096, shape, None, f"u{dtype.itemsize}")
    wrap = onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type
    try:
        return wrap(view, ONNX_TYPES[dtype.name])._get_c_value()
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
        raise _refusal(f"{dtype}{list(shape)}", error) from error


def _refusal(what: str, error: Exception) -> BridgeError:
    return BridgeError(f"ONNX Runtime could not bind {what}: {message(error)}")


def device_of(model: RuntimeModel, output: str) -> Any:
    """The GPU on which the provider makes an output, or None for the host."""
    if not model.provider.resident:
        return None
    places = dict(
        zip(model.info.signature.outputs, model.session.get_output_memory_infos(), strict=True)
    )
    place, device = places[output], onnxruntime().capi._pybind_state.OrtDevice
    if place.name == "Cpu" or place.device_mem_type.name != "DEFAULT":
        return None
    # Binding to this device uses the session's own allocator. The one behind the Python API would
    # put DirectML's memory on adapter 0.
    return device(device.gpu(), device.default_memory(), place.device_vendor_id, place.device_id)


def download(model: RuntimeModel, output: str, value: Any, device: Any, dtype: DType) -> Any:
    """Copy a value of ``output`` from the provider's ``device``. The caller holds the model's lock.

    Plugins and second GPUs need the session's own copy routine, which only a binding can reach. The
    memory is bound as integers, because ONNX Runtime makes no arrays of bfloat16 or float8.
    """
    try:
        inner = model.session.io_binding()._iobinding
        bits = ONNX_TYPES[f"uint{8 * dtype.itemsize}"]
        inner.bind_output(output, device, bits, value.shape(), value.data_ptr())
        return inner.copy_outputs_to_cpu()[0].view(dtype)
    except Exception as error:
        raise BridgeError(
            f"ONNX Runtime could not copy {output!r} from the {model.provider.name} provider's "
            f"device: {message(error)}"
        ) from error


class Binding:
    """An IO binding, which serves one run at a time.

    It calls the C++ objects behind ONNX Runtime's Python classes directly. The bookkeeping that
    those classes do for graph capture takes longer than a small model does.
    """

    def __init__(self, model: RuntimeModel) -> None:
        self._lock = model.lock
        try:
            with self._lock:
                self._inner = model.session.io_binding()._iobinding
        except Exception as error:
            raise _refusal("the model", error) from error
        self._session, self._on_host = model.session._sess, model.provider.on_host
        self._classes = onnxruntime().capi._pybind_state
        device = self._classes.OrtDevice
        self._host = device(device.cpu(), device.default_memory(), 0)
        #: Setting ``options.terminate`` stops a run. Failures are raised, so they are not logged.
        self.options = onnxruntime().RunOptions()
        self.options.log_severity_level = _FATAL_ONLY

    def run(
        self, inputs: Sequence[Named], outputs: Sequence[Named], loose: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Bind the operands, run the model, and unbind them.

        ``loose`` maps each output that ONNX Runtime must allocate to its device, or to None for the
        host. The result has the OrtValue of each such output.
        """
        if loose or not self._on_host:
            with self._lock:
                return self._run(inputs, outputs, loose)
        inner = self._inner
        try:
            for operand in inputs:
                inner.bind_ortvalue_input(operand.name, operand.value)
            for operand in outputs:
                inner.bind_ortvalue_output(operand.name, operand.value)
            self._session.run_with_iobinding(inner, self.options)
        finally:
            inner.clear_binding_inputs()
            inner.clear_binding_outputs()
        return {}

    def _run(
        self, inputs: Sequence[Named], outputs: Sequence[Named], loose: Mapping[str, Any]
    ) -> dict[str, Any]:
        inner = self._inner
        try:
            # A device provider copies an input when it is bound, so every run binds afresh.
            for operand in inputs:
                inner.bind_ortvalue_input(operand.name, operand.value)
            for name, device in loose.items():
                inner.bind_output(name, device or self._host)
            for operand in outputs:
                inner.bind_ortvalue_output(operand.name, operand.value)
            inner.synchronize_inputs()
            self._session.run_with_iobinding(inner, self.options)
            inner.synchronize_outputs()
            values = inner.get_outputs()
            return {name: self._kept(values, index) for index, name in enumerate(loose)}
        finally:
            inner.clear_binding_inputs()
            inner.clear_binding_outputs()

    def _kept(self, values: Any, index: int) -> Any:
        """Return a value that survives clearing the binding.

        Older versions of ONNX Runtime return the binding's own value, which clearing frees.
        """
        value = values[index]
        if value is not values[index]:
            return value
        holder = self._classes.OrtValueVector()
        holder.push_back(value)
        return holder[0]
