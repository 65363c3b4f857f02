"""A steady, bounded stream of requests to a server of the tests, with every answer kept."""

import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx

from tests.servers import PATIENCE, wait_until

_THREADS = 3
_PAUSE = 0.02


class Seen(NamedTuple):
    sent: float
    status: int
    replica: str | None
    body: dict


class Load:
    def __init__(self, query):
        self.query = query
        self.seen = []

    def answers(self, since=0):
        return [seen for seen in list(self.seen) if seen.status == 200 and seen.sent > since]

    def failures(self):
        return [seen for seen in self.seen if seen.status != 200 or seen.body["errors"]]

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
def under_load(url, query):
    load, finished = Load(query), threading.Event()

    def send():
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
            for _ in range(int(PATIENCE / _PAUSE)):
                if finished.wait(_PAUSE):
                    return
                sent = time.monotonic()
                try:
                    response = client.post("/v1/features", json=load.query)
                except httpx.HTTPError as error:
                    load.seen.append(Seen(sent, 0, None, {"detail": repr(error)}))
                    continue
                body = response.json() if response.is_success else {"detail": response.text}
                load.seen.append(Seen(sent, response.status_code, response.headers.get("Fulmen-Replica"), body))

    threads = [threading.Thread(target=send) for _ in range(_THREADS)]
    for thread in threads:
        thread.start()
    try:
        yield load
    finally:
        finished.set()
        for thread in threads:
            thread.join()
