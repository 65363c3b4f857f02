"""A server's metrics.

Each replica counts its requests in `Metrics`. `Scraper` answers /metrics with those of all replicas, and with the state
of the release queue, the sources and the streams. No label takes its values from features or callers, so the series
stay few.
"""

import asyncio
import collections
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from statistics import fmean
from typing import Any, Generic, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fulmen.operators.types import SECOND
from fulmen.platform.online.sync import lag_seconds
from fulmen.platform.registry.records import OPEN_STATES, Change, ChangeState
from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.stores import Stores
from fulmen.platform.streams.status import describe_streams

#: The values of the `route` label.
ROUTES = FEATURES, BATCH, PREDICT, ROWS, OTHER = "features", "batch", "predict", "rows", "other"

_STAGES = ("parse", "wait", "compute", "score", "encode")
_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
# Prometheus waits ten seconds for a scrape by default.
_PART_TIMEOUT_SECONDS = 4
_PEER_TIMEOUT_SECONDS = 3
_RECENT_CHANGES = 100
#: Each has its kind, its name, the field of a `StreamStatus` that it shows, and its help.
_STREAM_METRICS: tuple[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str], ...] = (
    (GaugeMetricFamily, "lag_messages", "lag", "Messages in Kafka that are not yet read."),
    (GaugeMetricFamily, "messages_per_second", "rate", "How fast they were read in the last few seconds."),
    (CounterMetricFamily, "messages", "messages", "Messages read."),
    (CounterMetricFamily, "rejected_messages", "rejected", "Messages that were bad."),
    (GaugeMetricFamily, "set_aside_messages", "set_aside", "Bad messages that wait to be mended."),
    (GaugeMetricFamily, "consumers", "consumers", "Consumers that are running."),
    (GaugeMetricFamily, "error", "error", "Whether an error holds up the stream."),
)

_Value = TypeVar("_Value")

_logger = logging.getLogger("fulmen.metrics")


class Metrics:
    """What one replica counts."""

    def __init__(self) -> None:
        # Ray fills the process's default registry with metrics of its own.
        self._registry = registry = CollectorRegistry()
        ProcessCollector(namespace="fulmen", registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, registry=registry, buckets=_BUCKETS)
        # Looking up a counter by its labels costs more than counting, so the result is cached.
        self._requests = cache(counter("fulmen_requests", "Requests answered.", ["route", "status"]).labels)
        latency = histogram("fulmen_request_seconds", "The time in the replica, of answers with 2xx.", ["route"])
        self._latencies = {route: latency.labels(route) for route in ROUTES}
        stages = histogram("fulmen_stage_seconds", "The time of each stage of a query.", ["stage"])
        self.parse, self.wait, self.compute, self.score, self.encode = map(stages.labels, _STAGES)
        self._not_ready_answers = counter("fulmen_not_ready_answers", "Answers with a feature not ready.")
        self._not_ready_features = counter("fulmen_not_ready_features", "Features answered as not ready.")
        self.batched = counter("fulmen_batched_requests", "Requests answered within calls of /v1/features/batch.")
        self.rows = counter("fulmen_ingested_rows", "Rows stored over HTTP.", ["source"])
        self.pending = gauge("fulmen_pending_requests", "Requests that the replica holds.")
        self.skipped = gauge("fulmen_plan_skipped", "Live features and models that the plan left out.")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        if status < 300:
            self._latencies[route].observe(seconds)

    def count_not_ready(self, features: int) -> None:
        self._not_ready_answers.inc()
        self._not_ready_features.inc(features)

    def families(self, state: ReplicaState) -> list[Metric]:
        """The present values, labelled with the replica's name, in a form that can be pickled."""
        families = [
            _gauge("fulmen_plan_info", "The plan that the replica serves.", "plan", {state.plan: 1}),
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


class Peers:
    """Reaches all replicas of a Ray Serve deployment from inside one of them."""

    def __init__(self, deployment: str, application: str) -> None:
        self._names = deployment, application
        self._handle: Any = None

    def metrics(self) -> list[list[Metric] | None]:
        """Each replica's metrics, this one's included: None for one that fails or is late. It blocks."""
        from ray import serve

        if self._handle is None:
            self._handle = serve.get_deployment_handle(*self._names)
        answers = self._handle.broadcast("metrics").results(timeout_s=_PEER_TIMEOUT_SECONDS, return_exceptions=True)
        return [answer if isinstance(answer, list) else None for answer in answers]


def peers_of_this_process() -> Peers | None:
    """None outside a Serve replica."""
    if "ray.serve" not in sys.modules:
        return None
    from ray import serve
    from ray.serve.exceptions import RayServeException

    try:
        context = serve.get_replica_context()
    except RayServeException:
        return None
    return Peers(context.deployment, context.app_name)


class SharedRead(Generic[_Value]):
    """Runs a blocking read in a thread. Callers that overlap share one read, so a read that hangs holds one thread."""

    def __init__(self, read: Callable[[], _Value]) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "fulmen-shared-read")
        self._latest: Future[_Value] | None = None

    async def get(self, timeout: float, *, reuse: bool = False) -> _Value | None:
        """None if the read takes longer than `timeout`. With `reuse`, a read that has already ended will do."""
        if self._latest is None or (self._latest.done() and not reuse):
            self._latest = self._thread.submit(self._read)
        done, _ = await asyncio.wait([asyncio.wrap_future(self._latest)], timeout=timeout)
        return done.pop().result() if done else None


