"""`fm.udf`: a user's function as an operator.

The function is shipped as source, so this module finds that source, adds the imports that it needs, and refuses it if
it reaches for anything else. The source is written in one layout, so that its ID follows its code and nothing else.
That is done on tokens, since `ast.unparse` and `ast.dump` change between Python versions.

A function from a notebook or a prompt can only be tried, since a release reads files. Its imports may stand in another
cell, so they are found by their values. Where Python keeps no source at all, its bytecode stands in for that.
"""

import ast
import builtins
import dis
import inspect
import io
import linecache
import marshal
import symtable
import sys
import tokenize
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, overload

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import UDF
from fulmen.operators.node import Node, in_order, make_node
from fulmen.platform.authoring.constants import read_result_type
from fulmen.platform.authoring.declarations import is_collecting
from fulmen.platform.authoring.diagnostics import NotAValue
from fulmen.platform.authoring.expression import Expression, as_expression, merge_sources

_INDENT = "    "
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")

_MISSING = object()

Function = Callable[..., Any]

#: Why each node of a refused UDF was refused, by ID. Applying one does not raise, which at the top level of a file
#: would reject all its features.
_refused: dict[str, str] = {}


class _SourceToken(NamedTuple):
    kind: int
    text: str
    line: int
    #: Whether white space or a line break stands before it.
    spaced: bool


def canonical_text(file_text: str, function: ast.FunctionDef, first_line: int) -> str:
    """The function from `first_line` on: a statement a line, without comments, blank lines or its docstring."""
    text = "".join(io.StringIO(file_text).readlines()[first_line - 1 : function.end_lineno])
    skipped = _docstring_line(function) - first_line + 1
    lines, statement, depth = [], list[_SourceToken](), 0
    for token in _tokens(text.rstrip() + "\n"):
        if token.kind == tokenize.INDENT:
            # The function's own indentation, if it is nested in something, does not count.
            depth += token.line > 1
        elif token.kind == tokenize.DEDENT:
            depth -= 1
        elif token.kind == tokenize.NEWLINE:
            if not (statement[0].line == skipped and all(part.kind == tokenize.STRING for part in statement)):
                lines.append(_INDENT * depth + _join(statement) + "\n")
            statement = []
        elif token.kind not in (tokenize.COMMENT, tokenize.NL):
            statement.append(token)
    return "".join(lines)


def _docstring_line(function: ast.FunctionDef) -> int:
    """Zero if there is none to leave out. A docstring's text changes with the function's indentation."""
    return function.body[0].lineno if len(function.body) > 1 and ast.get_docstring(function) is not None else 0


def _tokens(text: str) -> Iterator[_SourceToken]:
    """An f-string is one token, as in Python 3.11. Later versions split it up."""
    line_starts = [0, *accumulate(map(len, io.StringIO(text).readlines()))]
    nesting = start = previous_end = line = 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        name = tokenize.tok_name[token.type]
        if nesting == 0:
            line = token.start[0]
            start = line_starts[line - 1] + token.start[1]
        nesting += name.endswith("STRING_START") - name.endswith("STRING_END")
        if nesting == 0:
            if name.endswith("STRING_END"):
                kind, end = tokenize.STRING, line_starts[token.end[0] - 1] + token.end[1]
            else:
                kind, end = token.type, start + len(token.string)
            yield _SourceToken(kind, text[start:end], line, start > previous_end or text[start - 1 : start] == "\n")
            previous_end = end


def _join(statement: list[_SourceToken]) -> str:
    parts = [statement[0].text]
    for token in statement[1:]:
        if token.spaced and parts[-1] not in _OPENING and token.text not in _CLOSING:
            parts.append(" ")
        parts.append(token.text)
    return "".join(parts)


