"""Compiles program.cl to program.ptx with the OpenCL compiler of NVIDIA's driver.

usage: nvidia_compiler.py LIBRARY TARGET [OPTION...]

The compiler is a library. It gets a process of its own, so that a crash fails only one test.
"""

import ctypes
import sys


def main(library, target, *options):
    with open("program.cl", "rb") as file:
        source = file.read()
    flags = " ".join(["-nv-m64", "-cl-nv-cstd=CL1.2", "-cl-nv-arch", target, *options])
    log, assembly = ctypes.c_char_p(), ctypes.c_char_p()
    failed = ctypes.CDLL(library).NvCliCompileProgram(
        ctypes.byref(ctypes.c_char_p(source)),
        1,
        ctypes.byref(ctypes.c_size_t(len(source))),
        flags.encode(),
        ctypes.byref(log),
        ctypes.byref(assembly),
    )
    if failed:
        sys.exit(log.value.decode(errors="replace") if log.value else f"error {failed}, no log")
    with open("program.ptx", "wb") as file:
        file.write(assembly.value)


if __name__ == "__main__":
    main(*sys.argv[1:])
