"""Input that once would have been stored wrongly, or have overwritten what is stored."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import fulmen as fm

AT = datetime(2026, 1, 1, tzinfo=UTC)
DEFINITIONS = """
    from datetime import timedelta

    import fulmen as fm

    events = fm.events("events", {"user": int, "price": float, "word": str}, time="ts", keys=["user"])
    history = events.lookup(user=fm.request({"user": int}).user)
    fm.feature(lambda: history.sum("price"), name="spend")
    fm.feature(lambda: fm.now() - history.last("ts") > timedelta(days=1), name="lapsed")
"""
NARROW = 'import fulmen as fm; fm.events("events", {"user": int}, time="ts", keys=["user"])'


def test_a_column_that_a_broken_file_declares_is_not_dropped(make_project, tmp_path):
    project = make_project({"wide.py": DEFINITIONS + "    import no_such_module", "narrow.py": NARROW})
    file = tmp_path / "events.csv"
    file.write_text("user,price,word,ts\n1,2.5,a,2025-01-01\n")
    with pytest.raises(fm.DefinitionError, match=r'"price" would be lost: features/wide.py'):
        project.ingest("events", file)

    wide = project.settings.root / "features" / "wide.py"
    wide.write_text(wide.read_text().replace("import no_such_module", ""))
    project.ingest("events", file)
    project.release()
    assert project.engine().get({"user": 1}, at=AT).to_dict() == {"lapsed": True, "spend": 2.5}


def test_text_in_memory_has_to_be_utf8(make_project):
    words = pa.array([b"fine", b"\xff"]).view(pa.string())
    rows = pa.table({"user": [1, 1], "price": [1.0, 2.0], "word": words, "ts": [AT, AT]})
    with pytest.raises(fm.InputError, match=r'row 2, column "word"'):
        make_project(DEFINITIONS).ingest("events", rows)


def test_a_backfill_does_not_write_into_the_event_log(make_project):
    project = make_project(DEFINITIONS)
    project.release()
    project.ingest("events", [{"user": 1, "price": 2.5, "ts": "2025-01-01"}])
    (stored,) = (project.settings.data_dir / "log").rglob("*.parquet")
    rows = [{"user": 1, "ts": AT, "note": "a"}, {"user": 2, "ts": AT, "note": float("nan")}]
    with pytest.raises(fm.InputError, match="event log"):
        project.backfill(rows, out=stored)
    assert project.backfill(rows).select(["note", "spend"]).to_pydict() == {"note": ["a", None], "spend": [2.5, 0.0]}
