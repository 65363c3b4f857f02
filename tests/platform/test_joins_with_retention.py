"""Joins and `previous` over a source whose old rows have been purged."""

from datetime import UTC, datetime, timedelta

import fulmen as fm

DEFINITIONS = """
import fulmen as fm

pays = fm.events("pays", {"card": int, "shop": int}, time="ts", keys=["card", "shop"], retention="30d")
mine = pays.lookup(card=fm.request({"card": int}).card)
fm.feature(lambda: %s, name="tested")
"""
START = datetime(2025, 1, 1, tzinfo=UTC)


def served_and_backfilled(tmp_path, expression):
    """For a card that pays once a day for 100 days, and one that pays only twice, 25 days apart."""
    (tmp_path / "features").mkdir()
    (tmp_path / "features" / "pays.py").write_text(DEFINITIONS % expression)
    project = fm.Project(tmp_path)
    days = [*((1, day) for day in range(100)), (2, 50), (2, 75)]
    project.ingest("pays", [{"card": card, "shop": card, "ts": START + timedelta(days=day)} for card, day in days])
    project.compact()
    assert project.release().rejected == {}
    at = START + timedelta(days=100)
    served = project.engine().get({"card": 1}, at=at).to_dict()["tested"]
    return served, project.backfill([{"card": 1, "ts": at}], time="ts")["tested"][0].as_py()


def test_a_stream_with_no_window_is_retained_from_the_requests_time_under_as_of(tmp_path):
    earlier = "pays.as_of(pays.ts).lookup(shop=pays.shop).count()"
    assert served_and_backfilled(tmp_path, f'mine.within("7d").last_n({earlier}, 2)') == ([29, 28], [29, 28])


def test_a_release_samples_where_previous_reaches_no_purged_rows(tmp_path):
    gap = 'mine.within("7d").mean(pays.ts - mine.previous("ts"))'
    assert served_and_backfilled(tmp_path, gap) == (86400, 86400)
