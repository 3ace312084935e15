"""Frames and tensors at chosen addresses, in poisoned memory that ends with their last byte."""

import math

import numpy as np

import clbridge as cb
from tests.support import frames
from tests.support.memory import buffer_of

POISON = 7


def placements(name):
    """Offsets and pitches beyond a multiple of 16 bytes, each for the first plane and the others.

    The first is aligned. Each of the rest spoils one thing, by a sample or by half a wide access.
    """
    sample = frames.dtype_of(name).itemsize
    found = [((0, 0), (0, 0))]
    for by in (sample, 8):
        found += [((by, 0), (0, 0)), ((0, 0), (by, 0))]
        if len(frames.planes(name, frames.random_components(name, 2, 2))) > 1:
            found += [((0, by), (0, 0)), ((0, 0), (0, by))]
    return found


def laid_out(name, width, height, planes, placement, **keywords):
    """The format and the bytes of a frame, from its planes' rows in the order of their memory."""
    pitches, offsets, end = [], [], 0
    for index, plane in enumerate(planes):
        offset, pitch = (pair[index > 0] for pair in placement)
        offsets.append(16 * math.ceil(end / 16) + offset)
        pitches.append(16 * math.ceil(plane.shape[1] / 16) + pitch)
        end = offsets[-1] + pitches[-1] * len(plane)
    fmt = frames.format_of(name, width, height, pitch=pitches, offsets=offsets, **keywords)
    return fmt, frames.pitched(planes, pitches, offsets, POISON)


def view_of(queue, array, offset=0, gap=0, row_axis=-2):
    """A tensor from ``offset`` values on, whose rows are ``gap`` beyond a multiple of 8 apart."""
    rows, row = array.shape[: row_axis % array.ndim + 1], array.shape[row_axis % array.ndim + 1 :]
    pitch = 8 * math.ceil(math.prod(row) / 8) + gap
    strides = (
        *np.empty((*rows, pitch), array.dtype).strides[:-1],
        *np.empty(row, array.dtype).strides,
    )
    block = np.full(offset + (math.prod(rows) - 1) * pitch + math.prod(row), np.nan, array.dtype)
    start = offset * array.itemsize
    np.ndarray(array.shape, array.dtype, block, start, strides)[...] = array
    buffer = buffer_of(queue, block)
    return cb.wrap(queue, buffer, array.shape, array.dtype, offset=start, strides=strides)
