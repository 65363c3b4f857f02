"""What a feature's page shows, apart from its values."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import WHERE
from fulmen.planner.explain import explain_feature
from fulmen.planner.plan import Plan
from fulmen.planner.references import split_reference
from fulmen.planner.spelling import INFIXES, spell, spell_each, spell_method
from fulmen.platform.descriptions import describe_feature
from fulmen.platform.registry import Registry

_MOST_NODES_DRAWN = 200
_MOST_SHARERS_NAMED = 12
_MOST_CHANGES = 50
_CHARACTERS_OF_A_NODE = 300
_CHARACTERS_OF_A_DEFINITION = 2000


def describe_page(registry: Registry, plan: Plan, users: Mapping[str, Sequence[str]], reference: str) -> dict[str, Any]:
    """Of a live feature or label, or of `name@3`."""
    described = describe_feature(registry, reference)
    name = described["name"]
    # The replica may be a release ahead of the registry or behind it, and the graph must be that of this version.
    version = f"{name}@{described['version']}"
    config, explained = plan.config(version), explain_feature(plan, version, users)
    nodes = in_order([config.output])
    texts, drawn = spell_each(nodes, _CHARACTERS_OF_A_NODE), _nearest(config.output)
    graph = [
        entry
        | {
            "caption": _caption(node, texts[node.id]),
            "text": texts[node.id],
            "is_ordered": not (node.op is WHERE or (isinstance(node.op, Elementwise) and node.op.commutative)),
            "inputs": [source for source in entry["inputs"] if source in drawn],
            "sharers": list(islice(_others(users.get(node.id, ()), name), _MOST_SHARERS_NAMED)),
        }
        for node, entry in zip(nodes, explained["graph"], strict=True)
        if node.id in drawn
    ]
    return (explained | described) | {
        "changes": described["changes"][-_MOST_CHANGES:],
        "is_label": config.is_label,
        "definition": spell(config.output, _CHARACTERS_OF_A_DEFINITION, in_lines=True),
        "shared_nodes": sum(entry["shared"] > 0 for entry in explained["graph"]),
        "graph": graph,
    }


def _others(names: Sequence[str], own: str) -> Iterator[str]:
    return (name for name in names if split_reference(name)[0] != own)


def _nearest(output: Node) -> set[str]:
    """The IDs of the nodes to draw, from the output back."""
    found, waiting = {output.id}, deque([output])
    while waiting:
        for source in waiting.popleft().inputs:
            if source.id not in found and len(found) < _MOST_NODES_DRAWN:
                found.add(source.id)
                waiting.append(source)
    return found


def _caption(node: Node, text: str) -> str:
    """What a node does, without its inputs."""
    name = node.op.name
    if not node.inputs:
        return text
    if name in INFIXES:
        return f"a {INFIXES[name][0]} b"
    if name == "lookup":
        return f"{node.params['source']}.lookup"
    return f"{node.params['name']}()" if name == "udf" else spell_method(node).removesuffix("()")
