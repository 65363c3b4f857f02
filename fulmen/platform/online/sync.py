"""Syncs an online store with the event log. Each operation can be cut short by a kill and run again.

- Catching up applies the batches and removals after the source's watermark, and builds the indexes that are missing.
- Rebuilding fills a new space from the whole log, and then switches the source's state to it.
- Trimming takes out the rows that the log has purged, and those before the horizon of `online_retention`.

This module decides which is due, and moves the state. `update.py` writes the rows.
"""

import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fulmen.errors import StorageError
from fulmen.operators.types import DAY, SECOND
from fulmen.platform import versions
from fulmen.platform.eventlog.append import Listing
from fulmen.platform.eventlog.deletion import Removal, removals
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.online.editing import trim_index
from fulmen.platform.online.steps import LogPieces, LostRecordError
from fulmen.platform.online.store import NO_BATCH, OnlineStore, SourceState, SourceWriter, latest
from fulmen.platform.online.update import Update, index_readers, reloads_keys
from fulmen.platform.online.version_index import VersionIndex
from fulmen.platform.source import Source

#: The horizon moves in steps of this share of the retention, or of a day at most, since each move visits every key.
_STEPS_IN_A_RETENTION = 10
#: If more rows than this have come to count, and they are most of the source, a rebuild is quicker than adding them.
_MANY_ROWS = 100_000


def is_synced(state: SourceState | None, contents: Contents | None, source: Source) -> bool:
    return state is not None and state == _synced(state, contents, source) and _cut_off(state) is None


def lag_seconds(store: OnlineStore, log: EventLog, source: str) -> float:
    """How long the oldest batch that is in the log and is not served has waited. 0 if there is none."""
    state = store.state(source)
    with log.manifest.transaction() as manifest:
        committed_at = manifest.next_commit_time(source, 0 if state is None else state.applied.last_sequence)
    return 0 if committed_at is None else max(0, time.time() - committed_at / SECOND)


def catch_up(store: OnlineStore, log: EventLog, sources: Iterable[Source], listing: Listing | None = None) -> None:
    for source in sources:
        if listing is not None or not is_synced(store.state(source.name), log.contents(source.name), source):
            with store.writing(source.name) as writer:
                catch_up_source(writer, log, source, listing)
                trim_source(writer, log, source)


