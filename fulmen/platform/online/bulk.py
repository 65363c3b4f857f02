"""Reads the chunks of many keys at once, with no Python for each: a ranking request has hundreds."""

from collections.abc import Callable
from itertools import repeat
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulmen.planner.chunks.memory import DamagedRecordError, Located, locate
from fulmen.planner.reader import Fetch
from fulmen.platform.online import heads
from fulmen.platform.online.layout import CHUNK_ID, LONGEST_PLAIN_KEY, IndexKeys

#: With fewer keys, setting up the arrays costs more than a loop.
FEWEST_KEYS = 24

_NO_HEAD = bytes(heads.WORD.size)
_DIRECTORY = slice(heads.WORD.size + heads.LONG_HISTORY_CHUNKS * heads.ENTRY_BYTES)


def read_in_bulk(
    get: Callable[..., Any], prefixes: IndexKeys, fetch: Fetch, watermark: int
) -> tuple[Located, NDArray[np.int64]] | None:
    """The chunks and each key's span among them. None if some key needs more care: see `heads.choose`."""
    if max(map(len, fetch.keys)) > LONGEST_PLAIN_KEY:
        return None
    found = list(map(get, map(prefixes.heads.__add__, fetch.keys), repeat(_NO_HEAD)))
    directories: list[Any] = list(map(getitem, found, repeat(_DIRECTORY)))
    sizes, odd_bytes = np.divmod(np.fromiter(map(len, directories), np.int64, len(found)), heads.WORD.size)
    if odd_bytes.any() or not sizes.all():
        raise DamagedRecordError
    words = np.frombuffer(b"".join(directories), np.int64)
    starts = sizes.cumsum() - sizes
    counts = words[starts]
    if counts.max() > heads.LONG_HISTORY_CHUNKS:
        return None
    if (sizes <= counts * heads.ENTRY_WORDS).any():
        raise DamagedRecordError

    owners = np.repeat(np.arange(len(found)), counts)
    numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    entries = starts[owners] + 1 + numbers * heads.ENTRY_WORDS
    since, until = np.array(fetch.since)[owners], np.array(fetch.until)[owners]
    first_times = words[entries + heads.FIRST_TIME]
    if not fetch.with_previous:
        reaches = words[entries + heads.LAST_TIME] >= since
    elif (words[entries + heads.LAST_SEQUENCE] > watermark).any():
        return None
    else:
        reaches = (numbers == counts[owners] - 1) | (np.roll(first_times, -1) >= since)
    wanted = reaches & (first_times < until)
    owners, ids = owners[wanted], words[entries[wanted] + heads.ID]

    is_tail = ids == heads.TAIL_ID
    tail_starts = (heads.WORD.size + counts[owners[is_tail]] * heads.ENTRY_BYTES).tolist()
    with_tails = map(found.__getitem__, owners[is_tail].tolist())
    tails = locate(list(map(getitem, with_tails, map(slice, tail_starts, repeat(None)))))
    stored = list(map(get, map(prefixes.chunks.__add__, map(CHUNK_ID.pack, ids[~is_tail].tolist()))))
    if not all(stored):
        return None
    chunks, addresses = locate(stored), np.empty(len(ids), np.int64)
    addresses[is_tail], addresses[~is_tail] = tails.addresses, chunks.addresses
    bounds = owners.searchsorted(np.arange(len(found) + 1))
    return Located(addresses, (tails, chunks)), np.column_stack([bounds[:-1], bounds[1:]])
