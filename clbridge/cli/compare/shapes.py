"""Guessing lengths for the axes that a model leaves free."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from clbridge.model.signature import Dims, TensorInfo
from clbridge.plans.layout import Shape

#: A free axis: its name, or else its input's name and its position.
_Axis: TypeAlias = str | tuple[str, int]

# 64 survives the halvings of most networks. The others suit image patches and windows of sound.
_COMMON_LENGTHS = (64, 256, 512, 224)
_CHANNELS = (1, 3, 4)


def with_size(info: TensorInfo, size: Sequence[int]) -> Dims | None:
    """Return the input's shape with this width and height, or None if it is no such picture."""
    if info.shape is None or len(info.shape) != 4:
        return None
    (batch, second, _, last), (width, height) = info.shape, size
    channels_first, channels_last = (batch, second, height, width), (batch, height, width, last)
    layouts: list[Dims]
    if second not in _CHANNELS and (last in _CHANNELS or str(last).lower().startswith("c")):
        layouts = [channels_last]
    else:
        layouts = [channels_first] if second in _CHANNELS else [channels_first, channels_last]
    for dims in layouts:
        if all(
            old == new for old, new in zip(info.shape, dims, strict=True) if isinstance(old, int)
        ):
            return dims
    return None


def guesses(
    infos: Sequence[TensorInfo], given: Mapping[str, Dims], first: Sequence[int]
) -> Iterator[dict[str, Shape]]:
    """Yield a shape for every input, starting with the likeliest set of shapes.

    ``given`` holds what the flags say about some inputs. The free axes take each length in
    ``first`` before any other is tried.
    """
    axes: dict[str, list[int | _Axis]] = {}
    known: dict[int | _Axis, int] = {}
    for info in infos:
        dims = given.get(info.name, info.shape)
        assert dims is not None
        axes[info.name] = [(info.name, i) if d is None else d for i, d in enumerate(dims)]
        # Inputs that share the name of an axis share its length.
        pairs = zip(info.shape or (), dims, strict=False)
        known |= {name: n for name, n in pairs if isinstance(name, str) and isinstance(n, int)}
    every = dict.fromkeys(axis for dims in axes.values() for axis in dims)
    known |= {axis: axis for axis in every if isinstance(axis, int)}
    free = [axis for axis in every if axis not in known]
    leading = {dims[0] for dims in axes.values() if len(dims) > 1}
    others = [
        a for a in free if not (a in leading or (isinstance(a, str) and "batch" in a.lower()))
    ]

    def choices() -> Iterator[dict[int | _Axis, int]]:
        """The axes that a choice leaves out, such as the batch, get the length 1."""
        for length in first:
            yield dict.fromkeys(others, length)
        # An axis without a name may have to match one that a flag has set.
        lengths = [n for dims in given.values() for n in dims if isinstance(n, int)]
        for length in (*_COMMON_LENGTHS, *lengths):
            yield (alike := dict.fromkeys(others, length))
            for axis in others:  # It may be the channels, a batch, or the only long axis.
                yield from (alike | {axis: 3}, alike | {axis: 1}, {axis: length})
            yield dict.fromkeys(free, length)

    seen = set()
    for choice in choices():
        choice |= known
        shapes = {name: tuple(choice.get(axis, 1) for axis in dims) for name, dims in axes.items()}
        if (key := tuple(shapes.values())) not in seen:
            seen.add(key)
            yield shapes
