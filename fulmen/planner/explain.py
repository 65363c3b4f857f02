"""A plan or one feature's graph as plain data, with an estimate of what it costs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from fulmen.operators.aggregator import Aggregate, aggregator_of
from fulmen.operators.elementwise import UDF
from fulmen.operators.joins import evaluated_for, is_joined_value, joined_in, time_of
from fulmen.operators.node import CANDIDATE, COLUMN, FIELD, LITERAL, ROW_TIME, Node, in_order
from fulmen.operators.streams import AFTER, LOOKUP, SINCE, WITHIN, lookup_of, parts_of
from fulmen.operators.types import DType, from_micros, spell_duration
from fulmen.planner.buffer import CANDIDATES
from fulmen.planner.cost import cost_of
from fulmen.planner.plan import Plan
from fulmen.planner.scan.inputs import RequestInputs


def why_it_scans(aggregate: Node) -> str | None:
    """Why an aggregate reads every event of its window even on a long history, if it does."""
    assert isinstance(aggregate.op, Aggregate)
    source = parts_of(aggregate.inputs[0]).lookup.params
    if source["kind"] == "table" or aggregate.inputs[0].op is AFTER:
        return None
    inputs = RequestInputs().of(aggregate)
    if counting := next((cut for cut in inputs.stream.cuts if cut.op is not SINCE), None):
        if joined_in(counting):
            return f"a condition before {counting.op.name}() reads a join, so every event of the window is joined"
        # It reads only the newest chunks.
        return None
    if inputs.earlier:
        return "previous() depends on the event before, so no tile can be kept"
    if aggregator_of(aggregate).merge is None:
        cheaper = {"n_unique": "approx_n_unique", "quantile": "approx_quantile"}.get(aggregate.op.name)
        return f"{aggregate.op.name}() is exact and has no tiles" + (f"; {cheaper}() has them" if cheaper else "")
    if joined := next((node for node, _ in evaluated_for(aggregate) if is_joined_value(node)), None):
        other = lookup_of(joined).params["source"]
        return f"{aggregate.op.name}() joins its events to {other}, whose rows may change, so no tile can be kept"
    if inputs.any:
        return f"the events that {aggregate.op.name}() takes depend on the request, so no tile can be kept"
    return None


def explain_plan(plan: Plan) -> dict[str, Any]:
    program = plan.select()
    return {
        "plan": plan.id,
        "features": len(plan.names),
        "labels": list(plan.labels),
        "nodes_before_merge": plan.nodes_before_merge,
        "nodes": program.node_count,
        "steps": [
            {"step": label, "nodes": count, "per_candidate": frame == CANDIDATES}
            for step, frame in program.steps
            for label, count in step.describe()
        ],
        "cost": cost_of(program.nodes),
        "skipped": plan.skipped,
    }


def users_of(plan: Plan) -> dict[str, list[str]]:
    """For each node's ID, the features and labels that use it."""
    users = defaultdict(list)
    for name, config in (plan.configs | plan.labels).items():
        for node in in_order([config.output]):
            users[node.id].append(name)
    return dict(users)


def explain_feature(plan: Plan, name: str, users: Mapping[str, Sequence[str]] | None = None) -> dict[str, Any]:
    """Each node's `shared` counts the other features that use it. `added_cost` is that of the nodes with none."""
    config = plan.config(name)
    nodes = in_order([config.output])
    users = users_of(plan) if users is None else users
    # When an earlier version is explained, the live version does not count as another feature.
    live = plan.configs.get(config.name) or plan.labels.get(config.name) or plan.configs.get(name)
    live_ids = {node.id for node in in_order([live.output])} if live else set()
    shared = {node.id: len(users.get(node.id, ())) - (node.id in live_ids) for node in nodes}
    graph = [
        {
            "id": node.id,
            "op": node.op.name,
            "type": node.type.value,
            "inputs": [source.id for source in node.inputs],
            "text": _text(node),
            "shared": shared[node.id],
        }
        for node in nodes
    ]
    return {
        "plan": plan.id,
        "name": name,
        "type": config.output.type.value,
        "description": config.description,
        "features": 1,
        "nodes_before_merge": len(nodes),
        "nodes": len(nodes),
        "per_candidate": config.output.per_candidate,
        "cost": cost_of(nodes),
        "added_cost": cost_of(node for node in nodes if not shared[node.id]),
        "must_scan": [why for node in nodes if isinstance(node.op, Aggregate) and (why := why_it_scans(node))],
        "graph": graph,
    }


def _text(node: Node) -> str:
    params = node.params
    if node.op is LITERAL:
        is_time = node.type is DType.DATETIME and params["value"] is not None
        return orjson.dumps(from_micros(params["value"]) if is_time else params["value"]).decode()
    if node.op is FIELD:
        return f"request.{params['name']}"
    if node.op is CANDIDATE:
        return f"candidate.{params['name']}"
    if node.op is COLUMN:
        return f"{params['source']}.{params['name']}"
    if node.op is ROW_TIME:
        return f"time of {params['source']}"
    if node.op is LOOKUP:
        source, key = params["source"], params["key"]
        found = f"{'join' if node.row_source else 'lookup'} {source} by {', '.join(key)}" if key else f"all of {source}"
        return f"{found}, as of a time" if time_of(node) else found
    if node.op is UDF:
        return f"udf {params['name']}"
    if node.op is AFTER:
        return f"after {spell_duration(params['window'])}"
    if node.op is WITHIN:
        offset = f", offset {spell_duration(params['offset'])}" if params["offset"] else ""
        return f"within {spell_duration(params['window'])}{offset}"
    return " ".join([node.op.name, *(f"{name}={orjson.dumps(value).decode()}" for name, value in params.items())])
