"""Starting a user's model on every usable provider, checking each, and timing them together."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.bridge.loading import RuntimeModel
from clbridge.cli import agreement, device_flags
from clbridge.cli.bench import baseline, pipeline, providers, source, startup, timing, trials
from clbridge.cli.bench.providers import Agreement, ProviderReport
from clbridge.cli.bench.results import ALONE, PLAIN, Case, Way
from clbridge.cli.compare.inputs import dims_from
from clbridge.cli.streams import quiet_options
from clbridge.frames.tensor_format import tensor_shape
from clbridge.hardware.discovery import placements
from clbridge.hardware.providers import DIRECTML, OPENCL, Settings, resolve
from clbridge.model.source import is_ort_format, path_or_bytes, read_proto
from clbridge.opencl.queues import info_of

TIMEOUT = 600.0
_SPLIT = "clbridge split uint8"


class Survey:
    """The constructor finds out which providers start. ``measure`` checks and times those."""

    def __init__(self, queue: cl.CommandQueue, options: argparse.Namespace) -> None:
        self._queue, self._options, self._dims = queue, options, dims_from(options)
        named, settings = resolve(device_flags.provider_from(options))
        self._named = named.name if named else None
        self._timeout = TIMEOUT if options.timeout is None else options.timeout
        self.reference = self._load_reference()
        signature = self.reference.info.signature
        if listed := len(signature.accepted) - len(signature.inputs):
            warnings.warn(
                f"The model lists {listed} of its weights as inputs. ONNX Runtime then leaves out "
                "some optimisations and may be several times slower, while the opencl provider is "
                "not affected. For a fair comparison, remove them from the graph's inputs.",
                RuntimeWarning,
                stacklevel=1,
            )
        self.feed = source.feed_from(options, self.reference)

        self._tried_by_auto = [p.provider.name for p in placements(None, {}, queue.device)]
        self.reports = providers.candidates(self._named, settings)
        for report in self.reports:
            if report.status == "ok":
                self._start(report)

    @property
    def chosen(self) -> ProviderReport:
        """The provider that the verdict is about."""
        return self.report(self._named) if self._named else self._automatic()

    @property
    def bridged(self) -> ProviderReport:
        """The ONNX Runtime provider that is timed on each route, and also without clbridge."""
        return self._automatic() if self._named == OPENCL.name else self.chosen

    def report(self, name: str) -> ProviderReport:
        return next(report for report in self.reports if report.name == name)

    def open(
        self, report: ProviderReport, queue: cl.CommandQueue, route: Any = "auto"
    ) -> cb.Session:
        return cb.Session(
            queue, self._options.model,
            provider=report.choice, route=route, dims=self._dims, options=quiet_options(),
        )  # fmt: skip

    def _load_reference(self) -> RuntimeModel:
        """Load the model on the CPU provider. If that fails, load it on the chosen provider."""
        queue, model = self._queue, self._options.model
        try:
            return baseline.load(queue, model, "cpu", dims=self._dims)
        except cb.BridgeError as error:
            if self._named in ("cpu", OPENCL.name):
                raise
            choice = device_flags.provider_from(self._options)
            loaded = baseline.load(queue, model, choice, dims=self._dims)
            warnings.warn(
                f"Results are compared with the {loaded.provider.name} provider's. {error}",
                RuntimeWarning,
                stacklevel=1,
            )
            return loaded

    def _start(self, report: ProviderReport) -> None:
        if sys.stderr.isatty():
            print(f"Starting the {report.name} provider in a new process...", file=sys.stderr)
        with self._excusing(report):
            request = self._request((report.name, report.options))
            report.first_result = startup.measure(request, self._timeout)

    def _request(self, provider: tuple[str, Settings]) -> startup.Request:
        options, values = self._options, self.feed.values
        return startup.Request(options.device, options.model, provider, self._dims, values)

    def try_unit(self, seconds: float) -> trials.UnitReport | None:
        """Try the card's matrix unit, if it has one and the user has not decided about it."""
        own, report = info_of(self._queue).profile.matrix_unit, self.report(OPENCL.name)
        if not own or report.status != "ok" or "matrix_unit" in report.options:
            return None
        expected = baseline.run(self.reference, self.feed.values)
        return trials.of_unit(own, self._request(report.choice), expected, seconds, self._timeout)

    def try_shared_route(self, seconds: float) -> trials.RouteReport | None:
        """Try the shared route, if DirectML has run."""
        report = next((r for r in self.reports if r.name == DIRECTML.name), None)
        if report is None or report.status != "ok":
            return None
        expected = baseline.run(self.reference, self.feed.values)
        request = self._request(report.choice)
        return trials.of_shared_route(request, expected, seconds, self._timeout)

    @contextlib.contextmanager
    def _excusing(self, report: ProviderReport) -> Iterator[None]:
        """Record a provider's failure in its report. Raise only if the user named that provider."""
        try:
            yield
        except (cb.BridgeError, cl.Error, ValueError) as error:
            if report.name == self._named:
                raise cb.BridgeError(f"The {report.name} provider failed. {error}") from error
            report.fail(error)

    def _automatic(self) -> ProviderReport:
        """Return the first provider that works, in the order in which "auto" tries them."""
        tried = [self.report(name) for name in self._tried_by_auto]
        for report in tried:
            if report.status in ("ok", "disagrees"):
                return report
        raise cb.BridgeError(f"The {tried[-1].name} provider failed. {tried[-1].detail}")

    def measure(self, seconds: float) -> Case:
        start = source.Source(self._queue, self.feed)
        rivals: dict[str, pipeline.Rival] = {}
        while not rivals:
            bridged = self.bridged
            with self._excusing(bridged):
                rivals = self._bridged_rivals(bridged, start)
        for report in self.reports:
            if report.status == "ok" and report is not bridged:
                with self._excusing(report):
                    rivals |= self._other_rival(report, start, rivals[PLAIN])
        calls = {name: rival.call for name, rival in rivals.items()}
        ways = []
        for name, turns in timing.in_rounds(calls, seconds, spinning=True).items():
            way, provider = Way.of_stages(name, turns, rivals[name].copied), rivals[name].provider
            agrees = self.report(provider).status == "ok"
            ways.append(dataclasses.replace(way, provider=provider, agrees=agrees))
        assert self.chosen.way
        return Case(f"{start.title} through {self._options.model.name}", self.chosen.way, ways)

    def _bridged_rivals(
        self, report: ProviderReport, start: source.Source
    ) -> dict[str, pipeline.Rival]:
        """Set up the plain ways and the routes. They share a provider, so results must match."""
        queue, plain = self._queue, self.reference
        if plain.provider.name != report.name or report.options:
            plain = baseline.load(queue, self._options.model, report.choice, dims=self._dims)
        rivals = dict(zip((ALONE, PLAIN), pipeline.plain_ways(queue, plain, start), strict=True))
        automatic = "mapped" if info_of(queue).unified else "staged"
        for route in ("mapped", "staged", "svm")[: 2 + bool(info_of(queue).svm)]:
            session, name = self.open(report, queue, route=route), f"clbridge {route}"
            rivals[name] = pipeline.session_way(queue, session, start)
            if route == automatic:
                self._judge(report, name, session, rivals[name])
        for name, rival in rivals.items():
            if name != ALONE:
                fed, got = rival.result()
                pipeline.check_input(name, fed, rivals[PLAIN].fed(), start.spec)
                pipeline.check_output(name, got, baseline.run(plain, fed))
        return rivals | self._split_rival(report, start, rivals[PLAIN], plain)

    def _split_rival(
        self, report: ProviderReport, start: source.Source, way: pipeline.Rival, plain: RuntimeModel
    ) -> dict[str, pipeline.Rival]:
        """Set up ``spec.split``, with which the frame reaches the host as uint8."""
        spec, path = start.spec, self._options.model
        if spec is None or spec.dtype.endswith("int8") or is_ort_format(path_or_bytes(path)):
            return {}
        try:
            small, model = spec.split(path)
            session = cb.Session(
                self._queue, model, provider=report.choice, dims=self._dims, options=quiet_options()
            )
            (name,), (pixels,) = start.values, session.inputs
            shape = tensor_shape(small, 1, spec.geometry(start.format).tensor_size)
            feed = source.Feed({pixels.name: np.zeros(shape, np.uint8)}, start.format, small)
            rival = pipeline.session_way(self._queue, session, source.Source(self._queue, feed))
        except (cb.BridgeError, ValueError) as error:
            warnings.warn(f"{_SPLIT} is not timed. {error}", RuntimeWarning, stacklevel=1)
            return {}
        fed, got = rival.result()
        normalising = baseline.load(self._queue, spec.split()[1], "cpu")
        (x,) = baseline.run(normalising, fed).values()
        pipeline.check_input(_SPLIT, {name: x}, way.fed(), spec)
        pipeline.check_output(_SPLIT, got, baseline.run(plain, {name: x}))
        return {_SPLIT: rival}

    def _other_rival(
        self, report: ProviderReport, start: source.Source, plain: pipeline.Rival
    ) -> dict[str, pipeline.Rival]:
        name, session = f"clbridge {report.name}", self.open(report, self._queue)
        rival = pipeline.session_way(self._queue, session, start)
        pipeline.check_input(name, rival.fed(), plain.fed(), start.spec)
        self._judge(report, name, session, rival)
        return {name: rival}

    def _judge(
        self, report: ProviderReport, way: str, session: cb.Session, rival: pipeline.Rival
    ) -> None:
        fed, got = rival.result()
        expected = baseline.run(self.reference, fed)
        report.agreement = Agreement.of(got, expected, self._tolerance(session))
        report.status = "ok" if report.agreement.agrees else "disagrees"
        report.way, report.detail = way, session.provider_reason
        report.note_cpu_nodes(session.cpu_nodes)

    def _tolerance(self, session: cb.Session) -> agreement.Tolerance:
        model = path_or_bytes(self._options.model)
        if is_ort_format(model):  # Only ONNX Runtime can read its nodes.
            halves = any(x.dtype == "float16" for x in (*session.inputs, *session.outputs))
            return agreement.Tolerance("float16" if halves else "float32")
        return agreement.tolerance_for(read_proto(model, weights=False), session.provider_options)
