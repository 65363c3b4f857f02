"""A graph written out as an author would write it."""

import json
import keyword
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fulmen.operators.aggregator import Aggregate
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import SECOND, DType, Kind, from_micros, spell_duration

_COMPARISON, _OR, _AND, _SUM, _PRODUCT, _PREFIX, _POWER, _ATOM = range(8)
#: By operator: its sign, and how tightly that binds.
INFIXES = {
    "equal": ("==", _COMPARISON),
    "not_equal": ("!=", _COMPARISON),
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "or": ("|", _OR),
    "and": ("&", _AND),
    "add": ("+", _SUM),
    "concat": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
    "power": ("**", _POWER),
}
_MIRRORED = {"<": ">", "<=": ">="}
_PREFIXES = {"negate": "-", "not": "~"}
_MAX_ITEMS = 12
_MAX_CHARACTERS_OF_A_CONSTANT = 80
_LINE = 88


class _Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


_LEFT_OUT = _Text("...")


def spell(node: Node, limit: int = 240, *, in_lines: bool = False) -> str:
    """Parts give way to "..." so that it stays about `limit` long. `in_lines` breaks a long one at its last sign."""
    texts = _spell_all(in_order([node]), limit)
    if in_lines and node.op.name in INFIXES and len(texts[node.id].text) > _LINE:
        return _fitted(node, [texts[source.id] for source in node.inputs], limit, "\n").text
    return texts[node.id].text


def spell_each(nodes: Sequence[Node], limit: int) -> dict[str, str]:
    """By ID. `nodes` is a whole graph, each node after its inputs."""
    return {id: text.text for id, text in _spell_all(nodes, limit).items()}


def _spell_all(nodes: Sequence[Node], limit: int) -> dict[str, _Text]:
    texts: dict[str, _Text] = {}
    for node in nodes:
        texts[node.id] = _fitted(node, [texts[source.id] for source in node.inputs], limit)
    return texts


def _fitted(node: Node, inputs: list[_Text], limit: int, gap: str = " ") -> _Text:
    excess = len(_spelt(node, inputs, gap).text) - limit
    for place in sorted(range(len(inputs)), key=lambda place: -len(inputs[place].text)):
        if excess > 0:
            excess -= len(inputs[place].text) - len(_LEFT_OUT.text)
            inputs[place] = _LEFT_OUT
    return _spelt(node, inputs, gap)


def _spelt(node: Node, inputs: Sequence[_Text], gap: str) -> _Text:
    name, params = node.op.name, node.params
    if name in INFIXES:
        return _infix(node, inputs, gap)
    if name in _PREFIXES:
        return _Text(_PREFIXES[name] + inputs[0].within(_PREFIX), _PREFIX)
    if name == "shift":
        return _Text(f"{inputs[0].within(_SUM)} + timedelta(microseconds={params['by']})", _SUM)
    if name == "literal":
        text = spell_constant(params["value"], node.type)
        return _Text(text, _PREFIX if text.startswith("-") else _ATOM)
    return _Text(_call(node, inputs))


def _infix(node: Node, inputs: Sequence[_Text], gap: str) -> _Text:
    (sign, binding), (left, right) = INFIXES[node.op.name], inputs
    may_swap = sign in _MIRRORED or (isinstance(node.op, Elementwise) and node.op.commutative)
    # The graph keeps such operands in an order of its own. An author puts the constant last, and the column first.
    first, second = ((source.op.name == "literal", source.row_source is None) for source in node.inputs)
    if may_swap and first > second:
        sign, left, right = _MIRRORED.get(sign, sign), right, left
    chains = binding not in (_COMPARISON, _POWER)
    return _Text(f"{left.within(binding if chains else binding + 1)}{gap}{sign} {right.within(binding + 1)}", binding)


