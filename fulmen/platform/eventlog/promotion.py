"""Takes rows out for an undo or a replaced load, and lets the repeats that they had kept out take their place.

All steps are in the caller's transaction. `repeats.py` explains the words.

1. `remove` takes out the rows, whether they count, are shadowed or are copies. Of the copies that would lose their
   original, the first becomes a row of its own, and the original of the others. Rows that pass to a later load are
   stored again under their new numbers.
2. The caller adds its batch, or hands rows that come back to `put_back`.
3. `finish` goes through the ids that all this has touched. Where a shadowed row has the lowest rank, it is promoted
   under its own sequence number, and any row that counted is shadowed. Of versions with one `updated_at`, those are
   stored that differ from the one before them, and the others are copies.
4. It records which rows have come to count, so that an online store can add just those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.deletion import REPLACE, UNDO, record_removal, remove_spans, take_position
from fulmen.platform.eventlog.files import LogFile, shadow_of
from fulmen.platform.eventlog.handover import Handover
from fulmen.platform.eventlog.manifest import Contents, ManifestTransaction
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.repeats import (
    NO_COPIES,
    ORIGINAL,
    OWN,
    Copies,
    CopyTable,
    Ranks,
    ShadowedRows,
    copied_rows,
    files_with,
    insert_rows,
    rows_in,
)
from fulmen.platform.eventlog.spans import Numbers, Spans
from fulmen.platform.source import INGESTED

_NO_SPANS = Spans()


class RowChange:
    """One such change to a source. `contents` follows it, and `finish` stores them."""

    def __init__(self, manifest: ManifestTransaction, pending: PendingFiles, contents: Contents, cause: str) -> None:
        self._manifest, self._pending, self.contents, self._cause = manifest, pending, contents, cause
        self._source = source = contents.source
        self._index, self._copies = IdIndex(manifest.connection, source), CopyTable(manifest, source)
        self._shadowed, self._ranks = ShadowedRows(manifest, pending, contents), Ranks(manifest, source)
        #: The shadowed rows that may count now.
        self._candidates = Spans()
        #: The rows that count now and did not under these numbers, and those of them that did under others.
        self.added = self._moved = Spans()
        self._taken_out = 0
        #: They have the rows that `remove` took out.
        self._removed: list[LogFile] = []

    @property
    def promoted(self) -> Spans:
        return self.added - self._moved

    @property
    def removed_rows(self) -> int:
        """How many have ceased to count."""
        return self._taken_out - len(self.added & self._moved)

    def remove(self, going: Spans, handover: Handover | None = None) -> None:
        """The repeats that a replaced load loses get a record of their own, from which an undo puts them back."""
        manifest, folder, cause = self._manifest, self._pending.folder, self._cause
        counting, shadowed = manifest.files(self._source), self._shadowed.files()
        read = partial(rows_in, folder, [*counting, *shadowed])
        passing = _NO_SPANS if handover is None else handover.rows
        needed = going if cause == REPLACE else passing
        copies, old_files = list(self._copies.among(needed)), self._shadowed.remove(going)
        repeats = filter(len, chain(rows_in(folder, old_files, needed), copied_rows(copies, read)))
        record = [self._pending.write(rows, self.contents.time) for rows in repeats] if cause == REPLACE else []
        self._copies.change(going, OWN, lambda piece: piece[~going.contains(piece[:, OWN])])
        self._removed = self._take_out(going, cause)
        if handover is not None:
            self._bring_in(map(handover.moved, rows_in(folder, counting, passing)))
            self._moved = self.added
            self.put_back(map(handover.moved, repeats))
        if record:
            # This is the position that the replacing batch follows.
            position = max(manifest.head.position, self.contents.latest.last_sequence)
            record_removal(manifest, shadow_of(self._source), position, cause, record)
            self._pending.keep(manifest, record)
        firsts = self._detach_copies(going)
        if cause == UNDO:
            # The copy of an undone row that counted nearly always counts, so it is not shadowed first.
            is_undone = (going - passing).contains(firsts[:, ORIGINAL])
            self._bring_in(copied_rows([firsts[is_undone]], partial(rows_in, folder, counting)))
            self.put_back(copied_rows([firsts[is_undone]], partial(rows_in, folder, shadowed)))
            firsts = firsts[~is_undone]
        self.put_back(copied_rows([firsts], read))

    def put_back(self, tables: Iterable[pa.Table]) -> None:
        """Takes rows that have their sequence numbers, each table in order."""
        if self.contents.id is None or self.contents.updated_at is not None:
            self._bring_in(tables)
            return

        def noted() -> Iterator[pa.Table]:
            for rows in tables:
                self._candidates |= Spans.of(rows[SEQUENCE].to_numpy())
                yield rows

        self._shadowed.add(noted())

    def finish(self, replacing: Spans = _NO_SPANS) -> Contents:
        """`replacing` are the rows of a load that took the place of another. They keep the ids that it had."""
        folder = self._pending.folder
        if self.contents.updated_at not in (None, INGESTED):
            self._settle_tied_versions()
        promoted, demoted = self._elect(replacing)
        self._shadowed.add(self._demote(demoted))
        self._bring_in(rows_in(folder, self._shadowed.remove(promoted), promoted))
        if self.added:
            self.contents = contents = take_position(self._manifest, self.contents)
            record_removal(
                self._manifest, self._source, contents.latest.last_sequence, self._cause, [], added=self.added
            )
            if contents.time is not None:
                files = files_with(self._manifest, self._source, self.added)
                self.contents = replace(contents, newest=folder.newest(files, contents.time, contents.newest))
        self._manifest.put_contents(self.contents)
        return self.contents

    def _take_out(self, spans: Spans, cause: str) -> list[LogFile]:
        """Removes rows that count, and returns files that have them."""
        removed = remove_spans(self._manifest, self._pending, self.contents, spans, cause)
        self._taken_out += self.contents.rows - removed.contents.rows
        self.contents, self._candidates = removed.contents, self._candidates | removed.uncovered
        return removed.files

    def _demote(self, spans: Spans) -> Iterator[pa.Table]:
        """Removes rows that have become repeats, and gives them."""
        files = self._take_out(spans, self._cause)
        self._taken_out -= len(self.added & spans)
        self.added -= spans
        return rows_in(self._pending.folder, files, spans)

    def _bring_in(self, tables: Iterable[pa.Table]) -> None:
        with BatchIds.of(self.contents) as ids:
            for rows in filter(len, tables):
                insert_rows(self._manifest, self._pending, self._source, rows, self.contents.time)
                ids.add(rows)
                self.contents = replace(self.contents, rows=self.contents.rows + len(rows))
                self.added |= Spans.of(rows[SEQUENCE].to_numpy())
            self._index.insert(ids)

    def _detach_copies(self, originals: Spans) -> Copies:
        """Takes the first copy of each of these rows out of the table, and makes it the original of the others."""
        firsts = NO_COPIES
        for piece in self._copies.among(originals, ORIGINAL):
            both = np.concatenate([firsts, piece])
            both = both[np.lexsort((both[:, OWN], both[:, ORIGINAL]))]
            firsts = both.compress(np.diff(both[:, ORIGINAL], prepend=0) > 0, axis=0)

        def detached(piece: Copies) -> Copies:
            moves = originals.contains(piece[:, ORIGINAL])
            piece[moves, ORIGINAL] = firsts[firsts[:, ORIGINAL].searchsorted(piece[moves, ORIGINAL]), OWN]
            return piece.compress(piece[:, ORIGINAL] != piece[:, OWN], axis=0)

        self._copies.change(originals, ORIGINAL, detached)
        return firsts

    def _settle_tied_versions(self) -> None:
        """A version that has come or gone between two equal ones decides whether the second is a copy."""
        folder = self._pending.folder
        read = partial(rows_in, folder, self._manifest.files(self._source))
        with BatchIds.of(self.contents) as ids:
            for rows in chain(map(folder.read, self._removed), read(self.added)):
                ids.add(rows)
            tied = _spans_of([rows[np.bincount(groups)[groups] > 1] for groups, rows, *_ in self._index.rivals(ids)])
            if not tied:
                return
            self._bring_in(copied_rows(self._copies.among(tied, ORIGINAL), read))
            self._copies.change(tied, ORIGINAL, lambda piece: piece[~tied.contains(piece[:, ORIGINAL])])
            pairs = []
            for groups, sequences, _, contents in self._index.rivals(ids):
                differs = (np.diff(groups, prepend=-1) > 0) | (contents != np.roll(contents, 1))
                pairs.append(np.column_stack([sequences, sequences[differs][np.cumsum(differs) - 1]])[~differs])
        repeats = np.concatenate(pairs)
        repeats = repeats[repeats[:, OWN].argsort()]
        for rows in self._demote(Spans.of(repeats[:, OWN])):
            here = repeats[repeats[:, OWN].searchsorted(rows[SEQUENCE].to_numpy())]
            self._copies.add(np.column_stack([here, rows[INGESTED].cast(pa.int64()).to_numpy()]))

    def _elect(self, replacing: Spans) -> tuple[Spans, Spans]:
        """Returns the shadowed rows that are to count, and the rows that they take the place of."""
        winners, losers, demoted, ahead = (list[Numbers]() for _ in range(4))
        with BatchIds.of(self.contents) as ids:
            for rows in rows_in(self._pending.folder, self._shadowed.files(self._candidates), self._candidates):
                ids.add(rows)
            for groups, sequences, is_shadowed, _ in self._index.rivals(ids):
                is_ahead = replacing.contains(sequences) & ~is_shadowed
                order = np.lexsort((np.where(is_ahead, 0, self._ranks.of(sequences)), groups))
                ahead.append(sequences[is_ahead])
                groups, sequences, is_shadowed = groups[order], sequences[order], is_shadowed[order]
                is_first = np.diff(groups, prepend=-1) > 0
                winners.append(sequences[is_shadowed & is_first])
                losers.append(sequences[is_shadowed & ~is_first])
                demoted.append(sequences[~is_shadowed & is_shadowed[is_first][groups]])
        self._ranks.give(_spans_of(ahead), 0)
        # A candidate with a null id has no rival.
        return (self._candidates - _spans_of(losers + demoted)) | _spans_of(winners), _spans_of(demoted)


def _spans_of(parts: list[Numbers]) -> Spans:
    return Spans.of(np.sort(np.concatenate([np.empty(0, np.int64), *parts])))
