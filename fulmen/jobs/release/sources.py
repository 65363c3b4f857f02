"""Settling what a source is, from its declarations and from what is registered.

A source only grows. A column or key that a declaration leaves out stays registered, so neither a stale checkout nor
another team's narrower declaration takes anything from a live feature, or from a version that may come back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fulmen.jobs.release.loading.definitions import SourceDefinition
from fulmen.platform.registry import RequestField
from fulmen.platform.source import Source


class Dispute(NamedTuple):
    """Something that a declaration says and cannot have."""

    definition: SourceDefinition
    #: None when the whole declaration is in dispute.
    column: str | None
    cause: str


@dataclass(frozen=True)
class Settlement:
    #: What is registered, and all that the declarations add to it beyond dispute. None if that is nothing.
    source: Source | None
    disputes: list[Dispute]


def settle_source(definitions: Sequence[SourceDefinition], registered: Source | None) -> Settlement:
    """What is registered wins. Between two declarations neither does: stored rows would make the guess final."""
    distinct: list[SourceDefinition] = []
    for definition in definitions:
        if all(definition.source != other.source for other in distinct):
            distinct.append(definition)

    disputes = list(_shape_disputes(distinct, registered))
    fitting = [one for one in distinct if all(dispute.definition is not one for dispute in disputes)]
    if not fitting:
        return Settlement(registered, disputes)
    disputes += _type_disputes(fitting, registered)

    base = registered or replace(fitting[0].source, columns={}, keys=())
    columns, keys = dict(base.columns), set(base.keys)
    for definition in fitting:
        refused = {dispute.column for dispute in disputes if dispute.definition is definition}
        columns |= {name: dtype for name, dtype in definition.source.columns.items() if name not in refused}
        keys |= {key for key in definition.source.keys if refused.isdisjoint(key)}
    return Settlement(replace(base, columns=columns, keys=tuple(sorted(keys))), disputes)


def field_conflict(name: str, newcomer: RequestField, settled: RequestField) -> str | None:
    """Request and candidate fields merge by name, and a name keeps its type and its scope."""
    if newcomer.scope != settled.scope:
        return (
            f'"{name}" is declared as a {newcomer.scope} field at {newcomer.place}, but it is already a '
            f"{settled.scope} field, from {settled.place}. Declare it with fm.{settled.scope}, or give it a new name."
        )
    if newcomer.type != settled.type:
        return (
            f'{newcomer.scope} field "{name}" is declared as {newcomer.type} at {newcomer.place}, but it is already '
            f"{settled.type}, from {settled.place}. Keep {settled.type} and use cast(), or give the field a new name."
        )
    return None


def _shape(source: Source) -> str:
    if source.time is None:
        return "a table with no time"
    return f'{"events" if source.kind == "events" else "a table"} timed by "{source.time}"'


def _shape_disputes(definitions: Sequence[SourceDefinition], registered: Source | None) -> Iterator[Dispute]:
    for definition in definitions:
        name, shape = definition.source.name, _shape(definition.source)
        others = [other for other in definitions if _shape(other.source) != shape]
        said = f"{name} is declared as {shape} at {definition.place}"
        if registered is None and others:
            cause = f"{said}, and as {_shape(others[0].source)} at {others[0].place}. Make them agree."
            yield Dispute(definition, None, cause)
        elif registered is not None and _shape(registered) != shape:
            agreeing = [other for other in others if _shape(other.source) == _shape(registered)]
            cause = (
                f"{said}, but is registered as {_shape(registered)}{_as_at(agreeing)}. Its kind and time cannot "
                "change: put them back, or declare a source with a new name and ingest into that."
            )
            yield Dispute(definition, None, cause)


def _type_disputes(definitions: Sequence[SourceDefinition], registered: Source | None) -> Iterator[Dispute]:
    for definition in definitions:
        for column, dtype in definition.source.columns.items():
            stored = registered.columns.get(column) if registered else None
            others = [other for other in definitions if other.source.columns.get(column, dtype) != dtype]
            said = f'{definition.source.name} declares "{column}" as {dtype} at {definition.place}'
            if stored is None and others:
                cause = f"{said}, and as {others[0].source.columns[column]} at {others[0].place}. Make them agree."
                yield Dispute(definition, column, cause)
            elif stored is not None and stored != dtype:
                agreeing = [other for other in others if other.source.columns[column] == stored]
                cause = (
                    f"{said}, but it is registered as {stored}{_as_at(agreeing)}. A column's type cannot change: "
                    f"keep {stored} and use cast(), or add a column with a new name."
                )
                yield Dispute(definition, column, cause)


def _as_at(agreeing: Sequence[SourceDefinition]) -> str:
    return f" (as at {agreeing[0].place})" if agreeing else ""
