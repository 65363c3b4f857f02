"""How features and models are asked for: by name, by glob, or as `name@3`."""

import fnmatch
import re
from collections.abc import Iterable

from fulmen.errors import InputError

_GLOB_CHARACTERS = frozenset("*?[")
_PINNED = re.compile(r"([^@*?\[]+)@([1-9][0-9]{0,8})")


def is_glob(pattern: str) -> bool:
    return not _GLOB_CHARACTERS.isdisjoint(pattern)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(pattern)).match, names))


def split_label(label: str) -> tuple[str, int | None]:
    """The name, and the version if it names one."""
    if "@" not in label:
        return label, None
    parts = _PINNED.fullmatch(label)
    if parts is None:
        raise InputError(f'"{label}" is not a name with a version, as in "ctr_7d@3". Versions count from 1.')
    return parts[1], int(parts[2])
