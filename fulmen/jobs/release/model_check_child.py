"""The process that runs a model's check: `python -m fulmen.jobs.release.model_check_child SOCKET`.

It reads a request and loads the check. Then it reads pairs of tables. It answers each step with a JSON list that
holds what went wrong, or null.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulmen.errors import DefinitionError
from fulmen.jobs.release.importer import Importer
from fulmen.platform.authoring.declarations import collecting, describe_exception
from fulmen.platform.authoring.features import Check, ModelDeclared
from fulmen.platform.runtime.process import connection_to_parent
from fulmen.platform.source import ModelSpec

_SECONDS_BETWEEN_LOOKS = 0.2


def _load(root: Path, files: list[str], spec: ModelSpec) -> Check:
    """From the files as they were released: the folder may now hold other versions of them, or none."""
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


def _fault(check: Check, old: pa.Table, new: pa.Table, root: Path) -> str | None:
    try:
        verdict: Any = check(old, new)
    except BaseException as error:  # sys.exit() too
        return f"raised {_describe(error, root)}"
    if isinstance(verdict, pa.Scalar):
        verdict = verdict.as_py()
    # A score, or a pair of a verdict and a reason, would be true whatever it said.
    if not isinstance(verdict, bool | np.bool_):
        return f"returned {verdict!r:.100}, and has to return True or False."
    return None if verdict else "returned False."


def _describe(error: BaseException, root: Path) -> str:
    location, cause = describe_exception(error)
    return cause if location is None else f"{cause} ({location.file.removeprefix(f'{root}/')}:{location.line})"


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def main() -> None:
    connection = connection_to_parent()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()

    def answer(cause: str | None) -> None:
        connection.send_bytes(json.dumps([cause and cause.encode(errors="backslashreplace").decode()]).encode())

    try:
        request = json.loads(connection.recv_bytes())
        root = Path(request["root"])
        os.chdir(root)
        check = _load(root, request["files"], ModelSpec.from_json(request["spec"]))
        answer(None)
        while True:
            old, new = connection.recv()
            answer(_fault(check, old, new, root))
    except DefinitionError as error:
        answer(str(error))
    except (EOFError, ConnectionError):
        pass
    # Waits for no thread that a file may have started.
    os._exit(0)


if __name__ == "__main__":
    main()
