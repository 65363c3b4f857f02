"""Merged equals alone equals brute force, and served equals backfilled, on random features and rows."""

import itertools
import json
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import Phase, assume, given, settings

import fulmen as fm
from fulmen.jobs.backfill.manifest import NOT_READY_KEY
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.node import in_order
from fulmen.planner.config import OPERATORS
from fulmen.planner.explain import why_it_scans
from fulmen.planner.plan import Plan, build_plan
from fulmen.platform.engine import Engine
from fulmen.platform.online import index
from fulmen.platform.udf import UdfRunner
from tests.oracle.strategies import COLUMNS, EVENT_KEYS, STATIC, TABLE_KEYS, cases, every_signature
from tests.oracle.terms import Request
from tests.oracle.values import (
    BOOL,
    FAILED,
    FLOAT,
    INT,
    STR,
    TIME,
    VECTOR,
    WIDTH,
    About,
    AboutEach,
    list_of,
    to_datetime,
    to_micros,
)
from tests.support.harness import Workbench, configs_of, exactly, outcomes, run_batch

# These compile every kernel of every operator.
pytestmark = pytest.mark.slow

PYTHON_TYPES = {BOOL: bool, INT: int, FLOAT: float, STR: str, TIME: datetime, VECTOR: fm.vector(WIDTH)}
ARROW_TYPES = {BOOL: pa.bool_(), INT: pa.int64(), FLOAT: pa.float64(), STR: pa.string(), TIME: pa.timestamp("us")}
ARROW_TYPES[VECTOR] = pa.list_(pa.float64())
PYTHON_TYPES |= {list_of(item): list[PYTHON_TYPES[item]] for item in (INT, FLOAT, STR)}
ARROW_TYPES |= {list_of(item): pa.list_(ARROW_TYPES[item]) for item in (INT, FLOAT, STR)}

# A failure names its one feature and request, and each step of shrinking would cost several ingests.
WITHOUT_SHRINKING = settings(phases=[Phase.generate])


#: The fields that are a candidate's, in the tests that have candidates.
OF_CANDIDATES = ("tag", "n", "flag", "taste", "ids")


@fm.udf(returns=float)
def halved(numbers):
    return pc.divide(numbers, 2.0)


@fm.udf(returns=str)
def reversed_or(texts, others):
    return pc.coalesce(pc.utf8_reverse(texts), others)


@fm.udf(returns=list[str])
def first_two(lists):
    return pc.list_slice(lists, 0, 2)


@fm.udf(returns=fm.vector(WIDTH))
def unchanged(vectors):
    return vectors


class Fields:
    def __init__(self, types, of_candidates):
        request, candidate = fm.request(types), fm.candidate(types)
        vars(self).update({name: (candidate if name in of_candidates else request)[name] for name in types})


def compile_terms(bench, terms, of_candidates=()):
    types = {name: PYTHON_TYPES[dtype] for name, dtype in COLUMNS.items()}
    scope = {"fm": fm, "datetime": datetime, "timedelta": timedelta, "request": Fields(types, of_candidates)}
    scope |= {"halved": halved, "reversed_or": reversed_or, "first_two": first_two, "unchanged": unchanged}
    for name, keys in EVENT_KEYS.items():
        scope[name] = bench.declare(fm.events, name, types, "ts", filter(None, keys), with_all=() in keys)
    for name, (key,) in TABLE_KEYS.items():
        scope[name] = bench.declare(fm.table, name, types, key, None if name == STATIC else "ts")
    return configs_of({name: eval(repr(term), scope) for name, term in terms.items()})


def named(terms):
    return {f"f{number:03}": term for number, term in enumerate(terms)}


def as_table(rows):
    types = COLUMNS | {"ts": TIME, "at": TIME}
    return pa.Table.from_pylist(rows, pa.schema({name: ARROW_TYPES[types[name]] for name in rows[0]}))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Compiles every kernel first, so that one which does not compile is not taken for a failing example."""
    plan = build_plan(compile_terms(Workbench(tmp_path_factory.mktemp("oracle")), named(every_signature()), ["flag"]))
    plan.select().warm()
    return plan


def with_micros(value):
    if isinstance(value, list | tuple):
        return type(value)(map(with_micros, value))
    return to_micros(value) if isinstance(value, datetime) else value


def check_against_brute_force(terms, served, request):
    for name, term in terms.items():
        found = with_micros(served[name])
        expected = term.value(request)
        agrees = expected.admits(found) if isinstance(expected, About | AboutEach) else repr(found) == repr(expected)
        assert agrees, f"{term} is {found!r}, not {expected!r}, for {request.fields} at {request.at}"
        # What is built on a rounded value goes on from the engine's rounding, and so has to agree exactly.
        request.known[term] = found


def as_request(fields):
    return {
        name: to_datetime(value) if COLUMNS[name] == TIME and value is not None else value
        for name, value in fields.items()
    }


def serve(engine, fields, at):
    return outcomes(engine.get(as_request(fields), at=to_datetime(at)))[0]


def check_backfill(bench, plan, case, served, runner):
    fields, times = zip(*case.requests, strict=True)
    program = plan.select()
    assert exactly(outcomes(run_batch(program, fields, times, bench.log_reader(program), runner))) == exactly(served)

    # A backfill refuses rows that lack a field.
    names = [name for name, config in plan.configs.items() if config.needs().fields.keys() <= fields[0].keys()]
    rows = as_table([own | {"at": at} for own, at in case.requests])
    table = bench.backfill(plan.select(names), rows, strict=False)
    failures = {name: sum(row[name] is FAILED for row in served) for name in names}
    assert json.loads(table.schema.metadata[NOT_READY_KEY]) == {name: n for name, n in failures.items() if n}
    for name in names:
        assert exactly(table[name].to_pylist()) == exactly([None if r[name] is FAILED else r[name] for r in served])


def ingest(bench, stored, source, rows):
    bench.ingest(source, as_table(rows))
    if source == STATIC:
        # A key's first batch holds from the beginning of time, and a later one from its ingest.
        (key,), now = TABLE_KEYS[STATIC], {"ts": to_micros(datetime.now(UTC))}
        known = {tuple(map(row.get, key)) for row in stored[source]}
        rows = [row | now if tuple(map(row.get, key)) in known else row for row in rows]
    stored[source] += rows


def ingest_all(bench, case):
    stored = {source: [] for source in bench.sources}
    for source, rows in case.batches:
        ingest(bench, stored, source, rows)
    return stored


def check_ranking(engine, terms, case, stored):
    """The first request, with every request's fields as one of its candidates."""
    fields, at = case.requests[0]
    once = {name: value for name, value in fields.items() if name not in OF_CANDIDATES}
    candidates = [{name: own[name] for name in OF_CANDIDATES if name in own} for own, _ in case.requests]
    ranked = outcomes(engine.get(as_request(once), candidates, at=to_datetime(at)))
    for candidate, values in zip(candidates, ranked, strict=True):
        check_against_brute_force(terms, values, Request(once | candidate, at, stored))


