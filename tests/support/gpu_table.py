"""Prints what the compilers report: .ci/compilers run DIR -m tests.support.gpu_table."""

import collections

from tests.support import gpu_programs, gpu_traffic
from tests.support.gpu_compilers import TARGETS, compile_for
from tests.support.planning import UNIT_CARDS

_NAMES = {
    "ops/attention_gpu.cl": "Attention",
    "ops/matvec_gpu.cl": "Product with few pixels",
    "ops/window": "Depthwise convolution and pools",
    "ops/reduce": "Reductions, softmax and normalisation",
    "ops/": "Other operators",
    "preprocess/": "Pre-processing",
    "": "Post-processing and copies",
}
#: The kernels whose main loop is worth counting.
_PRODUCTS = "convolve", "convolve_patches", "convolve_pair", "matvec"


def _row_of(source, defaults):
    if source.file not in gpu_programs.TILED:
        return next(name for start, name in _NAMES.items() if source.file.startswith(start))
    return gpu_programs.tile_kind(source) if source in defaults else "Tuning's other tiles"


def _sample(sources):
    """Programs with the same macros differ only in their fused operators. One stands for all."""
    return list({(source.file, source.options): source for source in sources[::-1]}.values())


def _span(values):
    values = set(values)
    return " to ".join(map(str, sorted({min(values), max(values)}))) if values else ""


def _print(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def _spills(reports):
    return sum(report.spilled > 0 for report in reports)


def portable():
    rows = collections.defaultdict(lambda: collections.defaultdict(list))
    for target in TARGETS:
        defaults = set(gpu_programs.sources_of(target, uses=gpu_programs.DEFAULTS))
        for source in _sample(gpu_programs.sources_of(target)):
            rows[_row_of(source, defaults)][target] += compile_for(target, source)
    _print("Kernels", "Count", *TARGETS, "Spills", "Multiply-adds, %")
    for name, found in sorted(rows.items()):
        cells = [_span(r.registers or r.simd for r in found[target]) for target in TARGETS]
        # The products of integers have no multiply-adds of floats.
        products = [r for r in found["gfx1030"] if r.kernel in _PRODUCTS]
        shares = _span(int(100 * r.multiply_adds) for r in products if r.multiply_adds)
        _print(name, len(found["sm_86"]), *cells, sum(map(_spills, found.values())), shares)


def units():
    _print("Unit", "Target", "Count", "With the instruction", "Registers", "Spills")
    for target, card in UNIT_CARDS.items():
        sources = _sample(gpu_programs.unit_sources(target))
        reports = [report for source in sources for report in compile_for(target, source)]
        registers = _span(r.registers for r in reports if r.registers)
        using = sum(r.uses_unit for r in reports)
        _print(f"`{card.matrix_unit}`", target, len(reports), using, registers, _spills(reports))


def traffic():
    for tile in gpu_traffic.TILES:
        ratios = (gpu_traffic.flop_per_byte(tile, window) for window in (1, 3))
        _print(tile, *(f"{ratio:.1f}" for ratio in ratios))


if __name__ == "__main__":
    portable()
    units()
    traffic()
