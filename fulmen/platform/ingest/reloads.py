"""The rules for loading what was loaded before, and for snapshots. docs/loading.md has them as tables.

They work on named inputs: files, Delta and Iceberg tables, and the results of queries.

1. `LoadRules.choose` finds each input's earlier loads by its content, the start of that, its path and its folder. An
   input that is loaded as it would be now is not read.
2. Once the others are staged, `revise` compares their rows with those of their earlier loads, or a snapshot with the
   whole table. That says which rows of the batch to drop and which rows of the log to remove.
3. The transaction that commits looks at the log again, repeats step 2 if the source has changed, and records the loads.

An input with no earlier load is compared with nothing, so a first load costs only the digest of its content.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import ConflictError, InputError
from fulmen.operators.types import INT_MAX, INT_MIN, DType, from_micros, utc_text
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import SEQUENCE, TOMBSTONE
from fulmen.platform.eventlog.append import Appended, Revision, StagedBatch
from fulmen.platform.eventlog.files import MAX_CLOCK_SKEW
from fulmen.platform.eventlog.hashing import hash_values
from fulmen.platform.eventlog.loads import Load, LoadTable, Reading, Replaced, batch_spans, uses_ingest_time, with_time
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.spans import Renumbering, Spans
from fulmen.platform.ingest.connectors.tables import TableInput
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.identity import LoadHistory, NamedInput
from fulmen.platform.ingest.matching import Mask, Matches, Stamp, compare_snapshot, match_rows, stamped_columns
from fulmen.platform.ingest.times import IN_REQUEST, ParseError
from fulmen.platform.ingest.values import convert, show
from fulmen.platform.source import AS_OF, INGESTED, Source
from fulmen.platform.versions import times_in

_MOMENT = arrow_type(DType.DATETIME)
_SINCE_UPGRADE = "before this log was upgraded, when Fulmen did not record which rows a file had"


@dataclass(frozen=True)
class LoadOptions:
    snapshot: bool = False
    as_of: int | None = None
    replace: bool = False
    append: bool = False

    @classmethod
    def checked(cls, source: Source, reading: ReadOptions, as_of: object, **flags: bool) -> Self:
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise InputError(f"{name} is True or False, not {show(value)}.")
        try:
            moment = convert(as_of, DType.DATETIME, replace(IN_REQUEST, zone=reading.parse_options.zone))
        except ParseError as reason:
            raise InputError(f"as_of: {show(as_of)} {reason}") from None
        if as_of is not None and not isinstance(moment, int):
            raise InputError(f"as_of is a time, as in 2025-03-02, not {show(as_of)}.")
        options = cls(as_of=moment if isinstance(moment, int) else None, **flags)
        if source.kind == "events" and (options.snapshot or as_of is not None):
            raise InputError(
                f"{'snapshot' if options.snapshot else 'as_of'} is for a table, and {source.name} holds events. "
                "To change events, declare updated_at, or load their file again with replace."
            )
        if options.replace and options.append:
            raise InputError("Give replace (in place of the earlier load) or append (the new rows only), not both.")
        if options.snapshot and options.append:
            raise InputError("A snapshot is the whole table, so it cannot be appended. Give snapshot or append.")
        if options.as_of is not None and options.as_of > _now() + MAX_CLOCK_SKEW:
            raise InputError(f"as_of is in the future: {_spelled(options.as_of)}. A time with no zone is in UTC.")
        return options


@dataclass
class LoadOutcome:
    """What the rules did. `IngestReport` explains the fields."""

    skipped_files: list[str] = field(default_factory=list)
    skipped_rows: int = 0
    deleted_keys: int = 0
    erased_rows: int = 0
    notes: list[str] = field(default_factory=list)


class LoadRules:
    """The rules for one call of `ingest`, in the form that `EventLog.append` takes."""

    def __init__(
        self,
        log: EventLog,
        source: Source,
        options: LoadOptions,
        reading: ReadOptions,
        inputs: Sequence[NamedInput],
        has_columns: Callable[[NamedInput, Collection[str]], bool],
        has_rejects: Callable[[], bool],
    ) -> None:
        """`has_columns` says whether an input has any of some columns, and `has_rejects` whether a row was bad."""
        self._log, self.source, self.options, self.inputs = log, source, options, inputs
        given = {name: value for name, value in asdict(reading).items() if value is not None}
        self.reading_digest = hashlib.sha256(repr(given).encode()).hexdigest()[:16]
        self._state: object = None
        self._has_columns, self.has_rejects = has_columns, has_rejects
        #: The inputs that are read, and what became of the others.
        self.chosen: list[NamedInput] = []
        self.unread = LoadOutcome()
        self.outcome = LoadOutcome()
        with log.manifest.transaction() as manifest:
            self.look(manifest)

    def look(self, manifest: ManifestTransaction) -> bool:
        name = self.source.name
        state = manifest.contents(name), manifest.head.erasures, LoadTable(manifest, name).state()
        if state == self._state:
            return False
        self._state, self.history = state, LoadHistory(manifest, self._log, self.source, self.inputs)
        as_of, last = self.options.as_of, self.history.last_snapshot
        if self.options.snapshot and as_of is not None and last is not None and as_of < last[1]:
            raise InputError(
                f"This snapshot of {name} is as of {_spelled(as_of)}, and so is older than the last, of "
                f"{_spelled(last[1])}. Load snapshots in their order, or undo batch {last[0]} first."
            )
        return True

    def choose(self) -> list[NamedInput]:
        """The inputs that have to be read."""
        repeated = {} if self.source.time is None else self._repeated_inputs()
        for given in self.inputs:
            if given in repeated or self.is_loaded(given):
                self.unread.skipped_files.append(given.name)
                self.unread.notes += repeated.get(given, [])
                continue
            self.chosen.append(given)
            earlier = self.history.at_place_of(given)
            is_plain = not (self.options.snapshot or self.options.replace)
            if isinstance(given.file, TableInput) and is_plain and earlier and earlier.version and earlier.digest:
                added = None if self.reads_more(given, earlier) else given.file.added_since(earlier.version)
                if added is not None:
                    given.file, given.base = added, earlier
        self.outcome = self.unread
        return self.chosen

    def _repeated_inputs(self) -> dict[NamedInput, list[str]]:
        """The inputs whose content another input of this call has, each with any note on that."""
        first_with: dict[bytes | None, NamedInput] = {}
        by_head, repeated = defaultdict(list), {}
        for given in self.inputs:
            first = first_with.setdefault(given.digests[0], given)
            if first is not given and not (self.source.updated_at == INGESTED and first.place != given.place):
                is_odd = given.folder is not None and first.folder == given.folder and given.file.format is not None
                note = f"{given.name} has the same content as {first.name}, so their rows count once."
                repeated[given] = [note] if is_odd else []
            elif given.heads and self.source.kind == "events":
                by_head[given.heads[-1]].append((given.size, given.digests[0]))
        for given in first_with.values():
            start = given.longest_start(other for head in given.heads for other in by_head[head])
            if start is not None and not self.is_loaded(first_with[start]):
                repeated[first_with[start]] = [f"{given.name} begins with {first_with[start].name}, which counts once."]
        return repeated

    def is_loaded(self, given: NamedInput) -> bool:
        earlier = None if self.options.snapshot or self.options.replace else self.history.with_content_of(given)
        return earlier is not None and (self.history.is_contained(earlier) or not self.reads_more(given, earlier))

    def reads_more(self, given: NamedInput, earlier: Load) -> bool:
        """Whether the input is now read with other options than a load was, or has columns that it did not read."""
        added = self.source.input_columns.keys() - earlier.reading["columns"]
        return earlier.reading["options"] != self.reading_digest or bool(added and self._has_columns(given, added))

    def unrecorded_rows(self, given: NamedInput) -> int | None:
        """How many rows the file added, if it was loaded in format 1 and has not been met since."""
        known = self.history.unrecorded
        if not known or self.history.with_content_of(given) or self.history.at_place_of(given):
            return None
        return next((known[digest] for digest in given.unrecorded_digests() if digest in known), None)

    def replayed(self) -> LoadOutcome:
        """The outcome if the call's idempotency key was known."""
        return LoadOutcome([given.name for given in self.inputs])

    def revise(self, staged: StagedBatch) -> Revision:
        plan = _LoadPlan(self, staged)
        if self.options.snapshot:
            plan.take_snapshot()
        else:
            plan.reload()
        self.outcome = plan.outcome
        return Revision(plan.parts(), plan.gaps(), plan.removed, self.options.snapshot, plan.record)


