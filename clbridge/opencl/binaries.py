"""The cache of built programs on disk, which no damage and no failure lets stop a build.

pyopencl's own cache has a lock that a killed process leaves behind, and raises on a damaged file.
Here each program is one file, which appears atomically and starts with its checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import pyopencl as cl

from clbridge import files
from clbridge.plans.programs import Program

_DIGEST_BYTES = 32


def path_of(device: cl.Device, program: Program) -> Path:
    driver = device.platform.version, device.name, device.version, device.driver_version
    forced = os.environ.get("PYOPENCL_BUILD_OPTIONS")
    key = repr((driver, cl.VERSION_TEXT, forced, program.options, program.source))
    return files.cache_folder() / "programs" / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        digest, binary = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(binary).digest() == digest:
            return binary
    return None


def write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError), files.replacing(path) as temporary:
        temporary.write_bytes(hashlib.sha256(binary).digest() + binary)
