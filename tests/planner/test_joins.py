"""Joins against brute force, in serving, in batches, in backfill and in `fm.testing`."""

import random
from datetime import datetime, timedelta
from types import SimpleNamespace

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.program import Program
from tests.oracle import joins as oracle
from tests.support.harness import Workbench, outcomes, run_batch, second

SECONDS = 60
REGIONS = ["north", "süd", ""]
TABLES = ("items", "sellers", "stock")


def make_rows(seed, clicks=150, changes=30):
    """Whole seconds make many ties. Some keys are null, and some have no row."""
    rng = random.Random(seed)

    def maybe(value):
        return None if rng.random() < 0.12 else value

    def rows(count, **columns):
        made = [{name: make() for name, make in columns.items()} for _ in range(count)]
        return [{"ts": moment(), "order": order} | row for order, row in enumerate(made)]

    def moment():
        return second(rng.randrange(SECONDS))

    def up_to(count):
        return lambda: rng.randrange(count)

    def or_null(count):
        return lambda: maybe(rng.randrange(count))

    def category():
        return maybe(rng.choice("abc"))

    def gone():
        return rng.random() < 0.12

    made = {
        "clicks": rows(clicks, user=up_to(4), item=or_null(12), price=or_null(9), seen=lambda: maybe(moment())),
        "items": rows(changes, item=up_to(10), category=category, seller=or_null(5), price=or_null(9), gone=gone),
        "sellers": rows(8, seller=up_to(4), rating=up_to(5), country=category),
        "stock": rows(40, item=up_to(10), region=lambda: rng.choice(REGIONS), units=up_to(9)),
        "refunds": rows(40, item=or_null(10), amount=or_null(9), known=moment),
        "orders": rows(50, id=up_to(20), item=up_to(10), amount=up_to(9), updated=moment, gone=gone),
    }
    # This row tells that the clicks have passed the end of every label's window.
    made["clicks"].append({"ts": second(10 * SECONDS), "order": clicks, "user": 9, "item": 0, "price": 0, "seen": None})
    return made


def make_requests(seed, count):
    rng = random.Random(seed)
    return [
        {
            "user": rng.choice([0, 0, 1, 2, 3, 7, None]),
            "region": rng.choice([*REGIONS, None]),
            "then": rng.choice([None, *(second(rng.randrange(SECONDS)) for _ in range(5))]),
            "category": rng.choice(["a", "b", "z", None]),
            "ad_item": rng.choice([0, 1, 2, 3, 11, None]),
            "at": second(rng.randrange(SECONDS + 5)),
        }
        for _ in range(count)
    ]


def declare(declare_source):
    order = {"order": int}
    return SimpleNamespace(
        clicks=declare_source(
            fm.events,
            "clicks",
            {"user": int, "item": int, "price": int, "seen": datetime} | order,
            "ts",
            ["user", "item"],
        ),
        items=declare_source(
            fm.table,
            "items",
            {"item": int, "category": str, "seller": int, "price": int, "gone": bool} | order,
            "item",
            "ts",
            deleted="gone",
        ),
        sellers=declare_source(
            fm.table, "sellers", {"seller": int, "rating": int, "country": str} | order, "seller", "ts"
        ),
        stock=declare_source(
            fm.table, "stock", {"item": int, "region": str, "units": int} | order, ("item", "region"), "ts"
        ),
        refunds=declare_source(
            fm.events, "refunds", {"item": int, "amount": int} | order, "ts", ["item"], available_at="known"
        ),
        orders=declare_source(
            fm.events,
            "orders",
            {"id": int, "item": int, "amount": int, "gone": bool} | order,
            "ts",
            ["item"],
            id="id",
            updated_at="updated",
            deleted="gone",
        ),
        request=fm.request({"user": int, "region": str, "then": datetime}),
        ad=fm.candidate({"category": str, "ad_item": int}),
        now=fm.now(),
    )


