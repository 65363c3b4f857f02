"""Writes a function's source in one layout, so that its ID follows its code and nothing else.

It works on tokens and copies each as it was typed. `ast.unparse` and `ast.dump` change between Python versions.
"""

import ast
import io
import tokenize
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

_INDENT = "    "
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


class _Token(NamedTuple):
    kind: int
    text: str
    line: int
    #: Whether white space or a line break stands before it.
    spaced: bool


def canonical_text(file_text: str, function: ast.FunctionDef, first_line: int) -> str:
    """The function from `first_line` on: a statement a line, without comments, blank lines or its docstring."""
    text = "".join(io.StringIO(file_text).readlines()[first_line - 1 : function.end_lineno])
    skipped = _docstring_line(function) - first_line + 1
    lines, statement, depth = [], list[_Token](), 0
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


def _tokens(text: str) -> Iterator[_Token]:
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
            yield _Token(kind, text[start:end], line, start > previous_end or text[start - 1 : start] == "\n")
            previous_end = end


def _join(statement: list[_Token]) -> str:
    parts = [statement[0].text]
    for token in statement[1:]:
        if token.spaced and parts[-1] not in _OPENING and token.text not in _CLOSING:
            parts.append(" ")
        parts.append(token.text)
    return "".join(parts)
