"""An event log and an online store on whichever back ends some URLs name."""

import numpy as np

from fulmen.planner.chunks import decode_chunks
from fulmen.planner.layout import SEQUENCE, summary
from fulmen.planner.reader import Unavailable
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from tests.support.storage import EVENTS, chunks_of, events, fetch

#: Enough to lie on every node of a cluster.
USERS = [f"user {number}" for number in range(24)]
#: No test may depend on a server answering soon.
PATIENT = {"online_timeout": 60, "online_write_timeout": 60, "registry_timeout": 60, "lease_seconds": 60}


def visible(answer):
    """The values of each key."""
    chunks = chunks_of(answer)
    rows = decode_chunks(b"".join(chunks), EVENTS.columns)
    values, is_visible = rows["value"].to_numpy(), rows[SEQUENCE].to_numpy() <= answer.watermark
    bounds = np.cumsum([0, *(summary(bytes(chunk))[2] for chunk in chunks)])
    return [values[start:end][is_visible[start:end]].tolist() for start, end in bounds[answer.spans]]


class Deployment:
    def __init__(self, root, **settings):
        (root / "features").mkdir(parents=True, exist_ok=True)
        self.settings = Settings(root=root).model_copy(update=PATIENT | settings)
        self.stores = Stores(self.settings)
        self.log, self.store = self.stores.log, self.stores.online

    def another_process(self, **changes):
        """It shares no connection to Redis, and no memory of it."""
        return Deployment(self.settings.root, **self.settings.model_dump(exclude={"root"}) | changes)

    def append(self, rows, source=EVENTS):
        self.log.append(source, [BatchPart(rows)])

    def catch_up(self, source=EVENTS):
        self.store.catch_up(self.log, [source])

    def ingest(self, rows, source=EVENTS):
        self.append(rows, source)
        self.catch_up(source)

    def served(self, *keys, **options):
        """The visible values of each key, or why they are not ready."""
        with self.store.snapshot() as reader:
            (answer,) = reader.read([fetch(*keys, **options)])
            return answer.cause if isinstance(answer, Unavailable) else visible(answer)

    def batches(self):
        """Those of `batch` that are served, which have to be the same for all USERS. None if not ready."""
        served = self.served(*USERS)
        if isinstance(served, str):
            return None
        assert served == [served[0]] * len(USERS)
        return served[0]


def batch(number):
    """One row for each of USERS."""
    return events(USERS, [number] * len(USERS), [number] * len(USERS))


def history(times, user="a"):
    return events([user] * len(times), times, times)


def stored_bytes(server, url):
    """All keys and values under the URL's prefix."""
    found = []
    for node in server.nodes:
        for key in node.client.scan_iter(url.rpartition("=")[2] + ":*", count=10_000):
            is_hash = node.client.type(key) == b"hash"
            found += [key, *(node.client.hvals(key) if is_hash else [node.client.get(key) or b""])]
    return b"\n".join(found)
