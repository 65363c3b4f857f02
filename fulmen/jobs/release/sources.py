"""Settling what a source is, from its declarations and from what is registered.

A source only grows. A column or key that a declaration leaves out stays registered, so neither a stale checkout nor
another team's narrower declaration takes anything from a live feature, or from a version that may come back. What
gives stored rows another meaning has to be forced.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fulmen.jobs.release.loading.definitions import SourceDefinition
from fulmen.jobs.release.redefinition import (
    describe,
    describe_touched,
    is_redefined,
    longest,
    meaning,
    spell,
    with_meaning_of,
)
from fulmen.operators.types import DType
from fulmen.platform.registry import Place, RequestField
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


#: Gives the live features that a change from one source to another would touch.
Touched = Callable[[Source, Source], Sequence[str]]


def settle_source(
    definitions: Sequence[SourceDefinition],
    registered: Source | None,
    *,
    force: bool = False,
    touched: Touched | None = None,
    is_purged: Callable[[str], bool] = lambda name: False,
) -> Settlement:
    """What is registered wins, unless forced. Between two declarations neither does: rows would make a guess final."""
    distinct: list[SourceDefinition] = []
    for definition in definitions:
        if all(definition.source != other.source for other in distinct):
            distinct.append(definition)

    disputes = list(_shape_disputes(distinct, registered, force, touched, is_purged))
    fitting = [one for one in distinct if all(dispute.definition is not one for dispute in disputes)]
    if not fitting:
        return Settlement(registered, disputes)
    first = fitting[0].source
    base = replace(first, columns={}, keys=()) if registered is None else with_meaning_of(registered, first)
    disputes += _type_disputes(fitting, None if registered is None else base)

    is_newly_meant = registered is None or meaning(registered) != meaning(first)
    columns, keys = dict(base.columns), set(base.keys)
    for definition in fitting:
        refused = {dispute.column for dispute in disputes if dispute.definition is definition}
        if is_newly_meant and not refused.isdisjoint({first.id, first.available_at} - {None}):
            # The source cannot be had without that column, so all that reads it is in dispute.
            cause = next(one.cause for one in disputes if one.column in (first.id, first.available_at))
            return Settlement(registered, [*disputes, *(Dispute(one, None, cause) for one in fitting)])
        columns |= {name: dtype for name, dtype in definition.source.columns.items() if name not in refused}
        keys |= {key for key in definition.source.keys if refused.isdisjoint(key)}
    retention = longest(one.source.retention for one in fitting)
    path = next((one.source.path for one in fitting if one.source.path is not None), None)
    return Settlement(
        replace(base, columns=columns, keys=tuple(sorted(keys)), retention=retention, path=path), disputes
    )


def settle_again(source: Source, registered: Source | None, file: str = "") -> Settlement:
    """For a source that was settled earlier, since another process may have registered something in the meantime."""
    if registered is not None:
        source = replace(source, retention=longest([source.retention, registered.retention]))
    return settle_source([SourceDefinition(source, file, Place(file))], registered)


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
    options = (("id", source.id), ("available_at", source.available_at))
    given = "".join(f", with {option}={spell(column)}" for option, column in options if column is not None)
    return f'{"events" if source.kind == "events" else "a table"} timed by "{source.time}"{given}'


def _shape_disputes(
    definitions: Sequence[SourceDefinition],
    registered: Source | None,
    force: bool,
    touched: Touched | None,
    is_purged: Callable[[str], bool],
) -> Iterator[Dispute]:
    for definition in definitions:
        cause = (
            _retiming_fault(definition, registered, is_purged)
            or _shape_fault(definition, definitions, registered, force, touched)
            or _path_fault(definition, definitions)
        )
        if cause:
            yield Dispute(definition, None, cause)


def _retiming_fault(
    definition: SourceDefinition, registered: Source | None, is_purged: Callable[[str], bool]
) -> str | None:
    """A column that no row has had is safe: every row, purged or not, keeps its time."""
    source = definition.source
    if registered is None or source.time not in registered.columns or not is_purged(source.name):
        return None
    return (
        f'{source.name} is declared with time="{source.time}" at {definition.place}, but rows were purged by '
        f'"{registered.time}", and any window over "{source.time}" might lack some of them. Put the time back, or '
        "declare a source with a new name and ingest into that."
    )


def _shape_fault(
    definition: SourceDefinition,
    definitions: Sequence[SourceDefinition],
    registered: Source | None,
    force: bool,
    touched: Touched | None,
) -> str | None:
    source, shape = definition.source, _shape(definition.source)
    others = [other for other in definitions if _shape(other.source) != shape]
    said = f"{source.name} is declared as {shape} at {definition.place}"
    if registered is not None and source.kind != registered.kind:
        agreeing = [other for other in others if other.source.kind == registered.kind]
        return (
            f"{said}, but is registered as {_shape(registered)}{_as_at(agreeing)}. Its kind cannot change: put it "
            "back, or declare a source with a new name and ingest into that."
        )
    if others and (registered is None or _shape(registered) != shape):
        other = f"{_shape(others[0].source)} at {others[0].place}"
        return f"{said}, and as {other}. Make them agree, or give one a new name."
    if registered is None:
        return None
    if source.time is not None and registered.columns.get(source.time, DType.DATETIME) is not DType.DATETIME:
        return f"{said}, but that column is registered as {registered.columns[source.time]}. Give the time a new name."
    # Of several retentions the longest holds, so that none of the declarations loses rows that it counts on.
    new = replace(source, retention=longest(one.source.retention for one in definitions if one not in others))
    if force or not is_redefined(registered, new):
        return None
    listed = "" if touched is None else f" {describe_touched(touched(registered, new))}"
    return (
        f"{source.name} is redefined at {definition.place}. {describe(registered, new)}{listed} "
        "Put the declaration back, or release it with --force."
    )


def _path_fault(definition: SourceDefinition, definitions: Sequence[SourceDefinition]) -> str | None:
    for other in definitions:
        if definition.source.path is not None and other.source.path not in (None, definition.source.path):
            name = definition.source.name
            return (
                f"{name} is declared with one path at {definition.place} and another at {other.place}. Make them agree."
            )
    return None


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
