"""Rounding whole numbers."""

from __future__ import annotations

from clbridge.symbolic import opaque


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@opaque
def power_of_two(limit: int) -> int:
    """The largest power of two that is at most ``limit``."""
    return 1 << limit.bit_length() - 1
