"""What the tasks share: the choice of an output, and a way to tell of their guesses."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from numpy.typing import NDArray

from clbridge.errors import GuessWarning, caller_level
from clbridge.model.signature import TensorInfo
from clbridge.opencl import queues
from clbridge.opencl.operations import OnQueue
from clbridge.opencl.tensor import Tensor
from clbridge.pipeline.frame import Frame, Outputs
from clbridge.pipeline.tiling import Tiler
from clbridge.preprocess.spec import PreprocessSpec
from clbridge.session import Session, metadata_of, queue_of

if TYPE_CHECKING:  # These import onnx, which is slow.
    from clbridge.native.frames import HostFrame
    from clbridge.native.steps import Ref, Steps

_T = TypeVar("_T")

#: A guess is settled once this many frames that are not blank have failed to contradict it.
_PATIENCE = 30


class Misfit(ValueError):
    """The options do not fit the model, so every frame would fail alike."""


class Model(NamedTuple):
    """What a task knows of its model. Without a session, it can only ``record``."""

    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str]
    session: Session | None = None

    @staticmethod
    def of(session: Session) -> Model:
        return Model(session.outputs, metadata_of(session), session)


def unsettled(question: str, cure: str) -> Misfit:
    return Misfit(
        f"Only the model's results can tell {question}, and compiled code does not guess. Pass "
        f"{cure}, or first run a typical picture, which --sample PICTURE does."
    )


class Observer:
    """Hears what a task finds out. Messages name an option as ``head=`` or ``head='yolox'``."""

    #: Whether every frame is checked against the guesses, although that waits for its results.
    checks = False

    def __init__(self) -> None:
        self._noted: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            warnings.warn(text[0].upper() + text[1:], GuessWarning, stacklevel=caller_level())

    def classes(self, count: int | None, head: str | None = None) -> Iterable[int] | None:
        """Hear how many classes the model has. For a ``head``, return any that are to be kept."""
        return None


class Task:
    name: ClassVar[str]
    #: Its options, apart from those of every task.
    options: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: Model,
        observer: Observer,
        tensor: str | None = None,
        kernels: queues.Kernels = "auto",
    ) -> None:
        self._model, self.observer = model, observer
        if model.session:
            self._queue = queue_of(model.session)
            self._on_queue = OnQueue(self._queue)
            self._cpu = queues.info_of(self._queue).cpu_shaped(kernels)
        self.kernels, self.tensor = kernels, tensor
        #: Whether a guess is still open. Until none is, ``finish`` reads values on the host.
        self.guessing = False
        self._agreeing = 0
        self._listing = ", ".join(f"{info.name!r} ({info})" for info in model.outputs)
        if tensor not in (None, *(info.name for info in model.outputs)):
            raise Misfit(f"There is no output {tensor!r}. The model's are {self._listing}.")

    @property
    def reads_values(self) -> bool:
        """If not, ``finish`` only submits plans, which depend on no value."""
        return self.guessing or self.observer.checks

    def chosen(self, outputs: dict[str, _T]) -> dict[str, _T]:
        return outputs if self.tensor is None else {self.tensor: outputs[self.tensor]}

    def tiling(self, spec: PreprocessSpec) -> dict[str, Any] | None:
        """The options of a ``Tiler``, if the model is to run in tiles."""
        return None

    def tiler(self, spec: PreprocessSpec) -> Tiler | None:
        assert self._model.session
        options = self.tiling(spec)
        return None if options is None else Tiler(self._model.session, spec, **options)

    def begin(self, frame: Frame, wait_for: queues.WaitFor) -> None:
        """Take from the frame's source what ``finish`` will need."""

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> Any:
        """Make the result of the ``chosen`` outputs."""
        raise NotImplementedError

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        """As ``finish``, for a C host. It returns the tensors that the host is to bind."""
        raise NotImplementedError

    def assemble(self, parts: Outputs, out: Any) -> Any:
        """Make a result of its tensors."""
        (result,) = parts.values()
        return result

    def _agrees(self, frame: Frame) -> None:
        """Note a frame that fits the guess, but does not prove it."""
        self._agreeing += not frame.is_blank
        self.guessing = self.guessing and self._agreeing < _PATIENCE

    def _sole(self, outputs: dict[str, _T]) -> _T:
        if len(outputs) > 1:
            raise Misfit(f"Choose an output with tensor=. The model's are {self._listing}.")
        return next(iter(outputs.values()))

    def _misfit(self, x: Tensor | Ref, wanted: str) -> Misfit:
        return Misfit(
            f"task={self.name!r} needs {wanted}, but the output is {x.dtype}{list(x.shape)}. "
            "Check the task; task='raw' takes any model."
        )


class Raw(Task):
    """The model's outputs as they are. The session itself writes them to ``out``."""

    name = "raw"

    def finish(self, outputs: Outputs, frame: Frame, out: Any) -> Outputs:
        return outputs

    def record(
        self, steps: Steps, outputs: dict[str, Ref], frame: Frame, source: HostFrame
    ) -> dict[str, Ref]:
        return outputs

    def assemble(self, parts: Outputs, out: Any) -> Outputs:
        return parts


def on_unit_range(values: NDArray[Any]) -> bool:
    return not ((values < -1e-3) | (values > 1.001)).any()
