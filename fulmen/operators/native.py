"""The one module that imports Numba: it compiles kernels and maps `machine.py` to instructions."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import caching
from numba.extending import lower_builtin, register_jitable, type_callable

from fulmen.operators import machine

F = TypeVar("F", bound=Callable[..., Any])

# Without the runtime a kernel cannot allocate, and pays for no reference counts on the arrays that it passes around.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_logger = logging.getLogger("fulmen.plan")


def register(function: Callable[..., Any]) -> None:
    # Numba lets only a function with the runtime return a view. A kernel's arrays carry no count for it to change.
    returns_view = hasattr(function.__annotations__.get("return"), "__metadata__")
    options = {**_OPTIONS, "_nrt": returns_view}
    register_jitable(forceinline=True, no_cpython_wrapper=True, **options)(function)


def compile_kernel(function: F) -> F:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    try:
        dispatcher._cache = _KernelCache(function)
    except RuntimeError:
        _logger.warning("Compiling %s, which no folder can keep. Set NUMBA_CACHE_DIR.", function.__name__)
    dispatcher.compile(_argument_types(function))
    dispatcher.disable_compile()
    return cast(F, dispatcher)


def _accepting_read_only(locator: Any) -> Any:
    """Numba passes over a cache folder that it cannot write. This takes one that already holds the kernel."""

    class ReadOnlyLocator(locator):  # type: ignore[misc]
        def __init__(self, function: Any, file: str) -> None:
            super().__init__(function, file)
            self._index_files = f"*.{function.__qualname__}-*.nbi"

        def ensure_cache_path(self) -> None:
            try:
                super().ensure_cache_path()
            except OSError:
                if not any(Path(self.get_cache_path()).glob(self._index_files)):
                    raise

    return ReadOnlyLocator


class _KernelCacheFiles(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = tuple(
        map(
            _accepting_read_only,
            (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, caching.UserWideCacheLocator),
        )
    )


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _KernelCacheFiles

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # A full or read-only disk costs the next process a compilation, and must not fail this one's request.
        with suppress(OSError):
            super().save_overload(signature, compiled)


def unchecked(compiled: F) -> F:
    """The same machine code, entered without Numba's dispatch on the types of the arguments."""
    (overload,) = cast(Any, compiled).overloads.values()
    return cast(F, overload.entry_point)


def _argument_types(annotated: Any) -> tuple[Any, ...]:
    hints = get_type_hints(annotated, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


def _numba_type(hint: Any) -> Any:
    if hint is int:
        return types.int64
    if hint is bool:
        return types.boolean
    if hasattr(hint, "_fields"):
        return types.BaseTuple.from_types(_argument_types(hint), hint)
    dtype, dimensions, writable = hint.__metadata__
    return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=not writable)


def _instruction(function: Callable[..., Any], signature: Any, emit: Callable[..., Any]) -> None:
    def typer(context: Any) -> Callable[..., Any]:
        return (lambda a: signature) if len(signature.args) == 1 else (lambda a, b: signature)

    type_callable(function)(typer)
    lower_builtin(function, *signature.args)(lambda context, builder, _, arguments: emit(builder, *arguments))


_WORD = types.int64
_CHECKED = types.Tuple((_WORD, types.boolean))(_WORD, _WORD)
_ZERO_IS_DEFINED = ir.Constant(ir.IntType(1), 0)

_instruction(machine.add_checked, _CHECKED, ir.IRBuilder.sadd_with_overflow)
_instruction(machine.subtract_checked, _CHECKED, ir.IRBuilder.ssub_with_overflow)
_instruction(machine.multiply_checked, _CHECKED, ir.IRBuilder.smul_with_overflow)
_instruction(machine.shift_right, _WORD(_WORD, _WORD), ir.IRBuilder.lshr)
_instruction(machine.unsigned_remainder, _WORD(_WORD, _WORD), ir.IRBuilder.urem)
_instruction(machine.count_ones, _WORD(_WORD), ir.IRBuilder.ctpop)
_instruction(machine.trailing_zeros, _WORD(_WORD), lambda builder, word: builder.cttz(word, _ZERO_IS_DEFINED))
_instruction(machine.float_from_cell, types.float64(_WORD), lambda builder, a: builder.bitcast(a, ir.DoubleType()))
_instruction(machine.cell_from_float, _WORD(types.float64), lambda builder, a: builder.bitcast(a, ir.IntType(64)))


def _word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    place = context.cast(builder, arguments[1], signature.args[1], _WORD)
    return builder.bitcast(builder.gep(data, [place]), ir.IntType(64).as_pointer())


def _load_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_word_pointer(context, builder, signature, arguments), align=1)


def _store_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    word = context.cast(builder, arguments[2], signature.args[2], _WORD)
    builder.store(word, _word_pointer(context, builder, signature, arguments), align=1)
    return context.get_dummy_value()


type_callable(machine.load_word)(lambda context: lambda data, place: _WORD)
type_callable(machine.store_word)(lambda context: lambda data, place, word: types.none)
lower_builtin(machine.load_word, types.Array, types.Integer)(_load_word)
lower_builtin(machine.store_word, types.Array, types.Integer, types.Integer)(_store_word)


_WORDS = types.Array(_WORD, 1, "C", readonly=True)


def _words_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address, count = arguments
    array, size = context.make_array(_WORDS)(context, builder), context.get_constant(_WORD, 8)
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


type_callable(machine.words_at)(lambda context: lambda address, count: _WORDS(_WORD, _WORD))
lower_builtin(machine.words_at, _WORD, _WORD)(_words_at)
