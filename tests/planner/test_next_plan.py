"""A plan takes over what it can of the programs of the plan before, and has to serve what a new one would."""

import random

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.errors import NotFoundError
from fulmen.planner import schedule
from fulmen.planner.config import ConfigLoader
from fulmen.planner.plan import Plan
from fulmen.planner.scan.step import ScanStep
from fulmen.platform.engine import Engine
from tests.support.harness import Workbench, configs_of, exactly, outcomes, second

asked = fm.request({"user": int, "word": str, "limit": int})
candidate = fm.candidate({"item": int})


class Releases:
    def __init__(self, path):
        self.bench = bench = Workbench(path)
        events = bench.declare(fm.events, "events", {"user": int, "item": int, "word": str}, "ts", ["user", "item"])
        items = bench.declare(fm.table, "items", {"item": int, "price": int, "label": str}, "item")
        numbers = np.arange(6000)
        times = pa.array(numbers * 10**6, pa.timestamp("us", "UTC"))
        columns = {"user": numbers % 2, "item": numbers % 7, "word": [f"w{n % 5}" for n in numbers], "ts": times}
        bench.ingest("events", pa.table(columns))
        bench.ingest("items", [{"item": n, "price": 10 * n, "label": f"item {n}"} for n in range(7)])
        own, item = events.lookup(user=asked.user), items.lookup(item=candidate.item)
        features = {
            "count": own.within("1m").count(),
            "twice": own.within("1m").count() * 2,
            "ever": own.count(),
            **{f"of_w{n}": own.within("10m").where(word=f"w{n}").sum("item") for n in range(3)},
            "matching": own.within("1m").where(word=asked.word).count(),
            "above": own.within("1h").where(events.item > asked.limit).count(),
            "last_three": own.tail(3).sum("item"),
            "spent": own.within("1m").sum(items.lookup(item=events.item).price),
            "same_item": own.within("1m").where(item=candidate.item).count(),
            "of_item": events.lookup(item=candidate.item).within("1m").where(word="w4").count(),
            "price": item.price + own.within("1m").count(),
            "label": item.label,
            "of_item_too": events.lookup(item=candidate.item).within("1m").where(word="w3").count() + 1,
            "distinct": own.within("1m").n_unique("item"),
            "greeting": asked.word == "hello",
        }
        loader = ConfigLoader()
        self.configs = {name: loader.load(text)[0] for name, text in configs_of(features).items()}

    def plan(self, names, previous=None):
        return Plan({name: self.configs[name] for name in names}, previous=previous)

    def served(self, plan):
        fields, candidates = {"user": 1, "word": "w2", "limit": 3}, [{"item": 2}, {"item": 9}]
        result = Engine(plan, self.bench.store).get(fields, candidates, second(5990))
        assert not result.errors
        return exactly(outcomes(result)), result.plan, result.watermarks, plan.select().node_count


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return Releases(tmp_path_factory.mktemp("releases"))


@pytest.fixture
def extending(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_EXTENDED_NODES", 0)
    monkeypatch.setattr(schedule, "MAX_ADDED_SHARE", 100)


def scans_of(plan):
    return [step.movable for step, _ in plan.select().steps if isinstance(step, ScanStep)]


@pytest.mark.parametrize("is_extending", [False, True])
def test_any_releases_serve_what_a_new_plan_does(releases, request, is_extending):
    if is_extending:
        request.getfixturevalue("extending")
    rng, live, plan = random.Random(0), {"count"}, None
    for _ in range(80):
        changed = set(rng.sample(sorted(releases.configs), rng.choice([1, 1, 6])))
        live = (live | changed if len(changed) == 1 else live - changed) or {"count"}
        previous, before = plan, plan and releases.served(plan)
        plan = releases.plan(live, previous)
        assert releases.served(plan) == releases.served(releases.plan(live))
        assert before == (previous and releases.served(previous))


def test_a_release_builds_only_the_scans_that_it_touches(releases):
    old = releases.plan(["count", "of_w1", "of_item", "matching"])
    before, after = scans_of(old), scans_of(releases.plan(["count", "of_w0", "of_item", "matching", "greeting"], old))
    (built,) = (scan for scan in after if scan not in before)
    assert (len(after), set(built.nodes)) == (3, {releases.configs[name].output for name in ("count", "of_w0")})


@pytest.mark.usefixtures("extending")
def test_a_release_that_only_adds_builds_only_what_it_adds(releases):
    first = releases.plan(["count", "of_w1"])
    (kept,) = scans_of(first)
    scans = scans_of(later := releases.plan(["count", "of_w1", "ever"], first))
    assert (scans[0], scans[1].nodes) == (kept, [releases.configs["ever"].output])
    assert scans_of(releases.plan(["count", "of_w1"], later)) == [kept]
    assert len(scans_of(releases.plan(["count", "ever"], later))) == 1


@pytest.mark.usefixtures("extending")
@pytest.mark.parametrize("absent", [set(), {"spent", "of_item_too"}])
def test_a_release_that_takes_features_away_reads_and_serves_what_a_new_plan_does(releases, absent):
    def seen(plan):
        program = plan.select()
        return releases.served(plan), program.needs, program.reach, {field.name for field in program.fields}

    rng, everything = random.Random(0), sorted(releases.configs)
    first = releases.plan(live := set(everything) - absent)
    first.select()
    for changed in [*({name} for name in everything), *(set(rng.sample(everything, 3)) for _ in range(20))]:
        assert seen(releases.plan(live ^ changed, first)) == seen(releases.plan(live ^ changed))


@pytest.mark.usefixtures("extending")
def test_a_changed_feature_builds_only_itself_and_leaves_nothing_costly_behind(releases):
    def scanned_after(before, after):
        kept = scans_of(first := releases.plan(before))
        names = {config.output: name for name, config in releases.configs.items()}
        scans = scans_of(releases.plan(after, first))
        return [(scan in kept, {names.get(node) for node in scan.nodes}) for scan in scans]

    assert scanned_after(["count", "of_w1"], ["count", "of_w2"]) == [(True, {"count", "of_w1"}), (False, {"of_w2"})]
    assert scanned_after(["count", "of_item_too"], ["count", "of_item"]) == [(True, {"count"}), (False, {"of_item"})]
    for costly in ("ever", "distinct"):
        assert scanned_after(["count", "of_w1", costly], ["count", "of_w1"]) == [(False, {"count", "of_w1"})]


def test_a_plan_that_is_given_only_the_changes_equals_one_that_is_given_all(releases):
    rng, live, plan = random.Random(0), set(), Plan({})
    for _ in range(50):
        live ^= (changed := set(rng.sample(sorted(releases.configs), 4)))
        plan = Plan({name: releases.configs[name] for name in changed & live}, previous=plan, changed=changed)
        whole = releases.plan(live)
        assert (plan.id, list(plan.configs.items())) == (whole.id, list(whole.configs.items()))


def test_a_selection_that_a_release_leaves_alone_keeps_its_steps(releases):
    old = releases.plan(["count", "of_w0", "ever"])
    programs = {name: old.select([name]) for name in ("count", "of_*", "ever")}
    new = releases.plan(["count", "of_w0", "of_w1"], old)
    assert new.select(["count"]).steps is programs["count"].steps
    assert new.select(["of_*"]).names == ("of_w0", "of_w1")
    with pytest.raises(NotFoundError):
        new.select(["ever"])
    for plan in (old, new):
        assert Engine(plan, releases.bench.store).get({"user": 1}, features=["count"]).plan == plan.id
