"""`fm.feature`, `fm.label` and `fm.model`.

A feature's function runs once, and its expression is compiled alone. A model is an ordered list of features, with the
checks that a change to one of them must pass.
"""

import hashlib
import inspect
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal, NoReturn, Protocol, cast, overload

from fulmen.errors import DefinitionError
from fulmen.operators.aggregates import COUNT
from fulmen.operators.collections import PAD
from fulmen.operators.jit import names_in
from fulmen.operators.joins import key_of
from fulmen.operators.node import Node, in_order, make_node
from fulmen.operators.streams import AFTER, LOOKUP, lookup_of
from fulmen.planner.config import Config
from fulmen.planner.references import split_reference
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.declarations import (
    Declared,
    FeatureDeclared,
    announce,
    call_site,
    describe_exception,
    is_user_code,
)
from fulmen.platform.authoring.diagnostics import NotAValue, UnknownNameError, card, kind_of
from fulmen.platform.authoring.expression import Expression, Sources, as_expression, as_node
from fulmen.platform.authoring.functions import when
from fulmen.platform.authoring.udf import check_udfs
from fulmen.platform.source import ModelSpec

Definition = Callable[[], object]

#: Of a feature or a model. It leaves out what globs, routes and "name@version" give a meaning to.
NAME = re.compile(r"\w[\w.:\-]{0,254}")

_Plain = str | bytes | int | float | Decimal | Fraction | date | time | timedelta | None

Check = Callable[[Any, Any], object]


class Feature(NotAValue):
    """Calling it gives its expression. The caller copies the nodes, and so does not depend on its release."""

    def __init__(self, name: str, config: Config | None, sources: Sources, error: str | None) -> None:
        self.name = name
        self._config, self._sources, self._error = config, sources, error

    def __call__(self) -> Expression:
        if self._config is None:
            raise DefinitionError(f"it uses {self.name}, which is broken: {self._error}")
        return Expression(self._config.output, self._sources)

    def _refuse(self, *operands: object) -> NoReturn:
        raise UnknownNameError(f"{self.name} is a feature, not yet a value. Call it: {self.name}()")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        if self._config is None:
            return f"<broken feature {self.name}: {self._error}>"
        kind, output = "label" if self._config.is_label else "feature", self._config.output
        return f"<{kind} {self.name}: {kind_of(output)} = {spell(output)}>"

    def _repr_html_(self) -> str:
        if (config := self._config) is None:
            return card(self.name, None, f"Broken: {self._error}")
        about = {"Owner": config.owner, "Tags": ", ".join(config.tags)}
        facts = " ".join(f"{heading}: {text}." for heading, text in about.items() if text)
        return card(f"{self.name}, a label" if config.is_label else self.name, config.output, config.description, facts)


def evaluate(function: Definition, is_label: bool) -> Expression:
    if not callable(function):
        raise DefinitionError("fm.feature takes a function without arguments: put lambda: before the expression")
    value = function()
    if value is None:
        raise DefinitionError("its function returns nothing: is a return missing?")
    expression = as_expression(value)
    check_udfs(expression._node)
    if source := expression._node.row_source:
        raise DefinitionError(
            f"this has a value for each row of {source}, and a feature needs one for the request. "
            "Look the source up, then aggregate or take a column"
        )
    nodes = in_order([expression._node])
    if not any(node.op is AFTER for node in nodes):
        return expression
    if not is_label:
        raise DefinitionError(
            "it reads events from after the request, which no server can know. "
            "Declare it with fm.label, or use within()"
        )
    return _null_until_finished(expression, nodes)


def _null_until_finished(label: Expression, nodes: list[Node]) -> Expression:
    """A window that has not ended gives null, which `pad` would fill and an aggregate over a join would skip."""
    padded = {node.id for node in in_order(node for node in nodes if node.op is PAD)}
    for window in (node for node in nodes if node.op is AFTER):
        if (lookup := lookup_of(window)).row_source:
            # Whether a window has ended does not depend on its key, and a null key reads no rows.
            params = {name: value for name, value in lookup.params.items() if name != "as_of"}
            no_key = [as_node(None, part.type) for part in key_of(lookup).values()]
            window = make_node(AFTER, [make_node(LOOKUP, no_key, **params)], **window.params)
        elif window.id not in padded:
            continue
        label = when(~Expression(make_node(COUNT, [window])).is_null()).then(label).otherwise(None)
    return label


def _compile(name: str, output: Expression, description: object, owner: object, tags: object, is_label: bool) -> Config:
    if not NAME.fullmatch(name):
        raise DefinitionError('give it a name= of up to 255 letters, digits, "_", ".", ":" and "-"')
    listed: list[Any] = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    if not (isinstance(description, str) and isinstance(owner, str | None) and all(isinstance(t, str) for t in listed)):
        raise DefinitionError("its description and owner are text, and its tags are a list of texts")
    # A lone surrogate fails here, for this feature alone, and not when its config is written.
    "".join([description, owner or "", *listed]).encode()
    return Config(name, output._node, inspect.cleandoc(description), owner, tuple(sorted(set(listed))), is_label)


