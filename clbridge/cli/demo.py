"""Classify a photo with ResNet-18, once on ONNX Runtime and once as OpenCL kernels."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyopencl as cl

import clbridge as cb
from clbridge.cli import device_flags, images, report, resnet
from clbridge.hardware.providers import ProviderChoice
from clbridge.hardware.runtime import onnxruntime
from clbridge.model.engine import Transfer

_RUNS = 10
_STAGES = {"pre-process": "preprocess", "model": "model", "top 5": "topk"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", nargs="?", type=Path, metavar="IMAGE",
        help="the photo to classify (default: matplotlib's sample portrait of Grace Hopper)",
    )  # fmt: skip
    device_flags.add(parser)


def _sample_photo() -> Path:
    package = importlib.util.find_spec("matplotlib")
    if package is None or package.origin is None:
        raise ValueError(
            "The sample photo comes with matplotlib, which is not installed. Pass an IMAGE, or "
            'run: pip install ".[demo]"'
        )
    return Path(package.origin).parent / "mpl-data" / "sample_data" / "grace_hopper.jpg"


@dataclass(frozen=True)
class _Outcome:
    """One provider's result for the photo."""

    provider: str
    #: The five best classes, each with its score.
    top: list[tuple[float, int]]
    #: The median time of each stage.
    seconds: dict[str, float]
    transfers: tuple[Transfer, ...]

    @property
    def copied_bytes(self) -> int:
        return sum(sum(_copies(transfer)) for transfer in self.transfers)


def _copies(transfer: Transfer) -> tuple[int, int, int]:
    return transfer.copied_bytes, transfer.driver_copied_bytes, transfer.provider_copied_bytes


def _classify(
    queue: cl.CommandQueue,
    frame: cl.Buffer,
    fmt: cb.FrameFormat,
    model: bytes,
    provider: ProviderChoice,
) -> _Outcome:
    session = cb.Session(queue, model, provider=provider, dims={"batch": 1})
    pipeline = cb.Pipeline(session, resnet.SPEC, task="classify", k=5, softmax=True)
    best = pipeline(frame, fmt)
    costs = []
    for _ in range(_RUNS):
        with cb.measure() as cost:
            pipeline(frame, fmt, out=best)
        costs.append(cost.stages)
    scores, classes = (x.get()[0].tolist() for x in best)
    medians = {
        name: statistics.median(stages[stage].seconds or 0 for stages in costs)
        for name, stage in _STAGES.items()
    }
    top = list(zip(scores, classes, strict=True))
    return _Outcome(session.provider, top, medians, session.transfers)


def _side_by_side(outcomes: Sequence[_Outcome], labels: Sequence[str]) -> str:
    def column(outcome: _Outcome) -> list[str]:
        score, index = outcome.top[0]
        owner = "clbridge" if outcome.provider == "opencl" else "ONNX Runtime"
        return [
            f"{outcome.provider} ({owner})",
            f"{score:.3f} {labels[index].split(',')[0]}",
            *map(report.duration, outcome.seconds.values()),
            f"{outcome.copied_bytes:,}",
        ]

    stages = (f"{stage}, median of {_RUNS}" for stage in outcomes[0].seconds)
    names = ["", "best class", *stages, "bytes copied"]
    return report.table(list(zip(names, *map(column, outcomes), strict=True)))


def main(options: argparse.Namespace) -> int:
    path = options.image or _sample_photo()
    pixels = images.read_rgb(path)
    version, queue = onnxruntime().__version__, device_flags.queue_from(options)
    queue = device_flags.with_profiling(queue)
    model, labels = resnet.load()

    fmt = cb.FrameFormat("rgb", pixels.shape[1], pixels.shape[0])
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    frame = cl.Buffer(queue.context, flags, hostbuf=pixels)
    classify = functools.partial(_classify, queue, frame, fmt, model)
    chosen = classify(device_flags.provider_from(options))
    outcomes, other = [chosen], "auto" if chosen.provider == "opencl" else "opencl"
    try:
        with device_flags.beside_opencl():
            outcomes.append(classify(other))
    except (cb.BridgeError, cl.Error) as error:
        message = f"The {other} provider is not shown, because it failed: {error}"
        warnings.warn(f"{message} Run: clbridge doctor", RuntimeWarning, stacklevel=1)

    print(f"{report.plain(path.name)}, {fmt.width}x{fmt.height}, classified by {resnet.WEIGHTS}")
    for score, index in chosen.top:
        print(f"  {score:.3f}  {report.plain(labels[index])}")
    engine = "clbridge's own kernels" if chosen.provider == "opencl" else f"ONNX Runtime {version}"
    print(f"\nDevice    {report.device_name(queue.device)}")
    print(f"Provider  {chosen.provider} ({engine})\n")
    print(_side_by_side(outcomes, labels), end="\n\n")

    rows = [["Provider", "tensor", "route", "bytes", "copied by clbridge", "driver", "provider"]]
    rows += [
        [outcome.provider, t.name, t.route, *(f"{n:,}" for n in (t.nbytes, *_copies(t)))]
        for outcome in outcomes
        for t in outcome.transfers
    ]
    print(report.table(rows, left=3))
    total = f"{chosen.copied_bytes:,} bytes copied between the kernels and the model"
    print(f"\n{total}, on the {chosen.provider} provider.")
    return 0
