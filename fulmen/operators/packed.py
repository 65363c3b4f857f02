"""Lists, maps and vectors inside kernels. Each is one byte string in the pool, and its cell is that string's code.

So it is computed and stored once, however many features read it. It holds no code, so it means the same in any pool.

A vector is its floats. A list or a map is a word that counts its entries, the entries, and then the bytes of its items
if those are pooled themselves. An entry is two words: an item, and a count. A pooled item is the place of its bytes
and their length. A map is sorted by item. In a list the count is 1, or 0 for a null.

No bytes at all are an empty list or map. They are safe to read as a vector too, since a full pool hands them out.
"""

WORD_BYTES = 8
ENTRY_BYTES = 2 * WORD_BYTES
LENGTH_BITS = 32
LENGTH_MASK = (1 << LENGTH_BITS) - 1
