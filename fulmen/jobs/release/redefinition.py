"""The changes to a source that give stored rows another meaning, and so need `--force`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fulmen.operators.types import DType, spell_duration
from fulmen.platform.source import INGESTED, Source

_MOST_NAMES_LISTED = 20


def meaning(source: Source) -> tuple[str | None, str | None, str | None]:
    return source.time, source.id, source.available_at


def longest(retentions: Iterable[int | None]) -> int | None:
    """None is for ever."""
    given = list(retentions)
    return None if None in given else max(retention for retention in given if retention is not None)


def is_shortened(old: Source, new: Source) -> bool:
    return longest([old.retention, new.retention]) != new.retention


def is_redefined(old: Source, new: Source) -> bool:
    return meaning(old) != meaning(new) or is_shortened(old, new)


def with_meaning_of(source: Source, other: Source) -> Source:
    """A time column that is given up stays as an ordinary column, since stored rows have it."""
    columns = source.columns | ({} if source.time is None else {source.time: DType.DATETIME})
    columns = {name: dtype for name, dtype in columns.items() if name != other.time}
    return replace(source, columns=columns, time=other.time, id=other.id, available_at=other.available_at)


def describe(old: Source, new: Source) -> str:
    """What changes, and what becomes of the stored rows."""
    changes = []
    if old.time != new.time:
        rows = f'take their time from "{new.time}" where they have a value in it, and otherwise keep the time they had'
        changes.append(
            ("time", old.time, new.time, "count from the start, in the order ingested" if new.time is None else rows)
        )
    if old.id != new.id:
        later = ", and a later row is left out if it repeats an id among them" if new.id else ""
        changes.append(("id", old.id, new.id, f"all stay and count{later}"))
    if old.available_at != new.available_at:
        rows = {None: "are seen from their time on", INGESTED: "are seen from when they were ingested"}.get(
            new.available_at, f'are not seen if they have no value in "{new.available_at}"'
        )
        changes.append(("available_at", old.available_at, new.available_at, rows))
    if is_shortened(old, new):
        before, after = (None if one.retention is None else spell_duration(one.retention) for one in (old, new))
        changes.append(("retention", before, after, "that are older will be purged for good"))
    return " ".join(
        f"Its {option} changes from {spell(before)} to {spell(after)}: stored rows {rows}."
        for option, before, after, rows in changes
    )


def spell(option: str | None) -> str:
    return {None: "none", INGESTED: "fm.INGESTED"}.get(option, f'"{option}"')


def describe_touched(features: Sequence[str]) -> str:
    if not features:
        return "That touches no live feature."
    more = len(features) - _MOST_NAMES_LISTED
    rest = f" and {more:,} more, which --json lists" if more > 0 else ""
    return f"That touches {', '.join(features[:_MOST_NAMES_LISTED])}{rest}."
