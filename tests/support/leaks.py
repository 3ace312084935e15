"""Checking that memory, handles and threads stay flat."""

import ctypes
import gc
import platform
import sys

import psutil

MEGABYTE = 1 << 20


def resident():
    if platform.libc_ver()[0] == "glibc":  # It keeps freed memory, by the hundred megabytes.
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def usage(queue):
    queue.finish()
    gc.collect()
    process = psutil.Process()
    return {
        "bytes": resident(),
        "handles": process.num_handles() if sys.platform == "win32" else process.num_fds(),
        "threads": process.num_threads(),
        "objects": len(gc.get_objects()),
        # On PoCL, every buffer, event and queue holds a reference to its context.
        "context references": queue.context.reference_count,
        "queue references": queue.reference_count,
    }


def check_flat(queue, work, count):
    """As many rounds go before, up to 1,000, in which the bounded caches fill."""
    work(min(count, 1_000))
    before = usage(queue)
    work(count)
    growth = {name: value - before[name] for name, value in usage(queue).items()}
    print(f"\n{count:,}: {growth}")
    assert growth.pop("bytes") < 8 * MEGABYTE
    assert growth.pop("objects") < 500
    assert max(growth.values()) <= 2, growth