class _LoadPlan:
    """What becomes of a staged batch, given the log as the rules last saw it."""

    def __init__(self, rules: LoadRules, staged: StagedBatch) -> None:
        self._rules, self._staged, self._history = rules, staged, rules.history
        self._source, self._options, self._stored = rules.source, rules.options, rules.history.stored
        self.outcome = LoadOutcome([*rules.unread.skipped_files], notes=[*rules.unread.notes])
        self._inputs = list(rules.chosen)
        #: Rows of the log.
        self.removed = self._missing = self._still_missing = self._misdated = Spans()
        #: Rows of the batch: those that are not stored, and those that get the snapshot's time or an earlier stamp.
        self._dropped = self._retimed = Spans()
        self._stamps: list[tuple[Stamp, Spans]] = []
        #: By input, the loads that it follows, and the offset in the batch of each row that the log has already.
        self._earlier: dict[NamedInput | None, list[Load]] = defaultdict(list)
        self._known: dict[NamedInput | None, Renumbering] = defaultdict(Renumbering)
        #: How many offsets are reserved before the first staged row, for known rows that have no place among those.
        self._ahead = 0
        self._stamp_of: dict[NamedInput, Stamp] = {}
        self._snapshot_at: int | None = None

    def take_snapshot(self) -> None:
        source, last = self._source, self._history.last_snapshot
        at = self._options.as_of
        if at is None and source.time is not None:
            at = max(_now(), last[1] if last else INT_MIN)
        changes = compare_snapshot(source, self._stored, self._staged, INT_MAX if at is None else at, self._is_erased)
        self._snapshot_at, self._missing, self._still_missing = at, changes.missing, changes.still_missing
        if self._missing and self._rules.has_rejects():
            self.outcome.notes.append(
                f"No key was deleted, since a bad row may be that of a key which seems to be missing: "
                f"{len(self._missing):,} of them. Mend the snapshot itself, and load it again."
            )
            self._missing = Spans()
        elif self._missing and not self._staged.count and not self._options.replace:
            raise InputError(
                f"The snapshot has no rows, so it would delete every key of {source.name}: {len(self._missing):,}. "
                "If the table really is empty, give replace too."
            )
        self._dropped, self._retimed = changes.unchanged | changes.excluded, changes.retimed
        self._misdated = changes.misdated
        # No two rows of a snapshot have one key and one time, so their order does not matter.
        self._reserve_ahead(self._inputs[0] if self._inputs else None, changes.relied_on)
        self.outcome.skipped_rows, self.outcome.erased_rows = len(changes.unchanged), len(changes.excluded)
        self.outcome.deleted_keys = len(self._missing)

    def reload(self) -> None:
        history, options = self._history, self._options
        if self._rules.has_rejects():
            # A file whose every row is bad was most likely read with a wrong option, and will be tried again.
            self._inputs = [given for given in self._inputs if self._places(given)]
        # Another process may have loaded one meanwhile.
        for given in [given for given in self._inputs if self._rules.is_loaded(given)]:
            self._inputs.remove(given)
            self._dropped |= self._places(given)
            self.outcome.skipped_files.append(given.name)
        same_bytes = self._find_earlier()
        gone = {load.folder for load in self._earlier[None]}
        compared = [
            given for given in self._inputs if not given.base and (self._earlier[given] or given.folder in gone)
        ]
        if compared:
            self._compare(compared, same_bytes)
        reloads = {*compared, *(given for given in self._inputs if history.has_seen(given))}
        if history.unrecorded:
            # A load that was undone counts for nothing here: the rows of format 1 that it found are still there.
            others = [given for given in self._inputs if given not in compared and not history.at_place_of(given)]
            reloads.update(self._compare_unrecorded(others))
            if options.replace and not reloads:
                raise InputError(
                    f"No load is known to have had this path or these rows, but some of {self._source.name} are from "
                    f"{_SINCE_UPGRADE}. To replace one, find it with `fulmen batches {self._source.name}` and undo it. "
                    "Then load this without replace."
                )
        if options.replace and not reloads:
            self.outcome.notes.append("Nothing was replaced: no load had this path or this content.")
        for given in reloads if not options.replace and (history.erased or self._purged_before > INT_MIN) else ():
            for places, rows in self._staged.tables(given.part):
                self._dropped |= Spans.of(places[self._is_excluded(rows)])
                self.outcome.erased_rows += int(self._is_erased(rows).sum())

    def _find_earlier(self) -> dict[NamedInput, Load]:
        """Fills `_earlier`, with the loads of files that have left their folders under None.

        Returns the loads whose content an input has, or begins with.
        """
        history, is_events, same_bytes = self._history, self._source.kind == "events", {}
        # The rows of a file that has only been renamed are still its own.
        skipped = set(self._rules.inputs) - set(self._inputs)
        taken = {load.id for given in skipped if (load := history.with_content_of(given))}
        for given in self._inputs:
            latest = history.at_place_of(given)
            if given.base is not None:
                if latest is None or (latest.id, latest.rows.to_bytes()) != (given.base.id, given.base.rows.to_bytes()):
                    raise ConflictError(f"Another process has just loaded {given.name} or undone its load. Try again.")
                self._earlier[given] = [latest]
                self._reserve_ahead(given, latest.rows)
                continue
            if same := history.with_content_of(given) or (history.with_start_of(given) if is_events else None):
                same_bytes[given] = same
                self._earlier[given].append(same)
            # A table's file under an old path only brings later rows.
            is_compared = is_events or self._options.replace or given.version is not None
            if latest and is_compared and latest.id not in {*taken, same and same.id}:
                self._earlier[given].append(latest)
        taken |= {load.id for loads in self._earlier.values() for load in loads}
        places, folders = {given.place for given in self._rules.inputs}, {given.folder for given in self._inputs}
        if is_events or self._options.replace:
            self._earlier[None] = [
                load
                for load in history.in_folders
                if load.folder in folders and load.place not in places and load.id not in taken
            ]
        return same_bytes

    def _compare(self, inputs: list[NamedInput], same_bytes: dict[NamedInput, Load]) -> None:
        source, options = self._source, self._options
        earlier = {load.id: load for given in [*inputs, None] for load in self._earlier[given]}
        columns = source.input_columns.keys() & {name for given in inputs for name in given.columns}
        # A load whose content is here again is replaced whole if it is read otherwise. Of any other load, the rows that
        # are here again are replaced if they now have more columns.
        whole = {load.id for given, load in same_bytes.items() if self._rules.reads_more(given, load)}
        same_ids = {load.id for load in same_bytes.values()}
        shared, again = set(source.input_columns), set(whole)
        for load in earlier.values():
            had = set(load.reading["columns"]).difference(() if load.id in same_ids else load.reading["absent"])
            shared &= had
            if options.replace or (load.id not in same_ids and columns - had):
                again.add(load.id)
        read_again = Spans.union(earlier[number].rows for number in again)
        matches = Matches()
        if not options.replace or (uses_ingest_time(source) and whole | same_ids):
            spans = Spans.union(load.rows for load in earlier.values())
            rows = self._stored.with_repeats(stamped_columns(source), spans)
            matches = self._match(rows, inputs, shared, read_again)
        found = matches.found.new
        removed = [found & read_again]
        for load in earlier.values():
            lost = (load.rows & matches.compared) - found
            if options.replace:
                removed.append(load.rows)
            elif load.id in same_ids:
                # These bytes now give other values, as a last line does that had been cut short.
                removed.append(lost)
            elif lost and source.kind == "table":
                self.outcome.notes.append(
                    f"Rows that {load.name or 'the table'} no longer has were kept: {len(lost):,}. "
                    "Load it as a snapshot to delete the keys that are missing."
                )
            elif lost and load.rows & found and not (options.append or source.id):
                raise self._overlap_error(load, inputs, len(load.rows & found), len(lost))
        if options.replace and source.id is not None and source.updated_at is None:
            removed.append(self._rows_with_ids(inputs, source.id, earlier))
        self.removed |= Spans.union(removed)
        for given in inputs:
            self._reserve_in_place(given, matches)
            for load in self._earlier[given][:1] if uses_ingest_time(source) else ():
                if options.replace or (load.id in whole and load.size == given.size):
                    self._stamp_of[given] = load.ingested_at, load.as_of
                    self._stamps.append((self._stamp_of[given], self._places(given)))
        is_same = all(given in same_bytes and same_bytes[given].size == given.size for given in inputs)
        self._stamps += matches.again.items() if is_same or not options.replace else ()
        self._skip(matches.known)

    def _reserve_ahead(self, given: NamedInput | None, rows: Spans) -> None:
        self._known[given] = Renumbering.packing(rows).plus(self._ahead)
        self._ahead += len(rows)

    def _reserve_in_place(self, given: NamedInput, matches: Matches) -> None:
        places = matches.found.within(self._places(given)).inverse()
        self._known[given] = places.within(places.old - self.removed).plus(self._ahead)

    def gaps(self) -> Spans:
        """The offsets that get no row. If rows have been matched, all keep their places."""
        has_matches = sum(len(known.old) for known in self._known.values()) > self._ahead
        return Spans([0, self._ahead]) | Spans(self._dropped.edges + self._ahead if has_matches else ())

    def _rows_with_ids(self, inputs: list[NamedInput], column: str, replaced: Collection[int]) -> Spans:
        """The rows that have one of the inputs' ids, in the loads of their paths that are not `replaced` anyway.

        The last load lacks a row that it corrected, and that row would keep the correction from counting.
        """
        with self._stored.log.manifest.transaction() as manifest:
            loads = LoadTable(manifest, self._source.name).among("place", (given.place for given in inputs))
        spans = Spans.union(load.rows for load in loads if load.id not in replaced)
        if not spans:
            return spans
        staged = (rows[column] for given in inputs for _, rows in self._staged.tables(given.part))
        ids = np.concatenate([np.empty(0, np.uint64), *(hash_values(ids.drop_null(), "id") for ids in staged)])
        return Spans.union(
            Spans.of(rows[SEQUENCE].to_numpy()[np.isin(hash_values(rows[column], "id"), ids)])
            for rows in self._stored.with_repeats(stamped_columns(self._source), spans)
        )

    def _overlap_error(self, load: Load, inputs: list[NamedInput], found: int, lost: int) -> InputError:
        given = next((given for given in inputs if given.place == load.place), None)
        subject = f"{given.name} was loaded before" if given else f"{load.name} was loaded and has left its folder"
        return InputError(
            f"{subject} (batch {load.batch}). Of its rows, {found:,} are here again and {lost:,} are not, so nothing "
            "was stored. Give replace to load this in place of that load, or append to add only the new rows."
        )

    def _compare_unrecorded(self, inputs: list[NamedInput]) -> list[NamedInput]:
        """Format 1 kept no path and no rows of a file, so they are sought by their values among all rows of that time.

        Returns the inputs that have any of those rows.
        """
        source, options = self._source, self._options
        counts = {given: self._rules.unrecorded_rows(given) for given in inputs}
        is_exposed = source.kind == "events" and source.id is None
        inputs = [given for given in inputs if counts[given] is not None or is_exposed]
        if not inputs:
            return []
        spans, period = self._history.unrecorded_rows - self.removed, self._period()

        def old_rows() -> Iterator[pa.Table]:
            return self._stored.tables(stamped_columns(source), spans, period)

        shared = {name for rows in old_rows() for name in source.input_columns if rows[name].null_count < len(rows)}
        matches = self._match(old_rows(), inputs, shared, Spans([0, INT_MAX]))
        matched = Spans.union(matches.again.values())
        for given in inputs:
            places, count = self._places(given), counts[given]
            found = matches.found.within(places).new
            is_whole = self._are_whole_files(found) if count is None else len(found) == count
            is_lost = bool(count) and not found and self._has_included_row(given)
            if not options.append and (is_lost or (found and not is_whole and (count is None or options.replace))):
                raise InputError(
                    f"{given.name}, or a part of it, was loaded {_SINCE_UPGRADE}. Of its {len(places):,} rows, "
                    f"{len(found):,} are stored as they are read now. Give append to add the others. To load it in "
                    f"place of that load, find it with `fulmen batches {source.name}`, undo it, and give append."
                )
            if count is not None and not (options.append or options.replace) and (others := places - matched):
                self._dropped |= others
                self.outcome.notes.append(
                    f"{given.name} was loaded {_SINCE_UPGRADE}. Rows of it that the log lacks were left out, since "
                    f"they may have been erased: {len(others):,}. Give replace to load them."
                )
            if options.replace or (source.input_columns.keys() & given.columns) - shared:
                self.removed |= found
                self._stamps += [(stamp, spans & places) for stamp, spans in matches.again.items()]
            elif source.time is not None or self._has_last_row(found):
                self._reserve_in_place(given, matches)
                self._skip(places & matched)
                self.outcome.skipped_files += [given.name] if count is not None and not options.append else []
        return [given for given in inputs if matches.found.within(self._places(given)).old]

    def _has_last_row(self, spans: Spans) -> bool:
        return any(spans.meets(file.last_sequence, INT_MAX) for file in self._stored.files[-1:])

    def _are_whole_files(self, found: Spans) -> bool:
        """Whether some rows of format 1 are whole batches, or as many as one file of a batch of several had."""
        if not found:
            return False
        with self._stored.log.manifest.transaction() as manifest:
            batches = batch_spans(manifest, self._source.name, int(found.edges[0]), int(found.edges[-1]) - 1)
        counts = set(self._history.unrecorded.values())
        parts = [(len(batch & found), len(batch)) for batch in batches]
        return all(part in (0, whole) or (part in counts and whole not in counts) for part, whole in parts)

    def _period(self) -> tuple[int, int]:
        """The times within which the batch's rows lie. A delete may have none."""
        times = [time for file in self._staged.files for time in (file.min_time, file.max_time) if time is not None]
        return (min(times), max(times) + 1) if times and self._source.deleted is None else (INT_MIN, INT_MAX)

    def _match(self, rows: Iterator[pa.Table], inputs: list[NamedInput], columns: set[str], again: Spans) -> Matches:
        parts = [given.part for given in inputs]
        return match_rows(rows, self._staged, parts, columns, self._is_excluded, again)

    def _skip(self, places: Spans) -> None:
        self._dropped |= places
        self.outcome.skipped_rows += len(places)

    def _places(self, given: NamedInput) -> Spans:
        return Spans(self._staged.spans[given.part])

    def _has_included_row(self, given: NamedInput) -> bool:
        return any(not self._is_excluded(rows).all() for _, rows in self._staged.tables(given.part))

    @property
    def _purged_before(self) -> int:
        contents = self._stored.contents
        return INT_MIN if contents is None or contents.dropped_before is None else contents.dropped_before

    def _is_erased(self, rows: pa.Table) -> Mask:
        return np.zeros(len(rows), np.bool_) if self._options.replace else self._history.erased.matches(rows)

    def _is_excluded(self, rows: pa.Table) -> Mask:
        """The log lacks these rows on purpose, so a reload neither misses them nor brings them back."""
        excluded = self._is_erased(rows)
        if self._source.time is not None and self._purged_before > INT_MIN:
            times = rows[self._source.time].cast(pa.int64())
            excluded |= pc.less(times, self._purged_before).fill_null(False).to_numpy()
        return excluded

    def parts(self) -> list[Iterator[pa.Table]] | None:
        """The batch's rows from here on, unless they stay as they are. A snapshot's deletes are its last part."""
        if not uses_ingest_time(self._source):
            self._stamps = []
        if not (self._dropped or self._retimed or self._stamps or self._missing or self._ahead):
            return None
        parts = [self._revised(part) for part in range(len(self._staged.spans))]
        return [*parts[:-1], self._tombstones()] if self._options.snapshot else parts

    def _revised(self, part: int) -> Iterator[pa.Table]:
        if not Spans(self._staged.spans[part]) - self._dropped:
            return
        for places, rows in self._staged.tables(part):
            if (column := self._source.time) and (is_retimed := self._retimed.contains(places)).any():
                rows = with_time(rows, AS_OF, is_retimed, times_in(rows, column))
                rows = with_time(rows, column, is_retimed, self._snapshot_at)
            for (ingested, as_of), spans in self._stamps:
                if spans.meets(places[0], places[-1]):
                    rows = with_time(rows, INGESTED, spans.contains(places), ingested)
                    if self._source.time is None and self._options.as_of is None:
                        rows = with_time(rows, AS_OF, spans.contains(places), as_of)
            yield rows.filter(~self._dropped.contains(places))

    def _tombstones(self) -> Iterator[pa.Table]:
        source, at = self._source, self._snapshot_at
        key = {name: source.columns[name] for name in source.keys[-1]}
        times = {source.time or AS_OF: at} if at is not None else {}
        if source.available_at in source.input_columns:
            times[source.available_at] = _now() if at is None else at
        for rows in self._stored.tables(key, self._missing):
            moments = {name: pa.repeat(pa.scalar(moment, _MOMENT), len(rows)) for name, moment in times.items()}
            yield pa.table({name: rows[name] for name in key} | moments | {TOMBSTONE: pa.repeat(True, len(rows))})

    def record(self, manifest: ManifestTransaction, appended: Appended) -> None:
        options, table = self._options, LoadTable(manifest, self._source.name)
        earlier = {load.id: load for loads in self._earlier.values() for load in loads}
        # A load that changes nothing is undone together with the one that has its rows.
        batch = appended.number or max((load.batch for load in earlier.values()), default=0)
        for load in earlier.values():
            table.change(load, followed_by=batch)
        replaced = self._take_rows_from(table, earlier.keys())
        if appended.promoted_rows:
            self.outcome.notes.append(
                "Rows of other batches that had been left out as repeats of the replaced ones now count: "
                f"{appended.promoted_rows:,}."
            )
        if options.replace and self._history.erased:
            for part in range(len(self._staged.spans)):
                for _, rows in self._staged.tables(part):
                    self._history.erased.forget(manifest, rows)
        blank = Load(batch, appended.committed_at, Reading(columns=[], absent=[], options=""), Spans())
        common = replace(blank, as_of=options.as_of)
        if options.snapshot:
            common = replace(
                common, snapshot_at=appended.committed_at if self._snapshot_at is None else self._snapshot_at
            )
        loads = [self._load_of(given, common, appended) for given in self._inputs]
        if loads and appended.number:
            loads[0] = replace(loads[0], replaced=replaced)
        if options.snapshot:
            reserved = self._reserved(self._inputs[0] if self._inputs else None, appended)
            rows = Spans.union([reserved.old, *(part.sequences for part in appended.parts)])
            loads = [replace(loads[0] if loads else common, rows=rows, reserved=reserved.to_bytes()), *loads[1:]]
            loads[0].reading["still_missing"] = reserved.of(self._still_missing).to_bytes().hex()
            loads[0].reading["misdated"] = reserved.of(self._misdated).to_bytes().hex()
            loads[0].reading["time"] = self._source.time
        table.add(loads)

    def _take_rows_from(self, table: LoadTable, earlier: Collection[int]) -> Replaced | None:
        """Takes the removed rows out of the loads that had them."""
        by_load, digests = {}, {digest for given in self._inputs for digest in given.digests}
        for load in table.counting() if self.removed or (self._options.replace and earlier) else ():
            left = load.rows - self.removed
            if len(left) == len(load.rows) and load.id not in earlier:
                continue
            if len(left) < len(load.rows) and load.snapshot_at is not None:
                raise InputError(
                    f"This would replace rows of {self._source.name} that belong to a snapshot, batch "
                    f"{load.batch}. Load it as a snapshot, or undo that batch first."
                )
            by_load[str(load.id)] = (load.rows & self.removed).to_bytes().hex()
            # The shorter content of a file that has grown still counts as loaded, unless that was given up.
            is_over = load.digest in digests or (self._options.replace and not left)
            table.change(load, rows=left, counts=not is_over)
        if not (by_load or self.removed):
            return None
        return Replaced(rows=self.removed.to_bytes().hex(), by_load=by_load, time=self._source.time)

    def _reserved(self, given: NamedInput | None, appended: Appended) -> Renumbering:
        return self._known[given].plus(appended.first_sequence)

    def _load_of(self, given: NamedInput, common: Load, appended: Appended) -> Load:
        part, declared = appended.parts[given.part], list(self._source.input_columns)
        absent = [name for name in declared if name not in given.columns]
        ingested_at, as_of = self._stamp_of.get(given, (common.ingested_at, None))
        return replace(
            common,
            ingested_at=ingested_at,
            as_of=as_of if common.as_of is None else common.as_of,
            reading=Reading(
                columns=declared, absent=absent, options=self._rules.reading_digest, has_as_of=common.as_of is not None
            ),
            rows=self._known[given].old | part.sequences,
            reserved=self._reserved(given, appended).to_bytes(),
            name=given.name.encode(errors="backslashreplace").decode() if appended.number else None,
            place=given.place,
            folder=given.folder,
            digest=given.digests[0],
            size=given.size,
            head=given.heads[-1] if given.heads else None,
            version=given.version,
        )


def _now() -> int:
    return time.time_ns() // 1000


def _spelled(moment: int) -> str:
    return utc_text(from_micros(moment))
