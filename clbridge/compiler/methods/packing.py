"""Packing a matrix into panels of columns, so that a kernel reads it in the order of memory.

A constant is packed once, by a launch of pack.cl. An activation is copied in each run.
"""

from __future__ import annotations

import math
from typing import TypeVar

import numpy as np

from clbridge.compiler.builder import Builder
from clbridge.compiler.expressions import FLOAT16, FLOAT32
from clbridge.compiler.layers import Product, Window
from clbridge.compiler.methods.access import is_aligned, lanes_in
from clbridge.compiler.views import Buffer, View, dense
from clbridge.integers import ceil_div, round_up
from clbridge.plans.commands import PACKED, Address, Constant, Packed
from clbridge.plans.layout import DType
from clbridge.plans.recorder import Recorder
from clbridge.symbolic import fixed

_ROWS_PER_ITEM = 256  # On a CPU.
_WINOGRAD_ROWS = 36 + 9

_L = TypeVar("_L", Product, Window)


def constant_of(buffer: Buffer) -> Constant:
    """The slot of a buffer whose contents the host knows."""
    if not isinstance(buffer.slot, Constant):
        assert buffer.array is not None
        # OpenCL has no empty buffers.
        array = buffer.array if buffer.size else np.zeros(1, buffer.stored)
        buffer.slot = Constant(array, buffer.lasting)
    return buffer.slot


def matrix_type(layer: Product | Window) -> DType:
    """The type in which the layer's kernel reads its matrix."""
    assert layer.matrix
    return FLOAT16 if layer.half else layer.matrix.buffer.stored


def _group_rank(layer: Product | Window) -> int:
    return layer.group_rank if isinstance(layer, Product) else 1


def with_whole_panels(g: Builder, layer: _L, panel: int) -> _L:
    """If the matrix is an activation, give it rows that hold whole panels, by a copy if need be."""
    matrix = layer.matrix
    if matrix is None or matrix.known:
        return layer
    *outer, columns = matrix.shape
    ready = columns % panel == 0 and matrix.rank == _group_rank(layer) + 2 and not g.target.cpu
    ready = ready and matrix.buffer.stored == matrix_type(layer)
    if ready and is_aligned(matrix.move(-1, 0), lanes_in(matrix)):
        return layer
    # No output comes from the columns beyond the last, so they may hold anything.
    padded = g.new((*outer, round_up(columns, panel)), matrix.dtype, stored=matrix_type(layer))
    return layer.replace(matrix=g.assign(padded.slice(-1, 0, columns), matrix))


def panels(
    g: Builder,
    layer: Product | Window,
    panel: int,
    *,
    overlap: int = 0,
    depth: int = 0,
    winograd: bool = False,
) -> View:
    """Return the matrix with the axes that convolve.cl expects in ``w``.

    The other options apply only to a constant. ``overlap`` is the length of a vector: the last
    vector then holds the final columns, and so repeats some from the vector before it. ``depth``
    pads each tap's channels with zeros. ``winograd`` puts 6x6 transformed points before the taps.
    """
    matrix, rank = layer.matrix, _group_rank(layer)
    assert matrix
    if matrix.known:
        dtype = FLOAT32 if winograd else matrix_type(layer)
        arguments = matrix, rank, dtype, panel, overlap, depth, winograd
        arguments = fixed(arguments) if matrix.steady else arguments
        key = _pack, g.target.profile.group, *arguments
        found: View = g.memo.get(key) or _pack(g, *arguments)
        if matrix.steady:
            g.memo[key] = found
        row_step, panel_step = panel, found.strides[-3]
    else:
        found = matrix
        row_step, panel_step = found.strides[-2], panel
    groups = found.splice(rank, found.rank, (), ()).broadcast(layer.out.shape[5:])
    return groups.splice(0, 0, (1,) * 5, (row_step, panel_step, 0, 0, 0))


def _pack(
    g: Builder,
    matrix: View,
    rank: int,
    dtype: DType,
    panel: int,
    overlap: int,
    depth: int,
    winograd: bool,
) -> View:
    """The result's axes are the groups, the panels, the rows and a panel's columns."""
    groups, (*taps, channels, columns) = matrix.shape[:rank], matrix.shape[rank:]
    depth, count, cpu = depth or channels, ceil_div(columns, panel), g.target.cpu
    rows = depth * (_WINOGRAD_ROWS if winograd else math.prod(taps))
    shape = (*groups, count, rows, panel)
    g.check_size(shape, dtype)

    # pack.cl counts through the channels, three axes of taps, the panels and three of groups.
    source = matrix.transpose(-2, *range(matrix.rank - 3, rank - 1, -1), *range(rank)[::-1])
    source = source.repeat(1 + len(taps), *[1] * (3 - len(taps)), count)
    lengths = (depth, *((1, 1, 1) if winograd else source.shape[1:4]), *source.shape[4:])
    items, band = math.prod(lengths), _ROWS_PER_ITEM if cpu else 1
    stored = matrix.buffer.stored
    recorder = Recorder(g.target.profile, {})
    macros = {"CPU": cpu, "BYTES": stored.itemsize, "TO_HALF": stored != dtype == FLOAT16}
    recorder.launch(
        recorder.program("ops/pack.cl", macros)["transform" if winograd else "pack"],
        (ceil_div(items, band),),
        (1 if cpu else g.target.profile.group,),
        source=Address(constant_of(matrix.buffer)),
        first=matrix.offset,
        strides=source.strides,
        lengths=lengths + (1,) * (3 - rank),
        items=items,
        band=band,
        channels=channels,
        columns=columns,
        column_step=matrix.strides[-1],
        panel=panel,
        last=round_up(columns, overlap) - overlap if overlap else columns,
        shift=-columns % overlap if overlap else 0,
        target=Address(PACKED),
    )
    size = math.prod(shape)
    slot = Packed(size * dtype.itemsize, recorder.finish().commands, matrix.steady)
    return dense(Buffer(size, matrix.dtype, dtype, slot=slot, slack=True), shape)
