"""`Project.backfill` and `Project.write_backfill`: from their arguments to a run."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from fulmen.errors import InputError, suggestion
from fulmen.jobs.backfill.cluster.datasets import dataset_of, is_dataset, require_ray, stream_of
from fulmen.jobs.backfill.options import BackfillReport, Options, Selection
from fulmen.jobs.backfill.progress import Watcher
from fulmen.jobs.backfill.run import backfill, write_backfill
from fulmen.jobs.backfill.selection import select
from fulmen.platform.ingest import ReadArguments, ReadOptions
from fulmen.platform.stores import Stores


class BackfillArguments(ReadArguments, total=False):
    labels: Sequence[str] | None
    draft: bool
    repeat: str | os.PathLike[str] | None
    overwrite: bool
    position: int | None
    ray: bool | None
    progress: Watcher | None
    rejects: str | os.PathLike[str] | None


class Asked(NamedTuple):
    rows: object
    time: str
    features: Sequence[str] | None
    model: str | None
    out: str | os.PathLike[str] | None
    strict: bool
    more: BackfillArguments


def for_result(stores: Stores, asked: Asked, *, dataset: bool | None) -> Any:
    """An Arrow table or, if `dataset`, a Ray Dataset. None: as the rows came."""
    if dataset:
        require_ray()
    table = backfill(stores.settings, stores.log, *_understood(stores, asked))
    return dataset_of(table) if dataset or (dataset is None and is_dataset(asked.rows)) else table


def for_report(stores: Stores, asked: Asked, *, submit: bool, wait: bool) -> BackfillReport:
    if asked.out is None:
        raise InputError("out= is the path of a Parquet file. It cannot be None.")
    if submit:
        from fulmen.jobs.backfill.cluster.submission import submit_backfill

        return submit_backfill(stores.settings, stores.log, *_understood(stores, asked), wait=wait)
    if not wait:
        raise InputError("Only a backfill that is submitted goes on by itself: add --submit (submit=True).")
    return write_backfill(stores.settings, stores.log, *_understood(stores, asked))


def _understood(stores: Stores, asked: Asked) -> tuple[Selection, object, Options]:
    more: dict[str, Any] = dict(asked.more)
    if unknown := sorted(more.keys() - BackfillArguments.__optional_keys__):
        hint = suggestion(unknown[0], [*BackfillArguments.__optional_keys__, *Asked._fields[:-1]])
        raise InputError(f'A backfill has no argument "{unknown[0]}".{hint}')

    def taken(*names: str) -> dict[str, Any]:
        return {name: more.pop(name) for name in names if name in more}

    reading = ReadOptions(**taken(*ReadArguments.__optional_keys__))
    selection = select(stores, asked.features, asked.model, **taken("labels", "draft", "repeat"))
    rows = stream_of(asked.rows) if is_dataset(asked.rows) else asked.rows
    return selection, rows, Options(asked.time, asked.out, asked.strict, reading=reading, **more)
