"""Measure the hand-off between OpenCL and ONNX Runtime on this machine."""

from __future__ import annotations

import argparse
import re

import clbridge as cb
from clbridge.cli import handoff, numbers, report, timing
from clbridge.hardware.runtime import onnxruntime
from clbridge.opencl.queues import info_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sizes", type=_sizes, default=handoff.SIZES, metavar="LIST",
        help="tensor sizes, such as 1KB,4.9MB (default: six from 1 KB to 100 MB)",
    )  # fmt: skip
    parser.add_argument(
        "--seconds", type=numbers.seconds, default=2.0, metavar="S",
        help="how long to measure each size (default: 2)",
    )  # fmt: skip


def _sizes(text: str) -> list[int]:
    sizes = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMG]?)B?\s*", part.upper())
        nbytes = int(float(match[1]) * 1000 ** " KMG".index(match[2] or " ")) if match else 0
        if nbytes < 4:
            raise argparse.ArgumentTypeError(
                f"{part!r} is not a size of 4 bytes or more, such as 4.9MB"
            )
        sizes.append(nbytes // 4 * 4)
    return sizes


def main(options: argparse.Namespace) -> int:
    version, queue = onnxruntime().__version__, cb.default_queue()
    if max(options.sizes) > (largest := info_of(queue).max_allocation):
        raise ValueError(
            f"This device allows buffers of {report.size(largest)}. Pass smaller --sizes."
        )
    print(f"Device    {report.device_name(queue.device)}")
    print(f"Runtime   ONNX Runtime {version}, CPU provider, one thread, Relu")
    print("Figures   medians of calls taken in turns; results checked equal", flush=True)
    for nbytes in options.sizes:
        case = handoff.Handoff(queue, nbytes)
        case.check()
        times = timing.medians(case.rivals, options.seconds)
        rows = [
            [
                f"{report.size(nbytes)} each way",
                "time",
                "over runtime",
                "vs read-run-write",
                "copied",
            ]
        ]
        for name, seconds in times.items():
            label, copied = name, report.size(2 * nbytes) if name == handoff.BY_COPY else ""
            if name in case.sessions:
                moved = case.sessions[name].transfers
                label = f"clbridge {name}"
                copied = report.size(sum(t.copied_bytes + t.driver_copied_bytes for t in moved))
            over, ratio = seconds - times[handoff.ALONE], times[handoff.BY_COPY] / seconds
            verdict = f"{ratio:.2f}x faster" if ratio >= 1 else f"{1 / ratio:.2f}x slower"
            rows.append([
                label,
                report.duration(seconds),
                "" if name == handoff.ALONE else "+-"[over < 0] + report.duration(abs(over)),
                "" if name in (handoff.ALONE, handoff.BY_COPY) else verdict,
                copied,
            ])  # fmt: skip
        print("\n" + report.table(rows), flush=True)
    return 0
