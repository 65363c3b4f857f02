"""`fm.feature` and `fm.label`: runs a definition once and compiles it alone."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NoReturn, Protocol, cast, overload

from fulmen.errors import DefinitionError
from fulmen.operators.node import in_order
from fulmen.operators.streams import AFTER
from fulmen.planner.config import Config
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.cards import card, kind_of
from fulmen.platform.authoring.declarations import FeatureDeclared, announce, call_site, describe_exception
from fulmen.platform.authoring.expression import Expression, Sources, as_expression
from fulmen.platform.authoring.mistakes import NotAValue, UnknownNameError
from fulmen.platform.authoring.udf import check_udfs

Definition = Callable[[], object]

#: Of a feature or a model. It leaves out what globs, routes and "name@version" give a meaning to.
NAME = re.compile(r"\w[\w.:\-]{0,254}")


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
    if not is_label and any(node.op is AFTER for node in in_order([expression._node])):
        raise DefinitionError(
            "it reads events from after the request, which no server can know. "
            "Declare it with fm.label, or use within()"
        )
    return expression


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
