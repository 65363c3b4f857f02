"""What the console shows: the catalog of a plan, and the pages of a feature, a model and a source."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import orjson

from fulmen.masking import masked
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.node import CANDIDATE, FIELD, Node, in_order
from fulmen.operators.streams import LOOKUP, WHERE
from fulmen.operators.types import spell_duration
from fulmen.planner.cost import cost_of
from fulmen.planner.explain import explain_feature, users_of
from fulmen.planner.plan import Plan
from fulmen.planner.references import split_reference
from fulmen.planner.spelling import INFIXES, spell, spell_each, spell_method
from fulmen.platform.engine import Engine
from fulmen.platform.eventlog.loads import list_batches
from fulmen.platform.plans import ReleaseArchive
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.registry.registry import Registry
from fulmen.platform.registry.views import (
    checked_name,
    describe_feature,
    describe_history,
    describe_model,
    registered_source,
)
from fulmen.platform.source import INGESTED, ModelSpec
from fulmen.platform.stores import Stores

_MAX_DESCRIPTION_CHARACTERS = 200

# A feature's page.
_MAX_NODES_DRAWN = 200
_MAX_SHARERS_NAMED = 12
_MAX_CHANGES = 50
_MAX_NODE_CHARACTERS = 300
_MAX_DEFINITION_CHARACTERS = 2000

# A source's page.
_MAX_BATCHES = 200
_MAX_FILES_NAMED = 3


class Catalog:
    """The list of a plan's features and models. The browser gets it whole, and searches it at no cost to the replica.

    It keeps no reference to its plan, so that both are freed when the plan is replaced.
    """

    def __init__(self, engine: Engine, project: str) -> None:
        plan, nodes = engine.plan, engine.plan.select().nodes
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
            "summary": [config.description[:_MAX_DESCRIPTION_CHARACTERS] for config in configs.values()],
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
            "pinned": _pinned(plan),
            "features": features,
            "models": [_model(engine, name) for name in plan.models],
        }
        self.body = orjson.dumps(described)


def _pinned(plan: Plan) -> dict[str, list[str]]:
    """The sources of each version that a live model pins, unless it is among the plan's features."""
    pinned = plan.archive.pinned if isinstance(plan.archive, ReleaseArchive) else {}
    return {
        reference: sorted({node.params["source"] for node in in_order([loaded.config.output]) if node.op is LOOKUP})
        for reference, loaded in pinned.items()
        if reference not in plan.configs and not isinstance(loaded.config, str)
    }


