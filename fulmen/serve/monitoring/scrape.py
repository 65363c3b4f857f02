"""The answer to /metrics: every replica's counts, whichever of them is asked, and the state of the project."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from statistics import fmean

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fulmen.operators.types import SECOND
from fulmen.platform.online.levelling import lag_seconds
from fulmen.platform.registry.records import OPEN_STATES, Change, State
from fulmen.platform.stores import Stores
from fulmen.serve.monitoring.peers import Peers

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
    states = Counter(change.state for change in (*waiting, *ended))
    open_counts = {state.value: states[state] for state in OPEN_STATES}
    outcomes = {state.value: states[state] for state in State if state not in OPEN_STATES}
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
