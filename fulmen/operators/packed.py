"""Lists, maps and vectors inside kernels. Each is one byte string in the pool, and its cell is that string's code.

So it is computed and stored once, however many features read it. It holds no code, so it means the same in any pool.

A vector is its floats. A list or a map is a word that counts its entries, the entries, and then the bytes of its items
if those are pooled themselves. An entry is two words: an item, and a count. A pooled item is the place of its bytes
and their length. A map is sorted by item. In a list the count is 1, or 0 for a null.

No bytes at all are an empty list or map. They are safe to read as a vector too, since a full pool hands them out.
"""

from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import float_from_cell, load_word, store_word
from fulmen.operators.text import Pool, copy_bytes, intern, reserve, text_of

WORD_BYTES = 8
ENTRY_BYTES = 2 * WORD_BYTES
LENGTH_BITS = 32
LENGTH_MASK = (1 << LENGTH_BITS) - 1


@inline
def entry_count(packed: Bytes) -> int:
    return load_word(packed, 0) if len(packed) else 0


@inline
def head_bytes(entries: int) -> int:
    """The size of a list or map without the bytes of its pooled items."""
    return WORD_BYTES + entries * ENTRY_BYTES if entries else 0


@inline
def item_at(packed: Bytes, entry: int) -> int:
    return load_word(packed, WORD_BYTES + entry * ENTRY_BYTES)


@inline
def count_at(packed: Bytes, entry: int) -> int:
    return load_word(packed, 2 * WORD_BYTES + entry * ENTRY_BYTES)


@inline
def bytes_at(packed: Bytes, entry: int) -> Bytes:
    item = item_at(packed, entry)
    start = item >> LENGTH_BITS
    return packed[start : start + (item & LENGTH_MASK)]


@inline
def number_at(vector: Bytes, place: int) -> float:
    return float_from_cell(load_word(vector, place * WORD_BYTES))


@inline
def put_entry(draft: Bytes, entry: int, item: int, count: int) -> None:
    """Entries are put in order, so the last one leaves their number in the first word."""
    store_word(draft, 0, entry + 1)
    store_word(draft, WORD_BYTES + entry * ENTRY_BYTES, item)
    store_word(draft, 2 * WORD_BYTES + entry * ENTRY_BYTES, count)


@inline
def put_pooled_entry(draft: Bytes, entry: int, item: Bytes, count: int, end: int) -> int:
    """Puts the item's bytes at `end`, and returns where they stop."""
    put_entry(draft, entry, end << LENGTH_BITS | len(item), count)
    copy_bytes(item, draft[end:])
    return end + len(item)


@inline
def intern_entries(pool: Pool, cells: Ints, counts: Ints, is_pooled: bool) -> int:
    """The code of the list or map with these items and counts."""
    end = size = head_bytes(len(cells))
    if is_pooled:
        for cell in cells:
            size += len(text_of(pool, cell))
    draft = reserve(pool, size)
    if len(draft) < size:
        return 0
    for entry in range(len(cells)):
        if is_pooled:
            end = put_pooled_entry(draft, entry, text_of(pool, cells[entry]), counts[entry], end)
        else:
            put_entry(draft, entry, cells[entry], counts[entry])
    return intern(pool, draft)