def _call(node: Node, inputs: Sequence[_Text]) -> str:
    name, params, texts = node.op.name, node.params, [argument.text for argument in inputs]
    match name:
        case "field" | "candidate" | "column":
            return _member(params.get("source", "request" if name == "field" else name), params["name"])
        case "row_time":
            return f"{params['source']}.<time>"
        case "lookup":
            source = f"{params['source']}.as_of({texts.pop()})" if "as_of" in params else params["source"]
            key = ", ".join(f"{column}={text}" for column, text in zip(params["key"], texts, strict=True))
            return f"{source}.lookup({key})" if key else f"{source}.all()"
        case "last" if node.inputs[0].params.get("kind") == "table" and node.inputs[1].op.name == "column":
            return _member(texts[0], node.inputs[1].params["name"])
        case "when":
            return f"fm.when({texts[0]}).then({texts[1]}).otherwise({texts[2]})"
        case "hash_next" if texts[0].startswith("fm.hash("):
            return f"{texts[0][:-1]}, {texts[1]})"
        case "now" | "atan2" | "hash" | "hash_next" | "least" | "greatest":
            return f"fm.{name.removesuffix('_next')}({', '.join(texts)})"
        case "pad":
            return f"{inputs[0].within(_ATOM)}.pad({params['n']}, {texts[1]})"
        case "sum_by" if node.inputs[2].op.name == "fill_null":
            # The method itself fills the nulls.
            texts[2] = texts[2].rpartition(".fill_null(")[0] or texts[2]
        case "haversine":
            return f"fm.haversine({texts[0]}, 0, {texts[1]}, {texts[2]})"
        case "replace":
            pairs = zip(params["keys"][:_MAX_ITEMS], params["values"], strict=False)
            entries = [f"{spell_constant(a, node.inputs[0].type)}: {spell_constant(b, node.type)}" for a, b in pairs]
            entries += ["..."] * (len(params["keys"]) > _MAX_ITEMS)
            return f"{inputs[0].within(_ATOM)}.replace({{{', '.join(entries)}}}, {texts[1]})"
        case "dot" | "cosine" if node.inputs[0].op.name == "literal":
            return f"{inputs[1].within(_ATOM)}.{name}({texts[0]})"
        case "session" if node.inputs[1].op.name == "literal" and (node.inputs[1].params["value"] or 0) > 0:
            texts[1] = f'"{spell_duration(round(node.inputs[1].params["value"] * SECOND))}"'
        case "udf":
            return f"{params['name']}({', '.join(texts)})"
    if isinstance(node.op, Aggregate) or name == "previous":
        for place, value in enumerate(node.inputs):
            if value.op.name == "column":
                texts[place] = spell_constant(value.params["name"], DType.STR)
        if name in ("sum_by", "mean_by"):
            texts[1:] = texts[2], texts[1]
    return f"{inputs[0].within(_ATOM)}.{spell_method(node, texts[1:])}"


def spell_method(node: Node, arguments: Sequence[str] = ()) -> str:
    """The call that makes a node from its first input, as in `within("7d")`."""
    name = node.op.name
    if name.startswith("to_"):
        return f"cast({node.type})"
    if isinstance(node.op, Elementwise) and node.op.spelling.endswith("()") and name != "when":
        name = node.op.spelling.removeprefix("fm").strip(".()")
    return f"{name}({', '.join([*arguments, *_settings(node, node.params)])})"


def _settings(node: Node, params: Mapping[str, Any]) -> list[str]:
    settings: list[str] = []
    for name, value in params.items():
        match name:
            case "every" if params["origin"]:
                settings.insert(0, f'"{int(spell_duration(value).removesuffix("d")) // 7}w"')
            case "window" | "half_life" | "every":
                settings.insert(0, f'"{spell_duration(value)}"')
            case "months":
                settings.insert(0, f'"{value}mo"')
            case "offset" if value:
                settings.append(f'offset="{spell_duration(value)}"')
            case "tz" if value != "UTC":
                settings.append(f"tz={spell_constant(value, DType.STR)}")
            case "offset" | "tz" | "origin" | "keys":
                pass
            case "values" if "keys" in params:
                pass
            case "pattern":
                settings += [spell_constant(value, DType.STR), "literal=False"]
            case _:
                settings.append(spell_constant(value, node.inputs[0].type if isinstance(value, list) else DType.INT))
    return settings


def _member(owner: str, name: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if is_plain else f"{owner}[{spell_constant(name, DType.STR)}]"


def spell_constant(value: object, dtype: DType) -> str:
    if isinstance(value, list):
        element = dtype if dtype.kind is Kind.PLAIN else dtype.element
        items = [spell_constant(item, element) for item in value[:_MAX_ITEMS]]
        return f"[{', '.join(items)}{', ...' if len(value) > _MAX_ITEMS else ''}]"
    if isinstance(value, int) and dtype is DType.DATETIME:
        value = from_micros(value).isoformat().replace("+00:00", "Z")
    if not isinstance(value, str):
        return repr(value)
    shown = value[:_MAX_CHARACTERS_OF_A_CONSTANT]
    # Control characters would act on a terminal.
    return json.dumps(shown, ensure_ascii=not shown.isprintable()) + ("..." if shown != value else "")
