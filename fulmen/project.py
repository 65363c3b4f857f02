"""`Project`: the Python interface to a project's folder and stores."""

import os
import threading
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fulmen.errors import InputError, suggestion
from fulmen.jobs.release import api as releases
from fulmen.jobs.release.report import LockReport, ReleaseOptions, ReleaseReport
from fulmen.platform.settings import load_settings

# Each method imports what only it needs, so that a command starts without loading the others' libraries.
if TYPE_CHECKING:
    import pyarrow as pa

    from fulmen.jobs.backfill.options import BackfillReport
    from fulmen.jobs.backfill_api import BackfillArguments
    from fulmen.jobs.consume import ConsumeReport, LoadRejectsReport, ResumeReport
    from fulmen.jobs.migrate import MigrateReport
    from fulmen.jobs.release.source_finder import SourceFinder
    from fulmen.jobs.verify import VerifyReport
    from fulmen.platform.authoring.features import Feature
    from fulmen.platform.doctor import DoctorReport
    from fulmen.platform.engine import Engine
    from fulmen.platform.erase import EraseReport
    from fulmen.platform.ingest.formats import ReadArguments
    from fulmen.platform.ingest.pipeline import IngestReport, Progress
    from fulmen.platform.maintenance import CompactReport
    from fulmen.platform.stores import Stores
    from fulmen.platform.undo import DropReport, UndoReport


