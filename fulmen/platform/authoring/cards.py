"""How a notebook shows a feature, an expression or a stream."""

from html import escape

from fulmen.operators.node import Node
from fulmen.planner.spelling import spell

_MOST_CHARACTERS = 2000
_FRAME = "border-left:3px solid #e0a100;padding:2px 10px"


def kind_of(node: Node) -> str:
    if node.row_source:
        return f"{node.type} for each row of {node.row_source}"
    return f"{node.type} for each candidate" if node.per_candidate else node.type.value


def card(title: str, node: Node | None, *paragraphs: str) -> str:
    parts = [f"<b>{escape(title)}</b>"]
    if node is not None:
        parts.append(f' <span style="opacity:.7">{escape(kind_of(node))}</span>')
    parts += [f"<div>{escape(text[:_MOST_CHARACTERS])}</div>" for text in paragraphs if text]
    if node is not None:
        definition = escape(spell(node, _MOST_CHARACTERS, in_lines=True))
        parts.append(f'<pre style="white-space:pre-wrap;margin:4px 0">{definition}</pre>')
    # The classes keep a notebook from reading text between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME}">{"".join(parts)}</div>'