def _model(engine: Engine, name: str) -> dict[str, Any]:
    program = engine.plan.select(model=name)
    return {
        "name": name,
        "has_score": name in engine.plan.weights,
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


def model_in_form(registry: Registry, model: str) -> dict[str, Any]:
    """Whether it has a score, and each pinned column's version as `name@3`. A column's name does not always say."""
    name, version = split_reference(model)
    with registry.read() as reading:
        version = version or reading.live_versions(ItemKind.MODEL, [name]).get(name, 0)
        columns, spec = reading.model_columns(name, version), reading.configs({name: version}).get(name)
    return {
        "pins": {column.reference: f"{column.feature}@{column.pin}" for column in columns if column.pin is not None},
        "has_score": spec is not None and ModelSpec.from_json(spec).onnx_sha256 is not None,
    }


def _history_and_version(registry: Registry, reference: str) -> tuple[dict[str, Any], str | None]:
    """A bare name stands for its live version, or for its last if it is retired. One that never shipped has none."""
    name, pin = split_reference(checked_name(reference))
    history = describe_history(registry, name)
    history["changes"] = history["changes"][-_MAX_CHANGES:]
    number = history["live"] or max((version["version"] for version in history["versions"]), default=None)
    return history, reference if pin is not None else number and f"{name}@{number}"


def model_page(registry: Registry, reference: str) -> dict[str, Any]:
    history, version = _history_and_version(registry, reference)
    return describe_model(registry, version) | history if version else history


def feature_page(registry: Registry, plan: Plan, users: Mapping[str, Sequence[str]], reference: str) -> dict[str, Any]:
    """The page of a feature or label, or of a version such as `name@3`, without its values."""
    history, version = _history_and_version(registry, reference)
    if version is None:
        return history
    described, name = describe_feature(registry, version) | history, history["name"]
    # The replica may be a release ahead of the registry, and the graph must be that of this version.
    config, explained = plan.config(version), explain_feature(plan, version, users)
    nodes = in_order([config.output])
    texts, drawn = spell_each(nodes, _MAX_NODE_CHARACTERS), _nearest(config.output)
    graph = [
        entry
        | {
            "caption": _caption(node, texts[node.id]),
            "text": texts[node.id],
            "is_ordered": not (node.op is WHERE or (isinstance(node.op, Elementwise) and node.op.commutative)),
            "inputs": [source for source in entry["inputs"] if source in drawn],
            "sharers": _sharers(users.get(node.id, ()), name),
        }
        for node, entry in zip(nodes, explained["graph"], strict=True)
        if node.id in drawn
    ]
    return (explained | described) | {
        "models": _models_reading(registry, name, described["live"]),
        "is_label": config.is_label,
        "definition": spell(config.output, _MAX_DEFINITION_CHARACTERS, in_lines=True),
        "shared_nodes": sum(entry["shared"] > 0 for entry in explained["graph"]),
        "graph": graph,
    }


def _models_reading(registry: Registry, feature: str, live: int | None) -> list[dict[str, Any]]:
    """Each version of a model that can be served and has the feature, with the feature's version that it gets."""
    with registry.read() as reading:
        columns, models = reading.columns_reading(feature), reading.live_versions(ItemKind.MODEL)
    return [
        {
            "name": model,
            "version": number,
            "is_live": models[model] == number,
            "reads": pin or live,
            "pinned": bool(pin),
        }
        for model, number, pin in columns
    ]


def node_users(plan: Plan, users: Mapping[str, Sequence[str]], id: str) -> dict[str, Any]:
    """A node's text, and all the features that use it. A release may have taken it out of the plan."""
    features = users.get(id, ())
    nodes = in_order([plan.config(features[0]).output]) if features else []
    return {"text": spell_each(nodes, _MAX_NODE_CHARACTERS).get(id), "features": features}


def _sharers(users: Sequence[str], feature: str) -> list[str]:
    """Some of the other features that use a node."""
    return list(islice((user for user in users if split_reference(user)[0] != feature), _MAX_SHARERS_NAMED))


def _nearest(output: Node) -> set[str]:
    """The IDs of the nodes to draw, from the output back."""
    found, waiting = {output.id}, deque([output])
    while waiting:
        for source in waiting.popleft().inputs:
            if source.id not in found and len(found) < _MAX_NODES_DRAWN:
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
        return f"{node.params['source']}{'.as_of' if 'as_of' in node.params else ''}.lookup"
    return f"{node.params['name']}()" if name == "udf" else spell_method(node).removesuffix("()")


def source_page(stores: Stores, name: str) -> dict[str, Any]:
    """A source's declaration, and its last batches, newest first."""
    source = registered_source(stores.registered_sources(), name)
    times = {option: getattr(source, option) for option in ("available_at", "updated_at")}
    spans = {option: getattr(source, option) for option in ("retention", "online_retention")}
    options = {
        "keys": ", ".join(key[0] if len(key) == 1 else f"({', '.join(key)})" for key in source.keys if key),
        "time": source.time,
        "id": source.id,
        **{option: "fm.INGESTED" if column == INGESTED else column for option, column in times.items()},
        "deleted": source.deleted and f"{source.deleted[0]} == {source.deleted[1]!r}",
        **{option: span and spell_duration(span) for option, span in spans.items()},
    }
    batches = []
    if stores.has_rows():
        with stores.log.manifest.transaction() as manifest:
            if contents := manifest.contents(name):
                batches = list_batches(manifest, name, after=contents.batch_count - _MAX_BATCHES)
    return {
        "columns": list(source.input_columns.items()),
        "options": {option: value for option, value in options.items() if value},
        "last_batches": [
            batch | {"files": list(map(masked, batch["files"][:_MAX_FILES_NAMED])), "file_count": len(batch["files"])}
            for batch in reversed(batches)
        ],
    }
