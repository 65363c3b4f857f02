"""A server's logs and metrics."""

import asyncio
import collections
import json
import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from logging.handlers import RotatingFileHandler
from statistics import fmean
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fulmen.masking import masked
from fulmen.operators.types import SECOND, epoch_text
from fulmen.platform.online.sync import lag_seconds
from fulmen.platform.registry.records import OPEN_STATES, Change, ChangeState
from fulmen.platform.replicas import ReplicaState
from fulmen.platform.runtime.executor import CallOutcome
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

# A server's log: one record to a line, as text or as JSON, with secrets masked.

_HANDLER = "fulmen.serve"
_BYTES_IN_A_FILE = 50 << 20
_OLD_FILES = 3
_LINE_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r"})


class LogFormatter(logging.Formatter):
    """Adds what a record was given as `extra={"fields": {...}}`."""

    def __init__(self, replica: str, *, as_json: bool) -> None:
        super().__init__()
        self._replica, self._as_json = replica, as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": epoch_text(record.created, "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "replica": self._replica,
            "message": masked(record.getMessage()),
        }
        given = getattr(record, "fields", {})
        fields = {name: masked(value) if isinstance(value, str) else value for name, value in given.items()}
        trace = masked(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            return json.dumps(head | fields | ({"exception": trace} if trace else {}), default=str)
        # Escaped, so that a caller's text cannot pass for a line of its own.
        words = [str(part).translate(_LINE_BREAKS) for part in head.values()]
        line = " ".join([*words, *(f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())])
        return f"{line}\n{trace}" if trace else line


def start_logging(settings: Settings, replica: str, *, to_file: bool) -> None:
    """Sends this process's "fulmen" loggers to stderr and, with `to_file`, to `data_dir` if this node has it."""
    logger = logging.getLogger("fulmen")
    for handler in [handler for handler in logger.handlers if handler.name == _HANDLER]:
        logger.removeHandler(handler)
        handler.close()
    # Ray Serve replaces sys.stderr with a logger of its own, which would drop or rewrite these lines.
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.__stderr__)]
    failure = None
    if to_file and settings.data_dir.is_dir():
        path = settings.data_dir / "logs" / f"fulmen-{replica}.log"
        try:
            path.parent.mkdir(exist_ok=True)
            handlers.append(RotatingFileHandler(path, "a", _BYTES_IN_A_FILE, _OLD_FILES, "utf-8"))
        except OSError as error:
            failure = error
    for handler in handlers:
        handler.name = _HANDLER
        handler.setFormatter(LogFormatter(replica, as_json=settings.json_logs))
        logger.addHandler(handler)
    logging.getLogger("fulmen.http").setLevel(logging.INFO)
    if failure is not None:
        logger.warning("The log goes to stderr alone: %s", failure)


# What one replica counts. No label takes its values from features or from callers, so the series stay few.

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


# Reaching the other replicas of a Ray Serve deployment from inside one. Without Ray there are none.


class Peers:
    def __init__(self, deployment: str, application: str) -> None:
        self._names = deployment, application
        self._handle: Any = None

    def call(self, method: str, seconds: float) -> list[Any]:
        """What a method of `Replica` returns on each, this one included: None where it fails or is late. It blocks."""
        from ray import serve

        if self._handle is None:
            self._handle = serve.get_deployment_handle(*self._names)
        answers = self._handle.broadcast("control", None, method, ()).results(timeout_s=seconds, return_exceptions=True)
        outcomes = (next(iter(answer.values())) if isinstance(answer, dict) else CallOutcome() for answer in answers)
        return [outcome.value for outcome in outcomes]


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


# The answer to /metrics: every replica's counts, whichever of them is asked, and the state of the project.

# Prometheus waits ten by default.
_SECONDS_FOR_A_PART = 4
_SECONDS_FOR_PEERS = 3
_RECENT_CHANGES = 100

_logger = logging.getLogger("fulmen.metrics")


class Scraper:
    """Each part is read by itself, so that a store that is down costs only its own series."""

    def __init__(self, stores: Stores, own: Callable[[], list[Metric]], peers: Peers | None) -> None:
        self._own = own
        self._readers = {
            "queue": partial(_queue, stores),
            "sources": partial(_sources, stores),
            "online": partial(_online, stores),
        }
        if peers is not None:
            self._readers["replicas"] = partial(_replicas, peers)
        self._threads = ThreadPoolExecutor(len(self._readers), "fulmen-metrics")
        self._reading: dict[str, Future[list[Metric]]] = {}

    async def scrape(self) -> bytes:
        for part, read in self._readers.items():
            # Scrapes that overlap share a reading, so one that hangs holds one thread.
            if part not in self._reading or self._reading[part].done():
                self._reading[part] = self._threads.submit(_logging_failure, part, read)
        waits = {part: asyncio.wrap_future(future) for part, future in self._reading.items()}
        await asyncio.wait(waits.values(), timeout=_SECONDS_FOR_A_PART)
        found = {part: wait.result() if wait.done() else [] for part, wait in waits.items()}
        return await asyncio.to_thread(self._text, found)

    def _text(self, found: dict[str, list[Metric]]) -> bytes:
        is_read = {part: bool(families) for part, families in found.items()}
        health = _gauge("fulmen_scrape_up", "Whether this part of the metrics could be read.", "part", is_read)
        own = [] if found.get("replicas") else self._own()
        return generate_latest(_Merged([*own, *(family for part in found.values() for family in part), health]))


class _Merged(Collector):
    """Prometheus wants each name once, with the samples of all replicas under it."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families: dict[str, Metric] = {}
        for family in families:
            merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _logging_failure(part: str, read: Callable[[], list[Metric]]) -> list[Metric]:
    try:
        return read()
    except Exception as error:
        _logger.warning("The metrics of the %s are left out: %s", part, error)
        return []


def _replicas(peers: Peers) -> list[Metric]:
    answers = peers.call("metrics", _SECONDS_FOR_PEERS)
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


def _gauge(name: str, documentation: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