def check(case, of_candidates=(), runner=None):
    terms = named(case.features)
    with tempfile.TemporaryDirectory() as folder:
        bench = Workbench(Path(folder))
        configs = compile_terms(bench, terms, of_candidates)
        engine = Engine(build_plan(configs), bench.store, runner)
        assert engine.plan.select().types == tuple(term.type for term in terms.values())
        stored = ingest_all(bench, case)
        if of_candidates:
            check_ranking(engine, terms, case, stored)

        served = [serve(engine, fields, at) for fields, at in case.requests]
        for (fields, at), values in zip(case.requests, served, strict=True):
            check_against_brute_force(terms, values, Request(fields, at, stored))

        fields, times = zip(*case.requests, strict=True)
        for number, (name, config) in enumerate(configs.items()):
            own, expected = Engine(build_plan({name: config}), bench.store, runner), [{name: r[name]} for r in served]
            with bench.store.snapshot() as reader:
                alone = outcomes(run_batch(own.plan.select(), fields, times, reader, runner))
            assert exactly(alone) == exactly(expected), terms[name]
            # A merged scan seldom stays on its tape, since one of its many expressions fails or needs Arrow.
            chosen = number % len(served)
            assert exactly(serve(own, *case.requests[chosen])) == exactly(expected[chosen]), terms[name]

        check_backfill(bench, engine.plan, case, served, runner)


def test_the_oracle_knows_every_operator(compiled):
    used = {node.op.name for node in in_order(config.output for config in compiled.configs.values())}
    # The strategies add the windows themselves, and test_labels.py has a brute force of its own for labels.
    assert used | {"within", "after"} == set(OPERATORS)


@pytest.mark.usefixtures("compiled")
@settings(WITHOUT_SHRINKING, max_examples=12)
@given(cases(batch_sizes=[30, 1, 4, 60], feature_count=150, most_requests=16))
def test_short_histories(case):
    check(case)


@pytest.mark.usefixtures("compiled")
@settings(WITHOUT_SHRINKING, max_examples=5)
@given(cases(batch_sizes=[1800, 110, 3, 900], feature_count=40, most_requests=8))
def test_histories_of_many_words_and_chunks(case):
    check(case)


@pytest.mark.usefixtures("compiled")
@settings(WITHOUT_SHRINKING, max_examples=8)
@given(cases(batch_sizes=[40, 1, 4, 90], feature_count=150, most_requests=12))
def test_candidates(case):
    check(case, OF_CANDIDATES)


@pytest.mark.usefixtures("compiled")
@settings(WITHOUT_SHRINKING, max_examples=2)
@given(cases(batch_sizes=[30, 4], feature_count=100, most_requests=6, with_udfs=True))
def test_udfs_among_the_operators(case):
    with UdfRunner(timeout=60) as runner:
        check(case, OF_CANDIDATES, runner)


@pytest.mark.usefixtures("compiled")
@settings(WITHOUT_SHRINKING, max_examples=8)
@given(cases(batch_sizes=[250, 40, 1, 7], feature_count=500, most_requests=8))
def test_tiles_of_long_histories(case):
    """Chunks of a few rows make every history a long one, with ties and edges on the chunks' own edges."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "CHUNK_ROWS", 5)
        patch.setattr(index, "TAIL_ROWS", 2)
        patch.setattr(index, "LONG_HISTORY_CHUNKS", 1)
        bench, terms = Workbench(Path(folder)), named(case.features)
        configs = build_plan(compile_terms(bench, terms)).configs
        aggregates = {
            name: [node for node in in_order([config.output]) if isinstance(node.op, Aggregate)]
            for name, config in configs.items()
        }
        names = [name for name, own in aggregates.items() if own == [configs[name].output] and not why_it_scans(own[0])]
        engine = Engine(Plan({name: configs[name] for name in names}), bench.store)
        terms = {name: terms[name] for name in names}
        stored = {source: [] for source in bench.sources}
        # Served between ingests too, so that the cache holds tiles of chunks that late rows then replace.
        for (source, rows), (fields, at) in zip(case.batches, itertools.cycle(case.requests)):
            ingest(bench, stored, source, rows)
            check_against_brute_force(terms, serve(engine, fields, at), Request(fields, at, stored))
        for fields, at in case.requests:
            check_against_brute_force(terms, serve(engine, fields, at), Request(fields, at, stored))
        assume(bench.store.cache.nbytes)
