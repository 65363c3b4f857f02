"""Marks plain functions as kernels, to be compiled by Numba on first use.

Authoring imports the operator families for their type rules and must not load Numba, so nothing here does until a
kernel is called.
"""

import hashlib
import threading
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

# A kernel's annotations are its one compiled signature: the metadata is (dtype, dimensions, writable).
Ints = Annotated[NDArray[np.int64], np.int64, 1, True]
Bytes = Annotated[NDArray[np.uint8], np.uint8, 1, True]
Slots = Annotated[NDArray[np.uint32], np.uint32, 1, True]
Cells = Annotated[NDArray[np.int64], np.int64, 2, True]
Statuses = Annotated[NDArray[np.uint8], np.uint8, 2, True]
Ranks = Annotated[NDArray[np.uint32], np.uint32, 2, True]
Floats = Annotated[NDArray[np.float64], np.float64, 2, True]
FrozenInts = Annotated[NDArray[np.int64], np.int64, 1, False]
Blob = Annotated[NDArray[np.uint8], np.uint8, 1, False]

F = TypeVar("F", bound=Callable[..., Any])

_unregistered: list[Callable[..., Any]] = []
_compiling = threading.RLock()


def inline(function: F) -> F:
    """Lets kernels call this function. Its body is compiled into theirs."""
    _unregistered.append(function)
    return function


class Kernel(Generic[F]):
    """A function that runs as machine code, without the GIL, and allocates nothing."""

    def __init__(self, function: F, variant: str = "") -> None:
        # Numba names a cache file after the function and checks only that function's own source file. The name
        # therefore tells the variants of one template apart, and changes with any code that might be inlined.
        function.__qualname__ = f"{function.__name__}_{variant}_{_source_fingerprint()}"
        self._function = function

    @cached_property
    def run(self) -> F:
        from fulmen.operators import native

        with _compiling:
            while _unregistered:
                native.register(_unregistered.pop())
            return native.compile_kernel(self._function)

    def load(self) -> None:
        """Compiles now, or loads from the disk cache, so that no request has to."""
        _ = self.run


@cache
def _source_fingerprint() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted([*package.glob("operators/*.py"), *package.glob("planner/*.py")]):
        source = path.read_bytes()
        if b"operators.jit" in source or path.parent.name == "operators":
            digest.update(source)
    return digest.hexdigest()[:10]
