"""Trying a model on larger and smaller inputs, where half precision overflows or vanishes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.bridge.loading import RuntimeModel
from clbridge.cli import agreement
from clbridge.cli.compare import inputs

#: Made-up floats lie between 0 and 1. These give a faint signal, 8-bit levels and 16-bit levels.
FACTORS = (0.001, 255, 65_000)


def verdicts(
    queue: cl.CommandQueue,
    session: cb.Session,
    reference: RuntimeModel,
    values: inputs.Values,
    given: Collection[str],
    tolerance: agreement.Tolerance,
) -> Iterator[tuple[str, str]]:
    """Yield a status and a text for each factor. The inputs in ``given`` keep the user's values.

    A model need not be meant for such inputs, so a difference is only a warning.
    """
    floats = [name for name, x in values.items() if x.dtype.kind == "f" and name not in given]
    for factor in FACTORS if floats else ():
        label = f"Inputs up to {factor:,}:"
        scaled = values | {name: np.asarray(values[name] * factor) for name in floats}
        try:
            arrays = reference.session.run(None, scaled)
        except Exception:  # ONNX Runtime's exceptions share no narrower base.
            yield "skipped", f"{label} the CPU provider refuses them."
            continue
        expected = dict(zip(reference.info.signature.outputs, arrays, strict=True))
        try:
            outputs = session.run(inputs.on_device(queue, scaled))
        except cb.BridgeError as error:
            yield "WARNING", f"{label} {error}"
            continue
        found = {n: agreement.compare(x.get(), expected[n], tolerance) for n, x in outputs.items()}
        name, worst = max(found.items(), key=lambda item: item[1].error)
        if worst.agrees and not worst.error:
            yield "ok", f"{label} every output is identical."
        elif worst.agrees:
            yield "ok", f"{label} every output is within {worst.error:.1e} of its largest value."
        else:
            yield "WARNING", f"{label} {name!r} {worst.text}."
