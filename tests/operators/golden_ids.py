"""The expressions whose IDs golden_ids.json records.

A changed ID means that configs already released no longer load. After adding an operator here, run:

    python -m tests.operators.golden_ids > tests/operators/golden_ids.json
"""

import json
from datetime import UTC, datetime, timedelta

import fulmen as fm
from fulmen.platform.authoring.declarations import collecting

request = fm.request({"n": int, "x": float, "word": str, "flag": bool})
n, x, word, flag, now = request.n, request.x, request.word, request.flag, fm.now()
events = fm.events("events", {"user": int, "tag": str, "price": float}, "ts", ["user", ("user", "tag")])
history = events.lookup(user=n)
taste = fm.request({"taste": fm.vector(2)}).taste
VERSIONS = {"id": "n", "updated_at": "changed", "deleted": ("op", "d")}


@fm.udf(returns=float)
def same(values):
    return values


EXPRESSIONS = {
    "int": 1,
    "float": 1.0,
    "bool": True,
    "text": "é",
    "datetime": datetime(2026, 1, 1, tzinfo=UTC),
    "null": float("nan"),
    "field": n,
    "now": now,
    "add": n + x,
    "subtract": n - x,
    "multiply": n * x,
    "divide": n / x,
    "floor_divide": n // x,
    "remainder": n % x,
    "power": n**x,
    "negate": -n,
    **{name: getattr(x, name)() for name in ("abs", "log1p", "sqrt", "exp", "sin", "cos", "is_null")},
    "atan2": fm.atan2(n, x),
    "equal": n == x,
    "not_equal": n != x,
    "less": n < x,
    "less_equal": n <= x,
    "and": flag & (n > 1),
    "or": flag | (n > 1),
    "not": ~flag,
    "fill_null": n.fill_null(0),
    "is_in": word.is_in({"a", "b", "c", "d"}),
    "when": fm.when(flag).then(n).otherwise(x),
    "clip": x.clip(0, None),
    "bucketize": x.bucketize([0, 1.5]),
    "hash_bucket": word.hash_bucket(100),
    "normalize": n.normalize(1, 2),
    **{f"to_{to.__name__}": n.cast(to) for to in (bool, float, str, datetime)},
    "to_int": x.cast(int),
    "hour": now.dt.hour(),
    "weekday": now.dt.weekday(tz="Europe/Paris"),
    "floor": now.dt.floor("1w"),
    "shift": now - timedelta(hours=1),
    "count": history.count(),
    "seconds_since_last": history.seconds_since_last(),
    **{
        name: getattr(history, name)("price")
        for name in ("sum", "mean", "min", "max", "std", "var", "n_unique", "first", "last")
    },
    "row_time": history.last("ts"),
    "where": history.where(events.price > x, flag, tag="a", user=7).count(),
    "within": history.within("7d", offset="1h").count(),
    "composite_key": events.lookup(user=n, tag=word).count(),
    "table": fm.table("ads", {"ad": int, "owner": str}, "ad", "updated").lookup(ad=n).owner,
    "static_table": fm.table("ads", {"ad": int, "owner": str}, "ad").lookup(ad=n).owner,
    "guarded": fm.events(
        "orders", {"user": int, "order": str}, "ts", "user", id="order", available_at="seen", retention="30d"
    )
    .lookup(user=n)
    .count(),
    "all": events.all().count(),
    "candidate": fm.candidate({"ad": int}).ad,
    "udf": same(x),
    **{name: getattr(history, name)("price", 0.5) for name in ("quantile", "approx_quantile")},
    **{name: getattr(history, name)("tag", 3) for name in ("last_n", "top_k")},
    **{name: getattr(history, name)("tag") for name in ("approx_n_unique", "counts_by")},
    "decayed_sum": history.decayed_sum("price", "1d"),
    **{name: getattr(history, name)("price") for name in ("skew", "kurtosis")},
    **{name: getattr(history, name)("tag", "price") for name in ("min_by", "max_by")},
    "corr": history.corr("user", "price"),
    "hash": fm.hash(word),
    "hash_next": fm.hash(word, n),
    "lower": word.str.lower(),
    "slice": word.str.slice(1),
    "split": word.str.split(","),
    "has_part": word.str.contains("a"),
    "len": history.counts_by("tag").len(),
    "contains": history.last_n("tag", 3).contains(word),
    "get": history.last_n("tag", 3).get(0),
    "vector_field": taste,
    "dot": taste.dot([1, 0.5]),
    "cosine": taste.cosine([1, 0.5]),
    "log": x.log(),
    "round_down": x.floor(),
    "round_up": x.ceil(),
    "round": x.round(2),
    "least": fm.least(n, x),
    "greatest": fm.greatest(n, x),
    "haversine": fm.haversine(x, n, 1, 2),
    "replace": word.replace({"a": 1, "b": None}, n),
    "concat": word + "s",
    "text_len": word.str.len(),
    **{name: getattr(word.str, name)("a") for name in ("starts_with", "ends_with")},
    **{name: getattr(now.dt, name)() for name in ("minute", "day", "month", "year")},
    "floor_months": now.dt.floor("1mo"),
    **{f"list_{name}": getattr(history.last_n("price", 3), name)() for name in ("sum", "mean", "min", "max")},
    "vector_sum": taste + taste * 2.0,
    "pad": history.last_n("price", 3).pad(3, 0),
    "entropy": history.entropy("tag"),
    **{name: getattr(history, name)("price", "tag") for name in ("sum_by", "mean_by")},
    "tail": history.where(tag="a").tail(5).within("1d").count(),
    "session": history.session("30m").where(tag="a").count(),
    "since": history.since(now.dt.floor("1mo")).count(),
    "previous": history.mean(events.price - history.previous("price")),
    "versions": fm.events("paid", {"user": int, "n": int, "op": str}, "ts", "user", **VERSIONS).lookup(user=n).count(),
    "list_constant": word.str.split().fill_null(["a"]),
}


def configs(with_patterns=True):
    """A regular expression is checked by Arrow, which no other definition loads."""
    patterns = {"matches": word.str.contains("a+", literal=False)} if with_patterns else {}
    with collecting() as declared:
        for name, expression in (EXPRESSIONS | patterns).items():
            fm.feature(lambda: expression, name=name)
        fm.label(lambda: history.after("1h").count(), name="after")
    return {feature.name: feature.config for feature in declared}


if __name__ == "__main__":
    print(json.dumps({name: config.output.id for name, config in configs().items()}, indent=2))
