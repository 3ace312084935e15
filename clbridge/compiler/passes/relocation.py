"""Moving an activation to another place, by changing every view of it."""

from __future__ import annotations

import collections
from collections.abc import Callable

from clbridge.compiler.layers import (
    Attention,
    Elementwise,
    Layer,
    Normalisation,
    Product,
    Reduction,
    Window,
)
from clbridge.compiler.passes.fusion import Unrelated
from clbridge.compiler.views import Buffer, View, by_geometry
from clbridge.plans.layout import Shape

# These layers reach their tensors only through the views' own strides.
_TRANSPARENT = Elementwise, Product, Window, Reduction, Normalisation, Attention


class LayerGraph:
    """Layers that know one another by their places, while activations move between them."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers: dict[int, Layer] = dict(enumerate(layers))
        self._users: dict[Buffer, set[int]] = collections.defaultdict(set)
        for place, layer in enumerate(layers):
            self._note(place, layer)

    def _note(self, place: int, layer: Layer) -> None:
        for x in (layer.out, *layer.reads()):
            self._users[x.buffer].add(place)

    def users(self, buffer: Buffer) -> dict[int, Layer]:
        """The layers that read or write the buffer."""
        return {n: self.layers[n] for n in self._users[buffer] if n in self.layers}

    def moved(self, old: View, new: View) -> dict[int, Layer] | None:
        """Return the users of ``old``, which is a whole buffer, as they would be with ``new``."""
        users, move = self.users(old.buffer), _mover(old, new)
        if not all(isinstance(layer, _TRANSPARENT) for layer in users.values()):
            return None
        try:
            return {place: layer.with_views(move) for place, layer in users.items()}
        except Unrelated:
            return None

    def update(self, changed: dict[int, Layer]) -> None:
        self.layers |= changed
        for place, layer in changed.items():
            self._note(place, layer)


def _mover(old: View, new: View) -> Callable[[View], View]:
    axes = _axes(old.shape, old.strides, new.strides)

    def move(x: View) -> View:
        if x.buffer is not old.buffer:
            return x
        if not (found := _moved(axes, x.shape, x.strides, x.offset)):
            raise Unrelated
        return View(new.buffer, x.shape, found[0], new.offset + found[1])

    return move


@by_geometry
def _axes(shape: Shape, old: Shape, new: Shape) -> tuple[Shape, ...]:
    """Each axis's old stride, length and new stride, innermost first and merged where possible."""
    axes: list[Shape] = []
    for before, length, after in sorted(zip(old, shape, new, strict=True)):
        if length > 1 and axes and after == axes[-1][1] * axes[-1][2]:
            axes[-1] = axes[-1][0], axes[-1][1] * length, axes[-1][2]
        elif length > 1:
            axes.append((before, length, after))
    return tuple(axes) or ((1, 1, 1),)


@by_geometry
def _moved(
    axes: tuple[Shape, ...], shape: Shape, strides: Shape, offset: int
) -> tuple[Shape, int] | None:
    """A view's new strides and offset, if each of its axes stays within one of ``axes``."""
    low = [offset // before % length for before, length, _ in axes]
    high, found = low.copy(), []
    start = sum(index * after for index, (_, _, after) in zip(low, axes, strict=True))
    for length, stride in zip(shape, strides, strict=True):
        axis = max([n for n, own in enumerate(axes) if own[0] <= abs(stride)], default=0)
        step, rest = divmod(stride, axes[axis][0])
        if rest and length > 1:
            return None
        (high if step > 0 else low)[axis] += (length - 1) * step
        found.append(step * axes[axis][2])
    inside = min(low) >= 0 and all(index < own[1] for index, own in zip(high, axes, strict=True))
    return (tuple(found), start) if inside else None
