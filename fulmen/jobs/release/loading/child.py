"""The process that runs definition files: `python -m fulmen.jobs.release.loading.child SOCKET`.

It reads one request from the socket and answers with messages, each a JSON list that starts with its kind and a file:

    enter    FILE                  the file starts to run, perhaps imported by the one before
    tick     FILE LINE DECLARED    it is still running
    declared FILE BATCH            some of what it declared
    leave    FILE REASON           it has ended; the reason is null if all went well
"""

import gc
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fulmen.jobs.release.loading.importer import Importer
from fulmen.platform.authoring.declarations import (
    Declared,
    FeatureDeclared,
    FieldsDeclared,
    Location,
    SourceDeclared,
    collecting,
    describe_exception,
)
from fulmen.platform.authoring.models import ModelDeclared
from fulmen.platform.children import connection_to_parent

_SECONDS_BETWEEN_TICKS = 0.1
_BATCH = 2_000


@dataclass
class _Run:
    file: str
    #: How many declarations there were when it started.
    start: int
    declared: list[Declared] = field(default_factory=list)


class _Reporter:
    """Tells the parent what each file is doing and what it declared."""

    def __init__(self, connection: Connection, request: dict[str, Any], declared: list[Declared]) -> None:
        self.failures: dict[str, str] = request["failures"]
        self._root = Path(request["root"])
        self.importer = Importer(self._root, request["files"], self.failures, self.running)
        self._with_features: bool = request["with_features"]
        self._connection = connection
        self._sending = threading.Lock()
        self._declared = declared
        self._claimed = 0
        self._stack: list[_Run] = []

    @contextmanager
    def running(self, file: str) -> Iterator[None]:
        self._claim()
        run = _Run(file, self._claimed)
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

    def tick_for_ever(self) -> None:
        """Also ends this process once the parent is gone, which a file that hangs would otherwise outlive."""
        try:
            while True:
                time.sleep(_SECONDS_BETWEEN_TICKS)
                for run in self._stack[-1:]:
                    self._send("tick", run.file, self._current_line(run.file), len(self._declared) - run.start)
        except OSError:
            os._exit(1)

    def _claim(self) -> None:
        """Gives the declarations made since the last call to the file that has been running."""
        if self._stack:
            self._stack[-1].declared += self._declared[self._claimed :]
        self._claimed = len(self._declared)

    def _send(self, *message: object) -> None:
        data = json.dumps(message).encode()
        with self._sending:
            self._connection.send_bytes(data)

    def _current_line(self, file: str) -> int | None:
        path = str(self._root / file)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code.co_filename != path:
            frame = frame.f_back
        return frame.f_lineno if frame else None

    def _place(self, location: Location) -> tuple[str, int]:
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


def main() -> None:
    connection = connection_to_parent()
    request = json.loads(connection.recv_bytes())
    os.chdir(request["root"])
    # Compiling makes millions of objects that all stay alive, which the default threshold would scan over and over.
    gc.set_threshold(100_000)
    with collecting() as declared:
        reporter = _Reporter(connection, request, declared)
        threading.Thread(target=reporter.tick_for_ever, daemon=True).start()
        for file in request["wanted"]:
            reporter.importer.run(file)
        # Waits for no thread that a file may have started.
        os._exit(0)


if __name__ == "__main__":
    main()
