"""Prints the figures of docs/gpu.md: .ci/compilers run DIR -m tests.support.gpu_table."""

import collections

from tests.support import gpu_programs, gpu_traffic
from tests.support.gpu_compilers import TARGETS, compile_for

_NAMES = {
    "ops/matvec_gpu.cl": "Product with few pixels",
    "ops/window_gpu.cl": "Depthwise convolution and pools",
    "ops/window.cl": "Depthwise convolution and pools",
    "ops/reduce": "Reductions, softmax and normalisation",
    "ops/": "Other operators",
    "preprocess/": "Other pre-processing",
    "": "Post-processing and copies",
}


def _row_of(source, kernel):
    if kernel == "convolve":
        if source not in gpu_programs.sources_of(uses=gpu_programs.DEFAULTS):
            return "Tiled product, tuning's alternatives"
        if gpu_programs.is_narrow_first_layer(source):
            return "Tiled product, narrow first layers"
        return "Tiled convolution" if source.macros["AXES"] else "Tiled matrix product and 1x1"
    if kernel == "matrix":
        return "Product on the matrix unit"
    if kernel == "crops":
        return "`crops`"
    return next(name for start, name in _NAMES.items() if source.file.startswith(start))


def _span(values):
    values = set(values)
    return " to ".join(map(str, sorted({min(values), max(values)}))) if values else ""


def main():
    rows = collections.defaultdict(lambda: collections.defaultdict(list))
    for source in gpu_programs.sources_of():
        for target in TARGETS:
            for report in compile_for(target, source):
                rows[_row_of(source, report.kernel)][target].append(report)
    for target in gpu_programs.CARDS:
        for source in gpu_programs.sources_of("ops/matrix_gpu.cl", [target]):
            rows[_row_of(source, "matrix")][target] += compile_for(target, source)
    print(len(gpu_programs.sources_of()), "portable programs")
    print("| Kernels | Count |", " | ".join(TARGETS), "| Spills | Multiply-adds, % |")
    for name, by_target in sorted(rows.items()):
        cells = [_span(r.registers or r.simd for r in by_target[target]) for target in TARGETS]
        spills = sum(r.spilled > 0 for reports in by_target.values() for r in reports)
        # The products of integers have no multiply-adds of floats.
        products = [r for r in by_target["gfx1030"] if r.kernel in ("convolve", "matvec")]
        shares = _span(int(100 * r.multiply_adds) for r in products if r.multiply_adds)
        print(
            "|", " | ".join(map(str, [name, len(by_target["sm_86"]), *cells, spills, shares])), "|"
        )
    for side, window in gpu_traffic.LAYERS:
        for tile, units in gpu_traffic.UNITS.items():
            ratio = gpu_traffic.flop_per_byte(side, window, units)
            print(f"{window}x{window} window, {tile} tile: {ratio:.1f} FLOP per byte")


if __name__ == "__main__":
    main()
