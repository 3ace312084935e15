"""The cache folder, and writing a file atomically."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from clbridge.errors import require


def cache_folder() -> Path:
    """The folder for files that clbridge can recreate. It may not exist yet."""
    return Path(
        os.environ.get("CLBRIDGE_CACHE")
        or require("platformdirs", "The cache", "platformdirs").user_cache_dir("clbridge", False)
    )


@contextlib.contextmanager
def replacing(path: Path, force: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of ``path`` if the block succeeds.

    Without ``force``, a file that is there by then stays, and ``FileExistsError`` is raised.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        try:
            if not force:  # Of two processes, only one can create it.
                path.touch(exist_ok=False)
        except FileExistsError:
            cause = f"{path} has been written in the meantime. Pass --force to replace it"
            raise FileExistsError(errno.EEXIST, cause) from None
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
