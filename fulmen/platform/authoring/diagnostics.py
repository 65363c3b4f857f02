"""What authors are shown: errors that say what to write, and a notebook's view of a definition."""

from html import escape
from typing import ClassVar, NoReturn

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.node import Node
from fulmen.planner.spelling import spell

_MAX_CHARACTERS = 2000
_FRAME = "border-left:3px solid #e0a100;padding:2px 10px"


class NotAValue:
    """Something on the way to a value, such as a stream. Using it as a value raises an error that says what to write.

    By default Python would compare it by identity and take it for true, and a constant would be released.
    """

    __slots__ = ()
    #: How to get a value from it.
    _advice: ClassVar[str]

    def _refuse(self, *operands: object) -> NoReturn:
        raise DefinitionError(f"{self!r} is not a value. {self._advice}")

    def _operate(self, *operands: object) -> NoReturn:
        self._refuse()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _operate
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = _operate
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _operate
    __and__ = __or__ = __rand__ = __ror__ = __invert__ = _operate
    __hash__ = object.__hash__


class UnknownNameError(DefinitionError, AttributeError):
    """An AttributeError too, so that hasattr() and notebooks keep working."""


def no_such_method(called: str, owner: type, name: str) -> UnknownNameError:
    methods = [method for method in dir(owner) if not method.startswith("_")]
    return UnknownNameError(f'{called} has no method "{name}".{suggestion(name, methods)}')


def kind_of(node: Node) -> str:
    if node.row_source:
        return f"{node.type} for each row of {node.row_source}"
    return f"{node.type} for each candidate" if node.per_candidate else node.type.value


def card(title: str, node: Node | None, *paragraphs: str) -> str:
    parts = [f"<b>{escape(title)}</b>"]
    if node is not None:
        parts.append(f' <span style="opacity:.7">{escape(kind_of(node))}</span>')
    parts += [f"<div>{escape(text[:_MAX_CHARACTERS])}</div>" for text in paragraphs if text]
    if node is not None:
        definition = escape(spell(node, _MAX_CHARACTERS, in_lines=True))
        parts.append(f'<pre style="white-space:pre-wrap;margin:4px 0">{definition}</pre>')
    # The classes keep a notebook from reading text between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME}">{"".join(parts)}</div>'
