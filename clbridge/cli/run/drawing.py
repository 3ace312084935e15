"""Annotating pictures, with Pillow."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import require

Picture = NDArray[np.uint8]

# Pillow's own font has few letters beyond ASCII.
_FONTS = ("segoeui.ttf", "DejaVuSans.ttf", "Helvetica.ttc")


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "Writing a picture", "pillow")


def colour(index: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep neighbours apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 + 0.3, 0.7, 1))


@functools.cache
def _font(size: int) -> Any:
    for name in _FONTS:
        try:
            return pillow("ImageFont").truetype(name, size)
        except OSError:
            continue
    return pillow("ImageFont").load_default(size)


class Canvas:
    def __init__(self, picture: Picture) -> None:
        self._image = pillow().fromarray(picture)
        self._pen = pillow("ImageDraw").Draw(self._image)
        self._size = max(12, min(self._image.size) // 32)

    @property
    def picture(self) -> Picture:
        return np.asarray(self._image)

    def caption(self, index: int, text: str, x: float, y: float) -> None:
        font, margin, height = _font(self._size), self._size // 4, self._size * 3 // 2
        width = self._pen.textlength(text := " ".join(text.split()), font) + 2 * margin
        x, y = max(min(x, self._image.width - width), 0), max(y, 0)
        self._pen.rectangle((x, y, x + width, y + height), fill=colour(index))
        self._pen.text((x + margin, y + height / 2), text, "black", font, anchor="lm")

    def legend(self, entries: Sequence[tuple[int, str]]) -> None:
        for line, (index, text) in enumerate(entries):
            self.caption(index, text, 0, line * (self._size * 3 // 2 + 1))

    def box(self, index: int, text: str, box: Sequence[float], points: Sequence[Any]) -> None:
        stroke = max(2, self._size // 7)
        self._pen.rectangle(box, outline=colour(index), width=stroke)
        self.caption(index, text, box[0], box[1] - self._size * 3 // 2)
        for x, y, *_ in points:
            if np.isfinite([x, y]).all():
                self._pen.circle((x, y), stroke * 1.5, fill=colour(index))


def palette(count: int) -> NDArray[np.uint8]:
    """Class 0, which is nearly always the background, is black."""
    return np.array([(0, 0, 0), *map(colour, range(1, count))], np.uint8)


def tinted(picture: Picture, classes: NDArray[Any]) -> Picture:
    mixed = picture // 2 + palette(int(classes.max()) + 1)[classes] // 2
    return np.where(classes[..., None] > 0, mixed, picture)
