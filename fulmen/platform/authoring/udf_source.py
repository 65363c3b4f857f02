"""Finds a UDF's source and makes a module of it that stands alone, or says what it reaches for."""

import ast
import builtins
import linecache
import symtable
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from fulmen.errors import DefinitionError
from fulmen.platform.authoring.udf_text import canonical_text

_MISSING = object()


class Origin(NamedTuple):
    """Where a function is defined."""

    file: str
    #: That of its `fm.udf` decorator if `decorated`, and else its first.
    line: int
    decorated: bool
    globals: Mapping[str, Any]


class _File(NamedTuple):
    text: str
    tree: ast.Module
    scope: symtable.SymbolTable


def standalone_source(origin: Origin) -> tuple[str, str] | None:
    """The function's name, and its source after the imports that it needs. None if no `def` stands there."""
    linecache.checkcache(origin.file)
    file = _parse("".join(linecache.getlines(origin.file, dict(origin.globals))))
    for function in ast.walk(file.tree):
        if isinstance(function, ast.FunctionDef) and (first_line := _first_line(function, origin)):
            text = canonical_text(file.text, function, first_line)
            return function.name, "".join(sorted(_imports_needed(text, function, file, origin))) + text
    return None


@lru_cache(maxsize=4)
def _parse(text: str) -> _File:
    return _File(text, ast.parse(text), symtable.symtable(text, "<definitions>", "exec"))


def _first_line(function: ast.FunctionDef, origin: Origin) -> int | None:
    """Where the UDF starts, if this is its function: the decorators below `fm.udf` are part of it."""
    starts = [*(decorator.lineno for decorator in function.decorator_list), function.lineno]
    if not origin.decorated:
        return starts[0] if starts[0] == origin.line else None
    return next(start for start in starts if start > origin.line) if starts[0] <= origin.line < starts[-1] else None


def _imports_needed(text: str, function: ast.FunctionDef, file: _File, origin: Origin) -> set[str]:
    try:
        reached = set(_outside_names(symtable.symtable(text, "<udf>", "exec"))) - {function.name}
    except SyntaxError as error:
        raise DefinitionError(f"it reaches for a closure: {error.msg}") from None
    enclosing = _enclosing_names(file.scope, function) or set()
    top_level = {symbol.get_name() for symbol in file.scope.get_symbols() if symbol.is_local()}
    paths = {ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    imports, refused = set[str](), []
    for name in sorted(reached):
        if name in enclosing:
            refused.append(f'"{name}", a variable of the code around it (a closure)')
        elif name in origin.globals or name in top_level or not hasattr(builtins, name):
            found = set(_imports_of(name, origin.globals.get(name, _MISSING), file.tree, paths))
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


def _imports_of(name: str, value: object, tree: ast.Module, paths: set[str]) -> Iterator[str]:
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


def _top_level_imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _top_level_imports(child)


def _library(name: str | None) -> object:
    """The module, if a worker can import it too, and else an object that is nothing else. A definition file is run
    by hand and so has no spec."""
    module = sys.modules.get(name or "")
    return module if getattr(module, "__spec__", None) else object()
