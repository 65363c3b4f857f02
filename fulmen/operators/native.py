"""The one module that imports Numba: it compiles kernels and maps `machine.py` to instructions."""

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import _helperlib, types
from numba.core import callconv, cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import impl_ret_borrowed
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, register_jitable, type_callable
from numba.np import arrayobj

from fulmen.operators import loader, machine
from fulmen.operators.machine import ARRAY_WORDS, MAX_CALL_WORDS

# Without the runtime a kernel cannot allocate, and pays for no reference counts on the arrays that it passes around.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_OBJECT = ir.IntType(8).as_pointer()
#: How NumPy's array object starts: Python's header up to the type, the type, the data, the dimensions and the shape.
_ARRAY_OBJECT = ir.LiteralStructType(
    [
        ir.ArrayType(ir.IntType(8), object.__basicsize__ - 8),
        _OBJECT,
        _OBJECT,
        ir.IntType(32),
        ir.IntType(64).as_pointer(),
    ]
)


def register(function: Callable[..., Any]) -> None:
    # Numba lets only a function with the runtime return a view. A kernel's arrays carry no count for it to change.
    returns_view = hasattr(function.__annotations__.get("return"), "__metadata__")
    options = {**_OPTIONS, "_nrt": returns_view}
    register_jitable(forceinline=True, no_cpython_wrapper=True, **options)(function)


def compile_kernel(function: Callable[..., Any], name: str) -> bytes:
    """An object file that holds the kernel under this name, and its entry from Python."""
    with global_compiler_lock, _collector_paused():
        context, argument_types = cpu_target.target_context, _argument_types(function)
        context.refresh()
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(flags, {**_OPTIONS, "nopython": True, "no_cpython_wrapper": True})
        flags.no_compile = True
        with _only_translating(context.codegen()) as codegen:
            result = compiler.compile_extra(
                cpu_target.typing_context, context, function, argument_types, None, flags, {}
            )
            _check_convention(result)
            result.library.add_ir_module(_entry(result, name))
            result.library.add_ir_module(_no_reference_counts(context))
            result.library.finalize()
        module = result.library._final_module
        module.get_function(result.fndesc.llvm_func_name).name = name
        for value in (*module.functions, *module.global_variables):
            assert not value.name.startswith("numba.dynamic.globals"), f"{name} holds an address of this process"
            if not value.is_declaration and value.name not in (name, loader.entry_name(name)):
                value.linkage = "internal"
        passes, builder = codegen._module_pass_manager()
        passes.run(module, builder)
        _require_symbols(module, name)
        return cast(bytes, codegen._tm.emit_object(module))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes millions of small objects, and looking for cycles among them would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Holds a function's IR for linking, and no more.

    Numba would optimise each callee and make machine code of it, and then again in every caller. A kernel needs that
    once, when it is whole.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


@contextmanager
def _only_translating(codegen: Any) -> Iterator[Any]:
    """Numba's compiler lock keeps other code from being compiled meanwhile."""
    codegen._library_class, codegen.set_env = _UnoptimizedLibrary, lambda name, environment: None
    try:
        yield codegen
    finally:
        del codegen._library_class, codegen.set_env


def _check_convention(result: Any) -> None:
    """`machine.call_kernel` relies on how Numba passes an array."""
    taken = result.target_context.call_conv.get_function_type(types.none, [_WORDS]).args
    assert len(taken) == 2 + ARRAY_WORDS + 2, "Numba has changed how it passes arguments"


def _no_reference_counts(context: Any) -> Any:
    """These take the place of the runtime's functions, since no array of a kernel has a count."""
    module = context.create_module("reference_counts")
    for name in ("NRT_incref", "NRT_decref"):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_OBJECT]), name)
        ir.IRBuilder(function.append_basic_block()).ret_void()
    return module


def _require_symbols(module: Any, name: str) -> None:
    """LLVM would end the process that loads a kernel with a symbol that it cannot find."""
    loader.linker()
    process = ctypes.CDLL(None)
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith("llvm."):
            is_helper = value.name.startswith("numba_") and value.name.removeprefix("numba_") in _helperlib.c_helpers
            assert is_helper or hasattr(process, value.name), f"{name} calls {value.name}, which only Numba provides"


