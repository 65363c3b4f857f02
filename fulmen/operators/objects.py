"""Lets a kernel find the bytes of Python's `bytes` and `memoryview` objects by itself.

A store answers with one such object for each record. Asking Python where each lies takes longer than reading the
record, so a kernel gets `id(records)` of a tuple of them and looks into the objects. They cannot change and the caller
holds the tuple, so this needs no GIL. The places of the fields are found by searching objects of known contents.
"""

import numpy as np

from fulmen.operators.jit import Ints, inline
from fulmen.operators.machine import address_of, words_at
from fulmen.operators.values import WORD_BYTES

#: A kernel that is cached on disk cannot hold the addresses of the types, so it takes this as an argument.
BUFFER_TYPES = np.array([id(bytes), id(memoryview)], np.int64)


def _place_of(word: int, holder: object) -> int:
    """The first word of the object's struct that has this value, leaving out its count of references."""
    words: list[int] = words_at(id(holder), holder.__sizeof__() // WORD_BYTES).tolist()
    return words.index(word, 1)


_SAMPLE = np.zeros(1009, np.uint8)
_TYPE = _place_of(id(bytes), b"")
_FIRST_ITEM = _place_of(id(_SAMPLE), (_SAMPLE,))
_BYTES_SIZE, _BYTES_START = _place_of(_SAMPLE.size, _SAMPLE.tobytes()), bytes.__basicsize__ - 1
_VIEW_ADDRESS, _VIEW_SIZE = _place_of(address_of(_SAMPLE), _SAMPLE.data), _place_of(_SAMPLE.size, _SAMPLE.data)


@inline
def bytes_of_item(items: int, number: int, types: Ints) -> tuple[int, int]:
    """The address and the size of an item's bytes, given the `id` of its tuple.

    A view has to be contiguous. An object of any other type counts as empty.
    """
    item = words_at(items, _FIRST_ITEM + number + 1)[_FIRST_ITEM + number]
    fields = words_at(item, _VIEW_SIZE + 1)
    if fields[_TYPE] == types[0]:
        return item + _BYTES_START, fields[_BYTES_SIZE]
    if fields[_TYPE] == types[1]:
        return fields[_VIEW_ADDRESS], fields[_VIEW_SIZE]
    return 0, 0
