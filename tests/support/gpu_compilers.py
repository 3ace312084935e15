"""Compiling a program for a GPU that is not there, with what `.ci/compilers` installs."""

import collections
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support import machine, ptx


class Report(NamedTuple):
    """What a compiler says about one kernel."""

    kernel: str
    #: The bytes of a work item that are in memory and not in registers.
    spilled: int
    #: Registers per work item. Intel's compiler has a fixed number, and chooses the SIMD width.
    registers: int | None = None
    simd: int | None = None
    local_bytes: int | None = None
    #: Whether it holds the instruction of the vendor's matrix unit.
    uses_unit: bool = False
    #: For AMD: how often each instruction is in the loop that has the most multiply-adds.
    main_loop: collections.Counter | None = None
    #: For AMD: the instructions on doubles.
    doubles: int | None = None
    #: For NVIDIA: how often each instruction is in the kernel's PTX, by its full name, such as
    #: ``ld.global.nc.v4.f32``. ``ptx.global_bytes`` gives the width of a load or a store.
    instructions: collections.Counter | None = None
    #: For NVIDIA: the same for each outermost loop.
    loops: list[collections.Counter] | None = None

    @property
    def multiply_adds(self):
        """Their share of the main loop's vector and memory instructions."""
        counted = sum(n for name, n in self.main_loop.items() if _VECTOR_OR_MEMORY.match(name))
        return multiply_adds_in(self.main_loop) / counted


_MULTIPLY_ADD = re.compile(r"v_(fma|fmac|mac|mad)(_mix)?_f32")
_VECTOR_OR_MEMORY = re.compile(r"v_|ds_|global_|flat_|buffer_|scratch_|s_load|s_buffer")


def multiply_adds_in(instructions):
    return sum(n for name, n in instructions.items() if _MULTIPLY_ADD.match(name))


def folder():
    home = os.environ.get("CLBRIDGE_TEST_COMPILERS")
    found = home and Path(home, "conda/bin/ptxas").exists()
    machine.need("compilers", found, "CLBRIDGE_TEST_COMPILERS names no folder from .ci/compilers")
    return Path(home)


def _run(program, *arguments, cwd):
    home = folder()
    libraries = [home / "debian/usr/lib" / name for name in ("x86_64-linux-gnu", "llvm-22/lib")]
    done = subprocess.run(
        [home / program, *arguments], cwd=cwd, text=True, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, env={"LD_LIBRARY_PATH": ":".join(map(str, libraries))},
    )  # fmt: skip
    assert done.returncode == 0, f"{program} {' '.join(arguments)}\n{done.stdout}"
    return done.stdout


def _number(pattern, text):
    return int(re.search(pattern, text)[1])


def _amd(work, target, options):
    libraries = folder() / "conda/lib/amdgcn/bitcode"
    # Clang would compile each kernel a second time, as a function for other kernels to call.
    _run(
        "debian/usr/lib/llvm-22/bin/clang", "-x", "cl", "-cl-std=CL1.2", "-O3", "-S",
        "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", f"--rocm-device-lib-path={libraries}",
        "-mllvm", "-amdgpu-internalize-symbols", *options, "-o", "program.s", "program.cl",
        cwd=work,
    )  # fmt: skip
    assembly = (work / "program.s").read_text("utf-8")
    for name in re.findall(r"\.amdhsa_kernel (\w+)", assembly):
        code, notes = re.search(
            rf"^{name}:(.*?)\.amdhsa_kernel(.*?; Occupancy)", assembly, re.M | re.S
        ).groups()
        yield Report(
            name,
            _number(r"; ScratchSize: (\d+)", notes),
            registers=_number(r"; NumVgprs: (\d+)", notes),
            local_bytes=_number(r"; LDSByteSize: (\d+)", notes),
            uses_unit="\tv_wmma_f32_16x16x16_f16" in code,
            main_loop=max(loops_of(code), key=multiply_adds_in, default=None),
            doubles=len(re.findall(r"^\tv_\w+_f64", code, re.M)),
        )


