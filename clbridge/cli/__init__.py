"""The ``clbridge`` command. Each subcommand is a module with ``configure`` and ``main``."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import pyopencl as cl

import clbridge
from clbridge.cli import bench, compile, demo, devices, doctor, export, report, run
from clbridge.cli.streams import plain_warnings

_COMMANDS = {
    "demo": demo,
    "run": run,
    "bench": bench,
    "compile": compile,
    "export": export,
    "devices": devices,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message may repeat an argument, such as a file name that the shell filled in.
        super().error(report.plain(message))


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="clbridge",
        description="Run an ONNX model in the middle of an OpenCL pipeline.",
        epilog="To see the flags of a command, run: clbridge COMMAND --help",
    )
    top.add_argument("--version", action="version", version=f"clbridge {clbridge.__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)

    # A redirected stream on Windows has a legacy encoding, which cannot hold every file name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with plain_warnings(options.command):
            status: int = _COMMANDS[options.command].main(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (clbridge.BridgeError, cl.Error) as error:  # These may quote a build log.
        print(*report.lines(f"clbridge {options.command}: {error}"), sep="\n", file=sys.stderr)
        return 1
    except (ValueError, TypeError, OSError) as error:
        print(report.plain(f"clbridge {options.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
