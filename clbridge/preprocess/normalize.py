"""``normalize``: scaling a tensor by its percentiles, or by its mean and deviation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from clbridge.errors import integer
from clbridge.frames.records import finite
from clbridge.integers import ceil_div
from clbridge.opencl import queues
from clbridge.opencl.operations import execute, queue_of
from clbridge.opencl.tensor import Tensor
from clbridge.opencl.wrapping import Source
from clbridge.plans.programs import Program
from clbridge.plans.recorder import Recorder
from clbridge.plans.references import TensorRef
from clbridge.plans.strided import cast_macros, merged

#: The kernels count elements in 32 bits, and step a little past the last.
_MAX_SIZE = 2**32 - 2**24
_MAX_AXES = 8
#: One work item takes a group of fewer elements than this.
_SMALL = 1024
#: The fewest elements of a part on a CPU and on a GPU, and the most.
_LEAST_PART, _MOST_PART = {True: 2**15, False: 2**13}, 2**22
#: On a CPU, a part of this many elements repays histograms of 16 bits.
_WIDE_PART = 2**19
#: Enough for a state in normalize.cl, and for a part's survey or sums.
_STATE_BYTES, _PARTIAL_BYTES = 128, 32
#: The operations that one pass spends on an element, generously.
_WORK = 40


def normalize(
    x: Any,
    percentiles: Sequence[float] | None = (1, 99.8),
    *,
    axes: int | Sequence[int] | None = None,
    nan: float | None = None,
    out: Source | None = None,
    wait_for: queues.WaitFor = None,
    kernels: queues.Kernels = "auto",
) -> Tensor:
    """Scale a tensor so that a low percentile becomes 0, and a high one becomes 1.

    The result is ``(x - low) / (high - low)``, and is not clipped. The percentiles are those of
    ``numpy.nanpercentile``, so NaN is left out. If they coincide, as in sparse data, the minimum
    and the maximum take their place. Only a constant input gives zeros. All the work is on the
    device, and the call does not block.

    Infinite values stay infinite. They count towards the percentiles as the nearest finite value
    does, and are left out of the mean and the deviation.

    Args:
        x: A tensor of integers or floats, with any shape and strides. It may also be a pyopencl
            array, or any array that exports OpenCL memory through DLPack.
        percentiles: The low and the high percentile, from 0 to 100. With None, the result is
            ``(x - mean) / deviation``, whose deviation is that of ``numpy.nanstd``.
        axes: The axes that the statistics are taken over. The default is all of them. For example,
            ``(2, 3, 4)`` scales each channel of each item of ``[N, C, D, H, W]`` separately.
        nan: The value that NaN becomes in the result. By default, it stays NaN.
        out: A contiguous tensor or a buffer for the result. It must not overlap ``x``.
        wait_for: Events to wait for first.
        kernels: Forces the kernels that are written for a ``"cpu"`` or for a ``"gpu"``.

    Returns:
        A contiguous float32 tensor with the shape of ``x``. Without ``out``, it is in new memory,
        which the caller owns.

    Example:
        >>> y = cb.normalize(x, (1, 99.8), axes=(2, 3))
    """
    queue = queue_of(x, "x")
    if axes is not None:
        axes = tuple(integer("axes", axis) for axis in (axes if np.iterable(axes) else [axes]))
    options = (
        _checked_percentiles(percentiles),
        axes,
        None if nan is None else finite("nan", nan),
        queues.info_of(queue).cpu_shaped(kernels),
    )
    return execute("normalize", queue, {"x": x, "out": out}, wait_for, _plan, *options)["out"]


def _checked_percentiles(given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    found = tuple(finite("percentiles", p) for p in (given if np.iterable(given) else [given]))
    if len(found) != 2 or not 0 <= found[0] < found[1] <= 100:
        raise ValueError(
            "percentiles must be a lower and a higher number from 0 to 100, such as (1, 99.8), or "
            f"None for the mean and the deviation; got {given!r}"
        )
    return found


class _Axes(NamedTuple):
    """The AXES of statistics.cl."""

    shape: Sequence[int]
    to: Sequence[int]
    source: Sequence[int]


def _axes_of(x: TensorRef, out: TensorRef, chosen: set[int]) -> _Axes:
    axes = [(x.shape[axis], out.strides[axis], x.strides[axis]) for axis in chosen]
    axes = merged(sorted(axes, key=lambda axis: abs(axis[2])))
    if len(axes) > _MAX_AXES:
        raise ValueError(
            f"x has shape {list(x.shape)}, with over {_MAX_AXES} reduced or kept axes that cannot "
            "be joined. Transpose it so that the reduced axes come last, and pass a copy() of that."
        )
    return _Axes(*zip(*axes, strict=True))


def _plan(
    recorder: Recorder,
    percentiles: tuple[float, ...] | None,
    axes: tuple[int, ...] | None,
    nan: float | None,
    cpu: bool,
) -> None:
    x, profile = recorder.input("x"), recorder.profile
    macros, rank = cast_macros(profile, x.dtype), len(x.shape)
    chosen = set(
        range(rank) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, rank)
    )
    if math.prod(x.shape) > _MAX_SIZE:
        raise ValueError(f"x has over {_MAX_SIZE:,} elements. Normalise it in parts.")
    out = recorder.result("out", x.shape, np.dtype(np.float32))
    if not x.layout.nbytes:
        return
    kept, reduced = _axes_of(x, out, set(range(rank)) - chosen), _axes_of(x, out, chosen)
    groups, count = math.prod(kept.shape), math.prod(reduced.shape)

    # There are enough parts to keep the device busy, if they are not too small then.
    wanted = ceil_div(profile.compute_units * (2 if cpu else 8), groups)
    parts = max(min(wanted, count // _LEAST_PART[cpu]), ceil_div(count, _MOST_PART))
    size = ceil_div(count, parts)
    workers = 1 if cpu else profile.group
    digit = 16 if cpu and size >= _WIDE_PART and x.dtype.itemsize > 1 else 8
    dense = (reduced.source[0], reduced.to[0]) == (x.dtype.itemsize, 4)
    macros |= {"BYTES": x.dtype.itemsize, "CPU": cpu, "DENSE": cpu and dense}
    program = recorder.program(
        "preprocess/normalize.cl", macros | {"WORKERS": workers, "DIGIT": digit}
    )

    # A percentile is taken as it was written, in decimal.
    quantiles = [round(Fraction(str(p)) / 100 * 2**62) for p in percentiles or (0, 0)]
    elements = {"x": x, "kept": kept, "reduced": reduced, "count": count}
    result = {"out": out, "missing": math.nan if nan is None else nan}
    if count < _SMALL:
        recorder.launch(
            program["normalize_small"],
            (groups,),
            (workers,),
            work=_WORK * count * (16 * x.dtype.itemsize if percentiles else 4),
            groups=groups,
            percentiles=percentiles is not None,
            quantiles=quantiles,
            **elements,
            **result,
        )
        return
    large = _LargeGroups(
        recorder, program, groups, workers, elements | {"parts": parts, "size": size}
    )
    large.survey(quantiles)
    if percentiles:
        large.select(quantiles, 8 * x.dtype.itemsize, digit)
    else:
        large.add_up()
    large.each_part("write_parts", states=large.states, **result)


class _LargeGroups:
    """The passes over groups that are cut into parts."""

    def __init__(
        self, recorder: Recorder, program: Program, groups: int, workers: int, parts: dict[str, Any]
    ) -> None:
        self._recorder, self._program, self._groups = recorder, program, groups
        self._workers, self._arguments, self._parts = workers, parts, parts["parts"]
        self.states = recorder.scratch((groups, _STATE_BYTES), np.uint8)
        self._partials = recorder.scratch((groups, self._parts, _PARTIAL_BYTES), np.uint8)

    def each_part(self, name: str, **arguments: Any) -> None:
        self._recorder.launch(
            self._program[name],
            (self._groups * self._parts * self._workers,),
            (self._workers,),
            work=_WORK * ceil_div(self._arguments["size"], self._workers),
            **self._arguments,
            **arguments,
        )

    def _each_group(self, name: str, **arguments: Any) -> None:
        self._recorder.launch(
            self._program[name],
            (self._groups,),
            (self._workers,),
            work=_WORK * (self._parts + arguments.get("bins", 0)),
            states=self.states,
            groups=self._groups,
            parts=self._parts,
            **arguments,
        )

    def survey(self, quantiles: list[int]) -> None:
        self.each_part("survey_parts", surveys=self._partials)
        self._each_group("begin_groups", surveys=self._partials, quantiles=quantiles)

    def add_up(self) -> None:
        for last in False, True:
            self.each_part("sum_parts", totals=self._partials, states=self.states)
            self._each_group("apply_sums", totals=self._partials, last=last)

    def select(self, quantiles: list[int], bits: int, digit: int) -> None:
        recorder, most = self._recorder, (4 if bits > digit else 1) << digit
        counts = recorder.scratch((self._groups, self._parts, most), np.uint32)
        for shift in reversed(range(0, bits, digit)):
            bins = 1 << digit if shift + digit == bits else most
            histograms: dict[str, Any] = {"counts": counts, "bins": bins}
            self.each_part("count_digits", states=self.states, shift=shift, **histograms)
            if self._parts > 1:
                grid, group = (self._groups * bins,), (recorder.profile.group,)
                merge = self._program["merge_counts"]
                recorder.launch(merge, grid, group, parts=self._parts, **histograms)
            self._each_group("choose_digits", shift=shift, quantiles=quantiles, **histograms)
