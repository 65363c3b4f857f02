"""Random loads, snapshots, undos, erasures and compactions, against a plain model that replays what was not undone."""

import csv
import itertools
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.platform.eventlog import deletion
from fulmen.platform.ingest.pipeline import commit, prepare
from tests.support.projects import holding, release_once

DEFINITIONS = """
    import fulmen as fm

    request = fm.request({"card": str})
    columns = {"id": str, "card": str, "amount": int, "gone": bool}
    versioned = {"id": "id", "updated_at": "changed", "deleted": "gone"}
    for name, options in {
        "plain": {},
        "with_id": {"id": "id"},
        "versions": versioned,
        "recent_versions": versioned | {"online_retention": "20d"},
    }.items():
        events = fm.events(name, columns, time="ts", keys=["card"], **options)
        fm.feature(lambda events=events: events.lookup(card=request.card).within("10d").last_n("amount", 99), name=name)
    for name, options in {
        "timed": {"time": "ts"},
        "recent_timed": {"time": "ts", "online_retention": "20d"},
        "dated": {},
        "undated": {},
    }.items():
        table = fm.table(name, {"card": str, "amount": int, "gone": bool}, key="card", deleted="gone", **options)
        fm.feature(lambda table=table: table.lookup(card=request.card).amount, name=name)
"""
START, WINDOW = datetime(2025, 1, 1, tzinfo=UTC), timedelta(days=10)
LONG_AGO = datetime(1, 1, 1, tzinfo=UTC)


def day(number):
    return START + timedelta(days=number)


@dataclass
class Batch:
    number: int
    rows: list
    path: str | None = None
    #: Whether it takes the place of its path's last load, or for a table whether it is a snapshot.
    is_whole: bool = False
    at: datetime | None = None
    #: The rows of its path's last load.
    followed: list = field(default_factory=list)
    is_undone: bool = False


@dataclass
class Walk:
    project: fm.Project
    source: str
    chance: random.Random
    batches: list = field(default_factory=list)
    erased: list = field(default_factory=list)
    story: list = field(default_factory=list)

    def __post_init__(self):
        self.numbers = itertools.count(1)
        self.cards = [self.new_card() for _ in range(3)]
        self.engine, self.today = self.project.engine(), 0

    def new_card(self):
        return f"card-{next(self.numbers)}-of"

    def run(self, steps):
        actions = [self.load] * 6 + [self.undo] * 3 + [self.erase, self.compact]
        for _ in range(steps):
            self.today += self.chance.randrange(1, 5)
            self.chance.choice(actions)()
            self.compare()
        assert self.project.doctor().problems == [], self.story

    def assert_no_trace(self):
        self.project.compact()
        for card in self.erased:
            assert holding(self.project.settings.data_dir, card) == []

    def ingest(self, rows, path, is_whole, **options):
        self.story.append((path, options, rows))
        data = rows
        if path is not None:
            with (data := self.project.settings.root / path).open("w", newline="") as file:
                writer = csv.DictWriter(file, self.columns)
                writer.writeheader()
                writer.writerows(rows)
        if path is None and not options and self.chance.random() < 0.5:
            stores = self.project._stores
            source = stores.registered_sources()[self.source]
            number = commit(source, [prepare(source, rows)], stores.log, lambda: stores.online)[0].report.batch
        else:
            number = self.project.ingest(self.source, data, **options).batch
        self.story.append(f"batch {number}")
        if number is not None:
            at = options.get("as_of") or self.project.batches(self.source)[-1]["at"]
            kept = [row for row in rows if self.is_kept(row)]
            self.batches.append(Batch(number, kept, path, is_whole, at, self.last_load(path)))

    def last_load(self, path):
        return next((batch.rows for batch in self.batches[::-1] if batch.path == path and not batch.is_undone), [])

    def is_kept(self, row):
        return row.get("card") not in self.erased

    def undo(self):
        if batches := [batch for batch in self.batches if not batch.is_undone]:
            batch = self.chance.choice(batches[-4:])
            self.story.append(f"undo {batch.number}")
            try:
                self.project.undo(self.source, batch.number)
            except fm.InputError as error:
                # Rows that it replaced cannot come back after an erase, or from under a later load.
                later = [other for other in batches if other.number > batch.number and other.path == batch.path]
                is_lost = batch.is_whole and isinstance(self, EventWalk) and (self.erased or later)
                if not (is_lost or ("timed" in self.source and "left out rows" in str(error))):
                    raise
                self.story.append("refused")
            else:
                batch.is_undone = True

    def erase(self):
        card = self.cards.pop(self.chance.randrange(len(self.cards)))
        self.story.append(f"erase {card}")
        self.project.erase(self.source, card=card)
        self.forget(card)
        self.cards.append(self.new_card())
        for batch in self.batches:
            batch.rows = [row for row in batch.rows if self.is_kept(row)]

    def forget(self, card):
        self.erased.append(card)

    def compact(self):
        self.story.append("compact")
        self.project.compact()

    def compare(self):
        rows = self.stored()
        moments = [day(self.today + 0.5), *(day(self.chance.uniform(-1, self.today)) for _ in range(3))]
        if self.source == "undated":
            moments = [START, *(batch.at + timedelta(microseconds=1) for batch in self.batches[-4:])]
        asked = [{"card": card, "ts": at} for card in self.cards + self.erased[-1:] for at in moments]
        expected = [self.value(rows, request["card"], request["ts"]) for request in asked]
        for request, value in zip(asked, expected, strict=True):
            served = self.engine.get(request, at=request["ts"], features=[self.source])
            if served.errors:
                assert "online_retention" in served.errors[self.source]
                assert request["ts"] < day(self.today - 8)
            else:
                assert served.to_dict()[self.source] == value, (request, self.story)
        if self.chance.random() < 0.25:
            backfilled = self.project.backfill(pa.Table.from_pylist(asked), features=[self.source])
            assert backfilled[self.source].to_pylist() == expected, self.story


