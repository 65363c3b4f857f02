"""Reads decoded messages as one batch of a source, and says which of them are bad.

What a message means, and whether it is good, never depends on the others in its batch:

1. A message's fields are checked against the source. That is done once for each list of field names.
2. A message that lacks its time gets Kafka's.
3. The ingest pipeline gives all rows their types at once, reading each value alone as it does for a request.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, groupby, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.errors import InputError, listed
from fulmen.planner.layout import TOMBSTONE
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.ingest.nested import has_field, value_at, with_nested
from fulmen.platform.ingest.pipeline import IngestBatch
from fulmen.platform.ingest.rejects import Reject
from fulmen.platform.ingest.rows import ColumnSelection, Input, from_records, lacks_columns
from fulmen.platform.ingest.times import ParseError
from fulmen.platform.ingest.values import convert, show
from fulmen.platform.source import Source
from fulmen.platform.streams.debezium import ChangeReader
from fulmen.platform.streams.decoding import Undecodable

_NAME = "it"
_FIELD_LISTS_KEPT = 1024
#: Debezium's transform that flattens its events marks a delete with this field, which no source can declare.
_FLATTENED_DELETE = "__deleted"

_logger = logging.getLogger("fulmen.streams")


class ReadMessages(NamedTuple):
    batch: IngestBatch
    #: By its place among the messages, why each bad one is.
    causes: dict[int, str]


class _FieldCheck(NamedTuple):
    """What follows from the names of a message's fields."""

    fault: str | None = None
    #: A fault unless the message is a delete, which needs no key.
    lacks_key: str | None = None
    #: The columns that take Kafka's timestamp.
    lacking_times: tuple[str, ...] = ()
    #: The title of the column that marks deletes.
    marker: str | None = None


