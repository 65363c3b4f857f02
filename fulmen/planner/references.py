"""A reference asks for a feature or a model by name, or as `name@3`. A glob stands for several names."""

import fnmatch
import re
from collections.abc import Iterable

from fulmen.errors import InputError

_GLOB_CHARACTERS = frozenset("*?[")
_PINNED = re.compile(r"([^@*?\[]+)@([1-9][0-9]{0,8})")


def is_glob(pattern: str) -> bool:
    return not _GLOB_CHARACTERS.isdisjoint(pattern)


def literal_prefix(glob: str) -> str:
    """The text before its first wildcard."""
    return re.split(r"[*?\[]", glob, maxsplit=1)[0]


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(pattern)).match, names))


def split_reference(reference: str) -> tuple[str, int | None]:
    """The name, and the version if it names one."""
    if "@" not in reference:
        return reference, None
    parts = _PINNED.fullmatch(reference)
    if parts is None:
        raise InputError(f'"{reference}" is not a name with a version, as in "ctr_7d@3". Versions count from 1.')
    return parts[1], int(parts[2])
