"""Benchmarks. Each one times clbridge and its peers in turns, and reports the ratios."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import collections
import statistics

import pyopencl as cl
import pytest

from benchmarks import networks
from clbridge.cli import report
from clbridge.cli.bench import timing
from tests.support import machine

_TABLES = collections.defaultdict(list)
#: For the tables that end in a summary: their ratios by column and model, and which is the worst.
_RATIOS = {}


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=2.0, help="how long to time each comparison")
    parser.addoption("--tune", type=float, default=20.0, help="how long to tune each model")
    parser.addoption("--rehearse", action="store_true", help="race PyTorch's CPU code, not cuDNN")
    parser.addoption("--patience", type=float, default=180.0, help="how long to wait for a process")


@pytest.fixture(scope="session", params=machine.DEVICES, ids=machine.label)
def queue(request):
    context = cl.Context([request.param])
    yield cl.CommandQueue(context)


@pytest.fixture(scope="session")
def data():
    return machine.data_folder()


@pytest.fixture
def in_turns(request, benchmark):
    """Gives each rival's times. pytest-benchmark also times ``ours``, and saves the medians."""

    def in_turns(rivals, ours, *, longer=1, spinning=False):
        seconds = longer * request.config.getoption("--seconds")
        samples = timing.in_turns(rivals, seconds, spinning=spinning)
        benchmark.extra_info.update({name: statistics.median(s) for name, s in samples.items()})
        benchmark.pedantic(rivals[ours], rounds=10, warmup_rounds=1)
        return samples

    return in_turns


@pytest.fixture
def compare(in_turns):
    """Gives each rival's median."""
    return lambda *arguments, **options: {
        name: statistics.median(s) for name, s in in_turns(*arguments, **options).items()
    }


@pytest.fixture
def row(queue):
    """Adds a row to a table in the summary."""
    return lambda title, cells: _TABLES[title, report.device_name(queue.device)].append(cells)


@pytest.fixture(params=networks.NAMES)
def network(request, tmp_path):
    return networks.load(request.param, tmp_path)


@pytest.fixture
def table(queue, row):
    """Adds a model's row to a table that ends with a summary of its ``ratios``."""

    def table(title, network, cells, ratios, worst=max):
        row(title, {"model": network.name, **cells, **{n: f"{r:.2f}" for n, r in ratios.items()}})
        columns, _ = _RATIOS.setdefault((title, report.device_name(queue.device)), ({}, worst))
        for column, ratio in ratios.items():
            columns.setdefault(column, {})[network.name] = ratio

    return table


def pytest_terminal_summary(terminalreporter):
    for (title, device), rows in _TABLES.items():
        rows += networks.summary(*_RATIOS.get((title, device), ({},)))
        columns = list(dict.fromkeys(column for cells in rows for column in cells))
        terminalreporter.write_line(f"\n{title}\n{device}", bold=True)
        body = [[cells.get(column, "") for column in columns] for cells in rows]
        terminalreporter.write_line(report.table([columns, *body]))
