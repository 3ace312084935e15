"""Reading photos as people save them."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.errors import BridgeError, require
from clbridge.frames.format import MAX_SIDE
from clbridge.frames.geometry import ORIENTATIONS

MAX_PIXELS = 150_000_000
_TOO_LARGE = f"it is over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side. Scale it down"
_FULL, _ORIENTATION = 65535, 0x0112
_TRY_WHITE = "If its 16-bit samples hold fewer bits, pass --white, such as 4095 for 12 bits."

Note: TypeAlias = Callable[[str], None]


class Photo(NamedTuple):
    #: ``[height, width, channels]``, as uint8 or uint16. It is RGBA if a part is transparent.
    pixels: NDArray[Any]
    #: The ICC profile that describes them.
    profile: bytes | None
    #: What the file has and an 8-bit picture that is made from it will lack.
    dropped: list[str]

    def flattened(self) -> Photo:
        """The same as RGB, in which what was transparent is white."""
        if self.pixels.shape[2] == 3:
            return self
        rgb, alpha = self.pixels[..., :3], self.pixels[..., 3:]
        full = np.iinfo(rgb.dtype).max
        rgb = full - np.rint((full - rgb) * (alpha / np.float32(full))).astype(alpha.dtype, "C")
        return Photo(rgb, self.profile, [*self.dropped, "transparency (which becomes white)"])


def bled(rgba: NDArray[Any]) -> NDArray[Any]:
    """Give invisible pixels near an edge the colour beside them, which a filter may then mix in."""
    rgba, seen = rgba.copy(), rgba[..., 3] > 0
    for step, axis, direction in itertools.product((1, 2, 4, 8), (0, 1), (1, -1)):
        rgb, known = (x.swapaxes(0, axis)[::direction] for x in (rgba[..., :3], seen))
        new = known[:-step] & ~known[step:]
        rgb[step:][new], known[step:][new] = rgb[:-step][new], True
    return rgba


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "Reading an image", "pillow")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(_TOO_LARGE)


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """Read a picture as 8-bit RGB, with errors that name the file."""
    if not path.is_file():
        raise ValueError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Pass an image file."
        )
    try:
        return as_8_bits(decode(path, lambda _: None).flattened().pixels)
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from error


def decode(path: Path, note: Note, white: float | None = None) -> Photo:
    """Read a picture and turn it upright. ``white`` is the full scale of samples over 8 bits."""
    pillow = _pillow()
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path) as image:
                return _read(image, path, note, white)
    except pillow.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except pillow.UnidentifiedImageError:
        if path.suffix.lower() in (".heic", ".heif", ".hif"):
            require("pillow_heif", "A HEIC photo", '".[run]"')
        cause = "not an image that Pillow can read" if path.stat().st_size else "empty"
        raise ValueError(f"it is {cause}. Save it as PNG or JPEG") from None
    except (ValueError, BridgeError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"it could not be read: {cause}") from error


def from_array(array: NDArray[Any], path: Path, note: Note, white: float | None) -> Photo:
    """Convert grey, RGB or RGBA samples, as ``decode`` would."""
    samples = np.atleast_3d(array)
    dropped = ["bits beyond the eighth"] * (samples.dtype != np.uint8)
    if samples.dtype != np.uint8:
        if white is None and _is_dark(samples):
            note(f"{path} is nearly black. {_TRY_WHITE}")
        # Opacity keeps the full scale of its type.
        scales = np.array([white or _FULL] * 3 + [_FULL], np.float32)[: samples.shape[2]]
        samples = np.nan_to_num(samples.astype(np.float32)) / scales
        if white and np.mean(samples > 1.05) > 0.01:
            note(f"{path} has samples above --white {white:g}, which are clipped.")
        samples = np.rint(samples.clip(0, 1) * _FULL).astype(np.uint16)
    elif white:
        note("--white is ignored for pictures that are decoded to 8 bits.")
    if samples.shape[2] != 4 or samples[..., 3].min() == np.iinfo(samples.dtype).max:
        samples = np.broadcast_to(samples[..., :3], (*samples.shape[:2], 3))
    return Photo(np.ascontiguousarray(samples), None, dropped)


def _read(image: Any, path: Path, note: Note, white: float | None) -> Photo:
    check_size(*image.size)
    # A camera's JPEG may hold a second picture, which is only a preview.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        note(f"{path} has several pictures, of which only the first is read.")
    # Of colour, Pillow keeps only the top 8 bits. Loading the pixels or EXIF clears this sign.
    narrowed = image.mode in ("RGB", "RGBA") and bool(
        re.search(";16|65535", str([t[3] for t in image.tile]))
    )
    profile, exif = image.info.get("icc_profile"), image.getexif()
    orientation = exif.get(_ORIENTATION, 1)
    primaries = image.info.get("nclx_profile", {}).get("color_primaries", 1)  # As in H.273.
    has = {
        "EXIF data": image.format != "TIFF" and exif.keys() - {_ORIENTATION},
        "bits beyond the eighth": narrowed or image.info.get("bit_depth", 8) > 8,
        "wide-gamut or HDR colour tags": primaries > 2,
    }
    if white and (narrowed or (image.format, image.mode[:3]) == ("JPEG2000", "RGB")):
        samples = _deep_colour(path, orientation)
    elif image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        samples = np.asarray(_pillow("ImageOps").exif_transpose(image))
        # Pillow widens the 16 bits of PNG and PPM to 32.
        known = image.mode.startswith("I;16") or (
            image.format in ("PNG", "PPM") and image.mode != "F"
        )
        if not known and not white:
            white = next((n for n in (1, 255) if np.nan_to_num(samples).max() <= 2 * n), _FULL)
            note(f"{path} has no fixed full scale: taking {white} for white. --white changes that.")
    else:
        image = _pillow("ImageOps").exif_transpose(image)
        if image.mode == "CMYK" and profile:  # Inks mean little without their profile.
            cms = _pillow("ImageCms")
            profiles = io.BytesIO(profile), cms.createProfile("sRGB")
            image, profile = cms.profileToProfile(image, *profiles, outputMode="RGB"), None
        samples = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        if narrowed and _is_dark(samples):
            note(f"{path} is nearly black. {_TRY_WHITE}")
    if profile and profile[16:20] != b"RGB ":
        has["a colour profile that is not for RGB"], profile = True, None
    photo = from_array(samples, path, note, white)
    dropped = [name for name, present in has.items() if present and name not in photo.dropped]
    return Photo(photo.pixels, profile, photo.dropped + dropped)


def _is_dark(samples: NDArray[Any]) -> bool:
    """Tell whether the top two bits are unused, other than in a few hot pixels."""
    return bool(np.mean(samples[..., :3] > np.iinfo(samples.dtype).max // 4) < 0.001)


def _deep_colour(path: Path, orientation: int) -> NDArray[Any]:
    """Read all 16 bits of a colour picture, with FFmpeg."""
    av = require("av", "--white for a colour picture", '".[run]"')
    with path.open("rb") as file, av.open(file, metadata_errors="replace") as box:
        samples: NDArray[Any] = next(box.decode(video=0)).to_ndarray(format="rgba64le")
    swapped, mirrored, flipped = ORIENTATIONS.get(orientation, ORIENTATIONS[1])
    samples = samples[:: -1 if flipped else 1, :: -1 if mirrored else 1]
    return samples.swapaxes(0, 1) if swapped else samples


def as_8_bits(rgb: NDArray[Any]) -> NDArray[np.uint8]:
    return rgb if rgb.dtype == np.uint8 else np.rint(rgb / np.float32(257)).astype(np.uint8)