def loops_of(code):
    """The instructions of each outermost loop, by LLVM's notes. Every branch counts as taken."""
    loops, outermost = collections.defaultdict(collections.Counter), {}
    blocks = re.split(r"^(?:\.L(BB\w+)|; %bb\.\d+):", code, flags=re.M)[1:]
    blocks = list(zip(blocks[::2], blocks[1::2], strict=True))
    for label, text in blocks:
        if "Loop Header" in text:
            parent = re.search(r"Parent Loop (\w+) Depth=1\b", text)
            outermost[label] = parent[1] if parent else label
    for label, text in blocks:
        inside = re.search(r"in Loop: Header=(\w+)", text)
        if header := outermost.get(inside[1] if inside else label):
            loops[header].update(re.findall(r"^\t([a-z]\w+)", text, re.M))
    return list(loops.values())


def _nvidia(work, target, options):
    library = folder() / "debian/usr/lib/x86_64-linux-gnu/nvidia/current/libnvidia-nvvm.so.4"
    script = Path(__file__).with_name("nvidia_compiler.py")
    # Without its site packages, Python starts in a fraction of the time.
    _run(sys.executable, "-I", "-S", str(script), str(library), target, *options, cwd=work)
    # The compiler lets through any inline PTX. Only ptxas knows what the target has.
    log = _run("conda/bin/ptxas", "-v", f"-arch={target}", "program.ptx", cwd=work)
    kernels = ptx.kernels_in((work / "program.ptx").read_text("utf-8"))
    for name, notes in re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", log, re.S):
        shared = re.search(r"(\d+) bytes smem", notes)
        yield Report(
            name,
            max(map(int, re.findall(r"(\d+) bytes (?:cumulative )?stack", notes))),
            registers=_number(r"Used (\d+) registers", notes),
            local_bytes=int(shared[1]) if shared else 0,
            uses_unit="mma.sync" in kernels[name],
            instructions=ptx.instructions_in(kernels[name]),
            loops=ptx.loops_in(kernels[name]),
        )


def _intel(work, target, options):
    ocloc = ["debian/usr/bin/ocloc"]
    if target == "bmg":  # Only a newer compiler knows it, and that needs its own C library.
        libraries = folder() / "xe2/usr/lib/x86_64-linux-gnu"
        (newer,) = (folder() / "xe2/usr/bin").glob("ocloc*")
        ocloc = [libraries / "ld-linux-x86-64.so.2", "--library-path", str(libraries), str(newer)]
    _run(
        *ocloc, "compile", "-file", "program.cl", "-device", target,
        "--format", "zebin", "-options", " ".join(options), cwd=work,
    )  # fmt: skip
    (binary,) = work.glob("*.bin")
    # The binary has its kernels' descriptions in it as YAML.
    text = re.search(r"\nkernels:\n((?: [^\n]*\n)+)", binary.read_text("latin-1"))[1]
    for name, notes in re.findall(r"^  - name: +(\w+)\n((?:    .*\n)+)", text, re.M):
        buffers = notes.partition("per_thread_memory_buffers:")[2]
        spilled = sum(map(int, re.findall(r" size: +(\d+)", buffers)))
        shared = re.search(r"slm_size: +(\d+)", notes)
        yield Report(
            name,
            spilled,
            simd=_number(r"simd_size: +(\d+)", notes),
            local_bytes=int(shared[1]) if shared else 0,
            uses_unit=bool(re.search(r"has_dpas: +true", notes)),
        )


#: AMD's Vega and RDNA 2, 3 and 4, Intel's Gen12, Arc A and Arc B, and NVIDIA's Turing and Ampere.
TARGETS = {
    "gfx900": _amd,
    "gfx1030": _amd,
    "gfx1100": _amd,
    "gfx1201": _amd,
    "tgllp": _intel,
    "dg2": _intel,
    "bmg": _intel,
    "sm_75": _nvidia,
    "sm_86": _nvidia,
}
NVIDIA = [target for target, compiler in TARGETS.items() if compiler is _nvidia]
OTHERS = [target for target in TARGETS if target not in NVIDIA]


@functools.cache
def compile_for(target, source):
    """A ``Report`` for each kernel of a ``gpu_programs.Source``."""
    with tempfile.TemporaryDirectory() as work:
        Path(work, "program.cl").write_text(source.text, "utf-8")
        reports = list(TARGETS[target](Path(work), target, source.options))
    assert reports, f"{source.file} has no kernel for {target}"
    return reports


def must_spill(report, target):
    """Xe2's compiler chooses a small spill for a SIMD width of 32, where 16 would have room."""
    by_choice = target == "bmg" and report.simd == 32 and report.spilled <= 512
    return report.spilled > 0 and not by_choice
