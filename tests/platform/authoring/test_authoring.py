"""What an author is told about a mistake, and what writing definitions costs."""

import copy
import re
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest

import fulmen as fm
from fulmen.platform.authoring.declarations import FeatureDeclared, SourceLocation, collecting
from fulmen.platform.authoring.features import fingerprint

ROOT = Path(__file__).parents[3]

SOURCES = """\
import math
from datetime import datetime, timedelta
import fulmen as fm
events = fm.events("events", {"user": int, "tag": str, "price": float}, time="ts", keys=["user"])
ads = fm.table("ads", {"ad": int, "owner": str}, key="ad")
request = fm.request({"user": int, "word": str, "taste": fm.vector(2), "wide": fm.vector(3)})
history = events.lookup(user=request.user)
count = history.count()
total = fm.feature(lambda: history.sum("price"), name="total")
"""
FIRST_LINE = SOURCES.count("\n") + 1


def declare(text):
    with collecting() as declared:
        exec(compile(SOURCES + text, "/project/features/ctr.py", "exec"), {})
    return {each.name: each for each in declared if isinstance(each, FeatureDeclared)}


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ('history.sum("pric")', 'events has no column "pric". Did you mean "price"?'),
        ('history.where(tags="a").count()', 'Did you mean "tag"?'),
        ("request.usr", 'Did you mean "user"?'),
        ("ads.lookup(ad=1).ownr", 'Did you mean "owner"?'),
        ("ads.lookup(ad=1)[0]", 'no column "0"'),
        ("history.cuont()", 'Did you mean "count"?'),
        ("count.fillna(0)", 'no method "fillna". Instead, use .fill_null(value)'),
        ("fm.now().dt.hours()", 'Did you mean "hour"?'),
        ('fm.now().dt.hour(tz="Europe/Pari")', 'Did you mean "Europe/Paris"?'),
        ('fm.now().dt.hour(tz="localtime")', "localtime"),
        ('history.sum("tag")', "sum() does not take str"),
        ("request.word + 1", "+ does not take str and int"),
        ("request.word == 1", "Both sides need one type"),
        ("count.dt.hour()", "It works on a datetime"),
        ('fm.when(count > 1).then("a").otherwise(0)', "need one type"),
        ("fm.when(count).then(1)", "starts with a condition"),
        ("fm.when(count > 1)", ".then(value)"),
        ("1 if count > 1 else 0", "fm.when"),
        ("(count > 1) and (count < 5)", "Use &"),
        ("1 < count < 5", "Use &"),
        ("count in [1, 2]", ".is_in()"),
        ("max(count, 1)", "no value yet"),
        ("count > 1 & count < 5", "(a > 1) & (b < 2)"),
        ("count == None", ".is_null()"),
        ("history.where(events.price is None).count()", ".is_null()"),
        ("history.where(events.price < math.inf).count()", "always null"),
        ("count != math.nan", "always null"),
        ('history.where(tag=f"user_{request.user}").count()', ".cast(str)"),
        ("history.where(tag=str(request.user)).count()", ".cast(str)"),
        ('history.where(tag=f"{total}").count()', ".cast(str)"),
        ("math.log(count)", ".log1p()"),
        ("count ** -1", "** -1.0"),
        ("count + 2**63", "does not fit a 64-bit int"),
        ("count + [1]", "[1] is not a constant"),
        ('count.cast("float")', "without quotes"),
        ("request.word.cast(bool)", 'x == "true"'),
        ("count.clip(5, 1)", "lower bound first"),
        ("count.bucketize([2, 1])", "each greater than the one before"),
        ("count.bucketize([0, math.inf])", "finite edges"),
        ("count.hash_bucket(0)", "a positive number of buckets"),
        ('request.word.is_in("abc")', "a list of constants"),
        ("request.word.is_in([1])", "values of that type"),
        ('fm.now() > "yesterday"', '"yesterday" is not a time'),
        ("history", "Aggregate the events first"),
        ("history.price", '.last("price")'),
        ("events.price", "a value for each row of events"),
        ("events.count()", ".lookup(user=...)"),
        ("ads.lookup(ad=1)", "Take one of its columns"),
        ("history.where(events.price).count()", "x > 0"),
        ('history.where(ads.owner == "a").count()', "no column of ads"),
        ("history.sum(events.price + ads.ad)", "cannot be mixed"),
        ('events.lookup(tag="a").count()', "Add the key to its keys="),
        ("events.lookup(user=request.word).count()", ".cast(int)"),
        ("ads.lookup(ad=events.user).owner", "a value for each row of events"),
        ('history.within("7 days").count()', '"7d"'),
        ("history.within(7).count()", '"7d"'),
        ('history.within("0d").count()', "longer than zero"),
        ('history.within("1d", offset=timedelta(days=-1)).count()', "the offset"),
        ('history.within("999999w").count()', "9,999 years"),
        ("total + 1", "total()"),
        ("total", "Call it"),
        ("fm.when(total == 0).then(1).otherwise(2)", "total()"),
        ("history.where(total != 0).count()", "total()"),
        ("1 if total else 0", "total()"),
        ("history.where(request == 7).count()", "one of its fields"),
        ("history.where(ads.lookup(ad=1) == 'a').count()", "one of its columns"),
        ("fm.when(history.where(tag='a') != 0).then(1).otherwise(0)", "Aggregate the events first"),
        ("1 if ads.lookup(ad=request.user) else 0", "one of its columns"),
        ('history.quantile("price", 95)', "from 0 to 1"),
        ('history.approx_quantile("price", math.nan)', "from 0 to 1"),
        ('history.quantile("price", count)', "a constant from 0 to 1"),
        ('history.quantile("tag", 0.5)', "quantile() does not take str"),
        ('history.last_n("tag", 0)', "a whole number from 1 up"),
        ('history.top_k("tag", 2.5)', "a whole number from 1 up"),
        ('history.decayed_sum("price", 7)', '"7d"'),
        ('history.decayed_sum("price", "999999w")', "9,999 years"),
        ("history.last(10)", 'not the constant 10. For the values of the newest n events, use last_n("column", n)'),
        ("history.first(3)", 'first("column")'),
        ("history.last(timedelta(days=7))", "timedelta"),
        ("history.sum(request.taste)", "sum() does not take vector[2]"),
        ("history.counts_by(events.tag.str.split())", ".get(0)"),
        ("events.lookup().count()", ".all()"),
        ("ads.all().count()", "declare them with fm.events"),
        ("count.str.lower()", ".cast(str)"),
        ("request.word.str.lowr()", 'Did you mean "lower"?'),
        ("request.word.str.slice(0, -1)", "a length cannot be -1"),
        ("request.word.str.slice(0.5)", "ints for the offset"),
        ('request.word.str.contains("(", literal=False)', "RE2"),
        ("request.word.str.contains(request.word, literal=False)", "constant text"),
        ('request.word.contains("a")', ".str.contains()"),
        ("request.word.len()", "lists and maps"),
        ('history.last_n("tag", 2).get("a")', "takes an int"),
        ('history.counts_by("tag").get(1)', "a key of its own type"),
        ('history.last_n("tag", 2) + 1', "+ does not take list[str] and int"),
        ('history.last_n("tag", 2) == "a"', "does not take list[str]"),
        ('history.last_n("tag", 2).fill_null([1])', "1 does not fit str"),
        ("request.taste.dot(request.wide)", "two vectors of one length"),
        ("request.taste.cosine([1, 2, 3])", "does not fit vector[2]"),
        ("request.taste.dot([1, math.nan])", "does not fit vector[2]"),
        ("count.dot(count)", "two vectors"),
        ("count.cast(fm.vector(2))", "nothing casts to vector[2]"),
        ("fm.hash()", "one or more values"),
        ("fm.hash(1, request.taste)", "numbers, text, bools and datetimes"),
        ("None", "is a return missing?"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_mistake_is_reported_at_its_line_with_the_likely_fix(expression, cause):
    features = declare(f"@fm.feature\ndef broken():\n    return {expression}\n\nfm.feature(lambda: count, name='next')")
    broken = features["broken"]
    assert broken.config is None
    assert cause in broken.error
    assert broken.error_location.file == "/project/features/ctr.py"
    # What is wrong with the returned value shows only once the function has ended.
    assert broken.error_location.line in (FIRST_LINE, FIRST_LINE + 2)
    assert features["next"].error is None


def test_a_mistake_in_a_helper_is_reported_at_the_helpers_line():
    features = declare("def spend():\n    return history.sum('pric')\n\nfm.feature(lambda: spend() + 1, name='broken')")
    assert features["broken"].error_location == SourceLocation("/project/features/ctr.py", FIRST_LINE + 1)


def test_a_feature_that_calls_a_broken_one_names_it():
    features = declare("a = fm.feature(lambda: request.usr, name='first')\nfm.feature(lambda: a() + 1, name='second')")
    assert 'it uses first, which is broken: the request has no field "usr"' in features["second"].error


@pytest.mark.parametrize("name", ["", "a b", "a*", "a@3", "a/b", "a\n", "a" * 256])
def test_a_name_holds_nothing_that_globs_or_routes_would_read(name):
    assert "name=" in declare(f"fm.feature(lambda: count, name={name!r})")[name].error


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ('fm.events("e", {"a": "int"}, "ts", ["a"])', 'the type of "a" in e'),
        ('fm.events("e", {"a": int}, "ts", [])', "needs something to be looked up by"),
        ('fm.events("e", {"user": int}, "ts", ["usr"])', 'Did you mean "user"?'),
        ('fm.events("e", {"a": int, "ts": int}, "ts", ["a"])', "its type is datetime"),
        ('fm.events("e", {"a": int}, None, ["a"])', "the time column of e"),
        ('fm.events("../e", {"a": int}, "ts", ["a"])', "a source is named with"),
        ('fm.table("t", {"__time": int}, "__time")', 'does not start with "__"'),
        ('fm.table("t", {"a": int}, ("a", "a"))', "each once"),
        ('fm.request({"a": fm.vector(0)})', "the length of a vector"),
        ('fm.request({"a": list})', "fm.vector(n)"),
        ('fm.table("t", {"a": fm.vector(2)}, "a")', "cannot be part of a key"),
        ('fm.request(["a"])', "takes names and types"),
    ],
)
def test_a_wrong_declaration_raises(declaration, cause):
    with pytest.raises(fm.DefinitionError, match=re.escape(cause)):
        declare(declaration)


