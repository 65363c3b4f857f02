"""A project without definitions, for the tests of loading again."""

from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa

import fulmen as fm
from fulmen.operators.types import DType, to_micros
from fulmen.planner.layout import SEQUENCE, TIME, TOMBSTONE
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import ingest
from fulmen.platform.ingest.reloads import LoadOptions
from fulmen.platform.memory_store import scan_stored
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from tests.support.storage import EVENTS

TIERS = Source("tiers", "table", {"user": DType.STR, "tier": DType.STR}, None, (("user",),))
TIMED_TIERS = replace(TIERS, time="ts")
WITH_FEE = replace(EVENTS, columns=EVENTS.columns | {"fee": DType.INT})


def day(number):
    return datetime(2025, 3, number, tzinfo=UTC)


def lines(*values, user="a"):
    """CSV of EVENTS, and a fee. Equal values make equal rows."""
    return "user,ts,fee,value\n" + "".join(f"{user},2025-03-{value % 28 + 1:02},7,{value}\n" for value in values)


def tiers(**by_user):
    return "user,tier\n" + "".join(f"{user},{tier}\n" for user, tier in by_user.items())


class Loader:
    def __init__(self, root, source=EVENTS):
        (root / "features").mkdir(parents=True, exist_ok=True)
        self.root, self.project = root, fm.Project(root)
        self.stores = Stores(self.project.settings)
        self.log = self.stores.log
        self.declare(source)

    def declare(self, source):
        self.source = source
        with self.stores.registry.write() as registry:
            registry.add_sources([source])

    def write(self, name, content):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def load(self, name, content, **options):
        return self.ingest(self.write(name, content), **options)

    def ingest(self, data, *, as_of=None, snapshot=False, replace=False, append=False, timezone=None, **more):
        reading = ReadOptions(timezone=timezone)
        loading = LoadOptions.checked(self.source, reading, as_of, snapshot=snapshot, replace=replace, append=append)
        return ingest(self.source, data, self.log, self.stores.online, options=reading, loading=loading, **more)

    def undo(self, batch):
        return self.project.undo(self.source.name, batch)

    def column(self, name="value"):
        tables = self.log.scan(self.source, {name: self.source.columns[name]}, position=self.log.position())
        return [value for rows in tables for value in rows[name].to_pylist()]

    def table(self, at=None):
        """The tier of each user that a request at a time sees."""
        tables = list(scan_stored(self.log, self.source, self.source.columns, self.log.position()))
        rows = pa.concat_tables(tables).sort_by([(TIME, "ascending"), (SEQUENCE, "ascending")]) if tables else None
        last = {row["user"]: row for row in (rows.to_pylist() if rows else ()) if not at or row[TIME] < to_micros(at)}
        return {user: row["tier"] for user, row in last.items() if not row[TOMBSTONE]}

    def assert_sound(self):
        assert self.project.doctor().problems == []
