"""Marks plain functions as kernels, to be compiled by Numba on first use.

Authoring imports the operator families for their type rules and must not load Numba, so nothing here does until a
kernel is called.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.machine import Entry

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
        from fulmen.operators import linking, native  # noqa: F401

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

    @cached_property
    def entry(self) -> Entry:
        """For a call from another kernel."""
        from fulmen.operators import linking

        self.load()
        return linking.entry_of(self._checked)

    def load(self) -> None:
        """Compiles now, or loads from the disk cache, so that no request has to."""
        _ = self.run


def _describe(value: object, seen: set[object]) -> Iterator[str]:
    """Everything that is compiled into a kernel: its code, its callees, and the constants and types that they name."""
    if isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen:
            seen.add(value)
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            named = _named(value.__globals__, list(_names(value.__code__)), set())
            yield from _describe((value.__code__, value.__defaults__, *named, *enclosed), seen)
            yield from _describe(tuple(value.__annotations__.values()), seen)
    elif isinstance(value, CodeType):
        yield from _describe((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, tuple):
        yield "("
        for item in value:
            yield from _describe(item, seen)
        yield ")"
    elif isinstance(value, type):
        # A named tuple's fields are reached by position, and an enum's members are constants.
        yield repr((value.__name__, getattr(value, "_fields", None), getattr(value, "__members__", None)))
        yield from _describe(tuple(vars(value).get("__annotations__", {}).values()), seen)
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, int | float | str | bytes | np.generic | np.dtype | Enum | None):
        yield repr(value)
    else:
        yield from _describe(getattr(value, "__metadata__", ()), seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named(namespace: dict[str, Any], names: list[str], modules: set[ModuleType]) -> Iterator[object]:
    """The values of those names, also where they are reached through one of Fulmen's modules, as `layout.WIDTH` is."""
    for value in (namespace[name] for name in names if name in namespace):
        if not isinstance(value, ModuleType):
            yield value
        elif value not in modules and value.__name__.partition(".")[0] == "fulmen":
            modules.add(value)
            yield from _named(vars(value), names, modules)
