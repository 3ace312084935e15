"""Reading photos as people save them."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import require
from clbridge.frames.format import MAX_SIDE

MAX_PIXELS = 150_000_000


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """The upright picture as ``[height, width, 3]``. What is transparent becomes white."""
    pillow = require("PIL.Image", "Reading an image", "pillow")
    operations = require("PIL.ImageOps", "Reading an image", "pillow")
    if not path.is_file():
        raise ValueError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Pass an image file."
        )
    too_large = f"{path} is over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side. Scale it down."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path) as image:
                if image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_SIDE:
                    return _to_rgb(pillow, operations.exif_transpose(image))
    except pillow.DecompressionBombError:
        pass
    except pillow.UnidentifiedImageError:
        raise ValueError(
            f"{path} is not an image that Pillow can read. Save it as PNG or JPEG."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{path} could not be read: {error}") from error
    raise ValueError(too_large)


def _to_rgb(pillow: Any, image: Any) -> NDArray[np.uint8]:
    # Pillow's own conversion would clip these at 255, and not scale them.
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = pillow.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return np.array(image.convert("RGB"))
