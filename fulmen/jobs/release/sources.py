"""Settles what each source is, from its declarations and from what is registered.

A source only grows. A column or key that a declaration leaves out stays registered, so neither a stale checkout nor
another team's narrower declaration takes anything from a live feature, or from a version that may come back. A change
that gives stored rows another meaning needs `--force`. A column's type is free while the source has no rows.

A release registers the sources that `due_sources` picks.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fulmen.errors import listed
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.holds import source_hold
from fulmen.jobs.release.loader import (
    DefinitionSelection,
    SourceDefinition,
    file_text,
)
from fulmen.operators.types import DType, spell_duration
from fulmen.platform.registry.records import Place
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.served import mistyped_readers
from fulmen.platform.source import INGESTED, Source
from fulmen.platform.stores import Stores

_MAX_NAMES_LISTED = 20
_WITHOUT_TIME = "hold from the start if they are their key's first, and otherwise from when they were ingested"

#: Given a source with a new type for one column, it says why that cannot be had, if it cannot.
TypeObstacle = Callable[[Source, str], str | None]


class SourceUse(NamedTuple):
    """What a release knows of the registered sources, beside their declarations."""

    #: Gives the live features that a change from one source to another would touch.
    touched: Callable[[Source, Source], Sequence[str]]
    #: The features that the release brings a new version of.
    changed: Collection[str]
    has_rows: Callable[[str], bool]
    is_purged: Callable[[str], bool]
    type_obstacle: TypeObstacle | None = None


def longest(retentions: Iterable[int | None]) -> int | None:
    """None means that rows are kept for ever."""
    given = list(retentions)
    return None if None in given else max(retention for retention in given if retention is not None)


def is_shortened(old: Source, new: Source) -> bool:
    return longest([old.retention, new.retention]) != new.retention


def is_shortened_online(old: Source, new: Source) -> bool:
    return longest([old.online_retention, new.online_retention]) != new.online_retention


def is_redefined(old: Source, new: Source) -> bool:
    return old.meaning != new.meaning or is_shortened(old, new) or is_shortened_online(old, new)


def with_longest_retentions(source: Source, sources: Sequence[Source]) -> Source:
    """Of several retentions the longest holds, so that none of the declarations loses rows that it counts on."""
    online = longest(other.online_retention for other in sources)
    return replace(source, retention=longest(other.retention for other in sources), online_retention=online)


def with_meaning_of(source: Source, other: Source) -> Source:
    """A time column that is given up stays as an ordinary column, since stored rows have it."""
    columns = source.columns | ({} if source.time is None else {source.time: DType.DATETIME})
    columns = {name: dtype for name, dtype in columns.items() if name != other.time}
    return replace(source, columns=columns, **other.meaning)


def describe(old: Source, new: Source) -> str:
    """What changes, and what becomes of the stored rows."""
    changes: list[tuple[str, object, object, str]] = []
    if old.time != new.time:
        rows = f'take their time from "{new.time}" where they have a value in it, and otherwise keep the time they had'
        changes.append(("time", old.time, new.time, _WITHOUT_TIME if new.time is None else rows))
    if old.id != new.id:
        later = ", and a later row is left out if it repeats an id among them" if new.id else ""
        rows = "all stay" if new.updated_at else f"all stay and count{later}"
        if old.id:
            rows += ". Rows that the old id left out stay out, and no undo brings back those that differed"
        changes.append(("id", old.id, new.id, rows))
    if old.updated_at != new.updated_at:
        changes.append(("updated_at", old.updated_at, new.updated_at, _as_versions(old, new)))
    if old.deleted != new.deleted:
        rows = "that are marked so become deletes" if new.deleted else "are no longer deletes"
        changes.append(("deleted", old.deleted, new.deleted, rows))
    if old.available_at != new.available_at:
        rows = {None: "are seen from their time on", INGESTED: "are seen from when they were ingested"}.get(
            new.available_at, f'are not seen if they have no value in "{new.available_at}"'
        )
        changes.append(("available_at", old.available_at, new.available_at, rows))
    if is_shortened(old, new):
        changes.append(("retention", old.retention, new.retention, "that are older will be purged for good"))
    if is_shortened_online(old, new):
        rows = "that are older leave the online store, and stay in the log"
        changes.append(("online_retention", old.online_retention, new.online_retention, rows))
    sentences = [
        f"Its {option} changes from {spell(before)} to {spell(after)}: stored rows {rows}."
        for option, before, after, rows in changes
    ]
    sentences += [
        f'Its column "{column}" changes from {old.columns[column]} to {dtype}.'
        for column, dtype in old.changed_types(new.columns).items()
    ]
    return " ".join(sentences)


def _as_versions(old: Source, new: Source) -> str:
    if new.updated_at is None:
        return "are no longer versions"
    rows = f'become versions that hold from their "{new.updated_at}", or come first if they have no value in it'
    if new.updated_at == INGESTED:
        rows = "become versions that hold from when they were ingested, and are not seen before"
    if old.id is None or old.updated_at is not None:
        return rows
    return f"{rows}. Rows that were left out as repeats of an id do not come back: load them again with --replace"


def spell(option: object) -> str:
    """As a declaration has it. A number is a duration."""
    if isinstance(option, tuple):
        column, value = option
        return spell(column) if value is True else f"({spell(column)}, {spell(value) if type(value) is str else value})"
    if option is None or option == INGESTED:
        return "none" if option is None else "fm.INGESTED"
    return f'"{spell_duration(option) if isinstance(option, int) else option}"'


def describe_touched(features: Sequence[str]) -> str:
    if not features:
        return "That touches no live feature."
    more = len(features) - _MAX_NAMES_LISTED
    rest = f" and {more:,} more, which --json lists" if more > 0 else ""
    return f"That touches {', '.join(features[:_MAX_NAMES_LISTED])}{rest}."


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


def settle_source(
    definitions: Sequence[SourceDefinition],
    registered: Source | None,
    *,
    force: bool = False,
    use: SourceUse | None = None,
    type_obstacle: TypeObstacle | None = None,
) -> Settlement:
    """What is registered wins, unless forced. Two declarations that conflict are both refused: a guess is final.

    A column gets another type only if `type_obstacle`, or that of `use`, is there to allow it.
    """
    distinct: list[SourceDefinition] = []
    for definition in definitions:
        if all(definition.source != other.source for other in distinct):
            distinct.append(definition)

    disputes = list(_shape_disputes(distinct, registered, force, use))
    fitting = [declared for declared in distinct if all(dispute.definition is not declared for dispute in disputes)]
    if not fitting:
        return Settlement(registered, disputes)
    first = fitting[0].source
    base = replace(first, columns={}, keys=()) if registered is None else with_meaning_of(registered, first)
    base, obstacles = _with_new_types(base, fitting, type_obstacle if use is None else use.type_obstacle)
    disputes += _type_disputes(fitting, None if registered is None else base, obstacles)

    has_new_meaning = registered is None or registered.meaning != first.meaning
    essential = {first.id, first.available_at, first.updated_at, first.deleted and first.deleted[0]} - {None}
    columns, keys = dict(base.columns), set(base.keys)
    for definition in fitting:
        refused = {dispute.column for dispute in disputes if dispute.definition is definition}
        if has_new_meaning and not refused.isdisjoint(essential):
            # The source cannot be had without that column, so all that reads it is in dispute.
            cause = next(dispute.cause for dispute in disputes if dispute.column in essential)
            return Settlement(registered, [*disputes, *(Dispute(declared, None, cause) for declared in fitting)])
        columns |= {name: dtype for name, dtype in definition.source.columns.items() if name not in refused}
        keys |= {key for key in definition.source.keys if refused.isdisjoint(key)}
    base = with_longest_retentions(base, [declared.source for declared in fitting])
    path = next((declared.source.path for declared in fitting if declared.source.path is not None), None)
    return Settlement(replace(base, columns=columns, keys=tuple(sorted(keys)), path=path), disputes)


def _with_new_types(
    source: Source, definitions: Sequence[SourceDefinition], type_obstacle: TypeObstacle | None
) -> tuple[Source, dict[str, str]]:
    """Takes each new type on which the declarations agree, unless it meets an obstacle. Also returns those."""
    obstacles: dict[str, str] = {}
    for column in sorted({name for declared in definitions for name in source.changed_types(declared.source.columns)}):
        dtype, *others = {
            declared.source.columns[column] for declared in definitions if column in declared.source.columns
        }
        if type_obstacle is None or others:
            continue
        retyped = tuple(sorted({*source.retyped, column}))
        changed = replace(source, columns=source.columns | {column: dtype}, retyped=retyped)
        if obstacle := type_obstacle(changed, column):
            obstacles[column] = obstacle
        else:
            source = changed
    return source, obstacles


def obstacle_in_log(stores: Stores, source: Source, column: str) -> str | None:
    """A `TypeObstacle` for what is only tried, and so changes nothing for a live feature."""
    if not stores.has_rows():
        return None
    from fulmen.platform.eventlog.erased import ErasedEntities

    with stores.log.manifest.transaction() as manifest:
        contents = manifest.contents(source.name)
        if contents is not None and contents.rows:
            # A writer that had not heard of a new type may have stored the first rows. The way back is open then.
            is_stored_so = contents.columns.get(column) == source.columns[column]
            return None if is_stored_so else "A column's type cannot change while the source has rows."
        if ErasedEntities(manifest, source.name).are_known_by(column):
            return "Entities were erased by it, and under another type a reload would bring them back."
    return None


def obstacle_to_type(
    stores: Stores, registry: RegistryReader, changed: Collection[str], source: Source, column: str, force: bool = False
) -> str | None:
    """A `TypeObstacle` for what is registered. `changed` has the features that get a new version along with it."""
    if obstacle := obstacle_in_log(stores, source, column):
        return obstacle
    history, checkout = [] if force else registry.source_history(source.name), Checkout(stores.settings.root)
    if cause := source_hold(source, lambda version: version.columns.get(column), history, checkout):
        return f"It had that type before, and {cause}. Bring the checkout up to date, or release it with --force."
    if left := [name for name in mistyped_readers(registry, source, column) if name not in changed]:
        return (
            f"The source has no rows, so a release can change the type, if it brings all that read it up to date: "
            f"{listed(left)}. Or retire those."
        )
    return None


def settle_again(
    source: Source, registered: Source | None, file: str = "", type_obstacle: TypeObstacle | None = None
) -> Settlement:
    """For a source that was settled earlier, since another process may have registered something in the meantime."""
    if registered is not None:
        source = with_longest_retentions(source, [source, registered])
    return settle_source([SourceDefinition(source, file, Place(file))], registered, type_obstacle=type_obstacle)


def _shape(source: Source) -> str:
    options = {option: value for option, value in source.meaning.items() if option != "time" and value is not None}
    given = "".join(f", with {option}={spell(value)}" for option, value in options.items())
    if source.time is None:
        return f"a table with no time{given}"
    return f'{"events" if source.kind == "events" else "a table"} timed by "{source.time}"{given}'


def _shape_disputes(
    definitions: Sequence[SourceDefinition], registered: Source | None, force: bool, use: SourceUse | None
) -> Iterator[Dispute]:
    for definition in definitions:
        cause = (
            _retiming_fault(definition, registered, use)
            or _shape_fault(definition, definitions, registered)
            or _history_fault(definition, registered, use)
            or _redefinition_fault(definition, definitions, registered, force, use)
            or _path_fault(definition, definitions)
        )
        if cause:
            yield Dispute(definition, None, cause)


def _retiming_fault(definition: SourceDefinition, registered: Source | None, use: SourceUse | None) -> str | None:
    """After a purge, the time cannot move to a stored column. A new column is safe, since every row keeps its time."""
    source = definition.source
    if registered is None or source.time not in registered.columns or not (use and use.is_purged(source.name)):
        return None
    return (
        f'{source.name} is declared with time="{source.time}" at {definition.place}, but rows were purged by '
        f'"{registered.time}", and any window over "{source.time}" might lack some of them. Put the time back, or '
        "declare a source with a new name and ingest into that."
    )


def _shape_fault(
    definition: SourceDefinition, definitions: Sequence[SourceDefinition], registered: Source | None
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
    return None


def _history_fault(definition: SourceDefinition, registered: Source | None, use: SourceUse | None) -> str | None:
    """Stored versions and deletes make sense only under the options that they came with."""
    source = definition.source
    if registered is None or use is None:
        return None
    fixed = [*(["id", "updated_at"] if registered.updated_at else []), *(["deleted"] if registered.deleted else [])]
    option = next((option for option in fixed if registered.meaning[option] != source.meaning[option]), None)
    if option is None or not use.has_rows(source.name):
        return None
    return (
        f"{source.name} is declared with {option}={spell(source.meaning[option])} at {definition.place}, but its rows "
        f"were stored with {option}={spell(registered.meaning[option])}, and its "
        f"{'deletes' if option == 'deleted' else 'versions'} would be misread. Put that back, or declare a source with "
        "a new name and ingest into that."
    )


def _redefinition_fault(
    definition: SourceDefinition,
    definitions: Sequence[SourceDefinition],
    registered: Source | None,
    force: bool,
    use: SourceUse | None,
) -> str | None:
    alike = [declared.source for declared in definitions if _shape(declared.source) == _shape(definition.source)]
    new = with_longest_retentions(definition.source, alike)
    if registered is None or not is_redefined(registered, new):
        return None
    touched = [] if use is None else use.touched(registered, new)
    said = f"{new.name} is redefined at {definition.place}. {describe(registered, new)}"
    if use is not None and (left := _left_behind(registered, new, touched, use)):
        return (
            f"{said} {describe_touched(left).removesuffix('.')}, which this release does not bring up to date. Put the "
            "declaration back, or release or retire those too, with --force. A model has to give up such a pin."
        )
    # The log keeps what the online store lets go, so that needs no force unless a live feature reads it.
    is_harmless = not touched and registered.meaning == new.meaning and not is_shortened(registered, new)
    if force or is_harmless:
        return None
    listed = "" if use is None else f" {describe_touched(touched)}"
    return f"{said}{listed} Put the declaration back, or release it with --force."


def _left_behind(old: Source, new: Source, touched: Sequence[str], use: SourceUse) -> list[str]:
    """The live features that would count every version of an event, or would read rows that are no longer served."""
    if old.updated_at == new.updated_at:
        online_only = replace(old, retention=None, online_retention=new.online_retention)
        touched = use.touched(old, online_only) if is_shortened_online(old, new) else []
    return [feature for feature in touched if feature not in use.changed]


def _path_fault(definition: SourceDefinition, definitions: Sequence[SourceDefinition]) -> str | None:
    for other in definitions:
        if definition.source.path is not None and other.source.path not in (None, definition.source.path):
            name = definition.source.name
            return (
                f"{name} is declared with one path at {definition.place} and another at {other.place}. Make them agree."
            )
    return None


def _type_disputes(
    definitions: Sequence[SourceDefinition], registered: Source | None, obstacles: Mapping[str, str]
) -> Iterator[Dispute]:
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
                obstacle = f" {obstacles[column]}" if column in obstacles else ""
                cause = (
                    f"{said}, but it is registered as {stored}{_as_at(agreeing)}.{obstacle} "
                    f"You can keep {stored} and use cast(), or add a column with a new name."
                )
                yield Dispute(definition, column, cause)


def _as_at(agreeing: Sequence[SourceDefinition]) -> str:
    return f" (as at {agreeing[0].place})" if agreeing else ""


class DueSources(NamedTuple):
    """The sources that a release registers.

    A source that only rejected features read is left out: its declaration may be why they failed.
    """

    #: All that the changes read. Each is registered with the first of them to ship.
    with_changes: dict[str, Source]
    #: New or extended, and waiting for no change.
    at_once: dict[str, Source]
    #: Those among `at_once` that are forced to another meaning or get another type, as they are registered now.
    redefined: dict[str, Source]


def due_sources(
    settlements: Mapping[str, Settlement],
    registered: Mapping[str, Source],
    *,
    read_by_changes: set[str],
    read_as_live: set[str],
    unread: Collection[str],
) -> DueSources:
    """A source that no feature reads is registered too, since a server takes rows only for those that are."""
    settled = {name: settlement.source for name, settlement in settlements.items() if settlement.source}
    free = read_as_live | {name for name in unread if not settlements[name].disputes}
    # Stored rows cannot have two meanings, so a forced one comes first and the changes are judged under it.
    known = sorted((free | read_by_changes) & settled.keys() & registered.keys())
    redefined = {
        name: old
        for name in known
        if is_redefined(old := registered[name], settled[name]) or old.changed_types(settled[name].columns)
    }
    due = sorted((free | redefined.keys()) & settled.keys())
    return DueSources(
        with_changes={name: settled[name] for name in sorted(read_by_changes)},
        at_once={name: settled[name] for name in due if settled[name] != registered.get(name)},
        redefined=redefined,
    )


def unread_sources(selection: DefinitionSelection, root: Path) -> set[str]:
    """The sources of the selected files that no feature reads, and that no broken definition may have meant to read."""
    definitions = selection.definitions
    unread = {declared.source.name for declared in definitions.sources if declared.file in selection.files}
    unread -= {source.name for feature in definitions.features for source in feature.sources}
    if not unread:
        return unread
    broken = {*definitions.failures, *(feature.file for feature in definitions.features if feature.fault)}
    texts = [file_text(root, file) for file in broken]
    return {name for name in unread if not any(name in text for text in texts)}
