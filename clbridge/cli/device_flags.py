"""The flags that choose a device and a provider, which several commands share."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from collections.abc import Iterator

import pyopencl as cl

import clbridge as cb
from clbridge.hardware.providers import ProviderChoice


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, a name and its value")
    return key, value


def _length(text: str) -> tuple[str, int]:
    name, _, length = text.rpartition("=")
    if not (name and length.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=LENGTH, such as batch=1")
    return name, int(length)


def add_dims(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--dim", type=_length, action="append", default=[], metavar="NAME=N",
        help="fix one of the model's free dimensions; may be repeated",
    )  # fmt: skip


def add(parser: argparse.ArgumentParser, default: str = "auto") -> None:
    flag = parser.add_argument_group("device and provider").add_argument
    flag(
        "--device", metavar="D",
        help="the OpenCL device: an index or name from `clbridge devices`, or cpu, "
        "high-performance or minimum-power",
    )  # fmt: skip
    flag(
        "--provider",
        metavar="NAME",
        help=f"what runs the model, such as opencl, cpu, directml or cuda (default: {default})",
    )
    flag(
        "--provider-option", type=pair, action="append", default=[], metavar="KEY=VALUE",
        help="a setting of the provider, such as device_id=1; may be repeated",
    )  # fmt: skip


def queue_from(options: argparse.Namespace) -> cl.CommandQueue:
    return cb.default_queue(options.device)


def with_profiling(queue: cl.CommandQueue) -> cl.CommandQueue:
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    return cl.CommandQueue(queue.context, queue.device, profiling)


def provider_from(options: argparse.Namespace) -> ProviderChoice:
    return options.provider or "auto", dict(options.provider_option)


@contextlib.contextmanager
def beside_opencl() -> Iterator[None]:
    """Silence the advice to try the opencl provider, for a command that is already trying it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The queue is on", RuntimeWarning)
        yield
