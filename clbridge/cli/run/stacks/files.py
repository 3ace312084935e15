"""Reading and writing stacks, with their axes and their voxel size."""

from __future__ import annotations

import contextlib
import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from clbridge.cli import images, tiff
from clbridge.errors import BridgeError

#: The only order in which ImageJ stores axes.
IMAGEJ_AXES = "TZCYX"
#: Stands for an axis that the file does not name.
UNKNOWN = "?"

_IMAGEJ_TYPES = np.uint8, np.uint16, np.int16, np.float32
#: ImageJ's keys for the unit of each axis.
_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_STEP_KEYS = {"Z": "spacing", "T": "finterval"}
_OME_KEYS = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
_TIFF_UNITS = {2: "inch", 3: "cm"}
#: Past this size, 32-bit offsets no longer reach the end of a TIFF file.
_CLASSIC_BYTES = 2**32 - 2**26


class Step(NamedTuple):
    """The distance between neighbours along an axis."""

    size: float
    unit: str | None


@dataclass
class Stack:
    array: NDArray[Any]
    #: A letter for each axis. ``S`` is for the colours of an RGB picture.
    axes: str
    steps: Mapping[str, Step] = field(default_factory=dict)


class Header(NamedTuple):
    """What a TIFF file says of its contents."""

    shape: tuple[int, ...]
    axes: str
    dtype: np.dtype[Any]
    #: Why it cannot be read as one array of values, if it cannot.
    obstacle: str | None
    #: Whether its colours may be slices, since tifffile saves any three or four planes as RGB.
    colours_in_doubt: bool


def read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, "r")  # Which never unpickles.
    except Exception as error:  # Its parser's own errors come through too.
        raise ValueError(f"it is not a whole .npy file of numbers ({error})") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with tiff.module().TiffFile(path) as file:
            yield file
    except (ValueError, BridgeError, MemoryError):
        raise
    except Exception as error:  # The decoders raise many kinds.
        cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"it could not be read: {cause}") from error


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        return _header(file, _series(file))


def read_tiff(path: Path, channels: int | None) -> Stack:
    """Colours that are in doubt are left unnamed, unless the model has as many ``channels``."""
    with _opened(path) as file:
        series = _series(file)
        header = _header(file, series)
        if header.obstacle:
            raise ValueError(header.obstacle)
        images.check_size(series[0].keyframe.imagewidth, series[0].keyframe.imagelength)
        if series[1:]:
            array = np.stack([part.asarray() for part in series])
        else:
            array = series[0].asarray(out="memmap" if series[0].dataoffset else None)
        doubted = header.colours_in_doubt and channels not in (None, header.shape[-3])
        return Stack(array, header.axes.replace("S", UNKNOWN if doubted else "S"), _steps(file))


def _series(file: Any) -> list[Any]:
    """The arrays in a file, apart from previews. tifffile would read what is left of a cut one."""
    if not file.pages:
        raise ValueError("it is a TIFF file with no picture. Save it again")
    series = [part for part in file.series if not part.keyframe.is_reduced] or file.series
    first, handle = series[0], file.filehandle
    stated = (file.imagej_metadata or {}).get("images", 0) * first.keyframe.size
    handle.seek(file.pages.next_page_offset)
    (following,) = struct.unpack(file.tiff.offsetformat, handle.read(file.tiff.offsetsize))
    if (
        following >= handle.size
        or stated > sum(part.size for part in series)
        or (first.dataoffset or -first.nbytes) + first.nbytes > handle.size
    ):
        raise ValueError("it is cut off, so some of its slices are missing. Copy or save it again")
    if file.is_ome and any(page is None for part in series for page in part):
        raise ValueError(
            "its OME metadata lists slices that are missing. Put all the files of the set in one "
            "folder, or save it again"
        )
    return list(series)


def _header(file: Any, series: list[Any]) -> Header:
    first, page = series[0], series[0].keyframe
    axes = "".join(axis if axis in f"{IMAGEJ_AXES}S" else UNKNOWN for axis in first.axes)
    shape, obstacle = tuple(first.shape), None
    if len({(part.shape, part.dtype) for part in series}) > 1:
        obstacle = (
            f"it holds {len(series)} pictures that differ in size or type. Save each in a file of "
            "its own"
        )
    elif series[1:]:  # Such as slices that were appended one by one.
        shape, axes = (len(series), *shape), UNKNOWN + axes
    colours = page.photometric.name
    # To ImageJ, a palette or an inverted scale is only a way to display the values.
    displayed = colours in ("PALETTE", "MINISWHITE") and (file.is_imagej or file.is_ome)
    decoded = colours == "YCBCR" and page.compression.name == "JPEG"
    if colours not in ("MINISBLACK", "RGB") and not (displayed or decoded):
        obstacle = f"its colours are stored as {colours}. Save it as grey or RGB"
    if page.tags.valueof("Orientation", 1) != 1 and math.prod(shape) == page.size:
        obstacle = "it is stored turned or mirrored. Save it upright"
    if colours == "MINISBLACK" and tuple(page.extrasamples) not in ((1,), (2,)):
        axes = axes.replace("S", UNKNOWN if file.is_shaped or "C" in axes else "C")
    in_doubt = "SYX" in axes and file.is_shaped and "axes" not in file.shaped_metadata[0]
    return Header(shape, axes, first.dtype, obstacle, in_doubt)


