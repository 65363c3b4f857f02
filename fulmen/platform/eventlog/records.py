"""What goes into the event log, and what it tells of itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import INT_MIN, SECOND, DType
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.source import Source

MAX_EXAMPLES = 10
#: How far a sender's clock may run ahead of the writer's.
MAX_CLOCK_SKEW = 60 * SECOND


@dataclass(frozen=True)
class BatchPart:
    """Some rows of a batch: the source's `input_columns`, in their canonical types."""

    #: An exception from an iterable aborts the whole batch.
    rows: pa.Table | Iterable[pa.Table]
    #: A source takes the rows of one receipt once. None: they always count.
    receipt: str | None = None
    #: Of the content. A known receipt with another digest is a conflict.
    digest: str | None = None
    #: In microseconds, for how long at least the receipt is remembered. None is for ever.
    receipt_lifetime: int | None = None
    #: Of the bytes that the rows were read from. If that is the known receipt's, `digest` may differ.
    bytes_digest: str | None = None


@dataclass(frozen=True)
class PartOutcome:
    #: False if its receipt was known.
    counted: bool
    #: Added by this call.
    rows: int = 0
    #: Rows left out, since an earlier one has their id.
    repeated_ids: int = 0
    #: Those of them that do not equal that earlier row.
    differing_ids: int = 0
    differing_examples: list[Any] = field(default_factory=list)
    #: What the part added when it first counted.
    first_rows: int = 0


@dataclass(frozen=True)
class Appended:
    parts: list[PartOutcome]
    #: None if it added no row.
    batch: "Batch | None" = None

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def repeated_ids(self) -> int:
        return sum(part.repeated_ids for part in self.parts)

    @property
    def differing_ids(self) -> int:
        return sum(part.differing_ids for part in self.parts)

    @property
    def differing_examples(self) -> list[Any]:
        return [example for part in self.parts for example in part.differing_examples][:MAX_EXAMPLES]


@dataclass(frozen=True)
class Batch:
    """One commit. Its random ID tells it from a batch that another log has at the same position."""

    id: str
    last_sequence: int


@dataclass(frozen=True)
class Erasure:
    source: str
    #: By column, each value as it would be written on the command line.
    entity: dict[str, str]


@dataclass(frozen=True)
class LogFile:
    #: Relative to the log, with forward slashes.
    path: str
    rows: int
    memory_bytes: int
    min_time: int | None
    max_time: int | None
    #: Zero until the file is committed.
    first_sequence: int = 0
    last_sequence: int = 0
    #: Set on a file as its writer left it, whose row `i` has the sequence number `first_sequence + i`. A file that has
    #: been merged or rewritten has both as columns.
    ingested_at: int | None = None
    #: The first and last sequence numbers to read, where that is not the whole file.
    clip: tuple[int, int] | None = None

    @property
    def span(self) -> tuple[int, int]:
        return self.clip or (self.first_sequence, self.last_sequence)

    def clipped(self, rows: pa.Table) -> pa.Table:
        """Of all the file's rows, those in its span."""
        if self.clip is None:
            return rows
        start, stop = rows[SEQUENCE].to_numpy().searchsorted([self.clip[0], self.clip[1] + 1])
        return rows.slice(start, stop - start)


def progress_of(times: pa.ChunkedArray, ingested: pa.ChunkedArray, known: int | None = None) -> int | None:
    """How far some rows take their source: the latest of their times, or `known` if that is later.

    No row takes it past the row's own ingest. One that is ahead by at most MAX_CLOCK_SKEW counts as dated at its
    ingest. One that is further ahead has a wrong date, says nothing of which rows have arrived, and is left out.
    """
    times, ingested = times.cast(pa.int64()), ingested.cast(pa.int64())
    is_plausible = pc.less_equal(times, pc.add(ingested, MAX_CLOCK_SKEW))
    newest = pc.max(pc.min_element_wise(times, ingested).filter(is_plausible)).as_py()
    return max((moment for moment in (known, newest) if moment is not None), default=None)


@dataclass(frozen=True)
class Contents:
    """What the log holds of one source."""

    source: str
    time: str | None
    #: Every column that any batch has had, but the time column.
    columns: dict[str, DType]
    latest: Batch
    id: str | None = None
    rows: int = 0
    #: How far the source has come: see `progress_of`.
    newest: int | None = None
    #: Changes when stored rows are erased or given another meaning, so that what derives from them is rebuilt.
    generation: int = 0
    #: Rows before this time may be gone. None: all are here.
    purged_before: int | None = None
    #: When that last moved.
    purged_at: int | None = None
    #: What `purged_before` was when rows were last removed.
    dropped_before: int | None = None

    @property
    def whole_since(self) -> int:
        """`purged_before`, in a form that can be compared with any time."""
        return INT_MIN if self.purged_before is None else self.purged_before

    def has_shape_of(self, source: Source) -> bool:
        return (self.time, self.id) == (source.time, source.id)

    def check(self, source: Source) -> None:
        """Refuses a declaration under which the stored rows would mean something else."""
        for option, stored, declared in (("time", self.time, source.time), ("id", self.id, source.id)):
            if stored != declared:
                raise InputError(
                    f"{source.name} is stored with {option}={stored!r} but declared with {option}={declared!r}. "
                    "If a release has just changed that, try again, after `fulmen compact` if it was interrupted."
                )
        for name, dtype in source.input_columns.items():
            if self.columns.get(name, dtype) != dtype:
                raise InputError(
                    f'Column "{name}" of {source.name} is stored as {self.columns[name]} but declared as {dtype}. '
                    "Restore the declaration, or declare a source under a new name and ingest into that."
                )
