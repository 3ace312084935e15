"""A hook through which ``clbridge bench`` sees each command and each run of a model."""

from __future__ import annotations

from typing import Protocol

import pyopencl as cl


class Tracer(Protocol):
    def command(self, name: str, nbytes: int | None, event: cl.Event) -> None:
        """A command was enqueued just now. A kernel has no ``nbytes``."""

    def inference(self, start: float, end: float) -> None:
        """The model ran between these readings of ``time.perf_counter``."""


tracer: Tracer | None = None
