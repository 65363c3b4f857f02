import numpy as np

from fulmen.operators.jit import Cells, Ints, Kernel
from fulmen.operators.objects import BUFFER_TYPES, bytes_of_item


@Kernel
def _find(items: int, types: Ints, found: Cells) -> None:
    for number in range(len(found)):
        found[number, 0], found[number, 1] = bytes_of_item(items, number, types)


def test_a_kernel_finds_the_bytes_of_bytes_and_views_and_of_nothing_else():
    buffers = b"abc", bytes(70_000), memoryview(b"0123456789")[3:8], np.arange(5).data
    items, found = (*buffers, None, "text"), np.empty((6, 2), np.int64)
    _find.run(id(items), BUFFER_TYPES, found)
    arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    assert found.tolist() == [*([array.ctypes.data, len(array)] for array in arrays), [0, 0], [0, 0]]
