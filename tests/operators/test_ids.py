"""An ID depends on meaning alone, and a config holds one feature alone."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import fulmen as fm
from fulmen.operators.node import in_order
from fulmen.planner.config import OPERATORS, load_config
from fulmen.platform.authoring.declarations import collecting
from tests.operators import golden_ids
from tests.operators.golden_ids import events, flag, history, n, now, word, x
from tests.support.harness import config_of, plan_of

GOLDEN = json.loads(Path(__file__).with_name("golden_ids.json").read_text())


def id_of(expression, **metadata):
    return config_of(expression, **metadata).output.id


def redeclared(name="events", time="ts", keys=("user",), **columns):
    return fm.events(name, {"user": int, "price": float} | columns, time, keys).lookup(user=n)


def test_ids_are_the_golden_ones():
    assert {name: config.output.id for name, config in golden_ids.configs().items()} == GOLDEN
    assert len(set(GOLDEN.values())) == len(GOLDEN)


def test_the_golden_ids_cover_every_operator():
    nodes = in_order(config.output for config in golden_ids.configs().values())
    assert {node.op.name for node in nodes} == set(OPERATORS)


@pytest.mark.parametrize(("seed", "zone"), [("0", "UTC"), ("1", "Asia/Tokyo"), ("4242", "America/New_York")])
def test_another_process_compiles_the_same_text(seed, zone):
    script = "from tests.operators.golden_ids import configs\nfor config in configs().values(): print(config.to_json())"
    environment = os.environ | {"PYTHONHASHSEED": seed, "TZ": zone, "PYTHONUTF8": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment)
    texts = printed.decode().splitlines()
    assert texts == [config.to_json() for config in golden_ids.configs().values()]
    assert [load_config(text).output.id for text in texts] == list(GOLDEN.values())


SAME = {
    "lengths": [history.within(w).count() for w in ("7d", "168h", "1w", "6d24h", "604800s", timedelta(days=7))],
    "no offset": [history.within("1d", offset).count() for offset in (None, "0s", timedelta(0))],
    "where and within": [history.where(tag="a").within("1d").count(), history.within("1d").where(tag="a").count()],
    "nested windows": [history.within("1d", "1d").count(), history.within("2d").within("5d", "1d").count()],
    "conditions": [
        history.where(events.price > 1, tag="a").count(),
        history.where(tag="a").where(events.price > 1.0).count(),
        history.where((events.tag == "a") & (events.price > 1)).where(tag="a").count(),
    ],
    "a column by name": [history.sum("price"), history.sum(events.price), history.sum(events["price"])],
    "key order": [events.lookup(user=n, tag=word).count(), events.lookup(tag=word, user=n).count()],
    "unused columns and keys": [
        history.sum("price"),
        redeclared().sum("price"),
        redeclared(keys=["ad", "user"], ad=int, ts=datetime).sum("price"),
    ],
    "unused fields": [n, fm.request({"other": str, "n": int}).n],
    "operand order": [n + x, x + n],
    "mirrored comparisons": [n > x, x < n],
    "constants beside a float": [x + 1, x + 1.0, x + True, x + np.float32(1), 1 + x],
    "members": [n.is_in([1, 2]), n.is_in((2, 1, 2)), n.is_in(np.array([2, 1]))],
    "instants": [now > "2026-01-01T00:00Z", now > "2026-01-01T01:00+01:00", now > np.datetime64("2026-01-01")],
    "the default zone": [now.dt.hour(), now.dt.hour(tz="UTC")],
}

DIFFERENT = {
    "constants": [1, 1.0, True, "1", 0, 0.0, -0.0, False, "", float("nan"), datetime.fromisoformat("1970-01-01")],
    "constants beside an int": [n + 1, n + 1.0, n + 2**53, n + (2**53 + 1), n + (-1), n + (-2)],
    "operand order": [n - x, x - n, n / x, x / n, n**x, x**n, n < x, x < n, n <= x, fm.atan2(n, x), fm.atan2(x, n)],
    "branches": [fm.when(flag).then(n).otherwise(x), fm.when(flag).then(x).otherwise(n), n.clip(lo=1), n.clip(hi=1)],
    "members": [word.is_in(values) for values in (["a", "bc"], ["ab", "c"], ["abc"], ["a,bc"], [""], [])],
    "windows": [
        history.count(),
        *(history.within(*window).count() for window in (["1d"], ["2d"], ["1d", "2d"], ["2d", "1d"], ["1d1ms"])),
    ],
    "conditions": [history.where(p).count() for p in (flag, flag & (n > 1), flag | (n > 1), events.user == n)],
    "sources": [
        redeclared().sum("price"),
        redeclared(name="other").sum("price"),
        redeclared(time="created").sum("price"),
        redeclared(price=int).sum("price"),
        redeclared(keys=["ad", "user"], ad=int).sum("ad"),
    ],
    "keys": [
        fm.events("pairs", {"a": int, "b": int}, "ts", ["a", "b", ("a", "b")]).lookup(**key).count()
        for key in ({"a": n}, {"b": n}, {"a": 1}, {"a": n, "b": 1}, {"a": 1, "b": n})
    ],
    "fields": [n, fm.request({"n": float}).n, fm.request({"m": int}).m],
    "periods": [now.dt.floor("1w"), now.dt.floor("7d"), now.dt.floor("7d", tz="Asia/Tokyo")],
}


@pytest.mark.parametrize("case", SAME)
def test_one_meaning_has_one_id(case):
    assert len({id_of(expression) for expression in SAME[case]}) == 1


@pytest.mark.parametrize("case", DIFFERENT)
def test_different_meanings_have_different_ids(case):
    assert len({id_of(expression) for expression in DIFFERENT[case]}) == len(DIFFERENT[case])


def test_metadata_is_in_the_config_but_not_in_the_id():
    plain = config_of(history.count())
    described = load_config(config_of(history.count(), "b", owner="ads", tags=["y", "x"], description="Hi.").to_json())
    assert described.output.id == plain.output.id
    assert (described.name, described.owner, described.tags, described.description) == ("b", "ads", ("x", "y"), "Hi.")


def test_a_config_holds_nothing_of_another_feature():
    with collecting() as declared:
        callee = fm.feature(lambda: history.count(), name="callee", owner="others", description="Theirs.")
        fm.feature(lambda: history.where(tag="unrelated").sum("price"), name="neighbour")
        fm.feature(lambda: callee() + 1, name="caller")
    text = declared[-1].config.to_json()
    assert text == config_of(history.count() + 1, "caller").to_json()
    assert sorted(node["op"] for node in json.loads(text)["nodes"]) == ["add", "count", "field", "literal", "lookup"]
    assert not any(word in text for word in ("callee", "others", "Theirs", "unrelated", "price", "test_ids"))


def test_a_plan_holds_shared_nodes_once():
    week = history.within("7d")
    plan = plan_of({"a": week.count(), "b": history.within("168h").count(), "c": week.sum("price")})
    assert (plan.nodes_before_merge, plan.node_count) == (4 + 4 + 5, 6)


def test_a_plans_id_follows_its_names_and_meanings():
    assert plan_of({"a": n, "b": x}).id == plan_of({"b": x, "a": n}).id
    plans = [{"a": n, "b": x}, {"a": x, "b": n}, {"a": n}, {"b": n}]
    assert len({plan_of(features).id for features in plans}) == len(plans)
