"""``Engine``: the interface through which a ``Session`` runs a model, and its records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import pyopencl as cl
from numpy.typing import NDArray

from clbridge.model.signature import Signature
from clbridge.opencl.tensor import Tensor
from clbridge.plans.layout import DType, Layout, Shape

Route: TypeAlias = Literal["mapped", "staged", "svm", "shared"]
Direction: TypeAlias = Literal["input", "output"]
#: Each state input, with the output that feeds it in the next run.
Links: TypeAlias = tuple[tuple[str, str], ...]


class Node(NamedTuple):
    """A node of a model, from ``Session.cpu_nodes``.

    Attributes:
        name: The node's name, which may be empty.
        op_type: The node's ONNX operator, such as ``"Conv"``.

    Example:
        >>> operators = {node.op_type for node in session.cpu_nodes}
    """

    name: str
    op_type: str


@dataclass(frozen=True)
class Transfer:
    """How one tensor was moved in one run, from ``Session.transfers``.

    Attributes:
        name: The tensor's name in the model.
        route: ``"mapped"``, ``"staged"`` or ``"svm"`` for a tensor that went between OpenCL memory
            and the host. It is ``"shared"`` for a buffer that DirectML used in place, ``"host"``
            for a NumPy input, ``"state"`` for a recurrent value, and ``"device"`` for a tensor that
            stayed on the device.
        nbytes: The tensor's size in bytes.
        copied_bytes: The bytes that clbridge copied, to transfer the tensor, to make it
            contiguous, or to put it in a shared buffer.
        driver_copied_bytes: The bytes that the OpenCL driver copied to map the tensor. OpenCL does
            not report this, so a copy is assumed unless the driver is known to make none.
        provider_copied_bytes: The bytes that the provider copied between the host and its own
            device memory.
        direction: ``"input"`` or ``"output"``.

    Example:
        >>> copied = [t.name for t in session.transfers if not t.zero_copy]
    """

    name: str
    route: Route | Literal["host", "state", "device"]
    nbytes: int
    copied_bytes: int
    driver_copied_bytes: int
    provider_copied_bytes: int
    direction: Direction

    @property
    def zero_copy(self) -> bool:
        """Whether clbridge, the driver and the provider all copied nothing."""
        return not (self.copied_bytes or self.driver_copied_bytes or self.provider_copied_bytes)


@dataclass(frozen=True)
class EngineInfo:
    """The values behind the properties of a ``Session``."""

    signature: Signature
    provider: str
    options: dict[str, str]
    reason: str
    cpu_nodes: tuple[Node, ...] | None


@dataclass(frozen=True, eq=False)
class Call:
    """A run's operand names and layouts, which have been checked against the signature.

    Runs with the same layouts get the same object, so an engine can use it as the key of its plans.
    The operands themselves are passed as a list: the inputs, then the ``out`` tensors.
    """

    inputs: dict[str, Layout]
    out: dict[str, Layout]
    numpy_inputs: frozenset[str]
    #: The inputs that must be copied before the model runs, because their memory will not last.
    transient: frozenset[str]
    #: The outputs that a state carries to the next run.
    carried: frozenset[str]
    #: Whether the caller goes on enqueueing commands while the run is pending.
    overlapped: bool


class PendingRun(Protocol):
    """A run in three steps, for a stream. It must end in ``receive`` or ``abandon``."""

    def send(self) -> None:
        """Take the inputs, on the caller's thread."""

    def infer(self) -> None:
        """Do the work that needs no OpenCL call, on any thread."""

    def receive(self) -> dict[str, Tensor]:
        """Deliver the outputs, on the caller's thread."""

    def interrupt(self) -> None:
        """Keep ``infer`` from starting, or make it fail soon."""

    def abandon(self) -> None:
        """Give the run up. ``infer`` must not be running."""


class CarriedValues(Protocol):
    """A state's values between two resets, in whatever memory the engine keeps them."""

    def get(self) -> dict[str, NDArray[Any]]:
        """Return host copies by input name. They all come from the same run."""


class Engine(Protocol):
    #: The records of the last run to finish.
    transfers: tuple[Transfer, ...]

    @property
    def info(self) -> EngineInfo: ...

    def metadata(self) -> Mapping[str, str]:
        """The model's own ``metadata_props``."""

    def output_shapes(self, inputs: Mapping[str, Shape]) -> Mapping[str, Shape | None]:
        """The shape that each output will have, where that is known before a run."""

    def check(self) -> None:
        """Wait for the runs that did not block and can fail, and raise the first failure."""

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        """A dense tensor in the kind of memory that costs a run least."""

    def new_state(self, links: Links, initial: Mapping[str, NDArray[Any]]) -> CarriedValues:
        """Create the values of one sequence, which ``run`` and ``start`` take as ``state``."""

    def run(
        self, call: Call, operands: list[Any], wait: list[cl.Event], state: Any, is_blocking: bool
    ) -> dict[str, Tensor]:
        """Run after the ``wait`` events and the queue's work, and return the outputs by name."""

    def start(
        self, call: Call, operands: list[Any], wait: list[cl.Event], state: Any
    ) -> PendingRun:
        """Prepare a run whose steps the caller then takes one by one. Nothing is enqueued yet."""