class Project:
    """A folder with definitions under features/. Opening one reads its settings and creates nothing."""

    def __init__(self, path: str | os.PathLike[str] = ".") -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A project is opened by the path of its folder, not by {path!r}.")
        self.settings = load_settings(Path(path))

    def __repr__(self) -> str:
        return f"Project({str(self.settings.root)!r})"

    def __getstate__(self) -> dict[str, object]:
        # Another process opens the stores for itself.
        return {"settings": self.settings}

    @cached_property
    def _stores(self) -> "Stores":
        from fulmen.platform.stores import Stores

        return Stores(self.settings)

    @cached_property
    def _sources(self) -> "SourceFinder":
        from fulmen.jobs.release.source_finder import SourceFinder

        return SourceFinder(self._stores)

    def ingest(
        self,
        source: str,
        data: object,
        *,
        snapshot: bool = False,
        as_of: datetime | str | None = None,
        replace: bool = False,
        append: bool = False,
        query: str | None = None,
        rejects: str | os.PathLike[str] | None = None,
        idempotency_key: str | None = None,
        progress: "Progress | None" = None,
        **reading: "Unpack[ReadArguments]",
    ) -> "IngestReport":
        """Stores all of `data` or none: a path, a list of paths, an Arrow table, a DataFrame or a list of dicts.

        The source is registered on first use. The same file twice counts once, and so does one `idempotency_key`. A
        bad row stops the call, unless `rejects` names a file to set it aside in. `time_format`, `timezone`,
        `epoch_unit`, `decimal_mark`, `encoding`, `null_values` and `quoting` settle what the input leaves unclear.

        A `snapshot` is the whole of a table, so the keys that it lacks are deleted, from `as_of` or else from now.
        Other events under a path that was loaded may need `replace` (in place of that load) or `append` (the new rows
        only). With `query`, `data` is the URL of a database.
        """
        if not isinstance(source, str):
            raise InputError(f"ingest takes the name of a source first, as text, not a {type(source).__name__}.")
        found = self._sources.find(source)

        from fulmen.platform.ingest.formats import ReadArguments, ReadOptions
        from fulmen.platform.ingest.pipeline import ingest
        from fulmen.platform.ingest.reloads import LoadOptions
        from fulmen.platform.maintenance import compact_if_due

        if unknown := sorted(reading.keys() - ReadArguments.__optional_keys__):
            known = [*ReadArguments.__optional_keys__, "rejects", "idempotency_key", "progress", "query"]
            known += ["snapshot", "as_of", "replace", "append"]
            raise InputError(f'ingest has no argument "{unknown[0]}".{suggestion(unknown[0], known)}')
        options = ReadOptions(**reading)
        loading = LoadOptions.checked(found.source, options, as_of, snapshot=snapshot, replace=replace, append=append)
        stores = self._stores
        stores.require_fit_readers(found.source)
        stores.apply_schema_change([found.source])
        register = partial(found.register, stores)
        report = ingest(
            found.source,
            data,
            stores.log,
            stores.online,
            register,
            optional=found.undeclared_columns,
            options=options,
            rejects=rejects,
            idempotency_key=idempotency_key,
            progress=progress,
            loading=loading,
            query=query,
        )
        compact_if_due(stores, source)
        return report

    def batches(self, source: str) -> list[dict[str, Any]]:
        """A source's batches, oldest first: each one's number as `batch`, `at`, `rows`, `files` and `undone`."""
        if not isinstance(source, str):
            raise InputError(f"batches takes the name of a source, as text, not a {type(source).__name__}.")
        if source not in self._stores.registered_sources():
            # This raises unless it is declared.
            self._sources.find(source)
        return self._stores.log.batches(source) if self._stores.has_rows() else []

    def consume(self, *sources: str, until_idle: bool = False, stop: threading.Event | None = None) -> "ConsumeReport":
        """Feeds these sources, or all that have a stream, from their Kafka topics. Each message counts once.

        It returns once `stop` is set or, with `until_idle`, at the end of every partition. A source is registered on
        first use.
        """
        names = self._streams(*sources)
        for name in names:
            self._sources.find(name).register(self._stores, ())

        from fulmen.jobs.consume import consume

        return consume(self._stores, names, until_idle=until_idle, stop=stop or threading.Event())

    def write_rejects(self, source: str, path: str | os.PathLike[str]) -> int:
        """Writes the messages that the source's stream has set aside to a new file of JSON Lines, and counts them."""
        from fulmen.platform.streams.rejects import write_rejects

        return write_rejects(self._stores.log, self._streams(source)[0], Path(path))

    def load_rejects(self, source: str, path: str | os.PathLike[str], *, discard: bool = False) -> "LoadRejectsReport":
        """Loads the messages of such a file that are good now, each once. `discard` gives up its other ones."""
        (name,) = self._streams(source)
        from fulmen.jobs.consume import load_rejects

        return load_rejects(self._stores, name, Path(path), discard=discard)

    def resume_stream(self, source: str, *, from_end: bool = False) -> "ResumeReport":
        """Moves the partitions that cannot be read on to their oldest message, or to their end."""
        (name,) = self._streams(source)
        from fulmen.jobs.consume import resume

        return resume(self._stores, name, from_end=from_end)

    def _streams(self, *sources: str) -> list[str]:
        from fulmen.platform.streams.status import chosen_streams

        return chosen_streams(self.settings, sources)

    def erase(self, source: str, entities: object = None, /, **values: object) -> "EraseReport":
        """Removes the rows that have all these values from every store, as in `erase("clicks", user_id=7)`.

        For many entities, give a path, a table or a DataFrame with a row for each. It is read as `ingest` would.
        """
        from fulmen.platform.erase import erase

        return erase(self._stores, source, entities, values)

    def undo(self, source: str, batch: int) -> "UndoReport":
        """Takes a batch back, as if it had never been ingested. Its files can then be loaded again."""
        from fulmen.platform.undo import undo

        return undo(self._stores, source, batch)

    def drop(self, source: str) -> "DropReport":
        """Removes a source and all its rows, which frees its name. Refused while anything live reads it."""
        from fulmen.platform.undo import drop

        return drop(self._stores, source)

    def compact(self) -> "CompactReport":
        """Merges the event log's small files, and purges the rows that are past their retention."""
        from fulmen.platform.maintenance import compact

        return compact(self._stores)

    def doctor(self, *, rebuild: bool = False) -> "DoctorReport":
        """Checks the three stores against each other, after building the online one anew if asked to."""
        from fulmen.platform.doctor import doctor

        return doctor(self._stores, rebuild=rebuild)

    def migrate(self) -> "MigrateReport":
        """Copies the embedded stores to the URLs in the settings, and leaves them as they are. It can be run again."""
        from fulmen.jobs.migrate import migrate

        return migrate(self.settings)

    def check(
        self, *targets: str | os.PathLike[str], force: bool = False, accept: bool = False, sync: bool = False
    ) -> ReleaseReport:
        """What `release` would report, after the same validation and model checks. Stores nothing."""
        return releases.check(self.settings, targets, ReleaseOptions(force=force, accept=accept, sync=sync))

    def release(
        self,
        *targets: str | os.PathLike[str],
        priority: int = 0,
        force: bool = False,
        accept: bool = False,
        sync: bool = False,
        wait: bool = True,
    ) -> ReleaseReport:
        """Makes each good feature and model live on every replica, whatever becomes of the others.

        A target is a name, a glob of names, or a file relative to the project; none means everything. `force`
        releases held definitions, and `accept` passes a shift in a feature that a model reads. `sync` also retires
        what no file declares. With `wait=False` it returns once the changes are queued.
        """
        options = ReleaseOptions(priority=priority, force=force, accept=accept, sync=sync)
        return releases.release(self.settings, targets, options, wait=wait)

    def lock(self, *, expand: Sequence[str] = ()) -> LockReport:
        """Writes fulmen.lock, with which these files give the same models in any registry.

        It holds each model's columns and pinned configs. The globs of the models in `expand` are matched anew.
        """
        return releases.lock(self._stores, [expand] if isinstance(expand, str) else expand)

    def rollback(self, name: str | None = None, to: int | None = None, *, release: int | None = None) -> ReleaseReport:
        """Makes a feature's or model's previous version live, or version `to`; or reverts all of a `release`."""
        return releases.rollback(self._stores, name, to, release)

    def retire(self, name: str) -> ReleaseReport:
        """Stops serving a feature or model. A feature that a live model reads is refused."""
        return releases.retire(self._stores, name)

    def features(self) -> list[dict[str, Any]]:
        """The live features and labels, by name: each one's version, type, owner, commit and models."""
        from fulmen.platform.registry.views import list_features

        return list_features(self._stores.registry)

    def models(self) -> list[dict[str, Any]]:
        """The live models, by name: each one's version, commit and columns."""
        from fulmen.platform.registry.views import list_models

        return list_models(self._stores.registry)

    def sources(self) -> list[dict[str, Any]]:
        """The registered sources, by name: each one's rows, freshness and lag, and the features that read it."""
        from fulmen.platform.source_status import describe_sources, features_by_source

        readers = features_by_source(self._stores.registry)
        return [
            asdict(source) | {"features": readers.get(source.name, [])} for source in describe_sources(self._stores)
        ]

    def history(self, name: str) -> dict[str, Any]:
        """A feature's or model's versions with their commits and diffs, and every change to it that was asked for."""
        from fulmen.platform.registry.views import describe_history

        return describe_history(self._stores.registry, name)

    def status(self) -> dict[str, Any]:
        """The live release, the queue in its order, what ended last, each replica's plan, and the streams."""
        from fulmen.platform.registry.views import describe_releases, live_replicas

        registry, streams = self._stores.registry, []
        if self.settings.streams:
            from fulmen.platform.streams.status import describe_streams

            streams = [asdict(stream) for stream in describe_streams(self._stores)]
        replicas = [asdict(replica) for replica in live_replicas(registry)]
        return describe_releases(registry) | {"replicas": replicas, "streams": streams}

    def engine(self, *, follow: bool = False) -> "Engine":
        """The live features as one plan. It is thread-safe and sees later ingests, and with `follow` later releases."""
        from fulmen.platform.background import sync_while_alive
        from fulmen.platform.following import FollowingEngine

        engine = FollowingEngine(self._stores) if follow else self._stores.engine()
        sync_while_alive(engine, self._stores)
        return engine

    def backfill(
        self,
        rows: object,
        time: str = "ts",
        features: "Sequence[str | Feature] | None" = None,
        model: str | None = None,
        out: str | os.PathLike[str] | None = None,
        strict: bool = True,
        *,
        dataset: bool | None = None,
        **more: "Unpack[BackfillArguments]",
    ) -> "pa.Table":
        """Every row, in its order, and then each feature (a model's, some, or all) as it stood at the row's `time`.

        `features` and `labels` have names, globs, and objects that need not be released.
        `rows` is anything that `ingest` takes, or a Ray Dataset, for which one is returned unless `dataset=False`.
        `out` is a Parquet file to write as well. A value that is not ready is an error, or null with `strict=False`.
        `labels` adds labels, `draft` uses the definition files, and `repeat` takes all from an earlier result. What
        does not fit in memory is returned mapped from temporary files.
        """
        from fulmen.jobs.backfill_api import BackfillRequest, backfill_to_table

        return backfill_to_table(
            self._stores, BackfillRequest(rows, time, features, model, out, strict, more), dataset=dataset
        )

    def write_backfill(
        self,
        rows: object,
        out: str | os.PathLike[str],
        time: str = "ts",
        features: "Sequence[str | Feature] | None" = None,
        model: str | None = None,
        strict: bool = True,
        *,
        submit: bool = False,
        wait: bool = True,
        **more: "Unpack[BackfillArguments]",
    ) -> "BackfillReport":
        """`backfill` to a file alone, with a report in place of the table. `submit` runs it as a Ray job."""
        from fulmen.jobs.backfill_api import BackfillRequest, backfill_to_file

        return backfill_to_file(
            self._stores, BackfillRequest(rows, time, features, model, out, strict, more), submit=submit, wait=wait
        )

    def verify(
        self,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        features: Sequence[str] | None = None,
        *,
        baseline_since: datetime | str | None = None,
        baseline_until: datetime | str | None = None,
    ) -> "VerifyReport":
        """Replays logged requests through backfill, and measures their drift against a baseline period, if given.

        A time may also be a length before now, such as "7d".
        """
        from fulmen.jobs.verify import Period, verify

        has_baseline = baseline_since is not None or baseline_until is not None
        baseline = Period.read(baseline_since, baseline_until) if has_baseline else None
        return verify(
            self._stores, Period.read(since, until), baseline, [features] if isinstance(features, str) else features
        )

    def explain(self, name: str | None = None) -> dict[str, Any]:
        """The live plan's size and steps, or one live feature's graph."""
        from fulmen.planner.explain import explain_feature, explain_plan
        from fulmen.platform.registry.views import checked_name

        plan = self._stores.plan()
        return explain_plan(plan) if name is None else explain_feature(plan, checked_name(name))
