"""Marks plain functions as kernels, to be compiled by Numba on first use.

Authoring imports the operator families for their type rules and must not load Numba, so nothing here does until a
kernel is called that no earlier process has compiled.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from operator import call
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any, Generic, TypeVar, cast, get_type_hints

import numpy as np
from numpy.typing import NDArray

from fulmen.operators import before_first_compilation, loader
from fulmen.operators.machine import ARRAY_WORDS, MAX_CALL_WORDS, Entry, Parameter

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
_by_symbol: dict[str, loader.Loaded] = {}
_compiling = threading.RLock()


def inline(function: F) -> F:
    """Lets kernels call this function. Its body is compiled into theirs."""
    _unregistered.append(function)
    return function


class Kernel(Generic[F]):
    """A function that runs as machine code, without the GIL, and allocates nothing."""

    #: Checking the arrays' types and layouts takes ten times as long as a small kernel runs. They all come from
    #: Fulmen's own code, so only the tests have them checked against the annotations.
    check_arguments = False

    def __init__(self, function: F, variant: str = "") -> None:
        self.function = function
        self.name = f"{function.__name__}_{variant}".strip("_")

    @cached_property
    def run(self) -> F:
        function = self._loaded.function
        return cast(F, _checking(function, self.function) if Kernel.check_arguments else function)

    @cached_property
    def entry(self) -> Entry:
        """For a call from another kernel."""
        parameters = tuple(_parameters(self.function))
        assert sum(ARRAY_WORDS + 2 * array.dimensions if array else 1 for array in parameters) <= MAX_CALL_WORDS
        return Entry(self._loaded.address, parameters)

    @cached_property
    def _symbol(self) -> str:
        """Tells the variants of one template apart, and changes with whatever is compiled into the kernel."""
        digest = hashlib.sha256(loader.toolchain())
        digest.update("\0".join(_describe(self.function, set())).encode())
        return f"{re.sub(r'[^0-9A-Za-z]+', '_', self.name)}_{digest.hexdigest()[:16]}"

    @cached_property
    def _loaded(self) -> loader.Loaded:
        with _compiling:
            if (symbol := self._symbol) not in _by_symbol:
                _by_symbol[symbol] = loader.load(symbol, loader.read(symbol) or self._compile())
            return _by_symbol[symbol]

    def _compile(self) -> bytes:
        while before_first_compilation:
            before_first_compilation.pop()()
        from fulmen.operators import native

        while _unregistered:
            native.register(_unregistered.pop())
        code = native.compile_kernel(self.function, self._symbol)
        loader.write(self._symbol, code)
        return code

    def load(self) -> None:
        """Compiles now, or loads from the disk cache, so that no request has to."""
        _ = self.run


def _hints(annotated: Any) -> list[Any]:
    """Of a function's parameters, or of a named tuple's fields."""
    return [hint for name, hint in get_type_hints(annotated, include_extras=True).items() if name != "return"]


def _parameters(annotated: Any) -> Iterator[Parameter | None]:
    for hint in _hints(annotated):
        if hasattr(hint, "_fields"):
            yield from _parameters(hint)
        else:
            yield None if hint is int else Parameter(np.dtype(hint.__metadata__[0]), hint.__metadata__[1])


def _checking(compiled: Callable[..., Any], annotated: Callable[..., Any]) -> Callable[..., Any]:
    check = _checker_of_all(annotated)

    def run(*arguments: object) -> Any:
        if not check(arguments):
            raise TypeError(f"{annotated.__name__} was given an argument that is not as it is annotated")
        return compiled(*arguments)

    return run


def _checker_of_all(annotated: Any) -> Callable[[Any], bool]:
    checks = list(map(_checker, _hints(annotated)))
    return lambda values: all(map(call, checks, values))


def _checker(hint: Any) -> Callable[[Any], bool]:
    if hint is int or hint is bool:
        return lambda value: isinstance(value, int | np.integer | np.bool_)
    if hasattr(hint, "_fields"):
        return _checker_of_all(hint)
    dtype, _, writable = hint.__metadata__
    dtype = np.dtype(dtype)

    def check(array: Any) -> bool:
        if not (isinstance(array, np.ndarray) and array.dtype == dtype):
            return False
        return array.flags.c_contiguous and (array.flags.writeable or not writable)

    return check


def _describe(value: object, seen: set[object]) -> Iterator[str]:
    """Everything that is compiled into a kernel: its code, its callees, and the constants and types that they name."""
    if isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen:
            seen.add(value)
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            named = _named(value.__globals__, list(names_in(value.__code__)), set())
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


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, and those of the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _named(namespace: dict[str, Any], names: list[str], modules: set[ModuleType]) -> Iterator[object]:
    """The values of those names, also where they are reached through one of Fulmen's modules, as `layout.WIDTH` is."""
    for value in (namespace[name] for name in names if name in namespace):
        if not isinstance(value, ModuleType):
            yield value
        elif value not in modules and value.__name__.partition(".")[0] == "fulmen":
            modules.add(value)
            yield from _named(vars(value), names, modules)