class EventWalk(Walk):
    columns = ("id", "card", "amount", "gone", "ts", "changed")

    def __post_init__(self):
        super().__post_init__()
        self.files, self.ids = {"a.csv": [], "b.csv": []}, []
        self.has_versions = self.source.endswith("versions")

    def new_row(self):
        """Many rows have equal times, and many versions an equal `updated_at`."""
        chance, number = self.chance, next(self.numbers)
        sent = [row for batch in self.batches[-5:] for row in batch.rows]
        if self.source != "plain" and sent and chance.random() < 0.5:
            changes = {"card": chance.choice(self.cards), "amount": number}
            return chance.choice(sent) | (changes if self.source == "with_id" and chance.random() < 0.5 else {})
        if not (self.has_versions and self.ids and chance.random() < 0.6):
            self.ids.append(f"event-{number}-of")
        id = chance.choice(self.ids[-4:]) if self.has_versions else self.ids[-1]
        today = self.today // 8 * 8
        changed = day(today - chance.choice([0, 0, 0, 3, 30]))
        if self.has_versions and chance.random() < 0.2:
            return {"id": id, "gone": True, "changed": changed}
        ts = day(today - chance.choice([0, 0, 0, 6, 30]))
        return dict(zip(self.columns, (id, chance.choice(self.cards), number, False, ts, changed), strict=True))

    def load(self):
        chance = self.chance
        how = chance.choice(["memory", "memory", "grow", "grow", "again", "shuffle", "replace", "append"])
        new = [self.new_row() for _ in range(0 if how == "again" else chance.randint(1, 3))]
        if how == "memory":
            return self.ingest(new, None, False)
        path = chance.choice(list(self.files))
        rows = self.files[path]
        if how in ("replace", "append"):
            rows = [row for row in rows if self.is_kept(row) and chance.random() < 0.6]
        for row in new:
            if row not in rows and (self.has_versions or all(row["id"] != other["id"] for other in rows)):
                rows = [*rows, row]
        self.files[path] = rows
        if how == "shuffle":
            chance.shuffle(rows)
        last = self.last_load(path)
        is_partial = 0 < sum(row in rows for row in last) < len(last) and self.source == "plain"
        if is_partial and how not in ("replace", "append"):
            with pytest.raises(fm.InputError, match=r"replace .* append"):
                self.ingest(rows, path, False)
        elif how == "replace":
            self.ingest(rows, path, True, replace=True)
        elif rows:
            self.ingest(rows, path, False, append=how == "append")

    def is_kept(self, row):
        return super().is_kept(row) and row["id"] not in self.erased

    def forget(self, card):
        ids = {row["id"] for row in self.stored() if row.get("card") == card}
        if self.has_versions:
            self.ids = [id for id in self.ids if id not in ids]
            self.erased += sorted(ids)
        self.erased.append(card)
        for batch in self.batches:
            batch.rows = [row for row in batch.rows if row["id"] not in ids]

    def sent(self):
        """Each row with its path, whether or not it is a repeat."""
        sent = []
        for batch in (batch for batch in self.batches if not batch.is_undone):
            # A load keeps the ids of the one that it replaces, although rows of other batches are waiting for them.
            origins = {row["id"]: path for path, row in reversed(sent) if batch.is_whole and self.source == "with_id"}
            keeps = {id for id, path in origins.items() if path == batch.path}
            keeps &= {row["id"] for path, row in sent if path != batch.path}
            if batch.is_whole:
                ids = [row["id"] for row in batch.rows if self.source == "with_id"]
                sent = [
                    (path, row)
                    for path, row in sent
                    if path != batch.path or not (row in batch.followed or row["id"] in ids)
                ]
            for row in batch.rows:
                if batch.path is None or (batch.path, row) not in sent:
                    sent.insert(0 if row["id"] in keeps else len(sent), (batch.path, row))
        return sent

    def stored(self):
        rows = [row for _, row in self.sent()]
        stored, last = [], {}
        for row in rows:
            mark = row["id"], self.has_versions and row["changed"]
            if mark not in last or (self.has_versions and last[mark] != row):
                last[mark] = row
                stored.append(row)
        return stored

    def value(self, rows, card, at):
        """The amounts in the window, newest first. Of equal times the later ingested is the newer."""
        if self.has_versions:
            by_change = sorted(enumerate(rows), key=lambda pair: pair[1]["changed"])
            places = {row["id"]: place for place, row in by_change if row["changed"] < at}
            rows = [rows[place] for place in sorted(places.values()) if not rows[place]["gone"]]
        rows = [row for row in rows if row["card"] == card and at - WINDOW <= row["ts"] < at]
        return [row["amount"] for row in sorted(rows, key=lambda row: row["ts"])[::-1]]