def define(given):
    clicks, items, sellers, stock = given.clicks, given.items, given.sellers, given.stock
    refunds, orders, request, ad, now = given.refunds, given.orders, given.request, given.ad, given.now
    mine, recent = clicks.lookup(user=request.user), clicks.lookup(user=request.user).within("20s")
    item, then = items.lookup(item=clicks.item), items.as_of(clicks.ts).lookup(item=clicks.item)
    seller, seller_then = sellers.lookup(seller=item.seller), sellers.as_of(clicks.ts).lookup(seller=then.seller)
    same_item, sold = clicks.lookup(item=clicks.item), orders.lookup(item=clicks.item)
    refunded, refunded_then = refunds.lookup(item=clicks.item), refunds.as_of(clicks.ts).lookup(item=clicks.item)
    mine_then = clicks.as_of(request.then).lookup(user=request.user)
    return {
        "sum": recent.sum(item.price),
        "offset": mine.within("10s", offset="15s").max(item.price * clicks.price),
        "sequence": mine.last_n(item.category, 5),
        "first": recent.first(item.category),
        "last": mine.last(item.ts),
        "missing": recent.where(item.category.is_null()).count(),
        "filtered": recent.where(clicks.price > 3).n_unique(item.category),
        "sequence_then": mine.last_n(then.price, 7),
        "then_and_now": recent.where(then.price < item.price).count(),
        "as_of_column": recent.last_n(items.as_of(clicks.seen).lookup(item=clicks.item).price, 9),
        "as_of_later": recent.sum(items.as_of(clicks.ts + timedelta(seconds=9)).lookup(item=clicks.item).price),
        "as_of_request": recent.sum(items.as_of(request.then).lookup(item=clicks.item).price),
        "only_time_from_event": recent.sum(items.as_of(clicks.ts).lookup(item=request.user).price),
        "expression_key": recent.sum(items.lookup(item=clicks.item + clicks.price).price),
        "composite": recent.sum(stock.lookup(item=clicks.item, region=request.region).units),
        "constant_part": recent.sum(stock.lookup(item=clicks.item, region="north").units),
        "chain": recent.mean(seller.rating),
        "chain_then": mine.last_n(seller_then.country, 6),
        "chain_mixed": recent.sum(sellers.lookup(seller=then.seller).rating),
        "chain_filtered": recent.where(item.price > 2).sum(seller.rating),
        "filtered_by_chain": recent.where(seller.rating > 1).sum(item.price),
        "above_own_mean": recent.where(clicks.price > mine.mean(item.price)).sum(item.price),
        "key_from_join": sellers.lookup(seller=mine.last(item.seller)).rating,
        "candidate_match": recent.where(item.category == ad.category).count(),
        "candidate_column": recent.where(clicks.item == ad.ad_item).sum(item.price),
        "candidate_row": recent.where(item.seller == items.lookup(item=ad.ad_item).seller).count(),
        "candidate_key": recent.sum(items.lookup(item=clicks.price + ad.ad_item).price),
        "candidate_events": clicks.lookup(item=ad.ad_item).within("30s").sum(item.price),
        "self": recent.sum(same_item.within("12s", offset="3s").count()),
        "self_then": recent.last_n(clicks.as_of(clicks.ts).lookup(user=clicks.user).within("9s").sum("price"), 4),
        "self_in_self": recent.sum(same_item.where(clicks.price > same_item.mean("price")).count()),
        "self_recency": recent.max(clicks.as_of(clicks.ts).lookup(item=clicks.item).seconds_since_last()),
        "recency": recent.max(same_item.seconds_since_last()),
        "stream_reads_request": recent.sum(same_item.where(clicks.user == request.user).count()),
        "stream_reads_candidate": recent.sum(refunded.where(refunds.amount > ad.ad_item).count()),
        "stream_reads_now": recent.sum(
            clicks.as_of(clicks.ts).lookup(item=clicks.item).where(clicks.seen < now).count()
        ),
        "join_under_as_of": recent.sum(clicks.as_of(clicks.ts).lookup(user=clicks.user).within("5s").sum(item.price)),
        "now_under_as_of": recent.sum(
            clicks.as_of(clicks.ts).lookup(user=clicks.user).last(items.as_of(now).lookup(item=clicks.item).price)
        ),
        "available": recent.mean(refunded.count() > 0),
        "available_then": recent.sum(refunded_then.within("30s").sum("amount")),
        "versions": recent.sum(sold.within("25s").sum("amount")),
        "versions_then": recent.sum(orders.as_of(clicks.ts).lookup(item=clicks.item).sum("amount")),
        "from_versions": orders.lookup(item=request.user).sum(items.lookup(item=orders.item + orders.amount).price),
        "from_available": refunds.lookup(item=request.user).last_n(items.lookup(item=refunds.amount).category, 3),
        "request_as_of": mine_then.within("15s").count(),
        "request_as_of_row": items.as_of(request.then).lookup(item=request.user).category,
        "request_as_of_joined": mine_then.within("15s").sum(item.price + then.price),
        "request_as_of_candidate": mine_then.where(clicks.item == ad.ad_item).count(),
        "request_as_of_available": refunds.as_of(request.then).lookup(item=ad.ad_item).count(),
        "request_as_of_versions": orders.as_of(request.then).lookup(item=request.user).sum("amount"),
        "as_of_constant": items.as_of(second(30)).lookup(item=request.user).price,
        "as_of_aggregate": items.as_of(mine.last("ts")).lookup(item=mine.last("item")).price,
        "request_as_of_in_stream": recent.where(clicks.price > mine_then.mean("price")).sum(item.price),
        "tail": mine.tail(6).sum(item.price),
        "tail_match": mine.tail(6).where(item.category == ad.category).count(),
        "match_tail": mine.where(item.category == ad.category).tail(2).sum("price"),
        "filter_tail": mine.where(item.price > 3).tail(3).where(clicks.price > 2).sum(seller.rating),
        "filter_tail_offset": mine.where(item.price > 3).tail(4).within("20s", offset="5s").count(),
        "session": mine.session("3s").last_n(then.category, 9),
        "since": mine.where(item.price > 2).since(request.then).count(),
        "since_joined": mine.since(mine.last(item.ts)).sum(item.price),
        "previous_value": recent.last_n(mine.previous(item.price), 3),
        "previous_key": recent.sum(items.lookup(item=mine.previous("item")).price),
        "previous_filtered": recent.first(mine.where(item.category == "a").previous("price")),
        "joined_tail": recent.sum(sold.tail(2).sum("amount")),
        "joined_session": recent.sum(same_item.session("6s").count()),
        "joined_previous": recent.sum(same_item.within("9s").sum(same_item.previous("price"))),
        "joined_previous_key": recent.sum(same_item.last(items.lookup(item=same_item.previous("price")).price)),
        "tail_of_versions": orders.lookup(item=request.user).tail(2).sum(items.lookup(item=orders.amount).price),
        "tail_then": recent.sum(clicks.as_of(clicks.ts).lookup(item=clicks.item).tail(2).sum("price")),
    }


