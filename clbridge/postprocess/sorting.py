"""Sorting keys on a GPU, with sort.cl."""

from __future__ import annotations

import numpy as np

from clbridge.integers import ceil_div
from clbridge.plans.programs import Kernel
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef

RUN_KEYS, FAN_IN = 1024, 16

#: The cost, in operations, of a read from global memory that the next step waits for.
READ_WORK = 30
#: The cost, in operations, of one work item in a group that sorts one run.
RUN_WORK = 10_000


def macros() -> dict[str, int]:
    return {"RUN_KEYS": RUN_KEYS, "FAN_IN": FAN_IN}


def run_count(keys: int) -> int:
    return ceil_div(keys, RUN_KEYS)


def merge(
    recorder: Recorder,
    kernel: Kernel,
    keys: TensorRef,
    most: int,
    keep: int,
    totals: TensorRef | None,
) -> TensorRef:
    """Merge the sorted runs in each row of ``keys``. Return the tensor with the best ``keep``.

    A row was sorted from ``most`` keys, or from the number that ``totals`` holds on the device.
    """
    (rows, row_length), span = keys.shape, RUN_KEYS
    spare = recorder.scratch(keys.shape, np.uint64) if most > span else keys
    while span < most:
        room = min(span, keep)
        recorder.launch(
            kernel,
            (min(ceil_div(most, span) * room, row_length), rows),
            (recorder.profile.group_limit, 1),
            work=FAN_IN * room.bit_length() * READ_WORK,
            runs=keys,
            merged=spare,
            row_length=row_length,
            span=span,
            keep=keep,
            totals=totals,
            total=-1 if totals else most,
        )
        keys, spare, span = spare, keys, span * FAN_IN
    return keys
