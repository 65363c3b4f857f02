"""A steady, bounded stream of requests to a server of the tests, with every answer kept."""

import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx

from tests.support.servers import PATIENCE, wait_until

THREADS = 3
_MOST_REQUESTS = 30_000
_PAUSE = 0.05


class Seen(NamedTuple):
    sent: float
    status: int
    replica: str | None
    body: dict


class Load:
    def __init__(self, query):
        self.query = query
        self.pause = _PAUSE
        self.seen = []

    def answers(self, since=0):
        return [seen for seen in list(self.seen) if seen.status == 200 and seen.sent > since]

    def failures(self):
        return [seen for seen in list(self.seen) if seen.status != 200 or seen.body["errors"]]

    def next_answers(self, replicas, each=1):
        """The answers to requests sent from now on, once that many replicas have given `each`."""
        now = time.monotonic()

        def is_enough():
            names = [seen.replica for seen in self.answers(now)]
            return sum(names.count(name) >= each for name in set(names)) >= replicas

        wait_until(is_enough)
        return self.answers(now)

    def with_feature(self, name):
        return [seen for seen in self.answers() if name in seen.body["features"]]


@contextmanager
def under_load(url, query, headers=None):
    load, finished = Load(query), threading.Event()

    def send():
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE) as client:
            for _ in range(_MOST_REQUESTS):
                if finished.wait(load.pause):
                    return
                sent = time.monotonic()
                try:
                    response = client.post("/v1/features", json=load.query)
                except httpx.HTTPError as error:
                    load.seen.append(Seen(sent, 0, None, {"detail": repr(error)}))
                    continue
                body = response.json() if response.is_success else {"detail": response.text}
                replica = response.headers.get("Fulmen-Replica")
                load.seen.append(Seen(sent, response.status_code, replica, body))

    threads = [threading.Thread(target=send) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    try:
        yield load
    finally:
        finished.set()
        for thread in threads:
            thread.join()
