"""Telling whether a function was edited, so that a release notices a new threshold inside a model's check."""

import hashlib
import inspect
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import CodeType, FunctionType, ModuleType

from fulmen.platform.authoring.declarations import is_authors

_Plain = str | bytes | int | float | Decimal | Fraction | date | time | timedelta | None


def fingerprint(function: object) -> str:
    """Covers its source, and the author's functions, classes and plain values that it names. Not its place."""
    return hashlib.sha256(ascii(list(_parts(function, set()))).encode()).hexdigest()[:32]


def _parts(value: object, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _Plain):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    yield type(value).__name__
    if isinstance(value, set | frozenset):
        yield from sorted(fingerprint(member) for member in value)
        return
    for held in _held_by(value):
        yield from _parts(held, seen)


def _held_by(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return _read_by(value) if is_authors(value.__code__.co_filename) else [value.__qualname__]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    kind = value if isinstance(value, type) else type(value)
    methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
    own = [method for method in methods if is_authors(method.__code__.co_filename)]
    return [*own, getattr(value, "__dict__", None)] if own and kind is not value else [*own]


def _read_by(function: FunctionType) -> list[object]:
    try:
        source: object = inspect.getsource(function)
    except (OSError, SyntaxError):
        source = function.__code__.co_code
    names = sorted(set(_names(function.__code__)))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [value for value in named if isinstance(value, ModuleType)]:
        file = vars(module).get("__file__")
        if file and is_authors(file):
            named += [vars(module)[name] for name in names if name in vars(module)]
    enclosed = []
    for cell in function.__closure__ or ():
        try:
            enclosed.append(cell.cell_contents)
        except ValueError:  # assigned further down
            enclosed.append(None)
    return [source, function.__defaults__, function.__kwdefaults__, *named, *enclosed]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
