"""The heads and chunks of one index, as a writer reads and changes them."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fulmen.planner.chunks.memory import check_lengths
from fulmen.planner.reader import Index
from fulmen.platform.online.heads import WORD, check_head
from fulmen.platform.online.protocol import Changes
from fulmen.platform.online.redis.claim import Argument, Claim
from fulmen.platform.online.redis.keyspace import name_hash
from fulmen.platform.online.redis.scripts import GET, WRITE

#: How long a request that has seen a chunk's ID can still read the chunk, once it is replaced.
RETIRED_MILLISECONDS = 30_000

_HEAD = b"head"
_HEADS_AT_ONCE = 4096
_CHUNKS_AT_ONCE = 512


class RedisRecords:
    def __init__(self, claim: Claim, space: str, index: Index) -> None:
        self._claim = claim
        self._place = space.encode(), name_hash(*index.key)
        # Among 2**62, the ranges that writers draw do not meet, and no counter can be lost with a server.
        self._next_id = 1 + secrets.randbits(62)

    def keys(self) -> Iterator[list[bytes]]:
        start = b":%s:%s:" % self._place
        seen: set[bytes] = set()
        for found in self._claim.scan(start):
            if keys := list({suffix[len(start) :] for _, suffix in found} - seen):
                seen.update(keys)
                yield keys

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        heads = self._get([(key, _HEAD) for key in keys], _HEADS_AT_ONCE)
        for head in heads:
            if head is not None:
                check_head(head)
        return heads

    def chunks(self, wanted: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        chunks = self._get([(key, WORD.pack(chunk_id)) for key, chunk_id in wanted], _CHUNKS_AT_ONCE)
        check_lengths([chunk for chunk in chunks if chunk is not None])
        return chunks

    def new_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count

    def write(self, changes: Changes) -> None:
        going: dict[bytes, list[bytes]] = defaultdict(list)
        coming: dict[bytes, list[bytes]] = defaultdict(list)
        for key, chunk_id in changes.removed:
            going[key].append(WORD.pack(chunk_id))
        for key, chunk_id, chunk in changes.added:
            coming[key] += WORD.pack(chunk_id), chunk

        def items() -> Iterator[tuple[int, Sequence[Argument], int]]:
            for key, head in changes.heads:
                old, new = going.get(key, ()), coming.get(key, ())
                arguments: list[Argument] = [key, head or b"", len(old), len(new) // 2, *old, *new]
                yield self._claim.keys.shard_of(key), arguments, len(head or b"") + sum(map(len, new))

        self._claim.run_for_each(WRITE, (*self._place, RETIRED_MILLISECONDS), items())

    def _get(self, fields: Sequence[tuple[bytes, bytes]], at_once: int) -> list[bytes | None]:
        values: list[bytes | None] = [None] * len(fields)
        for start in range(0, len(fields), at_once):
            some = fields[start : start + at_once]
            shards = self._claim.keys.by_shard([key for key, _ in some])
            calls = [
                (shard, (*self._place, *(part for number in numbers for part in some[number])))
                for shard, numbers in shards.items()
            ]
            for numbers, reply in zip(shards.values(), self._claim.run(GET, calls), strict=True):
                for number, value in zip(numbers, reply.value, strict=True):
                    values[start + number] = value
        return values
