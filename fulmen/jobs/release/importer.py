"""The child process that runs definition files, and the way in which they import each other."""

import builtins
import gc
import json
import os
import symtable
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.jobs.release.definitions import FOLDER, file_text
from fulmen.platform.authoring.declarations import (
    Declared,
    FeatureDeclared,
    FieldsDeclared,
    SourceDeclared,
    SourceLocation,
    collecting,
    describe_exception,
)
from fulmen.platform.authoring.features import ModelDeclared
from fulmen.platform.runtime.process import Channel
from fulmen.platform.runtime.threads import Periodic

# How definition files import each other.
#
# The features folder is never on `sys.path`, where a file named types.py or numpy.py would break Fulmen itself. Only
# definition files see other definition files, through an `__import__` of their own. Nothing is read from or written to
# `__pycache__`, whose check by size and second misses a quick edit.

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


# The process that runs definition files.
#
# It reads one request from the socket and answers with messages, each a JSON list that starts with its kind and a file:
#
#     enter    FILE                  the file starts to run, perhaps imported by the one before
#     tick     FILE LINE DECLARED    it is still running
#     declared FILE BATCH            some of what it declared
#     leave    FILE REASON           it has ended; the reason is null if all went well

_SECONDS_BETWEEN_TICKS = 0.1
_BATCH = 2_000


@dataclass
class _FileRun:
    file: str
    #: How many declarations there were when it started.
    start: int
    declared: list[Declared] = field(default_factory=list)


class _Reporter:
    """Tells the parent what each file is doing and what it declared."""

    def __init__(self, parent: Channel, request: dict[str, Any], declared: list[Declared]) -> None:
        self.failures: dict[str, str] = request["failures"]
        self._root = Path(request["root"])
        self.importer = Importer(self._root, request["files"], self.failures, self.running)
        self._with_features: bool = request["with_features"]
        self._parent = parent
        self._declared = declared
        self._claimed = 0
        self._stack: list[_FileRun] = []

    @contextmanager
    def running(self, file: str) -> Iterator[None]:
        self._claim()
        run = _FileRun(file, self._claimed)
        self._stack.append(run)
        self._send("enter", file)
        try:
            yield
            self._claim()
            for start in range(0, len(run.declared), _BATCH):
                self._send("declared", file, self._encode(file, run.declared[start : start + _BATCH]))
        except BaseException as error:  # sys.exit() too
            self._claim()
            self.failures[file] = self._reason(file, error)
        self._stack.pop()
        self._send("leave", file, self.failures.get(file))

    def tick(self) -> None:
        for run in self._stack[-1:]:
            self._send("tick", run.file, self._current_line(run.file), len(self._declared) - run.start)

    def _claim(self) -> None:
        """Gives the declarations made since the last call to the file that has been running."""
        if self._stack:
            self._stack[-1].declared += self._declared[self._claimed :]
        self._claimed = len(self._declared)

    def _send(self, *message: object) -> None:
        # As JSON, so that no class of a definition file's reaches the parent.
        self._parent.send(json.dumps(message))

    def _current_line(self, file: str) -> int | None:
        path = str(self._root / file)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code.co_filename != path:
            frame = frame.f_back
        return frame.f_lineno if frame else None

    def _place(self, location: SourceLocation) -> tuple[str, int]:
        return _shorten(location.file, self._root), location.line

    def _reason(self, file: str, error: BaseException) -> str:
        location, cause = describe_exception(error)
        if isinstance(error, SystemExit):
            cause = f"exits ({error.code!r}) instead of running to its end."
        if location is None:
            return f"{file}  {cause}"
        where, line = self._place(location)
        return f"{where}:{line}  {cause}" if where == file else f"{where}:{line}  {cause} (while running {file})"

    def _encode(self, file: str, declarations: Sequence[Declared]) -> dict[str, list[Any]]:
        batch: dict[str, list[Any]] = {"sources": [], "fields": [], "features": [], "models": [], "read": []}
        # Thousands of features read the same few sources, so each is sent once and referred to by position.
        positions: dict[int, int] = {}
        for declared in declarations:
            place = self._place(declared.location)
            if isinstance(declared, SourceDeclared):
                batch["sources"].append([declared.source.to_json(), place])
            elif isinstance(declared, FieldsDeclared):
                batch["fields"] += [
                    [name, dtype.value, declared.scope, place] for name, dtype in declared.fields.items()
                ]
            elif isinstance(declared, FeatureDeclared) and self._with_features:
                for source in declared.sources:
                    if id(source) not in positions:
                        positions[id(source)] = len(positions)
                        batch["read"].append(source.to_json())
                read = [positions[id(source)] for source in declared.sources]
                batch["features"].append([declared.name, place, read, *self._outcome(declared)])
            elif isinstance(declared, ModelDeclared) and self._with_features:
                batch["models"].append([declared.name, place, *self._model_outcome(file, declared)])
        return batch

    def _model_outcome(self, file: str, model: ModelDeclared) -> tuple[str, str | None]:
        if model.spec is None:
            where, line = self._place(model.location)
            return "", f"{where}:{line}  {model.name}: {model.error}"
        spec = replace(model.spec, file=file, texts=self.importer.texts_for(file)) if model.check else model.spec
        return spec.to_json(), None

    def _outcome(self, feature: FeatureDeclared) -> tuple[str, str, str | None]:
        if feature.config is not None:
            return feature.config.to_json(), feature.config.output.id, None
        file, line = self._place(feature.error_location or feature.location)
        return "", "", f"{file}:{line}  {feature.name}: {feature.error}"


@cache
def _shorten(file: str, root: Path) -> str:
    path = Path(file)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else file


def run_files(parent: Channel, request: dict[str, Any]) -> None:
    os.chdir(request["root"])
    # Compiling makes millions of objects that all stay alive, which the default threshold would scan over and over.
    gc.set_threshold(100_000)
    with collecting() as declared:
        reporter = _Reporter(parent, request, declared)
        Periodic(reporter.tick, _SECONDS_BETWEEN_TICKS)
        for file in request["wanted"]:
            reporter.importer.run(file)
