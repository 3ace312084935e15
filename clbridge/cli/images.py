"""Reading photos as people save them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import require
from clbridge.frames.format import MAX_SIDE

MAX_PIXELS = 150_000_000
_TOO_LARGE = f"it is over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side. Scale it down"


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "Reading an image", "pillow")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(_TOO_LARGE)


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """As ``decode``, with errors that name the file."""
    if not path.is_file():
        raise ValueError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Pass an image file."
        )
    try:
        return decode(path, lambda _: None)
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from error


def decode(path: Path, note: Callable[[str], None]) -> NDArray[np.uint8]:
    """The upright picture as ``[height, width, 3]``. What is transparent becomes white."""
    pillow, operations = _pillow(), _pillow("ImageOps")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path) as image:
                check_size(*image.size)
                # A camera's JPEG may hold a second picture, which is only a preview.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    note(f"{path} has several pictures, of which only the first is read.")

                def deep(white: int) -> None:
                    note(f"{path} has 32-bit samples: taking {white} for white.")

                # Pillow widens the 16 bits of these two.
                known = image.format in ("PNG", "PPM") and image.mode != "F"
                return _to_rgb(operations.exif_transpose(image), None if known else deep)
    except pillow.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except pillow.UnidentifiedImageError:
        cause = "not an image that Pillow can read" if path.stat().st_size else "empty"
        raise ValueError(f"it is {cause}. Save it as PNG or JPEG") from None
    except ValueError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"it could not be read: {cause}") from error


def from_array(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Grey, RGB or RGBA of 8 or 16 bits, as ``decode`` would give it."""
    if array.dtype == np.uint16:
        array = np.rint(array / np.float32(257)).astype(np.uint8)
    return _to_rgb(_pillow().fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _to_rgb(image: Any, deep: Callable[[int], None] | None = None) -> NDArray[np.uint8]:
    pillow = _pillow()
    # Pillow's own conversion would clip these at 255, and not scale them.
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535
        if not image.mode.startswith("I;16") and deep:  # Nothing says what is white in 32 bits.
            white = next((n for n in (1, 255) if values.max() <= 2 * n), white)
            deep(white)
        image = pillow.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):  # Inks mean little without it.
        cms = _pillow("ImageCms")
        profiles = io.BytesIO(image.info["icc_profile"]), cms.createProfile("sRGB")
        image = cms.profileToProfile(image, *profiles, outputMode="RGB")
    if image.has_transparency_data:
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return np.array(image.convert("RGB"))
