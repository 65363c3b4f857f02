"""`fm.udf`: a user's function as an operator."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, overload

from fulmen.errors import DefinitionError
from fulmen.operators.node import Node, in_order, make_node
from fulmen.operators.udf import UDF
from fulmen.platform.authoring.constants import read_result_type
from fulmen.platform.authoring.expression import Expression, as_expression, merge_sources
from fulmen.platform.authoring.mistakes import NotAValue
from fulmen.platform.authoring.udf_source import Origin, standalone_source

Function = Callable[..., Any]

#: Why each node of a refused UDF was refused, by ID. Applying one does not raise, which at the top level of a file
#: would reject all its features.
_refused: dict[str, str] = {}


class UserFunction(NotAValue):
    """Calling it on expressions and constants gives an expression. `function` is the plain function, for tests."""

    _advice = "Call it on the values that it takes"

    def __init__(self, function: Function, returns: object, caller: FrameType | None) -> None:
        self.function, self.__doc__ = function, function.__doc__
        self._returns = returns
        self._name, self._source = str(getattr(function, "__name__", "function")), ""
        self._fault: str | None = None
        for origin in _origins(function, caller):
            try:
                found = standalone_source(origin)
            except DefinitionError as error:
                self._fault = f"{self!r} ({Path(origin.file).name}:{origin.line}) cannot be used: {error}"
                return
            if found:
                self._name, self._source = found
                return
        self._fault = f"the source of {self!r} cannot be found. Write it with a plain def, in a file"

    def __call__(self, *arguments: object, **named: object) -> Expression:
        if self._returns is None:
            raise DefinitionError(f"{self!r} needs the type of its result, as in @fm.udf(returns=float)")
        returns = read_result_type(self._returns, f"the return type of {self._name}")
        values = [as_expression(argument) for argument in self._in_order(arguments, named)]
        code = self._source if self._fault is None else f"raise ValueError({self._fault!r})\n"
        node = make_node(UDF, [value._node for value in values], returns, name=self._name, code=code)
        if self._fault is not None:
            _refused[node.id] = self._fault
        return Expression(node, merge_sources(*(value._sources for value in values)))

    def _in_order(self, arguments: tuple[object, ...], named: dict[str, object]) -> tuple[object, ...]:
        # Some compiled functions have no signature to check against.
        with suppress(ValueError):
            try:
                bound = inspect.signature(self.function).bind(*arguments, **named)
            except TypeError as error:
                raise DefinitionError(f"{self!r} cannot be called like this: {error}") from None
            arguments, named = bound.args, bound.kwargs
        if named:
            raise DefinitionError(f'{self!r} gets its arguments by position, which "{next(iter(named))}" has not')
        return arguments

    def __repr__(self) -> str:
        return f"the UDF {self._name}"


def _origins(function: Function, caller: FrameType | None) -> list[Origin]:
    """The caller's line comes first: it finds the `def` even under a decorator that hides the function."""
    origins = [Origin(caller.f_code.co_filename, caller.f_lineno, True, caller.f_globals)] if caller else []
    if inspect.isfunction(function) and function.__code__.co_name != "<lambda>":
        code = function.__code__
        origins.append(Origin(code.co_filename, code.co_firstlineno, False, function.__globals__))
    return origins


def check_udfs(output: Node) -> None:
    """Raises if the graph uses a UDF that was refused."""
    if _refused:
        for node in in_order([output]):
            if node.id in _refused:
                raise DefinitionError(_refused[node.id])


@overload
def udf(function: Function, /, *, returns: object) -> UserFunction: ...


@overload
def udf(*, returns: object) -> Callable[[Function], UserFunction]: ...


def udf(
    function: Function | None = None, /, *, returns: object = None
) -> UserFunction | Callable[[Function], UserFunction]:
    """Declares a function from Arrow arrays to one Arrow array of the type `returns`. It must work row by row.

    Its source is shipped, so it may use its arguments, builtins and imported libraries, and no other global.
    """
    if function is None:
        return lambda later: UserFunction(later, returns, sys._getframe(1))
    if isinstance(function, type):
        raise DefinitionError(f"a UDF's type is given by keyword: @fm.udf(returns={function.__name__})")
    return UserFunction(function, returns, None)
