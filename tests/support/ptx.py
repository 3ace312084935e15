"""Reading PTX, the assembly language of NVIDIA's GPUs."""

import collections
import re

# A statement starts a line, or follows another, a brace or a label. It may have a predicate.
_INSTRUCTION = re.compile(
    r"(?:^|[;{}]|:\s)[ \t]*(?:@!?%?\w+\s+)?([a-z]\w*(?:(?:\.|::)\w+)*)(?=[\s;])([^;]*)", re.M
)
_LABEL = re.compile(r"\s*([$\w]+):(?!:)")
_JUMP = re.compile(r"(@!?%?\w+\s+)?\b(?:bra(?:\.uni)?\s+([$\w]+)|ret|exit);")


def kernels_in(assembly):
    """Each kernel's code, by its name. It leaves out any function that is not inlined."""
    assembly = re.sub(r"//.*", "", assembly)
    # Inline PTX may have braces at the start of a line, so a kernel ends where the next part does.
    parts = re.split(r"^(?:\.visible |\.weak |\.extern )?\.(?=entry|func)", assembly, flags=re.M)
    found = (re.match(r"entry (\w+)\(.*?^\{(.*)^\}", part, re.M | re.S) for part in parts)
    return dict(kernel.groups() for kernel in found if kernel)


def instructions_in(code):
    """How often each instruction is in the code, by its full name.

    The size of an asynchronous copy is an operand. Here it ends the name, as in
    ``cp.async.cg.shared.global.16``.
    """
    counts = collections.Counter()
    for name, operands in _INSTRUCTION.findall(code):
        is_copy = re.match(r"cp\.async\.c[ag]\.", name)
        counts[f"{name}.{operands.split(',')[2].strip()}" if is_copy else name] += 1
    return counts


def loops_in(code):
    """The instructions of each outermost loop, in the order of the code.

    A loop's blocks need not lie together, so it is found as blocks that all lead to one another.
    """
    blocks = _blocks_in(code)
    labels = {label[1]: i for i, block in enumerate(blocks) if (label := _LABEL.match(block))}
    successors = collections.defaultdict(list)
    for i, block in enumerate(blocks):
        jump = _JUMP.search(block)
        if jump and jump[2]:
            successors[i].append(labels[jump[2]])
        if not jump or jump[1]:
            successors[i].append(i + 1)
    reached = [_reached_from(i, successors) for i in range(len(blocks))]
    loops = collections.defaultdict(collections.Counter)
    for i, block in enumerate(blocks):
        if i in reached[i]:
            loops[reached[i]] += instructions_in(block)
    return list(loops.values())


def _blocks_in(code):
    """Splits the code before each label and after each jump."""
    blocks = [""]
    for line in code.splitlines(keepends=True):
        if _LABEL.match(line):
            blocks.append("")
        blocks[-1] += line
        if _JUMP.search(line):
            blocks.append("")
    return blocks


def _reached_from(block, successors):
    reached, pending = set(), list(successors[block])
    while pending:
        if (block := pending.pop()) not in reached:
            reached.add(block)
            pending += successors[block]
    return frozenset(reached)


def global_bytes(name):
    """The bytes that a global load, store or asynchronous copy moves. None for anything else."""
    if copy := re.fullmatch(r"cp\.async\.c[ag]\..*\.(\d+)", name):
        return int(copy[1])
    operation, *qualifiers = name.split(".")
    if operation not in ("ld", "ldu", "st") or "global" not in qualifiers:
        return None
    lanes, bits = re.search(r"(?:\.v(\d))?\.[bfsu](\d+)$", name).groups()
    return int(lanes or 1) * int(bits) // 8