def _entry(result: Any, name: str) -> Any:
    """A function in CPython's fast calling convention, whose `self` is NumPy's array type. It releases the GIL.

    It reads the arrays' fields in place. Numba's own wrapper takes longer to compile and to run than most kernels.
    """
    context, signature = result.target_context, result.signature
    module = context.create_module(name)
    kind = ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT.as_pointer(), ir.IntType(64)])
    entry = ir.Function(module, kind, loader.entry_name(name))
    builder = ir.IRBuilder(entry.append_basic_block())
    python, (array_type, given, count) = context.get_python_api(builder), entry.args
    refusal = entry.append_basic_block()
    with builder.goto_block(refusal):
        python.err_set_string("PyExc_TypeError", f"{name} was given other arguments than it takes")
        builder.ret(python.get_null_object())

    def require(condition: Any) -> None:
        rest = entry.append_basic_block()
        builder.cbranch(condition, rest, refusal).set_weights([1000, 1])
        builder.position_at_end(rest)

    def unbox(value: Any, kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            require(builder.icmp_signed("==", python.tuple_size(value), count.type(len(kind))))
            items = [unbox(python.tuple_getitem(value, place), item) for place, item in enumerate(kind)]
            return context.make_tuple(builder, kind, items)
        if kind == types.boolean:
            return cgutils.is_not_null(builder, python.object_istrue(value))
        if kind == types.int64:
            return python.long_as_longlong(value)
        fields = builder.bitcast(value, _ARRAY_OBJECT.as_pointer())
        _, own_type, data, dimensions, shape = cgutils.unpack_tuple(builder, builder.load(fields), 5)
        require(builder.icmp_unsigned("==", own_type, array_type))
        require(builder.icmp_signed("==", dimensions, dimensions.type(kind.ndim)))
        sizes = [builder.load(cgutils.gep_inbounds(builder, shape, axis)) for axis in range(kind.ndim)]
        strides = [count.type(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(data, array.data.type)
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    require(builder.icmp_signed("==", count, count.type(len(signature.args))))
    objects = [builder.load(cgutils.gep_inbounds(builder, given, place)) for place in range(len(signature.args))]
    arguments = list(map(unbox, objects, signature.args))
    require(cgutils.is_null(builder, python.err_occurred()))
    kernel, thread = context.declare_function(module, result.fndesc), python.save_thread()
    # Other kernels call this one too, so a copy of it in the entry would only double the time to compile.
    status, value = context.call_conv.call_function(
        builder, kernel, signature.return_type, signature.args, arguments, attrs=("noinline",)
    )
    python.restore_thread(thread)
    with builder.if_then(status.is_error, likely=False):
        python.err_set_string("PyExc_RuntimeError", f"{name} raised an exception")
        builder.ret(python.get_null_object())
    builder.ret(python.from_native_value(types.unliteral(signature.return_type), value, None))
    return module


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


def _prefetch(builder: Any, address: Any) -> Any:
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    # The flags ask for a read, into all levels of the cache, of data.
    arguments = [builder.inttoptr(address, pointer), flag(0), flag(3), flag(1)]
    builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments)
    return pointer(None)


_instruction(machine.prefetch, types.none(_WORD), _prefetch)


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


@lower_builtin("array.view", types.Array, types.NumberClass)  # type: ignore[untyped-decorator]
def _view(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Numba's handles any layout, and takes a third of a second to compile for each pair of types."""
    source, target = signature.args[0], signature.return_type
    if context.codegen()._library_class is not _UnoptimizedLibrary or (source.ndim, source.layout) != (1, "C"):
        return arrayobj.array_view(context, builder, signature, arguments)
    old, new = context.make_array(source)(context, builder, arguments[0]), context.make_array(target)(context, builder)
    old_size, size = (old.nitems.type(context.get_abi_sizeof(array.data.type.pointee)) for array in (old, new))
    shape, data = [builder.udiv(builder.mul(old.nitems, old_size), size)], builder.bitcast(old.data, new.data.type)
    context.populate_array(new, data=data, shape=shape, strides=[size], itemsize=size, meminfo=old.meminfo)
    return impl_ret_borrowed(context, builder, target, new._getvalue())
