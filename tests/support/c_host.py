"""Building the C that compile writes, and calling it through ctypes on pyopencl's objects."""

import ctypes
import shutil
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import pyopencl as cl

from clbridge import files
from clbridge.frames.format import planes_of
from tests.support import machine
from tests.support.memory import contents

STRICT = "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-pedantic", "-Werror"
ARGUMENT, WEIGHTS, DEVICE, OPENCL, MEMORY, FAULT = range(1, 7)


def tool(name):
    found = shutil.which(name)
    machine.need("c", sys.platform == "linux" and found, f"this needs {name}, on Linux")
    return found


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def library(target):
    """Builds the files of ``DIR/NAME``, with their symbols visible."""
    sources = target.with_suffix(".c"), target.with_name("clbridge.c")
    path, flags = target.with_suffix(".so"), ("-std=c99", *STRICT, "-DCLB_API=", "-shared", "-fPIC")
    run(tool("cc"), *flags, *sources, "-o", path, "-Wl,-Bsymbolic", "-lOpenCL")
    return ctypes.CDLL(str(path))


def cache_folder():
    (folder := files.cache_folder() / "programs" / "c").mkdir(parents=True, exist_ok=True)
    return folder


def _structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Plane = _structure(memory=c_void_p, offset=c_size_t, pitch=c_size_t)
Frame = _structure(
    width=c_int, height=c_int, planes=Plane * 4, matrix=c_int, range=c_int, roi=c_int * 4,
    orientation=c_int, bottom_up=c_int,
)  # fmt: skip
Options = _structure(cache_folder=c_char_p, matrix_unit=c_int)
Slot = _structure(
    name=c_char_p, role=c_int, type=c_char_p, rank=c_int, shape=POINTER(c_size_t), size=c_size_t,
    planes=c_int,
)  # fmt: skip
Model = _structure(name=c_char_p, slot_count=c_int, slots=POINTER(Slot))


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def frame_of(fmt, memory=None):
    """``memory`` is one buffer, or an image for each plane."""
    frame = Frame(fmt.width, fmt.height, orientation=fmt.orientation, bottom_up=fmt.bottom_up)
    frame.matrix = [None, "bt601", "bt709", "bt2020"].index(fmt.matrix)
    frame.range = [None, "limited", "full"].index(fmt.range)
    frame.roi[:] = fmt.roi or (0, 0, 0, 0)
    for index, plane in enumerate(planes_of(fmt) if memory else ()):
        in_images = isinstance(memory, list)
        place = (0, 0) if in_images else (plane.offset, plane.pitch)
        frame.planes[index] = Plane((memory[index] if in_images else memory).int_ptr, *place)
    return frame


def _handle(x):
    return c_void_p(x and x.int_ptr)


class Host:
    """A loaded pipeline, whose tensors are bound to buffers of exactly their size."""

    def __init__(self, queue, target, symbol=None, *, weights=None, cache=None, unit=0, lib=None):
        self.lib, self.queue, self.pipeline = lib or library(target), queue, c_void_p()
        self.model = Model.in_dll(self.lib, symbol or target.name)
        for name in ("clb_message", "clb_label", "clb_matrix_unit"):
            getattr(self.lib, name).restype = c_char_p
        weights = target.with_suffix(".weights").read_bytes() if weights is None else weights
        options = byref(Options(bytes(cache or cache_folder()), unit))
        given = byref(self.model), weights, c_size_t(len(weights)), options
        self._check(self.lib.clb_load(_handle(queue), *given, byref(self.pipeline)))
        self.slots = {s.name.decode(): s for s in self.model.slots[: self.model.slot_count]}
        self.buffers = {}
        for name, slot in self.slots.items():
            if not slot.planes and slot.role != 3:
                self.buffers[name] = cl.Buffer(queue.context, 0, slot.size)
                self.bind(name, self.buffers[name])

    def __del__(self):
        if hasattr(self, "pipeline"):
            self.lib.clb_release(self.pipeline)

    @property
    def message(self):
        return self.lib.clb_message(self.pipeline).decode(errors="replace")

    def _check(self, code):
        if code:
            raise Refused(code, self.message)

    def call(self, name, *arguments):
        self._check(getattr(self.lib, f"clb_{name}")(self.pipeline, *arguments))

    def bind(self, name, buffer, offset=0):
        self.call("bind", name.encode(), _handle(buffer), c_size_t(offset))

    def bind_frame(self, name, frame):
        self.call("bind_frame", name.encode(), byref(frame))

    def set(self, name, value):
        self.call("set", name.encode(), ctypes.c_double(value))

    def result_size(self, fmt):
        width, height = c_int(), c_int()
        self.call("result_size", byref(frame_of(fmt)), byref(width), byref(height))
        return width.value, height.value

    def enqueue(self, queue=None, wait_for=()):
        done, events = c_void_p(), (c_void_p * len(wait_for))(*(e.int_ptr for e in wait_for))
        self.call("enqueue", _handle(queue or self.queue), len(wait_for), events, byref(done))
        return cl.Event.from_int_ptr(done.value, retain=False)

    def get(self, name):
        slot = self.slots[name]
        values = contents(self.queue, self.buffers[name], slot.type.decode())
        return values.reshape(slot.shape[: slot.rank])

    def put(self, inputs):
        for name, array in inputs.items():
            cl.enqueue_copy(self.queue, self.buffers[name], np.ascontiguousarray(array))

    def __call__(self, memory=None, fmt=None, inputs=None):
        """Runs once, and gives the tensors that it has written."""
        if fmt:
            self.bind_frame("frame", frame_of(fmt, memory))
        self.put(inputs or {})
        self.enqueue().wait()
        return {name: self.get(name) for name in self.buffers if self.slots[name].role == 2}
