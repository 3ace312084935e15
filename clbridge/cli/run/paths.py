"""Which files the arguments mean, and what their results are called."""

from __future__ import annotations

import collections
import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["image", "video", "raw", "npy"]

_EXTENSIONS: dict[Kind, str] = {
    "image": "apng avif bmp dib gif heic heif hif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm "
    "btf lsm stk tf2 tf8 tga tif tiff webp",
    "video": "264 265 3g2 3gp asf avi dv f4v flv h264 h265 hevc ivf m2ts m2v m4v mjpeg mkv mov mp4 "
    "mpeg mpg mts mxf ogv ts vob webm wmv y4m",
    "raw": "bgr bgra gray i420 nv12 nv21 p010 raw rgb rgba uyvy yuv yuy2 yv12",
    "npy": "npy",
}
_KINDS = {f".{ending}": kind for kind, text in _EXTENSIONS.items() for ending in text.split()}
_RESULT = re.compile(r"\.(classify|detect|segment|image|raw|mask|input)\.(png|mp4|tif|npy)$")


class File(NamedTuple):
    #: As the user wrote it, or as it follows from that.
    name: str
    kind: Kind

    @property
    def path(self) -> Path:
        return Path(self.name)


def expand(
    arguments: Sequence[str], raw: bool, results: Sequence[Path], fail: Callable[[str], None]
) -> list[File]:
    """List the files to read. ``raw`` says that the user has described raw frames.

    Results of an earlier run in the folders for ``results`` are skipped, unless they are named.
    """
    folders = set(map(_identity, results))
    files = []
    for argument in arguments:
        name = argument if os.path.lexists(argument) else os.path.expanduser(argument)
        if os.path.isfile(name):
            files.append(File(name, _kind(name) or ("raw" if raw else "image")))
            continue
        if os.path.isdir(name):
            try:
                found = [os.path.join(name, entry) for entry in os.listdir(name)]
            except OSError as error:
                fail(f"{argument} could not be read: {error.strerror}")
                continue
            nothing = f'has no images or videos. To search below it, pass "{Path(name, "**", "*")}"'
        elif re.search(r"[*?[]", name):  # Windows' shells leave this to the program.
            found, nothing = _glob(name), "matches no images or videos"
            if found and raw and not any(map(_kind, found)):  # Such as *.bin.
                files += [File(f, "raw") for f in sorted(found, key=_natural) if os.path.isfile(f)]
                continue
        else:
            found, nothing = [], "is not a file" if os.path.exists(name) else "does not exist"
        media = [
            File(entry, kind)
            for entry in sorted(found, key=_natural)
            # Hidden files include the "._photo.jpg" that macOS leaves, which is no photo.
            if (kind := _kind(entry)) and (raw or kind != "raw")
            if not os.path.basename(entry).startswith(".") and not os.path.isdir(entry)
            if not (_RESULT.search(entry) and _identity(Path(entry).parent) in folders)
        ]
        if not media:
            fail(f"{argument} {nothing}.")
        files += media
    return files


def check_order(model: Path, inputs: Sequence[str]) -> None:
    models = [name for name in inputs if name.lower().endswith((".onnx", ".ort"))]
    if models and (_kind(str(model)) or not os.path.isfile(model)):
        raise ValueError(f"The model must come first, as in: clbridge run {models[0]} {model}")


def member_name(output: str) -> str:
    """Name an output in an archive, so that unpacking it cannot write outside the folder."""
    unsafe = r"^/|\\|(?<=^.):(?=[/.])|(?<![^/])\.(?=\./)|[\x00-\x1f]|%(?=[0-9A-F]{2})"
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", output)


def _kind(name: str) -> Kind | None:
    return _KINDS.get(os.path.splitext(name)[1].lower())


def _glob(pattern: str) -> list[str]:
    """Folders that exist are taken as they are written, brackets and all."""
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)


def _natural(name: str) -> list[str | int]:
    """So that frame2 comes before frame10."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class Names:
    """Chooses paths for results that differ from every input and from one another."""

    def __init__(self, files: Iterable[File], others: Iterable[Path | None], force: bool) -> None:
        inputs = [*(file.path for file in files), *filter(None, others)]
        self._taken, self._force = set(map(_identity, inputs)), force
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(
            lambda: itertools.count(1)
        )

    def claim(self, folder: Path, source: Path, ending: str) -> Path:
        # Carrying on from the last number keeps the time linear when many inputs share a name.
        for number in self._numbers[_identity(folder / f"{source.stem}.{ending}")]:
            path = folder / f"{source.stem}{f'-{number}' * (number > 1)}.{ending}"
            if (identity := _identity(path)) not in self._taken:
                break
        if any(parent.is_file() for parent in path.parents):
            raise ValueError(f"{folder} is not a folder. Pass a folder for the results.")
        if path.is_dir():
            raise ValueError(f"{path} exists, and is a folder. Choose another folder for results.")
        if path.exists() and not self._force:
            raise ValueError(
                f"{path} exists. Choose another folder, or pass --force to replace it."
            )
        self._taken.add(identity)
        return path


def _identity(path: Path) -> str:
    # Windows and macOS do not tell names apart by case, nor macOS by how an accent is encoded.
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()
