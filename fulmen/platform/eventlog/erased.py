"""Remembers which entities were erased, so that loading their file again does not bring them back.

Only a salted SHA-256 digest of an entity's values is stored. It can confirm a guess, but no value can be read from it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.platform.eventlog.hashing import Hashes, hash_rows
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.schema import erased

_WORD = np.dtype("<u8")
#: A digest starts with this many bits of a quick hash, so that most rows are ruled out before the slow one.
_QUICK_BITS = 12
_SLOW_BITS = 64 - _QUICK_BITS


class ErasedEntities:
    """Those of one source, as a transaction saw them. It is false if there are none."""

    def __init__(self, manifest: ManifestTransaction, source: str) -> None:
        self._source, self._salt = source, f"{manifest.head.id} {source} ".encode()
        pieces = defaultdict(list)
        query = sa.select(erased.c["columns"], erased.c.digests).where(erased.c.source == source)
        for columns, digests in manifest.connection.execute(query):
            pieces[tuple(columns)].append(digests)
        self._digests = {columns: np.frombuffer(b"".join(parts), _WORD) for columns, parts in pieces.items()}

    def __bool__(self) -> bool:
        return bool(self._digests)

    def are_known_by(self, column: str) -> bool:
        return any(column in columns for columns in self._digests)

    def matches(self, rows: pa.Table) -> NDArray[np.bool_]:
        """Which rows belong to an erased entity."""
        found = np.zeros(rows.num_rows, np.bool_)
        for columns, digests in self._digests.items():
            if set(columns) <= set(rows.column_names):
                hashes = hash_rows(rows, columns)
                candidates = np.unique(hashes[np.isin(hashes >> _SLOW_BITS, digests >> _SLOW_BITS)])
                found |= np.isin(hashes, candidates[np.isin(self._digested(candidates), digests)])
        return found

    def add(self, manifest: ManifestTransaction, entities: pa.Table) -> None:
        """Each row is an entity, with all the values that its rows have."""
        columns = tuple(sorted(entities.column_names))
        digests = self._digested(hash_rows(entities, columns))
        self._insert(manifest, columns, np.setdiff1d(digests, self._digests.get(columns, digests[:0])))

    def forget(self, manifest: ManifestTransaction, rows: pa.Table) -> None:
        """The entities of these rows have been brought back on purpose."""
        rows = rows.filter(self.matches(rows))
        if not rows.num_rows:
            return
        stored = ErasedEntities(manifest, self._source)._digests
        manifest.connection.execute(erased.delete().where(erased.c.source == self._source))
        for columns, digests in stored.items():
            if set(columns) <= set(rows.column_names):
                digests = np.setdiff1d(digests, self._digested(np.unique(hash_rows(rows, columns))))
            self._insert(manifest, columns, digests)

    def _insert(self, manifest: ManifestTransaction, columns: Sequence[str], digests: Hashes) -> None:
        if len(digests):
            row = {"source": self._source, "columns": list(columns), "digests": digests.astype(_WORD).tobytes()}
            manifest.connection.execute(erased.insert(), row)

    def _digested(self, hashes: Hashes) -> Hashes:
        words = hashes.astype(_WORD).view("V8").tolist()
        slow = np.frombuffer(b"".join(hashlib.sha256(self._salt + word).digest()[:8] for word in words), _WORD)
        return np.asarray((hashes >> _SLOW_BITS << _SLOW_BITS) | (slow >> _QUICK_BITS), np.uint64)
