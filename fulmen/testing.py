"""Tests a feature on a few literal rows, through the real plan and kernels, with no project and nothing on disk."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from fulmen.errors import DefinitionError, InputError, NotFoundError, NotReadyError, suggestion
from fulmen.jobs.release.importer import Importer
from fulmen.jobs.release.loader import FOLDER, definition_files
from fulmen.operators.node import NOW, in_order
from fulmen.planner.config import Config
from fulmen.planner.plan import Plan
from fulmen.platform.authoring.declarations import FeatureDeclared, collecting
from fulmen.platform.authoring.expression import Expression
from fulmen.platform.authoring.features import Feature
from fulmen.platform.authoring.objects import merged_sources, named_expressions, rows_by_name
from fulmen.platform.engine import Engine
from fulmen.platform.memory_store import MemoryStore
from fulmen.platform.udf import UdfRunner

__all__ = ["load", "value", "values"]

# A server's deadline would make a test fail on a busy machine.
_SECONDS_FOR_A_UDF = 30
_MAX_CAUSES_LISTED = 5


def value(
    feature: Feature | Expression,
    request: Mapping[str, object] | None = None,
    *,
    rows: Mapping[Any, object] | None = None,
    at: datetime | str | None = None,
    candidates: Sequence[Mapping[str, object]] | None = None,
) -> Any:
    """What a feature, label or expression gives at the time `at`: a list, if it varies over `candidates`.

    `rows` has each source that it reads, or that source's name, with a list of dicts or a table. Null is None, and a
    value that is not ready raises `fm.NotReadyError`.
    """
    name = feature.name if isinstance(feature, Feature) else "the expression"
    return values({name: feature}, request, rows=rows, at=at, candidates=candidates)[name]


def values(
    features: Iterable[Feature] | Mapping[str, Feature | Expression],
    request: Mapping[str, object] | None = None,
    *,
    rows: Mapping[Any, object] | None = None,
    at: datetime | str | None = None,
    candidates: Sequence[Mapping[str, object]] | None = None,
) -> dict[str, Any]:
    """As `value`, by name, for a list of features or a dict of features and expressions. They run as one plan."""
    outputs = named_expressions(features)
    sources = merged_sources(source for output in outputs.values() for source in output._sources)
    store = MemoryStore(sources, rows_by_name("rows", {} if rows is None else rows, sources))
    reads_now = any(node.op is NOW for node in in_order(output._node for output in outputs.values()))
    if at is None and (reads_now or any(source.time for source in sources.values())):
        raise InputError('The result depends on the time of the request. Give one, as in at="2026-01-31T12:00Z".')
    # No config is marked as a label, so that the plan computes those too.
    plan = Plan({name: Config(name, output._node) for name, output in outputs.items()})
    with UdfRunner(_SECONDS_FOR_A_UDF) as udfs:
        result = Engine(plan, store, udfs).get({} if request is None else request, candidates, at)
    if result.errors:
        causes = [f"{name} is not ready: {cause}" for name, cause in result.errors.items()]
        raise NotReadyError("\n".join(causes[:_MAX_CAUSES_LISTED]))
    computed = result.to_dict()
    return {name: computed[name] for name in outputs}


class _Features(dict[str, Feature]):
    def __missing__(self, name: str) -> Feature:
        raise NotFoundError(f'The file declares no feature "{name}".{suggestion(str(name), self)}')


def load(file: str | os.PathLike[str]) -> dict[str, Feature]:
    """Runs a file under a `features` folder as a release does, and gives its features and labels by name."""
    path = Path(os.path.abspath(file))  # noqa: PTH100  (Path.resolve would follow a link out of the folder)
    root = next((folder.parent for folder in path.parents if folder.name == FOLDER), None)
    if root is None or not path.is_file():
        raise InputError(f"There is no definition file {path}. Those lie under a folder named {FOLDER}.")
    importer = Importer(root, definition_files(root), failures={}, running=lambda _: nullcontext())
    with _isolated_modules(), collecting() as declared:
        importer.run(path.relative_to(root).as_posix())
    features = _Features()
    for declaration in declared:
        if isinstance(declaration, FeatureDeclared) and declaration.module_file == str(path):
            if declaration.name in features:
                raise DefinitionError(f'{path.name} declares "{declaration.name}" twice.')
            features[declaration.name] = Feature(
                declaration.name, declaration.config, declaration.sources, declaration.error
            )
    return features


@contextmanager
def _isolated_modules() -> Iterator[None]:
    """The importer puts each file in `sys.modules`, under a name that one of the caller's modules may have too."""

    def remove_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == FOLDER}

    earlier = remove_modules()
    try:
        yield
    finally:
        remove_modules()
        sys.modules.update(earlier)
