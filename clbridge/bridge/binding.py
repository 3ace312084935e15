"""ONNX Runtime's IO binding: bind host memory, run, and keep what the runtime allocated."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from clbridge.bridge.loading import RuntimeModel
from clbridge.errors import BridgeError
from clbridge.hardware.runtime import message, onnxruntime
from clbridge.model.engine import Direction
from clbridge.model.signature import ONNX_TYPES
from clbridge.plans.layout import DType, Shape, array_at

_FATAL_ONLY = 4


class Named(Protocol):
    name: str
    value: Any


class DeviceMemory(NamedTuple):
    """A tensor in memory that the provider takes for its own. It stands in for an OrtValue."""

    device: Any
    element_type: int
    shape: Shape
    pointer: int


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


def devices_of(model: RuntimeModel, direction: Direction) -> dict[str, Any]:
    """The GPU on which the provider reads each input or makes each output. Others are left out."""
    if not model.provider.resident:
        return {}
    session, device = model.session, onnxruntime().capi._pybind_state.OrtDevice
    if direction == "input":
        places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    else:
        places = zip(session.get_outputs(), session.get_output_memory_infos(), strict=True)
    # Binding to this device uses the session's own allocator. The one behind the Python API would
    # put DirectML's memory on adapter 0.
    return {
        tensor.name: device(
            device.gpu(), device.default_memory(), at.device_vendor_id, at.device_id
        )
        for tensor, at in places
        if at and at.name != "Cpu" and at.device_mem_type.name == "DEFAULT"
    }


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
            for x in inputs:
                if type(x.value) is DeviceMemory:
                    inner.bind_input(x.name, *x.value)
                else:
                    inner.bind_ortvalue_input(x.name, x.value)
            for name, device in loose.items():
                inner.bind_output(name, device or self._host)
            for y in outputs:
                if type(y.value) is DeviceMemory:
                    inner.bind_output(y.name, *y.value)
                else:
                    inner.bind_ortvalue_output(y.name, y.value)
            inner.synchronize_inputs()
            try:
                self._session.run_with_iobinding(inner, self.options)
            except BaseException:
                # The nodes before the failure may still be working in the operands' memory.
                with contextlib.suppress(Exception):
                    inner.synchronize_inputs()
                    inner.synchronize_outputs()
                raise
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
