"""What a task hands back: small, and plain enough to be kept as JSON for a run that resumes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fulmen.jobs.backfill.space.shelf import Piece
from fulmen.jobs.backfill.sweeps.records import ROW, Records, statuses_in
from fulmen.operators.status import NULL


@dataclass(frozen=True, order=True)
class Failure:
    """The rows for which one value is not ready."""

    #: The first of them, from 0.
    row: int
    cause: str
    count: int


@dataclass(frozen=True)
class Receipt:
    pieces: tuple[Piece, ...] = ()
    #: By the ID of the node.
    failures: dict[str, Failure] = field(default_factory=dict)
    #: For the user to read.
    warnings: tuple[str, ...] = ()
    #: How many it stands for.
    tasks: int = 1


def failures_in(records: Records) -> dict[str, Failure]:
    statuses, failures = statuses_in(records.words, records.form), {}
    for place in np.flatnonzero(statuses.max(axis=0, initial=0) > NULL).tolist():
        failed = np.flatnonzero(statuses[:, place] > NULL)
        first = failed[records.words[failed, ROW].argmin()]
        cause = records.causes[statuses[first, place]]
        failures[records.form.ids[place]] = Failure(int(records.words[first, ROW]), cause, len(failed))
    return failures


def together(receipts: Iterable[Receipt]) -> Receipt:
    """Of tasks that had different rows."""
    pieces, failures, warnings = list[Piece](), dict[str, Failure](), list[str]()
    for receipt in receipts:
        pieces += receipt.pieces
        warnings += receipt.warnings
        for id, failure in receipt.failures.items():
            if known := failures.get(id):
                first = min(known, failure)
                failure = Failure(first.row, first.cause, known.count + failure.count)
            failures[id] = failure
    return Receipt(tuple(pieces), failures, tuple(warnings))
