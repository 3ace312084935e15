"""Reading photos as people save them."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clbridge.cli import tiff
from clbridge.errors import BridgeError, require
from clbridge.frames.format import MAX_SIDE
from clbridge.frames.geometry import ORIENTATIONS

MAX_PIXELS = 150_000_000
_TOO_LARGE = f"it is over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side. Scale it down"
_ORIENTATION, _PNG_HEADER = 0x0112, 33
_TRY_WHITE = (
    "If its samples hold fewer bits than their type, pass --white, such as 4095 for 12 bits."
)

Note: TypeAlias = Callable[[str], None]


class Photo(NamedTuple):
    #: ``[height, width, channels]``, as uint8, uint16 or float32. It is RGBA if a part is
    #: transparent.
    pixels: NDArray[Any]
    #: The ICC profile that describes them.
    profile: bytes | None
    #: What the file has and a picture that is made from it will lack.
    dropped: list[str]
    #: The value of white in float32 pixels.
    white: float | None = None

    def flattened(self) -> Photo:
        """The same as RGB, in which what was transparent is white."""
        if self.pixels.shape[2] == 3:
            return self
        rgb, alpha = self.pixels[..., :3], self.pixels[..., 3:]
        if self.white:
            rgb = self.white + (rgb - self.white) * alpha
        else:
            full = np.iinfo(rgb.dtype).max
            rgb = full - np.rint((full - rgb) * (alpha / np.float32(full))).astype(alpha.dtype)
        dropped = [*self.dropped, "transparency (which becomes white)"]
        return self._replace(pixels=np.ascontiguousarray(rgb), dropped=dropped)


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


def holds_numbers(path: Path) -> bool:
    """Whether it is a picture that ``decode`` gives as float32."""
    with contextlib.suppress(Exception):  # Reading it will say what is wrong.
        if tiff.is_tiff(path):
            return not np.can_cast(tiff.dtype_of(path), np.uint16)
        with _pillow().open(path) as image:
            return image.mode in ("I", "F") and not _is_widened(image)
    return False


def _is_widened(image: Any) -> bool:
    """Pillow widens the 16 bits of PNG and PPM to 32."""
    return image.mode == "I" and image.format in ("PNG", "PPM")


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """Read a picture as 8-bit RGB, with errors that name the file."""
    if not path.is_file():
        raise ValueError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Pass an image file."
        )
    try:
        pixels, _, _, white = decode(path, lambda _: None).flattened()
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from error
    levels = np.nan_to_num(pixels * np.float32(255 / (white or np.iinfo(pixels.dtype).max)))
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def decode(path: Path, note: Note, white: float | None = None) -> Photo:
    """Read a picture and turn it upright. ``white`` is the full scale of samples over 8 bits."""
    pillow = _pillow()
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    try:
        if page := tiff.is_tiff(path) and tiff.read(path, check_size, white):
            return _from_tiff(page, path, note, white)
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


def full_scale(dtype: np.dtype[Any]) -> int:
    """It depends on the type alone, so that equal values mean the same in every file."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def check_scale(
    colours: NDArray[Any], path: Path, note: Note, white: float | None, clips: bool
) -> None:
    """Tell of samples that do not seem to run from 0 to white."""
    full = full_scale(colours.dtype)
    if colours.dtype == np.uint8:
        if white:
            note("--white is ignored for pictures that are decoded to 8 bits.")
    elif white is None and colours.dtype.kind != "f" and _is_dark(colours):
        note(f"{path} is nearly black. {_TRY_WHITE}")
    elif np.mean(colours > 1.05 * (white or full)) > 0.01:
        fate = "are clipped" if clips else "a model may not expect"
        note(f"{path} has samples above --white {white or full:g}, which {fate}.")


def is_grey(pixels: NDArray[Any]) -> bool:
    """Whether it has three colours along its last axis, and they are the same."""
    return pixels.shape[-1] == 3 and np.allclose(pixels, pixels[..., :1], 1e-5, 0, equal_nan=True)


def _colours(samples: NDArray[Any]) -> NDArray[Any]:
    return samples[..., : 3 if samples.shape[2] > 2 else 1]


def from_array(array: NDArray[Any], path: Path, note: Note, white: float | None) -> Photo:
    """Convert grey or RGB samples, with or without alpha, as ``decode`` would."""
    samples = np.atleast_3d(array)
    check_scale(_colours(samples), path, note, white, clips=samples.dtype == np.uint16)
    return from_samples(samples, white)


def from_samples(samples: NDArray[Any], white: float | None) -> Photo:
    """As ``from_array``, for ``[height, width, channels]``, and with no notes."""
    colours, full = _colours(samples), full_scale(samples.dtype)
    alpha = samples[..., colours.shape[2] :]
    opaque = not (alpha < full).any()
    if not np.can_cast(samples.dtype, np.uint16):
        colours, alpha, white = colours.astype("f"), (alpha / full).astype("f"), white or full
    elif white and samples.dtype == np.uint16:
        colours, white = np.rint((colours / np.float32(white)).clip(0, 1) * full).astype("u2"), None
    else:
        white = None
    rgb = np.broadcast_to(colours, (*samples.shape[:2], 3))
    return Photo(np.ascontiguousarray(rgb if opaque else np.dstack([rgb, alpha])), None, [], white)