class MessageReader:
    def __init__(self, source: Source, *, is_debezium: bool) -> None:
        self.source, self._is_debezium = source, is_debezium
        self._wanted, self._changes = ColumnSelection(source.input_columns), ChangeReader(source)
        self._check = lru_cache(_FIELD_LISTS_KEPT)(self._check_fields)
        self._has_warned = False
        self._nested = [name for name in source.input_columns if "." in name]

    def read(self, documents: Sequence[Any], timestamp: Callable[[int], int | None]) -> ReadMessages:
        """`timestamp` gives Kafka's time of the message at a place, in milliseconds."""
        causes: dict[int, str] = {}
        tombstones: set[int] = set()
        places: Sequence[int] = range(len(documents))
        if self._is_debezium or not self._are_plain(documents):
            rows = self._rows(documents, timestamp, causes, tombstones)
            documents, places = list(rows.values()), list(rows)
        batch = IngestBatch(self.source, optional=self.source.input_columns)
        for run in self._runs(documents):
            self._add(batch, documents[run], places[run], causes)
        if tombstones - causes.keys():
            table = pa.concat_tables(part.rows for part in batch.parts)
            marks = pa.array([place in tombstones or None for place in places if place not in causes], pa.bool_())
            batch.parts = [BatchPart(table.append_column(TOMBSTONE, marks))]
        if batch.ignored and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "Messages for %s have fields that no release declares, which are not stored: %.500r",
                self.source.name,
                listed(batch.ignored),
            )
        return ReadMessages(batch, causes)

    def _are_plain(self, documents: Sequence[Any]) -> bool:
        """Whether each is a row as it stands, so that no Python has to run for each."""
        if set(map(type, documents)) != {dict}:
            return False
        titles_of: Callable[[Any], tuple[str, ...]] = self._titles if self._nested else tuple
        layouts = set(map(titles_of, documents))
        if any(_FLATTENED_DELETE in titles or any(self._check(titles)[:3]) for titles in layouts):
            return False
        return self._changes.are_whole(documents, set().union(*layouts))

    def _runs(self, rows: Sequence[dict[str, Any]]) -> list[slice]:
        """Stretches of rows that give the same nested columns flat, which changes how their parents are read."""
        if not self._nested:
            return [slice(None)]
        flat = ([title for title in row if "." in title] for row in rows)
        ends = accumulate((len(list(run)) for _, run in groupby(flat)), initial=0)
        return list(starmap(slice, pairwise(ends)))

    def _titles(self, row: dict[str, Any]) -> tuple[str, ...]:
        """Those of its fields, and the paths of the nested columns that it has."""
        return (*row, *(name for name in self._nested if name not in row and has_field(row, name)))

    def _rows(
        self,
        documents: Sequence[Any],
        timestamp: Callable[[int], int | None],
        causes: dict[int, str],
        tombstones: set[int],
    ) -> dict[int, dict[str, Any]]:
        rows, untimed = {}, []
        for place, document in enumerate(documents):
            try:
                if (row := self._row(document)) is None:
                    continue
                check = self._check(self._titles(row))
                if check.fault or (check.lacks_key and not self._is_delete(row, check)):
                    raise ValueError(check.fault or check.lacks_key)
            except ValueError as error:
                causes[place] = str(error)
                continue
            rows[place] = row
            if row is not document and TOMBSTONE in row:
                tombstones.add(place)
                del row[TOMBSTONE]
            if check.lacking_times and (milliseconds := timestamp(place)) is not None:
                untimed.append((place, check.lacking_times, milliseconds))
        moments = np.datetime_as_string(np.array([entry[2] for entry in untimed], "datetime64[ms]"), timezone="UTC")
        for (place, columns, _), moment in zip(untimed, moments.tolist(), strict=True):
            rows[place] = rows[place] | dict.fromkeys(columns, moment)
        return rows

    def _row(self, document: Any) -> dict[str, Any] | None:
        if isinstance(document, Undecodable):
            raise ValueError(document.cause)
        if self._is_debezium:
            return self._changes.row(document)
        if document is None:
            raise ValueError("it has no value. Send a delete as a row that the source's `deleted` marks")
        if not isinstance(document, dict):
            raise ValueError(f"it has to be one object with a row's fields, not {show(document)}")
        if document.get(_FLATTENED_DELETE) in (True, "true"):
            return self._changes.row({"op": "d", "before": document, "ts_ms": document.get("__source_ts_ms")})
        self._changes.check_is_whole(document)
        return document

    def _check_fields(self, titles: tuple[str, ...]) -> _FieldCheck:
        source = self.source
        try:
            names = self._wanted.named(_NAME, titles)
        except InputError as error:
            return _FieldCheck(str(error))

        def lack_of(columns: Sequence[str]) -> str | None:
            missing = [column for column in columns if column not in names]
            declared = source.input_columns
            return str(lacks_columns(_NAME, missing, f"by {source.name}", names, declared)) if missing else None

        # A row that lacks only some of its keys can still be looked up by another.
        key_faults = [lack_of(key) for key in source.keys if key]
        times = {source.time, source.updated_at, source.available_at} & source.input_columns.keys()
        marker = source.deleted[0] if source.deleted and source.kind == "events" else None
        return _FieldCheck(
            lack_of([source.id] if source.id else []),
            key_faults[0] if key_faults and all(key_faults) else None,
            tuple(name for name in times if name is not None and name not in names),
            titles[names.index(marker)] if marker in names else None,
        )

    def _is_delete(self, row: dict[str, Any], check: _FieldCheck) -> bool:
        if check.marker is not None and self.source.deleted is not None:
            column, value = self.source.deleted
            with suppress(ParseError):
                return bool(convert(value_at(row, check.marker), self.source.columns[column]) == value)
        return False

    def _add(self, batch: IngestBatch, rows: Sequence[Any], places: Sequence[int], causes: dict[int, str]) -> None:
        """Adds the good rows to the batch, in their order."""
        rejects: list[Reject] = []
        try:
            raw = with_nested(from_records(_NAME, rows, self._wanted, places), self._wanted)
            batch.add_input(Input(_NAME, [raw].__iter__, {}, "request"), rejects.extend)
        except MemoryError:
            raise
        except Exception as error:
            # No value may stop the stream, not even one that meets a fault in Fulmen. Halving finds it.
            if half := len(rows) // 2:
                self._add(batch, rows[:half], places[:half], causes)
                self._add(batch, rows[half:], places[half:], causes)
            else:
                causes[places[0]] = str(error) if isinstance(error, InputError) else f"reading it failed with {error!r}"
            return
        for reject in rejects:
            causes[reject.number] = reject.problem.removeprefix(f"{_NAME}, row {reject.number}").lstrip(",: ")