def define_labels(given):
    clicks, items = given.clicks, given.items
    mine, same_item = clicks.lookup(user=given.request.user), clicks.lookup(item=clicks.item)
    return {
        "ahead": mine.after("15s").sum(items.lookup(item=clicks.item).price),
        "ahead_as_of": mine.after("15s").sum(items.as_of(clicks.ts).lookup(item=clicks.item).price),
        "joined_ahead": mine.within("15s").sum(same_item.after("10s").count()),
        "after_event": mine.within("15s").sum(clicks.as_of(clicks.ts).lookup(item=clicks.item).after("10s").count()),
    }


def expected(definitions, rows, requests):
    sources = {name: oracle.Source(name, own, is_table=name in TABLES) for name, own in rows.items()}
    fields = oracle.Fields()
    features = definitions(SimpleNamespace(**sources, request=fields, ad=fields, now=fields.now))
    scopes = [request | {"now": request["at"]} for request in requests]
    return {name: [oracle.evaluate(value, scope) for scope in scopes] for name, value in features.items()}


def assert_agree(found, wanted):
    """`found` has a dict for each request."""
    for name, values in wanted.items():
        for number, (row, value) in enumerate(zip(found, values, strict=True)):
            assert row[name] == (pytest.approx(value) if isinstance(value, float) else value), (name, number)


def table_of(requests):
    moment = pa.timestamp("us", "UTC")
    types = {
        "user": "int64",
        "region": "string",
        "then": moment,
        "category": "string",
        "ad_item": "int64",
        "at": moment,
    }
    return pa.Table.from_pylist(requests, pa.schema(types))


@pytest.fixture(scope="module", params=[0, 1])
def world(request, tmp_path_factory):
    bench, seed = Workbench(tmp_path_factory.mktemp("joins")), request.param
    given, rows, requests = declare(bench.declare), make_rows(seed), make_requests(seed, 60)
    for name, own in rows.items():
        bench.ingest(name, own)
    features = define(given)
    wanted = expected(define, rows, requests)
    assert all(len(set(map(repr, values))) > 1 for values in wanted.values())
    engine = bench.engine(features)
    return SimpleNamespace(**locals(), program=engine.plan.select())


def test_requests_with_candidates(world):
    candidates = [{"category": row["category"], "ad_item": row["ad_item"]} for row in world.requests[:4]]
    for request in world.requests[:8]:
        own = {name: request[name] for name in ("user", "region", "then")}
        found = outcomes(world.engine.get(own, candidates, request["at"]))
        assert_agree(found, expected(define, world.rows, [request | candidate for candidate in candidates]))
    assert len(world.engine.get(own, [], request["at"]).to_arrow()) == 0


def test_each_feature_alone(world):
    """A feature may not lean on the keys that another one has listed."""
    times = [request["at"] for request in world.requests]
    with world.bench.store.snapshot() as reader:
        for name in world.features:
            found = run_batch(world.engine.plan.select([name]), world.requests, times, reader)
            assert_agree(outcomes(found), {name: world.wanted[name]})


def test_backfill(world):
    assert_agree(world.bench.backfill(world.program, table_of(world.requests)).to_pylist(), world.wanted)


def test_backfill_where_nothing_fits_in_memory(world, tmp_path):
    names = ["chain", "composite", "self", "versions", "available", "as_of_column", "request_as_of_joined"]
    # With a file to write, the tasks' tables are in a shared store. Without one they are in a private store.
    out = {"out": tmp_path / "result.parquet"} if world.seed else {}
    found = world.bench.backfill(world.engine.plan.select(names), table_of(world.requests), 0.02, **out)
    assert_agree(found.to_pylist(), {name: world.wanted[name] for name in names})


def test_labels(world):
    program = Program("", {name: label._node for name, label in define_labels(world.given).items()})
    found = world.bench.backfill(program, table_of(world.requests))
    assert_agree(found.to_pylist(), expected(define_labels, world.rows, world.requests))


def test_literal_rows(world):
    number = next(number for number, request in enumerate(world.requests) if None not in request.values())
    request = world.requests[number]
    found = fm.testing.values(world.features, request, rows=world.rows, at=request["at"])
    assert_agree([found], {name: values[number : number + 1] for name, values in world.wanted.items()})
