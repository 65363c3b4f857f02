"""A project's stores, opened from its settings alone: a replica has no definition files."""

import logging
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from fulmen.errors import InputError, StorageError, listed
from fulmen.platform.registry.registry import Registry
from fulmen.platform.settings import SETTINGS_FILE, Settings, require_extra

if TYPE_CHECKING:
    from fulmen.planner.plan import Plan
    from fulmen.platform.engine import Engine
    from fulmen.platform.eventlog.log import EventLog
    from fulmen.platform.online.redis import RedisStore
    from fulmen.platform.online.staleness import StalenessGuard
    from fulmen.platform.online.store import OnlineStore
    from fulmen.platform.source import Source
    from fulmen.platform.udf import UdfRunner

_logger = logging.getLogger("fulmen.plan")
_storage_logger = logging.getLogger("fulmen.storage")


class Stores:
    """Each store is imported and opened on first use, so that a command pays only for those that it touches."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.registry = Registry(
            settings.registry_url or settings.data_dir / "registry.sqlite", settings.registry_timeout
        )
        #: Shared by all engines. None until there is one.
        self._guard: StalenessGuard | None = None
        root = settings.root
        if not (self.registry.exists() or (root / "features").is_dir() or (root / SETTINGS_FILE).is_file()):
            raise InputError(
                f"{root} is not a Fulmen project: it has no features folder and no {SETTINGS_FILE}. "
                "Name one with --project, or create one with `fulmen init DIR`."
            )
        is_shared = settings.registry_url is not None or settings.log_url is not None
        if is_shared and any((settings.data_dir / name).exists() for name in ("registry.sqlite", "log")):
            from fulmen.platform.embedded import require_migrated

            require_migrated(settings)

    @cached_property
    def log(self) -> "EventLog":
        from fulmen.platform.eventlog.log import EventLog

        settings = self.settings
        return EventLog(settings.data_dir / "log", settings.log_url, settings.registry_url, settings.registry_timeout)

    @cached_property
    def online(self) -> "OnlineStore":
        if self._redis is not None:
            return self._redis
        from fulmen.platform.online.lmdb import LmdbStore

        settings = self.settings
        return LmdbStore(
            settings.data_dir / "online",
            cache_bytes=settings.cache_megabytes << 20,
            sync_bytes=settings.sync_megabytes << 20,
        )

    @cached_property
    def _redis(self) -> "RedisStore | None":
        if self.settings.online_url is None:
            return None
        for module in ("redis", "hiredis"):
            require_extra(module, "redis", "online_url")
        from fulmen.platform.online.redis import RedisStore

        return RedisStore(self.settings.online_url, self.settings)

    @cached_property
    def udfs(self) -> "UdfRunner":
        """Shared by all engines, so that a release starts no workers anew and switches no UDF back on."""
        from fulmen.platform.udf import UdfRunner

        return UdfRunner(self.settings.udf_timeout, self.settings.udf_workers)

    def registered_sources(self) -> dict[str, "Source"]:
        with self.registry.read() as registry:
            return registry.sources()

    def apply_schema_change(self, sources: Iterable["Source"]) -> None:
        """Rewrites the stored rows of the sources whose time, id or `available_at` has changed. Cheap if none has."""
        from fulmen.platform.eventlog.compaction import lags_behind, rewrite_for_schema

        for source in sources:
            if lags_behind(self.log.contents(source.name), source):
                rewrite_for_schema(self.log, source.name, self.registered_sources)

    def require_fit_readers(self, source: "Source") -> None:
        """Keeps the first rows out while a live feature reads a column's former type, which could not read them."""
        if not source.retyped or ((contents := self.log.contents(source.name)) and contents.rows):
            return
        from fulmen.platform.registry.served import mistyped_readers

        with self.registry.read() as registry:
            for column in source.retyped:
                if readers := mistyped_readers(registry, source, column):
                    raise StorageError(
                        f'{source.name} takes no rows yet: "{column}" is now {source.input_columns[column]}, and its '
                        f"former type is still read by {listed(readers)}. Replace or retire that, or put the type back."
                    )

    def catch_up(self, names: Collection[str]) -> None:
        """Syncs the online store for those of the sources that are registered."""
        self.online.catch_up(self.log, [source for name, source in self.registered_sources().items() if name in names])

    def has_rows(self) -> bool:
        """Creates no file."""
        has_manifest = self.settings.registry_url is not None or (self.settings.data_dir / "log").exists()
        return has_manifest and self.log.position() > 0

    def is_purged(self, source: str) -> bool:
        """Whether some of its rows have been purged, or are about to be."""
        contents = self.log.contents(source) if self.has_rows() else None
        return contents is not None and contents.purged_before is not None

    def plan(self) -> "Plan":
        """All live features and models, merged."""
        return self.load_plan(None, None, ())[0]

    def engine(self, release: int | None = None, previous: "Engine | None" = None) -> "Engine":
        """The plan of the committed release, or of a proposed one, over an online store that has caught up if it can.

        Only what differs from `previous` is loaded. The `models` setting keeps the plan to those models. Its kernels
        are not yet warm.
        """
        from fulmen.platform.engine import Engine
        from fulmen.platform.online.staleness import StalenessGuard

        plan, release = self.load_plan(release, previous.plan if previous else None, self.settings.models)
        # Sources only grow, so those read after the plan hold all that it needs.
        sources = self.registered_sources()
        self.apply_schema_change(sources.values())
        self._try_catch_up(sources.values())
        settings = self.settings
        guard = self._guard or StalenessGuard(self.online, self.log, settings.max_staleness, settings.online_timeout)
        guard.refresh()
        self._guard = guard
        return Engine(plan, guard, self.udfs, release)

    def refresh_staleness(self) -> None:
        """Tells the engines which batches the online store has to have by now, so that no request has to ask."""
        if self._guard is not None:
            self._guard.refresh()

    def _try_catch_up(self, sources: Iterable["Source"]) -> None:
        """An engine starts while Redis is down or the store is full. Its features become ready when that is over."""
        causes: dict[str, None] = {}
        for source in sources:
            try:
                if self._redis is None:
                    self.online.catch_up(self.log, [source])
                else:
                    self._redis.try_catch_up(self.log, source)
            except StorageError as error:
                if self._redis is None:
                    # This raises for an embedded store that cannot even be read, which will not mend itself.
                    self.online.state(source.name)
                causes[str(error)] = None
        for cause in causes:
            _storage_logger.warning("Features that read the online store may not be ready. %s", cause)

    def load_plan(self, release: int | None, previous: "Plan | None", only: tuple[str, ...]) -> tuple["Plan", int]:
        from fulmen.platform.plans import load_plan

        plan, release = load_plan(self.registry, release, previous, only)
        if plan.skipped:
            name, cause = next(iter(plan.skipped.items()))
            others = f" (and {len(plan.skipped) - 1} more: see `fulmen explain`)" if len(plan.skipped) > 1 else ""
            _logger.warning("%s is left out of the plan%s: %s", name, others, cause)
        return plan, release
