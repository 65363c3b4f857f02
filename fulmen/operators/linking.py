"""Lets a kernel call another one that is known only by its address. It imports Numba, as `native.py` does.

Numba passes a kernel each int as one word, and each array as its fields in turn: an owner, a Python object, the number
of items, the size of one, the address, the shape and the strides. Two pointers come first, for the result and for an
exception. The caller clears the stack, so a kernel never notices that it was given more words than it takes.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils
from numba.extending import lower_builtin, type_callable
from numba.np.numpy_support import as_dtype

from fulmen.operators import machine
from fulmen.operators.machine import ARRAY_WORDS, MAX_CALL_WORDS, Entry, Parameter

_WORD = types.int64


def entry_of(compiled: Any) -> Entry:
    (overload,) = compiled.overloads.values()
    signature = overload.signature
    parameters = tuple(_parameters(signature.args))
    words = sum(1 if parameter is None else ARRAY_WORDS + 2 * parameter.dimensions for parameter in parameters)
    taken = overload.target_context.call_conv.get_function_type(signature.return_type, signature.args).args
    assert words + 2 == len(taken), "Numba has changed how it passes arguments"
    assert words <= MAX_CALL_WORDS
    return Entry(overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name), parameters)


def _parameters(kinds: Any) -> Iterator[Parameter | None]:
    for kind in kinds:
        if isinstance(kind, types.BaseTuple):
            yield from _parameters(kind)
        else:
            yield None if kind == _WORD else Parameter(as_dtype(kind.dtype), kind.ndim)


def _call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address, result, words = arguments
    word, code = ir.IntType(64), ir.IntType(32)
    data = context.make_array(signature.args[2])(context, builder, words).data
    given = [builder.load(cgutils.gep_inbounds(builder, data, place)) for place in range(MAX_CALL_WORDS)]
    exception = builder.ptrtoint(cgutils.alloca_once(builder, word), word)
    function = builder.inttoptr(address, ir.FunctionType(code, [word] * (MAX_CALL_WORDS + 2)).as_pointer())
    outcome = builder.call(function, [result, exception, *given])
    return builder.or_(*(builder.icmp_signed("==", outcome, ok) for ok in (callconv.RETCODE_OK, callconv.RETCODE_NONE)))


def _address_of(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.ptrtoint(context.make_array(signature.args[0])(context, builder, arguments[0]).data, ir.IntType(64))


type_callable(machine.call_kernel)(lambda context: lambda address, result, words: types.boolean(_WORD, _WORD, words))
lower_builtin(machine.call_kernel, _WORD, _WORD, types.Array)(_call)
type_callable(machine.address_of)(lambda context: lambda array: _WORD)
lower_builtin(machine.address_of, types.Array)(_address_of)
