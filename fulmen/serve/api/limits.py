"""The limits on what a request may hold and ask for, each checked before the memory for it is spent."""

from fulmen.errors import InputError
from fulmen.planner.references import is_glob
from fulmen.platform.settings import Settings
from fulmen.serve.api.bodies import LargeQuery, Query, parse_query
from fulmen.serve.api.json_size import JsonSize, measure_json
from fulmen.serve.api.refusals import over_limit

# Far more than a query has, so that a misspelt field still gets its suggestion.
_MOST_FIELDS_OF_A_QUERY = 100
_MOST_CHARACTERS_OF_A_NAME = 1_000
#: A body this short costs less to parse than to measure.
_SHORT_BYTES = 2_048
_MOST_KEPT_BYTES = 8 << 20
_BYTES_OF_A_PARSED_VALUE = 64
#: Of an object, or of a field's name and place, beyond that of the values.
_BYTES_OF_A_PARSED_PART = 112


def weigh_query(body: bytes, settings: Settings) -> int:
    """About how many bytes it will take once parsed. 0 for one too short to matter."""
    if len(body) <= _SHORT_BYTES and body.count(b"{") + body.count(b"[") <= settings.max_nesting:
        return 0
    size = _checked_json(body, settings)
    if size.outer_commas >= _MOST_FIELDS_OF_A_QUERY:
        raise InputError(f"The body has to be one object, with no fields but {', '.join(Query.model_fields)}.")
    # The request's own fields may hold objects too, which no feature can read.
    _check_candidates(size.objects[2], settings)
    return len(body) + _parsed_bytes(size.values, sum(size.objects) + size.deep_objects + size.fields, settings)


def read_query(body: bytes, weight: int, settings: Settings) -> Query:
    """Of a body that has been weighed."""
    query = parse_query(body, LargeQuery if weight > _MOST_KEPT_BYTES else Query)
    _check_candidates(len(query.candidates or ()), settings)
    return query


def check_selection(query: Query, live_features: int, settings: Settings) -> None:
    """Before the names are matched against the plan."""
    names = query.features or [query.model or ""]
    if (longest := max(map(len, names))) > _MOST_CHARACTERS_OF_A_NAME:
        raise InputError(f"A name has {longest:,} characters, and may have {_MOST_CHARACTERS_OF_A_NAME:,}.")
    globs = sum(map(is_glob, names))
    if globs * live_features > settings.max_values:
        excess = f"{globs:,} globs over {live_features:,} features make {globs * live_features:,} names to match"
        raise over_limit(excess, "max_values", settings.max_values)


def check_answer(features: int, per_candidate: int, candidates: int, settings: Settings) -> int:
    """The number of values in the answer. A feature that does not vary by candidate is held once."""
    values = features + per_candidate * (max(candidates, 1) - 1)
    if values > settings.max_values:
        asked = f"{per_candidate:,} features times {candidates:,} candidates" if candidates else "The features"
        raise over_limit(f"{asked} make an answer of {values:,} values", "max_values", settings.max_values)
    return values


def check_json_rows(body: bytes, settings: Settings) -> None:
    """A list of objects, or one on each line."""
    size = _checked_json(body, settings)
    rows = size.objects[0] or size.objects[1]
    check_row_count(rows, settings)
    # The rows' own objects and fields are let go block by block.
    _parsed_bytes(size.values, sum(size.objects) + size.deep_objects - rows, settings)


def check_row_count(rows: int, settings: Settings) -> None:
    if rows > settings.max_rows:
        raise over_limit(f"The batch has {rows:,} rows", "max_rows", settings.max_rows)


def _checked_json(body: bytes, settings: Settings) -> JsonSize:
    size = measure_json(body)
    if size.nesting > settings.max_nesting:
        raise over_limit(
            f"The body's lists and objects nest {size.nesting:,} deep", "max_nesting", settings.max_nesting
        )
    return size


def _parsed_bytes(values: int, parts: int, settings: Settings) -> int:
    size = values * _BYTES_OF_A_PARSED_VALUE + parts * _BYTES_OF_A_PARSED_PART
    if size > settings.max_parsed_megabytes << 20:
        excess = f"The body's {values:,} values would take about {size / 2**20:,.1f} MB once parsed"
        raise over_limit(excess, "max_parsed_megabytes", settings.max_parsed_megabytes)
    return size


def _check_candidates(candidates: int, settings: Settings) -> None:
    if candidates > settings.max_candidates:
        raise over_limit(f"The request has {candidates:,} candidates", "max_candidates", settings.max_candidates)
