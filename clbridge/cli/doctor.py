"""Check that the devices and providers give right results, or check one model on them."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.cli import checks, compare, device_flags, devices, families, numbers, report
from clbridge.cli.compare import inputs
from clbridge.hardware import providers
from clbridge.model.source import path_or_bytes

_TIMEOUT = 120.0
_VARIABLES = ("PYOPENCL_", "OCL_ICD_", "CUDA_VISIBLE", "CUDA_DEVICE", "HIP_VISIBLE", "VK_ICD")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=Path, metavar="MODEL",
        help="check this .onnx file against the CPU provider (default: check the installation)",
    )  # fmt: skip
    parser.add_argument(
        "--timeout", type=numbers.seconds, metavar="S",
        help=f"the seconds that one check may take, without MODEL (default: {_TIMEOUT:g})",
    )  # fmt: skip
    inputs.add_flags(parser.add_argument_group("with MODEL"))
    device_flags.add(parser, "all of them, or opencl with MODEL")


def _check_flags(options: argparse.Namespace) -> None:
    if options.model:
        path_or_bytes(options.model)
        if options.timeout is not None:
            raise ValueError("--timeout does not apply to a MODEL. Leave it out.")
        return
    for name in ("device", *inputs.FLAGS):
        if getattr(options, name):
            raise ValueError(f"--{name} needs a MODEL. Name an .onnx file, or leave --{name} out.")
    if options.provider_option and not options.provider:
        raise ValueError("--provider-option needs --provider, such as --provider opencl.")


def _in_a_child(request: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Run a check in a new process, so that a driver which crashes or hangs can be reported."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", checks.__name__, json.dumps(request)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            # With -P, this makes the child import just what this process does.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired:
        problem = f"The check gave no answer in {timeout:g} s. To wait longer, raise --timeout."
        return {"status": "FAILED", "detail": problem}
    verdict: dict[str, Any] = {}
    for line in done.stdout.splitlines():
        if line.startswith(checks.MARK):
            verdict = json.loads(line.removeprefix(checks.MARK))
    if verdict and (not done.returncode or verdict["status"] == "FAILED"):
        return verdict
    log = done.stderr.strip().splitlines()[-8:]
    status = done.returncode if abs(done.returncode) < 256 else hex(done.returncode)
    problem = f"The process died{' after the check' * bool(verdict)}, with status {status}."
    return {"status": "FAILED", "detail": "\n".join([problem, *log])}


def _plan(found: dict[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield a heading and a list of checks for each OpenCL driver of each device."""
    spare = [
        (name, settings, device["index"])
        for device in found["devices"]
        if not device["opencl"]
        for name, settings in device["providers"].items()
        if name != "cpu"
    ]
    placed = {name for device in found["devices"] for name in device["providers"]}
    spare += [(name, {}, None) for name in found["providers"] if name not in {*placed, "opencl"}]
    for device in found["devices"]:
        for driver in device["opencl"]:
            where = "{platform_index}:{device_index}".format(**driver)
            own = {"cpu": {}} | device["providers"] if found["providers"] else {}
            # The opencl provider takes no route, and has checks of its own.
            runs = [(name, settings, None) for name, settings in own.items() if name != "opencl"]
            runs += spare
            spare = []  # A provider whose device has no OpenCL driver is fed from the first one.
            requests: list[dict[str, Any]] = [{"check": "kernels"}]
            requests += [{"check": "model", "provider": "auto", "route": "auto"}] * bool(own)
            requests += [
                {"check": "model", "provider": name, "options": settings, "on": on, "route": route}
                for name, settings, on in runs
                for route in ("mapped", "staged", "svm", "shared")
                if route != "shared" or name == providers.DIRECTML.name
            ]
            opencl = {"check": "families", "provider": "opencl", "options": {}}
            requests.append(opencl | {"families": [*families.FAMILIES]})
            if unit := found["matrix_units"][where]:  # Its crash must not hide the other families.
                options = {"matrix_unit": unit}
                requests.append(opencl | {"families": ["half"], "options": options, "unit": unit})
            heading = f"{device['index']}  {device['name']}, OpenCL {where} on {driver['platform']}"
            yield heading, [request | {"opencl": where} for request in requests]