def catch_up_source(writer: SourceWriter, log: EventLog, source: Source, listing: Listing | None = None) -> None:
    """If `listing` is that of the very next batch, the manifest is not read."""
    is_live = listing is not None
    while True:
        name, state = source.name, writer.state()
        removed: list[Removal] = []
        contents: Contents | None
        if state is not None and listing is not None and state.applied == state.begun == listing.previous:
            contents, files, listing = listing.contents, listing.files, None
            target, applied = _synced(state, contents, source), state.applied.last_sequence
        else:
            with log.manifest.transaction() as manifest:
                contents = manifest.contents(name)
                if state is not None and state == (target := _synced(state, contents, source)):
                    return
                if state is None or not (state.begun == NO_BATCH or manifest.has_batch(name, state.begun)):
                    # The rows here are another log's, or those of a source that has been dropped.
                    break
                applied, begun = state.applied.last_sequence, state.begun.last_sequence
                files = manifest.files(name, applied)
                removed = [removal for removal in removals(manifest, name, applied) if removal.first_removed <= begun]
        if not _can_replay(state, target, source) or (removed and state.is_changing and reloads_keys(source, state)):
            break
        if contents and sum(len(removal.added) for removal in removed) > max(_MANY_ROWS, contents.rows // 2):
            break
        position = target.applied.last_sequence
        if removed or source.updated_at or state.is_changing:
            target = replace(target, changed=position, removed=position if removed else state.removed)
        writer.put_state(replace(state, begun=target.begun, changed=target.changed, schemas=target.schemas))
        try:
            if contents is not None:
                old_files = _OldFiles(log, name, applied)
                pieces = LogPieces(log, contents, writer.sync_bytes)
                Update(writer, source, pieces, state, target, old_files, is_live=is_live).run(removed, files)
                if old_files.listed is not None and _has_lost_rows(log, name, position):
                    continue
        except LostRecordError:
            break
        except StorageError:
            if _has_lost_rows(log, name, position):
                continue
            raise
        writer.put_state(target)
        writer.flush()
        return
    rebuild(writer, log, source)


@dataclass
class _OldFiles:
    """Lists the files up to a position when it is first called."""

    log: EventLog
    source: str
    position: int
    listed: list[LogFile] | None = None

    def __call__(self) -> list[LogFile]:
        if self.listed is None:
            self.listed = self.log.files(self.source, position=self.position)
        return self.listed


def _can_replay(state: SourceState, target: SourceState, source: Source) -> bool:
    """Whether the stored rows can be brought to the target by what has happened in the log since."""
    if (state.generation, state.derivation) != (target.generation, target.derivation):
        return False
    if state.horizon is not None and (target.horizon is None or target.horizon < state.horizon):
        # Only plain events can be given their older rows without regard to those that they have.
        return source.kind == "events" and source.updated_at is None
    # The index by id has the columns of the keys that there were.
    return source.updated_at is None or target.keys == state.keys


def _has_lost_rows(log: EventLog, source: str, position: int) -> bool:
    """Whether rows have been removed since the log was at a position, so that it can no longer be read as it was."""
    with log.manifest.transaction() as manifest:
        return any(removal.changes(position) for removal in removals(manifest, source, position))


def rebuild(writer: SourceWriter, log: EventLog, source: Source) -> None:
    old, name = writer.state(), source.name
    writer.keep_only(None if old is None else old.space)
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(name), manifest.files(name)
        kept = old if old is not None and (old.begun == NO_BATCH or manifest.has_batch(name, old.begun)) else None
        only_adds = kept and not source.updated_at and not removals(manifest, name, kept.applied.last_sequence)
    empty = SourceState(secrets.token_hex(8), NO_BATCH, NO_BATCH, () if kept is None else kept.keys)
    state = _synced(empty, contents, source)
    if contents is not None:
        try:
            Update(writer, source, LogPieces(log, contents, writer.sync_bytes), empty, state, list).run([], files)
        except StorageError:
            if not _has_lost_rows(log, name, state.applied.last_sequence):
                raise
            rebuild(writer, log, source)
            return
        # Each step of a table brings its own last row before the horizon, so a table is still to be trimmed.
        trimmed = None if source.kind == "table" else state.loaded_since
        changed = kept.changed if kept and only_adds else state.applied.last_sequence
        state = replace(state, trimmed_before=trimmed, changed=changed)
    writer.put_state(state)
    writer.flush()
    writer.keep_only(state.space)
    writer.flush()


def _synced(state: SourceState, contents: Contents | None, source: Source) -> SourceState:
    """The state once the store has all that the log holds."""
    # The store's own keys stay: another process may know a newer declaration, and what it added must not fall behind.
    keys = tuple(sorted({*state.keys, *source.keys}))
    derivation = derivation_of(source)
    if contents is None:
        return SourceState(state.space, NO_BATCH, NO_BATCH, keys, is_elsewhere=bool(source.path), derivation=derivation)
    retyped = sorted({*source.retyped, *dict(state.retyped)} & contents.columns.keys()) if contents.rows else []
    # A longer retention brings rows back.
    is_trimmed = state.online_retention == source.online_retention
    return replace(
        state,
        applied=contents.latest,
        begun=contents.latest,
        keys=keys,
        generation=contents.generation,
        purged_before=contents.purged_before,
        dropped_before=contents.dropped_before,
        trimmed_before=state.trimmed_before if is_trimmed else None,
        newest=contents.newest,
        is_elsewhere=False,
        derivation=derivation,
        horizon=_horizon(state, contents, source),
        online_retention=source.online_retention,
        retyped=tuple((column, contents.columns[column].value) for column in retyped),
        schemas=state.schemas_with(versions.stored_columns(source, contents.columns)),
    )


def derivation_of(source: Source) -> str:
    """Empty if the source's rows are stored as they came."""
    return json.dumps(source.meaning) if versions.linking_columns(source) or source.deleted else ""


def _horizon(state: SourceState, contents: Contents, source: Source) -> int | None:
    """It counts back from the newest row, as `retention` does, so that last year's data can still be served."""
    retention, newest = source.online_retention, contents.newest if source.time else time.time_ns() // 1000
    if retention is None or newest is None:
        return None
    step = min(DAY, max(SECOND, retention // _STEPS_IN_A_RETENTION))
    horizon = (newest - retention - step) // step * step
    # A clock that lags, or the undo of the newest rows, moves it back only if the retention would otherwise be short.
    stays = state.horizon is not None and retention == state.online_retention and state.horizon <= newest - retention
    return latest(horizon, state.horizon) if stays else horizon


def trim_source(writer: SourceWriter, log: EventLog, source: Source) -> None:
    """It follows every sync, so readers already know which rows go."""
    state = writer.state()
    if state is None or (before := _cut_off(state)) is None or (contents := log.contents(source.name)) is None:
        return
    readers = index_readers(writer, state, source, contents.columns)
    if source.updated_at is not None:
        readers.append(VersionIndex(writer, state, source, contents.columns, before).reader)
    for reader in readers:
        trim_index(reader, before, keeps_last=source.kind == "table")
    writer.put_state(replace(state, trimmed_before=before))
    writer.flush()


def _cut_off(state: SourceState) -> int | None:
    """The time before which rows are to be trimmed. None if they have been."""
    return None if state.loaded_since in (None, state.trimmed_before) else state.loaded_since
