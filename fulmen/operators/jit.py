"""Marks plain functions as kernels, to be compiled by Numba on first use.

Authoring imports the operator families for their type rules and must not load Numba, so nothing here does until a
kernel is called.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType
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

    #: Working out the types of the arguments takes ten times as long as a small kernel runs. They all come from
    #: Fulmen's own code, so only the tests have them checked against the annotations.
    check_arguments = False

    def __init__(self, function: F, variant: str = "") -> None:
        self._function = function
        self.name = f"{function.__name__}_{variant}".strip("_")

    @cached_property
    def run(self) -> F:
        from fulmen.operators import native

        with _compiling:
            while _unregistered:
                native.register(_unregistered.pop())
            # Numba names a cache file after the function, and checks only that function's own source file. This name
            # tells the variants of one template apart, and changes with whatever is compiled into the kernel.
            digest = hashlib.sha256(Path(native.__file__).read_bytes())
            digest.update("\0".join(_describe(self._function, set())).encode())
            self._function.__qualname__ = f"{self.name}_{digest.hexdigest()[:12]}"
            self._checked = native.compile_kernel(self._function)
            return self._checked if Kernel.check_arguments else native.unchecked(self._checked)

    def load(self) -> None:
        """Compiles now, or loads from the disk cache, so that no request has to."""
        _ = self.run


def _describe(value: object, seen: set[FunctionType]) -> Iterator[str]:
    """The code of a function and of all that it calls, with the constants that they name."""
    if isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen:
            seen.add(value)
            named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from _describe((value.__code__, *named, *enclosed), seen)
    elif isinstance(value, CodeType):
        yield from _describe((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, int | float | str | bytes):
        yield repr(value)
