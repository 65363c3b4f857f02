"""The process that runs a model's check.

It loads the check, and then reads pairs of tables. It answers each step with what went wrong, or None.
"""

import os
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
from fulmen.platform.runtime.process import Channel
from fulmen.platform.source import ModelSpec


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


def run_check(parent: Channel, root: Path, files: list[str], spec: ModelSpec) -> None:
    def answer(cause: str | None) -> None:
        parent.send(cause and cause.encode(errors="backslashreplace").decode())

    try:
        os.chdir(root)
        check = _load(root, files, spec)
        answer(None)
        while True:
            old, new = parent.receive()
            answer(_fault(check, old, new, root))
    except DefinitionError as error:
        answer(str(error))
