"""`fm.model`: an ordered list of features, and what a change to one of them must pass."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.planner.references import split_reference
from fulmen.platform.authoring.declarations import Declared, announce, call_site, describe_exception
from fulmen.platform.authoring.features import NAME, Feature
from fulmen.platform.authoring.fingerprint import fingerprint
from fulmen.platform.models import ModelSpec

Check = Callable[[Any, Any], object]


@dataclass(frozen=True)
class ModelDeclared(Declared):
    """Has either a spec or an error."""

    name: str
    spec: ModelSpec | None
    check: Check | None
    error: str | None


def model(
    name: str,
    features: Iterable[str | Feature],
    *,
    holdout: str | os.PathLike[str] | None = None,
    time: str = "ts",
    check: Check | None = None,
    max_null_change: float = 0.1,
    max_shift: float = 0.25,
) -> None:
    """Declares a model: names, globs and `name@3` pins, in the order of its columns.

    A change to a column is refused if it changes the type, moves the share of nulls by more than `max_null_change`,
    or moves the values by more than `max_shift` standard deviations. Then `check(old, new)` gets the `holdout` file,
    timed by its column `time`, backfilled with the live and the proposed features, and must return true.

    A fault here rejects this model, and nothing else in its file.
    """
    location, module_file = call_site()
    try:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise DefinitionError('a model\'s name is up to 255 letters, digits, "_", ".", ":" and "-"')
        if not (isinstance(time, str) and time):
            raise DefinitionError("time= names the holdout's column that holds each row's time")
        if not isinstance(holdout, str | os.PathLike | None):
            raise DefinitionError(f"holdout= is the path of a file, not a {type(holdout).__name__}")
        spec = ModelSpec(
            name,
            _patterns(features),
            None if holdout is None else _portable(holdout),
            time,
            _threshold("max_null_change", max_null_change),
            _threshold("max_shift", max_shift),
            None if check is None else fingerprint(_taking_two(check)),
        )
    except Exception as error:
        announce(ModelDeclared(location, module_file, str(name), None, None, describe_exception(error)[1]))
    else:
        announce(ModelDeclared(location, module_file, name, spec, check, None))


def _patterns(features: object) -> list[str]:
    if isinstance(features, str | Feature | Set) or not isinstance(features, Iterable):
        raise DefinitionError('features= is an ordered list, as in ["ctr_7d", "clicks_*"]')
    patterns = [entry.name if isinstance(entry, Feature) else entry for entry in features]
    if not patterns:
        raise DefinitionError("features= is empty")
    for pattern in patterns:
        if not (isinstance(pattern, str) and pattern.isprintable()):
            raise DefinitionError(f"features= lists names, globs and features, not {pattern!r}")
        split_reference(pattern)
    pattern, times = Counter(patterns).most_common(1)[0]
    if times > 1:
        raise DefinitionError(f'features= lists "{pattern}" twice')
    return patterns


def _portable(path: str | os.PathLike[str]) -> str:
    """Files run in the project's folder. A path inside it must read the same in every checkout."""
    relative = os.path.relpath(path)
    return os.fspath(path) if relative.startswith("..") else relative


def _threshold(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise DefinitionError(f"{name}= is a finite number, zero or more, not {value!r}")
    return float(value)


def _taking_two(check: Check) -> Check:
    try:
        inspect.signature(check).bind("old", "new")
    except TypeError:
        raise DefinitionError("check= is a function of two tables: check(old, new)") from None
    except ValueError:
        pass  # a function written in C may not tell its signature
    return check