class Scraper:
    """Answers /metrics. Each part is read separately, so that a store that is down loses only its own series."""

    def __init__(self, stores: Stores, local: Callable[[], list[Metric]], peers: Peers | None) -> None:
        self._local = local
        readers = {
            "queue": partial(_queue, stores),
            "sources": partial(_sources, stores),
            "online": partial(_online, stores),
        }
        if stores.settings.streams:
            readers["streams"] = partial(_streams, stores)
        if peers is not None:
            readers["replicas"] = partial(_replicas, peers)
        self._parts = {part: SharedRead(partial(_read_or_log, part, read)) for part, read in readers.items()}

    async def scrape(self) -> bytes:
        results = await asyncio.gather(*(read.get(_PART_TIMEOUT_SECONDS) for read in self._parts.values()))
        found = {part: families or [] for part, families in zip(self._parts, results, strict=True)}
        return await asyncio.to_thread(self._text, found)

    def _text(self, found: dict[str, list[Metric]]) -> bytes:
        is_read = {part: bool(families) for part, families in found.items()}
        health = _gauge("fulmen_scrape_up", "Whether this part of the metrics could be read.", "part", is_read)
        local = [] if found.get("replicas") else self._local()
        return generate_latest(_Merged([*local, *(family for part in found.values() for family in part), health]))


class _Merged(Collector):
    """Prometheus wants each name once, with the samples of all replicas under it."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families: dict[str, Metric] = {}
        for family in families:
            merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _read_or_log(part: str, read: Callable[[], list[Metric]]) -> list[Metric]:
    try:
        return read()
    except Exception as error:
        _logger.warning("The metrics of the %s are left out: %s", part, error)
        return []


def _replicas(peers: Peers) -> list[Metric]:
    answers = peers.metrics()
    if not any(answers):
        return []
    silent = GaugeMetricFamily("fulmen_silent_replicas", "Replicas missing from this scrape.", answers.count(None))
    return [*(family for answer in answers for family in answer or ()), silent]


def _queue(stores: Stores) -> list[Metric]:
    with stores.registry.read() as registry:
        release, waiting = registry.live_release(), registry.queue.open_changes()
        ended = registry.queue.last_finished(_RECENT_CHANGES)
        submissions = registry.queue.submissions(change.submission for change in (*waiting, *ended))
    queued_at = {number: submission.created_at for number, submission in submissions.items()}
    oldest = max((time.time() - queued_at[change.submission] for change in waiting), default=0)
    states = collections.Counter(change.state for change in (*waiting, *ended))
    open_counts = {state.value: states[state] for state in OPEN_STATES}
    outcomes = {state.value: states[state] for state in ChangeState if state not in OPEN_STATES}
    means = _mean_stages([change for change in ended if change.release is not None], queued_at)
    return [
        GaugeMetricFamily("fulmen_live_release", "The committed release.", release),
        _gauge("fulmen_queue_changes", "Changes in the queue.", "state", open_counts),
        _gauge("fulmen_queue_recent_changes", "How the latest changes ended.", "state", outcomes),
        GaugeMetricFamily("fulmen_queue_oldest_seconds", "How long the oldest change has been queued.", oldest),
        _gauge("fulmen_queue_stage_seconds", "The mean time of each stage, over the latest changes.", "stage", means),
    ]


def _mean_stages(shipped: Iterable[Change], queued_at: Mapping[int, float]) -> dict[str, float]:
    seconds = defaultdict(list)
    for change in shipped:
        stages = {
            "waiting": (queued_at[change.submission], change.started_at),
            "checking": (change.started_at, change.ready_at),
            "rolling out": (change.ready_at, change.finished_at),
            "total": (queued_at[change.submission], change.finished_at),
        }
        for stage, (start, end) in stages.items():
            if start and end:
                seconds[stage].append(end - start)
    return {stage: fmean(spans) for stage, spans in seconds.items()}


def _sources(stores: Stores) -> list[Metric]:
    with stores.registry.read() as registry:
        sources = registry.sources()
    now, ages = time.time(), {}
    for name, source in sources.items():
        contents = stores.log.contents(name) if source.time is not None else None
        if contents is not None and contents.newest is not None:
            ages[name] = now - contents.newest / SECOND
    return [_gauge("fulmen_source_age_seconds", "How old the source's newest row is, by its time.", "source", ages)]


def _online(stores: Stores) -> list[Metric]:
    lags = {name: lag_seconds(stores.online, stores.log, name) for name in stores.log.all_contents()}
    return [_gauge("fulmen_source_lag_seconds", "How long stored rows have waited to be served.", "source", lags)]


def _streams(stores: Stores) -> list[Metric]:
    streams = describe_streams(stores)
    families: list[Metric] = []
    for kind, name, field, documentation in _STREAM_METRICS:
        family = kind(f"fulmen_stream_{name}", documentation, labels=["source"])
        for stream in streams:
            value = stream.error is not None if field == "error" else getattr(stream, field)
            if value is not None:
                family.add_metric([stream.source], value)
        families.append(family)
    return families


def _gauge(name: str, documentation: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