def _steps(file: Any) -> dict[str, Step]:
    found: dict[str, tuple[Any, Any]] = {}
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        stated = {} if pixels is None else pixels.attrib
        for axis, key in _OME_KEYS.items():
            found[axis] = stated.get(key), stated.get(f"{key}Unit", "s" if axis == "T" else "µm")
    else:
        page = file.pages.first
        stated = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
        unit = stated.get("unit") or _TIFF_UNITS.get(page.resolutionunit)
        for axis in "XY":
            pixels_per_unit, units = page.tags.valueof(f"{axis}Resolution", (0, 0))[:2]
            size = units / pixels_per_unit if pixels_per_unit else None
            found[axis] = size, stated.get(_UNIT_KEYS[axis], unit)
        # ImageJ leaves out a spacing of 1.
        found["Z"] = (
            stated.get("spacing", 1 if "unit" in stated else None),
            stated.get("zunit", unit),
        )
        found["T"] = stated.get("finterval"), stated.get("tunit")
    steps = {}
    for axis, (size, unit) in found.items():
        with contextlib.suppress(TypeError, ValueError):  # It is absent, or no number.
            step = Step(float(size), unit and str(unit))
            step = Step(step.size * 1e6, "um") if unit == "m" and step.size < 1e-3 else step
            if 2**-31 < abs(step.size) < 2**31:  # TIFF's ratios of 32 bits can hold no other.
                steps[axis] = step
    return steps


def write(path: Path, stack: Stack) -> None:
    if path.suffix == ".npy":
        np.save(path, np.ascontiguousarray(stack.array), allow_pickle=False)
        return
    stack = in_imagej_order(stack)
    array = np.ascontiguousarray(_for_imagej(stack.array))  # A view is written value by value.
    metadata: dict[str, Any] = {"axes": stack.axes}
    units = {axis: step.unit for axis, step in stack.steps.items() if step.unit}
    for axis, unit in units.items():
        if axis == "X" or unit != units.get("X"):
            metadata[_UNIT_KEYS[axis]] = _ascii(unit)
    metadata |= {key: stack.steps[a].size for a, key in _STEP_KEYS.items() if a in stack.steps}
    if array.dtype.kind in "iu":  # Otherwise a few classes would all look black.
        metadata |= {"min": int(array.min()), "max": int(array.max())}
    if "C" in stack.axes:
        metadata["mode"] = "composite" if array.shape[-3] == 3 else "grayscale"
    imagej, large = array.dtype in _IMAGEJ_TYPES, array.nbytes > _CLASSIC_BYTES
    tiff.module().imwrite(
        path,
        array,
        imagej=imagej,
        truncate=imagej and large,  # As ImageJ itself saves such a stack.
        photometric="minisblack",
        resolution=[1 / abs(stack.steps.get(axis, (1,))[0]) for axis in "XY"],
        resolutionunit="none",
        metadata=metadata,
    )


def in_imagej_order(stack: Stack) -> Stack:
    array, axes = (
        (stack.array, stack.axes) if "Y" in stack.axes else (stack.array[None], f"Y{stack.axes}")
    )
    ordered = "".join(axis for axis in IMAGEJ_AXES if axis in axes)
    return Stack(array.transpose([axes.index(axis) for axis in ordered]), ordered, stack.steps)


def _for_imagej(array: NDArray[Any]) -> NDArray[Any]:
    """Change to one of ImageJ's types, if that loses nothing."""
    for dtype in _IMAGEJ_TYPES:
        if np.can_cast(array.dtype, dtype):
            return array.astype(dtype, copy=False)
    for dtype in _IMAGEJ_TYPES if array.dtype.kind in "iu" else ():
        if np.array_equal(narrow := array.astype(dtype), array):
            return narrow
    return array


def _ascii(unit: str) -> str:
    """ImageJ's description is lines of ASCII, in which it reads Java's escapes."""
    if unit in ("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"):
        return "um"
    return re.sub(r"[^ -~]", lambda found: f"\\u{ord(found[0]):04X}", unit)
