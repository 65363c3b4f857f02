"""The events that a stage reads, from the log or in place, and the shares in which tasks read them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.sources.in_place import PinnedFile, read_file
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.space.shelf import Part
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.records import WORD_BYTES
from fulmen.operators.types import DType
from fulmen.planner.chunks import SEQUENCE
from fulmen.platform.eventlog import EventLog
from fulmen.platform.locations import Location
from fulmen.platform.source import Source

_FEW_ROWS = 1024


@dataclass(frozen=True)
class Share:
    """The events with a sequence number past `after`, and not past `position`."""

    after: int
    position: int
    rows: int
    #: For a source that is read in place: its files, each after the sequence number of its first row.
    files: tuple[tuple[int, PinnedFile], ...] = ()
    #: The sequence numbers of its rows whose ID came earlier.
    repeats: tuple[Part, ...] = ()
    #: With all their columns, where that is known.
    event_bytes: int = 0


@dataclass(frozen=True)
class Events:
    source: Source
    #: None for the event log.
    place: Location | None
    columns: Mapping[str, DType]
    since: int | None
    until: int | None

    def only(self, names: Sequence[str]) -> "Events":
        return replace(self, columns={name: self.columns[name] for name in names})

    def scan(self, site: Site, share: Share) -> Iterator[pa.Table]:
        """Tables of `columns`, TIME and SEQUENCE, none of them empty, in sequence order."""
        repeats = [site.shelf.get(part)[SEQUENCE].to_numpy() for part in share.repeats]
        for table in self._tables(site.log, share):
            if repeats:
                table = table.filter(~np.isin(table[SEQUENCE].to_numpy(), np.concatenate(repeats)))
            if len(table):
                yield table

    def _tables(self, log: EventLog, share: Share) -> Iterator[pa.Table]:
        source, columns, since, until = self.source, self.columns, self.since, self.until
        if self.place is None:
            yield from log.scan(source, columns, position=share.position, after=share.after, since=since, until=until)
            return
        for first, file in share.files:
            rows = range(share.after + 1 - first, share.position + 1 - first)
            yield from read_file(source, self.place, file, first, rows, columns, since, until)

    def runs(self, pin: Pin, log: EventLog) -> list[Share]:
        """A share for each file that may hold some."""
        if self.place is not None:
            firsts = accumulate([file.rows for file in pin.files], initial=1)
            # Which row of an ID is the first is settled among all of them.
            since, until = (None, None) if self.source.id else (self.since, self.until)
            return [
                Share(first - 1, first - 1 + file.rows, file.rows, ((first, file),))
                for first, file in zip(firsts, pin.files, strict=False)
                if file.overlaps(since, until)
            ]
        files = log.files(self.source.name, position=pin.position)
        return [
            Share(file.span[0] - 1, file.span[1], file.rows, event_bytes=file.memory_bytes // file.rows)
            for file in files
            if file.rows and self._may_lie_in(file.min_time, file.max_time)
        ]

    def _may_lie_in(self, first: int | None, last: int | None) -> bool:
        too_old = self.since is not None and last is not None and last < self.since
        return not (too_old or (self.until is not None and first is not None and first >= self.until))

    def bytes_of_one(self, site: Site, runs: Sequence[Share]) -> int:
        """A guess, if they hold text."""
        cells = WORD_BYTES * (2 + sum(getattr(dtype, "width", 1) for dtype in self.columns.values()))
        if DType.STR not in self.columns.values() or sum(run.rows for run in runs) <= _FEW_ROWS:
            return cells
        if self.place is None:
            return max(cells, *(run.event_bytes for run in runs))
        table = next(replace(self, since=None, until=None).scan(site, runs[0]), None)
        return cells if table is None else max(cells, int(table.nbytes // len(table)))


def share_out(runs: Sequence[Share], size: int) -> tuple[Share, ...]:
    """Small files go together. A large one of the user's is cut up, while the log's are read whole."""
    shares: list[Share] = []
    for run in runs:
        count = max(1, round(run.rows / size)) if run.files else 1
        if shares and count == 1 and (last := shares[-1]).rows + run.rows <= size:
            shares[-1] = Share(last.after, run.position, last.rows + run.rows, last.files + run.files)
            continue
        edges = [*(run.after + run.rows * number // count for number in range(count)), run.position]
        shares += [Share(edges[number], edges[number + 1], run.rows // count, run.files) for number in range(count)]
    return tuple(shares)
