"""Turns the memory setting into the sizes of the pieces of work.

Half of it is for the tasks that run at once, and half for what waits between them and for the result.
"""

import os
from dataclasses import dataclass

from fulmen.platform.settings import Settings

_MEGABYTE = 1 << 20
_DEFAULT_MEGABYTES = 2048
_MEGABYTES_FOR_A_CORE = 256
_FEWEST_MEGABYTES_FOR_A_THREAD = 64

#: Work is cut into about this many pieces, so that cores share it evenly, unless they would be too small to pay.
_PIECES = 32
_FEWEST_ROWS = 1 << 15
_FEWEST_EVENTS = 1 << 18
_MOST_ROWS = 1 << 20
#: Arrow's text arrays end at 2 GiB.
_MOST_TASK_BYTES = 2 << 30

#: An event is held as it was read, in order and in chunks, beside the arrays that sort it.
_COPIES_OF_AN_EVENT = 4
_BYTES_TO_SORT_AN_EVENT = 64
#: A row is held as records, as columns, and on its way to a file.
_COPIES_OF_A_ROW = 3
#: Hashing is uneven, so a partition may be this many times its intended size.
_SLACK = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Budget:
    threads: int
    task_bytes: int
    shelf_bytes: int

    @staticmethod
    def of(settings: Settings) -> "Budget":
        megabytes = settings.backfill_megabytes or max(_DEFAULT_MEGABYTES, _MEGABYTES_FOR_A_CORE * cores())
        threads = max(1, min(cores(), int(megabytes // _FEWEST_MEGABYTES_FOR_A_THREAD)))
        total = int(megabytes * _MEGABYTE)
        return Budget(threads, min(total // 2 // threads, _MOST_TASK_BYTES), total // 2)

    def block_rows(self, rows: int, row_bytes: int) -> int:
        most = self.task_bytes // (_COPIES_OF_A_ROW * row_bytes)
        return _size(rows, _FEWEST_ROWS, min(most, _MOST_ROWS))

    def partition_rows(self, rows: int, row_bytes: int) -> int:
        return _size(rows, _FEWEST_ROWS, self.task_bytes // (_SLACK * 2 * row_bytes))

    def most_events(self, event_bytes: int) -> int:
        """How many a task can hold at once."""
        return max(1, self.task_bytes // (_COPIES_OF_AN_EVENT * event_bytes + _BYTES_TO_SORT_AN_EVENT))

    def partition_events(self, events: int, event_bytes: int) -> int:
        return _size(events, _FEWEST_EVENTS, self.most_events(event_bytes) // (_SLACK * 2))


def _size(total: int, fewest: int, most: int) -> int:
    return max(1, min(max(fewest, -(-total // _PIECES)), most))