class UdfOrigin(NamedTuple):
    """Where a function is defined."""

    file: str
    #: The line of its `fm.udf` decorator if `decorated`, or else the function's first line.
    line: int
    decorated: bool
    globals: Mapping[str, Any]

    @property
    def is_interactive(self) -> bool:
        """Whether it is in a notebook's cell, at a prompt or in `python -c`, and so can never be released."""
        return not is_collecting() and not ("__file__" in self.globals and Path(self.file).is_file())


class _ModuleSource(NamedTuple):
    text: str
    tree: ast.Module
    scope: symtable.SymbolTable


def standalone_source(origin: UdfOrigin) -> tuple[str, str] | None:
    """The function's name, and its source after the imports that it needs. None if no `def` stands there."""
    linecache.checkcache(origin.file)
    file = _parse("".join(linecache.getlines(origin.file, dict(origin.globals))))
    for function in ast.walk(file.tree):
        if isinstance(function, ast.FunctionDef) and (first_line := _first_line(function, origin)):
            text = canonical_text(file.text, function, first_line)
            return function.name, "".join(sorted(_imports_needed(text, function, file, origin))) + text
    return None


@lru_cache(maxsize=4)
def _parse(text: str) -> _ModuleSource:
    return _ModuleSource(text, ast.parse(text), symtable.symtable(text, "<definitions>", "exec"))


def _first_line(function: ast.FunctionDef, origin: UdfOrigin) -> int | None:
    """Where the UDF starts, if this is its function: the decorators below `fm.udf` are part of it."""
    starts = [*(decorator.lineno for decorator in function.decorator_list), function.lineno]
    if not origin.decorated:
        return starts[0] if starts[0] == origin.line else None
    return next(start for start in starts if start > origin.line) if starts[0] <= origin.line < starts[-1] else None


