"""Every error that Fulmen raises on purpose."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from fulmen.masking import masked

_MAX_NAMES_LISTED = 12


class FulmenError(Exception):
    """The base of all Fulmen errors. Its text names the cause and is fit to show without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(part) if isinstance(part, str) else part for part in args))


class DefinitionError(FulmenError):
    """A source, request or feature is declared wrongly."""


class ConfigError(FulmenError):
    """A compiled feature cannot be loaded."""


class InputError(FulmenError):
    """A request, a file, a setting or an argument is not what it has to be."""


class NotFoundError(FulmenError):
    """No feature, source or version has that name."""


class NotReadyError(FulmenError):
    """A value that had to be computed could not be."""


class StorageError(FulmenError):
    """A store cannot be opened, read or written."""


class ConflictError(FulmenError):
    """An idempotency key was used before, for other rows."""


class AccessError(FulmenError):
    """A server refused a client's token, or its lack of one."""


class UnavailableError(FulmenError):
    """A server could not be reached, or did not answer in time."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error: the nearest known name, else all of them if they are few."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f' Did you mean "{nearest[0]}"?'
    if 0 < len(names) <= _MAX_NAMES_LISTED:
        return f" Choose from: {', '.join(names)}."
    return ""


def hint(name: str, known: Iterable[str], instead: Mapping[str, str]) -> str:
    """As `suggestion`, for the name of an operator, where a similar name often computes something else.

    `instead` has the right way for names that are missing, by those names or globs with spaces between them. Otherwise
    only a known name that is one slip of the fingers away is suggested.
    """
    for names, way in instead.items():
        if any(fnmatchcase(name, pattern) for pattern in names.split()):
            return f" Instead, {way}."
    for candidate in sorted(known, key=lambda other: (other[:1] != name[:1], other)):
        if _is_mistyped(name.lower(), candidate.lower()):
            return f' Did you mean "{candidate}"?'
    return " The operator reference lists what there is, and fm.udf computes anything else value by value."


def _is_mistyped(typed: str, name: str) -> bool:
    """Whether they differ by underscores, or by one letter or one swap, in a way that seldom makes another word.

    So `min` is not `sin`, `sort` is not `sqrt`, and `rsplit` is not `split`.
    """
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    start = next((place for place, letter in enumerate(name) if typed[place : place + 1] != letter), len(name))
    rest, wanted = typed[start:], name[start:]
    is_replaced, is_added = rest[1:] == wanted[1:] and len(name) > 5, rest[1:] == wanted and start > 0
    is_slip = is_replaced or is_added or rest == wanted[1:] or rest[1::-1] + rest[2:] == wanted
    return is_slip and len(name) > 3


def listed(items: Sequence[str], most: int = 5) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
