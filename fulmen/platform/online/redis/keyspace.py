"""The names of the store's keys. A source is cut into shards, each of which lies in one slot of a cluster.

    <prefix>:{<tag>}:<source>                        a shard's marker, a hash: see markers.py
    <marker>:<space>:<index>:<key>                   a hash of the key's head, and of its chunks by ID
    <marker>:<space>:retired:<chunk ID>              a chunk that was replaced, kept a while for requests under way
    <marker>:<space>:keys:                           a hash of every <index>:<key>, so that a lost one is noticed
    <marker>:lock                                    in the first shard: who writes the source

Tags are four digits; <source> and <index> are hashes of the names, in hexadecimal.
"""

import hashlib
import json
import re
from binascii import crc_hqx
from collections.abc import Sequence
from functools import cache
from itertools import count
from zlib import crc32

from fulmen.platform.online.redis.address import Address

#: The most primaries that a cluster can put to use. A lookup of many keys, and a commit, make a call for each.
CLUSTER_SHARDS = 64
_SLOTS = 16384
_NAME_DIGITS = 16
#: In a pattern, the hash of any name.
ANY_NAME = b"?" * _NAME_DIGITS


class Keyspace:
    """Those of one source."""

    def __init__(self, address: Address, name: bytes) -> None:
        """`name` is the hash of the source's."""
        prefix = address.prefix.encode()
        tags = _tags(CLUSTER_SHARDS if address.is_cluster else 1)
        #: By shard.
        self.markers = [b"%s:{%s}:%s" % (prefix, tag, name) for tag in tags]
        self.any_marker = b"%s:{????}:%s" % (prefix, name)
        self._shards = {marker: shard for shard, marker in enumerate(self.markers)}

    def shard_of(self, key: bytes) -> int:
        return crc32(key) % len(self.markers)

    def by_shard(self, keys: Sequence[bytes]) -> dict[int, list[int]]:
        """The positions of each shard's keys."""
        if len(self.markers) == 1:
            return {0: list(range(len(keys)))}
        found: dict[int, list[int]] = {}
        for number, key in enumerate(keys):
            found.setdefault(self.shard_of(key), []).append(number)
        return found

    def pattern(self, start: bytes) -> bytes:
        """For SCAN: the keys that go on like this after their marker."""
        return self.any_marker + start + b"*"

    def split(self, name: bytes) -> tuple[int, bytes] | None:
        """The shard of a key that matched a pattern, and what follows its marker."""
        size = len(self.any_marker)
        shard = self._shards.get(name[:size])
        return None if shard is None else (shard, name[size:])


def place_of(suffix: bytes) -> tuple[bytes, bool] | None:
    """By what follows a key's marker: its space, and whether it is a retired chunk. The lock has no place."""
    found = re.match(rb":([^:]+):([^:]+):", suffix)
    return (found[1], found[2] == b"retired") if found else None


@cache
def name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:_NAME_DIGITS].encode()


@cache
def _tags(shards: int) -> list[bytes]:
    """One in each equal range of slots, so that nodes with equal ranges get equal shares."""
    found: dict[int, bytes] = {}
    numbers = count()
    while len(found) < shards:
        tag = b"%04d" % next(numbers)
        found.setdefault(crc_hqx(tag, 0) % _SLOTS * shards // _SLOTS, tag)
    return [found[shard] for shard in range(shards)]
