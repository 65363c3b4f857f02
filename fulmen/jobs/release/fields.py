"""Request and candidate fields, which merge by name.

A field keeps its type and scope while something live reads it. A release that replaces all of that may change it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from fulmen.errors import DefinitionError
from fulmen.jobs.release.loader import FeatureDefinition
from fulmen.operators.node import CANDIDATE, FIELD, Node, in_order, is_field, make_node
from fulmen.operators.scalar import CASTS
from fulmen.platform.registry.records import Change, RequestField
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.served import served_configs


def field_conflict(name: str, newcomer: RequestField, settled: RequestField) -> str | None:
    """Request and candidate fields merge by name, and a name has one type and one scope."""
    to_change = "To change it, update or delete all that reads it, and release the project with --sync."
    if newcomer.scope != settled.scope:
        return (
            f'"{name}" is declared as a {newcomer.scope} field at {newcomer.place}, but it is already a '
            f"{settled.scope} field, from {settled.place}. Declare it with fm.{settled.scope}, or give it a new name. "
            f"{to_change}"
        )
    if newcomer.type != settled.type:
        return (
            f'{newcomer.scope} field "{name}" is declared as {newcomer.type} at {newcomer.place}, but it is already '
            f"{settled.type}, from {settled.place}. Keep {settled.type} and use cast(), or give the field a new name. "
            f"{to_change}"
        )
    return None


def standing_fields(
    registry: RegistryReader, newcomers: Iterable[tuple[str, RequestField]], replaced: Collection[str] = ()
) -> dict[str, RequestField]:
    """The registered fields, except those that a newcomer declares otherwise and that nothing live reads.

    The features and models in `replaced` are about to change, and do not count as live.
    """
    free = {name for name, readers in contested_fields(registry, newcomers, replaced).items() if not readers}
    return {name: field for name, field in registry.request_fields().items() if name not in free}


def contested_fields(
    registry: RegistryReader, newcomers: Iterable[tuple[str, RequestField]], replaced: Collection[str] = ()
) -> dict[str, list[str]]:
    """For each field that a newcomer declares otherwise: the live features, and the pins, that read it as it is."""
    fields = registry.request_fields()
    contested = {name for name, field in newcomers if field_conflict(name, field, fields.get(name, field))}
    configs = served_configs(registry, replaced) if contested else {}
    ids = {name: field_id(name, fields[name]) for name in contested}
    return {name: [reference for reference, config in configs.items() if id in config] for name, id in ids.items()}


def field_id(name: str, field: RequestField) -> str:
    """The ID of the field's node, which stands in the text of every config that reads it."""
    return make_node(CANDIDATE if field.scope == "candidate" else FIELD, (), field.type, name=name).id


def freed_fields(
    registry: RegistryReader,
    changed: Mapping[str, FeatureDefinition],
    removers: Mapping[str, set[str]],
    declared: Sequence[tuple[str, RequestField]],
) -> dict[str, set[str]]:
    """For each field that is declared anew and whose live readers all go: the names whose changes take them out."""
    registered, freed = registry.request_fields(), {}
    for name, readers in contested_fields(registry, declared).items():
        old_id = field_id(name, registered[name])
        rewritten = {
            reader: {reader} for reader in readers if reader in changed and old_id not in changed[reader].config
        }
        if readers and all(reader in rewritten or reader in removers for reader in readers):
            freed[name] = {remover for reader in readers for remover in rewritten.get(reader) or removers[reader]}
    return freed


def with_retyped_fields(changes: Sequence[Change], freed: Mapping[str, set[str]]) -> list[Change]:
    """Marks the changes that give up a freed field or read it anew, which makes them one group."""
    return [
        change._replace(needs=change.reads._replace(retypes=tuple(sorted(fields))).to_json())
        if (fields := [name for name, names in freed.items() if change.name in names or name in change.reads.fields])
        else change
        for change in changes
    ]


def with_fields_of(old: Node, new: Node) -> Node | None:
    """`old`, with each field that `new` reads as another type cast back from that, so that one request serves both.

    None if there is no such cast.
    """
    fields = {node.params["name"]: node for node in in_order([new]) if is_field(node)}
    rebuilt: dict[str, Node] = {}
    try:
        for node in in_order([old]):
            inputs = tuple(rebuilt.get(source.id, source) for source in node.inputs)
            if is_field(node) and (field := fields.get(node.params["name"], node)).type != node.type:
                rebuilt[node.id] = make_node(CASTS[node.type], [field])
            elif any(source.id in rebuilt for source in node.inputs):
                rebuilt[node.id] = make_node(node.op, inputs, node.type, **node.params)
    except (KeyError, DefinitionError):
        return None
    return rebuilt.get(old.id, old)