class _Declarer(Protocol):
    """Takes the function, or else gives a decorator."""

    @overload
    def __call__(
        self,
        function: Definition,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        owner: str | None = None,
        tags: Iterable[str] = (),
    ) -> Feature: ...

    @overload
    def __call__(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        owner: str | None = None,
        tags: Iterable[str] = (),
    ) -> Callable[[Definition], Feature]: ...


def _declarer(kind: Literal["feature", "label"], doc: str) -> _Declarer:
    is_label = kind == "label"

    def declare(
        function: Definition | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        owner: str | None = None,
        tags: Iterable[str] = (),
    ) -> object:
        if function is None:
            return partial(declare, name=name, description=description, owner=owner, tags=tags)
        if isinstance(function, str):
            raise DefinitionError(f'a {kind} is named by keyword: fm.{kind}(name="{function}")')
        if name is None:
            name = function.name if isinstance(function, Feature) else getattr(function, "__name__", "<unnamed>")
        name = str(name)
        if description is None:
            description = (function.__doc__ if inspect.isfunction(function) else None) or ""
        location, module_file = call_site()
        try:
            output = evaluate(function, is_label)
            config = _compile(name, output, description, owner, tags, is_label)
        except (Exception, SystemExit) as error:
            place, cause = describe_exception(error)
            announce(FeatureDeclared(location, module_file, name, None, (), cause, place or location))
            return Feature(name, None, (), cause)
        announce(FeatureDeclared(location, module_file, name, config, output._sources, None, None))
        return Feature(name, config, output._sources, None)

    declare.__name__ = declare.__qualname__ = kind
    declare.__doc__ = doc
    return cast(_Declarer, declare)


feature = _declarer(
    "feature",
    """Declares a feature, named and described by its function unless told otherwise.

    The function runs once, here. An exception in it rejects this feature and those that call it, and no other.
    """,
)
label = _declarer(
    "label", "Declares what a model learns to predict. It may use `after`, ships like a feature, and is never served."
)


def fingerprint(function: object) -> str:
    """Changes when a model's check is edited, so that a release notices a new threshold in it.

    It covers the function's source, and the author's functions, classes and plain values that it names. It does not
    cover the file or the line.
    """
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
        return _read_by(value) if is_user_code(value.__code__.co_filename) else [value.__qualname__]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    kind = value if isinstance(value, type) else type(value)
    methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
    user_methods = [method for method in methods if is_user_code(method.__code__.co_filename)]
    return [*user_methods, getattr(value, "__dict__", None)] if user_methods and kind is not value else [*user_methods]


def _read_by(function: FunctionType) -> list[object]:
    try:
        source: object = inspect.getsource(function)
    except (OSError, SyntaxError):
        source = function.__code__.co_code
    names = sorted(set(names_in(function.__code__)))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [value for value in named if isinstance(value, ModuleType)]:
        file = vars(module).get("__file__")
        if file and is_user_code(file):
            named += [vars(module)[name] for name in names if name in vars(module)]
    enclosed = []
    for cell in function.__closure__ or ():
        try:
            enclosed.append(cell.cell_contents)
        except ValueError:  # assigned further down
            enclosed.append(None)
    return [source, function.__defaults__, function.__kwdefaults__, *named, *enclosed]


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
    onnx: str | os.PathLike[str] | None = None,
    holdout: str | os.PathLike[str] | None = None,
    time: str = "ts",
    check: Check | None = None,
    max_null_change: float = 0.1,
    max_shift: float = 0.25,
) -> None:
    """Declares a model: names, globs and `name@3` pins, in the order of its columns.

    `onnx` is the file of its weights, which is released with it, and which `predict` runs on the columns.

    A change to a column is refused if it changes the type, moves the share of nulls by more than `max_null_change`,
    or moves the values by more than `max_shift` standard deviations. Then `check(old, new)` gets the `holdout` file,
    timed by its column `time`, backfilled with the live and the proposed features, and must return true. With
    `onnx`, a `holdout` and no `check`, `max_shift` bounds how far the change moves the score instead.

    A fault here rejects this model, and nothing else in its file.
    """
    location, module_file = call_site()
    try:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise DefinitionError('a model\'s name is up to 255 letters, digits, "_", ".", ":" and "-"')
        if not (isinstance(time, str) and time):
            raise DefinitionError("time= names the holdout's column that holds each row's time")
        for option, path in (("onnx", onnx), ("holdout", holdout)):
            if not isinstance(path, str | os.PathLike | None):
                raise DefinitionError(f"{option}= is the path of a file, not a {type(path).__name__}")
        spec = ModelSpec(
            name,
            _patterns(features),
            None if holdout is None else _portable(holdout),
            time,
            _threshold("max_null_change", max_null_change),
            _threshold("max_shift", max_shift),
            None if check is None else fingerprint(_taking_two(check)),
            onnx=None if onnx is None else _portable(onnx),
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
    """Makes a path inside the project relative, so that it reads the same in every checkout."""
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
