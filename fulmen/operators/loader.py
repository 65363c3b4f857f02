"""Keeps compiled kernels on disk as object files, and loads them into this process.

Loading takes LLVM's linker alone. Numba, which needs over a second to start, is imported only to compile.
"""

import ctypes
import hashlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: Numba's settings that change the machine code.
_SETTINGS = ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "BOUNDSCHECK")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_METH_FASTCALL = 0x80

_logger = logging.getLogger("fulmen.plan")


class Loaded(NamedTuple):
    function: Callable[..., Any]
    #: Of the kernel itself, in Numba's calling convention.
    address: int


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def entry_name(name: str) -> str:
    """The symbol by which Python calls a kernel."""
    return f"{name}_entry"


@cache
def toolchain() -> bytes:
    """All that decides a kernel's machine code, apart from the kernel."""
    import llvmlite
    from llvmlite import binding as llvm

    settings = [os.environ.get(f"NUMBA_{name}") for name in _SETTINGS]
    features = None
    if settings[1] is None and settings[0] != "generic":
        with suppress(RuntimeError):
            features = llvm.get_host_cpu_features().flatten()
    processor = llvm.get_process_triple(), settings[0] or llvm.get_host_cpu_name(), features
    described = repr((sys.implementation.cache_tag, llvmlite.__version__, processor, settings)).encode()
    sources = _numba_folder() / "_version.py", Path(__file__).with_name("native.py")
    return hashlib.sha256(b"".join([described, *(source.read_bytes() for source in sources)])).digest()


def _numba_folder() -> Path:
    spec = importlib.util.find_spec("numba")
    assert spec
    assert spec.origin
    return Path(spec.origin).parent


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
        # Whatever is missing there is compiled, unless that folder cannot keep it.
        if not os.access(chosen, os.F_OK) or os.access(chosen, os.W_OK):
            return
    yield Path(__file__).with_name("__pycache__")
    with suppress(RuntimeError):
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fulmen"


def read(name: str) -> bytes | None:
    """A file that is damaged, or still being written, counts as missing."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / f"{name}.kernel").read_bytes()
            if hashlib.sha256(code := content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
                return code
    return None


def has_any() -> bool:
    return any(any(folder.glob("*.kernel")) for folder in _folders())


def write(name: str, code: bytes) -> None:
    # A full or read-only disk costs the next process a compilation, and must not fail this one's request.
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.kernel").write_bytes(hashlib.sha256(code).digest() + code)
            return
    _logger.warning("Compiled %s, which no folder can keep. Set NUMBA_CACHE_DIR.", name)


@cache
def linker() -> Any:
    """Knows the symbols of this process, and Numba's helpers in C, which load without the rest of Numba."""
    from importlib.machinery import PathFinder

    from llvmlite import binding as llvm

    if (helpers := sys.modules.get("numba._helperlib")) is None:
        spec = PathFinder.find_spec("numba._helperlib", [str(_numba_folder())])
        assert spec
        helpers = importlib.util.module_from_spec(spec)
        # A later import of Numba has to find the module missing, or it would not become an attribute of the package.
        sys.modules.pop(spec.name, None)
    for name, address in helpers.c_helpers.items():
        llvm.add_symbol(f"numba_{name}", address)
    # Numba's code takes these names for the classes themselves, while Python exports pointers to them.
    for error in (TypeError, RuntimeError):
        llvm.add_symbol(f"PyExc_{error.__name__}", id(error))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def load(name: str, code: bytes) -> Loaded:
    """Call it once for each name. The code stays loaded for the life of the process."""
    from llvmlite import binding as llvm

    engine = linker()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    definition = _MethodDefinition(name.encode(), engine.get_function_address(entry_name(name)), _METH_FASTCALL)
    # The function does not own its definition, and reads it even as the interpreter exits and clears every module.
    _keep_for_ever(definition)
    return Loaded(_new_function(ctypes.addressof(definition), np.ndarray, None), engine.get_function_address(name))
