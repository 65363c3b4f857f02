"""The child process that runs definition files: to report what they declare, or to call a model's check.

The features folder is never on `sys.path`, where a file named types.py or numpy.py would break Fulmen itself. Only
definition files see other definition files, through an `__import__` of their own. Nothing is read from or written to
`__pycache__`, whose check by size and second misses a quick edit.
"""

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
from typing import TYPE_CHECKING, Any

import numpy as np

# Every definition file needs this, so the fork server imports it for all.
import fulmen.platform.authoring.sources  # noqa: F401
from fulmen.errors import DefinitionError
from fulmen.jobs.release.loader import FOLDER, file_text
from fulmen.platform.authoring.declarations import (
    Declared,
    FeatureDeclared,
    FieldsDeclared,
    SourceDeclared,
    SourceLocation,
    collecting,
    describe_exception,
)
from fulmen.platform.authoring.features import Check, ModelDeclared
from fulmen.platform.runtime.process import Channel
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.source import ModelSpec

if TYPE_CHECKING:
    import pyarrow as pa


_TOP = PurePosixPath(FOLDER)

_SECONDS_BETWEEN_TICKS = 0.1
_BATCH = 2_000


class RejectedImportError(DefinitionError):
    """A file imports one that failed. It is no ImportError, which the file might catch and then carry on."""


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
            return self._import_definition(importer.parents[level - 1], parts, fromlist)
        for folder in (_TOP, importer.parent):
            path = folder / parts[0]
            # A file never imports itself by its own name, and "fulmen" is always Fulmen.
            if not self._exists(path) or importer == PurePosixPath(f"{path}.py") or parts[0] == "fulmen":
                continue
            if not _is_installed(parts[0]):
                return self._import_definition(folder, parts, fromlist)
            if len(parts) == 1:
                return self._overlay(path)
            if self._exists(folder.joinpath(*parts)):
                return self._import_definition(folder, parts, fromlist)
        if parts[0] == FOLDER:
            return self._import_definition(_TOP.parent, parts, fromlist)
        return builtins.__import__(name, globals, locals, fromlist or ())

    def _import_definition(self, folder: PurePosixPath, parts: list[str], fromlist: Sequence[str] | None) -> ModuleType:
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

    def _overlay(self, path: PurePosixPath) -> ModuleType:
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
                definition = self._module(path)
                return getattr(definition, name, [member for member in vars(definition) if not member.startswith("_")])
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


@dataclass
class _FileRun:
    file: str
    #: How many declarations there were when it started.
    start: int
    declared: list[Declared] = field(default_factory=list)


class _Reporter:
    """Tells the parent what each file is doing. A message is a JSON list that starts with its kind and a file:

    enter    FILE                  the file starts to run, perhaps imported by the one before
    tick     FILE LINE DECLARED    it is still running
    declared FILE BATCH            some of what it declared
    leave    FILE REASON           it has ended; the reason is null if all went well
    """

    def __init__(
        self,
        parent: Channel,
        root: Path,
        files: list[str],
        failures: dict[str, str],
        with_features: bool,
        declared: list[Declared],
    ) -> None:
        self.importer = Importer(root, files, failures, self.running)
        self._root, self._failures, self._with_features = root, failures, with_features
        self._parent = parent
        self._declared = declared
        self._assigned = 0
        self._stack: list[_FileRun] = []

    @contextmanager
    def running(self, file: str) -> Iterator[None]:
        self._assign()
        run = _FileRun(file, self._assigned)
        self._stack.append(run)
        self._send("enter", file)
        try:
            yield
            self._assign()
            for start in range(0, len(run.declared), _BATCH):
                self._send("declared", file, self._encode(file, run.declared[start : start + _BATCH]))
        except BaseException as error:  # sys.exit() too
            self._assign()
            self._failures[file] = self._reason(file, error)
        self._stack.pop()
        self._send("leave", file, self._failures.get(file))

    def tick(self) -> None:
        for run in self._stack[-1:]:
            self._send("tick", run.file, self._current_line(run.file), len(self._declared) - run.start)

    def _assign(self) -> None:
        """Gives the declarations made since the last call to the file that has been running."""
        if self._stack:
            self._stack[-1].declared += self._declared[self._assigned :]
        self._assigned = len(self._declared)

    def _send(self, *message: object) -> None:
        # Unlike a pickle, JSON cannot carry a class from a definition file into the parent.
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


def run_files(
    parent: Channel, root: Path, files: list[str], wanted: list[str], failures: dict[str, str], with_features: bool
) -> None:
    """Runs the `wanted` files, and reports what they declare. The files in `failures` are not run again."""
    os.chdir(root)
    # Compiling makes millions of objects that all stay alive, which the default threshold would scan over and over.
    gc.set_threshold(100_000)
    with collecting() as declared:
        reporter = _Reporter(parent, root, files, failures, with_features, declared)
        Periodic(reporter.tick, _SECONDS_BETWEEN_TICKS)
        for file in wanted:
            reporter.importer.run(file)


def _load_check(root: Path, files: list[str], spec: ModelSpec) -> Check:
    """Runs the files as they were released, since the folder may now hold other versions of them, or none."""
    failures: dict[str, str] = {}

    @contextmanager
    def running(file: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            failures[file] = _describe(error, root)

    assert spec.file is not None
    with collecting() as declared:
        Importer(root, [*files, *spec.texts], failures, running, spec.texts).run(spec.file)
    if spec.file in failures:
        raise DefinitionError(failures[spec.file])
    for model in declared:
        if isinstance(model, ModelDeclared) and model.name == spec.name and model.check:
            return model.check
    raise DefinitionError(f"{spec.file} no longer declares it when it is run")


def _call_check(check: Check, old: "pa.Table", new: "pa.Table", root: Path) -> str | None:
    # Only a check needs Arrow, and loading it would slow every release.
    import pyarrow as pa

    try:
        answer: Any = check(old, new)
    except BaseException as error:  # sys.exit() too
        return f"raised {_describe(error, root)}"
    if isinstance(answer, pa.Scalar):
        answer = answer.as_py()
    # A score, or a tuple of a bool and a reason, would count as true whatever it said.
    if not isinstance(answer, bool | np.bool_):
        return f"returned {answer!r:.100}, and has to return True or False."
    return None if answer else "returned False."


def _describe(error: BaseException, root: Path) -> str:
    location, cause = describe_exception(error)
    return cause if location is None else f"{cause} ({_shorten(location.file, root)}:{location.line})"


def run_check(parent: Channel, root: Path, files: list[str], spec: ModelSpec) -> None:
    """Loads a model's check, then calls it on each pair of tables. It answers each step with its failure, or None."""

    def reply(cause: str | None) -> None:
        parent.send(cause and cause.encode(errors="backslashreplace").decode())

    try:
        os.chdir(root)
        check = _load_check(root, files, spec)
        reply(None)
        while True:
            old, new = parent.receive()
            reply(_call_check(check, old, new, root))
    except DefinitionError as error:
        reply(str(error))
