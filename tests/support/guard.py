"""Makes a forgiving CPU driver behave like a strict one.

A map gives a separate copy of the bytes, as on a discrete GPU. That copy is noise unless it was
mapped for its contents, reaches the buffer only if it was mapped for writing, and is poisoned by
the unmap. A kernel on a mapped buffer is a fault, and so is a copy on one mapped for writing.
"""

import collections
import contextlib
import weakref

import numpy as np
import pyopencl as cl

POISON = 0xA5
_WRITES = cl.map_flags.WRITE | cl.map_flags.WRITE_INVALIDATE_REGION
_FOR_HOST = cl.mem_flags.ALLOC_HOST_PTR


def _root(memory):
    with contextlib.suppress(cl.Error):  # Intel's runtime can name an invalid parent.
        return (memory.associated_memobject or memory).int_ptr
    return memory.int_ptr


class _Mapping:
    def __init__(self, guard, buffer, flags, real, event, shadow, reading):
        self.root, self.writes = _root(buffer), bool(flags & _WRITES)
        self._guard, self._real, self._event, self._shadow = guard, real, event, shadow
        self._reading = reading
        self.pinned = flags == cl.map_flags.READ | cl.map_flags.WRITE and buffer.flags & _FOR_HOST
        self.__array_interface__ = shadow.__array_interface__

    def release(self, queue=None, wait_for=None):
        self._event.wait()
        if self.writes:
            self._real[...] = self._shadow
        event = self._real.base.release(queue, wait_for)
        self._shadow.reshape(-1).view(np.uint8).fill(POISON)
        self._guard.open.discard(self)
        return event


class Guard:
    def __init__(self):
        self.faults = []
        self.open = weakref.WeakSet()
        #: How often each kind of call was made.
        self.calls = collections.Counter()

    def still_mapped(self):
        """The open mappings, but for pinned memory, which stays mapped by design."""
        return [mapping for mapping in self.open if not mapping.pinned]

    def _check(self, what, operands, *, only_writes):
        self.calls[what] += 1
        memories = (getattr(o, "base_data", o) for o in operands)
        roots = {_root(o) for o in memories if isinstance(o, cl.MemoryObjectHolder)}
        for reference in list(self.open.data):
            mapping = reference()
            if mapping and mapping.root in roots and (mapping.writes or not only_writes):
                self.faults.append(f"a {what} was enqueued on a mapped buffer")

    def install(self, monkeypatch):
        real_map, real_copy, real_launch = (
            cl.enqueue_map_buffer,
            cl.enqueue_copy,
            cl.Kernel.__call__,
        )

        def enqueue_map(
            queue, buf, flags, offset, shape, dtype, order="C", strides=None, wait_for=None,
            is_blocking=True,
        ):  # fmt: skip
            self.calls["map"] += 1
            shadow = np.empty(shape, dtype, order)
            raw, reading = shadow.reshape(-1).view(np.uint8), None
            raw.fill(POISON)
            unreadable = buf.flags & (cl.mem_flags.HOST_WRITE_ONLY | cl.mem_flags.HOST_NO_ACCESS)
            if flags != cl.map_flags.WRITE_INVALIDATE_REGION and not unreadable:
                reading = real_copy(
                    queue, raw, buf, src_offset=offset, wait_for=wait_for, is_blocking=False
                )
                wait_for = [reading]
            real, event = real_map(
                queue, buf, flags, offset, shape, dtype, order, strides, wait_for, is_blocking
            )
            mapping = _Mapping(self, buf, flags, real, event, shadow, reading)
            self.open.add(mapping)
            return np.asarray(mapping), event

        def enqueue_copy(queue, dest, src, **arguments):
            self._check("copy", (dest, src), only_writes=True)
            return real_copy(queue, dest, src, **arguments)

        def launch(kernel, queue, grid, group, *arguments, **keywords):
            self._check("kernel", arguments, only_writes=False)
            return real_launch(kernel, queue, grid, group, *arguments, **keywords)

        monkeypatch.setattr(cl, "enqueue_map_buffer", enqueue_map)
        monkeypatch.setattr(cl, "enqueue_copy", enqueue_copy)
        monkeypatch.setattr(cl.Kernel, "__call__", launch)
