"""The kernels and the scratch memory of suppression, which the calls on one queue share."""

from __future__ import annotations

import threading

import numpy as np
import pyopencl as cl

from clbridge.opencl import memory, programs
from clbridge.opencl.layout import describe
from clbridge.opencl.queues import QueueInfo, after_queue, info_of

LEADERS = 2048

_FILES = ("lanes.cl", "keys.cl", "views.cl", "boxes.cl", "nms.cl")
_SIGNATURES = {
    "candidates": "pvipvpviifiplp",
    "suppress": "pvipvifiiplppipi" + 5 * "pl",
    "follow": "pviiiiplpipl",
}


class Workspace:
    def __init__(self, info: QueueInfo, cpu: bool) -> None:
        #: The boxes of a work item. On a CPU, that is a page of each class's scores.
        self.run = 1024 if cpu else 1
        #: Room for the keys that a GPU sorts first: a multiple of any work group's size.
        self.leaders = 0 if cpu else LEADERS
        macros = {"LANES": 16 if cpu else 1, "RUN": self.run, "LEADERS": self.leaders}
        group, kernels = programs.grouped(info, _FILES, macros, _SIGNATURES)
        self.collect, self.suppress, self.follow = kernels
        self.group = 1 if cpu else group
        #: Held from ``prepare`` until the last kernel that uses the memory is enqueued.
        self.lock = threading.RLock()
        self.keys, self.kept, self.counts = (memory.allocate(info, 1) for _ in range(3))
        #: ``suppress`` leaves them so. The caller says when it has been enqueued.
        self.counts_are_zero = False

    def prepare(
        self, queue: cl.CommandQueue, batch: int, capacity: int, room: int, wait: list[cl.Event]
    ) -> list[cl.Event]:
        """Make room for a call, and return what its first kernel must wait for."""
        if describe(self.keys).size < 8 * batch * capacity:
            self.keys = memory.allocate(info_of(queue), 8 * batch * capacity)
        if describe(self.kept).size < 20 * batch * room:
            self.kept = memory.allocate(info_of(queue), 20 * batch * room)
        if describe(self.counts).size < 4 * batch:
            self.counts_are_zero = False
            self.counts = memory.allocate(info_of(queue), 4 * batch)
        wait = after_queue(queue, wait)
        if not self.counts_are_zero:
            zero, size = np.zeros(1, np.uint32), describe(self.counts).size
            wait = [cl.enqueue_fill_buffer(queue, self.counts, zero, 0, size, wait)]
        self.counts_are_zero = False
        return wait


def workspace(info: QueueInfo, cpu: bool) -> Workspace:
    found: Workspace = info.cache.get(("nms", cpu)) or info.cache.setdefault(
        ("nms", cpu), Workspace(info, cpu)
    )
    return found
