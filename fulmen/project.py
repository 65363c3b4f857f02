"""The Python door to a project."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.errors import InputError, NotFoundError
from fulmen.jobs.release.registration import SourceFinder
from fulmen.jobs.release.report import ReleaseReport
from fulmen.platform.settings import load_settings
from fulmen.platform.stores import Stores

# Each method imports what only it needs, so that a command starts without loading the others' libraries.
if TYPE_CHECKING:
    import pyarrow as pa

    from fulmen.platform.engine import Engine
    from fulmen.platform.ingest import IngestReport


class Project:
    """A folder with definitions under features/. Opening one reads its settings and creates nothing."""

    def __init__(self, path: str | os.PathLike[str] = ".") -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A project is opened by the path of its folder, not by {path!r}.")
        self.settings = load_settings(Path(path))

    def __repr__(self) -> str:
        return f"Project({str(self.settings.root)!r})"

    @cached_property
    def _stores(self) -> Stores:
        return Stores(self.settings)

    @cached_property
    def _sources(self) -> SourceFinder:
        return SourceFinder(self._stores)

    def ingest(self, source: str, data: object) -> "IngestReport":
        """Stores all of `data` or none: a path, a list of paths, an Arrow table, a DataFrame or a list of dicts.

        The source is registered on first use. The same file twice counts once.
        """
        if not isinstance(source, str):
            raise InputError(f"ingest takes the name of a source first, as text, not a {type(source).__name__}.")
        found = self._sources.find(source)

        from fulmen.platform.ingest import ingest

        stores = self._stores
        register = partial(found.register, stores.registry)
        return ingest(found.source, data, stores.log, stores.online, register, optional=found.undeclared_columns)

    def check(self, *targets: str | os.PathLike[str], force: bool = False) -> ReleaseReport:
        """What `release` would report. Stores nothing."""
        from fulmen.jobs.release.run import release

        return release(self._stores, targets, force=force, dry_run=True)

    def release(self, *targets: str | os.PathLike[str], force: bool = False) -> ReleaseReport:
        """Makes each good feature live, whatever becomes of the others.

        A target is a feature's name, a glob of names, or a file relative to the project; none means everything.
        A definition equal to a replaced version is held unless `force` is given.
        """
        from fulmen.jobs.release.run import release

        return release(self._stores, targets, force=force, dry_run=False)

    def engine(self) -> "Engine":
        """The live features as one plan. It is thread-safe and sees later ingests, but not later releases."""
        return self._stores.engine()

    def backfill(
        self,
        rows: object,
        time: str = "ts",
        features: Sequence[str] | None = None,
        model: str | None = None,
        out: str | os.PathLike[str] | None = None,
        strict: bool = True,
    ) -> "pa.Table":
        """Every row, in its order, and then each live feature as it stood at the row's `time`.

        `rows` is anything that `ingest` takes, and `out` a Parquet file to write. A value that is not ready is an
        error, or null with `strict=False`.
        """
        if model is not None:
            raise NotFoundError(f'There is no model "{model}".')
        program = self._stores.plan().select(features)
        if features is None and not program.names:
            raise NotFoundError("No feature is live, so there is nothing to backfill. Release some first.")
        with self._stores.registry.read() as registry:
            sources = registry.sources()

        from fulmen.jobs.backfill import backfill

        return backfill(
            program,
            sources,
            self._stores.log,
            rows,
            time=time,
            out=out,
            strict=strict,
            udf_timeout=self.settings.udf_timeout,
        )

    def explain(self, name: str | None = None) -> dict[str, Any]:
        """The live plan's size and steps, or one live feature's graph."""
        from fulmen.planner.explain import explain_feature, explain_plan

        plan = self._stores.plan()
        return explain_plan(plan) if name is None else explain_feature(plan, name)
