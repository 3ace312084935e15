"""Classify a photo with ResNet-18, from a cl.Buffer, and show what was copied."""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import pyopencl as cl

import clbridge as cb
from clbridge.cli import device_flags, images, report, resnet
from clbridge.hardware.runtime import onnxruntime

_RUNS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", nargs="?", type=Path, metavar="IMAGE",
        help="the photo (default: the portrait of Grace Hopper that comes with matplotlib)",
    )  # fmt: skip
    device_flags.add(parser)


def _sample_photo() -> Path:
    package = importlib.util.find_spec("matplotlib")
    if package is None or package.origin is None:
        raise ValueError('Pass an IMAGE, or get the sample photo with: pip install ".[demo]"')
    return Path(package.origin).parent / "mpl-data" / "sample_data" / "grace_hopper.jpg"


def main(options: argparse.Namespace) -> int:
    path = options.image or _sample_photo()
    pixels = images.read_rgb(path)
    version, queue = onnxruntime().__version__, device_flags.queue_from(options)
    model, labels = resnet.load()

    fmt = cb.FrameFormat("rgb", pixels.shape[1], pixels.shape[0])
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    frame = cl.Buffer(queue.context, flags, hostbuf=pixels)
    preprocess = cb.Preprocessor(queue, resnet.SPEC)
    session = cb.Session(
        queue, model, provider=device_flags.provider_from(options), dims={"batch": 1}
    )

    x = preprocess(frame, fmt)
    logits = session.run(x)["logits"]
    scores, classes = cb.topk(logits, 5, softmax=True)
    stages: dict[str, Callable[[], object]] = {
        "pre-process": lambda: preprocess(frame, fmt, out=x),
        "model": lambda: session.run(x, out=logits),
        "top 5": lambda: cb.topk(logits, 5, softmax=True, out=(scores, classes)),
    }
    times: dict[str, list[float]] = {name: [] for name in stages}
    queue.finish()
    for _ in range(_RUNS):
        for name, stage in stages.items():
            start = time.perf_counter()
            stage()
            queue.finish()
            times[name].append(time.perf_counter() - start)

    print(f"{path.name}, {fmt.width}x{fmt.height}, by {resnet.WEIGHTS}")
    for score, index in zip(scores.get()[0], classes.get()[0], strict=True):
        print(f"  {score:.3f}  {labels[index]}")
    print(f"\nDevice    {report.device_name(queue.device)}")
    print(f"Provider  {session.provider} (ONNX Runtime {version})\n")
    rows = [[name, report.duration(statistics.median(t))] for name, t in times.items()]
    print(report.table([["Stage", f"median of {_RUNS}"], *rows]), end="\n\n")

    rows, total = [["Tensor", "route", "bytes", "copied by clbridge", "driver", "provider"]], 0
    for t in session.transfers:
        copies = t.copied_bytes, t.driver_copied_bytes, t.provider_copied_bytes
        rows.append([t.name, t.route, *(f"{n:,}" for n in (t.nbytes, *copies))])
        total += sum(copies)
    print(report.table(rows, left=2))
    print(f"\n{total:,} bytes copied between the kernels and the model.")
    return 0
