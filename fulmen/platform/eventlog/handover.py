"""Passes the rows of an undone batch to the later loads that have them too, as a file does that has grown since.

Such a load would have stored the rows itself. So each row moves to the sequence number that the first of them reserved
for it, and gets that load's times.
"""

from collections.abc import Iterable

import pyarrow as pa

from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.loads import Load, LoadTable, with_time
from fulmen.platform.eventlog.spans import Renumbering, Spans
from fulmen.platform.source import AS_OF, INGESTED, Source


class Handover:
    def __init__(self, source: Source, rows: Spans, loads: Iterable[Load]) -> None:
        """Those of the rows pass that any of the loads has. The loads come oldest first."""
        self._time = source.time
        self.by_load: dict[Load, Renumbering] = {}
        for load in loads:
            if kept := load.rows & rows:
                rows, self.by_load[load] = rows - kept, load.reservations().within(kept)
        self.numbers = Renumbering.union(self.by_load.values())
        #: The rows that pass, under their old numbers.
        self.rows = self.numbers.old

    def record(self, table: LoadTable) -> None:
        """Gives the rows their new numbers in every load that has them."""
        for load in table.counting() if self.rows else ():
            if load.rows & self.rows:
                reserved = load.reservations().after(self.numbers).to_bytes()
                table.change(load, rows=self.numbers.of(load.rows), reserved=reserved)

    def moved(self, rows: pa.Table) -> pa.Table:
        """Some rows as they are to be stored, in order. Those that do not pass stay as they are."""
        if not self.rows:
            return rows
        numbers = self.numbers(rows[SEQUENCE].to_numpy())
        rows = rows.set_column(rows.column_names.index(SEQUENCE), SEQUENCE, pa.array(numbers))
        for load, move in self.by_load.items():
            is_passed = move.new.contains(numbers)
            rows = with_time(rows, INGESTED, is_passed, load.ingested_at)
            if self._time is None:
                rows = with_time(rows, AS_OF, is_passed, load.as_of)
            elif "still_missing" in load.reading:
                is_implied = Spans.from_hex(load.reading["still_missing"]).contains(numbers)
                rows = with_time(rows, self._time, is_passed & is_implied, load.snapshot_at)
        return rows.take(numbers.argsort(kind="stable"))
