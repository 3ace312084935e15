"""Sampling a picture at positions that are on the device."""

from __future__ import annotations

import math

import numpy as np

from clbridge.compiler.builder import Builder, Declined, computed
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import GridSample, RoiAlign
from clbridge.compiler.ops.convolution import convolve
from clbridge.compiler.ops.reductions import per_channel
from clbridge.compiler.ops.sliding import Sliding, window_of
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, constant, counter


def _sample(
    g: Builder, out: View, x: View, grid: View, taps: int, padding: str, units: str
) -> None:
    """``out`` and ``x`` have the channels first, and ``grid`` has no axis for them.

    The picture's axes are the last of ``x``, and a point's coordinates are on the last of ``grid``.
    """
    x, grid, first = g.stored(x), g.stored(grid), x.rank - grid.shape[-1]
    source = x.splice(first, x.rank, (), ()).repeat(first, *out.shape[first:])
    size, steps = x.shape[first:][::-1], x.strides[first:][::-1]
    points = grid.pick(-1, 0).repeat(0, x.shape[0])
    g.add(GridSample(out, source, points, taps, size, steps, grid.strides[-1], padding, units))


@rule("GridSample", "com.microsoft.GridSample")
def grid_sample(g: Builder, node: OnnxNode, x: View, grid: View) -> View:
    """The input must be floating-point, with one to three spatial axes."""
    dimensions, size = x.rank - 2, grid.shape[1:-1]
    if dimensions > 3 or x.dtype.kind != "f":
        raise Declined("its input is not floating-point, or has more than three spatial axes")
    if (
        grid.rank != x.rank
        or grid.shape[:: x.rank - 1] != (x.shape[0], dimensions)
        or 0 in x.shape[2:]
    ):
        raise ValueError("the input is empty, or the grid does not match its batch size and rank")
    taps = {"nearest": 1, "linear": 2, "cubic": 4}[node.get("mode", "linear").removeprefix("bi")]
    padding = node.get("padding_mode", "zeros")
    if padding not in GridSample.PADDINGS:
        raise ValueError(f"it has no padding mode called {padding!r}")
    out = g.like((*x.shape[:2], *size), x.dtype, x)
    units = "centres" if node.get("align_corners") else "edges"
    _sample(g, out.move(1, 0), x.move(1, 0), grid, taps, padding, units)
    return out


@rule("DeformConv")
def deformable_conv(
    g: Builder,
    node: OnnxNode,
    x: View,
    w: View,
    offsets: View,
    bias: View | None = None,
    mask: View | None = None,
) -> View:
    # The taps are sampled into columns, and a pointwise convolution then weighs those.
    (batch, channels, *size), n = x.shape, x.rank - 2
    window = window_of(node, x.shape[2:], w.shape[2:])
    groups, sets, taps = node.get("group", 1), node.get("offset_group", 1), math.prod(window.taps)
    if offsets.shape != (expected := (batch, sets * taps * n, *window.outputs)) or 0 in size:
        raise ValueError(
            f"the input is empty, or the offsets are not of the shape {list(expected)}"
        )
    real = computed(x.dtype)
    within = np.array(list(np.ndindex(*window.taps))) * window.dilations - window.before
    offsets = g.cast(offsets, real).split(1, sets, taps, n)
    grid = g.new((batch, sets, taps, *window.outputs, n), real)
    for axis, stride in enumerate(window.strides):
        corners = g.map("mul", g.cast(counter(window.outputs, axis), real), stride)
        regular = g.map("add", corners, constant(within[:, axis], real).repeat(1, *[1] * n))
        g.assign(grid.pick(-1, n - 1 - axis), g.map("add", regular, offsets.pick(3, axis)))

    if x.strides[1] != 1:  # Each sample then reads whole vectors of channels.
        x = g.assign(g.new(x.shape, x.dtype, (0, *range(2, x.rank), 1)), x)
    source = x.split(1, sets, channels // sets).move(2, 0)
    shape = (channels // sets, *grid.shape[:-1])
    columns = g.new(shape, x.dtype, (1, *range(4, 4 + n), 3, 2, 0))
    _sample(g, columns, source, grid, 2, "zeros", "pixels")
    if mask:
        columns = g.map("mul", columns, mask.split(1, sets, taps))

    columns = g.reshape(
        columns.transpose(1, *range(4, 4 + n), 3, 2, 0), (batch, *window.outputs, taps, channels)
    )
    columns = columns.split(n + 2, groups, channels // groups).move(-2, -3)
    columns = g.reshape(columns, (batch, *window.outputs, taps * channels)).move(-1, 1)
    matrix = g.reshape(w.move(1, -1), (w.shape[0], taps * w.shape[1])).repeat(2, *[1] * n)
    ones, zeros = (1,) * n, (0,) * n
    y = convolve(
        g, columns, matrix, Sliding(ones, ones, ones, zeros, zeros, window.outputs), groups
    )
    return g.plus(y, bias and per_channel(bias, y))


@rule("RoiAlign")
def roi_align(g: Builder, node: OnnxNode, x: View, rois: View, images: View) -> View:
    (batch, channels, height, width), (n,) = x.shape, images.shape
    if rois.shape != (n, 4) or not height * width:
        raise ValueError(f"the input is empty, or the regions are not of the shape {[n, 4]}")
    if (mode := node.get("mode", "avg").lower()) not in ("avg", "max"):
        raise ValueError(f"it has no mode called {mode!r}")
    if (samples := node.get("sampling_ratio", 0)) < 0:
        raise ValueError("its sampling_ratio is negative")
    images = g.within(images, 0, batch - 1, f"has batch_indices outside 0 to {batch - 1}")
    bins = node.get("output_width", 1), node.get("output_height", 1)
    out = g.new((n, channels, *bins[::-1]), x.dtype, (0, 2, 3, 1))
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centred = node.get("coordinate_transformation_mode", default) == "half_pixel"
    source, target = (t.transpose(1, 3, 2, 0) for t in (g.stored(x), out))
    scale = node.get("spatial_scale", 1.0)
    g.add(RoiAlign(target, source, rois, images, scale, samples, centred, mode == "max"))
    return out
