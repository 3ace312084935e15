"""No cache stops a run: not ours, not pyopencl's and not pytools's. Each run is a new process."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyopencl.characterize import has_src_build_cache

from tests.support import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it moves caches as Linux does")

PROGRAM = """
import numpy as np, clbridge as cb
from clbridge.opencl import programs
assert cb.topk(cb.from_dlpack(cb.default_queue(), np.arange(99, dtype="f")), 1)[0].get() == 98
print(programs.lookups[False])
"""
#: The process writes half of its first program, and is killed.
KILLED = """
import os, pathlib, signal
def half(path, content, write=pathlib.Path.write_bytes):
    write(path, content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = half
"""
#: No file can grow beyond a kilobyte, as on a full disk.
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))"


@pytest.fixture
def rebuilds(context, choice_of_device, tmp_path):
    """Runs the program, and gives the number of programs that it had to build."""
    if has_src_build_cache(context.devices[0]) or machine.SIMULATED:
        pytest.skip("the driver keeps its own cache")

    def run(before="", home=tmp_path, status=0):
        places = {"XDG_CACHE_HOME": home, "CLBRIDGE_CACHE": None, "PYOPENCL_NO_CACHE": None}
        done = machine.python("-c", before + PROGRAM, PYOPENCL_CTX=choice_of_device, **places)
        assert done.returncode == status, done.stderr
        return int(done.stdout or 0)

    return run


def test_truncated_files_and_a_stale_lock(rebuilds, tmp_path):
    assert (rebuilds(), rebuilds()) == (1, 0)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"programs", "pytools"} <= {path.parent.name for path in files}
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
        path.with_name("lock").touch()
    assert (rebuilds(), rebuilds()) == (1, 0)


@pytest.mark.sweep
def test_a_process_that_is_killed_while_it_writes(rebuilds):
    rebuilds(KILLED, status=-9)
    assert (rebuilds(), rebuilds()) == (1, 0)


@pytest.mark.sweep
def test_a_full_disk(rebuilds, tmp_path):
    assert rebuilds(FULL) == 1
    assert list(tmp_path.glob("clbridge/programs/*")) == []


@pytest.mark.sweep
def test_a_folder_that_cannot_be_written(rebuilds):
    assert rebuilds(home="/proc/nowhere") == 1  # Even root cannot write there.


@pytest.mark.sweep
def test_processes_at_once(rebuilds):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rebuilds, [""] * 3))
    assert rebuilds() == 0