class TableWalk(Walk):
    columns = ("card", "amount", "gone", "ts")

    def load(self):
        chance, is_snapshot = self.chance, self.chance.random() < 0.6
        rows = [
            {"card": card, "amount": chance.randrange(2), "gone": not is_snapshot and chance.random() < 0.3}
            for card in chance.sample(self.cards, chance.randint(1, 3))
        ]
        if "timed" in self.source:
            current = {row["card"]: row for row in self.stored()}
            rows = [
                dict(current[row["card"]])
                if is_snapshot and not current.get(row["card"], {"gone": True})["gone"] and chance.random() < 0.5
                else row | {"ts": day(self.today - is_snapshot * chance.choice([0, 0, 3, 9]))}
                for row in rows
            ]
        options = {} if self.source == "undated" else {"as_of": day(self.today)}
        path = chance.choice([None, "export.csv"]) if is_snapshot else None
        self.ingest(rows, path, is_snapshot, snapshot=is_snapshot, **options)

    def stored(self):
        rows = []
        for batch in self.batches:
            if batch.is_undone:
                continue
            current = {row["card"]: row for row in rows}
            for row in batch.rows:
                is_first = self.source == "undated" and row["card"] not in current
                since, before = row.get("ts", LONG_AGO if is_first else batch.at), current.get(row["card"])
                if before and since < before["ts"]:
                    since = batch.at
                    if (before["amount"], before["gone"]) == (row["amount"], False):
                        continue
                rows.append(row | {"ts": since})
            if batch.is_whole:
                missing = current.keys() - {row["card"] for row in batch.rows}
                missing = [card for card in missing if not current[card]["gone"]]
                rows += [{"card": card, "amount": None, "gone": True, "ts": batch.at} for card in missing]
        return rows

    def value(self, rows, card, at):
        seen = sorted((row for row in rows if row["card"] == card and row["ts"] < at), key=lambda row: row["ts"])
        return seen[-1]["amount"] if seen and not seen[-1]["gone"] else None


WALKS = dict.fromkeys(["plain", "with_id", "versions", "recent_versions"], EventWalk)
WALKS |= dict.fromkeys(["timed", "recent_timed", "dated", "undated"], TableWalk)


@pytest.fixture(scope="module")
def copy_released(tmp_path_factory):
    return release_once(tmp_path_factory, DEFINITIONS)


@pytest.fixture
def project(copy_released, tmp_path, monkeypatch):
    monkeypatch.setattr(deletion, "SMALL_FILE_BYTES", 0)
    return copy_released(tmp_path)


@pytest.mark.parametrize("source", WALKS)
def test_served_and_backfilled_values_are_those_of_the_batches_that_were_not_undone(project, source):
    walk = WALKS[source](project, source, random.Random(17))
    walk.run(25)
    walk.assert_no_trace()


@pytest.mark.usefixtures("short_linger")
def test_so_they_are_after_a_move_to_postgres_and_redis(project, postgres_url, redis_url, monkeypatch):
    walk = EventWalk(project, "recent_versions", random.Random(5))
    walk.run(8)
    monkeypatch.setenv("FULMEN_REGISTRY_URL", postgres_url)
    monkeypatch.setenv("FULMEN_ONLINE_URL", redis_url)
    walk.project = fm.Project(project.settings.root)
    walk.project.migrate()
    walk.engine = walk.project.engine()
    walk.run(15)
