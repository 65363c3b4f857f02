"""Takes rows out for an undo or a replaced load, and lets the repeats that they had kept out take their place.

All steps are in the caller's transaction. `repeats.py` explains the words.

1. `remove` takes out the rows, whether they count, are shadowed or are copies. Of the copies that would lose their
   original, the first becomes a row of its own, and the original of the others.
2. The caller adds its batch, or hands rows that come back to `put_back`.
3. `finish` goes through the ids that all this has touched. Where a shadowed row has the lowest rank, it is promoted
   under its own sequence number, and any row that counted is shadowed.

The online store takes only rows that are newer than all of its own, so a promotion makes it rebuild the source.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from fulmen.operators.types import INT_MAX
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.deletion import REPLACE, UNDO, record_removal, remove_spans
from fulmen.platform.eventlog.files import LogFile, shadow_of
from fulmen.platform.eventlog.manifest import Contents, ManifestTransaction, new_generation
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

_NO_SPANS = Spans()


class RowChange:
    """One such change to a source. `contents` follows it, and `finish` stores them."""

    def __init__(self, manifest: ManifestTransaction, pending: PendingFiles, contents: Contents) -> None:
        self._manifest, self._pending, self.contents = manifest, pending, contents
        self._source = source = contents.source
        self._index, self._copies = IdIndex(manifest.connection, source), CopyTable(manifest, source)
        self._shadowed, self._ranks = ShadowedRows(manifest, pending, contents), Ranks(manifest, source)
        #: The shadowed rows that may count now.
        self._candidates = Spans()
        #: The rows that have passed to a later batch.
        self._passed = Spans()
        #: The rows that count now and did not, and how many have ceased to count.
        self.added, self.removed_rows = Spans(), 0
        #: Set if rows that count were written again with other values.
        self.is_rewritten = False

    def pass_on(self, rows: Spans, sequence: int) -> None:
        """Gives rows the turn of a later batch, which starts at `sequence`."""
        if self.contents.id is not None and rows:
            self._number_old_entries(rows)
            self._ranks.give(rows, sequence)
            self._passed |= rows
            self._candidates = Spans([1, INT_MAX])

    def remove(self, going: Spans, cause: str) -> None:
        """The repeats that a replaced load loses get a record of their own, from which an undo puts them back."""
        manifest, folder = self._manifest, self._pending.folder
        counting, shadowed = manifest.files(self._source), self._shadowed.files()
        read = partial(rows_in, folder, [*counting, *shadowed])
        old_files, record = self._shadowed.remove(going), []
        if cause == REPLACE:
            repeats = chain(rows_in(folder, old_files, going), copied_rows(self._copies.among(going), read))
            record = [self._pending.write(rows, self.contents.time) for rows in repeats if len(rows)]
        self._copies.change(going, OWN, lambda piece: piece[~going.contains(piece[:, OWN])])
        self._take_out(going, cause)
        if record:
            # This is the position that the replacing batch follows.
            position = max(manifest.head.position, self.contents.latest.last_sequence)
            record_removal(manifest, shadow_of(self._source), position, cause, record)
            self._pending.keep(manifest, record)
        firsts = self._detach_copies(going | self._passed)
        if cause == UNDO:
            # The copy of an undone row that counted nearly always counts, so it is not shadowed first.
            is_undone = going.contains(firsts[:, ORIGINAL])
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
        if self.contents.updated_at is not None and self.added:
            self._store_tied_copies()
        promoted, demoted = self._elect(replacing)
        self._shadowed.add(rows_in(folder, self._take_out(demoted, UNDO), demoted))
        self.removed_rows -= len(self.added & demoted)
        self.added -= demoted
        self._bring_in(rows_in(folder, self._shadowed.remove(promoted), promoted))
        if self.is_rewritten:
            time = self.contents.time
            newest = None if time is None else folder.newest(self._manifest.files(self._source), time)
            self.contents = replace(self.contents, generation=new_generation(), newest=newest)
        self._manifest.put_contents(self.contents)
        return self.contents

    def _number_old_entries(self, rows: Spans) -> None:
        """An id's entry of format 1 does not say which row it is, so that row would keep the first turn."""
        old = rows & Spans([1, self._manifest.head.upgraded_at + 1])
        with BatchIds.of(self.contents) as ids:
            for table in rows_in(self._pending.folder, files_with(self._manifest, self._source, old), old):
                ids.add(table)
            self._index.remove(ids)
            self._index.insert(ids)

    def _take_out(self, spans: Spans, cause: str) -> list[LogFile]:
        """Removes rows that count, and returns files that have them."""
        removed = remove_spans(self._manifest, self._pending, self.contents, spans, cause)
        self.removed_rows += self.contents.rows - removed.contents.rows
        self.contents, self._candidates = removed.contents, self._candidates | removed.uncovered
        return removed.files

    def _bring_in(self, tables: Iterable[pa.Table]) -> None:
        with BatchIds.of(self.contents) as ids:
            for rows in filter(len, tables):
                insert_rows(self._manifest, self._pending, self._source, rows, self.contents.time)
                ids.add(rows)
                self.contents = replace(self.contents, rows=self.contents.rows + len(rows))
                self.added, self.is_rewritten = self.added | Spans.of(rows[SEQUENCE].to_numpy()), True
            self._index.insert(ids)

    def _detach_copies(self, originals: Spans) -> Copies:
        """Takes the first copy of each of these rows out of the table, and makes it the original of the others."""
        firsts = NO_COPIES
        for piece in self._copies.among(originals, ORIGINAL):
            both = np.concatenate([firsts, piece])
            both = both[np.lexsort((self._ranks.of(both[:, OWN]), both[:, ORIGINAL]))]
            firsts = both.compress(np.diff(both[:, ORIGINAL], prepend=0) > 0, axis=0)

        def detached(piece: Copies) -> Copies:
            moves = originals.contains(piece[:, ORIGINAL])
            piece[moves, ORIGINAL] = firsts[firsts[:, ORIGINAL].searchsorted(piece[moves, ORIGINAL]), OWN]
            return piece.compress(piece[:, ORIGINAL] != piece[:, OWN], axis=0)

        self._copies.change(originals, ORIGINAL, detached)
        return firsts

    def _store_tied_copies(self) -> None:
        """A version that has come back may lie between a row with the same `updated_at` and a copy of that row.

        The copy has to win, and so it becomes a row of its own.
        """
        read = partial(rows_in, self._pending.folder, self._manifest.files(self._source))
        with BatchIds.of(self.contents) as ids:
            for rows in read(self.added):
                ids.add(rows)
            tied = _spans_of([rivals.sequences for rivals in self._index.rivals(ids)]) - self.added
        self._bring_in(copied_rows(self._copies.among(tied, ORIGINAL), read))
        self._copies.change(tied, ORIGINAL, lambda piece: piece[~tied.contains(piece[:, ORIGINAL])])

    def _elect(self, replacing: Spans) -> tuple[Spans, Spans]:
        """Returns the shadowed rows that are to count, and the rows that they take the place of."""
        winners, losers, demoted, ahead = (list[Numbers]() for _ in range(4))
        with BatchIds.of(self.contents) as ids:
            for rows in rows_in(self._pending.folder, self._shadowed.files(self._candidates), self._candidates):
                ids.add(rows)
            for groups, sequences, is_shadowed in self._index.rivals(ids):
                is_ahead = replacing.contains(sequences) & ~is_shadowed
                order = np.lexsort((sequences, np.where(is_ahead, 0, self._ranks.of(sequences)), groups))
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