def test_no_attribute_hides_a_column():
    columns = dict.fromkeys(["name", "source", "time", "keys", "count", "last", "_id", "_rows", "_stream"], int)
    events, table = fm.events("e", columns, "ts", ["name"]), fm.table("t", columns, "name")
    for holder in (events, table, table.lookup(name=1), fm.request(columns), fm.candidate(columns)):
        assert {type(getattr(holder, name)) for name in columns} == {fm.Expression}
        assert set(columns) <= set(dir(holder)) <= {*columns, "ts", "lookup", "all", "as_of"}


def test_a_feature_can_be_copied():
    assert copy.copy(fm.feature(lambda: 1, name="one")).name == "one"


@pytest.mark.parametrize("kind", [timedelta, Decimal, Fraction, lambda day: date(2025, 1, day)])
def test_a_checks_fingerprint_follows_the_plain_values_that_it_names(kind):
    def check_with(limit):
        return fingerprint(lambda old, new: limit)

    assert check_with(kind(1)) == check_with(kind(1)) != check_with(kind(2))


def test_a_rejection_gives_file_line_feature_and_fix(make_project):
    project = make_project({"ctr.py": SOURCES + "@fm.feature\ndef spend():\n    return history.sum('pric')\n"})
    expected = f'features/ctr.py:{FIRST_LINE + 2}  spend: events has no column "pric". Did you mean "price"?'
    assert project.check().rejected == {"spend": expected}


