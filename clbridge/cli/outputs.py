"""Checking, before the work starts, that a command may write a file and can."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

from clbridge.model.source import read_proto
from clbridge.preprocess.configs import FILES


def files_read(model: Path | None, config: Path | None) -> list[Path]:
    """The model with its files of weights, and the files that a configuration may be read from."""
    found = [config, *(config / name for name in FILES)] if config else []
    if model:
        from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors

        found.append(model)
        with contextlib.suppress(ValueError):  # Loading it will say what is wrong.
            tensors = _get_all_tensors(read_proto(model, weights=False))
            found += {model.parent / ExternalDataInfo(x).location for x in tensors}
    return found


def check_unread(path: Path, read: Iterable[Path]) -> None:
    if path.is_file() and any(other.is_file() and path.samefile(other) for other in read):
        raise ValueError(f"{path} is also an input. Choose another file for the result.")


def check_writable(folder: Path) -> None:
    """The folder need not exist yet."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(
            f"Nothing can be written to {folder} ({error.strerror}). Choose another folder."
        ) from error
