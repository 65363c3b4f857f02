"""How definition files import each other.

The features folder is never on `sys.path`, where a file named types.py or numpy.py would break Fulmen itself. Only
definition files see other definition files, through an `__import__` of their own. Nothing is read from or written to
`__pycache__`, whose check by size and second misses a quick edit.
"""

import builtins
import symtable
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.jobs.release.loading.files import FOLDER, file_text

_TOP = PurePosixPath(FOLDER)


class RejectedImportError(DefinitionError):
    """Not an ImportError, which a file might catch and then quietly define something else."""


class Importer:
    """Runs each file at most once.

    `running(file)` surrounds each run. It swallows what the file raises and records the reason in `failures`.
    `texts`, as `texts_for` gives them, stand in for the files on disk.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        failures: Mapping[str, str],
        running: Callable[[str], AbstractContextManager[None]],
        texts: Mapping[str, str] | None = None,
    ) -> None:
        self._root = root
        self._files = set(files)
        self._folders = {folder for file in files for folder in PurePosixPath(file).parents}
        self._failures = failures
        self._running = running
        self._modules: dict[str, ModuleType] = {}
        self._texts = {file: text.encode("latin-1") for file, text in (texts or {}).items()}
        self._stack: list[str] = []
        self._imports: dict[str, set[str]] = defaultdict(set)

    def run(self, file: str) -> None:
        if file in self._modules or file in self._failures:
            return
        module = self._new_module(file)
        path = module.__file__ = str(self._root / file)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(self._import, PurePosixPath(file))}
        self._stack.append(file)
        with self._running(file):
            if not file.isprintable():
                raise DefinitionError("its name is not printable text. Rename it.")
            if file not in self._texts:
                self._texts[file] = Path(path).read_bytes()
            exec(compile(self._texts[file], path, "exec", dont_inherit=True), vars(module))
        self._stack.pop()

    def texts_for(self, file: str) -> dict[str, str]:
        """The file and all that it has imported, as they were run. Each byte is one character."""
        needed, pending = {file}, [file]
        while pending:
            new = self._imports[pending.pop()] - needed
            needed |= new
            pending += new
        return {name: self._texts[name].decode("latin-1") for name in sorted(needed & self._texts.keys())}

    def _new_module(self, path: str) -> ModuleType:
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        # Dataclasses and circular imports look a module up by its name.
        module = self._modules[path] = sys.modules[name] = ModuleType(name)
        return module

    def _import(
        self,
        importer: PurePosixPath,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        parts = name.split(".") if name else []
        if level:
            if level >= len(importer.parents):
                raise ImportError(f"a relative import cannot leave the {FOLDER} folder")
            return self._import_own(importer.parents[level - 1], parts, fromlist)
        for folder in (_TOP, importer.parent):
            path = folder / parts[0]
            # A file does not mean itself, and "fulmen" is always Fulmen.
            if not self._exists(path) or importer == PurePosixPath(f"{path}.py") or parts[0] == "fulmen":
                continue
            if not _is_installed(parts[0]):
                return self._import_own(folder, parts, fromlist)
            if len(parts) == 1:
                return self._both(path)
            if self._exists(folder.joinpath(*parts)):
                return self._import_own(folder, parts, fromlist)
        if parts[0] == FOLDER:
            return self._import_own(_TOP.parent, parts, fromlist)
        return builtins.__import__(name, globals, locals, fromlist or ())

    def _import_own(self, folder: PurePosixPath, parts: list[str], fromlist: Sequence[str] | None) -> ModuleType:
        chain = [] if parts else [self._module(folder)]
        path = folder
        for part in parts:
            path /= part
            module = self._module(path)
            if chain:
                setattr(chain[-1], part, module)
            chain.append(module)
        for name in fromlist or ():
            if not hasattr(chain[-1], name) and self._exists(path / name):
                setattr(chain[-1], name, self._module(path / name))
        return chain[-1] if fromlist else chain[0]

    def _exists(self, path: PurePosixPath) -> bool:
        return f"{path}.py" in self._files or path in self._folders

    def _file_of(self, path: PurePosixPath) -> str | None:
        return next((file for file in (f"{path}/__init__.py", f"{path}.py") if file in self._files), None)

    def _module(self, path: PurePosixPath) -> ModuleType:
        if file := self._file_of(path):
            if self._stack:
                self._imports[self._stack[-1]].add(file)
            self.run(file)
            if file in self._failures:
                raise RejectedImportError(f"imports {file}, which is rejected: {self._failures[file]}")
            return self._modules[file]
        if path not in self._folders:
            raise ModuleNotFoundError(f"there is no {path}.py")
        return self._modules.get(str(path)) or self._new_module(str(path))

    def _text(self, file: str) -> str:
        if file in self._texts:
            return self._texts[file].decode(errors="surrogateescape")
        return file_text(self._root, file)

    def _both(self, path: PurePosixPath) -> ModuleType:
        """A file or folder named like an installed module: what it defines comes from it, the rest from the module.

        So features/time.py can be imported from, and yet does not break, or get run by, every `time.time()`.
        """
        file = self._file_of(path)
        defined = _names_defined(self._text(file)) if file else set()

        def attribute(name: str) -> Any:
            if self._exists(path / name):
                return self._module(path / name)
            if name in defined:
                return getattr(self._module(path), name)
            if name == "__all__" and file:
                own = self._module(path)
                return getattr(own, name, [member for member in vars(own) if not member.startswith("_")])
            installed = builtins.__import__(path.name, fromlist=[name])
            is_installed = hasattr(installed, name) or name.startswith("__")
            return getattr(installed if is_installed else self._module(path), name)

        module = ModuleType(path.name)
        vars(module)["__getattr__"] = attribute
        return module


def _is_installed(name: str) -> bool:
    return name != FOLDER and (name in sys.modules or find_spec(name) is not None)


def _names_defined(text: str) -> set[str]:
    try:
        symbols = symtable.symtable(text.removeprefix("\N{BYTE ORDER MARK}"), "", "exec").get_symbols()
    except (SyntaxError, ValueError):
        return set()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