def test_authoring_loads_no_heavy_library():
    script = (
        "import sys, tests.operators.golden_ids as golden\n"
        "[config.to_json() for config in golden.configs(with_patterns=False).values()]\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "fulmen.platform.authoring.streams" in loaded
    assert {"numba", "llvmlite", "ray", "pyarrow", "pandas", "sqlalchemy"}.isdisjoint(loaded)


def test_the_manuals_example_gives_the_right_values(make_project):
    manual = (ROOT / "docs" / "features.md").read_text(encoding="utf-8")
    project = make_project(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    features = fm.testing.load(project.settings.root / "features/features.py")
    events = [("08:00", 1, "impression", 9.0), ("08:10", 1, "click", 2.0), ("11:30", 2, "click", 4.0)]
    events += [("11:20", 2, "impression", 9.0), ("11:40", 2, "click", 0.5), ("12:00", 1, "click", 8.0)]
    rows = [
        {"user_id": 7, "ts": f"2026-01-01T{time}Z", "ad_id": ad, "action": action, "price": price}
        for time, ad, action, price in events
    ]
    stored = {"ad_events": rows, "ads": [{"ad_id": 2, "advertiser": "acme", "updated_at": "2025-01-01T00:00Z"}]}
    assert fm.testing.values(features, {"user_id": 7}, rows=stored, at=datetime(2026, 1, 1, 12, tzinfo=UTC)) == {
        "advertiser_of_last_click": "acme",
        "clicks_7d": 3,
        "ctr_7d": 1.5,
        "spend_1d": 6.0,
        "spend_1h": 4.0,
    }
