"""What users of SQL, OpenMLDB and Polars write and Fulmen lacks: the error names a way, and that way is right."""

import math
from statistics import pvariance

import pytest

import fulmen as fm

ORDERS = fm.events("orders", {"user": int, "shop": str, "amount": float}, "ts", "user")
MINE = ORDERS.lookup(user=1)
AMOUNTS, SHOPS = [4.0, 9.0, 2.0, 5.0], "abaa"
ROWS = [{"user": 1, "shop": SHOPS[n], "amount": AMOUNTS[n], "ts": f"2025-01-0{n + 1}"} for n in range(4)]
NAMES = {
    "fm": fm,
    "source": ORDERS,
    "shops": fm.table("shops", {"shop": str}, key="shop", time="opened"),
    "events": MINE,
    "x": ORDERS.amount,
    "by": ORDERS.shop,
    "values": MINE.last_n("amount", 4),
}


@pytest.mark.parametrize(
    ("missing", "way", "expected"),
    [
        ("events.distinct_count", ".n_unique(x)", 4),
        ("events.count_where", ".where(condition).count()", 3),
        ("events.avg_cate", ".mean_by(x, by)", {"a": 11 / 3, "b": 9}),
        ("events.max_cate", ".where(by == key).max(x)", 5),
        ("events.topn_frequency", ".top_k(x, k)", [2, 4]),
        ("events.top_n", ".where(x < events.max(x)).max(x)", 5),
        ("events.top1_ratio", ".counts_by(x).get(events.top_k(x, 1).get(0)) / events.count()", 0.25),
        ("events.at", ".last_n(x, k).get(k - 1)", 2),
        ("events.lag", ".last_n(x, k).get(k - 1)", 2),
        ("events.rows_between", ".tail(n)", None),
        ("events.var_pop", ".var(x) * (1 - 1 / events.where(~x.is_null()).count())", pvariance(AMOUNTS)),
        ("events.product", ".sum(x.log()).exp()", math.prod(AMOUNTS)),
        ("events.exists", ".count() > 0", True),
        ("events.union", "aggregate each", None),
        ("events.last_join", "lookup(item_id=clicks.item_id)", None),
        ("events.drawdown", "as_of(", None),
        ("events.cumsum", "as_of(", None),
        ("events[-1]", ".last(", None),
        ("events.count(x)", ".where(~x.is_null()).count()", 4),
        ("events.within(10)", ".tail(n)", None),
        ("events.count(x > 3)", ".where(condition).count()", 3),
        ("events.within('1mo')", '.since(fm.now().dt.floor("1mo"))', None),
        ("events.within(fm.now())", ".since(", None),
        ("events.previous(2)", "events.previous(events.previous(", None),
        ("events.previous(x, 2)", "events.previous(events.previous(", None),
        ("x.previous", ".previous(x) on the events", None),
        ("events.sum_by(by, x)", "a number and then", None),
        ("events.mean_by(by, x)", "a number and then", None),
        ("events.correlation", ".corr(x, y)", None),
        ("values.log()", "last_n(x * 2, n)", None),
        ("fm.now() - '1d'", "timedelta(days=1)", None),
        ("fm.now() + 3600", "timedelta(days=1)", None),
        ("shops.lookup(shop=by).count()", "~row.shop.is_null()", None),
        ("shops.opened > source.ts", "subtract the count() under as_of()", None),
        ("events.since('7d')", ".within('7d')", None),
        ("source.join", "lookup(item_id=clicks.item_id)", None),
        ("source.group_by", ".lookup(user=...)", None),
        ("values[0]", ".get(key)", None),
        ("x.n_unique", "events.lookup(...).n_unique(", None),
        ("x.rolling_mean", ".within(", None),
        ("x.nvl", ".fill_null(value)", None),
        ("values.sort", "fm.udf", None),
        ("values.slice", ".pad(n, value)", None),
        ("values.size", ".len()", None),
        ("by.like", ".str.contains(", None),
        ("by.str.rsplit", ".get(-1)", None),
        ("fm.now().dt.days", "divide", None),
    ],
)
def test_the_error_names_a_way(missing, way, expected):
    with pytest.raises(fm.DefinitionError) as raised:
        eval(missing, dict(NAMES))
    assert way in str(raised.value)
    assert "Did you mean" not in str(raised.value)
    if expected is not None:
        expression = eval("events" + way, NAMES | {"condition": ORDERS.shop == "a", "key": "a", "k": 2})
        assert fm.testing.value(expression, {}, rows={ORDERS: ROWS}, at="2025-02-01") == pytest.approx(expected)


def test_a_running_value_comes_from_a_join_of_the_source_to_itself():
    peak = ORDERS.as_of(ORDERS.ts).lookup(user=ORDERS.user).max("amount")
    assert fm.testing.value(MINE.max(peak - ORDERS.amount), {}, rows={ORDERS: ROWS}, at="2025-02-01") == 9 - 2


@pytest.mark.parametrize("missing", ["x.isqrt", "x.cost", "events.top_p", "by.str.islower"])
def test_a_name_that_is_only_similar_gets_no_suggestion(missing):
    with pytest.raises(fm.DefinitionError, match="The operator reference"):
        eval(missing, dict(NAMES))


def test_a_slip_is_mended_in_the_letter_case_that_was_typed():
    with pytest.raises(AttributeError, match='Did you mean "events"'):
        fm.event  # noqa: B018