def _verdicts(request: dict[str, Any], timeout: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Run one request, and yield the label and verdict of each line that it adds to the report."""
    verdict, names = _in_a_child(request, timeout), request.get("families", ())
    if "parts" in verdict:
        for family, part in verdict["parts"].items():
            yield _label(request | {"families": [family]}), part
    elif len(names) > 1 and verdict["status"] == "FAILED":
        # One family crashed the process. Running each on its own shows which.
        alone = [
            line for name in names for line in _verdicts(request | {"families": [name]}, timeout)
        ]
        yield from alone
        if all(part["status"] == "ok" for _, part in alone):
            yield _label(request), verdict
    else:
        yield _label(request), verdict


def _label(request: dict[str, Any]) -> str:
    if request["check"] == "kernels":
        return "kernels"
    if "unit" in request:
        return f"opencl, {request['unit']} matrix unit"
    if request["check"] == "families":
        names = request["families"]
        return f"opencl, {names[0] if len(names) == 1 else 'every family'}"
    if request["provider"] == "auto":
        return "auto"
    elsewhere = "" if request["on"] is None else f" on device {request['on']}"
    return f"{request['provider']}{elsewhere}, {request['route']}"


def _say(*lines: str) -> None:
    """Print each line escaped. The home folder is hidden, since people paste reports in public."""
    home, text = str(Path.home()), "\n".join(map(report.plain, lines))
    print(text.replace(home + os.sep, "~" + os.sep) if len(home) > 3 else text, flush=True)


def main(options: argparse.Namespace) -> int:
    _check_flags(options)
    default = "opencl" if options.model else "auto"
    only, given = providers.resolve((options.provider or default, dict(options.provider_option)))
    _say(f"clbridge {cb.__version__}, pyopencl {cl.VERSION_TEXT}, NumPy {np.__version__}")
    _say(f"Python {platform.python_version()} on {platform.platform()}")
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        if name != "PYOPENCL_HOME":  # pyopencl sets this one itself.
            _say(f"{name}={os.environ[name]}")
    if options.model:
        return compare.main(options, _say)
    timeout = _TIMEOUT if options.timeout is None else options.timeout
    found = _in_a_child({"check": "inventory"}, timeout)
    if found["status"] != "ok":
        _say("", *report.lines(f"FAILED to list the devices. {found['detail']}"))
        return 1
    _say(found["runtime"], "", *devices.listing(found["devices"]).splitlines())
    obstacles = found["obstacles"]
    if only and found["providers"] and only.name not in found["providers"]:
        obstacles.append(f"The {only.name} provider is not installed. It needs {only.package}.")
    for obstacle in obstacles:
        _say("", *report.lines(f"FAILED  {obstacle}", indent=8))

    statuses = ["FAILED"] * len(obstacles)
    for heading, requests in _plan(found):
        requests = [r for r in requests if only is None or r.get("provider") == only.name]
        if requests:
            _say("", heading)
        previous = None
        for request in requests:
            asked = {"named": bool(only), "options": request.get("options", {}) | given}
            for label, verdict in _verdicts(request | asked, timeout):
                statuses.append(verdict["status"])
                detail = verdict["detail"]
                shown = "As above." if detail == previous and verdict["status"] != "ok" else detail
                _say(*report.lines(f"   {verdict['status']:<7} {label}: {shown}", indent=11))
                previous = detail
    counts = (statuses.count(status) for status in ("ok", "FAILED", "WARNING", "skipped"))
    _say("", "Checks: {} ok, {} failed, {} with a warning, {} skipped".format(*counts))
    return int("FAILED" in statuses)
