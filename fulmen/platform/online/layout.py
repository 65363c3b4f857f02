"""The records of the online store.

    format                        the format version, as text
    next-chunk                    the next chunk ID
    s <source> w                  the watermark: the last batch applied to every index of the source
    s <source> i <index>          the index's key columns; present once it is built
    s <source> h <index> <key>    a key's head
    s <source> c <chunk ID>       a chunk, which never changes

A head is int64 words: the number of entries, the entries in time order, then the tail, if the key has one. The tail
is a small chunk of the newest rows, and the last entry describes it.
"""

import hashlib
import json
import struct
from functools import cache
from typing import NamedTuple

from fulmen.planner.reader import Index

ONLINE_FORMAT = 1
FORMAT_KEY = b"format"
NEXT_CHUNK_KEY = b"next-chunk"

WORD = struct.Struct("=q")
#: The last sequence number applied, and the ID of its batch.
WATERMARK = struct.Struct("=q32s")
#: Big-endian, so that new chunks go to the end of their source's records.
CHUNK_ID = struct.Struct(">q")

#: The words of an entry.
FIRST_TIME, LAST_TIME, ROWS, ID = range(4)
ENTRY_WORDS = 4
TAIL_ID = 0
TAIL_ROWS = 128

#: LMDB takes 511 bytes, prefixes included.
_LONGEST_PLAIN_KEY = 255


class SourceKeys(NamedTuple):
    everything: bytes
    watermark: bytes
    indexes: bytes
    chunks: bytes


class IndexKeys(NamedTuple):
    watermark: bytes
    built: bytes
    heads: bytes
    chunks: bytes


@cache
def source_keys(source: str) -> SourceKeys:
    prefix = b"s" + _name_hash(source)
    return SourceKeys(prefix, prefix + b"w", prefix + b"i", prefix + b"c")


@cache
def index_keys(index: Index) -> IndexKeys:
    source = source_keys(index.source)
    name = _name_hash(*index.key)
    return IndexKeys(source.watermark, source.indexes + name, source.everything + b"h" + name, source.chunks)


def head_key(prefix: bytes, key: bytes) -> bytes:
    if len(key) <= _LONGEST_PLAIN_KEY:
        return prefix + key
    # The result is longer than any plain key, so none can be mistaken for it.
    return prefix + key[:_LONGEST_PLAIN_KEY] + hashlib.sha256(key).digest()


def _name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).digest()[:8]
