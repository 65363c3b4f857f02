"""The records of the online store in LMDB.

    format                                   the format version, as text
    moving                                   present once another file is about to take this one's place
    <source> a                               the source's state
    <source> r <space> 00000000              the next chunk ID
    <source> r <space> <index> c <chunk ID>  a chunk, which never changes
    <source> r <space> <index> h <key>       a key's head

Prefixes are whole words, so that values stay aligned and are read where they lie.
"""

import hashlib
import json
import struct
from functools import cache, lru_cache
from typing import NamedTuple

from fulmen.planner.reader import Index

ONLINE_FORMAT = 1
FORMAT_KEY = b"format"
MOVING_KEY = b"moving"

#: Big-endian, so that new chunks go to the end of their index's.
CHUNK_ID = struct.Struct(">q")

#: LMDB takes 511 bytes, prefixes included.
LONGEST_PLAIN_KEY = 256
_NAME_BYTES = 7


class IndexKeys(NamedTuple):
    next_id: bytes
    heads: bytes
    chunks: bytes


@cache
def state_key(source: str) -> bytes:
    return _name_hash(source) + b"a"


def space_prefix(source: str, space: str = "") -> bytes:
    """With no space, what all of the source's spaces start with."""
    return _name_hash(source) + b"r" + bytes.fromhex(space)


@lru_cache(maxsize=1024)
def index_keys(space: str, index: Index) -> IndexKeys:
    prefix = space_prefix(index.source, space)
    own = prefix + _name_hash(*index.key)
    return IndexKeys(prefix + bytes(8), own + b"h", own + b"c")


def stored_key(key: bytes) -> bytes:
    if len(key) <= LONGEST_PLAIN_KEY:
        return key
    # The result is longer than any plain key, so none can be mistaken for it.
    return key[:LONGEST_PLAIN_KEY] + hashlib.sha256(key).digest()


def _name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).digest()[:_NAME_BYTES]
