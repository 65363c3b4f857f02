"""One plan as the console lists it. The browser gets it whole and searches it there, at no cost to the replica."""

from collections import defaultdict
from typing import Any

import orjson

from fulmen.operators.leaves import CANDIDATE, FIELD
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import LOOKUP
from fulmen.planner.cost import cost_of
from fulmen.planner.explain import users_of
from fulmen.platform.engine import Engine
from fulmen.platform.plans import ReleaseArchive

_MOST_CHARACTERS_OF_A_SUMMARY = 200


class Catalog:
    """Building one is long work. It keeps no reference to its plan, so that both go when the plan is replaced."""

    def __init__(self, engine: Engine, project: str) -> None:
        plan, nodes = engine.plan, engine.select().nodes
        self.users = users_of(plan)
        configs = dict(sorted((plan.configs | plan.labels).items()))
        loaded = plan.archive.live | plan.archive.pinned if isinstance(plan.archive, ReleaseArchive) else {}
        sources: dict[str, set[str]] = defaultdict(set)
        for node in (*nodes, *in_order(config.output for config in plan.labels.values())):
            if node.op is LOOKUP:
                for name in self.users[node.id]:
                    sources[name].add(node.params["source"])
        # A list for each property takes half the bytes of an object for each feature.
        features = {
            "name": list(configs),
            "version": [loaded[name].version for name in configs],
            "type": [config.output.type.value for config in configs.values()],
            "summary": [config.description[:_MOST_CHARACTERS_OF_A_SUMMARY] for config in configs.values()],
            "owner": [config.owner for config in configs.values()],
            "tags": [config.tags for config in configs.values()],
            "sources": [sorted(sources.get(name, ())) for name in configs],
            "is_label": [config.is_label for config in configs.values()],
            "per_candidate": [config.output.per_candidate for config in configs.values()],
        }
        described = {
            "project": project,
            "plan": plan.id,
            "release": engine.release,
            "nodes_before_merge": plan.nodes_before_merge,
            "nodes": len(nodes),
            "cost": cost_of(nodes),
            "skipped": plan.skipped,
            "features": features,
            "models": [_model(engine, name) for name in plan.models],
        }
        self.body = orjson.dumps(described)


def _model(engine: Engine, name: str) -> dict[str, Any]:
    program = engine.select(model=name)
    return {
        "name": name,
        "columns": len(program.names),
        "per_candidate": len(program.per_candidate),
        "nodes": program.node_count,
        "cost": cost_of(program.nodes),
    }


def fields_of(nodes: list[Node]) -> list[dict[str, Any]]:
    fields = sorted((node for node in nodes if node.op in (FIELD, CANDIDATE)), key=lambda node: node.params["name"])
    return [
        {"name": node.params["name"], "type": node.type.value, "per_candidate": node.per_candidate} for node in fields
    ]