def _imports_needed(text: str, function: ast.FunctionDef, file: _ModuleSource, origin: UdfOrigin) -> set[str]:
    try:
        reached = set(_outside_names(symtable.symtable(text, "<udf>", "exec"))) - {function.name}
    except SyntaxError as error:
        raise DefinitionError(f"it reaches for a closure: {error.msg}") from None
    enclosing = _enclosing_names(file.scope, function) or set()
    top_level = {symbol.get_name() for symbol in file.scope.get_symbols() if symbol.is_local()}
    paths = {ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    outside = {name for name in reached if name in origin.globals or name in top_level or not hasattr(builtins, name)}
    return _imports_for(outside | (reached & enclosing), enclosing, file.tree, paths, origin)


def _imports_for(
    names: Set[str], enclosing: Set[str], tree: ast.Module, paths: Set[str], origin: UdfOrigin
) -> set[str]:
    """Raises for a name that no import gives."""
    imports, refused = set[str](), []
    for name in sorted(names):
        if name in enclosing:
            refused.append(f'"{name}", a variable of the code around it (a closure)')
        else:
            value = origin.globals.get(name, _MISSING)
            found = set(_imports_of(name, value, tree, paths))
            if not found and origin.is_interactive:
                found = set(_imports_by_value(name, value, paths))
            imports |= found
            if not found:
                refused.append(f'the global "{name}"')
    if refused:
        raise DefinitionError(
            f"it reaches for {' and '.join(refused)}. A UDF is shipped alone: pass the value as an argument, "
            "or define or import it inside the function"
        )
    return imports


def _outside_names(scope: symtable.SymbolTable) -> Iterator[str]:
    """The names that the scope, or one inside it, leaves to the module."""
    for symbol in scope.get_symbols():
        if symbol.is_declared_global() or (symbol.is_global() and not symbol.is_local()):
            yield symbol.get_name()
    for child in scope.get_children():
        yield from _outside_names(child)


def _enclosing_names(scope: symtable.SymbolTable, function: ast.FunctionDef) -> set[str] | None:
    """The variables of the scopes between this one and the function. None if the function is not inside it."""
    for child in scope.get_children():
        if (child.get_name(), child.get_lineno()) == (function.name, function.lineno):
            return set()
        if (names := _enclosing_names(child, function)) is not None:
            return names | {symbol.get_name() for symbol in child.get_symbols() if symbol.is_local()}
    return None


def _imports_of(name: str, value: object, tree: ast.Module, paths: Set[str]) -> Iterator[str]:
    """The file's imports that give the name its value. `paths` are the dotted names that the function uses."""
    for statement in _top_level_imports(tree):
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            renamed = f" as {name}" if alias.asname and alias.asname != alias.name else ""
            if isinstance(statement, ast.Import):
                if _library(alias.name if alias.asname else name) is value:
                    yield f"import {alias.name if renamed or alias.name in paths else name}{renamed}\n"
            elif not statement.level and getattr(_library(statement.module), alias.name, _library(None)) is value:
                yield f"from {statement.module} import {alias.name}{renamed}\n"


def _imports_by_value(name: str, value: object, paths: Set[str]) -> Iterator[str]:
    if isinstance(value, ModuleType):
        if value.__name__ == name and _library(name) is value:
            submodules = [path for path in paths if path.startswith(f"{name}.") and path in sys.modules]
            yield from (f"import {path}\n" for path in submodules or [name])
        elif _library(value.__name__) is value:
            yield f"import {value.__name__} as {name}\n"
        return
    # A constant such as pi does not say where it is from.
    for module in (getattr(value, "__module__", None), "math", "numpy"):
        for original in (name, getattr(value, "__name__", name)):
            if module != "__main__" and getattr(_library(module), original, _library(None)) is value:
                yield f"from {module} import {original}{'' if original == name else f' as {name}'}\n"
                return


def source_from_bytecode(function: FunctionType, origin: UdfOrigin) -> str:
    """Code that makes the function again, in a worker with the same version of Python."""
    code = function.__code__
    loaded, paths = _globals_loaded(code)
    outside = {name for name in loaded - {code.co_name} if name in origin.globals or not hasattr(builtins, name)}
    imports = _imports_for(outside | {*code.co_freevars}, {*code.co_freevars}, ast.Module([], []), paths, origin)
    try:
        packed = marshal.dumps((code, function.__defaults__, function.__kwdefaults__))
    except ValueError:
        raise DefinitionError("with no source to read them from, its default values have to be plain ones") from None
    return "".join(sorted(imports)) + (
        f"__code, __defaults, __named = __import__('marshal').loads({packed!r})\n"
        f"{code.co_name} = __import__('types').FunctionType(__code, globals(), None, __defaults)\n"
        f"{code.co_name}.__kwdefaults__ = __named\n"
    )


def _globals_loaded(code: CodeType) -> tuple[set[str], set[str]]:
    """The global names that the code reads, and the dotted names that start with them."""
    names, paths, path = set[str](), set[str](), None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.add(path := instruction.argval)
        elif path is not None and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths.add(path := f"{path}.{instruction.argval}")
        else:
            path = None
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        inner_names, inner_paths = _globals_loaded(inner)
        names, paths = names | inner_names, paths | inner_paths
    return names, paths


def _top_level_imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _top_level_imports(child)


def _library(name: str | None) -> object:
    """The module, if a worker can import it too, or else an object that equals nothing.

    A definition file is not importable: it is run directly, and so has no spec.
    """
    module = sys.modules.get(name or "")
    return module if getattr(module, "__spec__", None) else object()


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
                if not found and not origin.decorated and origin.is_interactive and inspect.isfunction(function):
                    found = function.__code__.co_name, source_from_bytecode(function, origin)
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


def _origins(function: Function, caller: FrameType | None) -> list[UdfOrigin]:
    """The caller's line comes first: it finds the `def` even under a decorator that hides the function."""
    origins = [UdfOrigin(caller.f_code.co_filename, caller.f_lineno, True, caller.f_globals)] if caller else []
    if inspect.isfunction(function) and function.__code__.co_name != "<lambda>":
        code = function.__code__
        origins.append(UdfOrigin(code.co_filename, code.co_firstlineno, False, function.__globals__))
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
