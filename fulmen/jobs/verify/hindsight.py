"""Computing single requests from the event log as their replica saw it, and as it is now."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.reader import Chunked
from fulmen.operators.types import DType
from fulmen.planner.chunks.memory import locate
from fulmen.planner.keys import encode_keys
from fulmen.planner.reader import Fetch, History, Index
from fulmen.platform.eventlog import EventLog
from fulmen.platform.source import Source


class Hindsight:
    """A Reader that loads whole histories, of only the keys that it is asked for, and can hide their later rows."""

    def __init__(
        self,
        log: EventLog,
        position: int,
        sources: Mapping[str, Source],
        lookups: Mapping[Index, Mapping[str, DType]],
    ) -> None:
        self._log, self._position, self._sources, self._lookups = log, position, sources, lookups
        self._chunks: dict[Index, dict[bytes, list[memoryview]]] = defaultdict(dict)
        #: By source. One that is not named is seen whole.
        self.watermarks: Mapping[str, int] = {}

    def read(self, fetches: Sequence[Fetch]) -> list[History]:
        return [self._answer(fetch) for fetch in fetches]

    def _answer(self, fetch: Fetch) -> History:
        known = self._chunks[fetch.lookup]
        if lacking := [key for key in fetch.keys if key not in known]:
            known |= {key: [] for key in lacking} | self._load(fetch.lookup, lacking)
        bounds = np.cumsum([0, *(len(known[key]) for key in fetch.keys)])
        chunks = locate([chunk for key in fetch.keys for chunk in known[key]])
        watermark = self.watermarks.get(fetch.lookup.source, self._position)
        return History(chunks, np.column_stack([bounds[:-1], bounds[1:]]), watermark)

    def _load(self, index: Index, keys: list[bytes]) -> dict[bytes, list[memoryview]]:
        wanted, parts = pa.array(keys, pa.large_binary()), []
        for rows in self._log.scan(self._sources[index.source], self._lookups[index], position=self._position):
            parts.append(
                rows.filter(pc.is_in(encode_keys([rows[name] for name in index.key]), wanted)) if index.key else rows
            )
        return Chunked.of(parts, index.key).by_key()
