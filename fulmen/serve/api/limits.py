"""The limits on what a request may hold and ask for, each checked before the memory for it is spent."""

from fulmen.errors import InputError
from fulmen.planner.budget import Budget, OverBudgetError
from fulmen.planner.plan import Plan
from fulmen.planner.references import is_glob
from fulmen.platform.settings import Settings
from fulmen.serve.api.bodies import LargeQuery, Query, parse_query
from fulmen.serve.api.json_size import JsonSize, measure_json
from fulmen.serve.api.refusals import Refusal, over_limit

# Far more than a query has, so that a misspelt field still gets its suggestion.
_MOST_FIELDS_OF_A_QUERY = 100
_MOST_CHARACTERS_OF_A_NAME = 1_000
#: A body this short costs less to parse than to measure.
_SHORT_BYTES = 2_048
_MOST_KEPT_BYTES = 8 << 20
_BYTES_OF_A_PARSED_VALUE = 64
#: Of an object, or of a field's name and place, beyond that of the values.
_BYTES_OF_A_PARSED_PART = 112
#: In the units of `planner.budget`: compiling one character of a glob, and comparing a glob with one name.
_WORK_OF_A_GLOB_CHARACTER = 500
_WORK_OF_A_MATCH = 100
#: JSON spells the eight bytes of a number in up to 24.
_JSON_GROWTH = 3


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


def check_selection(query: Query, plan: Plan, settings: Settings) -> int:
    """The work of matching its names against the plan, before that is done."""
    names = query.features or [query.model or ""]
    if (longest := max(map(len, names))) > _MOST_CHARACTERS_OF_A_NAME:
        raise InputError(f"A name has {longest:,} characters, and may have {_MOST_CHARACTERS_OF_A_NAME:,}.")
    globs, live_features = list(filter(is_glob, names)), len(plan.names)
    if (pairs := len(globs) * live_features) > settings.max_values:
        excess = f"{len(globs):,} globs over {live_features:,} features make {pairs:,} names to match"
        raise over_limit(excess, "max_values", settings.max_values)
    distinct = set(globs)
    work = sum(map(len, distinct)) * _WORK_OF_A_GLOB_CHARACTER
    if work <= settings.max_request_work:
        work += plan.names_to_match(distinct) * _WORK_OF_A_MATCH
    if work > settings.max_request_work:
        excess = f"Matching {len(distinct):,} globs with {live_features:,} features takes {work:,} units of work"
        raise over_limit(excess, "max_request_work", settings.max_request_work)
    return work


def check_answer(features: int, per_candidate: int, candidates: int, settings: Settings) -> None:
    """A feature that does not vary by candidate is held once."""
    values = features + per_candidate * (max(candidates, 1) - 1)
    if values > settings.max_values:
        asked = f"{per_candidate:,} features times {candidates:,} candidates" if candidates else "The features"
        raise over_limit(f"{asked} make an answer of {values:,} values", "max_values", settings.max_values)


def request_budget(settings: Settings, *, dense: bool) -> Budget:
    return Budget(settings.max_request_work, (settings.max_answer_megabytes << 20) // (1 if dense else _JSON_GROWTH))


def refusal_for(error: OverBudgetError, settings: Settings, *, dense: bool) -> Refusal | None:
    """None if the run was stopped by a smaller budget than the settings allow."""
    budget = request_budget(settings, dense=dense)
    if error.answer_bytes > budget.answer_bytes:
        megabytes = error.answer_bytes / 2**20
        size = f"{megabytes:,.1f} MB" if dense else f"{megabytes * _JSON_GROWTH:,.1f} MB as JSON"
        return over_limit(
            f"The answer would take {size} or more", "max_answer_megabytes", settings.max_answer_megabytes
        )
    if error.work > budget.work:
        excess = f"The request would take {error.work:,} units of work or more, each about one event visited"
        return over_limit(excess, "max_request_work", settings.max_request_work)
    return None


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
