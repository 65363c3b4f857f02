"""What one replica counts. No label takes its values from features or from callers, so the series stay few."""

import threading
from collections.abc import Mapping

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from fulmen.platform.fleet import ReplicaState

ROUTES = FEATURES, ROWS, OTHER = "features", "rows", "other"

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, np.inf)
_REQUESTS_BETWEEN_SORTINGS = 1024


class Timings:
    """A histogram whose `observe` only appends to a list: Prometheus' own costs a request several calls and locks."""

    def __init__(self) -> None:
        self._fresh: list[float] = []
        self.observe = self._fresh.append
        self._counts, self._sum = np.zeros(len(_SECONDS), np.int64), 0.0
        self._lock = threading.Lock()

    def sorted_out(self) -> tuple[list[int], float]:
        """How many took no longer than each bound, and their sum."""
        with self._lock:
            seconds = np.array(self._fresh[:])
            del self._fresh[: len(seconds)]
            self._counts += np.bincount(np.searchsorted(_SECONDS, seconds), minlength=len(_SECONDS))
            self._sum += float(seconds.sum())
            return self._counts.cumsum().tolist(), self._sum


class Metrics:
    def __init__(self) -> None:
        self._stages = {stage: Timings() for stage in ("parse", "wait", "compute", "encode")}
        self.parse, self.wait, self.compute, self.encode = self._stages.values()
        self._routes = {route: Timings() for route in ROUTES}
        self._requests: dict[tuple[str, int], int] = {}
        self._total = 0
        # Its own, since Ray fills the process's default one.
        self._registry = own = CollectorRegistry()
        ProcessCollector(namespace="fulmen", registry=own)
        self._unready_answers = Counter("fulmen_not_ready_answers", "Answers with a feature not ready.", registry=own)
        self._unready_features = Counter("fulmen_not_ready_features", "Features answered as not ready.", registry=own)
        self.rows = Counter("fulmen_ingested_rows", "Rows stored over HTTP.", ["source"], registry=own)
        self.pending = Gauge("fulmen_pending_requests", "Requests that the replica holds.", registry=own)
        self.skipped = Gauge("fulmen_plan_skipped", "Live features and models that the plan left out.", registry=own)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        """Called on the event loop alone."""
        self._requests[route, status] = self._requests.get((route, status), 0) + 1
        if status < 300:
            self._routes[route].observe(seconds)
        self._total += 1
        if not self._total % _REQUESTS_BETWEEN_SORTINGS:
            for timings in (*self._stages.values(), *self._routes.values()):
                timings.sorted_out()

    def note_not_ready(self, features: int) -> None:
        self._unready_answers.inc()
        self._unready_features.inc(features)

    def families(self, state: ReplicaState) -> list[Metric]:
        """As they stand, in a form that pickles, with the replica's name as a label."""
        requests = CounterMetricFamily("fulmen_requests", "Requests answered.", labels=["route", "status"])
        for (route, status), count in sorted(self._requests.copy().items()):
            requests.add_metric([route, str(status)], count)
        plan = GaugeMetricFamily("fulmen_plan_info", "The plan that the replica serves.", labels=["plan"])
        plan.add_metric([state.plan], 1)
        families = [
            requests,
            _histogram(
                "fulmen_request_seconds", "The time in the replica, of answers with 2xx.", "route", self._routes
            ),
            _histogram("fulmen_stage_seconds", "The time of each stage of /v1/features.", "stage", self._stages),
            plan,
            GaugeMetricFamily("fulmen_replica_release", "The release that the replica serves.", state.release),
            *self._registry.collect(),
        ]
        for family in families:
            family.samples = [
                sample._replace(labels=sample.labels | {"replica": state.name})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families


def _histogram(name: str, documentation: str, label: str, series: Mapping[str, Timings]) -> Metric:
    family = HistogramMetricFamily(name, documentation, labels=[label])
    for value, timings in series.items():
        counts, total = timings.sorted_out()
        family.add_metric([value], list(zip(map(floatToGoString, _SECONDS), counts, strict=True)), total)
    return family
