"""Reading and writing TIFF files, with tifffile."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import require

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_COLOURS = {"MINISBLACK": 1, "MINISWHITE": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}
# It logs a damaged file besides raising an error.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Page(NamedTuple):
    #: ``[height, width, channels]``, as they are stored: grey or RGB, perhaps with alpha, or CMYK.
    samples: NDArray[Any]
    is_cmyk: bool
    orientation: int
    profile: bytes | None
    #: Whether other pictures follow in the file.
    has_more: bool


def module() -> Any:
    return require("tifffile", "A TIFF file", '".[run]"')


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def dtype_of(path: Path) -> Any:
    with module().TiffFile(path) as file:
        return file.pages.first.dtype


def read(path: Path, check_size: Callable[[int, int], None], white: float | None) -> Page | None:
    """Read the first picture, unless its colours need converting, as YCbCr and CIELAB do.

    Samples of fewer bits than their type are widened to its scale, unless ``white`` states theirs.
    """
    with module().TiffFile(path) as file:
        if not file.pages:
            raise ValueError("it is a TIFF file with no picture. Save it again")
        page = file.pages.first
        check_size(page.imagewidth, page.imagelength)
        kind = page.photometric.name
        if kind not in _COLOURS or (kind == "PALETTE" and page.extrasamples):
            return None
        # Its axes are the separate samples, the depth, y, x and the interleaved samples.
        planes = page.asarray(squeeze=False)[:, 0]
        samples = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        orientation, profile = page.tags.valueof("Orientation", 1), page.iccprofile
        has_more = page.imagedepth > 1 or any(not other.is_reduced for other in file.pages[1:2])
        extras, palette, bits = tuple(page.extrasamples), page.colormap, page.bitspersample
    colours = _COLOURS[kind]
    has_alpha = colours < 4 and extras[:1] in ((1,), (2,))
    if samples.shape[2] > colours + has_alpha + (kind == "RGB"):
        raise ValueError(f"it has {samples.shape[2]} channels. Save it as RGB or grey")
    samples, full = samples[..., : colours + has_alpha], 1.0
    if kind == "PALETTE":
        samples = (palette.T[samples[..., 0].astype(int)] >> 8).astype(np.uint8)
    elif samples.dtype.kind != "f":
        dtype = np.dtype(np.uint8) if samples.dtype == bool else samples.dtype
        full = np.iinfo(dtype).max
        if bits < 8 * dtype.itemsize:
            gains = np.full(samples.shape[2], full / (2**bits - 1))
            gains[: colours if white and bits > 8 else 0] = 1
            samples = np.rint(samples * gains).astype(dtype)
    if kind == "MINISWHITE":
        black = white if white and samples.itemsize > 1 else full
        samples[..., 0] = black - np.minimum(samples[..., 0], black if full > 1 else np.inf)
    if has_alpha and extras[0] == 1:  # The colours have been multiplied by it.
        alpha = samples[..., -1:] / full
        straight = samples[..., :-1] / np.where(alpha > 0, alpha, 1)
        samples[..., :-1] = straight if full == 1 else np.rint(straight).clip(0, full)
    return Page(samples, kind == "SEPARATED", int(orientation), profile, has_more)


def write(path: Path, picture: NDArray[Any], profile: bytes | None) -> None:
    kind = "minisblack" if picture.ndim == 2 else "rgb"
    module().imwrite(path, picture, photometric=kind, iccprofile=profile)