def _from_tiff(page: tiff.Page, path: Path, note: Note, white: float | None) -> Photo:
    samples, is_cmyk, orientation, profile, has_more = page
    if has_more:
        note(f"{path} has several pictures, of which only the first is read.")
    if is_cmyk:
        inks = samples if samples.dtype == np.uint8 else (samples >> 8).astype(np.uint8)
        image = _pillow().frombytes("CMYK", inks.shape[1::-1], inks.tobytes())
        samples, profile = _from_inks(image, profile), None
    return _described(from_array(_upright(samples, orientation), path, note, white), profile, {})


def _read(image: Any, path: Path, note: Note, white: float | None) -> Photo:
    check_size(*image.size)
    # A camera's JPEG may hold a second picture, which is only a preview.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        note(f"{path} has several pictures, of which only the first is read.")
    # Of colour, Pillow keeps only the top 8 bits. Loading the pixels or EXIF clears this sign.
    deep = image.mode in ("RGB", "RGBA") and bool(
        re.search(";16|65535", str([t[3] for t in image.tile]))
    )
    profile, exif = image.info.get("icc_profile"), image.getexif()
    primaries = image.info.get("nclx_profile", {}).get("color_primaries", 1)  # As in H.273.
    has = {
        "EXIF data": exif.keys() - {_ORIENTATION},
        "wide-gamut or HDR colour tags": primaries > 2,
    }
    if image.format == "HEIF" and image.info.get("bit_depth", 8) > 8:
        samples = np.asarray(importlib.import_module("pillow_heif").open_heif(path, False))
    elif image.format == "AVIF" and (bits := _depth(path)) > 8:
        stored = require("imagecodecs", "A deep AVIF file", '".[run]"').avif_decode
        samples = np.rint(stored(path.read_bytes(), index=0) * (65535 / (2**bits - 1)))
        samples = _upright(samples.astype(np.uint16), exif.get(_ORIENTATION, 1))
    elif deep or (image.format == "JPEG2000" and _depth(path) > 8):
        samples = _upright(_with_ffmpeg(path), exif.get(_ORIENTATION, 1))
    else:
        widened, image = _is_widened(image), _pillow("ImageOps").exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
            samples = np.asarray(image, np.uint16 if widened or ";16" in image.mode else None)
        elif image.mode == "CMYK":
            samples, profile = _from_inks(image, profile), None
        else:
            samples = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    return _described(from_array(samples, path, note, white), profile, has)


def _described(photo: Photo, profile: bytes | None, has: dict[str, Any]) -> Photo:
    if profile and profile[16:20] != b"RGB ":
        has["a colour profile that is not for RGB"], profile = True, None
    return photo._replace(profile=profile, dropped=[name for name in has if has[name]])


def _from_inks(image: Any, profile: bytes | None) -> NDArray[np.uint8]:
    if profile:  # Inks mean little without their profile.
        cms = _pillow("ImageCms")
        profiles = io.BytesIO(profile), cms.createProfile("sRGB")
        image = cms.profileToProfile(image, *profiles, outputMode="RGB")
    return np.asarray(image.convert("RGB"))


def _is_dark(samples: NDArray[Any]) -> bool:
    """Tell whether the top two bits are unused, other than in a few hot pixels."""
    return bool(np.mean(samples > np.iinfo(samples.dtype).max // 4) < 0.001)


@contextlib.contextmanager
def _ffmpeg(path: Path) -> Iterator[Any]:
    av = require("av", "A picture that may have more than 8 bits", '".[run]"')
    with path.open("rb") as file, av.open(file, metadata_errors="replace") as box:
        yield box


def _depth(path: Path) -> int:
    """The bits of a sample, for formats of which Pillow does not tell them."""
    with _ffmpeg(path) as box:
        return int(box.streams.video[0].format.components[0].bits)


def _with_ffmpeg(path: Path) -> NDArray[np.uint16]:
    with _ffmpeg(path) as box:
        return np.asarray(next(box.decode(video=0)).to_ndarray(format="rgba64le"))


def _upright(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    swapped, mirrored, flipped = ORIENTATIONS.get(orientation, ORIENTATIONS[1])
    samples = samples[:: -1 if flipped else 1, :: -1 if mirrored else 1]
    return samples.swapaxes(0, 1) if swapped else samples


def save(path: Path, picture: NDArray[Any], profile: bytes | None) -> None:
    """Write RGB or RGBA as a PNG file of 8 or 16 bits, or any picture as a TIFF file."""
    if path.suffix == ".tif":
        tiff.write(path, picture, profile)
    elif picture.dtype == np.uint8:
        _pillow().fromarray(picture).save(path, icc_profile=profile)
    else:
        content = require("imagecodecs", "A 16-bit result", '".[run]"').png_encode(picture)
        with path.open("wb") as file:
            file.write(content[:_PNG_HEADER])
            if profile:
                chunk = b"ICC Profile\0\0" + zlib.compress(profile)
                _pillow("PngImagePlugin").putchunk(file, b"iCCP", chunk)
            file.write(content[_PNG_HEADER:])
